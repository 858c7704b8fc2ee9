"""Judge a deterministic sampler by its distance from the exact flow."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from ...convergence._orders import estimate_order
from .._report import Report

POINTS = 2048
_OUTLIER = 10  # How many tolerances a single point may be off.
_ROUNDINGS = 80  # What a sampler's steps add up to, in units of its result's spacing.


def judge_points(
    distances: Float[np.ndarray, "2 counts points"],
    counts: list[int],
    tolerance: float,
    spacing: float,
    settings: dict[str, Any],
) -> Report:
    """`distances` holds each point's error at its end, and at its start."""
    errors = distances[0].mean(axis=1)
    # Between two modes the flow magnifies any error, so a point is stray only if it is by both.
    strays = distances.min(axis=0).max(axis=1)
    nothing = np.zeros(len(counts))
    order = estimate_order(
        np.array(counts), errors, nothing, max(_ROUNDINGS * spacing, 1e-10), nothing > 0
    )
    columns = (counts, errors, distances[0].max(axis=1), np.append(np.nan, order.local).round(2))
    rows = [
        dict(zip(("steps", "mean_error", "largest_error", "order"), row, strict=True))
        for row in zip(*columns, strict=True)
    ]
    notes = (f"Observed order: {order}.",) * (len(counts) > 1)
    report = Report("pass", "", rows, settings, order=order.value, notes=notes)
    if (failure := _failure(counts, errors, strays, tolerance)) is not None:
        message = f"The sampler is deterministic, and {failure}."
        return dataclasses.replace(report, verdict="fail", cause="flow", message=message)
    if distances.shape[2] < POINTS:
        message = f"Nothing failed, but {distances.shape[2]:,} points are too few. Use {POINTS:,}."
        return dataclasses.replace(
            report, verdict="inconclusive", message=message, paths_needed=POINTS
        )
    first = counts[int(np.argmax(errors <= tolerance))]
    message = f"From {first} steps on, the sampler ends within {tolerance:g}σ of the exact flow."
    return dataclasses.replace(report, message=message)


def _failure(
    counts: list[int], errors: np.ndarray, strays: np.ndarray, tolerance: float
) -> str | None:
    for index, (count, error) in enumerate(zip(counts, errors, strict=True)):
        # Few steps may be inaccurate, but more must not make it worse.
        best = errors[:index].min(initial=np.inf)
        worse = best <= tolerance or error > 1.5 * best
        if error > tolerance and (worse or count == counts[-1]):
            before = f", though fewer steps came within {best:.3g}σ" if worse else ""
            return (
                f"with {count} steps it ends {error:.3g}σ from the exact flow, over the tolerance "
                f"of {tolerance:g}σ{before}"
            )
    if strays[-1] > _OUTLIER * tolerance:
        return f"with {counts[-1]} steps some points end {strays[-1]:.3g}σ from the exact flow"
    coarser = errors[2 * np.array(counts) <= counts[-1]]
    if coarser.size and errors[-1] > max(0.8 * coarser[-1], tolerance / 5):
        return (
            f"its error has stopped falling, at {errors[-1]:.3g}σ. Check the times at which it "
            "starts, ends and calls the model"
        )
    return None
