"""Whether a sampler has the order that it claims, or that it pays for in memory or in calls."""

import numpy as np

from . import limit
from .euler import Steps, imbalance
from .evidence import Evidence
from .exactness import OnAPoint
from .limit import ORDER_SLACK, SECOND_ORDER
from .method import Method
from .outcome import Fault
from .repairs import IF_MEANT
from .table import Column, Table

# How near a second-order term of size 1 is read: from two counts, and from one.
_EXTRAPOLATED_SLACK, _TERM_SLACK = 0.03, 0.15
_FEWEST_STEPS = 50  # On a shorter table, no step is short enough to show an order.
_MEMORY = 6  # In calls.


def order_of_tables(method: Method) -> float:
    """The order of the law, or NaN if it cannot be seen."""
    return _with_sampling(method, _order_without_sampling(method))


def _with_sampling(method: Method, order: float) -> float:
    evidence = method.evidence
    if evidence.stochastic and not (method.exact or order < SECOND_ORDER or evidence.ignores_steps):
        return 1.0 + limit.noise_has_order_2(evidence, limit.ladders(evidence)[0])
    return order


def judged_order(method: Method, claimed: float | None) -> float | Fault:
    """The order, or the fault of one that is too low."""
    evidence, order = method.evidence, _order_without_sampling(method)
    if method.remembers if claimed is None else claimed > 1:
        if method.exact and (fault := _inverted_ratio(method.points[-1].table)):
            return fault
        if order < SECOND_ORDER:
            return _no_gain(method, claimed)
    order = _with_sampling(method, order)
    if claimed is not None and claimed > 2 and not evidence.stochastic:
        on_mixture = limit.mixture_order(evidence)
        ends = filter(None, map(evidence.table, limit.SHORT_LADDER[1:5]))
        on_gaussian = limit.order_of([limit.at_the_end(table, evidence) for table in ends])
        # On Gaussian data, some conditions of order 3 hold by themselves.
        misses_one = on_mixture < min(on_gaussian, order, claimed) - 2 * ORDER_SLACK
        order = on_mixture if misses_one else np.fmax(order, on_mixture)
    return short_of(evidence.finest_table().count, order, claimed) or order


def short_of(count: int, order: float, claimed: float | None) -> Fault | None:
    if claimed is None or claimed <= 1 or not order < claimed - ORDER_SLACK:
        return None
    diagnosis = (
        f"it converges, but with order {order:.2g} and not the {claimed:g} that it claims, so a "
        "stage or a corrector is built from the wrong state, slope or coefficient"
    )
    return Fault("order", count, diagnosis, order=order)


def skipped_last_step(evidence: Evidence) -> Fault | None:
    """A general solver's result that stays at the last call's time, which is a step short."""
    clock, size = evidence.runner.clock, evidence.runner.data.typical_std()

    def stays(table: Table) -> bool:
        law = table.law(size**2)
        level = np.sqrt(max((law.std[-1] / law.mean[-1]) ** 2 - size**2, 0))
        return clock.time_at_level(level) > 0.9 * table.times[-2] > 2 * clock.nearly_clean

    tables = list(filter(None, map(evidence.table, limit.ladders(evidence)[0][-2:])))
    if evidence.stochastic or evidence.runner.t_end or not (tables and all(map(stays, tables))):
        return None
    where = clock.describe(tables[-1].times[-2])
    diagnosis = f"it stops early, at {where}, as if a last step were skipped"
    return tables[-1].fault("end", diagnosis, tables[-1].calls)


def _order_without_sampling(method: Method) -> float:
    """That of the law, or for a general solver with noise, that of its mean."""
    evidence, largest, order = method.evidence, method.points[-1].table, np.nan
    if not method.remembers:
        return 1.0
    if evidence.runner.counts.most < _FEWEST_STEPS:
        return np.nan
    # With noise, the stages of a step have no one right blend.
    blends = method.exact and not (evidence.stochastic and largest.stages > 1)
    if blends and (largest.fitted and largest.noisy or evidence.ignores_steps):
        # A fit through noise is too blurred to show an order, but shows the term that gives it.
        return 1.0 + (abs(_second_order_term(largest) - 1) < 0.5 * largest.stages)
    for ladder in [] if evidence.ignores_steps else limit.ladders(evidence):
        order = limit.table_order(evidence, ladder, method.exact)
        if order >= SECOND_ORDER:
            return order
        # One step of order 1 at a singular end of the schedule can hide that of all the others.
        tables = filter(None, map(evidence.table, ladder[-2:] if blends else ()))
        terms = list(map(_second_order_term, tables))
        if len(terms) == 2 and abs(2 * terms[1] - terms[0] - 1) < _EXTRAPOLATED_SLACK:
            return 2.0
        # A table of an inversion has much rounding, since a point is unstable in that direction.
        if evidence.runner.inverts:
            return np.fmax(order, limit.mixture_order(evidence))
        # Churn is capped, so its steps may shorten only at larger counts.
        if not evidence.stochastic or np.isnan(order):
            break
    return order


