"""The known mistakes, and the search for one that gives a function's coefficients.

A function can be wrong in two independent ways. It can use the right formula on the wrong levels,
such as those of the next index: see `wrong_schedules` and `conventions`. Or it can use a wrong
formula on the right levels: see `mistakes`. Either gives coefficients with a range for rounding,
just as the right formula does, so a guess is judged as the truth is.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.processes import VE, Linear, RectifiedFlow, ScaledLinear, SubVP, Unscaled
from .levels import EPS, Levels, Rounded, derived, from_alpha_bar, levels_at
from .quantities import (
    MEANINGS,
    NOISING,
    Coefficients,
    Formula,
    Meaning,
    Reference,
    of_x0_and_xt,
    posterior_variance,
    posterior_weights,
)

Mistake = Callable[[Levels], Sequence[Rounded]]  # The factors of a function with the mistake.
NamedLevels = Iterator[tuple[str, Levels]]

_FIRST_TRY = 100  # So many times rule out most guesses, which matters on a long table.
_MOST_MISFIT = 2  # A wrong formula may round worse than the right one, so a guess gets more room.

_FLOW = RectifiedFlow()
_REVERSAL = "time reversed: the most noise comes first"
_SCALED = "scaled-linear for linear: √β is spaced evenly, where β should be"
_LINEAR = "linear for scaled-linear: β is spaced evenly, where √β should be"


def diagnose(
    observed: Coefficients,
    formula: Formula,
    schedule: Schedule,
    times: np.ndarray,
    probed: Int[np.ndarray, " n"],
) -> str | None:
    """The known mistake, if any, that gives the `observed` coefficients at `times[probed]`."""
    levels = levels_at(schedule, times)
    true = formula.reference(levels).take(probed)

    def fits(at: Levels, mistake: Mistake) -> bool:
        for stride in (len(probed) // _FIRST_TRY + 1, 1):
            part = at.take(probed[::stride])
            guess = formula.reference(part, mistake(part))
            # A guess may lack an entry of a table, or be infinite at an end.
            known, misfit = guess.defined, guess.misfit(observed[:, ::stride])
            if known.mean() < 1 / 2 or misfit[:, known].max() > _MOST_MISFIT:
                return False
        # A mistake that makes no difference on this schedule explains nothing.
        return not np.allclose(guess.exact[:, known], true.exact[:, known], rtol=1e-9, atol=0)

    def first_schedule(named: Iterable[tuple[str, Levels]]) -> str | None:
        return next((name for name, at in named if fits(at, formula.factors)), None)

    others = list(wrong_schedules(schedule, times))
    if formula == NOISING and isinstance(schedule, RectifiedFlow):
        others += _shifted_flow(times, np.interp(0.5, times[probed], observed[1]))
    wrong_formulas = list(mistakes(formula, schedule))
    # Coefficients cannot tell a reversed flow from a swap, or sub-VP from a missing root.
    candidates = [
        first_schedule(others),
        next((name for name, mistake in wrong_formulas if fits(levels, mistake)), None),
        first_schedule(conventions(schedule, times)),
    ]
    if any(candidates):
        return "; or ".join(filter(None, candidates))
    for (other, at), (name, mistake) in itertools.product(others, wrong_formulas):
        if fits(at, mistake):
            return f"{other}; and {name}"
    return _low_precision(observed, true, formula)


def rounded_betas(observed: Coefficients, formula: Formula, schedule: Schedule) -> str | None:
    """Half-precision betas. Their errors cancel in the product, to as little as float32's own."""
    if formula != NOISING or not isinstance(schedule, Discrete):
        return None
    betas = np.asarray(schedule.betas)

    def distance(betas: np.ndarray) -> float:
        return np.abs(observed[0] ** 2 - np.cumprod(1 - betas.astype(float))).max()

    # In float32, 1 - β rounds a small β about as coarsely, and that is no fault.
    innocent = min(distance(betas), distance(1 - (1 - betas.astype(np.float32)).astype(float)))
    for dtype in (jnp.bfloat16, np.float16):
        # Rounded betas must fit as float32 code would, and clearly better than the true ones do.
        if distance(betas.astype(dtype)) < min(1e-5, (innocent - 1e-6) / 3):
            return f"low precision: the betas are rounded to {np.dtype(dtype)}"
    return None


