"""The worst of many scores: in an array, among the boxes of a state, or among pairs of columns.

A family of tests is summed up by its worst score and its number of tests, which is all that
Bonferroni's rule needs. A search may try fewer than it counts, but never more.

A box is a block of neighbouring coordinates. A single coordinate is a box, and so are the whole
state and the parts in between: rows, columns, channels, frames and patches. The average over a box
of n coordinates is tested like one coordinate with n times the paths.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real, UInt64

from .._report import Cause
from .law import Law
from .scores import critical_score

_MOST_FIXED_AXES = 3  # Enough for one row of one channel of one frame.
_MOST_CHANNELS = 4  # An axis this short may hold channels, so patches are also cut from each.

# Limits on the work and the memory of `hashed_pair`.
_SIGNATURE_BITS = 256
_CANDIDATES = 64  # Pairs from each sorting whose correlation is worked out.
_BLOCK = 2**14  # Columns projected at a time.


class Finding(NamedTuple):
    """The worst score among a family of tests, and what it would mean if it were no accident."""

    cause: Cause
    score: float
    tests: int
    message: str

    def fails(self, false_alarm: float) -> bool:
        return not self.score <= critical_score(false_alarm, self.tests)


def worst_of(cause: Cause, scores: np.ndarray, describe: Callable[..., str]) -> Finding:
    """`describe` takes the index of the worst score. A NaN is the worst of all."""
    scores = np.nan_to_num(scores, nan=np.inf, posinf=np.inf)
    index = np.unravel_index(scores.argmax(), scores.shape)
    return Finding(cause, float(scores[index]), scores.size, describe(*map(int, index)))


def combined(findings: Iterable[Finding]) -> Finding:
    """Several families of tests as one."""
    families = list(findings)
    worst = max(families, key=lambda finding: finding.score)
    return worst._replace(tests=sum(finding.tests for finding in families))


class Tiling(NamedTuple):
    """Boxes of one size that cover a state, each overlapping the next by half."""

    shape: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def box_size(self) -> int:
        return math.prod(self.widths)

    @property
    def grid(self) -> tuple[int, ...]:
        """How many boxes lie along each axis."""
        return tuple(len(self._starts(axis)) for axis in range(len(self.shape)))

    def averages(self, values: Real[np.ndarray, "*k size"]) -> Float[np.ndarray, "*k boxes"]:
        """The average of `values` in each box."""
        sums = values.reshape(-1, *self.shape)
        # The widest first, since that leaves the least to add up.
        for axis in np.argsort(self.widths)[::-1].tolist():
            width, starts = self.widths[axis], self._starts(axis)
            if width == 1:
                break
            if width == self.shape[axis]:
                sums = sums.sum(1 + axis, np.float64, keepdims=True)
                continue
            running = sums.cumsum(1 + axis, np.float64)
            last, first = running.take(starts + width - 1, 1 + axis), running.take(starts, 1 + axis)
            sums = last - first + sums.take(starts, 1 + axis)
        return sums.reshape(*values.shape[:-1], -1) / self.box_size

    def slices(self, box: int) -> tuple[slice, ...]:
        """The box's coordinates, as an index into a state."""
        corner = [self._starts(axis)[i] for axis, i in enumerate(np.unravel_index(box, self.grid))]
        return tuple(slice(a, a + width) for a, width in zip(corner, self.widths, strict=True))

    def name(self, box: int) -> str:
        """Such as "x[:, 7, :] (axis 1, index 7)"."""
        subscripts, fixed = [], []
        for axis, span in enumerate(self.slices(box)):
            if self.widths[axis] == self.shape[axis]:
                subscripts.append(":")
            elif self.widths[axis] == 1:
                subscripts.append(str(span.start))
                fixed.append(f"axis {axis}, index {span.start}")
            else:
                subscripts.append(f"{span.start}:{span.stop}")
        name = f"x[{', '.join(subscripts)}]"
        return f"{name} ({'; '.join(fixed)})" if fixed else name

    def place(self, law: Law, time: int, box: int) -> str:
        if self.box_size == 1:
            return law.place(time, box)
        if self.widths == self.shape:
            return f"{law.place(time)}, pooled over the coordinates"
        return f"{law.place(time)}, in {self.name(box)}"

    def _starts(self, axis: int) -> Int[np.ndarray, " n"]:
        width = self.widths[axis]
        last = self.shape[axis] - width
        return np.append(np.arange(0, last, max(width // 2, 1)), last)


def single_coordinates(shape: tuple[int, ...]) -> list[Tiling]:
    return [Tiling(shape, (1,) * len(shape))]


def whole_state(shape: tuple[int, ...]) -> list[Tiling]:
    return [Tiling(shape, shape)]


def parts(shape: tuple[int, ...]) -> list[Tiling]:
    """The boxes in between: slices that fix a few axes, and patches of side 4, 8, 16 and so on."""
    axes, boxes = range(len(shape)), []
    for count in range(1, _MOST_FIXED_AXES + 1):
        for fixed in itertools.combinations(axes, count):
            boxes.append(tuple(1 if axis in fixed else shape[axis] for axis in axes))
    for doublings in range(2, max(shape, default=0).bit_length()):
        side = 2**doublings
        boxes.append(tuple(min(side, n) for n in shape))
        boxes.append(tuple(1 if n <= _MOST_CHANNELS else min(side, n) for n in shape))
    tilings = [Tiling(shape, widths) for widths in dict.fromkeys(boxes)]
    return [tiling for tiling in tilings if 1 < tiling.box_size < math.prod(shape)]


class Box(NamedTuple):
    """The box with the worst score, for a message."""

    average: float
    row: tuple[int, ...]  # Its index along the values' other axes, of which the last is time.
    slices: tuple[slice, ...]
    place: str


def worst_box(
    cause: Cause,
    law: Law,
    tilings: list[Tiling],
    values: Real[np.ndarray, "*k times size"],
    score: Callable[[Float[np.ndarray, "2 *k times"], int], np.ndarray],
    describe: Callable[[Box], str],
) -> Finding:
    """Test the average of `values` in every box, at every time.

    `score` takes averages and the number of coordinates in a box. It is given only the least and
    the greatest average, so it must be worst at one of those.
    """

    def worst_in(tiling: Tiling) -> Finding:
        averages = tiling.averages(values)
        boxes = np.stack([averages.argmin(axis=-1), averages.argmax(axis=-1)])
        extremes = np.take_along_axis(averages[None], boxes[..., None], axis=-1)[..., 0]

        def message(*index: int) -> str:
            box, place = boxes[index], tiling.place(law, index[-1], boxes[index])
            return describe(Box(extremes[index], index[1:], tiling.slices(box), place))

        worst = worst_of(cause, score(extremes, tiling.box_size), message)
        return worst._replace(tests=averages.size)

    return combined(map(worst_in, tilings))


class Pair(NamedTuple):
    """Two columns, and their correlation."""

    correlation: float
    first: int
    second: int


def unit_columns(centred: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Columns of length 1, whose products are correlations."""
    lengths = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=np.float64))
    # With few rows a chance correlation comes closer to 1 than float32 can tell.
    dtype = np.float32 if len(centred) >= 32 else np.float64
    return centred / np.where(lengths > 0, lengths, 1).astype(dtype)


def closest_pair(units: Float[np.ndarray, "rows columns"]) -> Pair:
    """The most correlated of all pairs. Time and memory grow as the square of the columns."""
    correlations = units.T @ units.copy()  # The copy avoids BLAS's slower symmetric product.
    np.fill_diagonal(correlations, 0)
    extremes = correlations.argmax(), correlations.argmin()
    flat = max(extremes, key=lambda i: abs(correlations.flat[i]))
    first, second = sorted(divmod(int(flat), len(correlations)))
    return Pair(float(correlations[first, second]), first, second)


def hashed_pair(units: Float[np.ndarray, "rows columns"]) -> Pair:
    """A near copy, if there is one, in about linear time, by locality-sensitive hashing.

    A column's signature is its signs along random directions. Two columns at an angle θ differ in
    a share θ/π of them, so near copies sort next to each other, and only neighbours are tried.
    """
    signatures, pairs = _signatures(units), []
    # A sort is decided by the leading bits, so reversing the bytes gives another try.
    for keys in (*signatures, *signatures.byteswap()):
        # A negated column has the opposite bits, and must sort to the same place.
        order = np.argsort(np.minimum(keys, ~keys))
        ordered = signatures.take(order, axis=1)
        differing = np.bitwise_count(ordered[:, 1:] ^ ordered[:, :-1]).sum(axis=0, dtype=np.int16)
        distances = np.minimum(differing, _SIGNATURE_BITS - differing)
        nearest = np.argsort(distances, kind="stable")[:_CANDIDATES]
        left, right = order[nearest], order[nearest + 1]
        correlations = np.einsum("ij,ij->j", units[:, left], units[:, right])
        best = np.abs(correlations).argmax()
        pairs.append(Pair(float(correlations[best]), *sorted([int(left[best]), int(right[best])])))
    return max(pairs, key=lambda pair: abs(pair.correlation))


def _signatures(units: Float[np.ndarray, "rows columns"]) -> UInt64[np.ndarray, "words columns"]:
    directions = np.random.default_rng(0).standard_normal((len(units), _SIGNATURE_BITS), np.float32)
    blocks = np.split(units.T, range(_BLOCK, units.shape[1], _BLOCK))
    bits = np.concatenate([np.packbits(block @ directions > 0, axis=1) for block in blocks])
    return bits.view(np.uint64).T.copy()
