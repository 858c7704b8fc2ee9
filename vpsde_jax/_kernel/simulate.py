"""`simulate`: make a plan, which does not depend on the key, then run the kernel on it.

The two are compiled apart. So bad input is refused before a long run starts, and all schedules and
solvers whose tables have one shape share a kernel. Only a short run is compiled with its plan.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled, is_tracing
from .._core.inputs import MAX_PATHS, Numbers, as_count, as_key, as_state, is_traced
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._noise.source import PathKeys
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, is_grid
from .._stepping.grid import make_grid
from .._stepping.scheme import as_stepping, exact_table, make_scheme, require_law
from .._stepping.solvers import Solver, Stepper
from .._stepping.stability import blow_up_error, require_resolved, unresolved
from .._stepping.table import StepTable
from .sensitivity import run_differentiably
from .threads import Shapes, can_use_threads, run_on_threads, start_compiling
from .tuning import compiled_kernel

_AXIS = "paths"  # Of the mesh over which paths are divided.
# A run with this many draws takes under a millisecond. Calling the plan and the kernel apart would
# add a fifth to a half of that.
_FEW_DRAWS = 2**19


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

    @property
    def step_count(self) -> int:
        return len(self.steps) if is_grid(self.steps) else self.steps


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
    lanes = problem.x0.size * (1 if problem.from_rows else paths)
    if devices is None and not is_tracing() and problem.step_count * lanes <= _FEW_DRAWS:
        states, sound = _plan_and_run(problem, key, paths)
        if sound:  # If not, `_checked_plan` raises the reason.
            return states
    elif devices is None:
        _compile_kernel_ahead(problem, key, paths)
    return run_plan(_checked_plan(problem), key, paths, devices)


def prepare(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    steps: StepsLike | None,
    solver: Solver | None,
    *,
    from_rows: bool = False,
    stable_only: bool = True,
    ahead_of: tuple[PRNGKeyArray, int] | None = None,
) -> Plan:
    """Check a simulation's input, and work out all that does not depend on the key.

    With `from_rows`, each row of `x0` starts one path. Without `stable_only`, steps that blow up
    are allowed, for a caller who will report that itself. `ahead_of` is the key and the paths that
    `run_plan` will be given, if they are known.
    """
    problem = _as_problem(schedule, x0, ts, steps, solver, from_rows)
    if ahead_of is not None:
        _compile_kernel_ahead(problem, *ahead_of)
    return _checked_plan(problem, stable_only)


def _as_problem(
    schedule: Schedule, x0: Numbers, ts: Numbers, steps: Any, solver: Solver | None, from_rows: bool
) -> _Problem:
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    if from_rows and not x0.ndim:
        raise ValueError("x0 is one number. Pass paths, or a data set with one start in each row.")
    shape = x0.shape[1:] if from_rows else x0.shape
    require_memory((len(ts), *shape), x0.dtype, "Save fewer times.")
    stepper, steps = as_stepping(schedule, ts, steps, solver, shape)
    return _Problem(schedule, stepper, x0, ts, steps, from_rows)


def _compile_kernel_ahead(problem: _Problem, key: PRNGKeyArray, paths: int) -> None:
    """Start on the kernel that the plan will need, so that the two compile at once."""
    _, stepper, x0, ts, _, from_rows = problem
    means = (len(ts), *(x0.shape[1:] if from_rows else x0.shape))
    if can_use_threads(key, means):
        noise = (stepper.streams, problem.step_count + len(ts))
        start_compiling(Shapes(noise, means, x0.dtype, key.dtype), paths)


def _checked_plan(problem: _Problem, stable_only: bool = True) -> Plan:
    schedule, stepper, x0, ts, steps, from_rows = problem
    direct = not is_tracing()
    plan, checks = _plan(problem, stable_only, direct)
    if not is_traced(checks):
        steppable, affine, stable, resolved = np.asarray(checks)
        if plan.replaced:
            plan = plan._replace(table=_exact_table(schedule, ts, steps)) if direct else plan
            steppable &= np.isfinite(plan.table.noise).all()
        require_law(schedule, stepper, ts, steppable, affine)
        if not stable:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        if not resolved:
            require_resolved(abs(plan.laws.factor) * abs(x0).max(), plan.laws.std, x0.dtype, ts)
    return plan._replace(starts=x0) if from_rows else plan


@compiled
def _plan(problem: _Problem, stable_only: bool, direct: bool) -> tuple[Plan, Bool[Array, "4"]]:
    """The plan without its starts, which would be copied, and which checks it passed.

    Under a trace nobody can read the checks, so a plan that fails one has NaN for its means.
    """
    schedule, stepper, x0, ts, steps, from_rows = problem
    scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps), x0, direct)
    magnitude = jnp.abs(scheme.laws.factor) * jnp.max(jnp.abs(x0))
    resolved = ~unresolved(magnitude, scheme.laws.std, x0.dtype).any()
    stable = scheme.stable | (not stable_only)
    start = jnp.zeros(x0.shape[1:], x0.dtype) if from_rows else x0
    means = nan_unless(stable & resolved, scheme.law(start).mean)
    checks = jnp.stack([scheme.steppable, scheme.affine, stable, resolved])
    return Plan(scheme.table, scheme.laws, means, None, scheme.replaced), checks


@compiled_kernel
def _plan_and_run(problem: _Problem, key: PRNGKeyArray, paths: int) -> tuple[Array, Array]:
    """The paths, and whether their plan passed every check."""
    plan, checks = _plan(problem, True, False)
    starts = problem.x0 if problem.from_rows else None
    sound = checks.all() & jnp.isfinite(plan.table.noise).all()
    return run_plan(plan._replace(starts=starts), key, paths), sound


@compiled
def _exact_table(schedule: Schedule, ts: Array, steps: int) -> StepTable:
    return exact_table(schedule, make_grid(ts, steps))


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
    # Each array that is passed slows the call, so the factors go only with the starts.
    rows = None if plan.starts is None else (plan.laws.factor, plan.starts)
    if devices is None and can_use_threads(key, plan.means.shape):
        states = run_on_threads(plan.table, plan.means, key, paths)
        return states if rows is None else _with_starts(states, *rows)
    inputs = (plan.table, plan.means, rows, PathKeys.of(key, paths), paths // shards)
    if devices is None:
        return _simulate(*inputs, None)
    return call_on_devices(_simulate, tuple(devices), *inputs)


@compiled_kernel
def _simulate(
    table: StepTable,
    means: Float[Array, "times *shape"],
    rows: tuple[Float[Array, " times"], Float[Array, "paths *shape"]] | None,
    keys: PathKeys,
    share: int,
    devices: tuple[Any, ...] | None,
) -> Float[Array, "paths times *shape"]:
    """`share` paths on each device. `rows` has the factor at each save, and each path's start."""

    def run(shared: tuple[StepTable, Array], keys: PathKeys) -> Array:
        return run_differentiably(*shared, keys, share).reshape(share, *means.shape)

    divided = run if devices is None else on_each_device(run, share, devices, gather=False)
    states = divided((table, means.reshape(len(means), -1)), keys)
    return states if rows is None else _with_starts(states, *rows)


