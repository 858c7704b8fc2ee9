"""Where a sampler's errors go as its steps get shorter, and how fast.

Errors are signed vectors in σ, the std of a mode of the data. They come from the tables, on
Gaussian data, or from runs on the mixture if the tables are not the whole sampler.

The limit. If e(n) = limit + c/nᵖ, then limit = e(2n) + (e(2n) - e(n))/(2ᵖ - 1), which is
Richardson's extrapolation. For any p from 3/4 up, it lies between e(2n) and
e(2n) + 1.5·(e(2n) - e(n)). The limit is wrong if all of that range is too far from 0.

The order. The change e(2n) - e(n) falls by 2ᵖ with each doubling, whatever the limit is.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from . import mistakes
from .exactness import OnAPoint
from .host_mixture import distances
from .method import EulerSteps, Method
from .model import TINY, quotient
from .outcome import Fault, Outcome
from .runs import FEWEST_FOR_A_LIMIT, Runs
from .table import FLOAT32, Column, Table

Vector = Float[np.ndarray, "*errors"]

# Limits on work. In a ladder each count is twice the last, and divides 1000, so that a fixed stride
# is no obstacle. The second ladder is climbed only if the first leaves a doubt.
_LADDERS = ((25, 50, 100, 200), (125, 250, 500))
_MOST_STEPS = _LADDERS[-1][-1]
SHORT_LADDER = (5, 10, 20, 40, 80, 160)  # For a high order, whose errors soon sink into rounding.
_EFFORT = 8  # Where the law is all there is to go by, noise is sampled this many times as much.

# The manual's allowances, in σ. Usual ways to round times and rates move a limit by half of the
# first. Distances on the mixture are larger, since the flow stretches between its modes.
_TABLE_ALLOWANCE, _MIXTURE_ALLOWANCE = 0.01, 0.02
GRID_ALLOWANCE = 0.1  # For the steps of a sampler that chooses them, or for the luck of a grid.
_GROSS_ERROR = 0.25  # Beyond this, long steps no longer excuse a sampler that ignores `steps`.
_STRAY, _FEWEST_STRAYS = 1.0, 0.01  # No more than this share of the points may stay so far off.
_IMBALANCE = 0.03  # In variance: three quarters of the 2% too much noise that must fail.

_STILL_TO_COME = 1.5  # 1/(2ᵖ - 1) for p = 3/4.
ORDER_SLACK = 0.4  # A slope at a finite count is this near the order.
SECOND_ORDER = 2 - ORDER_SLACK
_EXTRAPOLATED_TERM_SLACK = 0.03  # How near a second-order term of size 1 is read from two counts.
_TABLE_ROUNDING = 25 * FLOAT32  # What is left of a table's rounding in an average of its rows.

# Errors on the way are read at three levels in this range, and on data as wide as a mode or wider,
# where they are smoother. All are in the std of a mode.
_LEVELS, _WIDE = (1.5, 20), 2.5
_BAND = 0.35  # The std, in log-level, of the rows that are averaged. It is a few steps wide.


class Errors(NamedTuple):
    values: Vector
    noise: Vector  # A bound on what chance or rounding may have added to each.


class Limit(NamedTuple):
    status: Literal["right", "wrong", "open"]
    reach: float  # How near the right limit, in σ, a right one is known to be.
    counts: Sequence[int]  # The two that it comes from.
    errors: tuple[float, float]  # The size of the error at each.
    strays: float  # The share of points that stay far off.


def judge_limit(runs: Runs, method: Method | None) -> Outcome:
    """Pass or inconclusive, unless a `Fault` is raised. `method` is None without tables."""
    has_reason, linear = bool(method and method.reason), runs.is_linear()
    if runs.ignores_steps:
        if has_reason and runs.first_count == runs.counts.most < _MOST_STEPS:
            message = "It takes every entry of the table, which leaves no limit to show."
            return Outcome("pass", message)
        return _judge_one_count(runs, linear)
    effort = _EFFORT if runs.stochastic and not has_reason else 1
    # A fit would add nothing to being exact on a point.
    limit = None if method and method.exact and not linear else find_limit(runs, False, effort)
    if limit and linear and effort > 1 and _has_steady_imbalance(runs, limit):
        limit = limit._replace(status="wrong")
    on_mixture = limit is None or not (linear or limit.status == "wrong")
    if on_mixture:
        limit = find_limit(runs, on_mixture) or limit
    if limit is None or (limit.counts[-1] < FEWEST_FOR_A_LIMIT and limit.status != "right"):
        message = "It takes too few steps to show its limit."
        return Outcome("pass" if has_reason else "inconclusive", message)

    if limit.status == "right":
        goal = "the law of the data" if runs.stochastic else "the exact flow"
        message = f"It converges to {goal}, to within {limit.reach:.2g}σ."
        if on_mixture and method is not None:
            message += " The sampler is not linear, so that was measured on the mixture."
        return Outcome("pass", message)
    (coarse, fine), (before, after) = limit.counts, limit.errors
    progress = f"Its error is {before:.2g}σ with {coarse} steps and {after:.2g}σ with {fine}."
    # Right steps that remember nothing can only be too long, as for very narrow data. Then the
    # error still falls, with an order of 1/3 at least.
    simple = has_reason and linear and not (method and method.remembers)
    if limit.status == "wrong" and not (simple and after < 2 ** (-1 / 3) * before):
        ratios = _term_ratios(runs, limit)
        in_the_limit = 2 * ratios[1] - ratios[0] if len(ratios) == 2 else None
        sign = mistakes.sign_of_wrong_limit(runs, method, fine, limit.strays, in_the_limit)
        raise _wrong_limit(runs, fine, sign, progress)
    if has_reason and after < before:
        return Outcome("pass", f"Its error is still falling, at {after:.2g}σ.")
    advice = "Use a mixture with wider modes, or a grid with more steps near the data."
    return Outcome("inconclusive", f"Nothing failed, but its limit is unclear. {progress} {advice}")


def _judge_one_count(runs: Runs, linear: bool) -> Outcome:
    """A sampler that ignores `steps` has no limit, only an error."""
    count = runs.last_count
    found = runs.mixture_runs[count]
    by_table = linear and runs.table(count) is not None
    (errors,), allowance = errors_at(runs, [count], not by_table)
    sizes = np.abs(errors.values) - errors.noise if by_table or runs.stochastic else found.error
    error = max(np.max(sizes - allowance), _MIXTURE_ALLOWANCE)
    if error <= (GRID_ALLOWANCE if runs.adaptive else _MIXTURE_ALLOWANCE):
        return Outcome("pass", f"It ends within {error:.2g}σ of the exact answer.")
    if error > _GROSS_ERROR and (runs.adaptive or found.run.evaluations >= _MOST_STEPS):
        raise _wrong_limit(runs, count, f"it ends {error:.2g}σ off")
    return Outcome(
        "inconclusive",
        f"Nothing failed, but the sampler ignores `steps`, so its error of {error:.2g}σ may be a "
        "mistake or only its long steps. Make it take the count that it is given, or tighten its "
        "tolerances.",
    )


def _wrong_limit(runs: Runs, count: int, sign: str, advice: str = "") -> Fault:
    cause = "law" if runs.stochastic else "flow"
    diagnosis = f"it converges to the wrong {cause}, if at all: {sign}"
    return Fault(cause, count, diagnosis, advice=advice)


def _term_ratios(runs: Runs, limit: Limit) -> list[Column]:
    tables = runs.tables(limit.counts, _EFFORT if runs.stochastic else 1)
    return [EulerSteps(table, runs.critical).ratios(table.midway) for table in tables]


def _has_steady_imbalance(runs: Runs, limit: Limit) -> bool:
    """Noise that does not go with the score shows far sooner in a sum of steps than in the law."""
    coarse, fine = (2 * score - noise - 1 for _, score, noise in _term_ratios(runs, limit))
    # Extrapolating leaves about the square of the change.
    return bool(abs(2 * fine - coarse) > _IMBALANCE > 3 * (fine - coarse) ** 2)


def find_limit(runs: Runs, on_mixture: bool, effort: int = 1) -> Limit | None:
    """None if the sampler has no tables, or no finite results, at the usual counts."""
    limit = None
    for ladder in _ladders(runs):
        counts = ladder[-2:]
        found = _finite_counts(runs, counts) if on_mixture else runs.tables(counts, effort)
        if len(found) == 2:
            limit = extrapolate(runs, counts, on_mixture, effort)
        if limit is None or limit.status == "right":
            break
    return limit


def extrapolate(runs: Runs, counts: Sequence[int], on_mixture: bool, effort: int = 1) -> Limit:
    errors, allowance = errors_at(runs, counts, on_mixture, effort)
    (coarse, coarse_noise), (fine, fine_noise) = errors
    furthest = fine + _STILL_TO_COME * (fine - coarse)
    least = np.abs(np.clip(0, np.minimum(fine, furthest), np.maximum(fine, furthest)))
    likely = np.minimum(np.abs(fine), np.abs(2 * fine - coarse))  # With order 1, or a high one.
    reach = allowance + (_MIXTURE_ALLOWANCE if on_mixture else _TABLE_ALLOWANCE)
    reach = reach + np.hypot((1 + _STILL_TO_COME) * fine_noise, _STILL_TO_COME * coarse_noise)
    sizes, strays = (np.abs(coarse).max(), np.abs(fine).max()), 0.0
    if on_mixture and not runs.stochastic:
        # A point that stays far off as the steps double is not one that lies between two modes.
        strays = float(np.mean((least > _STRAY) & (np.abs(fine - coarse) < _STRAY / 10)))
        strays = strays if strays >= _FEWEST_STRAYS else 0.0
        least, likely = _mean_distance(least), _mean_distance(likely)
        sizes = _mean_distance(coarse), _mean_distance(fine)
    limit = Limit("right", float(np.median(reach)), counts, sizes, strays)
    if strays or not np.all(least <= reach):
        return limit._replace(status="wrong")
    return limit if np.all(likely <= reach) else limit._replace(status="open")


def _ladders(runs: Runs) -> list[Sequence[int]]:
    """The usual counts, as far as a table of betas goes."""
    most = runs.counts.most
    usual: list[Sequence[int]] = [ladder for ladder in _LADDERS if ladder[-1] <= most]
    return usual or [[max(most // divisor, 1) for divisor in (4, 2, 1)]]


def _finite_counts(runs: Runs, counts: Sequence[int]) -> list[int]:
    return [n for n in counts if n <= runs.counts.most and (r := runs.on_mixture(n)) and r.finite]


def _mean_distance(errors: Vector) -> float:
    """Points between two modes would swamp a root mean square."""
    return distances(errors).mean()


# The errors.


def errors_at(
    runs: Runs, counts: Sequence[int], on_mixture: bool, effort: int = 1
) -> tuple[list[Errors], Vector | float]:
    """Those at each of some doubling counts, and what correctors and a last step may add to all."""
    if on_mixture:
        found = [runs.mixture_runs[count] for count in counts]
        allowance = _end_allowance(runs, [each.run.times for each in found])
        errors = [Errors(each.errors, runs.critical * each.standard_errors) for each in found]
        return errors, allowance + _corrector_allowance(runs.table(runs.first_count))
    tables = runs.tables(counts, effort)
    errors = [
        _joined(*_on_the_way(t, runs, 1), *_on_the_way(t, runs, _WIDE), _at_the_end(t, runs))
        for t in tables
    ]
    allowances = np.full(len(errors[0].values), _corrector_allowance(tables[-1]))
    # The end at the data comes first in an inversion. Otherwise it touches only the result.
    touched = slice(None) if runs.runner.inverts else slice(-2, None)
    allowances[touched] += _end_allowance(runs, [table.times[:-1] for table in tables])
    return errors, allowances


def _on_the_way(table: Table, runs: Runs, width: float, period: int = 0) -> tuple[Errors, Errors]:
    """The errors of the mean and of the std at three levels, on data from N(s, s²).

    s is `width` times the std of a mode. A stage may be further off than the end of its step, so
    only the best of each `period` calls counts.
    """
    runner, mode_std = runs.runner, runs.data.typical_std()
    low, high = np.sort(runs.schedule.level(np.array([runner.t_start, runner.t_end])))
    middle = np.sqrt(low * high)
    bounds = np.clip(np.multiply(_LEVELS, mode_std), min(3 * low, middle), max(high / 3, middle))
    offsets = np.log(table.level + TINY) - np.log(np.geomspace(bounds[0], bounds[1], 3))[:, None]
    size, period = width * mode_std, period or table.stages
    moments = table.moments(size**2)
    rounding = _TABLE_ROUNDING * max(table.spacing / FLOAT32, 1)

    def at_stage(stage: int) -> tuple[Errors, Errors]:
        chosen = (table.rows < table.calls) & (table.rows % period == stage)
        logs = np.where(chosen, -((offsets / _BAND) ** 2) / 2, -np.inf)
        weights = quotient(special.softmax(logs, axis=1), moments.right_std)
        mean_noise = runs.critical * size * weights @ moments.mean_error
        std_noise = runs.critical * np.linalg.norm(weights @ moments.std_errors, axis=1)
        return (
            Errors(size * weights @ (moments.mean - table.alpha), mean_noise + rounding),
            Errors(weights @ (moments.std - moments.right_std), std_noise + rounding),
        )

    found = map(at_stage, range(min(period, table.calls)))
    return min(found, key=lambda both: np.linalg.norm(_joined(*both).values))


def _at_the_end(table: Table, runs: Runs) -> Errors:
    """The errors of the result's mean and std, on data as narrow as a mode."""
    size = runs.data.typical_std()
    mean, std, right_std, _, mean_error, std_errors = (each[-1] for each in table.moments(size**2))
    values = np.array([size * (mean - table.alpha[-1]), std - right_std])
    noise = runs.critical * np.array([size * mean_error, np.linalg.norm(std_errors)])
    return Errors(values / right_std, noise / right_std)


