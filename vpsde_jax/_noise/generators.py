"""Counters to random words, and random words to normals.

Philox and Threefry are counter-based generators (Salmon, Moraes, Dror and Shaw, SC 2011): keyed
hashes whose outputs for different counters pass as independent.

Box-Muller makes two normals, r·cos θ and r·sin θ, from r = √(-2 log u) and a uniform angle θ. Here
log, sin and cos are polynomials that are accurate to rounding, since XLA's own are slower.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32
from numpy.polynomial import Chebyshev, Polynomial

from .._core.workarounds import computed_together

Words = tuple[UInt32[Array, "..."], ...]

# The constants of Philox, then those of Threefry.
_ROUNDS = 7  # The fewest at which its authors found it to pass BigCrush.
_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STRIDES = (0x9E3779B9, 0xBB67AE85)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def philox(counters: Sequence[Sequence[Any]], key: Sequence[Any]) -> list[Words]:
    """Philox4x32: four random words from each counter of four words, elementwise.

    The key has two words. Several counters at once are quicker than one after another.
    """
    states = [tuple(jnp.broadcast_arrays(*counter)) for counter in counters]
    for number in range(_ROUNDS):
        round_key = [
            word + jnp.uint32(number * stride % 2**32)
            for word, stride in zip(key, _KEY_STRIDES, strict=True)
        ]
        states = [_philox_round(state, round_key) for state in states]
        if len(states) > 1 and number in (_ROUNDS // 2, _ROUNDS - 1):
            states = computed_together(states)
    return states


@jax.jit  # An unrolled loop then traces and lowers it once, and not for each use.
def _philox_round(state: Words, key: Sequence[Any]) -> Words:
    a, b, c, d = state
    return (
        lax.mulhi(_MULTIPLIERS[1], c) ^ b ^ key[0],
        _MULTIPLIERS[1] * c,
        lax.mulhi(_MULTIPLIERS[0], a) ^ d ^ key[1],
        _MULTIPLIERS[0] * a,
    )


def threefry(counter: tuple[Any, Any], key: UInt32[Array, "2"]) -> Words:
    """Threefry2x32-20, with which JAX splits keys: two words from two counter words, elementwise.

    On a CPU, JAX runs its own as a loop over whole arrays. XLA fuses this one into a single pass.
    """
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + words[0], counter[1] + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b


@functools.partial(jax.jit, static_argnums=2)  # As for `_philox_round`.
def box_muller(
    radial: Words, angular: Words, dtype: Any
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Two independent normals. A second word in each sequence refines the first for float64."""
    log1p_over_x, sin_over_x, cos = _polynomials(np.dtype(dtype))
    uniform = _refined(radial[0] >> 1, radial[1:], dtype) + 0.5
    radius = jnp.sqrt(_minus_two_log(uniform, log1p_over_x))
    # The polynomials cover half the circle; the spare bit picks which half.
    radius = jnp.where((radial[0] & 1) == 1, -radius, radius)
    angle = _refined(angular[0], angular[1:], dtype) * (math.pi / 2**32)
    return (
        radius * _horner(cos, angle * angle),
        radius * angle * _horner(sin_over_x, angle * angle),
    )


def _refined(whole: UInt32[Array, "..."], fractions: Words, dtype: Any) -> Float[Array, "..."]:
    """A signed word, moved by less than ½ if there is a further word."""
    value, *rest = (
        lax.bitcast_convert_type(word, jnp.int32).astype(dtype) for word in (whole, *fractions)
    )
    return value + (rest[0] + 0.5) * 2.0**-32 if rest else value


def _minus_two_log(x: Float[Array, "..."], log1p_over_x: list[float]) -> Float[Array, "..."]:
    """-2 log(x / 2³¹), by writing x as 2ᵉm with m in [√½, √2)."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    digits = jnp.finfo(x.dtype).nmant
    root_half = np.array(math.sqrt(0.5), x.dtype).view(integer)
    bits = lax.bitcast_convert_type(x, integer) - root_half
    exponent = ((bits >> digits).astype(jnp.int32) - 31).astype(x.dtype)
    excess = lax.bitcast_convert_type((bits & (2**digits - 1)) + root_half, x.dtype) - 1
    # The shorter series in (m - 1)/(m + 1) is slower: XLA will not fuse across the division.
    series = [-2 * coefficient for coefficient in log1p_over_x]
    return exponent * -math.log(4) + excess * _horner(series, excess)


def _horner(coefficients: list[float], x: Float[Array, "..."]) -> Float[Array, "..."]:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@functools.cache
def _polynomials(dtype: np.dtype) -> tuple[list[float], list[float], list[float]]:
    """Coefficients, lowest first, of log(1 + x)/x in x, and of sin(x)/x and cos(x) in x².

    Each starts as a Taylor series with more terms than float64 needs.
    """
    error = float(np.finfo(dtype).eps) / 2
    log = [(-1) ** n / (n + 1) for n in range(45)]
    sin = [(-1) ** n / math.factorial(2 * n + 1) for n in range(16)]
    cos = [(-1) ** n / math.factorial(2 * n) for n in range(16)]
    return (
        _economised(log, [math.sqrt(0.5) - 1, math.sqrt(2) - 1], error),
        _economised(sin, [0, (math.pi / 2) ** 2], error),
        _economised(cos, [0, (math.pi / 2) ** 2], error),
    )


def _economised(taylor: list[float], domain: list[float], error: float) -> list[float]:
    """Shorten a series on `domain` by dropping its Chebyshev terms that are below `error`."""
    chebyshev = Polynomial(taylor).convert(domain=domain, kind=Chebyshev).coef
    kept = int(np.argmax(np.abs(chebyshev) < error))
    chebyshev[:kept] = 0
    dropped = Chebyshev(chebyshev, domain=domain).convert(kind=Polynomial)
    return (np.array(taylor[:kept]) - dropped.coef[:kept]).tolist()
