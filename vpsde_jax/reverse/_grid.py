"""The times that a run in reverse steps to, on a clock that always rises: direction·t."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.compiling import compiled
from .._core.inputs import is_traced
from .._core.numerics import epsilon
from .._schedules.base import OVERSHOOT, Schedule
from .._schedules.time_grid import KARRAS_POWER, LEAST_NOISE, StepsLike, as_steps, is_grid
from .._stepping.grid import Grid

# Grids are padded to this many steps, or to a power of 2, so that step counts share a compilation.
_LEAST_CAPACITY = 256


class Padded(NamedTuple):
    """A count of equal steps, or rising times whose last is repeated."""

    equal_steps: Int[Any, ""] | None
    times: Float[Any, " capacity+1"]


def usual_steps(schedule: Schedule, ends: Float[Any, "2"], count: int) -> StepsLike:
    """For a solver given alone: equal steps, unless one would span the data's scale, as in EDM."""
    return count if schedule.preserves_variance else _karras_times(schedule, ends, count)


@compiled
def _karras_times(schedule: Schedule, ends: Float[Array, "2"], count: int) -> Float[Array, " n"]:
    """Nearly `time_grid`'s, but it can be traced."""
    schedule, ends = lax.stop_gradient((schedule, jnp.sort(ends)))
    low, high = jnp.exp(-schedule.log_snr(ends) / 2)
    low = jnp.where(low > 0, low, jnp.minimum(LEAST_NOISE, high / 10))
    roots = jnp.linspace(low ** (1 / KARRAS_POWER), high ** (1 / KARRAS_POWER), count + 1)[1:-1]
    # Rounding may ask for a level just beyond the schedule's range, which has no time.
    inner = jnp.nan_to_num(schedule.time_at(-2 * KARRAS_POWER * jnp.log(roots)))
    return jnp.concatenate([ends[:1], lax.cummax(inner).clip(*ends), ends[1:]])


def as_rising_steps(schedule: Schedule, steps: StepsLike, ends: Float[Any, "2"]) -> Any:
    """A count, or rising times that cover both ends. They may be listed from noise to data."""
    rising = as_steps(schedule, _rising(steps), _rising(ends), ends.dtype)
    if is_grid(rising) and not is_traced(rising, ends):
        first, early = np.asarray(rising)[0], np.min(ends)
        if first > early * (1 + OVERSHOOT):
            raise ValueError(f"The times in steps end at {first:g}. Extend them to t = {early:g}.")
    return rising


def padded(steps: Any, dtype: Any) -> Padded:
    count = len(steps) - 1 if is_grid(steps) else steps
    capacity = max(_LEAST_CAPACITY, 1 << (count - 1).bit_length())
    if not is_grid(steps):
        return Padded(np.int32(count), np.zeros(capacity + 1, dtype))
    xp = jnp if is_traced(steps) else np
    return Padded(None, xp.pad(steps, (0, capacity - count), "edge"))


def covers(times: Float[Array, " nodes"], ends: Float[Array, "2"]) -> Bool[Array, ""]:
    """What `as_rising_steps` cannot check under a trace."""
    reaches_late = ends.max() <= times[-1] * (1 + OVERSHOOT)
    return jnp.all(jnp.diff(times) >= 0) & (times[0] <= ends.min() * (1 + OVERSHOOT)) & reaches_late


def clock_grid(
    steps: Padded, ends: Float[Array, "2"], ts: Float[Array, " saves"], direction: Float[Array, ""]
) -> tuple[Grid, Int[Array, ""]]:
    """The steps, split by the save times, and the node at which they begin after the padding."""
    (start, end), saves = direction * ends, direction * ts
    if steps.equal_steps is None:
        nodes = direction * steps.times[1:-1]
    else:
        count = steps.equal_steps.astype(ends.dtype)
        taken = jnp.minimum(jnp.arange(1, len(steps.times) - 1), count)
        nodes = start * ((count - taken) / count) + end * (taken / count)
    nodes = _moved_onto(jnp.concatenate([start[None], saves, end[None]]), nodes)
    nodes = jnp.where(nodes <= start, start, jnp.where(nodes >= end, end, nodes))
    times = jnp.sort(jnp.concatenate([start[None], end[None], saves, nodes]), stable=True)

    # A repeated time would cost a call of the score, so it joins the padding at the front.
    new = jnp.diff(times, prepend=start) > 0
    times = jnp.where(new, times, start)[jnp.argsort(new, stable=True)]
    places = jnp.searchsorted(times, saves, side="right").astype(jnp.int32) - 1
    return Grid(times, places), len(times) - 1 - new.sum(dtype=jnp.int32)


def _moved_onto(targets: Float[Array, " m"], nodes: Float[Array, " n"]) -> Float[Array, " n"]:
    """Each node, or else the one of the sorted targets that differs from it only by rounding."""
    rounding = 4 * epsilon(nodes) * jnp.abs(nodes)
    nearest = targets[jnp.searchsorted(targets, nodes - rounding).clip(0, len(targets) - 1)]
    return jnp.where(jnp.abs(nearest - nodes) <= rounding, nearest, nodes)


def _rising(times: Any) -> Any:
    if not is_grid(times):
        return times
    xp = jnp if is_traced(times) else np
    times = xp.atleast_1d(xp.asarray(times))
    return xp.where(times[:1] > times[-1:], times[::-1], times)
