"""Name the mistake that explains a function's coefficients."""

import itertools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.processes import RectifiedFlow
from .levels import Levels, levels_at
from .mistakes import Mistake, mistakes
from .other_schedules import conventions, shifted_flow, wrong_schedules
from .quantities import NOISING, Formula
from .reference import Coefficients, Reference

_GLANCE = 100  # So many times rule out most guesses, which matters on a long table.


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
        for some in (np.arange(len(probed))[:: len(probed) // _GLANCE + 1], np.arange(len(probed))):
            part = at.take(probed[some])
            guess = formula.reference(part, mistake(part))
            # A guess may lack an entry of a table, or be infinite at an end.
            known = guess.defined
            if known.mean() < 1 / 2 or guess.misfit(observed[:, some])[:, known].max() > 2:
                return False
        return not np.allclose(guess.exact[:, known], true.exact[:, known], 1e-9, 0)

    def first_schedule(named: Iterable[tuple[str, Levels]]) -> str | None:
        return next((name for name, at in named if fits(at, formula.factors)), None)

    others = list(wrong_schedules(schedule, times))
    if formula == NOISING and isinstance(schedule, RectifiedFlow):
        others += shifted_flow(times, np.interp(0.5, times[probed], observed[1]))
    slips = list(mistakes(formula, schedule))
    # Coefficients cannot tell a reversed flow from a swap, or sub-VP from a missing root.
    readings = [
        first_schedule(others),
        next((name for name, slip in slips if fits(levels, slip)), None),
        first_schedule(conventions(schedule, times)),
    ]
    if any(readings):
        return "; or ".join(filter(None, readings))
    for (other, at), (name, slip) in itertools.product(others, slips):
        if fits(at, slip):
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
        if distance(betas.astype(dtype)) < min(1e-5, (innocent - 1e-6) / 3):
            return f"low precision: the betas are rounded to {np.dtype(dtype)}"
    return None


def _low_precision(observed: Coefficients, true: Reference, formula: Formula) -> str | None:
    """Values that all lie on a half-precision grid, and roughly follow the schedule."""
    if not (np.abs(observed**2 - true.exact**2) < np.maximum(true.exact**2, 1) / 4).all():
        return None

    def on_grid(factor: np.ndarray, dtype: type) -> bool:
        return any(
            np.allclose(x.astype(dtype).astype(float), x, 1e-6, 0) for x in (factor, factor**2)
        )

    # A constant, such as an α of 1, says nothing about the precision.
    varying = observed[np.ptp(observed, axis=1) > 0]
    for dtype in (jnp.bfloat16, np.float16):
        if any(on_grid(factor, dtype) for factor in varying):
            mistake = f"low precision: the coefficients are rounded to {np.dtype(dtype)}"
            silent = np.count_nonzero((observed[-1] == 0) & (true.exact[-1] > 0))
            if formula == NOISING and silent:
                return f"{mistake}, so no noise is added at the first {silent} times probed"
            return mistake
    return None
