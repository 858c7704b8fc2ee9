"""What the kernel must know of a vmap, to keep its memory and its time in bounds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from .._core.compiling import numpy_promotion


def counting_copies(function: Callable[..., Array], copies: int = 1) -> Callable[..., Array]:
    """`function(*args, copies=...)`, told how many calls any vmaps make of it at once."""
    # A vmap traces it again later, outside the call that made it.
    counted = custom_vmap(numpy_promotion()(functools.partial(function, copies=copies)))

    @counted.def_vmap
    def count(size: int, mapped: list[Any], *args: Any) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))

        def each(*args: Any, copies: int) -> Array:
            return jax.vmap(functools.partial(function, copies=copies), axes)(*args)

        return counting_copies(each, copies * size)(*args), True

    return counted


@custom_vmap
def in_any_copy(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag, or under a vmap whether any is set. A branch on this stays a branch."""
    return flag


@in_any_copy.def_vmap
def _in_any_copy(_: int, __: list[bool], flags: Bool[Array, " copies"]) -> tuple[Array, bool]:
    return in_any_copy(flags.any()), False
