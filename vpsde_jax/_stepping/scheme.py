"""A scheme is a solver on a grid: its table of steps, and the exact law that they produce.

Each step is an affine Gaussian map, so the map from x₀ to a save is the composition of the steps
before it. The law of the paths follows with no sampling.

`_with_silent_steps` and `_with_empty_steps` change no value. They supply the derivatives that are
lost where a step adds no noise or takes no time.
"""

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
from .grid import Grid, make_grid
from .solvers import CustomStepper, DefaultStepper, Exact, Solver, Stepper, as_one_step_stepper
from .stability import is_stable
from .table import Steps, StepTable, is_affine, not_affine_error, read_steps

DEFAULT_STEPS = 1000
DEFAULT_ACCURACY = 0.05  # The documented allowance for the default's std, as a share of σ.
_DEFAULT_STEPPER, _EULER = DefaultStepper(diffrax.Euler()), Stepper(diffrax.Euler())


class Scheme(NamedTuple):
    """A solver's steps on a grid, what they compose to, and the checks that they passed."""

    table: StepTable
    laws: AffineMap  # From x₀ to each save.
    noise_boost: Float[Array, " rows"]  # Ones. See `_with_silent_steps`.
    steppable: Bool[Array, ""]
    affine: Bool[Any, ""] = np.True_
    stable: Bool[Any, ""] = np.True_
    # Whether the default took Exact's steps in place of Euler's. None if the caller chose.
    replaced: Bool[Array, ""] | None = None

    def law(self, x0: Array) -> Gaussian:
        """The law at each save, or NaN if the scheme has none."""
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
    stepper = _EULER if solver is None else as_stepper(solver, shape)
    return stepper, DEFAULT_STEPS if steps is None else as_steps(schedule, steps, ts, ts.dtype)


def make_scheme(
    schedule: Schedule,
    stepper: Stepper,
    ts: Array,
    grid: Grid,
    x0: Array | None = None,
    direct: bool = False,
) -> Scheme:
    """Read the solver's steps, compose them, and check them.

    A caller who uses no table leaves out `x0`, and then the steps are not checked to be affine.

    A `direct` call is under no transformation, so it has less to compile. It takes no derivatives.
    And the default's table stays Euler's, for the caller to swap for `exact_table` if `replaced`.
    """
    spans = grid.times[:-1], grid.times[1:]
    steps = read_steps(schedule, stepper, *spans)
    table, maps, boost = _tabulated(schedule, grid, steps, direct)
    steppable = can_step(schedule, ts, stepper)

    def composed(maps: AffineMap) -> AffineMap:
        laws = maps.accumulated().each(lambda field: field[grid.saves])
        if not isinstance(stepper, CustomStepper):
            laws = laws._replace(shift=jnp.zeros_like(ts))  # XLA then need not compose the shifts.
        return laws if direct else _with_empty_steps(schedule, ts, grid, laws)

    if isinstance(stepper, DefaultStepper):
        # Euler's steps stay if their std is accurate at every save. Otherwise Exact's replace them,
        # since no other grid would do for every process: a steep β needs more steps than there are.
        # Steps that amplify are zeroed first, or their overflow would spoil a gradient.
        tame = maps.factor >= -1
        euler = composed(maps.each(lambda field: jnp.where(tame, field, 0)))
        exact = schedule.map_to(ts)
        keep = tame.all() & (jnp.abs(euler.std - exact.std) <= DEFAULT_ACCURACY * exact.std).all()
        if not direct:
            table = StepTable(*_exact_rows_unless(keep, table[:2], schedule, grid), grid.saves)
        laws = jax.tree.map(partial(jnp.where, keep), euler, exact)
        steppable &= jnp.isfinite(exact.variance).all()
        return Scheme(table, laws, boost, steppable, replaced=~keep)

    laws = composed(maps)
    steppable &= jnp.isfinite(table.growth + table.noise.sum(axis=0) + grid.times).all()
    fixed = jax.lax.stop_gradient(schedule)
    affine = np.True_ if x0 is None else is_affine(fixed, stepper, *spans, steps, x0)
    stable = is_stable(schedule, grid, steps.growth, laws.variance)
    return Scheme(table, laws, boost, steppable, affine, stable)


@with_invariant_inputs  # `read_steps` would wait for devices that took the other branch.
def _exact_rows_unless(
    keep: Bool[Array, ""], rows: tuple[Array, Array], schedule: Schedule, grid: Grid
) -> tuple[Array, Array]:
    """A table's growth and noise: `rows` if they are kept, and otherwise Exact's."""
    return jax.lax.cond(keep, lambda: rows, lambda: exact_table(schedule, grid)[:2])


