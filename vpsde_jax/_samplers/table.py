"""A sampler's coefficients, and the exact law that they give every state.

On data from N(μ, v) the ideal prediction is linear in the state, so the states solve a triangular
system. With v = 0 the data is a point: DDIM, DDPM, DPM-Solver and their kin are then exact at any
step count, which means that each state is αμ + σ·(unit noise) for the time that its call names.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from .clock import Clock, Values
from .model import output_weights, prediction_variance
from .outcome import Fault

# One row for each call of the model, and a last one for the result.
Column = Float[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " rows"]
Square = Float[np.ndarray, "rows rows"]

FLOAT32 = float(np.finfo(np.float32).eps)
_ROUNDINGS = 8  # In one step, in units of the spacing of its numbers.
_FAR = 3  # A state's time is read with an error of its own, which is less than this many roundings.
_NO_SIGNAL = 1e6  # No sampler divides by α at a greater σ/α.


class Law(NamedTuple):
    """Of each state, on data from N(1, v)."""

    mean: Column
    std: Column
    right_std: Column
    reach: Square  # The square of the factor with which each step's noise arrives at each state.
    scatter: Column  # The std of what a network's rounding adds, if the sampler draws no noise.
    # Standard errors. That of the std is a sum of independent terms, so it can be averaged.
    mean_error: Column
    std_errors: Float[np.ndarray, "rows terms"]


@dataclasses.dataclass(frozen=True)
class Table:
    """state = start·x + weights @ predictions + carried @ (the noise that each step adds)."""

    clock: Clock
    count: int
    start_time: float
    times: Column
    alpha: Column
    sigma: Column
    quantities: np.ndarray  # What each call asks the model for.
    unscaled: Mask  # The calls that show the model x/α.
    start: Column
    weights: Square  # The last column is 0, since the result gets no prediction.
    kept: Column  # The factor on the state before.
    remembers: bool  # Whether a step uses more than the state and the prediction before it.
    spacing: float  # Of the type in which the result came back.
    carried: Square
    added: Square  # A covariance.
    noisy: bool = False  # If not, `added` is 0, or the rounding of a network in half precision.
    fitted: bool = False  # Whether the coefficients come from a regression, and have errors.
    named: Column | None = None  # The times that the calls named, if `times` has moved them.
    numbers: float = np.inf  # How many samples there were of each step's noise.
    draws: tuple[tuple[int, np.ndarray], ...] = ()  # The first few, with their rows, at unit size.

    @property
    def calls(self) -> int:
        return len(self.times) - 1

    @functools.cached_property
    def level(self) -> Column:
        return self.sigma / np.maximum(self.alpha, 1e-100)

    @functools.cached_property
    def fresh(self) -> Column:
        """The std of the noise that each step adds."""
        return np.sqrt(np.maximum(np.diag(self.added), 0)) * self.noisy

    @functools.cached_property
    def step_weights(self) -> Square:
        """What each step puts on each prediction, beside `kept` on the state before it."""
        return (
            self.weights
            - self.kept[:, None] * np.roll(self.weights, 1, axis=0) * self.is_step[:, None]
        )

    @functools.cached_property
    def is_step(self) -> Mask:
        """The rows that follow a call."""
        return np.arange(len(self.times)) > 0

    @functools.cached_property
    def is_call(self) -> Mask:
        return np.arange(len(self.times)) < self.calls

    @functools.cached_property
    def in_window(self) -> Mask:
        """The steps to a range of σ/α in which every process and grid has short ones."""
        return self.is_call & self.is_step & (self.level > 0.3) & (self.level < 3)

    @functools.cached_property
    def before(self) -> tuple[Column, Column, Column]:
        """t, α and σ of the state that each step begins with."""
        t, clock = self.start_time, self.clock
        alpha, sigma = np.append(clock.alpha(t), self.alpha), np.append(clock.sigma(t), self.sigma)
        return np.append(t, self.times[:-1]), alpha[:-1], sigma[:-1]

    @functools.cached_property
    def rounding(self) -> Column:
        """The error that arithmetic may have left in each state. Dividing by α magnifies it."""
        level = self.before[2] / np.maximum(self.before[1], 1e-100)
        spacing = _ROUNDINGS * max(self.spacing, FLOAT32)
        added = spacing * (self.alpha * (np.where(level < _NO_SIGNAL, level, 1) + 1) + self.sigma)
        # 1 - ᾱ loses its digits where σ is small.
        added += spacing / 4 * self.alpha**2 / np.maximum(self.sigma, 0.01)
        carried = np.cumsum((added / np.where(self.sigma > 0, self.sigma, np.inf)) ** 2)
        return np.maximum(added, self.sigma * np.sqrt(carried))

    @functools.cached_property
    def corrects(self) -> Mask:
        """The steps that stay at one time and draw noise, as a Langevin corrector's do."""
        stays = self.is_call & self.is_step & (self.times == self.before[0])
        return stays & (self.fresh > self.rounding) & (self.kept > 0.5) & (not self.remembers)

    @property
    def churns(self) -> bool:
        """Whether noise is added before the first call, beyond a network's rounding."""
        return bool(self.fresh[0] > 0.02 * self.sigma[0])

    @property
    def stages(self) -> int:
        """The calls in one step."""
        return max(round(self.calls / self.count), 1)

    @property
    def coefficient_error(self) -> Column:
        """What a fit's standard errors do to each state."""
        return np.sqrt(np.abs(np.diag(self.added)) / self.numbers) * self.fitted

    def describe(self, row: int) -> str:
        time = self.clock.describe((self.times if self.named is None else self.named)[row])
        return f"call {row + 1} names {time}" if row < self.calls else f"the result is for {time}"

    def fault(self, cause: str, diagnosis: str, row: int) -> Fault:
        return Fault(cause, self.count, diagnosis, row)

    def law(self, variance: float) -> Law:
        alpha, (_, first_alpha, first_sigma) = self.alpha, (each[0] for each in self.before)
        right_std = np.sqrt(alpha**2 * variance + self.sigma**2)
        # The ideal prediction is 1 + gain·(state - α).
        gain = alpha * (variance - prediction_variance(self.sigma))
        gain = np.divide(gain, right_std**2, np.zeros_like(gain), where=right_std > 1e-6)
        inputs = [self.start * first_alpha + self.weights @ (1 - gain * alpha), self.start]
        sources = np.column_stack([*inputs, self.carried] if self.added.any() else inputs)
        solved = _solved(self.weights * gain, sources) if gain.any() else sources
        mean, through = solved[:, 0], solved[:, 2:]
        variances = solved[:, 1] ** 2 * (first_alpha**2 * variance + first_sigma**2)
        if not through.size:
            zeros = np.zeros_like(self.weights)
            return Law(mean, np.sqrt(variances), right_std, zeros, zeros[0], zeros[0], zeros[:, :1])

        own = np.sum(through @ self.added * through, axis=1)
        std = np.sqrt(np.maximum(variances + own * self.noisy, 0))
        # The variance of N normals has a variance of 2/N, and each covariance counts twice.
        lags = self.stages + 1 if self.remembers and not self.fitted else 0
        terms = through**2 * self.fresh**2 * np.sqrt((2 + 4 * lags) / self.numbers)
        terms /= 2 * np.maximum(std, right_std / 10 + 1e-100)[:, None]
        # A fitted coefficient is off by about the noise over √N, and a step has two or more.
        fit = self.fitted * (2 + 2 * self.remembers) * np.sqrt(np.abs(own) / self.numbers)
        std_fit = fit / 3 if self.noisy else fit * std / np.maximum(alpha, 1e-3)
        return Law(
            mean,
            std,
            right_std,
            through**2,
            np.sqrt(np.abs(own)) * (not self.noisy),
            2 * fit,
            np.column_stack([terms, std_fit]),
        )

    @functools.cached_property
    def on_a_point(self) -> Law:
        return self.law(0.0)

    def reread(
        self, times: Column, start_time: float, quantity: str | None = None, sign: float = 1
    ) -> Self:
        """The table that the sampler would have if the model took its calls in another way."""
        same = times == self.times
        alpha = np.where(same, self.alpha, self.clock.alpha(times))
        sigma = np.where(same, self.sigma, self.clock.sigma(times))
        scale, on_state, on_prediction = self.change_of_model(
            slice(None), times, alpha, sigma, quantity, sign
        )
        sources = np.column_stack([self.start, self.weights * on_prediction, self.carried])
        solved = scale[:, None] * _solved(self.weights * on_state, sources)
        start, (weights, carried) = solved[:, 0], np.hsplit(solved[:, 1:], 2)
        kept = self.kept + np.append(0, np.diag(self.weights, -1) * on_state[:-1])
        return dataclasses.replace(
            self,
            start_time=start_time,
            times=times,
            alpha=alpha,
            sigma=sigma,
            start=start,
            weights=weights,
            kept=kept * scale / np.append(1, scale[:-1]),
            carried=carried / scale,
            added=self.added * np.outer(scale, scale),
        )

    def change_of_model(
        self,
        rows: int | slice,
        t: Values,
        alpha: Values,
        sigma: Values,
        quantity: str | None = None,
        sign: float = 1,
    ) -> tuple[Column, Column, Column]:
        """A factor on the state, and the old prediction in terms of the state and the new one."""
        named = (self.times[rows], self.alpha[rows], self.sigma[rows])
        old = new = np.zeros((2, *np.shape(t)))
        for name in np.unique(self.quantities[rows]):
            asked = self.quantities[rows] == name
            old = old + asked * np.array(
                np.broadcast_arrays(*output_weights(self.clock, name, *named))
            )
            new = new + asked * np.array(
                np.broadcast_arrays(*output_weights(self.clock, quantity or name, t, alpha, sigma))
            )
        scale = np.where(self.unscaled[rows], alpha / np.maximum(named[1], 1e-100), 1)
        # With no signal the noise says nothing of x₀, so then there is nothing to change.
        divisor = np.where(old[1] == 0, np.inf, old[1])
        return scale, (sign * new[0] * scale - old[0]) / divisor, sign * new[1] / divisor

    def following_the_states(self, start_time: float, most: float = np.inf) -> Self:
        """As if each call had named its own state's time, where that is at most `most` away."""
        clock, times = self.clock, self.times.copy()
        first = np.array([clock.alpha(start_time), clock.sigma(start_time)])
        predictions = np.zeros((len(times), 2))  # Their signal and their noise.
        for row in range(self.calls):
            signal, noise = state = self.start[row] * first + self.weights[row] @ predictions
            if not self.noisy:
                own = clock.time_at_level(abs(noise) / max(signal, 1e-100))
            elif clock.signal_decays and not self.unscaled[row]:
                own = clock.time_at_alpha(signal)
            else:
                own = clock.time_at_level(self.on_a_point.std[row] / self.alpha[row])
            if abs(own - times[row]) > _FAR * most:
                break
            t = times[row] = min(max(own, times[row] - most, 0), times[row] + most)
            _, on_state, on_prediction = self.change_of_model(
                row, t, clock.alpha(t), clock.sigma(t)
            )
            predictions[row] = on_state * state + [on_prediction, 0]
        return dataclasses.replace(self.reread(times, start_time), named=self.times)


def _solved(feedback: Square, sources: np.ndarray) -> np.ndarray:
    """y in y = feedback @ y + sources, where each row of `feedback` reads only earlier ones."""
    return solve_triangular(-feedback, sources, lower=True, unit_diagonal=True, check_finite=False)


def carried_by(feedback: Square) -> Square:
    return _solved(feedback, np.eye(len(feedback)))
