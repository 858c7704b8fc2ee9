"""The laws that samples are held against, on the host in float64."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ..._laws.closed_form import marginals
from ..._schedules.base import Schedule

if TYPE_CHECKING:
    from ..._kernel.simulate import Plan


@dataclasses.dataclass(frozen=True)
class Law:
    """N(mean, std²) in each coordinate at each time, where the mean is gain·x₀."""

    times: Float[np.ndarray, " times"]
    shape: tuple[int, ...]
    mean: Float[np.ndarray, "times size"]
    std: Float[np.ndarray, " times"]
    gain: Float[np.ndarray, " times"]
    # If each path has its own start, x₀ is their centre, and none is further from it than this.
    reach: Float[np.ndarray, " size"] | float = 0.0

    @classmethod
    def exact(cls, schedule: Schedule, x0: Any, times: Float[np.ndarray, " times"]) -> "Law":
        with jax.enable_x64(True):
            unit = marginals(schedule, np.ones(()), times)
        gain, std = np.asarray(unit.mean), np.sqrt(np.asarray(unit.variance))
        if np.isnan(gain + std).any():
            raise ValueError(f"{schedule} gives NaN at these times. Check its parameters.")
        if np.isinf(std).any():
            raise ValueError(
                f"{schedule}'s σ is infinite at t = {times[np.isinf(std)][0]:g}, so no sample can "
                "follow it. Use earlier times."
            )
        return cls(times, x0.shape, np.outer(gain, np.asarray(x0, np.float64)), std, gain)

    @classmethod
    def of_scheme(cls, plan: "Plan", times: Float[np.ndarray, " times"]) -> "Law":
        gain, std = (np.asarray(x, np.float64) for x in (plan.laws.factor, plan.laws.std))
        means = np.asarray(plan.means, np.float64)
        return cls(times, means.shape[1:], means.reshape(len(times), -1), std, gain)

    @property
    def scale(self) -> Float[np.ndarray, "times 1"]:
        """What deviations are divided by: the std, or 1 where there is no noise."""
        return np.where(self.std > 0, self.std, 1)[:, None]

    @property
    def magnitude(self) -> Float[np.ndarray, "times size"]:
        """The largest mean of any path, which sets how coarsely the samples are rounded."""
        return np.abs(self.mean) + np.abs(self.gain)[:, None] * self.reach

    def started_further(self, offset: Float[np.ndarray, " size"]) -> "Law":
        """The law from x₀ + `offset`."""
        return dataclasses.replace(self, mean=self.mean + np.outer(self.gain, offset))

    def bias(self, exact: "Law") -> Float[np.ndarray, "2 times size"]:
        """The errors of this law's mean and std, in the exact σ."""
        # This loads diffrax, which is slow. Only a scheme has a bias, and it has loaded it already.
        from ...convergence._bias import relative_bias

        return relative_bias(
            self.mean - exact.mean, self.std[:, None] ** 2, exact.std[:, None] ** 2
        )

    def coordinate(self, flat: int) -> list[int]:
        """A flat coordinate as an index into x₀."""
        return [int(i) for i in np.unravel_index(flat, self.shape)]

    def place(self, time: int, flat: int | None = None) -> str:
        coordinate = (
            "" if flat is None or not self.shape else f", coordinate {self.coordinate(flat)}"
        )
        return f"at t = {self.times[time]:.6g}{coordinate}"


def spacing_of(dtype: Any) -> float:
    """The relative spacing of a sample's type. Whole numbers count as float64."""
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float64).eps)


def evenly_spaced(length: int, most: int) -> Int[np.ndarray, " n"]:
    """Up to `most` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)
