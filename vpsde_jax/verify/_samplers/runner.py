"""Call a user's sampler, and say plainly when that goes wrong."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..._core.host_arrays import from_torch
from ..._core.inputs import require_real
from ..._laws.mixture import Mixture
from ..._schedules.base import Schedule
from .._statistics.law import spacing_of
from .clock import Clock
from .exact_model import ExactModel
from .host_mixture import Points
from .step_counts import StepCounts
from .watched_model import Reading, WatchedModel

Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], Any], Any]

RIGHT_READING = Reading()


class Refusal(ValueError):
    """The sampler raised the exception in `__cause__`."""


class Run(NamedTuple):
    ends: Points
    spacing: float  # Of the type in which the ends came back.
    times: Float[np.ndarray, " calls"]  # What each call of the model named.
    complaint: str | None  # About the first call that was out of range.
    gave_mixture: bool


@dataclasses.dataclass(frozen=True)
class Runner:
    """A sampler, and all that stays the same from one of its runs to the next."""

    sample: Sampler
    schedule: Schedule
    clock: Clock
    counts: StepCounts
    t_start: float
    t_end: float
    seed: tuple[int, ...]

    @property
    def inverts(self) -> bool:
        return self.t_start < self.t_end

    def random(self, purpose: int) -> np.random.Generator:
        """Not NumPy's default generator, so a sampler's own seed cannot repeat these numbers."""
        return np.random.Generator(np.random.Philox([purpose, *self.seed]))

    def run(
        self,
        data: Mixture,
        x: Points,
        count: int,
        reading: Reading = RIGHT_READING,
        listener: Callable[..., None] | None = None,
    ) -> Run:
        span = (self.t_start, self.t_end)
        model = WatchedModel(self.schedule, data, span, self.clock, reading, listener)
        try:
            # A NaN is judged where it shows, and must not depend on the caller's warning filters.
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                result = self.sample(model, x.astype(np.float32), self.counts.argument(count))
        except Exception as error:
            # A misuse of the model says more than the exception that follows from it.
            if model.complaint is None and not self.clock.were_not_indices(model.times):
                raise Refusal(
                    f"With {count} steps, the sampler raised {type(error).__name__}: {error}\nIt "
                    f"is called as sample(model, x, steps), where x is a float32 NumPy array of "
                    f"shape {x.shape}, and the model returns NumPy arrays."
                ) from error
            result = np.full(x.shape, np.nan)
        ends = _as_states(result, x.shape)
        return Run(
            ends.astype(float),
            spacing_of(ends.dtype),
            np.array(model.times),
            model.complaint,
            model.gave_mixture,
        )


def _as_states(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    if result is None or isinstance(result, tuple | dict):
        raise ValueError(
            f"The sampler must return one array with the shape of x, {shape}, but returned "
            f"{'None' if result is None else 'a ' + type(result).__name__}."
        )
    ends = np.asarray(from_torch(result))
    require_real(ends.dtype, "The sampler's result")
    if ends.shape != shape:
        raise ValueError(f"The sampler must return the shape of x, {shape}, not {ends.shape}.")
    return ends
