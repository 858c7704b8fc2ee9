"""A sampler's table of coefficients, and the exact moments that it gives every state.

There is a row for each call of the model, and a last one for the result. The state in row j is

    start[j]·x + Σᵢ weights[j, i]·prediction i + Σᵢ carried[j, i]·(the noise that step i adds).

"Step j" is whatever the sampler does between row j - 1 and row j, so a method with two stages takes
two of them for each one that `count` counts. Step 0 is what it does before its first call.

On data from N(1, v), the ideal prediction is linear in the state, so the states solve a triangular
system. That gives their means and stds with no sampling, at any step count. Other readings of the
sampler's calls, such as at another time or with another sign, are algebra on the same table.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from .model import NO_NOISE, HostSchedule, Node, prediction_variance, quotient
from .outcome import Fault

Column = Float[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " rows"]
Square = Float[np.ndarray, "rows rows"]

FLOAT32 = float(np.finfo(np.float32).eps)
TWIN_ROUNDING = 3e-4  # Between the σ's of a float32 table of ᾱ and those of its float64 twin.
LONGEST_MEMORY = 6  # A limit on work: how many calls back a step with noise may reach.
_ROUNDINGS = 8  # In one step, in units of the spacing of its numbers.
_NO_SIGNAL = 1e6  # No sampler divides by α at a greater level.
_MIDWAY = (0.3, 3)  # Levels between which every process and grid has short steps.


class StateMoments(NamedTuple):
    """Of each row's state, on data from N(1, v). The right mean is α."""

    mean: Column
    std: Column
    right_std: Column
    scatter: Column  # The std of what a network's rounding adds, if the sampler draws no noise.
    # Standard errors. That of the std is split into independent terms, so rows can be averaged.
    mean_error: Column
    std_errors: Float[np.ndarray, "rows terms"]


