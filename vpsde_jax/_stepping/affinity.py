"""Whether a solver's real steps are those of its table."""

import math
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.numerics import epsilon
from .._core.workarounds import with_forward_mode, with_invariant_inputs
from .._schedules.base import Schedule
from .solvers import CustomStepper, Stepper
from .table import Steps
from .terms import Forward

_PROBES = 127  # Numbers tried at each step. A prime, so that no shift of coordinates repeats them.
_ROUND_NUMBERS = (0, 1, -1)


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
            expected, size = x + growth * x + offset, jnp.abs(x) + jnp.abs(offset) + 0.25
            for factor, normal in zip(noise, normals, strict=True):
                expected += factor * normal
                size += (jnp.abs(factor) + reach) * jnp.abs(normal)
            # A solver that reports failure, as a root finder may at 1e12, gives no wrong number.
            fits = jnp.all(jnp.abs(moved - expected) <= rounding * size)
            # Nor does one that divides by a state of 0.
            fits |= jnp.any(x == 0) & ~jnp.all(jnp.isfinite(moved))
            return state, fits | ~diffrax.is_successful(result) | (t1 == t0)

        states, fits = jax.vmap(one)(probes, states)
        return states, jnp.all(fits)

    # Changing the probes from step to step shows a solver that remembers them.
    scales = 1 + jnp.sin(jnp.arange(len(starts), dtype=starts.dtype)) / 2
    rows = (starts, ends, scales, steps.growth, steps.offset, steps.noise.T)
    rows, first = jax.lax.stop_gradient(rows), jnp.argmax(ends > starts)
    special = jnp.stack([jnp.full(stepper.shape, value, starts.dtype) for value in _ROUND_NUMBERS])
    if x0 is not None:
        special = jnp.concatenate([special, jax.lax.stop_gradient(x0).reshape(-1, *stepper.shape)])
    special = jnp.broadcast_to(probes[0], (len(special), *probes.shape[1:])).at[:, 0].set(special)
    first_row = [row[first] for row in rows]
    first_row[2] = jnp.ones_like(scales[0])
    with jax.default_matmul_precision("highest"):
        _, everywhere = jax.lax.scan(partial(check, probes), jax.vmap(begin)(probes), rows)
        return jnp.all(everywhere) & check(special, jax.vmap(begin)(special), first_row)[1]


def not_affine_error(stepper: Stepper) -> ValueError:
    return ValueError(
        f"{stepper.name}'s step is not the same affine function of the state and the noise in each "
        "coordinate: it may clip, tame, round, mix coordinates or carry state from step to step. "
        "So it has no table of steps and no exact law. Use solve_path, under jax.vmap for many "
        "paths, and judge those with verify.samples."
    )


def _probes(
    streams: int, shape: tuple[int, ...], dtype: Any
) -> Float[Array, "count inputs *shape"]:
    """States and normals, half near 1 and half from 1e-12 to 1e12, in at least two whole states."""
    random = np.random.default_rng(0)
    exponents = random.uniform(-1, 1, (1 + streams, _PROBES)) * np.resize([1.5, 12], _PROBES)
    values = jnp.asarray(random.choice([-1, 1], exponents.shape) * 10**exponents, dtype)
    count = max(-(-_PROBES // math.prod(shape)), 2)
    return jnp.stack([jnp.resize(row, (count, *shape)) for row in values], axis=1)
