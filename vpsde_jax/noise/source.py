"""Which normal belongs to which key, coordinate and draw."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from .box_muller import box_muller
from .philox import philox

BLOCK = 4  # Consecutive draws that one Philox call yields.


class Stream(enum.IntEnum):
    """Independent sequences of draws under one key."""

    INCREMENT = 0
    LEVY_AREA = 1
    REMAINDER = 2  # The part of the true solution's noise that those two leave out.
    SAMPLE = 3


class NoiseSource(NamedTuple):
    """One flat lane per key and coordinate. A short trailing axis would not vectorise."""

    key_words: tuple[UInt32[Array, " #lanes"], ...]
    coordinates: UInt32[Array, " lanes"]

    @classmethod
    def of(cls, keys: PRNGKeyArray, size: int) -> "NoiseSource":
        """The lanes of `size` coordinates for one key or a vector of keys, key by key."""
        if size >= 2**32:
            raise ValueError(f"One key covers under 2³² coordinates, not {size:,}. Split the work.")
        words = jnp.moveaxis(jax.random.key_data(keys), -1, 0)
        coordinates = jnp.tile(jnp.arange(size, dtype=jnp.uint32), keys.size)
        return cls(tuple(jnp.repeat(w, size) if keys.ndim else w for w in words), coordinates)

    def block(
        self, stream: int, number: Int[Array, ""], dtype: Any
    ) -> tuple[Float[Array, " lanes"], ...]:
        """The draws from `BLOCK * number` on."""
        a, b, c, d = self._words(stream, number, dtype)
        return box_muller(a, b, dtype) + box_muller(c, d, dtype)

    def draw(self, stream: int, number: Int[Array, "*n"], dtype: Any) -> Float[Array, "*n lanes"]:
        """Single draws, at about three times the cost of those in a block."""
        number = number[..., None]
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


def standard_normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """Like `jax.random.normal`, and independent of the paths that the same key gives."""
    source = NoiseSource.of(key, int(np.prod(shape)))
    return source.draw(Stream.SAMPLE, jnp.zeros((), jnp.int32), dtype).reshape(shape)
