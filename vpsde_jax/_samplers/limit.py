"""Where a sampler's errors go as its steps get shorter, and how fast."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from .accuracy import distances
from .evidence import Evidence
from .exactness import OnAPoint
from .table import FLOAT32, Table

Vector = Float[np.ndarray, "*errors"]

# Each count is twice the last, and divides 1000, so that a fixed stride is no obstacle.
_LADDERS = ((25, 50, 100, 200), (125, 250, 500))
# For a high order, whose errors soon sink into rounding.
SHORT_LADDER = (5, 10, 20, 40, 80, 160)
# A limit this near, in σ, counts as the right one. Usual ways to round times and rates move it by
# half as much. Distances on the mixture are larger, since the flow stretches between its modes.
TABLE_FLOOR, MIXTURE_FLOOR = 0.01, 0.02
_STILL_TO_COME = 1.5  # Times the last change, if the order is at least 3/4.
EFFORT = 8  # Where the law is all there is to go by, noise is sampled this many times as much.
ORDER_SLACK = 0.4  # A slope at a finite count is this near the order.
SECOND_ORDER = 2 - ORDER_SLACK
_NEGLIGIBLE = 0.01  # Error times count: 1/50 of DDIM's. A fit is 10 times as blurred.
_STRAY = 1.0  # In σ.
# In the data's std: the σ/α at which errors are read, and that of data on which they are smooth.
_LEVELS, _WIDE = (1.5, 20), 2.5
_BAND = 0.35  # In log σ/α: a few steps wide.
_TABLE_ROUNDING = 3e-6


class Errors(NamedTuple):
    """Signed, and with a bound on what chance or rounding may have added to each."""

    values: Vector
    noise: Vector


class Limit(NamedTuple):
    status: Literal["right", "wrong", "open"]
    reach: float  # How far from the right limit, in σ, it is known to be at most.
    counts: tuple[int, ...]
    errors: tuple[float, ...]  # The size of the error at each count.
    strays: float = 0.0  # The share of points that stay far off.


def ladders(evidence: Evidence) -> list[tuple[int, ...]]:
    """The usual counts, as far as the table goes."""
    most = evidence.runner.counts.most
    usual: list[tuple[int, ...]] = [ladder for ladder in _LADDERS if ladder[-1] <= most]
    return usual or [tuple(max(most // divisor, 1) for divisor in (4, 2, 1))]


def on_the_way(
    table: Table, evidence: Evidence, width: float, period: int = 0
) -> tuple[Errors, Errors]:
    """The errors of the mean and of the std at three levels of noise, on data from N(s, s²).

    s is `width` times the data's std. A stage may be further off than the end of its step, so only
    the best of each `period` calls counts.
    """
    runner, size = evidence.runner, width * evidence.runner.data.typical_std()
    low, high = np.sort(runner.clock.level(np.array([runner.t_start, runner.t_end])))
    middle, bounds = np.sqrt(low * high), np.array(_LEVELS) * runner.data.typical_std()
    first, last = np.log(bounds.clip(min(3 * low, middle), max(high / 3, middle)))
    centres = np.linspace(first, last, 3)
    logs = -(((np.log(table.level + 1e-100) - centres[:, None]) / _BAND) ** 2) / 2
    law, period = table.law(size**2), period or table.stages
    found = []
    for phase in range(min(period, table.calls)):
        chosen = np.where(table.is_call & (np.arange(len(logs.T)) % period == phase), logs, -np.inf)
        weights = np.exp(chosen - chosen.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True) * np.maximum(law.right_std, 1e-100)
        mean = Errors(weights @ (law.mean - table.alpha) * size, weights @ law.mean_error * size)
        std = Errors(
            weights @ (law.std - law.right_std), np.linalg.norm(weights @ law.std_errors, axis=1)
        )
        found.append((mean, std))
    best = min(found, key=lambda both: np.linalg.norm([each.values for each in both]))
    rounding = _TABLE_ROUNDING * max(table.spacing / FLOAT32, 1)
    mean, std = (Errors(each.values, evidence.critical * each.noise + rounding) for each in best)
    return mean, std


def joined(*parts: Errors) -> Errors:
    return Errors(*map(np.concatenate, zip(*parts, strict=True)))


def at_the_end(table: Table, evidence: Evidence) -> Errors:
    """The errors of the result's mean and std, on data as narrow as a mode of the mixture."""
    size = evidence.runner.data.typical_std()
    law = table.law(size**2)
    values = [(law.mean[-1] - table.alpha[-1]) * size, law.std[-1] - law.right_std[-1]]
    noise = [law.mean_error[-1] * size, np.linalg.norm(law.std_errors[-1])]
    return Errors(*np.array([values, np.multiply(noise, evidence.critical)]) / law.right_std[-1])


