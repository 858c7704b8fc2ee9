"""Faults that no method excuses: in the calls of the model, the start, the noise and the result."""

import itertools

import numpy as np

from .._core.inputs import first_index
from .._schedules.base import OVERSHOOT
from .evidence import Evidence
from .outcome import Fault
from .runner import Run, Runner
from .table import Table

_FEW_STEPS = 20  # With no more than this, even a right general solver may blow up.
_BLOWN_UP = 100  # In units of a state's right size. Euler's overshoots stay far below this.
_PURE_NOISE = 14  # Stable Diffusion starts at this σ/α, the least that is usual.
_NEAR_THE_START = 0.95  # Samplers avoid a singular end by starting up to this much lower.


def in_the_calls(evidence: Evidence) -> Fault | None:
    """A misuse of the model, or an exception that is no refusal, at a judged count."""
    for count in evidence.judged:
        found, raised = evidence.measurement(count), evidence.raised.get(count)
        if raised is not None and not raised.refusal:
            return Fault("step", count, f"it raises {raised.__cause__!r}")
        if found is not None and (fault := _misuse(found.run, evidence, count)):
            return fault
    return None


def _misuse(run: Run, evidence: Evidence, count: int) -> Fault | None:
    """What the times alone show."""
    runner, clock, times = evidence.runner, evidence.runner.clock, run.times
    if not times.size:
        diagnosis = (
            "the sampler never calls the model that it is given, so its result cannot follow the "
            "data. Call model.noise, x0, velocity, score or denoise"
        )
        return None if run.gave_mixture else Fault("model calls", count, diagnosis)
    # An adaptive solver may step past the end, and then interpolate.
    beyond = (times - runner.t_end) * (runner.t_end - runner.t_start) > 0
    overshoots = evidence.adaptive and not beyond[0] and clock.covers(times[~beyond])
    if run.complaint is not None and not overshoots:
        hint = ""
        if clock.entries is None and np.nanmax(times, initial=0) > 10 * clock.t_max:
            hint = ". That looks like an index for a time: pass t = (k + 1)/N"
        elif clock.entries is not None and times.max() > 1:
            excess = round((times.max() - 1) * clock.entries, 1)
            hint = (
                f". The index is off by {'one' if excess == 1 else f'{excess:g}'}: it counts from 0"
            )
        return Fault("model calls", count, run.complaint + hint)
    if max(runner.t_start, runner.t_end) * (clock.entries or 0) > 3 and clock.were_not_indices(
        times
    ):
        return Fault(
            "model calls",
            count,
            "the model is given a time for an index: every call names a value of at most 1, but "
            f"on a table it takes {clock.range_in_words()}. For a time, use "
            "model.mixture.predict_score(model.schedule, x, t)",
        )
    if (times[-1] - times[0]) / (runner.t_end - runner.t_start) < -0.25:
        return Fault(
            "time",
            count,
            f"time reversed: the first call names {clock.describe(times[0])} and the last "
            f"{clock.describe(times[-1])}, but the states go from {clock.describe(runner.t_start)} "
            f"to {clock.describe(runner.t_end)}. Time 0 is the data",
        )
    return None


def skipped_noise(evidence: Evidence) -> Fault | None:
    """Calls that leave out the noisy end of the schedule."""
    runs = evidence.measurements.items()
    found = (_skipped_noise(each.run, evidence.runner, count) for count, each in runs)
    return next(filter(None, found), None)


