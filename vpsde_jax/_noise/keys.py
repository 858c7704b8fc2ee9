"""Each path's key, made only when the path is run."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from .._core.workarounds import kept_apart
from .source import from_lanes, lane_numbers
from .threefry import threefry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PathKeys:
    """The words of `jax.random.split(key, paths)[first:]`, for any number of paths."""

    # The key's words or, if it cannot be split piecewise, those of all its splits.
    source: UInt32[Any, "*paths words"]
    first: UInt32[Any, ""]
    kind: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, key: PRNGKeyArray, paths: int) -> "PathKeys":
        kind = jax.random.key_impl(key)
        # With these two exceptions, split(key, paths)[i] is fold_in(key, i).
        piecewise = jax.config.jax_threefry_partitionable and kind != "unsafe_rbg"  # type: ignore[attr-defined]
        source = key if piecewise else jax.random.split(jax.random.clone(key), paths)
        return cls(jax.random.key_data(source), np.zeros((), np.uint32), kind)

    def skip(self, count: Any) -> "PathKeys":
        return dataclasses.replace(self, first=self.first + count)

    def take(self, count: int) -> tuple[UInt32[Array, " count"], ...]:
        """Each word of the next `count` keys."""
        numbers = self.first + lane_numbers(count)
        if self.source.ndim > 1:
            words = jnp.unstack(self.source[numbers], axis=-1)
        elif self.kind == "threefry2x32":
            # On a CPU, JAX runs this hash as a loop over whole arrays, which is far slower.
            words = kept_apart(threefry((np.uint32(0), numbers), self.source), self.first)
        else:
            key = jax.random.wrap_key_data(self.source, impl=self.kind)
            fold_in = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, key)))
            words = jnp.unstack(jax.random.key_data(fold_in(numbers)), axis=-1)
        return tuple(from_lanes(word, count) for word in words)
