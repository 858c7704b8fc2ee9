"""Which grid is best for which solver and process, forwards and in reverse."""

import diffrax
from error_against_calls import SAMPLERS
from matplotlib import pyplot

import vpsde_jax as vp

SCHEDULES = [vp.Linear(), vp.Cosine(), vp.EDM()]
SOLVERS = {"Euler": diffrax.Euler(), "Heun": diffrax.Heun(), "ShARK": diffrax.ShARK()}
MARKERS = {"uniform": "o", "quadratic": "s", "log-snr": "^", "karras": "D"}
STEPS, CALLS = 64, 32


def forward_error(schedule, name, spacing):
    grids = [vp.time_grid(schedule, count, spacing) for count in (STEPS // 2, STEPS)]
    return vp.convergence.exact(schedule, SOLVERS[name], grids).strong_error[-1]


def reverse_error(schedule, name, spacing):
    sample, calls_per_step = SAMPLERS[name]
    steps = CALLS // calls_per_step
    grids = [vp.time_grid(schedule, count, spacing) for count in (steps // 2, steps)]
    return vp.convergence.sampler(sample, schedule, grids).strong_error[-1]


def panel(ax, error, schedule, names, spacings):
    for place, spacing in enumerate(spacings):
        places = [column + 0.14 * (place - 1.5) for column in range(len(names))]
        errors = [error(schedule, name, spacing) for name in names]
        ax.semilogy(places, errors, MARKERS[spacing], label=spacing)
    ax.set_xticks(range(len(names)), names)
    ax.grid(axis="y", color="0.9")


def draw(small):
    figure, axes = pyplot.subplots(2, 3, figsize=(11, 6.5), layout="constrained")
    shown = slice(1 if small else None)
    for schedule, (above, below) in zip(SCHEDULES[shown], axes.T, strict=False):
        name, end = type(schedule).__name__, vp.time_grid(schedule, 1)[-1]
        panel(above, forward_error, schedule, list(SOLVERS)[shown], list(MARKERS)[shown])
        panel(below, reverse_error, schedule, list(SAMPLERS)[shown], list(MARKERS)[shown])
        above.set_title(f"{name}(), forwards from t = 0 to {end:g}", fontsize="medium")
        below.set_title(f"{name}(), in reverse from t = {end:g} to 0", fontsize="medium")
    axes[0, 0].set_ylabel(f"strong error at {STEPS} steps")
    axes[1, 0].set_ylabel(f"error in σ at about {CALLS} model calls")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return list(axes.flat)
