"""Read samples in chunks, and keep a summary of them whose size is bounded.

All that is kept is of z = (x - mean)/std, which should be independent standard normals. A time
without noise has no z. It enters only the full moments, and the tests never see it.

If each path has its own start, the samples are read twice. The first reading regresses them on
their starts. The second moves each path to the starts' centre, so that all have one law.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt, UInt64

from ..._core.files import SampleFile
from ..._core.inputs import first_index
from ..._laws.moments import Moments
from .findings import Finding
from .law import Law, Standard
lazy from ..._kernel.moments import Progress

# Limits on memory, in numbers: for a chunk, and for the first paths, usually and at most.
_CHUNK_NUMBERS, _HEAD_NUMBERS, _LARGEST_HEAD = 2**20, 2**22, 2**26

# Two paths fall within the same σ in 32 coordinates less often than 32-bit seeds are equal.
NOISE_COLUMNS = 32
HASHED_COLUMNS = 64  # By these a repeated path is recognised, even if it is coarsely rounded.

_EDGES_PER_STD = 8
EDGES = np.arange(-5 * _EDGES_PER_STD, 5 * _EDGES_PER_STD + 1) / _EDGES_PER_STD
# Every coordinate has a histogram of its own, so it gets few edges. These tell a Gaussian from
# noise that is ±1 or uniform, or clipped at 2σ or 3σ.
COARSE_EDGES = np.array([-3.25, -2.25, -1.75, -1, -0.5, 0, 0.5, 1, 1.75, 2.25, 3.25])
_COARSE_BIN = np.searchsorted(COARSE_EDGES, np.append(EDGES, np.inf))

_LAW_ROUNDING = 1e-6  # A float32 step table gives its law to about this.


class Allowance(NamedTuple):
    """At each time, the errors that the tests must let pass, in stds."""

    mean: Float[np.ndarray, " times"]
    std: Float[np.ndarray, " times"]


class Starts(NamedTuple):
    """One x₀ for each path."""

    centre: Float[np.ndarray, "*shape"]
    offsets: Float[np.ndarray, "paths size"]  # From the centre.
    std: Float[np.ndarray, " size"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "paths *shape"]) -> "Starts":
        # Going by the first row leaves offsets of exactly 0 in a coordinate that never varies.
        centre = np.asarray(rows[0] + (rows - rows[0]).mean(axis=0))
        offsets = (rows - centre).reshape(len(rows), -1)
        return cls(centre, offsets, np.sqrt(np.einsum("pd,pd->d", offsets, offsets) / len(rows)))

    def moved_to_centre(
        self, chunks: Iterable[np.ndarray], factor: Float[np.ndarray, " times"]
    ) -> Iterator[np.ndarray]:
        """The paths that the same noise would give from the centre, if x₀ has this `factor`."""
        first = 0
        for chunk in chunks:
            offsets = self.offsets[first : first + len(chunk), None]
            yield chunk - (factor[:, None] * offsets).reshape(chunk.shape)
            first += len(chunk)


class Slopes(NamedTuple):
    """The regression of the paths' errors on their starts."""

    starts: Starts
    # The error of a path's mean, in σ, if it starts one std of the data above the centre.
    errors: Float[np.ndarray, "times size"]
    # Each path's z in a few coordinates, at the `noisiest_time`.
    noise: Float[np.ndarray, "paths columns"]

    @classmethod
    def of(cls, chunks: Iterable[np.ndarray], starts: Starts, law: Law) -> "Slopes":
        products, noise, first = np.zeros_like(law.mean), [], 0
        time, columns = noisiest_time(law), evenly_spaced(law.size, NOISE_COLUMNS)
        for chunk in starts.moved_to_centre(chunks, law.factor):
            errors = chunk.reshape(-1, *law.mean.shape) - law.mean
            products += np.einsum("ptd,pd->td", errors, starts.offsets[first : first + len(chunk)])
            noise.append(errors[:, time, columns] / law.scale[time])
            first += len(chunk)
        unit = len(starts.offsets) * np.where(starts.std > 0, starts.std, np.inf) * law.scale
        return cls(starts, products / unit, np.concatenate(noise))

    def factor_error(self, tolerance: float) -> Float[np.ndarray, " times"]:
        """The error of the factor on x₀, in σ, that fits best among those within `tolerance`."""
        std = self.starts.std
        if not std.any():
            return np.zeros(len(self.errors))
        limit = tolerance / np.sqrt(np.mean(std**2))
        return np.clip(np.nan_to_num(self.errors @ std / (std @ std)), -limit, limit)


