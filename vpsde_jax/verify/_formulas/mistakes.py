"""The known ways to get a formula wrong, on the right schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..._schedules.base import Schedule
from .levels import Levels, Rounded
from .quantities import (
    MEANINGS,
    Formula,
    Meaning,
    of_x0_and_xt,
    posterior_variance,
    posterior_weights,
)

# The factors that a function with the mistake has.
Mistake = Callable[[Levels], Sequence[Rounded]]


def _posterior_mean_with(at: Levels, **changes: Rounded) -> Sequence[Rounded]:
    return MEANINGS["posterior_mean"](at._replace(**changes))


_WRONG_MEANINGS: Mapping[str, Mapping[str, Meaning]] = {
    "velocity": {
        "the velocity's sign is flipped": lambda at: (-at.velocity_x0, -at.velocity_noise),
        "the velocity's terms are swapped: x0 and the noise have changed places": (
            lambda at: (at.velocity_noise, at.velocity_x0)
        ),
        "the velocity's terms are swapped: their factors have changed places": (
            lambda at: (-at.velocity_noise, -at.velocity_x0)
        ),
        "the velocity's terms are added, where that of x0 is to be subtracted": (
            lambda at: (-at.velocity_x0, at.velocity_noise)
        ),
        "the other community's velocity: flow matching's ε - x₀": lambda at: (-1, 1),
        "the other community's velocity: v-prediction's αε - σx₀": lambda at: (-at.sigma, at.alpha),
        "the other community's velocity: the time derivative α′x₀ + σ′ε, where αε - σx₀ is due": (
            lambda at: (-at.beta * at.alpha / 2, at.beta * at.alpha**2 / (2 * at.sigma))
        ),
    },
    "score": {
        "the score lacks its minus sign: it is -ε/σ": lambda at: (0, 1 / at.sigma),
        "the score is the noise divided by σ², where σ is due": lambda at: (0, -1 / at.sigma**2),
        "the score lacks its minus sign, and is the noise divided by σ², where σ is due": (
            lambda at: (0, 1 / at.sigma**2)
        ),
        "the score lacks a division by σ: it is -ε/σ": lambda at: (0, -1),
    },
    "posterior_mean": {
        "swapped coefficients: in the posterior mean, x0 and xt have each other's factor": (
            lambda at: of_x0_and_xt(at, *posterior_weights(at)[::-1])
        ),
        "ᾱ_k for ᾱ_(k-1), in the posterior mean's factor on x0": (
            lambda at: _posterior_mean_with(at, alpha_before=at.alpha)
        ),
        "ᾱ_k for ᾱ_(k-1), in the posterior mean's factor on xt": (
            lambda at: _posterior_mean_with(at, sigma_before=at.sigma)
        ),
        "ᾱ_k for ᾱ_(k-1), in both of the posterior mean's factors": (
            lambda at: _posterior_mean_with(at, alpha_before=at.alpha, sigma_before=at.sigma)
        ),
    },
    "posterior_variance": {
        "β for the posterior variance: the step's own variance lacks the factor σ²_(k-1)/σ²_k": (
            lambda at: (at.step_variance,)
        ),
        "std for variance: it is the square root of the posterior variance": (
            lambda at: (np.sqrt(posterior_variance(at)),)
        ),
        "it is the log of the posterior variance": lambda at: (np.log(posterior_variance(at)),),
        "the posterior variance's ratio is inverted: σ²_(k-1)/σ²_k is due": (
            lambda at: (at.step_variance * (at.sigma / at.sigma_before) ** 2,)
        ),
    },
    "snr": {
        "log-SNR for the SNR": lambda at: (2 * np.log(at.alpha / at.sigma),),
        "half the log-SNR, log(α/σ), for the SNR": lambda at: (np.log(at.alpha / at.sigma),),
        "α/σ for the SNR, which is its square": lambda at: (at.alpha / at.sigma,),
        "the SNR is inverted: α²/σ² is due": lambda at: ((at.sigma / at.alpha) ** 2,),
    },
}


def mistakes(formula: Formula, schedule: Schedule) -> Iterator[tuple[str, Mistake]]:
    """Each with its name. Where two give the same factors, the more telling comes first."""

    def meaning(quantity: str, wrong: Meaning) -> Mistake:
        return lambda at: formula.factors(at, {**MEANINGS, quantity: wrong})

    def changed(change: Callable[..., Sequence[Rounded]]) -> Mistake:
        return lambda at: change(*formula.factors(at))

    for quantity in (formula.returns, *formula.given):
        for name, wrong in _WRONG_MEANINGS.get(quantity, {}).items():
            yield name, meaning(quantity, wrong)
    if "xt" in (formula.returns, *formula.given):
        for name, wrong in _wrong_states(schedule).items():
            yield name, meaning("xt", wrong)
    if len(formula.given) == 2:
        for name, change in _slips(*formula.given).items():
            yield name, changed(change)


def _wrong_states(schedule: Schedule) -> Mapping[str, Meaning]:
    """Of x_t = αx₀ + σε."""
    variance, std = ("1 - ᾱ", "√(1 - ᾱ)") if schedule.preserves_variance else ("σ²", "σ")
    ratio = "√((1 - ᾱ)/ᾱ)" if schedule.preserves_variance else "the schedule's σ/α"
    return {
        f"variance for std: the noise is scaled by {variance}, where {std} is due": (
            lambda at: (at.alpha, at.sigma**2)
        ),
        "ᾱ for √ᾱ: x0 is scaled by alpha_bar, where its square root is due": (
            lambda at: (at.alpha**2, at.sigma)
        ),
        "ᾱ for √ᾱ and variance for std: both square roots are missing": (
            lambda at: (at.alpha**2, at.sigma**2)
        ),
        "swapped coefficients: x0 gets the factor of the noise, and the noise that of x0": (
            lambda at: (at.sigma, at.alpha)
        ),
        f"the x + σε convention, with σ = {ratio}: multiply xt by √ᾱ, or pass Unscaled(schedule)": (
            lambda at: (1, at.sigma / at.alpha)
        ),
    }


def _slips(first: str, second: str) -> Mapping[str, Callable[..., Sequence[Rounded]]]:
    """What can go wrong with any two factors."""
    return {
        "the sign is flipped": lambda a, b: (-a, -b),
        f"the sign of {first} is flipped": lambda a, b: (-a, b),
        f"the sign of {second} is flipped": lambda a, b: (a, -b),
        f"swapped arguments: it takes {second} before {first}": lambda a, b: (b, a),
        f"swapped coefficients: {first} and {second} have each other's": (
            lambda a, b: (np.copysign(b, a), np.copysign(a, b))
        ),
        f"the factor on {first} lacks its square root": lambda a, b: (a * abs(a), b),
        f"the factor on {second} lacks its square root": lambda a, b: (a, b * abs(b)),
        "both square roots are missing": lambda a, b: (a * abs(a), b * abs(b)),
    }
