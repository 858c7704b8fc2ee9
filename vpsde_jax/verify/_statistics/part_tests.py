"""Tests of parts of the samples, whose faults the rest would dilute: slices, patches and paths."""

from collections.abc import Iterator

import numpy as np

from .evidence import Evidence
from .findings import Allowance, Finding, worst_of
from .histograms import COARSE_EDGES, allowed_shares, describe_share, range_counts
from .regions import Tiling, tilings, worst_box
from .scores import count_score, mean_score, std_score, variance_z


def part_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    law = evidence.law
    if families := tilings(law.shape):
        yield from _box_moments(evidence, allowed, families)
    if evidence.path_means.values.size:
        yield from _path_moments(evidence, allowed)
    if law.mean.shape[1] > 1:
        coordinates = Tiling(law.shape, (1,) * len(law.shape))
        yield _box_shape(evidence, allowed, [*families, coordinates])


def _box_moments(
    evidence: Evidence, allowed: Allowance, families: list[Tiling]
) -> Iterator[Finding]:
    law, moments, count = evidence.law, evidence.moments, evidence.moments.count
    mean_allowed, std_allowed = allowed.mean[:, None], allowed.std[:, None]
    yield worst_box(
        "mean",
        law,
        families,
        moments.mean[:, None],
        lambda shift, size: mean_score(shift, size * count, mean_allowed, std_allowed),
        lambda shift, _, place: f"the mean is off by {shift:+.3g}σ {place}",
    )
    yield worst_box(
        "std",
        law,
        families,
        moments.variance[:, None],
        lambda variance, size: std_score(variance, size * (count - 1), std_allowed),
        lambda variance, _, place: f"the std is off by {variance**0.5 - 1:+.1%} {place}",
    )
    # A wrong factor on x₀ gives errors of both signs, which cancel in a box's mean.
    yield worst_box(
        "mean",
        law,
        families,
        mean_score(moments.mean, count, *allowed)[:, None] ** 2,
        lambda squares, size: variance_z(np.maximum(squares, 0), size),
        lambda _, __, place: f"the mean is off in many coordinates {place}",
    )


def _box_shape(evidence: Evidence, allowed: Allowance, families: list[Tiling]) -> Finding:
    paths = evidence.paths_read
    low, high = allowed_shares(COARSE_EDGES, allowed, evidence.blur)[..., None]
    return worst_box(
        "shape",
        evidence.law,
        families,
        range_counts(evidence.coordinate_histograms),
        lambda hits, size: count_score(hits * size, paths * size, low, high),
        lambda hits, k, place: describe_share(COARSE_EDGES, hits / paths, k, place),
    )


def _path_moments(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """One example in a batch may have been skipped, or given another's time."""
    law, means, squares = evidence.law, evidence.path_means, evidence.path_squares
    size, tests = law.mean.shape[1], evidence.paths_read * len(law.std)
    mean_allowed, std_allowed, blur = allowed.mean[:, 0], allowed.std[:, 0], evidence.blur[:, 0]
    yield worst_of(
        "mean",
        np.where(law.std > 0, mean_score(means.values, size, mean_allowed, std_allowed), 0),
        lambda end, t: (
            f"the mean of path {means.paths[end, t]:,} is off by {means.values[end, t]:+.3g}σ "
            + law.place(t)
        ),
        tests,
    )

    # An allowed error in the mean can only lengthen a path's noise, and by no more than itself.
    stds = np.sqrt(squares.values)
    nearest = np.clip(1, stds - mean_allowed - blur, stds + blur)
    yield worst_of(
        "std",
        np.where(law.std > 0, std_score(nearest**2, size, std_allowed), 0),
        lambda end, t: (
            f"the noise of path {squares.paths[end, t]:,} has {stds[end, t]:.3g} times its due "
            f"size {law.place(t)}"
        ),
        tests,
    )
