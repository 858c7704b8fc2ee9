"""The fused kernel: run a step table over many paths, drawing each normal where it is used."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from .._core.compiling import numpy_promotion
from .._core.meshes import empty_beside, varying_like
from .._core.tuning import BLOCK, rows_per_turn, tile_paths
from .._core.workarounds import drawn_once
from .._noise.keys import PathKeys
from .._noise.source import NoiseSource, from_lanes
from .._stepping.table import StepTable
from .sensitivity import path_tangents


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def run_table(
    table: StepTable, means: Float[Array, "times size"], keys: PathKeys, paths: int
) -> Float[Array, "paths times size"]:
    """One path for each of the first `paths` keys.

    The table is linear, so each path is its mean plus the path from x₀ = 0. Stepping that one
    keeps a large x₀ from rounding the noise away.
    """
    times, size = means.shape
    tile = tile_paths(paths, times, size)

    def run_tile(tile_keys: PathKeys) -> Float[Array, "tile times size"]:
        noise = _run_from_zero(table, NoiseSource.of(tile_keys.take(tile), size))
        return means + from_lanes(noise, tile * size).reshape(times, tile, size).swapaxes(0, 1)

    def fill_tile(number: Int[Array, ""], output: Array) -> Array:
        first = jnp.minimum(number.astype(jnp.uint32) * tile, jnp.uint32(paths - tile))
        states = run_tile(keys.skip(first))
        return lax.dynamic_update_slice_in_dim(output, states, first, axis=0)

    if tile == paths:
        return run_tile(keys)
    output = varying_like(empty_beside(means, (paths, times, size)), table, means, keys)
    return lax.fori_loop(0, -(-paths // tile), fill_tile, output)


def _run_from_zero(table: StepTable, source: NoiseSource) -> Float[Array, "times *lanes"]:
    dtype = table.growth.dtype
    width = rows_per_turn(len(table.growth), len(table.saves), source.coordinates.size)
    coefficients = jnp.concatenate([table.growth[None], table.noise])
    coefficients = jnp.pad(coefficients, ((0, 0), (0, width)))

    # A few lanes cannot fill a vector. If most steps are saved anyway, vectorise over the steps.
    ahead = []
    if width == 1 and source.coordinates.size < 8:
        numbers = jnp.arange(len(table.growth), dtype=jnp.int32)
        ahead = [source.draw(stream, numbers, dtype) for stream in range(len(table.noise))]

    def draws(stream: int, turn: Int[Array, ""]) -> list[Float[Array, "*lanes"]]:
        if ahead:
            return [ahead[stream][turn]]
        if width == 1:
            return [source.draw(stream, turn, dtype)]
        blocks = (turn * (width // BLOCK) + offset for offset in range(width // BLOCK))
        return [normal for block in blocks for normal in source.block(stream, block, dtype)]

    def run_to_save(x: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        first, last = bounds

        def run_turn(turn: Int[Array, ""], x: Float[Array, "*lanes"]) -> Float[Array, "*lanes"]:
            # A turn that straddles a save is run on each side of it, with the other rows zeroed.
            rows = turn * width + jnp.arange(width, dtype=turn.dtype)
            window = lax.dynamic_slice_in_dim(coefficients, turn * width, width, axis=1)
            growth, *noise = jnp.where((rows >= first) & (rows <= last), window, 0)
            normals = drawn_once(
                [draws(stream, turn) for stream in range(len(noise))], window, turn
            )
            for row in range(width):
                change = growth[row] * x
                for scales, stream in zip(noise, normals, strict=True):
                    change += scales[row] * stream[row]
                x += change
            return x

        x = lax.fori_loop(first // width, last // width + 1, run_turn, x)
        return x, x

    start = varying_like(jnp.zeros(source.coordinates.shape, dtype), table, source)
    return lax.scan(run_to_save, start, (table.firsts, table.saves))[1]


@functools.partial(run_table.defjvp, symbolic_zeros=True)
@numpy_promotion()
def _run_table_jvp(
    paths: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    table, means, keys = primals
    table_dot, means_dot, _ = tangents
    moved = [dot for dot in table_dot[:2] if not isinstance(dot, SymbolicZero)]
    growth_dot, noise_dot, means_dot = (
        jnp.zeros(dot.shape, dot.dtype) if isinstance(dot, SymbolicZero) else dot
        for dot in (*table_dot[:2], means_dot)
    )
    if not moved:
        states = run_table(table, means, keys, paths)
        return states, jnp.broadcast_to(means_dot, states.shape)
    noise = run_table(table, jnp.zeros_like(means), keys, paths)
    return means + noise, means_dot + path_tangents(
        table, growth_dot, noise_dot, keys.take(paths), noise
    )
