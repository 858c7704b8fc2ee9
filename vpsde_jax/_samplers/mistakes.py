"""Name the mistake that would explain a sampler's table.

Algebra cannot read intent, so a sampler fails here for one of two reasons only:

- A misreading: it would be exact on a point, or Euler's method, if the model took its calls in
  another way, such as at the next index or as asking for v.
- It is exact in part. With long steps, a general solver is exact in nothing, so a sampler with the
  right signal, or the right noise, or mostly right steps, was meant to be exact in all.

The last two sections fail nobody. They put into words a wrong limit or order that `convergence`
has found.
"""

from collections.abc import Iterator

import numpy as np

from .exactness import OnAPoint
from .method import (
    INVERSION,
    LONG_STEPS,
    MOST_LONG_STEPS,
    RATE_ALLOWANCE,
    EulerSteps,
    Method,
    steps_unlike_an_inversion,
)
from .model import quotient
from .outcome import IF_MEANT, Fault
from .runs import Runs
from .table import LONGEST_MEMORY, Column, Table, previous

_SHIFTS = 10  # A limit on work. A larger shift of the index is found by following the states.
_DIVIDING_COUNT = 25  # It divides 1000, so a fixed stride is right there.
_AN_INDEX = 0.015  # More than α or σ changes, relatively, from one entry of a table to the next.
_LONG_STEP = 1.5  # A ratio of levels that no general solver crosses exactly.
_TERM_SLACK = 0.15  # How near a second-order term of size 1 is read from one count.
_SAMPLED_TERM_SLACK = 0.015  # A term of Euler's step is known to about 1% beside sampled noise.
_QUANTITIES = {"noise": "ε", "x0": "x₀", "velocity": "v", "score": "the score"}
_HIDDEN = (
    "it is exact on a point, so look at what a point hides: clipping, guidance, or predictions "
    "that are stale or belong to other paths"
)


def check_end(method: Method) -> None:
    """For a sampler whose steps are right up to its last call."""
    if not method.exact:
        if fault := EulerSteps(method.tables[-1], method.runs.critical).wrong_end():
            raise fault
        return
    for point in method.points:
        if not point.ends_rightly():
            # In a fit, a wrong index may show only in the last step, which draws no noise.
            misreading = _misreading(method.runs, point) if point.table.fitted else None
            raise misreading or point.end_fault()


def check_steps(method: Method) -> None:
    """For a sampler that is neither exact on a point nor a known method at every count."""
    runs, point = method.runs, method.long_steps
    if INVERSION in method.names:
        _check_inversion(method.tables[method.names.index(None)], runs.critical)
        return
    long = point.table.count <= MOST_LONG_STEPS
    # In short steps, a method of high order would look exact under some reading.
    if (long or not method.remembers) and (fault := _misreading(runs, point)):
        # So would a few steps by coincidence, so it must hold at the next count too.
        later = [p for p in method.points if point.table.count < p.table.count <= MOST_LONG_STEPS]
        if not later or later[0].exact or _misreading(runs, later[0]):
            raise fault
    EulerSteps(method.points[-1].table, runs.critical).check_correctors()
    if long and (_is_exact_at_some_count(method) or _is_exact_in_part(point)):
        raise method.first_unexplained.first_fault()


def check_first_order(point: OnAPoint, finest: Table) -> None:
    """Weaker signs, for a sampler that has no reason to pass. Its author may have meant them."""
    table, steps = point.table, point.judged & point.table.between_calls
    errors = np.maximum(abs(point.signal / table.alpha - 1), abs(point.noise / table.sigma - 1))
    nearly_exact = steps.any() and (errors[steps & (table.alpha > 0)] < _AN_INDEX).all()
    long_steps = np.append(table.churns, table.level[1:] * _LONG_STEP < table.level[:-1])
    begins_exactly = long_steps[: point.first_wrong].any() and not table.fitted
    if nearly_exact or begins_exactly or _has_exact_ends(point) or _could_only_be_exact(table):
        fault = point.first_fault()
        fault.advice = IF_MEANT
        raise fault
    if finest.remembers and finest.noisy:
        # The share of each step's noise that the next state carries on.
        carried = np.diag(finest.carried @ finest.added, -1) / np.diag(finest.added)[:-1]
        drawn = (finest.fresh > finest.sigma / np.sqrt(finest.calls))[:-1]
        discarded = drawn & (np.abs(carried) < 0.2)
        if discarded.sum() > drawn.sum() / 4:  # One stage in four, at least.
            row = int(discarded.argmax())
            diagnosis = (
                f"its stages draw independent noise: {finest.describe(row)}, and the noise in its "
                "state is not in the next one, so the order is 1"
            )
            raise finest.fault("noise", diagnosis, row, IF_MEANT)


