"""The verdict on a sampler. A pass needs a reason, and converging is not one.

`judge` asks its questions in order, and the first fault ends it. Those that no method excuses are
in this file: in the calls of the model, in the start, in the noise and in the size of the result.
"""

import itertools
from typing import NamedTuple

import numpy as np

from .._core.inputs import first_index
from .._schedules.base import OVERSHOOT
from . import convergence, mistakes
from .convergence import GRID_ALLOWANCE, ORDER_SLACK, SECOND_ORDER
from .method import Method
from .outcome import IF_MEANT, Fault, Outcome
from .references import nearest_reference
from .runner import Run
from .runs import DEFAULT_PATHS, Runs
from .table import Table

_FEW_STEPS = 20  # With no more than this, even a right general solver may blow up.
_BLOWN_UP = 100  # In units of a state's right size. Euler's overshoots stay far below this.
_PURE_NOISE = 14  # Stable Diffusion starts at this level, the least that is usual.
_NEAR_THE_START = 0.95  # Samplers avoid a singular end by starting up to this much lower.
_SCALE_SLACK = 1e-3  # More than a float32 table's rounding does to a factor on x.
_HIGHEST_ORDER = 8  # Of any solver in use.
_THOROUGH_DRAWS, _THOROUGH_COLUMNS = 3, 16  # Limits on work. One generator makes all the draws.
_FIT_RESIDUE = 0.02  # What a fit may leave in a moment of the noise, at unit size.


class Claims(NamedTuple):
    """What the caller says of the sampler."""

    order: float | None
    equals_like: bool  # Whether it was held to another sampler, and equals it.
    start_given: bool

    @property
    def reason(self) -> str | None:
        if self.equals_like:
            return "The sampler is a method of its own."
        return "The sampler has the order that it claims." if self.order else None


def judge(runs: Runs, claims: Claims) -> Outcome:
    """A pass, or an inconclusive outcome. A failure is raised as a `Fault`."""
    for count in runs.judged:
        found, raised = runs.on_mixture(count), runs.raised.get(count)
        if raised is not None and not raised.refusal:
            raise Fault("step", count, f"it raises {raised.__cause__!r}")
        if found is not None:
            _check_calls(runs, found.run, count)
    outcome = _from_tables(runs, claims) if runs.has_table else _from_results(runs, claims)
    if claims.equals_like and outcome.verdict == "pass":
        return outcome._replace(message=f"{outcome.message} It equals `like`.")
    return outcome


