"""Whether steps in reverse time are too long for the schedule."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.affine import AffineMap
from .._core.workarounds import with_invariant_inputs
from .._schedules.base import Schedule
from .._stepping.solvers import Stepper
from .._stepping.terms import Forward
from ._process import Guided


@with_invariant_inputs
def is_stable(
    problem: tuple[Schedule, Array, Array], stepper: Stepper, rank: int, noisy: bool
) -> Array:
    """Whether the steps would stay bounded for data from N(0, 1), whose score is linear."""
    schedule, clock, direction = problem

    def variance(t: Array) -> Array:
        return schedule.alpha_bar(t) + schedule.variance(t)

    process = Guided(
        Forward(schedule), lambda x, t: -x / variance(t), 1.0 if noisy else 0.5, direction
    )

    def response(unit: Array, t0: Array, t1: Array) -> Array:
        x, normal = (jnp.full((1,) * rank, value) for value in unit)
        step = (process, (t0, t1), x, (lambda stream: normal * (stream == 0)) if noisy else None)
        return stepper.step(*step, stepper.init(*step))[0].ravel()[0]

    units = jnp.eye(2, dtype=clock.dtype)
    factor, noise = jax.vmap(jax.vmap(response, (None, 0, 0)), (0, None, None))(
        units, clock[:-1], clock[1:]
    )
    exact = variance(direction * clock)
    amplifies = factor**2 > 1.01 * jnp.maximum(exact[1:] / exact[:-1], 1)
    # Later steps often forget an early overshoot, so it counts only if the end is twice as wide.
    whole = AffineMap.of_growth(factor - 1, variance=noise**2).accumulated()
    inflated = ~(whole.factor[-1] ** 2 * exact[0] + whole.variance[-1] <= 4 * exact[-1])
    return ~(amplifies.any() & inflated)
