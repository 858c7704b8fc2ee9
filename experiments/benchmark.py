"""Time vpsde_jax beside its peers, and print the tables that docs/performance.md quotes.

Usage: python experiments/benchmark.py [SECTION ...] [--scale FRACTION]
"""

import argparse
import importlib.util
import platform
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import peers

import vpsde_jax as vp

SCHEDULE = vp.Linear()
KEY = jax.random.key(0)
PEER_KEYS = {name: jax.random.key(0, impl=name) for name in ("philox2x32", "threefry2x32", "rbg")}
ON_CPU = jax.default_backend() == "cpu"
# The option that `simulate` sets for itself when it is not under the caller's jit.
WIDE = {"xla_cpu_prefer_vector_width": 512}
SECTIONS = {}


def section(function):
    SECTIONS[function.__name__] = function
    return function


def timed(function, *args):
    """Seconds for the first call, and the fewest for any later one."""
    seconds = []
    while len(seconds) < 2 or (sum(seconds[1:]) < 0.5 and len(seconds) < 40):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:])


def warm(function, *args):
    return timed(function, *args)[1]


def fastest_jax(function, *args):
    """The best time of `function(key, *args)`, over key types and vector widths."""
    return min(
        warm(jax.jit(function, compiler_options=options), PEER_KEYS[name], *args)
        for name in PEER_KEYS
        if name != "rbg" or not ON_CPU
        for options in ((None, WIDE) if ON_CPU else (None,))
    )


def row(*cells):
    print(
        "| "
        + " | ".join(f"{float(f'{c:.3g}'):,g}" if isinstance(c, float) else str(c) for c in cells)
        + " |",
        flush=True,
    )


def header(*names):
    row(*names)
    print("|" + "---|" * len(names))


def scaled(paths, scale):
    return max(1, round(paths * scale))


def save_times(saves):
    return np.arange(1, saves + 1) / saves


def ours(key, x0, beta_max=20.0, *, saves=4, **options):
    return vp.simulate(vp.Linear(0.1, beta_max), x0, save_times(saves), key=key, **options)


def one_by_one(key, x0, *, paths, steps, saves):
    def solve(key):
        return vp.solve_path(SCHEDULE, x0, save_times(saves), key=key, steps=steps)

    return jax.vmap(solve)(jax.random.split(key, paths))


@section
def headline(scale):
    """Nanoseconds per coordinate-step: float32, 1000 Euler steps, 4 saves, 100,000 coordinates."""
    philox, default = PEER_KEYS["philox2x32"], KEY
    wide = partial(jax.jit, compiler_options=WIDE)
    # Each way: its function, its key, how to compile it, and the share of the paths that it runs.
    plain, slow = (None, lambda f: f), 0.1 if ON_CPU else 1
    ways = {
        "`simulate`": (ours, default, lambda f: f, 1),
        "`simulate` under `jax.jit`": (ours, default, jax.jit, 1),
        "vmapped `solve_path`": (one_by_one, default, jax.jit, 1),
        "vmapped `solve_path`, 512-bit": (one_by_one, default, wide, 1),
        "scan, `philox2x32` key": (peers.plain_scan, philox, jax.jit, 1),
        "scan, `philox2x32` key, 512-bit": (
            peers.plain_scan,
            philox,
            wide,
            1,
        ),
        "scan, default key": (peers.plain_scan, default, jax.jit, 1),
        "scan, default key, 512-bit": (peers.plain_scan, default, wide, 1),
        "scan, `rbg` key": (peers.plain_scan, PEER_KEYS["rbg"], jax.jit, 1),
        "diffrax, one state, `UnsafeBrownianPath`": (peers.diffrax_one_state, philox, jax.jit, 1),
        "diffrax, vmap, `UnsafeBrownianPath`": (peers.diffrax_unsafe, default, jax.jit, slow),
        "diffrax, vmap, `VirtualBrownianTree`": (peers.diffrax_tree, default, jax.jit, slow),
    }
    if ON_CPU:
        ways["NumPy, SFC64"] = (peers.numpy_loop, *plain, 1)
    else:
        ways = {name: way for name, way in ways.items() if way[2] is not wide}
    for name, package, function, share in (
        ("torch loop", "torch", peers.torch_loop, 1),
        ("torchsde", "torchsde", peers.torchsde_solve, slow),
    ):
        if importlib.util.find_spec(package):
            ways[name] = (partial(function, device="cpu" if ON_CPU else "cuda"), *plain, share)
    shapes = {(): 100_000, (2,): 50_000, (3,): 33_333, (32, 32, 3): 33}
    header("Way", *(f"x₀ {shape}" for shape in shapes))
    for name, (function, key, compiled, share) in ways.items():
        cells = []
        for shape, paths in shapes.items():
            x0, paths = (
                jnp.ones(shape),
                scaled(paths, scale * share)
                if share == 1
                else 2 * scaled(paths, scale * share / 2),
            )
            rate = {} if function is one_by_one else {"beta_max": 20.0}
            run = compiled(partial(function, paths=paths, steps=1000, saves=4, **rate))
            seconds = warm(run, x0) if key is None else warm(run, key, x0)
            cells.append(seconds / (paths * x0.size * 1000) * 1e9)
        row(name, *cells)


