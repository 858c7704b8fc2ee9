"""Paths that each have their own start, made comparable by moving them to a common one."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .law import Law, evenly_spaced

# Two paths fall within the same σ in all of these less often than 32-bit seeds are equal.
_NOISE_COLUMNS = 32


@dataclasses.dataclass(frozen=True)
class Starts:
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
        self, chunks: Iterable[np.ndarray], gain: Float[np.ndarray, " times"]
    ) -> Iterator[np.ndarray]:
        """The paths that the same noise would give from the centre, if x₀ has the factor `gain`."""
        for chunk, offsets in self._beside(chunks):
            yield chunk - (gain[:, None] * offsets[:, None]).reshape(chunk.shape)

    def slopes(self, chunks: Iterable[np.ndarray], law: Law) -> "Slopes":
        """Regress the paths on their starts, in each coordinate at each time."""
        products, noise = np.zeros_like(law.mean), []
        time = int(np.argmax(np.arctan2(law.std, np.abs(law.gain))))
        columns = evenly_spaced(len(self.std), _NOISE_COLUMNS)
        for chunk, offsets in self._beside(self.moved_to_centre(chunks, law.gain)):
            errors = chunk.reshape(-1, *law.mean.shape) - law.mean
            products += np.einsum("ptd,pd->td", errors, offsets)
            noise.append(errors[:, time, columns] / law.scale[time])
        unit = len(self.offsets) * np.where(self.std > 0, self.std, np.inf) * law.scale
        return Slopes(self, products / unit, Noise(time, columns, np.concatenate(noise)))

    def _beside(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first = 0
        for chunk in chunks:
            yield chunk, self.offsets[first : first + len(chunk)]
            first += len(chunk)


class Noise(NamedTuple):
    """Each path's ε in a few coordinates, at the time when the start blurs it least."""

    time: int
    columns: Int[np.ndarray, " columns"]
    values: Float[np.ndarray, "paths columns"]


class Slopes(NamedTuple):
    """The error of a path's mean, in σ, if it starts one std of the data above the centre."""

    starts: Starts
    errors: Float[np.ndarray, "times size"]  # Each is as noisy as a coordinate's mean.
    noise: Noise

    def tolerated_gain(self, law: Law, tolerance: float) -> Float[np.ndarray, " times"]:
        """The factor on x₀ that fits best, among those within `tolerance` of the law's.

        Left in the paths, even a tolerated error would carry the data's correlations into the
        noise, and fail the tests of independence.
        """
        std = self.starts.std
        if not std.any():
            return law.gain
        limit = tolerance / np.sqrt(np.mean(std**2))
        fitted = np.nan_to_num(self.errors @ std / (std @ std))
        return law.gain + law.std * np.clip(fitted, -limit, limit)
