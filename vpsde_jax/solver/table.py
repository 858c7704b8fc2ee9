"""A solver's steps as numbers.

The SDE is linear with additive noise, so one step of any one-step solver is x + c·x + b·W + d·H.
Calling the solver's own `step` on unit inputs reads off c, b and d. No scheme is written here.
"""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..numerics import nan_unless, safe_sqrt
from ..schedules.base import Schedule
from .brownian import scaled_increment
from .grid import Grid
from .solvers import Solver, differentiable_both_ways, levy_area_of, stateful_error
from .terms import Forward, make_terms


class StepTable(NamedTuple):
    """Row k maps x to x + growth[k]·x + Σₛ noise[s, k]·(draw k of stream s).

    Row 0 takes x₀ to the marginal at time 0. Row k is then the step that ends at node k.
    """

    growth: Float[Array, " rows"]  # Not 1 + growth, which would round it away in float32.
    noise: Float[Array, "streams rows"]
    saves: Int[Array, " saves"]  # The rows after which the state is saved.

    @property
    def firsts(self) -> Int[Array, " saves"]:
        """The first row of the segment that ends at each save."""
        return jnp.concatenate([jnp.zeros_like(self.saves[:1]), self.saves[:-1] + 1])


def make_table(schedule: Schedule, solver: Solver, grid: Grid) -> StepTable:
    """The table of `solver` on `grid`."""
    steps = step_coefficients(schedule, solver, grid.times[:-1], grid.times[1:])
    start = jnp.zeros_like(steps[:, 0]).at[:2].set(start_coefficients(schedule, steps.dtype))
    rows = jnp.concatenate([start[:, None], steps], axis=1)
    return StepTable(rows[0], rows[1:], grid.saves)


def start_coefficients(schedule: Schedule, dtype: Any) -> Float[Array, "2"]:
    """The growth and noise that take x₀ to the marginal at 0. Both are 0 unless ᾱ(0) < 1."""
    gamma = schedule.gamma(jnp.zeros((), dtype)).astype(dtype)
    return jnp.stack([jnp.expm1(-gamma), safe_sqrt(-jnp.expm1(-2 * gamma))])


def step_coefficients(
    schedule: Schedule, solver: Solver, starts: Float[Array, " n"], ends: Float[Array, " n"]
) -> Float[Array, "1+streams n"]:
    """For each step, its growth and then its factor on each standard normal."""
    streams = 2 if levy_area_of(solver) is diffrax.SpaceTimeLevyArea else 1
    solver = differentiable_both_ways(solver)

    def change(unit: Float[Array, " 1+streams"], t0: Array, t1: Array) -> Float[Array, ""]:
        def control(start: Array, end: Array, use_levy: bool = False, **_: Any) -> Any:
            # A solver that asks for part of the step would be given the wrong noise.
            normals = nan_unless((start == t0) & (end == t1), unit[1:])
            increment = scaled_increment(t1 - t0, list(normals))
            return increment if use_levy else increment.W

        # Solving for the change in x, from zero, avoids the cancellation in (1 + c) - 1.
        problem = (make_terms(control), t0, t1, jnp.zeros_like(t0))
        args = (Forward(schedule, origin=unit[0]), (t0, t1))
        state = solver.init(*problem, args)
        # A Runge-Kutta state only caches a stage.
        if jax.tree.leaves(state) and not isinstance(solver, diffrax.AbstractRungeKutta):
            raise stateful_error(solver)
        moved, _, _, _, result = solver.step(*problem, args, state, False)
        return jnp.where(t1 > t0, nan_unless(diffrax.is_successful(result), moved), 0)

    over_steps = jax.vmap(change, in_axes=(None, 0, 0))
    units = jnp.eye(1 + streams, dtype=starts.dtype)
    with jax.default_matmul_precision("highest"):
        return jax.vmap(over_steps, in_axes=(0, None, None))(units, starts, ends)
