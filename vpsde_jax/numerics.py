"""Small numerical idioms that stay accurate and differentiable at their edges."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """√x with a gradient of 0, not NaN, at 0."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def moved_to(x: Float[Array, "*shape"], value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`value`, differentiated as `x`. For corrections the size of a rounding error."""
    return lax.stop_gradient(value) + (x - lax.stop_gradient(x))


def nan_unless(valid: Bool[ArrayLike, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Mark bad traced input. Multiplying, unlike `where`, spoils the gradient too."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def epsilon(x: Float[Array, "..."]) -> float:
    """The relative spacing of `x`'s floating-point type."""
    return float(jnp.finfo(x.dtype).eps)
