"""First-order linear recurrences, solved in parallel and to a few roundings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.meshes import varying_like
from .._core.tuning import serial_run_length


class _Run(NamedTuple):
    """Consecutive steps as one map, y ↦ factor·y + total."""

    growth: Array  # factor - 1, which holds more digits while the factor is near 1.
    factor: Array
    total: Array

    def then(self, later: "_Run") -> "_Run":
        growth = later.growth + later.factor * self.growth
        factor = jnp.where(jnp.abs(growth) < 0.5, 1 + growth, later.factor * self.factor)
        return _Run(growth, factor, later.total + later.factor * self.total)


def solve_recurrence(growth: Float[Array, " n"], source: Float[Array, " n"]) -> Float[Array, " n"]:
    """Every y[k] = (1 + growth[k])·y[k - 1] + source[k], from y = 0.

    A sequential float32 loop drifts by 1e-3 in 100,000 steps, and `associative_scan` is slow to
    compile. So this steps through short runs side by side, then joins them by doubling.
    """
    length = len(growth)
    short = serial_run_length(length)
    growth, source = (
        jnp.pad(x, (0, -length % short)).reshape(-1, short).T for x in (growth, source)
    )
    count = growth.shape[1]
    nothing = _Run(
        *(varying_like(jnp.full(count, value, growth.dtype), growth, source) for value in (0, 1, 0))
    )

    def extend(run: _Run, step: _Run) -> tuple[_Run, _Run]:
        return (run.then(step),) * 2

    def shifted(runs: _Run, places: Array | int) -> _Run:
        padded = jax.tree.map(jnp.append, nothing, runs)
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, count - places, count), padded)

    runs, partial = lax.scan(extend, nothing, _Run(growth, 1 + growth, source))
    joined = lax.fori_loop(
        0, (count - 1).bit_length(), lambda level, runs: shifted(runs, 1 << level).then(runs), runs
    )
    return (partial.total + partial.factor * shifted(joined, 1).total).T.ravel()[:length]
