"""`solve_path`, and the two ways to run a diffrax solver that it shares with reverse time.

This route steps the state itself and reads no table, so it takes any solver. With fixed steps it
draws the kernel's noise, which makes it an independent check on `simulate`.
"""

from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_state, is_traced
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._noise.source import Stream, standard_normal
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike
from .grid import Grid, make_grid
from .loops import run_adaptively, run_steps
from .scheme import Scheme, as_stepping, can_step, make_scheme, unsteppable_error
from .solvers import Normals, Solver, Stepper, as_stepper, levy_area_of, solver_shape
from .stability import blow_up_error, require_resolved, unresolved
from .terms import Forward, Process, Span, make_terms

# Limits on work. An SDE's steps shrink faster with the tolerance than an ODE's.
MAX_ODE_STEPS, _MAX_SDE_STEPS = 2**16, 2**20


def solve_path(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    stepsize_controller: diffrax.AbstractAdaptiveStepSizeController | None = None,
) -> Float[Array, "times *shape"]:
    """One path, from the solver's own steps. For many, `simulate` is much faster.

    Args:
        schedule: Any process.
        x0: The start, of any shape. Its type sets the precision.
        ts: The sorted save times, of shape `(times,)`.
        key: One JAX key.
        steps: A number of equal steps from 0 to the last of `ts`, or rising times that reach it.
        solver: A diffrax solver, or `Exact()`. Its step need not be affine. The defaults of `steps`
            and `solver` are those of `simulate`.
        stepsize_controller: An adaptive controller, such as `diffrax.PIDController`, for a solver
            with an error estimate. `steps` then sets only the first step, and the noise comes from
            a `diffrax.VirtualBrownianTree`, so the path differs from the fixed-step one.

    Returns:
        The state at each save time, of shape `(len(ts), *x0.shape)`.

    Raises:
        ValueError: If the steps would blow up or reach an infinite β, or `x0` is so large that
            rounding would hide the noise. Under a trace, the path is NaN instead.
    """
    x0, controller = as_state(x0), stepsize_controller
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")

    def convert(solver: Solver, shape: tuple[int, ...]) -> Stepper:
        return as_stepper(solver, solver_shape(shape), controller)

    if solver is None and controller is not None:
        solver = diffrax.Euler()  # The default, which `convert` then refuses by name.
    stepper, steps = as_stepping(schedule, ts, steps, solver, x0.shape, convert)
    states, flags, scales = _solve_path(schedule, x0, ts, as_key(key), steps, stepper, controller)
    if is_traced(flags):
        return states
    steppable, stable, resolved, finite = np.asarray(flags)
    if steppable and not stable:
        if controller is None:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        raise ValueError(
            f"{stepper.name} did not reach t = {ts[-1]:g} within the controller's limits and "
            f"{_MAX_SDE_STEPS:,} steps. Loosen the tolerances, or use a solver of higher order."
        )
    if not resolved:
        require_resolved(scales[0], scales[1], x0.dtype, ts)
    if not (steppable and finite):
        raise unsteppable_error(schedule, ts, stepper)
    return states