def table_errors(table: Table, evidence: Evidence) -> Errors:
    parts = (*on_the_way(table, evidence, 1), *on_the_way(table, evidence, _WIDE))
    return joined(*parts, at_the_end(table, evidence))


def table_floor(tables: list[Table], evidence: Evidence) -> Vector:
    """How far each of `table_errors` may be off for good, given tables at doubling counts."""
    end = _end_allowance(evidence, [table.times[:-1] for table in tables])
    early = end if evidence.runner.inverts else 0  # Its end at the data comes first.
    return (
        TABLE_FLOOR + _corrector_allowance(tables[-1]) + np.append(np.full(12, early), [end, end])
    )


def mixture_floor(evidence: Evidence, counts: Sequence[int]) -> float:
    table = evidence.table(evidence.first_count)
    corrector = 0.0 if table is None else _corrector_allowance(table)
    times = [evidence.measurements[count].run.times for count in counts]
    return MIXTURE_FLOOR + corrector + _end_allowance(evidence, times)


def _corrector_allowance(table: Table) -> float:
    """A Langevin step that moves a share δ of the way adds δ/4 to the std, at any step count."""
    return (
        float(np.quantile(1 - table.kept[table.corrects], 0.8)) / 2 if table.corrects.any() else 0.0
    )


def _end_allowance(evidence: Evidence, times: list[Vector]) -> float:
    """A sampler may stop just short of the data, or go there in one step from a little noise."""
    runner = evidence.runner
    if min(runner.t_start, runner.t_end) > 0:
        return 0.0
    lasts = [
        runner.clock.level(each.min(initial=runner.t_start * bool(each.size))) for each in times
    ]
    # Only what more steps would leave of that noise counts, and only up to a quarter of the std.
    left = (2 * lasts[-1] ** 2 - lasts[0] ** 2) / runner.data.typical_std() ** 2
    return evidence.on_mixture.end_slack + 2 * float(np.clip(left, 0, 1 / 16))


def table_limit(evidence: Evidence, effort: int) -> Limit | None:
    """None if the sampler has no tables at the usual counts."""
    limit = None
    for ladder in ladders(evidence):
        tables = [evidence.table(count, effort) for count in ladder[-2:]]
        if (coarse := tables[0]) is not None and (fine := tables[1]) is not None:
            errors = [table_errors(table, evidence) for table in (coarse, fine)]
            limit = _limit(
                ladder[-2:], errors, table_floor([coarse, fine], evidence), by_points=False
            )
        if limit is None or limit.status == "right":
            break
    return limit


def mixture_limit(evidence: Evidence) -> Limit | None:
    """The same from runs on the mixture, for a sampler that its tables do not show whole."""
    limit = None
    for ladder in ladders(evidence):
        found = [evidence.finite_measurement(count) for count in ladder[-2:]]
        if all(found):
            errors = [mixture_errors(evidence, count) for count in ladder[-2:]]
            limit = _limit(
                ladder[-2:], errors, mixture_floor(evidence, ladder[-2:]), not evidence.stochastic
            )
        if limit is None or limit.status == "right":
            break
    return limit


def mixture_errors(evidence: Evidence, count: int) -> Errors:
    found = evidence.measurements[count]
    noise = 0 * found.errors if found.standard_errors is None else found.standard_errors
    return Errors(found.errors, evidence.critical * noise)


def _limit(
    counts: tuple[int, ...], errors: list[Errors], floor: Vector | float, by_points: bool
) -> Limit:
    """Richardson's extrapolation. Any order from 3/4 up puts the limit between two known points."""
    (coarse, coarse_noise), (fine, fine_noise) = errors
    furthest = fine + _STILL_TO_COME * (fine - coarse)
    gap = np.abs(np.clip(0, np.minimum(fine, furthest), np.maximum(fine, furthest)))
    first_order = np.minimum(np.abs(fine), np.abs(2 * fine - coarse))
    noise = np.hypot((1 + _STILL_TO_COME) * fine_noise, _STILL_TO_COME * coarse_noise)

    def size(values: Vector) -> float:
        return float(distances(values).mean() if by_points else np.abs(values).max())

    def exceeds(values: Vector) -> bool:
        return not (size(values) <= np.max(floor) if by_points else (values <= floor + noise).all())

    # A point that stays far off as the steps double is not one that lies between two modes.
    strays = np.mean((gap > _STRAY) & (np.abs(fine - coarse) < _STRAY / 10)) if by_points else 0.0
    strays *= strays >= 0.01
    wrong = exceeds(gap) or strays > 0
    status: Literal["right", "wrong", "open"] = (
        "wrong" if wrong else "open" if exceeds(first_order) else "right"
    )
    return Limit(
        status, float(np.median(floor + noise)), counts, (size(coarse), size(fine)), float(strays)
    )


