"""A study from paths that are coupled to the true solution."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from .._core.inputs import Numbers, as_count, as_fraction, as_key, on_host
from .._core.memory import require_memory
from .._kernel.loop import run_table
from .._kernel.moments import Progress
from .._kernel.tuning import compiled_kernel
from .._noise.source import PathKeys
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from .._stepping.solvers import Solver
from .._stepping.table import Steps, StepTable
from ._coupling import unrolled
from ._driver import Errors, as_grids, run_study
from ._study import Study


@on_host
def sampled(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[StepsLike],
    *,
    key: PRNGKeyArray,
    paths: int,
    x0: Numbers = 1.0,
    t: float | None = None,
    confidence: float = 0.999,
    progress: Progress | None = None,
) -> Study:
    """Estimate what `exact` computes, from paths that share their noise with the true solution.

    Args:
        schedule: The process.
        solver: A diffrax solver whose step is affine in the state and the noise, or `Exact()`.
        steps: Two or more counts of equal steps, or arrays of times.
        key: Draws the noise.
        paths: How many paths to draw at each count, at least 10.
        x0: The start. An array of any shape counts as its root mean square.
        t: The time at which to measure, with the same default as in `exact`.
        confidence: The least probability with which all of the intervals hold together.
        progress: Is called with the steps done and the steps in all, after each count.

    Returns:
        A `Study` with `intervals` for its strong, mean and variance errors.
    """
    grids, key = as_grids(schedule, steps, t), as_key(key)
    paths = as_count(paths, "paths", 10**9, least=10)
    require_memory((paths, 8), np.float64, "Use fewer paths; convergence.exact needs none.")
    # Five two-sided bounds make up the three intervals at each step count.
    tail = (1 - as_fraction(confidence, "confidence")) / (10 * len(grids))

    def measure(scheme: Steps, truth: Steps, x0: float) -> Errors:
        count = len(scheme.growth) - 1
        keys = PathKeys.of(jax.random.fold_in(key, count), paths)
        # Padding every table to the longest lets all step counts share one compilation.
        padding = ((0, 0), (0, len(grids[-1]) - 1 - count))
        approximate, true = (
            unrolled(table, x0)[0]
            + np.asarray(
                _final_noise(np.pad(np.vstack(table), padding), np.int32(count), keys, paths)
            )
            for table in (scheme, truth)
        )
        return _coupled_errors(approximate - true, approximate + true, tail)

    return run_study(measure, schedule, solver, grids, x0, progress)


@compiled_kernel
def _final_noise(table: Array, steps: Array, keys: PathKeys, paths: int) -> Float[Array, " paths"]:
    return run_table(
        StepTable(table[0], table[2:], steps[None]), jnp.zeros((1, 1)), keys, paths
    ).ravel()


def _coupled_errors(difference: np.ndarray, total: np.ndarray, tail: float) -> Errors:
    """Estimates from scheme - truth and scheme + truth, which are jointly Gaussian."""
    count = len(difference)
    chi_squared = special.chdtri(count - 1, [tail, 1 - tail]) / (count - 1)
    (spread, variance_error), (_, total_spread) = np.cov(difference, total)

    mean_error, mean_noise = difference.mean(), np.sqrt(spread / count)
    mean_bounds = mean_error + special.stdtrit(count - 1, [tail, 1 - tail]) * mean_noise
    magnitudes = np.array([abs(np.clip(0, *mean_bounds)), abs(mean_bounds).max()])
    strong_bounds = np.sqrt(magnitudes**2 + spread / chi_squared)
    # The variance error is their covariance, which is a difference of two χ² variables.
    product = np.sqrt(spread * total_spread)
    plus, minus = ((product + sign * variance_error) / 2 / chi_squared for sign in (1, -1))

    strong_error = np.sqrt(np.mean(difference**2))
    strong_noise = np.std(difference**2) / np.sqrt(count) / (2 * strong_error or 1)
    return Errors(
        (strong_error, mean_error, variance_error),
        (strong_noise, mean_noise, np.hypot(product, variance_error) / np.sqrt(count)),
        (strong_bounds, mean_bounds, plus - minus[::-1]),
    )
