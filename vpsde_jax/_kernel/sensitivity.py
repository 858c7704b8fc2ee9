"""Derivatives of the kernel's paths, which draw the noise again in place of storing it.

From one save to the next, a path does

    x ↦ carry·x + Σₖ weightₖ·zₖ

where the carry is the product of 1 + growth over the rows between, and weightₖ is row k's noise
times that product over the rows after k. So the path's tangent ẋ does

    ẋ ↦ carry·ẋ + (the carry's tangent)·x + Σₖ (the tangent of weightₖ)·zₖ

The last sum is the kernel itself, run on other weights (`_weighted_noise`). It is linear in them,
and reverse mode calls its transpose (`_correlations`). Both modes need only the saved states.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from .._core.affine import AffineMap
from .._core.compiling import numpy_promotion
from .._core.meshes import varying_like
from .._core.workarounds import with_transpose
from .._noise.source import BLOCK, NoiseSource, PathKeys, to_lanes
from .._stepping.table import StepTable
from .loop import next_saves, run_table
from .tuning import counting_copies, lanes_per_sum

run_differentiably = jax.custom_jvp(run_table, nondiff_argnums=(3,))


@functools.partial(run_differentiably.defjvp, symbolic_zeros=True)
@numpy_promotion()
def _run_with_tangents(
    paths: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    table, means, keys = primals
    table_dot, means_dot, _ = tangents
    moved = [dot for dot in table_dot[:2] if not isinstance(dot, SymbolicZero)]
    growth_dot, noise_dot, means_dot = (
        jnp.zeros(dot.shape, dot.dtype) if isinstance(dot, SymbolicZero) else dot
        for dot in (*table_dot[:2], means_dot)
    )
    if not moved:  # Only the means move, as for a derivative in x₀, so no noise is drawn again.
        states = run_differentiably(table, means, keys, paths)
        return states, jnp.broadcast_to(means_dot, states.shape)
    noise = run_differentiably(table, jnp.zeros_like(means), keys, paths)
    return means + noise, means_dot + _path_tangents(table, growth_dot, noise_dot, keys, noise)


def _path_tangents(
    table: StepTable,
    growth_dot: Float[Array, " rows"],
    noise_dot: Float[Array, "streams rows"],
    keys: PathKeys,
    paths: Float[Array, "paths times size"],
) -> Float[Array, "paths times size"]:
    """How `paths`, which start from zero, move when the table does."""
    (carries, _), (carries_dot, weights_dot) = jax.jvp(
        functools.partial(_carries_and_weights, table.firsts, table.saves),
        (table.growth, table.noise),
        (growth_dot, noise_dot),
    )
    sums = with_transpose(
        functools.partial(_weighted_noise, paths.shape),
        counting_copies(functools.partial(_correlations, table.noise.shape)),
        (table.saves, keys),
        weights_dot,
        like=paths,
    )
    states = paths.swapaxes(0, 1)
    earlier = jnp.concatenate([jnp.zeros_like(states[:1]), states[:-1]])
    sources = sums.swapaxes(0, 1) + carries_dot[:, None, None] * earlier

    def propagate(tangent: Array, segment: tuple[Array, Array]) -> tuple[Array, Array]:
        carry, source = segment
        tangent = carry * tangent + source
        return tangent, tangent

    _, tangents = lax.scan(propagate, jnp.zeros_like(sources[0]), (carries, sources))
    return tangents.swapaxes(0, 1)


def _carries_and_weights(
    firsts: Int[Array, " times"],
    saves: Int[Array, " times"],
    growth: Float[Array, " rows"],
    noise: Float[Array, "streams rows"],
) -> tuple[Float[Array, " times"], Float[Array, "streams rows"]]:
    # What survives of each row's noise at the next save is a product that restarts at every save.
    # Going backwards, that is the map s ↦ 1 at a save, and s ↦ (1 + the next growth)·s elsewhere.
    is_save = jnp.zeros_like(growth).at[saves].set(1)
    later_growth = jnp.where(is_save == 1, -1, jnp.roll(growth, -1))
    survival = AffineMap.of_growth(later_growth[::-1], is_save[::-1]).accumulated().shift[::-1]
    return ((1 + growth) * survival)[firsts], noise * survival


def _weighted_noise(
    shape: tuple[int, ...],
    saves: Int[Array, " times"],
    keys: PathKeys,
    weights: Float[Array, "streams rows"],
) -> Float[Array, "paths times size"]:
    """Σ weightₖ·zₖ over the rows since the save before: paths that forget x after each save."""
    growth = jnp.zeros(weights.shape[1], weights.dtype).at[saves + 1].set(-1, mode="drop")
    means = jnp.zeros(shape[1:], weights.dtype)
    return run_table(StepTable(growth, weights, saves), means, keys, shape[0])


def _correlations(
    shape: tuple[int, ...],
    saves: Int[Array, " times"],
    keys: PathKeys,
    cotangents: Float[Array, "paths times size"],
    copies: int,
) -> Float[Array, "streams rows"]:
    """The transpose of `_weighted_noise`: Σ zₖ·(the cotangent at the next save), over the lanes."""
    (streams, rows), (paths, times, size), dtype = shape, cotangents.shape, cotangents.dtype
    blocks = jnp.arange(-(-rows // BLOCK), dtype=jnp.int32)
    # Each row's next save, by its block, its pair in the block, and its place in the pair.
    places = next_saves(saves, BLOCK * len(blocks)).reshape(-1, 2, 2)
    width = lanes_per_sum(rows, copies)
    source = NoiseSource.of(keys.take(paths), size, width)
    cotangents = to_lanes(cotangents.swapaxes(0, 1).reshape(times, -1), width).swapaxes(0, 1)

    def add_lanes(sums: list[Array], some: Any) -> tuple[list[Array], None]:
        """Add the terms of `width` lanes, for every row of the table at once."""
        source, cotangents = jax.tree.map(lambda lanes: lanes[..., None, :], some)
        terms = []
        for stream in range(streams):
            for half, pairs in enumerate(source.pairs(stream, blocks, dtype)):
                even, odd = (
                    cotangents.at[place].get(mode="promise_in_bounds")
                    for place in places[:, half].T
                )
                terms.append(lax.complex(pairs.real * even, pairs.imag * odd))
        return jax.tree.map(jnp.add, sums, terms), None

    zeros = jnp.zeros((len(blocks), 1, cotangents.shape[-1]), dtype)
    start = [varying_like(lax.complex(zeros, zeros), source, cotangents, saves)] * (2 * streams)
    sums, _ = lax.scan(add_lanes, start, (source, cotangents))
    totals = [total.sum(axis=(1, 2)) for total in sums]
    parts = jnp.stack([part for total in totals for part in (total.real, total.imag)])
    # The parts are in order of stream, then of place in the block.
    by_row = parts.reshape(streams, BLOCK, -1).swapaxes(1, 2).reshape(streams, -1)[:, :rows]
    return jnp.where(jnp.arange(rows, dtype=saves.dtype) <= saves[-1], by_row, 0)
