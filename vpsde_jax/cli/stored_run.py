"""The .npz file that `vpsde simulate` writes: `samples`, `ts`, `x0`, and `run`, a JSON string."""

import dataclasses
import json
from typing import IO, Any, NamedTuple

import numpy as np

from .._core.files import SampleFile
from .._schedules.base import Schedule
from .._schedules.discrete import Discrete, with_decays
from .._schedules.processes import (
    EDM,
    VE,
    Cosine,
    Linear,
    RectifiedFlow,
    ScaledLinear,
    Sigmoid,
    SubVP,
    Unscaled,
)

# Format 2 adds the other processes, a spacing, and an x0 with one row for each path.
_FORMATS = (1, 2)
_FORMAT_1_CLASSES = (Linear, ScaledLinear, Cosine, Sigmoid, Discrete)
_CLASSES = {
    kind.__name__: kind for kind in (*_FORMAT_1_CLASSES, VE, EDM, RectifiedFlow, SubVP, Unscaled)
}


class StoredRun(NamedTuple):
    schedule: Schedule
    solver: str
    steps: int
    spacing: str


def write_run(
    file: IO[bytes],
    samples: np.ndarray,
    ts: np.ndarray,
    x0: np.ndarray,
    schedule: Schedule,
    settings: dict[str, Any],
) -> None:
    """Write the oldest format that can express the run, so that older versions can read it."""
    one_start = x0.ndim == samples.ndim - 2
    is_format_1 = (
        isinstance(schedule, _FORMAT_1_CLASSES) and one_start and "spacing" not in settings
    )
    header = {"format": 1} if is_format_1 else {"format": 2, "spacing": "uniform"}
    run = header | _record_of(schedule) | settings
    np.savez(file, samples=samples, ts=ts, x0=x0, run=json.dumps(run))


def read_run(file: SampleFile) -> StoredRun | None:
    """How a file from `vpsde simulate` was made, or None for any other file."""
    text = file.extra("run")
    if text is None or text.dtype.kind != "U" or '"format"' not in str(text):
        return None
    try:
        run = json.loads(str(text))
        if run["format"] in _FORMATS:
            spacing = "uniform" if run["format"] == 1 else str(run["spacing"])
            return StoredRun(_schedule_in(run), str(run["solver"]), run["steps"], spacing)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"The run record in {file.path} is damaged. Simulate it again.") from None
    raise ValueError(f"{file.path} has format {run['format']!r}, which needs a newer vpsde.")


def _record_of(schedule: Schedule) -> dict[str, Any]:
    """The schedule by value, so that the file does not depend on any other."""
    record: dict[str, Any] = {"schedule": type(schedule).__name__}
    if isinstance(schedule, SubVP | Unscaled):
        return record | {"parameters": {"schedule": _record_of(schedule.schedule)}}
    if isinstance(schedule, Discrete):
        # A β near 1 has lost the digits of a small ᾱ. JSON has no infinity, so that is null.
        decays = [None if np.isinf(d) else d for d in schedule.decays.tolist()]
        return record | {"parameters": {"betas": schedule.betas.tolist()}, "decays": decays}
    names = [field.name for field in dataclasses.fields(schedule)]
    return record | {"parameters": {name: getattr(schedule, name).tolist() for name in names}}


def _schedule_in(record: dict[str, Any]) -> Schedule:
    kind, parameters = _CLASSES[record["schedule"]], record["parameters"]
    if "schedule" in parameters:
        parameters = parameters | {"schedule": _schedule_in(parameters["schedule"])}
    schedule = kind(**parameters)
    return _from_decays(record["decays"], parameters["betas"]) if "decays" in record else schedule


def _from_decays(decays: list[float | None], betas: list[float]) -> Discrete:
    table = with_decays(np.array([np.inf if d is None else d for d in decays], float))
    if not np.allclose(table.betas, betas, rtol=1e-9, atol=0):
        raise ValueError("The decays are not those of the betas.")
    return table