def _low_precision(observed: Coefficients, true: Reference, formula: Formula) -> str | None:
    """Values that all lie on a half-precision grid, and roughly follow the schedule."""
    if not (np.abs(observed**2 - true.exact**2) < np.maximum(true.exact**2, 1) / 4).all():
        return None

    # A constant, such as an α of 1, says nothing about the precision.
    varying = observed[np.ptp(observed, axis=1) > 0]
    for dtype in (jnp.bfloat16, np.float16):
        # Either a factor was rounded, or its square was, as ᾱ is in a table.
        values = np.concatenate([varying, varying**2])
        if np.isclose(values.astype(dtype).astype(float), values, rtol=1e-6, atol=0).all(1).any():
            mistake = f"low precision: the coefficients are rounded to {np.dtype(dtype)}"
            silent = np.count_nonzero((observed[-1] == 0) & (true.exact[-1] > 0))
            if formula == NOISING and silent:
                return f"{mistake}, so no noise is added at the first {silent} times probed"
            return mistake
    return None


def wrong_schedules(schedule: Schedule, times: np.ndarray) -> NamedLevels:
    """The schedule read backwards, at the wrong index, or built wrongly."""
    if isinstance(schedule, SubVP | Unscaled):
        for name, levels in wrong_schedules(schedule.schedule, times):
            yield name, derived(schedule, levels)
    elif isinstance(schedule, Discrete):
        yield from _wrong_tables(schedule, times)
    else:
        yield _REVERSAL, levels_at(schedule, np.maximum(float(schedule.t_max) - times, 0))
    if isinstance(schedule, ScaledLinear):
        yield _LINEAR, levels_at(Linear(schedule.beta_min, schedule.beta_max), times)
    if isinstance(schedule, Linear):
        ends = schedule.beta_min * schedule.t_max, schedule.beta_max * schedule.t_max
        yield _SCALED, levels_at(ScaledLinear(*ends), times / schedule.t_max)
    if isinstance(schedule, VE):
        start = schedule.sigma_min**2 / schedule.sigma_max
        name = f"a ladder of variances for one of stds: σ starts at {start:.3g}"
        yield name, levels_at(VE(start, schedule.sigma_max), times)


def conventions(schedule: Schedule, times: np.ndarray) -> NamedLevels:
    """Other processes, for which the function may be right."""
    if isinstance(schedule, SubVP | Unscaled):
        name = f"the convention of the schedule inside {type(schedule).__name__}: pass that alone"
        yield name, levels_at(schedule.schedule, times)
    if not schedule.preserves_variance:
        return
    name = "the sub-VP convention, with σ = 1 - ᾱ: if that is meant, pass SubVP(schedule)"
    yield name, levels_at(SubVP(schedule), times)
    name = "the flow convention, xt = (1 - t)·x0 + t·noise: if that is meant, pass RectifiedFlow()"
    yield name, levels_at(_FLOW, times / float(schedule.t_max))
    if schedule.entries is not None:
        # A flow on a table's indices takes t to be k/N or k/(N - 1).
        for last in (schedule.entries, max(schedule.entries - 1, 1)):
            yield name, levels_at(_FLOW, np.arange(schedule.entries) / last)


def _shifted_flow(times: np.ndarray, sigma_at_half: float) -> NamedLevels:
    """The flow at the times st/(1 + (s - 1)t), for the s that gives this σ at t = ½."""
    if 0 < sigma_at_half < 1:
        shift = sigma_at_half / (1 - sigma_at_half)
        name = f"a flow shifted by {shift:.3g}: a shift is a grid, so give it the shifted time"
        yield name, levels_at(_FLOW, np.minimum(shift * times / (1 + (shift - 1) * times), 1))


def _wrong_tables(schedule: Discrete, times: np.ndarray) -> NamedLevels:
    true, betas, k = levels_at(schedule, times), np.asarray(schedule.betas), np.arange(len(times))
    yield _REVERSAL, true.take(k[::-1])
    for shift, other in ((1, "k + 1"), (-1, "k - 1")):
        moved = true.take(np.clip(k + shift, 0, k[-1]))
        # The entry past the table's edge may be clamped, wrapped or padded.
        for values in moved:
            values[..., -1 if shift > 0 else 0] = np.nan
        yield f"an index off by one: index k is given the ᾱ of {other}", moved
        yield f"{_REVERSAL}, and the index is off by {shift:+d}", moved.take(k[::-1])
    name = "α_k for ᾱ_k: 1 - β_k is used in place of the cumulative product"
    yield name, from_alpha_bar(1 - betas, 4 * EPS)
    for name, power in ((_LINEAR, 1), (_SCALED, 2)):
        ramp = np.linspace(betas[0] ** (1 / power), betas[-1] ** (1 / power), len(k)) ** power
        yield name, levels_at(Discrete(np.clip(ramp, 0, 1)), times)


