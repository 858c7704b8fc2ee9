"""A law is a density, or NaN, whatever an optimiser or `tree_at` does to its leaves."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp
from vpsde_jax._samplers.host_mixture import as_data

LINEAR = vp.Linear()
MEANS = np.array([[-1.0, 0.0], [1.0, 0.5]])
COVARIANCES = np.array([[[0.5, 0.1], [0.1, 0.3]], [[0.4, -0.2], [-0.2, 0.6]]])
POINTS = np.array([[0.2, -0.1], [-0.7, 0.4]])
DENSITIES = np.array(
    [stats.multivariate_normal(MEANS[k], COVARIANCES[k]).pdf(POINTS) for k in (0, 1)]
)


def changed(**leaves):
    mixture = vp.Mixture([0.3, 0.7], MEANS, COVARIANCES)
    values = [np.array(value, float) for value in leaves.values()]
    return eqx.tree_at(lambda m: [getattr(m, name) for name in leaves], mixture, values)


@pytest.mark.parametrize("weights", [[0, 0.7], [0.7, 0], [0.6, 0.9]])
def test_weights_are_shares_and_so_are_their_gradients(weights):
    mixture, total = changed(weights=weights), sum(weights)
    density = weights @ DENSITIES / total
    assert_allclose(mixture.log_prob(POINTS), np.log(density), 1e-5)
    assert_allclose(mixture.noised(LINEAR, 0.3).weights, np.divide(weights, total), 1e-6)
    assert_allclose(as_data(mixture).weights, np.divide(weights, total), 1e-6)
    gradient = jax.grad(lambda m: m.log_prob(POINTS).sum())(mixture).weights
    assert_allclose(gradient, (DENSITIES / density - 1).sum(axis=1) / total, 1e-4, 1e-5)


def test_it_integrates_to_one_after_a_step_of_sgd():
    gradient = jax.grad(lambda m: -m.log_prob(POINTS).mean())(changed(means=MEANS))
    mixture = jax.tree.map(lambda leaf, slope: leaf - 0.02 * slope, changed(means=MEANS), gradient)
    grid = np.stack(np.meshgrid(*[np.arange(-6, 6, 0.1)] * 2), axis=-1)
    assert_allclose(np.exp(mixture.log_prob(grid)).sum() * 0.01, 1, 1e-5)


def test_the_denoiser_is_that_of_the_density_if_a_covariance_is_asymmetric():
    mixture = changed(weights=[1, 0], covariances=COVARIANCES + np.array([[0, 0.2], [-0.2, 0]]))
    alpha = np.exp(-0.05 * 0.3 - 4.975 * 0.3**2)
    noised = alpha**2 * COVARIANCES[0] + (1 - alpha**2) * np.eye(2)
    due = MEANS[0] + alpha * (POINTS - alpha * MEANS[0]) @ np.linalg.solve(noised, COVARIANCES[0])
    assert_allclose(mixture.predict_x0(LINEAR, POINTS, 0.3), due, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "leaves",
    [
        {"weights": [-0.1, 1.1]},
        {"weights": [-0.3, -0.7]},
        {"weights": [0, 0]},
        {"covariances": [np.eye(2), [[0.1, 0.11], [0.11, 0.1]]]},
    ],
)
def test_leaves_that_make_no_density_give_nan(leaves, key):
    mixture = changed(**leaves)
    for result in (
        mixture.log_prob(POINTS),
        mixture.score(POINTS),
        mixture.sample(key, 20),
        mixture.predict_x0(LINEAR, POINTS, 0.3),
        mixture.noised(LINEAR, 0.3).log_prob(POINTS),
    ):
        assert np.isnan(result).all()


def test_leaves_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="must have shapes"):
        changed(weights=[1]).log_prob(POINTS)


def test_a_gaussian_s_leaves(key):
    assert np.isnan(vp.Gaussian(np.zeros(()), -np.ones(())).score(1.0))
    assert len(set(vp.Gaussian(np.zeros(()), np.ones(3)).sample(key).tolist())) == 3
