"""How the kernel divides its work. A choice here changes only the rounding of a path.

A lane is one coordinate of one path, and a tile is the paths that run at once. `unroll` is how many
rows of the table one iteration of the loop runs, and `copies` is how many runs a vmap makes.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from .._core.compiling import compiled, numpy_promotion
from .._noise.source import BLOCK, LANE_WIDTH


class _Budget(NamedTuple):
    """How many numbers to hold at once."""

    lanes: int
    saved: int
    normals: int  # Drawn ahead.
    sums: int  # For a gradient.


_CPU_BUDGET = _Budget(lanes=2**16, saved=2**22, normals=2**20, sums=2**19)
_GPU_BUDGET = _Budget(lanes=2**24, saved=2**28, normals=2**26, sums=2**26)

# Costs for one lane, measured on a CPU with AVX-512. Only their ratios matter.
_ROW_COSTS = {4: 0.44, 8: 0.39, 12: 0.34, 16: 0.33}  # On one thread, by the unroll.
_DRAWN_AHEAD_COST = 0.55  # Of a row whose normals are stored first, which takes two threads.
_WRITE_COST = 0.25  # Of the state, after each iteration.
# XLA shares an iteration between threads only if it has this many draws.
_THREADED_DRAWS = 2**18
_SMALL_JOB = 2**18  # Fewer draws would not repay the time that unrolling takes to compile.
_CACHED_SAVES = 2**18  # So many stay in a core's own cache until they are written out.
_FEWEST_LANES = 576  # With fewer, an iteration of one row is mostly overhead.
# A thread's tile has this many lanes and draws at least, beside which its launch costs little.
_THREAD_LANES, _THREAD_DRAWS = 2**10, 2**20

# AVX-512, where the CPU has it. XLA stops at 256 bits unless it is asked.
KERNEL_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _budget() -> _Budget:
    return _CPU_BUDGET if _on_cpu() else _GPU_BUDGET


def compiled_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`compiled`, with the options for a long loop over many lanes."""
    return compiled(function, **KERNEL_OPTIONS)


class Tiling(NamedTuple):
    """How to run a table over many paths."""

    tile: int  # Paths that run at once.
    unroll: int  # Rows in an iteration of the loop: 1, or a whole number of blocks.
    iterations: int
    ahead: int = 0  # If `unroll` is 1, how many rows' normals are drawn at once.


def choose_tiling(
    paths: int, size: int, rows: int, times: int, words: int = 1, copies: int = 1
) -> Tiling:
    """For `paths` states of `size` coordinates, each of which takes `words` random words a row.

    The table has a row for the start, one for each step, and `times - 1` to spare.
    """
    tile, steps = tile_paths(paths, times, size), rows - times + 1
    lanes = tile * size * copies
    if _on_cpu():
        unroll = _unroll_on_cpu(steps, times, lanes, words)
    else:
        unroll = _unroll_on_gpu(steps, times, lanes)
    if unroll > 1:
        return Tiling(tile, unroll, count_iterations(rows, times, unroll))
    if _on_cpu():
        # A smaller tile keeps its normals and its saves in the cache.
        cached = max(_FEWEST_LANES, min(_CPU_BUDGET.normals // steps, _CACHED_SAVES // times))
        tile = min(tile, _equal_tile(paths, max(cached // copies, LANE_WIDTH) // size))
    batches = math.ceil(steps * tile * size * copies / _budget().normals)
    ahead = BLOCK * math.ceil(steps / (BLOCK * batches))
    return Tiling(tile, 1, ahead * math.ceil(rows / ahead), ahead)


def tile_paths(paths: int, times: int, size: int) -> int:
    """The most paths to run at once. This bounds the memory beside the output."""
    return _equal_tile(paths, min(_budget().lanes, _budget().saved // times) // size)


def thread_tile(paths: int, size: int, rows: int, times: int) -> int:
    """How many paths a thread runs at once: the same for any `paths` that fill half a tile."""
    lanes = max(_THREAD_LANES, _THREAD_DRAWS // rows // LANE_WIDTH * LANE_WIDTH)
    # An even count: drawing ahead halves the tile, and one path more would pad a row of lanes.
    tile = tile_paths(max(lanes // (2 * size) * 2, 1), times, size)
    return tile if 2 * paths >= tile else paths


def fits_a_tile(numbers: int) -> bool:
    """Whether a path with so many saved numbers is small enough for each thread to hold its own."""
    return numbers <= _CPU_BUDGET.saved


def tiles_per_task(tiles: int, numbers: int) -> int:
    """How many tiles of so many saved numbers a thread launches at once. Each task costs a wait."""
    return max(min(math.ceil(tiles / (os.cpu_count() or 1)), _CACHED_SAVES // numbers), 1)


def count_iterations(rows: int, times: int, unroll: int) -> int:
    """Each save but the last may make its group of rows take another iteration."""
    return math.ceil(rows / unroll) + times - 1


def lanes_per_sum(rows: int, copies: int) -> int:
    """How many lanes a gradient adds at once to its sums, of which it keeps one for each row."""
    vector = 16 if copies == 1 else 1  # Copies fill a vector too.
    return vector * max(_budget().sums // (rows * copies * vector), 1)


def _equal_tile(paths: int, most: int) -> int:
    """The size of the fewest equal tiles, of about `most` paths at most, that cover `paths`."""
    tiles = math.ceil(paths / max(1, most))
    tile = math.ceil(paths / tiles)
    # Whole rows of lanes need no padding, which would take a pass of its own. Rounding up to them
    # adds under a sixteenth to a tile this large.
    return min(tile + -tile % LANE_WIDTH, paths) if tile > 16 * LANE_WIDTH else tile


def _unroll_on_cpu(steps: int, times: int, lanes: int, words: int) -> int:
    """The cheapest. Unrolling spreads an iteration's cost, but each save repeats an iteration."""

    def cost(unroll: int) -> float:
        if unroll == 1:
            return _DRAWN_AHEAD_COST * steps
        threads = 2 if unroll * words * lanes >= _THREADED_DRAWS else 1
        iterations = count_iterations(steps + times - 1, times, unroll)
        return iterations * (_ROW_COSTS[unroll] * unroll / threads + _WRITE_COST)

    # More words than the longest unroll has would gain nothing, and take seconds to compile.
    most = max(max(_ROW_COSTS) // words, BLOCK) if steps * lanes > _SMALL_JOB else BLOCK
    return min([*range(BLOCK, most + 1, BLOCK), 1], key=cost)


def _unroll_on_gpu(steps: int, times: int, lanes: int) -> int:
    """A power of two near the steps between saves."""
    if steps < 2 * times:
        return 1
    # Measured on an H200: launches bound a small state, and arithmetic a large one.
    most = min(64 if lanes < 2**21 else 16, max(steps / times, BLOCK))
    return 2 ** int(math.log2(most))


def counting_copies(function: Callable[..., Array], copies: int = 1) -> Callable[..., Array]:
    """`function(*args, copies=...)`, told how many calls any vmaps make of it at once."""
    # A vmap traces it again later, outside the call that made it.
    told = numpy_promotion()(functools.partial(function, copies=copies))
    counted = jax.custom_batching.custom_vmap(told)

    @counted.def_vmap
    def count(size: int, mapped: list[Any], *args: Any) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))

        def each(*args: Any, copies: int) -> Array:
            return jax.vmap(functools.partial(function, copies=copies), axes)(*args)

        return counting_copies(each, copies * size)(*args), True

    return counted
