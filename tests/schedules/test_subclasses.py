"""A user's subclass of `Schedule` gives γ and perhaps σ, and cannot contradict itself."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled


class Bowed(vp.Schedule):
    width: float
    t_max = 2.0

    def gamma(self, t):
        return t**2 / 2

    def sigma(self, t):
        return self.width * t * self.alpha(t) ** 0.25


class Constant(vp.Schedule):
    """Its methods take only one time, and read numbers that can change."""

    t_max = 1.0
    numbers = {"rate": 2.0, "share": 0.5}

    def beta(self, t):
        return self.numbers["rate"]

    def gamma(self, t):
        return jnp.sum(t * self.beta(t) * self.numbers["share"])


def test_all_follows_from_gamma_and_sigma(x64):
    schedule, t = Bowed(0.5), np.array([0, 1e-4, 0.7, 2])
    variance = t**2 / 4 * np.exp(-(t**2) / 4)
    slope = (t / 2 - t**3 / 8) * np.exp(-(t**2) / 4)
    assert_allclose(schedule.rates(t), [2 * t, slope + 2 * t * variance], 1e-12, 1e-30)
    law = vp.marginal(schedule, 1.0, t)
    assert_allclose([law.mean, law.variance], [np.exp(-(t**2) / 2), variance], 1e-12, 1e-30)
    assert not schedule.preserves_variance


def test_a_subclass_can_be_simulated_and_judged(key):
    vp.verify.moments(Constant(), key=key).assert_passed()


def test_a_subclass_is_seen_as_it_is_now(monkeypatch):
    schedule, t = Constant(), np.array([0.25, 0.5])
    assert schedule.preserves_variance
    assert_allclose(schedule.variance(t), -np.expm1(-2 * t), 1e-6)
    monkeypatch.setitem(Constant.numbers, "rate", 3.0)
    assert_allclose(schedule.variance(t), -np.expm1(-3 * t), 1e-6)
    monkeypatch.setitem(Constant.numbers, "share", 1.0)
    with pytest.raises(ValueError, match="is 3 at .* slope of its gamma is 6"):
        schedule.variance(t)


def test_a_beta_must_be_the_slope_of_gamma(monkeypatch):
    monkeypatch.setitem(Constant.numbers, "share", 0.5001)
    with pytest.raises(ValueError, match="Correct gamma, or delete beta"):
        Constant()


def test_alpha_keeps_to_the_range_under_a_trace():
    schedule = Constant()
    alpha, alpha_bar = jax.jit(lambda t: (schedule.alpha(t), schedule.alpha_bar(t)))(
        np.float32([0.5, 1.5])
    )
    assert_allclose([alpha, alpha_bar], np.exp([[-0.5, np.nan], [-1, np.nan]]), 1e-6)
    with pytest.raises(ValueError, match="outside Constant's range"):
        schedule.alpha(1.5)


def test_a_subclass_s_knots_reach_compiled_code():
    class Knotted(Constant):
        @property
        def knots(self):
            return [0.25]

    assert_array_equal(compiled(lambda schedule: schedule.knots)(Knotted()), [0.25])


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (Constant, "variance"),
        (Bowed, "preserves_variance"),
        (vp.Linear, "gamma"),
        (vp.FromBeta, "sigma"),
    ],
)
def test_what_is_derived_cannot_be_replaced(base, name):
    members = {name: lambda self, t: 25.0, "__module__": __name__}
    with pytest.raises(TypeError, match=f"defines {name}.*sigma"):
        type("Wide", (base,), members)
    with pytest.raises(TypeError, match=f"defines {name}.*sigma"):
        type("Wide", (type("Mixin", (), members), base), {"__module__": __name__})


def test_gamma_is_needed_and_cannot_be_circular():
    class Missing(vp.Schedule):
        t_max = 1.0

    class Circular(Missing):
        def gamma(self, t):
            return self.variance(t)

    for kind in (Missing, Circular):
        with pytest.raises(TypeError, match=f"{kind.__name__} must define gamma"):
            kind()


def test_the_host_never_gives_a_subclass_s_method_many_times():
    def add_noise(x0, noise, t):
        alpha = np.exp(-t.astype(float))[:, None]
        return alpha * x0 + np.sqrt(-np.expm1(-2 * t.astype(float)))[:, None] * noise

    vp.verify.noising(add_noise, Constant(), shape=(2,)).assert_passed()
    line = vp.plot.schedules({"own": Constant()}, "beta").lines[0]
    assert_allclose(line.get_ydata(), np.full(1001, 2))
    plt.close("all")
