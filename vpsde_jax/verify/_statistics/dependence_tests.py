"""Tests that the noise is independent: between paths, coordinates and times, and of the start.

Noise that is reused or shared can leave every mean and std right. It shows as equal paths, which
are counted by their hashes, or as correlation. There are too many pairs to try them all, so the
tests complement each other: single pairs show a strong correlation, and sums over many pairs, at
one distance or in one part of the state, show a faint one.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, UInt64
from scipy import fft

from .._report import Cause
from .evidence import (
    HASHED_COLUMNS,
    NOISE_COLUMNS,
    Allowance,
    Evidence,
    Slopes,
    evenly_spaced,
    noisiest_time,
    row_hashes,
)
from .findings import (
    Finding,
    Pair,
    closest_pair,
    combined,
    hashed_pair,
    parts,
    unit_columns,
    worst_box,
    worst_of,
)
from .law import Law
from .scores import (
    correlation_score,
    count_score,
    mean_score,
    product_exponent,
    std_score,
    tail_score,
)

# Limits on the work of trying all pairs of columns.
_MOST_COLUMNS = 4096
_PAIR_PRODUCTS = 2**30  # It may be exceeded to cover the following numbers of paths and times.
_PAIR_PATHS, _PAIR_TIMES = 128, 8
_START_COLUMNS = 256  # Each is paired with each of the start's, which takes about as long again.

_EQUAL_SEEDS = 2.0**-32  # The chance that two paths of a correct program have the same seed.
_MOST_BLUR = 0.1  # If rounding is more of a step's noise than this, the step is not tested.
# Starts are grouped between these quantiles. Clipping and scaling show most in the tails.
_QUANTILES = (0.002, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998)


def dependence_findings(
    evidence: Evidence, allowed: Allowance, trajectories: bool
) -> Iterator[Finding]:
    """Between paths, between coordinates and, for `trajectories`, between times."""
    law, series = evidence.law, evidence.path_series
    if len(evidence.first_paths) < 3:  # Any two paths have a correlation of ±1.
        return
    yield _repeats(evidence, allowed)
    copies = list(_coordinate_pairs(evidence)) if law.size > 1 else []
    if evidence.slopes is not None:
        copies.append(_near_repeats(evidence, evidence.slopes, allowed))
        # Copied paths and copied coordinates each upset the other's test, so the clearer is first.
        copies.sort(key=lambda finding: -finding.score)
    yield from copies
    if law.size > 1:
        yield _lags(evidence.first_paths, "coordinates", law, allowed)
        yield _shared_noise(evidence, allowed)
        yield from _neighbours(evidence)
    yield _lags(series, "paths", law, allowed)
    if (columns := series.shape[2]) > 1:
        # The sum shows noise shared by different coordinates of different paths.
        yield _lags(series.sum(axis=2, keepdims=True) / columns**0.5, "paths", law, allowed)
    if trajectories:
        yield from _between_times(evidence, allowed)


def start_findings(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """Between the noise and each path's own start, in the ways that a slope does not show."""
    if evidence.slopes is None or not evidence.slopes.starts.std.any():
        return
    centre, offsets, std = evidence.slopes.starts
    offsets = offsets[: len(evidence.first_paths)]
    if evidence.law.size > 1:
        yield _other_coordinates(evidence, offsets, allowed)
        norms = np.linalg.norm(offsets + centre.ravel(), axis=1)
        yield from _by_group(evidence, norms, "the norm of x0", allowed)
    yield from _by_group(evidence, offsets / np.where(std > 0, std, 1), "x0", allowed)


def _repeats(evidence: Evidence, allowed: Allowance) -> Finding:
    """Equal paths. Correct ones are sometimes equal too, since they are rounded."""
    law = evidence.law
    means = (law.magnitude / law.scale)[:, evenly_spaced(law.size, HASHED_COLUMNS)]
    chances = _cell_chance(0, means, evidence.coarse_spacing, allowed.std[:, None])
    # Only one time's worth of randomness counts, because all times may share one ε.
    return _collisions(evidence.hashes, chances.min(), "another")


