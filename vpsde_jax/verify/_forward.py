"""What the verdicts on a simulation and on samples share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from .._core.files import SampleFile
from .._core.inputs import Numbers, is_traced
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import is_grid
from ._report import run_settings
from ._statistics.evidence import CHUNK_NUMBERS
from ._statistics.law import Law
from ._statistics.verdict import Standard

if TYPE_CHECKING:
    from .._kernel.moments import Progress


def require_concrete(*inputs: Any) -> None:
    if is_traced(inputs):
        raise ValueError("A verdict cannot be traced. Under jit, vmap or grad, use verify.compare.")


def save_times(schedule: Schedule, ts: Numbers) -> Float[np.ndarray, " times"]:
    return np.asarray(as_save_times(schedule, ts, np.float64))


def chunks_of(
    samples: np.ndarray | SampleFile, law: Law, progress: "Progress | None"
) -> Iterator[np.ndarray]:
    total, size = samples.shape[0], max(CHUNK_NUMBERS // law.mean.size, 1)
    starts = range(0, total, size)
    if isinstance(samples, SampleFile):
        chunks = samples.chunks(size)
    else:
        chunks = (samples[start : start + size] for start in starts)
    for start, chunk in zip(starts, chunks, strict=True):
        yield chunk
        if progress is not None:
            progress(start + len(chunk), total)


def describe_bias(bias: Float[np.ndarray, "2 times size"], law: Law) -> str:
    kind, time, flat = map(int, np.unravel_index(np.abs(bias).argmax(), bias.shape))
    quantity = ("mean", "std")[kind]
    return f"its {quantity} is off by {bias[kind, time, flat]:+.3g}σ {law.place(time, flat)}"


def forward_settings(
    schedule: Schedule, x0: Any, times: np.ndarray, standard: Standard, **run: Any
) -> dict[str, Any]:
    if is_grid(run["steps"]):
        run["steps"] = np.asarray(run["steps"], np.float64)
    return run_settings(
        schedule=repr(schedule),
        x0=x0 if isinstance(x0, str) else np.asarray(x0),
        ts=times,
        **run,
        tolerance=standard.tolerance,
        false_alarm=standard.false_alarm,
    )
