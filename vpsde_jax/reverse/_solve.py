"""`sample` and `flow`: the checks on their input, and a scheme that the caller names.

With the forward drift f = -½βx and diffusion g, both solve

    dx = (f - share·g²·score) dt + g dw.

The reverse SDE has a share of 1, and runs from noise to data. The probability flow has a share of ½
and no noise, and runs either way. Both have the marginals of the forward process.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_state, is_traced
from .._core.memory import require_memory
from .._core.numerics import differentiated_as, nan_unless
from .._core.snapshot import Snapshot
from .._core.workarounds import time_direction, with_invariant_inputs
from .._kernel.tuning import compiled_kernel
from .._schedules.base import Schedule, as_schedule
from .._schedules.time_grid import KARRAS_POWER, LEAST_NOISE, StepsLike, infinite_rate_error
from .._stepping.grid import Grid, as_rising_steps, covers, grid_between, padded_nodes
from .._stepping.path import MAX_ODE_STEPS, integrate_adaptively, integrate_on_grid
from .._stepping.solvers import Exact, Solver, Stepper, as_stepper, name_of
from .._stepping.stability import is_stable_in_reverse
from .._stepping.table import take_steps
from .._stepping.terms import Forward, Process, Span
from ._defaults import SAMPLE_STEPS, Refusals, Score, default_flow, default_sample

_FLOW_STEPS = 100  # For a solver that is given alone.
_NUDGE = 0.3  # How far from the first state a controller's extra one is, in the states' size.

_UNSTABLE = (
    "{solver} is unstable on {schedule}: steps this long blow the state up. Use more steps, or a "
    "grid from time_grid."
)
_UNFINISHED = (
    "{solver} did not reach t = {end:g} in {limit:,} steps. A score that divides by σ is not "
    "finite at t = 0, so stop short of that. Otherwise, loosen the tolerances or use a solver of "
    "higher order."
)
_SCHEME_NOT_FINITE = (
    "{solver} gave NaN or infinity on {schedule}. Either the score is not finite on the way, or "
    "the steps are too long for it. Stop short of t = 0, or use more steps."
)
_SCORE_NOT_FINITE = (
    "The score gave NaN or infinity on {schedule}. If it divides by a σ that rounds to 0, as "
    "√(1 - ᾱ) does, use schedule.sigma(t), or stop short of t = 0."
)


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

    It works under `jit`, `vmap`, `grad` and `jvp`. There, what would raise an error gives NaN.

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
    return _run(schedule, score, x, (t_start, t_end), ts, as_key(key), steps, solver, None)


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
    return _run(schedule, score, x, (t_start, t_end), ts, None, steps, solver, stepsize_controller)


class _Scheme(NamedTuple):
    """The steps that a caller asked for."""

    stepper: Stepper
    nodes: Float[Any, " nodes"]  # Rising times, padded.
    controller: Any


def _run(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    span: tuple[Any, Any],
    ts: Numbers | None,
    key: PRNGKeyArray | None,
    steps: StepsLike | None,
    solver: Solver | None,
    controller: Any,
) -> Array:
    """Check the input and solve: the reverse SDE if there is a `key`, and otherwise the flow."""
    x, noisy = as_batch(x), key is not None
    ends = _as_ends(schedule, span, x.dtype, noisy)
    if ts is not None:
        ts = _as_saves(schedule, ts, ends)
        require_memory((len(ts), *x.shape), x.dtype, "Save fewer times.")

    if steps is None and solver is None and controller is None:
        require_finite_noise(schedule, ends)
        scheme, not_finite = None, _SCORE_NOT_FINITE
    else:
        if solver is None:
            solver = diffrax.Euler() if noisy else diffrax.Heun()
        _require_fit(schedule, ends, solver, noisy)
        stepper = as_stepper(solver, x.shape, controller, noisy)
        if steps is None:
            count = SAMPLE_STEPS if noisy else _FLOW_STEPS
            # Otherwise one equal step may span the whole scale of the data, as it does in EDM.
            steps = count if schedule.preserves_variance else _karras_times(schedule, ends, count)
        nodes = padded_nodes(as_rising_steps(schedule, steps, ends), ends)
        scheme, not_finite = _Scheme(stepper, nodes, controller), _SCHEME_NOT_FINITE

    result, refusals = _solve(schedule, as_score(score, x), x, ends, ts, key, scheme)
    words = {"solver": type(solver).__name__, "end": ends[1], "limit": MAX_ODE_STEPS}
    return finite_or_refused(result, refusals, not_finite, schedule=schedule, **words)


@compiled_kernel
def _solve(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Array, "2"],
    ts: Float[Array, " saves"] | None,
    key: PRNGKeyArray | None,
    scheme: _Scheme | None,
) -> tuple[Array, Refusals]:
    # These repeat `_run`'s checks, for traced input.
    saves = ends[1:] if ts is None else ts
    valid = jnp.isfinite(schedule.sigma(ends)).all() & _in_order(jnp, saves, ends)
    if key is not None:
        valid &= ends[1] < ends[0]
    if scheme is not None:
        valid &= jnp.isfinite(jnp.stack(schedule.rates(ends))).all() & covers(scheme.nodes, ends)
    inputs = (schedule, score, ends, ts, scheme)
    # With no time to cover, a controller does not search for a step through NaN.
    ends, saves = (jnp.where(valid, times, 0) for times in (ends, saves))

    if scheme is not None:
        states, refusals = _take_scheme(schedule, score, x, ends, saves, key, scheme)
    elif key is not None:
        states, refusals = default_sample(schedule, score, x, ends[0], saves, key)
    else:
        states, refusals = default_flow(schedule, score, x, ends[0], saves)
    result = states[0] if ts is None else states.swapaxes(0, 1)
    return nan_where_refused(result, valid, refusals, inputs), refusals


def _take_scheme(
    schedule: Schedule,
    score: Score,
    x: Array,
    ends: Float[Array, "2"],
    saves: Float[Array, " saves"],
    key: PRNGKeyArray | None,
    scheme: _Scheme,
) -> tuple[Float[Array, "saves batch *shape"], Refusals]:
    """The states at the saves, by the caller's own scheme."""
    (stepper, nodes, controller), noisy = scheme, key is not None
    direction = time_direction(ends[0], ends[1])
    grid, first = grid_between(direction * ends, direction * nodes[1:-1], direction * saves)
    process = _Reverse(Forward(schedule), score, noisy, direction)

    if controller is None:
        # The steps that count, moved to the front.
        times = grid.times[jnp.minimum(first + jnp.arange(len(grid.times)), grid.saves[-1])]
        states = integrate_on_grid(process, stepper, Grid(times, grid.saves - first), x, key)
        problem = lax.stop_gradient((schedule, grid.times, direction))
        return states, OrderedDict({_UNSTABLE: ~_is_stable(*problem, stepper, x.ndim, noisy)})

    # The controller watches the states and not their derivatives, so it would stride past states
    # at rest, such as zeros under a centred score. One more state beside them is not at rest.
    size = jnp.hypot(schedule.alpha(ends[0]), schedule.sigma(ends[0]))
    nudge = _NUDGE * size * jnp.cos(jnp.arange(x[0].size, dtype=x.dtype)).reshape(x[:1].shape)
    x = jnp.concatenate([x, lax.stop_gradient(x[:1] + nudge)])
    # The grid sets only the first step, which must be positive even in a run of no length.
    span, saves = (grid.times[first], grid.times[-1]), grid.times[grid.saves]
    first_step = lax.stop_gradient(jnp.diff(grid.times, append=span[1] + 1)[first])
    states, reached = integrate_adaptively(
        process, stepper.solver, controller, x, span, saves, first_step, None
    )
    return states[:, :-1], OrderedDict({_UNFINISHED: ~reached})


