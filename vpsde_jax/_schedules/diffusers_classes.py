"""What each scheduler class of diffusers 0.44 makes of its config.

`CLASSES` has a row for each class. The row is a `TableClass` if the class builds a table of ᾱ, and
a `ProcessClass` if its process has a closed form. For a process that this package does not have,
the row is the text of the refusal. `diffusers_config.py` applies a row to a config.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from .base import Schedule
from .processes import EDM, VE, Linear, RectifiedFlow

Table = Float64[np.ndarray, " steps"]


def _laplace_alpha_bar(t: Table) -> Table:
    log_snr = np.where(t <= 0.5, -0.5, 0.5) * np.log(1 - np.abs(1 - 2 * t) + 1e-6)
    # The square root is diffusers' own: the usual relation is ᾱ = sigmoid(log-SNR).
    return (1 + np.exp(-log_snr)) ** -0.5


# A `beta_schedule` is either a ramp of n betas from `beta_start` to `beta_end`, or a fixed curve of
# ᾱ over [0, 1]. All of the numbers are diffusers' own.
BETA_RAMPS: Mapping[str, Callable[[float, float, int], Table]] = {
    "linear": np.linspace,
    "scaled_linear": lambda start, end, n: np.linspace(start**0.5, end**0.5, n) ** 2,
    "sigmoid": lambda start, end, n: start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, n))),
}
ALPHA_BAR_CURVES: Mapping[str, Callable[[Table], Table]] = {
    "squaredcos_cap_v2": lambda t: np.cos(np.pi / 2 * (t + 0.008) / 1.008) ** 2,
    "laplace": _laplace_alpha_bar,
    "exp": lambda t: np.exp(-12 * t),
}
MAX_CURVE_BETA = 0.999
_USUAL = ("linear", "scaled_linear", "squaredcos_cap_v2")


class TableClass(NamedTuple):
    """A class that has a table of ᾱ."""

    # Every field that the class reads. diffusers keeps other fields in the config, unused.
    defaults: Mapping[str, object]
    # The first is what a class that does not read `beta_schedule` uses.
    beta_schedules: tuple[str, ...] = _USUAL
    # The last ᾱ under `rescale_betas_zero_snr`. Classes that divide by √ᾱ stop short of 0.
    rescaled_end: float = 0.0


class ProcessClass(NamedTuple):
    """A class whose process is in closed form."""

    process: Callable[..., Schedule]
    # The fields that are the process's parameters.
    defaults: Mapping[str, float] = {}
    # Into how many pieces the class cuts the process, unless its `stages` field says otherwise.
    stages: int | None = None


FLOW_MATCHING = ProcessClass(RectifiedFlow)
_STAGED_FLOW = ProcessClass(RectifiedFlow, stages=3)
EDM_CLASS = ProcessClass(EDM, {"sigma_max": 80.0})
REVERSED_FLOW = (
    "flow matching whose time runs the other way, from noise at 0 to data at 1. "
    "Use RectifiedFlow() with t = 1 − its time, and negate the model's velocity."
)
_TOKENS = (
    "diffusion over discrete tokens, with no Gaussian noise. "
    "Use the config of a model that adds Gaussian noise, such as a DDPM or DDIM one."
)
_TRIGONOMETRIC = "a continuous trigonometric schedule with no table. Give its ᾱ(t) to FromAlphaBar."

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
_COSINE = "squaredcos_cap_v2"

CLASSES: Mapping[str, TableClass | ProcessClass | str] = {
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
    "DDPMWuerstchenScheduler": _TRIGONOMETRIC,
    "IPNDMScheduler": _TRIGONOMETRIC,
    "SCMScheduler": _TRIGONOMETRIC,
}
