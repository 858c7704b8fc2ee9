"""Run a sampler on a mixture at one step count, and measure its error."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._core.formatting import Row
from ..reverse._reference import follow_in_scipy
from .host_mixture import Points
from .runner import Run, Runner

FLOW_ERROR = 1e-8  # Below float32's rounding.


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Errors are in σ, the std of a typical mode."""

    run: Run
    starts: Points
    start: float  # The time of `starts`.
    end: float  # The time of the result.
    # Signed: each point's distance from the flow, or the errors in some moments of the law.
    errors: Float[np.ndarray, "n m"]
    standard_errors: Float[np.ndarray, "n m"] | None
    columns: Row

    @property
    def evaluations(self) -> int:
        return self.run.evaluations

    @property
    def error(self) -> float:
        """The mean distance from the exact flow, or the largest error in a moment."""
        if self.standard_errors is None:
            return float(distances(self.errors).mean())
        return float(np.abs(self.errors).max())


class MomentTerms(NamedTuple):
    """Terms whose averages are 0 under the exact law, with each point shared among the modes."""

    weights: Float[np.ndarray, "k n"]
    means: Float[np.ndarray, "d n"]
    variances: Float[np.ndarray, "d n"]  # Squares about a mode's mean, relative to its own.
    diagonal: Float[np.ndarray, " n"]  # The same along (1, …, 1), where correlations show.


def distances(errors: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
    return np.sqrt(np.mean(errors**2, axis=1))


class MixtureRuns:
    """Measures one sampler on one mixture, with the same draws at every count."""

    def __init__(self, runner: Runner, stochastic: bool, paths: int):
        self.runner, self.stochastic = runner, stochastic
        self.data, random, clock = runner.data, runner.random(1), runner.clock
        self._clean = self.data.sample(random, paths)
        self._noise = random.normal(size=self._clean.shape)
        self.unit = self.data.typical_std(clock.alpha(runner.t_end), clock.sigma(runner.t_end))
        self.flow = functools.cache(self._exact_flow)

    @property
    def end_slack(self) -> float:
        """The error of stopping, or an inversion's of starting, just short of the data."""
        clock = self.runner.clock
        if min(self.runner.t_start, self.runner.t_end) > 0:
            return 0.0
        return float(np.hypot(1, clock.level(clock.nearly_clean) / self.data.typical_std()) - 1)

    def starts(self, time: float) -> Points:
        clock = self.runner.clock
        return (clock.alpha(time) * self._clean + clock.sigma(time) * self._noise).astype("f4")

    def measure(self, count: int, start: float, end: float) -> Measurement:
        """The sampler's error and model calls, from the exact marginal at `start`."""
        return self.compare(self.runner.run(self.starts(start), count), start, end)

    def compare(self, run: Run, start: float, end: float) -> Measurement:
        against = self._against_law if self.stochastic else self._against_flow
        with np.errstate(all="ignore"):
            return Measurement(run, self.starts(start), start, end, *against(run.ends, start, end))

    def moments(self, x: Points, time: float) -> MomentTerms:
        """Those of `x`, against the mixture's law at `time`."""
        clock, data = self.runner.clock, self.data
        shares, whitened, _stds = data.modes_of(x, clock.alpha(time), clock.sigma(time))
        shares = np.broadcast_to(shares, (len(whitened), len(x)))
        z = np.stack(whitened)
        return MomentTerms(
            weights=shares - data.weights[:, None],
            means=np.einsum("kn,kdn->dn", shares, z),
            variances=np.einsum("kn,kdn->dn", shares, z**2 - 1),
            diagonal=np.sum(shares * (z.sum(axis=1) ** 2 / data.size - 1), axis=0),
        )

    def _exact_flow(self, start: float, end: float) -> Points:
        """`reverse.exact_flow`, with the mixture in NumPy, which needs no compiling."""

        def velocity(angle: float, z: Points) -> Points:
            alpha, sigma = np.cos(angle), np.sin(angle)
            return self.data.predict(z, alpha, sigma, -sigma, -sigma * alpha)

        clock, times = self.runner.clock, np.array([start, end])
        radii, angles = (f(clock.sigma(times), clock.alpha(times)) for f in (np.hypot, np.arctan2))
        return radii[1] * follow_in_scipy(
            velocity, self.starts(start) / radii[0], angles, FLOW_ERROR
        )

    def _against_flow(self, x: Points, start: float, end: float) -> tuple[np.ndarray, None, Row]:
        errors = (x - self.flow(start, end)) / self.unit
        each = distances(errors)
        return errors, None, {"mean_error": each.mean(), "largest_error": each.max()}

    def _against_law(self, x: Points, _: float, end: float) -> tuple[np.ndarray, np.ndarray, Row]:
        weights, means, variances, diagonal = self.moments(x, end)
        # Half the error in a variance is the error in its std.
        stds = variances / 2
        terms = np.vstack([weights, means, stds, stds.mean(axis=0), diagonal / 2])
        columns = {
            "mean_shift": np.abs(means.mean(axis=1)).max(),
            "std_error": np.sqrt(max(1 + 2 * stds.mean(), 0)) - 1,
            "weight_error": np.abs(weights.mean(axis=1)).max(),
        }
        return terms.mean(axis=1)[:, None], terms.std(axis=1)[:, None] / np.sqrt(len(x)), columns
