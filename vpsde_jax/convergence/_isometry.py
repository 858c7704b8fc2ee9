"""A study with no sampling."""

from collections.abc import Sequence

import numpy as np

from .._core.inputs import Numbers
from .._kernel.moments import Progress
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from .._stepping.solvers import Solver
from .._stepping.table import Steps
from ._coupling import unrolled
from ._driver import Errors, as_grids, run_study
from ._study import Study


def exact(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[StepsLike],
    *,
    x0: Numbers = 1.0,
    t: float | None = None,
    progress: Progress | None = None,
) -> Study:
    """The errors at `t` for each number of steps, without sampling, in float64.

    `t` defaults to `t_max`, or just short of it if β is infinite there. An array `x0` counts as its
    root mean square.
    """

    def measure(scheme: Steps, truth: Steps, x0: float) -> Errors:
        (mean, weights), (true_mean, true_weights) = unrolled(scheme, x0), unrolled(truth, x0)
        mean_error = mean - true_mean
        # The Itô isometry: every weight multiplies its own independent normal.
        strong_error = np.sqrt(mean_error**2 + np.sum((weights - true_weights) ** 2))
        return Errors((strong_error, mean_error, np.sum(weights**2 - true_weights**2)))

    return run_study(measure, schedule, solver, as_grids(schedule, steps, t), x0, progress)
