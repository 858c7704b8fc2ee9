"""The log-density of the data, by the probability flow.

Write α = r cos θ and σ = r sin θ. For z = x/r, the flow of every process is then
dz/dθ = -tan θ (z + r·score). No β appears, so one that jumps or is infinite does no harm.
"""

import math
from collections.abc import Callable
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
from ._grid import as_rising_steps, covers
from ._process import Score, as_batch, as_score

Prior = Callable[[Float[Array, "*shape"]], Float[Array, ""]]
# The states z, and the log of the factor by which the flow has stretched the volume around each.
State = tuple[Float[Array, "batch *shape"], Float[Array, " batch"]]

# The score is called between these values of σ/α. At 0 a noise prediction over σ is infinite, and
# at infinity the slope is 0·∞.
_LEAST_LEVEL, _MOST_LEVEL = 1e-4, 1e4
_USUAL_LOG_LEVELS = 3.0  # Steps lengthen where log σ/α is further than this from 0.
_TOLERANCE = 0.01  # On the solver's estimate of its own error, in nats for one coordinate.
_UNDERESTIMATE = 10  # Between narrow modes, the true error is larger than the estimate.
_LEAST_DATA_SIZE = 5.0
_DIRECTIONS_AT_ONCE = 32  # Bounds the memory of an exact divergence.


