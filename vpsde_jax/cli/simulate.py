"""`vpsde simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import vpsde_jax as vp

from . import options as o
from . import output
from .output_files import require_safe_outputs, whole_file

_Output = Annotated[Path, Option("--output", "--out", "-o", help="The .npz file to write.")]
_Data = Annotated[
    Path | None, Option(help="Start one path from each row of this .npy or text file.")
]


def simulate(
    path: _Output = Path("paths.npz"),
    schedule: o.Schedule = None,
    x0: o.X0 = None,
    data: _Data = None,
    ts: o.Times = None,
    paths: o.Paths = None,
    steps: o.Steps = None,
    spacing: o.Spacing = "uniform",
    solver: o.Solver = None,
    seed: o.Seed = 0,
    float64: o.Float64 = False,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Simulate paths and write them to a .npz file.

    With no --steps, --spacing or --solver, it uses Euler if that is accurate, and otherwise exact.
    """
    import numpy as np

    from .._core.formatting import json_ready
    from .._stepping.solvers import name_of
    from ..verify._report import run_settings
    from .simulation import Simulation, precision
    from .stored_run import write_run

    run = Simulation.parse(schedule, x0, ts, paths, steps, spacing, solver, seed)
    if data is not None:
        if (x0, paths) != (None, None):
            raise ValueError(
                "--data gives the starts and their number. Leave out --x0 and --paths."
            )
        run = run.from_rows_of(data.expanduser())
    require_safe_outputs({"--output": path, "--plot": plot}, run.files)
    if path.exists() and not force:
        raise ValueError(f"{path} exists. Pass --force to replace it, or choose another --output.")
    axes = output.new_figure(plot, 2)
    with precision(float64), output.progress_bar("Simulating"):
        run.require_room_for_paths()
        if (steps, run.spacing, solver) == (None, "uniform", None):
            run = run.made_accurate()
        samples = np.asarray(vp.simulate(run.schedule, run.x0, run.ts, **run.options))
    settings = run_settings(**run.typed_settings, solver=name_of(run.solver))
    with whole_file(path) as partial, partial.open("wb") as file:
        write_run(file, samples, run.ts, run.x0, run.schedule, settings)
    summary = {
        "output": str(path),
        "shape": samples.shape,
        "dtype": samples.dtype.name,
        "ts": run.ts,
    }
    text = f"Wrote {samples.dtype} samples, (paths, times, ...) = {samples.shape}, to {path}."
    del samples  # The figure's own run needs the room.
    if plot is not None:
        with precision(float64):
            run.draw(axes, plot)
    output.show(text, json_ready(summary | settings), as_json)
