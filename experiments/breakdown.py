"""Where convergence breaks: near an infinite β, and from β(0) = 0."""

import dataclasses

import diffrax

import vpsde_jax as vp


def draw(small):
    steps = [2**n for n in range(4, 7 if small else 15)]

    def study(label, schedule, solver, t):
        return dataclasses.replace(vp.convergence.exact(schedule, solver, steps, t=t), solver=label)

    cosine = [
        study(f"to t = {t}", vp.Cosine(), diffrax.Euler(), t) for t in (0.9, 0.99, 0.999, 0.9999)
    ]
    start = [study(f"β(0) = {low}", vp.Linear(low, 20), diffrax.ShARK(), 0.1) for low in (0, 0.1)]
    axes = vp.plot.subplots(2)
    vp.plot.convergence(cosine, ax=axes[0]).set_title("Euler on Cosine")
    vp.plot.convergence(start, ax=axes[1]).set_title("ShARK on Linear, to t = 0.1")
    return axes
