"""Between DDPM's products and the SDE's integrals."""

import dataclasses
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float

from ._core.inputs import as_count
from ._schedules.base import Schedule, as_save_times, as_variance_preserving
from ._schedules.discrete import MAX_ENTRIES, Discrete, with_decays
from ._schedules.time_grid import StepsLike, is_grid

__all__ = ["Difference", "Gap", "discretize", "gap"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest of a table's differences from a schedule, and where it is."""

    value: float
    index: int
    time: float

    def __str__(self) -> str:
        return f"{self.value:.3g} at index {self.index} (t = {self.time:g})"


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far ∏(1 - β_k) is from e^-∫β. The absolute gap is the same for ᾱ and 1 - ᾱ."""

    absolute: Difference
    relative_alpha_bar: Difference
    relative_variance: Difference

    def __str__(self) -> str:
        return (
            f"Largest gap in ᾱ and in 1 - ᾱ: {self.absolute}\n"
            f"Relative to ᾱ: {self.relative_alpha_bar}\n"
            f"Relative to 1 - ᾱ: {self.relative_variance}"
        )


def discretize(
    schedule: Schedule, steps: StepsLike, rule: Literal["exact", "riemann"] = "exact"
) -> Discrete:
    """A table of `steps` betas: 1 - e^-2Δγ for "exact", or β(t_k)Δt at the right end for "riemann".

    Given times in place of a count, there is one entry for each that is after 0.
    The table's own time runs to 1 whatever `schedule.t_max` is. It is computed in float64.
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
    with jax.enable_x64(True):
        if rule == "exact":
            # The first entry also takes any noise that is there at t = 0.
            decays = np.append(
                schedule.gamma(times[0]), schedule.gamma_between(times[:-1], times[1:])
            )
            return with_decays(decays)
        betas = np.asarray(schedule.beta(times)) * np.diff(times, prepend=0)
        if not (betas < 1).all():
            raise ValueError(
                f"The Riemann rule gives β = {betas.max():.4g} at index {betas.argmax()}, and a "
                'DDPM β must be below 1. Use more steps, or rule="exact".'
            )
        betas[0] += float(schedule.variance(0.0)) * (1 - betas[0])
        return Discrete(betas)


def gap(discrete: Discrete, continuous: Schedule) -> Gap:
    """Compare a table with a schedule at the table's times, scaled to the schedule's `t_max`."""
    if not isinstance(discrete, Discrete):
        raise ValueError(f"gap takes a Discrete first and its continuous limit second: {discrete}.")
    times = _times(as_variance_preserving(continuous, "The gap from a table"), len(discrete.times))
    with jax.enable_x64(True):
        table = -2 * np.asarray(discrete.gamma(discrete.times))
        limit = -2 * np.asarray(continuous.gamma(times))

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
