import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS

import vpsde_jax as vp

TIMES = [1e-8, 1e-7, 1e-5, 1e-3, 0.01, 0.1, 0.37, 0.5, 0.51, 0.9, 0.999, 0.9995]
FORMULAS = list(oracles.GAMMAS)


def cosine_alpha_bar(t):
    return (jnp.cos(jnp.pi / 2 * (t + 0.008) / 1.008) / np.cos(np.pi / 2 * 0.008 / 1.008)) ** 2


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.fully_compiled
def test_formulas_match_mpmath(name, dtype):
    tolerance = 1e-12 if dtype == "float64" else 3e-6 if name == "Linear" else 2e-5
    times = np.array(TIMES, dtype)
    expected = [oracles.closed_form(name, t) for t in times]
    with jax.enable_x64(dtype == "float64"):
        for quantity in expected[0]:
            values = getattr(getattr(vp, name)(), quantity)(times)
            assert values.dtype == dtype
            floor = tolerance / 10 * (quantity == "log_snr")
            assert_allclose(
                values, [e[quantity] for e in expected], tolerance, floor, err_msg=quantity
            )


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients_are_finite_from_zero_on(name):
    def total(schedule, t):
        law = vp.marginal(schedule, 1.0, t)
        return jnp.sum(law.mean + law.std + schedule.beta(t))

    schedule = getattr(vp, name)()
    gradients = jax.jit(jax.grad(total, (0, 1)))(schedule, jnp.array([0, *TIMES]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert schedule.variance(0.0) == 0
    for t in (0.0, 0.3):
        assert_allclose(2 * jax.grad(schedule.gamma)(t), schedule.beta(t), 1e-5)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.fully_compiled
def test_a_short_interval_keeps_its_digits(name):
    s, t = np.float32([0.7, 0.70001])
    expected = oracles.GAMMAS[name](mp.mpf(float(t))) - oracles.GAMMAS[name](mp.mpf(float(s)))
    assert_allclose(getattr(vp, name)().gamma_between(s, t), float(expected), 3e-6)


@pytest.mark.parametrize("schedule", [vp.Cosine(), vp.Sigmoid(), vp.Discrete([0.1, 0.5, 1.0])])
def test_no_signal_is_left_at_an_infinite_beta(schedule):
    law = vp.marginal(schedule, 3.0, 1.0)
    assert (law.mean, law.variance, schedule.beta(1.0)) == (0, 1, np.inf)
    assert vp.transition(schedule, 3.0, 1.0, 1.0).mean == 3
    assert_allclose(vp.bridge(schedule, 3.0, 1.0, 0.5, 1.0).variance, schedule.variance(0.5))
    assert schedule.time_at(-np.inf) == 1


@pytest.mark.parametrize("schedule", [vp.Linear(), vp.Cosine(), vp.Discrete(DDPM_BETAS)])
def test_time_at_inverts_log_snr(schedule, x64):
    times = np.array([0.0, *TIMES])
    assert_allclose(schedule.time_at(schedule.log_snr(times)), times, 1e-11)


def test_time_at_has_a_gradient_and_a_range():
    schedule = vp.Linear()
    expected = oracles.closed_form("Linear", 0.5)
    slope = jax.grad(schedule.time_at)(expected["log_snr"])
    assert_allclose(slope, -expected["variance"] / expected["beta"], 1e-5)
    with pytest.raises(ValueError, match="never has a log-SNR of -50"):
        schedule.time_at(-50)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: vp.Linear(-0.1, 20), "negative"),
        (lambda: vp.Linear(0.1, np.nan), "finite"),
        (lambda: vp.Linear(t_max=0), "t_max"),
        (lambda: vp.Linear([0.1, 0.2]), "one number"),
        (lambda: vp.ScaledLinear(1, -1), "negative"),
        (lambda: vp.Cosine(-0.1), "negative"),
        (lambda: vp.Sigmoid(3, -3), "below end"),
        (lambda: vp.Discrete([]), "non-empty"),
        (lambda: vp.Discrete([0.1, -0.2]), "negative at index 1"),
        (lambda: vp.Discrete([0.1, 1.2]), "above 1 at index 1"),
        (lambda: vp.Discrete([0.1, np.inf]), r"index \[1\]"),
        (lambda: vp.Discrete.from_alphas_cumprod([0.9, 0.8, 0.85]), "rises .* index 2"),
        (lambda: vp.FromBeta(lambda t: 1 - 2 * t), r"β\(0\.5.*negative"),
        (lambda: vp.FromBeta(lambda t: t**-0.5), r"β\(0\) = inf"),
        (lambda: vp.FromBeta(lambda t: 1 / (1 - t)), r"β\(1\) = inf"),
        (lambda: vp.FromBeta(lambda t: jnp.where(t < 0.3, 1.0, 5.0)), r"near t = 0\.(3|29)"),
        (lambda: vp.FromBeta(lambda t: 1 + 1e4 * jnp.exp(-(((t - 0.4) / 1e-6) ** 2))), "spike"),
        (lambda: vp.FromBeta(lambda t: np.sin(t)), "jax.numpy"),
        (lambda: vp.FromAlphaBar(lambda t: 1 - t * (1 - t)), r"rises.* 0\.5"),
        (lambda: vp.FromAlphaBar(lambda t: 1.1 - t), r"leaves \[0, 1\] at t = 0"),
        (lambda: vp.FromAlphaBar(lambda t: 1 - 2 * t), r"leaves \[0, 1\] at t = 0\.5"),
        (lambda: vp.FromAlphaBar(lambda t: 1 - jnp.floor(9 * t) / 10), "jumps"),
        (lambda: vp.FromLogSNR(lambda t: t), "rises"),
        (lambda: vp.Discrete(DDPM_BETAS).alpha_bar(1.001), "outside"),
        (lambda: vp.Linear().beta(-1e-9), "outside"),
    ],
)
def test_bad_schedules_and_times_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_bad_traced_values_give_nan():
    assert np.isnan(jax.jit(lambda low: vp.Linear(low, 20).gamma(1.0))(-0.1))
    assert np.isnan(jax.jit(vp.Discrete(DDPM_BETAS).alpha_bar)(1.5))
    assert np.isnan(jax.jit(lambda b: vp.Discrete(b).gamma(1.0))(jnp.array([-0.1, 0.5])))
    jump = jax.jit(lambda at: vp.FromBeta(lambda t: jnp.where(t < at, 1.0, 5.0)).gamma(1.0))
    assert np.isnan(jump(0.3))


