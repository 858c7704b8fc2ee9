"""The known ways to get x_t = αx₀ + σε wrong."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..schedules.base import Schedule
from ..schedules.discrete import Discrete
from ..schedules.formulas import Linear, ScaledLinear

# The factors on x₀ and on the noise, at each probed time.
Coefficients = Float[np.ndarray, "2 times"]


class Reference(NamedTuple):
    """The true ᾱ at each probed time, and how far float32 arithmetic may move it."""

    alpha_bar: Float[np.ndarray, " times"]
    rounding: Float[np.ndarray, " times"]

    @classmethod
    def at(cls, schedule: Schedule, times: np.ndarray) -> "Reference":
        with jax.enable_x64(True):
            gamma, beta = np.asarray(schedule.gamma(times)), np.asarray(schedule.beta(times))
        eps = float(np.finfo(np.float32).eps)
        # A table's running product rounds once per entry, and a formula rounds its time.
        own = np.arange(len(times)) / 2 if isinstance(schedule, Discrete) else 4 * beta * times
        relative = eps * (4 + own) + 5e-5 * np.minimum(2 * gamma, 1)
        alpha_bar = np.exp(-2 * gamma)
        return cls(alpha_bar, alpha_bar * relative + 8 * eps * np.sqrt(alpha_bar) * (gamma > 1))

    def misfit(self, observed: Coefficients, formula: str = "exact") -> Coefficients:
        """How far the coefficients are from a formula in ᾱ. Up to 1 is rounding."""
        low, high = (np.clip(self.alpha_bar + side * self.rounding, 0, 1) for side in (-1, 1))
        centre, *ends = (np.stack(_FORMULAS[formula](x)) for x in (self.alpha_bar, low, high))
        end = np.where(observed > centre, np.maximum(*ends), np.minimum(*ends))
        allowed = np.abs(end - centre) + 4e-7 * np.maximum(np.abs(centre), 1)
        return np.abs(observed - centre) / allowed

    def take(self, indices: np.ndarray) -> "Reference":
        return Reference(self.alpha_bar[indices], self.rounding[indices])


_FORMULAS = {
    "exact": lambda a: (np.sqrt(a), np.sqrt(1 - a)),
    "variance for std: the noise is scaled by 1 - ᾱ, where √(1 - ᾱ) is due": lambda a: (
        np.sqrt(a),
        1 - a,
    ),
    "ᾱ for √ᾱ: x0 is scaled by alpha_bar, where its square root is due": lambda a: (
        a,
        np.sqrt(1 - a),
    ),
    "ᾱ for √ᾱ and variance for std: both square roots are missing": lambda a: (a, 1 - a),
    "swapped coefficients: x0 gets the factor of the noise, and the noise that of x0": lambda a: (
        np.sqrt(1 - a),
        np.sqrt(a),
    ),
    "the x + σε convention, with σ = √((1 - ᾱ)/ᾱ): multiply the result by √ᾱ": lambda a: (
        np.ones_like(a),
        np.sqrt(1 / a - 1),
    ),
}


def diagnose(observed: Coefficients, schedule: Schedule, times: np.ndarray) -> str | None:
    """The mistake that explains the coefficients at every time, if one is known."""
    true = Reference.at(schedule, times)
    others = {
        name: reference
        for name, reference in _other_schedules(schedule, times, true)
        if not np.allclose(reference.alpha_bar, true.alpha_bar, 1e-9, 0)
    }
    # The reversed, shifted or rebuilt table may also be used in a wrong formula.
    for table, reference in ({"": true} | others).items():
        # Skip an entry that the table lacks, and ᾱ = 0, where x + σε is infinite.
        known = reference.alpha_bar > 0
        for formula in _FORMULAS:
            names = [name for name in (table, formula) if name not in ("", "exact")]
            if names and known.any() and (reference.misfit(observed, formula)[:, known] <= 2).all():
                return "; and ".join(names)
    return _low_precision(observed, true)


def rounded_betas(observed: Coefficients, schedule: Schedule) -> str | None:
    """Half-precision betas. Their errors cancel in the product, to as little as float32's own."""
    if not isinstance(schedule, Discrete):
        return None
    betas = np.asarray(schedule.betas)

    def distance(betas: np.ndarray) -> float:
        return np.abs(observed[0] ** 2 - np.cumprod(1 - betas.astype(float))).max()

    for dtype in (jnp.bfloat16, np.float16):
        if distance(betas.astype(dtype)) < min(1e-5, (distance(betas) - 1e-6) / 3):
            return f"low precision: the betas are rounded to {np.dtype(dtype)}"
    return None


def _other_schedules(
    schedule: Schedule, times: np.ndarray, true: Reference
) -> Iterator[tuple[str, Reference]]:
    reversal = "time reversed: the most noise comes first"
    scaled = "scaled-linear for linear: √β is spaced evenly, where β should be"
    linear = "linear for scaled-linear: β is spaced evenly, where √β should be"
    if not isinstance(schedule, Discrete):
        yield reversal, Reference.at(schedule, np.maximum(float(schedule.t_max) - times, 0))
        if isinstance(schedule, ScaledLinear):
            yield linear, Reference.at(Linear(schedule.beta_min, schedule.beta_max), times)
        if isinstance(schedule, Linear):
            curved = ScaledLinear(
                schedule.beta_min * schedule.t_max, schedule.beta_max * schedule.t_max
            )
            yield scaled, Reference.at(curved, times / schedule.t_max)
        return

    betas, k = np.asarray(schedule.betas), np.arange(len(times))
    yield reversal, true.take(k[::-1])
    for shift, other in ((1, "k + 1"), (-1, "k - 1")):
        moved = true.take(np.clip(k + shift, 0, k[-1]))
        # The entry past the table's edge may be clamped, wrapped or padded.
        moved.alpha_bar[-1 if shift > 0 else 0] = np.nan
        yield f"an index off by one: index k is given the ᾱ of {other}", moved
        yield f"{reversal}, and the index is off by {shift:+d}", moved.take(k[::-1])
    yield (
        "α_k for ᾱ_k: 1 - β_k is used, where the cumulative product is due",
        Reference(1 - betas, np.full(len(k), 5e-7)),
    )
    for name, power in ((linear, 1), (scaled, 2)):
        ramp = np.linspace(betas[0] ** (1 / power), betas[-1] ** (1 / power), len(k)) ** power
        yield name, Reference.at(Discrete(np.clip(ramp, 0, 1)), times)


def _low_precision(observed: Coefficients, true: Reference) -> str | None:
    """Values that all lie on a half-precision grid, and roughly follow the schedule."""
    alpha = observed[0]
    if not np.abs(observed**2 - [true.alpha_bar, 1 - true.alpha_bar]).max() < 0.25:
        return None
    for dtype in (jnp.bfloat16, np.float16):
        if any(np.allclose(x.astype(dtype).astype(float), x, 1e-6, 0) for x in (alpha, alpha**2)):
            silent = np.count_nonzero((observed[1] == 0) & (true.alpha_bar < 1))
            effect = f", so no noise is added at the first {silent} times probed" if silent else ""
            return f"low precision: the coefficients are rounded to {np.dtype(dtype)}{effect}"
    return None
