"""What a step count costs in time."""

import functools
import timeit
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from .._core.inputs import on_host
from .._kernel.simulate import prepare, run_plan
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike, is_grid, usable_end
from .._stepping.solvers import Solver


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
