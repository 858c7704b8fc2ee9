"""The schedules that a function may follow in place of the one that it is held against."""

from collections.abc import Iterator

import numpy as np

from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete
from ..._schedules.processes import VE, Linear, RectifiedFlow, ScaledLinear, SubVP, Unscaled
from .levels import Levels, derived, from_alpha_bar, levels_at

Named = Iterator[tuple[str, Levels]]

_FLOW = RectifiedFlow()
_REVERSAL = "time reversed: the most noise comes first"
_SCALED = "scaled-linear for linear: √β is spaced evenly, where β should be"
_LINEAR = "linear for scaled-linear: β is spaced evenly, where √β should be"


def wrong_schedules(schedule: Schedule, times: np.ndarray) -> Named:
    """The schedule read backwards, at the wrong index, or built wrongly."""
    if isinstance(schedule, SubVP | Unscaled):
        for name, levels in wrong_schedules(schedule.schedule, times):
            yield name, derived(schedule, levels)
        return
    if isinstance(schedule, Discrete):
        yield from _wrong_tables(schedule, times)
        return
    yield _REVERSAL, levels_at(schedule, np.maximum(float(schedule.t_max) - times, 0))
    if isinstance(schedule, ScaledLinear):
        yield _LINEAR, levels_at(Linear(schedule.beta_min, schedule.beta_max), times)
    if isinstance(schedule, Linear):
        curved = ScaledLinear(
            schedule.beta_min * schedule.t_max, schedule.beta_max * schedule.t_max
        )
        yield _SCALED, levels_at(curved, times / schedule.t_max)
    if isinstance(schedule, VE):
        start = schedule.sigma_min**2 / schedule.sigma_max
        name = f"a ladder of variances for one of stds: σ starts at {start:.3g}"
        yield name, levels_at(VE(start, schedule.sigma_max), times)


def conventions(schedule: Schedule, times: np.ndarray) -> Named:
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
        for last in (schedule.entries, max(schedule.entries - 1, 1)):
            yield name, levels_at(_FLOW, np.arange(schedule.entries) / last)


def shifted_flow(times: np.ndarray, sigma_at_half: float) -> Named:
    """The flow at the times st/(1 + (s - 1)t), for the s that gives this σ at t = ½."""
    if 0 < sigma_at_half < 1:
        shift = sigma_at_half / (1 - sigma_at_half)
        name = f"a flow shifted by {shift:.3g}: a shift is a grid, so give it the shifted time"
        yield (
            name,
            levels_at(_FLOW, np.minimum(shift * times / (1 + (shift - 1) * times), 1)),
        )


def _wrong_tables(schedule: Discrete, times: np.ndarray) -> Named:
    true, betas, k = levels_at(schedule, times), np.asarray(schedule.betas), np.arange(len(times))
    yield _REVERSAL, true.take(k[::-1])
    for shift, other in ((1, "k + 1"), (-1, "k - 1")):
        moved = true.take(np.clip(k + shift, 0, k[-1]))
        # The entry past the table's edge may be clamped, wrapped or padded.
        for values in moved:
            values[..., -1 if shift > 0 else 0] = np.nan
        yield f"an index off by one: index k is given the ᾱ of {other}", moved
        yield f"{_REVERSAL}, and the index is off by {shift:+d}", moved.take(k[::-1])
    yield (
        "α_k for ᾱ_k: 1 - β_k is used, where the cumulative product is due",
        from_alpha_bar(1 - betas, 5e-7),
    )
    for name, power in ((_LINEAR, 1), (_SCALED, 2)):
        ramp = np.linspace(betas[0] ** (1 / power), betas[-1] ** (1 / power), len(k)) ** power
        yield name, levels_at(Discrete(np.clip(ramp, 0, 1)), times)
