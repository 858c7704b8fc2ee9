"""Which sampler is the most accurate for a given number of model calls."""

import vpsde_jax as vp

# Each sampler, with its calls of the model in one step.
SAMPLERS = {
    "DDIM": (vp.samplers.ddim, 1),
    "DPM-Solver++(2M)": (vp.samplers.dpmpp_2m, 1),
    "Heun": (vp.samplers.heun, 2),
}
CALLS = [6, 8, 12, 16, 24, 32, 64, 128, 256]
# Each process, with its usual grid and the time at which its samplers usually stop.
SETTINGS = [(vp.Linear(), "log-snr", 0.001), (vp.EDM(), "karras", 0.002)]


def draw(small):
    axes = vp.plot.subplots(2)
    for ax, (schedule, spacing, end) in zip(axes, SETTINGS[: 1 if small else None], strict=False):
        studies = {}
        for name, (sample, calls_per_step) in SAMPLERS.items():
            counts = [calls // calls_per_step for calls in CALLS[-3 if small else 0 :]]
            grids = [vp.time_grid(schedule, count, spacing, t_min=end) for count in counts]
            studies[name] = vp.convergence.sampler(sample, schedule, grids)
        ax.set_title(f"On a {spacing} grid")
        vp.plot.convergence(studies, ax=ax)
    return axes
