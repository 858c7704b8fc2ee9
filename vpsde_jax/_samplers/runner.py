"""Run a user's sampler once, on a model that keeps what it is shown.

A "use" is one invocation of the model. A "call" is one time at which the model sees every path,
which takes several uses if the sampler splits its batch or asks twice for guidance. The model
predicts ideally, or else what a script dictates, which is how `reading` finds the coefficients.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from .._core.inputs import Numbers, as_scalar, from_torch, require_real
from .._core.numerics import epsilon
from .._laws.components import Components
from .._laws.mixture import Mixture
from .._schedules.base import Schedule, as_schedule
from .host_mixture import Points, Values
from .model import ExactModel, Node, Quantity, Unit, prediction_variance

Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], Any], Any]
Script = Callable[[int, slice], Points]  # The predictions for a call's number and some of its rows.

# What a sampler raises, before its first use of the model, to refuse a step count.
REFUSALS = (ValueError, AssertionError, NotImplementedError)
KEPT_PATHS = 512  # A limit on memory: a larger run on the mixture does not keep each call's states.


class Raised(ValueError):
    """The sampler raised the exception in `__cause__`."""

    refusal: bool  # Whether it turned the count down before it began, as opposed to crashing.


class Call(NamedTuple):
    at: Node
    quantity: Quantity
    unscaled: bool  # Whether the sampler gave x/α. `states` holds x all the same.
    states: Points
    predictions: Points


class Run(NamedTuple):
    ends: Points
    spacing: float  # Of the type in which the ends came back.
    times: Float[np.ndarray, " uses"]  # What each use of the model named.
    calls: list[Call] | None  # None if the uses do not make whole calls.
    evaluations: int  # Of the model, for each path.
    complaint: str | None  # About the first use that was out of range.
    read_mixture: bool  # Whether the sampler looked at `model.mixture`.


class Runner:
    """A sampler, and all that stays the same from one of its runs to the next."""

    def __init__(
        self,
        sample: Sampler,
        ideal: ExactModel,
        steps_for: Callable[[int], Any],
        key: PRNGKeyArray,
        name: str = "the sampler",
    ):
        """`steps_for` turns a count into the sampler's third argument."""
        if not callable(sample):
            raise ValueError(f"sample must be a function (model, x, steps), not {sample!r}.")
        self.sample, self.ideal, self._steps_for, self._name = sample, ideal, steps_for, name
        self.schedule, self.data = ideal.host_schedule, ideal._data
        self.t_start, self.t_end = ideal.t_start, ideal.t_end
        self.inverts = self.t_start < self.t_end
        self._key, self._seed = key, np.asarray(jax.random.key_data(key)).tolist()
        self.model: _WatchedModel  # That of the run which is under way.
        self.uses_in_a_call = 1  # The most times that one state of the mixture has been shown.

    def with_sampler(self, sample: Sampler, name: str, steps_for: Callable[[int], Any]) -> "Runner":
        return Runner(sample, self.ideal, steps_for, self._key, name)

    def random(self, *purpose: int) -> np.random.Generator:
        """Not NumPy's default generator, so a sampler's own seed cannot repeat these numbers."""
        return np.random.Generator(np.random.Philox([*purpose, *self._seed]))

    def start_for(self, first_call: float) -> float:
        """The time of the states that the sampler expects: that of its first call, by default."""
        lower = first_call < self.t_start * (1 - 1e-7) and self.schedule.sigma(first_call) > 0
        return float(first_call) if lower and self.t_start == self.schedule.t_max else self.t_start

    def run(self, x: Points, count: int, script: Script | None = None) -> Run:
        self.model = model = _WatchedModel(self, len(x), script)
        try:
            # A NaN is judged where it shows, and must not depend on the caller's warning filters.
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                result = self.sample(model, x.astype(np.float32), self._steps_for(count))
        except Exception as error:
            # A misuse of the model says more than the exception that follows from it.
            if model.complaint is None and not self.schedule.were_not_indices(model.times):
                raised = Raised(
                    f"With {count} steps, {self._name} raised {type(error).__name__}: {error}\nIt "
                    f"is called as sample(model, x, steps), where x is a float32 NumPy array of "
                    f"shape {x.shape}, and the model returns NumPy arrays."
                )
                raised.refusal = isinstance(error, REFUSALS) and not model.times
                raise raised from error
            result = np.full(x.shape, np.nan)
        ends, calls = _as_states(result, x.shape), model.calls
        self.uses_in_a_call = max(self.uses_in_a_call, calls.uses)
        return Run(
            ends.astype(float),
            epsilon(ends),
            np.array(model.times),
            calls if calls.complete else None,
            len(calls) if calls.complete else round(model.rows_seen / len(x)),
            model.complaint,
            model.read_mixture,
        )


