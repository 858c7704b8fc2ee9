"""Which method a sampler's tables show: one that is exact on a point, Euler's, or neither.

For any amount of noise s, the step x' = (1 + βh/2)·x + ½(g²h + s²)·score + s·z keeps the marginals
to first order. With s = 0 it follows the flow, with s² = g²h the reverse SDE, and with h = 0 it is
a Langevin corrector. So a step is Euler's if its factor on the state is 1 + βh/2, and twice its
weight on the score, less the variance that it draws, is g²h.
"""

import functools
from collections.abc import Iterator

import numpy as np

from .exactness import OnAPoint
from .model import TINY, quotient
from .outcome import Fault
from .runs import Runs
from .table import FLOAT32, Column, Mask, Table, beyond_chance, previous

# Relative. score_sde and its heirs stop at t = 0.001, but size their steps as if they went on to 0.
RATE_ALLOWANCE = 2e-3
# With 7 steps, and up to 30, a general ODE solver such as RK4 is visibly inexact on a point.
LONG_STEPS, MOST_LONG_STEPS = 7, 30
INVERSION = "DDIM's inversion"

# Ways to write Euler's step: a name, the factor on the state given b = βh, and whether that factor
# multiplies the score's term too.
_FORMS = (
    ("", lambda b: 1 + b / 2, False),
    ("score_sde's reverse diffusion", lambda b: 2 - np.sqrt(np.maximum(1 - b, 0)), False),
    ("score_sde's ancestral sampling", lambda b: np.maximum(1 - b, TINY) ** -0.5, True),
)


class Method:
    """What a sampler's tables at the judged counts show together."""

    def __init__(self, runs: Runs):
        self.runs, self.tables = runs, runs.tables(runs.judged)
        self.points = list(filter(None, map(runs.on_a_point, runs.judged)))
        self.exact = all(point.exact for point in self.points)
        self.remembers = any(table.remembers for table in self.tables)
        # The known method of order 1 that each table shows, if any.
        self.names = [None if self.exact else _name_of(t, runs.critical) for t in self.tables]

    @property
    def reason(self) -> str | None:
        """Why its steps are right, if they show that by themselves."""
        if self.exact:
            counts = ", ".join(str(table.count) for table in self.tables)
            exact = "the sampler is exact on a point at every call of the model"
            return f"With {counts} steps, {exact}."
        # The fewest steps tell the methods apart best.
        return f"The sampler's steps are those of {self.names[0]}." if all(self.names) else None

    @functools.cached_property
    def first_unexplained(self) -> OnAPoint:
        """The first count that is neither exact nor a known method, if there is one."""
        pairs = zip(self.points, self.names, strict=True)
        return min(pairs, key=lambda pair: (pair[0].exact, pair[1] is not None))[0]

    @functools.cached_property
    def long_steps(self) -> OnAPoint:
        """`first_unexplained`, or the sampler at fewer steps if those hide a mistake."""
        first = self.first_unexplained
        point = self.at(LONG_STEPS) if first.table.count > MOST_LONG_STEPS else None
        return first if point is None or point.exact else point

    def at(self, count: int) -> OnAPoint | None:
        """The sampler on a point at a further count, if it can take that."""
        takes = count <= self.runs.counts.most and not self.runs.ignores_steps
        return self.runs.on_a_point(count) if takes else None


def _name_of(table: Table, critical: float) -> str | None:
    wrong_steps = steps_unlike_an_inversion(table, critical)
    if wrong_steps is not None and not wrong_steps.any():
        return INVERSION
    return EulerSteps(table, critical).name()


def steps_unlike_an_inversion(table: Table, critical: float) -> Mask | None:
    """DDIM's inversion is exact once each call is taken to name the time that it is going to.

    These are the steps that are then wrong, or None if the table is nothing of the kind.
    """
    if table.times[-1] < table.start_time or table.remembers or table.noisy or table.calls < 3:
        return None
    point = OnAPoint(table.reread(previous(table.times, table.times[0]), table.times[0]), critical)
    # Where the first step begins is a matter of convention.
    return (table.rows > 1) & (point.table.before.sigma > 0) & ~point.exact_steps()


