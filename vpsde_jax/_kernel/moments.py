"""Means and variances of any number of paths, in bounded memory.

In each round, every device runs one chunk of paths and reduces it to a mean and a sum of squares
about that mean. The host merges those in float64. The paths start from zero, and their exact mean
is added last, so a large x₀ costs no digits.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from .._core.inputs import MAX_PATHS, Numbers, as_count, as_key, is_traced
from .._laws.moments import Moments
from .._noise.source import PathKeys
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from .._stepping.solvers import Solver
from .._stepping.table import StepTable
from .loop import run_table
from .simulate import Plan, call_on_devices, on_each_device, prepare
from .tuning import compiled_kernel, tile_paths

# Called with the work done so far and the work in all.
Progress = Callable[[int, int], None]


def estimate_moments(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    paths: int,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    progress: Progress | None = None,
) -> Moments:
    """The moments of `simulate`'s paths, streamed over every device of every process.

    It keeps no paths, so its memory does not grow with their number. It cannot run under `jit`.

    Args:
        schedule: The process.
        x0: The start of every path, of any shape. Its type sets the precision of the paths.
        ts: The times at which to measure, in increasing order.
        key: One JAX key.
        paths: How many paths to run, up to 2³² - 1.
        steps: A number of equal steps, or the times to step to.
        solver: A one-step diffrax solver whose step is affine, or `Exact()`. The defaults of
            `steps` and `solver` are those of `simulate`.
        progress: Called now and then with the paths done so far and the paths in all.

    Returns:
        The count, and the mean and variance in float64, of shape `(len(ts), *x0.shape)`.
    """
    key, paths = as_key(key), as_count(paths, "paths", MAX_PATHS)
    return stream_moments(prepare(schedule, x0, ts, steps, solver), key, paths, progress)


def stream_moments(plan: Plan, key: PRNGKeyArray, paths: int, progress: Progress | None) -> Moments:
    """The moments of a prepared simulation."""
    table, means = plan.table, plan.means
    if is_traced(table, means, key):
        raise ValueError(
            "estimate_moments merges its chunks on the host, so it cannot run under jit, vmap or "
            "grad. There, use simulate with verify.compare."
        )
    devices = tuple(jax.devices())
    keys, size = PathKeys.of(key, paths), means.size // len(means)
    chunk = tile_paths(-(-paths // len(devices)), len(means), size)

    def launch(first: int) -> Array:
        start = keys.skip(np.uint32(first))
        return call_on_devices(_summarise, devices, table, start, np.uint32(paths), chunk, size)

    total = Moments.empty()
    pending = launch(0)
    while total.count < paths:
        # The devices start on the next round while the host merges this one.
        summaries, following = pending, total.count + chunk * len(devices)
        if following < paths:
            pending = launch(following)
        with np.errstate(invalid="ignore"):
            for mean, squares in np.asarray(summaries, np.float64):
                total = total.merge(Moments(min(chunk, paths - total.count), mean, squares))
        if progress is not None:
            progress(total.count, paths)
    mean = np.asarray(means, np.float64) + total.mean.reshape(means.shape)
    return Moments(paths, mean, total.squares.reshape(means.shape))


@compiled_kernel
def _summarise(
    table: StepTable,
    keys: PathKeys,
    paths: UInt32[Array, ""],
    chunk: int,
    size: int,
    devices: tuple[Any, ...],
) -> Float[Array, "devices 2 times size"]:
    """Each device's mean and sum of squares, for paths from zero. Every process gets them all."""

    def summarise(shared: tuple[StepTable, Array, Array], own: PathKeys) -> Array:
        table, start, paths = shared
        zeros = jnp.zeros((len(table.saves), size), table.growth.dtype)
        states = jnp.moveaxis(run_table(table, zeros, own, chunk), 0, 1)
        # Counted from the start of the round, since a path's own number may pass 2³².
        numbers = own.first - start + jnp.arange(chunk, dtype=jnp.uint32)
        counted = (numbers < paths - start)[:, None]
        count = jnp.maximum(counted.sum(), 1).astype(states.dtype)
        mean = jnp.where(counted, states, 0).sum(axis=1) / count
        squares = jnp.where(counted, (states - mean[:, None]) ** 2, 0).sum(axis=1)
        return jnp.stack([mean, squares])

    return on_each_device(summarise, chunk, devices, gather=True)((table, keys.first, paths), keys)
