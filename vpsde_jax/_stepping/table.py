"""A solver's steps as numbers.

The SDE is linear with additive noise, so one step of an affine solver is x + c·x + a + b·W + d·H.
Calling the solver's own `step` on unit inputs reads off c, a, b and d. No scheme is written here.
"""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.affine import AffineMap
from .._core.numerics import epsilon, nan_unless
from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._schedules.base import Schedule
from .solvers import CustomStepper, Stepper
from .terms import Forward

_NEARLY_ZERO = 2.0**-60  # An affine step may still divide by the state.


class Steps(NamedTuple):
    """Step k maps x to x + growth[k]·x + offset[k] + Σₛ noise[s, k]·(draw k of stream s)."""

    growth: Float[Any, " n"]  # Not 1 + growth, which would round it away in float32.
    offset: Float[Any, " n"]
    noise: Float[Any, "streams n"]

    @property
    def maps(self) -> AffineMap:
        return AffineMap.of_growth(self.growth, self.offset, jnp.sum(self.noise**2, axis=0))


class StepTable(NamedTuple):
    """What the kernel runs: the steps of a path's deviation from its mean.

    Row 0 takes x₀ to the marginal at time 0. Row k is then the step that ends at node k.
    """

    growth: Float[Array, " rows"]
    noise: Float[Array, "streams rows"]
    saves: Int[Array, " saves"]  # The rows after which the state is saved.

    @property
    def firsts(self) -> Int[Array, " saves"]:
        """The first row of the segment that ends at each save."""
        return jnp.concatenate([jnp.zeros_like(self.saves[:1]), self.saves[:-1] + 1])


def with_start(schedule: Schedule, steps: Steps) -> Steps:
    """The steps after one that takes x₀ to the marginal at 0."""
    start = schedule.map_to(jnp.zeros((), steps.growth.dtype))
    return Steps(
        jnp.append(start.growth, steps.growth),
        jnp.pad(steps.offset, (1, 0)),
        jnp.pad(steps.noise, ((0, 0), (1, 0))).at[0, 0].set(start.std),
    )


@with_invariant_inputs
def read_steps(
    schedule: Schedule, stepper: Stepper, starts: Float[Array, " n"], ends: Float[Any, " n"]
) -> Steps:
    """The solver's steps, if they are affine."""
    stepper, streams = with_forward_mode(stepper), stepper.streams
    custom = isinstance(stepper, CustomStepper)
    shape = (1,) if isinstance(stepper, CustomStepper) and stepper.shape else ()

    def step(probe: Float[Array, " 2+streams"], t0: Array, t1: Array) -> Float[Array, ""]:
        x, *normals = (jnp.full(shape, value) for value in probe[1:])
        problem = (Forward(schedule, origin=probe[0]), (t0, t1), x, normals.__getitem__)
        moved, _, result = stepper.step(*problem, stepper.init(*problem))
        return nan_unless(diffrax.is_successful(result) | (t1 == t0), moved.ravel()[0])

    def responses(probes: Float[Array, "probes 2+streams"]) -> Float[Array, "probes n"]:
        with jax.default_matmul_precision("highest"):
            return jax.vmap(jax.vmap(step, (None, 0, 0)), (0, None, None))(probes, starts, ends)

    # A probe is an origin, a state and the normals. Measuring the state from an origin of 1 gives
    # its change without the cancellation in (1 + c) - 1.
    units = jnp.eye(2 + streams, dtype=starts.dtype)
    if not custom:
        growth, *noise = responses(jnp.delete(units, 1, axis=0))
        return Steps(growth, jnp.zeros_like(growth), jnp.stack(noise))

    # A solver that reads the rate off the drift is misled by an origin, so that only adds digits.
    probes = jnp.pad(units, ((0, 1), (0, 0))).at[:, 1].add(_NEARLY_ZERO)
    precise, factor, *noise, offset = responses(probes)
    growth, precise = factor - offset - 1, precise - offset
    agrees = jnp.all(jnp.abs(precise - growth) <= 4 * epsilon(growth) * (1 + jnp.abs(growth)))
    noise_scales = jnp.stack(noise) - offset
    offset = jnp.where(jnp.abs(offset) > 2**20 * _NEARLY_ZERO, offset, 0)
    return Steps(jnp.where(agrees, precise, growth), offset, noise_scales)
