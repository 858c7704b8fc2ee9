"""Reverse time with no `steps` and no `solver`, against the exact answer for Gaussian data."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from written_samplers import dpm_solver, linear_rates

import vpsde_jax as vp

EDM, LINEAR = vp.EDM(), vp.Linear()


def table(name="EulerDiscreteScheduler", **fields):
    return vp.from_diffusers({"_class_name": name, "beta_schedule": "squaredcos_cap_v2"} | fields)


PAUSED = vp.Unscaled(table(rescale_betas_zero_snr=True))  # Its last β is 0.
LEAPING = vp.Discrete(np.r_[[1e-7] * 9, 0.9, np.linspace(1e-4, 0.02, 990)])
# Those of one class share a compilation.
PROCESSES = {
    "Linear": LINEAR,
    "steep": vp.Linear(0.1, 4500),
    "ScaledLinear": vp.ScaledLinear(),
    "EDM": EDM,
    "RectifiedFlow": vp.RectifiedFlow(),
    "cosine table": vp.Unscaled(table()),
    "paused table": PAUSED,
    "late table": vp.Unscaled(vp.Discrete(np.r_[np.zeros(10), np.linspace(1e-4, 0.02, 990)])),
    "leaping table": vp.Unscaled(LEAPING),
}
QUANTILES = stats.norm.ppf((np.arange(20_000, dtype=np.float32) + 0.5) / 20_000)[:, None]


def gaussian_score(x, t):
    return -x / (0.2**2 + t**2)


def score_of(schedule, std):
    return lambda x, t: -x / (schedule.alpha_bar(t) * std**2 + schedule.variance(t))


def spread(schedule, std, t):
    """The std of the noised data. The tests of schedules hold α and σ to mpmath."""
    return np.hypot(np.asarray(schedule.alpha(t)) * std, schedule.sigma(t))


def flow_and_sample(schedule, std, x, ts, key):
    problem = (schedule, score_of(schedule, std), x, schedule.t_max, 0.0)
    return vp.reverse.flow(*problem, ts=ts), vp.reverse.sample(*problem, ts=ts, key=key)


JITTED = jax.jit(flow_and_sample)


@settings(max_examples=10)
@given(
    st.sampled_from(list(PROCESSES)[:-1]),
    st.floats(-2.7, 1.7),
    st.floats(-5, 0),
    st.integers(0, 99),
)
@example("ScaledLinear", np.log10(0.02), -1, 0)
@example("Linear", -2, -1, 0)
@example("Linear", -3, -1, 0)
@example("cosine table", np.log10(0.5), -0.001, 0)
@example("paused table", np.log10(0.5), -0.001, 0)
@example("late table", -2.7, -1, 0)
@example("leaping table", -1, -1, 0)
def test_the_flow_and_the_samples_suit_any_data(name, log_std, log_time, seed):
    schedule, std = PROCESSES[name], np.float32(10**log_std)
    ts = np.float32([10**log_time * schedule.t_max, 0])
    x = np.float32(QUANTILES * spread(schedule, std, schedule.t_max))
    # One class is enough to show that a trace changes nothing.
    for run in [flow_and_sample, JITTED][: 1 + isinstance(schedule, vp.Linear)]:
        flowed, drawn = map(np.asarray, run(schedule, std, x, ts, jax.random.key(seed)))
        assert_allclose(flowed[..., 0], QUANTILES * spread(schedule, std, ts), 0.003, 1e-3 * std)
        # 3% is the bias of up to 1%, and 4 standard errors.
        assert_allclose(drawn[..., 0].std(axis=0), spread(schedule, std, ts), 0.03)


@pytest.mark.parametrize(
    "schedule", [vp.VE(), table("DDIMScheduler", rescale_betas_zero_snr=True)], ids=["VE", "β = 1"]
)
def test_the_flow_inverts_data_that_is_not_centred(schedule):
    def score(x, t):
        return score_of(schedule, 0.01)(x - 3 * schedule.alpha(t), t)

    units = np.float32([[-2], [0], [1]])
    x, noise = (3 * schedule.alpha(t) + spread(schedule, 0.01, t) * units for t in (0.0, 1.0))
    assert_allclose(vp.reverse.flow(schedule, score, x, 0, 1), noise, atol=0.01 * noise.max())
    assert_allclose(vp.reverse.flow(schedule, score, noise, 1, 0), x, atol=1e-4)


def test_the_flow_sorts_states_into_narrow_modes():
    data = vp.Mixture([0.3, 0.7], [[-1], [1]], [[[0.002**2]]] * 2)
    x = np.float32(QUANTILES[50::100])
    ends = vp.reverse.flow(LINEAR, partial(data.predict_score, LINEAR), x, 1.0, 0.0)
    assert_allclose(ends, vp.reverse.exact_flow(LINEAR, data, x, 1.0, 0.0), atol=0.02 * 0.002)


def test_a_data_point_and_a_score_that_divides_by_sigma(key):
    def score(x, t):
        return (3 * EDM.alpha(t) - x) / EDM.variance(t)

    x = np.float32([[-100], [50]])
    assert_allclose(vp.reverse.flow(EDM, score, x, 80, 0), 3, 1e-5)
    assert_allclose(vp.reverse.sample(EDM, score, x, 80, 0, key=key), 3, 1e-5)


def log_spread(std, beta_max, t):
    return jnp.log1p((std**2 - 1) * jnp.exp(-0.1 * t - (beta_max - 0.1) * t**2 / 2)) / 2


@pytest.mark.parametrize("noisy", [False, True], ids=["flow", "sample"])
def test_derivatives_in_the_data_the_schedule_and_the_times(noisy, key):
    def log_std(std, beta_max, start, end):
        schedule = vp.Linear(0.1, beta_max)
        x = np.float32(QUANTILES) * jnp.exp(log_spread(std, beta_max, start))
        run = partial(vp.reverse.sample, key=key) if noisy else vp.reverse.flow
        return jnp.log(run(schedule, score_of(schedule, std), x, start, end).std())

    def expected(std, beta_max, start, end):
        return log_spread(std, beta_max, end)

    cases = np.float32([[0.3, 20, 1, 0], [0.05, 10, 0.3, 0.1], [0.3, 5, 0.4, 0.4]]).T
    cases = cases[:, : 2 if noisy else 3]  # Only a flow may take no time.
    found, right = (jax.vmap(jax.grad(f, range(4)))(*cases) for f in (log_std, expected))
    assert_allclose(found, right, *((0.15, 0.08) if noisy else (0.005, 0.01)))


def test_a_state_at_rest_has_the_right_derivative():
    def flow(x):
        return vp.reverse.flow(EDM, gaussian_score, x, 80.0, 0.0)

    assert_allclose(jax.jvp(flow, (jnp.zeros((1, 1)),), (jnp.ones((1, 1)),))[1], 0.2 / 80, 0.002)


@pytest.mark.parametrize(
    ("schedule", "score", "words"),
    [
        (vp.Discrete([0.01, 0.5, 0.9, 1.0]), lambda x, t: -x, "α drops to 0"),
        (LEAPING, score_of(LEAPING, 0.002), "σ leaps"),
        (vp.Unscaled(vp.RectifiedFlow()), lambda x, t: -x, "σ is infinite at t = 1"),
        (LINEAR, lambda x, t: -x / (1 - jnp.exp(-t)), "use schedule.sigma"),
        (LINEAR, lambda x, t: 30 * jnp.sin(1e5 * (x + t)), "changes too fast"),
    ],
)
def test_what_cannot_be_followed_is_refused(schedule, score, words):
    with pytest.raises(ValueError, match=words):
        vp.reverse.flow(schedule, score, np.ones((1, 1)), 1.0, 0.0)


def test_more_karras_steps_help_across_a_pause_in_the_noise():
    def error(steps):
        grid, x = vp.time_grid(PAUSED, steps, "karras"), spread(PAUSED, 0.5, [[1.0]])
        return abs(vp.reverse.flow(PAUSED, score_of(PAUSED, 0.5), x, 1, 0, steps=grid)[0, 0] - 0.5)

    assert error(250) < error(60) / 3
    assert error(250) < 0.01


def test_a_solver_alone_takes_karras_steps_on_edm():
    run = partial(vp.reverse.flow, EDM, gaussian_score, solver=diffrax.Heun())
    assert_allclose(run([[80.0]], 80.0, 0.0), [[0.2]], 0.01)
    assert_allclose(run([[0.2]], 0.0, 80.0), [[80.0]], 0.01)


def test_a_controller_resolves_the_derivative_at_a_state_at_rest():
    controller = diffrax.PIDController(rtol=1e-6, atol=1e-6)

    def flow(x):
        return vp.reverse.flow(EDM, gaussian_score, x, 80.0, 0.0, stepsize_controller=controller)

    assert_allclose(jax.jvp(flow, (jnp.zeros((1, 1)),), (jnp.ones((1, 1)),))[1], 0.2 / 80, 0.01)


def test_a_likelihood_on_narrow_modes_is_right_or_refused_under_jit_too():
    def log_prob(x, std):
        data = vp.Mixture([0.3, 0.7], [[-1], [1]], jnp.full((2, 1, 1), std**2))
        prior = data.noised(LINEAR, 1.0).log_prob
        return vp.reverse.log_prob(LINEAR, partial(data.predict_score, LINEAR), x, prior=prior)

    for std, x in [(0.1, [0.615, 0.385, 0.0, -1.2]), (0.002, [1.0, 1.006, -0.99, -1.001])]:
        x = np.float32(x)[:, None]
        terms = np.log([0.3, 0.7]) + stats.norm.logpdf(x, [-1, 1], std)
        for run in (log_prob, jax.jit(log_prob)):
            assert_allclose(run(x, std), special.logsumexp(terms, axis=1), atol=0.01)
    with pytest.raises(ValueError, match="too narrow"):
        log_prob(np.full((4, 1), 1.00003), 1e-5)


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
