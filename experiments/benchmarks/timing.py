"""Timing a call, and printing a table of times."""

import time

import jax
import numpy as np

KEY = jax.random.key(0)
PEER_KEYS = {name: jax.random.key(0, impl=name) for name in ("philox2x32", "threefry2x32", "rbg")}
ON_CPU = jax.default_backend() == "cpu"
# The option that `simulate` sets for itself when it is not under the caller's jit.
WIDE = {"xla_cpu_prefer_vector_width": 512}


def once(function, *args):
    """Seconds for one call."""
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def timed(function, *args):
    """Seconds for the first call, and the fewest for any later one."""
    seconds = []
    while len(seconds) < 2 or (sum(seconds[1:]) < 0.6 and len(seconds) < 500):
        seconds.append(once(function, *args))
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
