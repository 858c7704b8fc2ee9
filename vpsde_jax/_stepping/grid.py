"""The times that a fixed-step solver steps to.

A save time inside a step splits that step, so no state is interpolated. Times may be traced, and an
array's size cannot depend on them. So a grid is padded with steps of length zero.

A step's number selects its noise, which is why there are two builders:

- `make_grid` is for the forward process. It pads at the end, and keeps the empty step that a
  repeated time makes. It needs no sort, which would slow a small simulation.
- `grid_between` is for reverse time, where each step costs a call of the score. It moves every
  empty step to the front, where the solver can skip it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.inputs import is_traced
from .._core.numerics import counts_up_to, differentiated_as, epsilon, nan_unless
from .._schedules.base import OVERSHOOT, Schedule
from .._schedules.time_grid import StepsLike, as_steps, is_grid

# A reverse run is padded to this many steps, or to a power of 2, so that runs share a compilation.
_LEAST_CAPACITY = 256


class Grid(NamedTuple):
    """Rising times, and the places of the save times among them."""

    times: Float[Array, " nodes"]
    saves: Int[Array, " saves"]


def make_grid(ts: Float[Array, " saves"], steps: Any, capacity: int | None = None) -> Grid:
    """Steps from 0 to ts[-1], each split by the save times that fall inside it.

    `steps` is a count of equal steps, or the times to step to. A traced count needs a `capacity`.
    """
    # An empty step must stay empty under a derivative. So a repeated time is read from its first
    # occurrence, and a time of 0 is a constant.
    numbers = jnp.arange(1, len(ts) + 1)
    firsts = lax.cummax(jnp.where(jnp.diff(ts, prepend=0) != 0, numbers, 0))
    ts = differentiated_as(jnp.pad(ts, (1, 0))[firsts], ts)
    if jnp.ndim(steps):
        return _on_given_times(ts, steps)
    return _on_equal_steps(ts, steps, capacity or steps)


def _on_equal_steps(ts: Array, steps: Any, capacity: int) -> Grid:
    count = jnp.asarray(steps).astype(ts.dtype)
    position = lax.stop_gradient(jnp.where(ts == ts[-1], 1, ts / ts[-1]) * count)
    nearest = jnp.round(position)
    on_node = jnp.abs(position - nearest) <= _rounding(position)
    node = jnp.where(on_node, nearest, jnp.floor(position)).astype(jnp.int32)
    numbers, saves = _merged(node, on_node, capacity)
    times = jnp.where(numbers < count, numbers.astype(ts.dtype) / count, 1) * ts[-1]
    return Grid(times.at[saves].set(ts), saves)


def _on_given_times(ts: Array, given: Float[Array, " n"]) -> Grid:
    valid = jnp.all(jnp.diff(given, prepend=0) >= 0) & (ts[-1] <= given[-1] * (1 + OVERSHOOT))
    # A path starts at 0, whether or not the times do.
    nodes = jnp.where(given[0] > 0, jnp.pad(given, (1, 0)), jnp.pad(given, (0, 1), "edge"))
    next_node = jnp.searchsorted(nodes, ts - _rounding(ts)).astype(jnp.int32)
    on_node = jnp.abs(nodes[next_node] - ts) <= _rounding(ts)
    numbers, saves = _merged(jnp.where(on_node, next_node, next_node - 1), on_node, len(given))
    times = jnp.where(jnp.arange(len(numbers)) < saves[-1], nodes[numbers], ts[-1])
    return Grid(nan_unless(valid, times.at[saves].set(ts)), saves)


def _merged(
    node: Int[Array, " saves"], on_node: Bool[Array, " saves"], steps: int
) -> tuple[Int[Array, " size"], Int[Array, " saves"]]:
    """Merge the saves into the nodes, given the node at or before each save.

    Returns the number of the node at each place of the merged grid, and the place of each save.
    """
    size = steps + len(node)
    # A save time takes the place of the node that it is on, unless the one before already has.
    taken = jnp.append(False, on_node[:-1] & (node[:-1] == node[1:]))
    inserted = (~on_node | taken).astype(jnp.int32)
    saves = jnp.clip(node + jnp.cumsum(inserted), 0, size - 1)
    shifts = counts_up_to(jnp.where(inserted, saves, size), size)
    return jnp.arange(size, dtype=jnp.int32) - shifts, saves


def _rounding(x: Float[Array, " n"]) -> Float[Array, " n"]:
    """A node this near to a save time is meant to be that time, and gives way to it."""
    return 4 * epsilon(x) * jnp.abs(x)


def as_rising_steps(schedule: Schedule, steps: StepsLike, ends: Float[Any, "2"]) -> Any:
    """A count, or rising times that cover both ends. They may be listed from noise to data."""
    rising = as_steps(schedule, _rising(steps), _rising(ends), ends.dtype)
    if is_grid(rising) and not is_traced(rising, ends):
        first, early = np.asarray(rising)[0], np.min(ends)
        if first > early * (1 + OVERSHOOT):
            raise ValueError(f"The times in steps end at {first:g}. Extend them to t = {early:g}.")
    return rising


def _rising(times: Any) -> Any:
    if not is_grid(times):
        return times
    xp = jnp if is_traced(times) else np
    times = xp.atleast_1d(xp.asarray(times))
    return xp.where(times[:1] > times[-1:], times[::-1], times)


def covers(times: Float[Array, " nodes"], ends: Float[Array, "2"]) -> Bool[Array, ""]:
    """Whether `times` rise and cover both ends. `as_rising_steps` cannot check traced ones."""
    reaches_late = ends.max() <= times[-1] * (1 + OVERSHOOT)
    return jnp.all(jnp.diff(times) >= 0) & (times[0] <= ends.min() * (1 + OVERSHOOT)) & reaches_late


def padded_nodes(steps: Any, ends: Float[Any, "2"]) -> Float[Any, " capacity+1"]:
    """The times that the result of `as_rising_steps` stands for, with the last one repeated."""
    if not is_grid(steps):
        shares = (np.arange(steps + 1) / steps).astype(ends.dtype)
        steps = ends.min() * shares[::-1] + ends.max() * shares
    count = len(steps) - 1
    capacity = max(_LEAST_CAPACITY, 1 << (count - 1).bit_length())
    xp = jnp if is_traced(steps) else np
    return xp.pad(steps, (0, capacity - count), "edge")


def grid_between(
    ends: Float[Array, "2"], nodes: Float[Array, " n"], saves: Float[Array, " saves"]
) -> tuple[Grid, Int[Array, ""]]:
    """Steps between rising `ends` by way of `nodes` and `saves`, and the node after the padding."""
    start, end = ends
    wanted = jnp.concatenate([start[None], saves, end[None]])
    nearest = wanted[jnp.searchsorted(wanted, nodes - _rounding(nodes)).clip(max=len(wanted) - 1)]
    nodes = jnp.where(jnp.abs(nearest - nodes) <= _rounding(nodes), nearest, nodes)
    # Unlike `clip`, this does not halve the derivative of a node that is on an end.
    nodes = jnp.where(nodes <= start, start, jnp.where(nodes >= end, end, nodes))
    times = jnp.sort(jnp.concatenate([ends, saves, nodes]), stable=True)

    # Each repeated time joins the padding.
    new = jnp.diff(times, prepend=start) > 0
    times = jnp.where(new, times, start)[jnp.argsort(new, stable=True)]
    places = jnp.searchsorted(times, saves, side="right").astype(jnp.int32) - 1
    return Grid(times, places), len(times) - 1 - new.sum(dtype=jnp.int32)
