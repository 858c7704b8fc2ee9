"""What a scheduler's timesteps mean, and what it expects of a network."""

import dataclasses
import inspect
from typing import Any, Literal

import numpy as np

from ..._samplers.model import ExactModel
from ..._schedules.base import Schedule
from ..._schedules.diffusers_classes import CLASSES
from ..._schedules.diffusers_config import from_diffusers, has_sigma_ladder
from ..._schedules.discrete import Discrete
from ..._schedules.processes import EDM, RectifiedFlow
from .libraries import library

_NO_PLAIN_LOOP = {
    "CMStochasticIterativeScheduler": "its network is a consistency function with its own scaling",
    "ConsistencyDecoderScheduler": "it takes two fixed steps of a consistency decoder",
    "FlowMapEulerDiscreteScheduler": "its network predicts a mean velocity between two times",
    "HeliosDMDScheduler": "it samples in stages, each at a resolution of its own",
    "HeliosScheduler": "it samples in stages, each at a resolution of its own",
    "KarrasVeScheduler": "its pipeline holds part of each step",
    "PiflowScheduler": "its network predicts a policy, not one velocity",
    "RePaintScheduler": "it inpaints, and needs an image and a mask",
    "ScoreSdeVeScheduler": "its pipeline holds part of each step",
    "ScoreSdeVpScheduler": "its pipeline holds part of each step",
}
_PREDICTIONS = {"epsilon": "noise", "sample": "x0", "v_prediction": "velocity"}
_DISTILLED = frozenset({"LCMScheduler", "TCDScheduler", "FlowMatchLCMScheduler"})
_INVERSES = frozenset({"DDIMInverseScheduler", "DPMSolverMultistepInverseScheduler"})
# How far a timestep moves: to the nearest log σ of a table, or by truncation in a flow.
_ROUNDED, _TRUNCATED = 0.6, 1.05


@dataclasses.dataclass(frozen=True)
class Convention:
    schedule: Any
    kind: Literal["table", "flow", "edm"]  # Whether a timestep is an index, a time or a code for σ.
    names: frozenset[str]  # Of the scheduler's class and its bases.
    fields: dict[str, Any]  # Those of the config that the class reads.
    ignored: list[str]
    prediction: str

    @property
    def inverts(self) -> bool:
        return bool(self.names & _INVERSES)

    @property
    def distilled(self) -> bool:
        """Whether it is meant for a network that is distilled for a few steps."""
        return bool(self.names & _DISTILLED or self.fields.get("stochastic_sampling"))

    @property
    def learns_variance(self) -> bool:
        learned = self.fields.get("variance_type") in ("learned", "learned_range")
        return learned and self.kind == "table"

    def time(self, timestep: Any) -> Any:
        """What the model takes for a timestep: an index, a time or σ."""
        if self.kind == "table":
            return timestep
        if self.kind == "flow":
            return timestep / self.fields.get("num_train_timesteps", 1000)
        if "CosineDPMSolverMultistepScheduler" in self.names:
            return np.tan(timestep * np.pi / 2)
        return np.exp(4 * timestep)

    def rounding(self, timesteps: Any) -> float:
        if self.kind == "table":
            return _ROUNDED
        return 0.0 if timesteps.is_floating_point() else _TRUNCATED

    def alpha_and_sigma(self, timestep: Any) -> tuple[Any, Any]:
        t = self.time(timestep)
        if self.kind == "table":
            table = np.append(1.0, self.schedule.alphas_cumprod)
            alpha_bar = np.interp(t + 1, np.arange(len(table)), table)
            return np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
        return (np.ones_like(t) if isinstance(self.schedule, EDM) else 1 - t), t

    def variance(self, timestep: Any, next_timestep: Any) -> float:
        """A network's output for the posterior's variance β̃, which is the ideal one on a point."""
        if self.fields["variance_type"] == "learned_range":
            return -1.0
        ends = np.array([float(timestep), -1 if next_timestep is None else float(next_timestep)])
        alpha, sigma = self.alpha_and_sigma(ends)
        # From a state with no signal, a step keeps nothing.
        kept = alpha[0] / alpha[1] if alpha[0] else 0
        return (sigma[1] / sigma[0]) ** 2 * (1 - kept**2)

    def network(self, model: ExactModel, scaled: np.ndarray, timestep: float) -> np.ndarray:
        """What a perfectly trained network returns for the input that a pipeline gives it."""
        t = float(self.time(timestep))
        if self.kind == "flow":
            return model.velocity(scaled, t)
        if self.kind == "table":
            return getattr(model, _PREDICTIONS[self.prediction])(scaled, t)
        # The preconditioning of Karras, Aittala, Aila and Laine (2022), undone.
        sigma_data = self.fields.get("sigma_data", 1.0)
        size = np.hypot(t, sigma_data)
        x = scaled.astype(np.float64) * size
        output = (model.denoise(x, t) - (sigma_data / size) ** 2 * x) * size
        sign = -1 if self.prediction == "v_prediction" else 1
        return (sign * output / (t * sigma_data)).astype(scaled.dtype)


