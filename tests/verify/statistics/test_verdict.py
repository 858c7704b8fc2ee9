"""The thresholds of a verdict, on samples whose mean and std are set exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import vpsde_jax as vp
from vpsde_jax.verify._statistics.evidence import gather_evidence
from vpsde_jax.verify._statistics.findings import Finding
from vpsde_jax.verify._statistics.law import Law, Standard
from vpsde_jax.verify._statistics.power import Power
from vpsde_jax.verify._statistics.verdict import judge

ALARM, Z_99 = 1e-6, stats.norm.ppf(0.99)
CRITICAL = stats.norm.isf(ALARM / 4 / 2 / 2)  # A quarter, for two tails of two coordinates.
CLOSED_FORM, SCHEME = Standard(0.2, ALARM), Standard(0.2, ALARM, against_scheme=True)


def evidence_with(rng, paths, shape=(2,), shift=0.0, stretch=0.0):
    z = stats.zscore(rng.standard_normal((paths, 1, *shape)), ddof=1)
    law = Law(np.ones(1), shape, np.zeros((1, np.prod(shape))), np.ones(1), np.ones(1))
    return gather_evidence(law, paths, 1e-16, [shift + (1 + stretch) * z])


def report_on(rng, standard, paths, **errors):
    evidence = evidence_with(rng, paths, **errors)
    return judge(evidence, evidence.full_law, standard, {})


def chi(z, freedom):
    """The sample std, of a true std of 1, that has this z."""
    return np.sqrt(stats.chi2.ppf(stats.norm.cdf(z), freedom) / freedom)


def test_a_verdict_changes_where_the_interval_meets_the_tolerance(rng):
    def verdicts(name, *edges):
        errors = [[edge + side, 0] for edge in edges for side in (-3e-4, 3e-4)]
        reports = [report_on(rng, CLOSED_FORM, 2000, **{name: np.array(e)}) for e in errors]
        return [report.verdict for report in reports]

    rising, margin = ["pass", "inconclusive", "inconclusive", "fail"], CRITICAL * 1.2 / 2000**0.5
    low, high = chi(-CRITICAL, 1999), chi(CRITICAL, 1999)
    assert verdicts("shift", 0.2 - margin, 0.2 + margin) == rising
    assert verdicts("stretch", 1.2 * low - 1, 1.2 * high - 1) == rising
    assert verdicts("stretch", 0.8 * low - 1, 0.8 * high - 1) == rising[::-1]


def test_against_a_scheme_a_pass_needs_the_power_to_show_the_tolerance(rng):
    enough = int(((CRITICAL + Z_99) / 0.2) ** 2) + 1
    assert report_on(rng, SCHEME, enough).passed
    report = report_on(rng, SCHEME, enough - 1)
    assert report.verdict == "inconclusive"
    assert_allclose(report.paths_needed, 1.2**2 * enough, 0.05)


@pytest.mark.parametrize(("standard", "allowed"), [(CLOSED_FORM, 0.2), (SCHEME, 1e-6)])
def test_the_stated_errors_fail_99_times_in_100(standard, allowed, rng):
    stated = report_on(rng, standard, 400).detectable
    width = 1 + allowed
    assert_allclose(stats.norm.sf(CRITICAL, (stated["mean"] - allowed) * 20 / width), 0.99)
    assert_allclose((1 + stated["std"]) * chi(-Z_99, 399), width * chi(CRITICAL, 399))


def test_the_paths_needed_grow_as_the_evident_error_nears_the_tolerance(rng):
    reach = (CRITICAL + stats.norm.isf(1e-4 / 8)) * 1.2
    for errors, gap in [
        ({}, 0.2),
        ({"shift": 0.2}, 0.1),
        ({"stretch": 0.2}, 0.1),
        ({"shift": 0.3}, 0.01),
    ]:
        needed = report_on(rng, CLOSED_FORM, 400, **errors).paths_needed
        assert 1 <= needed / (reach / gap) ** 2 < 1.1


def test_many_coordinates_need_fewer_paths(rng):
    z = Z_99 + stats.norm.isf(1e-4 / 4)
    square = optimize.brentq(lambda e: e - z * np.sqrt((4 * e + 2) / 50), 0.1, 99)
    needed = report_on(rng, CLOSED_FORM, 4, shape=(50,)).paths_needed
    assert 1 <= needed / (square / 0.2**2) < 1.1


def test_many_coordinates_get_a_bound_on_the_root_mean_square(rng):
    def bound(estimate, noise):
        def excess(e):
            variance = (4 * e * noise + 2 * noise**2 * (1 + 4 / 99)) / 50
            return e - Z_99 * variance**0.5 - (estimate**2 - noise)

        return optimize.brentq(excess, estimate**2 - noise, 9) ** 0.5

    def found(**errors):
        return Power(evidence_with(rng, 100, (50,), **errors), CLOSED_FORM).error_bound()

    assert_allclose(found(shift=0.3), bound(0.3, 0.01), 1e-6)
    log_std = np.log(1.3) + 1 / (2 * 99)  # The logarithm of a sample std is low by about this.
    assert_allclose(
        found(stretch=0.3), np.expm1(bound(log_std, special.polygamma(1, 49.5) / 4)), 1e-4
    )
    assert "in every coordinate" in report_on(rng, CLOSED_FORM, 2000, shape=(16,)).message
    assert "root mean square" in report_on(rng, CLOSED_FORM, 2000, shape=(17,)).message


@pytest.mark.parametrize(("own_starts", "quarters"), [(False, 2), (True, 3)])
def test_the_findings_share_exactly_the_false_alarms(own_starts, quarters, rng, monkeypatch):
    rates = []
    monkeypatch.setattr(Finding, "fails", lambda _, rate: rates.append(rate))
    x0 = rng.standard_normal((20, 3, 6) if own_starts else (3, 6))
    samples = rng.standard_normal((20, 2, 3, 6))
    vp.verify.samples(samples, vp.Linear(), x0, [0.1, 0.5], trajectories=True, false_alarm=0.08)
    assert_allclose(sum(rates), 0.08)
    assert rates.count(0.02) == quarters
    # The whole state has 5 findings, dependence 10 and the parts 6. Starts add 8.
    assert len(rates) - quarters == (29 if own_starts else 21)


def test_the_table_shows_the_worst_coordinate(rng):
    errors = {"shift": np.array([0.01, -0.1]), "stretch": np.array([chi(3, 399) - 1, 0])}
    mean, variance = report_on(rng, CLOSED_FORM, 400, **errors).rows
    assert list(mean) == ["t", "quantity", "coordinate", "closed_form", "observed", "z"]
    assert (mean["coordinate"], mean["z"], variance["coordinate"], variance["z"]) == (
        [1],
        -2,
        [0],
        3,
    )
    assert_allclose([mean["observed"], variance["observed"]], [-0.1, chi(3, 399) ** 2])


@pytest.mark.parametrize("name", ["tolerance", "false_alarm"])
def test_a_standard_outside_0_to_1_is_refused(name):
    with pytest.raises(ValueError, match=name):
        vp.verify.samples(np.ones((9, 1)), vp.Linear(), 1.0, [0.5], **{name: 1})
