"""A direct call on a CPU: one program for a tile of paths, which the host's threads run in turn.

Compiling takes longer than most runs do. This program does not know the number of paths, so it
serves any. It needs only the plan's shapes, so it compiles while the plan is traced.
"""

import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.compiling import KEPT, is_tracing
from .._noise.source import PathKeys, splits_piecewise
from .._stepping.table import StepTable
from .loop import run_table
from .tuning import KERNEL_OPTIONS, compiled_kernel, fits_a_tile, thread_tile, tiles_per_task

# JAX's modes are those of the calling thread, so these only compile and run what it has traced.
_THREADS = ThreadPoolExecutor(thread_name_prefix="vpsde")
_ALIGNMENT = 64  # In bytes. JAX copies a NumPy array that is not aligned to this.


class Shapes(NamedTuple):
    """All that the program knows of a plan and a key."""

    noise: tuple[int, ...]  # The table's streams and rows.
    means: tuple[int, ...]  # The times, then the shape of a state.
    dtype: Any
    key_dtype: Any


def can_use_threads(key: PRNGKeyArray, means_shape: tuple[int, ...]) -> bool:
    """Whether the call is direct, its result belongs on the host, and its paths go in tiles."""
    one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    direct = not is_tracing() and jax.sharding.get_abstract_mesh().empty
    return one_cpu and direct and splits_piecewise(key) and fits_a_tile(math.prod(means_shape))


def start_compiling(shapes: Shapes, paths: int) -> tuple[int, Future[Any]]:
    """The size of a tile, and its program, which may not be ready yet."""
    tile = thread_tile(paths, math.prod(shapes.means[1:]), shapes.noise[1], shapes.means[0])
    return tile, _program(shapes, tile)


@functools.lru_cache(KEPT)
def _program(shapes: Shapes, tile: int) -> Future[Any]:
    def run_tile(table: StepTable, means: Array, key: PRNGKeyArray, first: Array) -> Array:
        keys = PathKeys.of(key, tile).skip(first)
        return run_table(table, means.reshape(len(means), -1), keys, tile).reshape(-1, *means.shape)

    like = jax.ShapeDtypeStruct
    growth, noise = like(shapes.noise[1:], shapes.dtype), like(shapes.noise, shapes.dtype)
    table = StepTable(growth, noise, like(shapes.means[:1], np.int32))
    means, key = like(shapes.means, shapes.dtype), like((), shapes.key_dtype)
    kernel = jax.jit(compiled_kernel(run_tile), compiler_options=KERNEL_OPTIONS)
    return _THREADS.submit(kernel.lower(table, means, key, np.uint32(0)).compile)


register_backend_cache(_program, "vpsde_jax's tiles")  # For `jax.clear_caches`.


def run_on_threads(
    table: StepTable, means: Float[Array, "times *shape"], key: PRNGKeyArray, paths: int
) -> Float[Array, "paths times *shape"]:
    """One path for each key of `jax.random.split(key, paths)`."""
    shapes = Shapes(table.noise.shape, means.shape, means.dtype, key.dtype)
    tile, program = start_compiling(shapes, paths)
    run_tile = functools.partial(program.result(), table, means, key)
    if tile == paths:
        return run_tile(np.uint32(0))
    output = _aligned_empty((paths, *means.shape), means.dtype)

    def fill_tiles(firsts: range) -> None:
        launched = [run_tile(np.uint32(first)) for first in firsts]
        for first, states in zip(firsts, launched, strict=True):
            output[first : first + tile] = np.asarray(states)[: paths - first]

    firsts = range(0, paths, tile)
    count = tiles_per_task(len(firsts), tile * means.size)
    tasks = [firsts[number : number + count] for number in range(0, len(firsts), count)]
    if len(tasks) == 1:
        fill_tiles(firsts)
    else:
        list(_THREADS.map(fill_tiles, tasks))
    return jax.device_put(output, may_alias=True)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Unlike XLA, NumPy asks Linux for huge pages, which makes a large output quicker to fill."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
