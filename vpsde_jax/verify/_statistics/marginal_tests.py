"""Tests of the law at each time: its mean, its std, its shape, and its factor on x₀.

Each statistic is an average, and is tested on boxes of every size. Single coordinates show a large
error in one place, the whole state shows a small error everywhere, and parts show what lies
between. The functions that are not private choose the boxes, and the rest are the tests.

The shape is tested by counting the samples in ranges: below each edge of a histogram, and within
± each positive edge. A count fails if no Gaussian within the allowance would give it.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from .._report import Cause
from .evidence import COARSE_EDGES, EDGES, Allowance, Evidence, Slopes
from .findings import (
    Box,
    Finding,
    Tiling,
    combined,
    parts,
    single_coordinates,
    whole_state,
    worst_box,
    worst_of,
)
from .scores import count_score, mean_score, std_score, variance_z

_EQUAL = np.ones(1)  # The weights of a plain average.


def noiseless_failure(evidence: Evidence) -> str | None:
    """Where σ = 0 the samples must equal the mean, to the rounding of a few operations."""
    law, moments = evidence.full_law, evidence.full_moments
    distance = np.sqrt(moments.mean**2 + moments.squares / moments.count)
    rounding = 4 * evidence.coarse_spacing * law.magnitude
    excess = np.where(law.std[:, None] == 0, distance - rounding, 0)
    time, flat = map(int, np.unravel_index(excess.argmax(), excess.shape))
    if excess[time, flat] <= 0:
        return None
    expected = f"{law.mean[time, flat]:g}" if evidence.slopes is None else "α times its own x0"
    return (
        f"σ = 0 {law.place(time, flat)}, so every sample should be {expected}, but they are off by "
        f"{distance[time, flat]:.3g}"
    )


def coordinate_findings(evidence: Evidence, allowed: Allowance) -> list[Finding]:
    boxes = single_coordinates(evidence.law.shape)
    return [_mean(evidence, allowed, boxes), _std(evidence, allowed, boxes)]


def whole_state_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    law, whole = evidence.full_law, whole_state(evidence.law.shape)
    if law.size > 1:
        # A wrong offset moves all coordinates alike, and a wrong factor moves them along x₀.
        x0 = law.mean[np.abs(law.factor).argmax()]
        along_x0 = _mean(evidence, allowed, whole, x0 if x0.any() else _EQUAL)
        along_x0 = along_x0._replace(message=f"{along_x0.message} along x0")
        yield combined([_mean(evidence, allowed, whole), along_x0])
        yield _std(evidence, allowed, whole)
        yield _many_errors("mean", evidence, allowed, whole)
        yield _many_errors("std", evidence, allowed, whole)
    yield _shape(evidence, allowed)


def part_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """Faults in a slice, a patch or one path, which the rest of the samples would dilute."""
    law, boxes = evidence.law, parts(evidence.law.shape)
    if boxes:
        yield _mean(evidence, allowed, boxes)
        yield _std(evidence, allowed, boxes)
        yield _many_errors("mean", evidence, allowed, boxes)
    if law.pooled:
        yield from _single_paths(evidence, allowed)
    if law.size > 1:
        yield _box_shape(evidence, allowed, boxes + single_coordinates(law.shape))


def slope_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """The factor on each path's own start: in single coordinates first, then in larger boxes.

    With centred data, a wrong factor leaves the overall mean right and hardly moves the std.
    """
    law, slopes = evidence.law, evidence.slopes
    if slopes is None:
        return
    # Noise that is too wide is not a wrong slope, so the scores allow for the noise as it is.
    observed_std = np.sqrt(evidence.moments.variance.mean(axis=1))
    allowed = allowed._replace(std=np.maximum(allowed.std, observed_std - 1))
    yield _slope(evidence, slopes, allowed, single_coordinates(law.shape))
    if law.size > 1 and slopes.starts.std.any():
        # A wrong factor shows most in the coordinates whose starts vary most.
        yield _slope(evidence, slopes, allowed, whole_state(law.shape), slopes.starts.std)
        if boxes := parts(law.shape):
            yield _slope(evidence, slopes, allowed, boxes)


def _mean(
    evidence: Evidence, allowed: Allowance, boxes: list[Tiling], weights: np.ndarray = _EQUAL
) -> Finding:
    def describe(box: Box) -> str:
        return f"the mean is off by {box.average:+.3g}σ {box.place}"

    errors, score = _weighted(evidence.moments.mean, weights, evidence, allowed)
    return worst_box("mean", evidence.law, boxes, errors, score, describe)


def _slope(
    evidence: Evidence,
    slopes: Slopes,
    allowed: Allowance,
    boxes: list[Tiling],
    weights: np.ndarray = _EQUAL,
) -> Finding:
    law = evidence.law
    spreads = (slopes.starts.std * _normalised(weights)).reshape(law.shape)

    def describe(box: Box) -> str:
        expected, spread = law.factor[box.row], spreads[box.slices].mean() or np.inf
        found = expected + box.average * law.std[box.row] / spread
        message = (
            f"the factor on each path's own x0 is {found:.4g} {box.place}, and should be "
            f"{expected:.4g}: the mean is off by {box.average:+.3g}σ for each std of x0"
        )
        if abs(found) < abs(expected) / 2:
            message += ". Check that row i of the samples starts from row i of x0"
        return message

    errors, score = _weighted(slopes.errors, weights, evidence, allowed)
    return worst_box("x0", law, boxes, errors, score, describe)


def _weighted(
    errors: Float[np.ndarray, "times size"],
    weights: Float[np.ndarray, " #size"],
    evidence: Evidence,
    allowed: Allowance,
) -> tuple[Float[np.ndarray, "times size"], Callable[[np.ndarray, int], np.ndarray]]:
    """Errors that are each as noisy as a coordinate's mean, weighted, and their averages' score."""
    weights, count = _normalised(weights), evidence.moments.count
    limit = allowed.mean * np.abs(weights).mean()
    return errors * weights, lambda shift, size: mean_score(shift, size * count, limit, allowed.std)


def _normalised(weights: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
    """With a root mean square of 1, weights leave the noise of an average as it was."""
    weights = weights / np.abs(weights).max()  # So that their squares stay in range.
    return weights / np.sqrt(np.mean(weights**2))


def _std(evidence: Evidence, allowed: Allowance, boxes: list[Tiling]) -> Finding:
    def score(variance: np.ndarray, size: int) -> np.ndarray:
        return std_score(variance, size * (evidence.moments.count - 1), allowed.std)

    def describe(box: Box) -> str:
        return f"the std is off by {np.sqrt(box.average) - 1:+.1%} {box.place}"

    return worst_box("std", evidence.law, boxes, evidence.moments.variance, score, describe)


def _many_errors(
    cause: Cause, evidence: Evidence, allowed: Allowance, boxes: list[Tiling]
) -> Finding:
    """Errors too small to see alone, whose signs cancel in an average. Their squares are a χ²."""
    moments = evidence.moments
    if cause == "mean":
        scores = mean_score(moments.mean.T, moments.count, *allowed).T
    else:
        scores = std_score(moments.variance.T, moments.count - 1, allowed.std).T
    return worst_box(
        cause,
        evidence.law,
        boxes,
        scores**2,
        # An average is a difference of running sums, which rounding can take below 0.
        lambda squares, size: variance_z(np.maximum(squares, 0), size),
        lambda box: f"the {cause} is off in many coordinates {box.place}",
    )


def _single_paths(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """One example in a batch may have been skipped, or given another's time."""
    law, means, squares = evidence.law, evidence.path_means, evidence.path_squares
    stds = np.sqrt(squares.values)
    # An allowed error in the mean can only lengthen a path's noise, and by no more than itself.
    nearest = np.clip(1, stds - allowed.mean - evidence.blur, stds + evidence.blur)

    def wrong_mean(end: int, time: int) -> str:
        path, shift = means.paths[end, time], means.values[end, time]
        return f"the mean of path {path:,} is off by {shift:+.3g}σ {law.place(time)}"

    def wrong_size(end: int, time: int) -> str:
        path, ratio = squares.paths[end, time], stds[end, time]
        return f"the noise of path {path:,} has {ratio:.3g} times the right size {law.place(time)}"

    # Only the extremes are scored, but any path could have been one.
    tests = evidence.paths_read * len(law.times)
    mean_scores = mean_score(means.values, law.size, *allowed)
    std_scores = std_score(nearest**2, law.size, allowed.std)
    yield worst_of("mean", mean_scores, wrong_mean)._replace(tests=tests)
    yield worst_of("std", std_scores, wrong_size)._replace(tests=tests)


