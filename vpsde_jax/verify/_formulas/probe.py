"""Call a user's function, to find its coefficients at every time and to check that it is linear.

If f(x, y, t) = a(t)·x + b(t)·y, then f(1, 0, t) is a and f(0, 1, t) is b. One more call, on random
arrays, shows whether those two explain every coordinate. `LinearFunction` does that for one batch.

Real code also goes wrong by the shape of a batch, the order of its times or what came before. So
`Probe` reads all the times once, and then requires the same coefficients on awkward batches.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._core.inputs import as_count, first_index, from_torch, require_real
from ..._schedules.base import Schedule
from .._report import Cause
from .quantities import Coefficients, Reference

Shape = tuple[int, ...]
_Arguments = dict[str, np.ndarray]  # By name, in the order of the call.

# A vector, an image, a sequence and a video. An example's axes differ in length, so none can stand
# in for another, and they run past the round numbers at which a loop or a slice might stop.
_DEFAULT_SHAPES = ((2053,), (4, 66, 72), (130, 68), (4, 9, 34, 36))

_MOST_COORDINATES = 2**23  # The smallest batches of such examples take about 2 GB to judge.
_CALL_NUMBERS = 5_000_000  # Larger batches are split or left out. A square one of vectors fits.
_SWEEP_NUMBERS = 2**31  # About a minute's work.
_USUAL_BATCH, _LARGE_BATCH = 64, 4100  # The second is past 4096, where code may split a batch.
_IRREGULAR_TIMES = 20_000  # No gap between them is wider than 1e-4 of the range.

# Relative errors that a few operations can make in each precision.
_FLOAT32_ERROR, _HALF_ERROR = 4e-6, 0.03
_SCALES = (0.1, 1, 1, 4, 30, 1000)  # Small values show an offset, and large ones clipping.
_PERIOD = 100_003  # Random inputs repeat, to save time. No axis lines up with a prime.
_SMALL = 0.1  # A factor or a result below this may be a difference, so its error is absolute.


class Defect(Exception):
    """Something wrong with the function. It becomes a report's `cause` and `diagnosis`."""

    def __init__(self, cause: Cause, diagnosis: str, detail: str = ""):
        super().__init__(diagnosis)
        self.cause, self.diagnosis, self.detail = cause, diagnosis, detail


class NoResult(Defect):
    """The function raised the exception in `__cause__`, or returned an array of another shape."""

    def __init__(self, shape: tuple[int, ...], outcome: str):
        super().__init__("batch", f"on a batch of shape {shape} it {outcome}")
        self.outcome = outcome


class Batch(NamedTuple):
    shape: Shape  # One example's.
    times: Int[np.ndarray, " batch"]  # Each example's place among the probed times.


class Fit(NamedTuple):
    """The linear function that one batch shows, and how far the user's is from it."""

    batch: Batch
    coefficients: Coefficients  # Of each example's first coordinate.
    nonlinearity: float  # The worst relative error of those coefficients on random inputs.
    worst: int  # The example that has it.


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
    last = np.float32(t_max)  # Rounding must not take it past the end.
    if float(last) > t_max:
        last = np.nextafter(last, np.float32(0))
    labels = np.unique(np.minimum((fractions * t_max).astype(np.float32), last))
    return labels.astype(np.float64), labels


def as_shape(shape: Sequence[int]) -> Shape:
    """One example's shape, refusing one that is too large to probe."""
    if not np.iterable(shape):
        raise ValueError(f"shape must be one example's, such as (3, 32, 32) or (8,), not {shape}.")
    lengths = tuple(as_count(n, "Each length in shape", _MOST_COORDINATES) for n in shape)
    if math.prod(lengths) > _MOST_COORDINATES:
        raise ValueError(
            f"shape={lengths} has {math.prod(lengths):,} coordinates, and at most "
            f"{_MOST_COORDINATES:,} can be probed. Leave out the batch axis, or shorten an axis."
        )
    return lengths


def place_of(label: Any) -> str:
    """A probed time, in words."""
    return f"index {label}" if isinstance(label, np.integer) else f"t = {label:.7g}"


