"""The times that a fixed-step solver steps to."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.numerics import epsilon, nan_unless
from .._schedules.base import OVERSHOOT


class Grid(NamedTuple):
    """Its size cannot depend on traced times, so it ends in steps of length zero."""

    times: Float[Array, " nodes"]
    saves: Int[Array, " saves"]  # times[saves] are the save times.


def make_grid(ts: Float[Array, " saves"], steps: Any, capacity: int | None = None) -> Grid:
    """Steps from 0 to ts[-1], each split by the save times that fall inside it.

    `steps` is a count of equal steps, or the times to step to. A traced count needs a `capacity`.
    """
    # An empty step has no derivative, so a repeated time moves with its first, and 0 stays put.
    numbers = jnp.arange(1, len(ts) + 1)
    ts = jnp.pad(ts, (1, 0))[lax.cummax(jnp.where(jnp.diff(ts, prepend=0) != 0, numbers, 0))]
    if jnp.ndim(steps):
        return _on_given_times(ts, steps)
    return _on_equal_steps(ts, steps, capacity or steps)


def _on_equal_steps(ts: Array, steps: Any, capacity: int) -> Grid:
    count = jnp.asarray(steps).astype(ts.dtype)
    position = lax.stop_gradient(jnp.where(ts == ts[-1], 1, ts / ts[-1]) * count)
    nearest = jnp.round(position)
    on_node = jnp.abs(position - nearest) <= 4 * epsilon(ts) * position
    node = jnp.where(on_node, nearest, jnp.floor(position)).astype(jnp.int32)
    numbers, saves = _merged(node, on_node, capacity)
    times = jnp.where(numbers < count, numbers.astype(ts.dtype) / count, 1) * ts[-1]
    return Grid(times.at[saves].set(ts), saves)


def _on_given_times(ts: Array, given: Float[Array, " n"]) -> Grid:
    valid = jnp.all(jnp.diff(given, prepend=0) >= 0) & (ts[-1] <= given[-1] * (1 + OVERSHOOT))
    # A path starts at 0, whether or not the times do.
    nodes = jnp.where(given[0] > 0, jnp.pad(given, (1, 0)), jnp.pad(given, (0, 1), "edge"))
    rounding = 4 * epsilon(ts) * ts
    next_node = jnp.searchsorted(nodes, ts - rounding).astype(jnp.int32)
    on_node = jnp.abs(nodes[next_node] - ts) <= rounding
    numbers, saves = _merged(jnp.where(on_node, next_node, next_node - 1), on_node, len(given))
    times = jnp.where(jnp.arange(len(numbers)) < saves[-1], nodes[numbers], ts[-1])
    return Grid(nan_unless(valid, times.at[saves].set(ts)), saves)


def _merged(
    node: Int[Array, " saves"], on_node: Bool[Array, " saves"], steps: int
) -> tuple[Int[Array, " size"], Int[Array, " saves"]]:
    """Given the node at or before each save: the node at each place, and each save's place."""
    size = steps + len(node)
    # A save time takes the place of the node that it is on, unless the one before already has.
    taken = jnp.append(False, on_node[:-1] & (node[:-1] == node[1:]))
    inserted = (~on_node | taken).astype(jnp.int32)
    saves = jnp.clip(node + jnp.cumsum(inserted), 0, size - 1)
    shifts = jnp.cumsum(jnp.zeros(size, jnp.int32).at[saves].add(inserted))
    return jnp.arange(size, dtype=jnp.int32) - shifts, saves