def _joined(*parts: Errors) -> Errors:
    return Errors(*map(np.concatenate, zip(*parts, strict=True)))


def _corrector_allowance(table: Table | None) -> float:
    """A Langevin step that moves a share δ of the way adds δ/4 to the std, at any step count.

    δ varies from step to step, so this allows twice that, for one of the larger δ's.
    """
    if table is None or not table.correctors.any():
        return 0.0
    return float(np.quantile(1 - table.kept[table.correctors], 0.8)) / 2


def _end_allowance(runs: Runs, times: list[Vector]) -> float:
    """A sampler may stop just short of the data, or go there in one step from a little noise."""
    runner, schedule, mode_std = runs.runner, runs.schedule, runs.data.typical_std()
    if min(runner.t_start, runner.t_end) > 0:
        return 0.0
    stopping = np.hypot(1, schedule.level(schedule.nearly_clean) / mode_std) - 1
    last = [schedule.level(min(each.min(), runner.t_start) if each.size else 0) for each in times]
    # Only what more steps would leave of that noise counts, and only up to a quarter of the std.
    variance_left = (2 * last[-1] ** 2 - last[0] ** 2) / mode_std**2
    return float(stopping + (2 * variance_left if 0 < variance_left <= 1 / 4**2 else 0))


# The order.


