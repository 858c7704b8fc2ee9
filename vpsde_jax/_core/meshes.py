"""Running code that knows nothing of devices inside a caller's mesh or `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

Result = TypeVar("Result")


def with_shardings_hidden(function: Callable[..., Result], arrays: Any, gather: bool) -> Result:
    """`function(*arrays)`. A result that is shaped like a sharded input is sharded like it.

    On explicit mesh axes a sharding is part of an array's type, and most reshapes and scatters
    refuse one. Under `set_mesh`, XLA is left to divide the work. Otherwise, or with `gather`, every
    device does all of it.
    """
    types = [jax.typeof(array) for array in arrays]
    sharded = {kind.shape: kind.sharding for kind in types if any(kind.sharding.spec)}
    if not sharded:
        return function(*arrays)
    whole = NamedSharding(next(iter(sharded.values())).mesh, PartitionSpec())
    gathered = [jax.sharding.reshard(array, whole) for array in arrays]
    results = jax.eval_shape(function, *gathered)
    wanted = jax.tree.map(lambda result: sharded.get(result.shape, whole), results)
    if gather or jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.reshard(function(*gathered), wanted)
    return jax.sharding.auto_axes(function, out_sharding=wanted)(*arrays)


def empty_beside(x: Array, shape: tuple[int, ...]) -> Array:
    """An array that is not filled, of `x`'s type and on its mesh."""
    mesh = jax.typeof(x).sharding.mesh
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    return lax.empty(shape, x.dtype, out_sharding=whole)


def varying_like(x: Array, *others: Any) -> Array:
    """Inside `shard_map`, a loop's first state must vary over the devices as its later ones do."""
    missing = _varying_axes(others) - _varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def with_invariant_inputs(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that runs diffrax, whose loops refuse values that vary inside `shard_map`.

    Given such values, each device works through every device's inputs, and keeps its own result.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        axes = tuple(sorted(_varying_axes(args)))
        if not axes:
            return function(*args)
        varying, rest = eqx.partition(args, lambda leaf: bool(_varying_axes(leaf)))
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


def _varying_axes(tree: Any) -> set[Any]:
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return {axis for tracer in tracers for axis in jax.typeof(tracer).manual_axis_type.varying}
