"""Which normal belongs to which key, coordinate and draw, and which key to which path.

A lane is one coordinate of one path. One Philox call gives a lane a block of four consecutive
normals. Its counter is these four words:

    (stream << 28 | part << 27 | block,  coordinate,  key word 0,  key word 1)

Float32 uses part 0, and float64 adds low bits from part 1, so one key gives one path in both
precisions. Any further words of the key are Philox's own key, which is otherwise 0. That leaves its
round keys constant for the usual key of two words.

This layout is a promise to users: a key keeps its paths from one release to the next.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray, UInt32

from .._core.compiling import numpy_promotion
from .generators import Words, box_muller, philox, threefry

BLOCK = 4  # Consecutive draws that one Philox call yields.
LANE_WIDTH = 64  # Lanes along the last axis of a state.


class Stream(enum.IntEnum):
    """Independent sequences of draws under one key."""

    INCREMENT = 0
    LEVY_AREA = 1
    # A step table may go on to use 2, for the noise that those two leave out.
    SAMPLE = 3


class NoiseSource(NamedTuple):
    """One lane per key and coordinate, laid out in padded rows.

    XLA:CPU is four times slower on a short trailing axis, and on a flat axis that does not divide
    evenly among its threads.
    """

    key_words: tuple[UInt32[Array, "#rows #width"], ...]
    coordinates: UInt32[Array, "rows width"]

    @classmethod
    def of(
        cls, words: Sequence[UInt32[Array, "*keys"]], size: int, width: int = LANE_WIDTH
    ) -> "NoiseSource":
        """The lanes of `size` coordinates for each of the keys, key by key."""
        if size >= 2**32:
            raise ValueError(f"One key covers under 2³² coordinates, not {size:,}. Split the work.")
        coordinates = jnp.tile(jnp.arange(size, dtype=jnp.uint32), words[0].size)
        lanes = (to_lanes(jnp.repeat(word, size), width) if word.ndim else word for word in words)
        return cls(tuple(lanes), to_lanes(coordinates, width))

    def blocks(
        self, stream: int, numbers: Sequence[Int[Array, "*n"]], dtype: Any
    ) -> list[Float[Array, "*n rows width"]]:
        """The `BLOCK` draws from `BLOCK * number` on, for each number.

        These are the cheapest draws, if one loop uses them all. XLA cannot store them cheaply.
        """
        words = self._words(stream, [number[..., None, None] for number in numbers], dtype)
        return [
            z for a, b, c, d in words for z in box_muller(a, b, dtype) + box_muller(c, d, dtype)
        ]

    def pairs(
        self, stream: int, blocks: Int[Array, " n"], dtype: Any
    ) -> list[Complex[Array, "n rows width"]]:
        """The first two draws of each block, then its last two, as the parts of complex numbers.

        A loop of XLA:CPU has one output, so this is how it stores two draws for one Philox call.
        """
        a, b, c, d = self.blocks(stream, [blocks], dtype)
        return [lax.complex(a, b), lax.complex(c, d)]

    def draw(self, stream: int, number: Int[Array, ""], dtype: Any) -> Float[Array, "rows width"]:
        """A single draw, at about three times the cost of one in a block."""
        [(a, b, c, d)] = self._words(stream, [number >> 2], dtype)
        radial, angular = jax.tree.map(
            lambda early, late: jnp.where((number & 2) == 0, early, late), (a, b), (c, d)
        )
        even, odd = box_muller(radial, angular, dtype)
        return jnp.where((number & 1) == 0, even, odd)

    def _words(self, stream: int, blocks: Sequence[Array], dtype: Any) -> list[list[Words]]:
        """For each block, its four random integers, each as one word or two."""
        words = (*self.key_words, *[np.uint32(0)] * 3)
        parts = np.dtype(dtype).itemsize // 4
        firsts = [
            block.astype(jnp.uint32) | np.uint32(stream << 28 | part << 27)
            for block in blocks
            for part in range(parts)
        ]
        calls = philox([(first, self.coordinates, *words[:2]) for first in firsts], words[2:4])
        return [list(zip(*calls[n : n + parts], strict=True)) for n in range(0, len(calls), parts)]


def to_lanes(flat: Array, width: int = LANE_WIDTH) -> Array:
    """The last axis as padded rows."""
    *batch, count = flat.shape
    width = min(count, width) or 1
    return jnp.pad(flat, [(0, 0)] * len(batch) + [(0, -count % width)]).reshape(
        *batch, -(-count // width), width
    )


def from_lanes(lanes: Array, count: int) -> Array:
    """The inverse of `to_lanes`."""
    return lanes.reshape(*lanes.shape[:-2], -1)[..., :count]


def standard_normal(
    key_words: UInt32[Array, " words"],
    shape: tuple[int, ...],
    dtype: Any,
    stream: int = Stream.SAMPLE,
    number: Any = 0,
) -> Float[Array, "..."]:
    """One draw for each coordinate. By default it is independent of the paths from the same key."""
    size = math.prod(shape)

    @numpy_promotion()
    def draw(keys: UInt32[Array, "*keys words"], number: Int[Array, ""]) -> Float[Array, "..."]:
        source = NoiseSource.of(jnp.unstack(keys, axis=-1), size)
        # Otherwise XLA would do the work in the caller's layout.
        lanes = lax.optimization_barrier(source.draw(stream, number, dtype))
        return from_lanes(lanes, keys[..., 0].size * size).reshape(keys.shape[:-1] + shape)

    # Under a vmap over keys, all of their lanes go in one layout, and not in a padded one each.
    batchable = jax.custom_batching.custom_vmap(draw)

    @batchable.def_vmap
    def join_lanes(_: int, mapped: list[bool], keys: Array, number: Array) -> tuple[Array, bool]:
        if mapped[1]:
            return jax.vmap(draw, in_axes=(0 if mapped[0] else None, 0))(keys, number), True
        return batchable(keys, number), True

    return batchable(key_words, jnp.asarray(number, jnp.int32))


def splits_piecewise(key: PRNGKeyArray) -> bool:
    """Whether `split(key, paths)[i]` is `fold_in(key, i)`, as it is with two exceptions."""
    return jax.config.jax_threefry_partitionable and jax.random.key_impl(key) != "unsafe_rbg"  # type: ignore[attr-defined]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PathKeys:
    """The words of `jax.random.split(key, paths)[first:]`, made only when they are taken."""

    # The key's words or, if it cannot be split piecewise, those of all its splits.
    source: UInt32[Any, "*paths words"]
    first: UInt32[Any, ""]
    kind: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, key: PRNGKeyArray, paths: int) -> "PathKeys":
        source = key if splits_piecewise(key) else jax.random.split(jax.random.clone(key), paths)
        return cls(jax.random.key_data(source), np.zeros((), np.uint32), jax.random.key_impl(key))

    def skip(self, count: Any) -> "PathKeys":
        """The keys from `count` paths further on."""
        return dataclasses.replace(self, first=self.first + count)

    def take(self, count: int) -> tuple[UInt32[Array, " count"], ...]:
        """Each word of the next `count` keys."""
        width = min(count, LANE_WIDTH)  # As in `to_lanes`, but with no pass to pad them.
        numbers = jnp.arange(count + -count % width, dtype=jnp.uint32).reshape(-1, width)
        numbers += self.first
        if self.source.ndim > 1:
            words = jnp.unstack(self.source[numbers], axis=-1)
        elif self.kind == "threefry2x32":
            words = lax.optimization_barrier(threefry((np.uint32(0), numbers), self.source))
        else:
            key = jax.random.wrap_key_data(self.source, impl=self.kind)
            fold_in = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, key)))
            words = jnp.unstack(jax.random.key_data(fold_in(numbers)), axis=-1)
        return tuple(from_lanes(word, count) for word in words)
