import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS, gamma
from scipy import stats

import vpsde_jax as vp

LINEAR = vp.Linear()


@given(st.lists(st.floats(1e-6, 1), min_size=2, max_size=2), st.floats(-9, 9), st.floats(-9, 9))
def test_laws_follow_from_the_joint_gaussian(times, x0, x_t):
    s, t = sorted(times)
    means, variances = (
        np.exp(-gamma(np.array([s, t]))) * x0,
        -np.expm1(-2 * gamma(np.array([s, t]))),
    )
    covariance = np.exp(gamma(s) - gamma(t)) * variances[0]
    with jax.enable_x64(True):
        assert_allclose(vp.autocovariance(LINEAR, t, s), covariance, 1e-12)
        onward = vp.transition(LINEAR, means[0], s, t)
        assert_allclose(onward.mean, means[1], 1e-12, 1e-300)
        assert_allclose(onward.variance, variances[1] - covariance**2 / variances[0], 1e-9, 1e-14)
        between = vp.bridge(LINEAR, x0, x_t, s, t)
        assert_allclose(
            between.mean, means[0] + covariance / variances[1] * (x_t - means[1]), 1e-9, 1e-12
        )
        assert_allclose(between.variance, variances[0] - covariance**2 / variances[1], 1e-9, 1e-14)


def test_bridge_on_a_table_is_the_ddpm_posterior():
    table, alpha_bar = vp.Discrete(DDPM_BETAS), np.cumprod(1 - DDPM_BETAS)
    betas, now, before = DDPM_BETAS[1:], alpha_bar[1:], alpha_bar[:-1]
    law = vp.bridge(table, 2.0, 0.5, table.times[:-1], table.times[1:])
    mean = (2 * np.sqrt(before) * betas + 0.5 * np.sqrt(1 - betas) * (1 - before)) / (1 - now)
    assert_allclose(law.mean, mean, 3e-6)
    assert_allclose(law.variance, betas * (1 - before) / (1 - now), 3e-6)


def test_times_pair_with_leading_axes():
    t = np.array([0.1, 0.2, 0.3])
    law = vp.marginal(LINEAR, np.ones((3, 2, 3)), t)
    assert law.mean.shape == law.variance.shape == law.std.shape == (3, 2, 3)
    assert_allclose(law.mean[:, 1, 0], np.exp(-gamma(t)), 1e-6)
    assert vp.marginal(LINEAR, 1.0, t).variance.shape == (3,)
    for shape in [(2,), (2, 3), (1, 3)]:
        with pytest.raises(ValueError, match="do not pair"):
            vp.marginal(LINEAR, np.ones(shape), t)
    with pytest.raises(ValueError, match="do not pair"):
        vp.bridge(LINEAR, np.ones(2), np.ones(3), 0.2, 0.5)
    with pytest.raises(ValueError, match="after"):
        vp.transition(LINEAR, 1.0, 0.5, 0.2)
    assert np.isnan(jax.jit(vp.transition)(LINEAR, 1.0, 0.5, 0.2).mean)


def test_gaussian_methods(key):
    law = vp.marginal(LINEAR, np.array([1.0, -2.0]), 0.2)
    peer = stats.norm(np.exp(-gamma(0.2)) * np.array([1, -2]), np.sqrt(-np.expm1(-2 * gamma(0.2))))
    x = np.array([0.3, 4.0])
    assert_allclose(law.log_prob(x), peer.logpdf(x), 1e-5)
    assert_allclose(law.score(x), (peer.mean() - x) / peer.var(), 1e-5)
    draws = law.sample(key, (50_000,))
    assert draws.shape == (50_000, 2)
    assert stats.kstest(peer.cdf(draws).ravel(), "uniform").pvalue > 1e-9


def test_time_zero_is_a_point_mass(key):
    law = vp.marginal(LINEAR, 2.0, 0.0)
    assert (law.sample(key), law.log_prob(1.0), law.score(2.0)) == (2, -np.inf, 0)
    assert vp.bridge(LINEAR, 2.0, 2.0, 0.0, 0.0).mean == 2


def dtypes_from(x0, key):
    """Of a law, of many paths and of one. Tracing is enough to find them."""

    def results():
        return (
            vp.marginal(LINEAR, x0, 0.5).variance,
            vp.simulate(LINEAR, x0, [1.0], key=key, paths=2, steps=20),
            vp.solve_path(LINEAR, x0, [1.0], key=key, steps=20),
        )

    return {result.dtype for result in jax.eval_shape(results)}


def test_narrow_states_are_widened(key):
    for x0 in (1, np.arange(2), jnp.ones(2, jnp.bfloat16), np.float16(1)):
        assert vp.marginal(LINEAR, x0, 0.5).mean.dtype == np.float32
    assert dtypes_from(np.ones(2, np.float16), key) == {np.dtype("f4")}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_state_sets_the_precision(dtype, x64, key):
    assert dtypes_from(np.ones(2, dtype), key) == {np.dtype(dtype)}
