"""The model that a sampler is given. It keeps what it is shown, and can be told what to predict."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import Numbers
from .._laws.components import Components
from .._laws.mixture import Mixture
from .._schedules.base import Schedule
from .clock import Values
from .host_mixture import Points
from .model import ExactModel, Quantity, Unit, output_weights, prediction_variance

REPLAYED_PATHS = 512  # How many states a deterministic sampler is given.

# The predictions for a call's number and some of its rows.
Script = Callable[[int, slice], Points]


class Call(NamedTuple):
    """One time at which the model sees every path, however the sampler divides its batch."""

    time: float
    alpha: float
    sigma: float
    quantity: Quantity
    unscaled: bool  # Whether the sampler gave x/α.
    states: Points
    predictions: Points


class Calls(list[Call]):
    """Joins micro-batches into calls. A state shown again, as for guidance, is no new call."""

    def __init__(self, paths: int, most_uses: float):
        """One state may be shown `most_uses` times in one call. Any more make a new call."""
        self.paths, self.regular, self.uses = paths, True, 1
        self._most_uses = most_uses
        # A sampler may take one block of rows all the way before it starts on the next.
        self._block, self._number, self._filled = range(paths), -1, paths
        self._pieces: dict[bytes, tuple[slice, int]] = {}  # Their rows and their uses.

    def place(self, x: Points, time: float) -> tuple[int, slice]:
        """The number of the call that `x` belongs to, and its rows."""
        same_time = self._number >= 0 and time == self[self._number].time
        key = x[:2].tobytes()
        rows, uses = self._pieces.get(key, (slice(0), 0))
        may_repeat = same_time and 0 < uses < self._most_uses
        if may_repeat and np.array_equal(self[self._number].states[rows], x):
            self._pieces[key], self.uses = (rows, uses + 1), max(self.uses, uses + 1)
            return self._number, rows
        if not (same_time and self._filled < self._block.stop):
            self._block = range(self._block.start, self._filled)
            if self._filled < self.paths and time == self[0].time and not same_time:
                self._block, self._number = range(self._filled, self.paths), -1
            self._number, self._filled, self._pieces = self._number + 1, self._block.start, {}
        rows = slice(self._filled, self._filled + len(x))
        self._filled, self._pieces[key] = rows.stop, (rows, 1)
        self.regular &= rows.stop <= self._block.stop
        return self._number, rows

    @property
    def complete(self) -> bool:
        return self.regular and len(self) > 0 and self._filled == self.paths


class Relay:
    """Puts calls from compiled code through to the model of the run that is under way.

    With a callback of each model's own, JAX would compile the sampler again for each run.
    """

    model: "WatchedModel"
    uses = 1  # The most times that one state of the mixture has been shown in one call.


@dataclasses.dataclass(frozen=True)
class _Callback:
    relay: Relay
    quantity: Quantity
    unit: Unit

    def __call__(self, x: Any, t: Any) -> np.ndarray:
        return self.relay.model._on_host(self.quantity, self.unit, x, t)


class WatchedModel(ExactModel):
    """Follows `script` if there is one, and otherwise predicts ideally."""

    def __init__(self, ideal: ExactModel, paths: int, script: Script | None, relay: Relay):
        super().__init__(ideal.schedule, ideal.mixture, ideal.t_start, ideal.t_end)
        self.clock = ideal.clock
        self._script, self._relay, relay.model = script, relay, self
        # On dictated predictions, a stage and the end of its step may be the same state.
        self.calls = Calls(paths, np.inf if script is None else relay.uses)
        self.times: list[float] = []  # Of each use, even if the uses do not make whole calls.
        self.rows_seen = 0
        self.complaint: str | None = None
        self.gave_mixture = False

    @property
    def mixture(self) -> Mixture:
        self.gave_mixture = True
        return self._watched_mixture

    @functools.cached_property
    def _watched_mixture(self) -> Mixture:
        return _WatchedMixture(self._mixture, self)

    def _answer(self, quantity: Quantity, unit: Unit, x: Points, named: Values) -> Points:
        clock = self.clock
        if not len(x):
            return x
        # An exception could not leave a JAX callback, so the run goes on and is judged afterwards.
        if self.complaint is None and (complaint := self._out_of_range(unit, named)):
            self.complaint = f"call {len(self.calls) + 1} gives the model {complaint}"
        if unit == "level":
            t = clock.time_at_level(named)
        else:
            t = clock.time_of(named) if unit == "own" else named
        self.times.append(float(np.ravel(t)[0]))
        alpha, sigma = clock.alpha(t), clock.sigma(t)
        if unit == "level":
            x, sigma = x * np.reshape(alpha, (-1, 1)), alpha * np.abs(named)
        self.calls.regular &= np.ndim(t) == 0
        predictions = self._predictions(x, Call(t, alpha, sigma, quantity, unit == "level", x, x))
        weights = output_weights(clock, quantity, t, alpha, sigma)
        on_state, on_prediction = (np.reshape(weight, (-1, 1)) for weight in weights)
        return on_state * x + on_prediction * predictions

    def _predictions(self, x: Points, call: Call) -> Points:
        def ideal(x: Points) -> Points:
            on_score = call.alpha * prediction_variance(call.sigma)
            return self._data.predict(x, call.alpha, call.sigma, 1.0, on_score)

        calls, (x_once, copied) = self.calls, _without_copies(x)
        self.rows_seen += len(x_once)
        number, rows = calls.place(x_once, call.time) if calls.regular else (0, slice(0))
        if not calls.regular:
            return ideal(x)
        predictions = ideal(x_once) if self._script is None else self._script(number, rows)
        if number == len(calls):
            # A large run on the mixture is not read afterwards, so its calls share their storage.
            shares = number and self._script is None and calls.paths > REPLAYED_PATHS
            states, stored = calls[0][-2:] if shares else np.empty((2, calls.paths, x.shape[1]))
            calls.append(call._replace(states=states, predictions=stored))
        calls[number].states[rows], calls[number].predictions[rows] = x_once, predictions
        calls.regular &= calls[number].time == call.time
        return copied(predictions)

    def _traced(
        self, quantity: Quantity, unit: Unit, data: Components, x: jax.Array, t: jax.Array
    ) -> jax.Array:
        in_jax = functools.partial(super()._traced, quantity, unit)
        on_host = _Callback(self._relay, quantity, unit)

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


def _without_copies(x: Points) -> tuple[Points, Callable[[Points], Points]]:
    """Guidance stacks or interleaves 2 or 3 copies of a batch. This gives one, and the way back."""
    for copies in (2, 3):
        rows = len(x) // copies
        if len(x) % copies or rows < 2:
            continue
        if x[0, 0] == x[rows, 0] != x[1, 0] and (x.reshape(copies, rows, -1) == x[:rows]).all():
            return x[:rows], lambda y, copies=copies: np.tile(y, (copies, 1))  # type: ignore[misc]
        if x[0, 0] == x[1, 0] != x[copies, 0] and (x == x[::copies].repeat(copies, axis=0)).all():
            return x[::copies], lambda y, copies=copies: y.repeat(copies, axis=0)  # type: ignore[misc]
    return x, lambda y: y


class _WatchedMixture(Mixture):
    """`model.mixture`, whose predictions count as calls of the model."""

    model: WatchedModel = eqx.field(static=True)

    def __init__(self, mixture: Mixture, model: WatchedModel):
        self.weights, self.means, self.covariances = mixture.components
        self.model = model

    def noised(self, schedule: Schedule, t: Numbers) -> Mixture:
        return self.model._mixture.noised(schedule, t)

    def _predict(self, quantity: str, schedule: Schedule, x: Any, t: Any) -> jax.Array:
        if schedule is not self.model.schedule:
            return super()._predict(quantity, schedule, x, t)
        return jnp.asarray(self.model._predict(cast(Quantity, quantity), "time", x, t))
