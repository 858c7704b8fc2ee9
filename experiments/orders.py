"""The strong and weak orders of diffrax's solvers on this SDE."""

import diffrax

import vpsde_jax as vp

NAMES = "Euler EulerHeun ItoMilstein Heun Midpoint Ralston SEA ShARK GeneralShARK SRA1 SlowRK SPaRK"


def draw(small):
    solvers = [getattr(diffrax, name)() for name in NAMES.split()[: 1 if small else None]]
    studies = [
        vp.convergence.exact(vp.Linear(), solver, [2**n for n in range(4, 13)])
        for solver in solvers
    ]
    axes = vp.plot.subplots(2)
    axes[0].figure.set_size_inches(12, 7)
    return [
        vp.plot.convergence(studies, kind, ax)
        for kind, ax in zip(("strong", "weak"), axes, strict=True)
    ]