@section
def sizes(scale):
    """`simulate` against the fastest scan, in milliseconds."""
    header(
        "Paths", "Steps", "Saves", "Type", "Cold", "Warm", "Under jit", "Peer", "Ratio", "Under jit"
    )
    cases = [
        (1, 1000, 4),
        (1, 100_000, 4),
        (1, 100_000, 100_000),
        (300, 1000, 4),
        (300, 100_000, 4),
        (300, 1000, 1000),
        (10_007, 997, 1),
        (100_000, 1000, 4),
        (100_000, 1000, 1000),
        (10**6, 1000, 4),
        (10**7, 10, 1),
        (10**7, 100, 4),
    ]
    for case, dtype in [
        *((c, "float32") for c in cases),
        ((300, 1000, 4), "float64"),
        ((100_000, 1000, 4), "float64"),
    ]:
        size = {"paths": scaled(case[0], scale), "steps": case[1], "saves": case[2]}
        with jax.enable_x64(dtype == "float64"):
            x0, ts = np.ones((), dtype), save_times(size["saves"])
            run = partial(vp.simulate, SCHEDULE, paths=size["paths"], steps=size["steps"])
            jax.clear_caches()
            cold, eager = timed(partial(run, key=KEY), x0, ts)
            jitted = warm(partial(jax.jit(run), key=KEY), x0, jnp.asarray(ts))
            peer = fastest_jax(partial(peers.plain_scan, **size), x0, 20.0)
        row(
            *(f"{n:,}" for n in size.values()),
            dtype,
            *(1e3 * s for s in (cold, eager, jitted, peer)),
            peer / eager,
            peer / jitted,
        )


@section
def transforms(scale):
    """Under the caller's jit, at 1000 steps, in milliseconds."""
    header("Case", "Ours", "Peer", "Ratio")
    x0, sixteen = jnp.ones(()), jnp.linspace(10, 20, 16)

    def gradient(run):
        return jax.grad(lambda key, beta_max: jnp.mean(run(key, x0, beta_max) ** 2), argnums=1)

    def tangent(run):
        return lambda key, beta_max: jax.jvp(partial(run, key, x0), (beta_max,), (1.0,))

    cases = {
        "Gradient in β_max": (100_000, gradient, 20.0),
        "Gradient in β_max ": (3000, gradient, 20.0),
        "Forward mode in β_max": (100_000, tangent, 20.0),
        "vmap over 16 schedules": (
            6250,
            lambda run: jax.vmap(lambda key, b: run(key, x0, b), (None, 0)),
            sixteen,
        ),
        "vmap over 16 x₀": (
            6250,
            lambda run: jax.vmap(lambda key, x: run(key, x, 20.0), (None, 0)),
            sixteen,
        ),
    }
    for name, (paths, transform, argument) in cases.items():
        size = {"paths": scaled(paths, scale), "steps": 1000, "saves": 4}
        mine = warm(jax.jit(transform(partial(ours, **size))), KEY, argument)
        peer = min(
            fastest_jax(transform(partial(peers.plain_scan, **size, remat=remat)), argument)
            for remat in ((False, True) if transform is gradient else (False,))
        )
        row(f"{name.strip()}, {size['paths']:,} paths", 1e3 * mine, 1e3 * peer, peer / mine)


@section
def solvers(scale):
    """Nanoseconds per coordinate-step at 20,000 paths. The peer is diffrax on one state."""
    header("Solver", "Ours", "Peer", "Ratio")
    x0, size = jnp.ones(()), {"paths": scaled(20_000, scale), "steps": 1000, "saves": 4}
    names = "Euler Heun Midpoint Ralston EulerHeun SEA ShARK SRA1 GeneralShARK SlowRK SPaRK"
    for name in names.split():
        solver = getattr(diffrax, name)()
        mine = warm(partial(ours, **size, solver=solver), KEY, x0)
        peer = fastest_jax(partial(peers.diffrax_one_state, **size, solver=solver), x0, 20.0)
        row(name, mine / size["paths"] * 1e6, peer / size["paths"] * 1e6, peer / mine)


