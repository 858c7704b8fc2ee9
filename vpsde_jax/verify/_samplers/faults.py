"""Whether a sampler's traces show a mistake, and which."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._sampler_runs.clock import Clock
from ..._sampler_runs.runner import Refusal, Run, Runner
from ..._sampler_runs.trace import Trace
from ..._sampler_runs.tracer import Tracer
from ..._sampler_runs.watched_model import Reading
from .._report import Cause

FEW_STATES = 40  # With more, steps are so short that a general solver may look exact.
_AN_INDEX = 0.015  # More than α or σ changes, relatively, from one entry to the next.
_MOSTLY_NOISE = 3  # In σ/α.
_CLEAN = 1e-3  # A result may keep this share of the last call's noise.


class Fault(NamedTuple):
    cause: Cause
    diagnosis: str
    row: int | None = None  # Of the trace.


def misuse(run: Run, runner: Runner, count: int) -> Fault | None:
    """What the times alone show, whatever the method."""
    clock, times = runner.clock, run.times
    if not times.size:
        if run.gave_mixture:
            return None
        return Fault(
            "model calls",
            "the sampler never calls the model that it is given, so its result cannot follow the "
            "data. Call model.noise, x0, velocity, score or denoise",
        )
    if run.complaint is not None:
        hint = ""
        if clock.entries is None and np.nanmax(times, initial=0) > 10 * clock.t_max:
            hint = ". That looks like an index for a time: pass t = (k + 1)/N"
        elif clock.entries is not None and np.isclose(times.max(), 1 + 1 / clock.entries, 0, 1e-9):
            hint = ". The index is off by one: it counts from 0"
        return Fault("model calls", run.complaint + hint)
    reaches = max(runner.t_start, runner.t_end) * (clock.entries or 0)
    if reaches > 3 and clock.were_not_indices(times):
        return Fault(
            "model calls",
            "the model is given a time for an index: every call names a value of at most 1, but "
            f"on a table it takes {clock.range_in_words()}. For a time, use "
            "model.mixture.predict_score(model.schedule, x, t)",
        )
    span = runner.t_end - runner.t_start
    if (times[-1] - times[0]) / span < -0.25:
        return Fault(
            "time",
            f"time reversed: call 1 names {clock.describe(times[0])} and call {len(times)} names "
            f"{clock.describe(times[-1])}, but the states go from {clock.describe(runner.t_start)} "
            f"to {clock.describe(runner.t_end)}. Time 0 is the data",
        )
    if not runner.inverts and _starts_far_from_noise(times[0], runner, count):
        return Fault(
            "start",
            f"call 1 names {clock.describe(times[0])}, where there is more signal than noise, but "
            f"sampling starts at {clock.describe(runner.t_start)}. The model may be given the "
            "loop's counter, or the timesteps may not be respaced. If it is meant, pass t_start",
        )
    if runner.inverts and count >= 10 and _far_below(times.max(), runner.t_end, 0.25, clock):
        return Fault(
            "time",
            f"the last call names {clock.describe(times[-1])}, but the inversion ends at "
            f"{clock.describe(runner.t_end)}, as if the model were given the loop's counter",
        )
    return None


def _far_below(t: float, goal: float, share: float, clock: Clock) -> bool:
    """Both in time and in noise, since a grid may be even in either."""
    return bool(t < share * goal and clock.level(t) < min(1, clock.level(goal) / 2))


def _starts_far_from_noise(first: float, runner: Runner, count: int) -> bool:
    clock, entries = runner.clock, runner.clock.entries
    # Leading spacing starts lowest: at index 666 of 1000 for 334 steps.
    leading = (count - 1) * (entries // count) / entries if entries else 1 - 1 / count
    return runner.t_start == clock.t_max and _far_below(first, clock.t_max, 0.9 * leading, clock)


def is_exponential(trace: Trace) -> bool:
    """Whether a trace has a mark of a method that is meant to be exact on a point.

    Each mark is a coincidence that a general solver does not meet over long steps.
    """
    calls = trace.is_call
    few = calls.sum() <= FEW_STATES
    if not trace.readable or not trace.descends.any() or (few and not trace.long_steps.any()):
        return False
    if trace.fit == "exact" or (few and trace.fit == "rounded"):
        return True
    known_step = trace.churns or (trace.stochastic and trace.like_ddpm[trace.descends].all())
    if known_step and not trace.signal_off()[calls].any():
        return True
    if not few:
        return False
    if trace.stochastic and trace.descends.sum() > 2:
        if trace.like_ddpm[trace.descends].all() or trace.like_ddim[trace.descends].all():
            return True
    elif trace.is_one_call_behind:
        return True
    if not trace.stochastic and calls.sum() > 3 and not trace.noise_off()[calls].any():
        return True
    if _nearly_exact(trace):
        return True
    signal, noise = trace.from_an_exact_state
    right = np.abs(signal - trace.alpha) <= trace.signal_slack
    right &= np.abs(noise - trace.sigma) <= trace.noise_slack
    if not trace.stochastic and (right & trace.long_steps).sum() >= 2:
        return True
    # Where α is constant, any amount of noise is the marginal of some time.
    rows = np.flatnonzero(calls).tolist()
    marginals = (trace.times_of(row, signal[row], noise[row]) for row in rows)
    return trace.clock.signal_decays and calls.sum() > 2 and all(marginals)


def _nearly_exact(trace: Trace) -> bool:
    """Whether it crosses a whole table in four steps, and is off by no more than an index or so."""
    calls = trace.is_call
    if trace.clock.entries is None or calls.sum() != 4 or trace.level[0] < _MOSTLY_NOISE:
        return False
    off = trace.signal_off(_AN_INDEX * trace.alpha) | trace.noise_off(_AN_INDEX * trace.sigma)
    return not off[calls].any()


def inexactness(trace: Trace, runner: Runner) -> Fault | None:
    """The first fault in the trace of a method that should be exact."""
    if trace.fit != "inexact":
        return _wrong_end(trace, runner)
    row, clock = trace.first_wrong, trace.clock
    assert row is not None
    if not np.isfinite(trace.signal[row] + trace.noise[row]):
        return Fault("non-finite", f"{_call(trace, row)}, and its state is NaN or infinite", row)
    if row == 1 and trace.fresh[1] < 0.01 * trace.noise[1]:
        if abs(trace.kept[1] - 1) < 1e-3:
            given = clock.describe(trace.time[0])
            return Fault("start", f"{_call(trace, 1)}, but its state is at {given}, the start", 1)
        scaled = f"x is already the marginal at the start, but is scaled by {trace.kept[1]:.4g}"
        return Fault("start", f"{describe_call(trace, 1)}: {scaled}", 1)
    if trace.stochastic and not trace.signal_off()[row]:
        needed = trace.sigma[row] ** 2 - (trace.kept[row] * trace.sigma[row - 1]) ** 2
        why = f"adds noise of {trace.fresh[row]:.3g}, where {np.sqrt(max(needed, 0)):.3g} is right"
        if needed < -trace.noise_slack[row] * trace.sigma[row]:
            why = "keeps too much of the old noise, as a wrong direction or a reused draw would"
        diagnosis = f"wrong variance: {describe_call(trace, row)}. The step before it {why}"
        return Fault("variance", diagnosis, row)
    if trace.times_of(row, trace.signal[row], trace.noise[row]):
        return Fault("time", f"wrong stride or spacing: {describe_call(trace, row)}", row)
    return Fault("step", f"wrong coefficients: {describe_call(trace, row)}", row)


def _wrong_end(trace: Trace, runner: Runner) -> Fault | None:
    clock, row = trace.clock, len(trace.time) - 1
    signal, noise = trace.signal[row], trace.noise[row]
    if not trace.meaningful[row]:
        return None
    if not np.isfinite(signal + noise):
        return Fault("non-finite", "the last step gives NaN or infinity", row)
    more_signal, more_noise = 0.0, _CLEAN * trace.sigma[row - 1]
    if trace.stochastic or trace.rounded or clock.entries is None:
        # The result shows a rounded time that noise hid, or that the start was placed at.
        named, half = trace.time[row - 1], clock.rounding(trace.run.times)
        more_signal = 1 - clock.alpha(named + half) / max(clock.alpha(named), 1e-100)
        more_noise += min(clock.level(named + half) - clock.level(named), clock.sigma(named))
    if runner.t_end > 0:
        right = not (trace.signal_off(more_signal) | trace.noise_off(more_noise))[row]
    else:
        last, slack = clock.nearly_clean, trace.signal_slack[row] + more_signal
        most = clock.sigma(last) * (1.01 + trace.sampling) + trace.rounding[row] + more_noise
        right = noise <= most and clock.alpha(last) - slack <= signal <= clock.alphas[0] + slack
        at_first_entry = clock.entries is not None and trace.time[row - 1] <= last
        right &= not (at_first_entry and trace.fresh[row] > clock.sigma(last) / 2)
    if right:
        return None
    found = (
        f"the result has signal {signal:.5g} and noise {noise:.3g}, where "
        f"{clock.describe(runner.t_end)} has {trace.alpha[row]:.5g} and {trace.sigma[row]:.3g}"
    )
    found = f"after the last call, at {clock.describe(trace.time[row - 1])}, {found}"
    on_time = abs(signal - trace.alpha[row]) <= trace.signal_slack[row]
    if on_time and trace.fresh[row] > noise / 2 and noise > trace.sigma[row]:
        return Fault("end", f"noise is added after the last step: {found}", row)
    if (time := _time_of_state(trace, row)) is not None and time > runner.t_end:
        where = f"it stops early, at {clock.describe(time)}, as if a last step were skipped"
        return Fault("end", f"{where}: {found}", row)
    return Fault("end", f"the last step is wrong: {found}", row)


def shared_noise(trace: Trace, exponential: bool) -> Fault | None:
    """A fault in the first noise that the sampler draws."""
    if not trace.stochastic or not trace.draws or not trace.finite:
        return None
    row = int(np.argmax(trace.fresh[1:] > 1e-3 * trace.noise[1:])) + 1
    if trace.fresh[row] < 10 * trace.rounding[row]:
        return None
    draw, where = trace.draws[0], f"in the step before {_call(trace, row, 'which names')},"
    # Each of these is so far from 0 that no false alarm needs to be counted.
    if np.mean(draw.mean(axis=0) ** 2) > 0.1:
        return Fault("noise", f"{where} the noise has a mean, or all paths share it", row)
    columns = draw[:, :16]
    if np.abs(columns.T @ columns / len(draw) - np.eye(columns.shape[1])).max() > max(
        0.2, 2 * trace.sampling * np.sqrt(draw.shape[1])
    ):
        return Fault("noise", f"{where} the coordinates share their noise, or some get none", row)
    # A general solver converges with any noise of the right variance.
    if exponential and abs(np.mean(draw**4) - 3) > 0.5 + 5 * trace.sampling:
        return Fault("noise", f"{where} the noise is not Gaussian", row)
    return None


def describe_call(trace: Trace, row: int) -> str:
    """The time that a call names, and where its state is."""
    sizes = (
        f"signal {trace.signal[row]:.5g} and noise {trace.noise[row]:.5g}, for "
        f"α = {trace.alpha[row]:.5g} and σ = {trace.sigma[row]:.5g}"
    )
    if (time := _time_of_state(trace, row)) is None:
        return f"{_call(trace, row)}, but its state is the marginal of no time, with {sizes}"
    return f"{_call(trace, row)}, but its state is at {trace.clock.describe(time)}, with {sizes}"


def _call(trace: Trace, row: int, verb: str = "names") -> str:
    comma = "" if verb == "names" else ","
    return f"call {trace.call[row]:.0f}{comma} {verb} {trace.clock.describe(trace.named[row])}"


def _time_of_state(trace: Trace, row: int) -> float | None:
    span = trace.times_of(row, trace.signal[row], trace.noise[row])
    if span is None or trace.stochastic:
        return span and sum(span) / 2
    return float(trace.clock.time_at_level(trace.noise[row] / max(trace.signal[row], 1e-100)))


def misread_time(tracer: Tracer, count: int, end_too: bool = False) -> Fault | None:
    """The mistake, if the sampler is exact once the model reads its times another way."""
    for mistake, reading in _time_readings(tracer.runner.clock):
        trace = _exact_if(tracer, count, reading)
        if trace is not None and not (end_too and _wrong_end(trace, tracer.runner)):
            named = tracer.at(count)
            rows = range(1, min(len(named.time), len(trace.time)) - 1)
            row = next((i for i in rows if abs(named.named[i] - trace.time[i]) > 1e-9), None)
            if row is not None:
                true = trace.clock.describe(trace.time[row])
                return Fault("time", f"{mistake}: {_call(named, row)} for a state at {true}", row)
    return None


def misread_output(tracer: Tracer, count: int) -> str | None:
    """The mistake, if the sampler is exact once the model returns something else."""
    names = {"noise": "ε", "x0": "x₀", "velocity": "v", "score": "the score"}
    if _exact_if(tracer, count, Reading()):
        return None
    if _exact_if(tracer, count, Reading(sign=-1)):
        return "the prediction is used with the wrong sign"
    for quantity, name in names.items():
        if _exact_if(tracer, count, Reading(quantity=quantity)):  # type: ignore[arg-type]
            return f"wrong prediction type: the model's output is used as if it were {name}"
    return None


def _exact_if(tracer: Tracer, count: int, reading: Reading) -> Trace | None:
    try:
        trace = tracer.read_as(count, reading)
    except Refusal:
        return None
    exact = trace.readable and trace.fit == "exact" and trace.descends.sum() >= 2
    return trace if exact and is_exponential(trace) else None


def _time_readings(clock: Clock) -> Iterator[tuple[str, Reading]]:
    if clock.entries is not None:
        one = 1 / clock.entries
        low, high = "off by one, the model is told k - 1", "off by one, the model is told k + 1"
        yield low, Reading(lambda t, _: np.minimum(t + one, 1))
        yield high, Reading(lambda t, _: t - one)
        # The same, with the index clamped to the table.
        yield low, Reading(lambda t, _: np.where(t < 1.5 * one, t, np.minimum(t + one, 1))[()])
        yield high, Reading(lambda t, _: np.where(t > 1 - one / 2, t, t - one)[()])
    yield "the model is told the time of the next step", Reading(lambda _, before: before)
