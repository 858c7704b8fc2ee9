"""Two ways in which a run gives plausible numbers that are wrong, and their refusals.

**Steps that blow up.** An Euler step of length h multiplies the state by 1 - βh/2. Beyond βh = 2
that overshoots zero, and the step is called stiff. Implicit solvers cope with such steps, so the
rules look at what the steps really do: at their factors, and at the variance that they compose to.

**Noise that is lost to rounding.** A float that holds a large mean has no digits left for a small
noise.

This file does not import diffrax, since verdicts on samples need its second part.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.affine import AffineMap
from .._core.inputs import MAX_STEPS, is_traced
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike, times_up_to
from .grid import Grid

STIFF = 2.0  # From this βh on, an Euler step overshoots zero.
_ACCURATE = 0.2  # At this βh, Euler's std is 2.6% high.
# In a shorter run, a large error is what an experiment on coarse grids sets out to see.
FEW_STEPS = 100
# A power of t grows manyfold in each of the first steps from 0, which is no sign of trouble.
_FIRST_STEPS = 10
_MARGIN = 1.01  # By which a factor must pass the exact one, so that rounding does not count.
_COARSEST = 1 / 8  # The largest rounding, in σ. It adds 0.13% to the variance.


def blows_up(
    stiff: Bool[Any, " n"], growth: Float[Any, " n"], inflated: Bool[Any, "*saves"]
) -> Bool[Any, ""]:
    """Whether a stiff step amplifies the state, or stiff steps have `inflated` the variance."""
    return (stiff & (abs(1 + growth) > 1)).any() | (stiff.any() & inflated.any())


def is_stable(
    schedule: Schedule, grid: Grid, growth: Float[Array, " n"], variance: Float[Array, " saves"]
) -> Bool[Array, ""]:
    """Whether a forward run may go ahead, given its steps' growth and the variance at its saves."""
    beta, diffusion_squared = schedule.rates(grid.times)
    stiff = jnp.maximum(beta[:-1], beta[1:]) * jnp.diff(grid.times) > STIFF
    if len(grid.times) - len(grid.saves) < FEW_STEPS:
        return ~blows_up(stiff, growth, np.False_)
    exact = schedule.variance(grid.times[grid.saves])
    inflated, deflated = variance > 2 * exact, 2 * variance < exact
    # With no decay no step is stiff, but steps can still miss a surge in the noise.
    surges = (diffusion_squared[1:] > 4 * diffusion_squared[:-1]).at[:_FIRST_STEPS].set(False)
    after_surge = grid.saves > jnp.where(surges, jnp.arange(len(surges)), len(surges)).min()
    return ~blows_up(stiff, growth, inflated) & ~jnp.any(after_surge & (inflated | deflated))


def is_stable_in_reverse(steps: AffineMap, exact: Float[Array, " nodes"]) -> Bool[Array, ""]:
    """Whether a reverse run may go ahead, given its steps on data whose variances are `exact`.

    Later steps often forget an early overshoot here. So a step that amplifies the state counts only
    if the std at the end is more than twice the exact one.
    """
    amplifies = steps.factor**2 > _MARGIN * jnp.maximum(exact[1:] / exact[:-1], 1)
    whole = steps.accumulated()
    return ~amplifies.any() | (
        whole.factor[-1] ** 2 * exact[0] + whole.variance[-1] <= 4 * exact[-1]
    )


def blow_up_error(schedule: Schedule, name: str, end: float, steps: StepsLike) -> ValueError:
    """The refusal, with a number of steps that works."""
    with jax.enable_x64(True):
        times = np.append(np.linspace(0, end, 4097), np.minimum(np.asarray(schedule.knots), end))
        beta = np.asarray(Schedule.beta(schedule, times))
        # Without decay, it is the growth of the noise that a step must follow.
        growth = float(schedule.diffusion(end)) ** 2 / float(schedule.variance(end))
    what, rate, at = "β", beta.max(), times[beta.argmax()]
    if growth > 2 * rate:
        what, rate, at = "g²/σ²", growth, end
    needed = rate * end / _ACCURATE
    taken = len(times_up_to(steps, end)) - 1
    remedy = "Pass"
    if needed <= MAX_STEPS:
        # Rounded up to two digits.
        unit = 10 ** max(int(math.log10(needed)) - 1, 0)
        remedy = f"Use {math.ceil(needed / unit) * unit} steps, or pass"
    return ValueError(
        f"{name} is unstable with {taken:,} steps on {schedule}: {what} reaches {rate:.4g} at "
        f"t = {at:.4g}, and steps that long blow the state up. {remedy} "
        "solver=Exact() (--solver exact). scheme_marginal gives the law of the unstable steps."
    )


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
