"""`vpsde converge`."""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import vpsde_jax as vp

from . import options as o
from . import output
from .output_files import require_safe_outputs, whole_file


def converge(
    schedule: o.Schedule = None,
    solver_names: Annotated[
        list[str] | None,
        Option(
            "--solver",
            "--solvers",
            help="Solvers; repeat it or use commas.",
            show_default="euler,heun,shark",
        ),
    ] = None,
    steps: Annotated[str, Option(help="Step counts.")] = "16,32,64,128,256,512,1024",
    spacing: o.Spacing = "uniform",
    x0: o.X0 = None,
    t: Annotated[
        float | None, Option("--t", help="The end time.", show_default="the last usable")
    ] = None,
    paths: Annotated[
        int | None, Option(help="Sample this many paths, in place of exact errors.")
    ] = None,
    seed: o.Seed = 0,
    table: Annotated[Path | None, Option("--csv", help="Write the table to this CSV file.")] = None,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Strong and weak errors of solvers, and their orders."""
    import jax

    from .._core.formatting import json_ready
    from ..convergence._study import Study, describe
    from .parsing import (
        files_read,
        parse_array,
        parse_counts,
        parse_schedule,
        parse_solver,
        parse_spacing,
        spaced_steps,
        split_list,
    )

    process, counts = parse_schedule(schedule), parse_counts(steps)
    end = None if t is None else [t]
    grids = [spaced_steps(process, count, parse_spacing(spacing), end) for count in sorted(counts)]
    solver_names = solver_names or ["euler,heun,shark"]
    solvers = [parse_solver(name) for name in split_list(",".join(solver_names)) or [""]]
    start = 1.0 if x0 is None else parse_array(x0, "--x0")
    require_safe_outputs({"--csv": table, "--plot": plot}, files_read([schedule], [x0]))
    axes = output.new_figure(plot, 2)
    measure: Callable[..., Study] = vp.convergence.exact
    if paths is not None:
        measure = functools.partial(vp.convergence.sampled, key=jax.random.key(seed), paths=paths)

    studies: list[Study] = []
    with output.progress_bar("Computing errors") as progress:

        def overall(done: int, total: int) -> None:
            progress(len(studies) * total + done, len(solvers) * total)

        for solver in solvers:
            studies.append(measure(process, solver, grids, x0=start, t=t, progress=overall))
    if table is not None:
        rows = json_ready([row for study in studies for row in study.rows()])
        with whole_file(table) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    if plot is not None:
        vp.plot.convergence(studies, "strong", axes[0])
        vp.plot.convergence(studies, "weak", axes[1])
        axes[0].figure.suptitle(_caption(parse_spacing(spacing), start, paths), fontsize="medium")
        output.save_figure(axes, plot)
    data = {"schedule": repr(process), "studies": [study.to_dict() for study in studies]}
    output.show(describe(studies), data, as_json)


def _caption(spacing: str, x0: Any, paths: int | None) -> str:
    """The options that shape the figure, beyond the schedule and the time that a study holds."""
    import numpy as np

    start = f"x₀ = {float(x0):g}" if np.ndim(x0) == 0 else f"an x₀ of shape {np.shape(x0)}"
    errors = "Exact errors" if paths is None else f"Errors of {paths:,} paths with 99.9% intervals,"
    return f"{errors} on a {spacing} grid from {start}"
