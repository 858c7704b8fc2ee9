"""The formulas of `components.py` when every covariance is diagonal, as matrix products.

With variances vₖ = α²cₖ + σ², the squared distance Σ(x - αμₖ)²/vₖ expands into products of the
points with the means. So does every average over k. Nothing has an axis for points, components
and coordinates at once, which lets the components be a whole data set.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.affine import AffineMap
from .._core.numerics import nan_unless

_matmul = functools.partial(jnp.matmul, precision="highest")


class Posterior(NamedTuple):
    """XLA computes only the fields that are used."""

    log_density: Float[Array, " n"]
    x0: Float[Array, "n d"]
    score: Float[Array, "n d"]
    noise: Float[Array, "n d"]


def posterior(
    weights: Float[Array, " k"],
    means: Float[Array, "k d"],
    spreads: Float[Array, "k #d"],
    law: AffineMap,
    x: Float[Array, "n d"],
) -> Posterior:
    """Given x = αx₀ + σε, where component k of x₀ has the variances `spreads[k]`."""
    alpha, size, limits = law.factor, x.shape[1], jnp.finfo(x.dtype)
    # Without noise, the denoiser of a data set is its limit, which gives the nearest point.
    added = jnp.maximum(law.variance, math.sqrt(limits.tiny))
    variances = alpha**2 * spreads + added
    precisions = 1 / variances

    def weighted_sum(shares: Array, factors: Array, vectors: Array) -> Array:
        """Σₖ share·factor·vector. Scaling the shares, if it can be done, spares a copy."""
        if factors.shape[1] == 1:
            return _matmul(shares * factors.T, vectors)
        return _matmul(shares, factors * vectors)

    # Measuring from one of the means keeps a large offset out of the squares.
    centre = jax.lax.stop_gradient(means[0])
    point, offsets = x - alpha * centre, means - centre
    if spreads.shape[1] == 1:
        # XLA:CPU takes twice as long over this product if it fuses it with what follows.
        products = jax.lax.optimization_barrier(_matmul(point, means.T))
        products = (products - _matmul(point, centre)[:, None]) * precisions.T
        # What is the same for all components would only round the rest away.
        own = jnp.sum(point**2, axis=1, keepdims=True) * (precisions - precisions[0]).T
        lengths = jnp.sum(offsets**2, axis=1) * precisions[:, 0]
    else:
        products = _matmul(point, (offsets * precisions).T)
        own = _matmul(point**2, (precisions - precisions[0]).T)
        lengths = jnp.sum(offsets**2 * precisions, axis=1)
    log_scales = size / 2 * jnp.log(2 * math.pi * variances).mean(axis=1)
    exponents = alpha * products - (own + alpha**2 * lengths) / 2 - log_scales

    # A weight of 0 has a derivative but no logarithm, so weights stay outside the exponential.
    ranks = jax.lax.stop_gradient(jnp.where(weights > 0, exponents, -jnp.inf))
    relative = exponents - ranks.max(axis=1, keepdims=True)
    terms = weights * jnp.exp(jnp.minimum(relative, math.log(limits.max) / 2))
    total = terms.sum(axis=1, keepdims=True)

    # The expanded square loses digits, so the density is that of the likeliest term, worked out
    # directly, times the sum of all over that one.
    top = ranks.argmax(axis=1)
    distance = jnp.sum((x - alpha * means[top]) ** 2 * precisions[top], axis=1)
    over_top = total / jnp.exp(jnp.take_along_axis(relative, top[:, None], axis=1))
    log_density = jnp.log(over_top[:, 0]) - distance / 2 - log_scales[top]

    average_mean = weighted_sum(terms, precisions, means) / total
    x0 = added * average_mean + alpha * x * _matmul(terms, spreads * precisions) / total
    score = alpha * average_mean - x * _matmul(terms, precisions) / total
    has_density = (alpha**2 * spreads + law.variance > 0).all()
    return Posterior(
        nan_unless(has_density, log_density), x0, nan_unless(has_density, score), -law.std * score
    )