def _shape(evidence: Evidence, allowed: Allowance) -> Finding:
    """In the whole state, which has the samples for fine edges."""
    law, hits = evidence.law, _range_counts(evidence.histogram)
    total = evidence.paths_read * law.size
    return worst_of(
        "shape",
        count_score(hits, total, *_allowed_shares(EDGES, allowed, evidence.blur)),
        lambda k, time: _describe_share(EDGES, hits[k, time] / total, k, law.place(time)),
    )


def _box_shape(evidence: Evidence, allowed: Allowance, boxes: list[Tiling]) -> Finding:
    paths = evidence.paths_read
    low, high = _allowed_shares(COARSE_EDGES, allowed, evidence.blur)
    return worst_box(
        "shape",
        evidence.law,
        boxes,
        _range_counts(evidence.coordinate_histograms),
        lambda hits, size: count_score(hits * size, paths * size, low, high),
        lambda box: _describe_share(COARSE_EDGES, box.average / paths, box.row[0], box.place),
    )


def _range_counts(histogram: Int[np.ndarray, "bins ..."]) -> Int[np.ndarray, "ranges ..."]:
    """How many samples lie below each edge, and then within ± each positive edge."""
    below = histogram.cumsum(axis=0, dtype=histogram.dtype)[:-1]
    zero = len(below) // 2
    return np.concatenate([below, below[zero + 1 :] - below[zero - 1 :: -1]])


