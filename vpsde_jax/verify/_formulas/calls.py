"""Call someone else's function, and notice what it does besides returning a result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from ..._core.inputs import require_real
from .._report import Cause


class Fault(Exception):
    """Something wrong with the function. It becomes a report's `cause` and `diagnosis`."""

    def __init__(self, cause: Cause, diagnosis: str, detail: str = ""):
        super().__init__(diagnosis)
        self.cause, self.diagnosis, self.detail = cause, diagnosis, detail


class NoResult(Fault):
    """The function raised the exception in `__cause__`, or returned an array of another shape."""

    def __init__(self, shape: tuple[int, ...], outcome: str):
        super().__init__("batch", f"on a batch of shape {shape} it {outcome}")
        self.outcome = outcome


def call_on_each(
    function: Callable[..., Any], batches: Sequence[Mapping[str, np.ndarray]]
) -> list[Float[np.ndarray, "batch *shape"]]:
    """The result for each set of named arguments, shaped like the first argument."""
    calls = [_call(function, arguments) for arguments in batches]
    for returned, values in calls:
        if not _identical(as_float32(returned), values):
            raise Fault(
                "in-place", "a later call overwrites the array that it returns. Return a new one"
            )
    return [values for _, values in calls]


def _call(
    function: Callable[..., Any], arguments: Mapping[str, np.ndarray]
) -> tuple[Any, np.ndarray]:
    """What the function returned, and a copy of its values."""
    shape = next(iter(arguments.values())).shape
    lent = {name: array.copy() for name, array in arguments.items()}
    try:
        returned = function(*lent.values())
        values = as_float32(returned).copy()
    except MemoryError:
        raise  # This says nothing about the function.
    except Exception as error:
        raise NoResult(shape, f"fails with {type(error).__name__}: {error}".rstrip(". ")) from error
    if values.shape != shape:
        raise NoResult(shape, f"returns shape {values.shape}")
    if changed := [name for name in lent if not _identical(lent[name], arguments[name])]:
        raise Fault(
            "in-place",
            f"it changes {' and '.join(changed)} in place, and a caller that uses the argument "
            "again gets the changed values. Work on a copy",
        )
    return returned, values


def as_float32(tensor: Any) -> np.ndarray:
    """The values of a tensor of any framework, device and precision. They may share its memory."""
    if isinstance(tensor, tuple):
        raise TypeError(f"the result is a tuple of {len(tensor)}")
    if hasattr(tensor, "requires_grad") and tensor.is_floating_point():
        tensor = tensor.detach().cpu().float()  # PyTorch
    try:
        values = np.asarray(tensor)
    except (TypeError, RuntimeError):
        if not hasattr(tensor, "tolist"):
            raise
        values = np.asarray(tensor.tolist())  # Slow, but every framework has it.
    require_real(values.dtype, "the result")
    return values.astype(np.float32, copy=False)


def _identical(one: np.ndarray, other: np.ndarray) -> bool:
    # Allowing for NaN takes ten times as long, so it comes second.
    return np.array_equal(one, other) or np.array_equal(one, other, equal_nan=True)
