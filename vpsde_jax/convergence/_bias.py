"""A scheme's bias, and the steps that it takes to bring it within a tolerance."""

import bisect
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.compiling import compiled
from .._core.inputs import MAX_STEPS, Numbers, as_fraction, as_state, on_host
from .._schedules.base import Schedule, as_save_times
from .._stepping.grid import make_grid
from .._stepping.scheme import make_scheme, require_law
from .._stepping.solvers import Solver, Stepper, as_one_step_stepper

# Save times split steps, so bias does not fall steadily at first. Try every count up to here.
_EXHAUSTIVE = 1024
_BATCH = 128
_CAPACITIES = (2**13, 2**16, 2**19, 2**22, MAX_STEPS)


def relative_bias(
    mean_error: Float[Any, "..."], variance: Float[Any, "..."], exact_variance: Float[Any, "..."]
) -> Float[np.ndarray, "2 ..."]:
    """The errors of the mean and of the std, in units of the exact σ. Both are 0 where σ = 0."""
    sigma = np.sqrt(exact_variance)
    errors = np.stack(np.broadcast_arrays(mean_error, np.sqrt(variance) - sigma))
    return errors / np.where(sigma > 0, sigma, np.inf)


@on_host
def steps_needed(
    schedule: Schedule, solver: Solver, ts: Numbers, *, tolerance: float, x0: Numbers = 1.0
) -> int:
    """Find the fewest equal steps at which a solver's bias is within a tolerance.

    Every count up to 1,024 is tried. Past that it bisects, which assumes that bias keeps falling.

    Args:
        schedule: The process.
        solver: A diffrax solver whose step is affine in the state and the noise, or `Exact()`.
        ts: The rising times at which the tolerance must hold, of shape (times,).
        tolerance: The error allowed in the mean and in the std, as a fraction of σ.
        x0: The start, of any shape. The tolerance must hold in each of its coordinates.

    Returns:
        The number of steps from 0 to the last of `ts`.

    Raises:
        ValueError: If ten million steps are too few.
    """
    tolerance = as_fraction(tolerance, "tolerance")
    x0 = np.asarray(as_state(x0, dtype=np.float64))
    stepper, extremes = as_one_step_stepper(solver, x0.shape), np.array([x0.min(), x0.max()])
    times = as_save_times(schedule, ts, np.float64)

    def within(counts: Int[np.ndarray, " n"], capacity: int) -> np.ndarray:
        gain, shift, variance, steppable, affine = map(
            np.asarray, _laws(schedule, stepper, times, counts, capacity)
        )
        require_law(schedule, stepper, times, steppable.any(), affine[steppable].all())
        mean_error = np.abs(np.multiply.outer(extremes, gain - alpha) + shift).max(axis=0)
        bias = relative_bias(mean_error, variance, exact_variance)
        return steppable & (np.abs(bias).max(axis=(0, 2)) <= tolerance)

    with jax.enable_x64(True), np.errstate(invalid="ignore"):
        alpha, exact_variance = (
            np.asarray(schedule.alpha(times)),
            np.asarray(schedule.variance(times)),
        )
        for counts in np.arange(1, _EXHAUSTIVE + 1).reshape(-1, _BATCH):
            if (enough := within(counts, _EXHAUSTIVE)).any():
                return int(counts[enough.argmax()])
        capacity = next((c for c in _CAPACITIES if within(np.array([c]), c)[0]), None)
        if capacity is None:
            raise ValueError(
                f"{stepper.name} does not reach a tolerance of {tolerance:g} in {MAX_STEPS:,} "
                "steps. Loosen it, or use a solver of higher order or Exact()."
            )
        return bisect.bisect_left(
            range(capacity), True, _EXHAUSTIVE + 1, key=lambda n: within(np.array([n]), capacity)[0]
        )


@compiled
def _laws(
    schedule: Schedule, stepper: Stepper, ts: Array, counts: Int[Any, " n"], capacity: int
) -> tuple[Array, ...]:
    def one(steps: Array) -> tuple[Array, ...]:
        scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps, capacity))
        gain, _, shift, variance = scheme.laws
        return gain, shift, variance, scheme.steppable, scheme.affine

    return jax.vmap(one)(counts)
