"""Running code that knows nothing of devices inside a caller's mesh or `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def with_shardings_hidden[Result](
    function: Callable[..., Result], arrays: Any, gather: bool
) -> Result:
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


def empty_beside(shape: tuple[int, ...], dtype: Any, *others: Any) -> Array:
    """An uninitialised array, of a type that a loop can fill with values made from `others`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(others))
    wholes = (NamedSharding(mesh, PartitionSpec()) for mesh in meshes if mesh.explicit_axes)
    return varying_like(lax.empty(shape, dtype, out_sharding=next(wholes, None)), *others)


def varying_like(x: Array, *others: Any) -> Array:
    """`x`, marked as differing between the devices of a `shard_map` wherever `others` do.

    A loop's first state needs this, since its type must be that of the later ones.
    """
    missing = varying_axes(others) - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def varying_axes(tree: Any) -> set[Any]:
    """The axes of a `shard_map` over which any leaf differs from device to device."""
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return {axis for tracer in tracers for axis in jax.typeof(tracer).manual_axis_type.varying}