@section
def schedules(scale):
    """`simulate` at the headline size: `Linear` in milliseconds, and the others relative to it."""
    header("Schedule", "Direct", "Under jit", "vmap over 4", "Gradient")
    named = {
        "Linear": SCHEDULE,
        "ScaledLinear": vp.ScaledLinear(),
        "Cosine": vp.Cosine(),
        "Sigmoid": vp.Sigmoid(),
        "FromBeta": vp.FromBeta(lambda t: 0.1 + 19.9 * jnp.sin(t) ** 2),
        "FromAlphaBar": vp.FromAlphaBar(lambda t: jnp.exp(-0.1 * t - 10 * t**2)),
        "FromLogSNR": vp.FromLogSNR(lambda t: 10 - 20 * t),
        "Discrete, 4,000 entries": vp.ddpm.discretize(SCHEDULE, 4000),
        "SubVP": vp.SubVP(SCHEDULE),
        "VE": vp.VE(),
        "EDM": vp.EDM(),
        "RectifiedFlow": vp.RectifiedFlow(),
        "Unscaled": vp.Unscaled(SCHEDULE),
        "FromAlphaSigma": vp.FromAlphaSigma(lambda t: 1 - t**2, jnp.sqrt),
    }
    cases = {name: (schedule, 1000) for name, schedule in named.items()}
    cases["Linear, Karras grid"] = (SCHEDULE, vp.time_grid(SCHEDULE, 1000, "karras"))
    ts = 0.99 * save_times(4)

    def calls(schedule, steps):
        run = partial(vp.simulate, x0=1.0, key=KEY, paths=scaled(100_000, scale), steps=steps)
        # Moving the times moves the whole table, whatever parameters the schedule has.
        gradient = jax.grad(lambda schedule, ts: jnp.mean(run(schedule, ts=ts) ** 2), argnums=1)
        mapped = jax.vmap(lambda schedule, ts: run(schedule, ts=ts), (None, 0))
        return [
            partial(run, schedule, ts=ts),
            partial(jax.jit(run), schedule, ts=ts),
            partial(jax.jit(mapped), schedule, np.outer([1, 0.9, 0.8, 0.7], ts)),
            partial(jax.jit(gradient), schedule, ts),
        ]

    def once(call):
        return timeit.timeit(lambda: jax.block_until_ready(call()), number=1)

    # Each row compiles four programs, so a small run takes only the first few.
    table = [calls(*case) for case in list(cases.values())[: max(scaled(len(cases), scale), 2)]]
    # Taking turns spreads the machine's own drift over all of them.
    rounds = [[list(map(once, each)) for each in table] for _ in range(1 + scaled(12, scale))]
    linear, *others = np.min(rounds, axis=0)
    row("Linear", *(1e3 * linear).tolist())
    for name, seconds in zip(list(cases)[1:], others, strict=False):
        row(name, *(seconds / linear).tolist())