@dataclasses.dataclass(frozen=True)
class LinearFunction:
    """`function(*arrays, t)`, which should multiply each array by a factor of t and add them."""

    function: Callable[..., Any]
    arrays: tuple[str, ...]  # Their names.
    labels: np.ndarray  # The probed times in rising order, as the function is given them.
    expected: Reference  # At each of those times.

    def fit(self, batch: Batch) -> Fit:
        """Read the coefficients from unit inputs, and try them on every coordinate."""
        inputs, result, units = self._responses(batch)
        size = len(batch.times)
        coefficients = np.stack([unit.reshape(size, -1)[:, 0] for unit in units])
        del units  # They may take hundreds of megabytes.
        residual = result.reshape(size, -1)
        # A time at which nothing is finite has bad coefficients, which the caller reports.
        undefined = ~np.isfinite(coefficients).all(axis=0) & ~np.isfinite(residual[:, 0])
        # The residual is judged against the size of the terms, which sets their rounding.
        # Cancellation enters twice: in the coefficients, and in the result.
        magnitude = np.full_like(residual, _SMALL)
        lost = 2 * self.expected.cancellation[batch.times, None] / _FLOAT32_ERROR
        floor = (_SMALL + lost).astype(np.float32)
        for factor, array in zip(coefficients[:, :, None], inputs, strict=True):
            residual -= factor * array.reshape(size, -1)
            magnitude += (np.abs(factor) + floor) * np.abs(array.reshape(size, -1))
        errors = np.nan_to_num((np.abs(residual) / magnitude).max(axis=1), nan=np.inf)
        errors[undefined] = 0
        worst = int(errors.argmax())
        return Fit(batch, coefficients.astype(np.float64), float(errors[worst]), worst)

    def explain(self, fit: Fit) -> Defect:
        """Why a fit's coefficients do not give the function's results."""
        batch, example = fit.batch, fit.worst
        if self.fit(batch).nonlinearity != fit.nonlinearity:
            return Defect(
                "batch",
                "not linear: the result changes from call to call, so it draws noise of its own "
                "or keeps state",
            )
        where = self.place(batch.times[example])
        _, result, units = self._responses(batch)
        if not np.isfinite(result[example]).all():
            return Defect("non-finite", f"the result is NaN or infinite at {where}")
        for name, unit in zip(self.arrays, units, strict=True):
            factors = unit[example]
            uneven = ~np.isclose(factors, factors.flat[0], _FLOAT32_ERROR, 0, equal_nan=True)
            if not uneven.any():
                continue
            coordinate = first_index(uneven)
            axis = int(np.argmax(coordinate))
            # All examples alike, and factors that vary along an axis as long as the batch.
            if batch.shape[axis] == len(batch.times) > 1 and np.allclose(unit, factors):
                return Defect(
                    "batch",
                    f"t is broadcast along the wrong axis: in a batch of shape {unit.shape}, each "
                    f"slice along axis {axis + 1}, not each example, gets its own t",
                )
            return Defect(
                "coordinates",
                f"the coordinates are not treated alike: at {where}, {name} = 1 gives "
                f"{factors.flat[0]:.7g} at the first and {factors[coordinate]:.7g} at "
                f"{list(coordinate)}. It may skip some, or add an offset or noise of its own",
            )
        return Defect(
            "linearity",
            f"not linear: the result is not a multiple of {' plus one of '.join(self.arrays)}, "
            f"worst at {where}. It may clip, normalise, add an offset, mix examples or "
            "coordinates, draw noise of its own or compute in low precision",
        )

    def place(self, time: int) -> str:
        return place_of(self.labels[time])

    def _responses(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
        """Random inputs, the result for them, and the result for each array at 1 alone."""
        shape, count = (len(batch.times), *batch.shape), len(self.arrays)
        # The inputs differ between batches, and are the same when a batch is repeated.
        rows = np.roll(_random_rows(count), batch.times.sum() + math.prod(shape), axis=1)
        inputs = [np.resize(row, shape) for row in rows]
        units = [[np.broadcast_to(one, shape) for one in row] for row in np.eye(count, dtype="f4")]
        t = self.labels[batch.times]
        calls = [dict(zip(self.arrays, arrays, strict=True), t=t) for arrays in (inputs, *units)]
        result, *unit_results = _call_on_each(self.function, calls)
        return inputs, result, unit_results


def of_time_alone(function: Callable[..., Any], labels: np.ndarray) -> Callable[..., Any]:
    """`function(t)`, as the factor on a vector. It may keep axes of length 1, to broadcast."""

    def flat(t: np.ndarray) -> np.ndarray:
        values = _as_float32(function(t))
        return values.reshape(t.shape) if values.size == t.size else values

    try:
        # Times away from the ends, so that a failure is not theirs.
        _call_on_each(flat, [{"t": labels[np.arange(1, 4) * len(labels) // 5]}])
    except NoResult as refusal:
        raise ValueError(
            f"With given=(), fn(t) must return one number for each t, but {refusal.diagnosis}. "
            "Wrap it if it takes one t at a time, or does not take NumPy arrays."
        ) from refusal.__cause__
    except Defect:
        pass  # The probe finds it again, and makes it a verdict.
    return lambda vector, t: vector * flat(t)


class Probe:
    """Runs the batches. Anything wrong but the coefficients' values is raised as a `Defect`."""

    def __init__(self, linear: LinearFunction, shape: Shape | None):
        self.linear, self.expected = linear, linear.expected
        self.shape = shape  # If None, `coefficients` sets it to the default that it tries.
        self._count = len(linear.labels)
        self._random = np.random.default_rng(0)

    def coefficients(self) -> Coefficients:
        """The factors at each time, which are the same for every coordinate, batch and call."""
        first = self._first_fit()
        self._require_linear(first, _HALF_ERROR)
        self._require_ends(first.batch)
        shape, small = first.batch.shape, self._small_shape(first)
        sweep = self._sweep(shape if self._count <= _largest_batch(shape) else small)
        observed = np.empty_like(self.expected.exact)
        for fit in sweep:
            observed[:, fit.batch.times] = fit.coefficients

        # Half precision is best named from its coefficients, so let it by if they fail anyway.
        tolerance = _HALF_ERROR if self.expected.misfit(observed).max() > 1 else _FLOAT32_ERROR
        others = map(self.linear.fit, self._awkward_batches(shape, small))
        for fit in itertools.chain([first], sweep, others):
            self._require_linear(fit, tolerance)
            self._require_same(fit, observed)
        return observed

    def _first_fit(self) -> Fit:
        """On the first shape that the function maps to itself."""
        given = self.shape is not None
        refusals: dict[Shape, NoResult] = {}
        for shape in _DEFAULT_SHAPES if self.shape is None else [self.shape]:
            self.shape = shape
            try:
                return self.linear.fit(self._inner_batch(shape, _unmatched_size(shape)))
            except NoResult as refusal:
                refusals[shape] = refusal
        for shape in refusals:
            self.shape = shape
            # If one example alone works, or the user's own shape comes back changed, then the
            # shape is right and the function is at fault.
            alone = self._refusal(self._inner_batch(shape, 1))
            if alone is None or (given and alone.__cause__ is None):
                raise self._wrong_broadcast(shape, refusals[shape])
        outcomes = "".join(f"\n  {refusal.diagnosis}" for refusal in refusals.values())
        raise ValueError(
            f"The function must return one array shaped like {self.linear.arrays[0]}, but"
            f"{outcomes}\nPass the shape of one of its examples as shape=. Wrap it if it returns "
            "more, or does not take NumPy arrays."
        ) from next(iter(refusals.values())).__cause__

    def _wrong_broadcast(self, shape: Shape, refusal: NoResult) -> Defect:
        """A batch as long as the axis that t falls on gives a result, which shows the axis."""
        # If a small batch grew, a long one could fill the memory.
        lengths = set(shape) if refusal.__cause__ else set()
        for size in sorted(n for n in lengths if n <= _largest_batch(shape)):
            batch = self._inner_batch(shape, size)
            if self._refusal(batch) is None:
                fit = self.linear.fit(batch)
                if fit.nonlinearity > _HALF_ERROR:
                    return self.linear.explain(fit)
        return Defect("batch", f"t seems to be broadcast along the wrong axis: {refusal.diagnosis}")

    def _require_ends(self, batch: Batch) -> None:
        """Name an end of the range at which a batch that otherwise works gives no result."""

        def refusal_at(time: int) -> NoResult | None:
            return self._refusal(Batch(batch.shape, np.full_like(batch.times, time)))

        last = self._count - 1
        for end in (last, 0):
            if (refusal := refusal_at(end)) is None:
                continue
            overruns = end == last and isinstance(refusal.__cause__, IndexError)
            if self.linear.labels.dtype.kind == "i" and overruns and refusal_at(last - 1) is None:
                raise Defect("coefficients", "an index off by one: the last reads past the table")
            raise Defect("range", f"at {self.linear.place(end)} it {refusal.outcome}")

    def _small_shape(self, first: Fit) -> Shape:
        """A shape on which long batches are cheap, if the function treats it like its own."""
        shape, times = first.batch
        small = Batch(tuple(min(n, 2) for n in shape), times)
        try:
            fit = self.linear.fit(small)
        except NoResult:
            return shape
        linear = fit.nonlinearity <= max(_FLOAT32_ERROR, 2 * first.nonlinearity)
        return small.shape if linear and self._agree(fit, first.coefficients).all() else shape

    def _sweep(self, shape: Shape) -> list[Fit]:
        """Every time once, out of order, so that going by the position in a batch cannot pass."""
        if (numbers := self._count * math.prod(shape)) > _SWEEP_NUMBERS:
            raise ValueError(
                f"The function does not treat small examples like those of shape {shape}, so all "
                f"{self._count:,} times must be tried on that. This takes {numbers:,} numbers, and "
                f"the limit is {_SWEEP_NUMBERS:,}. Let it take any size, or pass a smaller shape."
            )
        calls = math.ceil(self._count / _largest_batch(shape))
        parts = np.array_split(self._random.permutation(self._count), calls)
        return [self.linear.fit(Batch(shape, times)) for times in parts]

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
            self.linear.fit(batch)
        except NoResult as refusal:
            return refusal
        return None

    def _require_linear(self, fit: Fit, tolerance: float) -> None:
        if fit.nonlinearity > tolerance:
            raise self.linear.explain(fit)

    def _require_same(self, fit: Fit, observed: Coefficients) -> None:
        shape, times = fit.batch
        differs = ~self._agree(fit, observed[:, times])
        if differs.any():
            array, example = first_index(differs)
            raise Defect(
                "batch",
                "the examples do not each get their own t, or the result depends on the batch or "
                f"on earlier calls: at {self.linear.place(times[example])}, the factor on "
                f"{self.linear.arrays[array]} is {fit.coefficients[array, example]:.7g} for "
                f"example {example} in a batch of shape {(len(times), *shape)}, and "
                f"{observed[array, times[example]]:.7g} in another",
            )

    def _agree(self, fit: Fit, other: Coefficients) -> np.ndarray:
        """Both right, or else equal. Right ones may differ, since rounding varies with a batch."""
        expected, own = self.expected.take(fit.batch.times), fit.coefficients
        equal = np.isclose(own, other, _FLOAT32_ERROR, _FLOAT32_ERROR, equal_nan=True)
        return np.where(expected.misfit(other) <= 1, expected.misfit(own) <= 1, equal)


def _largest_batch(shape: Shape) -> int:
    return max(1, _CALL_NUMBERS // math.prod(shape))


def _unmatched_size(shape: Shape) -> int:
    """A small batch size that no axis has, so that a wrong broadcast cannot go through."""
    return next(size for size in itertools.count(3) if size not in shape)


@functools.cache
def _random_rows(count: int) -> Float[np.ndarray, "count period"]:
    random = np.random.default_rng(0)
    # The arrays share a scale at each place, so that one does not hide another's error.
    rows = random.normal(size=(count, _PERIOD)) * random.choice(_SCALES, _PERIOD)
    return rows.astype(np.float32)


def _call_on_each(function: Callable[..., Any], batches: list[_Arguments]) -> list[np.ndarray]:
    """The result for each set of named arguments, shaped like the first argument."""
    calls = [_call(function, arguments) for arguments in batches]
    for returned, values in calls:
        if not _identical(_as_float32(returned), values):
            diagnosis = "a later call overwrites the array that it returns. Return a new one"
            raise Defect("in-place", diagnosis)
    return [values for _, values in calls]


def _call(function: Callable[..., Any], arguments: _Arguments) -> tuple[Any, np.ndarray]:
    """What the function returned, and a copy of its values."""
    shape = next(iter(arguments.values())).shape
    lent = {name: array.copy() for name, array in arguments.items()}
    try:
        returned = function(*lent.values())
        values = _as_float32(returned).copy()
    except MemoryError:
        raise  # This says nothing about the function.
    except Exception as error:
        raise NoResult(shape, f"fails with {type(error).__name__}: {error}".rstrip(". ")) from error
    if values.shape != shape:
        raise NoResult(shape, f"returns shape {values.shape}")
    if changed := [name for name in lent if not _identical(lent[name], arguments[name])]:
        raise Defect(
            "in-place",
            f"it changes {' and '.join(changed)} in place, and a caller that uses the argument "
            "again gets the changed values. Work on a copy",
        )
    return returned, values


def _as_float32(result: Any) -> np.ndarray:
    """The values of an array or a tensor. They may share its memory."""
    if isinstance(result, tuple):
        raise TypeError(f"the result is a tuple of {len(result)}")
    values = np.asarray(from_torch(result))
    require_real(values.dtype, "the result")
    return values.astype(np.float32, copy=False)


def _identical(one: np.ndarray, other: np.ndarray) -> bool:
    # Allowing for NaN takes ten times as long, so it comes second.
    return np.array_equal(one, other) or np.array_equal(one, other, equal_nan=True)
