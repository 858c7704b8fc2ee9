"""Many paths at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import diffrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import (
    MAX_PATHS,
    Numbers,
    as_count,
    as_key,
    as_state,
    is_traced,
)
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._core.tuning import compiled_kernel
from .._noise.keys import PathKeys
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, as_steps
from .._stepping.grid import make_grid
from .._stepping.resolution import require_resolved, unresolved
from .._stepping.scheme import make_scheme, require_law
from .._stepping.solvers import Solver, Stepper, as_one_step_stepper
from .._stepping.stability import blow_up_error
from .._stepping.table import StepTable
from .devices import call_on_devices, on_each_device
from .sensitivity import run_differentiably


class Plan(NamedTuple):
    """All of a simulation that does not depend on the key."""

    table: StepTable
    laws: AffineMap  # From the start to each save.
    # One start for all paths gives their means. With a start for each, these are those from 0.
    means: Float[Array, "times *shape"]
    starts: Float[Array, "paths *shape"] | None


def simulate(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    paths: int | None = None,
    steps: StepsLike = 1000,
    solver: Solver = diffrax.Euler(),
    devices: Sequence[Any] | None = None,
) -> Float[Array, "paths times *shape"]:
    """Independent paths, saved at `ts`: `paths` of them from `x0`, or else one from each row of it.

    Row i is `solve_path` with `jax.random.split(key, paths)[i]`, to rounding. `steps` is a number
    of equal steps, or the times to step to. Given `devices`, such as `jax.devices()`, the same
    paths come back sharded over them.
    """
    key = as_key(key)
    plan = prepare(schedule, x0, ts, steps, solver, from_rows=paths is None)
    return run_plan(plan, key, paths if plan.starts is None else len(plan.starts), devices)


def run_plan(
    plan: Plan, key: PRNGKeyArray, paths: Any, devices: Sequence[Any] | None = None
) -> Float[Array, "paths times *shape"]:
    """The paths of a prepared simulation."""
    paths = as_count(paths, "paths", MAX_PATHS)
    shards = 1 if devices is None else len(devices)
    if not shards or paths % shards:
        raise ValueError(
            f"{paths:,} paths do not divide evenly over {shards} devices, as the shards of an "
            "array must. Round paths to a multiple; estimate_moments takes any number."
        )
    remedy = "Use fewer paths or times, or estimate_moments, which keeps no paths."
    require_memory((paths, *plan.means.shape), plan.means.dtype, remedy, shards)
    if plan.starts is None:
        plan = plan._replace(laws=None)  # type: ignore[arg-type]  # Each array slows the call.
    inputs = (plan, PathKeys.of(key, paths), paths)
    if devices is None:
        return _simulate(*inputs, None)
    return call_on_devices(_simulate, tuple(devices), *inputs)


def prepare(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    steps: StepsLike,
    solver: Solver,
    *,
    from_rows: bool = False,
    stable_only: bool = True,
) -> Plan:
    """Check a simulation's input, and work out all that does not depend on the key."""
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    if from_rows and not x0.ndim:
        raise ValueError("x0 is one number. Pass paths, or a data set with one start in each row.")
    shape = x0.shape[1:] if from_rows else x0.shape
    require_memory((len(ts), *shape), x0.dtype, "Save fewer times.")
    stepper, steps = as_one_step_stepper(solver, shape), as_steps(schedule, steps, ts, x0.dtype)
    plan, flags = _prepare(schedule, stepper, x0, ts, steps, from_rows, stable_only)
    if not is_traced(flags):
        steppable, affine, stable, resolved = np.asarray(flags)
        require_law(schedule, stepper, ts, steppable, affine)
        if not stable:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        if not resolved:
            require_resolved(abs(plan.laws.factor) * abs(x0).max(), plan.laws.std, x0.dtype, ts)
    return plan._replace(starts=x0) if from_rows else plan


@compiled
def _prepare(
    schedule: Schedule,
    stepper: Stepper,
    x0: Array,
    ts: Array,
    steps: StepsLike,
    from_rows: bool,
    stable_only: bool,
) -> tuple[Plan, Bool[Array, "4"]]:
    scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps), x0)
    magnitude = jnp.abs(scheme.laws.factor) * jnp.max(jnp.abs(x0))
    resolved = ~unresolved(magnitude, scheme.laws.std, x0.dtype).any()
    stable = scheme.stable | (not stable_only)
    start = jnp.zeros(x0.shape[1:], x0.dtype) if from_rows else x0
    means = nan_unless(stable & resolved, scheme.law(start).mean)
    flags = jnp.stack([scheme.steppable, scheme.affine, stable, resolved])
    return Plan(scheme.table, scheme.laws, means, None), flags


@compiled_kernel
def _simulate(plan: Plan, keys: PathKeys, paths: int, devices: tuple[Any, ...] | None) -> Array:
    table, laws, means, starts = plan
    share = paths if devices is None else paths // len(devices)

    def run(shared: tuple[StepTable, Array], keys: PathKeys) -> Array:
        return run_differentiably(*shared, keys, share).reshape(share, *means.shape)

    divided = run if devices is None else on_each_device(run, share, devices, gather=False)
    states = divided((table, means.reshape(len(means), -1)), keys)
    if starts is None:
        return states
    return states + laws.factor.reshape(-1, *[1] * (starts.ndim - 1)) * starts[:, None]
