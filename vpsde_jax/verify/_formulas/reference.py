"""The coefficients that a function should have, and how far float32 may move them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete

# The factor on each array that a function is given, at each time.
Coefficients = Float[np.ndarray, "arrays times"]

_EPS = float(np.finfo(np.float32).eps)
_LAST_OPERATIONS = 4e-7  # A root, a product and a sum, after ᾱ is known.
_PARAMETERS = 5e-5  # Betas from a float32 linspace differ a little, and ᾱ sums the differences.


class Reference(NamedTuple):
    """The true coefficients, and those that rounding gives towards less noise and more."""

    exact: Coefficients
    cleaner: Coefficients
    noisier: Coefficients

    @classmethod
    def at(cls, schedule: Schedule, times: Float[np.ndarray, " times"]) -> "Reference":
        """α and σ. For a table, `times` are those of all its entries."""
        gamma = _gamma(schedule, times)
        alpha_bar = np.exp(-2 * gamma)
        if isinstance(schedule, Discrete):
            # A running product rounds once per entry.
            rounding = alpha_bar * _EPS * np.arange(len(times)) / 2
        else:
            # A formula rounds its time. A difference, unlike β, is finite where the signal ends.
            rounding = np.abs(np.exp(-2 * _gamma(schedule, times * (1 - 4 * _EPS))) - alpha_bar)
        rounding += alpha_bar * (4 * _EPS + _PARAMETERS * np.minimum(2 * gamma, 1))
        # A small α may be a cosine near its zero, whose error is absolute.
        rounding += np.where(gamma > 1, 8 * _EPS * np.sqrt(alpha_bar), 0)
        return cls.from_alpha_bar(alpha_bar, rounding)

    @classmethod
    def from_alpha_bar(cls, alpha_bar: np.ndarray, rounding: np.ndarray | float) -> "Reference":
        """α and σ of a variance-preserving process."""
        levels = (np.clip(alpha_bar + side * rounding, 0, 1) for side in (0, 1, -1))
        return cls(*(np.sqrt([level, 1 - level]) for level in levels))

    def through(self, formula: Callable[..., Sequence[np.ndarray]]) -> "Reference":
        """The coefficients that `formula` makes of these. It must be monotone in the noise."""
        return Reference(*(np.stack(formula(*coefficients)) for coefficients in self))

    def take(self, indices: Int[np.ndarray, " n"]) -> "Reference":
        return Reference(*(coefficients[:, indices] for coefficients in self))

    def misfit(self, observed: Coefficients) -> Coefficients:
        """How far off the observed coefficients are. Up to 1 is rounding, and NaN is infinite."""
        low, high = np.minimum(self.cleaner, self.noisier), np.maximum(self.cleaner, self.noisier)
        allowed = np.abs(np.where(observed > self.exact, high, low) - self.exact)
        allowed += _LAST_OPERATIONS * np.maximum(np.abs(self.exact), 1)
        misfit = np.abs(observed - self.exact) / allowed
        return np.where(np.isnan(misfit), np.inf, misfit)


def _gamma(schedule: Schedule, times: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(schedule.gamma(times))
