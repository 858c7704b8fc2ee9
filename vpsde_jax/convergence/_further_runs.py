"""A deterministic sampler's order, where the step counts of its study do not show one.

In float32, order 3 shows only between about 20 steps and 100. A last step that denoises leaves an
error that no count removes. So this compares the results of n and 2n steps, for many n: an error
that both share cancels, and what is left falls with the sampler's order.
"""

from typing import NamedTuple

import numpy as np

from .._sampler_runs.accuracy import distances
from .._sampler_runs.evidence import Evidence

# Every other count doubles, so each run is used twice.
_COUNTS = (10, 14, 20, 28, 40, 56, 80, 112, 160)
_NEARLY_WHOLE = 0.3
# Coefficients that are computed in float32 may spoil errors, in σ, up to this size.
_NEAR_ROUNDING = 1e-4


class FurtherOrder(NamedTuple):
    value: float
    note: str  # Where it comes from, for the reader of the study.


def order_from_further_runs(evidence: Evidence) -> FurtherOrder | None:
    """None unless the slopes settle on a whole number, and the limit is the exact flow."""
    counts, changes, left, last_change = [], [], np.inf, 0.0
    for count in _COUNTS:
        if 2 * count > evidence.runner.counts.most:
            break
        coarse, fine = (evidence.finite_measurement(n) for n in (count, 2 * count))
        if coarse is None or fine is None:
            return None
        left, last_change = fine.error, distances(fine.errors - coarse.errors).mean()
        # Much of the rounding is shared, and cancels too.
        if last_change < evidence.rounding / 3:
            break
        counts.append(count)
        changes.append(last_change)

    # At order 1 or more, no more than the last change is still to come.
    stays = left - 2 * last_change
    if stays > 2 * evidence.gauge.end_slack + _NEAR_ROUNDING:
        return None
    slopes = np.log2(np.divide(changes[:-2], changes[2:]))
    for last in reversed(range(1, len(slopes))):
        pair = slopes[last - 1 : last + 1]
        if np.abs(pair - max(round(pair.mean()), 1)).max() <= _NEARLY_WHOLE:
            fewest, most = counts[last - 1], 2 * counts[last + 2]
            note = f"The strong order is from further runs, of {fewest} to {most} steps."
            if stays > _NEAR_ROUNDING:
                note += f" It leaves out an error of {left:.2g}σ that more steps do not remove."
            return FurtherOrder(float(pair.mean()), note)
        # The finest counts decide, unless it is rounding that has bent their slope.
        if changes[last + 2] > _NEAR_ROUNDING:
            break
    return None
