"""The commands that look at what exists: `check`, `audit` and `schedule`.

They seldom need a solver, so whatever imports diffrax, which is slow to load, is imported lazily.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vpsde_jax as vp

from .._core.files import SampleFile
from .._core.formatting import format_table, json_ready
from . import parsing
from .options import DEFAULT_SCHEDULE, Audit, Check, Schedule
from .output import prepare_outputs, progress_bar, result_of, save_figure
from .process import Result
from .stored_run import StoredRun, read_run
lazy from .._stepping.scheme import DEFAULT_STEPS
lazy from ..verify._moments import default_euler_is_within
lazy from ..verify._schedulers.pipeline import load_scheduler

# The times that `schedule` prints by default, as shares of the whole span.
_FRACTIONS = (0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
# A schedule's methods, and the headings of their columns.
_SYMBOLS = {
    "beta": "β",
    "gamma": "γ",
    "alpha": "α",
    "alpha_bar": "ᾱ",
    "sigma": "σ",
    "log_snr": "log-SNR",
    "diffusion": "g",
}
_VP_PANELS = ("beta", "alpha_bar", "log_snr")
_OTHER_PANELS = ("alpha_bar", "sigma", "diffusion", "log_snr")
_GAP_TIMES = 1000  # Two continuous schedules are compared at as many times as DDPM's table has.
_NO_GAP = "No gap is given: it is defined only between variance-preserving schedules."


def check(options: Check) -> Result:
    file = SampleFile(options.file)
    ts = np.atleast_1d(_given_or_stored(options.ts, "ts", file))
    x0 = _given_or_stored(options.x0, "x0", file)
    if x0.size == 1:
        x0 = np.broadcast_to(x0.item(), file.shape[2:])
    stored = read_run(file)
    if options.schedule is not None:
        process = parsing.parse_schedule(options.schedule)
    else:
        process = stored.schedule if stored else parsing.parse_schedule(DEFAULT_SCHEDULE)

    # Any one of these asks for a scheme's law in place of the closed form.
    steps, spacing, solver = options.steps, options.spacing, options.solver
    if stored and (steps, spacing, solver) != (None, None, None):
        steps = stored.steps if steps is None else steps
        spacing, solver = spacing or stored.spacing, solver or stored.solver
    grid, typed = None, {}
    if steps is not None:
        spacing = parsing.parse_spacing(spacing or "uniform")
        grid = parsing.spaced_steps(process, steps, spacing, ts)
        typed = {"steps": steps, "spacing": spacing}
    elif spacing is not None:
        raise ValueError("--spacing places a scheme's steps. Pass their number, with --steps.")

    def judge(grid: int | np.ndarray | None) -> vp.Report:
        with progress_bar("Reading") as progress:
            return vp.verify.samples(
                file,
                process,
                x0,
                ts,
                trajectories=options.trajectories or stored is not None,
                solver=None if solver is None else parsing.parse_solver(solver),
                steps=grid,
                tolerance=options.tolerance,
                false_alarm=options.false_alarm,
                progress=progress,
            )

    report = judge(grid)
    as_stored = (options.schedule, options.ts, steps) == (None, None, None)
    # Samples cannot show that a bias is just within the tolerance, but the scheme's law can.
    if not report.passed and as_stored and stored and _is_accurate(stored, x0, ts, options):
        report = judge(stored.steps)
    return result_of(report, **typed)


def _given_or_stored(text: str | None, name: str, file: SampleFile) -> np.ndarray:
    values = file.extra(name) if text is None else parsing.parse_array(text, f"--{name}")
    if values is None:
        raise ValueError(f"{file.path} does not hold the {name} of its samples. Pass --{name}.")
    return values


def _is_accurate(run: StoredRun, x0: np.ndarray, ts: np.ndarray, options: Check) -> bool:
    """Whether the run took the default Euler steps, and their exact bias is within tolerance."""
    is_default = (run.solver, run.steps, run.spacing) == ("Euler", DEFAULT_STEPS, "uniform")
    return is_default and default_euler_is_within(run.schedule, x0, ts, options.tolerance)


def audit(options: Audit) -> Result:
    counts = None if options.steps is None else parsing.parse_counts(options.steps)
    axes = prepare_outputs(options, panels=1)
    try:
        report = vp.verify.scheduler(load_scheduler(parsing.as_path(options.source)), steps=counts)
    except ImportError as error:
        raise ValueError(str(error)) from None
    if options.plot:
        vp.plot.trace(report, axes[0])
        save_figure(axes, options.plot)
    return result_of(report)


def schedule(options: Schedule) -> Result:
    names = [name for name in (options.schedule, options.compare) if name is not None]
    parts: list[str] = []
    data: dict[str, Any] = {"schedules": []}
    with jax.enable_x64(True):
        schedules = [parsing.parse_schedule(name) for name in names]
        preserve_variance = all(each.preserves_variance for each in schedules)
        quantities: Any = _VP_PANELS if preserve_variance else _OTHER_PANELS
        axes = prepare_outputs(options, panels=len(quantities))
        end = min(float(each.t_max) for each in schedules)
        ts = end * np.array(_FRACTIONS) if options.ts is None else parsing.parse_times(options.ts)
        for each in schedules:
            values = np.column_stack([ts, _columns(each, each.checked_times(ts, "t", float))])
            table = format_table(_rows(["t", *_SYMBOLS.values()], values))
            parts.append(f"{each}\n{table}")
            rows = _rows(["t", *_SYMBOLS], values)
            data["schedules"].append({"schedule": repr(each), "rows": rows})
        if options.compare is not None:
            gap = _gap(schedules) if preserve_variance else None
            parts.append(_NO_GAP if gap is None else str(gap))
            data["gap"] = None if gap is None else dataclasses.asdict(gap)
        if options.plot:
            # A file is labelled without its folder, unless that is all that tells the two apart.
            short = [Path(name).name or name for name in names]
            labels = short if len(set(short)) == len(names) else names
            for quantity, ax in zip(quantities, axes, strict=True):
                vp.plot.schedules(dict(zip(labels, schedules, strict=True)), quantity, ax)
            save_figure(axes, options.plot)
    return Result("\n\n".join(parts), json_ready(data))


# One program compiles several times as fast as one for each column.
@jax.jit
def _columns(schedule: vp.Schedule, t: jax.Array) -> jax.Array:
    return jax.numpy.stack([getattr(schedule, name)(t) for name in _SYMBOLS], axis=1)


def _rows(headings: list[str], values: np.ndarray) -> list[dict[str, float]]:
    return [dict(zip(headings, row, strict=True)) for row in values.tolist()]


def _gap(schedules: list[vp.Schedule]) -> "vp.ddpm.Gap":
    """Compare at the times of a table, if either is one."""
    table, other = sorted(schedules, key=lambda each: not isinstance(each, vp.Discrete))
    if not isinstance(table, vp.Discrete):
        if table.t_max != other.t_max:
            raise ValueError(f"{table} and {other} end at different times. Give both one t_max.")
        table = vp.ddpm.discretize(table, _GAP_TIMES)
    return vp.ddpm.gap(table, other)
