"""What kind of method a sampler's tables show, and the mistakes in its steps."""

import functools

import numpy as np

from . import faults, repairs
from .euler import Steps
from .evidence import Evidence
from .exactness import OnAPoint
from .outcome import Fault
from .table import Mask, Table

_LONG_STEPS, _MOST_LONG_STEPS = 7, 30  # Counts at which no general solver looks exact.
_DIVIDING_COUNT = 25  # It divides 1000, so a fixed stride is right there.
_INVERSION = "DDIM's inversion"


class Method:
    """A sampler on one-point data, at each judged count."""

    def __init__(self, evidence: Evidence):
        self.evidence, critical = evidence, evidence.critical
        self.points = list(filter(None, map(evidence.on_a_point, evidence.judged)))
        self.exact = all(point.exact for point in self.points)
        self.remembers = any(point.table.remembers for point in self.points)
        self._names = [
            None if self.exact else _known_method(t, critical) for t in evidence.tables()
        ]
        # The first-order method that it follows at every count. Long steps tell them apart best.
        self.name = self._names[0] if all(self._names) else None

    @property
    def reason(self) -> str | None:
        """Why its steps are right, if they show that by themselves."""
        if not self.exact:
            return self.name and f"The sampler's steps are those of {self.name}."
        counts = ", ".join(str(point.table.count) for point in self.points)
        return f"With {counts} steps, the sampler is exact on a point at every call of the model."

    @functools.cached_property
    def first_unexplained(self) -> OnAPoint:
        """The first count that is neither exact nor a known method, if there is one."""
        pairs = zip(self.points, self._names, strict=True)
        return min(pairs, key=lambda pair: (pair[0].exact, pair[1] is not None))[0]

    @functools.cached_property
    def long_steps(self) -> OnAPoint:
        """The same, or one with fewer steps if those are short."""
        first = self.first_unexplained
        point = self._at(_LONG_STEPS) if first.table.count > _MOST_LONG_STEPS else None
        return first if point is None or point.exact else point

    def fault(self) -> Fault | None:
        """The first that needs no further counts to be seen."""
        evidence, runner = self.evidence, self.evidence.runner
        for table in evidence.tables():
            fault = faults.wrong_start(table, runner) or faults.wrong_noise(
                table, evidence.critical
            )
            if fault is not None:
                return fault
        fault = self._wrong_end() if self.reason else self._mistake()
        return fault or faults.skipped_noise(evidence) or faults.blow_up(evidence, self.exact)

    def _wrong_end(self) -> Fault | None:
        if not self.exact:
            return Steps(self.evidence.tables()[-1]).wrong_end()
        for point in self.points:
            if fault := point.wrong_end():
                # In a fit, a wrong index may show only in the last step, which draws no noise.
                return (point.table.fitted and self._misreading(point)) or fault
        return None

    def _mistake(self) -> Fault | None:
        if _INVERSION in self._names:
            return self._wrong_inversion()
        point = self.long_steps
        long = point.table.count <= _MOST_LONG_STEPS
        # In short steps, a method of high order would look exact under some reading.
        if (long or not self.remembers) and (fault := self._misreading(point)):
            # So would a few steps by coincidence, so it must hold at the next count too.
            later = (each for each in self.points if point.table.count < each.table.count)
            following = next(later, point)
            if (
                following.table.count > _MOST_LONG_STEPS
                or following.exact
                or self._misreading(following)
            ):
                return fault
        if fault := Steps(self.points[-1].table).wrong_corrector(self.evidence.critical):
            return fault
        if long and (self._is_exact_at_some_count() or repairs.is_one_part_from_exact(point)):
            return self.first_unexplained.first_fault()
        return None

    def _wrong_inversion(self) -> Fault | None:
        """One that is DDIM's inversion at some counts only."""
        table = self.evidence.tables()[self._names.index(None)]
        if (inversion := _as_inversion(table, self.evidence.critical)) is None:
            return None
        row, describe = int(inversion[1].argmax()), table.clock.describe
        step = f"from {describe(table.times[row - 2])} to {describe(table.times[row - 1])}"
        diagnosis = f"wrong stride or spacing: the step after call {row} is not DDIM's {step}"
        return table.fault("time", diagnosis, row)

    def _is_exact_at_some_count(self) -> bool:
        """Then it is meant to be at all. With sampled noise, that takes longer steps to show."""
        most = _LONG_STEPS if self.evidence.stochastic else _MOST_LONG_STEPS
        others = [] if self.evidence.stochastic else [self._at(_DIVIDING_COUNT)]
        points = (each for each in [*self.points, *others] if each and each.table.count <= most)
        return any(point.exact and point.descends.sum() > 2 for point in points)

    def _misreading(self, point: OnAPoint) -> Fault | None:
        evidence = self.evidence
        as_named = evidence.table(point.table.count) or point.table
        return repairs.misreading(as_named, evidence.runner.t_start, evidence.critical)

    def _at(self, count: int) -> OnAPoint | None:
        evidence = self.evidence
        takes = count <= evidence.runner.counts.most and not evidence.ignores_steps
        return evidence.on_a_point(count) if takes else None


def _as_inversion(table: Table, critical: float) -> tuple[OnAPoint, Mask] | None:
    """The table read as DDIM's inversion, which tells the model the time that it is going to.

    The mask is of the steps that are then wrong. Where the first begins is a matter of convention.
    """
    if table.times[-1] < table.start_time or table.remembers or table.noisy or table.calls < 3:
        return None
    named = table.times[:-1]
    point = OnAPoint(table.reread(np.append(named[0], named), named[0]), critical)
    later = (np.arange(table.calls + 1) > 1) & (point.table.before[2] > 0)
    return point, later & ~point.exact_steps()


def _known_method(table: Table, critical: float) -> str | None:
    inversion = _as_inversion(table, critical)
    return _INVERSION if inversion and not inversion[1].any() else Steps(table).method(critical)
