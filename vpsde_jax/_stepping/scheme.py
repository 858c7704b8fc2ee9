"""What a solver does on a grid: its table of steps and the exact law that they produce."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import Numbers, as_state, is_traced
from .._core.numerics import differentiated_as, nan_unless
from .._core.workarounds import with_invariant_inputs
from .._laws.closed_form import Gaussian, images
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, as_steps, infinite_rate_error
from .affinity import is_affine, not_affine_error
from .grid import Grid, make_grid
from .solvers import CustomStepper, DefaultStepper, Exact, Solver, Stepper, as_one_step_stepper
from .stability import FEW_STEPS, amplifies, inflates, misses_a_surge, stiff_steps
from .table import Steps, StepTable, read_steps, with_start

DEFAULT_STEPS = 1000
DEFAULT_ACCURACY = 0.05  # The documented allowance for the default's std, as a share of σ.
_DEFAULT_STEPPER = DefaultStepper(diffrax.Euler())


class Scheme(NamedTuple):
    """A solver's steps on a grid, and the map from x₀ to each save that they make."""

    table: StepTable
    laws: AffineMap
    noise_boost: Float[Array, " rows"]  # Ones. See `_with_silent_steps`.
    steppable: Bool[Array, ""]
    affine: Bool[Array, ""]
    stable: Bool[Array, ""]
    # Whether the default took Exact's steps in place of Euler's. None if the caller chose.
    replaced: Bool[Array, ""] | None = None

    def law(self, x0: Array) -> Gaussian:
        """NaN if there is none."""
        return images(self.laws.each(partial(nan_unless, self.steppable & self.affine)), x0)


def scheme_marginal(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
) -> Gaussian:
    """The law that `solver` really produces, bias included, without sampling.

    Args:
        schedule: Any process.
        x0: The start, of any shape. Its type sets the precision.
        ts: The sorted save times, of shape `(times,)`.
        steps: A number of equal steps from 0 to the last of `ts`, or rising times that reach it.
        solver: A diffrax solver whose step is affine, or `Exact()`. The defaults of `steps` and
            `solver` are those of `simulate`.

    Returns:
        A `Gaussian` of shape `(len(ts), *x0.shape)`.

    Raises:
        ValueError: If the step is not affine, or would reach an infinite β. Under a trace, the law
            is NaN instead.
    """
    x0 = as_state(x0)
    ts = as_save_times(schedule, ts, x0.dtype)
    stepper, steps = as_stepping(schedule, ts, steps, solver, x0.shape)
    law, flags = _law(schedule, stepper, x0, ts, steps)
    if not is_traced(flags):
        require_law(schedule, stepper, ts, *np.asarray(flags))
    return law


@compiled
def _law(
    schedule: Schedule, stepper: Stepper, x0: Array, ts: Array, steps: StepsLike
) -> tuple[Gaussian, Bool[Array, "2"]]:
    scheme = make_scheme(schedule, stepper, ts, make_grid(ts, steps), x0)
    return scheme.law(x0), jnp.stack([scheme.steppable, scheme.affine])


def as_stepping(
    schedule: Schedule,
    ts: Float[Any, " times"],
    steps: StepsLike | None,
    solver: Solver | None,
    shape: tuple[int, ...],
    as_stepper: Callable[[Solver, tuple[int, ...]], Stepper] = as_one_step_stepper,
) -> tuple[Stepper, Any]:
    """The checked solver and steps. A caller who gives either gets exactly that scheme."""
    if steps is None and solver is None:
        return _DEFAULT_STEPPER, DEFAULT_STEPS
    stepper = as_stepper(_DEFAULT_STEPPER.solver if solver is None else solver, shape)
    return stepper, DEFAULT_STEPS if steps is None else as_steps(schedule, steps, ts, ts.dtype)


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
    grid: Grid,
    x0: Array | None = None,
) -> Scheme:
    """Read the solver's steps, compose them, and check them."""
    if isinstance(stepper, DefaultStepper):
        return _default_scheme(schedule, ts, grid)
    spans = grid.times[:-1], grid.times[1:]
    taken = read_steps(schedule, stepper, *spans)
    table, maps, boost = _tabulated(schedule, grid, taken)
    laws = maps.accumulated().each(lambda field: field[grid.saves])
    if not isinstance(stepper, CustomStepper):
        laws = laws._replace(shift=jnp.zeros_like(ts))  # Which spares composing them.

    stiff = stiff_steps(schedule, grid.times)
    unstable = amplifies(stiff, taken.growth)
    if len(grid.times) - len(ts) >= FEW_STEPS:
        exact_variance = schedule.variance(ts)
        unstable |= inflates(stiff, laws.variance, exact_variance)
        unstable |= misses_a_surge(schedule, grid, laws.variance, exact_variance)
    finite = jnp.all(jnp.isfinite(table.growth + table.noise.sum(axis=0) + grid.times))
    return Scheme(
        table,
        _with_empty_steps(schedule, ts, grid, laws),
        boost,
        steppable=can_step(schedule, ts, stepper) & finite,
        affine=is_affine(jax.lax.stop_gradient(schedule), stepper, *spans, taken, x0),
        stable=~unstable,
    )


