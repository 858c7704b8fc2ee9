"""What samples are held to: a Gaussian law at each time, and a standard of agreement.

A process or a scheme is an `AffineMap` from the start to each time. A `Law` is those maps applied
to x₀, with the state flattened. It is kept in NumPy's float64, so that the tests compile nothing
and keep their precision whatever JAX's mode.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ..._core.inputs import as_fraction
from ..._laws.closed_form import marginals
from ..._schedules.base import Schedule
lazy from ..._kernel.simulate import Plan
lazy from ...convergence._bias import relative_bias

# Up to this many coordinates a pass vouches for each. For more, that would take too many paths.
_MOST_UNPOOLED = 16


@dataclasses.dataclass(frozen=True)
class Standard:
    """How closely samples must follow their law, and how often correct ones may fail."""

    tolerance: float
    false_alarm: float
    trajectories: bool = False
    # Whether they should follow a scheme's law exactly, or else the closed form within tolerance.
    against_scheme: bool = False
    # Whether this package made them: its bias is checked, and the law's mean is rounded as theirs.
    own_simulation: bool = False

    def __post_init__(self) -> None:
        as_fraction(self.tolerance, "tolerance")
        as_fraction(self.false_alarm, "false_alarm")

    @property
    def coordinate_alarm(self) -> float:
        """The false alarms allowed for each of the single coordinates' means, stds and slopes."""
        return self.false_alarm / 4  # This leaves at least a quarter for all the other tests.


@dataclasses.dataclass(frozen=True)
class Law:
    """N(mean, std²) in each coordinate at each time, where the mean is factor·x₀."""

    times: Float[np.ndarray, " times"]
    shape: tuple[int, ...]
    mean: Float[np.ndarray, "times size"]
    std: Float[np.ndarray, " times"]
    factor: Float[np.ndarray, " times"]
    # If each path has its own start, x₀ is their centre, and none is further from it than this.
    reach: Float[np.ndarray, " size"] | float = 0.0

    @classmethod
    def exact(cls, schedule: Schedule, x0: Any, times: Float[np.ndarray, " times"]) -> "Law":
        with jax.enable_x64(True):
            unit = marginals(schedule, np.ones(()), times)
        factor, std = np.asarray(unit.mean), np.sqrt(np.asarray(unit.variance))
        if np.isnan(factor + std).any():
            raise ValueError(f"{schedule} gives NaN at these times. Check its parameters.")
        if np.isinf(std).any():
            raise ValueError(
                f"{schedule}'s σ is infinite at t = {times[np.isinf(std)][0]:g}, so no sample can "
                "follow it. Use earlier times."
            )
        return cls(times, x0.shape, np.outer(factor, np.asarray(x0, np.float64)), std, factor)

    @classmethod
    def of_scheme(cls, plan: Plan, times: Float[np.ndarray, " times"]) -> "Law":
        fields = (plan.laws.factor, np.sqrt(plan.laws.variance), plan.means)
        factor, std, means = (np.asarray(field, np.float64) for field in fields)
        return cls(times, means.shape[1:], means.reshape(len(times), -1), std, factor)

    @property
    def size(self) -> int:
        """The number of coordinates in a state."""
        return self.mean.shape[1]

    @property
    def pooled(self) -> bool:
        """Whether a pass vouches for the root mean square of the errors, and not for each one."""
        return self.size > _MOST_UNPOOLED

    @property
    def noisy(self) -> Bool[np.ndarray, " times"]:
        return self.std > 0

    @property
    def scale(self) -> Float[np.ndarray, "times 1"]:
        """What deviations are divided by: the std, or 1 where there is no noise."""
        return np.where(self.noisy, self.std, 1)[:, None]

    @property
    def magnitude(self) -> Float[np.ndarray, "times size"]:
        """The largest mean of any path, which sets how coarsely the samples are rounded."""
        return np.abs(self.mean) + np.abs(self.factor)[:, None] * self.reach

    def at(self, kept: Bool[np.ndarray, " times"]) -> "Law":
        """The law at some of its times."""
        mean, std, factor = self.mean[kept], self.std[kept], self.factor[kept]
        return Law(self.times[kept], self.shape, mean, std, factor, self.reach)

    def started_further(self, offset: Float[np.ndarray, " size"]) -> "Law":
        """The law from x₀ + `offset`."""
        return dataclasses.replace(self, mean=self.mean + np.outer(self.factor, offset))

    def bias(self, exact: "Law") -> Float[np.ndarray, "2 times size"]:
        """The errors of this law's mean and std, in the exact σ. An overflow is infinite."""
        bias = relative_bias(
            self.mean - exact.mean, self.std[:, None] ** 2, exact.std[:, None] ** 2
        )
        return np.where(np.isnan(bias), np.inf, bias)

    def describe_bias(self, exact: "Law") -> str:
        """The largest bias, and where it is."""
        bias = self.bias(exact)
        kind, time, flat = map(int, np.unravel_index(np.abs(bias).argmax(), bias.shape))
        quantity = ("mean", "std")[kind]
        return f"its {quantity} is off by {bias[kind, time, flat]:+.3g}σ {self.place(time, flat)}"

    def coordinate(self, flat: int) -> list[int]:
        """A flat coordinate as an index into x₀."""
        return [int(i) for i in np.unravel_index(flat, self.shape)]

    def place(self, time: int, flat: int | None = None) -> str:
        """Such as "at t = 0.1, coordinate [2, 7]"."""
        when = f"at t = {self.times[time]:.6g}"
        if flat is None or not self.shape:
            return when
        return f"{when}, coordinate {self.coordinate(flat)}"


def spacing_of(dtype: Any) -> float:
    """The relative spacing of a sample's type. Whole numbers count as float64."""
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float64).eps)
