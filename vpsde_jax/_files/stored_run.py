"""The .npz file that `vpsde simulate` writes: `samples`, `ts`, `x0`, and `run`, a JSON string."""

import dataclasses
import json
from typing import IO, Any, NamedTuple

import numpy as np

from .._schedules.base import Schedule
from .._schedules.discrete import Discrete, with_decays
from .._schedules.formulas import Cosine, Linear, ScaledLinear, Sigmoid
from .sample_file import SampleFile

FORMAT = 1
_CLASSES = {kind.__name__: kind for kind in (Linear, ScaledLinear, Cosine, Sigmoid, Discrete)}


def write_run(
    file: IO[bytes],
    samples: np.ndarray,
    ts: np.ndarray,
    x0: np.ndarray,
    schedule: Schedule,
    settings: dict[str, Any],
) -> None:
    """The schedule is stored by value, so the file does not depend on any other."""
    names = (
        ["betas"]
        if isinstance(schedule, Discrete)
        else [f.name for f in dataclasses.fields(schedule)]
    )
    parameters = {name: getattr(schedule, name).tolist() for name in names}
    run = {
        "format": FORMAT,
        "schedule": type(schedule).__name__,
        "parameters": parameters,
    } | settings
    if isinstance(schedule, Discrete):
        # A β near 1 has lost the digits of a small ᾱ. JSON has no infinity, so that is null.
        run["decays"] = [None if np.isinf(d) else d for d in schedule.decays.tolist()]
    np.savez(file, samples=samples, ts=ts, x0=x0, run=json.dumps(run))


class StoredRun(NamedTuple):
    schedule: Schedule
    solver: str
    steps: int


def read_run(file: SampleFile) -> StoredRun | None:
    """How a file from `vpsde simulate` was made, or None for any other file."""
    text = file.extra("run")
    if text is None or text.dtype.kind != "U" or '"format"' not in str(text):
        return None
    try:
        run = json.loads(str(text))
        if run["format"] == FORMAT:
            schedule = _CLASSES[run["schedule"]](**run["parameters"])
            if "decays" in run:
                schedule = _from_decays(run["decays"], run["parameters"]["betas"])
            return StoredRun(schedule, str(run["solver"]), run["steps"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"The run record in {file.path} is damaged. Simulate it again.") from None
    raise ValueError(f"{file.path} has format {run['format']!r}, which needs a newer vpsde.")


def _from_decays(decays: list[float | None], betas: list[float]) -> Discrete:
    table = with_decays(np.array([np.inf if d is None else d for d in decays], float))
    if not np.allclose(table.betas, betas, rtol=1e-9, atol=0):
        raise ValueError("The decays are not those of the betas.")
    return table
