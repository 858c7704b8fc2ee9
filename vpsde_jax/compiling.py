"""`jit` for a library that runs the same NumPy arrays in both precisions.

JAX 0.10 to 0.12 remember, by its identity, the type to which a NumPy array was converted. After a
float32 trace has captured one, using it under `enable_x64` crashes. A new view of it is safe.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

Result = TypeVar("Result")


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`equinox.filter_jit`: arrays are traced, and all else is static."""
    jitted = eqx.filter_jit(function)

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        return jitted(*jax.tree.map(_new_view, args))

    return call


def call_without_capturing(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, for a function that may close over NumPy arrays."""
    traced = jax.make_jaxpr(lambda x: function(x))(x)
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in traced.consts]
    return jnp.asarray(jax.core.eval_jaxpr(traced.jaxpr, constants, x)[0])


def _new_view(leaf: Any) -> Any:
    return leaf.view() if type(leaf) is np.ndarray else leaf
