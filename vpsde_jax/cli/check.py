"""`vpsde check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vpsde_jax as vp

from . import options as o
from . import output, statuses


def check(
    path: Annotated[
        Path,
        Argument(metavar="FILE", help="Samples of shape (paths, times, ...), in .npy or .npz."),
    ],
    schedule: o.Schedule = None,
    x0: Annotated[
        str | None,
        Option(
            "--x0", help="The start, or one row for each path: numbers, or a .npy or text file."
        ),
    ] = None,
    ts: o.Times = None,
    trajectories: Annotated[
        bool, Option("--trajectories", help="Each row is one path through time.")
    ] = False,
    steps: Annotated[
        int | None, Option(help="Test sharply against a scheme with this many steps.")
    ] = None,
    spacing: Annotated[
        str | None, Option(help="Of that scheme's steps.", show_default="the file's, or uniform")
    ] = None,
    solver: Annotated[
        str | None, Option(help="That scheme's solver.", show_default="the file's, or euler")
    ] = None,
    tolerance: o.Tolerance = 0.05,
    false_alarm: o.FalseAlarm = 1e-6,
    as_json: o.Json = False,
) -> None:
    """Judge anyone's samples. A file from `vpsde simulate` needs no options."""
    import numpy as np

    from .._core.files import SampleFile
    from .number_files import read_data_set
    from .parsing import (
        parse_array,
        parse_schedule,
        parse_solver,
        parse_spacing,
        spaced_steps,
        typed_steps,
    )
    from .stored_run import read_run

    file = SampleFile(path)

    def given_or_stored(text: str | None, name: str) -> np.ndarray:
        values = file.extra(name) if text is None else parse_array(text, f"--{name}", read_data_set)
        if values is None:
            raise ValueError(f"{path} does not hold the {name} of its samples. Pass --{name}.")
        return values

    times, start = np.atleast_1d(given_or_stored(ts, "ts")), given_or_stored(x0, "x0")
    if start.size == 1:
        start = np.broadcast_to(start.item(), file.shape[2:])
    stored = read_run(file)
    if stored is not None and (steps, spacing, solver) != (None, None, None):
        steps, solver = stored.steps if steps is None else steps, solver or stored.solver
        spacing = spacing or stored.spacing
    process = stored.schedule if stored and schedule is None else parse_schedule(schedule)
    grid, typed = None, {}
    if steps is not None:
        spacing = parse_spacing(spacing or "uniform")
        grid, typed = spaced_steps(process, steps, spacing, times), typed_steps(steps, spacing)
    elif spacing is not None:
        raise ValueError("--spacing places a scheme's steps. Pass their number, with --steps.")

    def judged(grid: int | np.ndarray | None) -> "vp.verify.Report":
        with output.progress_bar("Reading") as progress:
            return vp.verify.samples(
                file,
                process,
                start,
                times,
                trajectories=trajectories or stored is not None,
                solver=None if solver is None else parse_solver(solver),
                steps=grid,
                tolerance=tolerance,
                false_alarm=false_alarm,
                progress=progress,
            )

    report = judged(grid)
    if report.verdict != "pass" and stored and (schedule, ts, steps) == (None, None, None):
        # These load diffrax, which is slow.
        from .._stepping.scheme import DEFAULT_STEPS
        from ..verify._moments import default_euler_is_within

        # Samples cannot show that a bias is just within the tolerance, but the scheme's law can.
        is_default = stored[1:] == ("Euler", DEFAULT_STEPS, "uniform")
        if is_default and default_euler_is_within(process, start, times, tolerance):
            report = judged(DEFAULT_STEPS)
    statuses.finish(report, as_json, **typed)
