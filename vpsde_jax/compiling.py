"""`jit` for library code, whose cache must not show."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

Result = TypeVar("Result")

_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
# How many compilations a function keeps. One of a user's code takes about 10 MB, and a loop can
# make any number of them.
_KEPT, _KEPT_OF_USER_CODE = 1024, 16


class UserCode(eqx.Module):
    """A pytree that holds a user's code, which may read values that change between calls."""

    def as_of_now(self) -> Self:
        """The same, with all that the code reads made part of the pytree."""
        return self


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`jax.jit` in which arrays are traced, all else is static, and `UserCode` is read afresh."""

    def specialise(structure: Any, static: tuple[Any, ...]) -> Callable[..., Result]:
        def run(*arrays: Any) -> Result:
            remaining = iter(arrays)
            leaves = [next(remaining) if held is None else held[1] for held in static]
            return function(*structure.unflatten(leaves))

        run.__name__ = function.__name__
        return jax.jit(run)

    ours, theirs = (functools.lru_cache(kept)(specialise) for kept in (_KEPT, _KEPT_OF_USER_CODE))

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args, _is_user_code)
        cache = ours
        if any(map(_is_user_code, leaves)):
            current = [leaf.as_of_now() if _is_user_code(leaf) else leaf for leaf in leaves]
            leaves, structure = jax.tree.flatten(structure.unflatten(current))
            cache = theirs
        # The type tells 1 from 1.0 and True.
        static = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        return cache(structure, static)(*(_new_view(x) for x in leaves if isinstance(x, _ARRAYS)))

    return call


def _is_user_code(node: Any) -> bool:
    return UserCode in type(node).__mro__  # isinstance is ten times slower on an abstract class.


def _new_view(leaf: Any) -> Any:
    """JAX 0.10 to 0.12 remember, by its identity, the type to which a NumPy array was converted.

    After a float32 trace has captured one, using it under `enable_x64` crashes. A new view is safe.
    """
    return leaf.view() if type(leaf) is np.ndarray else leaf
