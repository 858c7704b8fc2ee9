"""Named mistakes: changes to one thing that would make a sampler exact, or Euler's method.

A right sampler that is neither cannot be made so by one change, if its steps are long.
"""

from collections.abc import Iterator

import numpy as np

from .euler import Steps, imbalance
from .exactness import OnAPoint
from .outcome import Fault
from .table import Column, Table

IF_MEANT = "If that is meant, pass order=1."
_SHIFTS = 10  # A limit on work. A larger shift is found by following the states.
_AN_INDEX = 0.015  # More than α or σ changes, relatively, from one entry of a table to the next.
_LONG_STEP = 1.5  # A ratio of σ/α that no general solver crosses exactly.
_NAMES = {"noise": "ε", "x0": "x₀", "velocity": "v", "score": "the score"}


def misreading(table: Table, t_start: float, critical: float) -> Fault | None:
    """The mistake, if the sampler is right once the model takes its calls in another way."""
    found, may_be_euler = [], not (table.remembers or Steps(table).method(critical))
    for cause, mistake, reread in _readings(table, t_start):
        point = OnAPoint(reread, critical)
        if point.exact and point.descends.sum() >= 2 and point.wrong_end() is None:
            found.append((point.misfit, cause, mistake, reread))
        elif may_be_euler and mistake and (steps := Steps(reread)).method(critical):
            found += [] if steps.wrong_end() else [(1.0, cause, mistake, reread)]
    if not found:
        return None
    # A fit is blurred, so more than one reading may do. Otherwise the simplest comes first.
    _, cause, mistake, reread = min(found, key=lambda each: each[0] * table.fitted)
    if cause == "prediction":
        point = OnAPoint(table, critical)
        return table.fault(
            cause, f"{mistake}; {point.describe(point.first_wrong)}", point.first_wrong
        )
    moves = reread.times - table.times
    row = int(np.argmax(np.abs(moves) > max(table.clock.rounding / 2, 1e-3 * np.abs(moves).max())))
    mistake = (
        mistake
        or _shift_in_words(table, moves[:-1])
        or "the model is told the wrong time, or the sampler has another schedule"
    )
    where = f"{table.describe(row)} for a state at {table.clock.describe(reread.times[row])}"
    return table.fault(cause, f"{mistake}: {where}", row)


def _readings(table: Table, t_start: float) -> Iterator[tuple[str, str, Table]]:
    clock, named, end = table.clock, table.times[:-1], table.times[-1]
    inverts = end > table.start_time

    def at(times: Column) -> Table:
        times = np.clip(times, 0, clock.latest)
        return table.reread(np.append(times, end), table.start_time if inverts else times[0])

    flipped = table.reread(table.times, table.start_time, sign=-1)
    yield "prediction", "the prediction is used with the wrong sign", flipped
    for quantity, name in _NAMES.items():
        mistake = f"wrong prediction type: the model's output is used as if it were {name}"
        if quantity != table.quantities[0]:
            yield "prediction", mistake, table.reread(table.times, table.start_time, quantity)

    unit = 1 / clock.entries if clock.entries else 1e-3 * bool(clock.rounding)
    at_an_edge = (named <= 1.5 * unit) | (named >= clock.t_max - unit / 2)
    for shift in unit * np.outer(np.arange(1, _SHIFTS + 1), [1, -1]).ravel() if unit else ():
        mistake = _shift_in_words(table, np.full(2, shift))
        for moves in (shift, shift * ~at_an_edge)[
            : 1 + int(at_an_edge.any())
        ]:  # It may be clamped.
            if named[0] + np.ravel(moves)[0] <= clock.latest:
                yield "time", mistake, at(named + moves)
    if len(distinct := np.unique(named)[:: 1 if inverts else -1]) > 2:
        places = np.argmax(named[:, None] == distinct, axis=1)
        for first in (t_start, 2 * distinct[0] - distinct[1]):
            yield (
                "time",
                "the model is told the time of the next step",
                at(np.append(first, distinct)[places]),
            )
        last = 2 * distinct[-1] - distinct[-2]
        yield (
            "time",
            "the model is told the time of the step before",
            at(np.append(distinct[1:], last)[places]),
        )
    if not (clock.straight or table.fitted or inverts):
        for start in {t_start, table.start_time}:
            followed = table.following_the_states(start)
            if np.abs(followed.times - table.times).max() > clock.rounding:
                yield "time", "", followed


def _shift_in_words(table: Table, moves: Column) -> str:
    """Empty unless most calls are off by the same amount."""
    shift, entries = float(np.median(moves)), table.clock.entries
    if not np.median(np.abs(moves - shift)) < abs(shift) / 10:
        return ""
    sign = "-" if shift > 0 else "+"
    if entries is None:
        return f"the model is told t {sign} {abs(shift):.2g}"
    size = round(abs(shift) * entries, 1)
    return f"{'off by one, ' if size == 1 else ''}the model is told k {sign} {size:g}"


