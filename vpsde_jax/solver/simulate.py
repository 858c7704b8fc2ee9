"""Many paths at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from ..closed_form import curve
from ..inputs import MAX_PATHS, Numbers, as_count, as_key, as_state, require_memory
from ..numerics import nan_unless, safe_sqrt
from ..schedules.base import Schedule, as_save_times
from .kernel import run_table
from .resolution import require_resolved, unresolved
from .scheme import checked_scheme
from .solvers import Solver
from .table import StepTable

PATHS_AXIS = "paths"


def simulate(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    paths: int,
    steps: int = 1000,
    solver: Solver = diffrax.Euler(),
    devices: Sequence[Any] | None = None,
) -> Float[Array, "paths times *shape"]:
    """Independent paths from `x0`, saved at `ts`.

    Row i is `solve_path` with `jax.random.split(key, paths)[i]`, to rounding. Given `devices`,
    such as `jax.devices()`, the same paths come back sharded over them.
    """
    paths = as_count(paths, "paths", MAX_PATHS)
    shards = 1 if devices is None else len(devices)
    if not shards or paths % shards:
        raise ValueError(
            f"{paths:,} paths do not divide evenly over {shards} devices, and JAX arrays have equal "
            "shards. Round paths to a multiple; estimate_moments takes any number."
        )
    key = as_key(key)
    table, means = prepare(schedule, x0, ts, steps, solver)
    remedy = "Use fewer paths or times, or estimate_moments, which keeps no paths."
    require_memory((paths, *means.shape), means.dtype, remedy, shards)
    return _simulate(table, means, key, paths, None if devices is None else tuple(devices))


def prepare(
    schedule: Schedule, x0: Numbers, ts: Numbers, steps: int, solver: Solver
) -> tuple[StepTable, Float[Array, "times *shape"]]:
    """Check a simulation's input, and return the table to run and the means of its paths."""
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")
    scheme = checked_scheme(schedule, ts, steps, solver)
    means, magnitude, std = _means(scheme.gain, scheme.variance, x0)
    require_resolved(magnitude, std, x0.dtype, ts)
    return scheme.table, means


def on_each_device(
    function: Callable[..., Any], devices: tuple[Any, ...], gathered: bool
) -> Callable[..., Any]:
    """Map a function of three arguments over equal shares of the last, which runs over paths."""
    whole, split = PartitionSpec(), PartitionSpec(PATHS_AXIS)
    return jax.shard_map(
        function,
        mesh=Mesh(np.array(devices), (PATHS_AXIS,)),
        in_specs=(whole, whole, split),
        out_specs=whole if gathered else split,
        check_vma=False,
    )


@jax.jit
def _means(gain: Array, variance: Array, x0: Array) -> tuple[Array, Array, Array]:
    magnitude, std = jnp.abs(gain) * jnp.max(jnp.abs(x0)), safe_sqrt(variance)
    gain = nan_unless(~unresolved(magnitude, std, x0.dtype), gain)
    return curve(gain, variance, x0).mean, magnitude, std


@functools.partial(jax.jit, static_argnames=("paths", "devices"))
def _simulate(
    table: StepTable, means: Array, key: PRNGKeyArray, paths: int, devices: tuple[Any, ...] | None
) -> Array:
    run = run_table if devices is None else on_each_device(run_table, devices, gathered=False)
    states = run(table, means.reshape(len(means), -1), jax.random.split(key, paths))
    return states.reshape(paths, *means.shape)