def judge_order(method: Method, claimed: float | None) -> float:
    """The order, or NaN if it cannot be seen. It must be what the sampler claims, or else what it
    pays for in stages or in memory."""
    runs, order = method.runs, _order_of_steps(method)
    should_be_high = method.remembers if claimed is None else claimed > 1
    if should_be_high and method.exact:
        mistakes.check_step_ratio(method.points[-1].table)
    if should_be_high and order < SECOND_ORDER:
        raise mistakes.first_order_fault(method, claimed)
    order = _order_in_law(method, order)
    if claimed is not None and claimed > 2 and not runs.stochastic:
        on_mixture = order_on_mixture(runs)
        on_gaussian = order_of([_at_the_end(t, runs) for t in runs.tables(SHORT_LADDER[1:5])])
        # On Gaussian data, some conditions of order 3 hold by themselves.
        misses_one = on_mixture < min(on_gaussian, order, claimed) - 2 * ORDER_SLACK
        order = on_mixture if misses_one else np.fmax(order, on_mixture)
    check_claim(runs.finest_table().count, order, claimed)
    return order


def check_claim(count: int, order: float, claimed: float | None) -> None:
    if claimed is not None and claimed > 1 and order < claimed - ORDER_SLACK:
        diagnosis = (
            f"it converges, but with order {order:.2g} and not the {claimed:g} that it claims, so "
            "a stage or a corrector is built from the wrong state, slope or coefficient"
        )
        raise Fault("order", count, diagnosis, order=order)


