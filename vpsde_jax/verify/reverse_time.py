"""Judge anyone's sampler on data whose score is exact."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..convergence.orders import estimate_order
from ..inputs import (
    MAX_STEPS,
    as_count,
    as_fraction,
    as_key,
    first_index,
    require_memory,
    require_real,
)
from ..mixture import Mixture
from ..reverse.reference import exact_flow
from ..schedules.base import Schedule, as_schedule
from ..schedules.default_times import usable_end
from ..schedules.discrete import Discrete
from .modes import judge_modes
from .report import Report, run_settings
from .stand_in import ExactModel
from .start_error import start_error
from .verdict import Standard

Sampler = Callable[[ExactModel, Float[np.ndarray, "paths d"], int], Any]

# Two of them do not divide 1000, which is where fixed strides go wrong.
_DETERMINISTIC_STEPS = (60, 125, 250, 334)
_STOCHASTIC_STEPS = 1000
_POINTS = 2048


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
    discrete = isinstance(as_schedule(schedule), Discrete)
    t_start = (1.0 if discrete else usable_end(schedule)) if t_start is None else t_start
    if not t_start > t_end:
        raise ValueError(f"t_start = {t_start:g} must be above t_end = {t_end:g}.")
    standard = Standard(
        as_fraction(tolerance, "tolerance"), as_fraction(false_alarm, "false_alarm")
    )
    key, paths = as_key(key), as_count(paths, "paths", 10**9)
    require_memory((paths, 8, *data.means.shape), np.float64, "Use fewer paths.")
    given = None if steps is None else np.unique(steps).tolist()
    counts = [as_count(count, "steps", MAX_STEPS) for count in given or _DETERMINISTIC_STEPS]
    start_key, mode_key = jax.random.split(key)
    with jax.enable_x64(True):
        target = jax.tree.map(np.asarray, data.noised(schedule, t_end))
        starts = np.asarray(data.noised(schedule, t_start).sample(start_key, paths), np.float32)
    if discrete:
        counts = given or sorted({min(count, len(schedule.knots) + 1) for count in counts})

    def run(x: np.ndarray, count: int) -> np.ndarray:
        ends = np.asarray(sample(ExactModel(schedule, data), x.copy(), count))
        require_real(ends.dtype, "The sampler's result")
        if ends.shape != x.shape:
            raise ValueError(
                f"The sampler must return the shape of x, {x.shape}, not {ends.shape}."
            )
        return ends

    # Equal starts part only under noise. A second call would not show it, if the sampler is seeded.
    twins = run(np.repeat(starts[:1], 16, axis=0), counts[-1])
    # Errors are measured in the std of a typical mode.
    unit = np.sqrt(
        target.weights @ np.trace(target.covariances, axis1=1, axis2=2) / starts.shape[1]
    )
    with np.errstate(all="ignore"):
        stochastic = bool(np.ptp(twins, axis=0).max() > 1e-4 * (unit + np.abs(twins).max()))
    if stochastic:
        counts = (
            counts[-1:] if given else [len(schedule.knots) + 1 if discrete else _STOCHASTIC_STEPS]
        )
    else:
        starts = starts[:_POINTS]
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
        message = f"With {count} steps, the result is NaN or infinite at {list(first_index(~np.isfinite(ends)))}."
        report = Report("fail", message, [], settings, cause="non-finite")
    elif stochastic:
        report = judge_modes(results[0], target, t_end, mode_key, standard, settings)
    else:
        truth = exact_flow(schedule, data, starts, t_start, t_end)
        distances = np.sqrt(np.mean((np.stack(results) - truth) ** 2, axis=2)) / unit
        report = _judge_points(distances, counts, tolerance, settings)
    mean, std = start_error(schedule, data, t_start, t_end, stochastic) / unit
    note = (
        f"Not judged: starting from N(0, 1) would also move the mean by {mean:.2g}σ and the std by "
        f"{std:.2g}σ, whatever the number of steps."
    )
    return dataclasses.replace(
        report, start_error={"mean": mean, "std": std}, notes=(*report.notes, note)
    )


def _judge_points(
    distances: Float[np.ndarray, "counts points"],
    counts: list[int],
    tolerance: float,
    settings: dict[str, Any],
) -> Report:
    errors = distances.mean(axis=1)
    with np.errstate(all="ignore"):
        orders = np.append(np.nan, -np.diff(np.log(errors)) / np.diff(np.log(counts)))
    rows = [
        {"steps": count, "mean_error": error, "largest_error": largest, "order": order.round(2)}
        for count, error, largest, order in zip(
            counts, errors, distances.max(axis=1), orders, strict=True
        )
    ]
    # Few steps may be inaccurate, but once the error is small, more steps must keep it so.
    within = errors <= tolerance
    first = int(within.argmax()) if within.any() else len(counts) - 1
    worst = first + int(errors[first:].argmax())
    order = estimate_order(
        np.array(counts), errors, np.zeros(len(counts)), 1e-5, np.zeros(len(counts), bool)
    )
    report = Report(
        "pass",
        "",
        rows,
        settings,
        order=order.value,
        notes=(f"Observed order: {order}.",) * (len(counts) > 1),
    )
    if not within[worst]:
        before = f", though {counts[first]} steps were within it" if within.any() else ""
        message = (
            f"The sampler is deterministic, and with {counts[worst]} steps it ends {errors[worst]:.3g}σ "
            f"from the exact flow, over the tolerance of {tolerance:g}σ{before}."
        )
        return dataclasses.replace(report, verdict="fail", cause="flow", message=message)
    if distances.shape[1] < _POINTS:
        message = f"Nothing failed, but {distances.shape[1]:,} points are too few. Use {_POINTS:,}."
        return dataclasses.replace(
            report, verdict="inconclusive", message=message, paths_needed=_POINTS
        )
    message = f"From {counts[first]} steps on, the sampler ends within {tolerance:g}σ of the exact flow, on average."
    return dataclasses.replace(report, message=message)