def _from_tables(runs: Runs, claims: Claims) -> Outcome:
    method = Method(runs)
    for table in method.tables:
        _check_start(table, runs.runner.inverts)
        _check_noise(table, runs.critical)
    if method.reason:
        mistakes.check_end(method)
    else:
        mistakes.check_steps(method)
    _check_noisy_end_is_reached(runs, claims)
    _check_size(runs, method.exact)

    limit = convergence.judge_limit(runs, method)
    if limit.verdict != "pass":
        if not (runs.ignores_steps and claims.reason and method.reason):
            return limit
        limit = Outcome("pass", "It ignores `steps`, so its limit is not shown.")
    order = convergence.judge_order(method, claims.order)

    reason = method.reason
    if method.exact:
        name, same = nearest_reference(runs, method.points[len(method.points) // 2])
        reason = f"{reason} It is {name}." if same else reason
    elif reason is None and order >= SECOND_ORDER:
        convergence.check_last_step(runs)
        reason = "The sampler is a general solver of high order."
    if reason := reason or claims.reason:
        return _passed(reason, order, claims, limit)

    mistakes.check_first_order(method.long_steps, runs.finest_table())
    name, _ = nearest_reference(runs, method.long_steps)
    reference = f"The nearest reference is {name}" if name else "No reference is near it"
    return Outcome(
        "inconclusive",
        "It converges with order 1, as most mistakes do, but is neither exact on a point nor "
        f"Euler's method. {method.long_steps.describe_first_wrong()}. {reference}. {IF_MEANT}",
        order=order,
    )


def _from_results(runs: Runs, claims: Claims) -> Outcome:
    """For a sampler that has no table."""
    _check_size(runs, exact=False)
    _check_noisy_end_is_reached(runs, claims)
    if runs.stochastic and runs.paths < DEFAULT_PATHS // 2:
        message = f"Nothing failed, but {runs.paths:,} paths are too few. Use {DEFAULT_PATHS:,}."
        return Outcome("inconclusive", message, paths_needed=DEFAULT_PATHS)
    limit = convergence.judge_limit(runs, None)
    if limit.verdict != "pass":
        return limit
    order = np.nan if runs.stochastic or runs.ignores_steps else convergence.order_on_mixture(runs)
    _check_each_count(runs)
    convergence.check_claim(convergence.SHORT_LADDER[-1], order, claims.order)

    if runs.ignores_steps:
        return _passed("The sampler chooses its own steps.", order, claims, limit)
    opening = "The sampler has no table of coefficients, so only its results are judged."
    if all(found.error <= runs.rounding for found in runs.mixture_runs.values()):
        return Outcome("pass", f"{opening} It ends on the exact flow at every count.", order=order)
    if claims.reason or order >= SECOND_ORDER:
        return _passed(opening, order, claims, limit)
    message = f"{opening} {limit.message} But so do most mistakes. {IF_MEANT}"
    return Outcome("inconclusive", message, order=order)


def _passed(reason: str, order: float, claims: Claims, limit: Outcome) -> Outcome:
    if claims.order is not None and claims.order > 1:
        if np.isnan(order):
            return Outcome(
                "inconclusive",
                f"Nothing failed, but order {claims.order:g} cannot be measured. That needs a "
                "sampler that follows `steps`, with errors above its rounding and its noise.",
            )
        order, rate = claims.order, f" It has order {claims.order:g}."
    elif order > 2 + ORDER_SLACK:  # Such a slope is often that of a few counts only.
        rate = " It has order 2 or more."
    else:
        rate = f" It has order {max(order, 1):.0f}." if np.isfinite(order) else ""
    return Outcome("pass", f"{reason}{rate} {limit.message}", order=order)


def _check_calls(runs: Runs, run: Run, count: int) -> None:
    """A misuse of the model that the times alone show."""
    schedule, times = runs.schedule, run.times
    start, end, describe = runs.runner.t_start, runs.runner.t_end, runs.schedule.describe
    if not times.size:
        if run.read_mixture:
            return
        diagnosis = (
            "the sampler never calls the model that it is given, so its result cannot follow the "
            "data. Call model.noise, x0, velocity, score or denoise"
        )
        raise Fault("model calls", count, diagnosis)
    # An adaptive solver may step past the end, and then interpolate.
    past_the_end = (times - end) * (end - start) > 0
    overshoots = runs.adaptive and not past_the_end[0] and schedule.covers(times[~past_the_end])
    if run.complaint is not None and not overshoots:
        hint = ""
        if schedule.entries is None and np.nanmax(times, initial=0) > 10 * schedule.t_max:
            hint = ". That looks like an index for a time: pass t = (k + 1)/N"
        elif schedule.entries is not None and times.max() > 1:
            excess = round((times.max() - 1) * schedule.entries, 1)
            amount = "one" if excess == 1 else f"{excess:g}"
            hint = f". The index is off by {amount}: it counts from 0"
        raise Fault("model calls", count, run.complaint + hint)
    # A run that stays within the first entries may rightly name such small indices.
    if schedule.were_not_indices(times) and schedule.name_of(max(start, end)) > 2:
        diagnosis = (
            "the model is given a time for an index: every call names a value of at most 1, but "
            f"on a table it takes {schedule.describe_range()}. For a time, use "
            "model.mixture.predict_score(model.schedule, x, t)"
        )
        raise Fault("model calls", count, diagnosis)
    # Churn may go a little way backwards, but not a quarter of the whole.
    if (times[-1] - times[0]) / (end - start) < -1 / 4:
        diagnosis = (
            f"time reversed: the first call names {describe(times[0])} and the last "
            f"{describe(times[-1])}, but the states go from {describe(start)} to {describe(end)}. "
            "Time 0 is the data"
        )
        raise Fault("time", count, diagnosis)


def _check_noisy_end_is_reached(runs: Runs, claims: Claims) -> None:
    runner, schedule, entries = runs.runner, runs.schedule, runs.schedule.entries
    top, describe = max(runner.t_start, runner.t_end), schedule.describe
    for count, found in runs.mixture_runs.items():
        times = found.run.times
        highest = times.max() if times.size else top
        # Leading spacing starts lowest: at index 666 of 1000 for 334 steps.
        leading = (count - 1) * (entries // count) / entries if entries else 1 - 1 / count
        level = schedule.level(highest)
        if highest >= _NEAR_THE_START * leading * top:
            continue
        if not runner.inverts and (claims.start_given or level < _PURE_NOISE):
            diagnosis = (
                f"call 1 names {describe(times[0])}, but sampling starts at {describe(top)}, so "
                "part of the schedule is skipped. The timesteps may not be respaced, or the model "
                "may be given the loop's counter"
            )
            advice = "If that is meant, pass that call's time as t_start."
            raise Fault("start", count, diagnosis, 0, advice)
        # An inversion's last call is a step short of its end. That step may be long if the grid is
        # even in the noise, or if there are few steps.
        if runner.inverts and level <= 1 and highest < top / 4 and count >= 10:
            diagnosis = (
                f"the last call names {describe(highest)}, but the inversion ends at "
                f"{describe(top)}, as if the model were given the loop's counter"
            )
            raise Fault("time", count, diagnosis)


def _check_start(table: Table, inverts: bool) -> None:
    """The first call's state must be the one that the sampler was given, but for churn."""
    schedule, scale, first_call = table.schedule, table.start[0], table.describe(0)
    if table.churns:
        if abs(scale) < _SCALE_SLACK:
            diagnosis = "the sampler draws its own start. Begin from the x that is given"
            raise table.fault("start", diagnosis, 0)
    elif abs(scale - 1) > _SCALE_SLACK + 2 * table.rounding[0]:
        scaled = f"x is already the marginal at the start, but is scaled by {scale:.4g}"
        raise table.fault("start", f"{first_call}: {scaled}", 0)
    elif table.times[0] > table.start_time * (1 + OVERSHOOT) + schedule.time_slack and not inverts:
        given = schedule.describe(table.start_time)
        raise table.fault("start", f"{first_call}, but its state is at {given}, the start", 0)


def _check_size(runs: Runs, exact: bool) -> None:
    """NaN, or states that grow far too large. `exact` says that long steps are no excuse."""
    for count in runs.judged:
        found, table = runs.on_mixture(count), runs.table(count)
        if found is not None and not found.finite:
            unexcused = exact or runs.counts.chosen_by_caller or count == runs.judged[-1]
            if unexcused or count > _FEW_STEPS:
                where = list(first_index(~np.isfinite(found.run.ends)))
                raise Fault("non-finite", count, f"the result is NaN or infinite at {where}")
        elif table is not None and count > _FEW_STEPS:
            moments = table.moments(runs.data.typical_std() ** 2)
            sizes = np.hypot(moments.std, moments.mean) / np.hypot(moments.right_std, table.alpha)
            if (large := sizes > _BLOWN_UP).any():
                row = int(large.argmax())
                diagnosis = (
                    f"it blows up: {table.describe(row)}, and its state is {sizes[row]:.3g} times "
                    "too large. A rate that is singular, or floored, may make a step far too long"
                )
                raise table.fault("step", diagnosis, row)


def _check_each_count(runs: Runs) -> None:
    """No error may rise far above that of fewer steps, or be more than any order accounts for."""
    errors = {n: each.error for n, each in sorted(runs.mixture_runs.items()) if n >= _FEW_STEPS}
    luck = (3 if runs.stochastic else 1) * GRID_ALLOWANCE
    for count, other in itertools.product(sorted(set(runs.judged) & set(errors)), errors):
        if errors[count] > 3 * errors[other] * max(other / count, 1) ** _HIGHEST_ORDER + luck:
            diagnosis = (
                f"it is wrong at some counts only: its error is {errors[count]:.3g}σ, against "
                f"{errors[other]:.2g}σ with {other} steps"
            )
            raise Fault("law" if runs.stochastic else "flow", count, diagnosis)


def _check_noise(table: Table, critical: float) -> None:
    """The first draws must be independent and Gaussian, which their amounts do not show."""
    for place, (row, draw) in enumerate(table.draws):
        found = _flaw_in(draw, critical, thorough=place < _THOROUGH_DRAWS)
        for earlier, other in table.draws[:place]:
            allowed = _FIT_RESIDUE / 2 + critical / np.sqrt(draw.size)
            if table.remembers:  # Stages may share all their noise, and a history passes some on.
                allowed += np.inf if row - earlier <= table.stages + 1 else 0.5
            if found is None and abs(np.mean(draw * other)) > allowed:
                found = f"the noise is that of the step to call {earlier + 1} again"
        if found is not None:
            raise table.fault("noise", f"in the step to {table.describe_row(row)}, {found}", row)


def _flaw_in(draw: np.ndarray, critical: float, thorough: bool) -> str | None:
    columns = draw[:, :_THOROUGH_COLUMNS]
    # Twice the standard error of a mean bounds that of a variance too.
    chance = _FIT_RESIDUE + 2 * critical / np.sqrt(len(draw))
    if np.abs(columns.mean(axis=0)).max() > chance:
        return "the noise has a mean, or all paths share it"
    if not thorough:
        return None
    if np.abs(columns.T @ columns / len(draw) - np.eye(columns.shape[1])).max() > chance:
        return "the coordinates share their noise, or some get none"
    kurtosis = np.mean(np.square(draw * draw))
    if abs(kurtosis - 3) > 10 * _FIT_RESIDUE + critical * np.sqrt(24 / draw.size):
        cause = "a clipped state or a uniform draw" if kurtosis < 3 else "a random factor on it"
        return f"the noise is not Gaussian: its kurtosis is {kurtosis:.2g}, as with {cause}"
    if columns.shape[1] > 1:  # In one coordinate, paths come this near each other by chance.
        ordered = columns[np.argsort(columns[:, 0])]
        if np.mean(np.abs(np.diff(ordered, axis=0)).max(axis=1) < 1e-3) > 0.1:
            return "some paths share their noise, as micro-batches with one seed would"
    return None
