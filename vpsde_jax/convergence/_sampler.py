"""A study of anyone's sampler, from the runs on which `verify.sampler` judges it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from .._core.inputs import as_key, on_host
from .._laws.mixture import Mixture
from .._sampler_runs.accuracy import Gauge, Measurement, distances
from .._sampler_runs.data import as_data, as_paths
from .._sampler_runs.evidence import DEFAULT_PATHS, Critical, Evidence
from .._sampler_runs.runner import Refusal, Sampler, make_runner
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from ._further_runs import order_from_further_runs
from ._orders import Order, estimate_order
from ._study import Study

# Chance does not reach this many standard errors, so noise is not taken for an inexact step.
_CRITICAL = Critical(state=7.0, moment=7.0)
_CONFIDENCE = 0.999
_SAME_TIME = 1e-3  # Two ends that are this near, relatively, are one time.


@on_host
def sampler(
    sample: Sampler,
    schedule: Schedule,
    steps: Sequence[StepsLike],
    *,
    mixture: Mixture | None = None,
    key: PRNGKeyArray | None = None,
    paths: int = DEFAULT_PATHS,
    t_end: float | None = None,
) -> Study:
    """Measure a sampler's error and its model calls at each step count, given a perfect model.

    The sampler starts from the exact marginal at the time of its first call. A deterministic one
    is compared with the exact flow, and a stochastic one with the law of the data. A study gives
    no verdict: `verify.sampler` does, from the same runs.

    Args:
        sample: A function `(model, x, steps)` that takes the states `x` from noise to data. It is
            given a `verify.ExactModel`, float32 NumPy states of shape (paths, d), and one entry of
            `steps`. It returns a NumPy, JAX or PyTorch array of the shape of `x`.
        schedule: The process that the sampler reverses.
        steps: Two or more step counts, or arrays of times.
        mixture: The data. By default, two modes in four coordinates, inside [-1, 1].
        key: Draws the starting states, but not the sampler's own noise. By default, key 0.
        paths: How many states a stochastic sampler is given. A deterministic one gets 512 at most.
        t_end: The time at which the sampler stops. By default, it is read from the sampler's runs.

    Returns:
        A `Study` with `evaluations`. Its errors are in σ, the std of a mode, and its `t` is the
        time at which the sampler stops. A stochastic sampler has weak errors only, with
        `intervals` that hold together with probability about 0.999.

    Raises:
        ValueError: If the sampler raises, ignores `steps`, or misuses the model.
    """
    data, key = as_data(mixture), jax.random.key(0) if key is None else as_key(key)
    runner = make_runner(sample, schedule, steps, None, t_end or 0.0, key)
    counts, paths = runner.counts.judged, as_paths(paths, data)
    if steps is None or len(counts) < 2:
        raise ValueError(
            "An order needs at least two step counts, such as [16, 32], or two arrays of times."
        )
    evidence = Evidence(runner, data, paths, _CRITICAL)
    try:
        end = _early_end(evidence)
    except Refusal:
        # One point is stiff data, on which an implicit solver may fail. A study can do without it.
        evidence.tracer, end = None, None
    if t_end is None:
        evidence = _at_own_end(evidence, end)
    found = [_checked_measurement(evidence, count) for count in counts]
    if evidence.ignores_steps:
        raise ValueError(
            "The sampler makes the same calls of the model whatever `steps` is, so its error "
            "cannot fall. Make it take the count that it is given."
        )
    with np.errstate(all="ignore"):
        return (_against_law if evidence.stochastic else _against_flow)(evidence, found)


def _at_own_end(evidence: Evidence, end: float | None) -> Evidence:
    """The evidence at the time at which the sampler stops. `end` is that, if its trace shows it."""
    if end is None and not evidence.stochastic:
        end = _end_at_last_call(evidence)
    if end is None:
        return evidence
    runner = dataclasses.replace(evidence.runner, t_end=end)
    moved = Evidence(runner, evidence.mixture, evidence.paths, _CRITICAL)
    if evidence.tracer is None:
        moved.tracer = None
    return moved


def _early_end(evidence: Evidence) -> float | None:
    """The time at which the sampler stops at every count, if that is well short of the data."""
    counts, first = evidence.judged, evidence.stop(evidence.first_count)
    if first is None or first <= evidence.runner.clock.nearly_clean * (1 + _SAME_TIME):
        return None
    other = evidence.stop(counts[-1] if evidence.first_count == counts[0] else counts[0])
    # Fresh noise blurs the time, by far less than a skipped last step moves it.
    slack = 50 * _SAME_TIME if evidence.stochastic else _SAME_TIME
    return first if other is not None and abs(other / first - 1) <= slack else None


def _end_at_last_call(evidence: Evidence) -> float | None:
    """The time of a general solver's last call, if it stops there at every count, as Heun does."""
    coarse, fine = (_checked_measurement(evidence, count) for count in evidence.judged[-2:])
    if fine.end > 0 or not (len(coarse.run.times) and np.isfinite(fine.run.ends).all()):
        return None
    last = float(fine.run.times.min())
    if last <= 0 or abs(coarse.run.times.min() / last - 1) > _SAME_TIME:
        return None
    # Or it may go on from there to the data, in one step.
    errors = (fine.run.ends - evidence.gauge.flow(fine.start, last)) / evidence.gauge.unit
    return last if distances(errors).mean() < fine.error else None


