"""The other public functions, and the commands."""

import subprocess
import sys
import tempfile
import timeit
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import vpsde_jax as vp

from . import peers
from .timing import KEY, fastest_jax, header, row, save_times, scaled, timed, warm

SCHEDULE = vp.Linear()


def compare(name, function, peer_name="", peer=None):
    jax.clear_caches()
    cold, mine = timed(function)
    row(name, 1e3 * cold, 1e3 * mine, peer_name, peer / mine if peer else "")


def forward(scale):
    """Laws, paths and studies, in milliseconds."""
    header("Call", "Cold", "Warm", "Peer", "Ratio")
    batch, ts = jax.random.normal(KEY, (scaled(256, scale), 3, 64, 64)), save_times(4)
    t = jnp.linspace(0.01, 1, len(batch))

    def noised(key, batch, t):
        return vp.marginal(SCHEDULE, batch, t).sample(key)

    formula = fastest_jax(peers.noised_batch, batch, t)
    compare(
        "`marginal(...).sample`, 256 images", partial(noised, KEY, batch, t), "formula", formula
    )
    compare("`marginal`, one time", partial(vp.marginal, SCHEDULE, 1.0, 0.5))
    compare("`time_grid`, Karras", partial(vp.time_grid, SCHEDULE, 50, "karras"))
    compare("`scheme_marginal`", partial(vp.scheme_marginal, SCHEDULE, 1.0, ts))
    one_path = partial(peers.diffrax_one_state, paths=1, steps=1000, saves=4)
    compare(
        "`solve_path`, one path",
        partial(vp.solve_path, SCHEDULE, 1.0, ts, key=KEY),
        "jitted diffrax",
        fastest_jax(one_path, jnp.ones(()), 20.0),
    )
    own = vp.FromBeta(lambda t: 0.1 + 19.9 * t)
    compare(
        "`simulate`, 300 paths of a `FromBeta`",
        partial(vp.simulate, own, 1.0, ts, key=KEY, paths=300),
    )
    compare(
        "`simulate` from 256 images, 20 steps",
        partial(vp.simulate, SCHEDULE, batch, [1.0], key=KEY, steps=20),
    )
    many = {"key": KEY, "paths": scaled(10**6, scale)}
    compare(
        "`estimate_moments`, 10⁶ paths",
        partial(vp.estimate_moments, SCHEDULE, 1.0, ts, **many),
        "`simulate`",
        warm(partial(vp.simulate, SCHEDULE, 1.0, ts, **many)),
    )
    # 5,000 paths give the strong error to 1%.
    counts, paths = [2**n for n in range(4, 13)], max(scaled(5000, scale), 10)
    compare(
        "`convergence.exact`, 16 to 4,096 steps",
        partial(vp.convergence.exact, SCHEDULE, diffrax.Euler(), counts),
        "Monte Carlo on diffrax",
        warm(jax.jit(partial(peers.monte_carlo_study, counts=counts, paths=paths)), KEY),
    )

    well = (lambda t, x: x - x**3, lambda t, x: 0.5 + 0.1 * x**2)
    x = jax.random.normal(KEY, (2 * scaled(5000, scale), 2))
    keys = jax.random.split(KEY, len(x))

    def on_grid(key, x):
        path = vp.GridBrownianPath(np.linspace(0, 1, 1001), x.shape, key)
        return peers.custom_sde(path, *well, x, 1.0, 1000)

    def on_tree(key, x):
        tree = diffrax.VirtualBrownianTree(0, 1, 1 / 2000, x.shape, key)
        return peers.custom_sde(tree, *well, x, 1.0, 1000)

    compare(
        "`GridBrownianPath`, double well, 10,000 × 2",
        partial(jax.jit(jax.vmap(on_grid)), keys, x),
        "`VirtualBrownianTree`",
        warm(jax.jit(jax.vmap(on_tree)), keys, x),
    )


