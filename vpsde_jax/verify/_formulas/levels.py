"""A process's signal and noise at each time, and what float32 code may get in their place."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.processes import EDM, VE, RectifiedFlow, SubVP, Unscaled

# Up to three numbers are rounded independently, so each has an axis: exact, too high, too low.
# A value that does not depend on one has length 1 there.
Rounded = Float[np.ndarray, "#3 #3 #3 times"]
_SIDES = np.array([0, 1, -1])
_FIRST = _SIDES.reshape(3, 1, 1, 1)
_SECOND = _SIDES.reshape(1, 3, 1, 1)
_THIRD = _SIDES.reshape(1, 1, 3, 1)

EPS = float(np.finfo(np.float32).eps)
_FEW = 4 * EPS  # The relative error of a few operations.
_PARAMETERS = 5e-5  # Betas from a float32 linspace differ a little, and ᾱ sums the differences.


class Levels(NamedTuple):
    """All that a formula is made of."""

    alpha: Rounded
    sigma: Rounded
    beta: Rounded
    velocity_x0: Rounded
    velocity_noise: Rounded
    # A table's entry before, and the step from it. They are NaN for any other schedule.
    alpha_before: Rounded
    sigma_before: Rounded
    step_factor: Rounded
    step_variance: Rounded

    def take(self, indices: Int[np.ndarray, " n"]) -> "Levels":
        return Levels(*(values[..., indices] for values in self))


def levels_at(schedule: Schedule, times: Float[np.ndarray, " times"]) -> Levels:
    """For a table, `times` are those of all its entries."""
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
    gamma, beta = _gamma_and_beta(schedule, times)
    alpha_bar = np.exp(-2 * gamma)
    if schedule.entries is None:
        # A formula rounds its time. A difference, unlike β, is finite where the signal ends.
        earlier = times * (1 - _FEW)
        rounding = np.abs(np.asarray(schedule.alpha_bar(earlier)) - alpha_bar)
        beta_rounding = np.abs(np.asarray(schedule.beta(earlier)) - beta)
    else:
        # A running product rounds once per entry.
        rounding, beta_rounding = alpha_bar * EPS * np.arange(len(times)) / 2, 0
    rounding += alpha_bar * (_FEW + _PARAMETERS * np.minimum(2 * gamma, 1))
    # A small α may be a cosine near its zero, whose error is absolute.
    cosine_rounding = np.where(gamma > 1, 2 * _FEW * np.sqrt(alpha_bar), 0)
    rounding += cosine_rounding
    levels = from_alpha_bar(alpha_bar, rounding)._replace(
        beta=beta + _THIRD * (beta_rounding + _PARAMETERS * beta)
    )
    if schedule.entries is None:
        return levels

    before = np.append(1, alpha_bar[:-1])
    alpha_before, sigma_before = _roots(before + _SECOND * np.append(0, rounding[:-1]))
    # 1 - β_k may be worked out as a ratio of two ᾱ.
    kept = np.exp(-beta / schedule.entries)
    kept_rounding = _FEW + _PARAMETERS * (1 - kept) + cosine_rounding / np.where(before, before, 1)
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
    return np.asarray(schedule.gamma(times)), np.asarray(schedule.beta(times))


def _any_process(schedule: Schedule, times: np.ndarray) -> Levels:
    t_max = float(schedule.t_max)
    nearby = np.minimum(times * np.array([[1], [1 - _FEW], [1 + _FEW]]), t_max)

    def rounded(values: jax.Array, side: np.ndarray, absolute: np.ndarray | float = 0) -> Rounded:
        exact, *others = np.asarray(values)
        # σ may be the exponential of a sum of logarithms, each with its own error.
        relative = 4 * _FEW * np.abs(exact)
        return exact + side * (np.abs(others - exact).max(axis=0) + relative + absolute)

    alphas, variances = schedule.alpha(nearby), schedule.variance(nearby)
    # A user's α may be a cosine near its zero, and their σ² a difference, such as 1 - ᾱ.
    absolute = 0 if isinstance(schedule, VE | EDM | RectifiedFlow) else _FEW
    alpha = np.maximum(rounded(alphas, _FIRST, absolute), 0)
    sigma = np.sqrt(np.maximum(rounded(variances, _SECOND, absolute), 0))
    on_x0, on_noise = schedule.velocity_weights(nearby)
    unknown = np.full_like(alpha[:1], np.nan)
    velocity = rounded(on_x0, -_THIRD, absolute), rounded(on_noise, _THIRD, absolute)
    return Levels(alpha, sigma, unknown, *velocity, unknown, unknown, unknown, unknown)


def _roots(alpha_bar: Rounded) -> tuple[Rounded, Rounded]:
    alpha_bar = np.clip(alpha_bar, 0, 1)
    return np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
