"""The second question: with more steps, does the sampler reach the right law?"""

import numpy as np

from ..._sampler_runs.evidence import Evidence
from ..._sampler_runs.runner import RIGHT_READING
from ..._sampler_runs.tracer import MANY_NUMBERS
from .._report import Cause
from .consistency import output_mistake
from .faults import describe_call
from .limit import (
    FLOOR,
    LADDERS,
    Limit,
    corrector_slack,
    errors_on_the_way,
    imbalance,
    limit_of_moments,
    limit_of_points,
)
from .outcome import Outcome, failure

_FEW_STEPS = 50  # The most that samplers for distilled models take.
_FINE = 500  # With this many calls, no right solver is still _FAR off.
_FAR = 0.25
_FALLEN = 0.6  # What is left of an error that falls, after four times the steps.
_RISEN = 1.3  # An error that grows this much does not come from steps that are too long.
_STRAY = 1.0  # In σ.
_NOTICEABLE = 0.05  # A relative error in a state that is worth naming.


def convergence(evidence: Evidence, exponential: bool) -> Outcome:
    if evidence.ignores_steps:
        return _at_its_own_count(evidence, exponential)
    limit = Limit("open", FLOOR)
    counts: tuple[int, ...] = ()
    for ladder in _ladders(evidence):
        if not all(evidence.finite_measurement(count) for count in ladder):
            continue
        limit, counts = _limit(evidence, ladder, exponential), ladder
        # A deterministic run is cheap, so an error that stalls is given every chance to fall.
        if limit.status == "right" or (limit.status == "wrong" and evidence.stochastic):
            break
    if limit.status == "right" and _right_only_at_full_length(evidence, counts):
        return failure(
            "flow" if not evidence.stochastic else "law",
            counts[1],
            "it is right only if it takes every entry of the table, so its steps are not respaced",
            f"On the mixture, {_progress(evidence, counts)}.",
        )
    if limit.status == "right":
        return _irregularity(evidence, counts[-1]) or _converges(evidence, limit)
    if not counts:
        return _from_few_steps(evidence, exponential)
    errors = [evidence.measurements[count].error for count in counts]
    at_its_most = counts[-1] == evidence.runner.counts.most or 2 * _FEW_STEPS in evidence.refusals
    improves = errors[-1] < errors[0] or evidence.stochastic
    if exponential and counts[-1] <= _FEW_STEPS and at_its_most and improves:
        return Outcome("pass", f"It takes too few steps, {counts[-1]}, to show its limit.")
    falls = errors[-1] < _FALLEN * errors[0]
    stalls = counts[-1] >= _FINE and errors[-1] > _FAR and not falls
    excused = errors[-1] < _RISEN * errors[0] and _still_unresolved(evidence, counts)
    if (limit.status == "wrong" or stalls) and not excused:
        return _wrong_limit(evidence, counts, exponential)
    if exponential and falls:
        return Outcome("pass", f"Its error is still falling, at {errors[-1]:.2g}σ.")
    return Outcome(
        "inconclusive",
        f"Nothing failed, but {_progress(evidence, counts)}, which does not show its limit. Use "
        + ("more paths." if evidence.stochastic else "a mixture with wider modes."),
    )


def _from_few_steps(evidence: Evidence, exponential: bool) -> Outcome:
    """For a sampler that gives no result at the usual counts."""
    coarse, fine = (evidence.finite_measurement(count) for count in (5, 20))
    if exponential and coarse and fine and fine.error < _FALLEN * coarse.error:
        message = f"Its error falls to {fine.error:.2g}σ at 20 steps, and many more break it."
        return Outcome("pass", message)
    return Outcome("inconclusive", "Too few step counts give a result to show the sampler's limit.")