@dataclasses.dataclass(frozen=True)
class Table:
    schedule: HostSchedule
    count: int  # The `steps` that the sampler was given.
    start_time: float  # That of x.
    times: Column  # What each call names, and then the time of the result.
    alpha: Column
    sigma: Column
    quantities: np.ndarray  # What each call asks the model for.
    unscaled: Mask  # The calls that show the model x/α.
    spacing: float  # Of the type in which the result came back.
    start: Column
    weights: Square  # The last column is 0, since the result gets no prediction.
    kept: Column  # Each step's factor on the state before it.
    carried: Square
    added: Square  # The covariance of what the steps add.
    remembers: bool = False  # Whether a step uses more than the state and prediction before it.
    noisy: bool = False  # If not, `added` is 0, or the rounding of a network in half precision.
    fitted: bool = False  # Whether the coefficients come from a regression, and have errors.
    named: Column | None = None  # The times that the calls named, if `times` has moved them.
    samples: float = np.inf  # How many there were of each step's noise.
    draws: tuple[tuple[int, np.ndarray], ...] = ()  # The first few, with their rows, at unit size.

    @property
    def calls(self) -> int:
        return len(self.times) - 1

    @property
    def stages(self) -> int:
        """The calls for each of `count`."""
        return max(round(self.calls / self.count), 1)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.times))

    @property
    def between_calls(self) -> Mask:
        """The steps from one call to the next: all but the first and the last."""
        return (self.rows > 0) & (self.rows < self.calls)

    @functools.cached_property
    def midway(self) -> Mask:
        """The steps that are far from both ends of the process, where it may be singular."""
        return self.between_calls & (self.level > _MIDWAY[0]) & (self.level < _MIDWAY[1])

    @functools.cached_property
    def level(self) -> Column:
        return quotient(self.sigma, self.alpha)

    @functools.cached_property
    def before(self) -> Node:
        """The marginal that each step begins at."""
        pairs = zip(
            self.schedule.at(self.start_time), (self.times, self.alpha, self.sigma), strict=True
        )
        return Node(*(np.append(first, rest[:-1]) for first, rest in pairs))

    @functools.cached_property
    def fresh(self) -> Column:
        """The std of the noise that each step draws."""
        return np.sqrt(np.diag(self.added).clip(0)) if self.noisy else np.zeros(len(self.times))

    @functools.cached_property
    def step_weights(self) -> Square:
        """What each step puts on each prediction, beside `kept` on the state before it."""
        return self.weights - self.kept[:, None] * previous(self.weights)

    @functools.cached_property
    def rounding(self) -> Column:
        """The error that arithmetic may have left in each state."""
        spacing = _ROUNDINGS * max(self.spacing, FLOAT32)
        # Finding x₀ from ε divides by α, and 1 - ᾱ loses its digits where σ is small.
        magnified = np.where(self.before.level < _NO_SIGNAL, self.before.level, 1)
        own = spacing * (self.alpha * (magnified + 1) + self.sigma)
        own += spacing / 4 * self.alpha**2 / np.maximum(self.sigma, 0.01)
        # Earlier errors are passed on as the noise is, in proportion to σ.
        shares = own / np.where(self.sigma > 0, self.sigma, np.inf)
        return np.maximum(own, self.sigma * np.sqrt(np.cumsum(shares**2)))

    @property
    def fit_error(self) -> Column:
        """What the standard errors of a regression do to each state."""
        if not self.fitted:
            return np.zeros(len(self.times))
        return np.sqrt(np.abs(np.diag(self.added)) / self.samples)

    @functools.cached_property
    def correctors(self) -> Mask:
        """The Langevin steps, which stay at one time, keep most of the state and draw noise."""
        stays = self.between_calls & (self.times == self.before.time)
        return stays & (self.fresh > self.rounding) & (self.kept > 0.5) & (not self.remembers)

    @property
    def churns(self) -> bool:
        """Whether noise is added before the first call, beyond a network's rounding."""
        return bool(self.fresh[0] > 0.02 * self.sigma[0])

    def describe(self, row: int) -> str:
        time = self.schedule.describe((self.times if self.named is None else self.named)[row])
        return f"call {row + 1} names {time}" if row < self.calls else f"the result is for {time}"

    def describe_row(self, row: int) -> str:
        return f"call {row + 1}" if row < self.calls else "the result"

    def fault(self, cause: str, diagnosis: str, row: int, advice: str = "") -> Fault:
        return Fault(cause, self.count, diagnosis, row, advice)

    @functools.cached_property
    def on_a_point(self) -> StateMoments:
        return self.moments(0.0)

    def moments(self, variance: float) -> StateMoments:
        """On data from N(1, variance), from the exact marginal at the start."""
        alpha, first = self.alpha, self.schedule.at(self.start_time)
        right_std = np.sqrt(alpha**2 * variance + self.sigma**2)
        # The ideal prediction is 1 + gain·(state - α), which feeds each state back.
        gain = alpha * (variance - prediction_variance(self.sigma))
        gain = np.divide(gain, right_std**2, np.zeros_like(gain), where=right_std > NO_NOISE)
        sources = [self.start * first.alpha + self.weights @ (1 - gain * alpha), self.start]
        if self.added.any():
            sources.append(self.carried)
        solved = solve_feedback(self.weights * gain, np.column_stack(sources))
        mean, from_start, from_steps = solved[:, 0], solved[:, 1], solved[:, 2:]
        std = np.abs(from_start) * np.sqrt(first.alpha**2 * variance + first.sigma**2)
        zeros = np.zeros_like(mean)
        if not self.added.any():
            return StateMoments(mean, std, right_std, zeros, zeros, zeros[:, None])

        own_variance = np.sum(from_steps @ self.added * from_steps, axis=1)
        own_std = np.sqrt(np.abs(own_variance))
        # A fitted coefficient is off by about the noise over √N, and a step has two or more.
        fit = (4 if self.remembers else 2) * own_std / self.samples**0.5 if self.fitted else zeros
        if not self.noisy:
            std_errors = fit * std / np.maximum(alpha, 1e-3)
            return StateMoments(mean, std, right_std, own_std, 2 * fit, std_errors[:, None])
        std = np.sqrt(np.maximum(std**2 + own_variance, 0))
        # The variance of N normals has a variance of 2/N, and each covariance counts twice.
        lags = self.stages + 1 if self.remembers and not self.fitted else 0
        variance_errors = (from_steps * self.fresh) ** 2 * np.sqrt((2 + 4 * lags) / self.samples)
        std_errors = quotient(variance_errors, 2 * np.maximum(std, right_std / 10)[:, None])
        std_errors = np.column_stack([std_errors, fit / 3])
        return StateMoments(mean, std, right_std, zeros, 2 * fit, std_errors)

    def reread(
        self, times: Column, start_time: float, quantity: str | None = None, sign: float = 1
    ) -> Self:
        """The table if the model took the calls to name `times`, and gave `sign` × `quantity`."""
        same = times == self.times
        alpha = np.where(same, self.alpha, self.schedule.alpha(times))
        sigma = np.where(same, self.sigma, self.schedule.sigma(times))
        change = self._change_of_model(self.rows, Node(times, alpha, sigma), quantity, sign)
        scale, on_state, on_prediction = change
        sources = np.column_stack([self.start, self.weights * on_prediction, self.carried])
        solved = scale[:, None] * solve_feedback(self.weights * on_state, sources)
        weights, carried = np.hsplit(solved[:, 1:], 2)
        kept = self.kept + np.append(0, np.diag(self.weights, -1) * on_state[:-1])
        return dataclasses.replace(
            self,
            start_time=start_time,
            times=times,
            alpha=alpha,
            sigma=sigma,
            start=solved[:, 0],
            weights=weights,
            kept=kept * scale / previous(scale, 1),
            carried=carried / scale,
            added=self.added * np.outer(scale, scale),
        )

    def at_its_states_times(self, start_time: float, most: float = np.inf) -> Self:
        """The table if each call had named its own state's time, moved by `most` at most."""
        schedule, times = self.schedule, self.times.copy()
        first = np.array(schedule.at(start_time)[1:])
        predictions = np.zeros((len(times), 2))  # Their signal and their noise, on a point.
        for row in range(self.calls):
            signal, noise = state = self.start[row] * first + self.weights[row] @ predictions
            if not self.noisy:
                own = schedule.time_at_level(quotient(abs(noise), signal))
            elif schedule.signal_decays and not self.unscaled[row]:
                own = schedule.time_at_alpha(signal)
            else:
                own = schedule.time_at_level(self.on_a_point.std[row] / self.alpha[row])
            # Rounding of the start and of the call before can each add as much again.
            if abs(own - times[row]) > 3 * most:
                break
            times[row] = min(max(own, times[row] - most, 0), times[row] + most)
            _, on_state, on_prediction = self._change_of_model(row, schedule.at(times[row]))
            predictions[row] = on_state * state + [on_prediction, 0]
        return dataclasses.replace(self.reread(times, start_time), named=self.times)

    def _change_of_model(
        self, rows: int | np.ndarray, at: Node, quantity: str | None = None, sign: float = 1
    ) -> tuple[Column, Column, Column]:
        """For calls that are taken in another way: a factor on the state, and the weights that give
        the old prediction from the state and the new prediction. The model's output is the same."""
        named = Node(self.times[rows], self.alpha[rows], self.sigma[rows])
        old = new = np.zeros((2, *np.shape(rows)))
        for name in np.unique(self.quantities[rows]):
            asked = self.quantities[rows] == name
            old = np.where(asked, self.schedule.on_state_and_prediction(name, named), old)
            new = np.where(asked, self.schedule.on_state_and_prediction(quantity or name, at), new)
        scale = np.where(self.unscaled[rows], quotient(at.alpha, named.alpha), 1)
        # With no signal the noise says nothing of x₀, so then there is nothing to change.
        divisor = np.where(old[1] == 0, np.inf, old[1])
        return scale, (sign * new[0] * scale - old[0]) / divisor, sign * new[1] / divisor


def previous(rows: np.ndarray, first: float = 0) -> np.ndarray:
    """The row before each one, with `first` before them all."""
    return np.insert(rows[:-1], 0, first, axis=0)


def solve_feedback(feedback: Square, sources: np.ndarray) -> np.ndarray:
    """y in y = feedback @ y + sources, where each row of `feedback` reads only earlier ones."""
    if not feedback.any():
        return sources
    return solve_triangular(-feedback, sources, lower=True, unit_diagonal=True, check_finite=False)


def beyond_chance(excess: Column, standard_errors: Column, critical: float) -> Mask:
    """The rows whose excess is too large for chance. If only their sum is, the worst of them."""
    scores = quotient(excess, standard_errors)
    beyond = ~(np.abs(scores) <= critical)
    if abs(scores.sum()) > critical * np.sqrt(len(scores)) and not beyond.any():
        beyond[np.abs(scores).argmax()] = True
    return beyond
