"""Which sampler is the most accurate for a given number of model calls."""

from flow_samplers import SAMPLERS

import vpsde_jax as vp

CALLS = [6, 8, 12, 16, 24, 32, 64, 128, 256]
# Each process, with its usual grid and the time at which its samplers usually stop.
SETTINGS = [(vp.Linear(), "log-snr", 0.001), (vp.EDM(), "karras", 0.002)]


def draw(small):
    axes = vp.plot.subplots(2)
    for ax, (schedule, spacing, end) in zip(axes, SETTINGS[: 1 if small else None], strict=False):
        for (name, (sample, calls_per_step)), marker in zip(SAMPLERS.items(), "os^", strict=True):
            counts = [calls // calls_per_step for calls in CALLS[-3 if small else 0 :]]
            grids = [vp.time_grid(schedule, count, spacing, t_min=end) for count in counts]
            study = vp.convergence.sampler(sample, schedule, grids)
            label = f"{name}: order {study.strong}"
            ax.loglog(study.evaluations, study.strong_error, marker=marker, label=label)
        span = f"t = {schedule.t_max:g} to {study.t:.2g}"
        ax.set_title(f"{type(schedule).__name__}(), {spacing} grid, {span}", fontsize="medium")
        ax.set(xlabel="calls of the model", ylabel="distance from the exact flow, in σ")
        ax.set_xticks(CALLS, map(str, CALLS))
        ax.set_xticks([], minor=True)
        ax.legend(loc="lower left", fontsize="small")
    return axes
