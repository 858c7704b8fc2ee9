"""What both kinds of study do with each step count's errors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.inputs import Numbers, as_state
from .._kernel.moments import Progress
from .._schedules.base import Schedule, as_save_times, as_schedule
from .._schedules.time_grid import StepsLike, as_steps, is_grid, times_up_to, usable_end
from .._stepping.scheme import can_step, unsteppable_error
from .._stepping.solvers import Solver, as_one_step_stepper
from .._stepping.stability import STIFF, amplifies, inflates
from .._stepping.table import Steps
from ._coupling import coupled_steps, unrolled
from ._study import Order, Study, estimate_order

_ERRORS = ("strong_error", "mean_error", "variance_error")
_ROUNDING = 1e-13


class Errors(NamedTuple):
    """Each field is in the order of `_ERRORS`."""

    values: Sequence[float]
    standard_errors: Sequence[float] = (0.0, 0.0, 0.0)
    intervals: Sequence[Any] = ()


def run_study(
    measure: Callable[[Steps, Steps, float], Errors],
    schedule: Schedule,
    solver: Solver,
    grids: list[np.ndarray],
    x0: Numbers,
    progress: Progress | None,
) -> Study:
    state = np.asarray(as_state(x0, dtype=np.float64))
    stepper = as_one_step_stepper(solver, state.shape)
    start = float(state if state.ndim == 0 else np.sqrt(np.mean(state**2)))
    ts, listed = grids[0][-1:], np.array([len(grid) - 1 for grid in grids])
    by_count = dict(zip(listed.tolist(), grids, strict=True))
    # A lone slope cannot show that it has settled, so two counts get unlisted neighbours.
    if len(grids) == 2:
        for count in (round(np.sqrt(listed.prod())), max(listed[0] - 1, 1)):
            places = np.linspace(0, listed[1], count + 1)
            by_count.setdefault(count, np.interp(places, np.arange(listed[1] + 1), grids[1]))
    counts = np.array(sorted(by_count))
    shown = np.isin(counts, listed)
    results, (stiff, unstable) = [], np.zeros((2, len(counts)), bool)
    with jax.enable_x64(True), np.errstate(over="ignore", invalid="ignore"):
        if not can_step(schedule, ts, stepper):
            raise unsteppable_error(schedule, ts, stepper)
        for index, count in enumerate(counts):
            scheme, truth = coupled_steps(schedule, stepper, by_count[count])
            stiff[index], unstable[index] = _stability(scheme, truth)
            results.append(measure(scheme, truth, start))
            if progress is not None:
                progress(int(counts[: index + 1].sum()), int(counts.sum()))
        scale = float(schedule.sigma(ts[0]) + abs(start) * schedule.alpha(ts[0]))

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
        schedule=schedule,
    )


def as_grids(schedule: Schedule, steps: Sequence[StepsLike], t: float | None) -> list[np.ndarray]:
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


def _stability(scheme: Steps, truth: Steps) -> tuple[bool, bool]:
    """Whether some step is stiff, and whether such steps blow the state up."""
    stiff = truth.growth[1:] < np.expm1(-STIFF / 2)
    variances = (np.sum(unrolled(table, 0)[1] ** 2) for table in (scheme, truth))
    return stiff.any(), amplifies(stiff, scheme.growth[1:]) | inflates(stiff, *variances)
