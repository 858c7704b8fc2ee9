"""The known ways to get x_t = αx₀ + σε wrong."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.formulas import Linear, ScaledLinear
from .reference import Coefficients, Reference

# The factors on x₀ and on the noise, from the true α and σ.
_FORMULAS = {
    "": lambda alpha, sigma: (alpha, sigma),
    "variance for std: the noise is scaled by 1 - ᾱ, where √(1 - ᾱ) is due": (
        lambda alpha, sigma: (alpha, sigma**2)
    ),
    "ᾱ for √ᾱ: x0 is scaled by alpha_bar, where its square root is due": (
        lambda alpha, sigma: (alpha**2, sigma)
    ),
    "ᾱ for √ᾱ and variance for std: both square roots are missing": (
        lambda alpha, sigma: (alpha**2, sigma**2)
    ),
    "swapped coefficients: x0 gets the factor of the noise, and the noise that of x0": (
        lambda alpha, sigma: (sigma, alpha)
    ),
    "the x + σε convention, with σ = √((1 - ᾱ)/ᾱ): multiply the result by √ᾱ": (
        lambda alpha, sigma: (np.ones_like(alpha), sigma / alpha)
    ),
}


def diagnose(observed: Coefficients, schedule: Schedule, times: np.ndarray) -> str | None:
    """The mistake that explains the coefficients at every time, if one is known."""
    true = Reference.at(schedule, times)
    others = {
        name: reference
        for name, reference in _other_schedules(schedule, times, true)
        if not np.allclose(reference.exact, true.exact, 1e-9, 0)
    }
    # The reversed, shifted or rebuilt table may also be used in a wrong formula.
    for table, reference in ({"": true} | others).items():
        # Skip an entry that the table lacks, and ᾱ = 0, where x + σε is infinite.
        known = np.flatnonzero(reference.exact[0] > 0)
        if not known.size:
            continue
        # A few times rule out most guesses, which matters on a long table.
        stages = known[:: len(known) // 100 + 1], known
        for mistake, formula in _FORMULAS.items():
            names = [name for name in (table, mistake) if name]
            misfits = (reference.take(i).through(formula).misfit(observed[:, i]) for i in stages)
            if names and all(misfit.max() <= 2 for misfit in misfits):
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
        moved.exact[:, -1 if shift > 0 else 0] = np.nan
        yield f"an index off by one: index k is given the ᾱ of {other}", moved
        yield f"{reversal}, and the index is off by {shift:+d}", moved.take(k[::-1])
    yield (
        "α_k for ᾱ_k: 1 - β_k is used, where the cumulative product is due",
        Reference.from_alpha_bar(1 - betas, 5e-7),
    )
    for name, power in ((linear, 1), (scaled, 2)):
        ramp = np.linspace(betas[0] ** (1 / power), betas[-1] ** (1 / power), len(k)) ** power
        yield name, Reference.at(Discrete(np.clip(ramp, 0, 1)), times)


def _low_precision(observed: Coefficients, true: Reference) -> str | None:
    """Values that all lie on a half-precision grid, and roughly follow the schedule."""
    alpha = observed[0]
    if not np.abs(observed**2 - true.exact**2).max() < 0.25:
        return None
    for dtype in (jnp.bfloat16, np.float16):
        if any(np.allclose(x.astype(dtype).astype(float), x, 1e-6, 0) for x in (alpha, alpha**2)):
            silent = np.count_nonzero((observed[1] == 0) & (true.exact[1] > 0))
            effect = f", so no noise is added at the first {silent} times probed" if silent else ""
            return f"low precision: the coefficients are rounded to {np.dtype(dtype)}{effect}"
    return None
