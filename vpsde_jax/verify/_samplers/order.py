"""The third question: does the sampler have the order that it claims, or that it pays for?"""

import numpy as np

from ..._sampler_runs.accuracy import distances
from ..._sampler_runs.evidence import Evidence
from ..._sampler_runs.runner import Refusal
from ...convergence._orders import Order, estimate_order
from .blending import LEAD_SLACK, Blend, blend, quadrature_order
from .limit import LADDERS
from .outcome import Outcome, failure

_ORDER_SLACK = 0.4
_ASYMPTOTIC = (50, 100, 200)
_SHORT_LADDER = (6, 12, 24)  # For a high order, whose errors soon sink into rounding.
_IF_MEANT = "If that is meant, pass order=1."


def observed_order(evidence: Evidence) -> Order | None:
    """That of a deterministic sampler's distance from the exact flow."""
    if evidence.stochastic or evidence.ignores_steps:
        return None
    counts = evidence.judged
    if not evidence.runner.counts.chosen_by_caller:
        counts = evidence.runner.counts.within_table(_ASYMPTOTIC)
    elif len(counts) == 1:
        counts = sorted(set(LADDERS[0]) & set(evidence.measurements))
    counts = [count for count in counts if evidence.measurement(count) is not None]
    if len(counts) < 2:
        return None
    errors = np.array([evidence.measurements[count].error for count in counts])
    none = np.zeros(len(counts))
    with np.errstate(all="ignore"):
        return estimate_order(np.array(counts), errors, none, evidence.rounding, none > 0)


def order_outcome(evidence: Evidence, exponential: bool, claimed: float | None) -> Outcome | None:
    """None if there is nothing to say."""
    if claimed is not None and claimed <= 1:
        return None
    found = _blend(evidence) if exponential and not evidence.ignores_steps else None
    if found is not None and (fault := _wrong_blend(evidence, *found, claimed)) is not None:
        return fault
    if claimed is None:
        return None
    if found is not None and claimed <= 2:
        return Outcome("pass", f"Its steps have order {claimed:g}.", order=claimed)
    if evidence.stochastic or evidence.ignores_steps:
        return Outcome(
            "inconclusive",
            f"Nothing failed, but order {claimed:g} cannot be measured: that needs a sampler that "
            "follows `steps`, and is deterministic or has order 2 and is exact on a point.",
        )
    return _by_slope(evidence, claimed, found is not None and not _rounds(evidence))


def _rounds(evidence: Evidence) -> bool:
    traces = evidence.tracer.traces.values() if evidence.tracer else ()
    return any(trace.readable and trace.fit == "rounded" for trace in traces)


def _blend(evidence: Evidence) -> tuple[int, Blend] | None:
    # Rounded times blur a short step. Otherwise, the shorter the steps, the nearer the limit.
    count = 100 if _rounds(evidence) else 200
    if evidence.tracer is None or count > evidence.runner.counts.most or 100 in evidence.refusals:
        return None
    try:
        with np.errstate(all="ignore"):
            found = blend(evidence.tracer, count)
    except Refusal:
        return None
    return None if found is None else (count, found)


def _wrong_blend(
    evidence: Evidence, count: int, found: Blend, claimed: float | None
) -> Outcome | None:
    where = f"at call {found.call}, which names {evidence.runner.clock.describe(found.time)}"
    advice = _IF_MEANT if claimed is None else f"It claims order {claimed:g}."
    if found.ratio_inverted:
        mistake = "the ratio of the last step's length to this one's is inverted"
        return failure("order", count, f"wrong second-order term: {where}, {mistake}")
    if abs(found.lead - 0.5) <= LEAD_SLACK:
        return None
    if abs(found.lead) > LEAD_SLACK:
        flipped = abs(found.lead + 0.5) <= LEAD_SLACK
        size = "has its sign flipped" if flipped else f"is {2 * found.lead:.2g} times the right one"
        diagnosis = f"wrong second-order term: {where}, it {size}, so the order is 1"
        # Nobody means a flipped term, so there is no offer to accept it.
        return failure(
            "order", count, diagnosis, "" if flipped and claimed is None else advice, order=1.0
        )
    if claimed is None and found.calls_per_step < 1.5:
        return None
    diagnosis = f"no second-order term: {where}, the step is that of DDIM, so the order is 1"
    if found.calls_per_step >= 1.5:
        diagnosis += f", though the model sees {found.calls_per_step:.2g} states in each step"
    return failure("order", count, diagnosis, advice, order=1.0)


def _by_slope(evidence: Evidence, claimed: float, by_quadrature: bool) -> Outcome:
    reached = Outcome("pass", f"It has order {claimed:g}.", order=claimed)
    least = claimed - _ORDER_SLACK
    tracer = evidence.tracer if by_quadrature else None
    of_steps = 0.0 if tracer is None else quadrature_order(tracer, LADDERS[0])
    if of_steps >= least:
        return reached
    # The finest counts decide, since a small error of low order shows last.
    slope, count, floor = None, 0, 4 * evidence.rounding
    for ladder in (_SHORT_LADDER, *LADDERS):
        found = [evidence.finite_measurement(n) for n in ladder if n <= evidence.runner.counts.most]
        errors = [each.errors for each in found if each is not None]
        if len(errors) < len(ladder):
            continue
        # Differences between counts are free of an error that all share, such as an early end.
        earlier, later = (distances(step).mean() for step in np.diff(errors, axis=0))
        if later < floor:
            # Rounding can only make the slope look lower.
            if slope is None or earlier >= 2**least * later:
                return reached
            break
        slope, count = float(np.log2(earlier / later)), ladder[-1]
    if slope is not None and slope >= least:
        return reached
    if slope is None or count == _SHORT_LADDER[-1] or _rounds(evidence):
        return _unseen(claimed)
    seen = max(slope, of_steps)
    diagnosis = f"it converges, but with order {seen:.2g} and not the {claimed:g} that it claims"
    return failure("order", count, diagnosis, order=seen)


def _unseen(claimed: float) -> Outcome:
    return Outcome(
        "inconclusive",
        f"Nothing failed, but rounding hides whether the order is {claimed:g}. Run the sampler in "
        "float64, and with times that are not rounded.",
    )
