"""A sampler's states on one-point data, against the marginals of the times that it names.

If the data is one point c, the ideal x₀-prediction is constant, and an exponential integrator is
exact at any step count: at each call of the model its state is αc + σ·(unit noise).
"""

import functools
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from .._core.formatting import Row
from .clock import Clock
from .recorder import Recorder
from .runner import Run

Column = Float[np.ndarray, " states"]
Mask = Bool[np.ndarray, " states"]
Fit = Literal["exact", "rounded", "inexact"]

# A float32 table is this far from its float64 twin. One index in 1000 is ten times as much.
_SIGNAL_SLACK, _NOISE_SLACK = 1e-4, 3e-4
_FLOAT32 = float(np.finfo(np.float32).eps)
_ROUNDINGS = 8  # In one step, in units of the spacing of its numbers.
_FRESH_SLACK = 0.01  # EDM's churn adds up to 0.7% more noise than it names, on purpose.
_NO_SIGNAL = 1e6  # No sampler divides by α at a greater σ/α.
_LONG_STEP = 1.5  # The ratio of σ/α across a step that no general solver takes exactly.


class Trace:
    """Row 0 is the start, the last row is the result, and the others are calls of the model."""

    def __init__(
        self, recorder: Recorder, run: Run, clock: Clock, size: float, critical: float | None
    ):
        """`size` is the point's. `critical` is in standard errors, or None with no noise."""
        self.run, self.clock, self.size, self.draws = run, clock, size, recorder.draws
        self.readable = recorder.readable and len(recorder.states) > 2
        self.stochastic = critical is not None
        self.rounded = (
            False  # Whether the times are the states', and near the ones that were named.
        )
        # How far an estimate of a unit variable's mean may be off.
        self.sampling = (critical or 0) / np.sqrt(run.ends.size)
        columns = np.array(recorder.states, float).T
        self.call, self.time, self.alpha, self.sigma = columns[:4]
        self.signal, self.noise, self.kept, self.fresh = columns[4:]
        self.level = self.sigma / np.maximum(self.alpha, 1e-100)
        self.finite = bool(np.isfinite(columns).all())
        # Without noise a point has no score, so what follows a call at σ = 0 means nothing.
        self.meaningful = _before(np.cumsum(self.sigma == 0)) == 0
        self.is_call = self.meaningful & (np.arange(len(self.time)) < len(self.time) - 1)
        self.is_call[0] = False
        self.named = self.time.copy()
        self.named[1:-1] = run.times[self.call[1:-1].astype(int) - 1]

    @functools.cached_property
    def rounding(self) -> Column:
        """The error that arithmetic may have left in each state. Dividing by α magnifies it."""
        magnified = np.where(self.level < _NO_SIGNAL, self.level, 1)
        spacing = _ROUNDINGS * max(self.run.spacing, _FLOAT32)
        added = spacing * (self.alpha * (_before(magnified) + self.size) + self.sigma)
        # 1 - ᾱ loses its digits where σ is small.
        added += spacing / 4 * self.alpha**2 / np.maximum(self.sigma, 0.01)
        carried = np.cumsum((added / np.where(self.sigma > 0, self.sigma, np.inf)) ** 2)
        return np.maximum(added, self.sigma * np.sqrt(carried))

    @functools.cached_property
    def signal_slack(self) -> Column:
        # DDPM's posterior mean divides by 1 - ᾱ.
        share = _SIGNAL_SLACK + _FLOAT32 / np.maximum(_before(self.sigma) ** 2, 1e-5)
        return share * self.alpha + (self.rounding + self.sampling * self.noise) / self.size

    @functools.cached_property
    def noise_slack(self) -> Column:
        share = _NOISE_SLACK + self.sampling / np.sqrt(2)
        if self.stochastic and not self.like_ddpm[self.descends].all():
            share += _FRESH_SLACK
        if not self.stochastic:
            return share * self.sigma + self.rounding
        # The rounding of a large point is one more independent noise.
        return share * self.most_noise + np.hypot(self.sigma, self.rounding) - self.sigma

    @functools.cached_property
    def descends(self) -> Mask:
        return self.is_call & (self.level < _before(self.level) * (1 - 1e-6))

    @functools.cached_property
    def corrects(self) -> Mask:
        """The steps that stay at one time and draw noise, as a Langevin corrector's do."""
        stays = self.is_call & (self.time == _before(self.time)) & self.stochastic
        return stays & (self.kept > 0.5) & (self.kept < 1 - 1e-5)

    @functools.cached_property
    def posterior(self) -> tuple[Column, Column, Column]:
        """Of DDPM's step to each state: its factor on the last one, β̃ and β."""
        variance, earlier = self.sigma**2, _before(self.sigma) ** 2
        decay = _before(self.alpha) / np.maximum(self.alpha, 1e-100)
        beta = np.maximum(earlier - decay**2 * variance, 0)
        share = variance / np.maximum(earlier, 1e-100)
        return decay * share, beta * share, beta

    @functools.cached_property
    def like_ddpm(self) -> Mask:
        slack = self.sampling * self.fresh + self.rounding + _NOISE_SLACK * self.noise
        return np.abs(self.kept - self.posterior[0]) * _before(self.noise) <= slack

    @functools.cached_property
    def like_ddim(self) -> Mask:
        """The steps that keep all of the noise that is due, so that none should be added."""
        slack = self.sampling * self.fresh + self.rounding + _NOISE_SLACK * self.sigma
        return np.abs(self.kept * _before(self.sigma) - self.sigma) <= slack

    @property
    def is_one_call_behind(self) -> bool:
        """Whether a call repeats the last time, for a state that a long step took to the next."""
        arrived = np.abs(_before(self.signal) - self.alpha) <= self.signal_slack
        arrived &= np.abs(_before(self.noise) - self.sigma) <= self.noise_slack
        return bool(
            (self.long_steps & arrived & _before(self.time == _before(self.time)))[3:].any()
        )

    @functools.cached_property
    def most_noise(self) -> Column:
        """σ, or more where DDPM's larger variance or a Langevin step is a valid choice."""
        factor, small, large = self.posterior
        excess = np.where(self.like_ddpm & self.stochastic, np.maximum(large - small, 0), 0)
        excess = np.where(self.corrects, ((1 - self.kept) * self.sigma) ** 2, excess)
        for i in range(1, len(excess)):
            excess[i] += min(self.kept[i] ** 2, 1) * excess[i - 1]
        return np.sqrt(self.sigma**2 + excess)

    def signal_off(self, more: Column | float = 0.0) -> Mask:
        return ~(np.abs(self.signal - self.alpha) <= self.signal_slack + more)

    def noise_off(self, more: Column | float = 0.0) -> Mask:
        slack = self.noise_slack + more
        return ~((self.noise >= self.sigma - slack) & (self.noise <= self.most_noise + slack))

    @functools.cached_property
    def first_wrong(self) -> int | None:
        """The first call whose state is not the marginal of the time that it names."""
        wrong = np.flatnonzero(self.is_call & (self.signal_off() | self.noise_off()))
        return int(wrong[0]) if wrong.size else None

    @property
    def fit(self) -> Fit:
        if self.first_wrong is not None:
            return "inexact"
        return "rounded" if self.rounded else "exact"

    def times_of(self, row: int, signal: float, noise: float) -> tuple[float, float] | None:
        """The range of times whose marginal has this signal and noise, if there are any."""
        clock, slack = self.clock, self.signal_slack[row]
        least = noise - self.noise_slack[row] - (self.most_noise - self.sigma)[row]
        most = noise + self.noise_slack[row]
        if signal - slack > clock.alphas[0] or signal + slack < clock.alphas[-1]:
            return None
        early, late = np.interp([least, most], np.maximum.accumulate(clock.sigmas), clock.times)
        if least > clock.sigmas.max():
            return None
        if clock.signal_decays:
            early = max(early, clock.time_at_alpha(signal + slack))
            late = min(late, clock.time_at_alpha(signal - slack))
        return (float(early), float(late)) if early <= late else None

    @functools.cached_property
    def from_an_exact_state(self) -> tuple[Column, Column]:
        """The signal and noise that each step would have given, had the last state been right."""
        signal = self.signal - self.kept * _before(self.signal - self.alpha)
        return signal, np.hypot(self.kept * _before(self.sigma), self.fresh)

    @property
    def long_steps(self) -> Mask:
        return self.is_call & (self.level * _LONG_STEP < _before(self.level))

    @property
    def eta(self) -> float:
        """DDIM's η in a typical step: its fresh noise, as a share of what DDPM would draw."""
        if not self.stochastic:
            return 0.0
        steps = np.flatnonzero(self.descends & (self.posterior[1] > 0))
        if not steps.size:
            return np.nan
        # Churn and correctors draw between the steps that descend.
        shares = np.cumsum((self.fresh / np.maximum(self.sigma, 1e-100))[1:] ** 2)
        drawn = np.diff(shares[steps - 1], prepend=0)
        return float(np.sqrt(np.median(drawn * self.sigma[steps] ** 2 / self.posterior[1][steps])))

    @property
    def resolves_timesteps(self) -> bool:
        """Whether sampling noise leaves a fraction of a timestep visible."""
        return not self.stochastic or (self.size > 1 and self.clock.signal_decays)

    @property
    def churns(self) -> bool:
        """Whether noise is added before the first call."""
        return bool(self.readable and self.stochastic and self.fresh[1] > 0.01 * self.sigma[1])

    def rows(self, wrong_from: int | None) -> list[Row]:
        """One for each state at which the model is called, and one for the result."""
        last = len(self.time) - 1
        return [
            {
                "call": int(self.call[i]) if i < last else None,
                "t": float(self.clock.name_of(self.named[i])),
                **{name: float(getattr(self, name)[i]) for name in _SHOWN},
                "first_wrong": i == wrong_from,
            }
            for i in range(1, last + 1)
        ]


_SHOWN = ("alpha", "signal", "sigma", "noise", "fresh")


def _before(column: np.ndarray) -> np.ndarray:
    """Each row's predecessor. The start is its own."""
    return np.concatenate([column[:1], column[:-1]])
