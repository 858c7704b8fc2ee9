"""The kernel: run a step table over many paths, with one normal for each step and lane.

Row k of the table does x += growth[k]·x + Σₛ noise[s, k]·(draw k of stream s). The paths run one
tile at a time, and a tile runs in a loop over the rows. That loop has two forms:

- With few saves it is unrolled. XLA fuses an iteration's rows with the drawing of their normals, so
  no normal is ever stored.
- With many saves an iteration is one row. That would use one normal of a block of four, so the
  normals of many rows are drawn ahead and stored.

The number of iterations depends on shapes alone. On a GPU, a loop whose length depended on the save
times would wait for the host at every iteration.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Complex, Float, Int, UInt32

from .._core.compiling import numpy_promotion
from .._core.meshes import empty_beside, varying_like
from .._core.numerics import counts_up_to, in_any_copy
from .._core.workarounds import drawn_once
from .._noise.source import BLOCK, NoiseSource, PathKeys, from_lanes
from .._stepping.table import StepTable
from .tuning import Tiling, choose_tiling, counting_copies

Lanes = Float[Array, "*lanes"]
State = tuple[Lanes, Float[Array, "times *lanes"]]  # x, and its saves.


class Iterations(NamedTuple):
    """The table as the loop reads it. An iteration runs one group of rows, then writes the state.

    It writes to the place of the next save, so the last write to a place is the one that counts. A
    group with a save inside it runs once for each side of the save, with the other side zeroed.
    """

    group: UInt32[Array, "*iterations"]
    coefficients: Float[Array, "*iterations unroll 1+streams"]  # The growth, then each noise.
    place: UInt32[Array, "*iterations"]
    used: Bool[Array, "*iterations"]  # Those beyond the last save do nothing.

    @property
    def streams(self) -> int:
        return self.coefficients.shape[-1] - 1

    @classmethod
    def of(cls, table: StepTable, unroll: int, count: int) -> "Iterations":
        """`count` iterations, in groups of `unroll` rows."""
        numbers = jnp.arange(count, dtype=jnp.int32)
        coefficients = jnp.concatenate([table.growth[None], table.noise]).T
        if unroll == 1:
            groups, places = numbers, next_saves(table.saves, count)
            inside = numbers[:, None] <= table.saves[-1]
            coefficients = jnp.pad(coefficients, ((0, count - len(coefficients)), (0, 0)))[:, None]
        else:
            # The iteration that ends at a save is its group's, delayed by one for each save before.
            ends = table.saves // unroll + jnp.arange(len(table.saves), dtype=jnp.int32)
            places = next_saves(ends, count)
            groups = numbers - places
            rows = groups[:, None] * unroll + jnp.arange(unroll, dtype=jnp.int32)
            inside = (rows >= table.firsts[places, None]) & (rows <= table.saves[places, None])
            coefficients = coefficients.at[rows].get(mode="clip")
        return cls(
            groups.astype(jnp.uint32),
            jnp.where(inside[..., None], coefficients, 0),
            places.astype(jnp.uint32),
            inside.any(axis=1),
        )


def next_saves(saves: Int[Array, " times"], count: int) -> Int[Array, " count"]:
    """For each number below `count`, the place of the first save not before it, or of the last."""
    return counts_up_to(saves[:-1] + 1, count)


def run_table(
    table: StepTable, means: Float[Array, "times size"], keys: PathKeys, paths: int
) -> Float[Array, "paths times size"]:
    """One path for each of the first `paths` keys.

    The table is linear, so each path is its mean plus the path from x₀ = 0. Stepping that one
    keeps a large x₀ from rounding the noise away.
    """
    return counting_copies(functools.partial(_run_tiles, paths=paths))(table, means, keys)


def _run_tiles(
    table: StepTable, means: Float[Array, "times size"], keys: PathKeys, paths: int, copies: int
) -> Float[Array, "paths times size"]:
    times, size = means.shape
    words = len(table.noise) * table.noise.dtype.itemsize // 4
    tiling = choose_tiling(paths, size, len(table.growth), times, words, copies)
    tile, iterations = tiling.tile, Iterations.of(table, tiling.unroll, tiling.iterations)

    def run_tile(tile_keys: PathKeys) -> Float[Array, "tile times size"]:
        source = NoiseSource.of(tile_keys.take(tile), size)
        noise = _run_from_zero(iterations, source, times, tiling)
        return means + from_lanes(noise, tile * size).reshape(times, tile, size).swapaxes(0, 1)

    def fill_tile(number: Int[Array, ""], output: Array) -> Array:
        # The last tile overlaps the one before it, so that all have one shape.
        first = jnp.minimum(number.astype(jnp.uint32) * tile, jnp.uint32(paths - tile))
        states = run_tile(keys.skip(first))
        return lax.dynamic_update_slice_in_dim(output, states, first, axis=0)

    if tile == paths:
        return run_tile(keys)
    output = empty_beside((paths, times, size), means.dtype, table, means, keys)
    return lax.fori_loop(0, math.ceil(paths / tile), fill_tile, output)


def _run_from_zero(
    iterations: Iterations, source: NoiseSource, times: int, tiling: Tiling
) -> Float[Array, "times *lanes"]:
    """The saves of one tile."""
    lanes, dtype = source.coordinates.shape, iterations.coefficients.dtype
    x = varying_like(jnp.zeros(lanes, dtype), iterations, source)
    # Saves that lie a power of two apart compete for the cache when they are transposed.
    padded = (lanes[0] | 1, lanes[1]) if times > 1 else lanes
    saved = empty_beside((times, *padded), dtype, iterations, source)
    run = _run_unrolled if tiling.unroll > 1 else _run_drawing_ahead
    if tiling.unroll == 1:
        batches = (-1, tiling.ahead // 2, 2)  # Each is drawn at once, and run two rows at a time.
        iterations = jax.tree.map(lambda a: a.reshape(*batches, *a.shape[1:]), iterations)
    _, saved = lax.scan(lambda state, i: (run(source, state, i), None), (x, saved), iterations)[0]
    return saved[:, : lanes[0]]


def _iterate(state: State, iteration: Iterations, normals: Sequence[Sequence[Lanes]]) -> State:
    """Run the rows of one iteration, given each stream's normals, and write the state."""
    x, saved = state
    for (growth, *scales), *draws in zip(iteration.coefficients, *normals, strict=True):
        change = growth * x
        for scale, draw in zip(scales, draws, strict=True):
            change += scale * draw
        x += change
    if len(saved) == 1:
        return x, x[None]
    return x, lax.dynamic_update_index_in_dim(saved, x, iteration.place, axis=0)