@compiled
def _with_starts(
    states: Float[Array, "paths times *shape"],
    factors: Float[Array, " times"],
    starts: Float[Array, "paths *shape"],
) -> Float[Array, "paths times *shape"]:
    """Paths from zero, moved to a start each."""
    return states + factors.reshape(-1, *[1] * (starts.ndim - 1)) * starts[:, None]


def call_on_devices(function: Callable[..., Array], devices: tuple[Any, ...], *args: Any) -> Array:
    """`function(*args, devices)`, wherever the arrays are and whatever mesh the caller has set."""
    if is_traced(args):
        with jax.sharding.use_abstract_mesh(_mesh(devices).abstract_mesh):
            return function(*args, devices)
    # The arguments are small, and from the host can go to any device of any process.
    on_host = jax.device_get(args)
    with jax.set_mesh(_mesh(devices)):
        return function(*on_host, devices)


def on_each_device(
    function: Callable[[Any, PathKeys], Array], paths: int, devices: tuple[Any, ...], gather: bool
) -> Callable[[Any, PathKeys], Array]:
    """`function`, run on each device with the keys of that device's own `paths` paths.

    The results are sharded along their first axis. With `gather`, every device gets a stack of all.
    """

    def on_one(shared: Any, keys: PathKeys) -> Array:
        result = function(shared, keys.skip(jax.lax.axis_index(_AXIS).astype(jnp.uint32) * paths))
        return jax.lax.all_gather(result, _AXIS) if gather else result

    return jax.shard_map(
        on_one,
        mesh=_mesh(devices),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(None if gather else _AXIS),
        check_vma=False,
    )


def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))
