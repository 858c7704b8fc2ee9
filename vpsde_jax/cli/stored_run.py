"""The .npz file that `vpsde simulate` writes: `samples`, `ts`, `x0`, and `run`, a JSON string.

Format 2 is written. Format 1 is the same without `spacing`, since all of its steps were uniform.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import vpsde_jax as vp

from .._core.files import SampleFile
from .._schedules.discrete import with_decays

_FORMAT = 2
_WRAPPERS = (vp.SubVP, vp.Unscaled)
_FORMULAS = (vp.Linear, vp.ScaledLinear, vp.Cosine, vp.Sigmoid, vp.VE, vp.EDM, vp.RectifiedFlow)
# A file can have only these built.
_CLASSES = {kind.__name__: kind for kind in (*_FORMULAS, *_WRAPPERS, vp.Discrete)}
# Far above the rounding of betas that are computed from their decays in float64.
_BETAS_AGREE = 1e-9


class StoredRun(NamedTuple):
    schedule: vp.Schedule
    solver: str
    steps: int
    spacing: str


def write_run(
    path: Path, schedule: vp.Schedule, settings: dict[str, Any], **arrays: np.ndarray
) -> None:
    run = {"format": _FORMAT} | _record_of(schedule) | settings
    # Given a name, np.savez would add .npz to it.
    with path.open("wb") as file:
        np.savez(file, **arrays, run=json.dumps(run))  # type: ignore[arg-type]


def read_run(file: SampleFile) -> StoredRun | None:
    """How a file from `vpsde simulate` was made, or None for any other file."""
    text = file.extra("run")
    if text is None or text.dtype.kind != "U" or '"format"' not in str(text):
        return None
    try:
        run = json.loads(str(text))
        if run["format"] in (1, _FORMAT):
            spacing = "uniform" if run["format"] == 1 else str(run["spacing"])
            return StoredRun(_schedule_in(run), str(run["solver"]), run["steps"], spacing)
    except AttributeError, KeyError, RecursionError, TypeError, ValueError:
        raise ValueError(f"The run record in {file.path} is damaged. Simulate it again.") from None
    raise ValueError(f"{file.path} has format {run['format']!r}, which needs a newer vpsde.")


def _record_of(schedule: vp.Schedule) -> dict[str, Any]:
    """The schedule by value, so that the file does not depend on any other."""
    record: dict[str, Any] = {"schedule": type(schedule).__name__}
    if isinstance(schedule, _WRAPPERS):
        return record | {"parameters": {"schedule": _record_of(schedule.schedule)}}
    if isinstance(schedule, vp.Discrete):
        # A β near 1 has lost the digits of a small ᾱ. JSON has no infinity, so that is null.
        decays = [None if np.isinf(d) else d for d in schedule.decays.tolist()]
        return record | {"parameters": {"betas": schedule.betas.tolist()}, "decays": decays}
    names = [field.name for field in dataclasses.fields(schedule)]
    return record | {"parameters": {name: getattr(schedule, name).tolist() for name in names}}


def _schedule_in(record: dict[str, Any]) -> vp.Schedule:
    kind, parameters = _CLASSES[record["schedule"]], record["parameters"]
    if "schedule" in parameters:
        parameters = parameters | {"schedule": _schedule_in(parameters["schedule"])}
    schedule = kind(**parameters)
    return _from_decays(record["decays"], parameters["betas"]) if "decays" in record else schedule


def _from_decays(decays: list[float | None], betas: list[float]) -> vp.Discrete:
    table = with_decays(np.array([np.inf if d is None else d for d in decays], float))
    if not np.allclose(table.betas, betas, rtol=_BETAS_AGREE, atol=0):
        raise ValueError("The decays are not those of the betas.")
    return table