class Extremes(NamedTuple):
    """At each time, the least and the greatest value of any path, and which paths they are."""

    values: Float[np.ndarray, "ends times"]
    paths: Int[np.ndarray, "ends times"]

    def including(self, values: Float[np.ndarray, "paths times"], first_path: int) -> "Extremes":
        paths = np.concatenate([self.paths, first_path + np.indices(values.shape)[0]])
        values = np.concatenate([self.values, values])
        ends = np.stack([values.argmin(axis=0), values.argmax(axis=0)])
        return Extremes(np.take_along_axis(values, ends, 0), np.take_along_axis(paths, ends, 0))


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the tests need to know about the samples' z."""

    # These two cover every time. All the others cover only the times with noise.
    full_law: Law
    full_moments: Moments
    law: Law
    moments: Moments  # They may be of a longer run than was read.
    spacing: float  # Of the samples' floating-point type, relative.
    sum_moments: Moments  # Of the sum over coordinates, divided by √size, of each path read.
    histogram: Int[np.ndarray, "bins times"]
    coordinate_histograms: Int[np.ndarray, "coarse_bins times size"]
    # Of each path's mean and mean square over its coordinates. Empty unless the law is pooled.
    path_means: Extremes
    path_squares: Extremes
    # Dependence between coordinates needs whole paths, and between paths, long series.
    first_paths: Float[np.ndarray, "paths times size"]
    path_series: Float[np.ndarray, "paths times groups"]
    hashes: UInt64[np.ndarray, " paths"]
    slopes: Slopes | None  # If each path has its own start.

    @property
    def paths_read(self) -> int:
        return self.sum_moments.count

    @property
    def coarse_spacing(self) -> float:
        """The spacing, allowing that the samples were computed in float32 and stored wider."""
        return max(self.spacing, float(np.finfo(np.float32).eps))

    @property
    def rounding(self) -> Float[np.ndarray, " times"]:
        """The spacing near the mean, in stds."""
        return self.spacing * self.law.magnitude.max(axis=1) / self.law.std

    @property
    def blur(self) -> Float[np.ndarray, " times"]:
        """How far rounding can move a sample within the histogram's range, in stds."""
        return self.rounding + self.spacing * (1 + EDGES[-1])

    def allowance(self, standard: Standard) -> Allowance:
        """The standard's own error, and what rounding adds."""
        error, rounding = (
            _LAW_ROUNDING if standard.against_scheme else standard.tolerance,
            self.rounding,
        )
        mean_rounding = np.zeros_like(rounding) if standard.own_simulation else rounding
        # Rounding by up to h/2 adds at most h²/4 to a unit variance, and half of that to the std.
        return Allowance(error + mean_rounding, error + rounding**2 / 8)


