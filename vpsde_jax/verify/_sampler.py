"""`verify.sampler`: its arguments, its report, and the accuracy that a tolerance asks for.

The verdict itself is in `_samplers.verdict`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.formatting import Row
from .._core.inputs import Numbers, as_fraction, as_key, as_scalar, on_host
from .._laws.mixture import Mixture
from .._samplers.host_mixture import as_data, distances
from .._samplers.model import ExactModel as ExactModel
from .._samplers.outcome import Fault, Outcome
from .._samplers.references import check_likeness
from .._samplers.runner import Runner, Sampler, ideal_model
from .._samplers.runs import Runs, StepCounts
from .._samplers.verdict import Claims, judge
from .._schedules.base import Schedule
from ._report import Report, run_settings
from ._statistics.evidence import gather_evidence
from ._statistics.law import Law, spacing_of
from ._statistics.scores import count_score, critical_score
from ._statistics.verdict import Standard
from ._statistics.verdict import judge as judge_samples

# Where a tolerance is judged if no count is given, for a deterministic and a stochastic sampler.
_DETERMINISTIC_COUNT, _STOCHASTIC_COUNT = 334, 1000
_ACCURATE_PATHS = 131_072  # Enough to vouch for a tolerance of 0.05.
_OUTLIER = 10  # How many tolerances a single point may be off.


@on_host
def sampler(
    sample: Sampler,
    schedule: Schedule,
    mixture: Mixture | None = None,
    *,
    key: PRNGKeyArray | None = None,
    steps: int | Numbers | Sequence[Numbers] | None = None,
    order: float | None = None,
    like: Sampler | None = None,
    t_start: float | None = None,
    t_end: float = 0.0,
    paths: int | None = None,
    tolerance: float | None = None,
    false_alarm: float = 1e-6,
) -> Report:
    """Judge `sample(model, x, steps)`, which takes states `x` at `t_start` to `t_end`.

    It must converge to the right law, and have a reason to pass: it is exact on a point, its steps
    are Euler's, it has order 2 or more, or it has the `order` or equals the `like` that is given.

    Args:
        sample: Is given an `ExactModel`, float32 NumPy states of shape (paths, d) from the exact
            marginal, and one entry of `steps`. It returns a NumPy, JAX or PyTorch array like `x`.
        schedule: The process that the sampler reverses.
        mixture: The data. By default, two modes in four coordinates, inside [-1, 1].
        key: Draws the states. The sampler's own noise is its own affair.
        steps: One or more step counts, or arrays of times. By default, six counts from 4 to 50.
        order: The order of convergence that the sampler claims. Pass 1 to vouch for an unusual
            method of the first order.
        like: Another sampler, with which this one must share its calls, its coefficients and its
            amounts of noise. The report names the first call at which they part.
        t_start: By default, the time of the sampler's first call.
        t_end: 0 also allows an end at a table's first entry. Above `t_start`, it is an inversion.
        paths: How many samples of the mixture a stochastic sampler draws.
        tolerance: If given, the error allowed at the largest count, in the std of a mode.
        false_alarm: The most probability of failing a right sampler by chance.

    Returns:
        A `Report` with one row for each step count. If it fails, `diagnosis` names the mistake.

    Raises:
        ValueError: If the sampler raises at a count in `steps`, or returns another shape.
    """
    data = as_data(mixture)
    if order is not None and not as_scalar(order, "order") > 0:
        raise ValueError(f"order must be positive, such as 1 or 2, not {order}.")
    false_alarm = as_fraction(false_alarm, "false_alarm")
    standard = None if tolerance is None else Standard(float(tolerance), false_alarm)
    if like is not None and not callable(like):
        raise ValueError(f"like must be a function (model, x, steps), not {like!r}.")
    key = jax.random.key(0) if key is None else as_key(key)
    ideal = ideal_model(schedule, data, t_start, t_end)
    counts = StepCounts(steps, schedule.entries)
    runner = Runner(sample, ideal, counts.argument, key)

    with np.errstate(all="ignore"):  # A NaN is judged where it shows.
        runs = Runs(runner, counts, paths, false_alarm)
        if standard is not None and steps is None and not runs.ignores_steps:
            many = _STOCHASTIC_COUNT if runs.stochastic else _DETERMINISTIC_COUNT
            runs.judged = sorted({*runs.judged, min(many, counts.most)})
        try:
            if like is not None:
                other = runner.with_sampler(like, "the other sampler", counts.argument)
                check_likeness(runs, Runs(other, counts, paths, false_alarm))
            outcome = judge(runs, Claims(order, like is not None, t_start is not None))
            if standard is not None:
                outcome = _with_accuracy(outcome, runs, standard, paths)
        except Fault as fault:
            outcome = Outcome.of(fault.with_traceback(None))  # Its frames hold large tables.
        settings = run_settings(
            schedule=repr(schedule),
            weights=np.asarray(data.weights),
            means=np.asarray(data.means),
            covariances=np.asarray(data.covariances) if mixture is not None else None,
            key=key,
            steps=runs.judged,
            order=order,
            t_start=runner.t_start,
            t_end=runner.t_end,
            paths=runs.paths,
            tolerance=tolerance,
            false_alarm=false_alarm,
        )
        return _report(runs, outcome, settings)


def _report(runs: Runs, outcome: Outcome, settings: dict[str, Any]) -> Report:
    rows = {count: _row(runs, count) for count in runs.judged if runs.on_mixture(count)}
    # The trace is that of the count that fails, or else of the largest.
    shown, wrong_row = runs.last_count, None
    if outcome.fault is not None and runs.table(outcome.fault.steps):
        shown, wrong_row = outcome.fault.steps, outcome.fault.row
    point = runs.on_a_point(shown)
    notes = [
        f"Left out: {count} steps, which the sampler refuses with {raised.__cause__!r:.120}."
        for count, raised in sorted(runs.raised.items())
    ]
    start_error = None
    if not runs.runner.inverts:
        start = runs.mixture_runs[runs.last_count].start_time
        start_error = _start_error(runs, start)
        notes.append(
            f"Not judged: starting from pure noise at {runs.schedule.describe(start)} would also "
            f"move the mean by {start_error['mean']:.2g}σ and the std by {start_error['std']:.2g}σ."
        )
    return Report(
        outcome.verdict,
        outcome.message,
        list(rows.values()),
        settings,
        cause=outcome.cause,
        diagnosis=outcome.diagnosis,
        paths_needed=outcome.paths_needed,
        order=outcome.order,
        start_error=start_error,
        eta=_eta(runs, shown),
        model_calls=point.table.calls if point else rows[shown]["model_calls"],
        trace=point.trace(wrong_row) if point and not runs.runner.inverts else None,
        notes=tuple(notes),
    )


def _eta(runs: Runs, count: int) -> float | None:
    if not runs.stochastic:
        return 0.0
    point = runs.on_a_point(count)
    return round(point.eta, 2) if point else None


def _row(runs: Runs, count: int) -> Row:
    found, point, fit = runs.mixture_runs[count], runs.on_a_point(count), None
    if point and not runs.runner.inverts:
        fit = ("rounded" if point.rounded else "exact") if point.exact else "inexact"
    return {
        "steps": count,
        "model_calls": found.run.evaluations,
        "start": float(np.round(runs.schedule.name_of(found.start_time), 6)),
        "on_a_point": fit,
        "eta": _eta(runs, count),
        **{name: float(value) for name, value in found.columns.items()},
    }


def _start_error(runs: Runs, time: float) -> dict[str, float]:
    """How far pure noise moves a perfect sampler's mean and std, on a Gaussian like the data."""
    mean, variance = runs.data.mean, runs.data.variance
    start, end = runs.schedule.at(time), runs.schedule.at(runs.runner.t_end)
    first, last = (at.alpha**2 * variance + at.sigma**2 for at in (start, end))
    # The factor with which the result follows the start.
    factor = start.alpha / end.alpha * last / first if runs.stochastic else np.sqrt(last / first)
    pure_noise = 1 if runs.runner.ideal.schedule.preserves_variance else start.sigma**2
    shifts = {
        "mean": factor * start.alpha * mean,
        "std": np.sqrt(last + factor**2 * (pure_noise - first)) - np.sqrt(last),
    }
    return {name: float(np.abs(shift).max() / runs.unit) for name, shift in shifts.items()}