def _default_scheme(schedule: Schedule, ts: Float[Array, " times"], grid: Grid) -> Scheme:
    """Euler's steps if their std is accurate at every save, and otherwise Exact's on the same grid.

    Moving Euler's steps would not do for every process: a steep β needs more than there are.
    """
    taken = read_steps(schedule, _DEFAULT_STEPPER, grid.times[:-1], grid.times[1:])
    table, maps, boost = _tabulated(schedule, grid, taken)
    # Steps that amplify are replaced, but their overflow would still spoil a gradient.
    tame = maps.factor >= -1
    maps = maps.each(lambda field: jnp.where(tame, field, 0))
    euler = maps.accumulated().each(lambda field: field[grid.saves])
    euler = _with_empty_steps(schedule, ts, grid, euler._replace(shift=jnp.zeros_like(ts)))
    exact = schedule.map_to(ts)
    accurate = tame.all() & (jnp.abs(euler.std - exact.std) <= DEFAULT_ACCURACY * exact.std).all()
    return Scheme(
        StepTable(*_exact_rows_unless(accurate, table[:2], schedule, grid), grid.saves),
        jax.tree.map(partial(jnp.where, accurate), euler, exact),
        boost,
        steppable=can_step(schedule, ts, _DEFAULT_STEPPER) & jnp.isfinite(exact.variance).all(),
        affine=jnp.array(True),
        stable=jnp.array(True),
        replaced=~accurate,
    )


@with_invariant_inputs  # `read_steps` would wait for devices that took the other branch.
def _exact_rows_unless(
    keep: Bool[Array, ""], rows: tuple[Array, Array], schedule: Schedule, grid: Grid
) -> tuple[Array, Array]:
    """A table's growth and noise: `rows` if they are kept, and otherwise Exact's."""

    def exact_rows() -> tuple[Array, Array]:
        taken = read_steps(schedule, Stepper(Exact()), grid.times[:-1], grid.times[1:])
        return _tabulated(schedule, grid, taken)[0][:2]

    return jax.lax.cond(keep, lambda: rows, exact_rows)


def _tabulated(
    schedule: Schedule, grid: Grid, taken: Steps
) -> tuple[StepTable, AffineMap, Float[Array, " rows"]]:
    """The steps as the kernel's table and as maps, and the boost that the table's noise has."""
    rows = with_start(schedule, taken)
    maps, boost = _with_silent_steps(schedule, grid, rows.maps)
    return StepTable(rows.growth, rows.noise * boost, grid.saves), maps, boost


def _with_silent_steps(
    schedule: Schedule, grid: Grid, maps: AffineMap
) -> tuple[AffineMap, Float[Array, " rows"]]:
    """The maps, and a factor of 1 on each one's noise, with the right derivatives where g = 0.

    A step from there adds no noise, and g has no finite slope. Its variance has one. Paths get
    theirs from the next step, whose noise grows to make up that variance.
    """
    added = maps.variance
    due = jnp.pad(schedule.rates(grid.times)[1][:-1], (1, 0))
    missing = jnp.where((added == 0) & (due == 0), due, 0) * jnp.diff(grid.times, prepend=0)
    missing = differentiated_as(missing, jnp.zeros_like(added))
    share = jnp.where(added > 0, maps.factor**2 / jnp.where(added > 0, 2 * added, 1), 0)
    boost = jax.lax.stop_gradient(share) * jnp.pad(missing[:-1], (1, 0))
    return maps._replace(variance=added + missing), differentiated_as(boost, jnp.ones_like(added))


def _with_empty_steps(schedule: Schedule, ts: Array, grid: Grid, laws: AffineMap) -> AffineMap:
    """A save at 0, or at a repeated time, ends an empty step. Its slopes are the SDE's."""
    rates = jax.lax.stop_gradient(jnp.stack(schedule.rates(ts)))
    beta, diffusion_squared = jnp.where(jnp.isfinite(rates), rates, 0)
    lag = ts - grid.times[grid.saves]
    instant = AffineMap.of_growth(-beta / 2 * lag, variance=diffusion_squared * lag)
    return jax.tree.map(differentiated_as, laws.then(instant), laws)


def can_step(schedule: Schedule, ts: Float[Any, " times"], stepper: Stepper) -> Bool[Array, ""]:
    """Whether the times are in order and in range, and end where the solver can go."""
    # Euler never reads the rates at the last time, so nothing else shows that they are infinite.
    reachable = stepper.is_exact | jnp.isfinite(jnp.stack(schedule.rates(ts[-1]))).all()
    in_order = jnp.all(jnp.diff(ts, prepend=0) >= 0)
    return reachable & in_order & jnp.isfinite(schedule.variance(ts[-1]))


def unsteppable_error(schedule: Schedule, ts: Float[Any, " times"], stepper: Stepper) -> ValueError:
    """Why concrete input gave no finite steps."""
    can_be_exact = np.isfinite(schedule.variance(ts[-1]))
    if np.isinf(schedule.rates(ts[-1])).any() and not (stepper.is_exact and can_be_exact):
        or_else = ", or pass solver=Exact() (--solver exact)" if can_be_exact else ""
        return infinite_rate_error(schedule, ts[-1], stepper.name, or_else)
    return ValueError(
        f"{stepper.name} has no finite steps on {schedule} up to t = {ts[-1]:g}. Either β is "
        "negative, NaN or infinite on the way, or the solver fails or asks for the noise over part "
        "of a step. Check the schedule's parameters; Exact() can cross an infinite β."
    )
