"""Many paths at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from ..closed_form import curve
from ..compiling import compiled
from ..inputs import (
    MAX_PATHS,
    MAX_STEPS,
    Numbers,
    as_count,
    as_key,
    as_state,
    is_traced,
    require_memory,
)
from ..numerics import nan_unless, safe_sqrt
from ..schedules.base import Schedule, as_save_times
from .kernel import run_table
from .keys import PathKeys
from .resolution import require_resolved, unresolved
from .scheme import checked_scheme, make_scheme
from .solvers import Solver, require_one_step
from .table import StepTable
from .tuning import kernel_jit

_AXIS = "paths"


class Plan(NamedTuple):
    table: StepTable
    means: Float[Array, "times *shape"]
    scales: Float[Array, "3 times"]  # The factor on x₀, the std, and the largest |mean|.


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
            f"{paths:,} paths do not divide evenly over {shards} devices, as the shards of an "
            "array must. Round paths to a multiple; estimate_moments takes any number."
        )
    key = as_key(key)
    table, means, _ = prepare(schedule, x0, ts, steps, solver)
    remedy = "Use fewer paths or times, or estimate_moments, which keeps no paths."
    require_memory((paths, *means.shape), means.dtype, remedy, shards)
    return _simulate(
        table, means, PathKeys.of(key, paths), paths, None if devices is None else tuple(devices)
    )


def prepare(schedule: Schedule, x0: Numbers, ts: Numbers, steps: int, solver: Solver) -> Plan:
    """Check a simulation's input, and work out all that does not depend on the key."""
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")
    require_one_step(solver)
    plan = _prepare(schedule, solver, x0, ts, as_count(steps, "steps", MAX_STEPS))
    if not is_traced(plan.scales):
        _, std, magnitude = np.asarray(plan.scales)
        if np.isnan(std).any():
            checked_scheme(schedule, ts, steps, solver)
        require_resolved(magnitude, std, x0.dtype, ts)
    return plan


def on_each_device(
    function: Callable[[Any, PathKeys], Array], paths: int, devices: tuple[Any, ...], gather: bool
) -> Callable[[Any, PathKeys], Array]:
    """Give each device the keys of its own `paths` paths. Shard the results, or give all to all."""

    def on_one(shared: Any, keys: PathKeys) -> Array:
        result = function(shared, keys.skip(jax.lax.axis_index(_AXIS).astype(jnp.uint32) * paths))
        return jax.lax.all_gather(result, _AXIS) if gather else result

    return jax.shard_map(
        on_one,
        mesh=Mesh(np.array(devices), (_AXIS,)),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(None if gather else _AXIS),
        check_vma=False,
    )


@compiled
def _prepare(schedule: Schedule, solver: Solver, x0: Array, ts: Array, steps: int) -> Plan:
    table, gain, variance, _ = make_scheme(schedule, solver, ts, steps, steps)
    magnitude, std = jnp.abs(gain) * jnp.max(jnp.abs(x0)), safe_sqrt(variance)
    law = curve(nan_unless(~unresolved(magnitude, std, x0.dtype), gain), variance, x0)
    return Plan(table, law.mean, jax.lax.stop_gradient(jnp.stack([gain, std, magnitude])))


@kernel_jit("paths", "devices")
def _simulate(
    table: StepTable, means: Array, keys: PathKeys, paths: int, devices: tuple[Any, ...] | None
) -> Array:
    share = paths if devices is None else paths // len(devices)

    def run(shared: tuple[StepTable, Array], keys: PathKeys) -> Array:
        return run_table(*shared, keys, share).reshape(share, *means.shape)

    spread = run if devices is None else on_each_device(run, share, devices, gather=False)
    return spread((table, means.reshape(len(means), -1)), keys)
