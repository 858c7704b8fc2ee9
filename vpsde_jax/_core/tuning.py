"""How the kernel divides its work. No choice here changes a path by more than rounding."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from .compiling import Result, compiled

BLOCK = 4  # Consecutive draws that one Philox call yields.
LANE_WIDTH = 64  # Lanes in a row.

# Nanoseconds for one lane, on a CPU with AVX-512.
_STEP_COSTS = {4: 0.44, 8: 0.39, 12: 0.34, 16: 0.33}  # For one thread, by the rows in a turn.
_STEP_DRAWN_AHEAD_COST = 0.55  # Drawing ahead is always work for two threads.
_WRITE_COST = 0.25  # Of the state, after each turn.
# XLA gives a turn with fewer draws to one thread.
_THREADED_DRAWS = 2**18 if jax.__version_info__ >= (0, 12) else 2**14
_FEWEST_LANES = 576  # With fewer, a turn of one row is mostly overhead.


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compiled_kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """`compiled`, using AVX-512 where the CPU has it. XLA stops at 256 bits unless it is asked."""
    return compiled(function, xla_cpu_prefer_vector_width=512)


class Division(NamedTuple):
    """How to run a table over many paths."""

    tile: int  # Paths that run at once.
    width: int  # Rows in a turn of the loop.
    turns: int
    ahead: int = 0  # If a turn is one row, how many rows' normals are drawn at once.


def divide_work(paths: int, size: int, rows: int, times: int) -> Division:
    """The table has a row for the start, one for each step, and `times - 1` to spare."""
    tile, steps = tile_paths(paths, times, size), rows - times + 1
    if (width := _rows_per_turn(rows, times, tile * size)) > 1:
        return Division(tile, width, _turns(rows, times, width))
    stored = 2**20 if _on_cpu() else 2**26
    if _on_cpu():
        # The normals and the saves should stay in the cache until they are used.
        lanes = max(_FEWEST_LANES, min(stored // steps, 2**18 // times))
        tile = _equal_tile(paths, lanes // size)
    rounds = -(-steps * tile * size // stored)
    ahead = BLOCK * -(-steps // (BLOCK * rounds))
    return Division(tile, 1, rows + -rows % ahead, ahead)


def tile_paths(paths: int, times: int, size: int) -> int:
    """The most paths to run at once. This bounds the memory beside the output."""
    lanes, saved = (2**16, 2**22) if _on_cpu() else (2**24, 2**28)
    return _equal_tile(paths, min(lanes, saved // times) // size)


def _equal_tile(paths: int, most: int) -> int:
    tiles = -(-paths // max(1, most))
    tile = -(-paths // tiles)
    # A tile of whole rows of lanes is not padded, which would take a pass of its own.
    return min(tile + -tile % LANE_WIDTH, paths) if tile > 16 * LANE_WIDTH else tile


def _turns(rows: int, times: int, width: int) -> int:
    """Each save but the last may make its group of rows take another turn."""
    return -(-rows // width) + times - 1


def _rows_per_turn(rows: int, times: int, lanes: int) -> int:
    """The width that should be quickest."""
    steps = rows - times + 1
    if not _on_cpu():
        if steps < 2 * times:
            return 1
        # Measured on an H200: launches bound a small state, and arithmetic a large one.
        most = min(64 if lanes < 2**21 else 16, max(steps / times, BLOCK))
        return 2 ** int(math.log2(most))
    # A small job would not repay the time that a wide turn takes to compile.
    widths = _STEP_COSTS if rows * lanes > 2**18 else [BLOCK]
    costs = {}
    for width in widths:
        threads = 2 if width * lanes >= _THREADED_DRAWS else 1
        costs[width] = (_STEP_COSTS[width] * width / threads + _WRITE_COST) * _turns(
            rows, times, width
        )
    costs[1] = _STEP_DRAWN_AHEAD_COST * steps
    return min(costs, key=costs.__getitem__)


def lanes_per_sum(rows: int) -> int:
    """How many lanes a gradient adds at once to its sums, of which it keeps one for each row."""
    vectors = (2**19 if _on_cpu() else 2**26) // rows // 16
    return 16 * max(vectors, 1)


def serial_run_length(rows: int) -> int:
    """How many rows of a recurrence to step through in turn. It saves work but adds launches."""
    return 16 if _on_cpu() and rows > 4096 else 1
