"""Whether a sampler's steps are Euler's.

For any amount of noise s, the step x' = (1 + βh/2)·x + ½(g²h + s²)·score + s·z keeps the marginals
to first order. With s = 0 it follows the flow, with s² = g²h the reverse SDE, and with h = 0 it is
a Langevin corrector.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .outcome import Fault
from .table import FLOAT32, Column, Mask, Table

# score_sde and its heirs stop at t = 0.001, but size their steps as if they went on to 0.
_ALLOWANCE = 2e-3


class _Form(NamedTuple):
    """A way to write the step, given b = βh."""

    name: str
    on_state: Callable[[Column], Column]
    scales_the_score: bool = False


_FORMS = (
    _Form("", lambda b: 1 + b / 2),
    _Form("score_sde's reverse diffusion", lambda b: 2 - np.sqrt(np.maximum(1 - b, 0))),
    _Form("score_sde's ancestral sampling", lambda b: np.maximum(1 - b, 1e-100) ** -0.5, True),
)


class Steps:
    """Each step as x' = on_state·x + on_score·score + √variance·z."""

    def __init__(self, table: Table):
        self.table, (self.time, alpha, sigma) = table, table.before
        # Where α or σ is 0, the state and the score cannot be told apart.
        self.readable: Mask = table.is_step & (alpha > 0) & (sigma > 0)
        alpha, sigma = (np.where(self.readable, each, 1) for each in (alpha, sigma))
        weight = table.step_weights.sum(axis=1)
        self.on_state, self.on_score = table.kept + weight / alpha, weight * sigma**2 / alpha
        self.variance = (
            2 * table.added.sum(axis=1, where=np.tri(len(alpha), dtype=bool)) - np.diag(table.added)
        ) * table.noisy
        self.length = self.time - table.times
        self.beta, self.diffusion_squared = table.clock.rates(self.time)

        sizes = np.abs(table.weights).sum(axis=1)
        rounding = 2 * table.rounding + 16 * FLOAT32 * (
            sizes + np.abs(table.kept) * np.roll(sizes, 1)
        )
        # After an overshoot, the rounding of a large state looks like noise.
        blur = 4 * FLOAT32 * (table.on_a_point.std + np.roll(table.on_a_point.std, 1))
        self._rounding = (
            rounding * (1 / sigma + 1 / alpha),
            2 * rounding * sigma**2 / alpha + blur**2,
        )
        self._share = _ALLOWANCE + 2 * FLOAT32 * (alpha / sigma) ** 2  # 1 - ᾱ loses its digits.
        fit = table.coefficient_error
        sampling = self.variance * np.sqrt(2 / table.numbers)
        self._errors = (
            fit * (1 / np.hypot(sigma, alpha / 2) + 2 / alpha),
            np.hypot(sampling, 4 * fit * sigma**2 / alpha),
        )

    def method(self, critical: float) -> str | None:
        """The name of the method, if it is Euler's or one of score_sde's forms of it."""
        table, rows = self.table, self.readable & self.table.is_call
        if (
            table.remembers
            or rows.sum() < max(table.calls - 2, 1)
            or table.churns
            or abs(table.start[0] - 1) > _ALLOWANCE
        ):
            return None
        for length in self._lengths():
            beta, diffusion_squared = (
                np.sort(rate * length, axis=0) for rate in self._rate_ranges()
            )
            for form in _FORMS:
                on_score = self.on_score / (self.on_state if form.scales_the_score else 1)
                found = (self.on_state, 2 * on_score - self.variance)
                ranges = (
                    form.on_state(beta),
                    diffusion_squared + np.outer([-1, 1], self._share * self.variance),
                )
                parts = zip(found, ranges, self._rounding, self._errors, strict=True)
                if all(_within(*part, rows, critical) for part in parts):
                    return self._name(form)
        return None

    def wrong_end(self) -> Fault | None:
        """The last step may take many forms, but it must go the rest of the way, and no further."""
        table, clock, end = self.table, self.table.clock, self.table.times[-1]
        left, usual = self.length[-1], self.length[table.is_step].max()
        taken = (2 * self.on_score[-1] - self.variance[-1]) / max(
            self.diffusion_squared[-1], 1e-100
        )
        denoises = abs(table.kept[-1]) < 0.01 and not table.fresh[-1]
        if not self.readable[-1] or denoises or end > table.start_time:
            return None
        where = clock.describe(self.time[-1] - taken)
        # A skipped step leaves half of the way. Other forms of the last one go at least this far.
        if taken < 0.7 * (left - clock.rounding - (0 if end else clock.nearly_clean)):
            what = f"it stops early, at {where}, as if a step were skipped: its calls stop short of"
        elif end and taken > left + usual / 2:
            what = f"it goes on to {where}, as if it took one step too many, and so passes"
        else:
            return None
        return table.fault("end", f"{what} {clock.describe(end)}", table.calls)

    def wrong_corrector(self, critical: float) -> Fault | None:
        """A step that stays at one time must draw noise of twice its weight on the score."""
        table = self.table
        rows, right = table.corrects, 2 * (1 - table.kept) * table.sigma**2
        error = np.hypot(
            self.variance / np.sqrt(table.numbers / 2), 2 * table.coefficient_error * table.sigma
        )
        bounds = np.outer([1 - 5 * _ALLOWANCE, 1 + 5 * _ALLOWANCE], right)
        if not rows.any() or _within(
            self.variance, bounds, self._rounding[1], error, rows, critical
        ):
            return None
        row = int(rows.argmax())
        ratio = np.sqrt(self.variance[row] / right[row])
        diagnosis = f"the Langevin step to call {row + 1} has {ratio:.2f} times the right noise"
        return table.fault("variance", diagnosis, row)

    def ratios(self, rows: Mask) -> Column:
        """The drift, the weight on the score and the noise's variance, over the reverse SDE's."""
        scale = np.maximum(self.table.before[2], 1e-100) ** -2
        decay, noise = self.beta / 2 * self.length, self.diffusion_squared * self.length * scale
        found = np.array([self.on_state - 1, self.on_score * scale, self.variance * scale])
        right = np.array([decay, noise, noise])[:, rows].sum(axis=1)
        return found[:, rows].sum(axis=1) / np.where(right == 0, np.nan, right)

    def has_one_part_of_euler(self, critical: float) -> bool:
        """Whether the drift, or without one the score or the noise, is Euler's up to a factor."""
        rows = self.readable & self.table.is_call & (self.length != 0)
        decay, noise = self.beta * self.length, self.diffusion_squared * self.length
        drift = [(self.on_state - 1, decay, self._rounding[0], self._errors[0])]
        others = [
            (part, noise, self._rounding[1], self._errors[1])
            for part in (self.on_score, self.variance)
        ]
        for found, right, rounding, error in (
            drift if decay[rows].any() else others[: 1 + self.table.noisy]
        ):
            expected = np.median(found[rows] / right[rows]) * right
            bounds = np.sort(np.outer([1 - 5 * _ALLOWANCE, 1 + 5 * _ALLOWANCE], expected), axis=0)
            if rows.sum() > 2 and _within(found, bounds, rounding, error, rows, critical):
                return True
        return False

    def _lengths(self) -> Iterator[Column]:
        """h, for Euler's method in t, in (σ/α)² and in log σ/α, and for equal steps in t."""
        table, (_, alpha, sigma) = self.table, self.table.before
        yield self.length
        ratio = (table.level * alpha / sigma) ** 2
        time_scale = sigma**2 / self.diffusion_squared
        yield (1 - ratio) * time_scale
        yield -np.log(ratio) * time_scale
        # score_sde spaces n times from 1 to 0.001, and steps by 1/n. Where Euler's method would be
        # exact, that is a wrong stride.
        moves = self.length[table.is_step & table.is_call & (self.length != 0)]
        clock, equal = table.clock, abs(table.start_time - table.times[-1]) / (len(moves) + 1)
        even = (
            moves.size
            and np.ptp(moves) <= 4 * clock.rounding
            and abs(moves[0]) >= equal - 2 * clock.rounding
        )
        exact = clock.straight and clock.signal_decays and not table.noisy
        if (
            even
            and not exact
            and abs(moves[0]) * len(moves) <= equal * (len(moves) + 1) + clock.rounding
        ):
            yield np.sign(self.length) * equal

    def _rate_ranges(self) -> list[np.ndarray]:
        """The least and the most that each rate may be, given how times and tables are rounded."""
        clock = self.table.clock
        reach = 1 / clock.entries if clock.entries else clock.rounding
        rates = np.array([self.beta, self.diffusion_squared])
        nearby = np.array([clock.rates(self.time + move) for move in (-reach, 0, reach)])
        nearby = rates + (nearby - rates) * (clock.rounding / reach if reach else 0)
        # N·β_k is commonly taken for a table's rate, which is -N·log(1 - β_k).
        decay = self.beta * (reach if clock.entries else 0) + 1e-100
        least = nearby.min(axis=0) * -np.expm1(-decay) / decay * (1 - self._share)
        return list(np.stack([least, nearby.max(axis=0) * (1 + self._share)], axis=1))

    def _name(self, form: _Form) -> str:
        name = form.name or ("Euler–Maruyama" if self.table.noisy else "Euler's method on the flow")
        return name + (", with Langevin correctors" if self.table.corrects.any() else "")


