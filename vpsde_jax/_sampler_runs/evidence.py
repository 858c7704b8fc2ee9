"""The runs of one sampler, each made when it is first needed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._laws.mixture import Mixture
from .accuracy import Gauge, Measurement
from .host_mixture import HostMixture
from .runner import Refusal, Run, Runner
from .trace import Trace
from .tracer import Tracer

_TWINS = 16
POINTS = 512  # How many states a deterministic sampler is given.
# For a stochastic sampler's limit: quickly at given counts, and more sharply by default.
_QUICK_PATHS, DEFAULT_PATHS = 8192, 32_768
_NOISELESS = 3e-4  # Stopping at this σ/α changes a result by no more than float32's rounding does.
_ROUNDINGS = 80  # What a sampler's steps add up to, in units of its result's spacing.
_REFERENCE_ERROR = 1e-8  # Of the exact model and the exact flow.


class Critical(NamedTuple):
    """How many standard errors a stochastic sampler may be off by chance."""

    state: float  # In a trace on a point.
    moment: float  # Of its result on the mixture.


class Evidence:
    """Traces on a point and measurements on the mixture, by step count."""

    def __init__(self, runner: Runner, mixture: Mixture, paths: int | None, critical: Critical):
        self.runner, self.mixture = runner, mixture
        self.judged = list(runner.counts.judged)
        self.refusals: dict[int, Refusal] = {}
        self.measurements: dict[int, Measurement] = {}
        self.critical = critical.moment

        self.first_count, self.first_run, self.stochastic = self._first_runs()
        calls = len(self.first_run.times)
        self.ignores_steps = self._ignores_steps(calls)
        if self.ignores_steps and not runner.counts.chosen_by_caller:
            self.first_count = min(len(np.unique(self.first_run.times)), runner.counts.most)
            self.judged = [self.first_count]
        self.enough_paths = _QUICK_PATHS if self.stochastic else POINTS
        usual = _QUICK_PATHS if runner.counts.chosen_by_caller else DEFAULT_PATHS
        self.paths = (paths or usual) if self.stochastic else min(paths or POINTS, POINTS)
        self.gauge = Gauge(runner, mixture, self.stochastic, self.paths)
        self.tracer: Tracer | None = None
        # An inversion starts where a point has no noise to follow.
        if calls and not runner.inverts:
            size, per_step = self.gauge.data.size, calls / self.first_count
            self.tracer = Tracer(runner, size, self.stochastic, per_step, critical.state)

    def trace(self, count: int) -> Trace | None:
        """None if the sampler cannot be traced, or refuses a count that the caller did not give."""
        if self.tracer is not None and count not in self.refusals:
            with self._noting_refusal(count):
                trace = self.tracer.at(count)
                return trace if trace.readable else None
        return None

    def measurement(self, count: int) -> Measurement | None:
        if count not in self.measurements and count not in self.refusals:
            with self._noting_refusal(count):
                start = self.tracer.start(count) if self.tracer else self.runner.t_start
                self.measurements[count] = self.gauge.measure(count, start, self._end)
        return self.measurements.get(count)

    def finite_measurement(self, count: int) -> Measurement | None:
        found = self.measurement(count)
        return found if found is not None and np.isfinite(found.run.ends).all() else None

    def stop(self, count: int) -> float | None:
        """The time of the sampler's result, if it is exact on a point and leaves noise in it."""
        trace = self.trace(count)
        if trace is None or trace.fit == "inexact" or not trace.meaningful[-1]:
            return None
        level = trace.noise[-1] / trace.signal[-1]
        return float(self.runner.clock.time_at_level(level)) if level > _NOISELESS else None

    @property
    def rounding(self) -> float:
        """The error, in σ, that the arithmetic of a run may add up to."""
        spacing = max(found.run.spacing for found in self.measurements.values())
        return max(_ROUNDINGS * spacing, _REFERENCE_ERROR)

    @functools.cached_property
    def _end(self) -> float:
        """`t_end`, or the time just short of the data at which the sampler stops."""
        if self.runner.t_end > 0 or (stop := self.stop(self.first_count)) is None:
            return self.runner.t_end
        return min(stop, self.runner.clock.nearly_clean)

    @contextlib.contextmanager
    def _noting_refusal(self, count: int) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            counts = self.runner.counts
            if counts.chosen_by_caller and count in counts.judged:
                raise
            self.refusals[count] = refusal

    def _twin_run(self, count: int) -> Run:
        clock, start, random = self.runner.clock, self.runner.t_start, self.runner.random(3)
        clean = HostMixture(self.mixture).sample(random, 1)
        x = clock.alpha(start) * clean + clock.sigma(start) * random.normal(size=clean.shape)
        return self.runner.run(self.mixture, np.repeat(x, _TWINS, axis=0), count)

    def _first_runs(self) -> tuple[int, Run, bool]:
        """A count that works, its run, and whether equal starts end apart."""
        # One step draws no noise, and churn may draw none in a few.
        larger_first = sorted(self.judged, key=lambda count: (count < 20, abs(count - 20)))
        found = None
        for count in [*larger_first, *self.runner.counts.within_table((100, 1000))]:
            with self._noting_refusal(count):
                # A seeded sampler's noise shows only between equal starts, and noise that all
                # paths share only between runs.
                runs = [self._twin_run(count) for _ in range(2)]
                ends = np.concatenate([run.ends for run in runs])
                with np.errstate(all="ignore"):
                    apart = np.ptp(ends, axis=0).max() > 1e-4 * (0.1 + np.abs(ends).max())
                if found is None or np.isfinite(ends).all():
                    found = count, runs[0], bool(apart)
                if runs[0].complaint or (np.isfinite(ends).all() and (apart or count >= 20)):
                    break
        if found is None:
            raise next(iter(self.refusals.values()))
        if set(self.judged) <= set(self.refusals):
            self.judged = [found[0]]
        return found

    def _ignores_steps(self, calls: int) -> bool:
        """Whether another count leads to the same calls, as with an adaptive solver."""
        other = 4 if self.first_count != 4 else 7
        if not calls or other > self.runner.counts.most or calls < 4:
            return False
        with self._noting_refusal(other):
            return np.array_equal(self._twin_run(other).times, self.first_run.times)
        return False
