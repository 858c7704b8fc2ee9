"""What both kinds of study do with each step count's errors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..inputs import MAX_STEPS, Numbers, as_count, as_state
from ..moments import Progress
from ..schedules.base import Schedule, as_save_times
from ..schedules.default_times import usable_end
from ..solver.scheme import can_step, unsteppable_error
from ..solver.solvers import Exact, Solver, name_of, require_one_step
from .coupling import Table, coupled_tables
from .orders import Order, estimate_order
from .study import Study

_ERRORS = ("strong_error", "mean_error", "variance_error")
_ROUNDING = 1e-13


class Errors(NamedTuple):
    """Each field is in the order of `_ERRORS`."""

    values: Sequence[float]
    standard_errors: Sequence[float] = (0.0, 0.0, 0.0)
    intervals: Sequence[Any] = ()


def run_study(
    measure: Callable[[Table, Table, float], Errors],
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


def as_counts(steps: Sequence[int]) -> np.ndarray:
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
