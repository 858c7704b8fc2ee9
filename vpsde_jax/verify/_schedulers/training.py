"""A scheduler's `add_noise`, `scale_noise` and `get_velocity`."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._sampler_runs.clock import Clock
from .._formulas.verdict import formula
from .._samplers.outcome import Outcome
from .conventions import Convention
from .libraries import library
from .loop import keeps_unscaled_states, prepared

_SLACK = 1e-3  # Relative. A float32 table loses this much of σ at its first entry.


def formula_outcomes(
    scheduler: Any, convention: Convention, counts: list[int]
) -> Iterator[tuple[str, Outcome]]:
    """Each of those methods that the scheduler has, and its verdict."""
    # A class with `sigmas` looks a timestep up in its sampling grid, and knows no others.
    on_a_grid = hasattr(prepared(scheduler, counts[-1]), "sigmas")
    for name in ("add_noise", "scale_noise", "get_velocity"):
        if not hasattr(scheduler, name):
            continue
        if not on_a_grid:
            yield name, _at_every_index(copy.deepcopy(scheduler), name, convention)
        # Such a class is not one for training, unless on v.
        elif name != "get_velocity" or convention.prediction == "v_prediction":
            yield name, _on_grids(scheduler, name, convention, counts)


def _at_every_index(scheduler: Any, name: str, convention: Convention) -> Outcome:
    torch = library("torch")

    def method(*arrays: np.ndarray) -> Any:
        return getattr(scheduler, name)(*map(torch.tensor, arrays))

    returns: Any = "velocity" if name == "get_velocity" else "xt"
    report = formula(method, convention.schedule, given=("x0", "noise"), returns=returns)
    return Outcome(report.verdict, report.message, report.cause, report.diagnosis)


def _on_grids(scheduler: Any, name: str, convention: Convention, counts: list[int]) -> Outcome:
    clock = Clock(convention.schedule)
    for count in counts:
        own = prepared(scheduler, count)
        unscaled = keeps_unscaled_states(own, convention)
        times = clock.time_of(np.array([convention.time(float(t)) for t in own.timesteps]))
        half = clock.rounding(times) if convention.kind != "edm" else 0
        # A pipeline starts from a noised image only at a whole step, not at a stage of one.
        for timestep, t in list(zip(own.timesteps, times, strict=True))[:: own.order]:
            found = _factors(copy.copy(own), name, timestep)
            # The timestep may be rounded, so anything between its neighbours' halves is right.
            due = _due(clock, name, unscaled, np.clip([t - half, t, t + half], 0, clock.t_max))
            slack = _SLACK * np.abs(due[:, 1]) + 1e-6
            if not ((found >= due.min(axis=1) - slack) & (found <= due.max(axis=1) + slack)).all():
                diagnosis = (
                    f"at timestep {float(timestep):g} it gives {found[0]:.5g}·x₀ + "
                    f"{found[1]:.5g}·ε, where {due[0, 1]:.5g}·x₀ + {due[1, 1]:.5g}·ε is right"
                )
                return Outcome(
                    "fail", f"With {count} steps, {diagnosis}.", "coefficients", diagnosis
                )
    return Outcome("pass", "It is right at each timestep of the sampling loop.")


def _factors(scheduler: Any, name: str, timestep: Any) -> np.ndarray:
    """The method's factors on x₀ and on ε."""
    x0, noise = library("torch").eye(2).reshape(2, 1, 2, 1, 1)
    if name == "scale_noise":
        return scheduler.scale_noise(x0, timestep[None], noise).numpy().ravel()
    return getattr(scheduler, name)(x0, noise, timestep[None]).numpy().ravel()


def _due(clock: Clock, name: str, unscaled: bool, times: np.ndarray) -> np.ndarray:
    alpha, sigma = clock.alpha(times), clock.sigma(times)
    if name == "get_velocity":
        return np.stack([-sigma, alpha]) / np.hypot(alpha, sigma)
    return np.stack([alpha, sigma]) / (alpha if unscaled else 1)
