"""`diffrax.diffeqsolve` on exactly the grid that was asked for."""

from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .brownian import GridBrownianPath
from .grid import Grid
from .solvers import Solver
from .terms import Process, make_terms


class _OnGrid(diffrax.AbstractItoSolver):
    """Runs `solver` over `times`, while diffeqsolve's own clock counts the steps up to 0.

    On real times diffeqsolve would snap those near the end to it, and refuse the empty steps that
    pad a grid. It snaps nothing to 0.
    """

    solver: Solver
    times: Float[Array, " nodes"]
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        span = self._span(t0)
        return self.solver.init(terms, *span, y0, (args[0], span))

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        span = self._span(t0)
        # Declaring a jump stops a solver from reusing the last step's β, which may have jumped.
        y1, _, _, state, result = self.solver.step(
            terms, *span, y0, (args[0], span), solver_state, True
        )
        y1, state = jax.tree.map(
            lambda new, old: jnp.where(span[1] > span[0], new, old), (y1, state), (y0, solver_state)
        )
        return y1, None, {"y0": y0, "y1": y1}, state, result

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        span = self._span(t0)
        return self.solver.func(terms, span[0], y0, (args[0], span))

    def _span(self, clock: Float[Array, ""]) -> tuple[Array, Array]:
        node = clock.astype(jnp.int32) + len(self.times) - 1
        return self.times[node], self.times[node + 1]


def integrate_on_grid(
    process: Process, solver: Solver, grid: Grid, x: Array, path: GridBrownianPath | None
) -> Float[Array, "saves *shape"]:
    """The states at the grid's saves. With no `path`, only the drift acts."""
    steps = len(grid.times) - 1
    clock = jnp.arange(-steps, 1).astype(x.dtype)
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            make_terms(None if path is None else path.evaluate),
            _OnGrid(solver, grid.times),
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
