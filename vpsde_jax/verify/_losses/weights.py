"""The weight that a loss gives each time.

With every output at its target the loss is 0. Moving one example's output by δ then makes it
u(t)·δ², or u(t)·δ far out on an absolute or a Huber loss. For a given x_t, an error in x₀ is an
error k(t) times as large in the output, so the weight on the squared error in x₀ is w = u·k².
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ..._samplers.model import TINY
from .._formulas.probe import Defect
from .draws import ALLOWANCE, HUGE, Draws
from .stand_in import SHARED_WEIGHT, Batch, Column, Examples, StandIn, Unreadable

_HALF_HUGE = 2.0**7  # float16 holds its square.
# Limits on work: readings for each of three ways to choose the example, tries to get one near a
# given time, and the corners of a broken line through 32 readings.
_READINGS, _TRIES, _KNOTS = 32, 5, 10


class Readings(NamedTuple):
    """The loss over δ² or δ, when one example's output is moved by δ."""

    t: Column
    weight: Column  # u, but for a constant factor, and for the batch's size if the loss is a mean.
    floor: Column  # What the other examples' rounding may have added.
    blur: Column  # The relative error in the SNR that the loss worked out.
    sizes: Int[np.ndarray, " batch"]
    batches: tuple[Column, ...]  # All of the times in each reading's batch.


