"""Euler-Maruyama against the closed form."""

import jax
import numpy as np

import vpsde_jax as vp


def draw(small):
    schedule, x0, ts = vp.Linear(), 2.0, np.linspace(0, 1, 251)
    samples = vp.simulate(schedule, x0, ts, key=jax.random.key(0), paths=100 if small else 65_536)
    axes = vp.plot.subplots(2)
    vp.plot.paths(samples, schedule, x0, ts, axes[0])
    vp.plot.moments(samples, schedule, x0, ts, axes[1])
    return axes
