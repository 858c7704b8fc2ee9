"""What both kinds of study do with each step count's errors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import MAX_STEPS, Numbers, as_count, as_state
from .._kernel.moments import Progress
from .._schedules.base import Schedule, as_save_times
from .._schedules.default_times import usable_end
from .._stepping.scheme import can_step, unsteppable_error
from .._stepping.solvers import Solver, as_one_step_stepper
from .._stepping.stability import STIFF, amplifies, inflates
from ._coupling import Table, coupled_tables, unrolled
from ._orders import Order, estimate_order
from ._study import Study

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
    state = np.asarray(as_state(x0, dtype=np.float64))
    stepper = as_one_step_stepper(solver, state)
    start = float(state if state.ndim == 0 else np.sqrt(np.mean(state**2)))
    ts = as_save_times(schedule, [usable_end(schedule) if t is None else t], np.float64)
    if ts[0] == 0:
        raise ValueError("At t = 0 no step has been taken, so there is no error. Choose t > 0.")
    # A lone slope cannot show that it has settled, so two counts get unlisted neighbours.
    listed = counts
    if len(counts) == 2:
        counts = np.union1d(counts, [round(np.sqrt(counts.prod())), max(counts[0] - 1, 1)])
    shown = np.isin(counts, listed)
    results, (stiff, unstable) = [], np.zeros((2, len(counts)), bool)
    with jax.enable_x64(True), np.errstate(over="ignore", invalid="ignore"):
        if not can_step(schedule, ts, stepper):
            raise unsteppable_error(schedule, ts, stepper)
        for index, count in enumerate(counts):
            scheme, truth = coupled_tables(schedule, stepper, ts[0], count)
            if not np.isfinite(scheme + truth).all():
                raise unsteppable_error(schedule, ts, stepper)
            stiff[index], unstable[index] = _stability(scheme, truth)
            results.append(measure(scheme, truth, start))
            if progress is not None:
                progress(int(counts[: index + 1].sum()), int(counts.sum()))
        scale = float(jnp.sqrt(schedule.variance(ts[0])) + abs(start) * schedule.alpha(ts[0]))

    def order(errors: np.ndarray, noise: np.ndarray) -> Order:
        if stepper.is_exact:
            return Order(np.nan, "exact", np.full(len(listed) - 1, np.nan))
        overall, visible = (
            estimate_order(
                counts[kept], errors[kept], noise[kept], _ROUNDING * scale, unstable[kept]
            )
            for kept in (slice(None), shown)
        )
        if stiff[-2] and overall.status == "asymptotic":
            overall = Order(np.nan, "not yet asymptotic", overall.local)
        return dataclasses.replace(overall, local=visible.local)

    values, noise, intervals = (np.array(field) for field in zip(*results, strict=True))
    strong_error, mean_error, variance_error = values[shown].T
    return Study(
        stepper.name,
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


def _stability(scheme: Table, truth: Table) -> tuple[bool, bool]:
    """Whether some step is stiff, and whether such steps blow the state up."""
    stiff = truth[0, 1:] < np.expm1(-STIFF / 2)
    variances = (np.sum(unrolled(table, 0)[1] ** 2) for table in (scheme, truth))
    return stiff.any(), amplifies(stiff, scheme[0, 1:]) | inflates(stiff, *variances)
