"""What a solver does on a grid: its table of steps and the exact law that they produce."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.compiling import compiled
from .._core.inputs import MAX_STEPS, Numbers, as_count, as_state, is_traced
from .._core.numerics import differentiated_as, nan_unless
from .._laws.closed_form import Gaussian, curve
from .._schedules.base import Schedule, as_save_times
from .._schedules.default_times import infinite_beta_error
from .affinity import is_affine, not_affine_error
from .grid import Grid, make_grid
from .recurrence import solve_recurrence
from .solvers import CustomStepper, Solver, Stepper, as_one_step_stepper
from .stability import FEW_STEPS, amplifies, inflates, stiff_steps
from .table import Steps, StepTable, read_steps, with_start


class Scheme(NamedTuple):
    """At each save time an affine solver's state is N(gain·x₀ + shift, variance)."""

    table: StepTable
    gain: Float[Array, " times"]
    shift: Float[Array, " times"]
    variance: Float[Array, " times"]
    noise_boost: Float[Array, " rows"]  # Ones. See `_with_silent_steps`.
    steppable: Bool[Array, ""]
    affine: Bool[Array, ""]
    stable: Bool[Array, ""]

    def law(self, x0: Array) -> Gaussian:
        """NaN if there is none."""
        gain, variance = nan_unless(
            self.steppable & self.affine, jnp.stack([self.gain, self.variance])
        )
        return curve(gain, variance, x0, self.shift)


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
    ts, stepper = as_save_times(schedule, ts, x0.dtype), as_one_step_stepper(solver, x0)
    law, flags = _law(schedule, stepper, x0, ts, as_count(steps, "steps", MAX_STEPS))
    if not is_traced(flags):
        require_law(schedule, stepper, ts, *np.asarray(flags))
    return law


@compiled
def _law(
    schedule: Schedule, stepper: Stepper, x0: Array, ts: Array, steps: int
) -> tuple[Gaussian, Bool[Array, "2"]]:
    scheme = make_scheme(schedule, stepper, ts, steps, steps)
    return scheme.law(x0), jnp.stack([scheme.steppable, scheme.affine])


def require_law(
    schedule: Schedule, stepper: Stepper, ts: Float[Any, " times"], steppable: Any, affine: Any
) -> None:
    """Raise the reason why a scheme has no law."""
    if not steppable:
        raise unsteppable_error(schedule, ts, stepper)
    if not affine:
        raise not_affine_error(stepper)


def make_scheme(
    schedule: Schedule,
    stepper: Stepper,
    ts: Float[Array, " times"],
    steps: Int[ArrayLike, ""],
    capacity: int,
) -> Scheme:
    """One compilation serves every traced `steps` up to `capacity`."""
    grid = make_grid(ts, steps, capacity)
    spans = grid.times[:-1], grid.times[1:]
    taken = read_steps(schedule, stepper, *spans)
    rows = with_start(schedule, taken)
    added, boost = _with_silent_steps(schedule, grid, rows)

    growth = rows.growth
    start = jnp.zeros_like(growth).at[0].set(1 + growth[0])
    gain, variance = jax.vmap(solve_recurrence)(
        jnp.stack([growth, growth * (2 + growth)]), jnp.stack([start, added])
    )[:, grid.saves]
    shift = jnp.zeros_like(gain)
    if isinstance(stepper, CustomStepper):
        shift = solve_recurrence(growth, rows.offset)[grid.saves]
    gain, variance = _with_empty_steps(schedule, ts, grid, gain, variance)

    stiff = stiff_steps(schedule, grid.times)
    unstable = amplifies(stiff, taken.growth)
    unstable |= (steps >= FEW_STEPS) & inflates(stiff, variance, schedule.variance(ts))
    finite = jnp.all(jnp.isfinite(growth + rows.noise.sum(axis=0)))
    return Scheme(
        StepTable(growth, rows.noise * boost[None], grid.saves),
        gain,
        shift,
        variance,
        boost,
        steppable=can_step(schedule, ts, stepper) & finite,
        affine=is_affine(jax.lax.stop_gradient(schedule), stepper, *spans, taken),
        stable=~unstable,
    )


def _with_silent_steps(
    schedule: Schedule, grid: Grid, rows: Steps
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """The variance that each row adds, and a factor of 1 on its noise, for their derivatives.

    A step from β = 0 adds no noise, and √β has no finite slope there. Its variance has one. Paths
    get theirs from the next step, whose noise grows to make up that variance.
    """
    added = jnp.sum(rows.noise**2, axis=0)
    due = jnp.pad(schedule.beta(grid.times)[:-1], (1, 0))
    lengths = jnp.diff(grid.times, prepend=0)
    missing = jnp.where((added == 0) & (due == 0), due, 0) * lengths
    missing = differentiated_as(missing, jnp.zeros_like(added))
    share = jnp.where(added > 0, (1 + rows.growth) ** 2 / jnp.where(added > 0, 2 * added, 1), 0)
    boost = jax.lax.stop_gradient(share) * jnp.roll(missing, 1).at[0].set(0)
    return added + missing, differentiated_as(boost, jnp.ones_like(added))


def _with_empty_steps(
    schedule: Schedule, ts: Array, grid: Grid, gain: Array, variance: Array
) -> Float[Array, "2 times"]:
    """A save at 0, or at a repeated time, ends an empty step. Its slopes are the SDE's."""
    beta = schedule.beta(ts)
    slopes = jnp.nan_to_num(
        jnp.stack([-beta / 2 * gain, beta * (1 - variance)]), posinf=0, neginf=0
    )
    law = jnp.stack([gain, variance])
    lag = (ts - grid.times[grid.saves])[None]
    return differentiated_as(law + jax.lax.stop_gradient(slopes) * lag, law)


def can_step(schedule: Schedule, ts: Float[Array, " times"], stepper: Stepper) -> Bool[Array, ""]:
    """Whether the times are in order and in range, and end where the solver can go."""
    # Euler never reads β at the last time, so nothing else would show that it is infinite.
    reachable = stepper.is_exact | jnp.isfinite(schedule.beta(ts[-1]))
    in_order = jnp.all(jnp.diff(ts, prepend=0) >= 0)
    return reachable & in_order & ~jnp.isnan(schedule.gamma(ts[-1]))


def unsteppable_error(schedule: Schedule, ts: Float[Any, " times"], stepper: Stepper) -> ValueError:
    """Why concrete input gave no finite steps."""
    if np.isinf(schedule.beta(ts[-1])) and not stepper.is_exact:
        return infinite_beta_error(
            schedule, ts[-1], stepper.name, ", or pass solver=Exact() (--solver exact)"
        )
    return ValueError(
        f"{stepper.name} has no finite steps on {schedule} up to t = {ts[-1]:g}. Either β is "
        "negative, NaN or infinite on the way, or the solver fails or asks for the noise over part "
        "of a step. Check the schedule's parameters; Exact() can cross an infinite β."
    )
