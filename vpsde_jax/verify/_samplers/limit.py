"""Where a sampler's errors go as its steps get shorter."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from ..._sampler_runs.accuracy import distances
from ..._sampler_runs.trace import Trace

Errors = Float[np.ndarray, "n m"]

# Each count is twice the last, and divides 1000, so that a fixed stride is no obstacle.
LADDERS = ((25, 50, 100), (50, 100, 200), (125, 250, 500), (250, 500, 1000))
# A limit this near, in σ, counts as the right one. Rounding times to a table moves it by half that.
FLOOR = 0.02
# If each doubling leaves at most 3/4 of the error, what is left is at most 3 times the last change.
_STILL_TO_COME = 3
# Ranges of σ/α. Outside them, a general solver may be stiff on a point and yet converge.
_BANDS = (0.25, 0.5, 1, 2, 4)


class Limit(NamedTuple):
    status: Literal["right", "wrong", "open"]
    reach: float  # How far from the right limit, in σ, a "right" one may be.


def limit_of_points(errors: list[Errors], floor: float) -> Limit:
    """For a deterministic sampler, from each point's error at three counts."""
    first, second, last = errors
    earlier, change = (distances(step).mean() for step in (second - first, last - second))
    left = distances(last).mean()
    ratio = np.clip(change / max(earlier, 1e-100), 0, _STILL_TO_COME / (_STILL_TO_COME + 1))
    extrapolated = min(left, distances(last + (last - second) * ratio / (1 - ratio)).mean())
    if extrapolated <= floor:
        return Limit("right", floor)
    settled = change <= max(earlier, left / 20) and left - _STILL_TO_COME * change > floor
    diverges = left > max(2 * floor, 1.1 * distances(first).mean())
    return Limit("wrong" if settled or diverges else "open", floor)


def limit_of_moments(errors: list[Errors], noises: list[Errors], floor: float) -> Limit:
    """For a stochastic one. `noises` bounds each error's sampling error."""
    first, second, last = errors
    change = np.abs(last - second)
    beyond = np.abs(last) - noises[2] - floor
    diverges = (beyond > 1) & (np.abs(last) > np.abs(first))
    # In law, every method has order 1 or more, so what is left is about the last change.
    to_come = 1.5 * change + np.hypot(2.5 * noises[2], 1.5 * noises[1])
    if (diverges | (np.abs(last) - to_come > floor)).any():
        return Limit("wrong", floor)
    # The error of a first-order method halves, so 2·last - second has none. A limit that is off
    # by more than `reach` passes neither test, so a share of the noise is enough here.
    extrapolated = np.abs(2 * last - second) - np.hypot(2 * noises[2], noises[1]) / 2
    near = (np.abs(last) <= floor + noises[2] / 2) | (extrapolated <= floor)
    reach = floor + 1.5 * float(np.hypot(2 * noises[2], noises[1]).max())
    return Limit("right" if near.all() else "open", reach)


def errors_on_the_way(trace: Trace) -> tuple[Errors, Errors]:
    """The mean errors of signal and noise in each band, and their sampling errors.

    A stochastic sampler forgets its early errors, so they show far better here than at its end.
    """
    errors, noises = np.zeros((2, len(_BANDS) - 1, 2))
    scale = np.hypot(trace.alpha, trace.sigma)
    for band, (low, high) in enumerate(zip(_BANDS, _BANDS[1:], strict=False)):
        rows = trace.is_call & (trace.level >= low) & (trace.level < high)
        if rows.any():
            signal = (trace.signal - trace.alpha)[rows] / scale[rows]
            ratio = trace.noise[rows] / trace.sigma[rows]
            errors[band] = signal.mean(), np.log(ratio + 1e-100).mean()
            noises[band] = (trace.noise / scale)[rows].max() / trace.size, np.sqrt(0.5)
    return errors, trace.sampling * noises


def corrector_slack(trace: Trace) -> float:
    """A Langevin step that moves a share δ of the way adds δ/4 to the std, at any step count."""
    return float(np.median(1 - trace.kept[trace.corrects])) / 2 if trace.corrects.any() else 0.0


def imbalance(trace: Trace) -> str:
    """How the drift and the noise of a typical step compare with those of the reverse process."""
    rows = np.flatnonzero(trace.descends & (trace.level > _BANDS[0]) & (trace.level < _BANDS[-1]))
    if not rows.size or not (trace.kept[rows] > 0).all():
        return ""
    fall = np.log(trace.level[rows - 1] / trace.level[rows])
    growth = trace.alpha[rows] / trace.alpha[rows - 1]
    score = np.median(np.log(growth / trace.kept[rows]) / fall) / 2
    noise = np.median((trace.fresh[rows] / trace.sigma[rows]) ** 2 / fall) / 2
    if abs(score - (1 + noise) / 2) < FLOOR:
        return ""
    return (
        f". A typical step has {score:.2f} g² on the score and noise of variance {noise:.2f} g², "
        f"which needs {(1 + noise) / 2:.2f} g² on the score"
    )
