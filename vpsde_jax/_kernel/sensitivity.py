"""Derivatives of the kernel's paths that draw the noise again in place of storing it.

Between two saves, x ↦ carry·x + Σₖ weightₖ·zₖ. That is linear in the weights, so JAX can
transpose its tangent for reverse mode, and needs only the saved states to do so.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from .._core.affine import AffineMap
from .._core.meshes import varying_like
from .._core.tuning import rows_per_turn
from .._noise.source import NoiseSource
from .._stepping.table import StepTable


def path_tangents(
    table: StepTable,
    growth_dot: Float[Array, " rows"],
    noise_dot: Float[Array, "streams rows"],
    keys: UInt32[Array, "paths words"],
    paths: Float[Array, "paths times size"],
) -> Float[Array, "paths times size"]:
    """How `paths`, which start from zero, move when the table does."""
    count, times, size = paths.shape
    (carries, _), (carries_dot, weights_dot) = jax.jvp(
        functools.partial(_carries_and_weights, table.firsts, table.saves),
        (table.growth, table.noise),
        (growth_dot, noise_dot),
    )
    states = paths.swapaxes(0, 1).reshape(times, -1)
    earlier = jnp.concatenate([jnp.zeros_like(states[:1]), states[:-1]])
    sources = _weighted_noise(weights_dot, table.saves, NoiseSource.of(keys, size))
    sources = sources[:, : count * size] + carries_dot[:, None] * earlier

    def propagate(tangent: Array, segment: tuple[Array, Array]) -> tuple[Array, Array]:
        carry, source = segment
        tangent = carry * tangent + source
        return tangent, tangent

    _, tangents = lax.scan(propagate, jnp.zeros_like(sources[0]), (carries, sources))
    return tangents.reshape(times, count, size).swapaxes(0, 1)


def _carries_and_weights(
    firsts: Int[Array, " times"],
    saves: Int[Array, " times"],
    growth: Float[Array, " rows"],
    noise: Float[Array, "streams rows"],
) -> tuple[Float[Array, " times"], Float[Array, "streams rows"]]:
    # What survives of each row's noise at the next save: a product that restarts at every save.
    is_save = jnp.zeros_like(growth).at[saves].set(1)
    later_growth = jnp.where(is_save == 1, -1, jnp.roll(growth, -1))
    survival = AffineMap.of_growth(later_growth[::-1], is_save[::-1]).accumulated().shift[::-1]
    return ((1 + growth) * survival)[firsts], noise * survival


def _weighted_noise(
    weights: Float[Array, "streams rows"], saves: Int[Array, " times"], source: NoiseSource
) -> Float[Array, "times lanes"]:
    """Σ weightₖ·zₖ over the rows of each segment between saves."""
    rows, times = weights.shape[1], len(saves)
    width = rows_per_turn(rows, times, source.coordinates.size)
    # Reverse mode needs a fixed number of turns: one per group of rows, and one more per save.
    turns = jnp.arange(-(-rows // width) + times - 1, dtype=saves.dtype)
    last_turns = saves // width + jnp.arange(times, dtype=saves.dtype)
    segments = jnp.minimum(jnp.searchsorted(last_turns, turns), times - 1)
    numbers = ((turns - segments) * width)[:, None] + jnp.arange(width, dtype=saves.dtype)
    inside = jnp.searchsorted(saves, numbers) == segments[:, None]
    turn_weights = jnp.where(inside, weights[:, jnp.minimum(numbers, rows - 1)], 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_turn(sums: Array, turn: tuple[Array, Array, Array]) -> tuple[Array, None]:
        segment, numbers, weights = turn
        total = sum(
            jnp.dot(
                scales,
                source.draw(stream, numbers, sums.dtype).reshape(width, -1),
                precision="highest",
            )
            for stream, scales in enumerate(weights)
        )
        return sums.at[segment].add(total, mode="promise_in_bounds"), None

    sums = varying_like(
        jnp.zeros((times, source.coordinates.size), weights.dtype), weights, source, saves
    )
    return lax.scan(add_turn, sums, (segments, numbers, turn_weights.swapaxes(0, 1)))[0]
