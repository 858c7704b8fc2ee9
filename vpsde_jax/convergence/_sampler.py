"""A study of anyone's sampler, from the runs on which `verify.sampler` judges it.

The errors are those of its runs on the mixture at the caller's counts. If their slope has not
settled, the order comes from where the verdict gets it: from further runs, or from the tables.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from .._core.inputs import as_key, on_host
from .._laws.mixture import Mixture
from .._samplers import convergence
from .._samplers.host_mixture import Points, as_data, distances
from .._samplers.method import Method
from .._samplers.runner import Runner, Sampler, ideal_model
from .._samplers.runs import Runs, StepCounts
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike
from ._study import Order, Study, estimate_order

_FALSE_ALARM = 1e-6  # Of taking noise for an inexact step.
_CONFIDENCE = 0.999
# Two ends that are this near, relatively, are one time. Fresh noise blurs a time to the second
# figure, which is far less than a skipped last step moves it.
_SAME_TIME, _SAME_NOISY_TIME = 1e-3, 0.05
_NOISELESS = 3e-4  # Stopping at this σ/α changes a result by no more than float32's rounding does.
_NEARLY_WHOLE = 0.3  # A slope further than this from a whole number has not settled.
_NEAR_ROUNDING = 1e-4  # Coefficients in float32 may spoil errors, in σ, up to this size.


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
    ideal = ideal_model(schedule, data, None, t_end or 0.0)
    counts = StepCounts(steps, schedule.entries)
    if steps is None or len(counts.judged) < 2:
        raise ValueError(
            "An order needs at least two step counts, such as [16, 32], or two arrays of times."
        )
    with np.errstate(all="ignore"):
        runs = _checked_runs(Runner(sample, ideal, counts.argument, key), counts, paths)
        if t_end is None and (own_end := _own_end(runs)):
            ideal.t_end = own_end
            runs = _checked_runs(Runner(sample, ideal, counts.argument, key), counts, paths)
        return _against_law(runs) if runs.stochastic else _against_flow(runs)


def _checked_runs(runner: Runner, counts: StepCounts, paths: int) -> Runs:
    runs = Runs(runner, counts, paths, _FALSE_ALARM)
    for count in runs.judged:
        found = runs.on_mixture(count)
        assert found is not None  # A refusal of one of the caller's counts is raised.
        complaint = found.run.complaint
        if runs.schedule.were_not_indices(found.run.times):
            complaint = "the model is given times, but on a table it takes indices"
        if complaint is not None:
            raise ValueError(f"With {count} steps, {complaint}. verify.sampler can say more.")
    if runs.ignores_steps:
        raise ValueError(
            "The sampler makes the same calls of the model whatever `steps` is, so its error "
            "cannot fall. Make it take the count that it is given."
        )
    return runs


def _own_end(runs: Runs) -> float:
    """The time at which the sampler stops at every count, or 0 if there is none short of that."""
    fine = runs.mixture_runs[runs.last_count]
    before, ends = (_possible_ends(runs, count) for count in runs.judged[-2:])
    slack = _SAME_NOISY_TIME if runs.stochastic else _SAME_TIME
    steady = np.where((ends < fine.start_time) & np.isclose(before, ends, slack, 0), ends, 0.0)
    if steady[0] or not fine.finite:
        return float(steady[0])
    # The sampler may also go on from such a time to the data, in one step.
    best = min(steady.tolist(), key=lambda end: runs.compare(fine.run, fine.start_time, end).error)
    return best if runs.schedule.level(best) > _NOISELESS else 0.0


def _possible_ends(runs: Runs, count: int) -> Float[np.ndarray, " 3"]:
    """The times of its result on a point, of its last call and of its grid's end, or else 0."""
    point, result = runs.on_a_point(count), 0.0
    if point and point.exact and point.meaningful[-1]:
        level = point.noise[-1] / point.signal[-1]
        result = runs.schedule.time_at_level(level) if level > _NOISELESS else 0.0
    times, grid = runs.mixture_runs[count].run.times, np.asarray(runs.counts.argument(count))
    last_call = times.min() if times.size else 0.0
    return np.array([result, last_call, grid.min() if grid.dtype.kind == "f" else 0.0])