def check_last_step(runs: Runs) -> None:
    """A general solver of high order must not stay at its last call's time, a step short."""
    schedule, size = runs.schedule, runs.data.typical_std()

    def stays(table: Table) -> bool:
        moments = table.moments(size**2)
        level = np.sqrt(max((moments.std[-1] / moments.mean[-1]) ** 2 - size**2, 0))
        return schedule.time_at_level(level) > 0.9 * table.times[-2] > 2 * schedule.nearly_clean

    tables = [] if runs.stochastic or runs.runner.t_end else runs.tables(_ladders(runs)[0][-2:])
    if tables and all(map(stays, tables)):
        where = schedule.describe(tables[-1].times[-2])
        diagnosis = f"it stops early, at {where}, as if a last step were skipped"
        raise tables[-1].fault("end", diagnosis, tables[-1].calls)


def order_of(errors: list[Errors], size: Callable[..., Any] = np.linalg.norm) -> float:
    """The order that errors at doubling counts show last, or NaN if their noise hides it."""
    changes = [size(a.values - b.values) for a, b in pairwise(errors)]
    noises = [size(np.hypot(a.noise, b.noise)) for a, b in pairwise(errors)]
    seen = np.flatnonzero(np.greater(changes, noises))
    if not seen.size:
        return np.nan
    last = seen[-1]
    # A change that has sunk into the noise has fallen at least that far.
    at_least = np.log2(changes[last] / noises[last + 1]) if last + 1 < len(changes) else np.nan
    if last == 0:
        return float(at_least) if at_least >= SECOND_ORDER else np.nan
    return float(np.fmax(np.log2(changes[last - 1] / changes[last]), at_least))


