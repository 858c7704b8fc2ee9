"""The times at which to look at a schedule when the user names none."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .base import Schedule, as_schedule

_STEPS = 1000
_VARIANCE_BIAS = 0.055  # About half of what the default tolerance allows.


def default_times(schedule: Schedule) -> Float[np.ndarray, " times"]:
    """Up to four times, in hundredths of `t_max`: early, 10% and 90% of the way to noise, and late.

    Most bugs show only early. The first and last are as far out as 1000 Euler steps stay accurate,
    so they stop short of an infinite β.
    """
    t_max = float(as_schedule(schedule).t_max)
    grid = np.arange(_STEPS + 1) / _STEPS * t_max
    with jax.enable_x64(True):
        beta, variance = np.asarray(_curves(schedule, grid))
    rate = beta * t_max / _STEPS
    with np.errstate(divide="ignore", invalid="ignore"):
        # Euler's leading errors: β is read at the left end of a step, and decay is linearised.
        bias = np.abs(rate - rate[0]) * (1 - variance) / (2 * variance) + rate / 4
    hundredths = np.arange(_STEPS // 100, _STEPS + 1, _STEPS // 100)
    accurate = hundredths[bias[hundredths] <= _VARIANCE_BIAS]
    finite = hundredths[np.isfinite(beta[hundredths])]
    candidates = next((c for c in (accurate, finite) if c.size), hundredths)
    levels = variance[candidates]
    middle = [np.abs(levels - level).argmin() for level in np.array([0.1, 0.92]) * levels[-1]]
    return grid[np.unique(candidates[[0, *middle, -1]])]


def usable_end(schedule: Schedule) -> float:
    """`t_max`, or the last default time if β is infinite at `t_max`."""
    with jax.enable_x64(True):
        finite = np.isfinite(as_schedule(schedule).beta(float(schedule.t_max)))
    return float(schedule.t_max if finite else default_times(schedule)[-1])


def infinite_beta_error(schedule: Schedule, t: float, who: str, or_else: str = "") -> ValueError:
    """The refusal to step to or from a time at which β is infinite."""
    return ValueError(
        f"{type(schedule).__name__}'s β(t) is infinite at t = {t:g}, so {who} cannot step there. "
        f"Stay at t = {default_times(schedule)[-1]:g} or earlier{or_else}."
    )


@compiled
def _curves(schedule: Schedule, t: Float[Any, " n"]) -> Float[Array, "2 n"]:
    return jnp.stack([schedule.beta(t), schedule.variance(t)])
