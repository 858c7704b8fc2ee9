"""The Philox4x32-7 counter-based generator (Salmon, Moraes, Dror and Shaw, SC 2011)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .._core.workarounds import computed_together, high_word

Words = tuple[UInt32[Array, "..."], ...]

ROUNDS = 7  # The fewest at which its authors found it to pass BigCrush.
_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STRIDES = (0x9E3779B9, 0xBB67AE85)


def philox(counters: Sequence[Sequence[Any]], key: Sequence[Any]) -> list[Words]:
    """Four random words from each four counter words, and two key words, elementwise."""
    states = [tuple(jnp.broadcast_arrays(*counter)) for counter in counters]
    for number in range(ROUNDS):
        round_key = [
            word + jnp.uint32(number * stride % 2**32)
            for word, stride in zip(key, _KEY_STRIDES, strict=True)
        ]
        states = [_round(state, round_key) for state in states]
        if len(states) > 1 and number in (ROUNDS // 2, ROUNDS - 1):
            states = computed_together(states)
    return states


def _round(state: Words, key: Sequence[Any]) -> Words:
    a, b, c, d = state
    return (
        high_word(_MULTIPLIERS[1], c) ^ b ^ key[0],
        _MULTIPLIERS[1] * c,
        high_word(_MULTIPLIERS[0], a) ^ d ^ key[1],
        _MULTIPLIERS[0] * a,
    )
