"""The times that a fixed-step solver steps to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._core.numerics import epsilon


class Grid(NamedTuple):
    """Its size cannot depend on traced times, so it ends in steps of length zero."""

    times: Float[Array, " nodes"]
    saves: Int[Array, " saves"]  # times[saves] are the save times.


def make_grid(ts: Float[Array, " saves"], steps: Int[ArrayLike, ""], capacity: int) -> Grid:
    """`steps` ≤ `capacity` equal steps to ts[-1], split by each save time that falls inside one."""
    nodes = capacity + len(ts)
    # An empty step has no derivative, so a repeated time moves with its first, and 0 stays put.
    numbers = jnp.arange(1, len(ts) + 1)
    ts = jnp.pad(ts, (1, 0))[lax.cummax(jnp.where(jnp.diff(ts, prepend=0) != 0, numbers, 0))]
    count = jnp.asarray(steps).astype(ts.dtype)
    position = lax.stop_gradient(jnp.where(ts == ts[-1], 1, ts / ts[-1]) * count)
    nearest = jnp.round(position)
    on_node = jnp.abs(position - nearest) <= 4 * epsilon(ts) * position
    node = jnp.where(on_node, nearest, jnp.floor(position)).astype(jnp.int32)

    # A save time takes the place of the node that it is on, unless the one before already has.
    taken = jnp.append(False, on_node[:-1] & (node[:-1] == node[1:]))
    inserted = (~on_node | taken).astype(jnp.int32)
    saves = jnp.clip(node + jnp.cumsum(inserted), 0, nodes - 1)
    shifts = jnp.cumsum(jnp.zeros(nodes, jnp.int32).at[saves].add(inserted))
    uniform = (jnp.arange(nodes, dtype=jnp.int32) - shifts).astype(ts.dtype)
    times = jnp.where(uniform < count, uniform / count, 1) * ts[-1]
    return Grid(times.at[saves].set(ts), saves)