def _run_unrolled(source: NoiseSource, state: State, iteration: Iterations) -> State:
    """One iteration of several rows, which draws its normals as it goes."""
    coefficients, streams = iteration.coefficients, iteration.streams
    blocks, dtype = len(coefficients) // BLOCK, coefficients.dtype

    # A vmap calls these later, outside the call that is being traced.
    @numpy_promotion()
    def in_blocks(source: NoiseSource, group: UInt32[Array, ""]) -> list[list[Lanes]]:
        numbers = [group * blocks + block for block in range(blocks)]
        return [source.blocks(stream, numbers, dtype) for stream in range(streams)]

    @numpy_promotion()
    def in_pairs(source: NoiseSource, group: UInt32[Array, ""]) -> list[Complex[Array, "..."]]:
        numbers = group * blocks + jnp.arange(blocks, dtype=jnp.uint32)
        return _stored_pairs(source, streams, numbers, dtype)

    def unpaired(stored: list[Complex[Array, "..."]]) -> list[list[Lanes]]:
        return [[part for pair in pairs for part in (pair.real, pair.imag)] for pairs in stored]

    draw = drawn_once(in_blocks, in_pairs, unpaired)
    return _iterate(state, iteration, draw(source, iteration.group, coefficients))


def _run_drawing_ahead(source: NoiseSource, state: State, batch: Iterations) -> State:
    """Many iterations of one row each. They come in twos, as their stored normals do."""

    def run_two(state: State, inputs: tuple[Iterations, list[Array]]) -> tuple[State, None]:
        two, pairs = inputs
        first, second = (Iterations(*fields) for fields in zip(*two, strict=True))
        state = _iterate(state, first, [[pair.real] for pair in pairs])
        return _iterate(state, second, [[pair.imag] for pair in pairs]), None

    def run_all(state: State) -> State:
        blocks = batch.group.ravel()[::BLOCK] // BLOCK
        pairs = _stored_pairs(source, batch.streams, blocks, batch.coefficients.dtype)
        return lax.scan(run_two, state, (batch, pairs))[0]

    # The table has a spare row for each save, in case it splits a step. Half may go unused.
    return lax.cond(in_any_copy(batch.used[0, 0]), run_all, lambda state: state, state)


def _stored_pairs(
    source: NoiseSource, streams: int, blocks: UInt32[Array, " n"], dtype: Any
) -> list[Complex[Array, "2*n *lanes"]]:
    """For each stream, the draws of the blocks, in order and two to a number."""
    halves = [source.pairs(stream, blocks, dtype) for stream in range(streams)]
    return [lax.collapse(jnp.stack(pairs, axis=1), 0, 2) for pairs in halves]
