"""The named schedules, against their definitions in mpmath."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled

LINEAR = vp.Linear()
TIMES = [1e-8, 1e-7, 1e-5, 1e-3, 0.01, 0.1, 0.37, 0.5, 0.51, 0.9, 0.999, 0.9995]
# Rounding shows in float32, so there the code is compiled as it is for users.
PRECISIONS = [pytest.param("f4", marks=pytest.mark.fully_compiled), "f8"]


@pytest.mark.parametrize("name", oracles.GAMMAS)
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_variance_preserving_schedules_match_mpmath(name, dtype):
    tolerance = 1e-12 if dtype == "f8" else 3e-6 if name == "Linear" else 2e-5
    times, short = np.array(TIMES, dtype), np.array([0.7, 0.70001], dtype)
    expected = [oracles.closed_form(name, t) for t in times]

    @jax.jit
    def found(schedule, t, short):
        values = {quantity: getattr(schedule, quantity)(t) for quantity in expected[0]}
        return values, schedule.gamma_between(*short), schedule.velocity_weights(t)

    with jax.enable_x64(dtype == "f8"):
        values, rise, velocity = jax.device_get(found(getattr(vp, name)(), times, short))
    for quantity, value in values.items():
        assert value.dtype == dtype
        floor = tolerance / 10 * (quantity == "log_snr")
        assert_allclose(value, [e[quantity] for e in expected], tolerance, floor, err_msg=quantity)
    early, late = (oracles.GAMMAS[name](mp.mpf(float(t))) for t in short)
    assert_allclose(rise, float(late - early), 3e-6)
    assert_allclose(velocity, [-np.sqrt(values["variance"]), values["alpha"]], tolerance)


@pytest.mark.parametrize("name", oracles.GAMMAS)
def test_gradients_are_finite_from_zero_on(name):
    def total(schedule, t):
        law = vp.marginal(schedule, 1.0, t)
        return jnp.sum(law.mean + law.std + schedule.beta(t)), law.variance[0]

    @jax.jit
    def found(schedule, t):
        slope = jax.grad(lambda t: schedule.gamma(t).sum())(t)
        return *jax.grad(total, (0, 1), has_aux=True)(schedule, t), 2 * slope / schedule.beta(t)

    gradients, first_variance, ratio = found(getattr(vp, name)(), np.float32([0, *TIMES]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert first_variance == 0
    assert_allclose(np.array(ratio)[:-2], 1, 1e-5)


def test_other_parameters():
    assert_allclose(vp.Linear(1, 5, t_max=2).gamma(1.0), 1, 1e-6)
    sigmoid = stats.logistic.cdf(np.array([-1, 0.5, 2]) / 0.7)
    expected = (sigmoid[2] - sigmoid[1]) / (sigmoid[2] - sigmoid[0])
    assert_allclose(vp.Sigmoid(-1, 2, 0.7).alpha_bar(0.5), expected, 1e-6)


@pytest.mark.parametrize("schedule", [vp.Cosine(), vp.Sigmoid(), vp.Discrete([0.1, 0.5, 1.0])])
def test_no_signal_is_left_at_an_infinite_beta(schedule):
    @jax.jit
    def found(schedule):
        law, bridge = vp.marginal(schedule, 3.0, 1.0), vp.bridge(schedule, 3.0, 1.0, 0.5, 1.0)
        unmoved = vp.transition(schedule, 3.0, 1.0, 1.0).mean
        ratio = bridge.variance / schedule.variance(0.5)
        return law.mean, law.variance, schedule.beta(1.0), unmoved, ratio

    assert_allclose(found(schedule), [0, 1, np.inf, 3, 1], 1e-7)


def test_gradients_at_an_infinite_beta():
    in_s, in_t = jax.grad(lambda s, t: vp.Cosine(s).alpha(t), (0, 1))(0.01, 1.0)
    assert in_s == 0 and np.isnan(in_t)


def linear_alpha(t):
    return mp.exp(-oracles.GAMMAS["Linear"](t))


# Each schedule, with its α and σ in mpmath.
PROCESSES = {
    "SubVP": (lambda: vp.SubVP(LINEAR), linear_alpha, lambda t: 1 - linear_alpha(t) ** 2),
    "VE": (vp.VE, lambda t: mp.mpf(1), lambda t: mp.mpf(5000) ** t / 100),
    "EDM": (vp.EDM, lambda t: mp.mpf(1), lambda t: t),
    "RectifiedFlow": (vp.RectifiedFlow, lambda t: 1 - t, lambda t: t),
    "Unscaled": (
        lambda: vp.Unscaled(LINEAR),
        lambda t: mp.mpf(1),
        lambda t: mp.sqrt(linear_alpha(t) ** -2 - 1),
    ),
    "Unscaled flow": (
        lambda: vp.Unscaled(vp.RectifiedFlow()),
        lambda t: mp.mpf(1),
        lambda t: t / (1 - t),
    ),
    "FromAlphaSigma": (
        lambda: vp.FromAlphaSigma(lambda t: 1 + t - 1.5 * t**2, lambda t: 2 * jnp.sqrt(t + t**2)),
        lambda t: 1 + t - 1.5 * t**2,
        lambda t: 2 * mp.sqrt(t + t**2),
    ),
}


def rates(name, t):
    _, alpha, sigma = PROCESSES[name]
    beta = -2 * mp.diff(alpha, t) / alpha(t)
    return beta, mp.re(mp.diff(lambda u: sigma(u) ** 2, t)) + beta * sigma(t) ** 2


@compiled
def everything(schedule, s, t):
    step = schedule.map_between(s, t)
    own = (f(t) for f in (schedule.alpha, schedule.sigma, schedule.beta, schedule.diffusion))
    return *own, schedule.log_snr(t), step.factor, step.variance, *schedule.velocity_weights(t)


@pytest.mark.parametrize("name", PROCESSES)
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_other_processes_match_mpmath(name, dtype):
    build, alpha, sigma = PROCESSES[name]
    schedule = build()
    later = (np.array([1e-7, 1e-4, 0.01, 0.4, 0.40001, 0.9, 0.9995]) * schedule.t_max).astype(dtype)
    earlier = np.append(later[:1] / 2, later[:-1])

    def expected(s, t):
        s, t = mp.mpf(float(s)), mp.mpf(float(t))
        factor, (beta, g_squared) = alpha(t) / alpha(s), rates(name, t)
        added = sigma(t) ** 2 - (factor * sigma(s)) ** 2
        velocity = mp.diff(alpha, t), mp.diff(sigma, t)
        if name == "Unscaled":
            velocity = -sigma(t) * linear_alpha(t), linear_alpha(t)
        log_snr = 2 * mp.log(alpha(t) / sigma(t))
        return alpha(t), sigma(t), beta, mp.sqrt(g_squared), log_snr, factor, added, *velocity

    with jax.enable_x64(dtype == "f8"):
        values = np.array(everything(schedule, earlier, later))
    assert values.dtype == dtype and not schedule.preserves_variance
    tolerance = 1e-12 if dtype == "f8" else 2e-5
    rows = list(map(expected, earlier, later, strict=True))
    assert_allclose(values.T, np.array(rows, float), tolerance, 1e-30)


def test_the_very_ends():
    step = vp.transition(vp.RectifiedFlow(), 1.0, [0.25, 0.5, 1], [0.5, 1, 1])
    assert_allclose([step.mean, step.variance], [[2 / 3, 0, 1], [2 / 9, 1, 0]], 1e-6)
    law = vp.bridge(vp.Unscaled(vp.RectifiedFlow()), 2.0, 7.0, 0.75, 1.0)
    assert_allclose([law.mean, law.variance], [2, 9], 1e-5)
    assert_allclose(vp.Unscaled(vp.Linear(0.1, 200)).sigma(1.0), np.exp(50.025), 2e-5)


def test_a_solver_steps_the_process_s_own_sde(key):
    name, schedule = "VE", vp.VE()
    grid = np.array([0, 0.01, 0.05, 0.2, 0.3, 0.55, 0.8])
    mean, variance = 1, 0.01**2
    for t0, t1 in zip(grid[:-1], grid[1:], strict=True):
        (b0, g0), (b1, g1), h = rates(name, mp.mpf(t0)), rates(name, mp.mpf(t1)), t1 - t0
        factor = 1 - h * (b0 + b1 * (1 - h * b0 / 2)) / 4
        noise = (mp.sqrt(abs(g0)) * (1 - h * b1 / 2) + mp.sqrt(g1)) / 2
        mean, variance = factor * mean, factor**2 * variance + noise**2 * h
    problem, options = (schedule, 1.0, grid[-1:]), {"steps": grid, "solver": diffrax.Heun()}
    law = vp.scheme_marginal(*problem, **options)
    assert_allclose([law.mean[0], law.variance[0]], [float(mean), float(variance)], 1e-5)
    paths = vp.simulate(*problem, key=key, paths=2, **options)
    path = vp.solve_path(*problem, key=jax.random.split(key)[1], **options)
    assert_allclose(paths[1], path, atol=1e-5 * (1 + float(variance) ** 0.5))


@pytest.mark.parametrize("name", ["VE", "RectifiedFlow"])
def test_verdicts_and_studies_take_other_processes(name, key):
    build, alpha, sigma = PROCESSES[name]
    schedule = build()
    vp.verify.moments(schedule, key=key).assert_passed()
    end = 0.8 * float(schedule.t_max)
    law = vp.scheme_marginal(schedule, 1.0, [end], steps=3, solver=vp.Exact())
    assert_allclose([law.mean[0], law.std[0]], [float(alpha(end)), float(sigma(end))], 1e-5)

    squared, survival = mp.mpf(0), mp.mpf(1)
    for t0, t1 in [(end / 2, end), (0, end / 2)]:
        beta, g_squared = rates(name, mp.mpf(t0))

        def gap(s, weight=survival * mp.sqrt(abs(g_squared))):  # noqa: B008
            return (alpha(end) / alpha(s) * mp.sqrt(rates(name, s)[1]) - weight) ** 2

        with mp.workdps(15):
            squared += mp.quad(gap, [t0 + 1e-12, t1])
        survival *= 1 - beta * end / 4
    squared += (survival - alpha(end)) ** 2 * (1 + sigma(0) ** 2)
    study = vp.convergence.exact(schedule, diffrax.Euler(), [2, 3], t=end)
    assert_allclose(study.strong_error[0], float(mp.sqrt(abs(squared))), 1e-7)


def test_reverse_time_takes_another_process():
    schedule, data = vp.RectifiedFlow(), vp.Mixture([1], [[2, 0]], [0.25 * np.eye(2)])
    x, mean = np.array([[0.5, -1.0]]), np.array([2, 0])
    # The flow keeps a Gaussian's z-scores. At t = 0.6 its variance is 0.4²/4 + 0.6² = 0.4.
    ends = mean + (x - 0.4 * mean) / np.sqrt(0.4) / 2
    assert_allclose(vp.reverse.exact_flow(schedule, data, x, 0.6, 0.0), ends, 1e-7)
    score = functools.partial(data.predict_score, schedule)
    assert_allclose(vp.reverse.flow(schedule, score, x, 0.6, 0.0, steps=200), ends, atol=2e-3)


def test_new_values_do_not_compile_and_have_gradients(compilations):
    slope = jax.grad(lambda sigma_max: vp.VE(0.01, sigma_max).sigma(0.5))
    assert_allclose(slope(25.0), 0.01, 1e-5)
    count = len(compilations)
    assert_allclose(slope(4.0), 0.025, 1e-5)
    assert len(compilations) == count


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.Linear(-0.1, 20), "negative"),
        (lambda: vp.Linear(0.1, -20), "negative"),
        (lambda: vp.Linear(0.1, np.nan), "finite"),
        (lambda: vp.Linear(t_max=0), "t_max"),
        (lambda: vp.Linear([0.1, 0.2]), "one number"),
        (lambda: vp.ScaledLinear(1, -1), "negative"),
        (lambda: vp.ScaledLinear(-1, 1), "negative"),
        (lambda: vp.Cosine(-0.1), "negative"),
        (lambda: vp.Sigmoid(3, 3), "below end"),
        (lambda: vp.Sigmoid(tau=0), "tau must be positive"),
        (lambda: vp.VE(1, 0.5), "log-SNR would rise"),
        (lambda: vp.VE(0), "positive"),
        (lambda: vp.EDM(0), "positive"),
        (lambda: vp.SubVP(vp.VE()), "variance-preserving.*VE"),
        (lambda: vp.Unscaled(np.sqrt), "Expected a Schedule"),
        (lambda: vp.scheme_marginal(vp.RectifiedFlow(), 1.0, [1.0]), r"β\(t\) is infinite.*Exact"),
        (
            lambda: vp.scheme_marginal(vp.Unscaled(vp.Cosine()), 1.0, [1.0], solver=vp.Exact()),
            r"g\(t\) is infinite.* earlier\.$",
        ),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
