"""The values in a config, and what to say of a bad one.

How each scheduler class of diffusers 0.44 turns its config into a schedule.

The table of ᾱ that a class builds from its config.
"""

import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float64

from .base import Schedule
from .discrete import MAX_ENTRIES, Discrete
from .processes import EDM, VE, Linear, RectifiedFlow

Config = Mapping[str, Any]


def flag(config: Config, field: str) -> bool:
    value = config.get(field)
    if value not in (None, False, True):
        raise bad_field(field, value, "true or false")
    return bool(value)


def is_number(value: object) -> bool:
    # float comes first because the check against Real is slow over a long table.
    return isinstance(value, (float, Real)) and not isinstance(value, bool)


def as_list(values: Any) -> Any:
    # Unlike np.asarray, tolist works for a torch tensor on any device and of any dtype.
    return values.tolist() if hasattr(values, "tolist") else values


def bad_field(field: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{field} is {reprlib.repr(value)}, but must be {wanted}.")


Table = Float64[np.ndarray, " steps"]
Curve = Float64[np.ndarray, " times"]


def _linear_betas(start: float, end: float, steps: int) -> Table:
    return np.linspace(start, end, steps)


def _scaled_linear_betas(start: float, end: float, steps: int) -> Table:
    return np.linspace(start**0.5, end**0.5, steps) ** 2


def _sigmoid_betas(start: float, end: float, steps: int) -> Table:
    return start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, steps)))


def _cosine_alpha_bar(t: Curve) -> Curve:
    return np.cos(np.pi / 2 * (t + 0.008) / 1.008) ** 2


def _laplace_alpha_bar(t: Curve) -> Curve:
    log_snr = np.where(t <= 0.5, -0.5, 0.5) * np.log(1 - np.abs(1 - 2 * t) + 1e-6)
    # The square root is diffusers' own: the usual relation is ᾱ = sigmoid(log-SNR).
    return (1 + np.exp(-log_snr)) ** -0.5


def _exp_alpha_bar(t: Curve) -> Curve:
    return np.exp(-12 * t)


# A `beta_schedule` is either a ramp from `beta_start` to `beta_end`, or a fixed curve of ᾱ.
BETA_RAMPS: Mapping[str, Callable[[float, float, int], Table]] = {
    "linear": _linear_betas,
    "scaled_linear": _scaled_linear_betas,
    "sigmoid": _sigmoid_betas,
}
ALPHA_BAR_CURVES: Mapping[str, Callable[[Curve], Curve]] = {
    "squaredcos_cap_v2": _cosine_alpha_bar,
    "laplace": _laplace_alpha_bar,
    "exp": _exp_alpha_bar,
}


def betas_along(curve: Callable[[Curve], Curve], steps: int) -> Table:
    """The betas that follow a curve of ᾱ over [0, 1], capped at 0.999."""
    alpha_bar = curve(np.arange(steps + 1) / steps)
    return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)


def divide_snr(alpha_bar: Table, scale: float) -> Table:
    """The table whose ᾱ / (1 − ᾱ) is smaller by a factor of `scale`."""
    return alpha_bar / (alpha_bar + scale * (1 - alpha_bar))


def rescale_to_zero_snr(alpha_bar: Table) -> Table:
    """Map √ᾱ affinely so that its first entry stays and its last becomes 0."""
    signal = np.sqrt(alpha_bar)
    return alpha_bar[0] * ((signal - signal[-1]) / (signal[0] - signal[-1])) ** 2


@dataclass(frozen=True)
class TableClass:
    """A class that has a table of ᾱ."""

    # Every field that the class reads. diffusers keeps other fields in the config, unused.
    defaults: Mapping[str, object]
    # The first is what a class that does not read `beta_schedule` uses.
    beta_schedules: tuple[str, ...] = ("linear", "scaled_linear", "squaredcos_cap_v2")
    # The last ᾱ under `rescale_betas_zero_snr`. Classes that divide by √ᾱ stop short of 0.
    rescaled_end: float = 0.0


@dataclass(frozen=True)
class ProcessClass:
    """A class whose process is in closed form."""

    process: Callable[..., Schedule]
    # The fields that are the process's parameters.
    defaults: Mapping[str, float] = field(default_factory=dict)
    # Into how many pieces the class cuts the process, unless its `stages` field says otherwise.
    stages: int | None = None


@dataclass(frozen=True)
class OtherClass:
    """A class whose process is none of ours, and what to tell someone who brings one."""

    kind: str
    remedy: str = "Use the config of a model that adds Gaussian noise, such as a DDPM or DDIM one."


