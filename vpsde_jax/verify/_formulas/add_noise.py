"""Judge an `add_noise` function by calling it on known inputs, with no sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.formatting import Row
from ..._core.inputs import first_index
from ..._schedules.base import Schedule, as_schedule
from .._report import Report, run_settings
from .calls import Fault
from .linear_function import LinearFunction
from .mistakes import diagnose, rounded_betas
from .probe import Probe, as_shape, probed_times
from .reference import Coefficients, Reference

AddNoise = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]

_ROWS = 6  # Times shown across the range, besides the worst.


def noising(
    add_noise: AddNoise, schedule: Schedule, *, shape: Sequence[int] | None = None
) -> Report:
    """Check that `add_noise(x0, noise, t)` is α(t)·x0 + σ(t)·noise, to float32 rounding.

    It is called with NumPy arrays of shapes (B, *shape), (B, *shape) and (B,), and must leave them
    unchanged. For a `Discrete`, t holds integer indices, and all are tried. Otherwise it holds
    float32 times from 0 to `t_max`, both included.

    `shape` is one example's. By default it is the first of a vector, an image, a sequence and a
    video that `add_noise` maps to itself. The verdict holds for that shape.
    """
    shape = None if shape is None else as_shape(shape)
    times, labels = probed_times(as_schedule(schedule))
    linear = LinearFunction(add_noise, ("x0", "noise"), labels)
    true = Reference.at(schedule, times)
    probe = Probe(linear, true, shape)
    rows: list[Row] = []
    with np.errstate(all="ignore"):
        try:
            observed = probe.coefficients()
        except Fault as raised:
            fault: Fault | None = raised
        else:
            rows = _rows(observed, true, labels)
            fault = _wrong_coefficients(observed, true, schedule, times, linear.place)

    settings = run_settings(schedule=repr(schedule), shape=probe.shape, times_probed=len(times))
    if fault is not None:
        message = f"{fault.diagnosis}.{fault.detail} The examples have shape {probe.shape}."
        return Report("fail", message, rows, settings, cause=fault.cause, diagnosis=fault.diagnosis)
    message = (
        f"add_noise is α·x0 + σ·noise on examples of shape {probe.shape}, at all {len(times):,} "
        "times probed, to float32 rounding."
    )
    if shape is None:
        message += " If yours have another shape, pass it as shape=."
    return Report("pass", message, rows, settings)


def _wrong_coefficients(
    observed: Coefficients,
    true: Reference,
    schedule: Schedule,
    times: np.ndarray,
    place: Callable[[int], str],
) -> Fault | None:
    if not (finite := np.isfinite(observed).all(axis=0)).all():
        symptom = f"the result is NaN or infinite at {place(first_index(~finite)[0])}"
        mistake = diagnose(observed, schedule, times)
        return Fault("non-finite", f"{mistake}; and {symptom}" if mistake else symptom)
    if (mistake := rounded_betas(observed, schedule)) is not None:
        return Fault("coefficients", mistake)
    misfit = true.misfit(observed).max(axis=0)
    if misfit.max() <= 1:
        return None
    where = f"worst at {place(int(misfit.argmax()))}"
    if (mistake := diagnose(observed, schedule, times)) is None:
        return Fault("coefficients", f"no known mistake fits, and it is {where}")
    return Fault("coefficients", mistake, f" It is {where}.")


def _rows(observed: Coefficients, true: Reference, labels: np.ndarray) -> list[Row]:
    worst = true.misfit(observed).max(axis=0).argmax()
    shown = np.union1d(np.linspace(0, len(labels) - 1, _ROWS).round().astype(int), [worst])
    return [
        {
            "t": labels[i].item(),
            "alpha": true.exact[0, i],
            "x0_factor": observed[0, i],
            "sigma": true.exact[1, i],
            "noise_factor": observed[1, i],
        }
        for i in shown
    ]
