"""Convergence studies, computed exactly or from coupled paths."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from ..inputs import MAX_STEPS, Numbers, as_count, as_fraction, as_key, as_state, require_memory
from ..moments import Progress
from ..schedules.base import Schedule, as_save_times
from ..schedules.default_times import usable_end
from ..solver.kernel import run_table
from ..solver.keys import PathKeys
from ..solver.scheme import can_step, unsteppable_error
from ..solver.solvers import Exact, Solver, name_of, require_one_step
from ..solver.table import StepTable
from ..solver.tuning import kernel_jit
from .coupling import Table, coupled_tables
from .orders import Order, estimate_order
from .study import Study

_ERRORS = ("strong_error", "mean_error", "variance_error")
_ROUNDING = 1e-13


class _Errors(NamedTuple):
    """Each field is in the order of `_ERRORS`."""

    values: Sequence[float]
    standard_errors: Sequence[float] = (0.0, 0.0, 0.0)
    intervals: Sequence[Any] = ()


def exact(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[int],
    *,
    x0: Numbers = 1.0,
    t: float | None = None,
    progress: Progress | None = None,
) -> Study:
    """The errors at `t` for each number of steps, without sampling, in float64.

    `t` defaults to `t_max`, or just short of it if β is infinite there. An array `x0` counts as its
    root mean square.
    """

    def measure(scheme: Table, truth: Table, x0: float) -> _Errors:
        (gain, weights), (true_gain, true_weights) = _unrolled(scheme), _unrolled(truth)
        mean_error = (gain - true_gain) * x0
        # The Itô isometry: every weight multiplies its own independent normal.
        strong_error = np.sqrt(mean_error**2 + np.sum((weights - true_weights) ** 2))
        return _Errors((strong_error, mean_error, np.sum(weights**2 - true_weights**2)))

    return _study(measure, schedule, solver, _as_counts(steps), x0, t, progress)


def sampled(
    schedule: Schedule,
    solver: Solver,
    steps: Sequence[int],
    *,
    key: PRNGKeyArray,
    paths: int,
    x0: Numbers = 1.0,
    t: float | None = None,
    confidence: float = 0.999,
    progress: Progress | None = None,
) -> Study:
    """As `exact`, from paths that share their Brownian motion with the true solution.

    All of the study's `intervals` hold together with probability at least `confidence`.
    """
    counts, key = _as_counts(steps), as_key(key)
    paths = as_count(paths, "paths", 10**9, least=10)
    require_memory((paths, 8), np.float64, "Use fewer paths; convergence.exact needs none.")
    # Five two-sided bounds make up the three intervals at each step count.
    tail = (1 - as_fraction(confidence, "confidence")) / (10 * len(counts))

    def measure(scheme: Table, truth: Table, x0: float) -> _Errors:
        count = scheme.shape[1] - 1
        keys = PathKeys.of(jax.random.fold_in(key, count), paths)
        # Padding every table to the longest lets all step counts share one compilation.
        padding = ((0, 0), (0, counts[-1] - count))
        approximate, true = (
            _unrolled(table)[0] * x0
            + np.asarray(_final_noise(np.pad(table, padding), count, keys, paths))
            for table in (scheme, truth)
        )
        return _coupled_errors(approximate - true, approximate + true, tail)

    return _study(measure, schedule, solver, counts, x0, t, progress)


def _study(
    measure: Callable[[Table, Table, float], _Errors],
    schedule: Schedule,
    solver: Solver,
    counts: np.ndarray,
    x0: Numbers,
    t: float | None,
    progress: Progress | None,
) -> Study:
    require_one_step(solver)
    state = np.asarray(as_state(x0, dtype=np.float64))
    start = float(state if state.ndim == 0 else np.sqrt(np.mean(state**2)))
    ts = as_save_times(schedule, [usable_end(schedule) if t is None else t], np.float64)
    if ts[0] == 0:
        raise ValueError("At t = 0 no step has been taken, so there is no error. Choose t > 0.")
    # A lone slope cannot show that it has settled, so two counts get unlisted neighbours.
    listed = counts
    if len(counts) == 2:
        counts = np.union1d(counts, [round(np.sqrt(counts.prod())), max(counts[0] - 1, 1)])
    shown = np.isin(counts, listed)
    results, unstable = [], np.zeros(len(counts), bool)
    with jax.enable_x64(True), np.errstate(over="ignore", invalid="ignore"):
        if not can_step(schedule, ts, solver):
            raise unsteppable_error(schedule, ts, solver)
        for index, count in enumerate(counts):
            scheme, truth = coupled_tables(schedule, solver, ts[0], count)
            if not np.isfinite(scheme + truth).all():
                raise unsteppable_error(schedule, ts, solver)
            unstable[index] = not isinstance(solver, Exact) and _is_unstable(scheme, truth)
            results.append(measure(scheme, truth, start))
            if progress is not None:
                progress(int(counts[: index + 1].sum()), int(counts.sum()))
        scale = float(jnp.sqrt(schedule.variance(ts[0])) + abs(start) * schedule.alpha(ts[0]))

    def order(errors: np.ndarray, noise: np.ndarray) -> Order:
        if isinstance(solver, Exact):
            return Order(np.nan, "exact", np.full(len(listed) - 1, np.nan))
        overall, visible = (
            estimate_order(
                counts[kept], errors[kept], noise[kept], _ROUNDING * scale, unstable[kept]
            )
            for kept in (slice(None), shown)
        )
        return dataclasses.replace(overall, local=visible.local)

    values, noise, intervals = (np.array(field) for field in zip(*results, strict=True))
    strong_error, mean_error, variance_error = values[shown].T
    return Study(
        name_of(solver),
        float(ts[0]),
        listed,
        strong_error,
        mean_error,
        variance_error,
        unstable[shown],
        strong=order(values[:, 0], noise[:, 0]),
        weak=order(abs(values[:, 1:]).sum(axis=1), np.hypot(*noise[:, 1:].T)),
        intervals=dict(zip(_ERRORS, intervals[shown].swapaxes(0, 1), strict=False)),
    )


def _as_counts(steps: Sequence[int]) -> np.ndarray:
    counts = [
        as_count(count, "Each step count", MAX_STEPS) for count in np.atleast_1d(steps).tolist()
    ]
    if len(counts) < 2:
        raise ValueError(
            f"An order needs at least two step counts, such as [64, 128], not {counts}."
        )
    if len(set(counts)) < len(counts):
        raise ValueError(f"A step count is repeated in {counts}. Give each once.")
    return np.sort(counts)


def _is_unstable(scheme: Table, truth: Table) -> bool:
    """Whether some step has βh > 2, overshoots zero, or amplifies the state."""
    growth, true_growth = scheme[0, 1:], truth[0, 1:]
    return bool(np.any((true_growth < np.expm1(-1)) | (growth < -1) | (growth > _ROUNDING)))


def _unrolled(table: Table) -> tuple[float, Float[np.ndarray, "3 rows"]]:
    """The final state's factors on x₀ and on every normal."""
    # Where the platform has it, extended precision keeps a million factors at rounding.
    survival = np.cumprod(1 + table[0, ::-1].astype(np.longdouble))[::-1].astype(np.float64)
    return survival[0], table[1:] * np.append(survival[1:], 1)


@kernel_jit("paths")
def _final_noise(table: Array, steps: Array, keys: PathKeys, paths: int) -> Float[Array, " paths"]:
    return run_table(
        StepTable(table[0], table[1:], steps[None]), jnp.zeros((1, 1)), keys, paths
    ).ravel()


def _coupled_errors(difference: np.ndarray, total: np.ndarray, tail: float) -> _Errors:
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
    return _Errors(
        (strong_error, mean_error, variance_error),
        (strong_noise, mean_noise, np.hypot(product, variance_error) / np.sqrt(count)),
        (strong_bounds, mean_bounds, plus - minus[::-1]),
    )