@section
def functions(scale):
    """The other public functions, in milliseconds."""
    header("Call", "Cold", "Warm", "Peer", "Peer's time", "Ratio")

    def compare(name, function, peer_name="", peer=None):
        jax.clear_caches()
        cold, mine = timed(function)
        row(
            name,
            1e3 * cold,
            1e3 * mine,
            peer_name,
            *((1e3 * peer, peer / mine) if peer else ("", "")),
        )

    batch = jax.random.normal(KEY, (scaled(256, scale), 3, 64, 64))
    t = jnp.linspace(0.01, 1, len(batch))

    def by_hand(key, batch, t):
        gamma = (0.05 * t + 4.975 * t**2)[:, None, None, None]
        return jnp.exp(-gamma) * batch + jnp.sqrt(-jnp.expm1(-2 * gamma)) * jax.random.normal(
            key, batch.shape
        )

    def noised(key, batch, t):
        return vp.marginal(SCHEDULE, batch, t).sample(key)

    by_hand_seconds = fastest_jax(by_hand, batch, t)
    compare(
        "`marginal(...).sample`, 256 images",
        partial(noised, KEY, batch, t),
        "jitted formula",
        by_hand_seconds,
    )
    compare(
        "the same under jit",
        partial(jax.jit(noised), KEY, batch, t),
        "jitted formula",
        by_hand_seconds,
    )
    compare("`marginal`, one time", partial(vp.marginal, SCHEDULE, 1.0, 0.5))
    compare("`transition`", partial(vp.transition, SCHEDULE, 1.0, 0.2, 0.5))
    compare("`bridge`", partial(vp.bridge, SCHEDULE, 1.0, 0.3, 0.2, 0.5))
    compare("`scheme_marginal`", partial(vp.scheme_marginal, SCHEDULE, 1.0, save_times(4)))
    compare(
        "`solve_path`, one path",
        partial(vp.solve_path, SCHEDULE, 1.0, save_times(4), key=KEY),
        "diffrax, `UnsafeBrownianPath`",
        fastest_jax(
            partial(peers.diffrax_one_state, paths=1, steps=1000, saves=4), jnp.ones(()), 20.0
        ),
    )
    many = {"key": KEY, "paths": scaled(10**6, scale)}
    compare(
        "`estimate_moments`, 10⁶ paths",
        partial(vp.estimate_moments, SCHEDULE, 1.0, save_times(4), **many),
        "`simulate`",
        warm(partial(vp.simulate, SCHEDULE, 1.0, save_times(4), **many)),
    )
    compare("`verify.moments`", partial(vp.verify.moments, SCHEDULE, key=KEY))
    samples = np.asarray(ours(KEY, np.ones(2), paths=65_536))
    compare(
        "`verify.samples`, 65,536 × 4 × 2",
        partial(vp.verify.samples, samples, SCHEDULE, np.ones(2), save_times(4), trajectories=True),
    )
    compare("`verify.noising`", partial(vp.verify.noising, lambda x, noise, t: x + noise, SCHEDULE))
    compare(
        "`convergence.steps_needed`",
        partial(vp.convergence.steps_needed, SCHEDULE, diffrax.Euler(), [0.01, 1], tolerance=0.05),
    )

    angles = np.arange(8) * np.pi / 4
    ring = vp.Mixture(
        np.ones(8), 2 * np.c_[np.cos(angles), np.sin(angles)], np.tile(0.04 * np.eye(2), (8, 1, 1))
    )
    x = jax.random.normal(KEY, (2 * scaled(5000, scale), 2))

    def score(x, t):
        return ring.noised(SCHEDULE, t).score(x)

    def on_trees(drift, diffusion, x, end):
        def one(key, x):
            tree = diffrax.VirtualBrownianTree(0, end, end / 2000, x.shape, key)
            return peers.custom_sde(tree, drift, diffusion, x, end, 1000)

        return warm(jax.jit(jax.vmap(one)), jax.random.split(KEY, len(x)), x)

    reverse = partial(vp.reverse.sample, SCHEDULE, score, x, 1.0, 0.001, key=KEY)
    compare(
        "`reverse.sample`, 10,000 × 2, 8 modes",
        reverse,
        "scan",
        fastest_jax(lambda key, x: peers.reverse_scan(key, score, x, 1000), x),
    )
    trees = on_trees(
        lambda s, x: peers.beta(1 - s, 20) * (x / 2 + score(x, 1 - s)),
        lambda s, x: jnp.sqrt(peers.beta(1 - s, 20)),
        x,
        0.999,
    )
    compare("the same", reverse, "`VirtualBrownianTree`", trees)
    scores = jax.jit(
        lambda x: jax.lax.fori_loop(
            0, 1000, lambda k, x: x + 1e-4 * jax.vmap(score, (0, None))(x, 1 - k / 1001), x
        )
    )
    compare("its 1000 scores alone", partial(scores, x))
    compare(
        "`reverse.flow`, the same points", partial(vp.reverse.flow, SCHEDULE, score, x, 1.0, 0.001)
    )

    well = (lambda t, x: x - x**3, lambda t, x: 0.5 + 0.1 * x**2)

    def on_grid(key, x):
        return peers.custom_sde(
            vp.GridBrownianPath(np.linspace(0, 1, 1001), x.shape, key), *well, x, 1.0, 1000
        )

    compare(
        "`GridBrownianPath`, double well, 10,000 × 2",
        partial(jax.jit(jax.vmap(on_grid)), jax.random.split(KEY, len(x)), x),
        "`VirtualBrownianTree`",
        on_trees(*well, x, 1.0),
    )


@section
def study(scale):
    """Euler's errors at 16 to 4,096 steps, in seconds. 5,000 paths give the strong error to 1%."""
    counts = [2**n for n in range(4, 13)]
    jax.clear_caches()
    header("Way", "Cold", "Warm")
    row("`convergence.exact`", *timed(vp.convergence.exact, SCHEDULE, diffrax.Euler(), counts))
    paths = max(scaled(5000, scale), 10)
    row(
        "`convergence.sampled`",
        *timed(
            partial(vp.convergence.sampled, key=KEY, paths=paths), SCHEDULE, diffrax.Euler(), counts
        ),
    )
    row(
        "Monte Carlo on diffrax",
        *timed(jax.jit(partial(peers.monte_carlo_study, counts=counts, paths=paths)), KEY),
    )


@section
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every path count")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()}")
    print(f"{jax.devices()[0].device_kind}, {platform.machine()}, JAX {jax.__version__}")
    for name in arguments.sections or SECTIONS:
        print(f"\n{name}: {SECTIONS[name].__doc__}\n")
        SECTIONS[name](arguments.scale)
