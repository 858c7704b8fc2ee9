"""A study with no sampling."""

from collections.abc import Sequence

import numpy as np

from .._core.inputs import Numbers, on_host
from .._kernel.moments import Progress
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from .._stepping.solvers import Solver
from .._stepping.table import Steps
from ._coupling import unrolled
from ._driver import Errors, as_grids, run_study
from ._study import Study


@on_host
def exact(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[StepsLike],
    *,
    x0: Numbers = 1.0,
    t: float | None = None,
    progress: Progress | None = None,
) -> Study:
    """Compute a solver's errors on the forward SDE at each step count, with no sampling.

    The errors are computed in float64, whatever JAX's setting.

    Args:
        schedule: The process.
        solver: A diffrax solver whose step is affine in the state and the noise, or `Exact()`.
        steps: Two or more counts of equal steps, or arrays of times.
        x0: The start. An array of any shape counts as its root mean square.
        t: The time at which to measure. By default, where the arrays of times end. With counts it
            is `t_max`, or just short of it if β is infinite there.
        progress: Is called with the steps done and the steps in all, after each count.

    Returns:
        A `Study` with no `intervals`.
    """

    def measure(scheme: Steps, truth: Steps, x0: float) -> Errors:
        (mean, weights), (true_mean, true_weights) = unrolled(scheme, x0), unrolled(truth, x0)
        mean_error = mean - true_mean
        # The Itô isometry: every weight multiplies its own independent normal.
        strong_error = np.sqrt(mean_error**2 + np.sum((weights - true_weights) ** 2))
        return Errors((strong_error, mean_error, np.sum(weights**2 - true_weights**2)))

    return run_study(measure, schedule, solver, as_grids(schedule, steps, t), x0, progress)
