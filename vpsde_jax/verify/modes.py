"""Judge samples against a Gaussian mixture, mode by mode.

Give each sample a mode, at random by its posterior probability. If the samples follow the mixture,
the modes then have the right weights and each holds an exact Gaussian, even where they overlap.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from ..mixture import Mixture
from .evidence import Evidence
from .law import Law, spacing_of
from .report import Report
from .scores import count_score, critical_score
from .verdict import Standard, judge


def judge_modes(
    samples: Float[np.ndarray, "paths d"],
    target: Mixture,
    time: float,
    key: PRNGKeyArray,
    standard: Standard,
    settings: dict[str, Any],
) -> Report:
    """Each weight must be within tolerance of its own size, and each mode pass as `verify.samples`."""
    paths, size = samples.shape
    weights = np.asarray(target.weights)
    roots = np.linalg.cholesky(target.covariances)
    whitened = (samples - np.asarray(target.means)[:, None]) @ np.linalg.inv(roots).swapaxes(1, 2)
    standard = dataclasses.replace(standard, false_alarm=standard.false_alarm / (len(weights) + 1))
    law = Law(np.array([time]), (size,), np.zeros((1, size)), np.ones(1), np.ones(1))
    rows, reports = [], {}
    with np.errstate(all="ignore"):
        log_priors = np.log(weights / np.diagonal(roots, axis1=1, axis2=2).prod(axis=1))
        log_joint = log_priors[:, None] - np.sum(whitened**2, axis=2) / 2
        modes = np.argmax(log_joint + np.asarray(jax.random.gumbel(key, log_joint.shape)), axis=0)
        counts = np.bincount(modes, minlength=len(weights))
        for mode in np.flatnonzero(counts):
            z = whitened[mode, modes == mode]
            # The samples were rounded at their own magnitude, which whitening hides.
            grain = spacing_of(np.float32) * (
                1 + np.abs(np.linalg.solve(roots[mode], target.means[mode])).max()
            )
            evidence = Evidence(law, len(z), grain, [z[:, None]])
            reports[mode] = judge(evidence, law, standard, settings)
            errors = (np.stack([z.mean(axis=0), z.std(axis=0) - 1])).round(4)
            mean_error, std_error = (max(error, key=abs) for error in errors)
            rows.append(
                {
                    "mode": mode,
                    "weight": weights[mode],
                    "observed": counts[mode] / paths,
                    "mean_error": mean_error,
                    "std_error": std_error,
                    "verdict": reports[mode].verdict,
                }
            )

    low, high = (
        weights * (1 - standard.tolerance),
        np.minimum(weights * (1 + standard.tolerance), 1),
    )
    scores = count_score(counts, paths, low, high)
    critical = critical_score(standard.false_alarm, len(weights))
    if scores.max() > critical:
        mode = scores.argmax()
        message = f"Mode {mode} holds {counts[mode] / paths:.3g} of the samples, and its weight is {weights[mode]:.3g}."
        return Report("fail", message, rows, settings, cause="weights")
    for mode, report in reports.items():
        if report.verdict == "fail":
            return Report(
                "fail", f"In mode {mode}: {report.message}", rows, settings, cause=report.cause
            )

    present = weights > 0
    settled = (
        np.abs(counts / paths - weights) + critical * np.sqrt(weights * (1 - weights) / paths)
        <= standard.tolerance * weights
    )
    if settled.all() and all(report.passed for report in reports.values()):
        message = f"The weight, mean and std of every mode are within {standard.tolerance:g} of the exact ones, over {paths:,} paths."
        return Report("pass", message, rows, settings)
    needed = max(
        2 * paths,
        math.ceil(((critical + 3.3) / standard.tolerance) ** 2 / weights[present].min()),
        *(math.ceil((r.paths_needed or 0) / weights[m]) for m, r in reports.items()),
    )
    message = f"Nothing failed, but {paths:,} paths are too few to vouch for every mode. Use about {needed:,}."
    return Report("inconclusive", message, rows, settings, paths_needed=needed)