class Weights:
    """One loss's `readings`, and the `power` of the error that they multiply."""

    def __init__(self, stand_in: StandIn, predicts: str, draws: Draws):
        self.stand_in, self.predicts, self.draws = stand_in, predicts, draws
        signs = np.resize([1.0, -1.0], stand_in.size)
        # It has a mean square of 1, and a mean of 0 if there is more than one coordinate.
        self._direction = (signs - signs.mean()) / signs.std() if stand_in.size > 1 else signs
        self._floor = 10 * max(abs(self._moved(stand_in.many, 0, 0)[2]) for _ in range(_TRIES))

        move = HUGE if np.isfinite(self._typical(HUGE)) else _HALF_HUGE
        far, near = (self._typical(each * self._direction) for each in (move, move / 64))
        if far < ALLOWANCE * self._typical(move):
            raise Defect("target", "errors of both signs cancel, as if averaged and then squared")
        if not far > self._floor / 5:
            raise Defect(
                "target", "the loss does not rise as the network's output leaves its target"
            )
        power = np.log(far / near) / np.log(64)
        if not 0.5 < power < 2.5:
            raise Unreadable(
                "it is not a squared, absolute or Huber error, since it grows as the error to the "
                f"power {power:.1f}. If it clips the network's output, leave that out"
            )
        self.power = round(power)
        self.readings = self.read(move, self.power)

    def read(self, move: float, power: int) -> Readings:
        """At even quantiles and even log-SNRs in large batches, and in small batches too."""
        stand_in, host, times = self.stand_in, self.stand_in.host, self.draws.times
        quantiles = np.quantile(times, np.linspace(0, 1, _READINGS))
        low, high = host.level(np.quantile(times, [0.001, 0.999]))
        levels = np.geomspace(low, high, _READINGS)
        wanted = [(stand_in.many, t) for t in [*quantiles, *host.time_at_level(levels)]]
        rows = []
        for count, near in wanted + [(stand_in.few, t) for t in quantiles]:
            batch, i, value = self._moved(count, near, move * self._direction)
            blur = batch.alpha_error[i] / batch.alpha[i] + batch.sigma_error[i] / batch.sigma[i]
            weight, floor = value / move**power, self._floor / move**power
            rows.append((batch.t[i], weight, floor, 4 * blur, count, batch.t))
        *columns, batches = zip(*rows, strict=True)
        return Readings._make([*map(np.array, columns), batches])

    def on_output(self, t: Column) -> Column:
        """u in a large batch, between the readings."""
        times, weight, _, _, sizes, _ = self.readings
        rows = np.flatnonzero((sizes == sizes.max()) & np.isfinite(weight))
        rows = rows[np.argsort(times[rows])]
        levels, wanted = (np.log(self.stand_in.host.level(each)) for each in (times[rows], t))
        return np.exp(np.interp(wanted, levels, np.log(weight[rows].clip(TINY))))

    def on_x0(self, t: Column) -> Column:
        """w, in no particular unit."""
        return self.on_output(t) * self.plain(self.predicts, t)

    def snr(self, t: Column) -> Column:
        return self.stand_in.host.level(t) ** -2.0

    def plain(self, predicts: str, t: Column) -> Column:
        """k², which is w for a loss with no weights of its own."""
        on_x0, on_noise = self.stand_in.factors(predicts, t)
        return (on_x0 - on_noise * self.snr(t) ** 0.5) ** 2

    def require_own_weights(self) -> None:
        """Fail if the readings depend on a batch's times, but not on which example was moved."""
        t, weight, _, _, sizes, batches = self.readings
        if self.draws.one_for_a_batch or not (np.isfinite(weight) & (weight > 0)).all():
            return
        small = np.flatnonzero(sizes == sizes.min())
        if np.array_equal(batches[0], batches[1]):  # A fixed seed repeats each batch.
            parts = (weight[small], np.delete(weight, small))
            shared = all(np.ptp(np.log(part)) < ALLOWANCE for part in parts)
        else:
            # Fit the small batches by a broken line: in the example's time, or summed over all.
            times = np.array([batches[row] for row in small])
            knots = np.unique(np.quantile(times, np.linspace(0, 1, _KNOTS)))
            own = [np.interp(t[small], knots, hat) for hat in np.eye(len(knots))]
            summed = [np.interp(times, knots, hat).sum(axis=1) for hat in np.eye(len(knots))]
            by_own, by_all = (_misfit(features, weight[small]) for features in (own, summed))
            shared = by_own > max(3 * by_all, ALLOWANCE)
        if shared:
            raise Defect("batch", SHARED_WEIGHT)

    def require_steady_weights(self) -> None:
        """The small batches' readings must be those of the large ones, but for one factor."""
        t, weight, _, _, sizes, _ = self.readings
        ratios = (weight / self.on_output(t))[sizes == sizes.min()]
        # A jump in the weights, or an end of the times, may account for a few.
        if np.mean(abs(ratios / np.median(ratios) - 1) < 2.5 * ALLOWANCE) < 7 / 8:
            raise Unreadable(
                "an example's weight is not set by its time alone. It may have a random mask, or "
                "depend on the rest of the batch. Leave that out"
            )

    def require_one_term(self) -> None:
        """Small errors everywhere must cost a sum of squares, as one large error did."""
        stand_in, misfits = self.stand_in, []
        moves = stand_in.normals(stand_in.many)
        moves /= 2 * np.sqrt(np.mean(moves**2, axis=1, keepdims=True))
        read = self.readings.t[self.readings.sizes == stand_in.many]

        def is_moved(batch: Batch) -> np.ndarray:
            # Beyond the readings, a weight may be any size.
            return (read.min() <= batch.t) & (batch.t <= read.max())

        def output(batch: Batch) -> Examples:
            return stand_in.target(self.predicts, batch) + is_moved(batch)[:, None] * moves

        for _ in range(_TRIES if self.power == 2 else 0):
            batch, value = stand_in.run(0 * moves, output)
            squares = np.sum(is_moved(batch) * self.on_output(batch.t) / 4)
            misfits += [(abs(value - squares) - self._floor) / squares] if squares else []
        if misfits and min(misfits) > 5 * ALLOWANCE:
            raise Unreadable(
                "small errors in all examples do not cost the sum of their squares. It has a "
                "second term, or is no sum. Pass one term alone"
            )

    def _typical(self, move: Column | float) -> float:
        """The loss if an example near the median time is moved, and not one that it drops."""
        middle = float(np.median(self.draws.times))
        tries = (self._moved(self.stand_in.many, middle, move) for _ in range(_TRIES))
        ranked = [(abs(v) <= self._floor, abs(batch.t[i] - middle), v) for batch, i, v in tries]
        return min(ranked)[2]

    def _moved(self, count: int, near: float, move: Column | float) -> tuple[Batch, int, float]:
        """A batch, its example whose time is nearest, and the loss if that one is moved."""

        def output(batch: Batch) -> Examples:
            target = self.stand_in.target(self.predicts, batch)
            target[abs(batch.t - near).argmin()] += move
            return target

        batch, value = self.stand_in.run(self.stand_in.zeros(count), output)
        return batch, int(abs(batch.t - near).argmin()), value


def _misfit(features: list[Column], values: Column) -> float:
    """The root mean square of the relative errors that the best blend of the features leaves."""
    relative, ones = np.transpose(features / values), np.ones_like(values)
    return float(np.std(relative @ np.linalg.lstsq(relative, ones)[0] - ones))
