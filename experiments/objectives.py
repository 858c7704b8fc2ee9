"""What four usual training losses weigh, over the log-SNR."""

import numpy as np

import vpsde_jax as vp

BETAS = np.linspace(1e-4, 0.02, 1000)
RANDOM, ALPHA_BAR = np.random.default_rng(0), np.cumprod(1 - BETAS)


def ddpm(most_snr):
    def loss(network, x0):
        t, noise = RANDOM.integers(1000, size=(len(x0), 1)), RANDOM.normal(size=x0.shape)
        a = ALPHA_BAR[t]
        output = network(a**0.5 * x0 + (1 - a) ** 0.5 * noise, t)
        return np.minimum(1, most_snr * (1 - a) / a) * (output - noise) ** 2

    return loss


def edm(denoiser, x0):
    sigma = RANDOM.lognormal(-1.2, 1.2, size=(len(x0), 1))
    return (sigma**-2 + 4) * (denoiser(x0 + sigma * RANDOM.normal(size=x0.shape), sigma) - x0) ** 2


def flow(network, x0):
    t, noise = RANDOM.random((len(x0), 1)), RANDOM.normal(size=x0.shape)
    return (network((1 - t) * x0 + t * noise, t) - (noise - x0)) ** 2


def draw(small):
    losses = {
        "DDPM": (ddpm(np.inf), vp.Discrete(BETAS), "noise"),
        "DDPM with min-SNR": (ddpm(5), vp.Discrete(BETAS), "noise"),
        "EDM": (edm, vp.EDM(), "x0"),
        "flow matching": (flow, vp.RectifiedFlow(), "velocity"),
    }
    reports = {
        name: vp.verify.loss(loss, schedule, predicts=predicts, shape=(8,))
        for name, (loss, schedule, predicts) in losses.items()
    }
    return [vp.plot.loss(reports)]
