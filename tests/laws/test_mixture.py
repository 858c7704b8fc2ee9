"""A mixture's density and ideal networks, against Bayes' rule in SciPy."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp

LINEAR, WEIGHTS = vp.Linear(), np.array([0.3, 0.7])


def parameters(size):
    rng = np.random.default_rng(size)
    roots = rng.standard_normal((2, size, size)) / size
    return (
        WEIGHTS,
        rng.standard_normal((2, size)) / 2,
        roots @ roots.swapaxes(1, 2) + 0.1 * np.eye(size),
    )


def by_bayes(x, t):
    """log p(x), E[x₀] and E[ε] at one point, from each component's precision."""
    alpha, identity = np.exp(-oracles.gamma(t)), np.eye(len(x))
    noise, joint, centres = 1 - alpha**2, [], []
    for weight, mean, covariance in zip(*parameters(len(x)), strict=True):
        noised = stats.multivariate_normal(alpha * mean, alpha**2 * covariance + noise * identity)
        joint.append(weight * noised.pdf(x))
        spread = np.linalg.inv(np.linalg.inv(covariance) + alpha**2 / noise * identity)
        centres.append(spread @ (np.linalg.solve(covariance, mean) + alpha / noise * x))
    x0 = np.average(centres, axis=0, weights=joint)
    return np.log(sum(joint)), x0, (x - alpha * x0) / noise**0.5


@pytest.mark.parametrize(("size", "t"), [(2, np.array([0.1, 0.3, 0.6])), (5, 0.3)])
def test_the_ideal_networks(size, t, rng, x64):
    mixture, x = vp.Mixture(*parameters(size)), rng.standard_normal((3, size))
    times = np.broadcast_to(t, 3)
    _, x0, noise = map(np.array, zip(*map(by_bayes, x, times, strict=True), strict=True))
    alpha = np.exp(-oracles.gamma(times))[:, None]
    sigma = np.sqrt(1 - alpha**2)
    expected = {
        "x0": x0,
        "noise": noise,
        "score": -noise / sigma,
        "velocity": alpha * noise - sigma * x0,
    }
    for name in expected if size == 2 else ["velocity"]:
        found = getattr(mixture, f"predict_{name}")(LINEAR, x, t)
        assert_allclose(found, expected[name], 1e-9, 1e-12, err_msg=name)


def test_the_noised_density_and_its_score(rng, x64):
    mixture, x = vp.Mixture(*parameters(2)), rng.standard_normal(2)
    log_density, _, noise = by_bayes(x, 0.3)
    noised, law = mixture.noised(LINEAR, 0.3), LINEAR.map_to(0.3)
    assert_allclose(noised.log_prob(x), log_density, 1e-10)
    assert_allclose(noised.score(x), -noise / np.sqrt(law.variance), 1e-9, 1e-12)


def test_samples_have_the_mixture_s_law(key):
    weights, means, covariances = parameters(2)
    draws, direction = (
        vp.Mixture(weights, means, covariances).sample(key, 50_000),
        np.array([1, -2]),
    )
    projected = stats.norm(means @ direction, np.sqrt(covariances @ direction @ direction))
    quantiles = projected.cdf((np.array(draws) @ direction)[:, None]) @ weights
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.Mixture([1, 1], [[0]], [[[1]]]), "must have shapes"),
        (lambda: vp.Mixture([0], [[0]], [[[1]]]), "all zero"),
        (lambda: vp.Mixture([2, -1], [[0], [0]], [[[1]], [[1]]]), "negative"),
        (lambda: vp.Mixture([1], [[0, 0]], [[[1, 2], [2, 1]]]), "least eigenvalue is -1"),
        (lambda: vp.Mixture([1], [[0, 0]], [[[1, 1.5e-5], [0, 1]]]), "asymmetric by 1.5e-05"),
        (lambda: vp.Mixture(*parameters(2)).log_prob(np.ones(3)), "length d = 2"),
        (lambda: vp.Mixture(*parameters(2)).noised(LINEAR, [0.1, 0.2]), "one time"),
        (lambda: vp.Mixture(*parameters(2)).predict_x0(LINEAR, np.ones(2), [0.1, 0.2]), "one time"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_slope_in_a_weight_of_zero_counts_points_far_from_the_first_mode():
    weights, means, stds = np.array([0.5, 0, 0.5]), np.array([-3.0, 0, 1]), np.array([0.1, 1, 1])
    mixture = vp.Mixture(weights, means[:, None], stds[:, None, None] ** 2)
    densities = stats.norm.pdf(0.5, means, stds)
    slopes = jax.grad(lambda mixture: mixture.log_prob(np.array([0.5])))(mixture).weights
    assert_allclose(slopes, densities / (weights @ densities) - 1, 1e-5)


LINEAR = vp.Linear()
PAIR = vp.Mixture([0.3, 0.7], [[-1], [1.5]], [[[0.3]], [[0.2]]])


def random_mixture(rng, d):
    roots = rng.normal(size=(3, d, d))
    return vp.Mixture(
        [0.2, 0.5, 0.3], rng.normal(size=(3, d)), roots @ roots.swapaxes(1, 2) + np.eye(d)
    )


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
