import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS, beta, gamma

import vpsde_jax as vp


class NoisyStart(vp.Schedule):
    t_max = 1.0

    def gamma(self, t):
        return jnp.sum(t - np.log(0.8)) / 2  # It takes one time only.


def test_the_two_rules():
    assert_allclose(
        vp.ddpm.discretize(vp.Linear(), 10).betas[[0, -1]], [0.10371784, 0.85050615], 1e-7
    )
    riemann = vp.ddpm.discretize(vp.Linear(), 50, "riemann")
    assert_allclose(riemann.betas, beta(np.arange(1, 51) / 50) / 50, 1e-13)
    with pytest.raises(ValueError, match="β = 2 at index 9"):
        vp.ddpm.discretize(vp.Linear(), 10, "riemann")


@pytest.mark.parametrize("rule", ["exact", "riemann"])
def test_the_first_entry_takes_the_noise_at_time_zero(rule):
    # Here ᾱ(0) = 0.8 and β = 1, and the steps are 0.1 and 0.3 long.
    table = vp.ddpm.discretize(NoisyStart(), [0, 0.1, 0.4], rule)
    expected = np.exp([-0.1, -0.4]) if rule == "exact" else np.array([0.9, 0.9 * 0.7])
    assert_allclose(table.alphas_cumprod, 0.8 * expected, 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.ddpm.discretize(vp.EDM(), 10), "variance-preserving.*EDM"),
        (lambda: vp.ddpm.discretize(vp.Linear(), 10, "euler"), "rule must be"),
        (lambda: vp.ddpm.discretize(vp.Linear(), [0.0]), "times after 0"),
        (lambda: vp.ddpm.gap(vp.Discrete([0.1]), vp.RectifiedFlow()), "variance-preserving"),
        (lambda: vp.ddpm.gap(vp.Linear(), vp.Discrete([0.1])), "a Discrete first"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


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


@pytest.mark.parametrize("build", [lambda: vp.Linear(t_max=2), vp.Cosine, NoisyStart])
def test_the_exact_gap_is_rounding(build):
    schedule = build()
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