FLOW_MATCHING = ProcessClass(RectifiedFlow)
_STAGED_FLOW = ProcessClass(RectifiedFlow, stages=3)
EDM_CLASS = ProcessClass(EDM, {"sigma_max": 80.0})
REVERSED_FLOW = OtherClass(
    "flow matching whose time runs the other way, from noise at 0 to data at 1",
    "Use RectifiedFlow() with t = 1 − its time, and negate the model's velocity.",
)
_TOKENS = OtherClass("diffusion over discrete tokens, with no Gaussian noise")
_CONTINUOUS_ANGLE = OtherClass(
    "a continuous trigonometric schedule with no table", "Give its ᾱ(t) to FromAlphaBar."
)

_DDPM = {
    "num_train_timesteps": 1000,
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "trained_betas": None,
}
_LATENT_ENDS = _DDPM | {"beta_start": 0.00085, "beta_end": 0.012}
_LATENT = _LATENT_ENDS | {"beta_schedule": "scaled_linear"}
_RESCALES = {"rescale_betas_zero_snr": False}
_USUAL = TableClass.beta_schedules
_COSINE = "squaredcos_cap_v2"

CLASSES: Mapping[str, TableClass | ProcessClass | OtherClass] = {
    "CogVideoXDDIMScheduler": TableClass(_LATENT | _RESCALES | {"snr_shift_scale": 3.0}),
    "CogVideoXDPMScheduler": TableClass(_LATENT | _RESCALES | {"snr_shift_scale": 3.0}),
    "ConsistencyDecoderScheduler": TableClass({"num_train_timesteps": 1024}, (_COSINE,)),
    "DDIMInverseScheduler": TableClass(_DDPM | _RESCALES),
    "DDIMParallelScheduler": TableClass(_DDPM | _RESCALES),
    "DDIMScheduler": TableClass(_DDPM | _RESCALES),
    "DDPMParallelScheduler": TableClass(_DDPM | _RESCALES, (*_USUAL, "sigmoid", "laplace")),
    "DDPMScheduler": TableClass(_DDPM | _RESCALES, (*_USUAL, "sigmoid", "laplace")),
    "DEISMultistepScheduler": TableClass(_DDPM),
    "DPMSolverMultistepInverseScheduler": TableClass(_DDPM),
    "DPMSolverMultistepScheduler": TableClass(_DDPM | _RESCALES, rescaled_end=2**-24),
    "DPMSolverSDEScheduler": TableClass(_LATENT_ENDS),
    "DPMSolverSinglestepScheduler": TableClass(_DDPM),
    "EulerAncestralDiscreteScheduler": TableClass(_DDPM | _RESCALES, rescaled_end=2**-24),
    "EulerDiscreteScheduler": TableClass(_DDPM | _RESCALES, rescaled_end=2**-24),
    "HeunDiscreteScheduler": TableClass(_LATENT_ENDS, (*_USUAL, "exp")),
    "KDPM2AncestralDiscreteScheduler": TableClass(_LATENT_ENDS),
    "KDPM2DiscreteScheduler": TableClass(_LATENT_ENDS),
    "LCMScheduler": TableClass(_LATENT | _RESCALES),
    "LMSDiscreteScheduler": TableClass(_DDPM),
    "PNDMScheduler": TableClass(_DDPM),
    "RePaintScheduler": TableClass(_DDPM, (*_USUAL, "sigmoid")),
    "SASolverScheduler": TableClass(_DDPM),
    "TCDScheduler": TableClass(_LATENT | _RESCALES),
    "UnCLIPScheduler": TableClass(
        {"num_train_timesteps": 1000, "beta_schedule": _COSINE}, (_COSINE,)
    ),
    "UniPCMultistepScheduler": TableClass(_DDPM | _RESCALES, rescaled_end=2**-24),
    "FlowMapEulerDiscreteScheduler": FLOW_MATCHING,
    "FlowMatchEulerDiscreteScheduler": FLOW_MATCHING,
    "FlowMatchHeunDiscreteScheduler": FLOW_MATCHING,
    "FlowMatchLCMScheduler": FLOW_MATCHING,
    "HeliosDMDScheduler": _STAGED_FLOW,
    "HeliosScheduler": _STAGED_FLOW,
    "LTXEulerAncestralRFScheduler": FLOW_MATCHING,
    "MiniMaxH3Scheduler": REVERSED_FLOW,
    "PiflowScheduler": FLOW_MATCHING,
    "RFD4ProteinaScheduler": REVERSED_FLOW,
    "CMStochasticIterativeScheduler": EDM_CLASS,
    "CosineDPMSolverMultistepScheduler": ProcessClass(EDM, {"sigma_max": 500.0}),
    "EDMDPMSolverMultistepScheduler": EDM_CLASS,
    "EDMEulerScheduler": EDM_CLASS,
    "KarrasVeScheduler": ProcessClass(VE, {"sigma_min": 0.02, "sigma_max": 100.0}),
    "ScoreSdeVeScheduler": ProcessClass(VE, {"sigma_min": 0.01, "sigma_max": 1348.0}),
    "AmusedScheduler": _TOKENS,
    "BlockRefinementScheduler": _TOKENS,
    "DiscreteDDIMScheduler": _TOKENS,
    "EntropyBoundScheduler": _TOKENS,
    "VQDiffusionScheduler": _TOKENS,
    "ScoreSdeVpScheduler": ProcessClass(Linear, {"beta_min": 0.1, "beta_max": 20.0}),
    "DDPMWuerstchenScheduler": _CONTINUOUS_ANGLE,
    "IPNDMScheduler": _CONTINUOUS_ANGLE,
    "SCMScheduler": _CONTINUOUS_ANGLE,
}


