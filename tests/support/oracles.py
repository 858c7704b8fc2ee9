"""Expected values that owe nothing to the package: mpmath, and recursions written by hand."""

import mpmath as mp
import numpy as np

mp.mp.dps = 40

DDPM_BETAS = np.linspace(1e-4, 0.02, 1000)
SD_BETAS = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2


def _cosine(t, s=mp.mpf("0.008")):  # noqa: B008
    return mp.cos(mp.pi / 2 * (t + s) / (1 + s)) ** 2


def _sigmoid(t):
    return mp.sigmoid(3) - mp.sigmoid(-3 + 6 * t)


def _scaled(t):
    return (mp.sqrt("0.85") * (1 - t) + mp.sqrt(12) * t) ** 2


GAMMAS = {
    "Linear": lambda t: (t / 10 + mp.mpf("9.95") * t**2) / 2,
    "ScaledLinear": lambda t: mp.quad(_scaled, [0, t]) / 2,
    "Cosine": lambda t: -mp.log(_cosine(t) / _cosine(0)) / 2,
    "Sigmoid": lambda t: -mp.log(_sigmoid(t) / _sigmoid(0)) / 2,
}


def closed_form(name, t):
    t = mp.mpf(float(t))
    gamma = GAMMAS[name](t)
    variance = -mp.expm1(-2 * gamma)
    values = {
        "beta": 2 * mp.diff(GAMMAS[name], t),
        "gamma": gamma,
        "alpha": mp.exp(-gamma),
        "alpha_bar": mp.exp(-2 * gamma),
        "variance": variance,
        "log_snr": -2 * gamma - mp.log(variance),
        "integrating_factor": mp.exp(gamma),
    }
    return {quantity: float(value) for quantity, value in values.items()}


def beta(t):
    return 0.1 + 19.9 * t


def gamma(t):
    return 0.05 * t + 4.975 * t**2


def euler(t0, t1):
    """The step's factors on x and on the Brownian increment."""
    return 1 - beta(t0) * (t1 - t0) / 2, beta(t0) ** 0.5


def heun(t0, t1):
    a0, a1 = (-beta(t) * (t1 - t0) / 2 for t in (t0, t1))
    return 1 + (a0 + a1 * (1 + a0)) / 2, (beta(t0) ** 0.5 * (1 + a1) + beta(t1) ** 0.5) / 2


def scheme_law(step, grid):
    """The mean from x0 = 1 and the variance at every node."""
    mean, variance, laws = mp.mpf(1), mp.mpf(0), [(1.0, 0.0)]
    for t0, t1 in zip(map(mp.mpf, grid[:-1]), map(mp.mpf, grid[1:]), strict=True):
        factor, noise = step(t0, t1)
        mean, variance = factor * mean, factor**2 * variance + noise**2 * (t1 - t0)
        laws.append((float(mean), float(variance)))
    return np.array(laws).T


def euler_strong_error(beta, gamma, steps, breaks=()):
    """The Itô isometry, integrated by mpmath, from x0 = 1 to t = 1."""
    squared, survival = mp.mpf(0), mp.mpf(1)
    for k in reversed(range(steps)):
        t0, t1 = mp.mpf(k) / steps, mp.mpf(k + 1) / steps
        rate = beta(t0 + mp.mpf("1e-30"))

        def gap(s, weight=survival * mp.sqrt(rate)):  # noqa: B008
            return (mp.exp(gamma(s) - gamma(1)) * mp.sqrt(beta(s)) - weight) ** 2

        squared += mp.quad(gap, [t0, *(b for b in breaks if t0 < b < t1), t1])
        survival *= 1 - rate / steps / 2
    return float(mp.sqrt(squared + (survival - mp.exp(-gamma(1))) ** 2))


def strong_error(step, grid):
    """The same for Linear(0.1, 20), and any of the steps above on any grid."""
    squared, survival = mp.mpf(0), mp.mpf(1)
    for t0, t1 in reversed(list(zip(map(mp.mpf, grid[:-1]), map(mp.mpf, grid[1:]), strict=True))):
        factor, noise = step(t0, t1)

        def gap(s, weight=survival * noise):
            return (mp.exp(gamma(s) - gamma(grid[-1])) * mp.sqrt(beta(s)) - weight) ** 2

        squared += mp.quad(gap, [t0, t1])
        survival *= factor
    return float(mp.sqrt(squared + (survival - mp.exp(-gamma(grid[-1]))) ** 2))


def exact_paths(rng, paths, x0, ts, noise=None):
    """Trajectories of Linear(0.1, 20) by its transitions, in NumPy."""
    noise = rng.standard_normal((paths, len(ts), *np.shape(x0))) if noise is None else noise
    x, states = np.asarray(x0, float), []
    for j, decay in enumerate(np.diff(gamma(np.asarray(ts)), prepend=0)):
        x = np.exp(-decay) * x + np.sqrt(-np.expm1(-2 * decay)) * noise[:, j]
        states.append(x)
    return np.stack(states, axis=1)
