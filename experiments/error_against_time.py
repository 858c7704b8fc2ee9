"""Which solver reaches which error soonest."""

import diffrax

import vpsde_jax as vp


def draw(small):
    schedule = vp.Linear()
    solvers = [diffrax.Euler(), diffrax.Heun(), diffrax.ShARK(), diffrax.SRA1()][
        : 1 if small else None
    ]
    steps = [16, 64, 256, 1024, 4096][: 2 if small else None]
    studies = [vp.convergence.exact(schedule, solver, steps) for solver in solvers]
    seconds = [vp.convergence.seconds(schedule, solver, steps) for solver in solvers]
    axes = vp.plot.subplots(2)
    return [
        vp.plot.cost(studies, seconds, kind, ax)
        for kind, ax in zip(("strong", "weak"), axes, strict=True)
    ]
