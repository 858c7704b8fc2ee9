"""Measure, on one batch, a function that should be linear in its arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._core.inputs import first_index
from .calls import Fault, NoResult, as_float32, call_on_each
from .reference import Coefficients

Shape = tuple[int, ...]

# Relative errors that a few operations can make in each precision.
FLOAT32_ERROR, HALF_ERROR = 4e-6, 0.03
_SCALES = (0.1, 1, 1, 4, 30, 1000)  # Small values show an offset, and large ones clipping.
_PERIOD = 100_003  # Random inputs repeat, to save time. No axis lines up with a prime.
_SMALL = 0.1  # A factor or a result below this may be a difference, so its error is absolute.


class Batch(NamedTuple):
    shape: Shape  # One example's.
    times: Int[np.ndarray, " batch"]  # Each example's place among the probed times.


class Measurement(NamedTuple):
    batch: Batch
    coefficients: Coefficients  # Of each example's first coordinate.
    nonlinearity: float  # The worst relative error of those coefficients on random inputs.
    worst: int  # The example that has it.


@dataclasses.dataclass(frozen=True)
class LinearFunction:
    """`function(*arrays, t)`, which should multiply each array by a factor of t and add them."""

    function: Callable[..., Any]
    arrays: tuple[str, ...]  # Their names.
    labels: np.ndarray  # The probed times in rising order, as the function is given them.
    cancellation: np.ndarray  # At each, the error that a difference may add to any factor.

    @classmethod
    def of_time_alone(cls, function: Callable[..., Any], labels: np.ndarray) -> "LinearFunction":
        """`function(t)`, as the factor on a vector. It may keep axes of length 1, to broadcast."""

        def flat(t: np.ndarray) -> np.ndarray:
            values = as_float32(function(t))
            return values.reshape(t.shape) if values.size == t.size else values

        try:
            # Times away from the ends, so that a failure is not theirs.
            call_on_each(flat, [{"t": labels[np.arange(1, 4) * len(labels) // 5]}])
        except NoResult as refusal:
            raise ValueError(
                f"With given=(), fn(t) must return one number for each t, but {refusal.diagnosis}. "
                "Wrap it if it takes one t at a time, or does not take NumPy arrays."
            ) from refusal.__cause__
        except Fault:
            pass  # The probe finds it again, and makes it a verdict.
        return cls(lambda array, t: array * flat(t), ("1",), labels, np.zeros(len(labels)))

    def measure(self, batch: Batch) -> Measurement:
        """Read the coefficients from unit inputs, and try them on every coordinate."""
        inputs, result, units = self._responses(batch)
        size = len(batch.times)
        coefficients = np.stack([unit.reshape(size, -1)[:, 0] for unit in units])
        del units
        residual = result.reshape(size, -1)
        # A time at which nothing is finite has bad coefficients, which the caller reports.
        undefined = ~np.isfinite(coefficients).all(axis=0) & ~np.isfinite(residual[:, 0])
        magnitude = np.full_like(residual, _SMALL)
        # Cancellation enters twice: in the coefficients, and in the result.
        lost = 2 * self.cancellation[batch.times, None] / FLOAT32_ERROR
        floor = (_SMALL + lost).astype(np.float32)
        for factor, array in zip(coefficients[:, :, None], inputs, strict=True):
            residual -= factor * array.reshape(size, -1)
            magnitude += (np.abs(factor) + floor) * np.abs(array.reshape(size, -1))
        errors = np.nan_to_num((np.abs(residual) / magnitude).max(axis=1), nan=np.inf)
        errors[undefined] = 0
        worst = int(errors.argmax())
        return Measurement(batch, coefficients.astype(np.float64), float(errors[worst]), worst)

    def explain(self, measured: Measurement) -> Fault:
        """Why a measurement's coefficients do not give its results."""
        batch, example = measured.batch, measured.worst
        if self.measure(batch).nonlinearity != measured.nonlinearity:
            return Fault(
                "batch",
                "not linear: the result changes from call to call, so it draws noise of its own "
                "or keeps state",
            )
        where = self.place(batch.times[example])
        _, result, units = self._responses(batch)
        if not np.isfinite(result[example]).all():
            return Fault("non-finite", f"the result is NaN or infinite at {where}")
        for name, unit in zip(self.arrays, units, strict=True):
            factors = unit[example]
            uneven = ~np.isclose(factors, factors.flat[0], FLOAT32_ERROR, 0, equal_nan=True)
            if not uneven.any():
                continue
            coordinate = first_index(uneven)
            axis = int(np.argmax(coordinate))
            if batch.shape[axis] == len(batch.times) > 1 and np.allclose(unit, factors):
                return Fault(
                    "batch",
                    f"t is broadcast along the wrong axis: in a batch of shape {unit.shape}, each "
                    f"slice along axis {axis + 1}, not each example, gets its own t",
                )
            return Fault(
                "coordinates",
                f"the coordinates are not treated alike: at {where}, {name} = 1 gives "
                f"{factors.flat[0]:.7g} at the first and {factors[coordinate]:.7g} at "
                f"{list(coordinate)}. It may skip some, or add an offset or noise of its own",
            )
        return Fault(
            "linearity",
            f"not linear: the result is not a multiple of {' plus one of '.join(self.arrays)}, "
            f"worst at {where}. It may clip, normalise, add an offset, mix examples or "
            "coordinates, draw noise of its own or compute in low precision",
        )

    @property
    def takes_indices(self) -> bool:
        return np.issubdtype(self.labels.dtype, np.integer)

    def place(self, time: int) -> str:
        return place_of(self.labels[time])

    def _responses(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
        """Random inputs, the result for them, and the result for each array at 1 alone."""
        shape, count = (len(batch.times), *batch.shape), len(self.arrays)
        # The inputs differ between batches, and are the same when a batch is repeated.
        rows = np.roll(_random_rows(count), batch.times.sum() + math.prod(shape), axis=1)
        inputs = [np.resize(row, shape) for row in rows]
        units = [
            [np.broadcast_to(value, shape) for value in row] for row in np.eye(count, dtype="f4")
        ]
        t = self.labels[batch.times]
        result, *unit_results = call_on_each(
            self.function,
            [dict(zip(self.arrays, arrays, strict=True), t=t) for arrays in (inputs, *units)],
        )
        return inputs, result, unit_results


def place_of(label: Any) -> str:
    """A probed time, in words."""
    return f"index {label}" if isinstance(label, np.integer) else f"t = {label:.7g}"


@functools.cache
def _random_rows(count: int) -> Float[np.ndarray, "count period"]:
    random = np.random.default_rng(0)
    # The arrays share a scale at each place, so that one does not hide another's error.
    rows = random.normal(size=(count, _PERIOD)) * random.choice(_SCALES, _PERIOD)
    return rows.astype(np.float32)
