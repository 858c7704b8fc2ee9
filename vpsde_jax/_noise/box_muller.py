"""Random words to normals, by Box-Muller on polynomials: XLA's own log, sin and cos are slower."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32
from numpy.polynomial import Chebyshev, Polynomial


class _Polynomials(NamedTuple):
    """Coefficients, lowest first."""

    log1p_over_x: list[float]  # In x.
    sin_over_x: list[float]  # In x².
    cos: list[float]  # In x².


def box_muller(
    radial: Sequence[UInt32[Array, "..."]], angular: Sequence[UInt32[Array, "..."]], dtype: Any
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Two independent normals. A second word in each sequence refines the first for float64."""
    polynomials = _polynomials(np.dtype(dtype))
    uniform = _refined(radial[0] >> 1, radial[1:], dtype) + 0.5
    radius = jnp.sqrt(_minus_two_log(uniform, polynomials))
    # The polynomials cover half the circle; the spare bit picks which half.
    radius = jnp.where((radial[0] & 1) == 1, -radius, radius)
    angle = _refined(angular[0], angular[1:], dtype) * (math.pi / 2**32)
    return (
        radius * _horner(polynomials.cos, angle * angle),
        radius * angle * _horner(polynomials.sin_over_x, angle * angle),
    )


def _refined(
    whole: UInt32[Array, "..."], fractions: Sequence[UInt32[Array, "..."]], dtype: Any
) -> Float[Array, "..."]:
    """A signed word, moved by less than ½ if there is a further word."""
    value, *rest = (
        lax.bitcast_convert_type(word, jnp.int32).astype(dtype) for word in (whole, *fractions)
    )
    return value + (rest[0] + 0.5) * 2.0**-32 if rest else value


def _minus_two_log(x: Float[Array, "..."], polynomials: _Polynomials) -> Float[Array, "..."]:
    """-2 log(x / 2³¹), by writing x as 2ᵉm with m in [√½, √2)."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    digits = jnp.finfo(x.dtype).nmant
    root_half = np.array(math.sqrt(0.5), x.dtype).view(integer)
    bits = lax.bitcast_convert_type(x, integer) - root_half
    exponent = ((bits >> digits).astype(jnp.int32) - 31).astype(x.dtype)
    excess = lax.bitcast_convert_type((bits & (2**digits - 1)) + root_half, x.dtype) - 1
    # The shorter series in (m - 1)/(m + 1) is slower: XLA will not fuse across the division.
    series = [-2 * coefficient for coefficient in polynomials.log1p_over_x]
    return exponent * -math.log(4) + excess * _horner(series, excess)


def _horner(coefficients: list[float], x: Float[Array, "..."]) -> Float[Array, "..."]:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@functools.cache
def _polynomials(dtype: np.dtype) -> _Polynomials:
    error = float(np.finfo(dtype).eps) / 2
    log = [(-1) ** n / (n + 1) for n in range(45)]
    sin = [(-1) ** n / math.factorial(2 * n + 1) for n in range(16)]
    cos = [(-1) ** n / math.factorial(2 * n) for n in range(16)]
    return _Polynomials(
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
