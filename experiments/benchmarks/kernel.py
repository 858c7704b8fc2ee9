"""`simulate` beside its peers."""

import importlib.util
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import vpsde_jax as vp

from . import peers
from .timing import (
    KEY,
    ON_CPU,
    PEER_KEYS,
    WIDE,
    fastest_jax,
    header,
    once,
    row,
    save_times,
    scaled,
    timed,
    warm,
)

SCHEDULE = vp.Linear()
# Paths, steps, saves, the shape of x₀, and its type.
SIZES = [
    (100_000, 1000, 4, (), "float32"),
    (10_007, 997, 1, (), "float32"),
    (300, 1000, 4, (), "float32"),
    (1, 1000, 4, (), "float32"),
    (2_000_000, 20, 1, (), "float32"),
    (666_667, 20, 1, (3,), "float32"),
    (20_000, 1000, 250, (), "float32"),
    (7, 1000, 250, (32, 32, 3), "float32"),
    (300, 1000, 1000, (), "float32"),
    (1667, 1000, 1000, (3,), "float32"),
    (20_000, 1000, 1000, (), "float32"),
    (60_000, 600, 600, (), "float32"),
    (200_000, 200, 200, (), "float32"),
    (100_000, 1000, 1000, (), "float32"),
    (1, 100_000, 100_000, (), "float32"),
    (100_000, 1000, 4, (), "float64"),
]


def ours(key, x0, beta_max=20.0, *, saves=4, **options):
    return vp.simulate(vp.Linear(0.1, beta_max), x0, save_times(saves), key=key, **options)


def one_by_one(key, x0, *, paths, steps, saves):
    def solve(key):
        return vp.solve_path(SCHEDULE, x0, save_times(saves), key=key, steps=steps)

    return jax.vmap(solve)(jax.random.split(key, paths))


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
        "scan, `philox2x32` key, 512-bit": (peers.plain_scan, philox, wide, 1),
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
    shapes = {(): 100_000, (3,): 33_333, (32, 32, 3): 33}
    header("Way", *(f"x₀ {shape}" for shape in shapes))
    for name, (function, key, compiled, share) in ways.items():
        cells = []
        for shape, paths in shapes.items():
            # The slow peers get an even count, which is their best.
            paths = scaled(paths, scale) if share == 1 else 2 * scaled(paths, scale * share / 2)
            x0 = jnp.ones(shape)
            rate = {} if function is one_by_one else {"beta_max": 20.0}
            run = compiled(partial(function, paths=paths, steps=1000, saves=4, **rate))
            seconds = warm(run, x0) if key is None else warm(run, key, x0)
            cells.append(seconds / (paths * x0.size * 1000) * 1e9)
        row(name, *cells)


def first_call(scale):
    """Calls that compile, in milliseconds: the best of three new processes, imports aside."""
    header("Paths × steps, saves", "Ours", "Plain scan", "Ratio")
    spawn = multiprocessing.get_context("spawn")
    for counts in ((100_000, 70_000), (1000, 1500)):
        counts = [scaled(paths, scale) for paths in counts]
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
            rounds = [
                [processes.submit(calls_in_turn, way, counts).result() for way in ("ours", "scan")]
                for _ in range(min(scaled(3, scale), 3))
            ]
        for call, paths, mine, peer in zip(
            ("First", "Next"), counts, *np.min(rounds, axis=0).tolist(), strict=True
        ):
            row(f"{call} call, {paths:,} × 1,000, 4", 1e3 * mine, 1e3 * peer, peer / mine)


def calls_in_turn(way, counts):
    """Seconds for one call with each count of paths. The scan has the default key and options."""
    simulate, x0 = vp.simulate, np.ones((), "float32")  # Using the name imports its module.
    scan = jax.jit(peers.plain_scan, static_argnames=("paths", "steps", "saves"))
    run = {
        "ours": partial(simulate, SCHEDULE, x0, save_times(4), key=KEY),
        "scan": partial(scan, KEY, x0, 20.0, steps=1000, saves=4),
    }[way]
    return [once(partial(run, paths=paths)) for paths in counts]


