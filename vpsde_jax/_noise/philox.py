"""The Philox4x32-7 counter-based generator (Salmon, Moraes, Dror and Shaw, SC 2011)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .._core.workarounds import high_word

ROUNDS = 7  # The fewest at which its authors found it to pass BigCrush.
_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STRIDES = (0x9E3779B9, 0xBB67AE85)


def philox(counter: Sequence[Any], key: Sequence[Any]) -> tuple[UInt32[Array, "..."], ...]:
    """Four random words from four counter words and two key words, elementwise."""
    a, b, c, d = jnp.broadcast_arrays(*counter)
    for number in range(ROUNDS):
        first, second = (
            word + jnp.uint32(number * stride % 2**32)
            for word, stride in zip(key, _KEY_STRIDES, strict=True)
        )
        a, b, c, d = (
            high_word(_MULTIPLIERS[1], c) ^ b ^ first,
            _MULTIPLIERS[1] * c,
            high_word(_MULTIPLIERS[0], a) ^ d ^ second,
            _MULTIPLIERS[0] * a,
        )
    return a, b, c, d
