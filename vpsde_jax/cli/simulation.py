"""The commands that run a solver: `verify`, `simulate` and `converge`."""

import csv
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vpsde_jax as vp

from .._core.formatting import json_ready
from .._core.inputs import MAX_PATHS, as_count, float_dtype
from .._core.memory import require_host_memory
from .._kernel.simulate import prepare, run_plan
from .._stepping.scheme import DEFAULT_ACCURACY, DEFAULT_STEPS
from .._stepping.solvers import name_of
from ..convergence._study import Study, describe
from ..verify._moments import DEFAULT_X0, default_euler_is_within
from ..verify._report import run_settings
from . import parsing
from .number_files import read_numbers
from .options import DEFAULT_PATHS, DEFAULT_SOLVERS, Converge, Run, Simulate, Verify
from .output import prepare_outputs, progress_bar, result_of, save_figure, whole_file
from .process import Result
from .stored_run import write_run

# Limits on the work of a figure's own run.
_PLOTTED_PATHS, _PLOTTED_TIMES = 65_536, 251
# Beside its output, the kernel holds the means and copies of the path that it is stepping.
_WORKING_PATHS = 4


def verify(options: Verify) -> Result:
    run, axes = _Simulation(options), prepare_outputs(options, panels=2)
    standard: dict[str, Any] = {"tolerance": options.tolerance, "false_alarm": options.false_alarm}
    with _precision(options), progress_bar("Simulating") as progress:
        report = vp.verify.moments(**run.arguments(), **standard, progress=progress)
        if options.plot:
            run.draw(axes, options.plot)
    # A table's repr cannot rebuild it, so the settings also hold the schedule as it was typed.
    return result_of(report, **run.settings, source=options.schedule)


def simulate(options: Simulate) -> Result:
    run, path = _Simulation(options), options.output
    if options.data:
        if (options.x0, options.paths) != (None, None):
            raise ValueError("--data sets the starts and their count. Leave out --x0 and --paths.")
        run.start_from_rows_of(parsing.as_path(options.data))
    axes = prepare_outputs(options, panels=2)
    if path.exists() and not options.force:
        raise ValueError(f"{path} exists. Pass --force to replace it, or choose another --output.")
    with _precision(options), progress_bar("Simulating"):
        run.require_room_for_paths()
        chosen = (options.steps, run.spacing, options.solver) != (None, "uniform", None)
        # The library's default looks at the std alone, but `check` will judge the mean too.
        if not (chosen or default_euler_is_within(run.schedule, run.x0, run.ts, DEFAULT_ACCURACY)):
            run.solver = vp.Exact()
        samples = np.asarray(vp.simulate(**run.arguments()))
        settings = run_settings(**run.settings, solver=name_of(run.solver))
        with whole_file(path) as partial:
            write_run(partial, run.schedule, settings, samples=samples, ts=run.ts, x0=run.x0)
        shape, dtype = samples.shape, samples.dtype.name
        del samples  # The figure's own run needs the room.
        if options.plot:
            run.draw(axes, options.plot)
    text = f"Wrote {dtype} samples, (paths, times, ...) = {shape}, to {path}."
    summary = {"output": str(path), "shape": shape, "dtype": dtype, "ts": run.ts}
    return Result(text, json_ready(summary | settings))


def converge(options: Converge) -> Result:
    schedule, t = parsing.parse_schedule(options.schedule), options.t
    counts, spacing = parsing.parse_counts(options.steps), parsing.parse_spacing(options.spacing)
    ts = None if t is None else [t]
    grids = [parsing.spaced_steps(schedule, count, spacing, ts) for count in sorted(counts)]
    names = parsing.split_list(",".join(options.solvers or [DEFAULT_SOLVERS]))
    solvers = [parsing.parse_solver(name) for name in names or [""]]  # No name is a wrong name.
    x0 = np.array(1.0) if options.x0 is None else parsing.parse_array(options.x0, "--x0")
    axes = prepare_outputs(options, panels=2)

    measure: Callable[..., Study] = vp.convergence.exact
    errors = "Exact errors"
    if options.paths is not None:
        key = jax.random.key(options.seed)
        measure = functools.partial(vp.convergence.sampled, key=key, paths=options.paths)
        errors = f"Errors of {options.paths:,} paths with 99.9% intervals,"
    studies: list[Study] = []
    with progress_bar("Computing errors") as progress:

        def overall(done: int, total: int) -> None:
            progress(len(studies) * total + done, len(solvers) * total)

        for solver in solvers:
            studies.append(measure(schedule, solver, grids, x0=x0, t=t, progress=overall))

    if options.csv:
        rows = json_ready([row for study in studies for row in study.rows()])
        with whole_file(options.csv) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    if options.plot:
        vp.plot.convergence(studies, "strong", axes[0])
        vp.plot.convergence(studies, "weak", axes[1])
        # A study knows its schedule and its end time, but not these options.
        start = f"an x₀ of shape {x0.shape}" if x0.ndim else f"x₀ = {x0:g}"
        axes[0].figure.suptitle(f"{errors} on a {spacing} grid from {start}", fontsize="medium")
        save_figure(axes, options.plot)
    data = {"schedule": repr(schedule), "studies": [study.to_dict() for study in studies]}
    return Result(describe(studies), data)


