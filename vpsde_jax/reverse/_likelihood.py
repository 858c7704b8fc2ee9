"""The log-density of the data: that of the noise, and how the flow stretches volume on the way."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, is_traced
from .._core.numerics import epsilon, nan_unless
from .._core.snapshot import Snapshot
from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._schedules.base import Schedule, as_schedule
from .._schedules.time_grid import StepsLike, is_grid
from .._stepping.stability import FEW_STEPS
from ._angle import (
    ACCURACY,
    FINEST_SCALE,
    Angles,
    cut_short_error,
    error_in_sigmas,
    mean_square,
    polar,
    solve_in_angle,
)
from ._grid import as_rising_steps, covers
from ._process import Score, as_batch, as_score, require_finite_noise

Prior = Callable[[Float[Array, "*shape"]], Float[Array, ""]]
# The states z, and the log of the factor by which the flow has stretched the volume around each.
State = tuple[Float[Array, "batch *shape"], Float[Array, " batch"]]

_STEP_TOLERANCE = 1e-4  # In nats for one coordinate. 100 steps then stay within `ACCURACY`.
_USUAL_LOG_LEVELS = 3.0  # A count of steps lengthens where log σ/α is further than this from 0.
_UNDERESTIMATE = 10  # In fixed steps between narrow modes, the true error passes the estimate.
_DIRECTIONS_AT_ONCE = 32  # Bounds the memory of an exact divergence.


def log_prob(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    *,
    prior: Prior | None = None,
    steps: StepsLike | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, " batch"]:
    """The log-density at time 0 of the model that `score` defines.

    The probability flow carries each state to `t_max`, and adds up its divergence on the way. It
    works under `jit`, `vmap`, `grad` and `jvp`. There, what would raise an error gives NaN.

    Args:
        schedule: The forward process. Its β may be infinite at `t_max`.
        score: A JAX function `(x, t)` that gives ∇ log p_t(x) for one state, in that state's shape.
        x: The states at time 0, of shape `(batch, *shape)`.
        prior: A JAX function that gives the log-density of one state at `t_max`, as one number. By
            default, that of N(0, σ²) with the σ of `t_max`.
        steps: By default, the solver chooses them. Otherwise a number of steps, which are spaced by
            the log-SNR, or the times to step to, from 0 to `t_max`. Each calls the score six times.
        key: If given, the divergence is Hutchinson's unbiased estimate, which takes one derivative
            of the score for each call. Without it, the exact one takes one for each coordinate.

    Returns:
        The log-density of each state in nats, of shape (batch,).

    Raises:
        ValueError: If the result is not finite, or if the solver cannot vouch for 0.01·√d
            nats in d coordinates. It does not try to if given fewer than 100 steps.
    """
    x, schedule = as_batch(x), as_schedule(schedule)
    ends = schedule.checked_times([0.0, schedule.t_max], "t_max", x.dtype)
    require_finite_noise(schedule, ends)
    steps = None if steps is None else as_rising_steps(schedule, steps, ends)
    key = None if key is None else as_key(key)
    density = None if prior is None else _as_prior(prior, x)
    result, faults = _log_prob(schedule, as_score(score, x), density, x, ends, steps, key)
    if is_traced(result) or np.isfinite(result).all():
        return result
    unresolved, too_narrow, cut_short = np.asarray(faults)
    if too_narrow.any():
        raise ValueError(
            f"Near x[{too_narrow.argmax()}], the density is too narrow for {x.dtype} to resolve. "
            "Add noise of std 0.001 to the data, as dequantising does, or use float64."
        )
    if cut_short.any():
        raise cut_short_error(schedule, cut_short.argmax())
    if unresolved.any():
        remedy = "Use more steps, or leave steps out."
        if steps is None:
            remedy = "Leave that state out, or pass a large number of steps."
        raise ValueError(
            f"The steps are too long for x[{unresolved.argmax()}], near which the score changes "
            f"fast, as it does between narrow modes, or jumps. {remedy}"
        )
    raise ValueError(
        f"The log-density of x[{np.argmin(np.isfinite(result))}] is NaN or infinite on {schedule}. "
        "The prior must be finite, and so must the score and its derivative wherever σ > 0."
    )


def _as_prior(prior: Prior, x: Float[Any, "batch *shape"]) -> Snapshot:
    if not callable(prior):
        raise ValueError(
            f"prior must be a function that gives a log-density, such as a Mixture's log_prob, not "
            f"a {type(prior).__name__}."
        )

    def checked_prior(state: Array) -> Array:
        result = jnp.asarray(prior(state))
        if result.shape:
            raise ValueError(
                f"prior(x) gets one state, of shape {state.shape}, and must return one number, but "
                f"returned the shape {result.shape}. Sum it over the coordinates."
            )
        return result

    return Snapshot.of(checked_prior, jax.ShapeDtypeStruct(x.shape[1:], x.dtype))


@compiled
def _log_prob(
    schedule: Schedule,
    score: Score,
    prior: Prior | None,
    x: Float[Array, "batch *shape"],
    ends: Float[Array, "2"],
    steps: Any,
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, " batch"], Bool[Array, "3 batch"]]:
    """The log-densities, and where they fail: by long steps, narrow data, or a signal cut short."""
    size, (radii, angles) = math.prod(x.shape[1:]), polar(schedule, ends)
    valid = jnp.isfinite(radii).all() & (covers(steps, ends) if is_grid(steps) else True)
    probes = None if key is None else jax.random.rademacher(key, x.shape, x.dtype)
    (z, stretch), faults = _follow_flow(
        Angles.between(schedule, ends),
        score,
        x / radii[0],
        probes,
        jnp.where(valid, angles, 0),
        steps,
    )

    noised = radii[1] * z
    if prior is None:
        densities = jax.scipy.stats.norm.logpdf(noised, 0, schedule.sigma(ends[1]))
        density = densities.reshape(len(x), -1).sum(axis=1)
    else:
        density = jax.vmap(prior)(noised).astype(x.dtype)
    result = density + stretch + size * jnp.log(radii[1] / radii[0])
    return nan_unless(valid & ~faults.any(axis=0), result), faults


@with_invariant_inputs
def _follow_flow(
    mesh: Angles,
    score: Score,
    z: Float[Array, "batch *shape"],
    probes: Float[Array, "batch *shape"] | None,
    ends: Float[Array, "2"],
    steps: Any,
) -> tuple[State, Bool[Array, "3 batch"]]:
    """The state at the last angle, and `_log_prob`'s faults."""

    def slope(angle: Array, state: State) -> State:
        with_divergence = partial(_with_divergence, mesh.velocity(score, angle))
        return jax.vmap(with_divergence)(state[0], probes)

    start = (z, jnp.zeros(len(z), z.dtype))
    if steps is None:
        saved, unresolved = solve_in_angle(slope, start, ends[0], ends[1:], _error, _STEP_TOLERANCE)
        end = (saved[0][0], saved[1][0])
    else:
        end, unresolved = _in_fixed_steps(slope, start, _nodes(mesh, ends, steps))

    # Data of std s has a divergence of θ/s² in each coordinate at the first call. Rounding a state
    # costs nats in proportion to 1/s, and holding the score below that call to (θ/s)⁴.
    first = mesh.angles[0]
    sharpness = jax.lax.stop_gradient(slope(first, start)[1]) / (z[0].size * first)
    rounding = (8 * epsilon(z)) ** 2 * mean_square(z) * sharpness
    too_narrow = (rounding > ACCURACY**2) | ((first - ends[0]) ** 2 * sharpness > ACCURACY**0.5)
    return end, jnp.stack([unresolved, too_narrow, mesh.cut_short(score, ends[1], z)])