def _against_flow(runs: Runs) -> Study:
    found = [runs.mixture_runs[count] for count in runs.judged]
    # Against the exact flow of the same starts, the luck of the draw cancels.
    flows = (runs.exact_flow(each.start_time, runs.runner.t_end) for each in found)
    exact = np.stack([_terms(runs, flow).mean(axis=1) for flow in flows])
    terms = np.stack([_terms(runs, each.run.ends).mean(axis=1) for each in found]) - exact
    study = _study(runs, np.array([each.error for each in found]), terms, np.zeros(len(found)))
    # In float32, order 3 shows only between about 20 steps and 100. A last step that denoises
    # leaves an error that no count removes. So further runs are compared with each other.
    if study.strong.status == "asymptotic":
        return study
    if not _has_settled(order := convergence.order_on_mixture(runs)):
        return study
    counts = [count for count in convergence.SHORT_LADDER if count in runs.mixture_runs]
    coarse, fine = (runs.mixture_runs[count].errors for count in counts[-2:])
    to_come = (fine - coarse) / (2**order - 1)
    stays = distances(fine + to_come).mean()
    if stays > convergence.extrapolate(runs, counts[-2:], on_mixture=True).reach:
        return study
    note = f"The strong order is from further runs, of {counts[0]} to {counts[-1]} steps."
    if stays > _NEAR_ROUNDING + distances(to_come).mean() / 2:
        note += f" It leaves out an error of {stays:.2g}σ that more steps do not remove."
    strong = Order(order, "asymptotic", study.strong.local)
    return dataclasses.replace(study, strong=strong, notes=(note,))


def _against_law(runs: Runs) -> Study:
    terms = (_terms(runs, runs.mixture_runs[count].run.ends) for count in runs.judged)
    means, spreads = np.stack([(each.mean(axis=1), each.std(axis=1)) for each in terms], axis=1)
    noise, missing = _columns(runs, spreads / np.sqrt(runs.paths)), np.full(len(means), np.nan)
    study = _study(runs, missing, means, np.hypot(noise["mean_error"], noise["variance_error"]))

    low_and_high = special.ndtri((1 - _CONFIDENCE) / (2 * means.size)) * np.array([1, -1])
    intervals = {
        name: getattr(study, name)[:, None] + np.outer(noise[name], low_and_high) for name in noise
    }
    for name in ("mean_error", "weight_error"):
        intervals[name] = np.maximum(intervals[name], 0)
    strong = Order(np.nan, "not measured", missing[1:])
    study = dataclasses.replace(study, strong=strong, intervals=intervals)
    # The tables give an order if they are the whole sampler, and if its limit is right.
    if study.weak.status == "asymptotic" or not runs.is_linear():
        return study
    limit = convergence.find_limit(runs, on_mixture=False)
    if limit is None or limit.status != "right":
        return study
    if not _has_settled(order := convergence.order_of_tables(Method(runs))):
        return study
    note = "The weak order is that of its exact law on Gaussian data, short of its last step."
    weak = Order(order, "asymptotic", study.weak.local)
    return dataclasses.replace(study, weak=weak, notes=(note,))


def _has_settled(order: float) -> bool:
    return order > 0.5 and abs(order - np.round(order)) <= _NEARLY_WHOLE


def _terms(runs: Runs, ends: Points) -> Float[np.ndarray, "d+k+1 paths"]:
    """Their averages are the errors of each mean, each mode's share and the variance."""
    moments = runs.data.moment_terms(ends, *runs.schedule.at(runs.runner.t_end)[1:])
    # The squares are about the true mean. A variance is about the sample's own.
    shift = moments.means.mean(axis=1, keepdims=True)
    variances = moments.variances - 2 * shift * moments.means + shift**2
    return np.vstack([moments.means, moments.weights, variances.mean(axis=0)])


def _columns(runs: Runs, terms: Float[np.ndarray, "counts d+k+1"]) -> dict[str, np.ndarray]:
    means, weights = np.hsplit(np.abs(terms[:, :-1]), [runs.data.size])
    return {
        "mean_error": means.max(axis=1),
        "variance_error": terms[:, -1],
        "weight_error": weights.max(axis=1),
    }


def _study(
    runs: Runs,
    strong_error: Float[np.ndarray, " counts"],
    terms: Float[np.ndarray, "counts d+k+1"],
    weak_noise: Float[np.ndarray, " counts"],
) -> Study:
    steps, columns = np.array(runs.judged), _columns(runs, terms)
    found = [runs.mixture_runs[count] for count in runs.judged]
    unstable = np.array([not each.finite for each in found])
    weak_error = columns["mean_error"] + np.abs(columns["variance_error"])
    return Study(
        _name_of(runs.runner.sample),
        runs.runner.t_end,
        steps,
        strong_error,
        columns["mean_error"],
        columns["variance_error"],
        unstable,
        strong=estimate_order(steps, strong_error, np.zeros(len(steps)), runs.rounding, unstable),
        weak=estimate_order(steps, weak_error, weak_noise, runs.rounding, unstable),
        intervals={},
        schedule=runs.runner.ideal.schedule,
        evaluations=np.array([each.run.evaluations for each in found]),
        weight_error=columns["weight_error"],
    )


def _name_of(sample: Sampler) -> str:
    function = sample.func if isinstance(sample, functools.partial) else sample
    name = getattr(function, "__name__", type(function).__name__)
    return "sampler" if name == "<lambda>" else name
