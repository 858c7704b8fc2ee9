"""What a solver does on a grid: its table of steps and the exact law that they produce."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..closed_form import Gaussian, curve
from ..compiling import compiled
from ..inputs import MAX_STEPS, Numbers, as_count, as_state, is_traced
from ..numerics import nan_unless
from ..schedules.base import Schedule, as_save_times
from ..schedules.default_times import infinite_beta_error
from .grid import make_grid
from .recurrence import solve_recurrence
from .solvers import Exact, Solver, name_of, require_one_step
from .table import StepTable, make_table


class Scheme(NamedTuple):
    """At each save time the solver's state is N(gain·x₀, variance)."""

    table: StepTable
    gain: Float[Array, " times"]
    variance: Float[Array, " times"]
    steppable: Bool[Array, ""]


def scheme_marginal(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    steps: int = 1000,
    solver: Solver = diffrax.Euler(),
) -> Gaussian:
    """The law that `solver` really produces, without sampling, shaped `(len(ts), *x0.shape)`."""
    x0 = as_state(x0)
    scheme = checked_scheme(schedule, as_save_times(schedule, ts, x0.dtype), steps, solver)
    return _curve(scheme.gain, scheme.variance, x0)


_curve = compiled(curve)


def checked_scheme(
    schedule: Schedule, ts: Float[Any, " times"], steps: int, solver: Solver
) -> Scheme:
    """The scheme for checked times, or an error that says why there is none."""
    steps = as_count(steps, "steps", MAX_STEPS)
    require_one_step(solver)
    scheme = make_scheme(schedule, solver, ts, steps, steps)
    if not is_traced(scheme.steppable) and not scheme.steppable:
        raise unsteppable_error(schedule, ts, solver)
    return scheme


@compiled
def make_scheme(
    schedule: Schedule,
    solver: Solver,
    ts: Float[Array, " times"],
    steps: Int[ArrayLike, ""],
    capacity: int,
) -> Scheme:
    """One compilation serves every traced `steps` up to `capacity`."""
    table = make_table(schedule, solver, make_grid(ts, steps, capacity))
    growth = table.growth
    start = jnp.zeros_like(growth).at[0].set(1 + growth[0])
    gain, variance = jax.vmap(solve_recurrence)(
        jnp.stack([growth, growth * (2 + growth)]),
        jnp.stack([start, jnp.sum(table.noise**2, axis=0)]),
    )[:, table.saves]
    steppable = can_step(schedule, ts, solver) & jnp.all(jnp.isfinite(growth + table.noise))
    return Scheme(table, nan_unless(steppable, gain), nan_unless(steppable, variance), steppable)


def can_step(schedule: Schedule, ts: Float[Array, " times"], solver: Solver) -> Bool[Array, ""]:
    """Whether the times are in order and in range, and end where the solver can go."""
    # Euler never reads β at the last time, so nothing else would show that it is infinite.
    reachable = isinstance(solver, Exact) | jnp.isfinite(schedule.beta(ts[-1]))
    in_order = jnp.all(jnp.diff(ts, prepend=0) >= 0)
    return reachable & in_order & ~jnp.isnan(schedule.gamma(ts[-1]))


def unsteppable_error(schedule: Schedule, ts: Float[Any, " times"], solver: Solver) -> ValueError:
    """Why concrete input gave no finite steps."""
    if np.isinf(schedule.beta(ts[-1])) and not isinstance(solver, Exact):
        return infinite_beta_error(
            schedule, ts[-1], name_of(solver), ", or pass solver=Exact() (--solver exact)"
        )
    return ValueError(
        f"{name_of(solver)} has no finite steps on {schedule} up to t = {ts[-1]:g}. Either β is "
        "negative, NaN or infinite on the way, or the solver fails or steps off the grid. Check "
        "the schedule's parameters; Exact() can cross an infinite β."
    )
