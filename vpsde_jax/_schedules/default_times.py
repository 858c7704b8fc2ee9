"""The times at which to look at a schedule when the user names none."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._core.inputs import on_host
from .base import Schedule, as_schedule

_STEPS = 1000
_VARIANCE_BIAS = 0.055  # About half of what the default tolerance allows.
_MEAN_BIAS = 0.04  # In σ, for x₀ = 1.


@on_host
def default_times(schedule: Schedule) -> Float[np.ndarray, " times"]:
    """Up to four times, in hundredths of `t_max`: early, 10% and 90% of the way to noise, and late.

    Most bugs show only early. The first and last are as far out as 1000 Euler steps stay accurate,
    so they stop short of an infinite β.

    Args:
        schedule: Any process. It cannot be traced.

    Returns:
        One to four rising times, in NumPy float64.
    """
    t_max = float(as_schedule(schedule).t_max)
    grid = np.arange(_STEPS + 1) / _STEPS * t_max
    with jax.enable_x64(True):
        beta, diffusion_squared, alpha, variance = np.asarray(_curves(schedule, grid))
    h = t_max / _STEPS
    with np.errstate(divide="ignore", invalid="ignore"):
        # Euler's leading errors: the rates are read at the left end of a step, and decay is
        # linearised.
        slope = diffusion_squared - beta * variance
        bias = h * abs(slope - slope[0] * (alpha / alpha[0]) ** 2) / (2 * variance)
        bias += h * abs(beta) / 4
        mean_bias = h * abs(beta - beta[0]) * alpha / (4 * np.sqrt(variance))
        noise_share = 1 / (1 + alpha**2 / variance)
    hundredths = np.arange(_STEPS // 100, _STEPS + 1, _STEPS // 100)
    accurate = hundredths[((bias <= _VARIANCE_BIAS) & (mean_bias <= _MEAN_BIAS))[hundredths]]
    finite = hundredths[np.isfinite(beta + diffusion_squared)[hundredths]]
    candidates = next((c for c in (accurate, finite) if c.size), hundredths)
    levels = noise_share[candidates]
    middle = [np.abs(levels - level).argmin() for level in np.array([0.1, 0.92]) * levels[-1]]
    return grid[np.unique(candidates[[0, *middle, -1]])]


def usable_end(schedule: Schedule) -> float:
    """`t_max`, or the last default time if β or g is infinite at `t_max`."""
    with jax.enable_x64(True):
        finite = np.isfinite(as_schedule(schedule).rates(float(schedule.t_max))).all()
    return float(schedule.t_max if finite else default_times(schedule)[-1])


def infinite_rate_error(schedule: Schedule, t: float, who: str, or_else: str = "") -> ValueError:
    """The refusal to step to or from a time at which β or g is infinite."""
    rate = "β" if np.isinf(schedule.beta(t)) else "g"
    return ValueError(
        f"{type(schedule).__name__}'s {rate}(t) is infinite at t = {t:g}, so {who} cannot step "
        f"there. Stay at t = {default_times(schedule)[-1]:g} or earlier{or_else}."
    )


@compiled
def _curves(schedule: Schedule, t: Float[Any, " n"]) -> Float[Array, "4 n"]:
    return jnp.stack([*schedule.rates(t), schedule.alpha(t), schedule.variance(t)])
