"""A schedule in NumPy, and the units in which a sampler names its times."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._core.compiling import compiled
from .._schedules.base import OVERSHOOT, Schedule
from .._schedules.processes import EDM

Values = Float[Any, "..."]

# Straight lines between this many times give α and σ to about 1e-9.
_EVEN_TIMES = 2**16
# σ is a square root near t = 0, and may be steep near t_max.
_NEAR_AN_END = np.geomspace(1e-10, 0.02, 4096)
_INFINITE = 1e100  # Stands for an infinite rate, which cannot be interpolated.
# Samplers in continuous time stop at t = 0.001, where Linear has this σ/α, or at a σ_min of
# up to Stable Diffusion's.
_USUAL_LAST_LEVELS = (0.0105, 0.03)
# How far a named time may be from the state's. Rounding to the nearest log σ moves it by up to 0.59
# of a table's entry, and a continuous time is commonly truncated to thousandths.
_ROUNDED_INDEX, _ROUNDED_TIME = 0.6, 1.05e-3


class Clock:
    """Reads α and σ from a fine table, which is fast and is safe inside a JAX callback.

    A "level" is σ/α, which means the same in every process.
    """

    def __init__(self, schedule: Schedule):
        self.entries, t_max = schedule.entries, float(schedule.t_max)
        cells = -(-_EVEN_TIMES // (self.entries or 1)) * (self.entries or 1)
        fractions = [np.arange(cells + 1) / cells, _NEAR_AN_END, 1 - _NEAR_AN_END]
        times = t_max * np.unique(np.concatenate(fractions))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            curves = np.asarray(_curves(schedule, times))
        finite = np.isfinite(curves[1])
        self.times, curves = times[finite], np.ascontiguousarray(curves[:, finite])
        self.alphas, self.sigmas = curves[:2]
        self._velocity_weights, self._rates = curves[2:4], np.minimum(curves[4:], _INFINITE)
        self.t_max = float(self.times[-1])
        self._log_levels = np.maximum.accumulate(_log(self.sigmas) - _log(self.alphas))
        # EDM's churn raises σ above σ_max, by √2 at most, before the first step.
        self._extends = isinstance(schedule, EDM)
        self.latest = t_max * (2 if self._extends else 1 + OVERSHOOT)
        self.signal_decays = bool(self.alphas[-1] < self.alphas[0])
        # Then α and σ keep to a straight line, and any step along it ends at some time's marginal.
        self.straight = not self.signal_decays or np.allclose(self.alphas + self.sigmas, 1)
        self.rounding = (
            _ROUNDED_INDEX / self.entries if self.entries else _ROUNDED_TIME * (t_max == 1)
        )

    def alpha(self, t: Values) -> Values:
        return np.interp(t, self.times, self.alphas)

    def sigma(self, t: Values) -> Values:
        return np.asarray(t, float) if self._extends else np.interp(t, self.times, self.sigmas)

    def level(self, t: Values) -> Values:
        return np.exp(_log(self.sigma(t)) - _log(self.alpha(t)))

    def velocity_weights(self, t: Values) -> list[Values]:
        return [np.interp(t, self.times, weights) for weights in self._velocity_weights]

    def rates(self, t: Values) -> list[Values]:
        """β and g². On a table's knot they are those of the entry that ends there."""
        if self._extends:
            return [np.zeros_like(t), 2 * t]
        if self.entries is not None:
            knot = np.round(t * self.entries) / self.entries
            t = np.where(np.abs(t - knot) < OVERSHOOT * t, knot - 1e-14, t)
        return [np.interp(t, self.times, rate) for rate in self._rates]

    def time_at_level(self, level: Values) -> Values:
        if self._extends:
            return np.asarray(level, float)
        return np.interp(_log(level), self._log_levels, self.times)

    def time_at_alpha(self, alpha: Values) -> Values:
        return np.interp(-alpha, -self.alphas, self.times)

    def time_of(self, named: Values) -> Values:
        """The time that a model's argument stands for. It is an index if there is a table."""
        return named if self.entries is None else (named + 1) / self.entries

    def name_of(self, t: Values) -> Values:
        return t if self.entries is None else t * self.entries - 1

    def describe(self, t: float) -> str:
        if self.entries is None:
            return f"t = {t:.4g}"
        return f"index {round(float(self.name_of(t)), 1) + 0.0:g}"

    def covers(self, t: Values) -> bool:
        return bool(np.all((t >= -OVERSHOOT * self.t_max) & (t <= self.latest)))

    def were_not_indices(self, times: Values) -> bool:
        """Whether a model that takes indices seems to have been given times."""
        named = self.name_of(np.asarray(times))
        if self.entries is None or not named.size or named.max() > 1 + 1e-6:
            return False
        return not np.allclose(named, named.round(), 0, 1e-6)

    def range_in_words(self) -> str:
        if self.entries is None:
            return f"times from 0 to {self.t_max:g}"
        return f"indices from 0 to {self.entries - 1}, and -1 for the data"

    @property
    def nearly_clean(self) -> float:
        """The latest time at which a sampler that is asked for the data may stop."""
        if self.entries is not None:
            return 1 / self.entries
        level = np.clip(self.level(self.t_max / 1000), *_USUAL_LAST_LEVELS)
        return float(self.time_at_level(max(level, 1.02 * self.level(0.0))))


@compiled
def _curves(schedule: Schedule, t: Values) -> Values:
    law = (schedule.alpha(t), schedule.sigma(t))
    return jnp.stack([*law, *schedule.velocity_weights(t), *schedule.rates(t)])


def _log(x: Values) -> Values:
    """Finite at 0, so that it can be interpolated and subtracted."""
    return np.log(np.maximum(x, 1e-100))
