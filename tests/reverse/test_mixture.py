"""The mixtures whose scores the reverse runs are given."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import gamma
from scipy import stats

import vpsde_jax as vp

LINEAR = vp.Linear()
PAIR = vp.Mixture([0.3, 0.7], [[-1], [1.5]], [[[0.3]], [[0.2]]])


def random_mixture(rng, d):
    roots = rng.normal(size=(3, d, d))
    return vp.Mixture(
        [0.2, 0.5, 0.3], rng.normal(size=(3, d)), roots @ roots.swapaxes(1, 2) + np.eye(d)
    )


@pytest.mark.parametrize("d", [2, 6])
def test_the_mixture_matches_scipy_and_autodiff(d, rng, key, x64):
    data, x = random_mixture(rng, d), rng.normal(size=(5, d))
    alpha = np.exp(-gamma(0.2))
    laws = [
        stats.multivariate_normal(alpha * m, alpha**2 * c + (1 - alpha**2) * np.eye(d))
        for m, c in zip(data.means, data.covariances, strict=True)
    ]
    noised = data.noised(LINEAR, 0.2)
    assert_allclose(noised.log_prob(x), np.log(data.weights @ [law.pdf(x) for law in laws]), 1e-11)
    score = np.asarray(jax.jit(jax.vmap(jax.grad(noised.log_prob)))(x))
    assert_allclose(noised.score(x), score, 1e-9)

    sigma = np.sqrt(1 - alpha**2)
    noise, x0 = -sigma * score, (x + sigma**2 * score) / alpha
    assert_allclose(data.predict_noise(LINEAR, x, 0.2), noise, 1e-9)
    assert_allclose(data.predict_x0(LINEAR, x, np.full(5, 0.2)), x0, 1e-9)
    assert_allclose(data.predict_velocity(LINEAR, x, 0.2), alpha * noise - sigma * x0, 1e-8)
    assert_allclose(data.predict_x0(vp.Cosine(), x[0], 1.0), data.weights @ data.means, 1e-12)

    draws = np.asarray(data.sample(key, 200_000))
    second = np.einsum(
        "k,kij->ij", data.weights, data.covariances + data.means[:, None] * data.means[..., None]
    )
    assert_allclose(draws.T @ draws / len(draws), second, atol=0.03 * second.max())


@pytest.mark.parametrize("x", [0.3, -40.0, 3000.0])
@pytest.mark.fully_compiled
def test_the_score_matches_mpmath_far_in_the_tails(x):
    def log_density(x):
        return mp.log(0.3 * mp.npdf(x, -1, mp.sqrt(0.3)) + 0.7 * mp.npdf(x, 1.5, mp.sqrt(0.2)))

    assert_allclose(PAIR.log_prob([x]), float(log_density(x)), 1e-5)
    assert_allclose(PAIR.score([x])[0], float(mp.diff(log_density, x)), 1e-5)
    assert np.isfinite(vp.Mixture([0, 1], PAIR.means, PAIR.covariances).score([x]))


@pytest.mark.fully_compiled
def test_memory_grows_as_points_times_coordinates(key):
    points, size = 2048, 400
    data = vp.Mixture([1, 1], np.zeros((2, size)), [np.eye(size), 2 * np.eye(size)])

    def denoised(key):
        return data.predict_x0(LINEAR, data.sample(key, points), jnp.linspace(0, 1, points))

    scratch = jax.jit(denoised).lower(key).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 50 * 4 * points * size


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (([-1, 2], PAIR.means, PAIR.covariances), "negative"),
        (([1], [[0, 0]], [[[1, 2], [2, 1]]]), r"\[0\] is not .* positive definite"),
        (([1], [0], [1]), "shapes"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        vp.Mixture(*parameters)