def _posterior_mean_with(at: Levels, **changes: Rounded) -> Sequence[Rounded]:
    return MEANINGS["posterior_mean"](at._replace(**changes))


# For each quantity, what code may take it to be.
_WRONG_MEANINGS: Mapping[str, Mapping[str, Meaning]] = {
    "velocity": {
        "the velocity's sign is flipped": lambda at: (-at.velocity_x0, -at.velocity_noise),
        "the velocity's terms are swapped: x0 and the noise have changed places": (
            lambda at: (at.velocity_noise, at.velocity_x0)
        ),
        "the velocity's terms are swapped: their factors have changed places": (
            lambda at: (-at.velocity_noise, -at.velocity_x0)
        ),
        "the velocity's terms are added, where that of x0 should be subtracted": (
            lambda at: (-at.velocity_x0, at.velocity_noise)
        ),
        "the other community's velocity: flow matching's ε - x₀": lambda at: (-1, 1),
        "the other community's velocity: v-prediction's αε - σx₀": lambda at: (-at.sigma, at.alpha),
        "the other community's velocity: the time derivative α′x₀ + σ′ε for αε - σx₀": (
            lambda at: (-at.beta * at.alpha / 2, at.beta * at.alpha**2 / (2 * at.sigma))
        ),
    },
    "score": {
        "the score lacks its minus sign: it is -ε/σ": lambda at: (0, 1 / at.sigma),
        "the score is the noise divided by σ² in place of σ": lambda at: (0, -1 / at.sigma**2),
        "the score lacks its minus sign, and is the noise divided by σ² in place of σ": (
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
        "the posterior variance's ratio is inverted: it should be σ²_(k-1)/σ²_k": (
            lambda at: (at.step_variance * (at.sigma / at.sigma_before) ** 2,)
        ),
    },
    "snr": {
        "log-SNR for the SNR": lambda at: (2 * np.log(at.alpha / at.sigma),),
        "half the log-SNR, log(α/σ), for the SNR": lambda at: (np.log(at.alpha / at.sigma),),
        "α/σ for the SNR, which is its square": lambda at: (at.alpha / at.sigma,),
        "the SNR is inverted: it should be α²/σ²": lambda at: ((at.sigma / at.alpha) ** 2,),
    },
}


def mistakes(formula: Formula, schedule: Schedule) -> Iterator[tuple[str, Mistake]]:
    """Wrong formulas, with names. Where two give the same factors, the more specific is first."""

    def meaning(quantity: str, wrong: Meaning) -> Mistake:
        return lambda at: formula.factors(at, {**MEANINGS, quantity: wrong})

    def changed(change: Callable[..., Sequence[Rounded]]) -> Mistake:
        return lambda at: change(*formula.factors(at))

    for quantity, wrong_meanings in {**_WRONG_MEANINGS, "xt": _wrong_states(schedule)}.items():
        if quantity in (formula.returns, *formula.given):
            for name, wrong in wrong_meanings.items():
                yield name, meaning(quantity, wrong)
    if len(formula.given) == 2:
        for name, change in _wrong_factors(*formula.given).items():
            yield name, changed(change)


def _wrong_states(schedule: Schedule) -> Mapping[str, Meaning]:
    """Wrong forms of x_t = αx₀ + σε."""
    variance, std = ("1 - ᾱ", "√(1 - ᾱ)") if schedule.preserves_variance else ("σ²", "σ")
    ratio = "√((1 - ᾱ)/ᾱ)" if schedule.preserves_variance else "the schedule's σ/α"
    return {
        f"variance for std: the noise is scaled by {variance} in place of {std}": (
            lambda at: (at.alpha, at.sigma**2)
        ),
        "ᾱ for √ᾱ: x0 is scaled by alpha_bar in place of its square root": (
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


def _wrong_factors(first: str, second: str) -> Mapping[str, Callable[..., Sequence[Rounded]]]:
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
