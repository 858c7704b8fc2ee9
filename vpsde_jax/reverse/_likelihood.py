"""The log-density of the data, by the instantaneous change of variables.

The flow dz/dθ = v carries the data to noise, and stretches volume at the rate div v. So

    log p(x) = log prior(x at t_max) + ∫ div v dθ + d·log(r at t_max / r at 0),

where the last term undoes the scaling z = x/r of `_defaults.py`. The integral is solved beside z.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key
from .._core.numerics import epsilon
from .._core.snapshot import Snapshot
from .._core.workarounds import with_invariant_inputs
from .._schedules.base import Schedule, as_schedule
from .._schedules.time_grid import StepsLike, is_grid
from .._stepping.grid import as_rising_steps, covers
from .._stepping.stability import FEW_STEPS
from ._defaults import (
    ACCURACY,
    CUT_SHORT,
    FINEST_SCALE,
    Angles,
    AngleSteps,
    Refusals,
    Score,
    error_in_sigmas,
    mean_square,
    polar,
    solve_in_angle,
)
from ._solve import as_batch, as_score, finite_or_refused, nan_where_refused, require_finite_noise

Prior = Callable[[Float[Array, "*shape"]], Float[Array, ""]]
# The states z, and the log of the factor by which the flow has stretched the volume around each.
State = tuple[Float[Array, "batch *shape"], Float[Array, " batch"]]

_STEP_TOLERANCE = 1e-4  # In nats for one coordinate. 100 steps then stay within `ACCURACY`.
_USUAL_LOG_LEVELS = 3.0  # Fixed steps lengthen where log σ/α is further than this from 0.
_UNDERESTIMATE = 10  # In fixed steps between narrow modes, the true error passes the estimate.
_DIRECTIONS_AT_ONCE = 32  # Bounds the memory of an exact divergence.

_TOO_NARROW = (
    "Near x[{state}], the density is too narrow for {dtype} to resolve. Add noise of std 0.001 to "
    "the data, as dequantising does, or use float64."
)
_TOO_LONG = (
    "The steps are too long for x[{state}], near which the score changes fast, as it does between "
    "narrow modes, or jumps. {remedy}"
)
_NOT_FINITE = (
    "The log-density of x[{state}] is NaN or infinite on {schedule}. The prior must be finite, and "
    "so must the score and its derivative wherever σ > 0."
)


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
    remedy = "Leave that state out, or pass a large number of steps."
    if steps is not None:
        steps, remedy = (
            as_rising_steps(schedule, steps, ends),
            "Use more steps, or leave steps out.",
        )
    key = None if key is None else as_key(key)
    density = None if prior is None else _as_prior(prior, x)
    found = _log_prob(schedule, as_score(score, x), density, x, ends, steps, key)
    return finite_or_refused(*found, _NOT_FINITE, schedule=schedule, dtype=x.dtype, remedy=remedy)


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
@with_invariant_inputs
def _log_prob(
    schedule: Schedule,
    score: Score,
    prior: Prior | None,
    x: Float[Array, "batch *shape"],
    ends: Float[Array, "2"],
    steps: Any,
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, " batch"], Refusals]:
    mesh, (radii, angles) = Angles.between(schedule, ends), polar(schedule, ends)
    valid = jnp.isfinite(radii).all() & (covers(steps, ends) if is_grid(steps) else True)
    angles = jnp.where(valid, angles, 0)
    probes = None if key is None else jax.random.rademacher(key, x.shape, x.dtype)

    def slope(angle: Array, state: State) -> State:
        return jax.vmap(partial(_with_divergence, mesh.velocity(score, angle)))(state[0], probes)

    z, controller = x / radii[0], _controller(mesh, steps)
    start = (z, jnp.zeros(len(z), z.dtype))
    (moved, stretch), too_long = solve_in_angle(slope, start, angles[0], angles[1:], controller)

    noised = radii[1] * moved[0]
    if prior is None:
        densities = jax.scipy.stats.norm.logpdf(noised, 0, schedule.sigma(ends[1]))
        density = densities.reshape(len(x), -1).sum(axis=1)
    else:
        density = jax.vmap(prior)(noised).astype(x.dtype)
    result = density + stretch[0] + z[0].size * jnp.log(radii[1] / radii[0])

    # Data of std s has a divergence of θ/s² in each coordinate at the mesh's first angle, so that
    # shows 1/s². Rounding a state costs nats in proportion to 1/s. Using that angle's score for the
    # angles below it costs (θ/s)⁴.
    first = mesh.angles[0]
    sharpness = jax.lax.stop_gradient(slope(first, start)[1]) / (z[0].size * first)
    rounding = (8 * epsilon(z)) ** 2 * mean_square(z) * sharpness
    too_narrow = (rounding > ACCURACY**2) | ((first - angles[0]) ** 2 * sharpness > ACCURACY**0.5)
    cut_short = mesh.cut_short(score, angles[1], z)
    refusals = OrderedDict({_TOO_NARROW: too_narrow, CUT_SHORT: cut_short, _TOO_LONG: too_long})
    return nan_where_refused(result, valid, refusals, (schedule, score, steps)), refusals


def _controller(mesh: Angles, steps: Any) -> AngleSteps:
    """Steps that it chooses, or the given ones, all of whose errors it adds up."""
    if steps is None:
        return AngleSteps(_error_of_chosen_step, _STEP_TOLERANCE)
    if is_grid(steps):
        inner = polar(mesh.schedule, steps[1:-1])[1]
    else:
        # Steps in log σ/α suit data of any scale. These are shortest near a scale of 1.
        levels = jnp.tan(mesh.angles[jnp.array([0, -1])])
        levels = levels.clip(FINEST_SCALE, 1 / FINEST_SCALE).clip(*levels)
        lowest, highest = jnp.arcsinh(jnp.log(levels) / _USUAL_LOG_LEVELS)
        log_levels = _USUAL_LOG_LEVELS * jnp.sinh(jnp.linspace(lowest, highest, steps + 1)[1:-1])
        inner = jnp.arctan(jnp.exp(log_levels))
    # The last step is cut short at the end of the run. Rounding may have disordered the rest.
    nodes = jnp.sort(jnp.append(inner, jnp.pi))
    # In a short run, the error is what an experiment sets out to see, so none is counted.
    return AngleSteps(_error_of_given_step, 0.0 if len(nodes) >= FEW_STEPS else math.inf, nodes)


def _error_of_chosen_step(*step: Any) -> Float[Array, " batch"]:
    """In nats for one coordinate, or in σ if that is larger."""
    error, before, after, span = step
    return jnp.maximum(_in_nats(*step), error_in_sigmas(error[0], before[0], after[0], span))


def _error_of_given_step(*step: Any) -> Float[Array, " batch"]:
    return _UNDERESTIMATE * _in_nats(*step)


def _in_nats(error: State, before: State, after: State, span: tuple[Array, Array]) -> Array:
    """A step's error in the log-density, over √d.

    An error in z moves the log-density by the score times that error. The step itself shows the
    score, since z moves by -tan θ (z + score) dθ.
    """
    z, travel = after[0], (span[1] - span[0]) * jnp.tan((span[0] + span[1]) / 2)
    score = jnp.where(travel > 0, (before[0] - z) / travel, 0) - z
    nats = jnp.abs(error[1]) + jnp.abs((score * error[0]).reshape(len(z), -1).sum(axis=1))
    return nats / math.sqrt(z[0].size)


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
