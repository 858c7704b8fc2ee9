"""`vpsde check`."""

from pathlib import Path

import numpy as np

import vpsde_jax as vp

from .._files.sample_file import SampleFile
from . import output, statuses
from .parsing import parse_array, parse_schedule, parse_solver
from .stored_run import read_run


def run_check(
    path: Path,
    schedule: str | None,
    x0: str | None,
    ts: str | None,
    trajectories: bool,
    steps: int | None,
    solver: str | None,
    tolerance: float,
    false_alarm: float,
    as_json: bool,
) -> None:
    file = SampleFile(path)

    def given_or_stored(text: str | None, name: str) -> np.ndarray:
        values = file.extra(name) if text is None else parse_array(text, f"--{name}")
        if values is None:
            raise ValueError(f"{path} does not hold the {name} of its samples. Pass --{name}.")
        return values

    times, start = np.atleast_1d(given_or_stored(ts, "ts")), given_or_stored(x0, "x0")
    if start.size == 1:
        start = np.broadcast_to(start.item(), file.shape[2:])
    stored = read_run(file)
    if stored is not None and (steps, solver) != (None, None):
        steps, solver = stored.steps if steps is None else steps, solver or stored.solver
    with output.progress_bar("Reading") as progress:
        report = vp.verify.samples(
            file,
            stored.schedule if stored and schedule is None else parse_schedule(schedule),
            start,
            times,
            trajectories=trajectories or stored is not None,
            solver=None if solver is None else parse_solver(solver),
            steps=steps,
            tolerance=tolerance,
            false_alarm=false_alarm,
            progress=progress,
        )
    statuses.finish(report, as_json)
