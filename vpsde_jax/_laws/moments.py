"""Means and variances of samples, which can be gathered in batches.

Each batch keeps its count n, its mean m and its centred sum of squares S. Two batches merge by

    m = m₁ + (m₂ - m₁)·n₂/n,    S = S₁ + S₂ + (m₂ - m₁)²·n₁n₂/n,    where n = n₁ + n₂.

Unlike Σx² - n·m², this never subtracts two large numbers.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from .._core.formatting import format_call


@dataclasses.dataclass(frozen=True, repr=False)
class Moments:
    """Centred statistics in float64. Those of disjoint samples merge without loss.

    Attributes:
        count: The number of samples.
        mean: Their mean. From `estimate_moments`, its shape is `(len(ts), *x0.shape)`.
        squares: Σ(x - mean)², shaped like `mean`.
    """

    count: int
    mean: Float[np.ndarray, "*shape"]
    squares: Float[np.ndarray, "*shape"]

    @classmethod
    def empty(cls) -> "Moments":
        """The moments of no samples.

        Returns:
            A start from which to `merge` moments of any shape.
        """
        return cls(0, np.zeros(()), np.zeros(()))

    @classmethod
    def of(cls, samples: Float[np.ndarray, "count *shape"]) -> "Moments":
        """The moments along the first axis.

        Args:
            samples: A NumPy array of shape `(count, *shape)`.

        Returns:
            Moments whose `mean` has that `shape`.
        """
        mean = samples.mean(axis=0, dtype=np.float64)
        centred = samples - mean
        return cls(len(samples), mean, np.einsum("n...,n...->...", centred, centred))

    @property
    def variance(self) -> Float[np.ndarray, "*shape"]:
        """The unbiased estimate, which divides by count - 1. It is NaN for one sample."""
        return self.squares / (self.count - 1 or np.nan)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both samples together.

        Args:
            other: The moments of other samples, of the same shape.

        Returns:
            New moments. Neither input is changed.
        """
        count = self.count + other.count
        shift, share = other.mean - self.mean, other.count / max(count, 1)
        squares = self.squares + other.squares + shift**2 * (self.count * share)
        return Moments(count, self.mean + shift * share, squares)

    def __repr__(self) -> str:
        return format_call("Moments", count=self.count, mean=self.mean, variance=self.variance)
