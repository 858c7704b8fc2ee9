"""A direct call sees a user's function as it is now, and an unchanged one is not compiled again."""

import gc
import weakref
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = vp.Linear()


def variance(high, t=0.3):
    return -np.expm1(-0.1 * t - (high - 0.1) * t**2 / 2)


class Settings:
    high = 20.0

    def beta(self, t):
        return 0.1 + (self.high - 0.1) * t

    def alpha_bar(self, t):
        return jnp.exp(-0.1 * t - (self.high - 0.1) * t**2 / 2)

    def log_snr(self, t):
        return -jnp.log(jnp.expm1(0.1 * t + (self.high - 0.1) * t**2 / 2))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(vp.FromBeta, "beta"), (vp.FromAlphaBar, "alpha_bar"), (vp.FromLogSNR, "log_snr")],
)
def test_a_schedule_sees_a_changed_value(kind, name, compilations):
    settings = Settings()
    schedule = kind(getattr(settings, name))

    def variances(schedule):
        scheme = vp.scheme_marginal(schedule, 1.0, [0.3], steps=3, solver=vp.Exact())
        return [schedule.variance(0.3), scheme.variance[0]]

    assert_allclose(variances(schedule), variance(20), 1e-5)
    compiled = len(compilations)
    settings.high = 10.0
    assert_allclose(variances(kind(getattr(settings, name))), 0.3784, 1e-4)
    assert_allclose(variances(schedule), variance(10), 1e-5)
    assert len(compilations) == compiled
    assert_allclose(jax.jit(lambda t: schedule.variance(t))(0.3), variance(10), 1e-5)


def test_changes_in_an_array_a_branch_and_a_loop_are_seen():
    values, options = np.array([1.0, 1.0]), {"double": False, "add": 0.0}

    def beta(t):
        rate = jnp.interp(t, np.array([0.0, 1.0]), values)
        rate = jax.lax.fori_loop(0, 2, lambda _, rate: rate + options["add"], rate)
        return rate + rate if options["double"] else rate

    schedule = vp.FromBeta(beta)
    assert_allclose(schedule.beta(1.0), 1)
    values[1] = 3
    assert_allclose(schedule.beta(1.0), 3)
    options["double"] = True
    assert_allclose(schedule.beta(1.0), 6)
    options["add"] = 0.5
    assert_allclose(schedule.beta(1.0), 8)


def test_a_change_that_breaks_a_schedule_is_refused():
    settings = Settings()
    schedule = vp.FromBeta(settings.beta)
    settings.high = -5.0
    with pytest.raises(ValueError, match="cannot be negative"):
        schedule.variance(0.001)


@pytest.mark.parametrize("at", [0.0123, 0.5, 0.97])
def test_a_jump_in_a_traced_alpha_bar_gives_nan(at):
    @jax.jit
    def alpha_bar(size):
        bent = vp.FromAlphaBar(lambda t: (1 - t + jnp.minimum(t, 0.3) / 2 - size * (t > at)) ** 2)
        return bent.alpha_bar(0.01)

    assert_allclose(alpha_bar(0.0), 0.995**2, 1e-6)
    assert np.isnan([alpha_bar(0.1), alpha_bar(1e-3), alpha_bar(-1e-3)]).all()


def test_a_score_sees_its_trained_parameters(key, compilations):
    # With a score of -cx the flow multiplies x by e^((1 - c)γ).
    parameters, x = {"c": np.float32([1.0])}, np.ones((4, 1), np.float32)

    def run():
        def score(x, t):
            return -jax.nn.relu(parameters["c"]) * x

        return vp.reverse.flow(LINEAR, score, x, 0.2, 0.0)

    assert_allclose(run(), 1, 1e-5)
    compiled = len(compilations)
    parameters["c"] = np.float32([3.0])
    assert_allclose(run(), np.exp(-2 * 0.209), 1e-4)
    for c in (0.5, 2.0):
        ends = vp.reverse.flow(LINEAR, lambda x, t, c=c: -c * x, x, 0.2, 0.0)
        assert_allclose(ends, np.exp((1 - c) * 0.209), 1e-4)
    assert len(compilations) == compiled + 1


def test_callbacks_that_look_alike_are_told_apart():
    def run(function):
        def score(x, t):
            return jax.pure_callback(function, x, x, vmap_method="expand_dims")

        return vp.reverse.flow(LINEAR, score, np.ones((1, 1)), 0.2, 0.0)[0, 0]

    assert_allclose([run(lambda x: -x), run(lambda x: 0 * x)], [1, np.exp(0.209)], 1e-5)


