"""Call a user's sampler, and say plainly when that goes wrong."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._core.inputs import as_scalar, from_torch, require_real
from .._core.numerics import epsilon
from .._laws.mixture import Mixture
from .._schedules.base import Schedule, as_schedule
from .clock import Clock
from .host_mixture import HostMixture, Points
from .model import ExactModel
from .step_counts import StepCounts
from .watched_model import Call, Relay, Script, WatchedModel

# What a sampler raises, before its first call of the model, to refuse a step count.
REFUSALS = (ValueError, AssertionError, NotImplementedError)
Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], Any], Any]


class Raised(ValueError):
    """The sampler raised the exception in `__cause__`."""

    refusal: bool  # Whether it turned the count down before it began, as opposed to crashing.


class Run(NamedTuple):
    ends: Points
    spacing: float  # Of the type in which the ends came back.
    times: Float[np.ndarray, " uses"]  # What each use of the model named.
    calls: list[Call] | None  # None if the uses do not make whole calls.
    evaluations: int  # Calls for each path.
    complaint: str | None  # About the first call that was out of range.
    gave_mixture: bool


@dataclasses.dataclass(frozen=True)
class Runner:
    """A sampler, and all that stays the same from one of its runs to the next."""

    sample: Sampler
    ideal: ExactModel
    data: HostMixture
    counts: StepCounts
    seed: tuple[int, ...]
    start_given: bool
    name: str = "the sampler"
    relay: Relay = dataclasses.field(default_factory=Relay)

    @classmethod
    def of(
        cls,
        sample: Sampler,
        schedule: Schedule,
        mixture: Mixture,
        steps: Any,
        span: tuple[float | None, float],
        key: PRNGKeyArray,
    ) -> "Runner":
        """Check what the caller gave. `span` is `t_start` and `t_end`."""
        if not callable(sample):
            raise ValueError(f"sample must be a function (model, x, steps), not {sample!r}.")
        clock = Clock(as_schedule(schedule))
        ends = [as_scalar(clock.t_max if span[0] is None else span[0], "t_start"), span[1]]
        start, end = np.minimum(
            schedule.checked_times(ends, "t_start or t_end", float), clock.t_max
        )
        if start == end:
            raise ValueError(
                f"t_start and t_end are both {start:g}, so there is nothing to sample. For an "
                "inversion, pass t_start=0 too."
            )
        ideal = ExactModel(schedule, mixture, float(start), float(end))
        ideal.clock = clock
        seed = tuple(np.asarray(jax.random.key_data(key)).tolist())
        counts = StepCounts(steps, schedule.entries)
        return cls(sample, ideal, HostMixture(mixture), counts, seed, span[0] is not None)

    @property
    def clock(self) -> Clock:
        return self.ideal.clock

    @property
    def t_start(self) -> float:
        return self.ideal.t_start

    @property
    def t_end(self) -> float:
        return self.ideal.t_end

    @property
    def inverts(self) -> bool:
        return self.t_start < self.t_end

    def with_sampler(self, sample: Sampler) -> "Runner":
        return dataclasses.replace(self, sample=sample, name="the other sampler", relay=Relay())

    def random(self, *purpose: int) -> np.random.Generator:
        """Not NumPy's default generator, so a sampler's own seed cannot repeat these numbers."""
        return np.random.Generator(np.random.Philox([*purpose, *self.seed]))

    def start_for(self, first_call: float) -> float:
        """The time of the states that the sampler expects, unless the caller has chosen it."""
        clock, first_call = self.clock, float(first_call)
        lower = first_call < self.t_start * (1 - 1e-7) and clock.sigma(first_call) > 0
        return first_call if lower and self.t_start == clock.t_max else self.t_start

    def run(self, x: Points, count: int, script: Script | None = None) -> Run:
        model = WatchedModel(self.ideal, len(x), script, self.relay)
        try:
            # A NaN is judged where it shows, and must not depend on the caller's warning filters.
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                result = self.sample(model, x.astype(np.float32), self.counts.argument(count))
        except Exception as error:
            # A misuse of the model says more than the exception that follows from it.
            if model.complaint is None and not self.clock.were_not_indices(model.times):
                raised = Raised(
                    f"With {count} steps, {self.name} raised {type(error).__name__}: {error}\nIt "
                    f"is called as sample(model, x, steps), where x is a float32 NumPy array of "
                    f"shape {x.shape}, and the model returns NumPy arrays."
                )
                raised.refusal = isinstance(error, REFUSALS) and not model.times
                raise raised from error
            result = np.full(x.shape, np.nan)
        ends, calls = _as_states(result, x.shape), model.calls
        self.relay.uses = max(self.relay.uses, calls.uses)
        return Run(
            ends.astype(float),
            epsilon(ends),
            np.array(model.times),
            calls if calls.complete else None,
            len(calls) if calls.complete else round(model.rows_seen / len(x)),
            model.complaint,
            model.gave_mixture,
        )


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
