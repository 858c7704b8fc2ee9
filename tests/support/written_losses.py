"""Training losses in the manner of well-known code bases. Each takes the name of a bug to plant."""

import numpy as np

ALPHA_BAR = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000, dtype="f4"))


def column(values, like):
    return values.reshape(-1, *[1] * (like.ndim - 1))


def each_mean(errors):
    return errors.reshape(len(errors), -1).mean(axis=1)


def normal(rng, like):
    return rng.standard_normal(like.shape, np.float32)


def table_loss(rng, predicts="noise", weight=None, bug="", penalty=np.square, table=ALPHA_BAR):
    """As diffusers' training scripts do. `weight` multiplies the network's own error."""

    def loss(network, x0):
        t = rng.integers(1000 - (bug == "last index"), size=len(x0))
        t = t // 10 if bug == "few timesteps" else t
        t = np.full_like(t, t[0]) if bug == "one time" else t
        a = column(table[t - 1 if bug == "wraps" else t], x0)
        noise = rng.random(x0.shape, np.float32) if bug == "uniform noise" else normal(rng, x0)
        noise = rng.laplace(size=x0.shape) / 2**0.5 if bug == "Laplace" else noise
        noise = np.broadcast_to(noise[0], x0.shape) if bug == "shared noise" else noise
        alpha, sigma = np.sqrt(a), (1 - a if bug == "no root" else np.sqrt(1 - a))
        xt = alpha * x0 + sigma * noise
        noise = normal(rng, x0) if bug == "drawn again" else noise
        velocity = sigma * noise - alpha * x0 if bug == "swapped" else alpha * noise - sigma * x0
        velocity = alpha * noise - sigma * xt if bug == "from xt" else velocity
        target = {"noise": noise, "x0": x0, "velocity": velocity, "score": -noise / sigma}[predicts]
        target = target.clip(-1, 1) if bug == "clipped" else target
        target = np.where(column(t, x0) == 999, x0, target) if bug == "last target" else target
        told = {"shuffled": rng.permutation(t), "from one": t + 1, "scaled": t / 1000}.get(bug, t)
        output = network(xt, told)
        errors = each_mean(penalty((xt if bug == "ignores" else output) - target))
        errors = each_mean(output - target) ** 2 if bug == "mean first" else errors
        weights = np.ones(len(t)) if weight is None else weight(table[t] / (1 - table[t]))
        weights = weights * (rng.random(len(t)) < 0.7) if bug == "drops some" else weights
        if bug == "largest":
            return errors.max()
        if bug == "broadcast":
            weights = weights[:, None]
        second = {"regulariser": np.mean(output**2), "plus L1": np.mean(abs(output - target))}
        return np.mean(weights * errors) + 0.1 * second.get(bug, 0)

    return loss


def edm_loss(rng, sigma_data=0.5, bug=""):
    """As EDM's code does: the network is the denoiser, and the result is not reduced."""

    def loss(denoiser, x0):
        mean, std = (1.2, -1.2) if bug == "swapped" else (-1.2, 1.2)
        sigma = np.exp(mean + std * column(normal(rng, each_mean(x0)), x0))
        below = sigma + sigma_data if bug == "sum" else sigma * sigma_data
        xt = x0 + normal(rng, x0) * (sigma**2 if bug == "variance" else sigma)
        output = denoiser(xt, np.log(sigma) / 4 if bug == "c_noise" else sigma)
        return (sigma**2 + sigma_data**2) / below**2 * (output - x0) ** 2

    return loss


def score_loss(rng, likelihood=False, bug=""):
    """As score_sde does, on its VP SDE, with half a sum over coordinates."""

    def loss(score, x0):
        t = rng.random(len(x0), np.float32) * (1 - 1e-5) + 1e-5
        log_alpha = column(-0.25 * t**2 * 19.9 - 0.05 * t, x0)
        noise, std = normal(rng, x0), np.sqrt(1 - np.exp(2 * log_alpha))
        output = score(np.exp(log_alpha) * x0 + std * noise, t)
        noise = -noise if bug == "sign" else noise
        if likelihood:
            return np.sum((output + noise / std) ** 2 * column(0.1 + 19.9 * t, x0)) / 2
        return np.sum((output * std + noise) ** 2) / (2 * len(x0))

    return loss


def flow_loss(rng, predicts="velocity", bug=""):
    """As SiT and Stable Diffusion 3 do, with time 0 at the data."""

    def loss(network, x0):
        t = rng.random(len(x0), np.float32)
        draws = rng.standard_normal(len(x0), np.float32)
        t = {"grid": np.round(t, 1), "normal": draws, "logit-normal": 1 / (1 + np.exp(-draws))}.get(
            bug, t
        )
        noise, share = normal(rng, x0), column(t, x0)
        target = {"velocity": noise - x0, "noise": noise, "x0": x0}[predicts]
        told = {
            "reversed": 1 - t,
            "unshifted": t / (3 - 2 * t),
            "twice": t / 1000,
            "timesteps": 1000 * t,
            "truncated": np.floor(1000 * t) / 1000,
        }
        output = network((1 - share) * x0 + share * noise, told.get(bug, t))
        return each_mean((output - (-target if bug == "sign" else target)) ** 2)

    return loss
