"""Other ways to run the same simulation: Euler-Maruyama, one normal per step and coordinate.

Each takes β_max, so that it can be differentiated or mapped over, and saves `saves` evenly spaced
states on (0, 1]. Those on JAX return `(paths, saves, *x0.shape)`, like `simulate`.
"""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np


def beta(t, beta_max):
    return 0.1 + (beta_max - 0.1) * t


def plain_scan(key, x0, beta_max, *, paths, steps, saves, remat=False):
    """A hand-written scan over one flat state, padded to a round size: its fastest layout."""
    flat = jnp.tile(x0.ravel(), paths)
    padded = jnp.pad(flat, (0, -flat.size % 32 if flat.size > 1000 else 0))

    def step(x, k):
        rate = beta(k / steps, beta_max) / steps
        noise = jax.random.normal(jax.random.fold_in(key, k), x.shape, x.dtype)
        return x - rate / 2 * x + jnp.sqrt(rate) * noise, None

    def run_to_save(x, numbers):
        x, _ = jax.lax.scan(jax.checkpoint(step) if remat else step, x, numbers)
        return x, x

    numbers = jnp.arange(steps).reshape(saves, -1)
    _, states = jax.lax.scan(run_to_save, padded, numbers)
    return states[:, : flat.size].reshape(saves, paths, *x0.shape).swapaxes(0, 1)


def levels(t):
    """α and σ, in NumPy."""
    gamma = 0.05 * t + 4.975 * t**2
    return np.exp(-gamma), np.sqrt(-np.expm1(-2 * gamma))


def noised_batch(key, batch, t):
    gamma = (0.05 * t + 4.975 * t**2)[:, None, None, None]
    noise = jax.random.normal(key, batch.shape)
    return jnp.exp(-gamma) * batch + jnp.sqrt(-jnp.expm1(-2 * gamma)) * noise


def diffrax_solve(path, x0, beta_max, steps, saves, solver, adjoint):
    def diffusion(t, x, _):
        return lineax.DiagonalLinearOperator(jnp.full(x.shape, jnp.sqrt(beta(t, beta_max))))

    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, x, _: -beta(t, beta_max) / 2 * x),
        diffrax.ControlTerm(diffusion, path),
    )
    saveat = diffrax.SaveAt(ts=jnp.arange(1, saves + 1) / saves)
    return diffrax.diffeqsolve(
        terms, solver, 0.0, 1.0, 1 / steps, x0, saveat=saveat, max_steps=steps + 1, adjoint=adjoint
    ).ys


def levy_area(solver):
    needs_area = isinstance(solver, diffrax.AbstractSRK)
    return diffrax.SpaceTimeLevyArea if needs_area else diffrax.BrownianIncrement


def diffrax_tree(key, x0, beta_max, *, paths, steps, saves, solver=diffrax.Euler()):
    """diffrax as documented: vmap, with a VirtualBrownianTree for each path."""

    def one(key):
        path = diffrax.VirtualBrownianTree(0, 1, 0.5 / steps, x0.shape, key, levy_area(solver))
        adjoint = diffrax.RecursiveCheckpointAdjoint()
        return diffrax_solve(path, x0, beta_max, steps, saves, solver, adjoint)

    return jax.vmap(one)(jax.random.split(key, paths))


def diffrax_unsafe(key, x0, beta_max, *, paths, steps, saves, solver=diffrax.Euler()):
    """vmap, with an UnsafeBrownianPath for each path."""

    def one(key):
        path = diffrax.UnsafeBrownianPath(x0.shape, key, levy_area(solver))
        return diffrax_solve(path, x0, beta_max, steps, saves, solver, diffrax.ForwardMode())

    return jax.vmap(one)(jax.random.split(key, paths))


def diffrax_one_state(key, x0, beta_max, *, paths, steps, saves, solver=diffrax.Euler()):
    """All paths as one state, on one UnsafeBrownianPath."""
    flat = jnp.tile(x0.ravel(), paths)
    states = diffrax_unsafe(key, flat, beta_max, paths=1, steps=steps, saves=saves, solver=solver)
    return states.reshape(saves, paths, *x0.shape).swapaxes(0, 1)


def monte_carlo_study(key, counts, paths):
    """Euler's strong errors on plain diffrax, against a grid four times finer than the finest."""

    def final_states(steps):
        tolerance = 1 / (4 * counts[-1])
        path = diffrax.VirtualBrownianTree(0, 1, tolerance, (paths,), key)
        adjoint = diffrax.RecursiveCheckpointAdjoint()
        return diffrax_solve(path, jnp.ones(paths), 20.0, steps, 1, diffrax.Euler(), adjoint)

    reference = final_states(4 * counts[-1])
    return [jnp.sqrt(jnp.mean((final_states(steps) - reference) ** 2)) for steps in counts]


def reverse_scan(key, score, x, steps):
    """The reverse SDE from 1 to 0.001, for a score that takes one state.

    It carries a flat state, which is its fastest layout.
    """
    dt, shape = 0.999 / steps, x.shape

    def step(x, k):
        t = 1 - k * dt
        rate = beta(t, 20.0) * dt
        noise = jax.random.normal(jax.random.fold_in(key, k), x.shape)
        scores = jax.vmap(score, (0, None))(x.reshape(shape), t).ravel()
        return x + rate * (x / 2 + scores) + jnp.sqrt(rate) * noise, None

    return jax.lax.scan(step, x.ravel(), jnp.arange(steps))[0].reshape(shape)


def custom_sde(path, drift, diffusion, x, end, steps):
    """One Euler path of any SDE with diagonal noise."""

    def operator(t, x, _):
        return lineax.DiagonalLinearOperator(jnp.broadcast_to(diffusion(t, x), x.shape))

    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, x, _: drift(t, x)), diffrax.ControlTerm(operator, path)
    )
    return diffrax.diffeqsolve(
        terms, diffrax.Euler(), 0.0, end, end / steps, x, max_steps=steps + 1
    ).ys


def numpy_loop(x0, beta_max, *, paths, steps, saves):
    generator = np.random.Generator(np.random.SFC64(0))
    x = np.tile(x0.ravel(), paths)
    states, noise = [], np.empty_like(x)
    for k in range(steps):
        rate = beta(k / steps, beta_max) / steps
        generator.standard_normal(out=noise, dtype=x.dtype)
        noise *= rate**0.5
        x *= 1 - rate / 2
        x += noise
        if (k + 1) % (steps // saves) == 0:
            states.append(x.copy())
    return np.stack(states)


def torch_loop(x0, beta_max, *, paths, steps, saves, device):
    import torch

    x = torch.tensor(np.tile(x0.ravel(), paths), device=device)
    states, noise = [], torch.empty_like(x)
    for k in range(steps):
        rate = beta(k / steps, beta_max) / steps
        x.mul_(1 - rate / 2).add_(noise.normal_(), alpha=rate**0.5)
        if (k + 1) % (steps // saves) == 0:
            states.append(x.clone())
    return torch.stack(states)[-1, -1].item()


def torchsde_solve(x0, beta_max, *, paths, steps, saves, device):
    import torch
    import torchsde

    class Equation:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, x):
            return -beta(t, beta_max) / 2 * x

        def g(self, t, x):
            return beta(t, beta_max).sqrt().expand_as(x)

    x = torch.tensor(np.tile(x0.ravel(), (paths, 1)), device=device)
    ts = torch.linspace(0, 1, saves + 1, device=device)
    return torchsde.sdeint(Equation(), x, ts, method="euler", dt=1 / steps)[-1, -1, -1].item()