def _within(
    found: Column, bounds: np.ndarray, rounding: Column, error: Column, rows: Mask, critical: float
) -> bool:
    """Whether values with these standard errors lie within their bounds, each and on average."""
    beyond = (found - np.clip(found, bounds[0] - rounding, bounds[1] + rounding))[rows]
    scores = beyond / np.maximum(error[rows], 1e-100)
    return bool(max(np.abs(scores).max(), abs(scores.sum()) / np.sqrt(len(scores))) <= critical)


def imbalance(ratios: Column, noisy: bool) -> str | None:
    """Which term is off, from `Steps.ratios`. The drift is NaN if the process has none."""
    drift, score, noise = *ratios[:2], max(ratios[2], 0)
    balanced = (1 + noise) / 2

    def off(found: float, right: float) -> bool:
        # Sampled noise is known to about 1%, and the rest to the allowance.
        return abs(found - right) > (0.015 if noisy else 2 * _ALLOWANCE) * abs(right)

    length = 2 * score - noise
    if (
        off(length, 1)
        and not (off(drift, length) or (noisy and np.isnan(drift)))
        and (length > 0 or drift < 0)
    ):
        return (
            f"it moves {length:.3g} times as far as its times imply, so its dt or its rate is "
            "wrong, or its weights on the slopes do not sum to 1"
        )
    if off(drift, 1):
        return (
            f"it rescales the state {drift:.2f} times as much as the change in α needs, so a ratio "
            "of α's, a conversion of the prediction or the drift ½βx is wrong"
        )
    if not off(score, balanced):
        return None
    if not off(score, 1):
        if not noisy:
            return "it has the SDE's whole g² on the score but no noise, where the flow takes half"
        return f"its noise is {noise**0.5:.3g} times the √(g²h) that goes with its drift"
    if noisy and not off(noise, score):
        return f"its g² is {score:.2f} times the right one, on the score and in the noise alike"
    if not noisy or not off(noise, 1):
        sign = "the score has the wrong sign: " if score < 0 else ""
        return f"{sign}it has {score:.2f} g² on the score, where {balanced:.2f} g² is right"
    amount = "little" if score > balanced else "much"
    return f"its noise, of variance {noise:.2f} g², is too {amount} for {score:.2f} g² on the score"
