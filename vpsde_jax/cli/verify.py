"""`vpsde verify`."""

import vpsde_jax as vp

from . import options as o
from . import output, statuses
from .output_files import require_safe_outputs


def verify(
    schedule: o.Schedule = None,
    x0: o.X0 = None,
    ts: o.Times = None,
    paths: o.Paths = None,
    steps: o.Steps = 1000,
    spacing: o.Spacing = "uniform",
    solver: o.Solver = "euler",
    seed: o.Seed = 0,
    tolerance: o.Tolerance = 0.05,
    false_alarm: o.FalseAlarm = 1e-6,
    float64: o.Float64 = False,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Simulate the SDE and judge its moments against the closed form."""
    from .simulation import Simulation, precision

    run = Simulation.parse(schedule, x0, ts, paths, steps, spacing, solver, seed)
    require_safe_outputs({"--plot": plot}, run.files)
    axes = output.new_figure(plot, 2)
    with precision(float64), output.progress_bar("Simulating") as progress:
        report = vp.verify.moments(
            run.schedule,
            run.x0,
            run.ts,
            **run.options,
            tolerance=tolerance,
            false_alarm=false_alarm,
            progress=progress,
        )
    if plot is not None:
        with precision(float64):
            run.draw(axes, plot)
    typed = run.typed_settings | ({"source": run.source} if run.source else {})
    statuses.finish(report, as_json, **typed)