def test_a_time_one_rounding_past_the_end_is_the_end():
    late = np.nextafter(np.float32(1), np.float32(2))
    assert vp.Linear().gamma(late) == vp.Linear().gamma(1.0)
    assert vp.Cosine().alpha(late) == 0


@pytest.mark.parametrize(
    ("beta", "integral", "knots"),
    [
        (lambda t: 2 + jnp.sin(40 * t), lambda t: 2 * t + np.sin(20 * t) ** 2 / 20, ()),
        (lambda t: jnp.sqrt(t), lambda t: t**1.5 / 1.5, ()),
        (lambda t: 3.0, lambda t: 3 * t, ()),
        (lambda t: jnp.where(t < 0.3, 1.0, 5.0), lambda t: np.maximum(t, 5 * t - 1.2), [0.3]),
    ],
)
def test_from_beta_integrates(beta, integral, knots, x64):
    times = np.array([0, 1e-5, 0.2999, 0.3, 0.30001, 0.77, 1])
    assert_allclose(vp.FromBeta(beta, knots=knots).gamma(times), integral(times) / 2, 1e-10)


def test_from_alpha_bar_recovers_beta_and_small_variances():
    schedule = vp.FromAlphaBar(cosine_alpha_bar)
    for t in (1e-7, 1e-4, 0.01, 0.5, 0.9):
        expected = oracles.closed_form("Cosine", np.float32(t))
        assert_allclose(schedule.beta(t), expected["beta"], 2e-5)
        assert_allclose(schedule.variance(t), expected["variance"], 2e-5)
    assert (schedule.variance(0.0), schedule.beta(1.0), schedule.alpha(1.0)) == (0, np.inf, 0)


def test_from_log_snr_handles_infinite_and_finite_ends():
    cosine = vp.FromLogSNR(lambda t: -2 * jnp.log(jnp.tan(jnp.pi * t / 2)))
    assert_allclose(cosine.alpha([0, 0.3, 1]), [1, np.cos(0.15 * np.pi), 0], 1e-6)
    assert_allclose(cosine.beta([0, 0.3, 1]), [0, np.pi * np.tan(0.15 * np.pi), np.inf], 1e-5, 1e-9)
    assert_allclose(vp.FromLogSNR(lambda t: 2 - 9 * t).alpha_bar(0.0), 1 / (1 + np.exp(-2)), 1e-6)


class Power(eqx.Module):
    scale: float

    def __call__(self, t):
        return self.scale * t**2


def test_a_function_may_be_a_pytree_with_parameters(key):
    gradient = jax.grad(lambda schedule: schedule.gamma(0.6))(vp.FromBeta(Power(3.0)))
    assert_allclose(gradient.fn.scale, 0.6**3 / 6, 1e-5)
    network = eqx.nn.MLP("scalar", "scalar", 8, 1, jnp.tanh, jax.nn.softplus, key=key)
    slope = jax.jit(jax.grad(lambda schedule, t: schedule.gamma(t), 1))(vp.FromBeta(network), 0.4)
    assert_allclose(2 * slope, network(jnp.array(0.4)), 1e-4)


