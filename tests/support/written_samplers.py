"""Samplers as people write them, in NumPy. Each takes the name of a bug to plant."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from scipy import integrate

import vpsde_jax as vp

BETAS = np.linspace(1e-4, 0.02, 1000)
SD_BETAS = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
TABLE, SD = vp.Discrete(BETAS), vp.Discrete(SD_BETAS)


def products(betas):
    """ᾱ, with 1 at index -1."""
    return np.append(np.cumprod(1 - betas), 1)


def trailing(steps):
    return np.linspace(999, -1, steps + 1).round().astype(int)


def leading(steps):
    return np.append(np.arange(steps)[::-1] * (1000 // steps), -1)


def karras(steps, low=0.002, high=80.0):
    return np.append(np.linspace(high ** (1 / 7), low ** (1 / 7), steps) ** 7, 0)


def normal(random, x):
    return random.standard_normal(x.shape, np.float32)


def ddim(bug=None, eta=0.0, betas=BETAS, spacing=trailing, clip=None, last=1.0, seed=0):
    table = products(betas)
    table[-1] = last

    def sample(model, x, steps):
        random, ks = np.random.default_rng(seed), spacing(steps)
        if bug == "stops 20 early":
            ks = np.linspace(999, 19, steps + 1).round().astype(int)
        if isinstance(bug, int):
            ks = np.linspace(bug, -1, steps + 1).round().astype(int)
        if bug == "last step skipped":
            ks = ks[:-1]
        if bug == "not respaced":
            ks = np.arange(steps)[::-1].tolist() + [-1]
        for k, j in zip(ks[:-1], ks[1:], strict=True):
            if bug == "fixed stride":
                j = max(k - 1000 // steps, -1)
            told = {"k - 1": k - 1, "k + 1": k + 1, "k + 1, clamped": min(k + 1, 999)}
            told |= {"k - 5": max(k - 5, 0), "k + 5": min(k + 5, 999), "k - 10": max(k - 10, 0)}
            told |= {"next time": max(j, 0), "time for index": (k + 1) / 1000}
            predict = model.velocity if bug == "v for noise" else model.noise
            now, then = table[k], table[j]
            eps = predict(x, told.get(bug, k)) * (-1 if bug == "sign" else 1)
            divisor = table[k - 1] if bug == "one coefficient off by one" else now
            x0 = (x - (1 - now) ** 0.5 * eps) / divisor**0.5
            if clip:
                x0 = x0.clip(-clip, clip)
                eps = (x - now**0.5 * x0) / (1 - now) ** 0.5
            variance = eta**2 * (1 - then) / (1 - now) * (1 - now / then)
            direction = 1 - then - (0 if bug == "direction ignores eta" else variance)
            direction = direction**2 if bug == "no root" else max(direction, 0)
            x = then**0.5 * x0 + direction**0.5 * eps
            if bug == "grows by 0.06/n²":
                x = x * (1 + 0.06 / steps**2)
            if bug == "grows by 3% unless n divides 1000" and 1000 % steps:
                x = x * 1.03
            if eta:
                x = x + variance**0.5 * normal(random, x)
        return x

    return sample


def ddpm(bug=None, large=False, spacing=trailing, clip=False, seed=0, betas=BETAS):
    table = products(betas)

    def sample(model, x, steps):
        random, ks = np.random.default_rng(seed), spacing(steps)
        for i, (k, j) in enumerate(zip(ks[:-1], ks[1:], strict=True)):
            j = {"steps to k - 1": k - 1, "fixed stride": max(k - 1000 // steps, -1)}.get(bug, j)
            now, then = table[k], table[j]
            beta = BETAS[k] if bug == "betas not respaced" else 1 - now / then
            x0 = (x - (1 - now) ** 0.5 * model.noise(x, k - (bug == "k - 1"))) / now**0.5
            x0 = x0.clip(-1, 1) if clip else x0
            signal = now if bug == "the wrong product in the mean" else then
            x = (signal**0.5 * beta * x0 + (1 - beta) ** 0.5 * (1 - then) * x) / (1 - now)
            variance = beta if large else beta * (1 - then) / (1 - now)
            if bug == "noise after the last step" and j < 0:
                variance = beta
            elif j < 0:
                continue
            if bug == "ratio inverted":
                variance = beta * (1 - now) / (1 - then)
            if bug == "variance of the next step":
                after = table[ks[i + 2]]
                variance = (1 - then / after) * (1 - after) / (1 - then)
            z = {
                "one noise for all coordinates": lambda x: normal(random, x[:, :1]),
                "one noise for all paths": lambda x: normal(random, x[:1]),
                "one noise for all steps": lambda x: normal(np.random.default_rng(seed), x),
                "uniform noise": lambda x: random.random(x.shape),
                "2% more noise": lambda x: 1.02 * normal(random, x),
                "no noise": lambda x: 0,
            }.get(bug, lambda x: normal(random, x))(x)
            x = x + (variance if bug == "variance for std" else variance**0.5) * z
        return x

    return sample


def dpm_multistep(bug=None, order=2, noisy=False, rounded=False, seed=0):
    """DPM-Solver++(2M) and its SDE form. `rounded` takes Karras levels at the nearest indices."""
    table = products(SD_BETAS)
    all_levels = np.sqrt(1 / table - 1)

    def sample(model, x, steps):
        random, ks = np.random.default_rng(seed), trailing(steps)
        levels = all_levels[ks]
        if rounded:
            levels = karras(steps, all_levels[0], all_levels[999])
            ks = np.interp(np.log(levels[:-1]), np.log(all_levels[:-1]), np.arange(1000)).round()
        alphas, old, last = 1 / np.hypot(1, levels), None, None
        for i in range(steps):
            y = x / alphas[i]
            x0 = y - levels[i] * model.noise(x, ks[i])
            if levels[i + 1] == 0:
                return x0
            h, blend = np.log(levels[i] / levels[i + 1]), x0
            if old is not None and order == 2:
                ratio = last / h if bug == "ratio inverted" else h / last
                weight = {"sign": -0.5, "no half": 1}.get(bug, 0.5) * ratio
                blend = x0 + weight * (x0 if bug == "weights do not sum to 1" else x0 - old)
            keep = np.exp(-h * (1 + noisy))
            y = keep * y + (1 - keep) * blend
            if noisy:
                spread = -np.expm1(-h if bug == "half the variance" else -2 * h)
                y = y + levels[i + (bug != "noise of the old σ")] * spread**0.5 * normal(random, x)
            x, last = alphas[i + 1] * y, h
            old = x0 if old is None or bug != "history never updated" else old
        return x

    return sample


def plms(bug=None):
    table = products(SD_BETAS)
    weights = [[1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], np.array([55, -59, 37, -9]) / 24]

    def step(x, eps, k, j):
        x0 = (x - (1 - table[k]) ** 0.5 * eps) / table[k] ** 0.5
        return table[j] ** 0.5 * x0 + (1 - table[j]) ** 0.5 * eps

    def sample(model, x, steps):
        ks, history = trailing(steps), []
        if bug == "fixed stride":
            ks = np.append(np.linspace(999, 0, steps).round().astype(int), -1)
        for k, j in zip(ks[:-1], ks[1:], strict=True):
            j = max(k - 1000 // steps, -1) if bug == "fixed stride" else j
            history = [model.noise(x, k), *history[:3]]
            ordered = history[::-1] if bug == "history reversed" else history
            eps = sum(w * e for w, e in zip(weights[len(history) - 1], ordered, strict=True))
            if bug == "a wrong weight" and len(history) == 4:
                eps = eps + history[2] / 24
            if bug == "a warm-up at the old time" and len(history) == 1:
                eps = (eps + model.noise(step(x, eps, k, j), k)) / 2
            x = step(x, eps, k, j)
        return x

    return sample


def edm(bug=None, heun=True, churn=0.0, high=80.0, low=0.002, seed=0):
    """Algorithm 2 of Karras, Aittala, Aila and Laine (2022)."""

    def sample(model, x, steps):
        random, sigmas = np.random.default_rng(seed), karras(steps, low, high)
        if bug == "scales the start":
            x *= sigmas[0]
        for now, then in zip(sigmas[:-1], sigmas[1:], strict=True):
            raised = now * (1 + min(churn / steps, 2**0.5 - 1))
            if churn:
                size = raised - now if bug == "churn adds stds" else (raised**2 - now**2) ** 0.5
                x = x + 1.003 * size * normal(random, x)
            told = {"churn not told": now, "next sigma": then, "sigma squared": now**2}
            slope = (x - model.denoise(x, told.get(bug, raised))) / raised
            guess = x + (then - (now if bug == "steps from before churn" else raised)) * slope
            if heun and then > 0:
                divisor = raised if bug == "second slope over the old sigma" else then
                second = (guess - model.denoise(guess, then)) / divisor
                weight = 1 if bug == "second slope only" else 0.5
                guess = x + (then - raised) * ((1 - weight) * slope + weight * second)
            x = guess
        return x

    return sample


def ancestral(bug=None, two_step=False, seed=0):
    """k-diffusion's ancestral step, with or without a second-order term from the last one."""

    def sample(model, x, steps):
        random, sigmas, old = np.random.default_rng(seed), karras(steps), None
        unit_start = x / sigmas[0]
        for now, then in zip(sigmas[:-1], sigmas[1:], strict=True):
            x0 = model.denoise(x, now)
            if then == 0:
                return x0
            down = then**2 / now
            up, h, blend = (then**2 - down**2) ** 0.5, np.log(now / down), x0
            if two_step and old is not None:
                last = np.log(old[1] / (now if bug == "measures to the renoised level" else old[2]))
                blend = x0 + (x0 - old[0]) * (np.expm1(-h) + h) / (last * -np.expm1(-h))
            target = then if bug == "steps to the next sigma" else down
            x = blend + (x - blend) * (target / now)
            z = unit_start if bug == "first draw is the start" and not old else normal(random, x)
            x = x + (then if bug == "noise of the next sigma" else up) * z
            old = x0, now, down
        return x

    return sample


