"""The parts of a state that are tested apart: its rows, columns, channels, frames and patches."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

from .._report import Cause
from .findings import Finding, worst_of
from .law import Law

_MOST_FIXED_AXES = 3  # Enough for one row of one channel of one frame.
_MOST_CHANNELS = 4  # An axis this short may hold channels, so patches are also cut from each.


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

    def averages(self, values: Real[np.ndarray, "times k size"]) -> Float[np.ndarray, "times k n"]:
        """The average of `values` in each box."""
        sums = values.reshape(*values.shape[:2], *self.shape)
        # The widest first, since that leaves the least to add up.
        for axis in np.argsort(self.widths)[::-1]:
            width, starts = self.widths[axis], self._starts(axis)
            if width == 1:
                break
            if width == self.shape[axis]:
                sums = sums.sum(2 + axis, np.float64, keepdims=True)
                continue
            running = sums.cumsum(2 + axis, np.float64)
            last, first = running.take(starts + width - 1, 2 + axis), running.take(starts, 2 + axis)
            sums = last - first + sums.take(starts, 2 + axis)
        return sums.reshape(*values.shape[:2], -1) / self.box_size

    def name(self, box: int) -> str:
        """Such as "x[:, 7, :] (axis 1, index 7)"."""
        subscripts, fixed = [], []
        for axis, position in enumerate(np.unravel_index(box, self.grid)):
            start, width = self._starts(axis)[position], self.widths[axis]
            if width == self.shape[axis]:
                subscripts.append(":")
            elif width == 1:
                subscripts.append(str(start))
                fixed.append(f"axis {axis}, index {start}")
            else:
                subscripts.append(f"{start}:{start + width}")
        name = f"x[{', '.join(subscripts)}]"
        return f"{name} ({'; '.join(fixed)})" if fixed else name

    def _starts(self, axis: int) -> Int[np.ndarray, " n"]:
        width = self.widths[axis]
        last = self.shape[axis] - width
        return np.append(np.arange(0, last, max(width // 2, 1)), last)


def tilings(shape: tuple[int, ...]) -> list[Tiling]:
    """Slices that fix a few axes, and patches of side 4, 8, 16 and so on.

    The whole state and its single coordinates are left out, having tests of their own.
    """
    axes, boxes = range(len(shape)), []
    for count in range(1, _MOST_FIXED_AXES + 1):
        for fixed in itertools.combinations(axes, count):
            boxes.append(tuple(1 if axis in fixed else shape[axis] for axis in axes))
    for doublings in range(2, max(shape, default=0).bit_length()):
        side = 2**doublings
        boxes.append(tuple(min(side, length) for length in shape))
        boxes.append(
            tuple(1 if length <= _MOST_CHANNELS else min(side, length) for length in shape)
        )
    return [
        Tiling(shape, box) for box in dict.fromkeys(boxes) if 1 < math.prod(box) < math.prod(shape)
    ]


def worst_box(
    cause: Cause,
    law: Law,
    families: Sequence[Tiling],
    values: Real[np.ndarray, "times k size"],
    score: Callable[[Float[np.ndarray, "times k 2"], int], np.ndarray],
    describe: Callable[[float, int, str], str],
) -> Finding:
    """Test the average of each of k `values` in every box, at every time with noise.

    `score` takes averages and the box's size, and must be worst at the least or the greatest.
    `describe` takes the worst average, its k and its place.
    """

    def worst_in(tiling: Tiling) -> Finding:
        averages = tiling.averages(values)
        boxes = np.stack([averages.argmin(axis=2), averages.argmax(axis=2)], axis=2)
        extremes = np.take_along_axis(averages, boxes, axis=2)
        return worst_of(
            cause,
            np.where(law.std[:, None, None] > 0, score(extremes, tiling.box_size), 0),
            lambda t, k, end: describe(
                extremes.item(t, k, end),
                k,
                f"{law.place(t)}, in {tiling.name(boxes.item(t, k, end))}",
            ),
        )

    worst = max(map(worst_in, families), key=lambda finding: finding.score)
    return Finding(cause, worst.score, box_count(families) * values[..., 0].size, worst.message)


def box_count(families: Sequence[Tiling]) -> int:
    return sum(math.prod(tiling.grid) for tiling in families)