@compiled
def _solve_path(
    schedule: Schedule,
    x0: Array,
    ts: Array,
    key: PRNGKeyArray,
    steps: StepsLike,
    stepper: Stepper,
    controller: Any,
) -> tuple[Array, Bool[Array, "4"], Float[Array, "2 times"]]:
    """The path, the checks that it passed, and the sizes of its mean and its noise."""
    x, process = x0.reshape(solver_shape(x0.shape)), Forward(schedule)
    grid = make_grid(ts, steps)
    steppable = can_step(schedule, ts, stepper) & ~jnp.isnan(grid.times[0])
    start = schedule.map_to(jnp.zeros((), x.dtype))
    normal = standard_normal(jax.random.key_data(key), x.shape, x.dtype, Stream.INCREMENT)
    x = start.mean(x) + start.std * normal
    if controller is None:
        # The steps need not be affine here. Those from x = 1 still show an instability.
        scheme = make_scheme(schedule, stepper, ts, grid)
        states, stable = integrate_on_grid(process, stepper, grid, x, key, scheme), scheme.stable
    else:
        first_step = jnp.where(steppable & (grid.times > 0), grid.times, schedule.t_max).min()
        # With no time to cover, the controller does not search for a step through NaN.
        saves = jnp.where(steppable, ts, 0)
        span = (jnp.zeros_like(saves[-1]), saves[-1])
        states, stable = integrate_adaptively(
            process, stepper.solver, controller, x, span, saves, first_step.astype(x.dtype), key
        )

    # Each step rounds the whole state. n roundings, each uniform, add up to √(n/12) of one.
    roundings = jnp.sqrt(jnp.maximum(1, grid.saves / 12))
    magnitude, std = schedule.alpha(ts) * jnp.max(jnp.abs(x0)) * roundings, schedule.sigma(ts)
    resolved = ~unresolved(magnitude, std, x0.dtype).any()
    return (
        nan_unless(steppable & stable & resolved, states.reshape(len(ts), *x0.shape)),
        jnp.stack([steppable, stable, resolved, jnp.isfinite(states).all()]),
        jax.lax.stop_gradient(jnp.stack([magnitude, std])),
    )


@with_invariant_inputs
def integrate_adaptively(
    process: Process,
    solver: Solver,
    controller: Any,
    x: Array,
    span: Span,
    saves: Float[Array, " saves"],
    first_step: Float[Array, ""],
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, "saves *shape"], Bool[Array, ""]]:
    """The states at `saves`, and whether they were reached. With no `key`, only the drift acts."""
    terms, max_steps = make_terms(None), MAX_ODE_STEPS
    if key is not None:
        horizon = jax.lax.stop_gradient(jnp.where(span[1] > 0, span[1], 1))
        shape, max_steps = jax.ShapeDtypeStruct(x.shape, x.dtype), _MAX_SDE_STEPS
        tree = diffrax.VirtualBrownianTree(
            span[0], horizon, horizon / max_steps, shape, key, levy_area_of(solver)
        )
        # A solver that saw the tree would report another order, and so change a key's steps.
        terms = make_terms(lambda *step, **options: tree.evaluate(*step, **options))
        # Interpolating to a save time would lose variance.
        controller = diffrax.ClipStepSizeController(controller, step_ts=saves)
    problem = (x, span, saves, max_steps, first_step, (process, span))
    return run_adaptively(terms, solver, controller, *problem)[:2]


@with_invariant_inputs
def integrate_on_grid(
    process: Process,
    stepper: Stepper,
    grid: Grid,
    x: Array,
    key: PRNGKeyArray | None,
    scheme: Scheme | None = None,
) -> Float[Array, "saves *shape"]:
    """The states at the grid's saves. With no `key`, only the drift acts.

    A forward run passes its `scheme`, which has the steps to take if the default replaced Euler's.
    """
    stepper, times, noisy = with_forward_mode(stepper), grid.times, key is not None

    def step(n: Int[Array, ""], x: Array, memory: Any, normals: Normals) -> tuple[Array, Any]:
        (state, working), span = memory, (times[n - 1], times[n])
        boost = 1 if scheme is None else scheme.noise_boost[n]
        boosted = (lambda stream: boost * normals(stream)) if noisy else None
        moved, state, result = stepper.step(process, span, x, boosted, state)
        if scheme is not None and scheme.replaced is not None:
            change = scheme.table.growth[n] * x + scheme.table.noise[0, n] * normals(0)
            moved = jnp.where(scheme.replaced, x + change, moved)
        return moved, (state, working & (diffrax.is_successful(result) | (span[0] == span[1])))

    words: Any = None if key is None else jax.random.key_data(key)
    first = partial(standard_normal, words, x.shape, x.dtype, number=1) if noisy else None
    with jax.default_matmul_precision("highest"):
        memory = (stepper.init(process, (times[0], times[1]), x, first), jnp.array(True))
    streams = stepper.streams if noisy else 0
    states, (_, working) = run_steps(step, x, memory, grid.saves, len(times) - 1, words, streams)
    return nan_unless(working, states)
