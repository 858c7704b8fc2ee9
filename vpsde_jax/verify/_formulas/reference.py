"""The coefficients that a function should have, and how far float32 may move them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .levels import Rounded

# The factor on each array that a function is given, at each time.
Coefficients = Float[np.ndarray, "arrays times"]

_LAST_OPERATIONS = 4e-7  # A root, a product and a sum, after ᾱ is known.


class Reference(NamedTuple):
    """The true coefficients, and the least and the greatest that rounding can give."""

    exact: Coefficients
    low: Coefficients
    high: Coefficients

    @classmethod
    def of(
        cls, factors: Sequence[Rounded], cancellation: Float[np.ndarray, " times"], absolute: float
    ) -> "Reference":
        """The range of the `factors`, widened by a relative error and an absolute one."""
        exact = np.stack([factor[0, 0, 0] for factor in factors])
        low = np.stack([factor.min(axis=(0, 1, 2)) for factor in factors])
        high = np.stack([factor.max(axis=(0, 1, 2)) for factor in factors])
        # A small factor beside a larger one may be a difference, so it gets that one's error.
        scale = np.maximum(np.abs(exact), np.minimum(np.abs(exact).max(axis=0), 1))
        slack = (_LAST_OPERATIONS + cancellation) * scale + absolute
        return cls(exact, low - slack, high + slack)

    @property
    def defined(self) -> Bool[np.ndarray, " times"]:
        """Where the coefficients are finite, however they are rounded."""
        return np.asarray(np.isfinite(self).all(axis=(0, 1)))

    def take(self, indices: Int[np.ndarray, " n"]) -> "Reference":
        return Reference(*(coefficients[:, indices] for coefficients in self))

    def misfit(self, observed: Coefficients) -> Coefficients:
        """How far off the observed coefficients are. Up to 1 is rounding, and NaN is infinite."""
        allowed = np.where(observed > self.exact, self.high, self.low) - self.exact
        misfit = np.abs((observed - self.exact) / allowed)
        return np.where(np.isnan(misfit), np.inf, misfit)