def _with_accuracy(outcome: Outcome, runs: Runs, standard: Standard, paths: int | None) -> Outcome:
    """The outcome once the sampler's result at its largest count is held to a tolerance too."""
    if runs.stochastic:
        found = runs.mixture_runs[runs.last_count]
        if paths is None:
            found = runs.measure(runs.last_count, found.start_time, _ACCURATE_PATHS)
        accuracy = _judge_modes(runs, found.run.ends, standard)
    else:
        accuracy = _judge_distances(runs, standard.tolerance)
    if accuracy.verdict != "pass":
        return accuracy
    return outcome._replace(message=f"{outcome.message} {accuracy.message}")


def _judge_distances(runs: Runs, tolerance: float) -> Outcome:
    count = runs.last_count
    found = runs.mixture_runs[count]
    if found.error > tolerance:
        over = f"{found.error:.3g}σ from the exact flow, over the tolerance of {tolerance:g}σ"
        raise Fault("flow", count, f"it is consistent, but ends {over}", advice="Use more steps.")
    # Between two modes the flow magnifies any error, so a point is stray only if its start would
    # also have to move far to account for it.
    _, alphas, sigmas = runs.schedule.at(np.array([runs.runner.t_end, found.start_time]))
    back = runs.data.exact_flow(found.run.ends, alphas, sigmas)
    moved = distances((back - found.starts) / found.starts.std())
    if (stray := np.minimum(distances(found.errors), moved).max()) > _OUTLIER * tolerance:
        raise Fault("flow", count, f"some points end {stray:.3g}σ from the exact flow")
    return Outcome("pass", f"With {count} steps it ends within {tolerance:g}σ of the exact flow.")


