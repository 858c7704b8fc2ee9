"""Find a linear function's coefficients at every time, on batches that expose its faults."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..._core.inputs import as_count, first_index
from ..._schedules.base import Schedule
from .calls import Fault, NoResult
from .linear_function import FLOAT32_ERROR, HALF_ERROR, Batch, LinearFunction, Measurement, Shape
from .reference import Coefficients, Reference

# A vector, an image, a sequence and a video. An example's axes differ in length, so none can stand
# in for another, and they run past the round numbers at which a loop or a slice might stop.
DEFAULT_SHAPES = ((2053,), (4, 66, 72), (130, 68), (4, 9, 34, 36))

MAX_COORDINATES = 2**23  # The smallest batches of such examples take about 2 GB to judge.
_CALL_NUMBERS = 5_000_000  # Larger batches are split or left out. A square one of vectors fits.
_SWEEP_NUMBERS = 2**31  # About a minute's work.
_USUAL_BATCH, _LARGE_BATCH = 64, 4100
_IRREGULAR_TIMES = 20_000  # No gap between them is wider than 1e-4 of the range.


def probed_times(schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    """The times in float64, and as a function is given them: indices, or float32."""
    if schedule.entries is not None:
        indices = np.arange(schedule.entries)
        return (indices + 1) / schedule.entries, indices
    # A lookup table is right on its own grid, so most times are off every grid.
    jitter = np.random.default_rng(0).random(_IRREGULAR_TIMES)
    irregular = (np.arange(_IRREGULAR_TIMES) + jitter) / _IRREGULAR_TIMES
    near_end = np.geomspace(1e-8, 1e-3, 50)
    fractions = np.concatenate([np.linspace(0, 1, 1001), irregular, near_end, 1 - near_end])
    t_max = float(schedule.t_max)
    last = np.float32(t_max)
    if float(last) > t_max:
        last = np.nextafter(last, np.float32(0))
    labels = np.unique(np.minimum((fractions * t_max).astype(np.float32), last))
    return labels.astype(np.float64), labels


def as_shape(shape: Sequence[int]) -> Shape:
    """One example's shape, refusing one that is too large to probe."""
    if not np.iterable(shape):
        raise ValueError(f"shape must be one example's, such as (3, 32, 32) or (8,), not {shape}.")
    lengths = tuple(as_count(n, "Each length in shape", MAX_COORDINATES) for n in shape)
    if math.prod(lengths) > MAX_COORDINATES:
        raise ValueError(
            f"shape={lengths} has {math.prod(lengths):,} coordinates, and at most "
            f"{MAX_COORDINATES:,} can be probed. Leave out the batch axis, or shorten an axis."
        )
    return lengths