def sizes(scale):
    """`simulate` against the fastest scan, in milliseconds."""
    header("Paths × steps, saves", "Cold", "Direct", "Under jit", "Peer", "Ratio", "Under jit")
    for paths, steps, saves, shape, dtype in SIZES[: max(scaled(len(SIZES), scale), 1)]:
        paths = scaled(paths, scale)
        with jax.enable_x64(dtype == "float64"):
            x0, ts = np.ones(shape, dtype), save_times(saves)
            run = partial(vp.simulate, SCHEDULE, paths=paths, steps=steps)
            jax.clear_caches()
            cold, direct = timed(partial(run, key=KEY), x0, ts)
            x0, ts = jnp.asarray(x0), jnp.asarray(ts)
            jitted = warm(partial(jax.jit(run), key=KEY), x0, ts)
            scan = partial(peers.plain_scan, paths=paths, steps=steps, saves=saves)
            peer = fastest_jax(scan, x0, 20.0)
        name = f"{paths:,} × {steps:,}, {saves:,}"
        name += f"; x₀ {shape}" if shape else ""
        name += "" if dtype == "float32" else f"; {dtype}"
        row(name, *(1e3 * s for s in (cold, direct, jitted, peer)), peer / direct, peer / jitted)


def overhead(scale):
    """What a direct call spends on checks and dispatch, in milliseconds."""
    header("Paths × steps, saves", "Direct", "Under a 512-bit jit", "Difference")
    ts = save_times(4)
    for paths in (1, 300):
        run = partial(vp.simulate, paths=paths)
        direct = warm(partial(run, key=KEY), SCHEDULE, 1.0, ts)
        jitted = partial(jax.jit(run, compiler_options=WIDE), key=KEY)
        bare = warm(jitted, *jax.device_put((SCHEDULE, 1.0, ts)))
        row(f"{paths} × 1,000, 4", 1e3 * direct, 1e3 * bare, 1e3 * (direct - bare))


def transforms(scale):
    """At 1000 steps and 4 saves, in milliseconds."""
    header("Case", "512-bit jit", "Plain jit", "Peer", "Ratio", "Plain jit")
    x0, sixteen = jnp.ones(()), jnp.linspace(10, 20, 16)

    def gradient(run):
        return jax.grad(lambda key, beta_max: jnp.mean(run(key, x0, beta_max) ** 2), argnums=1)

    def tangent(run):
        return lambda key, beta_max: jax.jvp(partial(run, key, x0), (beta_max,), (1.0,))

    def over_schedules(run):
        return jax.vmap(lambda key, beta_max: run(key, x0, beta_max), (None, 0))

    cases = [
        ("Gradient in β_max", gradient, 20.0),
        ("Forward mode in β_max", tangent, 20.0),
        ("vmap over 16 schedules", over_schedules, sixteen),
    ]
    for (name, transform, argument), paths in itertools.product(cases, (3000, 33_333)):
        size = {"paths": scaled(paths, scale), "steps": 1000, "saves": 4}
        wide, plain = (
            warm(jax.jit(transform(partial(ours, **size)), compiler_options=options), KEY, argument)
            for options in (WIDE, None)
        )
        peer = min(
            fastest_jax(transform(partial(peers.plain_scan, **size, remat=remat)), argument)
            for remat in ((False, True) if transform is gradient else (False,))
        )
        times = (1e3 * seconds for seconds in (wide, plain, peer))
        row(f"{name}, {size['paths']:,} paths", *times, peer / wide, peer / plain)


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

    # Each row compiles four programs, so a small run takes only the first few.
    table = [calls(*case) for case in list(cases.values())[: max(scaled(len(cases), scale), 2)]]
    # Taking turns spreads the machine's own drift over all of them.
    rounds = [[list(map(once, each)) for each in table] for _ in range(1 + scaled(12, scale))]
    linear, *others = np.min(rounds, axis=0)
    row("Linear", *(1e3 * linear).tolist())
    for name, seconds in zip(list(cases)[1:], others, strict=False):
        row(name, *(seconds / linear).tolist())
