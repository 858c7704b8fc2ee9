"""The step counts at which a sampler is run, and what its runs show at each of them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from .._core.formatting import Row
from .._core.inputs import MAX_STEPS, as_count, as_finite
from .._core.memory import require_memory
from .exactness import OnAPoint
from .host_mixture import FLOW_ERROR, Points, distances
from .reading import read_table
from .runner import KEPT_PATHS, Raised, Run, Runner
from .table import Table

# 7, 13 and 30 do not divide 1000, which is where fixed strides go wrong.
_DEFAULT_COUNTS = (4, 7, 13, 20, 30, 50)
_USUAL_COUNT = 30  # The first run is near this: one step draws no noise, and a few may blow up.
FEWEST_FOR_A_LIMIT = 100  # With fewer steps, a right sampler may not be near its limit.
DEFAULT_PATHS = 8192  # For a stochastic sampler.
_FEW_PATHS = 64  # For a run that only has to show how the sampler behaves.
_TESTS = 10**4  # More than there are statistics in all runs together, which share the false alarms.
_ROUNDINGS = 80  # What a sampler's steps add up to, in units of its result's spacing.


class StepCounts:
    """The caller's `steps`: none, counts, or arrays of times."""

    def __init__(self, steps: Any, entries: int | None):
        self.chosen_by_caller = steps is not None
        self.most = entries or MAX_STEPS
        self._grids: dict[int, np.ndarray] = {}
        if steps is None:
            self.judged = self.at_most_entries(_DEFAULT_COUNTS)
            return
        items = list(steps) if isinstance(steps, list | tuple) or np.ndim(steps) else [steps]
        if not items:
            raise ValueError("steps is empty. Give at least one step count.")
        if all(np.ndim(item) == 0 for item in items):
            if len(items) == 1 or np.asarray(items).dtype.kind != "f":
                self.judged = sorted({as_count(item, "steps", MAX_STEPS) for item in items})
                return
            items = [steps]  # One array of times.
        for item in items:
            if as_finite(item, "steps", np.float64).ndim != 1 or len(item) < 2:
                raise ValueError(
                    "steps must hold either counts or arrays of two or more times, but has an "
                    f"entry of shape {np.shape(item)}."
                )
            if len(item) - 1 in self._grids:
                raise ValueError(
                    f"Two arrays in steps have {len(item)} times. Judge them in separate calls."
                )
            self._grids[len(item) - 1] = np.asarray(item)
        self.judged = sorted(self._grids)

    def at_most_entries(self, counts: Iterable[int]) -> list[int]:
        return sorted({min(count, self.most) for count in counts})

    def argument(self, count: int) -> Any:
        """The count, or if the caller gave times, that many steps spaced as the finest array is."""
        if not self._grids:
            return count
        if count in self._grids:
            return self._grids[count].copy()
        finest = max(self._grids)
        grid = self._grids[finest]
        times = np.interp(np.linspace(0, finest, count + 1), np.arange(finest + 1), grid)
        return (times.round() if grid.dtype.kind in "iu" else times).astype(grid.dtype)


class MixtureRun(NamedTuple):
    """A run with ideal predictions for the mixture. Errors are in σ, the std of a typical mode."""

    run: Run
    starts: Points
    start_time: float
    # Signed: each point's offset from the exact flow, or if the sampler draws noise, the errors in
    # some moments of its law.
    errors: Float[np.ndarray, "n m"]
    standard_errors: Float[np.ndarray, "n m"]
    error: float  # The mean distance from the flow, or the largest error in a moment.
    columns: Row  # For the report.

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.run.ends).all())


