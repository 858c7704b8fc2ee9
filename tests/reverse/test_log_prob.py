"""`reverse.log_prob`, against SciPy's densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp

LINEAR = vp.Linear()
WEIGHTS, MEANS = [0.3, 0.7], np.array([[-1.5, 0.3], [1.0, 0.0]])
COVARIANCES = np.array([[[0.1, 0.05], [0.05, 0.2]], [[0.2, -0.15], [-0.15, 0.2]]])
DATA = vp.Mixture(WEIGHTS, MEANS, COVARIANCES)
X = np.float32([[-1.5, 0.5], [0.0, 0.0], [1.2, -0.4], [3.0, 1.0]])


def density(x, sigma=0.0):
    laws = map(stats.multivariate_normal, MEANS, COVARIANCES + sigma**2 * np.eye(2))
    return np.log(np.dot(WEIGHTS, [law.pdf(x) for law in laws]))


def run(schedule, x, data=DATA, **options):
    def score(x, t):
        return data.predict_score(schedule, x, t)

    prior = data.noised(schedule, schedule.t_max).log_prob
    return vp.reverse.log_prob(schedule, score, x, prior=prior, **options)


@pytest.mark.parametrize(
    ("schedule", "first_sigma"),
    [(vp.Discrete([0.01, 0.5, 0.99999, 1.0]), 0), (vp.RectifiedFlow(), 0), (vp.VE(0.1), 0.1)],
    ids=["a table that ends with no signal", "rectified flow", "VE"],
)
def test_it_is_the_density_at_time_zero(schedule, first_sigma):
    assert_allclose(run(schedule, X), density(X, first_sigma), atol=1e-3)


def test_steps_that_are_too_long_are_refused():
    narrow = vp.Mixture(WEIGHTS, MEANS, 1e-3 * COVARIANCES)
    with pytest.raises(ValueError, match=r"too long for x\[.*more steps"):
        run(vp.RectifiedFlow(), np.linspace(*MEANS, 4, dtype=np.float32), narrow, steps=100)


def test_a_jump_to_no_signal_is_refused():
    with pytest.raises(ValueError, match="α drops to 0"):
        run(vp.Discrete([0.01, 0.5, 0.9, 1.0]), X)


def test_hutchinsons_estimate_is_unbiased(key):
    draws = np.asarray(run(LINEAR, np.tile(X[2], (400, 1)), key=key))
    assert draws.std() > 0.1
    assert abs(draws.mean() - density(X[2])) < 6 * draws.std() / 20


def test_the_default_prior_under_jit_vmap_and_grad():
    # The score -x/(v + t²) is that of N(0, v), and by σ = 80 that is all but N(0, σ²).
    def total(variance, x):
        return vp.reverse.log_prob(vp.EDM(), lambda x, t: -x / (variance + t**2), x).sum()

    x, variances = np.float32([[[0.3, -1.0], [0.2, 0.5]]]), jnp.array([0.25, 2.0])
    both = jax.jit(jax.vmap(jax.value_and_grad(total), (0, None)))
    values, slopes = both(variances, x)
    v = np.asarray(variances)
    assert_allclose(values, [stats.norm.logpdf(x, 0, each**0.5).sum() for each in v], atol=2e-3)
    assert_allclose(slopes, np.sum(x**2) / (2 * v**2) - x.size / (2 * v), atol=2e-3)


@pytest.mark.parametrize(
    ("schedule", "options", "words"),
    [
        (LINEAR, {"prior": lambda x: -(x**2) / 2}, "one number"),
        (LINEAR, {"prior": DATA}, "must be a function"),
        (LINEAR, {"steps": [0.1, 0.5, 1.0]}, "Extend them to t = 0"),
        (vp.Unscaled(vp.Cosine()), {}, "σ is infinite"),
    ],
)
def test_bad_input_is_refused(schedule, options, words):
    with pytest.raises(ValueError, match=words):
        vp.reverse.log_prob(schedule, lambda x, t: -x, X, **options)
