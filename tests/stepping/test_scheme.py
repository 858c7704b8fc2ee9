"""A scheme's law and its derivatives, against recursions written by hand."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled
from vpsde_jax._stepping.grid import make_grid
from vpsde_jax._stepping.scheme import make_scheme
from vpsde_jax._stepping.solvers import Stepper

LINEAR, DDPM, ALPHA_BAR = vp.Linear(), vp.Discrete(DDPM_BETAS), np.cumprod(1 - DDPM_BETAS)
TIMES = st.floats(1e-6, 0.4) | st.sampled_from([0.0, 0.1, 0.25])


@pytest.mark.parametrize(
    ("solver", "step"), [(diffrax.Euler(), oracles.euler), (diffrax.Heun(), oracles.heun)]
)
@given(st.lists(TIMES, min_size=5, max_size=5), st.lists(TIMES, min_size=3, max_size=3))
def test_laws_on_any_grid_match_a_recursion(solver, step, nodes, ts):
    nodes, ts = np.sort([*nodes, 0.4]), np.sort(ts)
    grid = np.union1d(np.append(0, nodes), ts)
    expected = oracles.scheme_law(step, grid)[:, np.searchsorted(grid, ts)]
    with jax.enable_x64(True):
        law = vp.scheme_marginal(LINEAR, 1.0, ts, steps=nodes, solver=solver)
    assert_allclose([law.mean, law.variance], expected, 1e-11)


def test_a_thousand_float32_steps_match_a_recursion():
    expected = oracles.scheme_law(oracles.euler, np.arange(1001) / 1000)[:, [10, 100, 500, 1000]]
    law = vp.scheme_marginal(LINEAR, 1.0, [0.01, 0.1, 0.5, 1], steps=1000)
    assert_allclose([law.mean, law.variance], expected, 3e-6)


def test_an_unstable_scheme_still_has_its_law():
    law = vp.scheme_marginal(vp.Linear(3000, 3000), 1.0, [0.25, 0.5, 0.75, 1], steps=1000)
    # Each step maps a variance v to v/4 + 3.
    assert_allclose(law.variance, 4, 1e-3)


@pytest.mark.fully_compiled
def test_a_million_float32_steps_keep_their_accuracy():
    law = vp.scheme_marginal(LINEAR, 1.0, [0.5, 1.0], steps=10**6, solver=vp.Exact())
    assert_allclose(law.mean, np.exp(-oracles.gamma(np.array([0.5, 1]))), 5e-6)
    assert_allclose(law.variance, -np.expm1(-2 * oracles.gamma(np.array([0.5, 1]))), 5e-6)


def test_a_solver_sees_a_tables_own_entry_at_both_ends_of_a_step():
    table, rates = vp.Discrete(DDPM_BETAS[::10]), np.log1p(-DDPM_BETAS[::10]) / 2
    law = vp.scheme_marginal(table, 1.0, [1.0], steps=100, solver=diffrax.Heun())
    assert_allclose(law.mean, np.prod(1 + rates + rates**2 / 2), 2e-6)


def test_exact_crosses_an_infinite_beta():
    law = vp.scheme_marginal(vp.Cosine(), 1.0, [1.0], steps=7, solver=vp.Exact())
    assert_allclose([law.mean, law.variance], [[0], [1]], atol=1e-6)


@pytest.mark.parametrize("solver", [diffrax.Heun(), diffrax.ShARK()])
def test_solvers_with_stages_have_derivatives_in_both_modes(solver):
    def variance(high):
        return vp.scheme_marginal(
            vp.Linear(0.1, high), 1.0, [0.3], steps=50, solver=solver
        ).variance[0]

    slopes = jax.jit(lambda high: (jax.jacfwd(variance)(high), jax.grad(variance)(high)))(20.0)
    assert_allclose(slopes, 0.3**2 / 2 * np.exp(-2 * oracles.gamma(0.3)), 0.01)


@pytest.mark.parametrize("solver", [diffrax.Euler(), vp.Exact()])
def test_the_slope_in_time_on_a_table(solver):
    @jax.jit
    @jax.grad
    def slope(t):
        return vp.scheme_marginal(DDPM, 1.0, t[None], solver=solver).variance[0]

    # The second time puts every other node on a jump.
    for t, k in [(0.3137, 313), (0.5, 499)]:
        alpha_bar = ALPHA_BAR[k - 1] * (1 - DDPM_BETAS[k]) ** (1000 * t - k)
        assert_allclose(slope(np.float32(t)), -1000 * np.log1p(-DDPM_BETAS[k]) * alpha_bar, 0.02)


def test_jumps_in_a_function_count_in_its_slopes():
    def variance(at, t):
        schedule = vp.FromAlphaBar(lambda t: jnp.exp(-jnp.maximum(t, 5 * t - 4 * at)))
        return vp.scheme_marginal(schedule, 1.0, t[None], steps=1000).variance[0]

    slopes = jax.jit(jax.grad(variance, (0, 1)))(*np.float32([0.3, 0.47]))
    assert_allclose(slopes, np.array([-4, 5]) * np.exp(1.2 - 5 * 0.47), 0.02)


def test_the_slope_at_a_beta_min_of_zero(key):
    def by_hand(low):
        variance = 0
        for rate in (low + (20 - low) * np.arange(4) / 40) / 40:
            variance = (1 - rate / 2) ** 2 * variance + rate
        return variance

    def variances(low):
        schedule, ts = vp.Linear(low, 20), jnp.array([0.1])
        grid = compiled(make_grid)(ts, 4)
        scheme = compiled(make_scheme)(schedule, Stepper(diffrax.Euler()), ts, grid)
        of_table = 0
        for growth, noise in zip(scheme.table.growth, scheme.table.noise[0], strict=True):
            of_table = (1 + growth) ** 2 * of_table + noise**2
        path = vp.solve_path(schedule, np.zeros(200_000), ts, key=key, steps=4)
        return jnp.stack([scheme.laws.variance[0], of_table, path.var()])

    slopes, expected = np.asarray(jax.jit(jax.jacrev(variances))(0.0)), by_hand(1e-8) - by_hand(0)
    assert_allclose(slopes[:2], expected / 1e-8, 1e-5)
    assert_allclose(slopes[2], expected / 1e-8, 0.04)
    assert not np.isfinite(jax.jit(jax.grad(lambda low: vp.ScaledLinear(low).variance(0.5)))(0.0))


def test_a_save_at_zero_or_at_a_repeated_time_has_its_own_slope():
    def moments(ts):
        law = vp.scheme_marginal(LINEAR, 1.0, ts, steps=7, solver=vp.Exact())
        return law.mean, law.variance

    ts = np.array([0, 0.33, 0.33, 0.5])
    of_mean, of_variance = jax.jit(jax.jacfwd(moments))(ts)
    beta, alpha = oracles.beta(ts), np.exp(-oracles.gamma(ts))
    assert_allclose(of_mean, np.diag(-beta / 2 * alpha), atol=2e-5)
    assert_allclose(of_variance, np.diag(beta * alpha**2), atol=2e-5)
