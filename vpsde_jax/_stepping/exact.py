"""The solver that makes no error."""

from typing import Any, ClassVar

import diffrax
import jax.numpy as jnp

from .._core.numerics import differentiated_as, safe_sqrt


class Exact(diffrax.AbstractItoSolver):
    """Steps by the closed-form transition, so any grid gives the exact law."""

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        forward, _ = args
        schedule = forward.schedule
        dt, increment = terms.contr(t0, t1)
        decay = schedule.gamma_between(t0, t1)
        if not schedule.smooth:
            # Two steps that meet at a jump in β must give their shared end the same slope.
            decay = differentiated_as(schedule.gamma(t1) - schedule.gamma(t0), decay)
        decay = decay.astype(y0.dtype)
        scale = safe_sqrt(-jnp.expm1(-2 * decay) / jnp.where(dt > 0, dt, 1))
        y1 = y0 + (jnp.expm1(-decay) * (forward.origin + y0) + scale * increment)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)
