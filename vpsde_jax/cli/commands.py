"""Each command's options. The work is imported only when it runs, so `--help` needs no JAX."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as o


def verify(
    schedule: o.Schedule = None,
    x0: o.X0 = None,
    ts: o.Times = None,
    paths: o.Paths = 65_536,
    steps: o.Steps = 1000,
    solver: o.Solver = "euler",
    seed: o.Seed = 0,
    tolerance: o.Tolerance = 0.05,
    false_alarm: o.FalseAlarm = 1e-6,
    float64: o.Float64 = False,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Simulate the SDE and judge its moments against the closed form."""
    from jax import config, enable_x64

    from .simulation import Simulation, run_verify

    simulation = Simulation.parse(schedule, x0, ts, paths, steps, solver, seed)
    with enable_x64(float64 or config.values["jax_enable_x64"]):
        run_verify(simulation, tolerance, false_alarm, plot, as_json)


def simulate(
    output: Annotated[
        Path, Option("--output", "--out", "-o", help="The .npz file to write.")
    ] = Path("paths.npz"),
    schedule: o.Schedule = None,
    x0: o.X0 = None,
    ts: o.Times = None,
    paths: o.Paths = 65_536,
    steps: o.Steps = 1000,
    solver: o.Solver = "euler",
    seed: o.Seed = 0,
    float64: o.Float64 = False,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Simulate paths and write them to a .npz file."""
    from jax import config, enable_x64

    from .simulation import Simulation, run_simulate

    simulation = Simulation.parse(schedule, x0, ts, paths, steps, solver, seed)
    with enable_x64(float64 or config.values["jax_enable_x64"]):
        run_simulate(simulation, output, force, plot, as_json)


def check(
    file: Annotated[Path, Argument(help="Samples of shape (paths, times, ...), in .npy or .npz.")],
    schedule: o.Schedule = None,
    x0: o.X0 = None,
    ts: o.Times = None,
    trajectories: Annotated[
        bool, Option("--trajectories", help="Each row is one path through time.")
    ] = False,
    steps: Annotated[
        int | None, Option(help="Test sharply against a scheme with this many steps.")
    ] = None,
    solver: Annotated[
        str | None, Option(help="That scheme's solver.", show_default="the file's, or euler")
    ] = None,
    tolerance: o.Tolerance = 0.05,
    false_alarm: o.FalseAlarm = 1e-6,
    as_json: o.Json = False,
) -> None:
    """Judge anyone's samples. A file from `vpsde simulate` needs no options."""
    from .checking import run_check

    run_check(file, schedule, x0, ts, trajectories, steps, solver, tolerance, false_alarm, as_json)


def converge(
    schedule: o.Schedule = None,
    solver: Annotated[
        list[str] | None,
        Option(
            "--solver",
            "--solvers",
            help="Solvers; repeat it or use commas.",
            show_default="euler,heun,shark",
        ),
    ] = None,
    steps: Annotated[str, Option(help="Step counts.")] = "16,32,64,128,256,512,1024",
    x0: o.X0 = None,
    t: Annotated[
        float | None, Option("--t", help="The end time.", show_default="the last usable")
    ] = None,
    paths: Annotated[
        int | None, Option(help="Sample this many paths, in place of exact errors.")
    ] = None,
    seed: o.Seed = 0,
    csv: Annotated[Path | None, Option(help="Write the table to this CSV file.")] = None,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Strong and weak errors of solvers, and their orders."""
    from .studies import run_converge

    run_converge(
        schedule, solver or ["euler,heun,shark"], steps, x0, t, paths, seed, csv, plot, as_json
    )


def schedule(
    schedule: o.Schedule = None,
    compare: Annotated[
        str | None, Option(help="A second schedule, such as a table's continuous limit.")
    ] = None,
    ts: o.Times = None,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Print a schedule's β, γ, α, ᾱ, σ and log-SNR, or compare two."""
    from .inspection import run_schedule

    run_schedule(schedule, compare, ts, plot, as_json)
