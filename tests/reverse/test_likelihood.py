"""`reverse.log_prob`, against SciPy's densities."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import vpsde_jax as vp

LINEAR, FLOW = vp.Linear(), vp.RectifiedFlow()
WEIGHTS, MEANS = [0.3, 0.7], np.array([[-1.5, 0.3], [1.0, 0.0]])
COVARIANCES = np.array([[[0.1, 0.05], [0.05, 0.2]], [[0.2, -0.15], [-0.15, 0.2]]])
DATA = vp.Mixture(WEIGHTS, MEANS, COVARIANCES)
X = np.float32([[-1.5, 0.5], [0.0, 0.0], [1.2, -0.4], [3.0, 1.0]])


def density(x, sigma=0.0, scale=1.0):
    laws = map(
        stats.multivariate_normal, MEANS, scale**2 * COVARIANCES + sigma**2 * np.eye(2), strict=True
    )
    return special.logsumexp(np.log(WEIGHTS) + np.transpose([law.logpdf(x) for law in laws]), -1)


def run(schedule, x, scale=1.0, **options):
    data = vp.Mixture(WEIGHTS, MEANS, scale**2 * COVARIANCES)

    def score(x, t):
        return data.predict_score(schedule, x, t)

    prior = data.noised(schedule, schedule.t_max).log_prob
    return np.asarray(vp.reverse.log_prob(schedule, score, np.float32(x), prior=prior, **options))


@pytest.mark.parametrize(
    ("schedule", "first_sigma"),
    [(vp.Discrete([0.01, 0.5, 0.99999, 1.0]), 0), (vp.VE(1.0), 1.0)],
    ids=["a table that ends with no signal", "noise at time zero"],
)
def test_it_is_the_density_at_time_zero(schedule, first_sigma):
    assert_allclose(run(schedule, X), density(X, first_sigma), atol=1e-3)


def near_the_modes(scale):
    return np.float32(
        MEANS[[0, 1, 1, 0]] + scale * np.array([[0, 0], [1, -1], [0.2, 0], [-0.5, 0.1]])
    )


def test_narrow_modes_are_right_or_refused():
    schedule = vp.Discrete([0.01, 0.5, 0.99999, 1.0])
    for scale, x in [(0.3, np.linspace(*MEANS, 4)), (0.005, near_the_modes(0.005))]:
        assert_allclose(run(schedule, x, scale), density(x, scale=scale), atol=0.01)
    with pytest.raises(ValueError, match="too narrow for float32"):
        run(schedule, near_the_modes(3e-5), 3e-5)


def test_a_hundred_steps_are_right_or_refused():
    assert_allclose(run(FLOW, X, steps=100), density(X), atol=1e-3)
    with pytest.raises(ValueError, match=r"too long for x\[[12]\].*more steps"):
        run(FLOW, np.linspace(*MEANS, 4), 0.03, steps=100)


def test_a_short_grid_is_taken_as_it_is_whatever_its_error():
    times = []

    def score(x, t):
        jax.debug.callback(times.append, t)
        return -x / (0.01**2 + t**2)

    vp.reverse.log_prob(vp.EDM(), score, np.full((1, 1), 0.01), steps=[80, 2, 2, 0.5, 0])
    jax.effects_barrier()
    assert 18 <= len(times) <= 21  # Six for each step, and a few at the start.
    for node in (0.5, 2, 80):
        assert np.isclose(times, node, 1e-4).any()


def test_a_jump_to_no_signal_is_refused():
    with pytest.raises(ValueError, match="α drops to 0"):
        run(vp.Discrete([0.01, 0.5, 0.9, 1.0]), X)


def test_hutchinsons_estimate_is_unbiased(key):
    draws = run(LINEAR, np.tile(X[2], (400, 1)), key=key)
    assert draws.std() > 0.1
    assert abs(draws.mean() - density(X[2])) < 6 * draws.std() / 20


def test_the_default_prior_has_the_last_sigma_alone():
    # Under the score of N(0, 1), a variance-preserving flow stands still.
    short, sigma = vp.Linear(1.0, 1.0), (1 - np.exp(-1)) ** 0.5
    found = vp.reverse.log_prob(short, lambda x, t: -x, X)
    assert_allclose(found, stats.norm.logpdf(X, 0, sigma).sum(axis=1), atol=1e-4)


def test_the_default_prior_under_jit_vmap_and_grad():
    # The score -x/(v + t²) is that of N(0, v), and by σ = 80 that is all but N(0, σ²).
    def total(variance, x):
        return vp.reverse.log_prob(vp.EDM(), lambda x, t: -x / (variance + t**2), x).sum()

    x, variances = np.float32([[[0.3, -1.0], [0.2, 0.5]]]), np.float32([0.25, 2.0])
    both = jax.jit(jax.vmap(jax.value_and_grad(total), (0, None)))
    values, slopes = both(variances, x)
    v = variances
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