def _error(error: State, before: State, after: State, span: tuple[Array, Array]) -> Array:
    """A step's error in nats for one coordinate, or in σ if that is larger."""
    nats = _in_nats(error, before[0], after[0], span) / math.sqrt(after[0][0].size)
    return jnp.maximum(nats, error_in_sigmas(error[0], before[0], after[0], span))


def _nodes(mesh: Angles, ends: Float[Array, "2"], steps: Any) -> Float[Array, " nodes"]:
    """θ at each node. Steps in log σ/α suit data of any scale. They are shortest near scale 1."""
    if is_grid(steps):
        return polar(mesh.schedule, steps)[1]
    levels = jnp.tan(mesh.angles[jnp.array([0, -1])])
    levels = levels.clip(FINEST_SCALE, 1 / FINEST_SCALE).clip(*levels)
    lowest, highest = jnp.arcsinh(jnp.log(levels) / _USUAL_LOG_LEVELS)
    log_levels = _USUAL_LOG_LEVELS * jnp.sinh(jnp.linspace(lowest, highest, steps + 1)[1:-1])
    return jnp.concatenate([ends[:1], jnp.arctan(jnp.exp(log_levels)), ends[1:]])


def _in_fixed_steps(
    slope: Callable[[Array, State], State], start: State, angles: Float[Array, " nodes"]
) -> tuple[State, Bool[Array, " batch"]]:
    """The last state, and where steps were too long. diffeqsolve would not give their errors."""
    term = diffrax.ODETerm(lambda angle, state, _: slope(jnp.asarray(angle), state))
    solver = with_forward_mode(diffrax.Tsit5())

    @jax.checkpoint
    def step(carry: Any, span: tuple[Array, Array]) -> tuple[Any, Array]:
        before, memory = carry
        state, error, _, memory, _ = solver.step(term, *span, before, None, memory, False)
        return (state, memory), _in_nats(error, before[0], state[0], span)

    with jax.default_matmul_precision("highest"):
        memory = solver.init(term, angles[0], angles[1], start, None)
        (end, _), errors = jax.lax.scan(step, (start, memory), (angles[:-1], angles[1:]))
    too_long = _UNDERESTIMATE * errors.sum(axis=0) > ACCURACY * math.sqrt(start[0][0].size)
    # In a shorter run, the error is what an experiment sets out to see.
    return end, too_long & (len(angles) > FEW_STEPS)


def _in_nats(error: State, before: Array, after: Array, span: tuple[Array, Array]) -> Array:
    """An error in z moves the log-density by the score times that. The step shows the score."""
    travel = (span[1] - span[0]) * jnp.tan((span[0] + span[1]) / 2)
    score = jnp.where(travel > 0, (before - after) / travel, 0) - after
    return jnp.abs(error[1]) + jnp.abs((score * error[0]).reshape(len(after), -1).sum(axis=1))


def _with_divergence(
    field: Callable[[Array], Array], z: Array, probe: Array | None
) -> tuple[Array, Float[Array, ""]]:
    """The field at z, and its Jacobian's trace: exact, or estimated along a probe of ±1."""
    value, pull_back = jax.vjp(field, z)

    def along(direction: Array) -> Array:
        return jnp.sum(direction * pull_back(direction)[0])

    def diagonal_entry(index: Array) -> Array:
        return along(jax.nn.one_hot(index, z.size, dtype=z.dtype).reshape(z.shape))

    if probe is not None:
        return value, along(probe)
    entries = jax.lax.map(diagonal_entry, jnp.arange(z.size), batch_size=_DIRECTIONS_AT_ONCE)
    return value, entries.sum()
