"""Judge samples against a Gaussian mixture, mode by mode.

Give each sample a mode, at random by its posterior probability. If the samples follow the mixture,
the modes then have the right weights and each holds an exact Gaussian, even where they overlap.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..._laws.mixture import Mixture
from .._statistics.evidence import gather_evidence
from .._statistics.law import Law, spacing_of
from .._statistics.scores import count_score, critical_score
from .._statistics.verdict import Standard, judge
from .outcome import Outcome


def judge_modes(
    samples: Float[np.ndarray, "paths d"],
    target: Mixture,
    time: float,
    key: PRNGKeyArray,
    standard: Standard,
) -> Outcome:
    """Each weight must be within tolerance of its own size, and each mode pass the usual tests."""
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
        message = f"Mode {mode} holds {shares[mode]:.3g} of the samples, not {weights[mode]:.3g}."
        return Outcome("fail", message, cause="weights")
    for mode, report in reports.items():
        if report.verdict == "fail":
            message = f"In mode {mode}: {report.message}"
            return Outcome("fail", message, cause=report.cause)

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
