"""A scheduler's `init_noise_sigma`, `add_noise`, `scale_noise` and `get_velocity`."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._samplers.outcome import Fault, Outcome
from .._formulas.verdict import formula
from .conventions import Convention
from .libraries import library
from .loop import input_scale, keeps_unscaled_states, prepared

_SLACK = 1e-3  # Relative. A float32 table loses this much of σ at its first entry.
_START_ALLOWANCE = 0.02  # Relative, as for any mistake that does not fade with the steps.


def method_outcomes(
    scheduler: Any, convention: Convention, counts: list[int]
) -> Iterator[tuple[str, Outcome]]:
    """Each of those that the scheduler has, and its verdict."""
    for name in ("init_noise_sigma", "add_noise", "scale_noise", "get_velocity"):
        try:
            outcome = _outcome(scheduler, name, convention, counts)
        except Exception as error:
            diagnosis = f"it raises {error.__cause__ or error!r}"
            outcome = Outcome("fail", f"When called, {diagnosis}.", "coefficients", diagnosis)
        if outcome is not None:
            yield name, outcome


def _outcome(
    scheduler: Any, name: str, convention: Convention, counts: list[int]
) -> Outcome | None:
    if name not in dir(scheduler):
        return None
    grids = {count: prepared(scheduler, convention, count) for count in counts}
    if name == "init_noise_sigma":
        return None if convention.inverts else _start(grids, convention)
    if not hasattr(grids[counts[-1]], "sigmas"):
        return _at_every_index(copy.deepcopy(scheduler), name, convention)
    # A class with `sigmas` knows only its grid, and is not one for training, unless on v.
    if name == "get_velocity" and convention.prediction != "v_prediction":
        return None
    return _on_grids(grids, name, convention)


def _start(grids: dict[int, Any], convention: Convention) -> Outcome:
    """Pipelines start from unit noise times `init_noise_sigma`."""
    for count, own in grids.items():
        found, scale = float(own.init_noise_sigma), input_scale(own, convention)
        alpha, sigma = convention.alpha_and_sigma(float(own.timesteps[0]))
        # The std of the noise alone, and with data of unit variance.
        least, most = sigma, max(1, np.hypot(alpha, sigma))
        if not (1 - _START_ALLOWANCE) * least <= found * scale <= (1 + _START_ALLOWANCE) * most:
            fault = Fault(
                "start",
                count,
                f"pipelines start from noise of std {found:.4g}, but the first timestep needs "
                f"{most / scale:.4g}",
            )
            return Outcome.of(fault)
    return Outcome("pass", "It is the std of the first timestep's noise.")


def _at_every_index(scheduler: Any, name: str, convention: Convention) -> Outcome:
    torch = library("torch")

    def method(*arrays: np.ndarray) -> Any:
        return getattr(scheduler, name)(*map(torch.tensor, arrays))

    returns: Any = "velocity" if name == "get_velocity" else "xt"
    report = formula(method, convention.schedule, given=("x0", "noise"), returns=returns)
    return Outcome(report.verdict, report.message, report.cause, report.diagnosis)


def _on_grids(grids: dict[int, Any], name: str, convention: Convention) -> Outcome:
    for count, own in grids.items():
        unscaled = keeps_unscaled_states(own, convention)
        nearby = convention.rounding(own.timesteps) * np.array([-1, 0, 1])
        # A pipeline starts from a noised image only at a whole step, not at a stage of one.
        for timestep in own.timesteps[:: own.order]:
            found = _factors(copy.copy(own), name, timestep)
            alpha, sigma = convention.alpha_and_sigma(float(timestep) + nearby)
            if name == "get_velocity":
                right = np.stack([-sigma, alpha]) / np.hypot(alpha, sigma)
            else:
                right = np.stack([alpha, sigma]) / (alpha if unscaled else 1)
            slack = _SLACK * np.abs(right[:, 1]) + 1e-6
            if not ((found >= right.min(1) - slack) & (found <= right.max(1) + slack)).all():
                fault = Fault(
                    "coefficients",
                    count,
                    f"at timestep {float(timestep):g} it gives {found[0]:.5g}·x₀ + "
                    f"{found[1]:.5g}·ε, where {right[0, 1]:.5g}·x₀ + {right[1, 1]:.5g}·ε is right",
                )
                return Outcome.of(fault)
    return Outcome("pass", "It is right at each timestep of the sampling loop.")


def _factors(scheduler: Any, name: str, timestep: Any) -> np.ndarray:
    """The method's factors on x₀ and on ε."""
    x0, noise = library("torch").eye(2).reshape(2, 1, 2, 1, 1)
    if name == "scale_noise":
        return scheduler.scale_noise(x0, timestep[None], noise).numpy().ravel()
    return getattr(scheduler, name)(x0, noise, timestep[None]).numpy().ravel()
