"""Record the tables that diffusers builds and the noise that it adds, for tests/schedules.

Needs torch and diffusers, and scipy and torchsde for two of the classes:

    python scripts/record_diffusers.py
"""

import importlib
import inspect
import json
import pkgutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

OUTPUT = Path(__file__).parents[1] / "tests" / "data" / "diffusers_tables.json"

LATENT = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
TRAINED = {"trained_betas": [0.01, 0.05, 0.02, 0.2, 0.3, 0.25, 0.5, 0.75]}
RESCALED = {"rescale_betas_zero_snr": True}
BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace", "exp")

# Every class gets every config, so the fields that a class ignores are recorded too.
CONFIGS: list[dict[str, Any]] = [
    {},
    {"num_train_timesteps": 37},
    {"beta_start": 0.002},
    {"beta_end": 0.008},
    *({"beta_schedule": name} for name in BETA_SCHEDULES),
    *({"beta_schedule": name, "num_train_timesteps": 25} for name in BETA_SCHEDULES),
    TRAINED,
    RESCALED,
    RESCALED | LATENT,
    RESCALED | TRAINED,
    RESCALED | {"beta_schedule": "squaredcos_cap_v2"},
    {"snr_shift_scale": 1.0},
    {"snr_shift_scale": 0.25},
    {"snr_shift_scale": 2.0} | RESCALED | LATENT,
    {"use_karras_sigmas": True, "prediction_type": "v_prediction", "timestep_spacing": "trailing"},
]

FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
CONTINUOUS = {"timestep_type": "continuous", "prediction_type": "v_prediction"}
# Classes with a process in closed form, and a method that adds its noise.
NOISING: list[tuple[str, dict[str, Any]]] = [
    ("FlowMapEulerDiscreteScheduler", {}),
    ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
    ("FlowMatchHeunDiscreteScheduler", {}),
    ("FlowMatchLCMScheduler", {}),
    ("DPMSolverMultistepScheduler", FLOW),
    ("UniPCMultistepScheduler", FLOW),
    ("CMStochasticIterativeScheduler", {}),
    ("CosineDPMSolverMultistepScheduler", {}),
    ("EDMDPMSolverMultistepScheduler", {}),
    ("EDMEulerScheduler", {}),
    ("EDMEulerScheduler", {"sigma_max": 120.0}),
    ("EulerDiscreteScheduler", CONTINUOUS | {"use_karras_sigmas": True, "sigma_max": 700.0}),
    ("ScoreSdeVeScheduler", {}),
]


def scheduler_classes() -> dict[str, Any]:
    # By module, because diffusers' exports omit deprecated classes and stub unavailable ones.
    modules = pkgutil.walk_packages(diffusers.schedulers.__path__, "diffusers.schedulers.")
    return {
        name: value
        for module in modules
        if not module.ispkg
        for name, value in vars(importlib.import_module(module.name)).items()
        if name.endswith("Scheduler") and inspect.isclass(value)
    }


def sample_table(scheduler_class: Any, config: dict[str, Any]) -> dict[int, float] | None:
    """A few entries of ᾱ by index, the last included, or None if diffusers refuses the config."""
    if "trained_betas" in config:
        # RePaintScheduler takes only an array.
        config = config | {"trained_betas": np.array(config["trained_betas"])}
    try:
        scheduler = scheduler_class.from_config(config)
    except NotImplementedError, ValueError:
        return None
    if hasattr(scheduler, "alphas_cumprod"):
        table = scheduler.alphas_cumprod.tolist()
    else:
        table = (scheduler.sqrt_alphas_cumprod.double() ** 2).tolist()
    steps = len(table)
    indices = (0, 1, steps // 4, steps // 2, 3 * steps // 4, steps - 2, steps - 1)
    return {index: float(f"{table[index]:.9g}") for index in indices}


def sample_noising(scheduler_class: Any, config: dict[str, Any]) -> dict[str, list[float]]:
    """The factors on x₀ and on ε at four times, which are the scheduler's σ except under VE."""
    found = defaultdict(list)
    one, zero = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1)
    for step in range(4):
        scheduler = scheduler_class.from_config(config)
        scheduler.set_timesteps(4)
        timestep, t = scheduler.timesteps[step : step + 1], scheduler.sigmas[step]
        if hasattr(scheduler, "discrete_sigmas"):
            last = len(scheduler.discrete_sigmas) - 1
            timestep, t = torch.tensor([last * step // 3]), last * step // 3 / last
        found["t"].append(float(t))
        for name, x0, noise in (("alpha", one, zero), ("sigma", zero, one)):
            if hasattr(scheduler, "scale_noise"):
                found[name].append(scheduler.scale_noise(x0, timestep, noise).item())
            else:
                found[name].append(scheduler.add_noise(x0, noise, timestep).item())
    return found


def main() -> None:
    diffusers.logging.set_verbosity_error()
    classes = scheduler_classes()
    names = sorted(classes)
    with_table = [name for name in names if "alphas_cumprod" in inspect.getsource(classes[name])]

    cases = []
    for config in CONFIGS:
        classes_by_table = defaultdict(list)
        for name in with_table:
            classes_by_table[json.dumps(sample_table(classes[name], config))].append(name)
        for table, group in classes_by_table.items():
            cases.append({"config": config, "alphas_cumprod": json.loads(table), "classes": group})

    without_table = [name for name in names if name not in with_table]
    one_case_a_line = ",\n".join(json.dumps(case) for case in cases)
    noising = ",\n".join(
        json.dumps({"class": name, "config": config} | sample_noising(classes[name], config))
        for name, config in NOISING
    )
    OUTPUT.write_text(
        f'{{"diffusers": "{diffusers.__version__}",\n'
        f'"classes_without_table": {json.dumps(without_table)},\n'
        f'"noising": [\n{noising}\n],\n'
        f'"cases": [\n{one_case_a_line}\n]}}\n',
        encoding="utf-8",
    )
    print(f"Recorded {len(CONFIGS)} configs for {len(with_table)} classes in {OUTPUT}")


if __name__ == "__main__":
    main()