def _ladders(evidence: Evidence) -> list[tuple[int, ...]]:
    """The usual counts, as far as the table goes and the sampler takes them."""
    most = evidence.runner.counts.most
    if most >= 2 * _FEW_STEPS and evidence.measurement(2 * _FEW_STEPS) is None:
        most = _FEW_STEPS
    ladders: list[tuple[int, ...]] = [ladder for ladder in LADDERS if ladder[-1] <= most]
    if 4 <= most < LADDERS[-1][-1]:
        ladders.append((most // 4, most // 2, most))
    return ladders


def _limit(evidence: Evidence, counts: tuple[int, ...], exponential: bool) -> Limit:
    found = [evidence.measurements[count] for count in counts]
    errors, floor = [each.errors for each in found], FLOOR + evidence.gauge.end_slack
    if not evidence.stochastic:
        return limit_of_points(errors, floor)
    if (first := evidence.trace(evidence.judged[-1])) is not None:
        floor += corrector_slack(first)
    noises = [evidence.critical * np.asarray(each.standard_errors) for each in found]
    at_the_end = limit_of_moments(errors, noises, floor)
    if exponential or evidence.tracer is None or at_the_end.status == "wrong":
        return at_the_end
    # A second look is needed only if the first was in doubt, so it is a sharper one.
    numbers = MANY_NUMBERS // 4 if counts[-1] <= LADDERS[0][-1] else MANY_NUMBERS
    traces = [evidence.tracer.read_as(count, RIGHT_READING, numbers) for count in counts]
    if not all(trace.readable and trace.finite for trace in traces):
        return at_the_end
    ways = [errors_on_the_way(trace) for trace in traces]
    on_the_way = limit_of_moments([way[0] for way in ways], [way[1] for way in ways], floor)
    return at_the_end if on_the_way.status == "right" else on_the_way


def _right_only_at_full_length(evidence: Evidence, counts: tuple[int, ...]) -> bool:
    half, whole = (evidence.measurements[count].error for count in counts[1:])
    return counts[-1] == evidence.runner.counts.most >= _FINE and half > 0.1 + 8 * whole


def _converges(evidence: Evidence, limit: Limit) -> Outcome:
    if evidence.paths < evidence.enough_paths // 2:
        message = f"Nothing failed, but {evidence.paths:,} paths are too few."
        needed = evidence.enough_paths
        return Outcome("inconclusive", f"{message} Use {needed:,}.", paths_needed=needed)
    goal = "the law of the mixture" if evidence.stochastic else "the exact flow of the mixture"
    return Outcome("pass", f"It converges to {goal}, to within {limit.reach:.2g}σ.")


def _progress(evidence: Evidence, counts: tuple[int, ...]) -> str:
    errors = ", ".join(f"{evidence.measurements[count].error:.2g}σ" for count in counts)
    return f"at {', '.join(map(str, counts))} steps its error is {errors}"


def _still_unresolved(evidence: Evidence, counts: tuple[int, ...]) -> bool:
    """Whether the data is finer than the last step, which more steps go on shortening."""
    first, last = (evidence.measurements[count].run.times for count in (counts[0], counts[-1]))
    if not last.size:
        return False
    before, now = evidence.runner.clock.level(np.array([first.min(), last.min()]))
    return bool(evidence.gauge.data.typical_std() / 4 < now < 0.8 * before)


def _wrong_limit(evidence: Evidence, counts: tuple[int, ...], exponential: bool) -> Outcome:
    count = counts[-1]
    cause: Cause = "law" if evidence.stochastic else "flow"
    sign = _first_sign(evidence, count, exponential)
    return failure(
        cause,
        count,
        f"it converges to the wrong {cause}, if at all: {sign}",
        f"On the mixture, {_progress(evidence, counts)}.",
    )


def _first_sign(evidence: Evidence, count: int, exponential: bool) -> str:
    """Where a sampler that does not converge first goes astray."""
    runner, trace = evidence.runner, evidence.trace(count)
    clock, times = runner.clock, evidence.measurements[count].run.times
    if not times.size:
        return "it makes no call of the model that could be traced"
    calls = f"its calls go from {clock.describe(times[0])} to {clock.describe(times[-1])}"
    if abs(times[-1] - runner.t_end) > (0.01 + 3 / count) * abs(runner.t_end - runner.t_start):
        return f"{calls}, and stop short of {clock.describe(runner.t_end)}"
    if trace is None:
        return calls
    if (least := clock.level(times.min())) > evidence.gauge.data.typical_std() / 3:
        return f"{calls}, where σ/α = {least:.2g} is too much noise for one last step to remove"
    if exponential and trace.eta > 0 and np.median(np.abs(trace.kept[trace.descends])) < 0.05:
        return (
            "each step replaces all of the noise, which suits a consistency model but not a "
            "diffusion model"
        )
    if exponential:
        return (
            "it is exact on a point, so look at what a point hides: clipping, guidance, or "
            "predictions that are stale or belong to other paths"
        )
    scale = _NOTICEABLE * np.hypot(trace.alpha, trace.sigma)
    wrong = trace.is_call & (trace.signal_off(scale) | trace.noise_off(_NOTICEABLE * trace.sigma))
    if not wrong.any():
        return f"{calls}, and its states on a point are near their marginals until the last step"
    mistake, first = output_mistake(evidence), describe_call(trace, int(wrong.argmax()))
    return f"{mistake}; {first}" if mistake else first + imbalance(trace)


def _at_its_own_count(evidence: Evidence, exponential: bool) -> Outcome:
    count = evidence.judged[-1]
    found, trace = evidence.measurements[count], evidence.trace(count)
    noise = 0 if found.standard_errors is None else evidence.critical * found.standard_errors
    error = float(np.max(np.abs(found.errors) - noise)) if evidence.stochastic else found.error
    floor = FLOOR + evidence.gauge.end_slack + (corrector_slack(trace) if trace else 0)
    if error <= floor:
        if trace is not None and evidence.stochastic and not exponential:
            errors, noises = errors_on_the_way(trace)
            if (np.abs(errors) - noises).max() > _FAR / 2:
                return _wrong_limit(evidence, (count,), exponential)
        return _converges(evidence, Limit("right", floor + 2 * float(np.max(noise))))
    if found.evaluations >= _FINE and error > _FAR:
        return _wrong_limit(evidence, (count,), exponential)
    return Outcome(
        "inconclusive",
        f"Nothing failed, but the sampler ignores `steps`, so its error of {found.error:.2g}σ may "
        "be a mistake or only its long steps. Make it take the count that it is given.",
    )


def _irregularity(evidence: Evidence, finest: int) -> Outcome | None:
    """A fault that the limit does not show: at one count, or in a few paths."""
    errors = {
        count: found.error
        for count, found in sorted(evidence.measurements.items())
        if count >= LADDERS[0][0] - 5 and np.isfinite(found.error)
    }
    noise = 0.2 * evidence.stochastic
    for count in set(evidence.judged) & set(errors):
        fewer = [other for other in errors if other < count and errors[other] < 0.1]
        more = [other for other in errors if count < other <= 2 * count]
        rises = [other for other in fewer if errors[count] > 3 * errors[other] + 0.1 + noise]
        # No method of order 8 or less falls so steeply.
        steep = [o for o in more if errors[count] > 1 + 10 * errors[o] * (o / count) ** 8]
        if rises or (steep and count > _FEW_STEPS):
            other = (rises or steep)[0]
            return failure(
                "flow" if not evidence.stochastic else "law",
                count,
                f"it is wrong at some counts only: its error is {errors[count]:.3g}σ, against "
                f"{errors[other]:.2g}σ with {other} steps",
            )
    return None if evidence.stochastic else _strays(evidence, finest)


def _strays(evidence: Evidence, count: int) -> Outcome | None:
    """A point that stays far off as the steps double is not one that lies between two modes."""
    fine, coarse = (evidence.measurements[each].errors for each in (count, count // 2))
    far = np.abs(fine).max(axis=1) > _STRAY
    stays = far & (np.abs(fine - coarse).max(axis=1) < _STRAY / 10)
    if stays.mean() < 0.01:
        return None
    return failure(
        "flow",
        count,
        f"some points stay off the exact flow: {stays.sum()} of {len(stays)} end over "
        f"{_STRAY:g}σ from it, the first in row {stays.argmax()}",
    )
