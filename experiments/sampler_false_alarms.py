"""How often `verify.sampler` fails a correct stochastic sampler.

Usage: python experiments/sampler_false_alarms.py [SEEDS]
"""

import sys

import jax
import numpy as np

import vpsde_jax as vp

BETAS = np.linspace(1e-4, 0.02, 1000)
ALPHA_BAR = np.append(np.cumprod(1 - BETAS), 1)
STEPS, FALSE_ALARM = 20, 0.05


def ddpm(model, x, steps, random):
    ks = np.linspace(999, -1, steps + 1).round().astype(int)
    for k, j in zip(ks[:-1], ks[1:], strict=True):
        now, then = ALPHA_BAR[k], ALPHA_BAR[j]
        beta = 1 - now / then
        x = (x - beta / np.sqrt(1 - now) * model.noise(x, k)) / np.sqrt(1 - beta)
        x += np.sqrt(beta * (1 - then) / (1 - now)) * random.standard_normal(x.shape)
    return x


def euler_maruyama(model, x, steps, random):
    for t in np.linspace(1, 0, steps, endpoint=False):
        rate = (0.1 + 19.9 * t) / steps
        x = x + rate * (x / 2 + model.score(x, t)) + np.sqrt(rate) * random.standard_normal(x.shape)
    return x


def verdict(sample, schedule, seed):
    random = np.random.default_rng(seed)
    options = {"key": jax.random.key(seed), "steps": STEPS, "false_alarm": FALSE_ALARM}
    return vp.verify.sampler(lambda *run: sample(*run, random), schedule, **options).verdict


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    print("| Sampler | Seeds | Fail | Inconclusive |\n|---|---|---|---|")
    for sample, schedule in ((ddpm, vp.Discrete(BETAS)), (euler_maruyama, vp.Linear())):
        found = [verdict(sample, schedule, seed) for seed in range(seeds)]
        counts = f"{found.count('fail')} | {found.count('inconclusive')}"
        print(f"| {sample.__name__} | {seeds} | {counts} |", flush=True)
