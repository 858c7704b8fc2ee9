"""How each scheduler class of diffusers 0.44 turns its config into a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float64

from ..base import Schedule
from ..formulas import Linear
from ..processes import EDM, VE, RectifiedFlow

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
