"""One path, through `diffrax.diffeqsolve`."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_state, is_traced
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._core.workarounds import with_invariant_inputs
from .._noise.source import Stream
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike
from .brownian import GridBrownianPath
from .grid import make_grid
from .integrate import integrate_on_grid
from .scheme import as_stepping, can_step, make_scheme, unsteppable_error
from .solvers import (
    Solver,
    Stepper,
    as_fixed_stepper,
    as_stepper,
    levy_area_of,
    require_adaptive,
    solver_shape,
)
from .stability import blow_up_error, require_resolved, unresolved
from .terms import Forward, make_terms

_MAX_ADAPTIVE_STEPS = 2**20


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
    """One path, through `diffrax.diffeqsolve`. For many, `simulate` is much faster.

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
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")
    convert = as_fixed_stepper if stepsize_controller is None else as_stepper
    stepper, steps = as_stepping(schedule, ts, steps, solver, solver_shape(x0.shape), convert)
    if stepsize_controller is not None:
        require_adaptive(stepper.solver, stepsize_controller)
    states, flags, scales = _solve_path(
        schedule, x0, ts, as_key(key), steps, stepper, stepsize_controller
    )
    if not is_traced(flags):
        steppable, stable, resolved, finite = np.asarray(flags)
        if steppable and not stable:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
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
    x = x0.reshape(solver_shape(x0.shape))
    grid = make_grid(ts, steps)
    steppable = can_step(schedule, ts, stepper) & ~jnp.isnan(grid.times[0])
    path = GridBrownianPath(grid.times, x.shape, key, levy_area_of(stepper.solver))
    start = schedule.map_to(jnp.zeros((), x.dtype))
    x = start.mean(x) + start.std * path.normal(Stream.INCREMENT, jnp.zeros((), jnp.int32))
    if controller is None:
        # The steps need not be affine here. Those from x = 1 still show an instability.
        scheme = make_scheme(schedule, stepper, ts, grid)
        stable = scheme.stable
        states = integrate_on_grid(Forward(schedule), stepper, grid, x, path, scheme)
    else:
        stable = jnp.array(True)
        first_step = jnp.where(steppable & (grid.times > 0), grid.times, schedule.t_max).min()
        # With no time to cover, the controller does not search for a step through NaN.
        states = _integrate_adaptively(
            schedule, x, jnp.where(steppable, ts, 0), key, first_step, stepper, controller
        )

    # This route steps the whole state, so its roundings add up over the steps taken.
    magnitude = (
        schedule.alpha(ts) * jnp.max(jnp.abs(x0)) * jnp.sqrt(jnp.maximum(1, grid.saves / 12))
    )
    std = schedule.sigma(ts)
    resolved = ~unresolved(magnitude, std, x0.dtype).any()
    return (
        nan_unless(steppable & stable & resolved, states.reshape(len(ts), *x0.shape)),
        jnp.stack([steppable, stable, resolved, jnp.isfinite(states).all()]),
        jax.lax.stop_gradient(jnp.stack([magnitude, std])),
    )


@with_invariant_inputs
def _integrate_adaptively(
    schedule: Schedule,
    x: Array,
    ts: Array,
    key: PRNGKeyArray,
    first_step: Float[Array, ""],
    stepper: Stepper,
    controller: Any,
) -> Array:
    start = jnp.zeros_like(ts[-1])
    horizon = jax.lax.stop_gradient(jnp.where(ts[-1] > 0, ts[-1], 1))
    tree = diffrax.VirtualBrownianTree(
        start,
        horizon,
        tol=horizon / _MAX_ADAPTIVE_STEPS,
        shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        key=key,
        levy_area=levy_area_of(stepper.solver),
    )
    return diffrax.diffeqsolve(
        # A new function keeps diffeqsolve from reusing its trace of a solver that has changed.
        make_terms(lambda *span, **options: tree.evaluate(*span, **options)),
        stepper.solver,
        t0=start,
        t1=ts[-1],
        dt0=first_step.astype(ts.dtype),
        y0=x,
        args=(Forward(schedule), (start, ts[-1])),
        saveat=diffrax.SaveAt(ts=ts),
        # Interpolating to a save time would lose variance.
        stepsize_controller=diffrax.ClipStepSizeController(controller, step_ts=ts),
        max_steps=_MAX_ADAPTIVE_STEPS,
    ).ys
