"""The solver that makes no error."""

from typing import Any, ClassVar

import diffrax
import jax.numpy as jnp
from jax import lax

from .._core.numerics import differentiated_as, safe_sqrt


class Exact(diffrax.AbstractItoSolver):
    """Steps by the closed-form transition, so any grid gives the exact law.

    Pass it as `solver` to this package's functions of the forward process. It can cross an infinite
    β. It reads the schedule from them, so it cannot solve other equations.
    """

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
        law = schedule.map_between(t0, t1)
        growth, variance = law.growth, law.variance
        if not schedule.smooth:
            # Two steps that meet at a jump in β must give their shared end the same slope.
            decay = lax.stop_gradient(law.factor) * (schedule.gamma(t1) - schedule.gamma(t0))
            growth = differentiated_as(-decay, growth)
            plain = schedule.variance(t1) - (1 + growth) ** 2 * schedule.variance(t0)
            variance = differentiated_as(plain, variance)
        scale = safe_sqrt(variance / jnp.where(dt > 0, dt, 1))
        y1 = y0 + (growth * (forward.origin + y0) + scale * increment)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)
