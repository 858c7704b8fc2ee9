"""Inputs on which reverse time gave a plausible wrong number, with default settings."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samplers import dpm_solver, linear_rates
from scipy import special

import vpsde_jax as vp

EDM, LINEAR = vp.EDM(), vp.Linear()


def gaussian_score(x, t):
    return -x / (0.2**2 + t**2)


def test_the_default_steps_suit_edm():
    assert_allclose(vp.reverse.flow(EDM, gaussian_score, [[80.0]], 80.0, 0.0), [[0.2]], 0.01)
    assert_allclose(vp.reverse.flow(EDM, gaussian_score, [[0.2]], 0.0, 80.0), [[80.0]], 0.01)


def test_a_controller_resolves_the_derivative_at_a_state_at_rest():
    controller = diffrax.PIDController(rtol=1e-6, atol=1e-6)

    def flow(x):
        return vp.reverse.flow(EDM, gaussian_score, x, 80.0, 0.0, stepsize_controller=controller)

    assert_allclose(jax.jvp(flow, (jnp.zeros((1, 1)),), (jnp.ones((1, 1)),))[1], 0.2 / 80, 0.01)


def test_a_likelihood_on_narrow_modes_is_right_or_refused():
    def log_prob(x, std):
        data = vp.Mixture([0.3, 0.7], [[-1], [1]], [[[std**2]]] * 2)
        prior = data.noised(LINEAR, 1.0).log_prob
        return vp.reverse.log_prob(
            LINEAR, lambda x, t: data.predict_score(LINEAR, x, t), [[x]], prior=prior
        )

    terms = np.log([0.3, 0.7]) - ((0.385 - np.array([-1, 1])) / 0.1) ** 2 / 2
    expected = special.logsumexp(terms) - np.log(0.1 * np.sqrt(2 * np.pi))
    assert_allclose(log_prob(0.385, 0.1), expected, atol=0.01)
    with pytest.raises(ValueError, match="too narrow"):
        log_prob(1.0003, 1e-4)


def test_a_general_solver_is_measured_where_it_stops():
    def heun(model, x, steps):
        def slope(x, t):
            return -linear_rates(t)[0] / 2 * (x + model.score(x, t))

        times = np.linspace(1, 0.02, steps + 1)
        for now, then in zip(times[:-1], times[1:], strict=True):
            first = slope(x, now)
            x = x + (then - now) * (first + slope(x + (then - now) * first, then)) / 2
        return x

    for t_end in (None, 0.02):
        study = vp.convergence.sampler(heun, LINEAR, [64, 128, 256], t_end=t_end)
        assert_allclose(study.t, 0.02, 1e-6)
        assert_allclose(study.strong_error[:-1] / study.strong_error[1:], 4, 0.15)


def test_minibatches_do_not_count_as_more_calls():
    def in_chunks(model, x, steps):
        return np.concatenate([dpm_solver(1)(model, chunk, steps) for chunk in np.split(x, 4)])

    assert vp.convergence.sampler(in_chunks, LINEAR, [8, 16]).evaluations.tolist() == [8, 16]
