"""A schedule in NumPy, and the units in which a sampler names its times."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from .._schedules.base import OVERSHOOT, Schedule
from .._schedules.processes import EDM

Values = Float[Any, "..."]

# Straight lines between this many times give α and σ to about 1e-9.
_EVEN_TIMES = 2**16
# σ is a square root near t = 0, and may be steep near t_max.
_NEAR_AN_END = np.geomspace(1e-10, 0.02, 4096)
# Samplers in continuous time stop at t = 0.001, where Linear has this σ/α, or at a σ_min of
# up to Stable Diffusion's.
_USUAL_LAST_LEVELS = (0.0105, 0.03)
# A time that is rounded to the nearest log σ moves by up to 0.59 of a timestep.
_HALF = 0.6
_TIMESTEPS = 1000  # How many there are when a continuous time is rounded to a timestep.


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
            alpha, sigma = np.asarray(schedule.alpha(times)), np.asarray(schedule.sigma(times))
            weights = np.asarray(schedule.velocity_weights(times))
        finite = np.isfinite(sigma)
        self.times, self.alphas, self.sigmas = times[finite], alpha[finite], sigma[finite]
        self._velocity_weights = np.ascontiguousarray(weights[:, finite])
        self.t_max = float(self.times[-1])
        self._log_levels = np.maximum.accumulate(_log(self.sigmas) - _log(self.alphas))
        # EDM's churn raises σ above σ_max, by √2 at most, before the first step.
        self._extends = isinstance(schedule, EDM)
        self.latest = t_max * (2 if self._extends else 1 + OVERSHOOT)
        self.signal_decays = bool(self.alphas[-1] < self.alphas[0])

    def alpha(self, t: Values) -> Values:
        return np.interp(t, self.times, self.alphas)

    def sigma(self, t: Values) -> Values:
        return np.asarray(t, float) if self._extends else np.interp(t, self.times, self.sigmas)

    def level(self, t: Values) -> Values:
        return np.exp(_log(self.sigma(t)) - _log(self.alpha(t)))

    def velocity_weights(self, t: Values) -> list[Values]:
        return [np.interp(t, self.times, weights) for weights in self._velocity_weights]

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

    def rounding(self, times: Values) -> float:
        """How far these times may have moved, if they were rounded to timesteps."""
        if self.entries is not None:
            return _HALF / self.entries
        counts = np.asarray(times) * _TIMESTEPS / self.t_max
        whole = np.allclose(counts, counts.round(), 0, 1e-3)
        # A flow's timesteps are commonly truncated.
        return 1.05 * self.t_max / _TIMESTEPS if whole else 0.0

    @property
    def nearly_clean(self) -> float:
        """The latest time at which a sampler that is asked for the data may stop."""
        if self.entries is not None:
            return 1 / self.entries
        level = np.clip(self.level(self.t_max / _TIMESTEPS), *_USUAL_LAST_LEVELS)
        return float(self.time_at_level(max(level, 1.02 * self.level(0.0))))


def _log(x: Values) -> Values:
    """Finite at 0, so that it can be interpolated and subtracted."""
    return np.log(np.maximum(x, 1e-100))