def flow(bug=None, shift=3.0, heun=False):
    def sample(model, x, steps):
        even = np.linspace(1, 0, steps + 1)
        if bug == "low end shifted twice":
            even = np.append(np.linspace(1, shift / (999 + shift), steps), 0)
        ts = shift * even / (1 + (shift - 1) * even)
        for i in range(steps):
            told = {"unshifted time": even[i], "time reversed": 1 - ts[i], "index": 1000 * ts[i]}
            h = -1 / steps if bug == "unshifted step" else ts[i + 1] - ts[i]
            slope = model.velocity(x, told.get(bug, ts[i])) * (-1 if bug == "sign" else 1)
            if heun:
                slope = (slope + model.velocity(x + h * slope, ts[i + 1])) / 2
            x = x + h * slope
        return x

    return sample


def linear_rates(t):
    beta = 0.1 + 19.9 * t
    return beta, beta


def ve_rates(t):
    return 0.0, 2 * np.log(5000) * (0.01 * 5000**t) ** 2


def sub_vp_rates(t):
    return 0.1 + 19.9 * t, (0.1 + 19.9 * t) * -np.expm1(-0.2 * t - 19.9 * t**2)


def euler(score=1.0, noise=1.0, drift=1.0, rates=linear_rates, snr=0.0, end=1e-3, extra=0, seed=0):
    """Euler-Maruyama with score_sde's corrector. score=0.5 and noise=0 is Euler on the flow."""

    def sample(model, x, steps):
        random, h = np.random.default_rng(seed), (1 - end) / steps
        for t in 1 - h * np.arange(steps + extra):
            if snr:
                gradient, z = model.score(x, t), normal(random, x)
                norms = [np.linalg.norm(each, axis=1).mean() for each in (z, gradient)]
                size = 2 * (snr * norms[0] / norms[1]) ** 2
                x = x + size * gradient + noise * (2 * size) ** 0.5 * z
            beta, g2 = rates(t)
            x = x + float(h * drift * beta / 2) * x + float(h * score * g2) * model.score(x, t)
            if noise:
                x += float(noise * (h * g2) ** 0.5) * normal(random, x)
        return x

    return sample


