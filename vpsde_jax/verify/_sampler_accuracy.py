"""Whether a sampler is accurate at its largest count, which is asked only with a tolerance.

A stochastic one is judged mode by mode. Give each sample a mode, at random by its posterior
probability. If the samples follow the mixture, the modes then have the right weights and each holds
an exact Gaussian, even where they overlap.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._laws.mixture import Mixture
from .._samplers.accuracy import Measurement, MixtureRuns, distances
from .._samplers.evidence import Evidence
from .._samplers.outcome import Fault, Outcome
from ..reverse._reference import exact_flow
from ._statistics.evidence import gather_evidence
from ._statistics.law import Law, spacing_of
from ._statistics.scores import count_score, critical_score
from ._statistics.verdict import Standard, judge

_PATHS = 131_072  # Enough to vouch for a tolerance of 0.05.
_OUTLIER = 10  # How many tolerances a single point may be off.


def accuracy(
    evidence: Evidence, standard: Standard, paths: int | None, key: PRNGKeyArray
) -> Outcome:
    runner, tolerance = evidence.runner, standard.tolerance
    schedule, mixture = runner.ideal.schedule, runner.ideal.mixture
    count = max(set(evidence.judged) & set(evidence.measurements))
    found = evidence.measurements[count]
    if evidence.stochastic:
        if paths is None:
            found = MixtureRuns(runner, True, _PATHS).measure(count, found.start, found.end)
        with jax.enable_x64(True):
            target = jax.tree.map(np.asarray, mixture.noised(schedule, found.end))
        return _judge_modes(found, count, target, key, standard)

    if found.error > tolerance:
        over = f"{found.error:.3g}σ from the exact flow, over the tolerance of {tolerance:g}σ"
        return Outcome.of(
            Fault("flow", count, f"it is consistent, but ends {over}", advice="Use more steps.")
        )
    # Between two modes the flow magnifies any error, so a point is stray only if its start would
    # also have to move far to account for it.
    back = exact_flow(schedule, mixture, found.run.ends, found.end, found.start)
    moved = distances((back - found.starts) / found.starts.std())
    if (stray := np.minimum(distances(found.errors), moved).max()) > _OUTLIER * tolerance:
        return Outcome.of(Fault("flow", count, f"some points end {stray:.3g}σ from the exact flow"))
    return Outcome("pass", f"With {count} steps it ends within {tolerance:g}σ of the exact flow.")


def _judge_modes(
    found: Measurement,
    count: int,
    target: Mixture,
    key: PRNGKeyArray,
    standard: Standard,
) -> Outcome:
    """Each weight must be within tolerance of its own size, and each mode pass the usual tests."""
    samples, time, inaccurate = found.run.ends, found.end, "it is consistent, but inaccurate."
    paths, size = samples.shape
    weights, tolerance = np.asarray(target.weights), standard.tolerance
    standard = dataclasses.replace(standard, false_alarm=standard.false_alarm / (len(weights) + 1))
    law = Law(np.array([time]), (size,), np.zeros((1, size)), np.ones(1), np.ones(1))
    shares, reports = np.zeros(len(weights)), {}
    with np.errstate(all="ignore"):
        for mode, z, spacing in _whitened_by_mode(samples, target, key):
            shares[mode] = len(z) / paths
            evidence = gather_evidence(law, len(z), spacing, [z[:, None]])
            reports[mode] = judge(evidence, law, standard, {})

    scores = count_score(
        shares * paths, paths, weights * (1 - tolerance), weights * (1 + tolerance)
    )
    critical = critical_score(standard.false_alarm, len(weights))
    if scores.max() > critical:
        mode = int(scores.argmax())
        message = f"Mode {mode} holds {shares[mode]:.3g} of the samples, not {weights[mode]:.3g}"
        return Outcome.of(Fault("weights", count, f"{inaccurate} {message}"))
    for mode, report in reports.items():
        if report.verdict == "fail":
            message = f"{inaccurate} In mode {mode}: {report.message.removesuffix('.')}"
            return Outcome.of(Fault(report.cause, count, message))

    reach = np.abs(shares - weights) + critical * np.sqrt(weights * (1 - weights) / paths)
    if (reach <= tolerance * weights).all() and all(r.passed for r in reports.values()):
        message = f"Every mode's weight, mean and std are within a tolerance of {tolerance:g}."
        return Outcome("pass", message)
    for_weights = (2 * critical / tolerance) ** 2 / weights[weights > 0].min()
    for_modes = ((report.paths_needed or 0) / weights[mode] for mode, report in reports.items())
    needed = math.ceil(max(2 * paths, for_weights, *for_modes))
    message = (
        f"Nothing failed, but {paths:,} paths are too few to vouch for every mode. "
        f"Use about {needed:,}."
    )
    return Outcome("inconclusive", message, paths_needed=needed)


def _whitened_by_mode(
    samples: Float[np.ndarray, "paths d"], target: Mixture, key: PRNGKeyArray
) -> Iterator[tuple[int, Float[np.ndarray, "n d"], float]]:
    """Each mode that has samples, those samples standardised, and their rounding."""
    roots = np.linalg.cholesky(target.covariances)
    whitening, means = np.linalg.inv(roots).swapaxes(1, 2), np.asarray(target.means)[:, None]
    whitened = (samples - means) @ whitening
    log_priors = np.log(np.asarray(target.weights) / np.diagonal(roots, 0, 1, 2).prod(axis=1))
    log_joint = log_priors[:, None] - np.sum(whitened**2, axis=2) / 2
    modes = np.argmax(log_joint + np.asarray(jax.random.gumbel(key, log_joint.shape)), axis=0)
    # The samples were rounded at their own magnitude, which whitening hides.
    spacings = spacing_of(np.float32) * (1 + np.abs(means @ whitening).max(axis=(1, 2)))
    for mode in np.unique(modes).tolist():
        yield mode, whitened[mode, modes == mode], spacings[mode]