class EulerSteps:
    """A table's steps in the form x' = on_state·x + on_score·score + √variance·z."""

    def __init__(self, table: Table, critical: float):
        self.table, self._critical, before = table, critical, table.before
        # Where α or σ is 0, the state and the score cannot be told apart.
        self.readable = (table.rows > 0) & (before.alpha > 0) & (before.sigma > 0)
        alpha, sigma = (np.where(self.readable, each, 1) for each in (before.alpha, before.sigma))
        # By Tweedie's formula, a prediction is (x + σ²·score)/α.
        weight = table.step_weights.sum(axis=1)
        self.on_state, self.on_score = table.kept + weight / alpha, weight * sigma**2 / alpha
        self.variance = np.zeros_like(weight)
        if table.noisy:  # With twice its covariance with earlier steps, so that sums are right.
            self.variance = 2 * np.tril(table.added).sum(axis=1) - np.diag(table.added)
        self.length = before.time - table.times
        self.beta, self.diffusion_squared = table.schedule.rates(before.time)

        sizes, std = np.abs(table.weights).sum(axis=1), table.on_a_point.std
        rounding = 2 * table.rounding + 16 * FLOAT32 * (sizes + abs(table.kept) * previous(sizes))
        # After an overshoot, the rounding of a large state looks like noise.
        false_noise = 4 * FLOAT32 * (std + previous(std))
        self._state_rounding = rounding * (1 / sigma + 1 / alpha)
        self._score_rounding = 2 * rounding * sigma**2 / alpha + false_noise**2
        self._rate_slack = RATE_ALLOWANCE + 2 * FLOAT32 * (alpha / sigma) ** 2  # 1 - ᾱ rounds.
        # Standard errors.
        self._variance_error = self.variance * np.sqrt(2 / table.samples)
        self._state_error = table.fit_error * (1 / np.hypot(sigma, alpha / 2) + 2 / alpha)
        self._score_error = np.hypot(self._variance_error, 4 * table.fit_error * sigma**2 / alpha)

    def name(self) -> str | None:
        """That of the method, if it is Euler's or one of score_sde's forms of it."""
        table, rows = self.table, self.readable & self.table.between_calls
        starts_as_given = not table.churns and abs(table.start[0] - 1) <= RATE_ALLOWANCE
        if table.remembers or not starts_as_given or rows.sum() < max(table.calls - 2, 1):
            return None
        beta, diffusion_squared = self._rate_ranges()
        noise_slack = np.outer([-1, 1], self._rate_slack * self.variance)
        for length in self._lengths():
            decays = np.sort(beta * length, axis=0)
            diffusions = np.sort(diffusion_squared * length, axis=0) + noise_slack
            for name, factor, scales_the_score in _FORMS:
                on_score = self.on_score / self.on_state if scales_the_score else self.on_score
                drift = _excess(self.on_state, factor(decays), self._state_rounding)
                diffusion = _excess(2 * on_score - self.variance, diffusions, self._score_rounding)
                if self._by_chance(drift, self._state_error, rows) and self._by_chance(
                    diffusion, self._score_error, rows
                ):
                    plain = "Euler–Maruyama" if table.noisy else "Euler's method on the flow"
                    correctors = ", with Langevin correctors" if table.correctors.any() else ""
                    return (name or plain) + correctors
        return None

    def wrong_end(self) -> Fault | None:
        """The last step may take many forms, but it must go the rest of the way, and no further."""
        table, schedule, end = self.table, self.table.schedule, self.table.times[-1]
        denoises = abs(table.kept[-1]) < 0.01 and not table.fresh[-1]
        if not self.readable[-1] or denoises or end > table.start_time:
            return None
        taken = quotient(2 * self.on_score[-1] - self.variance[-1], self.diffusion_squared[-1])
        needed = self.length[-1] - schedule.time_slack - (0 if end else schedule.nearly_clean)
        where = schedule.describe(table.before.time[-1] - taken)
        # A skipped step leaves half of the way. Other forms of the last one go at least this far.
        if taken < 0.7 * needed:
            what = f"it stops early, at {where}, as if a step were skipped: its calls stop short of"
        elif end and taken > self.length[-1] + self.length[1:].max() / 2:
            what = f"it goes on to {where}, as if it took one step too many, and so passes"
        else:
            return None
        return table.fault("end", f"{what} {schedule.describe(end)}", table.calls)

    def check_correctors(self) -> None:
        """A step that stays at one time must draw a variance of twice its weight on the score."""
        table, rows = self.table, self.table.correctors
        right = 2 * (1 - table.kept) * table.sigma**2
        bounds = np.outer([0.99, 1.01], right)  # The manual's allowance for noise.
        error = np.hypot(self._variance_error, 2 * table.fit_error * table.sigma)
        if not self._by_chance(_excess(self.variance, bounds, self._score_rounding), error, rows):
            row = int(rows.argmax())
            ratio = np.sqrt(self.variance[row] / right[row])
            diagnosis = f"the Langevin step to call {row + 1} has {ratio:.2f} times the right noise"
            raise table.fault("variance", diagnosis, row)

    def ratios(self, rows: Mask) -> Column:
        """The drift, the weight on the score and the noise's variance, over the reverse SDE's.

        Each is summed over the rows, the last two in units of σ². With no drift, the first is NaN.
        """
        unit = np.maximum(self.table.before.sigma, TINY) ** 2
        decay, diffusion = self.beta / 2 * self.length, self.diffusion_squared * self.length / unit
        found = np.array([self.on_state - 1, self.on_score / unit, self.variance / unit])
        right = np.array([decay, diffusion, diffusion])[:, rows].sum(axis=1)
        return found[:, rows].sum(axis=1) / np.where(right == 0, np.nan, right)

    def _by_chance(self, excess: Column, standard_errors: Column, rows: Mask) -> bool:
        return not beyond_chance(excess[rows], standard_errors[rows], self._critical).any()

    def _lengths(self) -> Iterator[Column]:
        """h, for Euler's method in t, in (σ/α)² and in log σ/α, and then as score_sde has it."""
        table, schedule = self.table, self.table.schedule
        yield self.length
        squared_ratio = (table.level / table.before.level) ** 2
        time_scale = table.before.sigma**2 / self.diffusion_squared
        yield (1 - squared_ratio) * time_scale
        yield -np.log(squared_ratio) * time_scale
        # score_sde spaces n times from 1 to 0.001, and steps by 1/n. Where Euler's method would be
        # exact, that is a wrong stride.
        moves = self.length[table.between_calls & (self.length != 0)]
        if not moves.size or (schedule.straight and schedule.signal_decays and not table.noisy):
            return
        span, slack = abs(table.start_time - table.times[-1]), schedule.time_slack
        equal = span / (len(moves) + 1)
        spans_it = equal - 2 * slack <= abs(moves[0]) <= (span + slack) / len(moves)
        if spans_it and np.ptp(moves) <= 4 * slack:
            yield np.sign(self.length) * equal

    def _rate_ranges(self) -> np.ndarray:
        """The least and the most that β and g² may be, given how times and tables are rounded."""
        schedule, time = self.table.schedule, self.table.before.time
        rates = np.array([self.beta, self.diffusion_squared])
        reach = 1 / schedule.entries if schedule.entries else schedule.time_slack
        nearby = np.array([schedule.rates(time + move) for move in (-reach, 0, reach)])
        # A table's rates jump from entry to entry, and a sampler may interpolate between them.
        nearby = rates + (nearby - rates) * quotient(schedule.time_slack, reach)
        least, most = nearby.min(axis=0), nearby.max(axis=0)
        if schedule.entries:  # N·β_k is commonly taken for the rate, which is -N·log(1 - β_k).
            decay = self.beta / schedule.entries + TINY
            least *= -np.expm1(-decay) / decay
        return np.stack([least * (1 - self._rate_slack), most * (1 + self._rate_slack)], axis=1)


def _excess(found: Column, bounds: np.ndarray, rounding: Column) -> Column:
    """How far values are outside their bounds, beyond rounding."""
    return found - np.clip(found, bounds[0] - rounding, bounds[1] + rounding)
