"""The higher terms of a method that is exact on a point, which vanish there.

They show if the point moves. The x₀-prediction is then a known function D of σ/α, and the signal
over α is an integral of D, which the sampler's steps approximate with some rule of quadrature.
Its order is not hidden, as that of the result is, by the first-order step into σ = 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._sampler_runs.clock import Values
from ..._sampler_runs.trace import Trace
from ..._sampler_runs.tracer import FEW_NUMBERS, LARGE_POINT, SMALL_POINT, Tracer
from ..._sampler_runs.watched_model import Reading

_WINDOW = (0.3, 2.0)  # The range of σ/α in which the steps are read.
_SWITCH = 3.5  # Far enough above it for a multistep method to forget.
_HUGE_POINT = 1e7  # Fresh noise is lost beside it.
_FEWEST_STEPS = 8
_BUMP_WIDTH = 0.5  # In log σ/α: many steps wide, and gone at either end of a schedule.
_ROUNDING = 2e-5
LEAD_SLACK = 0.15


class Blend(NamedTuple):
    """The lead is where in a step its blend of predictions is right: 0 at its start, 1 at its end.

    A first-order method has 0, and every method of higher order has ½.
    """

    lead: float
    calls_per_step: float
    ratio_inverted: bool
    call: int
    time: float


def blend(tracer: Tracer, count: int) -> Blend | None:
    """None if the sampler's steps cannot be read so."""
    if tracer.stochastic and tracer.size != LARGE_POINT:
        return None
    ramp = _moving(tracer, count, lambda level: np.clip(-np.log(level) / 4, -1, 1))
    fading = _moving(tracer, count, lambda level: (level > _SWITCH) * 1.0)
    if not (ramp.readable and np.array_equal(ramp.time, fading.time)):
        return None
    inside = ramp.is_call & (ramp.level > _WINDOW[0]) & (ramp.level < _WINDOW[1])
    # With no prediction to follow, a signal only fades. Noise must not have swamped it.
    inside &= fading.signal * fading.size > 1e3 * fading.noise * tracer.stochastic
    rows = np.flatnonzero(inside)
    if len(rows) < _FEWEST_STEPS or ramp.level[0] < 1.5 * _SWITCH:
        return None
    rows = np.arange(rows[0], rows[-1] + 1)
    weight = ramp.alpha[rows] / fading.signal[rows]
    prediction = -np.log(ramp.level[rows]) / 4
    gained = np.diff(ramp.signal[rows] / fading.signal[rows]) - np.diff(weight) * prediction[:-1]
    whole = np.diff(weight) * np.diff(prediction)
    calls_per_step = ramp.is_call.sum() / count
    inverted = False
    if calls_per_step < 1.5 and (whole > 0).all():
        leads, lengths = gained / whole, np.diff(prediction)
        mistaken = (lengths[:-1] / lengths[1:]) ** 2 / 2
        inverted = np.abs(leads[1:] - mistaken).mean() < np.abs(mistaken - 0.5).mean() / 10 - 1e-4
    elif tracer.stochastic:
        # Stages and correctors with noise have no one lead.
        return None
    lead = float(gained.sum() / whole.sum())
    if not np.isfinite(lead):
        return None
    return Blend(lead, calls_per_step, inverted, int(ramp.call[rows[1]]), ramp.time[rows[1]])


def quadrature_order(tracer: Tracer, counts: tuple[int, ...]) -> float:
    """The best order that a deterministic sampler shows while the point makes one excursion."""
    errors = []
    for count in counts:
        trace = _moving(tracer, count, lambda u: np.exp(-((np.log(u) / _BUMP_WIDTH) ** 2) / 2))
        row = np.flatnonzero(trace.is_call & (trace.sigma > 0))[-1]
        # signal/σ gains ∫ D e^-u du over u = log σ/α.
        edges = special.ndtr(np.log(trace.level[[row, 0]]) / _BUMP_WIDTH + _BUMP_WIDTH)
        exact = np.sqrt(2 * np.pi) * _BUMP_WIDTH * np.exp(_BUMP_WIDTH**2 / 2) * np.diff(edges)[0]
        errors.append(abs(trace.signal[row] / trace.sigma[row] - 1 / trace.level[0] - exact))
    if errors[-2] < _ROUNDING:
        return np.inf
    return float(np.max(-np.diff(np.log(np.add(errors, 1e-100))) / np.diff(np.log(counts))))


def _moving(tracer: Tracer, count: int, gain: Callable[[Values], Values]) -> Trace:
    size = _HUGE_POINT if tracer.stochastic else SMALL_POINT
    return tracer.run(count, tracer.start(count), size, FEW_NUMBERS, Reading(gain=gain))
