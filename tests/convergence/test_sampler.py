"""Where `convergence.sampler` measures a sampler, and how it counts calls."""

import numpy as np
from numpy.testing import assert_allclose
from written_samplers import dpm_solver, linear_rates

import vpsde_jax as vp

LINEAR = vp.Linear()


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
