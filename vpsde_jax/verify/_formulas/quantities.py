"""What a formula may be given and may return, and the factors that turn the one into the other.

Every array in training is a·x₀ + b·ε for some a and b that depend on t. So each quantity is a
vector (a, b) in a plane, and a formula writes one such vector in the basis of one or two others.
That covers every conversion between x₀, the noise, x_t, the velocity and the score.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int

from .levels import EPS, Levels, Rounded

Given = Literal["x0", "noise", "xt", "velocity", "score"]
Returned = Literal[Given, "posterior_mean", "posterior_variance", "snr"]

# An array's factors on x₀ and on the noise or, for a number, its value alone.
Meaning = Callable[[Levels], Sequence[Any]]

# The factor on each array that a function is given, at each time.
Coefficients = Float[np.ndarray, "arrays times"]

_NUMBERS = ("posterior_variance", "snr")  # These depend on t alone.
_LAST_OPERATIONS = 4e-7  # The relative error of a root, a product and a sum, after ᾱ is known.
_MOST_CANCELLATION = 1e-3  # Code that loses more than this to cancellation is at fault.
_NEGLIGIBLE = 1e-15  # Code may keep a variance of 0 just above it, to take its logarithm.


def posterior_weights(at: Levels) -> tuple[Rounded, Rounded]:
    """The factors on x₀ and on x_k in the mean of x_(k-1), given those two."""
    variance = at.sigma**2
    return (
        at.alpha_before * at.step_variance / variance,
        at.step_factor * at.sigma_before**2 / variance,
    )


def of_x0_and_xt(at: Levels, on_x0: Rounded, on_xt: Rounded) -> tuple[Rounded, Rounded]:
    """The factors on x₀ and on the noise of a sum of x₀ and x_t."""
    return on_x0 + on_xt * at.alpha, on_xt * at.sigma


def posterior_variance(at: Levels) -> Rounded:
    return at.step_variance * (at.sigma_before / at.sigma) ** 2


MEANINGS: Mapping[str, Meaning] = {
    "x0": lambda at: (1, 0),
    "noise": lambda at: (0, 1),
    "xt": lambda at: (at.alpha, at.sigma),
    "velocity": lambda at: (at.velocity_x0, at.velocity_noise),
    "score": lambda at: (0, -1 / at.sigma),
    "posterior_mean": lambda at: of_x0_and_xt(at, *posterior_weights(at)),
    "posterior_variance": lambda at: (posterior_variance(at),),
    "snr": lambda at: ((at.alpha / at.sigma) ** 2,),
}


class Reference(NamedTuple):
    """The true coefficients, and the least and the greatest that rounding can give."""

    exact: Coefficients
    low: Coefficients
    high: Coefficients
    cancellation: Float[np.ndarray, " times"]  # The error that a difference may add to any factor.

    @property
    def defined(self) -> Bool[np.ndarray, " times"]:
        """Where the coefficients are finite, however they are rounded."""
        return np.isfinite(np.stack([self.exact, self.low, self.high])).all(axis=(0, 1))

    def take(self, indices: Int[np.ndarray, " n"]) -> "Reference":
        return Reference(*(values[..., indices] for values in self))

    def misfit(self, observed: Coefficients) -> Coefficients:
        """How far off the observed coefficients are. Up to 1 is rounding, and NaN is infinite."""
        allowed = np.where(observed > self.exact, self.high, self.low) - self.exact
        misfit = np.abs((observed - self.exact) / allowed)
        return np.where(np.isnan(misfit), np.inf, misfit)


class Formula(NamedTuple):
    """The quantity `returns`, as a function of those `given` and of t."""

    given: tuple[str, ...]
    returns: str

    def factors(self, at: Levels, meanings: Mapping[str, Meaning] = MEANINGS) -> list[Rounded]:
        """The factor on each given array or, if there is none, the value."""
        target = meanings[self.returns](at)
        given = [meanings[name](at) for name in self.given]
        if len(given) == 2:  # Cramer's rule.
            determinant = _cross(*given)
            factors = [_cross(target, given[1]), _cross(given[0], target)]
            factors = [np.divide(factor, determinant) for factor in factors]
        elif len(given) == 1:
            # Only multiples of the noise are multiples of each other.
            multiples = (target[0] == 0) & (given[0][0] == 0)
            factors = [np.where(multiples, np.divide(target[1], given[0][1]), np.nan)]
        else:
            factors = list(target)
        # A constant factor gets the axes of the levels.
        return list(np.broadcast_arrays(*factors, at.alpha)[:-1])

    def reference(self, at: Levels, factors: Sequence[Rounded] | None = None) -> Reference:
        """What a function should give, by default for this formula's own factors."""
        factors = self.factors(at) if factors is None else factors
        exact = np.stack([factor[0, 0, 0] for factor in factors])
        low = np.stack([factor.min(axis=(0, 1, 2)) for factor in factors])
        high = np.stack([factor.max(axis=(0, 1, 2)) for factor in factors])
        # A small factor beside a larger one may be a difference, so it gets that one's error.
        scale = np.maximum(np.abs(exact), np.minimum(np.abs(exact).max(axis=0), 1))
        # The SNR is often written 1/(1 - ᾱ) - 1, whose error is absolute.
        absolute = 2 * EPS if self.returns == "snr" else _NEGLIGIBLE
        cancellation = self._cancellation(at)
        slack = (_LAST_OPERATIONS + cancellation) * scale + absolute
        return Reference(exact, low - slack, high + slack, cancellation)

    def _cancellation(self, at: Levels) -> np.ndarray:
        """The error of going from x_t by way of x₀ or the noise, which divides by α or σ."""
        alpha, sigma = at.alpha[0, 0, 0], at.sigma[0, 0, 0]
        if "xt" not in self.given:
            return np.zeros_like(alpha)
        conditioning = np.hypot(alpha, sigma) / np.minimum(alpha, sigma)
        return np.fmin(2 * EPS * conditioning, _MOST_CANCELLATION)


NOISING = Formula(("x0", "noise"), "xt")


def as_formula(given: Sequence[str], returns: str) -> Formula:
    """Refuse names that are unknown, or that make no formula on any schedule."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ValueError(
            'given must be a tuple that names the arguments before t, such as ("xt", "noise") or '
            f'("noise",), not {given!r}.'
        )
    given = tuple(given)
    if returns not in get_args(Returned):
        raise ValueError(f"returns must be one of {_listed(Returned)}, not {returns!r}.")
    for name in given:
        if name not in get_args(Given):
            raise ValueError(
                f"given may name {_listed(Given)}, not {name!r}. Leave out t, which comes last."
            )
    if len({*given, returns}) <= len(given):
        raise ValueError(f"given={given} and returns={returns!r} repeat a name. Use each once.")
    if returns in _NUMBERS and given:
        raise ValueError(f"{returns} depends on t alone, not on {given}. Pass given=() and fn(t).")
    if returns not in _NUMBERS and len(given) not in (1, 2):
        raise ValueError(
            f"{returns} is worked out from one or two arrays, but given={given} names "
            f"{len(given)}. Name those that the function uses, and wrap it to take only them."
        )
    return Formula(given, returns)


def _cross(one: Sequence[Any], other: Sequence[Any]) -> Any:
    return one[0] * other[1] - one[1] * other[0]


def _listed(names: Any) -> str:
    return ", ".join(map(repr, get_args(names)))