def _check_inversion(table: Table, critical: float) -> None:
    """For the table of a sampler that is DDIM's inversion at other counts."""
    if (wrong_steps := steps_unlike_an_inversion(table, critical)) is not None:
        row, describe = int(wrong_steps.argmax()), table.schedule.describe
        step = f"from {describe(table.times[row - 2])} to {describe(table.times[row - 1])}"
        diagnosis = f"wrong stride or spacing: the step after call {row} is not DDIM's {step}"
        raise table.fault("time", diagnosis, row)


# Misreadings.


def _misreading(runs: Runs, point: OnAPoint) -> Fault | None:
    """The mistake, if the sampler is right once the model takes its calls in another way."""
    table, critical = runs.table(point.table.count) or point.table, runs.critical
    may_become_euler = not (table.remembers or EulerSteps(table, critical).name())
    found = []
    for cause, mistake, reread in _readings(table, runs.runner.t_start):
        other = OnAPoint(reread, critical)
        if other.exact and other.descends.sum() >= 2 and other.ends_rightly():
            found.append((other.misfit, cause, mistake, reread))
        elif may_become_euler and mistake:
            steps = EulerSteps(reread, critical)
            if steps.name() and not steps.wrong_end():
                found.append((1.0, cause, mistake, reread))
        # The simplest reading comes first. But a fit is blurred, so there the best one counts.
        if found and not table.fitted:
            break
    if not found:
        return None
    _, cause, mistake, reread = min(found, key=lambda each: each[0])
    if cause == "prediction":
        named = OnAPoint(table, critical)
        row = named.first_wrong
        return table.fault(cause, f"{mistake}; {named.describe(row)}", row)
    moves = reread.times - table.times
    least_move = max(table.schedule.time_slack / 2, 1e-3 * np.abs(moves).max())
    row = int(np.argmax(np.abs(moves) > least_move))
    where = f"{table.describe(row)} for a state at {table.schedule.describe(reread.times[row])}"
    return table.fault(cause, f"{mistake or _describe_moves(table, moves[:-1])}: {where}", row)


def _readings(table: Table, t_start: float) -> Iterator[tuple[str, str, Table]]:
    """Each cause, its mistake in words, and the table with that mistake undone."""
    schedule, named, end = table.schedule, table.times[:-1], table.times[-1]
    inverts = end > table.start_time

    def at(times: Column) -> Table:
        times = np.clip(times, 0, schedule.latest)
        return table.reread(np.append(times, end), table.start_time if inverts else times[0])

    flipped = table.reread(table.times, table.start_time, sign=-1)
    yield "prediction", "the prediction is used with the wrong sign", flipped
    for quantity, name in _QUANTITIES.items():
        if quantity != table.quantities[0]:
            mistake = f"wrong prediction type: the model's output is used as if it were {name}"
            yield "prediction", mistake, table.reread(table.times, table.start_time, quantity)

    if schedule.time_slack:
        unit = 1 / (schedule.entries or 1000)
        at_an_edge = (named <= 1.5 * unit) | (named >= schedule.t_max - unit / 2)
        for shift in unit * np.outer(np.arange(1, _SHIFTS + 1), [1, -1]).ravel():
            plain, clamped = named + shift, np.where(at_an_edge, named, named + shift)
            for times in (plain, clamped) if at_an_edge.any() else (plain,):
                if times[0] <= schedule.latest:
                    yield "time", _describe_moves(table, np.array([shift])), at(times)

    grid = np.unique(named) if inverts else np.unique(named)[::-1]
    if len(grid) > 2:
        places = np.argmax(named[:, None] == grid, axis=1)
        for first in (t_start, 2 * grid[0] - grid[1]):
            earlier = previous(grid, first)[places]
            yield "time", "the model is told the time of the next step", at(earlier)
        later = np.append(grid[1:], 2 * grid[-1] - grid[-2])[places]
        yield "time", "the model is told the time of the step before", at(later)

    # Any times at all, which only the moves can put into words. On a straight path some always fit.
    if not (schedule.straight or table.fitted or inverts):
        for start in {t_start, table.start_time}:
            followed = table.at_its_states_times(start)
            if np.abs(followed.times - table.times).max() > schedule.time_slack:
                yield "time", "", followed


