"""A scheme's bias, the steps that bring it within a tolerance, and the time that steps take."""

import bisect
import functools
import timeit
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.compiling import compiled
from .._core.inputs import MAX_STEPS, Numbers, as_fraction, as_state, on_host
from .._kernel.simulate import prepare, run_plan
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, is_grid, usable_end
from .._stepping.grid import make_grid
from .._stepping.scheme import make_scheme, require_law
from .._stepping.solvers import Solver, Stepper, as_one_step_stepper

# Save times split steps, so bias does not fall steadily at first. Try every count up to here.
_EXHAUSTIVE = 1024
_BATCH = 128  # Counts that are tried in one call.
# Beyond that, grids are padded to one of these lengths, since each length takes a compilation.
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
        found = _laws(schedule, stepper, x0, times, counts, capacity)
        laws, steppable, affine = jax.device_get(found)
        require_law(schedule, stepper, times, steppable.any(), affine[steppable].all())
        # The mean's error is affine in x₀, so it is largest at one of the extremes.
        mean_errors = np.multiply.outer(extremes, laws.factor - exact.factor) + laws.shift
        bias = relative_bias(np.abs(mean_errors).max(axis=0), laws.variance, exact.variance)
        return steppable & (np.abs(bias).max(axis=(0, 2)) <= tolerance)

    with jax.enable_x64(True), np.errstate(invalid="ignore"):
        exact = jax.device_get(schedule.map_to(times))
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
    schedule: Schedule, stepper: Stepper, x0: Any, ts: Array, counts: Int[Any, " n"], capacity: int
) -> tuple[Any, ...]:
    """For each count: the maps to `ts`, whether it can be stepped, and whether it is affine."""

    def one(steps: Array) -> tuple[Any, ...]:
        scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps, capacity), x0)
        return scheme.laws, scheme.steppable, scheme.affine

    return jax.vmap(one)(counts)


@on_host
def seconds(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[StepsLike],
    *,
    paths: int = 131_072,
    t: float | None = None,
) -> Float[np.ndarray, " counts"]:
    """Time `simulate` at each step count, once it is compiled.

    Args:
        schedule: The process.
        solver: A diffrax solver whose step is affine in the state and the noise, or `Exact()`.
        steps: Counts of equal steps, or arrays of times, from the fewest steps to the most.
        paths: How many paths of one coordinate to simulate.
        t: The time to simulate to, with the same default as in `exact`.

    Returns:
        The least wall time of four calls, in seconds, of shape (len(steps),).
    """
    counts = [len(np.asarray(run)) - 1 if is_grid(run) else run for run in steps]
    if (np.diff(np.asarray(counts)) < 0).any():
        raise ValueError(f"Sort the step counts {counts}, to pair the times with a Study's errors.")
    key, default_end = jax.random.key(0), usable_end(schedule)

    def run(count: StepsLike) -> None:
        end = np.asarray(count)[-1] if is_grid(count) else default_end
        plan = prepare(schedule, 1.0, [end if t is None else t], count, solver, stable_only=False)
        run_plan(plan, key, paths).block_until_ready()

    return np.array(
        [min(timeit.repeat(functools.partial(run, n), number=1, repeat=4)) for n in steps]
    )