def _judge_modes(runs: Runs, samples: np.ndarray, standard: Standard) -> Outcome:
    """Give each sample a mode, at random by its posterior probability.

    If the samples follow the mixture, the modes then have the right weights and each holds an exact
    Gaussian, even where they overlap. Each weight must be within tolerance of its own size, and
    each mode must pass the tests of `verify.samples`.
    """
    data, end, (paths, size) = runs.data, runs.schedule.at(runs.runner.t_end), samples.shape
    weights, tolerance = data.weights, standard.tolerance
    standard = dataclasses.replace(standard, false_alarm=standard.false_alarm / (len(weights) + 1))
    posterior, whitened, _ = data.modes_of(samples, end.alpha, end.sigma)
    gumbel = runs.runner.random(5).gumbel(size=(len(weights), paths))
    modes = np.argmax(np.log(posterior) + gumbel, axis=0)

    counts = np.bincount(modes, minlength=len(weights))
    scores = count_score(counts, paths, weights * (1 - tolerance), weights * (1 + tolerance))
    shares, critical = counts / paths, critical_score(standard.false_alarm, len(weights))
    if scores.max() > critical:
        k = int(scores.argmax())
        wrong = f"Mode {data.modes[k]} holds {shares[k]:.3g} of the samples, not {weights[k]:.3g}"
        raise Fault("weights", runs.last_count, f"it is consistent, but inaccurate. {wrong}")
    reach = np.abs(shares - weights) + critical * np.sqrt(weights * (1 - weights) / paths)
    settled = (reach <= tolerance * weights).all()
    needed = max(2 * paths, (2 * critical / tolerance) ** 2 / weights.min())

    law = Law(np.array([end.time]), (size,), np.zeros((1, size)), np.ones(1), np.ones(1))
    # The samples were rounded at their own magnitude, which whitening hides.
    origins = data.modes_of(np.zeros((1, size)), end.alpha, end.sigma)[1]
    for k in np.unique(modes).tolist():
        z, spacing = whitened[k].T[modes == k], spacing_of(np.float32) * (1 + abs(origins[k]).max())
        evidence = gather_evidence(law, len(z), spacing, [z[:, None]])
        report = judge_samples(evidence, law, standard, {})
        if report.verdict == "fail":
            wrong = f"In mode {data.modes[k]}: {report.message.removesuffix('.')}"
            raise Fault(report.cause, runs.last_count, f"it is consistent, but inaccurate. {wrong}")
        settled &= report.passed
        needed = max(needed, (report.paths_needed or 0) / weights[k])
    if settled:
        message = f"Every mode's weight, mean and std are within a tolerance of {tolerance:g}."
        return Outcome("pass", message)
    message = (
        f"Nothing failed, but {paths:,} paths are too few to vouch for every mode. "
        f"Use about {math.ceil(needed):,}."
    )
    return Outcome("inconclusive", message, paths_needed=math.ceil(needed))