RAMP_FIELDS = ("beta_schedule", "num_train_timesteps", "beta_start", "beta_end")


def build_table(config: Config, scheduler: TableClass, name: str | None) -> Discrete:
    fields = {key: config.get(key, default) for key, default in scheduler.defaults.items()}

    schedule = Discrete(_betas(fields, scheduler.beta_schedules, name or "diffusers"))
    if (scale := fields.get("snr_shift_scale", 1)) != 1:
        if not (is_number(scale) and 0 < scale <= sys.float_info.max):
            raise bad_field("snr_shift_scale", scale, "a positive, finite number")
        schedule = Discrete.from_alphas_cumprod(divide_snr(schedule.alphas_cumprod, float(scale)))
    if flag(fields, "rescale_betas_zero_snr"):
        schedule = _rescaled(schedule.alphas_cumprod, scheduler.rescaled_end)
    return schedule


def class_from_fields(config: Config) -> TableClass:
    """Stand in for a missing `_class_name`, where every class would give the same table."""
    needed: tuple[str, ...] = RAMP_FIELDS
    if config.get("trained_betas") is not None:
        needed = ("trained_betas",)
    elif config.get("beta_schedule") in tuple(ALPHA_BAR_CURVES):
        needed = ("beta_schedule", "num_train_timesteps")

    if missing := [field for field in needed if field not in config]:
        raise ValueError(
            f"This is not a scheduler config: it has no _class_name, and no {', '.join(missing)}. "
            "Pass the model's scheduler_config.json, or add what is missing."
        )
    if flag(config, "rescale_betas_zero_snr") or config.get("snr_shift_scale", 1) != 1:
        raise ValueError(
            "The config has no _class_name, and classes differ on rescale_betas_zero_snr and "
            "snr_shift_scale. Add _class_name, or pass the scheduler object, not its config."
        )
    return TableClass(dict.fromkeys(needed), (*BETA_RAMPS, *ALPHA_BAR_CURVES))


def _betas(fields: Config, beta_schedules: tuple[str, ...], class_name: str) -> Table:
    if fields.get("trained_betas") is not None:
        return _trained_betas(as_list(fields["trained_betas"]))

    steps = fields["num_train_timesteps"]
    if not (is_number(steps) and 1 <= steps <= MAX_ENTRIES and steps == int(steps)):
        raise bad_field("num_train_timesteps", steps, f"a whole number from 1 to {MAX_ENTRIES:,}")
    shape = fields.get("beta_schedule", beta_schedules[0])
    if shape not in beta_schedules:
        choices = ", ".join(beta_schedules)
        raise bad_field("beta_schedule", shape, f"one that {class_name} has: {choices}")
    if shape in ALPHA_BAR_CURVES:
        return betas_along(ALPHA_BAR_CURVES[shape], int(steps))

    for end in ("beta_start", "beta_end"):
        if not (is_number(fields[end]) and 0 <= fields[end] <= 1):
            raise bad_field(end, fields[end], "a number from 0 to 1")
    return BETA_RAMPS[shape](float(fields["beta_start"]), float(fields["beta_end"]), int(steps))


def _trained_betas(betas: object) -> Table:
    if not (isinstance(betas, list | tuple) and 1 <= len(betas) <= MAX_ENTRIES):
        raise bad_field("trained_betas", betas, f"null, or a list of 1 to {MAX_ENTRIES:,} numbers")
    for index, beta in enumerate(betas):
        if not (is_number(beta) and 0 <= beta <= 1):
            raise bad_field(f"trained_betas[{index}]", beta, "a number from 0 to 1")
    return np.asarray(betas, dtype=np.float64)


def _rescaled(alpha_bar: Table, end: float) -> Discrete:
    if alpha_bar[0] == alpha_bar[-1]:
        raise ValueError(
            "rescale_betas_zero_snr keeps the first ᾱ and sends the last to 0, but here they are "
            "equal. Turn it off, or use at least two steps with positive betas."
        )
    alpha_bar = rescale_to_zero_snr(alpha_bar)
    # diffusers sets the end to 2⁻²⁴ even above the entry before it, but ᾱ cannot rise.
    return Discrete.from_alphas_cumprod(np.append(alpha_bar[:-1], min(end, alpha_bar[-2])))