def ideal_model(
    schedule: Schedule, mixture: Mixture, t_start: float | None, t_end: float
) -> ExactModel:
    """The model for the times that the caller gave, once they are checked."""
    model = ExactModel(as_schedule(schedule), mixture, 0.0, 0.0)
    t_max = model.host_schedule.t_max
    ends = [as_scalar(t_max if t_start is None else t_start, "t_start"), t_end]
    checked = schedule.checked_times(ends, "t_start or t_end", float)
    model.t_start, model.t_end = np.minimum(checked, t_max).tolist()
    if model.t_start == model.t_end:
        raise ValueError(
            f"t_start and t_end are both {model.t_end:g}, so there is nothing to sample. For an "
            "inversion, pass t_start=0 too."
        )
    return model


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


class _Calls(list[Call]):
    """Joins uses into calls. Micro-batches are taken to come in the order of their rows."""

    def __init__(self, paths: int, most_uses: float):
        """One state may be shown `most_uses` times in one call. Any more make a new call."""
        self.paths, self._most_uses = paths, most_uses
        self.regular, self.uses = True, 1
        # A sampler may take one block of rows all the way before it starts on the next.
        self._block = range(paths)
        self._number, self._filled = -1, paths  # The latest call, and how many rows it has.
        self._batches: dict[bytes, tuple[slice, int]] = {}  # Its batches' rows and uses.

    def place(self, x: Points, time: float) -> tuple[int, slice]:
        """The number of the call that the batch `x` belongs to, and its rows there."""
        same_time = self._number >= 0 and time == self[self._number].at.time
        key = x[:2].tobytes()
        rows, uses = self._batches.get(key, (slice(0), 0))
        may_repeat = same_time and 0 < uses < self._most_uses
        if may_repeat and np.array_equal(self[self._number].states[rows], x):
            self._batches[key], self.uses = (rows, uses + 1), max(self.uses, uses + 1)
            return self._number, rows
        if not (same_time and self._filled < self._block.stop):  # The next call begins.
            self._block = range(self._block.start, self._filled)
            if self._filled < self.paths and time == self[0].at.time and not same_time:
                self._block, self._number = range(self._filled, self.paths), -1  # The next block.
            self._number, self._filled, self._batches = self._number + 1, self._block.start, {}
        rows = slice(self._filled, self._filled + len(x))
        self._filled, self._batches[key] = rows.stop, (rows, 1)
        self.regular &= rows.stop <= self._block.stop
        return self._number, rows

    @property
    def complete(self) -> bool:
        return self.regular and len(self) > 0 and self._filled == self.paths


