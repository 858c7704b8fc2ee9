"""Audit diffusers' VP, EDM and flow schedulers, and confirm each failure without vpsde_jax.

Usage: python experiments/audit_diffusers.py [CLASS ...]
"""

import inspect
import itertools
import sys

import diffusers
import numpy as np
import torch

import vpsde_jax as vp

STEPS = [4, 20, 30, 50]
FINE_STEPS = [100, 250]  # The verdict also runs more steps than it is given, to see the limit.
STABLE_DIFFUSION = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
CLASSES = """
    DDPM DDPMParallel DDIM DDIMParallel PNDM DEISMultistep DPMSolverMultistep DPMSolverSinglestep
    UniPCMultistep SASolver EulerDiscrete EulerAncestralDiscrete HeunDiscrete KDPM2Discrete
    KDPM2AncestralDiscrete LMSDiscrete LCM TCD CogVideoXDDIM CogVideoXDPM UnCLIP DDIMInverse
    DPMSolverMultistepInverse EDMEuler EDMDPMSolverMultistep FlowMatchEulerDiscrete
    FlowMatchHeunDiscrete FlowMatchLCM LTXEulerAncestralRF CosineDPMSolverMultistep DPMSolverSDE
""".split()  # noqa: SIM905
VARIANTS = [
    *({"timestep_spacing": spacing} for spacing in ("leading", "trailing", "linspace")),
    *({f"use_{levels}_sigmas": True} for levels in ("karras", "exponential", "beta")),
    {"sigma_schedule": "exponential"},
    {"shift": 3.0},
    {"variance_type": "learned_range"},
    *({"prediction_type": kind} for kind in ("epsilon", "v_prediction", "sample")),
    {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0},
]


def configurations(kind):
    """The class's defaults with Stable Diffusion's betas, and each variant that it takes."""
    defaults = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
    betas = STABLE_DIFFUSION if "beta_start" in defaults else {}
    yield "default", betas
    for variant in VARIANTS:
        name, value = next(iter(variant.items()))
        if variant.keys() <= defaults.keys() and defaults[name] != value:
            yield name if value is True else f"{name}={value}", betas | variant


def index_of(alpha_bar, scheduler):
    table = scheduler.alphas_cumprod.double().numpy()
    return np.interp(-np.log(alpha_bar), -np.log(table), np.arange(len(table)))


def confirm_loop(scheduler, steps):
    """Where the loop's mean is, for data at one large point and a model that knows the point."""
    point, table = 1e6, scheduler.alphas_cumprod.double().numpy()
    scheduler.register_to_config(clip_sample=False)
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    flow = scheduler.config.get("use_flow_sigmas")
    timesteps, x, old = list(scheduler.timesteps), None, None
    for call, t in enumerate(timesteps):
        alpha = np.exp(np.interp(float(t), np.arange(len(table)), np.log(table)) / 2)
        sigma = np.sqrt(1 - alpha**2)
        if flow:
            alpha, sigma = 1 - float(t) / 1000, float(t) / 1000
        if x is None:
            x = torch.full((1, 3, 1, 1), point * (1 if scheduler.init_noise_sigma > 1 else alpha))
        seen = scheduler.scale_model_input(x, t)
        if not torch.isfinite(seen).all():
            return f"call {call + 1} is given {seen.max().item()}"
        signal = seen.mean().item() / point
        at = 1000 * (1 - signal) if flow else index_of(signal**2, scheduler)
        if abs(at - float(t)) > (1.05 if flow else 0.6):
            return f"call {call + 1} names {float(t):g} for a state at {at:.1f}"
        noise = (seen - alpha * point) / sigma
        outputs = {"epsilon": noise, "v_prediction": alpha * noise - sigma * point}
        outputs["flow_prediction"] = noise - point
        output = outputs.get(scheduler.config.prediction_type, torch.full_like(x, point))
        if scheduler.config.get("variance_type") == "learned_range":
            output = torch.cat([output, -torch.ones_like(output)], dim=1)
        if isinstance(scheduler, diffusers.CogVideoXDPMScheduler):
            x, old = scheduler.step(output, old, t, timesteps[call - 1] if call else None, x)
            continue
        try:
            x = scheduler.step(output, t, x).prev_sample
        except Exception as error:
            return f"call {call + 1} raises {type(error).__name__}"
    signal = x.mean().item() / point
    return None if table[0] ** 0.5 - 1e-4 < signal < 1 + 1e-4 else f"it ends at {signal:.4g}·x₀"


