"""The first question: at each count, is the sampler where it says that it is?"""

from typing import NamedTuple

import numpy as np

from ..._core.inputs import first_index
from ..._sampler_runs.evidence import Evidence
from ..._sampler_runs.trace import Trace
from .faults import (
    FEW_STATES,
    Fault,
    inexactness,
    is_exponential,
    misread_output,
    misread_time,
    misuse,
    shared_noise,
)
from .outcome import Outcome, failure

# Steps so long that no general solver looks exact. One divides 1000, and one does not.
_TELLING_COUNTS = (4, 7)
_MANY_STEPS = 20  # With fewer, even a right general solver may blow up.


class Consistency(NamedTuple):
    exponential: bool  # Whether the method is meant to be exact on a point.
    failure: Outcome | None = None
    failing_count: int | None = None
    row: int | None = None  # Of that count's trace.


def consistency(evidence: Evidence) -> Consistency:
    runner, tracer = evidence.runner, evidence.tracer
    first = evidence.first_count
    fault = misuse(evidence.first_run, runner, first)
    if fault is not None and fault.cause == "model calls":
        return Consistency(False, failure(fault.cause, first, fault.diagnosis), first)
    if tracer is not None and evidence.stochastic:
        tracer.enlarge_point(first)
    telling = _telling_traces(evidence)
    exponential = any(map(is_exponential, telling.values()))
    exact = any(trace.fit == "exact" for trace in telling.values())
    misread = None if exact else _misread_time(evidence, telling)

    for count in evidence.judged:
        trace = evidence.trace(count)
        fault = _fault_at(evidence, count, trace, exponential or misread is not None)
        # An index that is off by one can pass for rounding, where it moves the states little.
        if (
            fault is None
            and trace is not None
            and trace.fit == "rounded"
            and trace.resolves_timesteps
        ):
            fault = misread
        if fault is None:
            continue
        if trace is not None and fault.cause not in ("model calls", "noise"):
            fault = _by_name(evidence, count, fault, misread)
        cost = "" if fault.cause in ("model calls", "start") else _cost(evidence, count)
        outcome = failure(fault.cause, count, fault.diagnosis, cost)
        return Consistency(exponential, outcome, count, fault.row)
    return Consistency(exponential)


def _cost(evidence: Evidence, count: int) -> str:
    found = evidence.finite_measurement(count)
    if found is None:
        return ""
    if evidence.stochastic:
        return f"On the mixture, a moment of its result is then off by {found.error:.2g}σ."
    return f"On the mixture, it then ends {found.error:.2g}σ from the exact flow."


def output_mistake(evidence: Evidence) -> str | None:
    """A mistake in what the sampler takes the model's output for."""
    telling = _telling_traces(evidence)
    if evidence.tracer is None or not telling or any(t.fit == "exact" for t in telling.values()):
        return None
    return misread_output(evidence.tracer, max(telling))


def _telling_traces(evidence: Evidence) -> dict[int, Trace]:
    """The traces that show what kind of method this is."""
    own = [] if evidence.ignores_steps else evidence.runner.counts.within_table(_TELLING_COUNTS)
    counts = sorted({*own, *evidence.judged})
    traces = {
        count: trace
        for count in counts
        if (count <= FEW_STATES // 3 or count == evidence.judged[0])
        and (trace := evidence.trace(count)) is not None
    }
    short = {count: trace for count, trace in traces.items() if trace.is_call.sum() <= FEW_STATES}
    return short or traces


def _misread_time(evidence: Evidence, telling: dict[int, Trace]) -> Fault | None:
    if evidence.tracer is None or not telling:
        return None
    return misread_time(evidence.tracer, min(telling, key=lambda count: abs(count - 7)))


def _fault_at(
    evidence: Evidence, count: int, trace: Trace | None, exponential: bool
) -> Fault | None:
    runner = evidence.runner
    if trace is not None:
        fault = misuse(trace.run, runner, count) or shared_noise(trace, exponential)
        if fault is None and exponential:
            fault = inexactness(trace, runner)
        if fault is not None:
            return fault
    if (found := evidence.measurement(count)) is None:
        return None
    if (fault := misuse(found.run, runner, count)) is not None:
        return fault
    broken = ~np.isfinite(found.run.ends)
    excused = not exponential and not runner.counts.chosen_by_caller and count < _MANY_STEPS
    if broken.any() and not (excused and count != evidence.judged[-1]):
        return Fault("non-finite", f"the result is NaN or infinite at {list(first_index(broken))}")
    return None


def _by_name(evidence: Evidence, count: int, fault: Fault, misread: Fault | None) -> Fault:
    """The fault as a known mistake, if it is one."""
    assert evidence.tracer is not None
    if fault.diagnosis.startswith("time reversed"):
        return fault
    if evidence.tracer.at(count).fit == "exact":
        wrong_end = fault.cause == "end"
        return (wrong_end and misread_time(evidence.tracer, count, end_too=True)) or fault
    if (named := misread_time(evidence.tracer, count) or misread) is not None:
        return named
    if (mistake := output_mistake(evidence)) is not None:
        return Fault("prediction", f"{mistake}; {fault.diagnosis.split(': ', 1)[-1]}", fault.row)
    return fault