def _allowed_shares(
    edges: Float[np.ndarray, " edges"], allowed: Allowance, blur: Float[np.ndarray, " times"]
) -> tuple[Float[np.ndarray, "ranges times"], Float[np.ndarray, "ranges times"]]:
    """The least and the most that any allowed Gaussian puts in each range.

    Rounding can carry a sample `blur` across an edge.
    """
    edges, radii, shift = edges[:, None], edges[edges > 0, None], allowed.mean
    narrowest, widest = np.maximum(1 - allowed.std, 1e-9), 1 + allowed.std
    lowest, highest = edges - (shift + blur), edges + (shift + blur)
    least_below = ndtr(np.minimum(lowest / narrowest, lowest / widest))
    most_below = ndtr(np.maximum(highest / narrowest, highest / widest))
    least_inside = ndtr((radii - blur - shift) / widest) - ndtr((blur - radii - shift) / widest)
    least_inside = np.where(radii - blur > shift, least_inside, 0)
    most_inside = 2 * ndtr((radii + blur) / narrowest) - 1
    return np.concatenate([least_below, least_inside]), np.concatenate([most_below, most_inside])


def _describe_share(edges: Float[np.ndarray, " edges"], share: float, k: int, place: str) -> str:
    """A wrong `share` in the kth range, told as that of a tail."""
    if k < len(edges):
        edge = edges[k]
        tail, expected = f"{'below' if edge < 0 else 'above'} {edge:+g}σ", ndtr(-abs(edge))
        share = share if edge < 0 else 1 - share
    else:
        radius = edges[edges > 0][k - len(edges)]
        tail, expected, share = f"beyond ±{radius:g}σ", 2 * ndtr(-radius), 1 - share
    return (
        f"the noise is not Gaussian {place}: a share of {share:.3g} lies {tail}, "
        f"where {expected:.3g} should"
    )
