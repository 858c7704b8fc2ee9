"""The reverse SDE and the probability-flow ODE, on diffrax."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_state, is_traced
from .._core.numerics import differentiated_as, nan_unless
from .._core.snapshot import Snapshot
from .._core.workarounds import clock_direction, with_invariant_inputs
from .._schedules.base import OVERSHOOT, Schedule, as_schedule
from .._schedules.default_times import infinite_rate_error
from .._schedules.time_grid import StepsLike, as_steps, is_grid
from .._stepping.brownian import GridBrownianPath
from .._stepping.exact import Exact
from .._stepping.grid import Grid
from .._stepping.integrate import integrate_on_grid
from .._stepping.solvers import Solver, Stepper, as_fixed_stepper, levy_area_of, name_of
from .._stepping.terms import Forward, Process, Span

Score = Callable[[Float[Array, "*shape"], Float[Array, ""]], Float[Array, "*shape"]]


class _Guided(Process):
    """dx = (f - share·g²·score) dt + g dw, from the forward f and g, on the clock direction·t.

    That is T - t, less a constant that would round small times away.
    """

    forward: Forward
    score: Score
    share: float
    direction: Float[Array, ""]

    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array:
        t, span = self._real(t, span)
        score = jax.vmap(self.score, in_axes=(0, None))(x, t).astype(x.dtype)
        guidance = self.share * self.forward.rates(t, span)[1] * score
        return self.direction * (self.forward.drift(t, x, span) - guidance)

    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        return self.forward.diffusion(*self._real(t, span))

    def _real(self, clock: Float[Array, ""], span: Span) -> tuple[Array, Span]:
        one, other = (self.direction * end for end in span)
        start, end = jnp.minimum(one, other), jnp.maximum(one, other)
        t = self.direction * jnp.asarray(clock, end.dtype)
        return differentiated_as(t, jnp.clip(t, start, end)), (start, end)


def sample(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    t_start: ArrayLike,
    t_end: ArrayLike,
    *,
    key: PRNGKeyArray,
    steps: StepsLike = 1000,
    solver: Solver = diffrax.Euler(),
) -> Float[Array, "batch *shape"]:
    """Run the reverse SDE from `t_start` down to `t_end`. `score(x, t)` takes one state of `x`."""
    x, ends = _checked(schedule, x, t_start, t_end, solver)
    if not is_traced(ends) and ends[0] <= ends[1]:
        raise ValueError(
            f"The reverse SDE runs from noise to data, so t_start = {ends[0]:g} must be above "
            f"t_end = {ends[1]:g}. To add noise, use simulate or transition."
        )
    return _run(schedule, score, x, ends, as_key(key), steps, solver)


def flow(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    t_start: ArrayLike,
    t_end: ArrayLike,
    *,
    steps: StepsLike = 100,
    solver: Solver = diffrax.Heun(),
) -> Float[Array, "batch *shape"]:
    """Run the probability-flow ODE, in either direction. `score(x, t)` takes one state of `x`."""
    x, ends = _checked(schedule, x, t_start, t_end, solver)
    return _run(schedule, score, x, ends, None, steps, solver)


def _checked(
    schedule: Schedule, x: Numbers, t_start: Any, t_end: Any, solver: Solver
) -> tuple[Float[Any, "batch *shape"], Float[Any, "2"]]:
    if isinstance(solver, Exact):
        raise ValueError(
            "Exact() knows only the forward process. Use a diffrax solver or, for a Mixture's "
            "flow, reverse.exact_flow."
        )
    x = as_state(x, "x")
    if x.ndim == 0:
        raise ValueError(
            "x must be a batch of states, of shape (batch, ...). For one, use x[None]."
        )
    if np.ndim(t_start) or np.ndim(t_end):
        raise ValueError("t_start and t_end must each be one time. Use jax.vmap for several.")
    ends = as_schedule(schedule).checked_times([t_start, t_end], "t_start or t_end", x.dtype)
    rates = schedule.rates(ends)
    if not is_traced(rates) and (infinite := np.isinf(rates).any(axis=0)).any():
        raise infinite_rate_error(schedule, ends[infinite][0], name_of(solver))
    return x, ends


def _run(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Any, "2"],
    key: PRNGKeyArray | None,
    steps: StepsLike,
    solver: Solver,
) -> Array:
    def checked_score(state: Array, t: Array) -> Array:
        result = score(state, t)
        if (shape := getattr(result, "shape", None)) != state.shape:
            raise ValueError(
                f"score(x, t) gets one state, of shape {state.shape}, and must return that shape, "
                f"but returned {shape}. The first axis of x is the batch."
            )
        return result

    examples = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape[1:], ()))
    current = Snapshot.of(checked_score, *examples)
    steps = as_steps(schedule, _rising(steps), _rising(ends), x.dtype)
    stepper = as_fixed_stepper(solver, x.shape, noisy=key is not None or _is_for_sdes(solver))
    if key is None and _is_for_sdes(solver):
        raise ValueError(
            f"The flow has no noise, and {stepper.name} is for SDEs. Use Heun or Tsit5."
        )
    if is_grid(steps) and not is_traced(steps, ends) and steps[0] > ends.min() * (1 + OVERSHOOT):
        raise ValueError(
            f"The times in steps end at {steps[0]:g}. Extend them to t = {ends.min():g}."
        )
    result, stable = _solve(schedule, current, x, ends, key, steps, stepper)
    if is_traced(result):
        return result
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


def _rising(times: Any) -> Any:
    """Times may be listed from noise to data. A count stays as it is."""
    if not is_grid(times):
        return times
    xp = jnp if is_traced(times) else np
    times = xp.atleast_1d(xp.asarray(times))
    return xp.where(times[:1] > times[-1:], times[::-1], times)


def _is_for_sdes(solver: Any) -> bool:
    structure = getattr(solver, "term_structure", diffrax.AbstractTerm)
    return structure is not diffrax.AbstractTerm and not isinstance(
        solver, diffrax.AbstractRungeKutta
    )


@compiled
def _solve(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Array, "2"],
    key: PRNGKeyArray | None,
    steps: Any,
    stepper: Stepper,
) -> tuple[Array, Bool[Array, ""]]:
    direction = clock_direction(ends[0], ends[1])
    valid = jnp.all(jnp.isfinite(jnp.stack(schedule.rates(ends))))
    if is_grid(steps):
        # Times beyond the ends become empty steps.
        early, late, given = ends.min(), ends.max(), jnp.asarray(steps)
        valid &= jnp.all(jnp.diff(given) >= 0) & (late <= given[-1] * (1 + OVERSHOOT))
        valid &= given[0] <= early * (1 + OVERSHOOT)
        rising = jnp.concatenate([early[None], given[1:-1].clip(early, late), late[None]])
        times = jnp.where(direction > 0, rising, rising[::-1])
    else:
        times = jnp.linspace(ends[0], ends[1], steps + 1)
    grid = Grid(direction * times, jnp.array([len(times) - 1]))
    path = None
    if key is not None:
        path = GridBrownianPath(grid.times, x.shape, key, levy_area_of(stepper.solver))
        valid &= direction < 0
    process = _Guided(Forward(schedule), score, 0.5 if key is None else 1.0, direction)
    stable = _is_stable(
        jax.lax.stop_gradient((schedule, grid.times, direction)), stepper, x.ndim, key is not None
    )
    return nan_unless(valid & stable, integrate_on_grid(process, stepper, grid, x, path)[0]), stable


@with_invariant_inputs
def _is_stable(
    problem: tuple[Schedule, Array, Array], stepper: Stepper, rank: int, noisy: bool
) -> Array:
    """Whether the steps would stay bounded for data from N(0, 1), whose score is linear."""
    schedule, clock, direction = problem

    def variance(t: Array) -> Array:
        return schedule.alpha_bar(t) + schedule.variance(t)

    process = _Guided(
        Forward(schedule), lambda x, t: -x / variance(t), 1.0 if noisy else 0.5, direction
    )

    def response(unit: Array, t0: Array, t1: Array) -> Array:
        x, normal = (jnp.full((1,) * rank, value) for value in unit)
        step = (process, (t0, t1), x, (lambda stream: normal * (stream == 0)) if noisy else None)
        return stepper.step(*step, stepper.init(*step))[0].ravel()[0]

    units = jnp.eye(2, dtype=clock.dtype)
    factor, noise = jax.vmap(jax.vmap(response, (None, 0, 0)), (0, None, None))(
        units, clock[:-1], clock[1:]
    )
    exact = variance(direction * clock)
    amplifies = factor**2 > 1.01 * jnp.maximum(exact[1:] / exact[:-1], 1)
    # Later steps often forget an early overshoot, so it counts only if the end is twice as wide.
    whole = AffineMap.of_growth(factor - 1, variance=noise**2).accumulated()
    inflated = ~(whole.factor[-1] ** 2 * exact[0] + whole.variance[-1] <= 4 * exact[-1])
    return ~(amplifies.any() & inflated)
