"""Tests of paths that each have their own start: x₀ has the right factor, and the noise ignores it.

With centred data, a wrong factor leaves the overall mean right and hardly moves the std.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from .._report import Cause
from .evidence import Evidence
from .findings import Allowance, Finding, worst_of
from .law import evenly_spaced
from .regions import tilings, worst_box
from .scores import mean_score, std_score
from .starts import Slopes, Starts

CAUSE: Cause = "x0"

# Starts are grouped between these quantiles. Clipping and scaling show most in the tails.
_QUANTILES = (0.002, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998)
_PAIRED_COLUMNS = 256  # All pairs of these take about as long as the other tests of pairs.


def slope_finding(evidence: Evidence, slopes: Slopes, allowed: Allowance) -> Finding:
    """Each coordinate's own factor on x₀."""
    law, moments = evidence.law, evidence.moments
    scores = mean_score(slopes.errors, moments.count, allowed.mean, _scatter(evidence, allowed))
    return worst_of(
        CAUSE,
        np.where(law.std[:, None] > 0, scores, 0),
        lambda t, i: _wrong_factor(
            evidence, t, slopes.errors.item(t, i), slopes.starts.std[i] or np.inf, law.place(t, i)
        ),
    )


def noise_findings(evidence: Evidence, starts: Starts, allowed: Allowance) -> Iterator[Finding]:
    """The other ways for the noise to depend on x₀."""
    std = starts.std
    if not std.any():
        return
    offsets = starts.offsets[: len(evidence.first_paths)]
    if len(std) > 1:
        yield _other_coordinates(evidence, offsets, allowed)
        sizes = np.linalg.norm(offsets + starts.centre.ravel(), axis=1)
        yield from _by_group(evidence, sizes, "the norm of x0", allowed)
    yield from _by_group(evidence, offsets / np.where(std > 0, std, 1), "x0", allowed)


def pooled_slope_findings(
    evidence: Evidence, slopes: Slopes, allowed: Allowance
) -> Iterator[Finding]:
    """The factor on x₀ over all coordinates, and in each slice and patch."""
    law, count, std = evidence.law, evidence.moments.count, slopes.starts.std
    if len(std) == 1 or not std.any():
        return
    scatter = _scatter(evidence, allowed)
    direction = std / np.linalg.norm(std)
    shifts = slopes.errors @ direction[:, None]
    root_size = len(std) ** 0.5
    yield worst_of(
        CAUSE,
        np.where(
            law.std[:, None] > 0,
            mean_score(shifts, count, allowed.mean * direction.sum(), scatter),
            0,
        ),
        lambda t, _: _wrong_factor(
            evidence, t, shifts[t, 0] / root_size, np.sqrt(np.mean(std**2)), law.place(t)
        ),
    )
    if families := tilings(law.shape):
        yield worst_box(
            CAUSE,
            law,
            families,
            slopes.errors[:, None],
            lambda error, size: mean_score(
                error, size * count, allowed.mean[:, None], scatter[:, None]
            ),
            lambda error, _, place: (
                f"the factor on x0 is wrong {place}: the mean is off by {error:+.3g}σ for each std "
                "of x0"
            ),
        )


def _scatter(evidence: Evidence, allowed: Allowance) -> Float[np.ndarray, "times 1"]:
    """How much wider than due the noise may be. Noise that is too wide is not a wrong slope."""
    observed = np.sqrt(evidence.moments.variance.mean(axis=1, keepdims=True))
    return np.maximum(allowed.std, observed - 1)


def _wrong_factor(evidence: Evidence, time: int, error: float, std: float, place: str) -> str:
    due = evidence.law.gain[time]
    found = due + error * evidence.law.std[time] / std
    message = (
        f"the factor on each path's own x0 is {found:.4g} {place}, where {due:.4g} is due: the "
        f"mean is off by {error:+.3g}σ for each std of x0"
    )
    if abs(found) < abs(due) / 2:
        message += ". Check that row i of the samples starts from row i of x0"
    return message


def _other_coordinates(
    evidence: Evidence, offsets: Float[np.ndarray, "paths size"], allowed: Allowance
) -> Finding:
    """The slope of each coordinate's noise on each coordinate of the start."""
    law, columns = evidence.law, evenly_spaced(offsets.shape[1], _PAIRED_COLUMNS)
    starts = offsets[:, columns] - offsets[0, columns]
    starts -= starts.mean(axis=0)
    std = starts.std(axis=0)
    weights = (starts / np.where(std > 0, std * len(starts), 1)).astype(np.float32)

    def worst_at(time: int) -> Finding:
        errors = weights.T @ evidence.first_paths[:, time, columns]
        return worst_of(
            CAUSE,
            mean_score(errors, len(starts), allowed.mean[time], allowed.std[time]),
            lambda start, i: (
                f"the noise {law.place(time, columns[i])} depends on coordinate "
                f"{law.coordinate(columns[start])} of x0, by {errors[start, i]:+.3g}σ for each std"
            ),
            tests=len(law.std) * errors.size,
        )

    noisy = np.flatnonzero(law.std > 0).tolist()
    return max(map(worst_at, noisy), key=lambda finding: finding.score)


def _by_group(
    evidence: Evidence, values: Float[np.ndarray, "paths ..."], name: str, allowed: Allowance
) -> Iterator[Finding]:
    """The mean and std among paths, or their coordinates, whose starts have similar `values`."""
    law, by_time = evidence.law, np.moveaxis(evidence.first_paths, 1, 0)
    groups = np.searchsorted(np.quantile(values, _QUANTILES), values)
    means, stds, mean_scores, std_scores = np.zeros((4, len(law.std), len(_QUANTILES) + 1))
    mean_allowed, std_allowed = allowed.mean[:, 0], allowed.std[:, 0]
    for group in np.unique(groups):
        z = by_time[:, groups == group].reshape(len(law.std), -1).astype(np.float64)
        if (count := z.shape[1]) < 2:
            continue
        means[:, group], stds[:, group] = z.mean(axis=1), z.std(axis=1, ddof=1)
        mean_scores[:, group] = mean_score(means[:, group], count, mean_allowed, std_allowed)
        # Tolerated errors in the mean differ between coordinates, which widens a group.
        slack = std_allowed + mean_allowed**2 / 2
        std_scores[:, group] = std_score(stds[:, group] ** 2, count - 1, slack)

    def where(time: int, group: int) -> str:
        low, high = (100 * (0, *_QUANTILES, 1)[edge] for edge in (group, group + 1))
        return f"{law.place(time)}, where {name} is between its percentiles {low:g} and {high:g}"

    noisy = law.std[:, None] > 0
    yield worst_of(
        CAUSE,
        np.where(noisy, mean_scores, 0),
        lambda t, group: f"the mean is off by {means[t, group]:+.3g}σ {where(t, group)}",
    )
    yield worst_of(
        CAUSE,
        np.where(noisy, std_scores, 0),
        lambda t, group: f"the std is off by {stds[t, group] - 1:+.1%} {where(t, group)}",
    )