def _precision(options: Run) -> AbstractContextManager[Any]:
    """`--float64` turns float64 on, and its absence leaves JAX's own setting."""
    return jax.enable_x64(options.float64 or jax.config.values["jax_enable_x64"])


class _Simulation:
    """The options that `verify` and `simulate` share, parsed and with their defaults."""

    def __init__(self, options: Run):
        x0, ts, solver = options.x0, options.ts, options.solver
        self.schedule = parsing.parse_schedule(options.schedule)
        self.x0 = np.array(DEFAULT_X0 if x0 is None else parsing.parse_array(x0, "--x0"), float)
        self.ts = vp.default_times(self.schedule) if ts is None else parsing.parse_times(ts)
        self.paths = DEFAULT_PATHS if options.paths is None else options.paths
        self.from_rows = False  # Whether x0 has a row for each path.
        steps = DEFAULT_STEPS if options.steps is None else options.steps
        self.spacing = parsing.parse_spacing(options.spacing)
        self.grid = parsing.spaced_steps(self.schedule, steps, self.spacing, self.ts)
        self.solver = parsing.parse_solver("euler" if solver is None else solver)
        self.seed = options.seed
        self.settings = {"seed": self.seed, "steps": steps, "spacing": self.spacing}

    def start_from_rows_of(self, path: Path) -> None:
        data = read_numbers(path)
        if not data.ndim or not data.size:
            raise ValueError(f"{path} has shape {data.shape}. --data needs one start in each row.")
        self.x0, self.paths, self.from_rows = data.astype(float), len(data), True

    def arguments(self) -> dict[str, Any]:
        """For `vp.simulate` or `vp.verify.moments`."""
        return {
            "schedule": self.schedule,
            "x0": self.x0,
            "ts": self.ts,
            "key": jax.random.key(self.seed),
            "paths": None if self.from_rows else self.paths,
            "steps": self.grid,
            "solver": self.solver,
        }

    def require_room_for_paths(self) -> None:
        """The paths are written from the host's memory, whichever device makes them."""
        paths = as_count(self.paths, "paths", MAX_PATHS)
        state, copies, fewer = self.x0, 1, "--paths"
        if self.from_rows:
            # The noise is made first, and each row's mean is added to it in a second array.
            state, copies, fewer = self.x0[0], 2, "rows"
        path_bytes = self.ts.size * state.size * float_dtype(self.x0).itemsize
        require_host_memory(
            f"Keeping {paths:,} paths of shape {(self.ts.size, *state.shape)}",
            (copies * paths + _WORKING_PATHS) * path_bytes,
            f"Use fewer {fewer} or --ts, or `vpsde verify`, which keeps no paths.",
        )

    def draw(self, axes: list[Any], path: Path) -> None:
        """Plot a smaller run of the first coordinate that is saved at many times."""
        ts, paths, rows = self._plotted_times(), min(self.paths, _PLOTTED_PATHS), self.from_rows
        x0 = self.x0[:paths].reshape(paths, -1)[:, 0] if rows else self.x0.flat[0]
        # Unlike vp.simulate, this also runs steps that are unstable, which a figure should show.
        plan = prepare(
            self.schedule, x0, ts, self.grid, self.solver, from_rows=rows, stable_only=False
        )
        samples = run_plan(plan, jax.random.key(self.seed), paths)
        vp.plot.paths(samples, self.schedule, x0, ts, axes[0])
        vp.plot.moments(samples, self.schedule, x0, ts, axes[1])
        save_figure(axes, path)

    def _plotted_times(self) -> np.ndarray:
        """Evenly spread, and on the grid, since a save between its times would split a step."""
        if isinstance(self.grid, int):
            nodes = np.unique(np.linspace(0, self.grid, _PLOTTED_TIMES).round())
            return nodes / self.grid * self.ts[-1]
        even = np.linspace(0, self.grid[-1], _PLOTTED_TIMES)
        return np.unique(self.grid[np.searchsorted(self.grid, even)])