def _describe_moves(table: Table, moves: Column) -> str:
    """The mistake, if these moves take the named times to those of the states."""
    shift, entries = float(np.median(moves)), table.schedule.entries
    if not np.median(np.abs(moves - shift)) < abs(shift) / 10:
        return "the model is told the wrong time, or the sampler has another schedule"
    sign = "-" if shift > 0 else "+"
    if entries is None:
        return f"the model is told t {sign} {abs(shift):.2g}"
    size = round(abs(shift) * entries, 1)
    return f"{'off by one, ' if size == 1 else ''}the model is told k {sign} {size:g}"


# Being exact in part.


def _is_exact_at_some_count(method: Method) -> bool:
    points, most = [*method.points], LONG_STEPS  # Beside sampled noise, it takes longer steps.
    if not method.runs.stochastic:
        points, most = [*points, *filter(None, [method.at(_DIVIDING_COUNT)])], MOST_LONG_STEPS
    return any(p.exact and p.table.count <= most and p.descends.sum() > 2 for p in points)


def _is_exact_in_part(point: OnAPoint) -> bool:
    table, steps, first = point.table, point.judged & point.table.between_calls, point.first_wrong
    if steps.sum() < 3:
        return False
    # It keeps as much of the state as DDPM or DDIM does, so only its other terms are wrong.
    if table.noisy and table.stages == 1:
        like_ddim = point.keeps(quotient(table.sigma, table.before.sigma))
        if point.like_ddpm[steps].all() or like_ddim[steps].all():
            return True
    # Most of its steps are exact.
    descending = point.exact_steps()[point.descends]
    if not table.remembers and descending.sum() >= max(2 / 3 * descending.size, 1):
        return True
    # Its noise is right.
    if not table.noisy and (point.noise_misfit[steps] <= 1).all():
        return True
    # Its steps end exactly, and a stage is the marginal of another time than it names.
    if not table.noisy and _has_exact_ends(point):
        return point.time_of(first) is not None
    # The signs below mean nothing on a straight path, where any step has them, or in a noisy fit.
    if table.schedule.straight or (table.fitted and table.noisy):
        return False
    # Its first wrong state is a marginal, and not merely because the noise has hardly changed.
    moved = abs(point.noise[first] - table.before.sigma[first]) > 3 * point.noise_slack[first]
    if moved and point.time_of(first) is not None:
        return True
    # Its signal is right, or each step goes to some time's marginal.
    state = point.from_an_exact_state()
    times = (point.time_of(row, state) for row in np.flatnonzero(steps).tolist())
    return bool((point.signal_misfit[steps] <= 1).all()) or None not in times


def _has_exact_ends(point: OnAPoint) -> bool:
    """Whether a method with several stages is exact at the same one in every step."""
    stages = point.table.stages
    return stages > 1 and any(point.right[:-1][stage::stages].all() for stage in range(stages))


def _could_only_be_exact(table: Table) -> bool:
    """On a straight path, even Euler's step on the flow is exact, unless its length is wrong."""
    return table.schedule.straight and not (table.noisy or table.remembers)


# Why the limit is wrong.


