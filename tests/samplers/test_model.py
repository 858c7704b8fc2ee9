"""`verify.ExactModel`, against Bayes's rule written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from written_samplers import SD, SD_BETAS, products

import vpsde_jax as vp

WEIGHTS, MEANS = np.array([1, 2]) / 3, np.array([[1.0, 1.0], [-1.0, 0.0]])
COVARIANCES = np.array([np.eye(2), [[1, 0.5], [0.5, 1]]])
TILTED = vp.Mixture(WEIGHTS, MEANS, COVARIANCES)


def posterior_mean(x, alpha, sigma):
    total = evidence = 0
    for weight, mean, covariance in zip(WEIGHTS, MEANS, COVARIANCES, strict=True):
        noised = alpha**2 * covariance + sigma**2 * np.eye(2)
        share = weight * stats.multivariate_normal(alpha * mean, noised).pdf(x)
        total += share * (mean + alpha * covariance @ np.linalg.solve(noised, x - alpha * mean))
        evidence += share
    return total / evidence


@pytest.mark.parametrize("process", ["table", "flow"])
def test_each_prediction_is_ideal(process, rng):
    if process == "table":
        schedule, named = SD, np.array([0, 19, 313, 999])
        alpha = products(SD_BETAS)[named] ** 0.5
        sigma = np.sqrt(1 - alpha**2)
    else:
        schedule, named = vp.RectifiedFlow(), np.array([0.02, 0.3137, 0.5, 1.0])
        alpha, sigma = 1 - named, named
    x = rng.normal(size=(4, 2))
    x0 = np.array(list(map(posterior_mean, x, alpha, sigma, strict=True)))
    alpha, sigma = alpha[:, None], sigma[:, None]
    noise = (x - alpha * x0) / sigma
    velocity = alpha * noise - sigma * x0 if process == "table" else noise - x0
    expected = {"x0": x0, "noise": noise, "score": -noise / sigma, "velocity": velocity}
    model = vp.verify.ExactModel(schedule, TILTED, 1.0, 0.0)
    for name, values in expected.items():
        assert_allclose(getattr(model, name)(x, named), values, 1e-5, 1e-6)
        assert_allclose(getattr(model, name)(x[2], named[2]), values[2], 1e-5, 1e-6)
    traced = jax.jit(model.x0)(jnp.asarray(x, jnp.float32), jnp.asarray(named, jnp.float32))
    assert_allclose(traced, x0, atol=2e-5)


def test_denoise_takes_unscaled_states_on_any_schedule():
    model, x = vp.verify.ExactModel(SD, TILTED, 1.0, 0.0), np.float32([[5.0, -1.0]])
    expected = [posterior_mean(x[0], 1.0, 3.0)]
    assert_allclose(model.denoise(x, 3.0), expected, 1e-5)
    assert_allclose(jax.jit(model.denoise)(x, 3.0), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "t", "words"),
    [
        ("noise", -2, "-2, which is outside its range"),
        ("noise", [1, 2, 3], "one value or have shape"),
        ("denoise", -0.5, "a finite σ of 0 or more"),
    ],
)
def test_a_bad_time_is_refused(name, t, words):
    with pytest.raises(ValueError, match=words):
        getattr(vp.verify.ExactModel(SD, TILTED, 1.0, 0.0), name)(np.ones((2, 2)), t)
