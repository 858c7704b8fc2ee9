"""Judge a formula, such as `add_noise`, by calling it on known inputs, with no sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.formatting import Row
from ..._core.inputs import first_index, on_host
from ..._schedules.base import Schedule, as_schedule
from .._report import Report, run_settings
from .diagnosis import diagnose, rounded_betas
from .levels import levels_at
from .probe import Defect, LinearFunction, Probe, as_shape, of_time_alone, place_of, probed_times
from .quantities import NOISING, Coefficients, Formula, Given, Reference, Returned, as_formula

AddNoise = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]

_ROWS = 6  # Times shown across the range, besides the worst and the first that are wrong.


@on_host
def noising(
    add_noise: AddNoise, schedule: Schedule, *, shape: Sequence[int] | None = None
) -> Report:
    """Check that `add_noise(x0, noise, t)` is α(t)·x0 + σ(t)·noise, to float32 rounding.

    Nothing is sampled. For a table, t holds integer indices, and all are tried. Otherwise it holds
    float32 times from 0 to `t_max`, both included. Any at which σ is infinite are left out.

    Args:
        add_noise: Takes NumPy arrays of shapes `(B, *shape)`, `(B, *shape)` and `(B,)`, and must
            leave them unchanged. It returns an array or tensor shaped like the first.
        schedule: The process that it should follow.
        shape: One example's shape, for which the verdict holds. By default it is the first of a
            vector, an image, a sequence and a video that the function maps to itself.

    Returns:
        A `Report` that passes or fails. Its `diagnosis` names the mistake, if it is a known one.

    Raises:
        ValueError: If the function maps none of the shapes tried to itself.
    """
    return formula(add_noise, schedule, given=("x0", "noise"), returns="xt", shape=shape)


@on_host
def formula(
    fn: Callable[..., Any],
    schedule: Schedule,
    *,
    given: Sequence[Given],
    returns: Returned,
    shape: Sequence[int] | None = None,
) -> Report:
    """Check that `fn(*given, t)` is the quantity `returns`, to float32 rounding.

    The times are as for `noising`. Any at which the formula is infinite or undefined are left out.

    Args:
        fn: Takes a NumPy array of shape `(B, *shape)` for each name in `given`, then t of shape
            `(B,)`. It returns an array or tensor of shape `(B, *shape)`, or of shape `(B,)` if
            `given` is empty.
        schedule: The process that it should follow.
        given: The arguments before t, in order: one or two of "x0", "noise", "xt", "velocity" and
            "score". It is `()` for a function of t alone.
        returns: Another of those, or a table's "posterior_mean" from index k to k - 1. For a
            function of t alone, it is "snr" or a table's "posterior_variance".
        shape: One example's shape, for which the verdict holds. By default it is the first of a
            vector, an image, a sequence and a video that the function maps to itself.

    Returns:
        A `Report` that passes or fails. Its `diagnosis` names the mistake, if it is a known one.

    Raises:
        ValueError: If `given` does not determine `returns`, or the function maps none of the shapes
            tried to itself.
    """
    claim, schedule = as_formula(given, returns), as_schedule(schedule)
    if returns.startswith("posterior") and schedule.entries is None:
        raise ValueError(
            f"{returns} is that of a table's step from index k to k - 1, and {schedule} is not a "
            "table. Pass Discrete(betas), or ddpm.discretize(schedule, steps)."
        )
    if not given and shape is not None:
        raise ValueError(f"With given=(), fn(t) takes no examples. Leave out shape={shape}.")
    shape = None if shape is None else as_shape(shape)
    times, labels = probed_times(schedule)
    with np.errstate(all="ignore"):
        true = claim.reference(levels_at(schedule, times))
        probed, left_out = np.flatnonzero(true.defined), labels[~true.defined]
        if not probed.size:
            raise ValueError(
                f"On {schedule}, there is no time at which given={claim.given} determines a finite "
                f'{returns}. Give two arrays that are not multiples of each other, such as "xt" '
                'and "noise".'
            )
        true, labels = true.take(probed), labels[probed]
        if not given:
            fn, shape = of_time_alone(fn, labels), ()
        probe = Probe(LinearFunction(fn, claim.given or ("1",), labels, true), shape)
        rows, defect = [], None
        try:
            observed = probe.coefficients()
            rows = _rows(observed, true, claim, labels)
            if (mistake := rounded_betas(observed, claim, schedule)) is not None:
                defect = Defect("coefficients", mistake)
            elif true.misfit(observed).max() > 1:
                mistake = diagnose(observed, claim, schedule, times, probed)
                defect = _wrong_coefficients(observed, true, claim, labels, mistake)
        except Defect as raised:
            defect = raised

    settings = run_settings(
        schedule=repr(schedule),
        **({} if claim == NOISING else claim._asdict()),
        shape=probe.shape if given else None,
        times_probed=len(probed),
        times_left_out=len(left_out) or None,
    )
    if defect is None:
        advice = " If yours have another shape, pass it as shape=." if shape is None else ""
        extent = f"at all {len(probed):,} times probed, to float32 rounding"
        message = f"{_in_words(claim, probe.shape)} {extent}.{advice}{_on_left_out(left_out)}"
        return Report("pass", message, rows, settings)
    examples = f" The examples have shape {probe.shape}." if given else ""
    message = f"{defect.diagnosis}.{defect.detail}{examples}{_on_left_out(left_out)}"
    return Report("fail", message, rows, settings, cause=defect.cause, diagnosis=defect.diagnosis)


def _wrong_coefficients(
    observed: Coefficients, true: Reference, claim: Formula, labels: np.ndarray, mistake: str | None
) -> Defect:
    if not (finite := np.isfinite(observed).all(axis=0)).all():
        symptom = f"the result is NaN or infinite at {place_of(labels[first_index(~finite)])}"
        return Defect("non-finite", f"{mistake}; and {symptom}" if mistake else symptom)
    misfit = true.misfit(observed).max(axis=0)
    where, values = f"worst at {place_of(labels[misfit.argmax()])}", ""
    if not claim.given:
        pairs = (
            f"{observed[0, i]:.6g} for {true.exact[0, i]:.6g} at {place_of(labels[i])}"
            for i in _first_wrong(misfit)
        )
        values = f" It gives {', and '.join(pairs)}."
    if mistake is None:
        return Defect("coefficients", f"no known mistake fits, and it is {where}", values)
    return Defect("coefficients", mistake, f" It is {where}.{values}")


def _first_wrong(misfit: np.ndarray) -> np.ndarray:
    """Two times, since a table's first entry is often a special case."""
    return np.flatnonzero(misfit > 1)[:2]