def _near_repeats(evidence: Evidence, slopes: Slopes, allowed: Allowance) -> Finding:
    """The same noise from another start is rounded differently, so count paths that share a cell.

    A cell must be wider than the error in the noise, and too narrow to be shared by chance. So
    widths are tried from σ down to rounding, with the law's factor on x₀ and the best fitting one.
    """
    law, spacing, noise = evidence.law, evidence.coarse_spacing, slopes.noise
    time, columns = noisiest_time(law), evenly_spaced(law.size, NOISE_COLUMNS)
    offsets = slopes.starts.offsets[:, columns]
    refitted = noise - slopes.factor_error(allowed.mean[time])[time] * offsets
    means = (law.mean[time, columns] + law.factor[time] * offsets) / law.std[time]
    findings = [Finding("repeats", 0.0, 1, "")]
    # Powers of 2 would put the cells' edges on the values to which samples are rounded.
    widths = 3.0 ** np.arange(0, np.log(spacing) / np.log(3), -1)
    # A cell that chance alone would fill shows nothing, nor does one far below the fit's error.
    seldom_shared = (widths / np.sqrt(2 * np.pi)) ** len(columns) * len(noise) < 2
    fit_error = slopes.starts.offsets.size**-0.5
    for width in widths[seldom_shared]:
        chance = _cell_chance(width, means, spacing, allowed.std[time]).mean()
        for values in [noise, refitted] if 3 * width > fit_error else [noise]:
            hashes = row_hashes(np.floor(values / width).astype(np.int64).view(np.uint64))
            findings.append(_collisions(hashes, chance, "the noise of another"))
        if chance < _EQUAL_SEEDS:
            break
    return combined(findings)._replace(tests=2 * len(widths))


def _cell_chance(
    width: float, means: Float[np.ndarray, "n columns"], spacing: float, std_allowed: np.ndarray
) -> Float[np.ndarray, " n"]:
    """A bound on the chance that a rounded sample falls in any one cell. All is in units of σ."""
    density = 1 / (np.sqrt(2 * np.pi) * np.maximum(1 - std_allowed, spacing))
    # The sum is rounded, and the noise may itself have been drawn in the samples' precision.
    return np.minimum(density * (width + 2 * spacing * abs(means)) + 2 * spacing, 1).prod(axis=1)


def _collisions(hashes: UInt64[np.ndarray, " paths"], chance: float, what: str) -> Finding:
    """Equal hashes, where any two are equal with at most this `chance`."""
    count, repeats = len(hashes), np.count_nonzero(np.diff(np.sort(hashes)) == 0)
    score = count_score(repeats, count, 0, min((chance + _EQUAL_SEEDS) * count / 2, 1))
    message = f"{repeats:,} of {count:,} paths repeat {what}, from a reused seed or rounding"
    return Finding("repeats", float(score), 1, message)


