"""Small numerical idioms that stay accurate and differentiable at their edges."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

_FEW_PLACES = 32  # XLA sums up to this many numbers in one loop.


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """√x with a gradient of 0, not NaN, at 0."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def differentiated_as(x: Float[Array, "*n"], value: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """`value`, with the derivatives of `x`. Unless they are taken, `x` is never computed."""
    # Under a vmap, JAX needs the value to be mapped wherever its derivative is.
    return _with_tangent_of(x, jnp.where(False, lax.stop_gradient(x), value))


@jax.custom_jvp
def _with_tangent_of(x: Float[Array, "*n"], value: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return value


@_with_tangent_of.defjvp
def _tangent_of_first(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _with_tangent_of(*primals), tangents[0]


def nan_unless(valid: Bool[ArrayLike, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Mark bad traced input. Multiplying, unlike `where`, spoils the gradient too."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def epsilon(x: Float[Array, "..."]) -> float:
    """The relative spacing of `x`'s floating-point type."""
    return float(jnp.finfo(x.dtype).eps)


def counts_up_to(places: Int[Array, " n"], length: int) -> Int[Array, " length"]:
    """For each number below `length`, how many of `places` are at most that. None is negative."""
    if len(places) <= _FEW_PLACES:  # A scatter and a long cumsum are eight loops to compile.
        numbers = jnp.arange(length, dtype=places.dtype)
        return jnp.sum(places[:, None] <= numbers[None], axis=0, dtype=jnp.int32)
    return jnp.cumsum(jnp.zeros(length, jnp.int32).at[places].add(1, mode="drop"))


def bisect(reached: Callable[[Array], Array], end: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """The least x in [0, end] at which `reached` is true, or else `end`.

    Bisecting the bits of a float finds a tiny x to full relative precision.
    """
    integer = np.dtype(f"i{end.dtype.itemsize}")

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        there = reached(lax.bitcast_convert_type(middle, end.dtype))
        return jnp.where(there, low, middle + 1), jnp.where(there, middle, high)

    last = lax.bitcast_convert_type(end, integer)
    # Inside `shard_map`, one halving outside the loop gives the bounds their final type.
    bounds = halve(0, (jnp.zeros_like(last), last))
    return lax.bitcast_convert_type(
        lax.fori_loop(1, 8 * integer.itemsize, halve, bounds)[1], end.dtype
    )


@jax.custom_batching.custom_vmap
def in_any_copy(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag, or under a vmap whether any is set. On a mapped flag, `cond` runs both sides."""
    return flag


@in_any_copy.def_vmap
def _any_of_copies(_: int, __: list[bool], flags: Bool[Array, " copies"]) -> tuple[Array, bool]:
    return in_any_copy(flags.any()), False
