"""`convergence.sampler`."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written_samplers import TABLE, ancestral, ddim, dpm_solver, edm, euler, linear_rates

import vpsde_jax as vp

LINEAR, STEPS = vp.Linear(), [8, 16, 32, 64]
GAUSSIAN = vp.Mixture([1], [[2]], [[[0.25]]])


@pytest.mark.parametrize(
    ("order", "options", "end"),
    [
        (1, {"denoises": True}, 0),
        (1, {"end": 0.02}, 0.02),
        (2, {}, 1e-3),
        (3, {"end": 0.02}, 0.02),
        (3, {"denoises": True}, 0),
    ],
)
def test_dpm_solvers_have_their_orders_wherever_they_end(order, options, end, key):
    study = vp.convergence.sampler(dpm_solver(order, **options), LINEAR, STEPS, key=key, paths=128)
    assert abs(study.strong_order - order) < 0.2, study
    assert study.evaluations.tolist() == [order * count + (end == 0) for count in STEPS]
    assert_allclose(study.t, end, 1e-3)
    assert ("more steps do not remove" in str(study)) == (end == 0 and order > 1)


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_a_sampler_may_use_other_arrays(library):
    convert = jnp.asarray if library == "jax" else pytest.importorskip("torch").as_tensor

    class Network:
        def __init__(self, model):
            self.noise = lambda x, t: convert(model.noise(x, t))

    def sample(model, x, steps):
        return dpm_solver(3)(Network(model), convert(x), steps)

    assert abs(vp.convergence.sampler(sample, LINEAR, [5, 10], paths=64).strong_order - 3) < 0.2


def test_a_compiled_sampler_is_compiled_once_for_all_counts():
    solves = []

    def sample(model, x, steps):
        return vp.reverse.flow(LINEAR, model.score, x, 1.0, 0.0, steps=steps)

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "_solve" in fun_name:
            solves.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        study = vp.convergence.sampler(sample, LINEAR, [32, 64, 128], paths=64)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert study.evaluations.tolist() == [64, 128, 256]
    assert abs(study.strong_order - 2) < 0.2
    # One for each shape of x.
    assert 1 <= len(solves) <= 2


def test_the_errors_are_those_of_the_verdict(key):
    study = vp.convergence.sampler(ddim(), TABLE, [10, 20], key=key)
    rows = vp.verify.sampler(ddim(), TABLE, steps=[10, 20], key=key).rows
    assert study.strong_error.tolist() == [row["mean_error"] for row in rows]
    assert f"on {TABLE} at t = 0:" in str(study)


def test_known_errors_come_back_in_units_of_sigma():
    def flow(x):
        alpha = np.exp(-5.025)
        return 2 + 0.5 * (x.astype(float) - 2 * alpha) / np.sqrt(1 - 0.75 * alpha**2)

    def stretched(model, x, steps):
        exact = flow(x)
        return exact + (exact - exact.mean()) / steps

    def shifted(model, x, steps):
        return flow(x) - 1 / steps**2

    steps = np.array([10, 20, 40])
    study = vp.convergence.sampler(shifted, LINEAR, steps, mixture=GAUSSIAN)
    assert_allclose([study.strong_error, study.mean_error], [2 / steps**2] * 2, 1e-4)
    study = vp.convergence.sampler(stretched, LINEAR, steps, mixture=GAUSSIAN)
    # The 512 starts have a variance of their own.
    assert_allclose(study.variance_error, (1 + 1 / steps) ** 2 - 1, 0.3)


def test_a_stochastic_samplers_intervals_hold_its_true_errors(key):
    def law_errors(steps):
        mean, variance = 2 * np.exp(-5.025), 1 - 0.75 * np.exp(-10.05)
        for t in np.linspace(1, 0, steps + 1)[:-1]:
            h, alpha = linear_rates(t)[0] / steps, np.exp(-0.05 * t - 4.975 * t**2)
            pull = h / (1 - 0.75 * alpha**2)
            factor = 1 + h / 2 - pull
            mean, variance = factor * mean + pull * 2 * alpha, factor**2 * variance + h
        return abs(mean - 2) / 0.5, variance / 0.25 - 1

    study = vp.convergence.sampler(euler(end=0), LINEAR, [8, 16], mixture=GAUSSIAN, key=key)
    expected = np.transpose([law_errors(8), law_errors(16)])
    for name, true in zip(("mean_error", "variance_error"), expected, strict=True):
        low, high = study.intervals[name].T
        # Twice the interval's reach is never exceeded by chance.
        assert (np.abs(getattr(study, name) - true) < high - low).all()
        assert (high - low < 0.15).all()
    assert study.strong.status == "not measured"
    json.dumps(study.to_dict(), allow_nan=False)


def test_a_sampler_that_fails_on_a_point_is_still_studied():
    def sample(model, x, steps):
        assert len(model.mixture.weights) > 1
        return ddim()(model, x, steps)

    study = vp.convergence.sampler(sample, TABLE, [50, 100, 200])
    assert abs(study.strong_order - 1) < 0.1


def test_a_sampler_with_the_wrong_limit_has_no_order():
    study = vp.convergence.sampler(euler(score=0.55, noise=0), LINEAR, STEPS)
    assert study.strong.status == "not yet asymptotic"


@pytest.mark.parametrize(
    ("sample", "steps", "words"),
    [
        (ddim(), 20, "two step counts"),
        (lambda model, x, _: ddim()(model, x, 10), STEPS, "whatever `steps` is"),
        (ddim("time for index"), STEPS, "takes indices"),
        (ddim("k + 1"), STEPS, "outside its range"),
    ],
)
def test_what_cannot_be_studied_is_refused(sample, steps, words):
    with pytest.raises(ValueError, match=words):
        vp.convergence.sampler(sample, TABLE, steps)


def test_a_mode_with_the_wrong_share_is_seen(key):
    def swapped(model, x, steps):
        ends = euler(end=0)(model, x, steps)
        return np.where(np.arange(len(x))[:, None] % 10 < 4, np.abs(ends), ends)

    data = vp.Mixture([0.7, 0.3], [[-2], [2]], [[[0.04]]] * 2)
    study = vp.convergence.sampler(swapped, LINEAR, [50, 100], mixture=data, key=key, paths=8192)
    assert_allclose(study.weight_error, 0.4 * 0.7, atol=0.04)
    assert study.rows()[0]["weight_error_low"] > 0.2


def test_a_general_solver_is_measured_at_the_end_of_its_grid():
    def midpoint(model, x, times):
        def slope(x, t):
            return -linear_rates(t)[0] / 2 * (x + model.score(x, t))

        for now, then in zip(times[:0:-1], times[-2::-1], strict=True):
            x = x + (then - now) * slope(x + (then - now) / 2 * slope(x, now), (now + then) / 2)
        return x

    grids = [np.linspace(0.02**0.5, 1, steps + 1) ** 2 for steps in (128, 256)]
    study = vp.convergence.sampler(midpoint, LINEAR, grids, paths=64)
    assert_allclose(study.t, 0.02)
    assert study.strong_error[-1] < 1e-3


def test_a_floor_under_the_errors_is_stated():
    study = vp.convergence.sampler(edm(low=0.008), vp.EDM(), [128, 256, 512], paths=128)
    assert abs(study.strong_order - 2) < 0.2
    # The last step shrinks a mode of std 0.2 by (0.008/0.2)²/2.
    assert_allclose(float(re.search(r"error of (\S+)σ that more", str(study))[1]), 8e-4, 0.3)


@pytest.mark.parametrize(
    ("sample", "schedule", "order"),
    [(ancestral(), vp.EDM(), 1), (euler(), LINEAR, 1), (ancestral(two_step=True), vp.EDM(), 2)],
    ids=["ancestral", "Euler-Maruyama", "two-step"],
)
def test_a_weak_order_comes_from_the_table(sample, schedule, order, key):
    study = vp.convergence.sampler(sample, schedule, [8, 16], key=key, paths=256)
    assert abs(study.weak_order - order) < 0.25, study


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
