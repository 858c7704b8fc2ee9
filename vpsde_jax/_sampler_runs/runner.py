"""Call a user's sampler, and say plainly when that goes wrong."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._core.host_arrays import from_torch
from .._core.inputs import as_scalar, require_real
from .._core.numerics import epsilon
from .._laws.mixture import Mixture
from .._schedules.base import Schedule, as_schedule
from .clock import Clock
from .exact_model import ExactModel
from .host_mixture import Points
from .step_counts import StepCounts
from .watched_model import Reading, Switchboard, WatchedModel

Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], Any], Any]

RIGHT_READING = Reading()


class Refusal(ValueError):
    """The sampler raised the exception in `__cause__`."""


class Run(NamedTuple):
    ends: Points
    spacing: float  # Of the type in which the ends came back.
    times: Float[np.ndarray, " calls"]  # What each call of the model named.
    evaluations: int  # Calls for each path, however the sampler divides its batch.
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
    switchboard: Switchboard = dataclasses.field(default_factory=Switchboard)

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
        model = WatchedModel(
            self.schedule, data, span, self.clock, reading, listener, self.switchboard
        )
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
            epsilon(ends),
            np.array(model.times),
            # Guidance stacks copies of the batch, in what is still one call.
            round(np.minimum(model.batch_sizes, len(x)).sum() / len(x)),
            model.complaint,
            model.gave_mixture,
        )


def make_runner(
    sample: Sampler,
    schedule: Schedule,
    steps: Any,
    t_start: float | None,
    t_end: float,
    key: PRNGKeyArray,
) -> Runner:
    """Check what the caller gave."""
    if not callable(sample):
        raise ValueError(f"sample must be a function (model, x, steps), not {sample!r}.")
    clock = Clock(as_schedule(schedule))
    ends = [as_scalar(clock.t_max if t_start is None else t_start, "t_start"), t_end]
    start, end = np.minimum(schedule.checked_times(ends, "t_start or t_end", float), clock.t_max)
    if start == end:
        raise ValueError(
            f"t_start and t_end are both {start:g}, so there is nothing to sample. For an "
            "inversion, pass t_start=0 too."
        )
    seed = tuple(np.asarray(jax.random.key_data(key)).tolist())
    counts = StepCounts(steps, schedule.entries)
    return Runner(sample, schedule, clock, counts, float(start), float(end), seed)


def _as_states(result: Any, shape: tuple[int, ...]) -> Any:
    if result is None or isinstance(result, tuple | dict):
        raise ValueError(
            f"The sampler must return one array with the shape of x, {shape}, but returned "
            f"{'None' if result is None else 'a ' + type(result).__name__}."
        )
    ends = np.asarray(from_torch(result))
    require_real(ends.dtype, "The sampler's result")
    if ends.shape != shape:
        raise ValueError(f"The sampler must return the shape of x, {shape}, not {ends.shape}.")
    return ends if jnp.issubdtype(ends.dtype, jnp.floating) else ends.astype(float)
