"""Results as text and as strict JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

Row = dict[str, Any]

_MOST_SHOWN = 24  # An array of more numbers than this is summarised.


def format_call(name: str, **values: Any) -> str:
    """`name(a=..., b=...)`, for a repr."""
    shown = ", ".join(f"{field}={format_value(value)}" for field, value in values.items())
    return f"{name}({shown})"


def format_value(value: Any) -> str:
    """An array on one line: its numbers, or their range if they are many. It runs no JAX code.

    A pytree's leaf may be anything, such as None, so all else gets its own `str`.
    """
    if not isinstance(value, jax.Array | np.ndarray):
        return str(value)
    kind = f"{value.dtype}{list(value.shape)}"
    if isinstance(value, jax.core.Tracer):
        return f"<traced {kind}>"
    if isinstance(value, jax.Array) and not _is_readable(value):
        return f"<{kind}>"
    host = np.asarray(value)
    if host.size > _MOST_SHOWN:
        return f"<{kind} from {host.min()!s} to {host.max()!s}>"
    return _nested(host)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Right-aligned columns under the first row's keys. None and NaN are a dash."""
    if not rows:
        return ""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.rjust, line, widths, strict=True)).rstrip() for line in lines
    )


def json_ready(value: Any) -> Any:
    """Plain Python values, with None for the NaN and infinities that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_readable(array: jax.Array) -> bool:
    """Whether this process can fetch the values as numbers."""
    if array.is_deleted() or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return False
    return array.is_fully_addressable or array.is_fully_replicated


def _nested(array: np.ndarray) -> str:
    # Unlike tolist, this gives a float32 only the digits that it has.
    return f"[{', '.join(map(_nested, array))}]" if array.ndim else str(array)


def _cell(value: Any) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:.5g}" if isinstance(value, float | np.floating) else str(value)
