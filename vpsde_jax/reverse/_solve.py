"""The reverse SDE and the probability-flow ODE, on diffrax."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, is_traced
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._core.workarounds import clock_direction
from .._schedules.base import Schedule, as_schedule
from .._schedules.time_grid import StepsLike, infinite_rate_error
from .._stepping.brownian import GridBrownianPath
from .._stepping.integrate import integrate_on_grid
from .._stepping.solvers import (
    Exact,
    Solver,
    Stepper,
    as_fixed_stepper,
    as_stepper,
    levy_area_of,
    name_of,
    require_adaptive,
)
from .._stepping.terms import Forward
from ._adaptive import MAX_ADAPTIVE_STEPS, integrate_adaptively
from ._angle import cut_short_error
from ._defaults import SAMPLE_STEPS, default_flow, default_sample
from ._grid import Padded, as_rising_steps, clock_grid, covers, padded, usual_steps
from ._process import Guided, Score, as_batch, as_score, require_finite_noise
from ._stability import is_stable


def sample(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    t_start: ArrayLike,
    t_end: ArrayLike,
    *,
    key: PRNGKeyArray,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    ts: Numbers | None = None,
) -> Float[Array, "batch ..."]:
    """Run the reverse SDE, dx = -(½βx + g²·score) dt + g dw, from noise towards the data.

    With no `steps` and no `solver`, it takes 1000 ancestral steps, evenly spaced in the log-SNR,
    which get the std of data of any scale from 0.001 to 100 right to 3%.

    It works under `jit`, `vmap` and `grad`. There, what would raise an error gives NaN.

    Args:
        schedule: The forward process.
        score: A JAX function `(x, t)` that gives ∇ log p_t(x) for one state, in that state's shape.
        x: The states at `t_start`, of shape `(batch, *shape)`.
        t_start: The time of `x`.
        t_end: The time to stop at, below `t_start`. Time 0 is the data.
        key: Draws the noise.
        steps: A number of equal steps, or the times to step to, rising or falling. A `solver`
            alone takes 1000: equal ones if the variance is preserved, and otherwise Karras's.
        solver: A diffrax solver for SDEs with additive noise, such as `Heun()` or `ShARK()`.
            `steps` alone are Euler's.
        ts: Times to save at, in order from `t_start` to `t_end`. One that falls inside a step
            splits it, which changes the noise of the later steps.

    Returns:
        The states at `t_end`, of shape `(batch, *shape)`. With `ts`, the states at those times, of
        shape `(batch, len(ts), *shape)`.

    Raises:
        ValueError: If the result is not finite, or α drops to 0 too abruptly. With `steps` or a
            `solver`, also if β is infinite at either end or the steps would blow up N(0, 1).
    """
    x, ends, saves = _checked(schedule, x, t_start, t_end, ts)
    if not is_traced(ends) and ends[0] <= ends[1]:
        raise ValueError(
            f"The reverse SDE runs from noise to data, so t_start = {ends[0]:g} must be above "
            f"t_end = {ends[1]:g}. To add noise, use simulate or transition."
        )
    if steps is None and solver is None:
        return _run_by_default(schedule, score, x, ends, saves, as_key(key))
    solver = _checked_solver(schedule, ends, diffrax.Euler() if solver is None else solver)
    stepper = as_fixed_stepper(solver, x.shape)
    steps = usual_steps(schedule, ends, SAMPLE_STEPS) if steps is None else steps
    return _run(schedule, score, x, ends, saves, steps, stepper, key=as_key(key))


def flow(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    t_start: ArrayLike,
    t_end: ArrayLike,
    *,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    ts: Numbers | None = None,
    stepsize_controller: diffrax.AbstractAdaptiveStepSizeController | None = None,
) -> Float[Array, "batch ..."]:
    """Run the probability-flow ODE, dx = -½(βx + g²·score) dt, in either direction.

    With no `steps`, `solver` or `stepsize_controller`, it chooses its own steps, in a variable that
    has no β, and is accurate to 1% on data of any scale from 0.001 to 100.

    It works under `jit`, `vmap`, `grad` and `jvp`. There, what would raise an error gives NaN.

    Args:
        schedule: The forward process.
        score: A JAX function `(x, t)` that gives ∇ log p_t(x) for one state, in that state's shape.
        x: The states at `t_start`, of shape `(batch, *shape)`.
        t_start: The time of `x`.
        t_end: The time to stop at: below `t_start` to sample, or above it to invert.
        steps: A number of equal steps, or the times to step to, rising or falling. A `solver`
            alone takes 100: equal ones if the variance is preserved, and otherwise Karras's.
        solver: A diffrax solver for ODEs, such as `Euler()` or `Tsit5()`. `steps` or a controller
            alone use Heun's method.
        ts: Times to save at, in order from `t_start` to `t_end`. One that falls inside a fixed
            step splits it.
        stepsize_controller: An adaptive controller, such as `diffrax.PIDController`. It chooses
            one sequence of steps for the whole batch, and `steps` sets only the first.

    Returns:
        The states at `t_end`, of shape `(batch, *shape)`. With `ts`, the states at those times, of
        shape `(batch, len(ts), *shape)`.

    Raises:
        ValueError: If the result is not finite, α drops to 0 too abruptly, or chosen steps cannot
            follow the score. With a scheme of your own, also if β is infinite at either end or the
            steps would blow up N(0, 1).
    """
    x, ends, saves = _checked(schedule, x, t_start, t_end, ts)
    if steps is None and solver is None and stepsize_controller is None:
        return _run_by_default(schedule, score, x, ends, saves, None)
    solver = _checked_solver(schedule, ends, diffrax.Heun() if solver is None else solver)
    if _is_for_sdes(solver):
        raise ValueError(
            f"The flow has no noise, and {name_of(solver)} is for SDEs. Use Heun or Tsit5."
        )
    if stepsize_controller is None:
        stepper = as_fixed_stepper(solver, x.shape, noisy=False)
    else:
        stepper = as_stepper(solver, x.shape, noisy=False)
        require_adaptive(solver, stepsize_controller)
    steps = usual_steps(schedule, ends, 100) if steps is None else steps
    return _run(schedule, score, x, ends, saves, steps, stepper, controller=stepsize_controller)


def _checked(
    schedule: Schedule, x: Numbers, t_start: Any, t_end: Any, ts: Numbers | None
) -> tuple[Float[Any, "batch *shape"], Float[Any, "2"], Float[Any, " saves"] | None]:
    x = as_batch(x)
    if np.ndim(t_start) or np.ndim(t_end):
        raise ValueError("t_start and t_end must each be one time. Use jax.vmap for several.")
    ends = as_schedule(schedule).checked_times([t_start, t_end], "t_start or t_end", x.dtype)
    if ts is None:
        return x, ends, None
    saves = _as_saves(schedule, ts, ends)
    require_memory((len(saves), *x.shape), x.dtype, "Save fewer times.")
    return x, ends, saves


def _checked_solver(schedule: Schedule, ends: Float[Any, "2"], solver: Solver) -> Solver:
    if isinstance(solver, Exact):
        raise ValueError(
            "Exact() knows only the forward process. Use a diffrax solver or, for a Mixture's "
            "flow, reverse.exact_flow."
        )
    rates = schedule.rates(ends)
    if not is_traced(rates) and (infinite := np.isinf(rates).any(axis=0)).any():
        raise infinite_rate_error(schedule, ends[infinite][0], name_of(solver))
    return solver


def _is_for_sdes(solver: Any) -> bool:
    if not isinstance(solver, diffrax.AbstractSolver):
        return False
    return solver.term_structure is not diffrax.AbstractTerm and not isinstance(
        solver, diffrax.AbstractRungeKutta
    )


def _as_saves(schedule: Schedule, ts: Numbers, ends: Float[Any, "2"]) -> Float[Any, " saves"]:
    times = schedule.checked_times(ts, "ts", ends.dtype)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(
            f"ts must be a non-empty list of times, such as [0.5, 0.0], not of shape {times.shape}."
        )
    if not is_traced(times, ends) and not _in_order(np, np.asarray(times), ends):
        raise ValueError(
            f"ts must run in order from t_start = {ends[0]:g} to t_end = {ends[1]:g}, and stay "
            f"between them, but is {np.array2string(np.asarray(times), threshold=8)}."
        )
    return times


def _in_order(xp: Any, ts: Float[Any, " saves"], ends: Float[Any, "2"]) -> Bool[Any, ""]:
    gaps = xp.diff(xp.concatenate([ends[:1], ts, ends[1:]]))
    return xp.all(gaps >= 0) | xp.all(gaps <= 0)


def _run_by_default(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Any, "2"],
    saves: Float[Any, " saves"] | None,
    key: PRNGKeyArray | None,
) -> Array:
    result, faults = _solve_by_default(schedule, as_score(score, x), x, ends, saves, key)
    if is_traced(result) or np.isfinite(result).all():
        return result
    require_finite_noise(schedule, ends)
    unresolved, cut_short = np.asarray(faults)
    if cut_short.any():
        raise cut_short_error(schedule, cut_short.argmax())
    if unresolved.any():
        raise ValueError(
            f"On the way from x[{unresolved.argmax()}], the score changes too fast for the flow to "
            "be followed to 1%. Check that it is continuous in x and t, or pass steps."
        )
    raise ValueError(
        f"The score gave NaN or infinity on {schedule}. If it divides by a σ that rounds to 0, as "
        "√(1 - ᾱ) does, use schedule.sigma(t), or stop short of t = 0."
    )


@compiled
def _solve_by_default(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Array, "2"],
    ts: Float[Array, " saves"] | None,
    key: PRNGKeyArray | None,
) -> tuple[Array, Bool[Array, "2 batch"]]:
    saves = ends[1:] if ts is None else ts
    valid = jnp.isfinite(schedule.sigma(ends)).all() & _in_order(jnp, saves, ends)
    if key is not None:
        valid &= ends[1] < ends[0]
    problem = (schedule, score, x, jnp.where(valid, ends[0], 0), jnp.where(valid, saves, 0))
    states, faults = default_flow(*problem) if key is None else default_sample(*problem, key)
    result = states[0] if ts is None else states.swapaxes(0, 1)
    return jax.vmap(nan_unless)(valid & ~faults.any(axis=0), result), faults


def _run(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Any, "2"],
    saves: Float[Any, " saves"] | None,
    steps: StepsLike,
    stepper: Stepper,
    key: PRNGKeyArray | None = None,
    controller: Any = None,
) -> Array:
    grid = padded(as_rising_steps(schedule, steps, ends), x.dtype)
    result, stable = _solve(
        schedule, as_score(score, x), x, ends, saves, grid, stepper, key, controller
    )
    if is_traced(result):
        return result
    if not stable and controller is not None:
        raise ValueError(
            f"{stepper.name} did not reach t = {ends[1]:g} in {MAX_ADAPTIVE_STEPS:,} steps. A "
            "score that divides by σ is not finite at t = 0, so stop short of that. Otherwise, "
            "loosen the tolerances or use a solver of higher order."
        )
    if not stable:
        raise ValueError(
            f"{stepper.name} is unstable on {schedule}: steps this long blow the state up. Use "
            "more steps, or a grid from time_grid."
        )
    if not np.isfinite(result).all():
        raise ValueError(
            f"{stepper.name} gave NaN or infinity on {schedule}. Either the score is not finite "
            "on the way, or the steps are too long for it. Stop short of t = 0, or use more steps."
        )
    return result


@compiled
def _solve(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Array, "2"],
    ts: Float[Array, " saves"] | None,
    steps: Padded,
    stepper: Stepper,
    key: PRNGKeyArray | None,
    controller: Any,
) -> tuple[Array, Bool[Array, ""]]:
    """The result, and whether the steps were stable or, with a controller, reached the end."""
    direction, noisy = clock_direction(ends[0], ends[1]), key is not None
    saves = ends[1:] if ts is None else ts
    valid = jnp.all(jnp.isfinite(jnp.stack(schedule.rates(ends)))) & _in_order(jnp, saves, ends)
    if steps.equal_steps is None:
        valid &= covers(steps.times, ends)
    if noisy:
        valid &= direction < 0
    # With no time to cover, diffrax does not raise at bad times, or search for a step through NaN.
    ends, saves = (jnp.where(valid, times, 0) for times in (ends, saves))
    grid, first = clock_grid(steps, ends, saves, direction)
    process = Guided(Forward(schedule), score, 1.0 if noisy else 0.5, direction)

    if controller is None:
        path = None
        if key is not None:
            path = GridBrownianPath(grid.times, x.shape, key, levy_area_of(stepper.solver))
        states = integrate_on_grid(process, stepper, grid, x, path, None, first, not noisy)
        problem = jax.lax.stop_gradient((schedule, grid.times, direction))
        stable = is_stable(problem, stepper, x.ndim, noisy)
    else:
        size = jnp.hypot(schedule.alpha(ends[0]), schedule.sigma(ends[0]))
        states, stable = integrate_adaptively(process, stepper, grid, x, size, first, controller)
    result = states[0] if ts is None else states.swapaxes(0, 1)
    return nan_unless(valid & stable, result), stable