def _skipped_noise(run: Run, runner: Runner, count: int) -> Fault | None:
    clock, top = runner.clock, max(runner.t_start, runner.t_end)
    if not run.times.size:
        return None
    highest, entries = run.times.max(), clock.entries
    # Leading spacing starts lowest: at index 666 of 1000 for 334 steps.
    leading = (count - 1) * (entries // count) / entries if entries else 1 - 1 / count
    # A grid may be even in the time or in the noise.
    near = highest >= _NEAR_THE_START * leading * top or (
        runner.inverts and clock.level(highest) > 1
    )
    if near or (clock.level(highest) >= _PURE_NOISE and not runner.start_given):
        return None
    if runner.inverts:
        diagnosis = (
            f"the last call names {clock.describe(highest)}, but the inversion ends at "
            f"{clock.describe(top)}, as if the model were given the loop's counter"
        )
        return Fault("time", count, diagnosis) if highest < top / 4 and count >= 10 else None
    return Fault(
        "start",
        count,
        f"call 1 names {clock.describe(run.times[0])}, but sampling starts at "
        f"{clock.describe(top)}, so part of the schedule is skipped. The timesteps may not be "
        "respaced, or the model may be given the loop's counter",
        0,
        "If that is meant, pass that call's time as t_start.",
    )


def wrong_start(table: Table, runner: Runner) -> Fault | None:
    """A first call whose state is not the one that the sampler was given."""
    clock, scale = table.clock, table.start[0]
    if abs(scale) < 1e-3 and table.churns:
        return table.fault(
            "start", "the sampler draws its own start. Begin from the x that is given", 0
        )
    if not table.churns and abs(scale - 1) > 1e-3 + 2 * table.rounding[0]:
        scaled = f"x is already the marginal at the start, but is scaled by {scale:.4g}"
        return table.fault("start", f"{table.describe(0)}: {scaled}", 0)
    if table.times[0] > table.start_time * (1 + OVERSHOOT) + clock.rounding and not (
        table.churns or runner.inverts
    ):
        given = clock.describe(table.start_time)
        return table.fault(
            "start", f"{table.describe(0)}, but its state is at {given}, the start", 0
        )
    return None


def blow_up(evidence: Evidence, exact: bool) -> Fault | None:
    """NaN, or states that grow far too large. `exact` says that long steps are no excuse."""
    runner = evidence.runner
    for count in evidence.judged:
        found, table = evidence.measurement(count), evidence.table(count)
        must_be_finite = exact or runner.counts.chosen_by_caller or count == evidence.judged[-1]
        if found is not None and (broken := ~np.isfinite(found.run.ends)).any():
            if must_be_finite or count > _FEW_STEPS:
                where = list(first_index(broken))
                return Fault("non-finite", count, f"the result is NaN or infinite at {where}")
        elif table is not None and count > _FEW_STEPS:
            law = table.law(runner.data.typical_std() ** 2)
            sizes = np.hypot(law.std, law.mean) / np.hypot(law.right_std, table.alpha)
            if (large := sizes > _BLOWN_UP).any():
                row = int(large.argmax())
                diagnosis = (
                    f"it blows up: {table.describe(row)}, and its state is {sizes[row]:.3g} times "
                    "too large. A rate that is singular, or floored, may make a step far too long"
                )
                return table.fault("step", diagnosis, row)
    return None


def wrong_at_some_counts(evidence: Evidence) -> Fault | None:
    """An error that rises far above that of fewer steps, or that no order accounts for."""
    errors = {n: each.error for n, each in sorted(evidence.measurements.items()) if n >= _FEW_STEPS}
    for count, other in itertools.product(set(evidence.judged) & set(errors), errors):
        # No method has an order above 8, and an error of 0.1σ comes and goes with the grid.
        most = 3 * errors[other] * max(other / count, 1) ** 8 + 0.1 + 0.2 * evidence.stochastic
        if errors[count] > most:
            diagnosis = (
                f"it is wrong at some counts only: its error is {errors[count]:.3g}σ, against "
                f"{errors[other]:.2g}σ with {other} steps"
            )
            return Fault("law" if evidence.stochastic else "flow", count, diagnosis)
    return None


def wrong_noise(table: Table, critical: float) -> Fault | None:
    """A fault in the first draws that their amounts do not show."""
    for place, (row, draw) in enumerate(table.draws):
        found = _wrong_draw(draw, critical, thorough=place < 3)
        for earlier, other in table.draws[:place]:
            shared = abs(np.mean(draw * other))
            # The stages of a step may share their noise, and a multistep method passes a little on.
            allowed = table.remembers * (1.1 if row - earlier <= table.stages + 1 else 0.5)
            if shared > allowed + 0.01 + critical / np.sqrt(draw.size):
                found = found or f"the noise is that of the step to call {earlier + 1} again"
        if found is not None:
            where = f"call {row + 1}" if row < table.calls else "the result"
            return table.fault("noise", f"in the step to {where}, {found}", row)
    return None


def _wrong_draw(draw: np.ndarray, critical: float, thorough: bool) -> str | None:
    columns = draw[:, :16]
    # Twice the standard error bounds that of a variance too. A fit leaves a little in its residual.
    chance = 0.02 + 2 * critical / np.sqrt(len(draw))
    if np.abs(columns.mean(axis=0)).max() > chance:
        return "the noise has a mean, or all paths share it"
    if not thorough:  # A limit on work: one generator makes all draws.
        return None
    if np.abs(columns.T @ columns / len(draw) - np.eye(columns.shape[1])).max() > chance:
        return "the coordinates share their noise, or some get none"
    squares = draw * draw
    if abs((kurtosis := np.mean(squares * squares)) - 3) > 0.2 + critical * np.sqrt(24 / draw.size):
        cause = "a clipped state or a uniform draw" if kurtosis < 3 else "a random factor on it"
        return f"the noise is not Gaussian: its kurtosis is {kurtosis:.2g}, as with {cause}"
    if columns.shape[1] > 1:
        ordered = columns[np.argsort(columns[:, 0])]
        if np.mean(np.abs(np.diff(ordered, axis=0)).max(axis=1) < 1e-3) > 0.1:
            return "some paths share their noise, as micro-batches with one seed would"
    return None