def _in_words(claim: Formula, shape: tuple[int, ...] | None) -> str:
    if not claim.given:
        return f"fn(t) is the {claim.returns}"
    gives = f"fn gives {claim.returns} from {' and '.join(claim.given)}"
    words = "add_noise is α·x0 + σ·noise" if claim == NOISING else gives
    return f"{words} on examples of shape {shape},"


def _on_left_out(labels: np.ndarray) -> str:
    if not labels.size:
        return ""
    which = f"{place_of(labels[0])} is"
    if len(labels) > 1:
        first, last = place_of(labels[0]), place_of(labels[-1])
        which = f"{len(labels):,} times, the first {first} and the last {last}, are"
    return f" Where the formula is infinite or undefined, to float32 rounding, {which} left out."


def _rows(observed: Coefficients, true: Reference, claim: Formula, labels: np.ndarray) -> list[Row]:
    """The true and the observed coefficients, at a few times."""
    misfit = true.misfit(observed).max(axis=0)
    shown = np.union1d(np.linspace(0, len(labels) - 1, _ROWS).round().astype(int), misfit.argmax())
    if claim == NOISING:
        columns = [("alpha", "x0_factor"), ("sigma", "noise_factor")]
    elif claim.given:
        columns = [(f"{name}_exact", f"{name}_factor") for name in claim.given]
    else:
        columns, shown = [(claim.returns, "observed")], np.union1d(shown, _first_wrong(misfit))
    rows = []
    for i in shown:
        row = {"t": labels[i].item()}
        for array, (exact, found) in enumerate(columns):
            row |= {exact: true.exact[array, i], found: observed[array, i]}
        rows.append(row)
    return rows
