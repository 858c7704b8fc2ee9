"""A perfect network for samplers in any framework, and the NumPy schedule that it reads.

Three words recur in this folder. A "level" is σ/α, which means the same in every process. A call
of the model "names" a time, by its second argument: an index if the schedule has a table of betas,
and otherwise the time itself. A "prediction" is the model's estimate of x₀, whichever quantity the
sampler asked for, since each is linear in the state and that estimate.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.compiling import compiled
from .._core.inputs import as_real, float_dtype, from_torch, is_traced
from .._laws import components
from .._laws.components import Components
from .._laws.mixture import Mixture
from .._schedules.base import OVERSHOOT, Schedule
from .._schedules.processes import EDM
from .host_mixture import HostMixture, Points, Values

Quantity = Literal["noise", "x0", "velocity", "score"]
# What the second argument is: an index or a time as the schedule has it, always a time, or σ/α.
Unit = Literal["own", "time", "level"]

TINY = 1e-100  # Stands for 0 in a divisor or a logarithm, and its inverse for an infinite rate.
NO_NOISE = 1e-6  # Below this σ, float32's rounding of a state is as large as its noise.
_ANY_LEVEL = 1e18  # Its square still fits in float32.

_EVEN_TIMES = 2**16  # Straight lines between this many times give α and σ to about 1e-9.
_NEAR_AN_END = np.geomspace(1e-10, 0.02, 4096)  # σ is a square root at 0, and may be steep at 1.
# Samplers in continuous time stop at t = 0.001, where Linear has the first of these levels, or at
# a σ_min of up to the second, which is Stable Diffusion's.
_USUAL_LAST_LEVELS = (0.0105, 0.03)
# The allowance for a named time. Rounding to the nearest log σ moves an index by up to 0.59, and a
# continuous time is commonly truncated to thousandths.
_ROUNDED_INDEX, _ROUNDED_TIME = 0.6, 1.05e-3


def quotient(top: Values, bottom: Values) -> Values:
    """`top / bottom` for a `bottom` of 0 or more. It is huge but finite where that is 0."""
    return top / np.maximum(bottom, TINY)


class Node(NamedTuple):
    """One or more times, with the α and σ of their marginals."""

    time: Values
    alpha: Values
    sigma: Values

    @property
    def level(self) -> Values:
        return quotient(self.sigma, self.alpha)


class HostSchedule:
    """A schedule that interpolates in NumPy, which is fast and is safe inside a JAX callback."""

    def __init__(self, schedule: Schedule):
        self.entries, t_max = schedule.entries, float(schedule.t_max)
        cells = _EVEN_TIMES + -_EVEN_TIMES % (self.entries or 1)  # So that each knot is a node.
        fractions = [np.arange(cells + 1) / cells, _NEAR_AN_END, 1 - _NEAR_AN_END]
        times = t_max * np.unique(np.concatenate(fractions))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            curves = np.asarray(_curves(schedule, times))
        finite = np.isfinite(curves[1])
        self._times, curves = times[finite], np.ascontiguousarray(curves[:, finite])
        self._alphas, self._sigmas = alphas, sigmas = curves[:2]
        self._velocity_weights, self._rates = curves[2:4], np.minimum(curves[4:], 1 / TINY)
        self._log_levels = np.maximum.accumulate(_log(sigmas) - _log(alphas))
        self.t_max = float(self._times[-1])
        # EDM's churn raises σ above σ_max, by √2 at most, before the first step.
        self.is_edm = isinstance(schedule, EDM)
        self.latest = t_max * (2 if self.is_edm else 1 + OVERSHOOT)
        self.signal_decays = bool(alphas[-1] < alphas[0])
        # If (α, σ) moves on a straight line, a step of any length ends at some time's marginal.
        self.straight = not self.signal_decays or np.allclose(alphas + sigmas, 1)
        # How far the time that a call names may be from that of its state.
        self.time_slack = _ROUNDED_TIME if t_max == 1 else 0.0
        if self.entries:
            self.time_slack = _ROUNDED_INDEX / self.entries

    def alpha(self, t: Values) -> Values:
        return np.interp(t, self._times, self._alphas)

    def sigma(self, t: Values) -> Values:
        return np.asarray(t, float) if self.is_edm else np.interp(t, self._times, self._sigmas)

    def at(self, t: Values) -> Node:
        return Node(t, self.alpha(t), self.sigma(t))

    def level(self, t: Values) -> Values:
        return np.exp(_log(self.sigma(t)) - _log(self.alpha(t)))

    def rates(self, t: Values) -> list[Values]:
        """β and g². On a table's knot they are those of the entry that ends there."""
        if self.is_edm:
            return [np.zeros_like(t), 2 * t]
        if self.entries is not None:
            knot = np.round(t * self.entries) / self.entries
            t = np.where(np.abs(t - knot) < OVERSHOOT * t, knot - 1e-14, t)
        return [np.interp(t, self._times, rate) for rate in self._rates]

    def time_at_level(self, level: Values) -> Values:
        if self.is_edm:
            return np.asarray(level, float)
        return np.interp(_log(level), self._log_levels, self._times)

    def time_at_alpha(self, alpha: Values) -> Values:
        return np.interp(-alpha, -self._alphas, self._times)

    def time_of(self, named: Values, unit: Unit = "own") -> Values:
        """The time that the model's second argument stands for."""
        if unit == "level":
            return self.time_at_level(named)
        return (named + 1) / self.entries if self.entries and unit == "own" else named

    def name_of(self, t: Values) -> Values:
        return t if self.entries is None else t * self.entries - 1

    def describe(self, t: float) -> str:
        if self.entries is None:
            return f"t = {t:.4g}"
        return f"index {round(float(self.name_of(t)), 1) + 0.0:g}"  # Adding 0 turns -0 into 0.

    def covers(self, t: Values) -> bool:
        return bool(np.all((t >= -OVERSHOOT * self.t_max) & (t <= self.latest)))

    def describe_range(self, unit: Unit = "own") -> str:
        if self.entries is None or unit == "time":
            return f"times from 0 to {self.t_max:g}"
        return f"indices from 0 to {self.entries - 1}, and -1 for the data"

    def were_not_indices(self, times: Values) -> bool:
        """Whether a model that takes indices was given only fractions of 1, as times would be."""
        named = self.name_of(np.asarray(times))
        if self.entries is None or not named.size or named.max() > 1 + 1e-6:
            return False
        return not np.allclose(named, named.round(), 0, 1e-6)

    @property
    def nearly_clean(self) -> float:
        """The latest time at which a sampler that is asked for the data may stop."""
        if self.entries is not None:
            return 1 / self.entries
        level = np.clip(self.level(self.t_max / 1000), *_USUAL_LAST_LEVELS)
        # Some processes have more noise than that at t = 0 itself.
        return float(self.time_at_level(max(level, 1.02 * self.level(0.0))))

    def on_x0_and_score(self, quantity: str, at: Node) -> tuple[Values, Values]:
        """The quantity's weights on E[x₀ | x] and on the score."""
        if quantity == "velocity":
            on_x0, on_noise = (np.interp(at.time, self._times, w) for w in self._velocity_weights)
            return on_x0, -at.sigma * on_noise
        return {"x0": (1.0, 0.0), "noise": (0.0, -at.sigma), "score": (0.0, 1.0)}[quantity]

    def on_state_and_prediction(self, quantity: str, at: Node) -> tuple[Values, Values]:
        """The quantity's weights on the state and on the prediction."""
        on_x0, on_score = self.on_x0_and_score(quantity, at)
        width = prediction_variance(at.sigma)
        on_state = (on_x0 * at.alpha * width - on_score) / (at.alpha**2 * width + at.sigma**2)
        return on_state, on_x0 - on_state * at.alpha


