"""Where convergence breaks: near an infinite β, and from β(0) = 0."""

import diffrax

import vpsde_jax as vp


def draw(small):
    steps = [2**n for n in range(4, 7 if small else 15)]
    cosine = [
        vp.convergence.exact(vp.Cosine(), diffrax.Euler(), steps, t=t)
        for t in (0.9, 0.99, 0.999, 0.9999)
    ]
    start = {
        f"β(0) = {low}": vp.convergence.exact(vp.Linear(low, 20), diffrax.ShARK(), steps, t=0.1)
        for low in (0, 0.1)
    }
    axes = vp.plot.subplots(2)
    vp.plot.convergence(cosine, ax=axes[0])
    vp.plot.convergence(start, ax=axes[1])
    axes[1].set_title("ShARK on Linear(β(0), 20), to t = 0.1", fontsize="medium")
    return axes
