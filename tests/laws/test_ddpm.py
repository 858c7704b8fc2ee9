import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS, beta, gamma

import vpsde_jax as vp


def test_the_two_rules():
    assert_allclose(
        vp.ddpm.discretize(vp.Linear(), 10).betas[[0, -1]], [0.10371784, 0.85050615], 1e-7
    )
    riemann = vp.ddpm.discretize(vp.Linear(), 50, "riemann")
    assert_allclose(riemann.betas, beta(np.arange(1, 51) / 50) / 50, 1e-13)
    with pytest.raises(ValueError, match="β = 2 at index 9"):
        vp.ddpm.discretize(vp.Linear(), 10, "riemann")


def test_gap_says_how_large_and_where():
    table, limit = np.cumprod(1 - DDPM_BETAS), np.exp(-2 * gamma(np.arange(1, 1001) / 1000))
    gap = vp.ddpm.gap(vp.Discrete(DDPM_BETAS), vp.Linear())
    for found, scale in [
        (gap.absolute, 1),
        (gap.relative_alpha_bar, limit),
        (gap.relative_variance, 1 - limit),
    ]:
        differences = abs(table - limit) / scale
        assert_allclose(found.value, differences.max(), 1e-9)
        assert (found.index, found.time) == (
            differences.argmax(),
            (differences.argmax() + 1) / 1000,
        )


def test_the_riemann_gap_falls_as_one_over_n():
    coarse, fine = (
        vp.ddpm.gap(vp.ddpm.discretize(vp.Linear(), n, "riemann"), vp.Linear()) for n in (500, 5000)
    )
    assert_allclose(coarse.absolute.value / fine.absolute.value, 10, 0.02)


@pytest.mark.parametrize(
    "schedule", [vp.Linear(t_max=2), vp.Cosine(), vp.FromLogSNR(lambda t: 3 - 9 * t)]
)
def test_the_exact_gap_is_rounding(schedule):
    gap = vp.ddpm.gap(vp.ddpm.discretize(schedule, 300), schedule)
    assert (
        max(gap.absolute.value, gap.relative_alpha_bar.value, gap.relative_variance.value) < 1e-11
    )


def test_exact_on_a_table_is_the_forward_chain(key):
    table = vp.Discrete(DDPM_BETAS)
    states = vp.simulate(table, 1.0, table.times, key=key, paths=3, solver=vp.Exact())
    path = vp.GridBrownianPath(np.arange(1001.0), (), key=jax.random.split(key, 3)[2])
    noise = jax.jit(jax.vmap(path.evaluate))(np.arange(1000.0), np.arange(1.0, 1001))
    x, chain = 1.0, []
    for b, z in zip(DDPM_BETAS, np.asarray(noise), strict=True):
        x = np.sqrt(1 - b) * x + np.sqrt(b) * z
        chain.append(x)
    assert_allclose(states[2], chain, atol=1e-5)
