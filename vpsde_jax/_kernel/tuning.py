"""How the kernel divides its work. No choice here changes a path by more than rounding.

A lane is one coordinate of one path. `copies` is how many runs a vmap makes at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from .._core.compiling import Result, compiled
from .._noise.source import BLOCK, LANE_WIDTH


class _Budget(NamedTuple):
    """How many numbers to hold at once."""

    lanes: int
    saved: int
    normals: int  # Drawn ahead.
    sums: int  # For a gradient.


_CPU_BUDGET = _Budget(lanes=2**16, saved=2**22, normals=2**20, sums=2**19)
_GPU_BUDGET = _Budget(lanes=2**24, saved=2**28, normals=2**26, sums=2**26)

# Nanoseconds for one lane, on a CPU with AVX-512.
_STEP_COSTS = {4: 0.44, 8: 0.39, 12: 0.34, 16: 0.33}  # For one thread, by the rows in a turn.
_STEP_DRAWN_AHEAD_COST = 0.55  # Drawing ahead is always work for two threads.
_WRITE_COST = 0.25  # Of the state, after each turn.
# XLA gives a turn with fewer draws to one thread.
_THREADED_DRAWS = 2**18 if jax.__version_info__ >= (0, 12) else 2**14
_SMALL_JOB = 2**18  # Fewer draws would not repay the time that a wide turn takes to compile.
_CACHED_SAVES = 2**18  # So many stay in a core's own cache until they are written out.
_FEWEST_LANES = 576  # With fewer, a turn of one row is mostly overhead.


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _budget() -> _Budget:
    return _CPU_BUDGET if _on_cpu() else _GPU_BUDGET


def compiled_kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """`compiled`, using AVX-512 where the CPU has it. XLA stops at 256 bits unless it is asked."""
    return compiled(function, xla_cpu_prefer_vector_width=512)


class Division(NamedTuple):
    """How to run a table over many paths."""

    tile: int  # Paths that run at once.
    width: int  # Rows in a turn of the loop.
    turns: int
    ahead: int = 0  # If a turn is one row, how many rows' normals are drawn at once.


def divide_work(
    paths: int, size: int, rows: int, times: int, words: int = 1, copies: int = 1
) -> Division:
    """The table has a row for the start, one for each step, and `times - 1` to spare.

    A step takes `words` random words for each lane.
    """
    tile, steps = tile_paths(paths, times, size), rows - times + 1
    lanes = tile * size * copies
    width = (
        _width_on_cpu(steps, times, lanes, words)
        if _on_cpu()
        else _width_on_gpu(steps, times, lanes)
    )
    if width > 1:
        return Division(tile, width, count_turns(rows, times, width))
    if _on_cpu():
        cached = max(_FEWEST_LANES, min(_CPU_BUDGET.normals // steps, _CACHED_SAVES // times))
        tile = min(tile, _equal_tile(paths, max(cached // copies, LANE_WIDTH) // size))
    rounds = -(-steps * tile * size * copies // _budget().normals)
    ahead = BLOCK * -(-steps // (BLOCK * rounds))
    return Division(tile, 1, rows + -rows % ahead, ahead)


def tile_paths(paths: int, times: int, size: int) -> int:
    """The most paths to run at once. This bounds the memory beside the output."""
    return _equal_tile(paths, min(_budget().lanes, _budget().saved // times) // size)


def count_turns(rows: int, times: int, width: int) -> int:
    """Each save but the last may make its group of rows take another turn."""
    return -(-rows // width) + times - 1


def lanes_per_sum(rows: int, copies: int) -> int:
    """How many lanes a gradient adds at once to its sums, of which it keeps one for each row."""
    vector = 16 if copies == 1 else 1  # Copies fill a vector too.
    return vector * max(_budget().sums // (rows * copies * vector), 1)


def _equal_tile(paths: int, most: int) -> int:
    tiles = -(-paths // max(1, most))
    tile = -(-paths // tiles)
    # Whole rows of lanes are not padded, which would take a pass of its own.
    return min(tile + -tile % LANE_WIDTH, paths) if tile > 16 * LANE_WIDTH else tile


def _width_on_cpu(steps: int, times: int, lanes: int, words: int) -> int:
    # More words in a turn than the widest has would gain nothing, and take seconds to compile.
    widest = max(_STEP_COSTS) // words if steps * lanes > _SMALL_JOB else BLOCK
    costs = {}
    for width in range(BLOCK, max(widest, BLOCK) + 1, BLOCK):
        threads = 2 if width * words * lanes >= _THREADED_DRAWS else 1
        turn = _STEP_COSTS[width] * width / threads + _WRITE_COST
        costs[width] = turn * count_turns(steps + times - 1, times, width)
    costs[1] = _STEP_DRAWN_AHEAD_COST * steps
    return min(costs, key=costs.__getitem__)


def _width_on_gpu(steps: int, times: int, lanes: int) -> int:
    if steps < 2 * times:
        return 1
    # Measured on an H200: launches bound a small state, and arithmetic a large one.
    most = min(64 if lanes < 2**21 else 16, max(steps / times, BLOCK))
    return 2 ** int(math.log2(most))
