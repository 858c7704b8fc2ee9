"""Whether a sampler is exact on a point, and where it first is not."""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._core.formatting import Row
from .outcome import Fault
from .table import FLOAT32, Column, Mask, Table

# A float32 table is this far from its float64 twin. One index in 1000 is ten times as much.
_SIGNAL_ROUNDING, _NOISE_ROUNDING = 1e-4, 3e-4
_CHURN_ALLOWANCE = 0.01  # EDM's churn adds up to 0.7% more noise than it names, on purpose.
_BFLOAT16 = 2.0**-8  # A network's rounding adds to the noise that a sampler draws.
_CLEAN = 1e-3  # A result may keep this share of the last call's noise.


class Posterior(NamedTuple):
    """DDPM's step to each state."""

    kept: Column
    small_variance: Column  # β̃
    large_variance: Column  # β

    @classmethod
    def of(cls, table: Table) -> "Posterior":
        _, alpha, sigma = table.before
        decay = alpha / np.maximum(table.alpha, 1e-100)
        beta = np.maximum(sigma**2 - (decay * table.sigma) ** 2, 0)
        share = table.sigma**2 / np.maximum(sigma**2, 1e-100)
        return cls(decay * share, beta * share, beta)


class OnAPoint:
    """A table's states on one-point data, against the marginals of the times that it names."""

    def __init__(self, table: Table, critical: float, rounded: bool = False):
        self.table, self.critical, self.rounded = table, critical, rounded
        law, (_, alpha_before, sigma_before) = table.on_a_point, table.before
        self.signal, self.noise = law.mean, law.std
        # Without noise a point has no score, so what follows a call at σ = 0 means nothing.
        self.meaningful = np.cumsum(sigma_before == 0) == 0
        self.judged = self.meaningful & table.is_call
        self.descends = self.judged & (
            table.sigma * alpha_before < (1 - 1e-6) * sigma_before * table.alpha
        )

        # DDPM's posterior mean divides by 1 - ᾱ.
        share = _SIGNAL_ROUNDING + FLOAT32 / np.maximum(sigma_before**2, 1e-5)
        self.signal_slack = share * table.alpha + 2 * table.rounding + critical * law.mean_error
        # Rounded states bias a fit, and with older states in it the bias adds up from call to call.
        bias = law.scatter * (1 + table.remembers * np.arange(len(share)) / 2)
        self.signal_slack += bias / 2
        exact_slack = _NOISE_ROUNDING * table.sigma + table.rounding + 2 * bias
        self.noise_slack = exact_slack + critical * np.linalg.norm(law.std_errors, axis=1)
        self._kept_slack = exact_slack + critical * table.coefficient_error

        posterior = Posterior.of(table)
        self.like_ddpm = self.keeps(posterior.kept)
        allowed = np.select(
            [table.corrects, self.like_ddpm & (not table.remembers)],
            [
                ((1 - table.kept) * table.sigma) ** 2,
                posterior.large_variance - posterior.small_variance,
            ],
            ((1 + _CHURN_ALLOWANCE) ** 2 - 1) * table.fresh**2,
        )
        allowed = allowed + table.fitted * (_BFLOAT16 * table.alpha) ** 2
        self.most_noise = np.sqrt(table.sigma**2 + law.reach @ allowed * table.noisy)
        self.signal_misfit = np.abs(self.signal - table.alpha) / self.signal_slack
        too_much, too_little = self.noise - self.most_noise, table.sigma - self.noise
        self.noise_misfit = np.maximum(too_much, too_little) / self.noise_slack

        # A small error that every step makes shows in their average.
        weights = self.judged * np.divide(
            1, table.sigma, np.zeros_like(share), where=table.sigma > 0
        )
        slack = weights @ exact_slack + critical * np.linalg.norm(weights @ law.std_errors)
        average = max(weights @ too_much, weights @ too_little) / max(slack, 1e-100)
        if average > 1 >= np.max(self.noise_misfit, where=self.judged, initial=0):
            self.noise_misfit[np.argmax(self.noise_misfit * self.judged)] = average

    @classmethod
    def of(cls, table: Table, critical: float) -> "OnAPoint":
        """With the times as they are named, or else as they may have been before rounding."""
        if table.start_time <= table.clock.nearly_clean < table.times[-1] and not table.noisy:
            # An inversion takes the data for a state at its first time, as sampling takes noise.
            table = dataclasses.replace(table, start_time=table.times[0])
        named, most = cls(table, critical), table.clock.rounding
        if named.exact or not most or not np.isfinite(named.misfit):
            return named
        moved = cls(table.following_the_states(table.start_time, most), critical, rounded=True)
        # If rounding explains only the first errors, the one to name is the next.
        return moved if moved.exact or moved.first_wrong > named.first_wrong else named

    def keeps(self, factor: Column) -> Mask:
        """The steps whose factor on the state before is this one."""
        return np.abs(self.table.kept - factor) * self.table.before[2] <= self._kept_slack

    @property
    def misfit(self) -> float:
        """The largest error of a call, over what is allowed there."""
        if not self.judged.any():
            return np.inf
        return float(
            np.nan_to_num(
                np.maximum(self.signal_misfit, self.noise_misfit)[self.judged].max(),
                nan=np.inf,
                posinf=np.inf,
            )
        )

    @property
    def exact(self) -> bool:
        return self.misfit <= 1

    @property
    def first_wrong(self) -> int:
        return int(
            np.argmax(self.judged & ~(np.maximum(self.signal_misfit, self.noise_misfit) <= 1))
        )

    def calibrated(self) -> Table:
        """An exact table, with the noise that makes it so in place of estimates of that.

        Errors of order 2 are far smaller than those of the estimates.
        """
        table = self.table
        fresh = table.fresh * (table.fresh > 10 * table.rounding)
        chance = self.critical * np.outer(fresh, fresh) / np.sqrt(table.numbers)
        shared = np.tril(np.where(np.abs(table.added) > chance, table.added, 0), -1) * (chance > 0)
        before = table.kept * np.sum(np.roll(table.carried, 1, axis=0) * shared, axis=1)
        own = table.sigma**2 - (table.kept * table.before[2]) ** 2 - 2 * before
        # An error in what stages share now matters only in proportion to a step's length.
        numbers = table.numbers * (table.count / 4) ** 2 if shared.any() else np.inf
        return dataclasses.replace(table, added=shared + shared.T + np.diag(own), numbers=numbers)

    def from_an_exact_state(self) -> tuple[Column, Column]:
        """The signal and noise that each step would have given, had the state before been right."""
        table, (_, alpha, sigma) = self.table, self.table.before
        signal = self.signal - table.kept * (np.append(alpha[0], self.signal[:-1]) - alpha)
        return signal, np.hypot(table.kept * sigma, table.fresh)

    def exact_steps(self) -> Mask:
        signal, noise = self.from_an_exact_state()
        right = np.abs(signal - self.table.alpha) <= self.signal_slack
        return right & (np.abs(noise - self.table.sigma) <= self.noise_slack)

    def time_of(self, row: int, signal: float, noise: float) -> float | None:
        """The time whose marginal has this signal and noise, if there is one."""
        clock = self.table.clock
        by_level = clock.time_at_level(noise / max(signal, 1e-100))
        by_signal = [clock.time_at_alpha(signal)] if clock.signal_decays else []
        allowed = self.most_noise[row] - self.table.sigma[row]
        for t in [*by_signal, by_level] if self.table.noisy else [by_level, *by_signal]:
            excess = noise - clock.sigma(t)
            near = -self.noise_slack[row] <= excess <= self.noise_slack[row] + allowed
            if near and abs(signal - clock.alpha(t)) <= self.signal_slack[row]:
                return float(t)
        return None

    def describe(self, row: int) -> str:
        """The time that a call names, and where its state is."""
        table, signal, noise = self.table, self.signal[row], self.noise[row]
        sizes = (
            f"signal {signal:.5g} and noise {noise:.5g}, for α = {table.alpha[row]:.5g} and "
            f"σ = {table.sigma[row]:.5g}"
        )
        time = self.time_of(row, signal, noise)
        if time is None or table.clock.describe(time) == table.clock.describe(table.times[row]):
            return f"{table.describe(row)}, but its state has {sizes}"
        return (
            f"{table.describe(row)}, but its state is at {table.clock.describe(time)}, with {sizes}"
        )

    def first_fault(self) -> Fault:
        """What is wrong at the first call that is not exact."""
        table, row = self.table, self.first_wrong
        found = self.describe(row)
        if table.noisy and self.signal_misfit[row] <= 1:
            return self._wrong_variance(row)
        if table.noisy and table.fresh[row] < table.rounding[row] and not table.remembers and row:
            reused = f"{found}. The step before it draws no noise, as with a reused draw"
            return table.fault("noise", reused, row)
        if self.time_of(row, self.signal[row], self.noise[row]) is not None:
            if not row:
                fault = table.fault("start", f"it starts at the wrong time: {found}", row)
                return fault._replace(advice="If that is meant, pass that call's time as t_start.")
            either = "Either the step's length or the time that the model is told is wrong"
            return table.fault("time", f"wrong stride or spacing: {found}. {either}", row)
        part = (
            "signal"
            if self.noise_misfit[row] <= 1
            else "noise"
            if self.signal_misfit[row] <= 1
            else ""
        )
        return table.fault("step", f"wrong coefficients{part and ' for the ' + part}: {found}", row)

    def _wrong_variance(self, row: int) -> Fault:
        table, found = self.table, self.describe(row)
        fresh, sigma, (time, _, before) = table.fresh[row], table.sigma[row], table.before
        old = abs(table.kept[row]) * before[row]
        if table.times[row] == time[row] and abs(table.kept[row] - 1) < _NOISE_ROUNDING:
            untold = "noise is added, but the model is not told the time that this leads to"
            return table.fault("time", f"{untold}: {found}", row)
        why = f"keeps old noise of {old:.3g} and adds {fresh:.3g}, whose squares must sum to σ²"
        if old > sigma + self.noise_slack[row]:
            why = "keeps too much of the old noise, as a wrong direction or a reused draw would"
        elif self.like_ddpm[row] or fresh > sigma:
            why = (
                f"adds noise of {fresh:.3g}, where {max(sigma**2 - old**2, 0) ** 0.5:.3g} is right"
            )
        return table.fault("variance", f"wrong variance: {found}. The step before it {why}", row)

    def wrong_end(self) -> Fault | None:
        """A result may be the marginal of its time, or of any time that is all but the data."""
        table, clock, row = self.table, self.table.clock, self.table.calls
        signal, noise, end, named = self.signal[row], self.noise[row], *table.times[[row, row - 1]]
        if not self.meaningful[row] or end > table.start_time:
            return None
        signal_slack = self.signal_slack[row]
        noise_slack = self.noise_slack[row] + _CLEAN * table.sigma[row - 1]
        if self.rounded or clock.entries is None:
            # The start was placed at a time that may have been rounded too.
            later = min(named + clock.rounding, clock.t_max)
            signal_slack += clock.alpha(named) - clock.alpha(later)
            noise_slack += min(clock.sigma(later) - clock.sigma(named), clock.sigma(named))
        latest = end or clock.nearly_clean
        right = clock.alpha(latest) - signal_slack <= signal <= clock.alpha(end) + signal_slack
        least = table.sigma[row] if end else 0
        most = max(clock.sigma(latest), self.most_noise[row] * (table.sigma[row] > 0))
        right &= (
            least - noise_slack <= noise <= most * (1 + _CHURN_ALLOWANCE * (not end)) + noise_slack
        )
        # A table's first entry is the last that has noise.
        from_first_entry = clock.entries is not None and end == 0 and named <= latest
        if right and not (from_first_entry and table.fresh[row] > clock.sigma(latest) / 2):
            return None
        found = (
            f"after the last call, at {clock.describe(named)}, the result has signal {signal:.5g} "
            f"and noise {noise:.3g}, where {clock.describe(end)} has {table.alpha[row]:.5g} and "
            f"{table.sigma[row]:.3g}"
        )
        what, time = "the last step is wrong", self.time_of(row, signal, noise)
        if (
            self.signal_misfit[row] <= 1
            and table.fresh[row] > noise / 2
            and noise > table.sigma[row]
        ):
            what = "noise is added after the last step"
        elif time is not None and time > end:
            what = f"it stops early, at {clock.describe(time)}, as if a last step were skipped"
        elif time is not None:
            what = f"it goes on to {clock.describe(time)}, as if it took one step too many"
        return table.fault("end", f"{what}: {found}", row)

    def rows(self, first_wrong: int | None) -> list[Row]:
        """One for each call of the model, and one for the result."""
        table = self.table
        columns = {
            "alpha": table.alpha,
            "signal": self.signal,
            "sigma": table.sigma,
            "noise": self.noise,
            "fresh": table.fresh,
        }
        return [
            {"call": row + 1 if row < table.calls else None, "t": float(table.clock.name_of(time))}
            | {name: float(column[row]) for name, column in columns.items()}
            | {"first_wrong": row == first_wrong}
            for row, time in enumerate(table.times if table.named is None else table.named)
        ]

    @property
    def eta(self) -> float:
        """DDIM's η in a typical step: its fresh noise, as a share of what DDPM would draw."""
        table, ddpm = self.table, Posterior.of(self.table).small_variance
        steps = np.flatnonzero(self.descends & (ddpm > 0))
        if not (table.noisy and steps.size):
            return np.nan if table.noisy else 0.0
        # Churn and correctors draw between the steps that descend.
        drawn = np.diff(
            np.cumsum((table.fresh / np.maximum(table.sigma, 1e-100)) ** 2)[steps], prepend=0
        )
        return float(np.sqrt(np.median(drawn * table.sigma[steps] ** 2 / ddpm[steps])))
