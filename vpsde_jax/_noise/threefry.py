"""The Threefry2x32-20 hash (Salmon, Moraes, Dror and Shaw, SC 2011), which splits JAX's keys."""

from typing import Any

import numpy as np
from jaxtyping import Array, UInt32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(
    counter: tuple[Any, Any], key: UInt32[Array, "2"]
) -> tuple[UInt32[Array, "..."], UInt32[Array, "..."]]:
    """Two random words from two counter words, elementwise."""
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + words[0], counter[1] + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b
