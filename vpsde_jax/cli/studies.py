"""`vpsde converge`."""

import csv
import functools
from collections.abc import Callable
from pathlib import Path

import jax

import vpsde_jax as vp

from .._core.formatting import json_ready
from ..convergence._study import Study, describe
from . import output
from .output_files import require_safe_outputs, whole_file
from .parsing import files_read, parse_array, parse_counts, parse_schedule, parse_solver, split_list


def run_converge(
    schedule_text: str | None,
    solver_names: list[str],
    steps: str,
    x0: str | None,
    t: float | None,
    paths: int | None,
    seed: int,
    table: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    schedule, counts = parse_schedule(schedule_text), parse_counts(steps)
    solvers = [parse_solver(name) for name in split_list(",".join(solver_names)) or [""]]
    start = 1.0 if x0 is None else parse_array(x0, "--x0")
    require_safe_outputs({"--csv": table, "--plot": plot}, files_read([schedule_text], [x0]))
    axes = output.new_figure(plot, 3)
    measure: Callable[..., Study] = vp.convergence.exact
    if paths is not None:
        measure = functools.partial(vp.convergence.sampled, key=jax.random.key(seed), paths=paths)

    studies: list[Study] = []
    with output.progress_bar("Computing errors") as progress:

        def overall(done: int, total: int) -> None:
            progress(len(studies) * total + done, len(solvers) * total)

        for solver in solvers:
            studies.append(measure(schedule, solver, counts, x0=start, t=t, progress=overall))
    if table is not None:
        rows = json_ready([row for study in studies for row in study.rows()])
        with whole_file(table) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    if plot is not None:
        with output.progress_bar("Timing"):
            seconds = [
                vp.convergence.seconds(schedule, solver, sorted(counts), t=t) for solver in solvers
            ]
        vp.plot.convergence(studies, "strong", axes[0])
        vp.plot.convergence(studies, "weak", axes[1])
        vp.plot.cost(studies, seconds, "strong", axes[2])
        output.save_figure(axes, plot)
    data = {"schedule": repr(schedule), "studies": [study.to_dict() for study in studies]}
    output.show(describe(studies), data, as_json)
