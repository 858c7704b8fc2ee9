"""`jit` for library code: a call gives what it would if nothing had been compiled before.

`jax.jit` knows a function by its identity, so it would miss a change in anything that a user's
function reads. It also obeys the caller's mesh and modes, which were set for the caller's own code.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .meshes import with_shardings_hidden
from .workarounds import new_view

_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
# How many compilations a function keeps. One of a user's code takes about 10 MB, and a loop can
# make any number of them.
KEPT, _KEPT_OF_USER_CODE = 1024, 16

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


class UserCode(eqx.Module):
    """A pytree that holds a user's code, which may read values that change between calls."""

    def as_of_now(self) -> Self:
        """The same, with all that the code reads made part of the pytree."""
        return self


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Promote ranks and types as usual. A caller's stricter rules are meant for their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled[Result](function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
    """`jax.jit` in which arrays are traced, all else is static, and `UserCode` is read afresh.

    `options` go to XLA, unless the call is inside another trace, where JAX refuses them.
    """

    def specialise(
        structure: Any, static: tuple[Any, ...], has_user_code: bool, outermost: bool
    ) -> Callable[..., Result]:
        """The function of the arrays alone. `static` has None in the place of each array."""

        def with_static(*arrays: Any) -> Result:
            remaining = iter(arrays)
            leaves = [next(remaining) if held is None else held[1] for held in static]
            return function(*structure.unflatten(leaves))

        @numpy_promotion()
        def run(*arrays: Any) -> Result:
            # A user's code was traced for the caller's kind of mesh axes, so it must keep them.
            return with_shardings_hidden(with_static, arrays, gather=has_user_code)

        run.__name__ = function.__name__
        return jax.jit(run, compiler_options=options if outermost else None)

    ours, theirs = (functools.lru_cache(kept)(specialise) for kept in (KEPT, _KEPT_OF_USER_CODE))

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args, _is_user_code)
        if has_user_code := any(map(_is_user_code, leaves)):
            current = [leaf.as_of_now() if _is_user_code(leaf) else leaf for leaf in leaves]
            leaves, structure = jax.tree.flatten(jax.tree.unflatten(structure, current))
        # The type tells 1 from 1.0 and True.
        static: Any = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        arrays = (new_view(leaf) for leaf in leaves if isinstance(leaf, _ARRAYS))
        cache = theirs if has_user_code else ours
        jitted = cache(structure, static, has_user_code, bool(options) and not is_tracing())
        # A caller who steps through their own code should not wait for ours op by op.
        with jax.disable_jit(False):
            return jitted(*arrays)

    return call


def is_tracing() -> bool:
    """True under jit, vmap or grad, even if all of the arguments are constants there."""
    return get_opaque_trace_state() != _NOT_TRACING


def _is_user_code(node: Any) -> bool:
    return hasattr(type(node), "as_of_now")
