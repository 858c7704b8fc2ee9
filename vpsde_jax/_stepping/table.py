"""A solver's steps as numbers.

The SDE is linear with additive noise, so one step of an affine solver is x + c·x + a + b·W + d·H,
where W is the Brownian increment and H the space-time Lévy area. Calling the solver's own `step` on
unit inputs reads off c, a, b and d. No scheme is written here.

A user's solver may not be affine, and then those numbers mean nothing. So `is_affine` takes its
steps from many other inputs, and compares the results with the table.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.affine import AffineMap
from .._core.numerics import epsilon, nan_unless
from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._schedules.base import Schedule
from .solvers import CustomStepper, Normals, Stepper
from .terms import Forward, Process

# Stands in for a state of 0, by which an affine step may divide to find the rate.
_NEARLY_ZERO = 2.0**-60
# An offset below this is only what a step, however stiff, makes of `_NEARLY_ZERO`.
_LEAST_OFFSET = 2**20 * _NEARLY_ZERO
_PROBES = 127  # Numbers tried at each step. A prime, so that no shift of coordinates repeats them.
_ROUND_NUMBERS = (0, 1, -1)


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

    growth: Float[Any, " rows"]
    noise: Float[Any, "streams rows"]
    saves: Int[Any, " saves"]  # The rows after which the state is saved.

    @property
    def firsts(self) -> Int[Array, " saves"]:
        """The first row of the segment that ends at each save."""
        return jnp.concatenate([jnp.zeros_like(self.saves[:1]), self.saves[:-1] + 1])


def take_steps(
    process: Process,
    stepper: Stepper,
    starts: Array,
    ends: Array,
    x: Array,
    normals: Normals | None,
) -> Float[Array, " n"]:
    """The first coordinate after each step, taken alone from `x`. NaN where the solver fails."""

    def step(t0: Array, t1: Array) -> Float[Array, ""]:
        problem = (process, (t0, t1), x, normals)
        moved, _, result = stepper.step(*problem, stepper.init(*problem))
        return nan_unless(diffrax.is_successful(result) | (t1 == t0), moved.ravel()[0])

    with jax.default_matmul_precision("highest"):
        return jax.vmap(step)(starts, ends)


@with_invariant_inputs
def read_steps(
    schedule: Schedule, stepper: Stepper, starts: Float[Array, " n"], ends: Float[Any, " n"]
) -> Steps:
    """The solver's steps, if they are affine."""
    stepper = with_forward_mode(stepper)
    shape = (1,) if isinstance(stepper, CustomStepper) and stepper.shape else ()

    @jax.vmap
    def responses(probe: Float[Any, " 2+streams"]) -> Float[Array, " n"]:
        x, *normals = (jnp.full(shape, value) for value in probe[1:])
        process = Forward(schedule, origin=probe[0])
        return take_steps(process, stepper, starts, ends, x, normals.__getitem__)

    # A probe is an origin, a state and the normals. Measuring the state from an origin of 1 gives
    # the growth c without the cancellation in (1 + c) - 1.
    units = np.eye(2 + stepper.streams, dtype=starts.dtype)
    if not isinstance(stepper, CustomStepper):
        growth, *noise = responses(np.delete(units, 1, axis=0))
        return Steps(growth, jnp.zeros_like(growth), jnp.stack(noise))

    # A user's solver may add an offset, which one more probe of zeros shows.
    results = responses(jnp.pad(units, ((0, 1), (0, 0))).at[:, 1].add(_NEARLY_ZERO))
    offset, linear = results[-1], results[:-1] - results[-1]
    # An origin misleads a solver that reads the rate off the drift. So the precise growth is used
    # only if it agrees with the one from a plain state of 1.
    precise, plain = linear[0], linear[1] - 1
    agrees = jnp.all(jnp.abs(precise - plain) <= 4 * epsilon(plain) * (1 + jnp.abs(plain)))
    offset = jnp.where(jnp.abs(offset) > _LEAST_OFFSET, offset, 0)
    return Steps(jnp.where(agrees, precise, plain), offset, linear[2:])


