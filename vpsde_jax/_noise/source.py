"""Which normal belongs to which key, coordinate and draw."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from .._core.compiling import numpy_promotion
from .box_muller import box_muller
from .philox import philox

_WIDTH = 64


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
    def of(cls, keys: UInt32[Array, "*keys words"], size: int) -> "NoiseSource":
        """The lanes of `size` coordinates for each of the keys, key by key."""
        if size >= 2**32:
            raise ValueError(f"One key covers under 2³² coordinates, not {size:,}. Split the work.")
        words = jnp.moveaxis(keys, -1, 0)
        coordinates = jnp.tile(jnp.arange(size, dtype=jnp.uint32), words[0].size)
        lanes = (to_lanes(jnp.repeat(word, size)) if word.ndim else word for word in words)
        return cls(tuple(lanes), to_lanes(coordinates))

    def block(
        self, stream: int, number: Int[Array, ""], dtype: Any
    ) -> tuple[Float[Array, "rows width"], ...]:
        """The draws from `BLOCK * number` on."""
        a, b, c, d = self._words(stream, number, dtype)
        return box_muller(a, b, dtype) + box_muller(c, d, dtype)

    def draw(
        self, stream: int, number: Int[Array, "*n"], dtype: Any
    ) -> Float[Array, "*n rows width"]:
        """Single draws, at about three times the cost of those in a block."""
        number = number[..., None, None]
        a, b, c, d = self._words(stream, number >> 2, dtype)
        radial, angular = jax.tree.map(
            lambda early, late: jnp.where((number & 2) == 0, early, late), (a, b), (c, d)
        )
        return jnp.where((number & 1) == 0, *box_muller(radial, angular, dtype))

    def _words(self, stream: int, block: Int[Array, "..."], dtype: Any) -> list[tuple[Array, ...]]:
        # The usual two-word key goes in the counter, which leaves Philox's round keys constant.
        words = (*self.key_words, *[np.uint32(0)] * 3)
        counter = block.astype(jnp.uint32) | np.uint32(stream << 28)
        # Float64 adds low words to float32's, so one key gives one path in both precisions.
        calls = [
            philox((counter | np.uint32(part << 27), self.coordinates, *words[:2]), words[2:4])
            for part in range(np.dtype(dtype).itemsize // 4)
        ]
        return list(zip(*calls, strict=True))


def to_lanes(flat: Array) -> Array:
    """The last axis as padded rows."""
    *batch, count = flat.shape
    width = min(count, _WIDTH) or 1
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
        # The barrier stops XLA from redoing the work in the caller's layout.
        lanes = jax.lax.optimization_barrier(NoiseSource.of(keys, size).draw(stream, number, dtype))
        return from_lanes(lanes, keys[..., 0].size * size).reshape(keys.shape[:-1] + shape)

    batchable = jax.custom_batching.custom_vmap(draw)

    @batchable.def_vmap
    def join_lanes(_: int, mapped: list[bool], keys: Array, number: Array) -> tuple[Array, bool]:
        if mapped[1]:
            return jax.vmap(draw, in_axes=(0 if mapped[0] else None, 0))(keys, number), True
        return batchable(keys, number), True

    return batchable(key_words, jnp.asarray(number, jnp.int32))