def reverse(scale):
    """Reverse time on 10,000 points of a ring of 8 modes, and with a cheap score, in ms."""
    header("Call", "Cold", "Warm", "Peer", "Ratio", "Peer, cold")
    angles = np.arange(8) * np.pi / 4
    means, covariances = 2 * np.c_[np.cos(angles), np.sin(angles)], 0.04 * np.eye(2)
    ring = vp.Mixture(np.ones(8), means, np.tile(covariances, (8, 1, 1)))
    x = jax.random.normal(KEY, (2 * scaled(5000, scale), 2))

    def score(x, t):
        return ring.noised(SCHEDULE, t).score(x)

    def against_scan(name, score, x, steps):
        def scan(key, x):
            return peers.reverse_scan(key, score, x, steps)

        jax.clear_caches()
        peer_cold, _ = timed(jax.jit(scan), KEY, x)
        peer = fastest_jax(scan, x)
        jax.clear_caches()
        options = {"key": KEY, "steps": steps}
        cold, mine = timed(partial(vp.reverse.sample, SCHEDULE, score, x, 1.0, 0.001, **options))
        row(name, 1e3 * cold, 1e3 * mine, "scan", peer / mine, 1e3 * peer_cold)

    against_scan("`reverse.sample`, 1000 steps", score, x, 1000)
    many = jax.random.normal(KEY, (2 * scaled(50_000, scale),))
    against_scan("`reverse.sample`, score -x, 100,000 × 200", lambda x, t: -x, many, 200)
    compare("`reverse.flow`", partial(vp.reverse.flow, SCHEDULE, score, x, 1.0, 0.001))
    compare("`reverse.log_prob`", partial(vp.reverse.log_prob, SCHEDULE, score, x))

    data = jax.random.normal(KEY, (scaled(10_000, scale), 3072))
    finite, noisy = vp.Mixture(np.ones(len(data)), data, 0.0), jax.random.normal(KEY, (64, 3072))

    @jax.jit
    def softmax(data, x, t):
        alpha, sigma = SCHEDULE.alpha(t), SCHEDULE.sigma(t)
        logits = (x @ data.T - alpha / 2 * jnp.sum(data**2, axis=1)) * alpha / sigma**2
        return jax.nn.softmax(logits) @ data

    denoise = jax.jit(lambda mixture, x, t: mixture.predict_x0(SCHEDULE, x, t))
    compare(
        "A `Mixture`'s x₀ for 64 images, from 10,000",
        partial(denoise, finite, noisy, 0.5),
        "softmax",
        warm(softmax, data, noisy, 0.5),
    )


def verdicts(scale):
    """Verdicts on code that is right, in milliseconds."""
    header("Call", "Cold", "Warm")

    def report(name, function):
        jax.clear_caches()
        row(name, *(1e3 * seconds for seconds in timed(function)))

    report("`verify.moments`", partial(vp.verify.moments, SCHEDULE, key=KEY))
    ts = save_times(4)
    for shape, paths in (((2,), 65_536), ((32, 32, 3), 500)):
        x0 = np.ones(shape)
        samples = np.asarray(vp.simulate(SCHEDULE, x0, ts, key=KEY, paths=paths, solver=vp.Exact()))
        report(
            f"`verify.samples`, {paths:,} × 4 × {shape}",
            partial(vp.verify.samples, samples, SCHEDULE, x0, ts, trajectories=True),
        )

    def mixed(x0, noise, t):
        alpha, sigma = (level.reshape(-1, *[1] * (x0.ndim - 1)) for level in peers.levels(t))
        return alpha * x0 + sigma * noise

    def velocity(x0, noise, t):
        return mixed(noise, -x0, t)

    report("`verify.noising`", partial(vp.verify.noising, mixed, SCHEDULE))
    quantities = {"given": ("x0", "noise"), "returns": "velocity"}
    report("`verify.formula`", partial(vp.verify.formula, velocity, SCHEDULE, **quantities))

    def loss(network, x0):
        t, noise = np.random.uniform(0.001, 1, len(x0)), np.random.normal(size=x0.shape)
        return np.mean((network(mixed(x0, noise, t), t) - noise) ** 2)

    report("`verify.loss`", partial(vp.verify.loss, loss, SCHEDULE, predicts="noise"))
    report("`verify.sampler`, DDIM", partial(vp.verify.sampler, vp.samplers.ddim, SCHEDULE))
    counts = [8, 16, 32, 64]
    report(
        "`convergence.sampler`, DDIM",
        partial(vp.convergence.sampler, vp.samplers.ddim, SCHEDULE, counts),
    )


def commands(scale):
    """Whole processes, in seconds: the best of three."""
    header("Command", "Seconds")
    lines = ["--help", "verify", "simulate --force", "check paths.npz", "converge", "schedule"]
    runs = {'python -c "import diffrax"': ["-c", "import diffrax"]}
    runs |= {f"vpsde {line}": ["-m", "vpsde_jax", *line.split()] for line in lines}
    with tempfile.TemporaryDirectory() as folder:
        for name, words in runs.items():
            run = partial(
                subprocess.run,
                [sys.executable, *words],
                cwd=folder,
                check=True,
                capture_output=True,
            )
            row(f"`{name}`", min(timeit.repeat(run, number=1, repeat=3)))
