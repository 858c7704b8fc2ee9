"""Judge anyone's sampler on data whose score is exact."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..._core.inputs import (
    MAX_STEPS,
    as_count,
    as_key,
    first_index,
    require_real,
)
from ..._core.memory import require_memory
from ..._laws.mixture import Mixture
from ..._schedules.base import Schedule, as_schedule
from ..._schedules.discrete import Discrete
from ...reverse._reference import exact_flow
from .._report import Report, run_settings
from .._statistics.law import spacing_of
from .._statistics.verdict import Standard
from .exact_model import ExactModel
from .modes import judge_modes
from .points import POINTS, judge_points
from .start_error import start_error

Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], int], Any]

# Two of them do not divide 1000, which is where fixed strides go wrong.
_DETERMINISTIC_STEPS = (60, 125, 250, 334)
_STOCHASTIC_STEPS = (1000,)


def sampler(
    sample: Sampler,
    schedule: Schedule,
    mixture: Mixture | None = None,
    *,
    key: PRNGKeyArray,
    steps: int | Sequence[int] | None = None,
    t_start: float | None = None,
    t_end: float = 0.0,
    paths: int = 131_072,
    tolerance: float = 0.05,
    false_alarm: float = 1e-6,
) -> Report:
    """Judge `sample(model, x, steps)`, which takes states `x` at `t_start` to `t_end`.

    `x` is a float32 NumPy array drawn from the exact marginal, and `model` is an `ExactModel`. A
    deterministic sampler is compared point by point with the exact flow, at each step count. A
    stochastic one is judged by the law of `paths` samples, at the largest.
    """
    data = (
        Mixture([0.4, 0.6], [[-0.5], [1.5]], [[[0.36]], [[0.25]]]) if mixture is None else mixture
    )
    t_start = float(as_schedule(schedule).t_max) if t_start is None else t_start
    if not t_start > t_end:
        raise ValueError(f"t_start = {t_start:g} must be above t_end = {t_end:g}.")
    standard = Standard(float(tolerance), float(false_alarm))
    key, paths = as_key(key), as_count(paths, "paths", 10**9)
    require_memory((paths, 8, *data.means.shape), np.float64, "Use fewer paths.")
    start_key, mode_key = jax.random.split(key)
    with jax.enable_x64(True):
        target = jax.tree.map(np.asarray, data.noised(schedule, t_end))
        starts = np.asarray(data.noised(schedule, t_start).sample(start_key, paths), np.float32)

    def run(x: np.ndarray, count: int) -> np.ndarray:
        ends = np.asarray(sample(ExactModel(schedule, data, t_start, t_end), x.copy(), count))
        require_real(ends.dtype, "The sampler's result")
        if ends.shape != x.shape:
            raise ValueError(
                f"The sampler must return the shape of x, {x.shape}, not {ends.shape}."
            )
        return ends

    # A seeded sampler's noise shows only between equal starts, and shared noise only between calls.
    counts = _step_counts(steps, _DETERMINISTIC_STEPS, schedule)
    twins = np.concatenate([run(np.repeat(starts[:1], 16, axis=0), counts[0]) for _ in range(2)])
    # Errors are measured in the std of a typical mode.
    unit = np.sqrt(
        target.weights @ np.trace(target.covariances, axis1=1, axis2=2) / starts.shape[1]
    )
    with np.errstate(all="ignore"):
        stochastic = bool(np.ptp(twins, axis=0).max() > 1e-4 * (unit + np.abs(twins).max()))
    if stochastic:
        counts = _step_counts(steps, _STOCHASTIC_STEPS, schedule)[-1:]
    else:
        starts = starts[:POINTS]
    settings = run_settings(
        schedule=repr(schedule),
        weights=np.asarray(data.weights),
        means=np.asarray(data.means),
        covariances=np.asarray(data.covariances),
        key=key,
        steps=counts,
        t_start=t_start,
        t_end=t_end,
        paths=len(starts),
        tolerance=tolerance,
        false_alarm=false_alarm,
    )

    results = [run(starts, count) for count in counts]
    if broken := [
        (count, ends)
        for count, ends in zip(counts, results, strict=True)
        if not np.isfinite(ends).all()
    ]:
        count, ends = broken[0]
        index = list(first_index(~np.isfinite(ends)))
        message = f"With {count} steps, the result is NaN or infinite at {index}."
        report = Report("fail", message, [], settings, cause="non-finite")
    elif stochastic:
        report = judge_modes(results[0], target, t_end, mode_key, standard, settings)
    else:
        distances = [
            _distances(ends, starts, schedule, data, t_start, t_end, unit) for ends in results
        ]
        report = judge_points(
            np.stack(distances, axis=1), counts, tolerance, spacing_of(results[0].dtype), settings
        )
    mean, std = start_error(schedule, data, t_start, t_end, stochastic) / unit
    note = (
        f"Not judged: starting from N(0, 1) would also move the mean by {mean:.2g}σ and the std by "
        f"{std:.2g}σ, whatever the number of steps."
    )
    return dataclasses.replace(
        report, start_error={"mean": mean, "std": std}, notes=(*report.notes, note)
    )


def _step_counts(
    steps: int | Sequence[int] | None, defaults: Sequence[int], schedule: Schedule
) -> list[int]:
    if steps is None:
        most = len(schedule.times) if isinstance(schedule, Discrete) else MAX_STEPS
        return sorted({min(count, most) for count in defaults})
    if not np.size(steps):
        raise ValueError("steps is empty. Give at least one step count.")
    return [as_count(count, "steps", MAX_STEPS) for count in np.unique(steps).tolist()]


def _distances(
    ends: np.ndarray,
    starts: np.ndarray,
    schedule: Schedule,
    data: Mixture,
    t_start: float,
    t_end: float,
    unit: float,
) -> Float[np.ndarray, "2 points"]:
    """Each point's error, and how far its start would have to move to account for it."""
    forward = (ends - exact_flow(schedule, data, starts, t_start, t_end)) / unit
    backward = (exact_flow(schedule, data, ends, t_end, t_start) - starts) / starts.std()
    return np.sqrt(np.mean(np.square([forward, backward]), axis=2))
