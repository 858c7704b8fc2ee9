"""What the process is named for: data of unit variance keeps it, and becomes N(0, 1)."""

import jax
import numpy as np
from scipy import stats

import vpsde_jax as vp


def draw(small):
    rng, rows = np.random.default_rng(0), 100 if small else 131_072
    data = rng.choice([-1.0, 1.0], rows, p=[0.35, 0.65]) + 0.2 * rng.standard_normal(rows)
    data = (data - data.mean()) / data.std()
    schedule, ts = vp.Linear(), np.linspace(0, 1, 21)
    samples = np.asarray(vp.simulate(schedule, data, ts, key=jax.random.key(0)))

    density, moments = axes = vp.plot.subplots(2)
    x = np.linspace(-3.5, 3.5, 101)
    for index in (0, 2, 4, 20):
        density.hist(
            samples[:, index], x, density=True, histtype="step", label=f"t = {ts[index]:g}"
        )
    density.plot(x, stats.norm.pdf(x), "k:", label="N(0, 1)")
    density.set(xlabel="x", ylabel="density")
    density.set_title("The data becomes N(0, 1)", fontsize="medium")
    vp.plot.legend(density)
    moments.set_title("Its variance stays 1")
    vp.plot.moments(samples, schedule, data, ts, moments)
    return axes
