"""`exact_flow`. In one dimension the flow keeps each state's quantile, which is the oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import gamma
from scipy import optimize, stats

import vpsde_jax as vp

LINEAR, WEIGHTS, MEANS = vp.Linear(), [0.3, 0.7], np.array([-1, 1.5])
X = np.array([[-3.0], [-0.5], [2.0]])


def same_quantiles(variances, start, end):
    def cdf(x, t):
        alpha = np.exp(-gamma(t))
        std = np.sqrt(alpha**2 * variances - np.expm1(-2 * gamma(t)))
        return stats.norm.cdf(x, alpha * MEANS, std) @ WEIGHTS

    return [optimize.brentq(lambda y, p: cdf(y, end) - p, -9, 9, cdf(x, start)) for x in X[:, 0]]


@pytest.mark.parametrize(
    ("variances", "start", "end"),
    [([0.3, 0.2], 0.9, 0.01), ([0.3, 0.2], 0.1, 1.0), ([1e-8, 1e-6], 1.0, 0.0)],
)
def test_it_matches_quantiles(variances, start, end):
    data = vp.Mixture(WEIGHTS, MEANS[:, None], np.reshape(variances, (2, 1, 1)))
    expected = same_quantiles(np.array(variances), start, end)
    assert_allclose(vp.reverse.exact_flow(LINEAR, data, X, start, end)[:, 0], expected, 1e-8)


def test_a_gaussian_in_two_dimensions_on_a_process_that_grows():
    data = vp.Mixture([1], [[0, 0]], [np.diag([0.25, 4])])
    expected = np.c_[X, X] * np.hypot([0.5, 2], 3) / np.hypot([0.5, 2], 80)
    assert_allclose(vp.reverse.exact_flow(vp.EDM(), data, np.c_[X, X], 80, 3), expected, 1e-8)
    with pytest.raises(ValueError, match=r"shape \(batch, 2\)"):
        vp.reverse.exact_flow(vp.EDM(), data, X, 80, 3)


def test_states_that_cannot_be_followed_are_refused():
    data = vp.Mixture(WEIGHTS, MEANS[:, None], np.ones((2, 1, 1)))
    with pytest.raises(ValueError, match="cannot be followed"), np.errstate(all="ignore"):
        vp.reverse.exact_flow(LINEAR, data, 1e200 * X, 1.0, 0.0)