def _coordinate_pairs(evidence: Evidence) -> Iterator[Finding]:
    """Every pair as far as the work allows, and a search for near copies if that leaves any out."""
    law, z = evidence.law, evidence.first_paths

    def worst_at(time: int, search: Callable[[np.ndarray], Pair], head: np.ndarray) -> Finding:
        paths, _, columns = head.shape
        correlation, first, second = search(unit_columns(_centred(head[:, time])))
        message = (
            f"coordinates {law.coordinate(first)} and {law.coordinate(second)} share noise "
            f"{law.place(time)}: their correlation is {correlation:.3g}"
        )
        score = float(correlation_score(correlation, paths - 2))
        # The search could have picked any pair, so all count, however few it tried.
        return Finding("coordinates", score, columns * (columns - 1) // 2, message)

    times, columns = len(law.times), min(law.size, _MOST_COLUMNS)
    affordable = _PAIR_PRODUCTS // (columns**2 * _PAIR_PATHS)
    tried = evenly_spaced(times, max(affordable, _PAIR_TIMES))
    paths = max(_PAIR_PRODUCTS // (columns**2 * len(tried)), _PAIR_PATHS)
    yield combined(worst_at(time, closest_pair, z[:paths, :, :columns]) for time in tried)
    if columns < law.size or len(tried) < times:
        yield combined(worst_at(time, hashed_pair, z[:_PAIR_PATHS]) for time in range(times))


def _neighbours(evidence: Evidence) -> Iterator[Finding]:
    """Noise that is blurred or resized in a slice or patch, too faintly for any one pair."""
    law, head = evidence.law, evidence.first_paths[:_PAIR_PATHS]
    units = unit_columns(_centred(head).reshape(len(head), -1)).reshape(*head.shape[:2], *law.shape)

    def along(axis: int) -> Iterator[Finding]:
        lines = np.moveaxis(units, 2 + axis, -1)
        products = np.einsum("p...,p...->...", lines[..., :-1], lines[..., 1:])
        correlations = np.moveaxis(products, -1, 1 + axis)  # Of each coordinate with the next.
        if boxes := parts(correlations.shape[1:]):
            yield worst_box(
                "coordinates",
                law,
                boxes,
                correlations.reshape(len(law.times), -1),
                # Those along a line are independent, and have lighter tails than a normal.
                lambda average, pairs: tail_score(average**2 * pairs * (len(head) - 1) / 2),
                lambda box: (
                    f"coordinates share noise with the next along axis {axis} {box.place}: their "
                    f"correlation is {box.average:.3g}"
                ),
            )

    for axis in range(len(law.shape)):
        yield from along(axis)


def _lags(
    head: Float[np.ndarray, "paths times columns"], along: Cause, law: Law, allowed: Allowance
) -> Finding:
    """Correlation at every distance along the paths, or along the flattened coordinates.

    The sums of products at all distances are the inverse Fourier transform of the power spectrum.
    """
    axis = ("paths", "coordinates").index(along)
    paths, times, columns = head.shape
    length = (paths, columns)[axis]
    overlaps = np.arange(length - 1, 0, -1)
    terms = overlaps * (columns if along == "paths" else paths - 1)
    padded = fft.next_fast_len(2 * length - 1, real=True)

    def worst_at(time: int) -> Finding:
        spectrum = fft.rfft(_centred(head[:, time]), padded, axis)
        squares = np.moveaxis(spectrum.real**2 + spectrum.imag**2, axis, 0)
        sums = fft.irfft(np.einsum("fk->f", squares, dtype=np.float64), padded)
        products = sums[1:length]
        if along == "paths":
            # Centring over paths makes them slightly anticorrelated. This undoes that.
            products = products + overlaps * sums[0] / (paths * (paths - 1))
        scaled = products / (1 + allowed.std[time]) ** 2
        exponents = product_exponent(scaled, terms, paths / (paths - 1))
        lag = exponents.argmax()
        message = (
            f"{along} {lag + 1:,} apart share noise {law.place(time)}: their correlation is "
            f"{products[lag] / terms[lag]:.3g}"
        )
        return Finding(along, float(tail_score(exponents[lag])), len(products), message)

    return combined(map(worst_at, range(times)))


def _shared_noise(evidence: Evidence, allowed: Allowance) -> Finding:
    """A faint noise common to many coordinates adds up in their sum."""
    sums = evidence.sum_moments
    return worst_of(
        "coordinates",
        std_score(sums.variance, sums.count - 1, allowed.std),
        lambda time: (
            f"the coordinates are not independent {evidence.law.place(time)}: their sum has "
            f"{sums.variance[time]:.3g} times the variance that independent ones would give"
        ),
    )


def _between_times(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """The noise that enters between saves must have the right size, and be independent.

    Along one path, z = kept·(the z before) + fresh·(new noise), where kept is the ratio of the two
    times' α/σ, and kept² + fresh² = 1.
    """
    law, z = evidence.law, _centred(evidence.first_paths)
    signal = law.factor / law.std
    kept = np.append(0, signal[1:] / signal[:-1])
    fresh = np.sqrt(1 - kept**2)
    # Rounding moves both z, and `fresh` too if the samples were computed in float32.
    blur = (2 * evidence.rounding + 4 * evidence.coarse_spacing / fresh) / fresh
    times = np.flatnonzero(blur < _MOST_BLUR)
    if len(times) < 2:
        return
    new = (z[:, times] - kept[times, None] * z[:, times - 1]) / fresh[times, None]
    new = np.moveaxis(new, 1, 2).reshape(-1, len(times))
    freedom, slack = law.size * (len(z) - 1), allowed.std[times] + blur[times]
    variance = np.einsum("nt,nt->t", new, new) / freedom
    yield worst_of(
        "times",
        std_score(variance, freedom, slack),
        lambda j: (
            f"the noise gained since the last save has {variance[j]:.3g} times the right variance "
            f"{law.place(int(times[j]))}. One path must be one Brownian motion, not one ε for "
            "all times or a new draw at each"
        ),
    )
    columns = min(len(times), _MOST_COLUMNS)
    correlation, first, second = closest_pair(unit_columns(new[:, :columns]))
    excess = max(abs(correlation) - max(slack[first], slack[second]), 0)
    one, other = (law.place(int(times[column])) for column in (first, second))
    message = (
        f"the covariance between times is wrong: the noise gained {one} and "
        f"{other} has a correlation of {correlation:.3g}"
    )
    score = float(correlation_score(excess, freedom - 1))
    yield Finding("times", score, columns * (columns - 1) // 2, message)


def _other_coordinates(
    evidence: Evidence, offsets: Float[np.ndarray, "paths size"], allowed: Allowance
) -> Finding:
    """The slope of each coordinate's noise on each coordinate of the start."""
    law, columns = evidence.law, evenly_spaced(evidence.law.size, _START_COLUMNS)
    # Going by the first row leaves exactly 0 in a coordinate that does not vary.
    starts = _centred(offsets[:, columns] - offsets[0, columns])
    std = starts.std(axis=0)
    weights = (starts / np.where(std > 0, std * len(starts), 1)).astype(np.float32)

    def worst_at(time: int) -> Finding:
        errors = weights.T @ evidence.first_paths[:, time, columns]
        return worst_of(
            "x0",
            mean_score(errors, len(starts), allowed.mean[time], allowed.std[time]),
            lambda start, i: (
                f"the noise {law.place(time, columns[i])} depends on coordinate "
                f"{law.coordinate(columns[start])} of x0, by {errors[start, i]:+.3g}σ for each std"
            ),
        )

    return combined(map(worst_at, range(len(law.times))))


def _by_group(
    evidence: Evidence, values: Float[np.ndarray, "paths ..."], name: str, allowed: Allowance
) -> Iterator[Finding]:
    """The mean and std among paths, or their coordinates, whose starts have similar `values`."""
    law, by_time = evidence.law, np.moveaxis(evidence.first_paths, 1, 0)
    groups = np.searchsorted(np.quantile(values, _QUANTILES), values)
    means, stds, mean_scores, std_scores = np.zeros((4, len(_QUANTILES) + 1, len(law.times)))
    # Tolerated errors in the mean differ between coordinates, which widens a group.
    slack = allowed.std + allowed.mean**2 / 2
    for group in np.unique(groups):
        z = by_time[:, groups == group].reshape(len(law.times), -1).astype(np.float64)
        if (count := z.shape[1]) > 1:
            means[group], stds[group] = z.mean(axis=1), z.std(axis=1, ddof=1)
            mean_scores[group] = mean_score(means[group], count, *allowed)
            std_scores[group] = std_score(stds[group] ** 2, count - 1, slack)

    def where(group: int, time: int) -> str:
        low, high = (100 * (0, *_QUANTILES, 1)[edge] for edge in (group, group + 1))
        return f"{law.place(time)}, where {name} is between its percentiles {low:g} and {high:g}"

    yield worst_of("x0", mean_scores, lambda *i: f"the mean is off by {means[i]:+.3g}σ {where(*i)}")
    yield worst_of("x0", std_scores, lambda *i: f"the std is off by {stds[i] - 1:+.1%} {where(*i)}")


def _centred(z: Float[np.ndarray, "paths ..."]) -> Float[np.ndarray, "paths ..."]:
    # einsum is several times faster than mean when the other axes are short.
    return z - (np.einsum("p...->...", z, dtype=np.float64) / len(z)).astype(z.dtype)
