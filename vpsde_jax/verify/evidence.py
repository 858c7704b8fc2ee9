"""One pass over the samples, keeping a bounded summary of them."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int, UInt64

from ..inputs import first_index
from ..moments import Moments
from .law import Law

CHUNK_NUMBERS = 2**20
HEAD_NUMBERS = 2**22
EDGES_PER_STD = 8
EDGES = np.arange(-5 * EDGES_PER_STD, 5 * EDGES_PER_STD + 1) / EDGES_PER_STD
_HASHED_COLUMNS = 64


def head_paths(numbers_per_path: int) -> int:
    """How many paths the tests of dependence keep whole."""
    return max(HEAD_NUMBERS // numbers_per_path, 8)


class Evidence:
    """What the tests need to know about samples, standardised by `law`."""

    def __init__(self, law: Law, paths: int, spacing: float, chunks: Iterable[np.ndarray]):
        times, size = law.mean.shape
        self.law = law
        self.spacing = spacing  # Of the samples' floating-point type, relative.
        # The same, allowing that they may have been computed in float32 and stored wider.
        self.coarse_spacing = max(spacing, float(np.finfo(np.float32).eps))
        # At each time, the spacing near the mean, in stds.
        self.rounding = spacing * np.abs(law.mean / law.scale).max(axis=1)
        self.moments = Moments.empty()
        # Of each path's sum over coordinates, over √size.
        self.sum_moments = Moments.empty()
        self.histogram: Int[np.ndarray, "times bins"] = np.zeros((times, len(EDGES) + 1), int)
        # The index and value of the first NaN or infinity. Nothing after it is read.
        self.non_finite: tuple[tuple[int, ...], float] | None = None
        self.hashed_columns = evenly_spaced(size, _HASHED_COLUMNS)
        self._multipliers = np.random.default_rng(0).integers(
            2**64, size=times * len(self.hashed_columns), dtype=np.uint64
        )

        # Dependence between coordinates needs whole paths, and between paths, long columns.
        tall_paths = min(paths, head_paths(times))
        tall_columns = evenly_spaced(size, max(CHUNK_NUMBERS // (tall_paths * times), 1))
        wide, tall, hashes = [], [], []
        for chunk in chunks:
            start = self.moments.count
            if not (finite := np.isfinite(chunk)).all():
                path, *rest = first_index(~finite)
                self.non_finite = (start + path, *rest), float(chunk[(path, *rest)])
                return
            z = (chunk.reshape(-1, times, size).astype(np.float64) - law.mean) / law.scale
            self._count(z)
            wide.append(z[: max(head_paths(times * size) - start, 0)].astype(np.float32))
            tall.append(z[: max(tall_paths - start, 0), :, tall_columns].astype(np.float32))
            hashes.append(self._hash(z[: max(HEAD_NUMBERS - start, 0)]))
        self.first_paths: Float[np.ndarray, "paths times size"] = np.concatenate(wide)
        self.path_series: Float[np.ndarray, "paths times columns"] = np.concatenate(tall)
        self.hashes: UInt64[np.ndarray, " paths"] = np.concatenate(hashes)

    def _count(self, z: Float[np.ndarray, "paths times size"]) -> None:
        self.moments = self.moments.merge(Moments.of(z))
        sums = z @ np.full(z.shape[2], z.shape[2] ** -0.5)
        self.sum_moments = self.sum_moments.merge(Moments.of(sums))
        times, bins = self.histogram.shape
        cells = np.clip(z * EDGES_PER_STD + bins / 2, 0, bins - 1).astype(np.intp)
        cells += np.arange(times)[:, None] * bins
        self.histogram += np.bincount(cells.ravel(), minlength=times * bins).reshape(times, bins)

    def _hash(self, z: Float[np.ndarray, "paths times size"]) -> UInt64[np.ndarray, " paths"]:
        rows = z[:, :, self.hashed_columns].reshape(len(z), len(self._multipliers))
        return rows.astype(np.float32).view(np.uint32).astype(np.uint64) @ self._multipliers


def evenly_spaced(length: int, most: int) -> Int[np.ndarray, " n"]:
    """Up to `most` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


spread = evenly_spaced  # The name that probe.py imports.
