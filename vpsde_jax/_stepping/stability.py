"""Steps that are too long for the schedule, and blow the state up.

Whether a floating-point type can hold both a state's mean and its noise.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.inputs import MAX_STEPS, is_traced
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike, times_up_to
from .grid import Grid

STIFF = 2.0  # From this βh on, an Euler step overshoots zero.
_ACCURATE = 0.2  # At this βh, Euler's std is 2.6% high.
# In a run this short, overshooting is the coarse grid's error that an experiment sets out to see.
FEW_STEPS = 100
_FIRST_STEPS = 10


def amplifies(stiff: Bool[Any, " n"], growth: Float[Any, " n"]) -> Bool[Any, ""]:
    """Whether a stiff step leaves the state larger than it found it."""
    return (stiff & (abs(1 + growth) > 1)).any()


def inflates(
    stiff: Bool[Any, " n"], variance: Float[Any, "*t"], exact_variance: Float[Any, "*t"]
) -> Bool[Any, ""]:
    """Whether stiff steps have more than doubled the variance."""
    return stiff.any() & (variance > 2 * exact_variance).any()


def stiff_steps(schedule: Schedule, times: Float[Array, " nodes"]) -> Bool[Array, " nodes-1"]:
    beta = schedule.beta(times)
    return jnp.maximum(beta[:-1], beta[1:]) * jnp.diff(times) > STIFF


def misses_a_surge(
    schedule: Schedule, grid: Grid, variance: Float[Array, " t"], exact_variance: Float[Array, " t"]
) -> Bool[Array, ""]:
    """Whether g² more than quadruples in one step, and a later variance is off by half or more."""
    squared = schedule.rates(grid.times)[1]
    # Any power of t does that in its first steps.
    surged = jnp.cumsum((squared[1:] > 4 * squared[:-1]).at[:_FIRST_STEPS].set(False)) > 0
    off = (variance > 2 * exact_variance) | (2 * variance < exact_variance)
    return jnp.any(jnp.append(False, surged)[grid.saves] & off)


def blow_up_error(schedule: Schedule, name: str, end: float, steps: StepsLike) -> ValueError:
    """The refusal, with a number of steps that works."""
    with jax.enable_x64(True):
        times = np.append(np.linspace(0, end, 4097), np.minimum(np.asarray(schedule.knots), end))
        beta = np.asarray(schedule.beta(times))
        # Without decay, it is the growth of the noise that a step must follow.
        growth = float(schedule.diffusion(end)) ** 2 / float(schedule.variance(end))
    what, rate, at = "β", beta.max(), times[beta.argmax()]
    if growth > 2 * rate:
        what, rate, at = "g²/σ²", growth, end
    needed = rate * end / _ACCURATE
    taken = len(times_up_to(steps, end)) - 1
    remedy = "Pass"
    if needed <= MAX_STEPS:
        unit = 10 ** max(int(math.log10(needed)) - 1, 0)
        remedy = f"Use {math.ceil(needed / unit) * unit} steps, or pass"
    return ValueError(
        f"{name} is unstable with {taken:,} steps on {schedule}: {what} reaches {rate:.4g} at "
        f"t = {at:.4g}, and steps that long blow the state up. {remedy} "
        "solver=Exact() (--solver exact). scheme_marginal gives the law of the unstable steps."
    )


# Rounding by σ/8 adds 0.13% to the variance.
_COARSEST = 1 / 8


def unresolved(magnitude: Float[Any, " t"], std: Float[Any, " t"], dtype: Any) -> Bool[Any, " t"]:
    """At each time, whether rounding at `magnitude` would distort noise of size `std`."""
    return (std > 0) & (float(jnp.finfo(dtype).eps) * magnitude > _COARSEST * std)


def require_resolved(
    magnitude: Float[Any, " t"], std: Float[Any, " t"], dtype: Any, ts: Float[Any, " t"]
) -> None:
    """Refuse concrete input whose noise would be lost to rounding."""
    if is_traced(magnitude, std, ts):
        return
    magnitude, std = np.asarray(magnitude), np.asarray(std)
    if (lost := unresolved(magnitude, std, dtype)).any():
        worst = lost.argmax()
        raise ValueError(
            f"x0 is too large for {np.dtype(dtype)} to resolve the noise: at t = {ts[worst]:g}, "
            f"σ = {std[worst]:.3g} and rounding moves x by about "
            f"{float(jnp.finfo(dtype).eps) * magnitude[worst]:.3g}. Scale x0 down, save later, or "
            "use a wider type (for float64, enable x64 in JAX or pass --float64)."
        )
