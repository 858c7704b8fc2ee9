"""The known weightings and the known mistakes, and which of them a loss's weights are.

Each is a weight on the squared error in x₀, so it means the same for every type of prediction.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from .draws import ALLOWANCE
from .stand_in import NAMES, Column
from .weights import Readings, Weights

_SMALL = 2.0**-7  # For an error this small, Huber's losses are squares.
# The documented ranges of min-SNR's γ, EDM's σ_data, and P2's k and γ.
_CAP, _STD, _OFFSET, _POWER = (0.1, 1000), (0.05, 20), (0.1, 10), (0.1, 2)


class Weighting(NamedTuple):
    """A function of t and of parameters in `ranges`, whose values fill the braces in `name`."""

    name: str
    function: Callable[..., Column]
    ranges: tuple[tuple[float, float], ...] = ()


def identify(weights: Weights, weightings: list[Weighting]) -> str | None:
    """The name of the first that gives the readings up to a factor, with its parameters."""
    names = (_fit(weights, each, form) for form in _as_squares(weights) for each in weightings)
    return next(filter(None, names), None)


def _as_squares(weights: Weights) -> Iterator[Readings]:
    """The ways to take a loss's readings as weights on a square."""
    yield (readings := weights.readings)
    if weights.power == 1:
        # The weight may stand inside the absolute value, or Huber's threshold may move with t.
        floor = readings.floor * (2 * readings.weight + readings.floor)
        yield readings._replace(weight=readings.weight**2, floor=floor, sizes=readings.sizes**2)
        yield weights.read(_SMALL, 2)


def _fit(weights: Weights, weighting: Weighting, readings: Readings) -> str | None:
    t, weight, floor, blur, sizes, _ = readings
    # Where α or σ is lost to rounding, or half precision overflows, a reading says nothing.
    known = (blur < 1) & np.isfinite(weight)
    clear = known & (weight > floor / ALLOWANCE) & (blur < 5 * ALLOWANCE)
    if clear.mean() < 1 / 3:
        return None
    plain = weights.plain(weights.predicts, t)

    def expected(logs: np.ndarray, divisor: Any) -> Column:
        shape = weighting.function(t, *np.exp(logs)) / plain / divisor
        return shape * np.median((weight / shape)[clear])

    def errors(logs: np.ndarray, divisor: Any) -> Column:
        return np.log(expected(logs, divisor) / weight)[clear]

    bounds = np.log(weighting.ranges).reshape(-1, 2)
    grids = (np.linspace(low, high, 9)[1:-1] for low, high in bounds)
    starts = list(map(np.array, itertools.product(*grids)))
    for divisor in (sizes, 1):  # A mean over the batch, or a sum.
        logs = min(starts, key=lambda logs: np.sum(errors(logs, divisor) ** 2))
        if logs.size and np.isfinite(errors(logs, divisor)).all():
            logs = least_squares(errors, logs, bounds=bounds.T, args=(divisor,)).x
        right = expected(logs, divisor)
        if (abs(weight - right) <= (ALLOWANCE + blur) * right + floor)[known].all():
            return weighting.name.format(*(f"{value:.3g}" for value in np.exp(logs)))
    return None


def known_weightings(weights: Weights) -> list[Weighting]:
    """Those with no parameter come first, since the others have them as special cases."""
    snr, host = weights.snr, weights.stand_in.host
    velocity = "v" if weights.stand_in.schedule.preserves_variance else "velocity"

    def likelihood(t: Column) -> Column:
        rate = host.rates(t)[1]
        # On a table, the rate is usually taken to be N·β_k.
        rate = -np.expm1(-rate / host.entries) if host.entries and velocity == "v" else rate
        return rate * snr(t) / host.sigma(t) ** 2

    return [
        Weighting("plain ε", snr),
        Weighting("plain x₀", np.ones_like),
        Weighting("plain v", lambda t: snr(t) + 1),
        Weighting("plain flow velocity", lambda t: (snr(t) ** 0.5 + 1) ** 2),
        Weighting(f"plain {velocity}", lambda t: weights.plain("velocity", t)),
        Weighting("truncated SNR", lambda t: np.maximum(snr(t), 1)),
        Weighting("the likelihood's", likelihood),
        Weighting("min-SNR with γ = {}", lambda t, most: np.minimum(snr(t), most), (_CAP,)),
        Weighting("EDM's with σ_data = {}", lambda t, std: snr(t) + std**-2, (_STD,)),
        Weighting(
            "P2 with k = {} and γ = {}",
            lambda t, k, p: snr(t) / (k + snr(t)) ** p,
            (_OFFSET, _POWER),
        ),
    ]


def wrong_weightings(weights: Weights, meant: list[Weighting]) -> list[Weighting]:
    """The known slips, and each of `meant` for another type of prediction, or to a power."""
    snr, own = weights.snr, weights.predicts

    def converted(weighting: Weighting, other: str) -> Weighting:
        def function(t: Column, *parameters: float) -> Column:
            for_other = weighting.function(t, *parameters) / weights.plain(other, t)
            return for_other * weights.plain(own, t)

        name = f"{weighting.name}, in its form for {NAMES[other]}, is used on {NAMES[own]}"
        return Weighting(name, function, weighting.ranges)

    def raised(weighting: Weighting, words: str, power: float) -> Weighting:
        def function(t: Column, *parameters: float) -> Column:
            plain = weights.plain(own, t)
            return (weighting.function(t, *parameters) / plain) ** power * plain

        return Weighting(f"{weighting.name} {words}", function, weighting.ranges)

    powers = {"is inside the square": 2, "has its root taken": 0.5, "is inverted": -1}
    slips = {
        "min-SNR with γ = {} has min(snr + 1, γ), where min(snr, γ) is right": (
            lambda t, most: np.minimum(snr(t) + 1, most)
        ),
        "min-SNR with γ = {} takes the maximum of the SNR and γ, and not the minimum": (
            lambda t, most: np.maximum(snr(t), most)
        ),
        "min-SNR with γ = {} has α/σ for the SNR, which is its square": (
            lambda t, most: np.minimum(snr(t) ** 0.5, most) * snr(t) ** 0.5
        ),
        "EDM's weight with σ_data = {} has (σ + σ_data)² below, where (σ·σ_data)² is right": (
            lambda t, std: (1 / snr(t) + std**2) / (snr(t) ** -0.5 + std) ** 2
        ),
        "EDM's weight with σ_data = {} has σ·σ_data below, without its square": (
            lambda t, std: (1 / snr(t) + std**2) * snr(t) ** 0.5
        ),
    }
    others = [other for other in ("noise", "velocity", "x0") if other != own]
    return [
        Weighting(
            "the score's error has no weight, where σ² is usual", partial(weights.plain, "score")
        ),
        *(converted(weighting, other) for weighting in meant for other in others),
        *(raised(weighting, *power) for weighting in meant for power in powers.items()),
        *(Weighting(name, slip, (_CAP if "γ" in name else _STD,)) for name, slip in slips.items()),
    ]
