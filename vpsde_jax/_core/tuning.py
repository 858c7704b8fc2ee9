"""How the kernel divides its work. No choice here changes a path by more than rounding."""

import math
from collections.abc import Callable

import jax

from .compiling import Result, compiled

BLOCK = 4  # Consecutive draws that one Philox call yields.


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compiled_kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """`compiled`, using AVX-512 where the CPU has it. XLA stops at 256 bits unless it is asked."""
    return compiled(function, xla_cpu_prefer_vector_width=512)


def rows_per_turn(rows: int, saves: int, lanes: int) -> int:
    """How many steps one turn of the loop fuses. Each save wastes part of a turn."""
    steps_per_save = (rows - saves) / saves
    if steps_per_save < 2:
        return 1
    if _on_cpu():
        return BLOCK
    # Measured on an H200: launches bound a small state, and arithmetic a large one.
    most = min(64 if lanes < 2**21 else 16, max(steps_per_save, BLOCK))
    return 2 ** int(math.log2(most))


def tile_paths(paths: int, times: int, size: int) -> int:
    """How many paths to run at once, in equal tiles. This bounds the memory beside the output."""
    lanes, saved = (2**17, 2**22) if _on_cpu() else (2**24, 2**28)
    tiles = -(-paths // max(1, min(lanes, saved // times) // size))
    return -(-paths // tiles)


def serial_run_length(rows: int) -> int:
    """How many rows of a recurrence to step through in turn. It saves work but adds launches."""
    return 16 if _on_cpu() and rows > 4096 else 1