class _WatchedModel(ExactModel):
    """The model of one run. It follows `script` if there is one, and otherwise predicts ideally."""

    def __init__(self, runner: Runner, paths: int, script: Script | None):
        super().__init__(runner.ideal.schedule, runner.ideal.mixture, runner.t_start, runner.t_end)
        self.host_schedule, self._runner, self._script = runner.schedule, runner, script
        # On dictated predictions, a stage and the end of its step may be the same state.
        self.calls = _Calls(paths, np.inf if script is None else runner.uses_in_a_call)
        self.times: list[float] = []
        self.rows_seen, self.read_mixture = 0, False
        self.complaint: str | None = None

    @functools.cached_property
    def mixture(self) -> Mixture:
        self.read_mixture = True
        return _WatchedMixture(self._mixture, self)

    def _answer(self, quantity: Quantity, unit: Unit, x: Points, named: Values) -> Points:
        if not len(x):
            return x
        # An exception could not leave a JAX callback, so the run goes on and is judged afterwards.
        if self.complaint is None and (complaint := self._out_of_range(unit, named)):
            self.complaint = f"call {len(self.calls) + 1} gives the model {complaint}"
        schedule = self.host_schedule
        at = schedule.at(schedule.time_of(named, unit))
        self.times.append(float(np.ravel(at.time)[0]))
        self.calls.regular &= np.ndim(at.time) == 0
        if unit == "level":
            x, at = x * np.reshape(at.alpha, (-1, 1)), at._replace(sigma=at.alpha * np.abs(named))
        predictions = self._predictions(x, at, quantity, unit == "level")
        weights = schedule.on_state_and_prediction(quantity, at)
        on_state, on_prediction = (np.reshape(weight, (-1, 1)) for weight in weights)
        return on_state * x + on_prediction * predictions

    def _predictions(self, x: Points, at: Node, quantity: Quantity, unscaled: bool) -> Points:
        """Those for one use, which is also entered in its call."""

        def ideal(x: Points) -> Points:
            on_score = at.alpha * prediction_variance(at.sigma)
            return self._data.predict(x, at.alpha, at.sigma, 1.0, on_score)

        calls, (batch, copies) = self.calls, _without_copies(x)
        self.rows_seen += len(batch)
        number, rows = calls.place(batch, at.time) if calls.regular else (0, slice(0))
        if not calls.regular:
            return ideal(x)
        if number == len(calls):
            if number and self._script is None and calls.paths > KEPT_PATHS:
                storage = calls[0].states, calls[0].predictions
            else:
                storage = np.empty((calls.paths, x.shape[1])), np.empty((calls.paths, x.shape[1]))
            calls.append(Call(at, quantity, unscaled, *storage))
        predictions = ideal(batch) if self._script is None else self._script(number, rows)
        calls[number].states[rows], calls[number].predictions[rows] = batch, predictions
        calls.regular &= calls[number].at.time == at.time
        return predictions[copies]

    def _traced(
        self, quantity: Quantity, unit: Unit, data: Components, x: jax.Array, t: jax.Array
    ) -> jax.Array:
        """Compiled code calls back to the host, so that its uses are seen too."""
        in_jax = functools.partial(super()._traced, quantity, unit)
        on_host = _Callback(self._runner, quantity, unit)

        # The data is an argument, since a compilation is reused for other data.
        @jax.custom_jvp
        def predict(data: Components, x: jax.Array, t: jax.Array) -> jax.Array:
            result = jax.ShapeDtypeStruct(x.shape, x.dtype)
            t = jnp.broadcast_to(t, x.shape[:-1])
            return jax.pure_callback(on_host, result, x, t, vmap_method="broadcast_all")

        # Implicit solvers differentiate the model, which a callback does not allow.
        @predict.defjvp
        def differentiate(at: Any, along: Any) -> tuple[jax.Array, jax.Array]:
            moving = functools.partial(in_jax, at[0])
            return predict(*at), jax.jvp(moving, at[1:], along[1:])[1]

        return predict(data.cast(x.dtype), x, t)


@dataclasses.dataclass(frozen=True)
class _Callback:
    """It is equal in all runs of one sampler, so that JAX need not compile each run anew."""

    runner: Runner
    quantity: Quantity
    unit: Unit

    def __call__(self, x: Any, t: Any) -> np.ndarray:
        return self.runner.model._on_host(self.quantity, self.unit, x, t)


def _without_copies(x: Points) -> tuple[Points, Int[np.ndarray, " n"] | slice]:
    """Guidance stacks or interleaves 2 or 3 copies of a batch. This gives the batch, and the index
    into it that gives `x` back."""
    for copies in (2, 3):
        rows = len(x) // copies
        if len(x) % copies or rows < 2:
            continue
        # Equal starts are no copies. Looking at single numbers first also saves time.
        if x[0, 0] == x[rows, 0] != x[1, 0] and (x.reshape(copies, rows, -1) == x[:rows]).all():
            return x[:rows], np.arange(len(x)) % rows
        if x[0, 0] == x[1, 0] != x[copies, 0] and (x == x[::copies].repeat(copies, axis=0)).all():
            return x[::copies], np.arange(len(x)) // copies
    return x, slice(None)


class _WatchedMixture(Mixture):
    """`model.mixture`, whose predictions count as uses of the model."""

    model: _WatchedModel = eqx.field(static=True)

    def __init__(self, mixture: Mixture, model: _WatchedModel):
        self.weights, self.means, self.covariances = mixture.components
        self.model = model

    def noised(self, schedule: Schedule, t: Numbers) -> Mixture:
        return self.model._mixture.noised(schedule, t)

    def _predict(self, quantity: str, schedule: Schedule, x: Any, t: Any) -> jax.Array:
        if schedule is not self.model.schedule:
            return super()._predict(quantity, schedule, x, t)
        return jnp.asarray(self.model._predict(cast(Quantity, quantity), "time", x, t))
