"""What a scheduler's timesteps mean, and what it expects of a network."""

import dataclasses
from typing import Any, Literal

import numpy as np

from ..._sampler_runs.exact_model import ExactModel
from ..._schedules.base import Schedule
from ..._schedules.diffusers.config import from_diffusers
from ..._schedules.discrete import Discrete
from ..._schedules.processes import EDM, RectifiedFlow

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


@dataclasses.dataclass(frozen=True)
class Convention:
    schedule: Schedule
    kind: Literal["table", "flow", "edm"]
    names: frozenset[str]  # Of the scheduler's class and its bases.
    prediction: str
    timesteps: int
    sigma_data: float

    def time(self, timestep: float) -> float:
        """What the model takes for a timestep: an index, a time or σ."""
        if self.kind == "table":
            return timestep
        if self.kind == "flow":
            return timestep / self.timesteps
        if "CosineDPMSolverMultistepScheduler" in self.names:
            return float(np.tan(timestep * np.pi / 2))
        return float(np.exp(4 * timestep))

    def network(self, model: ExactModel, scaled: np.ndarray, timestep: float) -> np.ndarray:
        """What a perfectly trained network returns for the input that a pipeline gives it."""
        t = self.time(timestep)
        if self.kind == "flow":
            return model.velocity(scaled, t)
        if self.kind == "table":
            return getattr(model, _PREDICTIONS[self.prediction])(scaled, t)
        # The preconditioning of Karras, Aittala, Aila and Laine (2022), undone.
        size = np.hypot(t, self.sigma_data)
        x = scaled.astype(np.float64) * size
        output = (model.denoise(x, t) - (self.sigma_data / size) ** 2 * x) * size
        sign = -1 if self.prediction == "v_prediction" else 1
        return (sign * output / (t * self.sigma_data)).astype(scaled.dtype)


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
    elif not isinstance(schedule, RectifiedFlow):
        kind = "table"
    if kind == "table" and not (isinstance(schedule, Discrete) and prediction in _PREDICTIONS):
        raise ValueError(
            f"There is no ideal network for prediction_type {prediction!r} on {schedule}. "
            f"Use one of {', '.join(_PREDICTIONS)}, with a table of betas."
        )
    timesteps, sigma_data = config.get("num_train_timesteps", 1000), config.get("sigma_data", 1.0)
    if not hasattr(scheduler, "precondition_inputs"):
        sigma_data = 1.0
    return Convention(schedule, kind, names, prediction, timesteps, sigma_data)


def _process(scheduler: Any) -> Schedule:
    """A subclass with no table is held to the process of its base, which the audit then checks."""
    if hasattr(scheduler, "alphas_cumprod"):
        return from_diffusers(scheduler)
    own = (base for base in type(scheduler).__mro__ if base.__module__.startswith("diffusers."))
    name = next(own, type(scheduler)).__name__
    return from_diffusers({**scheduler.config, "_class_name": name})
