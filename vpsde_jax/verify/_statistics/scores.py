"""Test statistics as normal scores: under the null, P(score > c) is at most P(|N(0, 1)| > c).

So one threshold, `critical_score`, serves means, variances, counts and correlations, and the larger
of two scores is the clearer failure. Where an error is allowed, the null is every law within the
allowance, and the score is taken against the one that fits best.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

Values = Float[Any, "..."]

# From here on the cube root of a χ² is normal to 0.003 in z, out to 7σ.
_MANY = 5000
_UNDERFLOW = 38  # Past about this many σ, a tail's probability is 0 in float64.


def critical_score(false_alarm: float, tests: int) -> float:
    """The score that `tests` tests together exceed with probability at most `false_alarm`."""
    return float(-special.ndtri(false_alarm / (2 * tests)))


def wilson_hilferty(ratio: Values, freedom: float) -> Values:
    """The approximate z of a sample variance that is `ratio` times the true one."""
    variance = 2 / (9 * freedom)  # Of the ratio's cube root.
    return (ratio ** (1 / 3) - 1 + variance) / variance**0.5


def variance_z(ratio: Values, freedom: float) -> Values:
    """The z with the same χ² tail probability as that ratio of variances."""
    approximate = wilson_hilferty(ratio, freedom)
    if freedom >= _MANY:
        return approximate
    below, above = special.chdtr(freedom, ratio * freedom), special.chdtrc(freedom, ratio * freedom)
    exact = np.where(below < above, special.ndtri(below), -special.ndtri(above))
    far = np.sign(exact) * np.maximum(abs(approximate), _UNDERFLOW)
    return np.where(np.isfinite(exact), exact, far)


def variance_ratio(z: float, freedom: float) -> float:
    """The inverse of `variance_z`."""
    if freedom >= _MANY:
        variance = 2 / (9 * freedom)
        return (1 - variance + z * variance**0.5) ** 3
    invert = special.gammainccinv if z > 0 else special.gammaincinv
    return 2 * invert(freedom / 2, special.ndtr(-abs(z))) / freedom


def mean_score(shift: Values, count: float, allowed: Values, std_allowed: Values) -> Values:
    """How far a standardised sample mean is beyond ±`allowed`, if the noise is its widest."""
    return np.maximum(np.abs(shift) - allowed, 0) * np.sqrt(count) / (1 + std_allowed)


def std_score(ratio: Values, freedom: float, allowed: Values) -> Values:
    """How far a ratio of variances is beyond a std that is off by ±`allowed`."""
    high = variance_z(ratio / (1 + allowed) ** 2, freedom)
    low = variance_z(ratio / np.maximum(1 - allowed, 1e-9) ** 2, freedom)
    return np.maximum(np.maximum(high, -low), 0)


def count_score(hits: Values, trials: float, low: Values, high: Values) -> Values:
    """How far a count is beyond a probability in [low, high], by Chernoff's bound."""
    share = hits / trials
    nearest = np.clip(share, low, high)
    divergence = special.rel_entr(share, nearest) + special.rel_entr(1 - share, 1 - nearest)
    return tail_score(trials * divergence)


def correlation_score(correlation: Values, freedom: float) -> Values:
    """For a sample correlation of independent normals, by Student's t."""
    squared = np.minimum(correlation**2, 1 - 1e-15)
    return -special.ndtri(special.stdtr(freedom, -np.sqrt(freedom * squared / (1 - squared))))


def product_exponent(total: Values, terms: Values, norm: float) -> Values:
    """For `tail_score`, of a sum of `terms` products of standard normals.

    The sum is a trace-free quadratic form, whose matrix has the operator norm `norm`. It passes
    √(2x·terms) + 2x·norm with probability at most e^-x, and this solves for x.
    """
    root = (np.sqrt(terms / 2 + 2 * norm * np.abs(total)) - np.sqrt(terms / 2)) / (2 * norm)
    return root**2


def tail_score(exponent: Values) -> Values:
    """The score of a one-sided probability of e^-exponent."""
    return -special.ndtri_exp(-np.maximum(exponent, np.log(2)))