def _second_order_term(table: Table) -> float:
    """Its size over the right one, in a method that is exact on a point.

    A step blends predictions from several levels of noise. With order 2, their mean is the middle
    of the step, and in DDIM it is the start.
    """
    # The stages of a step cancel, once each is carried on to the end.
    carried = np.cumprod(np.where(table.in_window, table.kept, 1))
    blend, whole = (np.sum(each / carried, where=table.in_window) for each in _moments(table))
    return float(2 * blend / whole)


def _moments(table: Table) -> tuple[Column, Column]:
    """Each step's weights times their distance from its start, and times its length."""
    logs = np.log(np.clip(table.level, 1e-100, 1e100))
    starts = np.roll(logs, 1)
    # Older weights are all but 0, and a fit would only add its errors to them.
    weights = np.triu(table.step_weights, -(_MEMORY if table.fitted else table.calls))
    return np.sum(weights * (logs - starts[:, None]), axis=1), weights.sum(axis=1) * (logs - starts)


def _inverted_ratio(table: Table) -> Fault | None:
    """A two-step method keeps its order with this mistake, since neighbouring steps grow alike."""
    lengths = np.diff(np.log(table.level), prepend=np.nan)
    rows = table.in_window & np.isfinite(lengths + np.roll(lengths, 1)) & (lengths != 0)
    if not rows.any() or table.stages > 1:
        return None
    blend, whole = _moments(table)
    found, mistaken = (2 * blend / whole)[rows], ((np.roll(lengths, 1) / lengths) ** 2)[rows]
    if not np.abs(found - mistaken).mean() < np.abs(mistaken - 1).mean() / 10 - 1e-4:
        return None
    row = int(rows.argmax())
    mistake = "the ratio of the last step's length to this one's is inverted"
    diagnosis = f"wrong second-order term: {table.describe(row)}, and {mistake}"
    return table.fault("order", diagnosis, row)


def _no_gain(method: Method, claimed: float | None) -> Fault:
    """Why the order is 1, from a table with short steps."""
    largest, coarse = method.points[-1].table, method.long_steps
    table = largest if largest.fitted else method.evidence.finest_table()
    advice = "" if claimed else IF_MEANT
    row, size = int(table.in_window.argmax()), _second_order_term(table)
    if not method.exact:
        row, diagnosis = _wrong_stage(OnAPoint(table, method.evidence.critical))
    elif abs(size) <= _TERM_SLACK:
        diagnosis = f"no second-order term: {table.describe(row)}, and the step to it is DDIM's"
    else:
        flipped = abs(size + 1) <= 2 * _TERM_SLACK
        words = "has its sign flipped" if flipped else f"is {size:.2g} times the right one"
        diagnosis = f"wrong second-order term: {table.describe(row)}, and the term in it {words}"
        advice = "" if flipped else advice  # Nobody means a flipped term.
    diagnosis += ", so the order is 1" + (f" and not the {claimed:g} claimed" if claimed else "")
    # If its first stage is exact, or could not fail to be, all should be.
    should_be_exact = coarse.first_wrong > 1 or (table.clock.straight and not table.noisy)
    if should_be_exact and coarse.judged.any() and not coarse.exact:
        diagnosis += f". With {coarse.table.count} steps, {coarse.describe(coarse.first_wrong)}"
    return Fault("order", table.count, diagnosis, row, advice, 1.0)


def _wrong_stage(point: OnAPoint) -> tuple[int, str]:
    table, steps = point.table, Steps(point.table)
    rows, level = table.in_window, np.abs(point.noise / point.signal)
    # From one call to the next, the error of a right solver changes by far less than a step.
    errors, lengths = np.log(level / table.level), np.diff(np.log(table.level), prepend=np.nan)
    jumps = np.abs(np.diff(errors, prepend=np.nan)) / (np.abs(lengths[rows]).mean() * table.stages)
    if (misplaced := rows & (jumps > 2 * _TERM_SLACK)).any():
        row = int(np.argmax(np.where(misplaced, np.abs(errors), 0)))
        own = table.clock.describe(table.clock.time_at_level(level[row]))
        where = f"{table.describe(row)}, but its state is at {own}"
        return row, f"a stage has the wrong time or state: {where}"
    # A first stage uses one prediction, and should be Euler's step or an exact one.
    older = np.abs(np.tril(table.step_weights, -2)).max(axis=1)
    first_stages = (
        rows & (steps.length != 0) & (older < 0.05 * np.abs(table.step_weights).max(axis=1))
    )
    first_step = steps.readable & (np.arange(len(rows)) == 1)
    for what, chosen in {"stage": first_stages, "step": first_step}.items():
        ratios = steps.ratios(chosen)
        # An exact step is near Euler's, and a short step is near exact.
        exact = point.exact_steps()[chosen].all() and abs(2 * ratios[1] - 1) < _TERM_SLACK
        if chosen.any() and not (exact or table.noisy) and (words := imbalance(ratios, False)):
            row = int(chosen.argmax())
            return row, f"its first {what} is wrong: {table.describe(row)}, and on the way {words}"
    parts = "stages" if table.stages > 1 else "slopes"
    return int(rows.argmax()), f"its warm-up, or the way that it combines its {parts}, is wrong"
