"""Sampling a mixture from its exact score, and DDIM's error with a fixed stride."""

import jax
import numpy as np

import vpsde_jax as vp

BETAS = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2


def ddim(fixed_stride):
    alpha_bar = np.append(np.cumprod(1 - BETAS), 1)

    def sample(model, x, steps):
        ks = np.round(np.linspace(1000, 0, steps + 1)).astype(int) - 1
        for k, next_k in zip(ks[:-1], ks[1:], strict=True):
            a, b = alpha_bar[k], alpha_bar[max(k - 1000 // steps, -1) if fixed_stride else next_k]
            noise = model.noise(x, k)
            x0 = (x - (1 - a) ** 0.5 * noise) / a**0.5
            x = b**0.5 * x0 + (1 - b) ** 0.5 * noise
        return x

    return sample


def draw(small):
    schedule, (start_key, noise_key) = vp.Linear(), jax.random.split(jax.random.key(0))
    data = vp.Mixture([0.3, 0.7], [[-1.5], [1.0]], [[[0.1]], [[0.2]]])
    x = data.noised(schedule, 1.0).sample(start_key, 100 if small else 50_000)
    x = vp.reverse.sample(
        schedule, lambda x, t: data.predict_score(schedule, x, t), x, 1.0, 0.0, key=noise_key
    )
    density, errors = axes = vp.plot.subplots(2)
    line = np.linspace(-3, 3, 300)[:, None]
    density.hist(np.ravel(x), 80, density=True, color="0.8", label="reverse.sample")
    density.plot(line, np.exp(data.log_prob(line)), label="the data")
    density.set(xlabel="x", ylabel="density")
    density.set_title(f"{schedule}, to t = 0", fontsize="medium")
    vp.plot.legend(density)

    steps = [50, 100, 125, 143, 167, 200, 201, 250, 251, 300, 333, 334, 400, 500][
        : 2 if small else None
    ]
    table = vp.Discrete(BETAS)
    for label, fixed in (("DDIM, fixed stride", True), ("DDIM, to the next timestep", False)):
        report = vp.verify.sampler(ddim(fixed), table, key=start_key, steps=steps)
        errors.semilogy(
            steps,
            [row["mean_error"] for row in report.rows],
            "x" if fixed else "o-",
            fillstyle="none",
            label=label,
        )
    errors.set(xlabel="steps", ylabel="distance from the exact flow, in σ")
    errors.set_title(f"{table}, to t = 0", fontsize="medium")
    vp.plot.legend(errors)
    return axes
