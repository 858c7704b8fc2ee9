"""Many paths at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled, is_tracing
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
from .._noise.source import PathKeys
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, is_grid
from .._stepping.grid import make_grid
from .._stepping.scheme import as_stepping, make_scheme, require_law
from .._stepping.solvers import Solver, Stepper
from .._stepping.stability import blow_up_error, require_resolved, unresolved
from .._stepping.table import StepTable
from .devices import call_on_devices, on_each_device
from .sensitivity import run_differentiably
from .tuning import compiled_kernel

# A run this short takes about a millisecond. It is started without waiting to hear that its input
# is sound, which would add a tenth of that.
_FEW_DRAWS = 2**22


class Plan(NamedTuple):
    """All of a simulation that does not depend on the key."""

    table: StepTable
    laws: AffineMap  # From the start to each save.
    # One start for all paths gives their means. With a start for each, these are those from 0.
    means: Float[Array, "times *shape"]
    starts: Float[Array, "paths *shape"] | None
    replaced: Bool[Array, ""] | None  # Whether the default took Exact's steps.


class _Problem(NamedTuple):
    """A simulation's input, as far as it can be checked without running anything."""

    schedule: Schedule
    stepper: Stepper
    x0: Array
    ts: Array
    steps: Any
    from_rows: bool
    stable_only: bool

    def draws(self, paths: int) -> int:
        steps = len(self.steps) if is_grid(self.steps) else self.steps
        return (steps + len(self.ts)) * self.x0.size * (1 if self.from_rows else paths)


def simulate(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    paths: int | None = None,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    devices: Sequence[Any] | None = None,
) -> Float[Array, "paths times *shape"]:
    """Many independent paths of the forward process.

    Path i is `solve_path` with `jax.random.split(key, paths)[i]`, to rounding.

    With no `steps` and no `solver`, the std at every save is within 5% of σ. It takes 1000 equal
    steps: Euler's if they are that accurate, and otherwise those of `Exact()`. Given one of the
    two, the other is 1000 or Euler, however accurate the result.

    Args:
        schedule: The process.
        x0: The start of every path, of any shape. Without `paths`, a data set with one start in
            each row. Its type sets the precision.
        ts: The times at which to save, in increasing order. The last is the end of the run.
        key: One JAX key.
        paths: How many paths to run from `x0`.
        steps: A number of equal steps, or the times to step to. A save time splits its step.
        solver: A one-step diffrax solver whose step is affine, or `Exact()`.
        devices: Devices, such as `jax.devices()`, over which to shard the same paths.

    Returns:
        The states, of shape `(paths, len(ts), *shape)`, where `shape` is that of one start.
    """
    key = as_key(key)
    problem = _as_problem(schedule, x0, ts, steps, solver, from_rows=paths is None)
    paths = as_count(len(problem.x0) if paths is None else paths, "paths", MAX_PATHS)
    if devices is None and not is_tracing() and problem.draws(paths) <= _FEW_DRAWS:
        states, sound = _plan_and_run(problem, key, paths)
        if sound:  # If not, the long way raises the reason.
            return states
    return run_plan(_checked_plan(problem), key, paths, devices)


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
    inputs = (plan._replace(replaced=None), PathKeys.of(key, paths), paths)
    if devices is None:
        return _simulate(*inputs, None)
    return call_on_devices(_simulate, tuple(devices), *inputs)


def prepare(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    steps: StepsLike | None,
    solver: Solver | None,
    *,
    from_rows: bool = False,
    stable_only: bool = True,
) -> Plan:
    """Check a simulation's input, and work out all that does not depend on the key."""
    return _checked_plan(_as_problem(schedule, x0, ts, steps, solver, from_rows, stable_only))


def _as_problem(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    steps: StepsLike | None,
    solver: Solver | None,
    from_rows: bool,
    stable_only: bool = True,
) -> _Problem:
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    if from_rows and not x0.ndim:
        raise ValueError("x0 is one number. Pass paths, or a data set with one start in each row.")
    shape = x0.shape[1:] if from_rows else x0.shape
    require_memory((len(ts), *shape), x0.dtype, "Save fewer times.")
    stepper, steps = as_stepping(schedule, ts, steps, solver, shape)
    return _Problem(schedule, stepper, x0, ts, steps, from_rows, stable_only)


def _checked_plan(problem: _Problem) -> Plan:
    schedule, stepper, x0, ts, steps, from_rows, _ = problem
    plan, checks = _plan(problem)
    if not is_traced(checks):
        steppable, affine, stable, resolved = np.asarray(checks)
        require_law(schedule, stepper, ts, steppable, affine)
        if not stable:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        if not resolved:
            require_resolved(abs(plan.laws.factor) * abs(x0).max(), plan.laws.std, x0.dtype, ts)
    return plan._replace(starts=x0) if from_rows else plan


@compiled
def _plan(problem: _Problem) -> tuple[Plan, Bool[Array, "4"]]:
    """The plan without its starts, which would be copied, and the checks that it passed."""
    schedule, stepper, x0, ts, steps, from_rows, stable_only = problem
    scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps), x0)
    magnitude = jnp.abs(scheme.laws.factor) * jnp.max(jnp.abs(x0))
    resolved = ~unresolved(magnitude, scheme.laws.std, x0.dtype).any()
    stable = scheme.stable | (not stable_only)
    start = jnp.zeros(x0.shape[1:], x0.dtype) if from_rows else x0
    means = nan_unless(stable & resolved, scheme.law(start).mean)
    steppable = scheme.steppable & jnp.isfinite(scheme.table.noise).all()
    checks = jnp.stack([steppable, scheme.affine, stable, resolved])
    return Plan(scheme.table, scheme.laws, means, None, scheme.replaced), checks


@compiled_kernel
def _plan_and_run(problem: _Problem, key: PRNGKeyArray, paths: int) -> tuple[Array, Array]:
    plan, checks = _plan(problem)
    starts = problem.x0 if problem.from_rows else None
    return run_plan(plan._replace(starts=starts), key, paths), checks.all()


@compiled_kernel
def _simulate(plan: Plan, keys: PathKeys, paths: int, devices: tuple[Any, ...] | None) -> Array:
    table, laws, means, starts, _ = plan
    share = paths if devices is None else paths // len(devices)

    def run(shared: tuple[StepTable, Array], keys: PathKeys) -> Array:
        return run_differentiably(*shared, keys, share).reshape(share, *means.shape)

    divided = run if devices is None else on_each_device(run, share, devices, gather=False)
    states = divided((table, means.reshape(len(means), -1)), keys)
    if starts is None:
        return states
    return states + laws.factor.reshape(-1, *[1] * (starts.ndim - 1)) * starts[:, None]
