"""Each path's key, made only when the path is run."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from ..noise.source import from_lanes, to_lanes


class PathKeys(NamedTuple):
    """`jax.random.split(key, paths)[first:]`, for any number of paths."""

    source: PRNGKeyArray  # The key itself or, if it cannot be split piecewise, all of its splits.
    first: UInt32[Any, ""]

    @classmethod
    def of(cls, key: PRNGKeyArray, paths: int) -> "PathKeys":
        # With these two exceptions, split(key, paths)[i] is fold_in(key, i).
        piecewise = (
            jax.config.values["jax_threefry_partitionable"]
            and jax.random.key_impl(key) != "unsafe_rbg"
        )
        return cls(key if piecewise else jax.random.split(key, paths), np.zeros((), np.uint32))

    def skip(self, count: Array | int) -> "PathKeys":
        return PathKeys(self.source, self.first + jnp.asarray(count, jnp.uint32))

    def take(self, count: int) -> PRNGKeyArray:
        numbers = self.first + jnp.arange(count, dtype=jnp.uint32)
        if self.source.ndim:
            return self.source[numbers]
        fold_in = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, self.source)))
        return from_lanes(fold_in(to_lanes(numbers)), count)
