"""The verdict on a sampler. A pass needs a reason, and converging is not one."""

import numpy as np

from . import faults, limit, repairs
from .convergence import convergence
from .evidence import DEFAULT_PATHS, Evidence
from .likeness import nearest_reference
from .limit import ORDER_SLACK, SECOND_ORDER
from .method import Method
from .order import judged_order, short_of, skipped_last_step
from .outcome import Fault, Outcome


def judge(evidence: Evidence, claimed: float | None, like: bool) -> Outcome:
    """`claimed` is an order. `like` says that the sampler equals the one that it should be like."""
    vouched = "The sampler has the order that it claims." if claimed else None
    vouched = "The sampler is a method of its own." if like else vouched
    with np.errstate(all="ignore"):
        ask = _from_tables if evidence.has_table else _from_results
        found = faults.in_the_calls(evidence) or ask(evidence, claimed, vouched)
    outcome = found if isinstance(found, Outcome) else Outcome.of(found)
    if like and outcome.verdict == "pass":
        return outcome._replace(message=f"{outcome.message} It equals `like`.")
    return outcome


def _from_tables(evidence: Evidence, claimed: float | None, vouched: str | None) -> Outcome | Fault:
    method = Method(evidence)
    if fault := method.fault():
        return fault
    converges = convergence(evidence, method)
    if converges.verdict == "inconclusive" and evidence.ignores_steps and vouched and method.reason:
        converges = Outcome("pass", "It ignores `steps`, so its limit is not shown.")
    if converges.verdict != "pass":
        return converges
    if isinstance(order := judged_order(method, claimed), Fault):
        return order

    reason = method.reason
    if method.exact:
        nearest = nearest_reference(evidence, method.points[len(method.points) // 2])
        reason = f"{reason} It is {nearest[0]}." if nearest and nearest[1] else reason
    elif reason is None and order >= SECOND_ORDER:
        if fault := skipped_last_step(evidence):
            return fault
        reason = "The sampler is a general solver of high order."
    if reason := reason or vouched:
        return _passed(reason, order, claimed, converges)

    point = method.long_steps
    if fault := repairs.likely_mistake(point, evidence.finest_table(), evidence.critical):
        return fault._replace(advice=repairs.IF_MEANT)
    nearest = nearest_reference(evidence, point)
    reference = f"The nearest reference is {nearest[0]}" if nearest else "No reference is near it"
    return Outcome(
        "inconclusive",
        "It converges with order 1, as most mistakes do, but is neither exact on a point nor "
        f"Euler's method. With {point.table.count} steps, {point.describe(point.first_wrong)}. "
        f"{reference}. {repairs.IF_MEANT}",
        order=order,
    )


def _from_results(
    evidence: Evidence, claimed: float | None, vouched: str | None
) -> Outcome | Fault:
    """For a sampler that has no table."""
    if fault := faults.blow_up(evidence, False) or faults.skipped_noise(evidence):
        return fault
    if evidence.stochastic and evidence.paths < DEFAULT_PATHS // 2:
        message = f"Nothing failed, but {evidence.paths:,} paths are too few."
        return Outcome(
            "inconclusive", f"{message} Use {DEFAULT_PATHS:,}.", paths_needed=DEFAULT_PATHS
        )
    if (converges := convergence(evidence, None)).verdict != "pass":
        return converges
    shows_order = not (evidence.stochastic or evidence.ignores_steps)
    order = limit.mixture_order(evidence) if shows_order else np.nan
    if fault := faults.wrong_at_some_counts(evidence) or short_of(
        limit.SHORT_LADDER[-1], order, claimed
    ):
        return fault

    opening = "The sampler has no table of coefficients, so only its results are judged."
    if evidence.ignores_steps:
        return _passed("The sampler chooses its own steps.", order, claimed, converges)
    if all(found.error <= evidence.rounding for found in evidence.measurements.values()):
        return Outcome("pass", f"{opening} It ends on the exact flow at every count.", order=order)
    if vouched or order >= SECOND_ORDER:
        return _passed(opening, order, claimed, converges)
    message = f"{opening} {converges.message} But so do most mistakes. {repairs.IF_MEANT}"
    return Outcome("inconclusive", message, order=order)


def _passed(reason: str, order: float, claimed: float | None, converges: Outcome) -> Outcome:
    if claimed is not None and claimed > 1:
        if not order >= claimed - ORDER_SLACK:
            return Outcome(
                "inconclusive",
                f"Nothing failed, but order {claimed:g} cannot be measured. That needs a sampler "
                "that follows `steps`, with errors above its rounding and its noise.",
            )
        order, rate = claimed, f" It has order {claimed:g}."
    elif order > 2 + ORDER_SLACK:  # Such a slope is often that of a few counts only.
        rate = " It has order 2 or more."
    else:
        rate = f" It has order {max(order, 1):.0f}." if np.isfinite(order) else ""
    return Outcome("pass", f"{reason}{rate} {converges.message}", order=order)
