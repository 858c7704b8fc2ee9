"""Gauss rules, and a mesh of panels on which they integrate a schedule's functions.

A rule with n nodes gives ∫f ≈ width·Σ weightᵢ·f(nodeᵢ). Gauss-Legendre's is exact for polynomials
of degree 2n - 1. Gauss-Lobatto's spends two nodes on the ends, and is exact to degree 2n - 3.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpy.polynomial import legendre

Rule = tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]
Integrand = Callable[[Float[Array, "..."]], Float[Array, "..."]]

PANELS = 1024  # A limit on work.
# How often the first and the last panel are halved. Floats are dense near 0, but in float32 the
# last halving is only four roundings from 1.
_HALVINGS_AT_START, _HALVINGS_AT_END = 30, 12


def gauss(count: int) -> Rule:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def lobatto(count: int) -> Rule:
    """Gauss-Lobatto nodes, which include both ends, and weights on [0, 1]."""
    polynomial = legendre.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1], np.real(polynomial.deriv().roots()), [1]])
    return (nodes + 1) / 2, 1 / (count * (count - 1) * polynomial(nodes) ** 2)


def graded_mesh(panels: int = PANELS) -> Float[np.ndarray, " edges"]:
    """Equal panels on [0, 1], halved again and again toward the ends, where β may be steep."""
    near_start = 2.0 ** -np.arange(1, _HALVINGS_AT_START + 1) / panels
    near_end = 1 - near_start[:_HALVINGS_AT_END]
    return np.sort(np.concatenate([np.linspace(0, 1, panels + 1), near_start, near_end]))


def integrate(
    function: Integrand, start: Float[Array, "*n"], end: Float[Array, "*n"], rule: Rule
) -> Float[Array, "*n"]:
    """One application of `rule` to each interval."""
    width = end - start
    # Nodes lead, since a short trailing axis would not vectorise.
    nodes, weights = (jnp.asarray(x, width.dtype).reshape(-1, *[1] * width.ndim) for x in rule)
    return width * jnp.sum(weights * function(start + nodes * width), axis=0)


def with_lost_digits(
    estimate: Float[Array, "*n"],
    rounding: Float[ArrayLike, "*#n"],
    integrand: Integrand,
    start: Float[Array, "*n"],
    end: Float[Array, "*n"],
) -> Float[Array, "*n"]:
    """An integral, given an `estimate` of it whose digits below `rounding` were lost.

    Quadrature restores them on a short, smooth interval. Anywhere else it disagrees with the
    estimate, which then stands.
    """
    # With an even number of nodes, a jump in the middle would agree by symmetry.
    integral = integrate(integrand, start, end, gauss(5))
    agrees = jnp.isfinite(estimate) & (jnp.abs(integral - estimate) <= rounding)
    return jnp.where(agrees, integral, estimate)
