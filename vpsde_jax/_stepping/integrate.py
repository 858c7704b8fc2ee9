"""`diffrax.diffeqsolve` on exactly the grid that was asked for."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.workarounds import step_clock, with_forward_mode, with_invariant_inputs
from .._noise.source import Stream
from .brownian import GridBrownianPath
from .grid import Grid
from .scheme import Scheme
from .solvers import Normals, Stepper
from .terms import Process, Span, make_terms


class _UnitSteps(diffrax.AbstractStepSizeController):
    """Steps of exactly 1. `StepTo` needs their number in advance, and `ConstantStepSize` rounds."""

    def wrap(self, direction: Any) -> "_UnitSteps":
        return self

    def init(self, terms: Any, t0: Any, *_: Any, **__: Any) -> Any:
        return t0 + 1, None

    def adapt_step_size(self, t0: Any, t1: Any, *_: Any, **__: Any) -> Any:
        return True, t1, t1 + 1, False, None, diffrax.RESULTS.successful


class _OnGrid(diffrax.AbstractItoSolver):
    """Runs `stepper` over `times`, while diffeqsolve runs over `step_clock`."""

    stepper: Stepper
    times: Float[Array, " nodes"]
    path: GridBrownianPath | None
    scheme: Scheme | None
    first: Int[Array, ""] | int
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        span, normals = self._step_at(t0)
        return self.stepper.init(args[0], span, y0, normals)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        span, normals = self._step_at(t0)
        y1, state, result = self.stepper.step(args[0], span, y0, normals, solver_state)
        if self.path and self.scheme and self.scheme.replaced is not None:
            table, end = self.scheme.table, self._end_at(t0)
            draw = self.path.normal(Stream.INCREMENT, end)
            change = table.growth[end] * y0 + table.noise[0, end] * draw
            y1 = jnp.where(self.scheme.replaced, y0 + change, y1)
        return y1, None, {"y0": y0, "y1": y1}, state, result

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        span, normals = self._step_at(t0)
        terms = self.stepper.terms(span, normals)
        return self.stepper.solver.func(terms, span[0], y0, (args[0], span))

    def _end_at(self, clock: Float[Array, ""]) -> Int[Array, ""]:
        return clock.astype(jnp.int32) + len(self.times)

    def _step_at(self, clock: Float[Array, ""]) -> tuple[Span, Normals | None]:
        """The step's ends, and its noise by number, with no search by time."""
        end, path = self._end_at(clock), self.path
        span = (self.times[end - 1], self.times[end])
        if path is None:
            return span, None
        boost = 1 if self.scheme is None else self.scheme.noise_boost[end]
        return span, lambda stream: boost * path.normal(stream, end - self.first)


@with_invariant_inputs
def integrate_on_grid(
    process: Process,
    stepper: Stepper,
    grid: Grid,
    x: Array,
    path: GridBrownianPath | None,
    scheme: Scheme | None = None,
    first: Int[Array, ""] | int = 0,
    forward_mode: bool = False,
) -> Float[Array, "saves *shape"]:
    """The states at the grid's saves. With no `path`, only the drift acts.

    `x` is the state at node `first`. A forward run passes its `scheme`, which has the steps to take
    if the default replaced Euler's. Allowing `forward_mode` derivatives makes a gradient slower.
    """
    steps = len(grid.times) - 1
    adjoint: diffrax.AbstractAdjoint = diffrax.RecursiveCheckpointAdjoint()
    if forward_mode:
        stepper, adjoint = with_forward_mode(stepper), diffrax.DirectAdjoint()
    clock = step_clock(steps, x.dtype)
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            make_terms(None),
            _OnGrid(stepper, grid.times, path, scheme, first),
            t0=clock[first],
            t1=clock[-1],
            dt0=None,
            y0=x,
            args=(process, (grid.times[0], grid.times[-1])),
            saveat=diffrax.SaveAt(ts=clock[grid.saves]),
            stepsize_controller=_UnitSteps(),
            adjoint=adjoint,
            max_steps=steps,
        )
    return solution.ys