def order_on_mixture(runs: Runs) -> float:
    """The order of a deterministic sampler's result."""
    found = [runs.mixture_runs[count].errors for count in _finite_counts(runs, SHORT_LADDER)]
    if len(found) < 3:
        return np.nan
    noise = np.full_like(found[0], runs.rounding / 4)  # Much of the rounding cancels.
    return order_of([Errors(errors, noise) for errors in found], _mean_distance)


def order_of_tables(method: Method) -> float:
    """The order of the law, or NaN if it cannot be seen."""
    return _order_in_law(method, _order_of_steps(method))


def _order_in_law(method: Method, order: float) -> float:
    """A general solver with noise has order 2 only if its std does too, which takes sampling."""
    runs = method.runs
    if not runs.stochastic or method.exact or order < SECOND_ORDER or runs.ignores_steps:
        return order
    tables = runs.tables(_ladders(runs)[0][:3:2], _EFFORT)  # Two doublings apart.
    if len(tables) < 2:
        return 1.0
    coarse, fine = (_on_the_way(table, runs, 1)[1] for table in tables)
    least_left = (np.abs(fine.values) - fine.noise).max()
    return 2.0 if least_left * 4**SECOND_ORDER <= np.abs(coarse.values).max() else 1.0


def _order_of_steps(method: Method) -> float:
    """That of the law, or for a general solver with noise, that of its mean."""
    runs, largest, order = method.runs, method.points[-1].table, np.nan
    if not method.remembers:
        return 1.0
    if runs.counts.most < FEWEST_FOR_A_LIMIT / 2:  # No step is short enough to show an order.
        return np.nan
    # An exact method's order also shows in one term. With noise, stages have no one right term.
    has_term = method.exact and not (runs.stochastic and largest.stages > 1)
    if has_term and (runs.ignores_steps or (largest.fitted and largest.noisy)):
        # That is all there is to go by with one count, or in a fit that noise blurs.
        return 2.0 if abs(mistakes.second_order_term(largest) - 1) < largest.stages / 2 else 1.0
    for ladder in [] if runs.ignores_steps else _ladders(runs):
        order = _order_on_the_way(method, ladder)
        if order >= SECOND_ORDER:
            return order
        # One step of order 1 at a singular end of the schedule can hide that of all the others.
        terms = [
            mistakes.second_order_term(t) for t in runs.tables(ladder[-2:] if has_term else [])
        ]
        if len(terms) == 2 and abs(2 * terms[1] - terms[0] - 1) < _EXTRAPOLATED_TERM_SLACK:
            return 2.0
        # A table of an inversion has much rounding, since a point is unstable in that direction.
        if runs.runner.inverts:
            return np.fmax(order, order_on_mixture(runs))
        # Churn is capped, so the steps of a noisy sampler may shorten only on the next ladder.
        if not runs.stochastic or np.isnan(order):
            break
    return order


