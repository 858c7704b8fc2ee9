"""Studies of a solver of the forward SDE.

On one Brownian motion, the solver's final state is m + Σ wₖzₖ and the true one is m* + Σ wₖ*zₖ,
for the same independent normals zₖ. By the Itô isometry,

    mean error = m - m*,    variance error = Σ (wₖ² - wₖ*²),
    strong error² = (m - m*)² + Σ (wₖ - wₖ*)².

`exact` computes those sums. `sampled` checks them by running both tables through the kernel.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from .._core.inputs import Numbers, as_count, as_fraction, as_key, as_state, on_host
from .._core.memory import require_memory
from .._kernel.loop import run_table
from .._kernel.moments import Progress
from .._kernel.tuning import compiled_kernel
from .._noise.source import PathKeys
from .._schedules.base import Schedule, as_save_times, as_schedule
from .._schedules.time_grid import StepsLike, as_steps, is_grid, times_up_to, usable_end
from .._stepping.scheme import can_step, unsteppable_error
from .._stepping.solvers import Solver, as_one_step_stepper
from .._stepping.stability import STIFF, blows_up
from .._stepping.table import Steps, StepTable
from ._coupling import coupled_steps, unrolled
from ._study import Order, Study, estimate_order

_ERRORS = ("strong_error", "mean_error", "variance_error")
_ROUNDING = 1e-13  # Float64's, over a whole run, as a share of the state's size.


class _Errors(NamedTuple):
    """The errors at one step count. Each field is in the order of `_ERRORS`."""

    values: Sequence[float]
    standard_errors: Sequence[float] = (0.0, 0.0, 0.0)
    intervals: Sequence[Any] = ()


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

    def measure(scheme: Steps, truth: Steps, x0: float) -> _Errors:
        (mean, weights), (true_mean, true_weights) = unrolled(scheme, x0), unrolled(truth, x0)
        mean_error = mean - true_mean
        strong_error = np.sqrt(mean_error**2 + np.sum((weights - true_weights) ** 2))
        return _Errors((strong_error, mean_error, np.sum(weights**2 - true_weights**2)))

    return _run_study(measure, schedule, solver, _as_grids(schedule, steps, t), x0, progress)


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
    grids, key = _as_grids(schedule, steps, t), as_key(key)
    paths = as_count(paths, "paths", 10**9, least=10)
    require_memory((paths, 8), np.float64, "Use fewer paths; convergence.exact needs none.")
    # Five two-sided bounds make up the three intervals at each step count.
    tail = (1 - as_fraction(confidence, "confidence")) / (10 * len(grids))

    def measure(scheme: Steps, truth: Steps, x0: float) -> _Errors:
        count = len(scheme.growth) - 1
        keys = PathKeys.of(jax.random.fold_in(key, count), paths)

        def final_states(steps: Steps) -> Float[np.ndarray, " paths"]:
            # Padding every table to the longest lets all step counts share one compilation.
            rows = np.pad(np.vstack(steps), ((0, 0), (0, len(grids[-1]) - 1 - count)))
            table = StepTable(rows[0], rows[2:], np.array([count], np.int32))
            return unrolled(steps, x0)[0] + np.asarray(_final_noise(table, keys, paths))

        approximate, true = final_states(scheme), final_states(truth)
        return _coupled_errors(approximate - true, approximate + true, tail)

    return _run_study(measure, schedule, solver, grids, x0, progress)


@compiled_kernel
def _final_noise(table: StepTable, keys: PathKeys, paths: int) -> Float[Array, " paths"]:
    return run_table(table, jnp.zeros((1, 1)), keys, paths).ravel()


def _coupled_errors(difference: np.ndarray, total: np.ndarray, tail: float) -> _Errors:
    """Estimates from scheme - truth and scheme + truth, which are jointly Gaussian."""
    count = len(difference)
    chi_squared = special.chdtri(count - 1, [tail, 1 - tail]) / (count - 1)
    (spread, variance_error), (_, total_spread) = np.cov(difference, total)

    mean_error, mean_noise = difference.mean(), np.sqrt(spread / count)
    mean_bounds = mean_error + special.stdtrit(count - 1, [tail, 1 - tail]) * mean_noise
    # The strong error² is mean² + spread, so it takes the least and greatest size of the mean.
    magnitudes = np.array([abs(np.clip(0, *mean_bounds)), abs(mean_bounds).max()])
    strong_bounds = np.sqrt(magnitudes**2 + spread / chi_squared)
    # The variance error is their covariance, which is a difference of two χ² variables.
    product = np.sqrt(spread * total_spread)
    plus, minus = ((product + sign * variance_error) / 2 / chi_squared for sign in (1, -1))

    strong_error = np.sqrt(np.mean(difference**2))
    strong_noise = np.std(difference**2) / np.sqrt(count) / (2 * strong_error or 1)
    return _Errors(
        (strong_error, mean_error, variance_error),
        (strong_noise, mean_noise, np.hypot(product, variance_error) / np.sqrt(count)),
        (strong_bounds, mean_bounds, plus - minus[::-1]),
    )


def _as_grids(schedule: Schedule, steps: Sequence[StepsLike], t: float | None) -> list[np.ndarray]:
    """The times of each run, coarsest first. They end at `t`, or else where the given times do."""
    runs: list[Any] = list(steps) if np.iterable(steps) else [steps]
    if len(runs) < 2:
        raise ValueError(f"An order needs at least two step counts, such as [64, 128], not {runs}.")
    runs = [as_steps(as_schedule(schedule), run, np.array([t or 0]), np.float64) for run in runs]
    if t is None:
        t = min((float(run[-1]) for run in runs if is_grid(run)), default=usable_end(schedule))
    (end,) = as_save_times(schedule, [t], np.float64)
    if end == 0:
        raise ValueError("At t = 0 no step has been taken, so there is no error. Choose t > 0.")
    grids = sorted((times_up_to(run, end) for run in runs), key=len)
    if len(set(counts := [len(grid) - 1 for grid in grids])) < len(grids):
        raise ValueError(f"A step count is repeated in {counts}. Give each once.")
    return grids


def _run_study(
    measure: Callable[[Steps, Steps, float], _Errors],
    schedule: Schedule,
    solver: Solver,
    grids: list[np.ndarray],
    x0: Numbers,
    progress: Progress | None,
) -> Study:
    """Call `measure(solver's steps, true steps, x₀)` on each grid, and find the orders."""
    state = np.asarray(as_state(x0, dtype=np.float64))
    stepper = as_one_step_stepper(solver, state.shape)
    start = float(state if state.ndim == 0 else np.sqrt(np.mean(state**2)))
    ts, listed = grids[0][-1:], np.array([len(grid) - 1 for grid in grids])
    by_count = dict(zip(listed.tolist(), grids, strict=True))
    # A lone slope cannot show that it has settled, so two counts get unlisted neighbours.
    if len(grids) == 2:
        for count in (round(np.sqrt(listed.prod())), max(int(listed[0]) - 1, 1)):
            places = np.linspace(0, listed[1], count + 1)
            by_count.setdefault(count, np.interp(places, np.arange(listed[1] + 1), grids[1]))
    counts = np.array(sorted(by_count))
    shown = np.isin(counts, listed)

    results, (stiff, unstable) = [], np.zeros((2, len(counts)), bool)
    with jax.enable_x64(True), np.errstate(over="ignore", invalid="ignore"):
        if not can_step(schedule, ts, stepper):
            raise unsteppable_error(schedule, ts, stepper)
        for index, count in enumerate(counts.tolist()):
            scheme, truth = coupled_steps(schedule, stepper, by_count[count])
            stiff[index], unstable[index] = _stability(scheme, truth)
            results.append(measure(scheme, truth, start))
            if progress is not None:
                progress(int(counts[: index + 1].sum()), int(counts.sum()))
        size = Schedule.sigma(schedule, ts[0]) + abs(start) * schedule.alpha(ts[0])
        rounding = _ROUNDING * float(size)

    def order(errors: np.ndarray, noise: np.ndarray) -> Order:
        if stepper.is_exact:
            return Order(np.nan, "exact", np.full(len(listed) - 1, np.nan))
        overall = estimate_order(counts, errors, noise, rounding, unstable)
        # A slope that ends at a grid with a stiff step can look settled by chance.
        if stiff[-2] and overall.status == "asymptotic":
            overall = Order(np.nan, "not yet asymptotic", overall.local)
        visible = estimate_order(listed, errors[shown], noise[shown], rounding, unstable[shown])
        return dataclasses.replace(overall, local=visible.local)

    values, noise, intervals = (np.array(field) for field in zip(*results, strict=True))
    return Study(
        stepper.name,
        float(ts[0]),
        listed,
        **dict(zip(_ERRORS, values[shown].T, strict=True)),
        unstable=unstable[shown],
        strong=order(values[:, 0], noise[:, 0]),
        weak=order(abs(values[:, 1:]).sum(axis=1), np.hypot(*noise[:, 1:].T)),
        intervals=dict(zip(_ERRORS, intervals[shown].swapaxes(0, 1), strict=False)),
        schedule=schedule,
    )


def _stability(scheme: Steps, truth: Steps) -> tuple[bool, bool]:
    """Whether some step is stiff, and whether such steps blow the state up."""
    stiff = truth.growth[1:] < np.expm1(-STIFF / 2)
    variance, exact_variance = (np.sum(unrolled(steps, 0)[1] ** 2) for steps in (scheme, truth))
    return stiff.any(), blows_up(stiff, scheme.growth[1:], variance > 2 * exact_variance)
