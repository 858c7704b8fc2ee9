"""The fused kernel: run a step table over many paths, with one normal for each step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float, Int, UInt32

from .._core.compiling import numpy_promotion
from .._core.meshes import empty_beside, varying_like
from .._core.workarounds import drawn_once
from .._noise.source import NoiseSource, PathKeys, from_lanes
from .._stepping.table import StepTable
from .batching import counting_copies, in_any_copy
from .tuning import BLOCK, Division, divide_work
from .turns import Turns

Lanes = Float[Array, "*lanes"]
State = tuple[Lanes, Float[Array, "times *lanes"]]  # x, and its saves.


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
    division = divide_work(paths, size, len(table.growth), times, words, copies)
    tile, turns = division.tile, Turns.of(table, division.width, division.turns)

    def run_tile(tile_keys: PathKeys) -> Float[Array, "tile times size"]:
        source = NoiseSource.of(tile_keys.take(tile), size)
        noise = _run_from_zero(turns, source, times, division)
        return means + from_lanes(noise, tile * size).reshape(times, tile, size).swapaxes(0, 1)

    def fill_tile(number: Int[Array, ""], output: Array) -> Array:
        first = jnp.minimum(number.astype(jnp.uint32) * tile, jnp.uint32(paths - tile))
        states = run_tile(keys.skip(first))
        return lax.dynamic_update_slice_in_dim(output, states, first, axis=0)

    if tile == paths:
        return run_tile(keys)
    output = empty_beside((paths, times, size), means.dtype, table, means, keys)
    return lax.fori_loop(0, -(-paths // tile), fill_tile, output)


def _run_from_zero(
    turns: Turns, source: NoiseSource, times: int, division: Division
) -> Float[Array, "times *lanes"]:
    lanes, dtype = source.coordinates.shape, turns.coefficients.dtype
    x = varying_like(jnp.zeros(lanes, dtype), turns, source)
    # Saves that lie a power of two apart compete for the cache when they are transposed.
    padded = (lanes[0] | 1, lanes[1]) if times > 1 else lanes
    saved = empty_beside((times, *padded), dtype, turns, source)
    if division.width > 1:
        run = functools.partial(_turn_drawing_as_it_goes, source)
    else:
        run = functools.partial(_turns_drawing_ahead, source)
        rounds = (-1, division.ahead // 2, 2)  # Each is drawn at once, and taken two by two.
        turns = jax.tree.map(lambda field: field.reshape(*rounds, *field.shape[1:]), turns)
    (_, saved), _ = lax.scan(lambda state, some: (run(state, some), None), (x, saved), turns)
    return saved[:, : lanes[0]]


def _take_turn(state: State, turn: Turns, normals: Sequence[Sequence[Lanes]]) -> State:
    """Take the turn's steps, given each stream's normals."""
    x, saved = state
    for (growth, *scales), *draws in zip(turn.coefficients, *normals, strict=True):
        change = growth * x
        for scale, draw in zip(scales, draws, strict=True):
            change += scale * draw
        x += change
    if len(saved) == 1:
        return x, x[None]
    return x, lax.dynamic_update_index_in_dim(saved, x, turn.place, axis=0)


def _turn_drawing_as_it_goes(source: NoiseSource, state: State, turn: Turns) -> State:
    """For steps that are seldom saved. XLA makes one loop of the turn, and stores no normal."""
    width, streams, dtype = len(turn.coefficients), turn.streams, turn.coefficients.dtype
    blocks = width // BLOCK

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
    return _take_turn(state, turn, draw(source, turn.group, turn.coefficients))


def _turns_drawing_ahead(source: NoiseSource, state: State, turns: Turns) -> State:
    """For turns of one step, which come in twos. Each would use one normal of a block."""

    def take_two(state: State, inputs: tuple[Turns, list[Array]]) -> tuple[State, None]:
        two, pairs = inputs
        first, second = (Turns(*fields) for fields in zip(*two, strict=True))
        state = _take_turn(state, first, [[pair.real] for pair in pairs])
        return _take_turn(state, second, [[pair.imag] for pair in pairs]), None

    def take_all(state: State) -> State:
        blocks = turns.group.ravel()[::BLOCK] // BLOCK
        pairs = _stored_pairs(source, turns.streams, blocks, turns.coefficients.dtype)
        return lax.scan(take_two, state, (turns, pairs))[0]

    # The table has a spare row for each save, in case it splits a step. That may be half of it.
    return lax.cond(in_any_copy(turns.used[0, 0]), take_all, lambda state: state, state)


def _stored_pairs(
    source: NoiseSource, streams: int, blocks: UInt32[Array, " n"], dtype: Any
) -> list[Complex[Array, "2*n *lanes"]]:
    """For each stream, the draws of the blocks, in order and two to a number."""
    halves = [source.pairs(stream, blocks, dtype) for stream in range(streams)]
    return [lax.collapse(jnp.stack(pairs, axis=1), 0, 2) for pairs in halves]
