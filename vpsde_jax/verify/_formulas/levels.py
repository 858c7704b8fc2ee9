"""A process's signal and noise at each time, and what float32 code may get in their place.

No one tolerance suits every formula. Rounding ᾱ hardly moves √ᾱ, but near t = 0 it moves √(1 - ᾱ)
by a large share, and a division magnifies that again. So each level is held three times: exact, as
high as rounding can make it, and as low. Any formula of the levels then gives the range of its own
results, with no analysis of its errors.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.processes import EDM, VE, RectifiedFlow, SubVP, Unscaled

# Up to three numbers are rounded independently, such as ᾱ_k, ᾱ_(k-1) and β_k. So each has an axis
# of its own, whose entries are exact, too high and too low.
# A value that does not depend on one has length 1 there.
Rounded = Float[np.ndarray, "#3 #3 #3 times"]
_SIDES = np.array([0, 1, -1])
_FIRST = _SIDES.reshape(3, 1, 1, 1)
_SECOND = _SIDES.reshape(1, 3, 1, 1)
_THIRD = _SIDES.reshape(1, 1, 3, 1)

EPS = float(np.finfo(np.float32).eps)
_FEW_OPS = 4 * EPS  # The relative error of a few operations.
# The relative error of betas from a float32 linspace. It adds up in log ᾱ.
_BETA_ERROR = 5e-5


class Levels(NamedTuple):
    """All that a formula is made of. A value that the process does not have is NaN."""

    alpha: Rounded
    sigma: Rounded
    beta: Rounded
    velocity_x0: Rounded  # The velocity's factors on x₀ and on the noise.
    velocity_noise: Rounded
    # For a table: its entry before, and the step x ↦ factor·x + N(0, variance) from that entry.
    alpha_before: Rounded
    sigma_before: Rounded
    step_factor: Rounded
    step_variance: Rounded

    def take(self, indices: Int[np.ndarray, " n"]) -> "Levels":
        return Levels(*(values[..., indices] for values in self))


def levels_at(schedule: Schedule, times: Float[np.ndarray, " times"]) -> Levels:
    """The levels in float64. For a table, `times` must be those of all its entries."""
    if isinstance(schedule, SubVP | Unscaled):
        return derived(schedule, levels_at(schedule.schedule, times))
    with jax.enable_x64(True):
        if schedule.preserves_variance:
            return _variance_preserving(schedule, times)
        return _any_process(schedule, times)


def derived(schedule: SubVP | Unscaled, inner: Levels) -> Levels:
    """The levels of a process that is made from another, whose rounding it inherits."""
    alpha, sigma = inner.alpha, inner.sigma
    if isinstance(schedule, SubVP):
        return inner._replace(
            sigma=sigma**2,
            velocity_x0=-inner.beta * alpha / 2,
            velocity_noise=inner.beta * alpha**2,
            sigma_before=inner.sigma_before**2,
            step_variance=inner.step_variance * (1 - (alpha * inner.alpha_before) ** 2),
        )
    # Unscaled is x/α. It keeps v-prediction's velocity, and any other is the derivative of σ/α.
    one = np.ones_like(alpha)
    if not schedule.schedule.preserves_variance:
        slope = (inner.velocity_noise * alpha - inner.velocity_x0 * sigma) / alpha**2
        inner = inner._replace(velocity_x0=0 * one, velocity_noise=slope)
    return inner._replace(
        alpha=one,
        sigma=sigma / alpha,
        beta=0 * one,
        alpha_before=one,
        sigma_before=inner.sigma_before / inner.alpha_before,
        step_factor=one,
        step_variance=inner.step_variance / alpha**2,
    )


def from_alpha_bar(alpha_bar: np.ndarray, rounding: np.ndarray | float) -> Levels:
    """A variance-preserving process of which only ᾱ is known."""
    alpha, sigma = _roots(alpha_bar + _FIRST * rounding)
    unknown = np.full_like(alpha[:1], np.nan)
    return Levels(alpha, sigma, unknown, -sigma, alpha, unknown, unknown, unknown, unknown)


def _variance_preserving(schedule: Schedule, times: np.ndarray) -> Levels:
    """Code works out ᾱ and takes roots of it, so α and σ share its error."""
    gamma, beta = _gamma_and_beta(schedule, times)
    alpha_bar = np.exp(-2 * gamma)
    if schedule.entries is None:
        # A formula rounds its time. A difference, unlike β, is finite where the signal ends.
        earlier = times * (1 - _FEW_OPS)
        rounding = np.abs(np.asarray(schedule.alpha_bar(earlier)) - alpha_bar)
        beta_rounding = np.abs(np.asarray(Schedule.beta(schedule, earlier)) - beta)
    else:
        # A running product rounds once per entry.
        rounding, beta_rounding = alpha_bar * EPS * np.arange(len(times)) / 2, 0
    rounding += alpha_bar * (_FEW_OPS + _BETA_ERROR * np.minimum(2 * gamma, 1))
    # A small α may be a cosine near its zero, whose error is absolute.
    cosine_rounding = np.where(gamma > 1, 2 * _FEW_OPS * np.sqrt(alpha_bar), 0)
    rounding += cosine_rounding
    levels = from_alpha_bar(alpha_bar, rounding)._replace(
        beta=beta + _THIRD * (beta_rounding + _BETA_ERROR * beta)
    )
    if schedule.entries is None:
        return levels

    # A table also has the step from the entry before.
    before = np.append(1, alpha_bar[:-1])
    alpha_before, sigma_before = _roots(before + _SECOND * np.append(0, rounding[:-1]))
    # 1 - β_k may be worked out as a ratio of two ᾱ.
    kept = np.exp(-beta / schedule.entries)
    kept_rounding = (
        _FEW_OPS + _BETA_ERROR * (1 - kept) + cosine_rounding / np.where(before, before, 1)
    )
    factor, std = _roots(kept + _THIRD * kept_rounding)
    return levels._replace(
        alpha_before=alpha_before,
        sigma_before=sigma_before,
        step_factor=factor,
        step_variance=std**2,
    )


def _gamma_and_beta(schedule: Schedule, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(schedule, Discrete):
        # A table holds these at its entries, and compiling its formula for any time is slow.
        decays = np.asarray(schedule.decays, np.float64)
        return decays.cumsum(), 2 * len(decays) * decays
    return np.asarray(Schedule.gamma(schedule, times)), np.asarray(Schedule.beta(schedule, times))


def _any_process(schedule: Schedule, times: np.ndarray) -> Levels:
    """Each value is allowed what it would be at a rounded time, and an error of its own."""
    nearby = np.minimum(
        times * np.array([[1], [1 - _FEW_OPS], [1 + _FEW_OPS]]), float(schedule.t_max)
    )
    # A user's α may be a cosine near its zero, and their σ² a difference, such as 1 - ᾱ.
    absolute = 0 if isinstance(schedule, VE | EDM | RectifiedFlow) else _FEW_OPS

    def rounded(values: jax.Array, side: np.ndarray) -> Rounded:
        exact, *others = np.asarray(values)
        # σ may be the exponential of a sum of logarithms, each with its own error.
        relative = 4 * _FEW_OPS * np.abs(exact)
        return exact + side * (np.abs(others - exact).max(axis=0) + relative + absolute)

    alpha = np.maximum(rounded(schedule.alpha(nearby), _FIRST), 0)
    sigma = np.sqrt(np.maximum(rounded(schedule.variance(nearby), _SECOND), 0))
    on_x0, on_noise = schedule.velocity_weights(nearby)
    unknown = np.full_like(alpha[:1], np.nan)
    velocity = rounded(on_x0, -_THIRD), rounded(on_noise, _THIRD)
    return Levels(alpha, sigma, unknown, *velocity, unknown, unknown, unknown, unknown)


def _roots(alpha_bar: Rounded) -> tuple[Rounded, Rounded]:
    alpha_bar = np.clip(alpha_bar, 0, 1)
    return np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
