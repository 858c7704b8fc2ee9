"""`solve_path`, and the calls of `diffrax.diffeqsolve` that it shares with reverse time.

This route steps the state itself and reads no table, so it takes any solver. With fixed steps it
draws the kernel's noise, which makes it an independent check on `simulate`.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_state, is_traced
from .._core.memory import require_memory
from .._core.numerics import nan_unless
from .._core.workarounds import counting_times, with_forward_mode, with_invariant_inputs
from .._noise.source import Stream
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike
from .brownian import GridBrownianPath
from .grid import Grid, make_grid
from .scheme import Scheme, as_stepping, can_step, make_scheme, unsteppable_error
from .solvers import Normals, Solver, Stepper, as_stepper, levy_area_of, solver_shape
from .stability import blow_up_error, require_resolved, unresolved
from .terms import Forward, Process, Span, make_terms

# Limits on work. An SDE's steps shrink faster with the tolerance than an ODE's.
MAX_ODE_STEPS, _MAX_SDE_STEPS = 2**16, 2**20


def solve_path(
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    key: PRNGKeyArray,
    steps: StepsLike | None = None,
    solver: Solver | None = None,
    stepsize_controller: diffrax.AbstractAdaptiveStepSizeController | None = None,
) -> Float[Array, "times *shape"]:
    """One path, through `diffrax.diffeqsolve`. For many, `simulate` is much faster.

    Args:
        schedule: Any process.
        x0: The start, of any shape. Its type sets the precision.
        ts: The sorted save times, of shape `(times,)`.
        key: One JAX key.
        steps: A number of equal steps from 0 to the last of `ts`, or rising times that reach it.
        solver: A diffrax solver, or `Exact()`. Its step need not be affine. The defaults of `steps`
            and `solver` are those of `simulate`.
        stepsize_controller: An adaptive controller, such as `diffrax.PIDController`, for a solver
            with an error estimate. `steps` then sets only the first step, and the noise comes from
            a `diffrax.VirtualBrownianTree`, so the path differs from the fixed-step one.

    Returns:
        The state at each save time, of shape `(len(ts), *x0.shape)`.

    Raises:
        ValueError: If the steps would blow up or reach an infinite β, or `x0` is so large that
            rounding would hide the noise. Under a trace, the path is NaN instead.
    """
    x0, controller = as_state(x0), stepsize_controller
    ts = as_save_times(schedule, ts, x0.dtype)
    require_memory((len(ts), *x0.shape), x0.dtype, "Save fewer times.")

    def convert(solver: Solver, shape: tuple[int, ...]) -> Stepper:
        return as_stepper(solver, solver_shape(shape), controller)

    if solver is None and controller is not None:
        solver = diffrax.Euler()  # The default, which `convert` then refuses by name.
    stepper, steps = as_stepping(schedule, ts, steps, solver, x0.shape, convert)
    states, flags, scales = _solve_path(schedule, x0, ts, as_key(key), steps, stepper, controller)
    if is_traced(flags):
        return states
    steppable, stable, resolved, finite = np.asarray(flags)
    if steppable and not stable:
        if controller is None:
            raise blow_up_error(schedule, stepper.name, float(ts[-1]), steps)
        raise ValueError(
            f"{stepper.name} did not reach t = {ts[-1]:g} within the controller's limits and "
            f"{_MAX_SDE_STEPS:,} steps. Loosen the tolerances, or use a solver of higher order."
        )
    if not resolved:
        require_resolved(scales[0], scales[1], x0.dtype, ts)
    if not (steppable and finite):
        raise unsteppable_error(schedule, ts, stepper)
    return states


@compiled
def _solve_path(
    schedule: Schedule,
    x0: Array,
    ts: Array,
    key: PRNGKeyArray,
    steps: StepsLike,
    stepper: Stepper,
    controller: Any,
) -> tuple[Array, Bool[Array, "4"], Float[Array, "2 times"]]:
    """The path, the checks that it passed, and the sizes of its mean and its noise."""
    x, process = x0.reshape(solver_shape(x0.shape)), Forward(schedule)
    grid = make_grid(ts, steps)
    steppable = can_step(schedule, ts, stepper) & ~jnp.isnan(grid.times[0])
    path = GridBrownianPath(grid.times, x.shape, key, levy_area_of(stepper.solver))
    start = schedule.map_to(jnp.zeros((), x.dtype))
    x = start.mean(x) + start.std * path.normal(Stream.INCREMENT, jnp.zeros((), jnp.int32))
    if controller is None:
        # The steps need not be affine here. Those from x = 1 still show an instability.
        scheme = make_scheme(schedule, stepper, ts, grid)
        states, stable = integrate_on_grid(process, stepper, grid, x, path, scheme), scheme.stable
    else:
        first_step = jnp.where(steppable & (grid.times > 0), grid.times, schedule.t_max).min()
        # With no time to cover, the controller does not search for a step through NaN.
        saves = jnp.where(steppable, ts, 0)
        span = (jnp.zeros_like(saves[-1]), saves[-1])
        states, stable = integrate_adaptively(
            process, stepper.solver, controller, x, span, saves, first_step.astype(x.dtype), key
        )

    # Each step rounds the whole state. n roundings, each uniform, add up to √(n/12) of one.
    roundings = jnp.sqrt(jnp.maximum(1, grid.saves / 12))
    magnitude, std = schedule.alpha(ts) * jnp.max(jnp.abs(x0)) * roundings, schedule.sigma(ts)
    resolved = ~unresolved(magnitude, std, x0.dtype).any()
    return (
        nan_unless(steppable & stable & resolved, states.reshape(len(ts), *x0.shape)),
        jnp.stack([steppable, stable, resolved, jnp.isfinite(states).all()]),
        jax.lax.stop_gradient(jnp.stack([magnitude, std])),
    )


def diffeqsolve(
    terms: Any, solver: Any, span: Span, x: Any, saves: Array, forward_mode: bool, **options: Any
) -> Any:
    """`diffrax.diffeqsolve` as this package calls it. A failure is in the solution's `result`.

    Allowing `forward_mode` derivatives makes a gradient slower.
    """
    options = {"dt0": None, "throw": False} | options
    if forward_mode:
        solver, options["adjoint"] = with_forward_mode(solver), diffrax.DirectAdjoint()
    saveat = diffrax.SaveAt(ts=saves, controller_state=True)
    with jax.default_matmul_precision("highest"):
        return diffrax.diffeqsolve(terms, solver, *span, y0=x, saveat=saveat, **options)


@with_invariant_inputs
def integrate_adaptively(
    process: Process,
    solver: Solver,
    controller: Any,
    x: Array,
    span: Span,
    saves: Float[Array, " saves"],
    first_step: Float[Array, ""],
    key: PRNGKeyArray | None,
) -> tuple[Float[Array, "saves *shape"], Bool[Array, ""]]:
    """The states at `saves`, and whether they were reached. With no `key`, only the drift acts."""
    terms, max_steps = make_terms(None), MAX_ODE_STEPS
    if key is not None:
        horizon = jax.lax.stop_gradient(jnp.where(span[1] > 0, span[1], 1))
        shape, max_steps = jax.ShapeDtypeStruct(x.shape, x.dtype), _MAX_SDE_STEPS
        tree = diffrax.VirtualBrownianTree(
            span[0], horizon, horizon / max_steps, shape, key, levy_area_of(solver)
        )
        # A new function keeps diffeqsolve from reusing its trace of a solver that has changed.
        terms = make_terms(lambda *step, **options: tree.evaluate(*step, **options))
        # Interpolating to a save time would lose variance.
        controller = diffrax.ClipStepSizeController(controller, step_ts=saves)
    steps = {"dt0": first_step, "stepsize_controller": controller, "max_steps": max_steps}
    solution = diffeqsolve(
        terms, solver, span, x, saves, key is None, args=(process, span), **steps
    )
    return solution.ys, diffrax.is_successful(solution.result)


@with_invariant_inputs
def integrate_on_grid(
    process: Process,
    stepper: Stepper,
    grid: Grid,
    x: Array,
    path: GridBrownianPath | None,
    scheme: Scheme | None = None,
    first: Int[Array, ""] | int = 0,
) -> Float[Array, "saves *shape"]:
    """The states at the grid's saves, from `x` at node `first`. With no `path`, there is no noise.

    A forward run passes its `scheme`, which has the steps to take if the default replaced Euler's.
    """
    count = len(grid.times) - 1
    # diffeqsolve would not keep to the real times, so it is given the numbers -count to 0.
    numbers = counting_times(count, x.dtype)
    solver, span = _OnGrid(stepper, grid.times, path, scheme, first), (numbers[first], numbers[-1])
    steps = {"args": process, "stepsize_controller": _UnitSteps(), "max_steps": count}
    terms = diffrax.ODETerm(_unused_drift)
    solution = diffeqsolve(terms, solver, span, x, numbers[grid.saves], path is None, **steps)
    return nan_unless(diffrax.is_successful(solution.result), solution.ys)


def _unused_drift(t: Any, x: Any, args: Any) -> Any:
    """diffeqsolve requires terms, but `_OnGrid` makes its own for each step."""
    return x


class _UnitSteps(diffrax.AbstractStepSizeController):
    """Steps of exactly 1. `StepTo` needs their number in advance, and `ConstantStepSize` rounds."""

    def wrap(self, direction: Any) -> "_UnitSteps":
        return self

    def init(self, terms: Any, t0: Any, *_: Any, **__: Any) -> Any:
        return t0 + 1, None

    def adapt_step_size(self, t0: Any, t1: Any, *_: Any, **__: Any) -> Any:
        return True, t1, t1 + 1, False, None, diffrax.RESULTS.successful


class _OnGrid(diffrax.AbstractItoSolver):
    """Runs `stepper` over `times`, while diffeqsolve counts the steps. `args` is the process."""

    stepper: Stepper
    times: Float[Array, " nodes"]
    path: GridBrownianPath | None
    scheme: Scheme | None
    first: Int[Array, ""] | int
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        _, span, normals = self._step_from(t0)
        return self.stepper.init(args, span, y0, normals)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        end, span, normals = self._step_from(t0)
        y1, state, result = self.stepper.step(args, span, y0, normals, solver_state)
        if self.path and self.scheme and self.scheme.replaced is not None:
            table, draw = self.scheme.table, self.path.normal(Stream.INCREMENT, end)
            change = table.growth[end] * y0 + table.noise[0, end] * draw
            y1 = jnp.where(self.scheme.replaced, y0 + change, y1)
        return y1, None, {"y0": y0, "y1": y1}, state, result

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        raise NotImplementedError  # Only adaptive controllers and events call it.

    def _step_from(self, number: Float[Array, ""]) -> tuple[Int[Array, ""], Span, Normals | None]:
        """The node at which a step ends, its two times, and its noise."""
        end, path = number.astype(jnp.int32) + len(self.times), self.path
        span = (self.times[end - 1], self.times[end])
        if path is None:
            return end, span, None
        boost = 1 if self.scheme is None else self.scheme.noise_boost[end]
        return end, span, lambda stream: boost * path.normal(stream, end - self.first)
