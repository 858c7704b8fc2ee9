import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp

LINEAR = vp.Linear()


def test_compare_matches_scipy_and_has_gradients(rng):
    ts, x0 = np.array([0, 0.2]), np.array([1.0, 3.0])
    samples = oracles.exact_paths(rng, 200, x0, ts)
    found = vp.verify.compare(samples, LINEAR, x0, ts)
    alpha = np.exp(-oracles.gamma(0.2))
    z = (samples[:, 1] - alpha * x0) / np.sqrt(1 - alpha**2)
    assert_allclose(found.mean_z, [[0, 0], z.mean(axis=0) * 200**0.5], atol=1e-4)
    assert_allclose(
        found.variance_z[1],
        stats.norm.ppf(stats.chi2.cdf(199 * z.var(axis=0, ddof=1), 199)),
        atol=0.02,
    )
    slope = jax.grad(lambda x0: vp.verify.compare(samples[:, 1:], LINEAR, x0, ts[1:]).mean_z.sum())(
        x0
    )
    assert_allclose(slope, -alpha * np.sqrt(200 / (1 - alpha**2)), 1e-5)


def test_each_path_may_have_its_own_start_under_jit(rng):
    x0, ts = rng.standard_normal((200, 1000)), [0.1, 0.5]
    samples = oracles.exact_paths(rng, 200, x0, ts, rng.standard_normal((200, 2, 1000)))
    compare = jax.jit(lambda samples, x0: vp.verify.compare(samples, LINEAR, x0, ts))
    result = compare(samples, x0)
    for z in map(np.asarray, (result.mean_z, result.variance_z)):
        assert z.shape == (2, 1000)
        assert abs(z.mean()) < 0.15 and abs(z.std() - 1) < 0.1
    assert_allclose(result.mean, samples.mean(axis=0), atol=1e-5)
    assert compare(samples, x0[::-1]).variance_z[0].min() > 10


def test_a_moved_sample_at_time_zero_is_infinitely_far_off(rng):
    ts, x0 = np.array([0, 0.2]), np.array([1.0, 3.0])
    samples = oracles.exact_paths(rng, 200, x0, ts)
    samples[7, 0] *= 1 + np.array([3, 6]) * 2.0**-23
    assert vp.verify.compare(samples, LINEAR, x0, ts).mean_z[0].tolist() == [0, np.inf]
    with pytest.raises(ValueError, match="at least two paths"):
        vp.verify.compare(samples[:1], LINEAR, x0, ts)
