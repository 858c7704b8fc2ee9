"""Schedules from a user's functions.

Functions that differ only in their numbers share their compiled code, so most cases here are
members of three families.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import DDPM_BETAS

import vpsde_jax as vp


def rate(base=1.0, slope=0.0, step=0.0, at=0.3, until=2.0, power=1.0, knots=()):
    """β is a power law, plus a step that lasts from `at` to `until`."""
    return vp.FromBeta(
        lambda t: base + slope * t**power + jnp.where((t >= at) & (t < until), step, 0.0),
        knots=knots,
    )


def signal(start=1.0, fall=0.5, power=1.0, bend=0.0, step=0.0, at=0.3, hidden=0.0):
    """ᾱ is a curve, plus a step at `at` and a slope that its derivative does not show."""

    def alpha_bar(t):
        unseen = jnp.where(t > at, step, 0.0) + hidden * jax.lax.stop_gradient(t)
        return start - fall * t**power + bend * t**2 + unseen

    return vp.FromAlphaBar(alpha_bar)


def pair(fall=0.0, rise=1.0, bend=0.0, alpha_step=0.0, sigma_step=0.0, power=1.0):
    """α is a line and σ is a power of a parabola, each with a step at 0.3."""
    return vp.FromAlphaSigma(
        lambda t: 1 - fall * t + jnp.where(t > 0.3, alpha_step, 0.0),
        lambda t: (rise * t + bend * t**2) ** power + jnp.where(t > 0.3, sigma_step, 0.0),
    )


@pytest.mark.parametrize(
    ("build", "integral"),
    [
        (
            lambda: vp.FromBeta(lambda t: 2 + jnp.sin(40 * t)),
            lambda t: 2 * t + np.sin(20 * t) ** 2 / 20,
        ),
        (lambda: rate(0.0, 1.0, power=0.5), lambda t: t**1.5 / 1.5),
        (lambda: rate(step=4.0, knots=[0.3]), lambda t: np.maximum(t, 5 * t - 1.2)),
    ],
)
def test_from_beta_integrates(build, integral, x64):
    times = np.array([0, 1e-5, 0.2999, 0.3, 0.30001, 0.77, 1])
    assert_allclose(build().gamma(times), integral(times) / 2, 1e-10)


def test_a_knot_may_be_a_rounding_away_and_has_a_gradient():
    assert_array_equal(rate(step=1.0, at=float(np.float32(0.3)), knots=[0.3]).knots, [0.3])
    slope = jax.jit(jax.grad(lambda at: rate(step=4.0, at=at, knots=[at]).gamma_between(0.2, 0.4)))
    assert_allclose(slope(0.3), -2, 1e-4)


def test_from_alpha_bar_recovers_beta_and_small_variances():
    def alpha_bar(t):
        return (jnp.cos(jnp.pi / 2 * (t + 0.008) / 1.008) / np.cos(np.pi / 2 * 0.008 / 1.008)) ** 2

    schedule, times = vp.FromAlphaBar(alpha_bar), np.float32([0, 1e-7, 1e-4, 0.01, 0.5, 0.9, 1])
    expected = [oracles.closed_form("Cosine", t) for t in times[1:-1]]
    assert_allclose(
        np.array(schedule.beta(times))[1:], [*(e["beta"] for e in expected), np.inf], 2e-5
    )
    assert_allclose(schedule.variance(times), [0, *(e["variance"] for e in expected), 1], 2e-5)


def test_from_log_snr_handles_infinite_and_finite_ends():
    def cosine(start):
        return vp.FromLogSNR(lambda t: -2 * jnp.log(jnp.tan(jnp.pi / 2 * (t + start * (1 - t)))))

    times = [0, 0.3, 1]
    assert_allclose(cosine(0.0).alpha(times), [1, np.cos(0.15 * np.pi), 0], 1e-6)
    assert_allclose(cosine(0.0).beta(times), [0, np.pi * np.tan(0.15 * np.pi), np.inf], 1e-5, 1e-9)
    assert_allclose(cosine(0.5).alpha(times)[0], 0.5**0.5, 1e-6)


@pytest.mark.parametrize("power", [0.25, 0.7])
def test_an_infinite_beta_at_zero(power):
    schedule = signal(fall=1.0, power=power)
    assert schedule.beta(0.0) == np.inf
    assert_allclose([schedule.variance(0.0), schedule.variance(0.1)], [0, 0.1**power], 1e-5)


def test_alpha_and_sigma_at_the_ends():
    flow = pair(fall=1.0)
    assert_array_equal(flow.rates([0.0, 1.0]), [[2, np.inf], [0, np.inf]])
    assert_allclose(np.array(flow.velocity_weights([0.0, 1.0])), [[-1, -1], [1, 1]], 1e-4)
    assert_allclose(pair(power=0.5).rates([0.0, 1.0])[1], 1, 1e-6)
    assert_allclose(pair(power=0.25).rates([0.0, 1.0])[1], [np.inf, 0.5], 1e-6)
    assert_allclose(jax.grad(pair(power=0.5).variance)(0.0), 1, 1e-6)


def test_a_variance_preserving_process_written_by_hand():
    def alpha(t):
        return jnp.exp(-oracles.gamma(t))

    by_hand = vp.FromAlphaSigma(alpha, lambda t: jnp.sqrt(1 - alpha(t) ** 2))
    assert_allclose(by_hand.rates([0, 1e-9, 0.5])[1], [0.1, 0.1, 10.05], 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rate(slope=-2.0), r"β\(0\.5.*negative"),
        (lambda: rate(slope=1.0, power=-0.5), r"β\(0\) = inf"),
        (lambda: rate(step=np.inf, at=1.0), r"β\(1\) = inf"),
        (lambda: rate(step=4.0), r"near t = 0\.(3|29)"),
        (lambda: rate(step=1e-3), "a jump"),
        (lambda: rate(step=4.0, at=601 / 2048), "a jump"),  # In the middle of a panel.
        (lambda: rate(step=4.0, at=0.25 + 1e-7), "a jump"),  # Before the panel's first Gauss node.
        (lambda: rate(step=1e4, at=0.4, until=0.4 + 1.5e-6), r"near t = 0\.(4|39).*spike"),
        (lambda: jax.jit(lambda: rate(step=1e4, at=0.4, until=0.40001).t_max)(), "spike"),
        (lambda: rate(knots=[1.5]), "knots = 1.5 is outside"),
        (lambda: signal(fall=1.0, bend=1.0), r"rises.* 0\.5"),
        (lambda: signal(step=1e-5), r"rises.* 0\.(3|29)"),
        (lambda: signal(start=1 + 3e-6), r"leaves \[0, 1\] at t = 0"),
        (lambda: signal(fall=2.0), r"leaves \[0, 1\] at t = 0\.5"),
        (lambda: signal(step=-3e-5), r"jumps.* 0\.(3|29)"),
        (lambda: signal(step=-3e-5, at=1e-4), "jumps"),
        (lambda: signal(hidden=-3e-4), "wrong derivative"),
        (lambda: pair(rise=1.2, bend=-1.0), r"log-SNR rises at t = 0\.6"),
        (lambda: pair(sigma_step=-1e-4), r"log-SNR rises at t = 0\.(3|29)"),
        (lambda: pair(fall=2.0), r"α is NaN.* 0\.5"),
        (lambda: pair(rise=-1.0), "σ is NaN, negative"),
        (lambda: pair(alpha_step=-0.1), r"α jumps.* 0\.(3|29)"),
        (lambda: pair(sigma_step=1.0), r"σ .* jumps at t = 0\.(3|29)"),
        (lambda: pair(fall=1.0, bend=-1.0, power=0.5), "both vanish at t = 1"),
        (lambda: vp.FromBeta(lambda t: np.sin(t)), "jax.numpy"),
        (lambda: vp.FromBeta(lambda t: t * jnp.ones(2)), r"one number.*shape \(2,\)"),
        (lambda: vp.FromBeta([0.1, 0.2]), "use Discrete"),
        (lambda: vp.FromLogSNR(jnp.negative, t_max=0), "t_max must be positive"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_jump_in_a_traced_beta_gives_nan():
    gamma = jax.jit(lambda step: rate(step=step).gamma(1.0))
    assert_allclose([gamma(0.0), gamma(4.0), gamma(-2.0)], [0.5, np.nan, np.nan], 1e-6)


def test_a_fault_in_a_traced_alpha_bar_gives_nan():
    beta = jax.jit(lambda **numbers: signal(**numbers).beta(0.01))
    sound = {"start": 1.0, "bend": 0.0, "step": 0.0, "at": 0.5}
    assert_allclose(beta(**sound), 0.5 / 0.995, 1e-6)
    faults = [{"step": step, "at": at} for step in (-0.1, -3e-5, 1e-3) for at in (0.0123, 0.97)]
    for fault in [*faults, {"start": 1.001}, {"bend": 0.3}]:
        assert np.isnan(beta(**sound | fault)), fault


def test_a_steep_or_bent_alpha_bar_is_no_jump():
    def gamma(t):
        return jnp.maximum(t, 3 * t - 1) + jax.nn.sigmoid((t - 0.3003) / 1e-4)

    assert_allclose(vp.FromAlphaBar(lambda t: jnp.exp(-2 * gamma(t))).beta(0.75), 6, 1e-5)


def test_a_change_takes_effect_without_compiling_and_is_checked(compilations):
    settings = {"high": 20.0}

    def beta(t):
        return 0.1 + (settings["high"] - 0.1) * t

    schedule = vp.FromBeta(beta)
    assert_allclose(schedule.variance(0.3), -np.expm1(-2 * oracles.gamma(0.3)), 1e-5)
    count = len(compilations)
    settings["high"] = 10.0
    assert_allclose([schedule.variance(0.3), vp.FromBeta(beta).variance(0.3)], 0.3784, 1e-4)
    assert len(compilations) == count
    settings["high"] = -5.0
    with pytest.raises(ValueError, match="cannot be negative"):
        schedule.variance(0.001)


def test_a_function_that_overflows_in_float32_is_refused_there():
    schedule = rate(base=1e38, slope=3e38)
    with pytest.raises(ValueError, match="Use float64"):
        schedule.beta(0.1)


class Power(eqx.Module):
    scale: float

    def __call__(self, t):
        return self.scale * t**2


def test_a_function_may_be_a_pytree_with_parameters():
    gradient = jax.jit(jax.grad(lambda schedule: schedule.gamma(0.6)))(vp.FromBeta(Power(3.0)))
    assert_allclose(gradient.fn.scale, 0.6**3 / 6, 1e-5)


def test_a_network_may_be_an_argument_of_jit(key):
    def beta(key):
        network = eqx.nn.MLP("scalar", "scalar", 8, 1, jnp.tanh, jax.nn.softplus, key=key)
        return jax.jit(lambda schedule: schedule.beta(np.ones(3)))(vp.FromBeta(network))

    assert jax.eval_shape(beta, key).shape == (3,)


def test_the_same_arrays_serve_both_precisions():
    nodes, values, ts = np.array([0, 0.5, 1]), np.array([0.1, 5, 20]), np.array([0.25, 1])
    table, curve = vp.Discrete(DDPM_BETAS), vp.FromBeta(lambda t: jnp.interp(t, nodes, values))
    capturing = jax.jit(lambda: (table.gamma(ts), curve.gamma(ts)))
    capturing()
    with jax.enable_x64(True):
        assert_allclose(table.gamma(ts)[1], -np.log1p(-DDPM_BETAS).sum() / 2, 1e-13)
        assert_allclose(curve.gamma(ts)[1], (5.1 + 25) / 8, 1e-13)


def test_a_function_of_traced_values_is_not_run_in_float64():
    def end(rate):
        # Unlike *, lax.mul refuses to mix precisions.
        return vp.FromBeta(lambda t: jax.lax.mul(rate, t)).t_max

    assert jax.eval_shape(end, jnp.float32(2)).shape == ()
