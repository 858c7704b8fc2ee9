"""Run a sampler on one-point data, from the time at which it expects its states."""

import functools

import numpy as np

from .._laws.mixture import Mixture
from .clock import Values
from .host_mixture import Points
from .recorder import Recorder
from .runner import RIGHT_READING, Refusal, Runner
from .trace import Trace
from .watched_model import Reading

# A point inside [-1, 1] survives clipping. One far outside shows a signal through fresh noise.
SMALL_POINT, LARGE_POINT = 0.5, 1000.0
FEW_NUMBERS, MANY_NUMBERS = 512, 2**18
_POINT_VARIANCE = 1e-14  # A Mixture needs some. Its std is below float32's rounding.
# The numbers in a stochastic run: many where steps are few, since mistakes are largest there.
_NUMBERS_IN_ALL_CALLS, _FEWEST_NUMBERS, _MOST_NUMBERS = 2**20, 2**14, 2**17
_FAR_FROM_ROUNDING = 0.1  # No rounding of times moves a signal so far.
_FLAT_SIGNAL = 0.08  # Below this σ/α, the noise tells the time better than α does.


class Tracer:
    """Traces of one sampler, each made once."""

    def __init__(
        self,
        runner: Runner,
        coordinates: int,
        stochastic: bool,
        calls_per_step: float,
        critical: float,
    ):
        self.runner, self.coordinates, self.stochastic = runner, coordinates, stochastic
        self.calls_per_step = calls_per_step
        self.critical = critical
        self.size = SMALL_POINT
        self.traces: dict[int, Trace] = {}
        self._starts: dict[int, float] = {}

    def enlarge_point(self, count: int) -> None:
        """Use the large point from now on, unless the sampler clips it."""
        try:
            near, far = (
                self.run(count, self.runner.t_start, size, FEW_NUMBERS).signal
                for size in (LARGE_POINT, 10 * LARGE_POINT)
            )
        except Refusal:
            return
        survives = abs(near[-1]) > 0.2 * self.runner.clock.alpha(self.runner.t_end)
        if survives and len(near) == len(far) and np.allclose(near, far, 0.05, 0.01):
            self.size = LARGE_POINT

    def at(self, count: int) -> Trace:
        if count not in self.traces:
            trace = self.read_as(count, RIGHT_READING)
            self.traces[count] = self._exact_but_for_rounding(count, trace) or trace
            self._starts[count] = self.traces[count].time[0]
        return self.traces[count]

    def read_as(self, count: int, reading: Reading, numbers: int | None = None) -> Trace:
        numbers = numbers or self._numbers(count)
        trace = self.run(count, self.runner.t_start, self.size, numbers, reading)
        start = self._expected_start(trace)
        if start == self.runner.t_start:
            return trace
        return self.run(count, start, self.size, numbers, reading)

    def _exact_but_for_rounding(self, count: int, trace: Trace) -> Trace | None:
        """The trace when the model moves each time, by up to half a timestep, to its state's."""
        clock, signs = self.runner.clock, (-1.0) ** np.arange(self.coordinates)
        half = clock.rounding(trace.run.times)
        if not (half and trace.readable and trace.fit == "inexact"):
            return None
        if not np.abs(trace.signal - trace.alpha)[trace.is_call].max() < _FAR_FROM_ROUNDING:
            return None

        def snap(t: Values, x: Points) -> Values:
            signal = (
                np.mean(np.einsum("nd,d", x, signs.astype(float))) / self.coordinates / self.size
            )
            by_signal = self.size == LARGE_POINT and clock.signal_decays
            if by_signal and np.all(clock.level(t) > _FLAT_SIGNAL):
                own = clock.time_at_alpha(signal)
            else:
                noise = np.sqrt(np.mean((x - signal * self.size * signs) ** 2))
                own = clock.time_at_level(noise / (clock.alpha(t) if self.stochastic else signal))
            return np.clip(own, np.maximum(t - half, 0), t + half)

        snapped = self.run(
            count, trace.time[0], self.size, self._numbers(count), Reading(snap=snap)
        )
        snapped.rounded = True
        # If rounding explains only the first errors, the one to name is the next.
        return snapped if (snapped.first_wrong or np.inf) > (trace.first_wrong or 0) else None

    def start(self, count: int) -> float:
        """The time of the states that the sampler expects."""
        if count not in self._starts:
            if set(self._starts.values()) <= {self.runner.t_start}:
                return self.runner.t_start
            trace = self.run(count, self.runner.t_start, self.size, 8 * FEW_NUMBERS)
            self._starts[count] = self._expected_start(trace)
        return self._starts[count]

    def run(
        self, count: int, start: float, size: float, numbers: int, reading: Reading = RIGHT_READING
    ) -> Trace:
        runner, clock = self.runner, self.runner.clock
        point = size * (-1.0) ** np.arange(self.coordinates)
        noise = self._noise[: max(numbers // self.coordinates, 2)]
        # Exactly no signal and exactly unit size, so a deterministic trace has no sampling error.
        noise = noise - noise.mean(axis=0)
        noise /= np.sqrt(np.mean(noise**2))
        x = clock.alpha(start) * point + clock.sigma(start) * noise
        recorder = Recorder(point, x)
        recorder(x.astype(np.float32), start, clock.alpha(start), clock.sigma(start))
        data = Mixture([1], [point], [_POINT_VARIANCE * np.eye(self.coordinates)])
        run = runner.run(data, x, count, reading, recorder)
        # The result counts as a state of its own, even if the model has just seen it.
        recorder(run.ends, runner.t_end, clock.alpha(runner.t_end), clock.sigma(runner.t_end), True)
        return Trace(recorder, run, clock, size, self.critical if self.stochastic else None)

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        numbers = MANY_NUMBERS if self.stochastic else 8 * FEW_NUMBERS
        return self.runner.random(0).normal(
            size=(numbers // self.coordinates + 2, self.coordinates)
        )

    def _numbers(self, count: int) -> int:
        if not self.stochastic:
            return FEW_NUMBERS
        affordable = _NUMBERS_IN_ALL_CALLS / (self.calls_per_step * count)
        return int(np.clip(affordable, _FEWEST_NUMBERS, _MOST_NUMBERS))

    def _expected_start(self, trace: Trace) -> float:
        """The time of the first call, unless the caller has chosen where to start."""
        clock, given = self.runner.clock, self.runner.t_start
        if given < clock.t_max or not trace.run.times.size or np.isnan(trace.run.times[0]):
            return given
        first = float(trace.run.times[0])
        if trace.churns:
            # Churn adds noise before the first call, and names the time that this leads to.
            before = np.sqrt(max(trace.sigma[1] ** 2 - trace.fresh[1] ** 2, 0))
            if abs(before / (trace.kept[1] * trace.sigma[0]) - 1) < 0.02 + 2 * trace.sampling:
                return given
            first = float(clock.time_at_level(before / max(trace.alpha[1], 1e-100)))
        return given if first > given * (1 - 1e-7) or clock.sigma(first) == 0 else first
