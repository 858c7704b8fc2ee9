"""Judge anyone's sampler on data whose score is exact."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.formatting import Row
from ..._core.inputs import Numbers, as_fraction, as_key, as_scalar, on_host
from ..._laws.mixture import Mixture
from ..._sampler_runs.data import as_data, as_paths
from ..._sampler_runs.evidence import Critical, Evidence
from ..._sampler_runs.runner import Sampler, make_runner
from ..._schedules.base import Schedule
from .._report import Report, run_settings
from .._statistics.scores import critical_score
from .._statistics.verdict import Standard
from .consistency import Consistency, consistency
from .convergent import convergence
from .order import observed_order, order_outcome
from .outcome import Outcome
from .start_error import start_error
from .tolerance import accuracy

# Where a tolerance is judged if no count is given, for a deterministic and a stochastic sampler.
_ACCURATE_COUNTS = (334, 1000)
# More than there are in all runs together, which share the false alarms.
_STATES, _MOMENTS = 10**5, 10**3


@on_host
def sampler(
    sample: Sampler,
    schedule: Schedule,
    mixture: Mixture | None = None,
    *,
    key: PRNGKeyArray | None = None,
    steps: int | Numbers | Sequence[Numbers] | None = None,
    order: float | None = None,
    t_start: float | None = None,
    t_end: float = 0.0,
    paths: int | None = None,
    tolerance: float | None = None,
    false_alarm: float = 1e-6,
) -> Report:
    """Judge `sample(model, x, steps)`, which takes states `x` at `t_start` to `t_end`.

    The sampler must be consistent at each step count, and converge to the right law.

    Args:
        sample: Is given an `ExactModel`, float32 NumPy states of shape (paths, d) from the exact
            marginal, and one entry of `steps`. It returns a NumPy, JAX or PyTorch array like `x`.
        schedule: The process that the sampler reverses.
        mixture: The data. By default, two modes in four coordinates, inside [-1, 1].
        key: Draws the states. The sampler's own noise is its own affair.
        steps: One or more step counts, or arrays of times. By default, six counts from 4 to 50.
        order: The order of convergence that the sampler claims.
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
    paths = None if paths is None else as_paths(paths, data)
    key = jax.random.key(0) if key is None else as_key(key)
    runner = make_runner(sample, schedule, steps, t_start, t_end, key)

    evidence = Evidence(runner, data, paths, _critical(false_alarm))
    if standard is not None and steps is None and not evidence.ignores_steps:
        largest = min(_ACCURATE_COUNTS[evidence.stochastic], runner.counts.most)
        evidence.judged = sorted({*evidence.judged, largest})
    consistent = consistency(evidence)

    def later_outcomes() -> Iterator[Outcome | None]:
        yield convergence(evidence, consistent.exponential)
        yield order_outcome(evidence, consistent.exponential, order)
        if standard is not None:
            yield accuracy(evidence, standard, paths, key)

    outcome = consistent.failure or _together(_vouching(evidence, consistent), later_outcomes())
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
    return _report(evidence, consistent, outcome, settings)


def _critical(false_alarm: float) -> Critical:
    return Critical(
        state=critical_score(false_alarm / 2, _STATES),
        moment=critical_score(false_alarm / 2, _MOMENTS),
    )


def _vouching(evidence: Evidence, consistent: Consistency) -> str:
    if not consistent.exponential:
        return "The sampler is a general solver, so it is judged by its limit and not step by step."
    counts = ", ".join(str(count) for count in evidence.judged if count not in evidence.refusals)
    return f"With {counts} steps, the sampler is exact on a point at every call of the model."


def _together(opening: str, outcomes: Iterator[Outcome | None]) -> Outcome:
    """The first failure, or else the first doubt, or else all that is vouched for."""
    found = []
    for outcome in filter(None, outcomes):
        if outcome.verdict == "fail":
            return outcome
        found.append(outcome)
    doubts = (outcome for outcome in found if outcome.verdict == "inconclusive")
    message = " ".join([opening, *(each.message for each in found)])
    order = next((each.order for each in found if each.order is not None), None)
    return next(doubts, Outcome("pass", message, order=order))


def _report(
    evidence: Evidence, consistent: Consistency, outcome: Outcome, settings: dict[str, Any]
) -> Report:
    counts = [count for count in evidence.judged if evidence.measurement(count) is not None]
    rows = [_row(evidence, count) for count in counts]
    shown = consistent.failing_count or counts[-1]
    trace, order = evidence.trace(shown), observed_order(evidence)
    value, notes = None, []
    if order is not None and order.status != "asymptotic" and outcome.order is not None:
        # The result's errors show no order, but the steps have shown the one in the message.
        value = float(outcome.order)
    elif order is not None:
        value, notes = order.value, [f"Observed order of the result: {order}."]
    for count in sorted(evidence.refusals):
        error = evidence.refusals[count].__cause__
        notes.append(f"Left out: {count} steps, which the sampler refuses with {error!r:.120}.")
    start = None
    if counts and not evidence.runner.inverts:
        time = evidence.measurements[counts[-1]].start
        shifts = start_error(evidence.runner, evidence.mixture, time, evidence.stochastic)
        start = dict(zip(("mean", "std"), (shifts / evidence.gauge.unit).tolist(), strict=True))
        notes.append(
            f"Not judged: starting from pure noise at {evidence.runner.clock.describe(time)} would "
            f"also move the mean by {start['mean']:.2g}σ and the std by {start['std']:.2g}σ."
        )
    measured = evidence.measurements.get(shown)
    return Report(
        outcome.verdict,
        outcome.message,
        rows,
        settings,
        cause=outcome.cause,
        diagnosis=outcome.diagnosis,
        paths_needed=outcome.paths_needed,
        order=value,
        start_error=start,
        eta=_eta(evidence, shown),
        model_calls=None if measured is None else measured.evaluations,
        trace=None if trace is None else trace.rows(consistent.row),
        notes=tuple(notes),
    )


def _eta(evidence: Evidence, count: int) -> float | None:
    if not evidence.stochastic:
        return 0.0
    trace = evidence.trace(count)
    return None if trace is None else round(trace.eta, 2)


def _row(evidence: Evidence, count: int) -> Row:
    found, trace = evidence.measurements[count], evidence.trace(count)
    return {
        "steps": count,
        "model_calls": found.evaluations,
        "start": float(np.round(evidence.runner.clock.name_of(found.start), 6)),
        "on_a_point": None if trace is None else trace.fit,
        "eta": _eta(evidence, count),
        **{name: float(value) for name, value in found.columns.items()},
    }
