"""What a step count costs in time."""

import functools
import timeit
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from .._kernel.simulate import prepare, run_plan
from .._schedules.base import Schedule
from .._schedules.default_times import usable_end
from .._stepping.solvers import Solver


def seconds(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[int],
    *,
    paths: int = 131_072,
    t: float | None = None,
) -> Float[np.ndarray, " counts"]:
    """The warm wall time of `simulate` at each step count: the best of four calls."""
    ts, key = [usable_end(schedule) if t is None else t], jax.random.key(0)

    def run(count: int) -> None:
        plan = prepare(schedule, 1.0, ts, count, solver, stable_only=False)
        run_plan(plan, key, paths).block_until_ready()

    return np.array(
        [min(timeit.repeat(functools.partial(run, n), number=1, repeat=4)) for n in steps]
    )
