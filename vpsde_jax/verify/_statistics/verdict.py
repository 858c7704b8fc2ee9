"""From evidence to a report. Every verdict on samples ends here.

The false alarms are shared by Bonferroni's rule, twice: here among the findings, and in
`Finding.fails` among each finding's tests. The single coordinates' means, stds and fitted factors
on x₀ get a large share each, since the power of a run on a small state rests on them.
"""

import functools
from typing import Any

import numpy as np

from ..._core.formatting import Row
from .._report import Report
from . import marginal_tests
from .dependence_tests import dependence_findings, start_findings
from .evidence import Evidence
from .findings import Finding
from .law import Law, Standard
from .power import Power, describe_errors
from .scores import variance_z


def judge(
    evidence: Evidence | Finding,
    exact: Law,
    standard: Standard,
    settings: dict[str, Any],
    notes: tuple[str, ...] = (),
) -> Report:
    """Fail if any test does. Otherwise pass if the sample is large enough to mean something.

    `exact` is the closed form, for the table. The tests are against the evidence's own law.
    """
    if isinstance(evidence, Finding):
        return Report("fail", evidence.message, [], settings, evidence.cause, notes=notes)
    report = functools.partial(Report, rows=_rows(evidence, exact), settings=settings, notes=notes)
    on_bias = f" Its bias is within {standard.tolerance:g}σ." if standard.own_simulation else ""
    if (mismatch := marginal_tests.noiseless_failure(evidence)) is not None:
        return report("fail", f"Mismatch: {mismatch}.", cause="mean")
    if not evidence.full_law.std.any():
        return report("pass", f"σ = 0, and every sample is exact.{on_bias}")

    power, count = Power(evidence, standard), evidence.moments.count
    if count > 1:  # One path has no variance.
        failure, pooled_alarm = _run_tests(evidence, standard)
        detectable = power.detectable(pooled_alarm)
        where = "across the coordinates" if evidence.law.pooled else "in any one coordinate"
        note = (
            f"With 99% power, this run detects an error {where} of {describe_errors(detectable)}."
        )
        report = functools.partial(report, detectable=detectable, notes=(note, *notes))
        if failure is not None:
            against = " with the scheme's law" if standard.against_scheme else ""
            return report("fail", f"Mismatch{against}: {failure.message}.", cause=failure.cause)
        if power.error_bound() <= standard.tolerance:
            return report("pass", power.describe_pass(pooled_alarm) + on_bias)
    needed = power.paths_needed()
    message = (
        f"Nothing failed, but {count:,} paths are too few to rule out an error of "
        f"{standard.tolerance:g}σ. Use about {needed:,}."
    )
    return report("inconclusive", message, paths_needed=needed)


def _run_tests(evidence: Evidence, standard: Standard) -> tuple[Finding | None, float]:
    """The failure to report, if any, and the false alarms allowed for each pooled finding."""
    allowed = evidence.allowance(standard)
    slopes = list(marginal_tests.slope_findings(evidence, allowed))
    in_parts = list(marginal_tests.part_findings(evidence, allowed))
    single = marginal_tests.coordinate_findings(evidence, allowed) + slopes[:1]
    pooled = [
        *marginal_tests.whole_state_findings(evidence, allowed),
        *dependence_findings(evidence, allowed, standard.trajectories),
        *in_parts,
        *slopes[1:],
        *start_findings(evidence, allowed),
    ]
    pooled_alarm = (standard.false_alarm - standard.coordinate_alarm * len(single)) / len(pooled)

    # One fault upsets many tests, so the one that explains the others is put first. A wrong mean or
    # std explains the rest, and a wrong factor on x₀ explains even those.
    single.sort(key=lambda finding: -finding.score)
    failures = [finding for finding in single if finding.fails(standard.coordinate_alarm)]
    failures += [finding for finding in pooled if finding.fails(pooled_alarm)]
    failures = [finding for finding in failures if finding in slopes] or failures
    if not failures:
        return None, pooled_alarm
    # If one part of the samples shows the same fault most clearly, it says best where that is.
    alike = [finding for finding in failures if finding.cause == failures[0].cause]
    clearest = max(alike, key=lambda finding: finding.score)
    return (clearest if clearest in in_parts else failures[0]), pooled_alarm


def _rows(evidence: Evidence, exact: Law) -> list[Row]:
    """At each time, the mean and the variance in the coordinate where each is furthest off."""
    law, moments = evidence.full_law, evidence.full_moments
    means, variances = law.mean + moments.mean * law.scale, moments.variance * law.scale**2

    def z_scores(reference: Law) -> np.ndarray:
        mean_z = (means - reference.mean) / reference.scale * np.sqrt(moments.count)
        spread_z = variance_z(variances / reference.scale**2, max(moments.count - 1, 1))
        return np.where(reference.noisy[:, None], [mean_z, spread_z], np.nan).round(2)

    def moments_of(reference: Law) -> tuple[np.ndarray, ...]:
        return np.broadcast_arrays(reference.mean, reference.std[:, None] ** 2)

    # A column is indexed by the quantity, the time and the coordinate.
    columns: dict[str, Any] = {"closed_form": moments_of(exact)}
    if law is not exact:
        columns["scheme"] = moments_of(law)
    columns |= {"observed": (means, variances), "z": z_scores(law)}
    if law is not exact:
        columns |= {"bias": law.bias(exact).round(4), "closed_form_z": z_scores(exact)}
    rows = []
    for time, t in enumerate(law.times):
        for kind, quantity in enumerate(("mean", "variance")):
            flat = int(np.nan_to_num(np.abs(columns["z"][kind, time])).argmax())
            place = {"coordinate": law.coordinate(flat)} if law.shape else {}
            cells = {name: column[kind][time, flat] for name, column in columns.items()}
            rows.append({"t": t, "quantity": quantity} | place | cells)
    return rows