def test_the_ddpm_table():
    table = vp.Discrete(DDPM_BETAS)
    expected = np.cumprod(1 - DDPM_BETAS)
    assert_allclose(table.alphas_cumprod[[499, 500, 999]], [0.0785872, 0.0777967, 4.03583e-5], 2e-6)
    assert_allclose(table.alpha_bar(table.times), expected, 2e-5)
    assert_allclose(table.variance(table.times), 1 - expected, 2e-6)
    assert_allclose(table.betas, DDPM_BETAS, 1e-14)
    assert_allclose(table.beta(table.times), -1000 * np.log1p(-DDPM_BETAS), 1e-6)
    assert_allclose(table.gamma(0.5005), -np.log(expected[499] * expected[500]) / 4, 1e-6)


def test_a_table_may_end_in_zeros():
    table = vp.Discrete.from_alphas_cumprod([0.9, 0.3, 0.0, 0.0])
    assert_allclose(table.alpha_bar([0, 0.25, 0.5, 0.6, 0.75, 1]), [1, 0.9, 0.3, 0, 0, 0], 1e-6)


@given(
    st.lists(st.floats(0, 0.999, allow_subnormal=False), min_size=7, max_size=7),
    st.lists(st.floats(1e-9, 1), min_size=2, max_size=2),
)
def test_a_table_interpolates_gamma(betas, times):
    s, t = sorted(times)
    totals = np.cumsum([0, *(-np.log1p(-np.array(betas)) / 2)])
    start, end = np.interp([s, t], np.arange(8) / 7, totals)
    with jax.enable_x64(True):
        assert_allclose(vp.Discrete(betas).gamma_between(s, t), end - start, 1e-12, 1e-13)


def test_default_times_start_early_and_stop_short_of_an_infinite_beta():
    assert_allclose(vp.default_times(vp.Linear()), [0.01, 0.1, 0.5, 1])
    assert vp.default_times(vp.Cosine())[-1] == 0.99


def test_the_same_arrays_serve_both_precisions():
    nodes, values, ts = np.array([0, 0.5, 1]), np.array([0.1, 5, 20]), np.array([0.25, 1])
    table, curve = vp.Discrete(DDPM_BETAS), vp.FromBeta(lambda t: jnp.interp(t, nodes, values))
    capturing = jax.jit(lambda: (table.gamma(ts), curve.gamma(ts)))
    capturing()
    with jax.enable_x64(True):
        assert_allclose(table.gamma(ts)[1], -np.log1p(-DDPM_BETAS).sum() / 2, 1e-13)
        assert_allclose(curve.gamma(ts)[1], (5.1 + 25) / 8, 1e-13)


def test_a_schedule_made_inside_jit_is_checked():
    def spike(t):
        return 1 + 1e3 * (abs(t - 0.3004) < 1e-5)

    with pytest.raises(ValueError, match="spike"):
        jax.jit(lambda t: vp.FromBeta(spike).gamma(t))(1.0)
    assert_allclose(jax.jit(lambda t: vp.FromBeta(lambda t: t).gamma(t))(1.0), 0.25, 1e-6)
    rising = jax.jit(lambda low: vp.FromAlphaBar(lambda t: low + t / 2).gamma_between(0.2, 0.5))
    assert np.isnan(rising(0.2))


@pytest.mark.parametrize("power", [0.25, 0.7])
def test_an_infinite_beta_at_zero(power):
    schedule = vp.FromAlphaBar(lambda t: 1 - t**power)
    assert (schedule.beta(0.0), schedule.variance(0.0)) == (np.inf, 0)
    with pytest.raises(ValueError, match="infinite"):
        vp.scheme_marginal(schedule, 1.0, [0.1], steps=1000)
    law = vp.scheme_marginal(schedule, 1.0, [0.1], solver=vp.Exact())
    assert_allclose(law.variance, [0.1**power], 1e-5)


def test_awkward_gradients():
    early = jax.grad(lambda betas: vp.Discrete(betas).alpha_bar(0.5))(jnp.array([0.1, 0.2, 0.3, 1]))
    assert_allclose(early, [-0.8, -0.9, 0, 0], atol=1e-6)
    assert np.isnan(jax.grad(vp.Cosine().alpha)(1.0))
    assert jax.grad(lambda s: vp.Cosine(s).alpha(1.0))(0.01) == 0

    def decay(at):
        return vp.FromBeta(lambda t: jnp.where(t < at, 1.0, 5.0), knots=[at]).gamma_between(
            0.2, 0.4
        )

    assert_allclose(jax.grad(decay)(0.3), -2, 1e-4)
    assert_allclose(
        vp.FromBeta(lambda t: 1.0 * (t > np.float32(0.3)), knots=[0.3]).gamma(1.0), 0.35, 1e-6
    )


@pytest.mark.fully_compiled
def test_long_and_steep_tables_keep_their_digits():
    betas = np.linspace(1e-6, 2e-4, 100_000)
    expected = -np.log1p(-betas[90_000:90_003]).sum() / 2
    assert_allclose(vp.Discrete(betas).gamma_between(0.9, 0.90003), expected, 1e-6)
    assert_allclose(vp.Discrete.from_alphas_cumprod([0.5, 1e-20]).alphas_cumprod, [0.5, 1e-20])