def exact_table(schedule: Schedule, grid: Grid) -> StepTable:
    """The table of Exact's steps."""
    steps = read_steps(schedule, Stepper(Exact()), grid.times[:-1], grid.times[1:])
    return _tabulated(schedule, grid, steps)[0]


def _tabulated(
    schedule: Schedule, grid: Grid, steps: Steps, direct: bool = False
) -> tuple[StepTable, AffineMap, Float[Array, " rows"]]:
    """The steps as the kernel's table and as maps, and the boost that the table's noise has."""
    # Row 0 takes x₀ to the marginal at time 0.
    start = schedule.map_to(jnp.zeros((), steps.growth.dtype))
    noise = jnp.pad(steps.noise, ((0, 0), (1, 0))).at[0, 0].set(start.std)
    rows = Steps(jnp.append(start.growth, steps.growth), jnp.pad(steps.offset, (1, 0)), noise)
    maps, boost = rows.maps, jnp.ones_like(rows.growth)
    if not direct:
        maps, boost = _with_silent_steps(schedule, grid, maps)
    return StepTable(rows.growth, noise * boost, grid.saves), maps, boost


def _with_silent_steps(
    schedule: Schedule, grid: Grid, maps: AffineMap
) -> tuple[AffineMap, Float[Array, " rows"]]:
    """The maps, and a factor of 1 on each one's noise, with the right derivatives where g = 0.

    A step that starts at g = 0 is silent: it adds no noise. Its variance v = g²h has a derivative,
    but its std has none, so a path cannot carry it. The next step, with factor f and variance w,
    carries it instead: adding f²·dv to w scales that step's noise by 1 + f²·dv/2w.
    """
    added = maps.variance
    at_start = jnp.pad(schedule.rates(grid.times)[1][:-1], (1, 0))  # g²
    silent = (added == 0) & (at_start == 0)
    missing = jnp.where(silent, at_start, 0) * jnp.diff(grid.times, prepend=0)
    missing = differentiated_as(missing, jnp.zeros_like(added))
    share = jnp.where(added > 0, maps.factor**2 / jnp.where(added > 0, 2 * added, 1), 0)
    boost = jax.lax.stop_gradient(share) * jnp.pad(missing[:-1], (1, 0))
    return maps._replace(variance=added + missing), differentiated_as(boost, jnp.ones_like(added))


def _with_empty_steps(schedule: Schedule, ts: Array, grid: Grid, laws: AffineMap) -> AffineMap:
    """A save at 0, or at a repeated time, ends an empty step. Its slopes are the SDE's."""
    rates = jax.lax.stop_gradient(jnp.stack(schedule.rates(ts)))
    beta, diffusion_squared = jnp.where(jnp.isfinite(rates), rates, 0)
    lag = ts - grid.times[grid.saves]  # Zero, but with a derivative at such a save.
    instant = AffineMap.of_growth(-beta / 2 * lag, variance=diffusion_squared * lag)
    return jax.tree.map(differentiated_as, laws.then(instant), laws)


def can_step(schedule: Schedule, ts: Float[Any, " times"], stepper: Stepper) -> Bool[Array, ""]:
    """Whether the times are in order and in range, and end where the solver can go."""
    # Euler never reads the rates at the last time, so nothing else shows that they are infinite.
    # They are read at every save, as the scheme's law reads them, so that both compile as one.
    beta, diffusion_squared = schedule.rates(ts)
    reachable = stepper.is_exact | (jnp.isfinite(beta) & jnp.isfinite(diffusion_squared))
    in_order = jnp.all(jnp.diff(ts, prepend=0) >= 0)
    return in_order & (reachable & jnp.isfinite(schedule.map_to(ts).variance))[-1]


def require_law(
    schedule: Schedule, stepper: Stepper, ts: Float[Any, " times"], steppable: Any, affine: Any
) -> None:
    """Raise the reason why a scheme has no law."""
    if not steppable:
        raise unsteppable_error(schedule, ts, stepper)
    if not affine:
        raise not_affine_error(stepper)


def unsteppable_error(schedule: Schedule, ts: Float[Any, " times"], stepper: Stepper) -> ValueError:
    """Why concrete input gave no finite steps."""
    can_be_exact = np.isfinite(float(schedule.variance(ts[-1])))
    if np.isinf(np.asarray(schedule.rates(ts[-1]))).any() and not (
        stepper.is_exact and can_be_exact
    ):
        or_else = ", or pass solver=Exact() (--solver exact)" if can_be_exact else ""
        return infinite_rate_error(schedule, ts[-1], stepper.name, or_else)
    return ValueError(
        f"{stepper.name} has no finite steps on {schedule} up to t = {ts[-1]:g}. Either β is "
        "negative, NaN or infinite on the way, or the solver fails or asks for the noise over part "
        "of a step. Check the schedule's parameters; Exact() can cross an infinite β."
    )
