"""Many paths at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import (
    MAX_PATHS,
    MAX_STEPS,
    Numbers,
    as_count,
    as_key,
    as_state,
    is_traced,
)
from .._core.memory import require_memory
from .._core.numerics import nan_unless, safe_sqrt
from .._core.tuning import compiled_kernel
from .._noise.keys import PathKeys
from .._schedules.base import Schedule, as_save_times
from .._stepping.resolution import require_resolved, unresolved
from .._stepping.scheme import make_scheme, require_law
from .._stepping.solvers import Solver, Stepper, as_one_step_stepper
from .._stepping.stability import blow_up_error
from .._stepping.table import StepTable
from .devices import call_on_devices, on_each_device
from .loop import run_table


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
    key = as_key(key)
    return run_plan(prepare(schedule, x0, ts, steps, solver), key, paths, devices)


def run_plan(
    plan: Plan, key: PRNGKeyArray, paths: int, devices: Sequence[Any] | None = None
) -> Float[Array, "paths times *shape"]:
    """The paths of a prepared simulation."""
    paths = as_count(paths, "paths", MAX_PATHS)
    shards = 1 if devices is None else len(devices)
    if not shards or paths % shards:
        raise ValueError(
            f"{paths:,} paths do not divide evenly over {shards} devices, as the shards of an "
            "array must. Round paths to a multiple; estimate_moments takes any number."
        )
    table, means, _ = plan
    remedy = "Use fewer paths or times, or estimate_moments, which keeps no paths."
    require_memory((paths, *means.shape), means.dtype, remedy, shards)
    inputs = (table, means, PathKeys.of(key, paths), paths)
    if devices is None:
        return _simulate(*inputs, None)
    return call_on_devices(_simulate, tuple(devices), *inputs)


def prepare(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    steps: int,
    solver: Solver,
    stable_only: bool = True,
) -> Plan:
    """Check a simulation's input, and work out all that does not depend on the key."""
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")
    stepper, steps = as_one_step_stepper(solver, x0), as_count(steps, "steps", MAX_STEPS)
    plan, flags = _prepare(schedule, stepper, x0, ts, steps, stable_only)
    if not is_traced(flags):
        steppable, affine, stable, resolved = np.asarray(flags)
        require_law(schedule, stepper, ts, steppable, affine)
        if not stable:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        if not resolved:
            require_resolved(plan.scales[2], plan.scales[1], x0.dtype, ts)
    return plan


@compiled
def _prepare(
    schedule: Schedule, stepper: Stepper, x0: Array, ts: Array, steps: int, stable_only: bool
) -> tuple[Plan, Bool[Array, "4"]]:
    scheme = make_scheme(schedule, stepper, ts, steps, steps)
    magnitude, std = jnp.abs(scheme.gain) * jnp.max(jnp.abs(x0)), safe_sqrt(scheme.variance)
    stable, resolved = (
        scheme.stable | (not stable_only),
        ~unresolved(magnitude, std, x0.dtype).any(),
    )
    means = nan_unless(stable & resolved, scheme.law(x0).mean)
    scales = jax.lax.stop_gradient(jnp.stack([scheme.gain, std, magnitude]))
    flags = jnp.stack([scheme.steppable, scheme.affine, stable, resolved])
    return Plan(scheme.table, means, scales), flags


@compiled_kernel
def _simulate(
    table: StepTable, means: Array, keys: PathKeys, paths: int, devices: tuple[Any, ...] | None
) -> Array:
    share = paths if devices is None else paths // len(devices)

    def run(shared: tuple[StepTable, Array], keys: PathKeys) -> Array:
        return run_table(*shared, keys, share).reshape(share, *means.shape)

    spread = run if devices is None else on_each_device(run, share, devices, gather=False)
    return spread((table, means.reshape(len(means), -1)), keys)
