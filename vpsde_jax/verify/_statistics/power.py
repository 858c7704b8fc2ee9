"""What a sample of this size can show, and how large one must be to show enough."""

import math

import numpy as np
from jaxtyping import Float
from scipy import special

from ..._laws.moments import Moments
from .scores import critical_score, variance_ratio

# Up to here a pass vouches for each coordinate, and beyond it for their root mean square.
MOST_UNPOOLED = 16
_Z_99 = float(special.ndtri(0.99))
_INCONCLUSIVE = 1e-4  # How often the suggested number of paths may still be too few.


def detectable_errors(
    count: int, pooled: int, critical: float, mean_allowed: float, std_allowed: float
) -> dict[str, float]:
    """The errors in mean and std that fail 99% of the time, if `pooled` coordinates share them."""
    freedom = pooled * (count - 1)
    wider = variance_ratio(critical, freedom) / variance_ratio(-_Z_99, freedom)
    narrower = variance_ratio(-critical, freedom) / variance_ratio(_Z_99, freedom)
    return {
        "mean": mean_allowed + (critical + _Z_99) * (1 + std_allowed) / math.sqrt(count * pooled),
        "std": max((1 + std_allowed) * wider**0.5 - 1, 1 - (1 - std_allowed) * narrower**0.5),
    }


def largest_error(moments: Moments, critical: float, tolerance: float) -> float:
    """The furthest that any coordinate's interval for its mean or std reaches."""
    count = moments.count
    mean = np.abs(moments.mean) + critical * (1 + tolerance) / math.sqrt(count)
    stds = (np.sqrt(moments.variance / variance_ratio(z, count - 1)) for z in (critical, -critical))
    return float(max(mean.max(), *(np.abs(std - 1).max() for std in stds)))


def largest_rms_error(moments: Moments) -> float:
    """A 99% upper bound on the root mean square over coordinates of either error, at any time."""
    half = (moments.count - 1) / 2
    log_std = (np.log(moments.variance) - special.digamma(half) + math.log(half)) / 2

    def bound(estimates: Float[np.ndarray, "times size"], noise: np.ndarray) -> float:
        # The mean square is `noise` more than the error's own, which also adds to its variance.
        unbiased = np.maximum(np.mean(estimates**2, axis=1) - noise, 0)
        a = _Z_99**2 * noise / estimates.shape[1]
        upper = unbiased + 2 * a + np.sqrt(4 * a * (a + unbiased) + 2 * a * noise * (1 + 2 / half))
        return float(np.sqrt(upper.max()))

    return max(
        bound(moments.mean, moments.variance.mean(axis=1) / moments.count),
        math.expm1(bound(log_std, special.polygamma(1, half) / 4)),
    )


def paths_needed(moments: Moments, critical: float, tolerance: float, against_scheme: bool) -> int:
    """About how many paths would settle it, given the errors that are already evident."""
    count, size = moments.count, moments.mean.shape[1]
    gap = tolerance
    if size > MOST_UNPOOLED:
        a = (_Z_99 + critical_score(_INCONCLUSIVE, 2 * len(moments.mean))) ** 2 / size
        reach = math.sqrt(2 * a + math.sqrt(4 * a**2 + 2 * a))
    else:
        # Against a scheme, a pass does not depend on the next sample's noise. Any other does.
        margin = _Z_99 if against_scheme else critical_score(_INCONCLUSIVE, 2 * moments.mean.size)
        reach = (critical + margin) * (1 + tolerance)
        if not against_scheme and count > 1:
            # A std's estimate is √2 times as precise as a mean's.
            for errors, precision in ((moments.mean, 1), (np.sqrt(moments.variance) - 1, 2**0.5)):
                evident = max(np.abs(errors).max() - 2 / (precision * math.sqrt(count)), 0)
                gap = min(gap, precision * max(abs(tolerance - evident), tolerance / 20))
    needed = max((reach / gap) ** 2, count * (1.1 if against_scheme else 2), 10)
    unit = 10 ** (int(math.log10(needed)) - 1)
    return math.ceil(needed / unit) * unit
