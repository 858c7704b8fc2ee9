"""The flow and the reverse SDE for a caller who names no scheme. Neither reads β."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.meshes import varying_like
from .._core.numerics import differentiated_as, safe_sqrt
from .._core.workarounds import with_invariant_inputs
from .._noise.source import Stream, standard_normal
from .._schedules.base import Schedule
from ._angle import FINEST_SCALE, Angles, error_in_sigmas, polar, solve_in_angle
from ._process import Score

SAMPLE_STEPS = 1000
_BLOCK = 25  # A gradient keeps one state for each block of steps, and works the rest out again.
_STEP_TOLERANCE = 3e-4  # In σ. The usual 30 steps then stay within `ACCURACY`.

# The states at each save; and for each state, whether it is unresolved, and whether cut short.
Run = tuple[Float[Array, "saves batch *shape"], Bool[Array, "2 batch"]]


@with_invariant_inputs
def default_flow(
    schedule: Schedule, score: Score, x: Array, start: Float[Array, ""], ts: Float[Array, " saves"]
) -> Run:
    """Error-controlled steps in the angle."""
    times = jnp.append(start, ts)
    mesh, (radii, angles) = (
        Angles.between(schedule, times[jnp.array([0, -1])]),
        polar(schedule, times),
    )
    # diffrax refuses angles that rounding has put out of order.
    in_order = jnp.where(ts[-1] > start, lax.cummax(angles), lax.cummin(angles))
    angles = differentiated_as(angles, in_order)

    def slope(angle: Array, z: Array) -> Array:
        return jax.vmap(mesh.velocity(score, angle))(z)

    def after_instant(z: Array, radius: Array, elapsed: Array) -> Array:
        """z, with the derivative in time that the angle cannot give."""
        pull = z + radius * jax.vmap(score, (0, None))(radius * z, mesh.times[0]).astype(z.dtype)
        return differentiated_as(z - elapsed * lax.stop_gradient(pull / (2 * radius**2)), z)

    # At σ = 0 the angle has an infinite slope, and over no time the solver takes no step.
    singular = (angles == 0) | (angles[0] == angles[-1])
    rates = jnp.where(singular, lax.stop_gradient(schedule.rates(times)[1]), 0)
    instants = rates * (times - lax.stop_gradient(times))
    z = after_instant(x / radii[0], radii[0], -instants[0])
    saved, unresolved = solve_in_angle(
        slope, z, angles[0], angles[1:], error_in_sigmas, _STEP_TOLERANCE
    )
    states = jax.vmap(lambda z, r, dt: r * after_instant(z, r, dt))(saved, radii[1:], instants[1:])
    data = jnp.where(ts[-1] > start, z, saved[-1])
    return states, jnp.stack([unresolved, mesh.cut_short(score, angles.max(), data)])


def default_sample(
    schedule: Schedule,
    score: Score,
    x: Array,
    start: Float[Array, ""],
    ts: Float[Array, " saves"],
    key: PRNGKeyArray,
) -> Run:
    """Ancestral steps, evenly spaced in the log-SNR.

    If x(t) = f·x(s) + N(0, v), Tweedie's formula gives the mean of x(s) as (x(t) + v·score)/f. Its
    variance is v/f² if the data is wide, and less by the ratio of the SNRs if the data is a point.
    A step takes the geometric mean of the two, which leaves no first-order bias at the data.
    """
    mesh = Angles.between(schedule, jnp.stack([start, ts[-1]]))
    # Above the mesh there is only noise, so a state keeps its z down to there.
    wanted = jnp.append(start, ts)
    reached = jnp.where(wanted > mesh.times[-1], mesh.times[-1], wanted)
    (radii, angles), reached_radii = polar(schedule, wanted), polar(schedule, reached)[0]

    fixed, (first, last) = lax.stop_gradient((schedule, (reached[0], reached[-1])))
    least = FINEST_SCALE * jnp.minimum(jnp.tan(mesh.angles[-1]), 1) + jnp.finfo(x.dtype).tiny

    def log_level(t: Array) -> Array:
        return jnp.log(fixed.sigma(t) / fixed.alpha(t) + least)

    known = jnp.append(last, mesh.times)
    levels = log_level(known)
    count = SAMPLE_STEPS + (1 - len(ts)) % _BLOCK  # The saves then fill the last block.
    nodes = jnp.interp(jnp.linspace(levels[-1], levels[0], count + 1)[1:-1], levels, known)
    # For derivatives, the grid stretches with its ends.
    share = (nodes - last) / jnp.where(first > last, first - last, 1)
    nodes = differentiated_as(
        share * reached[0] + (1 - share) * reached[-1], nodes.clip(last, first)
    )

    # The last save ends the grid, and any other splits a step.
    times = jnp.concatenate([reached[:1], nodes, reached[1:]])
    order = jnp.argsort(-times, stable=True)
    times, saves_before = times[order], jnp.cumsum(order >= count)[:-1]
    maps = schedule.map_between(times[1:], times[:-1])
    narrowing = jnp.exp(jnp.diff(log_level(lax.stop_gradient(times))))
    stds = safe_sqrt(maps.variance * narrowing)
    called = differentiated_as(times, jnp.maximum(times, mesh.times[0]))[:-1]
    words = jax.random.key_data(key)

    def step(carry: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[Any, None]:
        (x, saved), (number, place, t, factor, variance, std) = carry, row
        scores = jax.vmap(score, (0, None))(x, t).astype(x.dtype)
        noise = standard_normal(words, x.shape, x.dtype, Stream.INCREMENT, number)
        x = (x + variance * scores + std * noise) / factor
        return (x, lax.dynamic_update_index_in_dim(saved, x, place, 0)), None

    @partial(jax.checkpoint, prevent_cse=False)
    def block(carry: tuple[Array, Array], rows: tuple[Array, ...]) -> tuple[Any, None]:
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, rows)

    numbers = jnp.arange(1, len(times), dtype=jnp.int32)
    rows = (numbers, saves_before, called, maps.factor, maps.variance, stds)
    x = x * (reached_radii[0] / radii[0])
    carry = tuple(
        varying_like(y, x, score, rows, words) for y in (x, jnp.zeros((len(ts), *x.shape), x.dtype))
    )
    with jax.default_matmul_precision("highest"):
        (_, saved), _ = lax.scan(block, carry, tuple(row.reshape(-1, _BLOCK) for row in rows))
    states = jax.vmap(jnp.multiply)(saved, radii[1:] / reached_radii[1:])
    cut_short = mesh.cut_short(score, angles[0], states[-1] / radii[-1])
    return states, jnp.stack([jnp.zeros_like(cut_short), cut_short])
