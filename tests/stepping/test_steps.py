"""Steps that blow up, and derivatives where β jumps or vanishes."""

import re
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS

import vpsde_jax as vp

CAPPED = vp.from_diffusers({"_class_name": "DDPMScheduler", "beta_schedule": "squaredcos_cap_v2"})
DDPM, ALPHA_BAR = vp.Discrete(DDPM_BETAS), np.cumprod(1 - DDPM_BETAS)


@pytest.mark.parametrize("schedule", [CAPPED, vp.Linear(0.1, 10_000), vp.Linear(0.1, 3000)])
def test_steps_that_blow_up_are_refused_with_steps_that_do_not(schedule, key):
    for run in (
        vp.solve_path,
        partial(vp.estimate_moments, paths=2),
        partial(vp.simulate, paths=2),
    ):
        with pytest.raises(ValueError, match=r"Euler is unstable.*Exact\(\)") as refusal:
            run(schedule, 1.0, [1.0], key=key, steps=1000)
    steps = int(re.search(r"Use (\d+) steps", str(refusal.value))[1])
    assert abs(vp.simulate(schedule, 1.0, [1.0], key=key, paths=4000, steps=steps).std() - 1) < 0.1


def test_laws_and_verdicts_still_show_an_instability(key):
    assert_allclose(vp.scheme_marginal(CAPPED, 1.0, [1.0], steps=1000).std, 3.99, 0.01)
    assert vp.verify.moments(CAPPED, 1.0, [1.0], key=key).cause == "bias"
    traced = jax.jit(partial(vp.simulate, ts=[1.0], key=key, paths=2, steps=1000))
    assert np.isnan(traced(CAPPED, 1.0)).all()
    assert np.isfinite(vp.simulate(vp.Linear(), 1.0, [1.0], key=key, paths=2, steps=4)).all()


def test_a_reverse_run_is_refused_only_if_it_blows_up(key, rng):
    run = partial(vp.reverse.sample, score=lambda x, t: -x, x=rng.normal(size=4000), key=key)
    with pytest.raises(ValueError, match="unstable.*more steps"):
        run(vp.Linear(0.1, 4500), t_start=1.0, t_end=0.9, steps=100)
    assert abs(run(CAPPED, t_start=1.0, t_end=0.0).std() - 1) < 0.1
    with pytest.raises(ValueError, match="end at 0.5"):
        run(vp.Linear(), t_start=1.0, t_end=0.0, steps=[1, 0.7, 0.5])


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.Heun()])
def test_a_surge_in_the_noise_is_refused(solver, key):
    with pytest.raises(ValueError, match="g²/σ² reaches"):
        vp.simulate(vp.Unscaled(vp.Cosine()), 1.0, [0.99999], key=key, paths=2, solver=solver)


def test_implicit_steps_are_stable():
    solver = diffrax.ImplicitEuler(root_finder=diffrax.VeryChord(1e-9, 1e-9))
    study = vp.convergence.exact(vp.Linear(), solver, [2, 4, 8])
    assert not study.unstable.any()
    assert study.strong.status == "not yet asymptotic"


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.Heun(), vp.Exact()])
def test_the_slope_in_time_on_a_table(solver):
    def variance(t):
        return vp.scheme_marginal(DDPM, 1.0, t[None], solver=solver).variance[0]

    # The second time puts every other node on a jump.
    for t, k in [(0.3137, 313), (0.5, 499)]:
        alpha_bar = ALPHA_BAR[k - 1] * (1 - DDPM_BETAS[k]) ** (1000 * t - k)
        expected = -1000 * np.log1p(-DDPM_BETAS[k]) * alpha_bar
        assert_allclose(jax.grad(variance)(jnp.array(t)), expected, 0.02)


def test_the_slope_in_time_of_paths_on_a_table(key):
    def variance(t):
        return vp.simulate(DDPM, 1.0, t[None], key=key, paths=200_000, steps=300).var()

    assert_allclose(jax.grad(variance)(jnp.array(0.3137)), 2.31, 0.02)


def test_jumps_in_a_function_count_in_its_slopes():
    def variance(at, t):
        schedule = vp.FromAlphaBar(lambda t: jnp.exp(-jnp.maximum(t, 5 * t - 4 * at)))
        return vp.scheme_marginal(schedule, 1.0, t[None]).variance[0]

    slopes = jax.grad(variance, (0, 1))(jnp.array(0.3), jnp.array(0.47))
    assert_allclose(slopes, np.array([-4, 5]) * np.exp(1.2 - 5 * 0.47), 0.02)


def test_the_slope_at_a_beta_min_of_zero(key, x64):
    def by_hand(low):
        variance = 0
        for rate in (low + (20 - low) * np.arange(4) / 40) / 40:
            variance = (1 - rate / 2) ** 2 * variance + rate
        return variance

    def law(low):
        return vp.scheme_marginal(vp.Linear(low, 20), 1.0, [0.1], steps=4).variance[0]

    def paths(low, run):
        run = partial(run, vp.Linear(low, 20), 1.0, [0.1], steps=4)
        return jax.vmap(lambda key: run(key=key))(jax.random.split(key, 200_000)).var()

    expected = (by_hand(1e-8) - by_hand(0)) / 1e-8
    assert_allclose(jax.grad(law)(0.0), expected, 1e-6)
    for run in (partial(vp.simulate, paths=1), vp.solve_path):
        assert_allclose(jax.grad(paths)(0.0, run), expected, 0.04)
    assert not np.isfinite(jax.grad(lambda low: vp.ScaledLinear(low).variance(0.5))(0.0))


def test_a_save_at_zero_or_at_a_repeated_time_has_its_own_slope():
    ts = np.array([0, 0.33, 0.33, 0.5])
    means = jax.jacfwd(lambda ts: vp.scheme_marginal(vp.Linear(), 1.0, ts, solver=vp.Exact()).mean)
    expected = -oracles.beta(ts) / 2 * np.exp(-oracles.gamma(ts))
    assert_allclose(means(ts), np.diag(expected), atol=2e-5)