def confirm_inversion(scheduler, steps):
    """Whether an inversion rises from its first level, and stays finite."""
    scheduler.set_timesteps(steps)
    first, last = scheduler.timesteps[[0, -1]].tolist()
    if first > last:
        return f"its timesteps fall, from {first} to {last}"
    timesteps, sigmas = len(scheduler.timesteps), len(getattr(scheduler, "sigmas", ()))
    if sigmas > timesteps + 1:
        return f"it drops repeated timesteps but not their σ: {timesteps} are left for {sigmas}"
    for t, sigma in zip(scheduler.timesteps, getattr(scheduler, "sigmas", ()), strict=False):
        if abs((at := index_of(1 / (1 + float(sigma) ** 2), scheduler)) - float(t)) > 0.6:
            return f"timestep {float(t):g} has the σ of {at:.1f}"
    stride, gaps = 1000 // steps, set(scheduler.timesteps.diff().tolist())
    if isinstance(scheduler, diffusers.DDIMInverseScheduler) and gaps != {stride}:
        return f"it always steps by {stride}, but its timesteps are {max(gaps)} apart too"
    x = scheduler.step(torch.zeros(1, 1), scheduler.timesteps[0], torch.ones(1, 1)).prev_sample
    if not torch.isfinite(x).all():
        return f"its first step gives {x.item()}"
    if getattr(scheduler, "step_index", 1) != 1:
        return f"timestep {first} repeats, so its first step starts from the second σ"
    return None


def confirm_formulas(scheduler, steps):
    """Each formula's factors on x₀ and ε, against the scheduler's own table."""
    scheduler.set_timesteps(steps)
    x0, noise = torch.eye(2).reshape(2, 1, 2, 1, 1)
    methods = [name for name in ("add_noise", "get_velocity") if hasattr(scheduler, name)]
    for method, t in itertools.product(methods, scheduler.timesteps[:: scheduler.order]):
        on_x0, on_noise = getattr(scheduler, method)(x0, noise, t[None]).ravel().tolist()
        signal = on_noise if method == "get_velocity" else on_x0
        at = index_of(signal**2 / (on_x0**2 + on_noise**2), scheduler)
        if abs(at - float(t)) > 0.6:
            return f"{method} gives timestep {float(t):g} the factors of {at:.1f}"
    return None


def confirm(scheduler, steps, cause):
    """What goes wrong in the part that a report's `cause` points to, or None."""
    if cause == "coefficients":
        return confirm_formulas(scheduler, steps)
    if "Inverse" in type(scheduler).__name__:
        return confirm_inversion(scheduler, steps)
    return confirm_loop(scheduler, steps)


def audit(kind, config):
    """The verdict, and for a failure the counts at which the loop alone confirms it."""
    try:
        report = vp.verify.scheduler(kind(**config), steps=STEPS)
    except (ValueError, NotImplementedError) as error:
        return "refused", str(error).splitlines()[0][:150]
    if report.verdict != "fail":
        return report.verdict, ""
    if not report.rows and not hasattr(kind(**config), "alphas_cumprod"):
        return "fail", f"{report.message} | The exception is the class's own"
    found = {steps: confirm(kind(**config), steps, report.cause) for steps in STEPS + FINE_STEPS}
    counts = [steps for steps in found if found[steps]]
    confirmed = f"At {counts} steps: {found[counts[0]]}" if counts else "NOT CONFIRMED"
    return "fail", f"{report.message} | {confirmed}"


if __name__ == "__main__":
    diffusers.utils.logging.set_verbosity_error()
    print(f"diffusers {diffusers.__version__}\n")
    print("| Class | Configuration | Verdict | Report | Without vpsde_jax |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or CLASSES:
        kind = getattr(diffusers, f"{name}Scheduler")
        for label, config in configurations(kind):
            print(f"| {name} | {label} | {' | '.join(audit(kind, config))} |", flush=True)
