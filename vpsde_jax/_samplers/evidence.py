"""The runs of one sampler, each made when it is first needed."""

import math

import numpy as np
from scipy import special

from .._core.inputs import as_count
from .._core.memory import require_memory
from .accuracy import FLOW_ERROR, Measurement, MixtureRuns
from .exactness import OnAPoint
from .host_mixture import HostMixture
from .reading import read_table
from .runner import Raised, Run, Runner
from .table import Table
from .watched_model import REPLAYED_PATHS

DEFAULT_PATHS = 8192  # For a stochastic sampler.
_FEW_PATHS = 64
_TESTS = 10**4  # More than there are statistics in all runs together, which share the false alarms.
_ROUNDINGS = 80  # What a sampler's steps add up to, in units of its result's spacing.


class Evidence:
    """Tables, and measurements on the mixture, by step count."""

    def __init__(self, runner: Runner, paths: int | None, false_alarm: float):
        self.runner, self.judged = runner, list(runner.counts.judged)
        # How many standard errors a statistic may be off by chance.
        self.critical = float(-special.ndtri(false_alarm / (2 * _TESTS)))
        self.raised: dict[int, Raised] = {}
        self.measurements: dict[int, Measurement] = {}
        self._tables: dict[tuple[int, int], Table | None] = {}
        self._points: dict[int, OnAPoint] = {}

        self.first_count, self.first_run = self._first_run()
        twins = self._short_run(self.first_count, equal_starts=True) or self.first_run
        self.adaptive = not _same_times(twins, self.first_run)
        self.ignores_steps = self._ignores_steps()
        if self.ignores_steps and not runner.counts.chosen_by_caller:
            self.first_count = min(len(np.unique(self.first_run.times)), runner.counts.most)
            self.judged = [self.first_count]

        self.has_table = self.first_run.calls is not None and not self.adaptive
        self.has_table = self.table(self.first_count) is not None
        with np.errstate(all="ignore"):
            apart = np.ptp(twins.ends, axis=0).max() > 1e-4 * (0.1 + np.abs(twins.ends).max())
        self.stochastic = any(t.noisy for t in self.tables()) if self.has_table else bool(apart)
        most = np.inf if self.stochastic else REPLAYED_PATHS
        self.paths = int(min(paths or DEFAULT_PATHS, most))
        self.on_mixture = MixtureRuns(runner, self.stochastic, self.paths)

    def table(self, count: int, effort: int = 1) -> Table | None:
        """None if there is none. `effort` multiplies the samples of the noise."""
        if (count, effort) not in self._tables and self.has_table and count not in self.raised:
            calls = self.first_run.evaluations * (
                1 if self.ignores_steps else count / self.first_count
            )
            try:
                with np.errstate(all="ignore"):
                    earlier = self._tables.get((self.first_count, 1))
                    found = read_table(
                        self.runner, count, math.ceil(calls), self.critical, effort, earlier
                    )
            except Raised:  # If the dictated predictions are not the cause, `measurement` says so.
                found = None
            self._tables[count, effort] = found
        return self._tables.get((count, effort))

    def on_a_point(self, count: int) -> OnAPoint | None:
        if count not in self._points and (table := self.table(count)) is not None:
            self._points[count] = OnAPoint.of(table, self.critical)
        return self._points.get(count)

    def tables(self) -> list[Table]:
        """Those of the judged counts."""
        return [table for count in self.judged if (table := self.table(count)) is not None]

    def finest_table(self) -> Table:
        """The one with the shortest steps among those that have been read."""
        return max(filter(None, self._tables.values()), key=lambda table: table.count)

    def measurement(self, count: int) -> Measurement | None:
        """None if the sampler raises at a count that the caller did not give."""
        if count not in self.measurements and count not in self.raised:
            runner = self.runner
            table = self.table(count) if count in self.judged else self._tables.get((count, 1))
            try:
                start = runner.t_start if table is None else table.start_time
                found = self.on_mixture.measure(count, start, runner.t_end)
                if table is None and found.run.times.size:
                    own = runner.start_for(found.run.times[0])
                    found = (
                        found if own == start else self.on_mixture.measure(count, own, runner.t_end)
                    )
                self.measurements[count] = found
            except Raised as raised:
                self._note(count, raised)
        return self.measurements.get(count)

    def finite_measurement(self, count: int) -> Measurement | None:
        found = self.measurement(count)
        return found if found is not None and np.isfinite(found.run.ends).all() else None

    @property
    def rounding(self) -> float:
        """The error, in σ, that the arithmetic of a run may add up to."""
        spacing = max(found.run.spacing for found in self.measurements.values())
        return max(_ROUNDINGS * spacing, FLOW_ERROR)

    def is_linear(self) -> bool:
        """Whether the tables are the sampler: exact ones, which replay its runs on the mixture."""
        tables = self.tables()
        return bool(tables) and all(not t.fitted and (t.noisy or self._replays(t)) for t in tables)

    def _replays(self, table: Table) -> bool:
        found = self.finite_measurement(table.count)
        if found is None or self.stochastic:
            return True
        if found.run.calls is None or len(found.run.calls) != table.calls:
            return False
        predictions = np.array([call.predictions.ravel() for call in found.run.calls])
        replayed = table.start[-1] * found.starts.ravel() + table.weights[-1, :-1] @ predictions
        # Rounding is largest early on, and the table passes it on as it does the predictions.
        rounding = 10 * table.rounding[-1] + np.abs(table.weights[-1]) @ (
            table.rounding / np.maximum(table.alpha, 1e-3)
        )
        return bool(np.abs(replayed - found.run.ends.ravel()).max() <= 4 * rounding)

    def _note(self, count: int, raised: Raised) -> None:
        counts = self.runner.counts
        if counts.chosen_by_caller and count in counts.judged:
            raise raised
        self.raised[count] = raised

    def _short_run(self, count: int, equal_starts: bool = False) -> Run | None:
        runner, random = self.runner, self.runner.random(3)
        clean = runner.data.sample(random, 1 if equal_starts else _FEW_PATHS)
        alpha, sigma = runner.clock.alpha(runner.t_start), runner.clock.sigma(runner.t_start)
        x = alpha * clean + sigma * random.normal(size=clean.shape)
        try:
            return runner.run(np.broadcast_to(x, (_FEW_PATHS, x.shape[1])), count)
        except Raised as raised:
            self._note(count, raised)
            return None

    def _first_run(self) -> tuple[int, Run]:
        """A count that works, and its run. One step draws no noise, and a few may blow up."""
        usual_first = sorted(self.judged, key=lambda count: (count < 30, abs(count - 30)))
        found = None
        for count in [*usual_first, *self.runner.counts.within_table((100, 1000))]:
            if count not in self.raised and (run := self._short_run(count)) is not None:
                found = found or (count, run)
                if run.complaint or np.isfinite(run.ends).all():
                    found = count, run
                    break
        if found is None:
            raise next(iter(self.raised.values()))
        if set(self.judged) <= set(self.raised):
            self.judged = [*self.judged, found[0]]
        return found

    def _ignores_steps(self) -> bool:
        """Whether another count leads to the same calls, as with an adaptive solver."""
        other = 4 if self.first_count != 4 else 7
        if self.first_run.evaluations < 4 or other > self.runner.counts.most:
            return False
        run = self._short_run(other)
        if run is None or not self.adaptive:
            return run is not None and _same_times(run, self.first_run)
        # An adaptive sampler with noise never repeats its times.
        return 2 / 3 < run.evaluations / self.first_run.evaluations < 3 / 2


def as_paths(paths: int, data: HostMixture) -> int:
    """A number of samples whose errors can be measured in the memory that there is."""
    paths = as_count(paths, "paths", 10**9, least=2)
    require_memory((paths, 8, *data.means.shape), np.float64, "Use fewer paths.")
    return paths


def _same_times(one: Run, other: Run) -> bool:
    return np.array_equal(np.unique(one.times), np.unique(other.times), equal_nan=True)