def _order_on_the_way(method: Method, ladder: Sequence[int]) -> float:
    """It leaves out the last step, which often has order 1, and any std that is only sampled."""
    runs = method.runs
    points = list(filter(None, map(runs.on_a_point, ladder)))
    if len(points) < len(ladder):
        return np.nan
    noise_is_exact = method.exact and not any(point.table.fitted for point in points)

    def table_of(point: OnAPoint) -> Table:
        # Times that follow the states would hide the errors of a sampler that is not exact.
        if not (method.exact or point.exact):
            return runs.table(point.table.count) or point.table
        return point.with_exact_noise() if noise_is_exact and point.table.noisy else point.table

    def errors_of(table: Table, period: int) -> Errors:
        mean, std = _on_the_way(table, runs, _WIDE, period)
        return _joined(mean, std) if noise_is_exact or not table.noisy else mean

    tables, period = [table_of(point) for point in points], 0
    finest = tables[-1]
    if finest.stages == 1:
        # If `steps` counts calls, a step of two or three stages shows in an error of under half.
        sizes = {p: float(np.linalg.norm(errors_of(finest, p).values)) for p in (1, 2, 3)}
        staged = min((2, 3), key=sizes.__getitem__)
        period = staged if sizes[staged] < sizes[1] / 2 else 0
    errors = [errors_of(table, period) for table in tables]
    if (order := order_of(errors)) >= SECOND_ORDER:
        return order
    # Until the steps shorten in proportion, only the last errors themselves show the order.
    bounds = np.array([np.linalg.norm(e.values) + np.linalg.norm(e.noise) for e in errors])
    falls_fast = np.linalg.norm(errors[-2].values) >= 2**SECOND_ORDER * bounds[-1]
    # With order 1, error × count is the error of a single step. One that is allowed is no fault.
    negligible = min(bounds * ladder) < (GRID_ALLOWANCE if finest.fitted else _TABLE_ALLOWANCE)
    if falls_fast or negligible:
        return 2.0
    # Changes that do not shrink are those of a fit's own bias.
    return np.nan if finest.fitted and order < 0.5 else order
