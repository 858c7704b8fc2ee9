"""`diffrax.diffeqsolve` on exactly the grid that was asked for."""

import functools
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .brownian import GridBrownianPath
from .grid import Grid
from .solvers import Solver
from .terms import Process, Span, make_terms


class _OnGrid(diffrax.AbstractItoSolver):
    """Runs `solver` over `times`, while diffeqsolve's own clock counts the steps up to 0.

    On real times diffeqsolve would snap those near the end to it, and refuse the empty steps that
    pad a grid. It snaps nothing to 0.
    """

    solver: Solver
    times: Float[Array, " nodes"]
    path: GridBrownianPath | None
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        terms, span = self._step_at(t0)
        return self.solver.init(terms, *span, y0, (args[0], span))

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        terms, span = self._step_at(t0)
        # Declaring a jump stops a solver from reusing the last step's β, which may have jumped.
        y1, _, _, state, result = self.solver.step(
            terms, *span, y0, (args[0], span), solver_state, True
        )
        y1, state = jax.tree.map(
            lambda new, old: jnp.where(span[1] > span[0], new, old), (y1, state), (y0, solver_state)
        )
        return y1, None, {"y0": y0, "y1": y1}, state, result

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        terms, span = self._step_at(t0)
        return self.solver.func(terms, span[0], y0, (args[0], span))

    def _step_at(self, clock: Float[Array, ""]) -> tuple[diffrax.AbstractTerm, Span]:
        """The step's ends, and terms that take its noise by number, with no search by time."""
        end = clock.astype(jnp.int32) + len(self.times)
        control = None if self.path is None else functools.partial(self.path.increment, end)
        return make_terms(control), (self.times[end - 1], self.times[end])


def integrate_on_grid(
    process: Process, solver: Solver, grid: Grid, x: Array, path: GridBrownianPath | None
) -> Float[Array, "saves *shape"]:
    """The states at the grid's saves. With no `path`, only the drift acts."""
    steps = len(grid.times) - 1
    clock = jnp.arange(-steps, 1).astype(x.dtype)
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            make_terms(None),
            _OnGrid(solver, grid.times, path),
            t0=clock[0],
            t1=clock[-1],
            dt0=None,
            y0=x,
            args=(process, (grid.times[0], grid.times[-1])),
            saveat=diffrax.SaveAt(ts=clock[grid.saves]),
            stepsize_controller=diffrax.StepTo(clock),
            max_steps=steps,
        )
    return solution.ys
