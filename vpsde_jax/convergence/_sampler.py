"""A study of anyone's sampler, from the runs on which `verify.sampler` judges it."""

import copy
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from .._core.inputs import as_key, on_host
from .._laws.mixture import Mixture
from .._samplers import limit
from .._samplers.accuracy import Measurement, MixtureRuns, distances
from .._samplers.evidence import Evidence, as_paths
from .._samplers.host_mixture import as_data
from .._samplers.method import Method
from .._samplers.order import order_of_tables
from .._samplers.runner import Runner, Sampler
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from ._study import Order, Study, estimate_order

_FALSE_ALARM = 1e-6  # Of taking noise for an inexact step.
_CONFIDENCE = 0.999
_SAME_TIME = 1e-3  # Two ends that are this near, relatively, are one time.
_NOISELESS = 3e-4  # Stopping at this σ/α changes a result by no more than float32's rounding does.
_NEARLY_WHOLE = 0.3  # A slope further than this from a whole number has not settled.
# Coefficients that are computed in float32 may spoil errors, in σ, up to this size.
_NEAR_ROUNDING = 1e-4


@on_host
def sampler(
    sample: Sampler,
    schedule: Schedule,
    steps: Sequence[StepsLike],
    *,
    mixture: Mixture | None = None,
    key: PRNGKeyArray | None = None,
    paths: int = 32_768,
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
        `intervals` that hold together with probability about 0.999, and a weak order from its
        table of coefficients.

    Raises:
        ValueError: If the sampler raises, ignores `steps`, or misuses the model.
    """
    data, key = as_data(mixture), jax.random.key(0) if key is None else as_key(key)
    runner = Runner.of(sample, schedule, data, steps, (None, t_end or 0.0), key)
    counts, paths = runner.counts.judged, as_paths(paths, runner.data)
    if steps is None or len(counts) < 2:
        raise ValueError(
            "An order needs at least two step counts, such as [16, 32], or two arrays of times."
        )
    with np.errstate(all="ignore"):
        evidence = Evidence(runner, paths, _FALSE_ALARM)
        found = [_checked_measurement(evidence, count) for count in counts]
        if evidence.ignores_steps:
            raise ValueError(
                "The sampler makes the same calls of the model whatever `steps` is, so its error "
                "cannot fall. Make it take the count that it is given."
            )
        if t_end is None and (end := _own_end(evidence, found)):
            ideal = copy.copy(runner.ideal)
            ideal.t_end = end
            evidence = Evidence(dataclasses.replace(runner, ideal=ideal), paths, _FALSE_ALARM)
            found = [_checked_measurement(evidence, count) for count in counts]
        return (_against_law if evidence.stochastic else _against_flow)(evidence, found)


def _own_end(evidence: Evidence, found: list[Measurement]) -> float:
    """The time at which the sampler stops at every count, or 0 if there is none short of that."""
    runner, fine = evidence.runner, found[-1]
    ends = [_possible_ends(evidence, count) for count in evidence.judged[-2:]]
    # Fresh noise blurs a time, by far less than a skipped last step moves it.
    slack = 50 * _SAME_TIME if evidence.stochastic else _SAME_TIME
    steady = [
        b if 0 < b < fine.start and abs(a / b - 1) <= slack else 0.0
        for a, b in zip(*ends, strict=True)
    ]
    if steady[0] or not np.isfinite(fine.run.ends).all():
        return steady[0]
    # The sampler may also go on from such a time to the data, in one step.
    errors = {end: evidence.on_mixture.compare(fine.run, fine.start, end).error for end in steady}
    best = min(errors, key=errors.__getitem__)
    return best if runner.clock.level(best) > _NOISELESS else 0.0


def _possible_ends(evidence: Evidence, count: int) -> list[float]:
    """The time of its result on a point, of its last call and of its grid's end, or else 0."""
    runner, point = evidence.runner, evidence.on_a_point(count)
    level = (
        point.noise[-1] / point.signal[-1] if point and point.exact and point.meaningful[-1] else 0
    )
    times, grid = evidence.measurements[count].run.times, runner.counts.argument(count)
    return [
        float(runner.clock.time_at_level(level)) if level > _NOISELESS else 0.0,
        float(times.min()) if times.size else 0.0,
        float(grid.min()) if np.ndim(grid) and grid.dtype.kind == "f" else 0.0,
    ]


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
    terms = np.stack([_coupled_errors(evidence.on_mixture, each) for each in found])
    study = _study(evidence, found, strong_error, terms, np.zeros(len(found)))
    if study.strong.status == "asymptotic":
        return study
    # In float32, order 3 shows only between about 20 steps and 100. A last step that denoises
    # leaves an error that no count removes. So further runs are compared with each other.
    order = limit.mixture_order(evidence)
    counts = [count for count in limit.SHORT_LADDER if count in evidence.measurements][-2:]
    if not (abs(order - np.round(order)) <= _NEARLY_WHOLE and order > 0.5):
        return study
    coarse, fine = (evidence.measurements[count].errors for count in counts)
    to_come = (fine - coarse) / (2**order - 1)
    stays = distances(fine + to_come).mean()
    if stays > limit.mixture_floor(evidence, counts):
        return study
    note = (
        f"The strong order is from further runs, of {limit.SHORT_LADDER[0]} to {counts[-1]} steps."
    )
    if stays > _NEAR_ROUNDING + distances(to_come).mean() / 2:
        note += f" It leaves out an error of {stays:.2g}σ that more steps do not remove."
    return dataclasses.replace(
        study, strong=Order(order, "asymptotic", study.strong.local), notes=(note,)
    )


def _against_law(evidence: Evidence, found: list[Measurement]) -> Study:
    terms = (_terms(evidence.on_mixture, each.run.ends, each.end) for each in found)
    means, spreads = np.stack([(t.mean(axis=1), t.std(axis=1)) for t in terms], axis=1)
    noise = _columns(evidence, spreads / np.sqrt(evidence.paths))
    missing = np.full(len(found), np.nan)
    study = _study(
        evidence, found, missing, means, np.hypot(noise["mean_error"], noise["variance_error"])
    )

    low_and_high = special.ndtri((1 - _CONFIDENCE) / (2 * means.size)) * np.array([1, -1])
    intervals = {
        name: getattr(study, name)[:, None] + np.outer(noise[name], low_and_high) for name in noise
    }
    for name in ("mean_error", "weight_error"):
        intervals[name] = np.maximum(intervals[name], 0)
    study = dataclasses.replace(
        study, strong=Order(np.nan, "not measured", missing[1:]), intervals=intervals
    )
    if study.weak.status == "asymptotic" or not np.isfinite(order := _weak_order(evidence)):
        return study
    note = "The weak order is that of its exact law on Gaussian data, short of its last step."
    return dataclasses.replace(
        study, weak=Order(order, "asymptotic", study.weak.local), notes=(note,)
    )


def _weak_order(evidence: Evidence) -> float:
    """From the sampler's tables, if they are all of it and its limit is right. Otherwise NaN."""
    found = limit.table_limit(evidence, 1) if evidence.is_linear() else None
    if found is None or found.status != "right":
        return np.nan
    order = order_of_tables(Method(evidence))
    return order if abs(order - np.round(order)) <= _NEARLY_WHOLE else np.nan


def _terms(runs: MixtureRuns, x: np.ndarray, time: float) -> Float[np.ndarray, "d+k+1 paths"]:
    """Their averages are the errors of each mean, each mode's share and the variance."""
    moments = runs.moments(x, time)
    # The squares are about the true mean. A variance is about the sample's own.
    shift = moments.means.mean(axis=1, keepdims=True)
    variances = moments.variances - 2 * shift * moments.means + shift**2
    return np.vstack([moments.means, moments.weights, variances.mean(axis=0)])


def _coupled_errors(runs: MixtureRuns, found: Measurement) -> Float[np.ndarray, " d+k+1"]:
    """Against the exact flow of the same starts, so that the luck of the draw cancels."""
    result, exact = (
        _terms(runs, x, found.end).mean(axis=1)
        for x in (found.run.ends, runs.flow(found.start, found.end))
    )
    return result - exact


def _columns(evidence: Evidence, terms: Float[np.ndarray, "counts d+k+1"]) -> dict[str, np.ndarray]:
    means, weights = np.hsplit(np.abs(terms[:, :-1]), [evidence.runner.data.size])
    return {
        "mean_error": means.max(axis=1),
        "variance_error": terms[:, -1],
        "weight_error": weights.max(axis=1),
    }


def _study(
    evidence: Evidence,
    found: list[Measurement],
    strong_error: Float[np.ndarray, " counts"],
    terms: Float[np.ndarray, "counts d+k+1"],
    weak_noise: Float[np.ndarray, " counts"],
) -> Study:
    steps, rounding, columns = (
        np.array(evidence.judged),
        evidence.rounding,
        _columns(evidence, terms),
    )
    unstable = np.array([not np.isfinite(each.run.ends).all() for each in found])
    weak_error = columns["mean_error"] + np.abs(columns["variance_error"])
    return Study(
        _name_of(evidence.runner.sample),
        found[0].end,
        steps,
        strong_error,
        columns["mean_error"],
        columns["variance_error"],
        unstable,
        strong=estimate_order(steps, strong_error, np.zeros(len(steps)), rounding, unstable),
        weak=estimate_order(steps, weak_error, weak_noise, rounding, unstable),
        intervals={},
        schedule=evidence.runner.ideal.schedule,
        evaluations=np.array([each.evaluations for each in found]),
        weight_error=columns["weight_error"],
    )


def _name_of(sample: Sampler) -> str:
    function = sample.func if isinstance(sample, functools.partial) else sample
    name = getattr(function, "__name__", type(function).__name__)
    return "sampler" if name == "<lambda>" else name
