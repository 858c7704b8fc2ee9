"""What this package does only because of a fault or a gap in JAX, XLA or diffrax.

Each has a test in tests/test_workarounds.py that fails once it is no longer needed.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from .meshes import varying_axes

Result = TypeVar("Result")

_SHARING_PAYS = 8  # With fewer tables than this, drawing again is quicker than storing the normals.


def new_view(leaf: Any) -> Any:
    """JAX 0.10 to 0.12 remember, by its identity, the type to which a NumPy array was converted.

    After a float32 trace has captured one, using it under `enable_x64` crashes. A new view is safe.
    """
    return leaf.view() if type(leaf) is np.ndarray else leaf


def high_word(multiplier: np.uint32, x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The upper 32 bits of the product."""
    if jax.__version_info__ >= (0, 12) or jax.device_count() == 1:
        return lax.mulhi(multiplier, x)
    # Before JAX 0.12, mulhi fails to compile in a program that is sharded.
    x_high, x_low, high, low = x >> 16, x & 0xFFFF, multiplier >> 16, multiplier & 0xFFFF
    middle = x_high * low + (x_low * low >> 16)
    return x_high * high + (middle >> 16) + (x_low * high + (middle & 0xFFFF) >> 16)


@jax.custom_batching.custom_vmap
def drawn_once(normals: Any, coefficients: Array, turn: Array) -> Any:
    """The normals. Under a vmap over tables alone, XLA would draw them again for each table."""
    return normals


@drawn_once.def_vmap
def _share_draws(
    size: int, mapped: list[Any], normals: Any, _: Array, turn: Array
) -> tuple[Any, Any]:
    if size < _SHARING_PAYS or any(jax.tree.leaves(mapped[0])):
        return normals, mapped[0]
    # JAX 0.10 fuses across an optimization_barrier, but not across a branch that is always taken.
    zeros = functools.partial(jax.tree.map, jnp.zeros_like)
    return lax.cond(jnp.all(turn >= 0), lambda same: same, zeros, normals), mapped[0]


def with_invariant_inputs(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that runs diffrax, whose loops refuse values that vary inside `shard_map`.

    Given such values, each device works through every device's inputs, and keeps its own result.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        axes = tuple(sorted(varying_axes(args)))
        if not axes:
            return function(*args)
        varying, rest = eqx.partition(args, lambda leaf: bool(varying_axes(leaf)))
        own = lax.axis_index(axes)

        def from_every_device(leaf: Array) -> Array:
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                words = from_every_device(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
            rows = jnp.zeros((lax.axis_size(axes), *leaf.shape), leaf.dtype)
            return lax.psum(rows.at[own].set(leaf), axes)

        inputs = jax.tree.map(from_every_device, varying)
        results = lax.map(lambda each: function(*eqx.combine(each, rest)), inputs)
        return jax.tree.map(lambda rows: rows[own], results)

    return call


def with_forward_mode(tree: Result) -> Result:
    """Any Runge-Kutta solvers in `tree`, with a loop over stages that has both modes of AD."""
    import diffrax  # Slow to import, and most users of this module do not need it.

    def has_stages(node: Any) -> bool:
        # isinstance would also be true of a wrapper around one.
        return issubclass(type(node), (diffrax.AbstractRungeKutta, diffrax.AbstractSRK))

    def changed(node: Any) -> Any:
        if not has_stages(node):
            return node
        kind = "lax" if isinstance(node, diffrax.AbstractSRK) else "bounded"
        return eqx.tree_at(lambda solver: solver.scan_kind, node, kind, is_leaf=lambda x: x is None)

    return jax.tree.map(changed, tree, is_leaf=has_stages)


def step_clock(steps: int, dtype: Any) -> Float[Array, " steps+1"]:
    """Times for `diffeqsolve` that only count the steps, up to 0.

    It snaps a real time near the end to the end, and refuses the empty steps that pad a grid. It
    snaps nothing to 0.
    """
    return jnp.arange(-steps, 1).astype(dtype)


def clock_direction(start: Float[Array, ""], end: Float[Array, ""]) -> Float[Array, ""]:
    """The sign that makes time run forwards. diffrax gets ShARK, SEA and SRA1 wrong backwards."""
    return jnp.where(end > start, 1, -1).astype(end.dtype)
