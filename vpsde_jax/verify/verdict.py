"""From evidence to a verdict. Every check of samples ends here."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..inputs import as_fraction
from ..moments import Moments
from . import power
from .dependence_tests import dependence_findings
from .evidence import Evidence, NonFinite
from .findings import Allowance
from .law import Law
from .marginal_tests import coordinate_findings, noiseless_failure, pooled_findings
from .moment_table import moment_rows
from .report import Report
from .scores import critical_score

_MOMENT_SHARE = 0.25  # Of the false alarms, for each coordinate's mean and again for its std.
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


def judge(
    evidence: Evidence | NonFinite, exact: Law, standard: Standard, settings: dict[str, Any]
) -> Report:
    """Fail if any test does. Otherwise pass if the sample is large enough to mean something."""
    law = evidence.law
    if isinstance(evidence, NonFinite):
        (path, time, *coordinate), value = evidence.index, evidence.value
        where = f"samples[{', '.join(map(str, (path, time, *coordinate)))}]"
        message = f"{where} is {value}, in path {path} {law.place(time)}."
        return Report("fail", message.replace(" nan", " NaN"), [], settings, cause="non-finite")
    report = Report("fail", "", moment_rows(evidence, exact), settings)
    if (failure := noiseless_failure(evidence)) is not None:
        return dataclasses.replace(report, cause="mean", message=f"Mismatch: {failure}.")
    if not law.std.any():
        return dataclasses.replace(
            report, verdict="pass", message="σ = 0, and every sample is exact."
        )

    if evidence.moments.count > 1:
        report = _with_tests(report, evidence, standard)
    if report.cause is not None:
        return report
    return _pass_if_enough(report, evidence, standard)


def _with_tests(report: Report, evidence: Evidence, standard: Standard) -> Report:
    """Add the tests' power, and the failure if there is one."""
    law, allowed = evidence.law, _allowance(evidence, standard)
    first = coordinate_findings(evidence, allowed)
    rest = [
        *pooled_findings(evidence, allowed),
        *dependence_findings(evidence, allowed, standard.trajectories),
    ]
    first_alarm = standard.false_alarm * _MOMENT_SHARE
    rest_alarm = (standard.false_alarm - first_alarm * len(first)) / len(rest)

    limits = [float(limit[law.std > 0].max()) for limit in allowed]
    if _pools(law):
        sharing, critical = law.mean.shape[1], critical_score(rest_alarm, 2 * len(law.std))
    else:
        sharing, critical = 1, critical_score(first_alarm, law.mean.size)
    detectable = power.detectable_errors(evidence.moments.count, sharing, critical, *limits)
    report = dataclasses.replace(
        report, detectable=detectable, notes=(_power_note(detectable, _pools(law)),)
    )

    # A wrong mean or std upsets the other tests too, so it explains them.
    failures = sorted((f for f in first if f.fails(first_alarm)), key=lambda f: -f.score)
    failures += [f for f in rest if f.fails(rest_alarm)]
    if not failures:
        return report
    against = " with the scheme's law" if standard.against_scheme else ""
    message = f"Mismatch{against}: {failures[0].message}."
    return dataclasses.replace(report, cause=failures[0].cause, message=message)


def _pass_if_enough(report: Report, evidence: Evidence, standard: Standard) -> Report:
    law, count = evidence.law, evidence.moments.count
    noisy = law.std > 0
    moments = Moments(count, evidence.moments.mean[noisy], evidence.moments.squares[noisy])
    critical = critical_score(standard.false_alarm * _MOMENT_SHARE, law.mean.size)
    if report.detectable is None:
        reach = math.inf
    elif _pools(law):
        reach = power.largest_rms_error(moments)
    elif standard.against_scheme:
        reach = max(report.detectable.values())
    else:
        reach = power.largest_error(moments, critical, standard.tolerance)
    if reach <= standard.tolerance:
        message = _pass_message(count, standard, _pools(law))
        return dataclasses.replace(report, verdict="pass", message=message)
    needed = power.paths_needed(moments, critical, standard.tolerance, standard.against_scheme)
    message = (
        f"Nothing failed, but {count:,} paths are too few to rule out an error of "
        f"{standard.tolerance:g}σ. Use about {needed:,}."
    )
    return dataclasses.replace(report, verdict="inconclusive", message=message, paths_needed=needed)


def _pools(law: Law) -> bool:
    return law.mean.shape[1] > power.MOST_UNPOOLED


def _allowance(evidence: Evidence, standard: Standard) -> Allowance:
    rounding = evidence.rounding[:, None]
    error = _LAW_ROUNDING if standard.against_scheme else standard.tolerance
    mean_rounding = np.zeros_like(rounding) if standard.own_simulation else rounding
    return Allowance(error + mean_rounding, error + rounding**2 / 8)


def _pass_message(count: int, standard: Standard, pooled: bool) -> str:
    if standard.against_scheme:
        return f"{count:,} paths follow the scheme's exact law."
    where = "in root mean square over the coordinates" if pooled else "in every coordinate"
    within = f"within {standard.tolerance:g}σ of the closed form"
    return f"The mean and std of {count:,} paths are {within}, {where}."


def _power_note(detectable: dict[str, float], pooled: bool) -> str:
    where = "across the coordinates" if pooled else "in any one coordinate"
    return (
        f"With 99% power, this run detects an error {where} of {detectable['mean']:.2g}σ in the "
        f"mean or {100 * detectable['std']:.3g}% in the std."
    )
