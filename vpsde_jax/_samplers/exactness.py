"""Whether a sampler is exact on a point, and what is wrong where it first is not.

If the data is one point c, the marginal at each time is αc + σ·(unit noise). A table gives each
state as signal·c + noise·(unit noise). The sampler is "exact on a point" if signal = α and
noise = σ at every call, for the time that the call names. DDIM, DDPM, DPM-Solver and their kin are,
however long their steps, and almost any mistake in one of them shows here as a wrong number.

Each comparison has a "slack", which is what rounding and chance may explain. A "misfit" is an error
over its slack, so one above 1 is a real error.
"""

import dataclasses

import numpy as np

from .._core.formatting import Row
from .model import quotient
from .outcome import Fault
from .table import FLOAT32, TWIN_ROUNDING, Column, Mask, Table, previous

_SIGNAL_ROUNDING = 1e-4  # Between the α's of a float32 table and those of its float64 twin.
_BFLOAT16 = 2.0**-8  # A network's rounding adds to the noise that a sampler draws.
_CHURN_ALLOWANCE = 0.01  # EDM's churn adds up to 0.7% more noise than it names, on purpose.
_LEFTOVER_ALLOWANCE = 1e-3  # A result may keep this share of the last call's noise.


class OnAPoint:
    """A table's states on one-point data, against the marginals of the times that it names."""

    def __init__(self, table: Table, critical: float, rounded: bool = False):
        """`rounded` says that the table's times were moved to undo a rounding."""
        self.table, self.critical, self.rounded = table, critical, rounded
        moments, before = table.on_a_point, table.before
        self.signal, self.noise = moments.mean, moments.std
        # Without noise a point has no score, so what follows a call at σ = 0 means nothing.
        self.meaningful = np.cumsum(before.sigma == 0) == 0
        self.judged = self.meaningful & (table.rows < table.calls)
        falls = table.sigma * before.alpha < (1 - 1e-6) * before.sigma * table.alpha
        self.descends = self.judged & falls  # The steps to a lower level of noise.

        # Rounded states bias a fit, and with older states in it the bias adds up from call to call.
        bias = moments.scatter * (1 + table.rows / 2) if table.remembers else moments.scatter
        # DDPM's posterior mean divides by 1 - ᾱ.
        share = _SIGNAL_ROUNDING + FLOAT32 / np.maximum(before.sigma**2, 1e-5)
        self.signal_slack = share * table.alpha + 2 * table.rounding + bias / 2
        self.signal_slack += critical * moments.mean_error
        self._rounding = TWIN_ROUNDING * table.sigma + table.rounding + 2 * bias
        self.noise_slack = self._rounding + critical * np.linalg.norm(moments.std_errors, axis=1)

        # DDPM's posterior keeps decay·shrink of the state, and has the variance β̃ = shrink·β.
        decay = quotient(before.alpha, table.alpha)
        shrink = quotient(table.sigma, before.sigma) ** 2
        beta = np.maximum(before.sigma**2 - (decay * table.sigma) ** 2, 0)
        self.like_ddpm, self._ddpm_variance = self.keeps(decay * shrink), shrink * beta
        self._most_noise = self._allowed_noise(beta) if table.noisy else table.sigma

        self.signal_misfit = np.abs(self.signal - table.alpha) / self.signal_slack
        self.noise_misfit = self._noise_misfit()
        misfits = np.maximum(self.signal_misfit, self.noise_misfit)
        self.right = misfits <= 1
        self.first_wrong = int(np.argmax(self.judged & ~self.right))
        self.exact = bool(self.judged.any() and self.right[self.judged].all())
        self.misfit = float(np.max(misfits, where=self.judged, initial=0))

    @classmethod
    def of(cls, table: Table, critical: float) -> "OnAPoint":
        """With the times as they are named, or else as they may have been before rounding."""
        schedule = table.schedule
        if table.start_time <= schedule.nearly_clean < table.times[-1] and not table.noisy:
            # An inversion takes the data for a state at its first time, as sampling takes noise.
            table = dataclasses.replace(table, start_time=table.times[0])
        named = cls(table, critical)
        if named.exact or not (schedule.time_slack and 0 < named.misfit < np.inf):
            return named
        unrounded = table.at_its_states_times(table.start_time, schedule.time_slack)
        moved = cls(unrounded, critical, rounded=True)
        # If rounding explains only the first errors, the one to name is the next.
        return moved if moved.exact or moved.first_wrong > named.first_wrong else named

    def _allowed_noise(self, beta: Column) -> Column:
        """The most noise that each state may have, by the manual's allowances for each step."""
        table = self.table
        extra = ((1 + _CHURN_ALLOWANCE) ** 2 - 1) * table.fresh**2
        if not table.remembers:  # DDPM may draw any variance from β̃ to β.
            extra = np.where(self.like_ddpm, beta - self._ddpm_variance, extra)
        extra = np.where(table.correctors, ((1 - table.kept) * table.sigma) ** 2, extra)
        if table.fitted:
            extra += (_BFLOAT16 * table.alpha) ** 2
        return np.sqrt(table.sigma**2 + table.carried**2 @ extra)

    def _noise_misfit(self) -> Column:
        table = self.table
        too_much, too_little = self.noise - self._most_noise, table.sigma - self.noise
        misfit = np.maximum(too_much, too_little) / self.noise_slack
        # A small error that every step makes shows in their average. The worst row takes the blame.
        weights = np.where(self.judged & (table.sigma > 0), quotient(1, table.sigma), 0)
        chance = self.critical * np.linalg.norm(weights @ table.on_a_point.std_errors)
        excess = max(weights @ too_much, weights @ too_little)
        average = quotient(excess, weights @ self._rounding + chance)
        if average > 1 and (misfit[self.judged] <= 1).all():
            misfit[np.argmax(np.where(self.judged, misfit, -np.inf))] = average
        return misfit

    def keeps(self, factor: Column) -> Mask:
        """The steps whose factor on the state before is this one."""
        table = self.table
        slack = self._rounding + self.critical * table.fit_error
        return np.abs(table.kept - factor) * table.before.sigma <= slack

    @property
    def eta(self) -> float:
        """DDIM's η in a typical step: its fresh noise, as a share of what DDPM would draw."""
        table, steps = self.table, np.flatnonzero(self.descends & (self._ddpm_variance > 0))
        if not (table.noisy and steps.size):
            return np.nan if table.noisy else 0.0
        # Churn and correctors draw between the steps that descend, and count for the next one.
        so_far = np.cumsum(quotient(table.fresh, table.sigma) ** 2)[steps]
        drawn = np.diff(so_far, prepend=0) * table.sigma[steps] ** 2
        return float(np.sqrt(np.median(drawn / self._ddpm_variance[steps])))

    def with_exact_noise(self) -> Table:
        """An exact sampler's table, with the variances that exactness implies in place of sampled
        ones, whose errors would hide those of order 2."""
        table = self.table
        fresh = np.where(table.fresh > 10 * table.rounding, table.fresh, 0)
        chance = self.critical * np.outer(fresh, fresh) / np.sqrt(table.samples)
        is_real = (np.abs(table.added) > chance) & (chance > 0)
        shared = np.tril(np.where(is_real, table.added, 0), -1)
        with_old_noise = table.kept * np.sum(previous(table.carried) * shared, axis=1)
        own = table.sigma**2 - (table.kept * table.before.sigma) ** 2 - 2 * with_old_noise
        # An error in what stages share now matters only in proportion to a step's length.
        samples = table.samples * (table.count / 4) ** 2 if shared.any() else np.inf
        return dataclasses.replace(table, added=shared + shared.T + np.diag(own), samples=samples)

    def from_an_exact_state(self) -> tuple[Column, Column]:
        """The signal and noise that each step would have given, had the state before been right."""
        table, before = self.table, self.table.before
        inherited = table.kept * (previous(self.signal, before.alpha[0]) - before.alpha)
        return self.signal - inherited, np.hypot(table.kept * before.sigma, table.fresh)

    def exact_steps(self) -> Mask:
        signal, noise = self.from_an_exact_state()
        right_signal = np.abs(signal - self.table.alpha) <= self.signal_slack
        return right_signal & (np.abs(noise - self.table.sigma) <= self.noise_slack)

    def time_of(self, row: int, state: tuple[Column, Column] | None = None) -> float | None:
        """The time whose marginal has the row's signal and noise, if there is one."""
        schedule, slack = self.table.schedule, self.noise_slack[row]
        signal, noise = (column[row] for column in state or (self.signal, self.noise))
        candidates = [schedule.time_at_level(quotient(noise, signal))]
        if schedule.signal_decays:  # Noise that is sampled tells the time less well than this.
            candidates.insert(0 if self.table.noisy else 1, schedule.time_at_alpha(signal))
        allowed = self._most_noise[row] - self.table.sigma[row]
        for t in candidates:
            right_noise = -slack <= noise - schedule.sigma(t) <= slack + allowed
            if right_noise and abs(signal - schedule.alpha(t)) <= self.signal_slack[row]:
                return float(t)
        return None

    def describe(self, row: int) -> str:
        """The time that a call names, and where its state is."""
        table, describe, time = self.table, self.table.schedule.describe, self.time_of(row)
        elsewhere = time is not None and describe(time) != describe(table.times[row])
        state = f"is at {describe(time)}, with" if time is not None and elsewhere else "has"
        return (
            f"{table.describe(row)}, but its state {state} signal {self.signal[row]:.5g} and noise "
            f"{self.noise[row]:.5g}, for α = {table.alpha[row]:.5g} and σ = {table.sigma[row]:.5g}"
        )

    def describe_first_wrong(self) -> str:
        return f"With {self.table.count} steps, {self.describe(self.first_wrong)}"

    def first_fault(self) -> Fault:
        """What is wrong at the first call that is not exact."""
        table, row = self.table, self.first_wrong
        found = self.describe(row)
        if table.noisy and self.signal_misfit[row] <= 1:
            return self._wrong_variance(row)
        if table.noisy and row and table.fresh[row] < table.rounding[row] and not table.remembers:
            reused = f"{found}. The step before it draws no noise, as with a reused draw"
            return table.fault("noise", reused, row)
        if self.time_of(row) is not None:
            if row == 0:
                advice = "If that is meant, pass that call's time as t_start."
                return table.fault("start", f"it starts at the wrong time: {found}", row, advice)
            either = "Either the step's length or the time that the model is told is wrong"
            return table.fault("time", f"wrong stride or spacing: {found}. {either}", row)
        part = ""
        if self.noise_misfit[row] <= 1:
            part = " for the signal"
        elif self.signal_misfit[row] <= 1:
            part = " for the noise"
        return table.fault("step", f"wrong coefficients{part}: {found}", row)

    def _wrong_variance(self, row: int) -> Fault:
        table, found = self.table, self.describe(row)
        fresh, sigma = table.fresh[row], table.sigma[row]
        old = abs(table.kept[row]) * table.before.sigma[row]
        if table.times[row] == table.before.time[row] and abs(table.kept[row] - 1) < TWIN_ROUNDING:
            untold = "noise is added, but the model is not told the time that this leads to"
            return table.fault("time", f"{untold}: {found}", row)
        if old > sigma + self.noise_slack[row]:
            why = "keeps too much of the old noise, as a wrong direction or a reused draw would"
        elif self.like_ddpm[row] or fresh > sigma:
            right = max(sigma**2 - old**2, 0) ** 0.5
            why = f"adds noise of {fresh:.3g}, where {right:.3g} is right"
        else:
            why = f"keeps old noise of {old:.3g} and adds {fresh:.3g}, whose squares must sum to σ²"
        return table.fault("variance", f"wrong variance: {found}. The step before it {why}", row)

    def ends_rightly(self) -> bool:
        """A result may be the marginal of its time, or of any time that is all but the data."""
        table, schedule = self.table, self.table.schedule
        last_call, end = schedule.at(table.times[-2]), schedule.at(table.times[-1])
        if not self.meaningful[-1] or end.time > table.start_time:
            return True
        signal_slack = self.signal_slack[-1]
        noise_slack = self.noise_slack[-1] + _LEFTOVER_ALLOWANCE * table.sigma[-2]
        if self.rounded or schedule.entries is None:  # The last call's time may be rounded.
            later = schedule.at(min(last_call.time + schedule.time_slack, schedule.t_max))
            signal_slack += last_call.alpha - later.alpha
            noise_slack += min(later.sigma - last_call.sigma, last_call.sigma)
        latest = schedule.at(end.time or schedule.nearly_clean)
        least, most = end.sigma, max(latest.sigma, self._most_noise[-1] if end.sigma else 0)
        if end.time == 0:
            least, most = 0, most * (1 + _CHURN_ALLOWANCE)
            # A table's first entry is the last that has noise, so the step from it draws none.
            from_first_entry = schedule.entries and last_call.time <= latest.time
            if from_first_entry and table.fresh[-1] > latest.sigma / 2:
                return False
        right_signal = latest.alpha - signal_slack <= self.signal[-1] <= end.alpha + signal_slack
        return right_signal and least - noise_slack <= self.noise[-1] <= most + noise_slack

    def end_fault(self) -> Fault:
        """The diagnosis for a sampler that does not end rightly."""
        table, describe = self.table, self.table.schedule.describe
        signal, noise, end, time = (
            self.signal[-1],
            self.noise[-1],
            table.times[-1],
            self.time_of(-1),
        )
        if self.signal_misfit[-1] <= 1 and table.sigma[-1] < noise < 2 * table.fresh[-1]:
            what = "noise is added after the last step"
        elif time is None:
            what = "the last step is wrong"
        elif time > end:
            what = f"it stops early, at {describe(time)}, as if a last step were skipped"
        else:
            what = f"it goes on to {describe(time)}, as if it took one step too many"
        found = (
            f"after the last call, at {describe(table.times[-2])}, the result has signal "
            f"{signal:.5g} and noise {noise:.3g}, where {describe(end)} has {table.alpha[-1]:.5g} "
            f"and {table.sigma[-1]:.3g}"
        )
        return table.fault("end", f"{what}: {found}", table.calls)

    def trace(self, wrong_row: int | None) -> list[Row]:
        """A report's `trace`: one row for each call of the model, and one for the result."""
        table = self.table
        named = table.schedule.name_of(table.times if table.named is None else table.named)
        columns = {"t": named, "alpha": table.alpha, "signal": self.signal, "sigma": table.sigma}
        columns |= {"noise": self.noise, "fresh": table.fresh}
        return [
            {"call": row + 1 if row < table.calls else None}
            | {name: float(column[row]) for name, column in columns.items()}
            | {"first_wrong": row == wrong_row}
            for row in range(table.calls + 1)
        ]
