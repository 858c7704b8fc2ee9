"""What this package does only because of a fault or a gap in JAX, XLA or diffrax.

Each has a test in tests/core/test_workarounds.py that fails once it is no longer needed.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
lazy import diffrax

from .meshes import varying_axes, varying_like


def new_view(leaf: Any) -> Any:
    """A NumPy array as a new object, with the same data. Any other leaf is unchanged.

    JAX remembers, by an array's identity, the type to which it converted the array. So after
    a float32 trace has captured an array, using the same object under `enable_x64` crashes.
    """
    return leaf.view() if type(leaf) is np.ndarray else leaf


def computed_together[Result](words: Result) -> Result:
    """The same integers, each made to wait for all the others.

    XLA:CPU emits one chain of dependent operations after another, and the CPU stalls on each. So
    every word is combined with a zero that is computed from all of them. XLA then interleaves the
    chains, and LLVM removes the zero but keeps that order.
    """
    if jax.default_backend() != "cpu":
        return words
    every = functools.reduce(jnp.bitwise_or, jax.tree.leaves(words))
    zero = every & ~every
    return jax.tree.map(lambda word: word | zero, words)


def drawn_once[Result](
    fused: Callable[[Any, Array], Result],
    stored: Callable[[Any, Array], Any],
    unpack: Callable[[Any], Result],
) -> Callable[[Any, Array, Array], Result]:
    """`fused(source, number)`, as a function that also takes the coefficients of those normals.

    The coefficients are there to show when a vmap is over them alone. XLA would then draw the same
    normals again for each, so they are stored once, and read by `unpack(stored(source, number))`.
    """
    draw = jax.custom_batching.custom_vmap(lambda source, number, _: fused(source, number))

    @draw.def_vmap
    def share(_: int, mapped: list[Any], source: Any, number: Array, __: Array) -> tuple[Any, Any]:
        if any_mapped := any(jax.tree.leaves(mapped[:2])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped[:2]))
            normals = jax.vmap(fused, axes)(source, number)
        else:
            normals = unpack(lax.optimization_barrier(stored(source, number)))
        return normals, jax.tree.map(lambda _: any_mapped, normals)

    return draw


def with_transpose(
    linear: Callable[..., Array],
    transpose: Callable[..., Array],
    fixed: tuple[Any, ...],
    x: Array,
    like: Array,
) -> Array:
    """`linear(*fixed, x)`, which is shaped `like`, and for which reverse mode calls `transpose`.

    `linear_call` is meant for this, but has no rule for vmap. A linear solve has every rule, and
    uses its matrix only for derivatives in the matrix itself.
    """
    fixed, x = jax.tree.map(lambda leaf: varying_like(leaf, like), (fixed, x))
    # A solve maps a space to itself, so each side has a spare half.
    _, result = lax.custom_linear_solve(
        lambda both: both,
        (x, jnp.zeros_like(like)),
        solve=lambda _, both: (jnp.zeros_like(both[0]), linear(*fixed, both[0])),
        transpose_solve=lambda _, both: (transpose(*fixed, both[1]), jnp.zeros_like(both[1])),
    )
    return result


def with_invariant_inputs[Result](function: Callable[..., Result]) -> Callable[..., Result]:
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


def with_forward_mode[Result](tree: Result) -> Result:
    """Any Runge-Kutta solvers in `tree`, with a loop over stages that has both modes of AD."""

    def has_stages(node: Any) -> bool:
        # isinstance would also be true of a wrapper around one.
        return issubclass(type(node), (diffrax.AbstractRungeKutta, diffrax.AbstractSRK))

    def changed(node: Any) -> Any:
        if not has_stages(node):
            return node
        kind = "lax" if isinstance(node, diffrax.AbstractSRK) else "bounded"
        return eqx.tree_at(lambda solver: solver.scan_kind, node, kind, is_leaf=lambda x: x is None)

    return jax.tree.map(changed, tree, is_leaf=has_stages)


def time_direction(start: Float[Array, ""], end: Float[Array, ""]) -> Float[Array, ""]:
    """The sign that makes time run forwards. diffrax gets ShARK, SEA and SRA1 wrong backwards."""
    return jnp.where(end > start, 1, -1).astype(end.dtype)
