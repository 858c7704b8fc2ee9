"""Each score, against SciPy's distributions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from vpsde_jax.verify._statistics import scores


@pytest.mark.parametrize(("false_alarm", "tests"), [(0.05, 1), (1e-6, 1), (1e-6, 12_288)])
def test_both_tails_of_all_the_tests_add_up_to_the_false_alarms(false_alarm, tests):
    critical = scores.critical_score(false_alarm, tests)
    assert_allclose(2 * tests * stats.norm.sf(critical), false_alarm, 1e-9)


@pytest.mark.parametrize("freedom", [1, 9, 99, 999, 2600, 4999, 5000, 10**6])
def test_variance_scores(freedom):
    for z in (-5.5, -1, 2, 5.5):
        ratio = stats.chi2.isf(stats.norm.sf(z), freedom) / freedom
        assert_allclose(scores.variance_z(ratio, freedom), z, atol=0.003)
        assert_allclose(scores.variance_ratio(z, freedom), ratio, 1e-4)


def test_a_variance_whose_probability_underflows_keeps_its_side():
    assert scores.variance_z(0.0, 9) == -38
    assert 38 < scores.variance_z(1e4, 9) < np.inf


def test_an_allowed_error_scores_nothing_and_the_rest_counts_from_its_edge():
    assert_allclose(scores.mean_score(np.array([0.05, 0.3, -0.3]), 100, 0.1, 0.25), [0, 1.6, 1.6])
    wide, narrow = stats.chi2.ppf(stats.norm.cdf([3, -4]), 50) / 50
    ratios = np.array([1, 1.1**2 * wide, 0.9**2 * narrow])
    assert_allclose(scores.std_score(ratios, 50, 0.1), [0, 3, 4], atol=1e-6)


def test_a_count_is_scored_by_chernoffs_bound():
    assert scores.count_score(250, 1000, 0.2, 0.3) == 0
    for hits, share in ((400, 0.3), (120, 0.2)):
        # The bound is the ratio of the likelihoods under the nearest and the best share.
        bound = stats.binom.pmf(hits, 1000, share) / stats.binom.pmf(hits, 1000, hits / 1000)
        assert_allclose(scores.count_score(hits, 1000, 0.2, 0.3), stats.norm.isf(bound))


def test_a_correlation_is_scored_by_students_t(rng):
    x, y = rng.standard_normal((2, 30))
    test = stats.pearsonr(x, y - x)
    assert_allclose(scores.correlation_score(test.statistic, 28), stats.norm.isf(test.pvalue / 2))


def test_a_sum_of_products_is_scored_by_its_tail_bound():
    total = np.sqrt(2 * 7 * 500) + 2 * 7 * 1.25
    assert_allclose(scores.product_exponent(-total, 500, 1.25), 7)
    assert_allclose(scores.tail_score(7), stats.norm.isf(np.exp(-7)))
    assert scores.tail_score(0.1) == pytest.approx(0, abs=1e-12)
