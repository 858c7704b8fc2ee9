"""One pass over the samples, keeping a bounded summary of them."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt, UInt64

from ..._core.inputs import first_index
from ..._laws.moments import Moments
from .histograms import COARSE_EDGES, EDGES, add_to_histograms
from .law import Law, evenly_spaced
from .power import MOST_UNPOOLED
from .starts import Slopes

CHUNK_NUMBERS = 2**20
HEAD_NUMBERS = 2**22
_LARGEST_HEAD = 2**26
_HASHED_COLUMNS = 64


def head_paths(numbers_per_path: int) -> int:
    """How many paths the tests of dependence keep whole."""
    # Among very many pairs, a near copy needs about 64 paths to stand out, and an exact one 8.
    for_near_copies = min(_LARGEST_HEAD // numbers_per_path, 64)
    return max(HEAD_NUMBERS // numbers_per_path, for_near_copies, 8)


class NonFinite(NamedTuple):
    """The first NaN or infinity in the samples. Nothing after it is read."""

    law: Law
    position: tuple[int, ...]
    value: float


class Extremes(NamedTuple):
    """At each time, the least and the greatest value of any path, and which paths they are."""

    values: Float[np.ndarray, "ends times"]
    paths: Int[np.ndarray, "ends times"]

    @classmethod
    def empty(cls, times: int) -> "Extremes":
        return cls(np.empty((0, times)), np.empty((0, times), int))

    def including(self, values: Float[np.ndarray, "paths times"], first_path: int) -> "Extremes":
        paths = np.concatenate([self.paths, first_path + np.indices(values.shape)[0]])
        values = np.concatenate([self.values, values])
        ends = np.stack([values.argmin(axis=0), values.argmax(axis=0)])
        return Extremes(np.take_along_axis(values, ends, 0), np.take_along_axis(paths, ends, 0))


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the tests need to know about samples, standardised by `law`."""

    law: Law
    spacing: float  # Of the samples' floating-point type, relative.
    paths_read: int  # `moments` may cover more.
    moments: Moments
    sum_moments: Moments  # Of each path's sum over coordinates, over √size.
    histogram: Int[np.ndarray, "times bins"]
    coordinate_histograms: Int[np.ndarray, "times coarse_bins size"]
    # Of each path's mean and mean square over its coordinates. Empty if those are few.
    path_means: Extremes
    path_squares: Extremes
    # Dependence between coordinates needs whole paths, and between paths, long series.
    first_paths: Float[np.ndarray, "paths times size"]
    path_series: Float[np.ndarray, "paths times groups"]
    hashes: UInt64[np.ndarray, " paths"]
    slopes: Slopes | None  # If each path has its own start.

    @property
    def coarse_spacing(self) -> float:
        """The spacing, allowing that the samples were computed in float32 and stored wider."""
        return max(self.spacing, float(np.finfo(np.float32).eps))

    @property
    def rounding(self) -> Float[np.ndarray, " times"]:
        """At each time, the spacing near the mean, in stds."""
        return self.spacing * (self.law.magnitude / self.law.scale).max(axis=1)

    @property
    def blur(self) -> Float[np.ndarray, "times 1"]:
        """How far rounding can move a sample within the histogram's range, in stds."""
        return self.rounding[:, None] + self.spacing * (1 + EDGES[-1])


def gather_evidence(
    law: Law,
    paths: int,
    spacing: float,
    chunks: Iterable[np.ndarray],
    longer_run: Moments | None = None,
    slopes: Slopes | None = None,
) -> Evidence | NonFinite:
    """Read `paths` paths. If they begin a `longer_run`, its moments are the better evidence."""
    times, size = law.mean.shape
    series_paths = min(paths, head_paths(times))
    groups = min(max(CHUNK_NUMBERS // (series_paths * times), 1), size)
    moments = sum_moments = Moments.empty()
    histogram = np.zeros((times, len(EDGES) + 1), int)
    coordinate_histograms = np.zeros(
        (times, len(COARSE_EDGES) + 1, size), np.min_scalar_type(paths)
    )
    path_means = path_squares = Extremes.empty(times)
    first_paths, path_series, hashes = [], [], []
    for chunk in chunks:
        start = moments.count
        if not (finite := np.isfinite(chunk)).all():
            path, *rest = first_index(~finite)
            return NonFinite(law, (start + path, *rest), float(chunk[(path, *rest)]))
        z = (chunk.reshape(-1, times, size).astype(np.float64) - law.mean) / law.scale
        moments = moments.merge(Moments.of(z))
        sum_moments = sum_moments.merge(Moments.of(z @ np.full(size, size**-0.5)))
        add_to_histograms(z, histogram, coordinate_histograms)
        if size > MOST_UNPOOLED:
            path_means = path_means.including(z.mean(axis=2), start)
            path_squares = path_squares.including(np.einsum("ptd,ptd->pt", z, z) / size, start)
        first_paths.append(z[: max(head_paths(times * size) - start, 0)].astype(np.float32))
        path_series.append(_group_sums(z[: max(series_paths - start, 0)], groups))
        hashes.append(_hashes(z[: max(HEAD_NUMBERS - start, 0)]))
    return Evidence(
        law,
        spacing,
        paths,
        moments if longer_run is None else _standardised(longer_run, law),
        sum_moments,
        histogram,
        coordinate_histograms,
        path_means,
        path_squares,
        np.concatenate(first_paths),
        np.concatenate(path_series),
        np.concatenate(hashes),
        slopes,
    )


def _standardised(moments: Moments, law: Law) -> Moments:
    mean, squares = moments.mean.reshape(law.mean.shape), moments.squares.reshape(law.mean.shape)
    return Moments(moments.count, (mean - law.mean) / law.scale, squares / law.scale**2)


def _group_sums(
    z: Float[np.ndarray, "paths times size"], groups: int
) -> Float[np.ndarray, "paths times groups"]:
    """Unit-variance sums of runs of coordinates: few enough to keep, and leaving none out."""
    size = z.shape[2]
    if groups == size:
        return z.astype(np.float32)
    bounds = np.arange(groups + 1) * size // groups
    return (np.add.reduceat(z, bounds[:-1], axis=2) / np.sqrt(np.diff(bounds))).astype(np.float32)


def _hashes(z: Float[np.ndarray, "paths times size"]) -> UInt64[np.ndarray, " paths"]:
    paths, times, size = z.shape
    columns = hashed_columns(size)
    rows = z[:, :, columns].reshape(paths, times * len(columns))
    return row_hashes(rows.astype(np.float32).view(np.uint32))


def row_hashes(rows: UInt[np.ndarray, "rows columns"]) -> UInt64[np.ndarray, " rows"]:
    multipliers = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype="u8")
    return rows.astype(np.uint64, copy=False) @ multipliers


def hashed_columns(size: int) -> Int[np.ndarray, " n"]:
    """The coordinates by which a repeated path is recognised."""
    return evenly_spaced(size, _HASHED_COLUMNS)