def convention_of(scheduler: Any) -> Convention:
    if not hasattr(scheduler, "set_timesteps") or isinstance(scheduler, type):
        raise ValueError(
            f"Expected a diffusers scheduler object, such as pipeline.scheduler, not "
            f"{scheduler!r:.60}. For a config file or a model's folder, run `vpsde audit`."
        )
    names = frozenset(base.__name__ for base in type(scheduler).__mro__)
    for name in names & _NO_PLAIN_LOOP.keys():
        raise ValueError(
            f"{name} has no sampling loop that can be audited alone: {_NO_PLAIN_LOOP[name]}. "
            "Write its loop as a function, and pass that to verify.sampler."
        )
    config, schedule = scheduler.config, _process(scheduler)
    prediction = config.get("prediction_type", "epsilon")
    kind: Literal["table", "flow", "edm"] = "flow"
    if config.get("timestep_type") == "continuous" and prediction == "v_prediction":
        kind, schedule = "edm", EDM(config.get("sigma_max") or float(scheduler.sigmas.max()))
    elif hasattr(scheduler, "precondition_inputs"):
        kind = "edm"
    elif not isinstance(schedule, RectifiedFlow | EDM):
        kind = "table"
    if kind == "table" and not (isinstance(schedule, Discrete) and prediction in _PREDICTIONS):
        raise ValueError(
            f"There is no ideal network for prediction_type {prediction!r} on {schedule}. "
            f"Use one of {', '.join(_PREDICTIONS)}, with a table of betas."
        )
    read = _fields_read(scheduler, names)
    fields = {key: value for key, value in config.items() if key in read}
    ignored = sorted(key for key in config.keys() - read if not key.startswith("_"))
    return Convention(schedule, kind, names, fields, ignored, prediction)


def _fields_read(scheduler: Any, names: frozenset[str]) -> set[str]:
    """diffusers keeps every field in the config, but gives a class only those that it takes."""
    classes = list(type(scheduler).__mro__)
    if "LTXEulerAncestralRFScheduler" in names:  # It has this class make its grid.
        classes.append(library("diffusers").FlowMatchEulerDiscreteScheduler)
    read = {name for kind in classes for name in inspect.signature(kind).parameters}
    # A ladder looks its ends up in the config.
    return read | {"sigma_min", "sigma_max"} if has_sigma_ladder(scheduler.config) else read


def _process(scheduler: Any) -> Schedule:
    """A subclass is held to the process of its base, which the audit then checks."""
    lineage = [base.__name__ for base in type(scheduler).__mro__]
    name = next((name for name in lineage if name in CLASSES), lineage[0])
    schedule = from_diffusers({**scheduler.config, "_class_name": name})
    if isinstance(schedule, Discrete) and hasattr(scheduler, "alphas_cumprod"):
        return from_diffusers(scheduler)  # It refuses a table that is not the config's.
    return schedule