def is_one_part_from_exact(point: OnAPoint) -> bool:
    """Whether it would be exact with other noise, other weights or other strides."""
    table, rows = point.table, point.judged & point.table.is_step
    if rows.sum() < 3:
        return False
    signal, noise = point.from_an_exact_state()
    if table.noisy and table.stages == 1:
        like_ddim = point.keeps(table.sigma / np.maximum(table.before[2], 1e-100))
        if point.like_ddpm[rows].all() or like_ddim[rows].all():
            return True
    descending = point.exact_steps()[point.descends]
    if not table.remembers and descending.sum() >= max(2 / 3 * descending.size, 1):
        return True
    if not table.noisy and (point.noise_misfit[rows] <= 1).all():
        return True
    if not table.noisy and _has_exact_ends(point):
        wrong = point.first_wrong
        return point.time_of(wrong, point.signal[wrong], point.noise[wrong]) is not None
    # On a straight path, any step keeps the signal right, or ends at some time's marginal.
    if table.clock.straight or (table.fitted and table.noisy):
        return False
    # Where the noise hardly changes, any state looks like a marginal.
    first = point.first_wrong
    moved = abs(point.noise[first] - table.before[2][first]) > 3 * point.noise_slack[first]
    if moved and point.time_of(first, point.signal[first], point.noise[first]) is not None:
        return True
    marginals = (
        point.time_of(row, signal[row], noise[row]) is not None
        for row in np.flatnonzero(rows).tolist()
    )
    return bool((point.signal_misfit[rows] <= 1).all()) or all(marginals)


def likely_mistake(point: OnAPoint, fine: Table, critical: float) -> Fault | None:
    """For a sampler of order 1 that has no reason to pass. Its author may yet have meant this."""
    table, steps = point.table, Steps(point.table)
    rows = point.judged & table.is_step
    off = np.maximum(np.abs(point.signal / table.alpha - 1), np.abs(point.noise / table.sigma - 1))
    deterministic_stride = table.clock.straight and not (table.noisy or table.remembers)
    long_steps = np.append(table.churns, table.level[1:] * _LONG_STEP < table.level[:-1])
    begins_exactly = long_steps[: point.first_wrong].any() and not table.fitted
    nearly_exact = rows.any() and (off[rows & (table.alpha > 0)] < _AN_INDEX).all()
    if _has_exact_ends(point) or begins_exactly or nearly_exact:
        return point.first_fault()
    if not table.remembers and steps.has_one_part_of_euler(critical):
        return _euler_mistake(steps, point, fine)
    if deterministic_stride:
        return point.first_fault()
    return _discarded_noise(fine) if fine.remembers and fine.noisy else None


def _has_exact_ends(point: OnAPoint) -> bool:
    """Whether one call of every step is exact, though its other stages are not."""
    stages, right = point.table.stages, np.maximum(point.signal_misfit, point.noise_misfit) <= 1
    return stages > 1 and any(right[:-1][first::stages].all() for first in range(stages))


def _discarded_noise(table: Table) -> Fault | None:
    """Noise that a stage draws, and the next state does not carry on."""
    left = np.diag(table.carried @ table.added, -1) / np.diag(table.added)[:-1]
    drawn = (table.fresh > table.sigma / np.sqrt(table.calls))[:-1]
    if not (discarded := drawn & (np.abs(left) < 0.2)).sum() > drawn.sum() / 4:
        return None
    row = int(discarded.argmax())
    diagnosis = (
        f"its stages draw independent noise: {table.describe(row)}, and the noise in its state is "
        "not in the next one, so the order is 1"
    )
    return table.fault("noise", diagnosis, row)


def _euler_mistake(steps: Steps, point: OnAPoint, fine: Table) -> Fault:
    """A wrong factor shows in a sum of short steps, and a rate of another time in a long one."""
    if words := imbalance(Steps(fine).ratios(fine.in_window), fine.noisy):
        return Fault("step", fine.count, f"it is Euler's method but for one term: {words}")
    table = steps.table
    for row in np.flatnonzero(steps.readable & table.is_call & (steps.length != 0)).tolist():
        words = imbalance(steps.ratios(np.arange(table.calls + 1) == row), table.noisy)
        if words and not table.fitted:
            diagnosis = (
                f"it is Euler's method but for one term: in the step after call {row}, {words}"
            )
            return table.fault("step", f"{diagnosis}, as if a rate were read at another time", row)
    return point.first_fault()
