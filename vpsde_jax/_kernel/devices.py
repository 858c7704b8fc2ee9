"""Dividing paths among devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from .._core.inputs import is_traced
from .._noise.source import PathKeys

_AXIS = "paths"


def call_on_devices(function: Callable[..., Array], devices: tuple[Any, ...], *args: Any) -> Array:
    """`function(*args, devices)`, wherever the arrays are and whatever mesh the caller has set."""
    if is_traced(args):
        with jax.sharding.use_abstract_mesh(_mesh(devices).abstract_mesh):
            return function(*args, devices)
    # They are small, and from the host they can go to any device of any process.
    on_host = jax.device_get(args)
    with jax.set_mesh(_mesh(devices)):
        return function(*on_host, devices)


def on_each_device(
    function: Callable[[Any, PathKeys], Array], paths: int, devices: tuple[Any, ...], gather: bool
) -> Callable[[Any, PathKeys], Array]:
    """Give each device the keys of its own `paths` paths. Shard the results, or give all to all."""

    def on_one(shared: Any, keys: PathKeys) -> Array:
        result = function(shared, keys.skip(jax.lax.axis_index(_AXIS).astype(jnp.uint32) * paths))
        return jax.lax.all_gather(result, _AXIS) if gather else result

    return jax.shard_map(
        on_one,
        mesh=_mesh(devices),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(None if gather else _AXIS),
        check_vma=False,
    )


def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))