class _Reverse(Process):
    """The reverse SDE or the flow, for a batch, in the signed time s = direction·t.

    Solvers need a time that rises. The usual T - t would round small times away.
    """

    forward: Forward
    score: Score
    noisy: bool
    direction: Float[Array, ""]

    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array:
        t, span = self._unsigned(t, span)
        # A gradient would otherwise keep a network's activations for many steps at once.
        score = jax.checkpoint(lambda x, t: self.score(x, t), prevent_cse=False)
        scores = jax.vmap(score, in_axes=(0, None))(x, t).astype(x.dtype)
        pull = (1.0 if self.noisy else 0.5) * self.forward.rates(t, span)[1] * scores
        return self.direction * (self.forward.drift(t, x, span) - pull)

    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        return self.forward.diffusion(*self._unsigned(t, span))

    def _unsigned(self, s: Float[Array, ""], span: Span) -> tuple[Array, Span]:
        """The time t, held inside the step against rounding, and the step's ends in order."""
        one, other = (self.direction * end for end in span)
        start, end = jnp.minimum(one, other), jnp.maximum(one, other)
        t = self.direction * jnp.asarray(s, end.dtype)
        return differentiated_as(t, jnp.clip(t, start, end)), (start, end)


@with_invariant_inputs
def _is_stable(
    schedule: Schedule, times: Array, direction: Array, stepper: Stepper, rank: int, noisy: bool
) -> Bool[Array, ""]:
    """Judge the steps on data from N(0, 1). Its score is linear, so they are affine maps."""

    def variance(t: Array) -> Array:
        return schedule.alpha_bar(t) + schedule.variance(t)

    process = _Reverse(Forward(schedule), lambda x, t: -x / variance(t), noisy, direction)

    def response(unit: Float[Array, "2"]) -> Float[Array, " n"]:
        x, normal = (jnp.full((1,) * rank, value) for value in unit)
        normals = (lambda stream: normal * (stream == 0)) if noisy else None
        return take_steps(process, stepper, times[:-1], times[1:], x, normals)

    factor, noise = jax.vmap(response)(jnp.eye(2, dtype=times.dtype))
    steps = AffineMap.of_growth(factor - 1, variance=noise**2)
    return is_stable_in_reverse(steps, variance(direction * times))