class Runs:
    """One sampler's tables and runs on the mixture, by count. Each is made when first needed.

    Attributes:
        judged: The counts at which the sampler must be right. Others serve to find its limit.
        critical: How many standard errors a statistic may be off by chance.
        adaptive: Whether the times of its calls depend on the states.
        ignores_steps: Whether another count leads to the same calls.
        raised: The counts at which it raises, which are left out.
    """

    def __init__(self, runner: Runner, counts: StepCounts, paths: int | None, false_alarm: float):
        if paths is not None:
            paths = as_count(paths, "paths", 10**9, least=2)
            require_memory((paths, 8, *runner.data.means.shape), np.float64, "Use fewer paths.")
        self.runner, self.schedule, self.data = runner, runner.schedule, runner.data
        self.counts, self.judged = counts, list(counts.judged)
        self.critical = float(-special.ndtri(false_alarm / (2 * _TESTS)))
        self.unit = self.data.typical_std(*self.schedule.at(runner.t_end)[1:])
        self.raised: dict[int, Raised] = {}
        self.mixture_runs: dict[int, MixtureRun] = {}
        self._tables: dict[tuple[int, int], Table | None] = {}
        self._points: dict[int, OnAPoint] = {}
        self._flows: dict[tuple[float, float], Points] = {}
        self._draws: dict[int, tuple[Points, Points]] = {}

        self.first_count, self._first_run = self._find_first_run()
        twins = self._short_run(self.first_count, equal_starts=True) or self._first_run
        self.adaptive = not _same_times(twins, self._first_run)
        self.ignores_steps = self._ignores_steps()
        if self.ignores_steps and not counts.chosen_by_caller:
            self.first_count = min(len(np.unique(self._first_run.times)), counts.most)
            self.judged = [self.first_count]

        self.has_table = self._first_run.calls is not None and not self.adaptive
        if self.table(self.first_count) is None:
            self.has_table = False
            rounding = 1e-4 * (0.1 + np.abs(twins.ends).max())
            self.stochastic = bool(np.ptp(twins.ends, axis=0).max() > rounding)
        else:
            self.stochastic = any(table.noisy for table in self.tables(self.judged))
        paths = paths or DEFAULT_PATHS
        self.paths = paths if self.stochastic else min(paths, KEPT_PATHS)

    def table(self, count: int, effort: int = 1) -> Table | None:
        """None if there is none. `effort` multiplies the samples of the noise."""
        if (count, effort) not in self._tables and self.has_table and count not in self.raised:
            growth = 1 if self.ignores_steps else count / self.first_count
            calls = math.ceil(self._first_run.evaluations * growth)
            earlier = self._tables.get((self.first_count, 1))
            try:
                found = read_table(self.runner, count, calls, self.critical, effort, earlier)
            except Raised:  # If the dictated predictions are not the cause, `on_mixture` says so.
                found = None
            self._tables[count, effort] = found
        return self._tables.get((count, effort))

    def tables(self, counts: Iterable[int], effort: int = 1) -> list[Table]:
        """Those that there are."""
        return [table for count in counts if (table := self.table(count, effort))]

    def finest_table(self) -> Table:
        """The one with the shortest steps among those that have been read."""
        return max(filter(None, self._tables.values()), key=lambda table: table.count)

    def on_a_point(self, count: int) -> OnAPoint | None:
        if count not in self._points and (table := self.table(count)):
            self._points[count] = OnAPoint.of(table, self.critical)
        return self._points.get(count)

    def on_mixture(self, count: int) -> MixtureRun | None:
        """None if the sampler raises at a count that the caller did not give."""
        if count not in self.mixture_runs and count not in self.raised:
            table = self.table(count) if count in self.judged else self._tables.get((count, 1))
            try:
                start = self.runner.t_start if table is None else table.start_time
                found = self.measure(count, start, self.paths)
                if table is None and found.run.times.size:  # Only now is its own start known.
                    own_start = self.runner.start_for(found.run.times[0])
                    if own_start != start:
                        found = self.measure(count, own_start, self.paths)
                self.mixture_runs[count] = found
            except Raised as raised:
                self._leave_out(count, raised)
        return self.mixture_runs.get(count)

    def measure(self, count: int, start: float, paths: int) -> MixtureRun:
        """A run from the exact marginal at `start`, with the same draws at every count."""
        run = self.runner.run(self._starts(start, paths), count)
        return self.compare(run, start, self.runner.t_end)

    def compare(self, run: Run, start: float, end: float) -> MixtureRun:
        starts = self._starts(start, len(run.ends))
        if not self.stochastic:
            errors = (run.ends - self.exact_flow(start, end)) / self.unit
            each = distances(errors)
            columns = {"mean_error": each.mean(), "largest_error": each.max()}
            return MixtureRun(run, starts, start, errors, 0 * errors, each.mean(), columns)
        moments = self.data.moment_terms(run.ends, *self.schedule.at(end)[1:])
        stds = moments.variances / 2  # Half the error in a variance is the error in its std.
        terms = np.vstack(
            [moments.weights, moments.means, stds, stds.mean(axis=0), moments.diagonal / 2]
        )
        columns = {
            "mean_shift": np.abs(moments.means.mean(axis=1)).max(),
            "std_error": np.sqrt(max(1 + moments.variances.mean(), 0)) - 1,
            "weight_error": np.abs(moments.weights.mean(axis=1)).max(),
        }
        errors, noise = terms.mean(axis=1)[:, None], terms.std(axis=1)[:, None] / len(starts) ** 0.5
        return MixtureRun(run, starts, start, errors, noise, np.abs(errors).max(), columns)

    def exact_flow(self, start: float, end: float) -> Points:
        """Where it takes the starts of a run on the mixture."""
        if (start, end) not in self._flows:
            _, alphas, sigmas = self.schedule.at(np.array([start, end]))
            starts = self._starts(start, self.paths)
            self._flows[start, end] = self.data.exact_flow(starts, alphas, sigmas)
        return self._flows[start, end]

    @property
    def last_count(self) -> int:
        """The largest judged count that has been run."""
        return max(set(self.judged) & set(self.mixture_runs))

    @property
    def rounding(self) -> float:
        """The error, in σ, that the arithmetic of a run may add up to."""
        spacing = max(found.run.spacing for found in self.mixture_runs.values())
        return max(_ROUNDINGS * spacing, FLOW_ERROR)

    def is_linear(self) -> bool:
        """Whether the tables are the whole sampler: exact ones, which replay its mixture runs."""
        counts = self.judged
        # A few steps end before the predictions grow sharp enough to be clipped.
        too_few = counts[-1] < _USUAL_COUNT <= self.counts.most
        if too_few and not (self.stochastic or self.ignores_steps):
            counts = [*counts, _USUAL_COUNT]
        tables = self.tables(counts)
        return bool(tables) and all(not table.fitted and self._replays(table) for table in tables)

    def _replays(self, table: Table) -> bool:
        # Noise cannot be replayed. A noisy table was checked at the data's size when it was read.
        found = None if self.stochastic else self.on_mixture(table.count)
        if found is None or not found.finite:
            return True
        if found.run.calls is None or len(found.run.calls) != table.calls:
            return False
        predictions = np.array([call.predictions.ravel() for call in found.run.calls])
        replayed = table.start[-1] * found.starts.ravel() + table.weights[-1, :-1] @ predictions
        # Rounding is largest early on, and the table passes it on as it does the predictions.
        passed_on = np.abs(table.weights[-1]) @ (table.rounding / np.maximum(table.alpha, 1e-3))
        rounding = 4 * (10 * table.rounding[-1] + passed_on)
        return bool(np.abs(replayed - found.run.ends.ravel()).max() <= rounding)

    def _starts(self, time: float, paths: int) -> Points:
        if paths not in self._draws:
            random = self.runner.random(1)
            clean = self.data.sample(random, paths)
            self._draws[paths] = clean, random.normal(size=clean.shape)
        (clean, noise), at = self._draws[paths], self.schedule.at(time)
        return (at.alpha * clean + at.sigma * noise).astype(np.float32)

    def _leave_out(self, count: int, raised: Raised) -> None:
        if self.counts.chosen_by_caller and count in self.counts.judged:
            raise raised
        self.raised[count] = raised

    def _short_run(self, count: int, equal_starts: bool = False) -> Run | None:
        x = self._starts(self.runner.t_start, _FEW_PATHS)
        try:
            return self.runner.run(np.broadcast_to(x[0], x.shape) if equal_starts else x, count)
        except Raised as raised:
            self._leave_out(count, raised)
            return None

    def _find_first_run(self) -> tuple[int, Run]:
        """A count that works, with a finite result if there is such a count, and its run."""
        judged = sorted(self.judged, key=lambda n: (n < _USUAL_COUNT, abs(n - _USUAL_COUNT)))
        found = None
        for count in [*judged, *self.counts.at_most_entries((FEWEST_FOR_A_LIMIT, 1000))]:
            if count not in self.raised and (run := self._short_run(count)) is not None:
                if run.complaint or np.isfinite(run.ends).all():
                    found = count, run
                    break
                found = found or (count, run)
        if found is None:
            raise next(iter(self.raised.values()))
        if set(self.judged) <= set(self.raised):
            self.judged.append(found[0])
        return found

    def _ignores_steps(self) -> bool:
        first, other_count = self._first_run, 4 if self.first_count != 4 else 7
        if first.evaluations < 4 or other_count > self.counts.most:
            return False
        if (other := self._short_run(other_count)) is None:
            return False
        if self.adaptive:  # With noise it never repeats its times, so its work must do.
            return 2 / 3 < other.evaluations / first.evaluations < 3 / 2
        return _same_times(other, first)


def _same_times(one: Run, other: Run) -> bool:
    return np.array_equal(np.unique(one.times), np.unique(other.times), equal_nan=True)
