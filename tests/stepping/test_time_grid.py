"""The spacings of `time_grid`."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = vp.Linear()


def test_the_spacings():
    assert_allclose(vp.time_grid(LINEAR, 4), [0, 0.25, 0.5, 0.75, 1])
    assert_allclose(vp.time_grid(LINEAR, 3, "quadratic", t_max=0.9), [0, 0.1, 0.4, 0.9])
    sigmas = np.linspace(0.002 ** (1 / 7), 80 ** (1 / 7), 18) ** 7
    assert_allclose(vp.time_grid(vp.EDM(), 18, "karras"), [0, *sigmas], 1e-12)
    assert_allclose(vp.time_grid(vp.VE(), 5, "log-snr"), np.linspace(0, 1, 6), 1e-12)
    grid = vp.time_grid(LINEAR, 6, "log-snr", t_min=1e-3)
    levels = np.log(np.expm1(2 * oracles.gamma(grid)))
    assert_allclose(levels, np.linspace(levels[0], levels[-1], 7), 1e-10)
    assert vp.time_grid(vp.Discrete(oracles.DDPM_BETAS), 9, "karras")[1] == 0.001
    assert vp.time_grid(vp.RectifiedFlow(), 9, "log-snr")[-1] < 1


def test_rho_and_shift():
    karras = vp.time_grid(vp.EDM(), 4, "karras", t_min=1.0, t_max=25.0, rho=2)
    assert_allclose(karras, [1, 4, 9, 16, 25])
    flow = vp.RectifiedFlow()
    assert_allclose(vp.time_grid(flow, 4, t_max=1.0, shift=3), [0, 0.5, 0.75, 0.9, 1])
    assert_allclose(vp.time_grid(flow, 2, t_min=0.5, t_max=0.9, shift=3), [0.5, 0.75, 0.9])
    with pytest.raises(ValueError, match="Karras grid only"):
        vp.time_grid(flow, 4, rho=3)
    with pytest.raises(ValueError, match="positive"):
        vp.time_grid(flow, 4, shift=0)


def test_a_pause_in_the_noise_gets_a_step_of_its_own():
    betas = oracles.DDPM_BETAS.copy()
    betas[500:600] = 0
    grid = vp.time_grid(vp.Discrete(betas), 9, "karras")
    assert len(grid) == 10
    assert_allclose(grid[(grid > 0.499) & (grid < 0.601)], [0.5, 0.6], 1e-6)