@with_invariant_inputs
def is_affine(
    schedule: Schedule,
    stepper: Stepper,
    starts: Float[Array, " n"],
    ends: Float[Array, " n"],
    steps: Steps,
    x0: Array | None = None,
) -> Bool[Array, ""]:
    """Take every step from states and noises of many sizes, carrying the solver's own state.

    The first step is also taken from `x0`, which may hold one start or several, and from round
    numbers, since a solver may single out a value such as padding.
    """
    if not isinstance(stepper, CustomStepper):
        return jnp.array(True)
    stepper, process = with_forward_mode(stepper), Forward(schedule)
    probes = _probes(stepper.streams, stepper.shape, starts.dtype)

    def begin(probe: Array) -> Any:
        return stepper.init(process, (starts[0], ends[0]), probe[0], lambda s: probe[1 + s])

    def check(probes: Array, states: Any, row: Any) -> tuple[Any, Bool[Array, ""]]:
        t0, t1, scale, growth, offset, noise = row
        beta, diffusion_squared = process.rates((t0 + t1) / 2, (t0, t1))
        rate, reach = beta * (t1 - t0), jnp.sqrt(diffusion_squared * (t1 - t0))
        # A stiff step's stages are larger than its result, and so is their rounding.
        rounding = 8 * epsilon(t1) * (1 + 8 * jnp.abs(rate)) ** 2 * (1 + jnp.abs(growth))

        def one(probe: Array, state: Any) -> tuple[Any, Bool[Array, ""]]:
            x, *normals = scale * probe
            moved, state, result = stepper.step(process, (t0, t1), x, normals.__getitem__, state)
            # `size` bounds the terms that are rounded, among them constants of order 1.
            expected, size = x + growth * x + offset, jnp.abs(x) + jnp.abs(offset) + 0.25
            for factor, normal in zip(noise, normals, strict=True):
                expected += factor * normal
                size += (jnp.abs(factor) + reach) * jnp.abs(normal)
            fits = jnp.all(jnp.abs(moved - expected) <= rounding * size)
            # A step that fails openly gives no wrong number: it may divide by a state of 0, or its
            # root finder may give up at 1e12.
            divided_by_zero = jnp.any(x == 0) & ~jnp.all(jnp.isfinite(moved))
            return state, fits | divided_by_zero | ~diffrax.is_successful(result) | (t1 == t0)

        states, fits = jax.vmap(one)(probes, states)
        return states, jnp.all(fits)

    # Changing the probes from step to step shows a solver that remembers them.
    scales = 1 + jnp.sin(jnp.arange(len(starts), dtype=starts.dtype)) / 2
    rows = (starts, ends, scales, steps.growth, steps.offset, steps.noise.T)
    rows, first = jax.lax.stop_gradient(rows), jnp.argmax(ends > starts)

    # The special states take the first probe's normals, and the first step that is not empty.
    special = jnp.stack([jnp.full(stepper.shape, value, starts.dtype) for value in _ROUND_NUMBERS])
    if x0 is not None:
        special = jnp.concatenate([special, jax.lax.stop_gradient(x0).reshape(-1, *stepper.shape)])
    special = jnp.broadcast_to(probes[0], (len(special), *probes.shape[1:])).at[:, 0].set(special)
    first_row = [row[first] for row in rows]
    first_row[2] = jnp.ones_like(scales[0])  # Their exact values matter, so they are not scaled.
    with jax.default_matmul_precision("highest"):
        _, everywhere = jax.lax.scan(partial(check, probes), jax.vmap(begin)(probes), rows)
        return jnp.all(everywhere) & check(special, jax.vmap(begin)(special), first_row)[1]


def _probes(
    streams: int, shape: tuple[int, ...], dtype: Any
) -> Float[Array, "count inputs *shape"]:
    """States and normals, half near 1 and half from 1e-12 to 1e12, in at least two whole states."""
    random = np.random.default_rng(0)
    exponents = random.uniform(-1, 1, (1 + streams, _PROBES)) * np.resize([1.5, 12], _PROBES)
    values = jnp.asarray(random.choice([-1, 1], exponents.shape) * 10**exponents, dtype)
    count = max(-(-_PROBES // math.prod(shape)), 2)
    return jnp.stack([jnp.resize(row, (count, *shape)) for row in values], axis=1)


def not_affine_error(stepper: Stepper) -> ValueError:
    return ValueError(
        f"{stepper.name}'s step is not the same affine function of the state and the noise in each "
        "coordinate: it may clip, tame, round, mix coordinates or carry state from step to step. "
        "So it has no table of steps and no exact law. Use solve_path, under jax.vmap for many "
        "paths, and judge those with verify.samples."
    )