def heun_on_the_flow(bug=None):
    def sample(model, x, steps):
        def slope(x, t):
            return linear_rates(t)[0] / 2 * (x + model.score(x, t))

        ts = np.linspace(1, 0, steps + 1)[: -1 if bug == "last step skipped" else None]
        for now, then in zip(ts[:-1], ts[1:], strict=True):
            first = slope(x, now)
            guess = x if bug == "old state" else x + first / steps
            second = slope(guess, now if bug == "old time" else then)
            x = x + (first + second) / (2 * steps)
        return x

    return sample


def inversion(bug=None):
    table = products(SD_BETAS)

    def sample(model, x, steps):
        ks = trailing(steps)[::-1]
        for i, (k, j) in enumerate(zip(ks[:-1], ks[1:], strict=True)):
            eps = model.noise(x, i if bug == "loop counter" else j)
            k = max(j - 1000 // steps, -1) if bug == "fixed stride" else k
            if bug == "index error":
                k = ks[i + (steps in (4, 20, 50)) * 2]
            if bug == "levels swapped":
                k, j = j, k
            x0 = (x - (1 - table[k]) ** 0.5 * eps) / table[k] ** 0.5
            x = table[j] ** 0.5 * x0 + (1 - table[j]) ** 0.5 * eps
        return x

    return sample


def dpm_solver(order, end=1e-3, denoises=False):
    """Algorithms 1 and 2 of Lu et al. (2022) on `Linear()`, evenly spaced in λ = log(α/σ).

    Its coefficients are Python floats, so it keeps the type of its states.
    """

    def alpha(lam):
        return (1 + math.exp(-2 * lam)) ** -0.5

    def sigma(lam):
        return (1 + math.exp(2 * lam)) ** -0.5

    def lam_at(t):
        return -math.log(math.expm1(0.1 * t + 9.95 * t**2)) / 2

    def time_at(lam):
        return (math.sqrt(0.01 + 39.8 * math.log1p(math.exp(-2 * lam))) - 0.1) / 19.9

    def step(noise, x, lam, h):
        def ddim_by(share):
            to = lam + share * h
            return alpha(to) / alpha(lam) * x - sigma(to) * math.expm1(share * h) * first

        def correction(share):
            return sigma(lam + share * h) * (math.expm1(share * h) / (share * h) - 1)

        first = noise(x, time_at(lam))
        if order == 1:
            return ddim_by(1)
        if order == 2:
            middle = noise(ddim_by(1 / 2), time_at(lam + h / 2))
            return ddim_by(1) - sigma(lam + h) * math.expm1(h) * (middle - first)
        second = noise(ddim_by(1 / 3), time_at(lam + h / 3))
        guess = ddim_by(2 / 3) - 2 * correction(2 / 3) * (second - first)
        return ddim_by(1) - 1.5 * correction(1) * (noise(guess, time_at(lam + 2 * h / 3)) - first)

    def sample(model, x, steps):
        h = (lam_at(end) - lam_at(1)) / steps
        for i in range(steps):
            x = step(model.noise, x, lam_at(1) + i * h, h)
        return model.x0(x, end) if denoises else x

    return sample


def dpm_2(bug=None, ancestral=False, seed=0):
    """DPM-Solver-2 in σ. As in k-diffusion, its ancestral form steps lower, then adds noise."""

    def sample(model, x, steps):
        random, sigmas = np.random.default_rng(seed), np.float32(karras(steps))
        for now, then in zip(sigmas[:-1], sigmas[1:], strict=True):
            slope, down = (x - model.denoise(x, now)) / now, then**2 / now if ancestral else then
            if then > 0:
                middle = np.sqrt(now * down)
                guess = x + (middle - now) * slope
                told = {"told the old σ": now, "told the arithmetic mean": (now + down) / 2}
                slope = (guess - model.denoise(guess, told.get(bug, middle))) / middle
            x = x + (down - now) * slope
            if ancestral:
                x = x + np.sqrt(then**2 - down**2) * normal(random, x)
        return x

    return sample


def heun_with_noise(bug=None, noise=1.0, seed=0):
    """Heun's method on the reverse SDE. With "noise first" it is a splitting, as in SiT."""

    def sample(model, x, steps):
        def drift(x, t):
            return linear_rates(t)[0] * (x / 2 + model.score(x, t))

        random, ts = np.random.default_rng(seed), np.linspace(1, 1e-3, steps + 1)
        for now, then in zip(ts[:-1], ts[1:], strict=True):
            h = now - then
            size = noise * (linear_rates(now - h / 2)[0] * h) ** 0.5
            dw = size * normal(random, x)
            if bug == "noise first":
                x, dw = x + dw, 0
            first = drift(x, now)
            stage = size * normal(random, x) if bug == "independent stages" else dw
            x = x + h * (first + drift(x + h * first + stage, then)) / 2 + dw
        return x

    return sample


def flow_sde(bug=None, seed=0):
    """Euler-Maruyama on a flow with g² = t, and a last step of 0.04 without noise, as in SiT."""

    def sample(model, x, steps):
        random, ts = np.random.default_rng(seed), np.append(np.linspace(1, 0.04, steps), 0)
        for now, then in zip(ts[:-1], ts[1:], strict=True):
            g2 = 2 * now / max(1 - now, 1e-6) if bug == "floor" else now
            v = model.velocity(x, now)
            x = x + (now - then) * (-v - g2 / 2 * (x + (1 - now) * v) / now)
            z = normal(random, x) * (normal(random, x) if bug == "random coefficient" else 1)
            x = x + (g2 * (now - then)) ** 0.5 * z * (then > 0)
        return x

    return sample


def score_sde(form, exploding=False, seed=0):
    """Its "reverse diffusion" and "ancestral" predictors, with its times, and no last denoising."""

    def sample(model, x, steps):
        random = np.random.default_rng(seed)
        betas, sigmas = np.linspace(0.1, 20, steps) / steps, np.geomspace(0.01, 50, steps)
        added = np.diff(sigmas**2, prepend=0) if exploding else betas
        ts = np.linspace(1, 1e-5 if exploding else 1e-3, steps)
        for t, b in zip(ts, added[::-1], strict=True):
            if form == "euler":
                b = linear_rates(t)[0] / steps
            kept = 1 if exploding else np.sqrt(1 - b)
            pull = b * model.score(x, t)
            x = {
                "euler": x + b / 2 * x + pull,
                "reverse diffusion": (2 - kept) * x + pull,
                "ancestral": (x + pull) / kept,
            }[form] + b**0.5 * normal(random, x)
        return x

    return sample


def exponential_euler(model, x, steps):
    """A right method of order 1 that nobody uses: the drift is exact, and the score is held."""
    for t in np.linspace(1, 0, steps + 1)[:-1]:
        growth = np.expm1(linear_rates(t)[0] / (2 * steps))
        x = x + growth * (x + model.score(x, t))
    return x


def adaptive(bug=None, tolerance=1e-4):
    """Runge-Kutta in σ that steps past its end and interpolates, as torchdiffeq's does."""

    def sample(model, x, steps):
        def slope(sigma, flat):
            y = flat.reshape(x.shape)
            return ((y - model.denoise(y, sigma)) / sigma * (1.1 if bug else 1)).ravel()

        solver = integrate.RK45(slope, 80, x.ravel(), -1, rtol=tolerance, atol=tolerance)
        while solver.t > 0.002:
            solver.step()
        return solver.dense_output()(0.002).reshape(x.shape)

    return sample


def dpm_adaptive(model, x, steps):
    """DPM-Solver-2 inside DPM-Solver-3, with the loose tolerances that k-diffusion gives them."""

    def noise(x, u):
        return (x - model.denoise(x, math.exp(-u))) * math.exp(u)

    u, end, h, last = -math.log(80), -math.log(0.002), 0.05, x
    while u < end - 1e-5:
        h = min(h, end - u)
        first = noise(x, u)
        ddim = [x - math.exp(-u - r * h) * math.expm1(r * h) * first for r in (1 / 3, 2 / 3, 1)]
        bend = [math.exp(-u - r * h) * (math.expm1(r * h) / (r * h) - 1) for r in (2 / 3, 1)]
        second = noise(ddim[0], u + h / 3) - first
        third = noise(ddim[1] - 2 * bend[0] * second, u + 2 * h / 3) - first
        low = ddim[2] - 1.5 * math.exp(-u - h) * math.expm1(h) * second
        high = ddim[2] - 1.5 * bend[1] * third
        scale = np.maximum(0.0078, 0.05 * np.maximum(abs(low), abs(last)))
        factor = 1 + math.atan((np.mean(((low - high) / scale) ** 2) + 1e-16) ** (-1 / 6) - 1)
        if factor >= 0.81:
            x, last, u = high, low, u + h
        h *= factor
    return x


def through(network, sample):
    """The sampler, with `network(predict, x, t)` between it and each of the model's methods."""

    class Wrapped:
        def __init__(self, model):
            for name in ("noise", "x0", "velocity", "score", "denoise"):
                setattr(self, name, functools.partial(network, getattr(model, name)))

    return lambda model, x, steps: sample(Wrapped(model), x, steps)


def rounding_to(dtype):
    def network(predict, x, t):
        return predict(x.astype(dtype).astype("f4"), t).astype(dtype).astype("f4")

    return network


NETWORKS = {
    "micro-batches": lambda f, x, t: np.concatenate([f(y, t) for y in np.array_split(x, 3)]),
    "a doubled batch": lambda f, x, t: f(np.tile(x, (2, 1)), t).reshape(2, *x.shape).mean(axis=0),
    "an interleaved batch": lambda f, x, t: f(x.repeat(3, axis=0), t)[1::3],
    "guidance in two calls": lambda f, x, t: 3 * f(x, t) - 2 * f(x, t),
    "float16": rounding_to(np.float16),
    "bfloat16": rounding_to(jnp.bfloat16),
}
