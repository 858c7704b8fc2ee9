"""What a sample of this size can show, and how large one must be to show enough.

That no test fails means little if the sample is small. So a pass also needs a bound on the errors
of the mean and the std that is within the tolerance. There are three cases:

- Many coordinates: a 99% upper bound on the root mean square of their errors.
- Few, against a scheme: the errors that the tests, which allow none, catch 99% of the time.
- Few, against the closed form: the far end of each one's confidence interval.
"""

import math

import numpy as np
from jaxtyping import Float
from scipy import special

from ..._laws.moments import Moments
from .evidence import Evidence
from .findings import parts
from .law import Standard
from .scores import critical_score, variance_ratio

_Z_99 = float(special.ndtri(0.99))
_STILL_TOO_FEW = 1e-4  # How often the suggested number of paths may be inconclusive again.
_LEAST_GAP = 1 / 20  # Of the tolerance. An error nearer to it would need paths without limit.


class Power:
    """What the evidence shows, given that no test has failed."""

    def __init__(self, evidence: Evidence, standard: Standard):
        self.law, self.standard, self.allowed = evidence.law, standard, evidence.allowance(standard)
        self.own_starts = evidence.slopes is not None
        # The score at which a single coordinate fails.
        self.critical = critical_score(standard.coordinate_alarm, self.law.mean.size)
        # What a pass must bound. A slope on x₀ is as noisy as a mean, so it counts as another.
        self.moments = moments = evidence.moments
        if (slopes := evidence.slopes) is not None:
            # A start that never varies has no slope, and a 0 would pull a pooled bound down.
            means = np.vstack(
                [moments.mean, np.where(slopes.starts.std, slopes.errors, moments.mean)]
            )
            self.moments = Moments(moments.count, means, np.vstack([moments.squares] * 2))

    def detectable(self, pooled_alarm: float) -> dict[str, float]:
        """The errors that a report states. `pooled_alarm` is that of each test of larger boxes."""
        if not self.law.pooled:
            return self._caught(1, self.critical)
        # The whole state's mean is tested twice at each time: as it is, and along x₀.
        return self._caught(self.law.size, critical_score(pooled_alarm, 2 * len(self.law.times)))

    def error_bound(self) -> float:
        """The largest error that the samples leave possible."""
        moments = self.moments
        if self.law.pooled:
            return _largest_rms_error(moments)
        if self.standard.against_scheme:
            return max(self._caught(1, self.critical).values())
        margin = self.critical * (1 + self.standard.tolerance) / math.sqrt(moments.count)
        ratios = [variance_ratio(z, moments.count - 1) for z in (self.critical, -self.critical)]
        stds = np.sqrt([moments.variance / ratio for ratio in ratios])
        return max(np.abs(moments.mean).max() + margin, np.abs(stds - 1).max())

    def paths_needed(self) -> int:
        """About how many paths would settle it, to two digits.

        With n paths, `error_bound` lies about reach/√n beyond the true error. That must fit in the
        gap between the error that is already evident and the tolerance.
        """
        moments, count, tolerance = self.moments, self.moments.count, self.standard.tolerance
        gap = tolerance
        if self.law.pooled:
            a = (_Z_99 + critical_score(_STILL_TOO_FEW, 2 * len(moments.mean))) ** 2 / self.law.size
            reach = math.sqrt(2 * a + math.sqrt(4 * a**2 + 2 * a))
        elif self.standard.against_scheme:
            # This bound, unlike the others, does not depend on the next sample's noise.
            reach = (self.critical + _Z_99) * (1 + tolerance)
        else:
            margin = critical_score(_STILL_TOO_FEW, 2 * moments.mean.size)
            reach = (self.critical + margin) * (1 + tolerance)
            if count > 1:
                # A std's estimate is √2 times as precise as a mean's.
                for errors, precision in ((moments.mean, 1), (moments.variance**0.5 - 1, 2**0.5)):
                    # What lies beyond two standard errors is evident.
                    evident = max(np.abs(errors).max() - 2 / (precision * math.sqrt(count)), 0)
                    gap = min(
                        gap, precision * max(abs(tolerance - evident), _LEAST_GAP * tolerance)
                    )
        # Always advise more than this run had.
        needed = max((reach / gap) ** 2, count * (1.1 if self.standard.against_scheme else 2), 10)
        unit = 10 ** (int(math.log10(needed)) - 1)
        return math.ceil(needed / unit) * unit

    def describe_pass(self, pooled_alarm: float) -> str:
        """What was shown and, where that is an average, how large an error could hide in it."""
        law, count, standard = self.law, self.moments.count, self.standard
        paths = f"{count:,} paths, each from its own x0," if self.own_starts else f"{count:,} paths"
        if standard.against_scheme and not law.pooled:
            return f"{paths} follow the scheme's exact law."
        reference = "the scheme's exact law" if standard.against_scheme else "the closed form"
        quantities = "mean, its slope on x0 and the std" if self.own_starts else "mean and std"
        shown = f"The {quantities} of {paths} are within {standard.tolerance:g}σ of {reference}"
        if not law.pooled:
            return f"{shown}, in every coordinate."

        hidden = f"one coordinate could be off by {describe_errors(self._caught(1, self.critical))}"
        if (smallest_slice := law.size // max(law.shape)) > 1:
            tests = len(law.times) * sum(math.prod(tiling.grid) for tiling in parts(law.shape))
            in_slice = self._caught(smallest_slice, critical_score(pooled_alarm, tests))
            hidden += f", and a whole slice along one axis by {describe_errors(in_slice)}"
        return f"{shown}, in root mean square over the coordinates. No part failed, but {hidden}."

    def _caught(self, size: int, critical: float) -> dict[str, float]:
        """The errors in a box of `size` coordinates that score over `critical` 99% of the time."""
        count, mean_allowed = self.moments.count, float(self.allowed.mean.max())
        freedom, std_allowed = size * (count - 1), float(self.allowed.std.max())
        wider = variance_ratio(critical, freedom) / variance_ratio(-_Z_99, freedom)
        narrower = variance_ratio(-critical, freedom) / variance_ratio(_Z_99, freedom)
        return {
            "mean": mean_allowed + (critical + _Z_99) * (1 + std_allowed) / math.sqrt(count * size),
            "std": max((1 + std_allowed) * wider**0.5 - 1, 1 - (1 - std_allowed) * narrower**0.5),
        }


def describe_errors(errors: dict[str, float]) -> str:
    return f"{errors['mean']:.2g}σ in the mean or {100 * errors['std']:.3g}% in the std"


def _largest_rms_error(moments: Moments) -> float:
    """A 99% upper bound on the root mean square over coordinates of either error, at any time.

    Let each of n estimates have the variance v, and let e be their true errors' mean square. Their
    own mean square, less v, is an unbiased estimate of e, with the variance (4ev + 2v²)/n. The
    bound is the e from which that estimate lies `_Z_99` stds below: the root of a quadratic.
    """
    # The logarithm of a sample std has a known bias and variance, whatever the true std.
    half = (moments.count - 1) / 2
    log_std = (np.log(moments.variance) - special.digamma(half) + math.log(half)) / 2

    def bound(estimates: Float[np.ndarray, "times size"], v: np.ndarray) -> float:
        unbiased = np.maximum(np.mean(estimates**2, axis=1) - v, 0)
        a = _Z_99**2 * v / estimates.shape[1]
        # With few paths the estimates have heavier tails than a normal, which 2/half allows for.
        upper = unbiased + 2 * a + np.sqrt(4 * a * (a + unbiased) + 2 * a * v * (1 + 2 / half))
        return float(np.sqrt(upper.max()))

    in_mean = bound(moments.mean, moments.variance.mean(axis=1) / moments.count)
    return max(in_mean, math.expm1(bound(log_std, special.polygamma(1, half) / 4)))