def sign_of_wrong_limit(
    runs: Runs, method: Method | None, count: int, strays: float, term_ratios: Column | None
) -> str:
    """Where to look. `term_ratios` is the limit of `EulerSteps.ratios`, if there are tables."""
    runner, schedule, table = runs.runner, runs.schedule, runs.table(count)
    if strays:
        sign = f"some points, {strays:.0%} of them, stay over 1σ from the exact flow"
        return f"{sign}; {_HIDDEN}" if method and method.exact else sign
    times = runs.mixture_runs[count].run.times if table is None else table.times[:-1]
    if not times.size:
        return "it makes no call of the model that could be read"
    calls = f"its calls go from {schedule.describe(times[0])} to {schedule.describe(times[-1])}"
    share_left = abs((times[-1] - runner.t_end) / (runner.t_end - runner.t_start))
    if share_left > 0.01 + 3 / count:  # More than a few steps.
        return f"{calls}, and stop short of {schedule.describe(runner.t_end)}"
    if not runner.t_end and (least := schedule.level(times.min())) > runs.data.typical_std() / 4:
        return f"{calls}, where σ/α = {least:.2g} is too much noise for one last step to remove"
    if table is None or method is None or term_ratios is None:
        return calls
    if method.exact and table.noisy and np.median(np.abs(table.kept)) < 0.05:
        return "each step replaces all of the noise, which suits only a consistency model"
    if method.exact:
        return _HIDDEN
    if _could_only_be_exact(table) and not runner.inverts:
        return method.long_steps.first_fault().diagnosis
    term = _wrong_term(term_ratios, table.noisy)
    sign = term or "its short steps are right midway, so look at its ends"
    return sign if runner.inverts else f"{sign}. {method.long_steps.describe_first_wrong()}"


def _wrong_term(ratios: Column, noisy: bool) -> str | None:
    """Which term of Euler's step is off, if any, from `EulerSteps.ratios`."""
    drift, score, noise = *ratios[:2], max(ratios[2], 0)
    length, right_score = 2 * score - noise, (1 + noise) / 2
    slack = _SAMPLED_TERM_SLACK if noisy else 2 * RATE_ALLOWANCE

    def off(found: float, right: float) -> bool:
        return abs(found - right) > slack * abs(right)

    # With noise and no drift, a wrong length cannot be told from a wrong score.
    all_alike = not (off(drift, length) or (noisy and np.isnan(drift)))
    if off(length, 1) and all_alike and (length > 0 or drift < 0):
        return (
            f"it moves {length:.3g} times as far as its times imply, so its dt or its rate is "
            "wrong, or its weights on the slopes do not sum to 1"
        )
    if off(drift, 1):
        return (
            f"it rescales the state {round(drift, 2) + 0.0:.2f} times as much as the change in α "
            "needs, so a ratio of α's, a conversion of the prediction or the drift ½βx is wrong"
        )
    if not off(score, right_score):
        return None
    if not off(score, 1):
        if not noisy:
            return "it has the SDE's whole g² on the score but no noise, where the flow takes half"
        return f"its noise is {noise**0.5:.3g} times the √(g²h) that goes with its drift"
    if noisy and not off(noise, score):
        return f"its g² is {score:.2f} times the right one, on the score and in the noise alike"
    if not noisy or not off(noise, 1):
        sign = "the score has the wrong sign: " if score < 0 else ""
        return f"{sign}it has {score:.2f} g² on the score, where {right_score:.2f} g² is right"
    amount = "little" if score > right_score else "much"
    return f"its noise, of variance {noise:.2f} g², is too {amount} for {score:.2f} g² on the score"


# Why the order is 1.


def second_order_term(table: Table) -> float:
    """Its size over the right one, in a method that is exact on a point.

    Such a step is DDIM's on a blend of predictions from several levels. With order 2, the blend's
    mean log-level is the middle of the step. In DDIM it is the start.
    """
    # The stages of a step cancel, once each is carried on to the end.
    carried = np.cumprod(np.where(table.midway, table.kept, 1))
    found, right = (np.sum(each / carried, where=table.midway) for each in _blend_offsets(table))
    return float(found / right)


def _blend_offsets(table: Table) -> tuple[Column, Column]:
    """Each step's weights times their offsets from its start, and times that of its middle."""
    logs = np.log(np.clip(table.level, 1e-100, 1e100))
    starts = previous(logs)
    # Older weights are all but 0, and a fit would only add its errors to them.
    weights = np.triu(table.step_weights, -LONGEST_MEMORY) if table.fitted else table.step_weights
    found = np.sum(weights * (logs - starts[:, None]), axis=1)
    return found, weights.sum(axis=1) * (logs - starts) / 2