class Probe:
    """Runs the batches. Anything wrong but the coefficients' values is raised as a `Fault`."""

    def __init__(self, linear: LinearFunction, expected: Reference, shape: Shape | None):
        self.linear, self.expected = linear, expected
        self.shape = shape  # If None, `coefficients` sets it to the default that it tries.
        self._count = len(linear.labels)
        self._random = np.random.default_rng(0)

    def coefficients(self) -> Coefficients:
        """The factors at each time, which are the same for every coordinate, batch and call."""
        first = self._first_measurement()
        self._require_linear(first, HALF_ERROR)
        self._require_ends(first.batch)
        shape, small = first.batch.shape, self._small_shape(first)
        sweep = self._sweep(shape if self._count <= _largest_batch(shape) else small)
        observed = np.empty_like(self.expected.exact)
        for measured in sweep:
            observed[:, measured.batch.times] = measured.coefficients

        # Half precision is best named from its coefficients, so let it by if they fail anyway.
        tolerance = HALF_ERROR if self.expected.misfit(observed).max() > 1 else FLOAT32_ERROR
        others = map(self.linear.measure, self._awkward_batches(shape, small))
        for measured in itertools.chain([first], sweep, others):
            self._require_linear(measured, tolerance)
            self._require_same(measured, observed)
        return observed

    def _first_measurement(self) -> Measurement:
        """On the first shape that the function maps to itself."""
        given = self.shape is not None
        refusals: dict[Shape, NoResult] = {}
        for shape in DEFAULT_SHAPES if self.shape is None else [self.shape]:
            self.shape = shape
            try:
                return self.linear.measure(self._inner_batch(shape, _unmatched_size(shape)))
            except NoResult as refusal:
                refusals[shape] = refusal
        for shape, fault in refusals.items():
            self.shape = shape
            alone = self._refusal(self._inner_batch(shape, 1))
            if alone is None or (given and alone.__cause__ is None):
                raise self._wrong_broadcast(shape, fault)
        outcomes = "".join(f"\n  {fault.diagnosis}" for fault in refusals.values())
        raise ValueError(
            f"The function must return one array shaped like {self.linear.arrays[0]}, but"
            f"{outcomes}\nPass the shape of one of its examples as shape=. Wrap it if it returns "
            "more, or does not take NumPy arrays."
        ) from next(iter(refusals.values())).__cause__

    def _wrong_broadcast(self, shape: Shape, refusal: NoResult) -> Fault:
        """A batch as long as the axis that t falls on gives a result, which shows the axis."""
        # If a small batch grew, a long one could fill the memory.
        lengths = set(shape) if refusal.__cause__ else set()
        for size in sorted(n for n in lengths if n <= _largest_batch(shape)):
            batch = self._inner_batch(shape, size)
            if self._refusal(batch) is None:
                measured = self.linear.measure(batch)
                if measured.nonlinearity > HALF_ERROR:
                    return self.linear.explain(measured)
        return Fault("batch", f"t seems to be broadcast along the wrong axis: {refusal.diagnosis}")

    def _require_ends(self, batch: Batch) -> None:
        """Name an end of the range at which a batch that otherwise works gives no result."""

        def refusal_at(time: int) -> NoResult | None:
            return self._refusal(Batch(batch.shape, np.full_like(batch.times, time)))

        last = self._count - 1
        for end in (last, 0):
            if (refusal := refusal_at(end)) is None:
                continue
            overruns = end == last and isinstance(refusal.__cause__, IndexError)
            if self.linear.takes_indices and overruns and refusal_at(last - 1) is None:
                raise Fault("coefficients", "an index off by one: the last reads past the table")
            raise Fault("range", f"at {self.linear.place(end)} it {refusal.outcome}")

    def _small_shape(self, first: Measurement) -> Shape:
        """A shape on which long batches are cheap, if the function treats it like its own."""
        shape, times = first.batch
        small = Batch(tuple(min(n, 2) for n in shape), times)
        try:
            measured = self.linear.measure(small)
        except NoResult:
            return shape
        linear = measured.nonlinearity <= max(FLOAT32_ERROR, 2 * first.nonlinearity)
        return small.shape if linear and self._agree(measured, first.coefficients).all() else shape

    def _sweep(self, shape: Shape) -> list[Measurement]:
        """Every time once, out of order, so that going by the position in a batch cannot pass."""
        if (numbers := self._count * math.prod(shape)) > _SWEEP_NUMBERS:
            raise ValueError(
                f"The function does not treat small examples like those of shape {shape}, so all "
                f"{self._count:,} times must be tried on that. This takes {numbers:,} numbers, and "
                f"the limit is {_SWEEP_NUMBERS:,}. Let it take any size, or pass a smaller shape."
            )
        calls = math.ceil(self._count / _largest_batch(shape))
        parts = np.array_split(self._random.permutation(self._count), calls)
        return [self.linear.measure(Batch(shape, times)) for times in parts]

    def _awkward_batches(self, shape: Shape, small: Shape) -> Iterator[Batch]:
        """The sizes, and the orders of times, that code tends to treat specially."""
        for example in dict.fromkeys([shape, small]):
            for size in sorted({1, 2, _USUAL_BATCH, _LARGE_BATCH, *example}):
                if size <= max(2, _largest_batch(example)):
                    yield Batch(example, self._random.integers(self._count, size=size))
        size = max(_unmatched_size(small), min(_USUAL_BATCH, _largest_batch(small)))
        rising = np.linspace(0, self._count - 1, size).round().astype(int)
        for times in (rising, rising[::-1], np.repeat(rising[::2], 2)):
            yield Batch(small, times)
        for time in (0, self._count // 2, self._count - 1):
            yield Batch(small, np.full(size, time))
            yield Batch(shape, np.full(1, time))

    def _inner_batch(self, shape: Shape, size: int) -> Batch:
        """Times away from the ends, so that a failure is the shape's doing."""
        return Batch(shape, np.linspace(self._count / 8, self._count / 2.5, size).astype(int))

    def _refusal(self, batch: Batch) -> NoResult | None:
        try:
            self.linear.measure(batch)
        except NoResult as refusal:
            return refusal
        return None

    def _require_linear(self, measured: Measurement, tolerance: float) -> None:
        if measured.nonlinearity > tolerance:
            raise self.linear.explain(measured)

    def _require_same(self, measured: Measurement, observed: Coefficients) -> None:
        shape, times = measured.batch
        differs = ~self._agree(measured, observed[:, times])
        if differs.any():
            array, example = first_index(differs)
            raise Fault(
                "batch",
                "the examples do not each get their own t, or the result depends on the batch or "
                f"on earlier calls: at {self.linear.place(times[example])}, the factor on "
                f"{self.linear.arrays[array]} is {measured.coefficients[array, example]:.7g} for "
                f"example {example} in a batch of shape {(len(times), *shape)}, and "
                f"{observed[array, times[example]]:.7g} in another",
            )

    def _agree(self, measured: Measurement, other: Coefficients) -> np.ndarray:
        """Both right, or else equal. Right ones may differ, since rounding varies with a batch."""
        expected, own = self.expected.take(measured.batch.times), measured.coefficients
        equal = np.isclose(own, other, FLOAT32_ERROR, FLOAT32_ERROR, equal_nan=True)
        return np.where(expected.misfit(other) <= 1, expected.misfit(own) <= 1, equal)


def _largest_batch(shape: Shape) -> int:
    return max(1, _CALL_NUMBERS // math.prod(shape))


def _unmatched_size(shape: Shape) -> int:
    """A small batch size that no axis has, so that a wrong broadcast cannot go through."""
    return next(size for size in itertools.count(3) if size not in shape)