def log_prob(
    schedule: Schedule,
    score: Score,
    x: Numbers,
    *,
    prior: Prior | None = None,
    steps: StepsLike = 100,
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
        steps: A number of steps, which are spaced by the log-SNR, or the times to step to, from 0
            to `t_max`. Each step calls the score six times. If 100 or more prove too few, a
            direct call takes 4 and then 16 times as many.
        key: If given, the divergence is Hutchinson's unbiased estimate, which takes one derivative
            of the score for each call. Without it, the exact one takes one for each coordinate.

    Returns:
        The log-density of each state in nats, of shape (batch,).

    Raises:
        ValueError: If the result is not finite, or if the solver cannot vouch for 0.01·√d
            nats in d coordinates. It does not try to with fewer than 100 steps.
    """
    x, schedule = as_batch(x), as_schedule(schedule)
    ends = schedule.checked_times([0.0, schedule.t_max], "t_max", x.dtype)
    if not is_traced(sigma := schedule.sigma(ends)) and np.isinf(sigma).any():
        raise ValueError(
            f"σ is infinite at the end of {schedule}, so there is no prior there. Use a process "
            "whose σ stays finite, such as the one that it unscales."
        )
    steps = as_rising_steps(schedule, steps, ends)
    key = None if key is None else as_key(key)
    density = None if prior is None else _as_prior(prior, x)
    current = as_score(score, x)
    for attempt in _attempts(steps):
        result, (unresolved, too_narrow, cut_short) = _log_prob(
            schedule, current, density, x, ends, attempt, key
        )
        if is_traced(result):
            return result
        if np.any(too_narrow | cut_short) or not np.any(unresolved):
            break
    if np.any(too_narrow):
        raise ValueError(
            f"Near x[{np.argmax(too_narrow)}], the density is too narrow to follow from σ/α = "
            f"{_LEAST_LEVEL:g}, where the score is first called. Scale the data up, or add noise "
            "of std 0.001 to it, as dequantising does."
        )
    if np.any(cut_short):
        raise ValueError(
            f"On {schedule}, α drops to 0 while x[{np.argmax(cut_short)}] still shows through the "
            "noise, and no flow can follow that. Scale the data to a size of about 1, and let "
            "α/σ fall below 0.02 before any β of 1."
        )
    if np.any(unresolved):
        raise ValueError(
            f"The steps are too long for x[{np.argmax(unresolved)}], near which the score changes "
            "fast, as it does between narrow modes, or jumps, as it does if a network rounds t. "
            f"Use more steps than {len(attempt) - 1 if is_grid(attempt) else attempt:,}."
        )
    if not np.isfinite(result).all():
        raise ValueError(
            f"The log-density of x[{np.argmin(np.isfinite(result))}] is NaN or infinite on "
            f"{schedule}. The score and its derivative must be finite from σ/α = {_LEAST_LEVEL:g} "
            "on, and the prior must be finite. If they are, use more steps."
        )
    return result


def _attempts(steps: Any) -> list[Any]:
    """The steps to try in turn, until some are short enough."""
    return [steps] if is_grid(steps) else [steps, 4 * steps, 16 * steps]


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
    size, sigma = math.prod(x.shape[1:]), schedule.sigma(ends)
    first_radius, last_radius = jnp.hypot(schedule.alpha(ends), sigma)
    probes = None if key is None else jax.random.rademacher(key, x.shape, x.dtype)
    angles = _angles(schedule, ends, steps)
    (z, stretch), error, first_stretch = _follow_flow(
        schedule, score, x / first_radius, probes, ends, angles
    )

    noised = last_radius * z
    if prior is None:
        density = jax.scipy.stats.norm.logpdf(noised, 0, sigma[1]).reshape(len(x), -1).sum(axis=1)
    else:
        density = jax.vmap(prior)(noised).astype(x.dtype)
    result = density + stretch + size * jnp.log(last_radius / first_radius)
    # In a shorter run, the error is what an experiment sets out to see.
    tolerance = _TOLERANCE * math.sqrt(size)
    unresolved = (_UNDERESTIMATE * error > tolerance) & (len(angles) > FEW_STEPS)
    # Below the first call the score is held fixed. The error goes as the square of the stretch.
    held = jnp.maximum(jnp.arctan(jnp.exp(_log_levels(schedule, ends)[0])) - angles[0], 0)
    held_stretch = first_stretch * (held / jnp.maximum(angles[1] - angles[0], _LEAST_LEVEL)) ** 2
    too_narrow = 16 * held_stretch**2 / size > tolerance
    valid = covers(steps, ends) if is_grid(steps) else True
    # One slope bridges the angles past the last call. Its error is the square of the signal there,
    # and the data may be larger than the states that were given.
    jump = angles[-1] - _angle_of(schedule, _time_of(schedule, ends, angles[-1]))
    squares = jnp.mean(x.reshape(len(x), -1) ** 2, axis=1)
    cut_short = jump**2 * jnp.maximum(squares, _LEAST_DATA_SIZE**2) > _TOLERANCE
    faults = jnp.stack([unresolved, too_narrow, cut_short])
    return nan_unless(valid & ~faults.any(axis=0), result), faults


def _angles(schedule: Schedule, ends: Float[Array, "2"], steps: Any) -> Float[Array, " nodes"]:
    """θ at each node. Steps in log σ/α suit data of any scale. They are shortest near scale 1."""
    if is_grid(steps):
        return _angle_of(schedule, steps)
    first, last = _angle_of(schedule, ends)
    lowest, highest = jnp.arcsinh(_log_levels(schedule, ends) / _USUAL_LOG_LEVELS)
    log_levels = _USUAL_LOG_LEVELS * jnp.sinh(jnp.linspace(lowest, highest, steps + 1)[1:-1])
    inner = jnp.arctan(jnp.exp(log_levels))
    return jnp.concatenate([first[None], inner, last[None]])


def _angle_of(schedule: Schedule, t: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return jnp.arctan2(schedule.sigma(t), schedule.alpha(t))


def _time_of(schedule: Schedule, ends: Float[Array, "2"], angle: Array) -> Float[Array, ""]:
    """The time at which θ is `angle`, or the nearest at which the score can be called."""
    lowest, highest = jnp.arctan(jnp.exp(_log_levels(schedule, ends)))
    log_snr = -2 * jnp.log(jnp.tan(jnp.clip(angle, lowest, highest)))
    most, least = jax.lax.stop_gradient(schedule).log_snr(jax.lax.stop_gradient(ends))
    t = schedule.time_at(jnp.clip(log_snr, least, most))
    # α may fall to 0 from one representable time to the next.
    return jnp.where(schedule.alpha(t) > 0, t, t * (1 - epsilon(t)))


def _log_levels(schedule: Schedule, ends: Float[Array, "2"]) -> Float[Array, "2"]:
    """The range of log σ/α in which the score is called. It only places the nodes."""
    own = -jax.lax.stop_gradient(schedule).log_snr(jax.lax.stop_gradient(ends)) / 2
    usable = jnp.clip(own, math.log(_LEAST_LEVEL), math.log(_MOST_LEVEL))
    # A process that has noise at both ends keeps its whole range.
    return jnp.where(jnp.isfinite(own).all(), own, jnp.clip(usable, own[0], own[1]))


@with_invariant_inputs
def _follow_flow(
    schedule: Schedule,
    score: Score,
    z: Float[Array, "batch *shape"],
    probes: Float[Array, "batch *shape"] | None,
    ends: Float[Array, "2"],
    angles: Float[Array, " nodes"],
) -> tuple[State, Float[Array, " batch"], Float[Array, " batch"]]:
    """The state at the last angle, an estimate of the error in nats, and the first stretch."""

    def slope(angle: Array, state: State, _: None) -> State:
        t = _time_of(schedule, ends, angle)
        alpha, sigma = schedule.alpha(t), schedule.sigma(t)
        radius, level = jnp.hypot(alpha, sigma), jnp.minimum(sigma / alpha, jnp.abs(jnp.tan(angle)))

        def velocity(z: Array) -> Array:
            return -level * (z + radius * score(radius * z, t).astype(z.dtype))

        return jax.vmap(lambda z, probe: _with_divergence(velocity, z, probe))(state[0], probes)

    term, solver = diffrax.ODETerm(slope), with_forward_mode(diffrax.Tsit5())  # type: ignore[arg-type]

    # diffeqsolve would not give the error estimates of fixed steps.
    @jax.checkpoint
    def step(carry: Any, span: tuple[Array, Array]) -> tuple[Any, Any]:
        before, memory = carry
        state, error, _, memory, _ = solver.step(term, *span, before, None, memory, False)
        return (state, memory), (_in_nats(error, before[0], state[0], span), state[1])

    start = (z, jnp.zeros(len(z), z.dtype))
    with jax.default_matmul_precision("highest"):
        memory = solver.init(term, angles[0], angles[1], start, None)
        (end, _), (errors, stretches) = jax.lax.scan(
            step, (start, memory), (angles[:-1], angles[1:])
        )
    return end, *jax.lax.stop_gradient((errors.sum(axis=0), stretches[0]))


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