def order_of(errors: list[Errors]) -> float:
    """The order that errors at doubling counts show last, or NaN if their noise hides it.

    It compares the changes from count to count, in which an error that all share cancels.
    """
    changes = [
        np.linalg.norm(a.values - b.values) for a, b in zip(errors, errors[1:], strict=False)
    ]
    noises = [
        np.linalg.norm(np.hypot(a.noise, b.noise)) for a, b in zip(errors, errors[1:], strict=False)
    ]
    seen = [i for i, change in enumerate(changes) if change > noises[i]]
    if not seen:
        return np.nan
    last = seen[-1]
    slope = np.log2(changes[last - 1] / changes[last]) if last else np.nan
    # A change that has sunk into the noise has fallen at least that far.
    least = np.log2(changes[last] / noises[last + 1]) if last + 1 < len(changes) else np.nan
    return float(np.fmax(slope, least) if last else least if least >= SECOND_ORDER else np.nan)


def table_order(evidence: Evidence, ladder: tuple[int, ...], exact: bool) -> float:
    """The order on the way, as far as no sampled noise hides it. The last step's may be lower."""
    points = list(filter(None, map(evidence.on_a_point, ladder)))
    if len(points) < len(ladder):
        return np.nan
    calibrates = exact and not any(point.table.fitted for point in points)

    def read(point: OnAPoint) -> Table:
        table = point.table
        # Times that follow the states would hide the errors of a sampler that is not exact.
        if not (exact or point.exact):
            return evidence.table(table.count) or table
        return point.calibrated() if calibrates and table.noisy else table

    found = [read(point) for point in points]

    def errors(table: Table, period: int) -> Errors:
        mean, std = on_the_way(table, evidence, _WIDE, period)
        return joined(mean, std) if calibrates or not table.noisy else mean

    # If `steps` counts calls, a step of two or three stages shows in a far smaller error.
    period = 0
    if found[-1].stages == 1:
        sizes = {p: np.linalg.norm(errors(found[-1], p).values) for p in (0, 2, 3)}
        period = min(sizes, key=lambda p: float(sizes[p]) * (2 if p else 1))
    each = [errors(table, period) for table in found]
    # Until the steps shorten in proportion, only the last errors themselves show the order.
    coarse, fine, noise = map(np.linalg.norm, (each[-2].values, each[-1].values, each[-1].noise))
    order, direct = order_of(each), np.log2(coarse / (fine + noise))
    bounds = [np.linalg.norm(errors.values) + np.linalg.norm(errors.noise) for errors in each]
    negligible = min(np.multiply(bounds, ladder)) < _NEGLIGIBLE * (10 if found[-1].fitted else 1)
    if (direct >= SECOND_ORDER or negligible) and not order >= SECOND_ORDER:
        return 2.0
    # Changes that do not shrink are those of a fit's own bias.
    return np.nan if found[-1].fitted and order < 0.5 else order


def noise_has_order_2(evidence: Evidence, ladder: tuple[int, ...]) -> bool:
    """Whether four times the steps leave at most a ninth of the error in the std."""
    coarse, fine = (evidence.table(count, EFFORT) for count in (ladder[0], ladder[2]))
    if coarse is None or fine is None:
        return False
    before, after = (on_the_way(table, evidence, 1)[1] for table in (coarse, fine))
    return bool((np.abs(after.values) - after.noise).max() <= np.abs(before.values).max() / 9)


def mixture_order(evidence: Evidence) -> float:
    """The order of a deterministic sampler's result."""
    errors: list[Vector] = []
    for count in SHORT_LADDER:
        found = evidence.finite_measurement(count) if count <= evidence.runner.counts.most else None
        if found is None:
            errors = [] if count < SHORT_LADDER[2] else errors
            continue
        # Points between two modes would swamp a root mean square. Much of the rounding cancels.
        errors.append(found.errors)
    if len(errors) < 3:
        return np.nan
    changes = np.cumsum([0, *(distances(step).mean() for step in np.diff(errors, axis=0))])
    return order_of(
        [Errors(np.array([total]), np.array([evidence.rounding / 4])) for total in changes]
    )
