"""Between DDPM's products and the SDE's integrals.

A table has ᾱ_k = ∏(1 - β_j), and a schedule has ᾱ(t) = e^-∫β. They agree at the table's times if
each β_k is 1 - e^-∫β over its step. The usual choice β_k = β(t_k)Δt leaves a gap of order 1/N.
"""

import dataclasses
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float

from ._core.inputs import as_count, on_host
from ._schedules.base import Schedule, as_save_times, as_variance_preserving
from ._schedules.discrete import MAX_ENTRIES, Discrete, with_decays
from ._schedules.time_grid import StepsLike, is_grid

__all__ = ["Difference", "Gap", "discretize", "gap"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest of a table's differences from a schedule, and where it is.

    Attributes:
        value: The difference, without its sign.
        index: The table's entry, from 0.
        time: That entry's time in the schedule.
    """

    value: float
    index: int
    time: float

    def __str__(self) -> str:
        return f"{self.value:.3g} at index {self.index} (t = {self.time:g})"


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far a table's ∏(1 - β_k) is from a schedule's e^-∫β.

    Attributes:
        absolute: The largest difference in ᾱ, which is also that in 1 - ᾱ.
        relative_alpha_bar: The largest as a share of the schedule's ᾱ.
        relative_variance: The largest as a share of the schedule's 1 - ᾱ.
    """

    absolute: Difference
    relative_alpha_bar: Difference
    relative_variance: Difference

    def __str__(self) -> str:
        return (
            f"Largest gap in ᾱ and in 1 - ᾱ: {self.absolute}\n"
            f"Relative to ᾱ: {self.relative_alpha_bar}\n"
            f"Relative to 1 - ᾱ: {self.relative_variance}"
        )


@on_host
def discretize(
    schedule: Schedule, steps: StepsLike, rule: Literal["exact", "riemann"] = "exact"
) -> Discrete:
    """A DDPM table from a continuous schedule, computed in float64. It cannot be traced.

    Args:
        schedule: A variance-preserving schedule.
        steps: The number of entries, evenly spaced up to `t_max`. Or rising times, which give one
            entry for each that is after 0.
        rule: "exact" gives β_k = 1 - e^-2Δγ, so that ᾱ is the schedule's. "riemann" gives β(t_k)Δt,
            at the right end of each step.

    Returns:
        The table. Its own time runs to 1, whatever `schedule.t_max` is.

    Raises:
        ValueError: If the Riemann rule gives a β of 1 or more.
    """
    as_variance_preserving(schedule, "A DDPM table")
    if is_grid(steps):
        given = np.asarray(as_save_times(schedule, steps, np.float64, "steps"))
        times = given[given > 0]
        as_count(len(times), "The number of times after 0", MAX_ENTRIES)
    else:
        times = _times(schedule, as_count(steps, "steps", MAX_ENTRIES))
    if rule not in ("exact", "riemann"):
        raise ValueError(f'rule must be "exact" or "riemann", not {rule!r}.')
    # Under either rule, the first entry also takes any noise that is there at t = 0.
    with jax.enable_x64(True):
        if rule == "exact":
            decays = schedule.gamma_between(times[:-1], times[1:])
            return with_decays(np.append(Schedule.gamma(schedule, times[0]), decays))
        betas = np.asarray(schedule.rates(times)[0]) * np.diff(times, prepend=0)
        if not (betas < 1).all():
            raise ValueError(
                f"The Riemann rule gives β = {betas.max():.4g} at index {betas.argmax()}, and a "
                'DDPM β must be below 1. Use more steps, or rule="exact".'
            )
        betas[0] += float(schedule.variance(0.0)) * (1 - betas[0])
        return Discrete(betas)


@on_host
def gap(discrete: Discrete, continuous: Schedule) -> Gap:
    """Compare a table with a schedule at the table's times, scaled to the schedule's `t_max`.

    Args:
        discrete: The table.
        continuous: A variance-preserving schedule, such as the table's limit.

    Returns:
        The largest differences, and where they are.
    """
    if not isinstance(discrete, Discrete):
        raise ValueError(f"gap takes a Discrete first and its continuous limit second: {discrete}.")
    times = _times(as_variance_preserving(continuous, "The gap from a table"), len(discrete.times))
    with jax.enable_x64(True):  # Each is log ᾱ.
        table = -2 * np.asarray(discrete.gamma(discrete.times))
        limit = -2 * np.asarray(Schedule.gamma(continuous, times))

    def largest(
        ours: Float[np.ndarray, " n"], exact: Float[np.ndarray, " n"], scale: np.ndarray
    ) -> Difference:
        with np.errstate(divide="ignore", invalid="ignore"):
            differences = np.where(ours == exact, 0, np.abs((ours - exact) / scale))
        index = int(differences.argmax())
        return Difference(float(differences[index]), index, float(times[index]))

    return Gap(
        largest(np.exp(table), np.exp(limit), np.ones(1)),
        largest(np.exp(table), np.exp(limit), np.exp(limit)),
        largest(np.expm1(table), np.expm1(limit), np.expm1(limit)),
    )


def _times(schedule: Schedule, entries: int) -> Float[np.ndarray, " entries"]:
    return np.arange(1, entries + 1) / entries * float(schedule.t_max)
