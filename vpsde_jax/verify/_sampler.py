"""Judge anyone's sampler on data whose score is exact."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.formatting import Row
from .._core.inputs import Numbers, as_fraction, as_key, as_scalar, on_host
from .._laws.mixture import Mixture
from .._samplers.evidence import Evidence, as_paths
from .._samplers.exactness import OnAPoint
from .._samplers.host_mixture import as_data
from .._samplers.likeness import difference
from .._samplers.model import ExactModel as ExactModel
from .._samplers.outcome import Outcome
from .._samplers.runner import Runner, Sampler
from .._samplers.verdict import judge
from .._schedules.base import Schedule
from ._report import Report, run_settings
from ._sampler_accuracy import accuracy
from ._statistics.verdict import Standard

# Where a tolerance is judged if no count is given, for a deterministic and a stochastic sampler.
_ACCURATE_COUNTS = (334, 1000)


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
    runner = Runner.of(sample, schedule, data, steps, (t_start, t_end), key)
    paths = None if paths is None else as_paths(paths, runner.data)

    evidence = Evidence(runner, paths, false_alarm)
    if standard is not None and steps is None and not evidence.ignores_steps:
        largest = min(_ACCURATE_COUNTS[evidence.stochastic], runner.counts.most)
        evidence.judged = sorted({*evidence.judged, largest})
    fault = None
    if like is not None:
        fault = difference(evidence, Evidence(runner.with_sampler(like), paths, false_alarm))
    outcome = judge(evidence, order, like is not None) if fault is None else Outcome.of(fault)
    if standard is not None and outcome.verdict != "fail":
        accurate = accuracy(evidence, standard, paths, key)
        if accurate.verdict == "pass":
            accurate = outcome._replace(message=f"{outcome.message} {accurate.message}")
        outcome = accurate
    settings = run_settings(
        schedule=repr(schedule),
        weights=np.asarray(data.weights),
        means=np.asarray(data.means),
        covariances=np.asarray(data.covariances) if mixture is not None else None,
        key=key,
        steps=evidence.judged,
        order=order,
        t_start=runner.t_start,
        t_end=runner.t_end,
        paths=evidence.paths,
        tolerance=tolerance,
        false_alarm=false_alarm,
    )
    with np.errstate(all="ignore"):
        return _report(evidence, outcome, settings)


def _report(evidence: Evidence, outcome: Outcome, settings: dict[str, Any]) -> Report:
    runner, fault = evidence.runner, outcome.fault
    counts = [count for count in evidence.judged if evidence.measurement(count) is not None]
    shown = fault.steps if fault is not None and evidence.table(fault.steps) else counts[-1]
    point = evidence.on_a_point(shown)
    notes = [
        f"Left out: {count} steps, which the sampler refuses with {raised.__cause__!r:.120}."
        for count, raised in sorted(evidence.raised.items())
    ]
    start = None
    if not runner.inverts:
        time = evidence.measurements[counts[-1]].start
        start = _start_error(evidence, time)
        notes.append(
            f"Not judged: starting from pure noise at {runner.clock.describe(time)} would also "
            f"move the mean by {start['mean']:.2g}σ and the std by {start['std']:.2g}σ."
        )
    trace = None
    if point is not None and not runner.inverts:
        wrong = fault.row if fault is not None and fault.steps == shown else None
        trace = point.rows(wrong)
    return Report(
        outcome.verdict,
        outcome.message,
        [_row(evidence, count) for count in counts],
        settings,
        cause=outcome.cause,
        diagnosis=outcome.diagnosis,
        paths_needed=outcome.paths_needed,
        order=outcome.order,
        start_error=start,
        eta=_eta(evidence, point),
        model_calls=evidence.measurements[shown].evaluations
        if point is None
        else point.table.calls,
        trace=trace,
        notes=tuple(notes),
    )


def _eta(evidence: Evidence, point: OnAPoint | None) -> float | None:
    if not evidence.stochastic:
        return 0.0
    return None if point is None else round(point.eta, 2)


def _row(evidence: Evidence, count: int) -> Row:
    found, point = evidence.measurements[count], evidence.on_a_point(count)
    fit = point and ("inexact" if not point.exact else "rounded" if point.rounded else "exact")
    return {
        "steps": count,
        "model_calls": found.evaluations,
        "start": float(np.round(evidence.runner.clock.name_of(found.start), 6)),
        "on_a_point": None if evidence.runner.inverts else fit,
        "eta": _eta(evidence, point),
        **{name: float(value) for name, value in found.columns.items()},
    }


def _start_error(evidence: Evidence, start: float) -> dict[str, float]:
    """How far pure noise moves a perfect sampler's mean and std, on a Gaussian like the data."""
    runner, data, clock = evidence.runner, evidence.runner.data, evidence.runner.clock
    covariances = np.asarray(runner.ideal.mixture.covariances)
    mean = data.weights @ data.means
    within = np.asarray(runner.ideal.mixture.weights) @ np.diagonal(covariances, 0, 1, 2)
    variance = within + data.weights @ (data.means - mean) ** 2
    times = np.array([[start], [runner.t_end]])
    (alpha, last_alpha), sigma = clock.alpha(times), clock.sigma(times)
    first, last = clock.alpha(times) ** 2 * variance + sigma**2
    # The factor with which the result follows the start.
    factor = alpha / last_alpha * last / first if evidence.stochastic else np.sqrt(last / first)
    noise = 1 if runner.ideal.schedule.preserves_variance else sigma[0] ** 2
    stds = np.sqrt(last + factor**2 * (noise - first)) - np.sqrt(last)
    shifts = {"mean": factor * alpha * mean, "std": stds}
    return {
        name: float(np.abs(shift).max() / evidence.on_mixture.unit)
        for name, shift in shifts.items()
    }
