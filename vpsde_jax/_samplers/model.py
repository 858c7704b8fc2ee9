"""A perfect network, for samplers written in any framework."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import as_real, float_dtype, from_torch, is_traced
from .._laws import components
from .._laws.components import Components
from .._laws.mixture import Mixture
from .._schedules.base import Schedule
from .._schedules.processes import EDM
from .clock import Clock, Values
from .host_mixture import HostMixture, Points

Quantity = Literal["noise", "x0", "velocity", "score"]
# What the second argument is: an index or a time as the schedule has it, always a time, or σ/α.
Unit = Literal["own", "time", "level"]

_NO_NOISE = 1e-6  # Below this σ, float32's rounding of a state is as large as its noise.
_ANY_LEVEL = 1e18  # Its square still fits in float32.


class ExactModel:
    """The ideal predictions for data from `mixture`, at states `x` of shape (..., d).

    They take NumPy, JAX or PyTorch arrays and return NumPy arrays; under a JAX trace they trace.
    t is one value or one for each state. If the schedule has a table, t is an index into it, and
    may be fractional. Otherwise it is a time.

    Args:
        schedule: The process that noises the data.
        mixture: The data, in d dimensions.
        t_start: The time of the states that a sampler is given. It is never an index.
        t_end: The time to which the sampler should take them.

    Attributes:
        schedule: As given, for a sampler to read.
        t_start: As given.
        t_end: As given.
    """

    def __init__(self, schedule: Schedule, mixture: Mixture, t_start: float, t_end: float):
        self.schedule, self._mixture = schedule, mixture
        self.t_start, self.t_end = t_start, t_end
        self._data = HostMixture(mixture)

    @property
    def mixture(self) -> Mixture:
        """The data."""
        return self._mixture

    def noise(self, x: Any, t: Any) -> Any:
        """The ε-prediction.

        Args:
            x: States of shape (..., d).
            t: One time or index, or one for each state, of shape (...).

        Returns:
            The mean of the noise given each state, in the shape of `x`.
        """
        return self._predict("noise", "own", x, t)

    def x0(self, x: Any, t: Any) -> Any:
        """The x₀-prediction.

        Args:
            x: States of shape (..., d).
            t: One time or index, or one for each state, of shape (...).

        Returns:
            The mean of the data given each state, in the shape of `x`.
        """
        return self._predict("x0", "own", x, t)

    def velocity(self, x: Any, t: Any) -> Any:
        """The v-prediction: αε - σx₀ if the variance is preserved, or else α′x₀ + σ′ε.

        Args:
            x: States of shape (..., d).
            t: One time or index, or one for each state, of shape (...).

        Returns:
            The mean of the velocity given each state, in the shape of `x`.
        """
        return self._predict("velocity", "own", x, t)

    def score(self, x: Any, t: Any) -> Any:
        """The score of the noised data.

        Args:
            x: States of shape (..., d).
            t: One time or index, or one for each state, of shape (...).

        Returns:
            ∇ log p_t(x), in the shape of `x`.
        """
        return self._predict("score", "own", x, t)

    def denoise(self, x: Any, sigma: Any) -> Any:
        """The x₀-prediction for x = x₀ + σε, as in EDM and k-diffusion, whatever the schedule.

        Args:
            x: Unscaled states of shape (..., d).
            sigma: One noise level, or one for each state, of shape (...).

        Returns:
            The mean of the data given each state, in the shape of `x`.
        """
        return self._predict("x0", "level", x, sigma)

    @functools.cached_property
    def clock(self) -> Clock:
        """The schedule in NumPy.

        :meta private:
        """
        return Clock(self.schedule)

    def _predict(self, quantity: Quantity, unit: Unit, x: Any, t: Any) -> Any:
        if not is_traced(x, t):
            return self._on_host(quantity, unit, from_torch(x), from_torch(t))
        x = jnp.asarray(as_real(x, "x", float_dtype(x)))
        t = jnp.asarray(as_real(t, "t", x.dtype))
        return self._traced(quantity, unit, self._mixture.components, x, self._one_for_each(x, t))

    def _on_host(self, quantity: Quantity, unit: Unit, x: Any, t: Any) -> np.ndarray:
        x = np.asarray(x)
        x = as_real(x, "x", np.float64 if x.dtype == np.float64 else np.float32)
        t = np.ravel(self._one_for_each(x, as_real(np.asarray(t), "t", np.float64)))
        t = t[0] if t.size and (t == t[0]).all() else t
        with np.errstate(all="ignore"):
            result = self._answer(quantity, unit, x.reshape(-1, x.shape[-1]), t)
            return np.ascontiguousarray(result, x.dtype).reshape(x.shape)

    def _one_for_each(self, x: Any, t: Any) -> Any:
        if x.shape[-1:] != (self._data.size,):
            raise ValueError(
                f"The last axis of x must have length d = {self._data.size}, but the model was "
                f"given the shape {x.shape}."
            )
        if t.size == 1:
            return t.reshape(())
        if t.size * self._data.size != x.size:
            raise ValueError(f"t must be one value or have shape {x.shape[:-1]}, not {t.shape}.")
        return t.reshape(x.shape[:-1])

    def _answer(self, quantity: Quantity, unit: Unit, x: Points, named: Values) -> Points:
        if (complaint := self._out_of_range(unit, named)) is not None:
            raise ValueError(f"The model was given {complaint}.")
        if unit == "level":
            return self._data.predict(x, 1.0, named, 1.0, 0.0)
        t = self.clock.time_of(named) if unit == "own" else named
        alpha, sigma = self.clock.alpha(t), self.clock.sigma(t)
        return self._data.predict(x, alpha, sigma, *_factors(self.clock, quantity, t, sigma))

    def _out_of_range(self, unit: Unit, named: Values) -> str | None:
        clock = self.clock
        if unit == "level":
            valid = np.all(np.isfinite(named) & (named >= 0))
            return None if valid else f"σ = {np.min(named):g}, but takes a finite σ of 0 or more"
        if clock.covers(clock.time_of(named) if unit == "own" else named):
            return None
        worst = np.min(named) if np.min(named) < 0 else np.max(named)
        allowed = clock.range_in_words() if unit == "own" else f"times from 0 to {clock.t_max:g}"
        return f"{worst:g}, which is outside its range: it takes {allowed}"

    def _traced(
        self, quantity: Quantity, unit: Unit, data: Components, x: jax.Array, t: jax.Array
    ) -> jax.Array:
        if unit == "level":
            return components.predict(data, EDM(_ANY_LEVEL), quantity, x, t)
        if unit == "own" and self.schedule.entries is not None:
            t = (t + 1) / self.schedule.entries
        return components.predict(data, self.schedule, quantity, x, t)


def _factors(clock: Clock, quantity: str, t: Values, sigma: Values) -> tuple[Values, Values]:
    """The quantity in terms of x₀ and the score."""
    if quantity == "velocity":
        on_x0, on_noise = clock.velocity_weights(t)
        return on_x0, -sigma * on_noise
    return {"x0": (1.0, 0.0), "noise": (0.0, -sigma), "score": (0.0, 1.0)}[quantity]


def output_weights(
    clock: Clock, quantity: str, t: Values, alpha: Values, sigma: Values
) -> tuple[Values, Values]:
    """The quantity in terms of the state and the prediction."""
    on_x0, on_score = _factors(clock, quantity, t, sigma)
    width = prediction_variance(sigma)
    on_state = (on_x0 * alpha * width - on_score) / (alpha**2 * width + sigma**2)
    return on_state, on_x0 - on_state * alpha


def prediction_variance(sigma: Values) -> Values:
    """A "prediction" is the mean of the Gaussian data for which the model's output would be ideal.

    That data is a point, so this is the x₀-prediction. But without noise a point has no score, and
    there the data has a variance of 1.
    """
    return 1.0 * (sigma < _NO_NOISE)