def check_step_ratio(table: Table) -> None:
    """A two-step method keeps its order with this mistake, since neighbouring steps grow alike."""
    lengths = np.diff(np.log(table.level), prepend=np.nan)
    ratios = previous(lengths, np.nan) / lengths
    rows = table.midway & np.isfinite(lengths) & np.isfinite(ratios)
    if not rows.any() or table.stages > 1:
        return
    terms, if_inverted = np.divide(*_blend_offsets(table))[rows], ratios[rows] ** 2
    # The mistake must explain the terms ten times as well as its absence does, beyond rounding.
    if np.abs(terms - if_inverted).mean() < np.abs(if_inverted - 1).mean() / 10 - 1e-4:
        row = int(rows.argmax())
        mistake = "the ratio of the last step's length to this one's is inverted"
        diagnosis = f"wrong second-order term: {table.describe(row)}, and {mistake}"
        raise table.fault("order", diagnosis, row)


def first_order_fault(method: Method, claimed: float | None) -> Fault:
    """Why a method that should have order 2 or more has order 1, from a table with short steps."""
    largest, coarse = method.points[-1].table, method.long_steps
    table = largest if largest.fitted else method.runs.finest_table()
    advice = "" if claimed else IF_MEANT
    row, size = int(table.midway.argmax()), second_order_term(table)
    if not method.exact:
        row, diagnosis = _wrong_stage(OnAPoint(table, method.runs.critical))
    elif abs(size) <= _TERM_SLACK:
        diagnosis = f"no second-order term: {table.describe(row)}, and the step to it is DDIM's"
    else:
        words = f"is {size:.2g} times the right one"
        if abs(size + 1) <= 2 * _TERM_SLACK:
            words, advice = "has its sign flipped", ""  # Nobody means that.
        diagnosis = f"wrong second-order term: {table.describe(row)}, and the term in it {words}"
    diagnosis += ", so the order is 1" + (f" and not the {claimed:g} claimed" if claimed else "")
    # If its first stage is exact, or could not fail to be, all should be.
    should_be_exact = coarse.first_wrong > 1 or (table.schedule.straight and not table.noisy)
    if should_be_exact and coarse.judged.any() and not coarse.exact:
        diagnosis += f". {coarse.describe_first_wrong()}"
    return Fault("order", table.count, diagnosis, row, advice, order=1.0)


def _wrong_stage(point: OnAPoint) -> tuple[int, str]:
    """The row to look at in a general solver, and why."""
    table, steps = point.table, EulerSteps(point.table, point.critical)
    rows, level = table.midway, np.abs(point.noise / point.signal)
    # From one call to the next, the error of a right solver changes by far less than a step.
    errors = np.log(level / table.level)
    step = np.abs(np.diff(np.log(table.level), prepend=np.nan)[rows]).mean() * table.stages
    misplaced = rows & (np.abs(np.diff(errors, prepend=np.nan)) > 2 * _TERM_SLACK * step)
    if misplaced.any():
        row = int(np.argmax(np.where(misplaced, np.abs(errors), 0)))
        own = table.schedule.describe(table.schedule.time_at_level(level[row]))
        where = f"{table.describe(row)}, but its state is at {own}"
        return row, f"a stage has the wrong time or state: {where}"
    # A first stage uses one prediction, and should be Euler's step or an exact one.
    weights = np.abs(table.step_weights)
    uses_one = np.tril(weights, -2).max(axis=1) < 0.05 * weights.max(axis=1)
    first_stages = rows & uses_one & (steps.length != 0)
    for what, chosen in {"stage": first_stages, "step": steps.readable & (table.rows == 1)}.items():
        ratios = steps.ratios(chosen)
        # An exact step is near Euler's, and a short step is near exact.
        exact = point.exact_steps()[chosen].all() and abs(2 * ratios[1] - 1) < _TERM_SLACK
        if chosen.any() and not (exact or table.noisy) and (words := _wrong_term(ratios, False)):
            row = int(chosen.argmax())
            return row, f"its first {what} is wrong: {table.describe(row)}, and on the way {words}"
    parts = "stages" if table.stages > 1 else "slopes"
    return int(rows.argmax()), f"its warm-up, or the way that it combines its {parts}, is wrong"