def test_a_function_and_its_weights_are_not_kept():
    def run():
        weights = jnp.ones(3)
        vp.reverse.flow(LINEAR, lambda x, t: -weights * x, np.ones((2, 3)), 0.2, 0.0, steps=2)
        return weakref.ref(weights)

    references = [run() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_custom_derivative_is_seen_as_it_is_now(compilations):
    def with_slope(rate):
        function = jax.custom_jvp(lambda t: jnp.exp(-3 * t))
        function.defjvp(lambda t, dot: (function(*t), -rate * function(*t) * dot[0]))
        return vp.FromAlphaBar(function)

    with pytest.raises(ValueError, match="wrong derivative"):
        with_slope(3.1)
    assert_allclose(with_slope(3.0).beta(0.5), 3, 1e-6)
    compiled = len(compilations)
    with_slope(3.0).beta(0.5)
    assert len(compilations) == compiled


def test_a_score_s_custom_gradient_is_seen_as_it_is_now():
    def slope(share):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (share * cotangent,))
        flow = partial(vp.reverse.flow, LINEAR, lambda x, t: -identity(x), solver=diffrax.Euler())
        return jax.grad(lambda x: flow(x, 0.2, 0.0).sum())(jnp.ones(1))[0]

    assert_allclose([slope(1.0), slope(0.0)], [1, np.exp(0.209)], 0.01)


def tanh_with_slope(kind, settings):
    """tanh, whose rule gives it the slope that `settings` holds when JAX asks."""
    if kind == "vjp":
        function = jax.custom_vjp(jnp.tanh)
        function.defvjp(lambda x: (function(x), None), lambda _, dy: (settings["slope"] * dy,))
    elif kind == "root":
        return lambda x: jax.lax.custom_root(
            lambda y: y - x, x, lambda *_: jnp.tanh(x), lambda _, dy: settings["slope"] * dy
        )
    else:
        function = jax.custom_jvp(jax.nn.relu if kind == "relu" else jnp.tanh)
        function.defjvps(lambda dx, *_: settings["slope"] * dx)
    return function


def slope_of_flow(function):
    def end(x):
        score = lambda x, t: -function(x)  # noqa: E731
        return vp.reverse.flow(LINEAR, score, x, 0.5, 0.1, steps=20).sum()

    return jax.grad(end)(jnp.ones((1, 1)))[0, 0]


@pytest.mark.parametrize("kind", ["jvp", "vjp", "relu", "root"])
def test_a_rule_given_to_a_function_of_jax_is_seen(kind, compilations):
    # If the score's slope is -c, the flow's is e^((1 - c)Δγ), and Δγ = 1.214.
    settings = {"slope": 1.0}
    function = tanh_with_slope(kind, settings)
    assert_allclose(slope_of_flow(function), 1, 1e-5)
    settings["slope"] = 0.0
    assert_allclose(slope_of_flow(function), np.exp(1.214), 0.01)
    compiled = len(compilations)
    assert_allclose(slope_of_flow(tanh_with_slope(kind, settings)), np.exp(1.214), 0.01)
    # Newer versions of JAX make a root an operation that cannot be compared.
    assert len(compilations) == compiled or kind == "root"


def test_a_compilation_does_not_follow_the_rule_that_it_was_made_with():
    settings = {"slope": 2.0}
    function = tanh_with_slope("vjp", settings)
    vp.reverse.flow(LINEAR, lambda x, t: -function(x), jnp.ones((1, 1)), 0.5, 0.1, steps=20)
    settings["slope"] = 0.0
    assert_allclose(slope_of_flow(tanh_with_slope("vjp", {"slope": 2.0})), np.exp(-1.214), 0.01)


def test_a_batching_rule_is_seen(compilations):
    def end(rate):
        score = jax.custom_batching.custom_vmap(lambda x, t: -x)
        score.def_vmap(lambda size, batched, x, t: (-rate * x, batched[0]))
        return vp.reverse.flow(LINEAR, score, np.ones((2, 1)), 0.5, 0.1, steps=20)[0, 0]

    assert_allclose([end(1.0), end(0.0)], [1, np.exp(1.214)], 0.01)
    compiled = len(compilations)
    end(0.0)
    assert len(compilations) == compiled


def test_a_rule_that_a_rule_calls_is_seen():
    def slope_of_beta(slope):
        inner = tanh_with_slope("jvp", {"slope": slope})
        # Its derivative is tanh t, so with ᾱ = exp(-log cosh t) that is β.
        log_cosh = jax.custom_jvp(lambda t: jnp.log(jnp.cosh(t)))
        log_cosh.defjvp(lambda t, dt: (log_cosh(*t), inner(*t) * dt[0]))
        return jax.grad(vp.FromAlphaBar(lambda t: jnp.exp(-log_cosh(t))).beta)(0.5)

    assert_allclose([slope_of_beta(1.0), slope_of_beta(3.0)], [1, 3], 1e-4)


def test_a_function_of_traced_values_is_not_run_in_float64():
    def end(rate):
        # Unlike *, lax.mul refuses to mix precisions.
        return vp.FromBeta(lambda t: jax.lax.mul(rate, t)).t_max

    assert jax.eval_shape(end, jnp.float32(2)).shape == ()
