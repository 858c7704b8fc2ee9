"""The model that a sampler is given. It notes every call, and can misread its arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import Numbers
from .._laws.components import Components
from .._laws.mixture import Mixture
from .._schedules.base import Schedule
from .clock import Clock, Values
from .exact_model import ExactModel, Quantity, Unit
from .host_mixture import Points


@dataclasses.dataclass(frozen=True)
class Reading:
    """A way for the model to take its calls. The default is the right one."""

    # The time to answer for, from the time that is named and the one named before it.
    time: Callable[[Values, float], Values] | None = None
    # The time to answer for, from the time that is named and the state.
    snap: Callable[[Values, Points], Values] | None = None
    quantity: Quantity | None = None  # What to return, whatever is asked for.
    sign: float = 1.0
    gain: Callable[[Values], Values] | None = None  # A factor on the data, by σ/α.


class Switchboard:
    """Puts calls from compiled code through to the model of the run that is under way.

    With a callback of each model's own, JAX would compile the sampler again for each run.
    """

    model: "WatchedModel"


@dataclasses.dataclass(frozen=True)
class _Callback:
    switchboard: Switchboard
    quantity: Quantity
    unit: Unit

    def __call__(self, x: Any, t: Any) -> np.ndarray:
        return self.switchboard.model._on_host(self.quantity, self.unit, x, t)


class WatchedModel(ExactModel):
    """Passes each call's state to `listener`, and keeps the times that the calls name."""

    def __init__(
        self,
        schedule: Schedule,
        mixture: Mixture,
        ends: tuple[float, float],
        clock: Clock,
        reading: Reading,
        listener: Callable[[Points, Values, Values, Values], None] | None,
        switchboard: Switchboard,
    ):
        super().__init__(schedule, mixture, *ends)
        self._clock, self._reading, self._listener = clock, reading, listener
        self._switchboard, switchboard.model = switchboard, self
        self.times: list[float] = []
        self.batch_sizes: list[int] = []
        self.complaint: str | None = None
        self.gave_mixture = False
        self._named = self._named_before = self.t_start

    @property
    def mixture(self) -> Mixture:
        self.gave_mixture = True
        return self._watched_mixture

    @functools.cached_property
    def _watched_mixture(self) -> Mixture:
        return _WatchedMixture(self._mixture, self)

    def _answer(self, quantity: Quantity, unit: Unit, x: Points, named: Values) -> Points:
        clock, reading = self._clock, self._reading
        # An exception could not leave a JAX callback, so the run goes on and is judged afterwards.
        if self.complaint is None and (complaint := self._out_of_range(unit, named)):
            self.complaint = f"call {len(self.times) + 1} gives the model {complaint}"
        if unit == "level":
            t = clock.time_at_level(named)
        else:
            t = clock.time_of(named) if unit == "own" else named
        if (first := float(np.ravel(t)[0])) != self._named:
            self._named_before, self._named = self._named, first
        if reading.time is not None:
            t = reading.time(t, self._named_before)
        t = np.maximum(t, 0)
        self.times.append(float(np.ravel(t)[0]))
        self.batch_sizes.append(len(x))
        if reading.snap is not None and unit != "level":
            t = reading.snap(t, x)

        alpha, sigma = clock.alpha(t), clock.sigma(t)
        if unit == "level":
            x = x * np.reshape(alpha, (-1, 1))
            sigma = sigma if reading.time else alpha * named
        if self._listener is not None:
            self._listener(x, t, alpha, sigma)
        on_x0, on_score = self._factors(reading.quantity or quantity, t, sigma)
        gain = 1.0 if reading.gain is None else reading.gain(clock.level(t))
        on_x0, on_score = reading.sign * gain * on_x0, reading.sign * on_score
        return self._data.predict(x, gain * alpha, sigma, on_x0, on_score)

    def _traced(
        self, quantity: Quantity, unit: Unit, data: Components, x: jax.Array, t: jax.Array
    ) -> jax.Array:
        in_jax = functools.partial(super()._traced, quantity, unit)
        on_host = _Callback(self._switchboard, quantity, unit)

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