@compiled
def _karras_times(schedule: Schedule, ends: Float[Array, "2"], count: int) -> Float[Array, " n"]:
    """Times that are evenly spaced in (σ/α)^(1/ρ). Unlike `time_grid`, this can be traced."""
    schedule, ends = lax.stop_gradient((schedule, jnp.sort(ends)))
    low, high = jnp.exp(-schedule.log_snr(ends) / 2)
    low = jnp.where(low > 0, low, jnp.minimum(LEAST_NOISE, high / 10))
    roots = jnp.linspace(low ** (1 / KARRAS_POWER), high ** (1 / KARRAS_POWER), count + 1)[1:-1]
    # Rounding may ask for a level just beyond the schedule's range, which has no time.
    inner = jnp.nan_to_num(schedule.time_at(-2 * KARRAS_POWER * jnp.log(roots)))
    return jnp.concatenate([ends[:1], lax.cummax(inner).clip(*ends), ends[1:]])


def nan_where_refused(result: Array, valid: Array, refusals: Refusals, inputs: Any) -> Array:
    """Under a trace nothing can be raised, so each state that would be refused becomes NaN."""
    # A run that is not valid takes no step, so this is how NaN reaches the derivatives in `inputs`.
    total = sum(leaf.sum() for leaf in jax.tree.leaves(inputs) if eqx.is_inexact_array(leaf))
    result = differentiated_as(result + jnp.where(valid, 0, total).astype(result.dtype), result)
    accepted = jnp.full(len(result), valid)
    for refused in refusals.values():
        accepted &= ~refused
    return jax.vmap(nan_unless)(accepted, result)


def finite_or_refused(result: Array, refusals: Refusals, otherwise: str, **words: Any) -> Array:
    """Raise the first refusal that applies, or `otherwise`, if a concrete result is not finite."""
    if is_traced(result) or (finite := np.isfinite(np.asarray(result))).all():
        return result
    not_finite = ~finite.reshape(len(result), -1).all(axis=1)
    reasons: list[tuple[str, Any]] = [*refusals.items(), (otherwise, not_finite)]
    message, states = next(reason for reason in reasons if np.any(reason[1]))
    raise ValueError(message.format(state=np.argmax(states), **words))


def as_batch(x: Numbers) -> Float[Any, "batch *shape"]:
    x = as_state(x, "x")
    if x.ndim == 0:
        raise ValueError(
            "x must be a batch of states, of shape (batch, ...). For one, use x[None]."
        )
    return x


def as_score(score: Score, x: Float[Any, "batch *shape"]) -> Snapshot:
    """The score as it is now, for one state of `x`."""

    def checked_score(state: Array, t: Array) -> Array:
        result = score(state, t)
        if (shape := getattr(result, "shape", None)) != state.shape:
            raise ValueError(
                f"score(x, t) gets one state, of shape {state.shape}, and must return that shape, "
                f"but returned {shape}. The first axis of x is the batch."
            )
        return result

    examples = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape[1:], ()))
    return Snapshot.of(checked_score, *examples)


def _as_ends(schedule: Schedule, span: tuple[Any, Any], dtype: Any, noisy: bool) -> Float[Any, "2"]:
    if np.ndim(span[0]) or np.ndim(span[1]):
        raise ValueError("t_start and t_end must each be one time. Use jax.vmap for several.")
    ends = as_schedule(schedule).checked_times(list(span), "t_start or t_end", dtype)
    if noisy and not is_traced(ends) and ends[0] <= ends[1]:
        raise ValueError(
            f"The reverse SDE runs from noise to data, so t_start = {ends[0]:g} must be above "
            f"t_end = {ends[1]:g}. To add noise, use simulate or transition."
        )
    return ends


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


def require_finite_noise(schedule: Schedule, ends: Float[Any, "2"]) -> None:
    sigma = Schedule.sigma(schedule, ends)
    if not is_traced(sigma) and np.isinf(np.asarray(sigma)).any():
        raise ValueError(
            f"σ is infinite at t = {np.max(ends):g} on {schedule}, so the state has no law there. "
            "Stop short of that, or use a process whose σ stays finite, such as the one that it "
            "unscales."
        )


def _require_fit(schedule: Schedule, ends: Float[Any, "2"], solver: Solver, noisy: bool) -> None:
    """Refuse a solver that is for another equation, or ends at which no solver can step."""
    if isinstance(solver, Exact):
        raise ValueError(
            "Exact() knows only the forward process. Use a diffrax solver or, for a Mixture's "
            "flow, reverse.exact_flow."
        )
    rates = schedule.rates(ends)
    if not is_traced(rates) and (infinite := np.isinf(np.asarray(rates)).any(axis=0)).any():
        raise infinite_rate_error(schedule, ends[infinite][0], name_of(solver))
    # A solver for SDEs declares that it takes a drift and a noise. Runge-Kutta solvers take any.
    if noisy or not isinstance(solver, Solver) or isinstance(solver, diffrax.AbstractRungeKutta):
        return
    if solver.term_structure is not diffrax.AbstractTerm:
        raise ValueError(
            f"The flow has no noise, and {name_of(solver)} is for SDEs. Use Heun or Tsit5."
        )