def gather_evidence(
    law: Law,
    paths: int,
    spacing: float,
    chunks: Iterable[np.ndarray],
    longer_run: Moments | None = None,
    slopes: Slopes | None = None,
) -> Evidence | Finding:
    """Read `paths` paths, or stop at the first NaN or infinity and return that as a finding.

    If the paths begin a `longer_run`, its moments are the better evidence.
    """
    noisy, size, times = law.noisy, law.size, int(law.noisy.sum())
    series_paths = min(paths, head_paths(len(law.times)))
    groups = min(max(_CHUNK_NUMBERS // (series_paths * len(law.times)), 1), size)
    moments = sum_moments = Moments.empty()
    histogram = np.zeros((len(EDGES) + 1, times), int)
    by_coordinate = np.zeros((len(COARSE_EDGES) + 1, times, size), np.min_scalar_type(paths))
    path_means = path_squares = Extremes(np.empty((0, times)), np.empty((0, times), int))
    first_paths, path_series, hashes = [], [], []
    for chunk in chunks:
        first = moments.count
        if not np.isfinite(chunk).all():
            return _non_finite(chunk, first, law)
        z = (chunk.reshape(-1, *law.mean.shape).astype(np.float64) - law.mean) / law.scale
        moments = moments.merge(Moments.of(z))
        z = z if noisy.all() else z.compress(noisy, axis=1)
        sum_moments = sum_moments.merge(Moments.of(z @ np.full(size, size**-0.5)))
        _add_to_histograms(z, histogram, by_coordinate)
        if law.pooled:
            path_means = path_means.including(z.mean(axis=2), first)
            path_squares = path_squares.including(np.einsum("ptd,ptd->pt", z, z) / size, first)
        first_paths.append(z[: max(head_paths(law.mean.size) - first, 0)].astype(np.float32))
        path_series.append(_group_sums(z[: max(series_paths - first, 0)], groups))
        hashed = z[: max(_HEAD_NUMBERS - first, 0), :, evenly_spaced(size, HASHED_COLUMNS)]
        hashes.append(row_hashes(hashed.astype(np.float32).view(np.uint32)))
    if longer_run is not None:
        mean, squares = (x.reshape(-1, size) for x in (longer_run.mean, longer_run.squares))
        moments = Moments(longer_run.count, (mean - law.mean) / law.scale, squares / law.scale**2)
    return Evidence(
        full_law=law,
        full_moments=moments,
        law=law.at(noisy),
        moments=Moments(moments.count, moments.mean[noisy], moments.squares[noisy]),
        spacing=spacing,
        sum_moments=sum_moments,
        histogram=histogram,
        coordinate_histograms=by_coordinate,
        path_means=path_means,
        path_squares=path_squares,
        first_paths=np.concatenate(first_paths),
        path_series=np.concatenate(path_series),
        hashes=np.concatenate(hashes),
        slopes=None if slopes is None else slopes._replace(errors=slopes.errors[noisy]),
    )


def chunks_of(
    samples: np.ndarray | SampleFile, progress: Progress | None = None
) -> Iterator[np.ndarray]:
    """The samples, a few whole paths at a time."""
    total, paths = samples.shape[0], max(_CHUNK_NUMBERS // int(np.prod(samples.shape[1:])), 1)
    firsts = range(0, total, paths)
    if isinstance(samples, SampleFile):
        chunks = samples.chunks(paths)
    else:
        chunks = (samples[first : first + paths] for first in firsts)
    for first, chunk in zip(firsts, chunks, strict=True):
        yield chunk
        if progress is not None:
            progress(first + len(chunk), total)


def head_paths(numbers_per_path: int) -> int:
    """How many of the first paths the tests of dependence keep whole."""
    # Among very many pairs, a near copy needs about 64 paths to stand out, and an exact one 8.
    for_near_copies = min(_LARGEST_HEAD // numbers_per_path, 64)
    return max(_HEAD_NUMBERS // numbers_per_path, for_near_copies, 8)


def noisiest_time(law: Law) -> int:
    """The time with the most noise for its signal, when a path's start hides its noise least."""
    return int(np.argmax(np.arctan2(law.std, np.abs(law.factor))))


def evenly_spaced(length: int, most: int) -> Int[np.ndarray, " n"]:
    """Up to `most` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def row_hashes(rows: UInt[np.ndarray, "rows *columns"]) -> UInt64[np.ndarray, " rows"]:
    """Each row's sum of products with fixed random numbers, modulo 2⁶⁴."""
    multipliers = np.random.default_rng(0).integers(2**64, size=rows.shape[1:], dtype=np.uint64)
    return np.tensordot(rows.astype(np.uint64, copy=False), multipliers, multipliers.ndim)


def _non_finite(chunk: np.ndarray, first: int, law: Law) -> Finding:
    index = first_index(~np.isfinite(chunk))
    path, value = first + index[0], "NaN" if np.isnan(chunk[index]) else float(chunk[index])
    message = f"samples{[path, *index[1:]]} is {value}, in path {path} {law.place(index[1])}."
    return Finding("non-finite", np.inf, 1, message)


def _add_to_histograms(
    z: Float[np.ndarray, "paths times size"],
    pooled: Int[np.ndarray, "bins times"],
    by_coordinate: Int[np.ndarray, "coarse_bins times size"],
) -> None:
    """Count `z` into both, in place, by the flat index of each sample's cell."""
    (bins, times), size = pooled.shape, z.shape[2]
    cells = np.clip(z * _EDGES_PER_STD + bins / 2, 0, bins - 1).astype(np.intp)
    coarse_cells = (_COARSE_BIN * times * size).take(cells)
    coarse_cells += np.arange(times * size).reshape(times, size)
    np.add.at(by_coordinate.reshape(-1), coarse_cells.ravel(), by_coordinate.dtype.type(1))
    cells += np.arange(times)[:, None] * bins
    pooled += np.bincount(cells.ravel(), minlength=pooled.size).reshape(times, bins).T


def _group_sums(
    z: Float[np.ndarray, "paths times size"], groups: int
) -> Float[np.ndarray, "paths times groups"]:
    """Unit-variance sums of runs of coordinates: few enough to keep, and leaving none out."""
    size = z.shape[2]
    if groups == size:
        return z.astype(np.float32)  # `reduceat` is slow on runs of one.
    bounds = np.arange(groups + 1) * size // groups
    return (np.add.reduceat(z, bounds[:-1], axis=2) / np.sqrt(np.diff(bounds))).astype(np.float32)
