"""The flow, in steps that a controller chooses."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._stepping.grid import Grid
from .._stepping.solvers import Stepper
from .._stepping.terms import Process, make_terms

MAX_ADAPTIVE_STEPS = 2**16
_NUDGE = 0.3


@with_invariant_inputs
def integrate_adaptively(
    process: Process,
    stepper: Stepper,
    grid: Grid,
    x: Array,
    size: Array,
    first: Array,
    controller: Any,
) -> tuple[Float[Array, "saves *shape"], Bool[Array, ""]]:
    """The states at the grid's saves, and whether they were reached. States are about `size`."""
    start, end, saves = grid.times[first], grid.times[-1], grid.times[grid.saves]
    # The grid sets only the first step.
    first_step = jnp.diff(grid.times, append=end + 1)[first]
    # The controller watches the states and not their derivatives, so it would stride past states
    # at rest, such as zeros under a centred score. One more state beside them is not at rest.
    nudge = _NUDGE * size * jnp.cos(jnp.arange(x[0].size, dtype=x.dtype)).reshape(x[:1].shape)
    x = jnp.concatenate([x, jax.lax.stop_gradient(x[:1] + nudge)])
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            make_terms(None),
            with_forward_mode(stepper.solver),
            t0=start,
            t1=end,
            dt0=jax.lax.stop_gradient(first_step),
            y0=x,
            args=(process, (start, end)),
            saveat=diffrax.SaveAt(ts=saves),
            stepsize_controller=controller,
            max_steps=MAX_ADAPTIVE_STEPS,
            adjoint=diffrax.DirectAdjoint(),
            throw=False,
        )
    return solution.ys[:, :-1], diffrax.is_successful(solution.result)
