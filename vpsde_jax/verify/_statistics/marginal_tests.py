"""Tests of the law at each time: its mean, its std and its shape."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from .._report import Cause
from .evidence import Evidence
from .findings import Allowance, Finding, worst_of
from .histograms import EDGES, allowed_shares, describe_share, range_counts
from .scores import count_score, mean_score, std_score, variance_z


def coordinate_findings(evidence: Evidence, allowed: Allowance) -> list[Finding]:
    """Each coordinate's own mean and std."""
    law, moments = evidence.law, evidence.moments
    mean_scores, std_scores = _coordinate_scores(evidence, allowed)
    stretch = np.sqrt(moments.variance) - 1
    return [
        worst_of(
            "mean",
            mean_scores,
            lambda t, i: f"the mean is off by {moments.mean[t, i]:+.3g}σ {law.place(t, i)}",
        ),
        worst_of(
            "std",
            std_scores,
            lambda t, i: f"the std is off by {stretch[t, i]:+.1%} {law.place(t, i)}",
        ),
    ]


def pooled_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """What the coordinates show together."""
    if evidence.law.mean.shape[1] > 1:
        yield from _pooled(evidence, allowed)
        mean_scores, std_scores = _coordinate_scores(evidence, allowed)
        yield _together("mean", mean_scores, evidence)
        yield _together("std", std_scores, evidence)
    yield _shape(evidence, allowed)


def noiseless_failure(evidence: Evidence) -> str | None:
    """Where σ = 0 the samples must equal the mean, to rounding."""
    law, moments = evidence.law, evidence.moments
    distance = np.sqrt(moments.mean**2 + moments.squares / moments.count)
    rounding = 4 * evidence.coarse_spacing * law.magnitude
    excess = np.where(law.std[:, None] == 0, distance - rounding, 0)
    time, flat = map(int, np.unravel_index(excess.argmax(), excess.shape))
    if excess[time, flat] <= 0:
        return None
    due = f"{law.mean[time, flat]:g}" if evidence.slopes is None else "α times its own x0"
    return (
        f"σ = 0 {law.place(time, flat)}, so every sample should be {due}, but they are off by "
        f"{distance[time, flat]:.3g}"
    )


def _coordinate_scores(evidence: Evidence, allowed: Allowance) -> Float[np.ndarray, "2 times size"]:
    moments = evidence.moments
    means = mean_score(moments.mean, moments.count, *allowed)
    stds = std_score(moments.variance, moments.count - 1, allowed.std)
    return np.where(evidence.law.std[:, None] > 0, [means, stds], 0)


def _pooled(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    law, moments = evidence.law, evidence.moments
    count, size = moments.count, law.mean.shape[1]
    noisy = law.std[:, None] > 0
    # A wrong offset moves all coordinates alike, and a wrong factor moves them along x₀.
    x0 = law.mean[np.abs(law.gain).argmax()]
    directions = np.stack([np.ones(size), x0 if x0.any() else np.ones(size)], axis=1)
    directions /= np.abs(directions).max(axis=0)
    directions /= np.linalg.norm(directions, axis=0)
    shifts = moments.mean @ directions
    reach = allowed.mean * np.abs(directions).sum(axis=0)
    yield worst_of(
        "mean",
        noisy * mean_score(shifts, count, reach, allowed.std),
        lambda t, along: (
            f"the mean is off by {shifts[t, along] / size**0.5:+.3g}σ {law.place(t)}, pooled "
            + ("along x0" if along else "over the coordinates")
        ),
    )
    variance = moments.variance.mean(axis=1, keepdims=True)
    yield worst_of(
        "std",
        noisy * std_score(variance, size * (count - 1), allowed.std),
        lambda t, _: f"the pooled std is off by {variance[t, 0] ** 0.5 - 1:+.1%} {law.place(t)}",
    )


def _together(cause: Cause, scores: Float[np.ndarray, "times size"], evidence: Evidence) -> Finding:
    """Many errors, each too small to see alone, whose signs cancel in the pooled tests."""
    return worst_of(
        cause,
        variance_z(np.mean(scores**2, axis=1), scores.shape[1]),
        lambda t: (
            f"the {cause} is off in many coordinates, most of all "
            + evidence.law.place(t, int(scores[t].argmax()))
        ),
    )


def _shape(evidence: Evidence, allowed: Allowance) -> Finding:
    """The share of samples below each edge, and inside ±edge, against every Gaussian allowed."""
    law, total = evidence.law, evidence.histogram[0].sum()
    hits = range_counts(evidence.histogram)
    scores = count_score(hits, total, *allowed_shares(EDGES, allowed, evidence.blur))
    return worst_of(
        "shape",
        np.where(law.std[:, None] > 0, scores, 0),
        lambda t, k: describe_share(EDGES, hits[t, k] / total, k, law.place(t)),
    )