def prediction_variance(sigma: Values) -> Values:
    """The variance of the Gaussian data, centred on a prediction, that explains the model's output.

    It is 0: the model answers as if the data were a point. But without noise a point has no score,
    so there it is 1.
    """
    return np.where(sigma < NO_NOISE, 1.0, 0.0)


@compiled
def _curves(schedule: Schedule, t: Values) -> Values:
    law = (schedule.alpha(t), schedule.sigma(t))
    return jnp.stack([*law, *schedule.velocity_weights(t), *schedule.rates(t)])


def _log(x: Values) -> Values:
    """Finite at 0, so that it can be interpolated and subtracted."""
    return np.log(np.maximum(x, TINY))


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
    def host_schedule(self) -> HostSchedule:
        """The schedule in NumPy.

        :meta private:
        """
        return HostSchedule(self.schedule)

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
        schedule = self.host_schedule
        at = schedule.at(schedule.time_of(named, unit))
        return self._data.predict(x, at.alpha, at.sigma, *schedule.on_x0_and_score(quantity, at))

    def _out_of_range(self, unit: Unit, named: Values) -> str | None:
        schedule = self.host_schedule
        if unit == "level":
            valid = np.all(np.isfinite(named) & (named >= 0))
            return None if valid else f"σ = {np.min(named):g}, but takes a finite σ of 0 or more"
        if schedule.covers(schedule.time_of(named, unit)):
            return None
        worst = np.min(named) if np.min(named) < 0 else np.max(named)
        return f"{worst:g}, which is outside its range: it takes {schedule.describe_range(unit)}"

    def _traced(
        self, quantity: Quantity, unit: Unit, data: Components, x: jax.Array, t: jax.Array
    ) -> jax.Array:
        if unit == "level":
            return components.predict(data, EDM(_ANY_LEVEL), quantity, x, t)
        if unit == "own" and self.schedule.entries is not None:
            t = (t + 1) / self.schedule.entries
        return components.predict(data, self.schedule, quantity, x, t)