def _checked_measurement(evidence: Evidence, count: int) -> Measurement:
    found = evidence.measurement(count)
    assert found is not None  # A refusal of one of the caller's counts is raised.
    complaint = found.run.complaint
    if evidence.runner.clock.were_not_indices(found.run.times):
        complaint = "the model is given times, but on a table it takes indices"
    if complaint is not None:
        raise ValueError(f"With {count} steps, {complaint}. verify.sampler can say more.")
    return found


def _against_flow(evidence: Evidence, found: list[Measurement]) -> Study:
    strong_error = np.array([each.error for each in found])
    moments = np.stack([_coupled_moment_errors(evidence.gauge, each) for each in found])
    study = _study(evidence, found, strong_error, moments, np.zeros(len(found)))
    if study.strong.status == "asymptotic" or not (further := order_from_further_runs(evidence)):
        return study
    strong = Order(further.value, "asymptotic", study.strong.local)
    return dataclasses.replace(study, strong=strong, notes=(further.note,))


def _against_law(evidence: Evidence, found: list[Measurement]) -> Study:
    terms = (_moment_terms(evidence.gauge, each.run.ends, each.end) for each in found)
    moments, spreads = np.stack([(t.mean(axis=1), t.std(axis=1)) for t in terms], axis=1)
    noises = spreads / np.sqrt(evidence.paths)
    mean_noise, variance_noise = noises[:, :-1].max(axis=1), noises[:, -1]
    missing = np.full(len(found), np.nan)
    study = _study(evidence, found, missing, moments, np.hypot(mean_noise, variance_noise))

    low_and_high = special.ndtri((1 - _CONFIDENCE) / (2 * moments.size)) * np.array([1, -1])
    intervals = {
        "mean_error": np.maximum(study.mean_error[:, None] + np.outer(mean_noise, low_and_high), 0),
        "variance_error": study.variance_error[:, None] + np.outer(variance_noise, low_and_high),
    }
    strong = Order(np.nan, "not measured", missing[1:])
    return dataclasses.replace(study, strong=strong, intervals=intervals)


def _moment_terms(gauge: Gauge, x: np.ndarray, time: float) -> Float[np.ndarray, "d+1 paths"]:
    """Their averages are the error of the mean in each coordinate, and then of the variance."""
    moments = gauge.moments(x, time)
    # The squares are about the true mean. A variance is about the sample's own.
    shift = moments.means.mean(axis=1, keepdims=True)
    variances = moments.variances - 2 * shift * moments.means + shift**2
    return np.vstack([moments.means, variances.mean(axis=0)])


def _coupled_moment_errors(gauge: Gauge, found: Measurement) -> Float[np.ndarray, " d+1"]:
    """Against the exact flow of the same starts, so that the luck of the draw cancels."""
    result, exact = (
        _moment_terms(gauge, x, found.end).mean(axis=1)
        for x in (found.run.ends, gauge.flow(found.start, found.end))
    )
    return result - exact


def _study(
    evidence: Evidence,
    found: list[Measurement],
    strong_error: Float[np.ndarray, " counts"],
    moments: Float[np.ndarray, "counts d+1"],
    weak_noise: Float[np.ndarray, " counts"],
) -> Study:
    steps, rounding = np.array(evidence.judged), evidence.rounding
    unstable = np.array([not np.isfinite(each.run.ends).all() for each in found])
    mean_error, variance_error = np.abs(moments[:, :-1]).max(axis=1), moments[:, -1]
    weak_error = mean_error + np.abs(variance_error)
    return Study(
        _name_of(evidence.runner.sample),
        found[0].end,
        steps,
        strong_error,
        mean_error,
        variance_error,
        unstable,
        strong=estimate_order(steps, strong_error, np.zeros(len(steps)), rounding, unstable),
        weak=estimate_order(steps, weak_error, weak_noise, rounding, unstable),
        intervals={},
        schedule=evidence.runner.schedule,
        evaluations=np.array([each.evaluations for each in found]),
    )


def _name_of(sample: Sampler) -> str:
    function = sample.func if isinstance(sample, functools.partial) else sample
    name = getattr(function, "__name__", type(function).__name__)
    return "sampler" if name == "<lambda>" else name
