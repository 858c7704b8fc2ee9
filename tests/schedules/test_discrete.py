"""A DDPM table as a schedule."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracles import DDPM_BETAS

import vpsde_jax as vp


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


@pytest.mark.fully_compiled
def test_long_and_steep_tables_keep_their_digits():
    betas = np.linspace(1e-6, 2e-4, 100_000)
    expected = -np.log1p(-betas[90_000:90_003]).sum() / 2
    assert_allclose(vp.Discrete(betas).gamma_between(0.9, 0.90003), expected, 1e-6)
    assert_allclose(vp.Discrete.from_alphas_cumprod([0.5, 1e-20]).alphas_cumprod, [0.5, 1e-20])


def test_a_table_keeps_its_indices_in_another_process():
    table = vp.Discrete([0.1, 0.2, 0.3, 0.4])
    for schedule in (table, vp.SubVP(table), vp.Unscaled(table)):
        assert (schedule.entries, schedule.smooth) == (4, False)
        assert_array_equal(schedule.times, [0.25, 0.5, 0.75, 1])
        assert_array_equal(schedule.knots, [0.25, 0.5, 0.75])
    assert (vp.SubVP(vp.Linear()).entries, vp.SubVP(vp.Linear()).smooth) == (None, True)


def test_traced_betas():
    alpha_bar = jax.jit(jax.value_and_grad(lambda betas: vp.Discrete(betas).alpha_bar(0.5)))
    assert_allclose(alpha_bar(np.float32([0.1, 0.2, 0.3, 1]))[1], [-0.8, -0.9, 0, 0], atol=1e-6)
    assert np.isnan(alpha_bar(np.float32([0.1, 0.2, -0.3, 1]))[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.Discrete([]), "non-empty"),
        (lambda: vp.Discrete([[0.1]]), r"shape \(1, 1\)"),
        (lambda: vp.Discrete(np.zeros(1_000_001)), "at most 1,000,000"),
        (lambda: vp.Discrete([0.1, -0.2]), "negative at index 1"),
        (lambda: vp.Discrete([0.1, 1.2]), "above 1 at index 1"),
        (lambda: vp.Discrete([0.1, np.inf]), r"index \[1\]"),
        (lambda: vp.Discrete.from_alphas_cumprod([0.9, 0.8, 0.85]), "rises .* index 2"),
        (lambda: vp.Discrete(DDPM_BETAS).alpha_bar(1.001), "outside"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
