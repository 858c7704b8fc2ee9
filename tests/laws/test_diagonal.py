"""Mixtures with one variance, one for each mode, or diagonals, against sums in NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import gamma
from scipy import special, stats

import vpsde_jax as vp

WEIGHTS = np.array([0.2, 0.0, 0.5, 0.3])
MEANS = np.array([[1, -1, 0.5], [0, 0, 0], [-0.5, 0.25, 1], [0.75, 1, -1]])
SPREADS = {
    "data set": 0.0,
    "one": 0.04,
    "each mode": np.array([0.01, 0.2, 0.0, 0.5]),
    "diagonals": np.arange(1, 13).reshape(4, 3) / 20,
}


def by_hand(spreads, x, t, means=MEANS):
    """The log density, the expected x₀ and the score."""
    spreads = np.reshape(spreads, (4, -1) if np.ndim(spreads) else (1, 1))
    alpha = np.exp(-gamma(np.asarray(t, float)))[..., None, None]
    variances, deviations = alpha**2 * spreads + 1 - alpha**2, x[:, None] - alpha * means
    logs = stats.norm.logpdf(deviations, scale=variances**0.5).sum(axis=2)
    total = special.logsumexp(logs, axis=1, b=WEIGHTS)
    shares = (WEIGHTS * np.exp(np.minimum(logs - total[:, None], 50)))[..., None]
    pulls = deviations / variances
    return total, (shares * (means + alpha * spreads * pulls)).sum(1), -(shares * pulls).sum(1)


@pytest.mark.parametrize("spreads", SPREADS.values(), ids=SPREADS)
def test_the_density_and_the_predictions_are_those_of_the_sum(spreads, rng):
    data, x = vp.Mixture(WEIGHTS, MEANS, spreads), rng.normal(size=(6, 3))
    times, close = rng.uniform(0.05, 1, 6), {"rtol": 1e-4, "atol": 1e-4}
    assert_allclose(data.predict_x0(vp.Linear(), x, times), by_hand(spreads, x, times)[1], **close)
    log_density, _, score = by_hand(spreads, x, 0.2)
    sigma = (1 - np.exp(-2 * gamma(0.2))) ** 0.5
    assert_allclose(data.predict_noise(vp.Linear(), x, 0.2), -sigma * score, **close)
    assert_allclose(data.noised(vp.Linear(), 0.2).log_prob(x), log_density, **close)


def test_narrow_modes_far_from_the_origin_keep_their_digits(rng):
    means = 1000 + MEANS
    x = (means[[0, 2, 3]] + 0.01 * rng.normal(size=(3, 3))).astype("f4")
    expected = by_hand(1e-4, x.astype(float), 0.0, means)[0]
    assert_allclose(vp.Mixture(WEIGHTS, means, 1e-4).log_prob(x), expected, atol=1e-4)


def test_without_noise_a_data_set_denoises_to_its_nearest_point_and_has_no_density():
    data = vp.Mixture(WEIGHTS, MEANS, 0)
    assert_allclose(data.predict_x0(vp.Linear(), MEANS[2:] + 0.1, 0.0), MEANS[2:], rtol=1e-6)
    assert np.isnan(data.predict_score(vp.Linear(), MEANS[2:], 0.0)).all()
    with pytest.raises(ValueError, match="no density"):
        data.log_prob(MEANS)


def test_the_gradient_of_the_density_is_that_of_full_matrices(rng):
    x, diagonals = rng.normal(size=(5, 3)), SPREADS["diagonals"]
    short, full = (
        jax.grad(lambda data: data.log_prob(x).sum())(vp.Mixture(WEIGHTS, MEANS, covariances))
        for covariances in (diagonals, diagonals[..., None] * np.eye(3))
    )
    assert_allclose(short.weights, full.weights, rtol=1e-3, atol=1e-3)
    assert_allclose(short.means, full.means, rtol=1e-3, atol=1e-3)
    assert_allclose(short.covariances, np.diagonal(full.covariances, 0, 1, 2), rtol=1e-3, atol=1e-3)


def test_samples_have_the_mixtures_moments(key):
    diagonals = SPREADS["diagonals"]
    samples = np.asarray(vp.Mixture(WEIGHTS, MEANS, diagonals).sample(key, 100_000))
    assert_allclose(samples.mean(axis=0), WEIGHTS @ MEANS, atol=0.03)
    assert_allclose(np.mean(samples**2, axis=0), WEIGHTS @ (MEANS**2 + diagonals), atol=0.04)


def test_a_negative_variance_is_refused_or_gives_nan():
    with pytest.raises(ValueError, match="cannot be negative"):
        vp.Mixture(WEIGHTS, MEANS, -0.1)
    changed = eqx.tree_at(lambda m: m.covariances, vp.Mixture(WEIGHTS, MEANS, 1), jnp.array(-0.1))
    assert np.isnan(changed.predict_x0(vp.Linear(), MEANS, 0.9)).all()


@pytest.mark.parametrize("spreads", [0.04, SPREADS["diagonals"] / 10])
def test_a_sampler_is_judged_as_on_full_matrices(spreads):
    full = np.broadcast_to(spreads, MEANS.shape)[..., None] * np.eye(3)
    short, long = (
        vp.verify.sampler(vp.samplers.ddim, vp.Linear(), vp.Mixture(WEIGHTS, MEANS, each), steps=7)
        for each in (spreads, full)
    )
    assert short.passed, short
    assert_allclose(short.rows[0]["mean_error"], long.rows[0]["mean_error"], 1e-4)
    with pytest.raises(ValueError, match="no variance can be 0"):
        vp.verify.sampler(vp.samplers.ddim, vp.Linear(), vp.Mixture(WEIGHTS, MEANS, 0))


def test_the_exact_flow_of_one_point_is_a_straight_line_in_alpha_and_sigma():
    x, data = np.array([[2.0, -1, 0]]), vp.Mixture([1], MEANS[:1], 0)
    assert_allclose(vp.reverse.exact_flow(vp.EDM(), data, x, 4, 1), (x + 3 * MEANS[:1]) / 4, 1e-8)
