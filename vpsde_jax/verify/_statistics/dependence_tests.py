"""Tests of what means and variances miss: dependence between paths, coordinates and times."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, UInt64
from scipy import fft

from .._report import Cause
from .closest_pair import Pair, closest_pair, hashed_pair, unit_columns
from .evidence import Evidence, hashed_columns, row_hashes
from .findings import Allowance, Finding, worst_of
from .law import Law, evenly_spaced
from .regions import Tiling, tilings, worst_box
from .scores import correlation_score, count_score, product_score, std_score, tail_score
from .starts import Slopes

_MOST_COLUMNS = 4096
_PAIR_PRODUCTS = 2**30  # The work that all pairs of coordinates may take, beyond these:
_PAIR_PATHS = 128
_LEAST_PAIR_TIMES = 8
_EQUAL_SEEDS = 2.0**-32  # The chance that two paths of a correct program have the same seed.


def dependence_findings(
    evidence: Evidence, allowed: Allowance, trajectories: bool
) -> Iterator[Finding]:
    law = evidence.law
    times = np.flatnonzero(law.std > 0)
    if len(evidence.first_paths) < 3 or not times.size:
        return
    yield _repeats(evidence, allowed, times)
    copies = list(_coordinate_pairs(evidence, times)) if law.mean.shape[1] > 1 else []
    if evidence.slopes is not None:
        copies.append(_near_repeats(evidence, evidence.slopes, allowed))
        # Copied paths and copied coordinates each upset the other's test, so the clearer is first.
        copies.sort(key=lambda finding: -finding.score)
    yield from copies
    if law.mean.shape[1] > 1:
        yield _lags(evidence.first_paths, "coordinates", law, allowed, times)
        yield _shared_noise(evidence, allowed)
        yield from _neighbours(evidence)
    yield _lags(evidence.path_series, "paths", law, allowed, times)
    if (columns := evidence.path_series.shape[2]) > 1:
        # The sum shows noise shared by different coordinates of different paths.
        sums = evidence.path_series.sum(axis=2, keepdims=True) / columns**0.5
        yield _lags(sums, "paths", law, allowed, times)
    if trajectories:
        yield from _between_times(evidence, allowed)


def _repeats(evidence: Evidence, allowed: Allowance, times: np.ndarray) -> Finding:
    law = evidence.law
    # Correct float32 samples repeat single values, and 32-bit seeds repeat whole paths. Only one
    # time's worth of randomness counts, because all times may share one ε.
    means = (law.magnitude / law.scale)[:, hashed_columns(law.mean.shape[1])]
    chances = _cell_chance(0, means, evidence.coarse_spacing, allowed.std)
    return _collisions(evidence.hashes, chances[times].min(), "another")


def _near_repeats(evidence: Evidence, slopes: Slopes, allowed: Allowance) -> Finding:
    """The same noise from another start is rounded differently, so count paths that share a cell.

    A cell must be wider than the error in the noise, and too narrow to be shared by chance. So
    widths are tried from σ down to rounding, with the law's factor on x₀ and the best fitting one.
    """
    law, spacing, (time, columns, noise) = evidence.law, evidence.coarse_spacing, slopes.noise
    offsets = slopes.starts.offsets[:, columns] / law.std[time]
    excess = (slopes.tolerated_gain(law, allowed.mean[time, 0]) - law.gain)[time]
    means = law.mean[time, columns] / law.std[time] + law.gain[time] * offsets
    findings = [Finding("repeats", 0.0, 1, "")]
    # Powers of 2 would put the cells' edges on the values to which samples are rounded.
    widths = 3.0 ** np.arange(0, np.log(spacing) / np.log(3), -1)
    # A cell that chance alone would fill shows nothing, nor does one far below the fit's error.
    seldom_shared = (widths / np.sqrt(2 * np.pi)) ** len(columns) * len(noise) < 2
    fit_error = slopes.starts.offsets.size**-0.5
    for width in widths[seldom_shared]:
        chance = _cell_chance(width, means, spacing, allowed.std[time]).mean()
        for values in [noise, noise - excess * offsets] if 3 * width > fit_error else [noise]:
            hashes = row_hashes(np.floor(values / width).astype(np.int64).view(np.uint64))
            findings.append(_collisions(hashes, chance, "the noise of another"))
        if chance < _EQUAL_SEEDS:
            break
    return max(findings, key=lambda finding: finding.score)._replace(tests=2 * len(widths))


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


def _coordinate_pairs(evidence: Evidence, times: np.ndarray) -> Iterator[Finding]:
    """Every pair as far as the work allows, and a search for near copies if that leaves any out."""
    size = evidence.law.mean.shape[1]
    columns = min(size, _MOST_COLUMNS)
    affordable = _PAIR_PRODUCTS // (columns**2 * _PAIR_PATHS)
    tried = times[evenly_spaced(len(times), max(affordable, _LEAST_PAIR_TIMES))]
    paths = max(_PAIR_PRODUCTS // (columns**2 * len(tried)), _PAIR_PATHS)
    yield _worst_pair(closest_pair, evidence.first_paths[:paths, :, :columns], evidence.law, tried)
    if columns < size or len(tried) < len(times):
        yield _worst_pair(hashed_pair, evidence.first_paths[:_PAIR_PATHS], evidence.law, times)


def _worst_pair(
    search: Callable[[np.ndarray], Pair],
    head: Float[np.ndarray, "paths times columns"],
    law: Law,
    times: np.ndarray,
) -> Finding:
    paths, _, columns = head.shape
    pairs = {int(time): search(unit_columns(_centred(head[:, time]))) for time in times}
    time = max(pairs, key=lambda time: abs(pairs[time].correlation))
    correlation, first, second = pairs[time]
    return Finding(
        "coordinates",
        float(correlation_score(correlation, paths - 2)),
        # The search could have picked any pair, so all count, however few it tried.
        len(times) * columns * (columns - 1) // 2,
        f"coordinates {law.coordinate(first)} and {law.coordinate(second)} share noise "
        f"{law.place(time)}: their correlation is {correlation:.3g}",
    )


def _neighbours(evidence: Evidence) -> Iterator[Finding]:
    """Noise that is blurred or resized in a slice or patch, too faintly for any one pair."""
    law, head = evidence.law, evidence.first_paths[:_PAIR_PATHS]
    if not tilings(law.shape):
        return
    units = unit_columns(_centred(head).reshape(len(head), -1)).reshape(*head.shape[:2], *law.shape)

    def along(axis: int, families: list[Tiling]) -> Finding:
        lines = np.moveaxis(units, 2 + axis, -1)
        products = np.einsum("p...,p...->...", lines[..., :-1], lines[..., 1:])
        return worst_box(
            "coordinates",
            law,
            families,
            np.moveaxis(products, -1, 1 + axis).reshape(len(law.std), 1, -1),
            # The correlations along a line are independent, and have lighter tails than a normal.
            lambda correlation, pairs: tail_score(correlation**2 * pairs * (len(head) - 1) / 2),
            lambda correlation, _, place: (
                f"coordinates share noise with the next along axis {axis} {place}: their "
                f"correlation is {correlation:.3g}"
            ),
        )

    for axis, length in enumerate(law.shape):
        without_last = (*law.shape[:axis], length - 1, *law.shape[axis + 1 :])
        if families := tilings(without_last):
            yield along(axis, families)


def _lags(
    head: Float[np.ndarray, "paths times columns"],
    along: Cause,
    law: Law,
    allowed: Allowance,
    times: np.ndarray,
) -> Finding:
    """Correlation at every distance along the paths, or along the flattened coordinates."""
    axis = ("paths", "coordinates").index(along)
    paths, _, columns = head.shape
    length = (paths, columns)[axis]
    overlaps = np.arange(length - 1, 0, -1)
    terms = overlaps * (columns if axis == 0 else paths - 1)
    padded = fft.next_fast_len(2 * length - 1, real=True)

    def lagged_products(time: int) -> Float[np.ndarray, " lags"]:
        spectrum = fft.rfft(_centred(head[:, time]), padded, axis)
        squares = np.moveaxis(spectrum.real**2 + spectrum.imag**2, axis, 0)
        power = np.einsum("fk->f", squares, dtype=np.float64)
        products = fft.irfft(power, padded)[:length]
        if along == "coordinates":
            return products[1:]
        # Centring over paths makes them slightly anticorrelated. This undoes that.
        return products[1:] + overlaps * products[0] / (paths * (paths - 1))

    products = np.stack([lagged_products(time) for time in times])
    # The score rises with the sum and falls with the terms, so rank cheaply and score the worst.
    scaled = products / (1 + allowed.std[times]) ** 2
    norm = paths / (paths - 1)
    time, lag = np.unravel_index(
        np.argmax(np.sqrt(terms / 2 + 2 * norm * np.abs(scaled)) - np.sqrt(terms / 2)), scaled.shape
    )
    return Finding(
        along,
        float(product_score(scaled[time, lag], terms[lag], norm)),
        scaled.size,
        f"{along} {lag + 1:,} apart share noise {law.place(int(times[time]))}: their "
        f"correlation is {products[time, lag] / terms[lag]:.3g}",
    )


def _shared_noise(evidence: Evidence, allowed: Allowance) -> Finding:
    """A faint noise common to many coordinates adds up in their sum."""
    sums, law = evidence.sum_moments, evidence.law
    return worst_of(
        "coordinates",
        (law.std > 0) * std_score(sums.variance, sums.count - 1, allowed.std[:, 0]),
        lambda t: (
            f"the coordinates are not independent {law.place(t)}: their sum has "
            f"{sums.variance[t]:.3g} times the variance that independent ones would give"
        ),
    )


def _between_times(evidence: Evidence, allowed: Allowance) -> Iterator[Finding]:
    """The noise that enters between saves must have the right size, and be independent."""
    law, z = evidence.law, _centred(evidence.first_paths)
    paths, _, size = z.shape
    signal = np.where(law.std > 0, law.gain / law.scale[:, 0], np.inf)
    kept = np.append(0, signal[1:] / signal[:-1])
    fresh = np.sqrt(1 - kept**2)
    # Skip steps that add too little noise to tell from rounding.
    blur = (2 * evidence.rounding + 4 * evidence.coarse_spacing / fresh) / fresh
    times = np.flatnonzero((law.std > 0) & (blur < 0.1))
    if len(times) < 2:
        return
    new = (z[:, times] - kept[times, None] * z[:, times - 1]) / fresh[times, None]
    new = np.moveaxis(new, 1, 2).reshape(paths * size, -1)
    freedom, slack = size * (paths - 1), allowed.std[times, 0] + blur[times]
    variance = np.einsum("nt,nt->t", new, new) / freedom
    yield worst_of(
        "times",
        std_score(variance, freedom, slack),
        lambda j: (
            f"the noise gained since the last save has {variance[j]:.3g} times its due variance "
            f"{law.place(int(times[j]))}. One path must be one Brownian motion, not one ε for all "
            "times or a new draw at each"
        ),
    )
    new = new[:, :_MOST_COLUMNS]
    correlation, first, second = closest_pair(unit_columns(new))
    excess = max(abs(correlation) - max(slack[first], slack[second]), 0)
    yield Finding(
        "times",
        float(correlation_score(excess, freedom - 1)),
        new.shape[1] * (new.shape[1] - 1) // 2,
        f"the covariance between times is wrong: the noise gained {law.place(times[first])} and "
        f"{law.place(times[second])} has a correlation of {correlation:.3g}",
    )


def _centred(z: Float[np.ndarray, "paths ..."]) -> Float[np.ndarray, "paths ..."]:
    # einsum is several times faster than mean when the other axes are short.
    return z - (np.einsum("p...->...", z, dtype=np.float64) / len(z)).astype(z.dtype)
