"""From evidence to a verdict. Every check of samples ends here."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.inputs import as_fraction
from ..._laws.moments import Moments
from .._report import Cause, Report, Verdict
from . import power
from .dependence_tests import dependence_findings
from .evidence import Evidence, NonFinite
from .findings import Allowance, Finding
from .law import Law
from .marginal_tests import coordinate_findings, noiseless_failure, pooled_findings
from .moment_table import moment_rows
from .part_tests import part_findings
from .regions import box_count, tilings
from .scores import critical_score
from .start_tests import noise_findings, pooled_slope_findings, slope_finding

_MOMENT_SHARE = 0.25  # Of the false alarms, for each of the coordinates' means, stds and slopes.
_LAW_ROUNDING = 1e-6  # A float32 step table gives its law to about this.


@dataclasses.dataclass(frozen=True)
class Standard:
    """What samples are held to."""

    tolerance: float
    false_alarm: float
    trajectories: bool = False
    # Whether they should follow a scheme's law exactly, or else the closed form within tolerance.
    against_scheme: bool = False
    # Whether this package made them: its bias is checked, and the law's mean is rounded as theirs.
    own_simulation: bool = False

    def __post_init__(self) -> None:
        as_fraction(self.tolerance, "tolerance")
        as_fraction(self.false_alarm, "false_alarm")


class _Outcome(NamedTuple):
    """The part of a report that the evidence decides."""

    verdict: Verdict
    message: str
    cause: Cause | None = None
    detectable: dict[str, float] | None = None
    paths_needed: int | None = None
    notes: tuple[str, ...] = ()


def judge(
    evidence: Evidence | NonFinite,
    exact: Law,
    standard: Standard,
    settings: dict[str, Any],
    notes: tuple[str, ...] = (),
) -> Report:
    """Fail if any test does. Otherwise pass if the sample is large enough to mean something."""
    if isinstance(evidence, NonFinite):
        message = _non_finite_message(evidence)
        return Report("fail", message, [], settings, cause="non-finite", notes=notes)
    outcome = _decide(evidence, standard)
    return Report(
        outcome.verdict,
        outcome.message,
        moment_rows(evidence, exact),
        settings,
        cause=outcome.cause,
        detectable=outcome.detectable,
        paths_needed=outcome.paths_needed,
        notes=(*outcome.notes, *notes),
    )


def _decide(evidence: Evidence, standard: Standard) -> _Outcome:
    law, count = evidence.law, evidence.moments.count
    if (mismatch := noiseless_failure(evidence)) is not None:
        return _Outcome("fail", f"Mismatch: {mismatch}.", "mean")
    if not law.std.any():
        return _Outcome("pass", f"σ = 0, and every sample is exact.{_on_bias(standard)}")
    if count == 1:
        message, needed = _too_few(evidence, standard)
        return _Outcome("inconclusive", message, paths_needed=needed)

    allowed = _allowance(evidence, standard)
    single = coordinate_findings(evidence, allowed)
    parts = list(part_findings(evidence, allowed))
    rest = [
        *pooled_findings(evidence, allowed),
        *dependence_findings(evidence, allowed, standard.trajectories),
        *parts,
    ]
    on_factor = []
    if (slopes := evidence.slopes) is not None:
        own_slope = slope_finding(evidence, slopes, allowed)
        pooled_slopes = list(pooled_slope_findings(evidence, slopes, allowed))
        single.append(own_slope)
        rest += [*pooled_slopes, *noise_findings(evidence, slopes.starts, allowed)]
        on_factor = [own_slope, *pooled_slopes]
    single_alarm = standard.false_alarm * _MOMENT_SHARE
    rest_alarm = (standard.false_alarm - single_alarm * len(single)) / len(rest)

    if _pools(law):
        sharing, critical = law.mean.shape[1], critical_score(rest_alarm, 2 * len(law.std))
    else:
        sharing, critical = 1, _coordinate_critical(law, standard)
    detectable = _detectable(evidence, standard, sharing, critical)
    notes = (_power_note(detectable, _pools(law)),)

    # A wrong mean or std upsets the other tests too, so it explains them.
    failures = sorted((f for f in single if f.fails(single_alarm)), key=lambda f: -f.score)
    failures += [f for f in rest if f.fails(rest_alarm)]
    if failures:
        # A wrong factor on x₀ in turn explains a wrong std.
        wrong_factor = [f for f in failures if f in on_factor]
        failure = _best_located(wrong_factor or failures, parts)
        against = " with the scheme's law" if standard.against_scheme else ""
        message = f"Mismatch{against}: {failure.message}."
        return _Outcome("fail", message, failure.cause, detectable, notes=notes)
    if _error_bound(evidence, standard, detectable) <= standard.tolerance:
        message = _pass_message(evidence, standard, rest_alarm) + _on_bias(standard)
        return _Outcome("pass", message, detectable=detectable, notes=notes)
    message, needed = _too_few(evidence, standard)
    return _Outcome("inconclusive", message, None, detectable, needed, notes)


def _best_located(failures: list[Finding], parts: list[Finding]) -> Finding:
    """The first failure, unless one part of the samples shows the same fault most clearly."""
    first = failures[0]
    clearest = max((f for f in failures if f.cause == first.cause), key=lambda f: f.score)
    return clearest if clearest in parts else first


def _detectable(
    evidence: Evidence, standard: Standard, sharing: int, critical: float
) -> dict[str, float]:
    noisy = evidence.law.std > 0
    limits = [float(limit[noisy].max()) for limit in _allowance(evidence, standard)]
    return power.detectable_errors(evidence.moments.count, sharing, critical, *limits)


def _error_bound(evidence: Evidence, standard: Standard, detectable: dict[str, float]) -> float:
    """The largest error that the samples leave possible, given that no test failed."""
    law, moments = evidence.law, _noisy_moments(evidence)
    if _pools(law):
        return power.largest_rms_error(moments)
    if standard.against_scheme:
        return max(detectable.values())
    return power.largest_error(moments, _coordinate_critical(law, standard), standard.tolerance)


def _too_few(evidence: Evidence, standard: Standard) -> tuple[str, int]:
    """The message of an inconclusive run, and the paths that would settle it."""
    moments, critical = _noisy_moments(evidence), _coordinate_critical(evidence.law, standard)
    needed = power.paths_needed(moments, critical, standard.tolerance, standard.against_scheme)
    message = (
        f"Nothing failed, but {moments.count:,} paths are too few to rule out an error of "
        f"{standard.tolerance:g}σ. Use about {needed:,}."
    )
    return message, needed


def _noisy_moments(evidence: Evidence) -> Moments:
    """What a pass must bound. A slope on x₀ is as noisy as a mean, so it counts as another."""
    moments, noisy, slopes = evidence.moments, evidence.law.std > 0, evidence.slopes
    means, squares = moments.mean[noisy], moments.squares[noisy]
    if slopes is not None:
        # A start that never varies has no slope, and a 0 would pull a pooled bound down.
        errors = np.where(slopes.starts.std > 0, slopes.errors[noisy], means)
        means, squares = np.concatenate([means, errors]), np.concatenate([squares, squares])
    return Moments(moments.count, means, squares)


def _coordinate_critical(law: Law, standard: Standard) -> float:
    return critical_score(standard.false_alarm * _MOMENT_SHARE, law.mean.size)


def _pools(law: Law) -> bool:
    return law.mean.shape[1] > power.MOST_UNPOOLED


def _allowance(evidence: Evidence, standard: Standard) -> Allowance:
    rounding = evidence.rounding[:, None]
    error = _LAW_ROUNDING if standard.against_scheme else standard.tolerance
    mean_rounding = np.zeros_like(rounding) if standard.own_simulation else rounding
    return Allowance(error + mean_rounding, error + rounding**2 / 8)


def _non_finite_message(found: NonFinite) -> str:
    path, time, *_ = found.position
    value = "NaN" if math.isnan(found.value) else found.value
    return f"samples{list(found.position)} is {value}, in path {path} {found.law.place(time)}."


def _on_bias(standard: Standard) -> str:
    return f" Its bias is within {standard.tolerance:g}σ." if standard.own_simulation else ""


def _pass_message(evidence: Evidence, standard: Standard, rest_alarm: float) -> str:
    """What was shown and, where that is an average, how large an error could hide in it."""
    law, count, tolerance = evidence.law, evidence.moments.count, standard.tolerance
    own_starts = evidence.slopes is not None
    paths = f"{count:,} paths, each from its own x0," if own_starts else f"{count:,} paths"
    if standard.against_scheme and not _pools(law):
        return f"{paths} follow the scheme's exact law."
    reference = "the scheme's exact law" if standard.against_scheme else "the closed form"
    quantities = "mean, its slope on x0 and the std" if own_starts else "mean and std"
    shown = f"The {quantities} of {paths} are within {tolerance:g}σ of {reference}"
    if not _pools(law):
        return f"{shown}, in every coordinate."

    in_one = _detectable(evidence, standard, 1, _coordinate_critical(law, standard))
    hidden = f"one coordinate could be off by {_errors(in_one)}"
    if (smallest_slice := law.mean.shape[1] // max(law.shape)) > 1:
        critical = critical_score(rest_alarm, box_count(tilings(law.shape)) * len(law.std))
        in_slice = _detectable(evidence, standard, smallest_slice, critical)
        hidden += f", and a whole slice along one axis by {_errors(in_slice)}"
    return f"{shown}, in root mean square over the coordinates. No part failed, but {hidden}."


def _power_note(detectable: dict[str, float], pooled: bool) -> str:
    where = "across the coordinates" if pooled else "in any one coordinate"
    return f"With 99% power, this run detects an error {where} of {_errors(detectable)}."


def _errors(detectable: dict[str, float]) -> str:
    return f"{detectable['mean']:.2g}σ in the mean or {100 * detectable['std']:.3g}% in the std"
