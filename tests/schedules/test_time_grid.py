"""Grids of times, and the default times. For EDM, σ/α is t itself."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax._schedules.time_grid import as_steps, times_up_to, usable_end

EDM, LINEAR = vp.EDM(), vp.Linear()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 20, 40, 60, 80]),
        ({"spacing": "quadratic", "t_min": 1, "t_max": 25}, [1, 4, 9, 16, 25]),
        ({"spacing": "log-snr", "t_min": 1, "t_max": 16}, [1, 2, 4, 8, 16]),
        ({"spacing": "karras"}, [0, *np.linspace(0.002 ** (1 / 7), 80 ** (1 / 7), 4) ** 7]),
        ({"spacing": "karras", "t_min": 1, "t_max": 25, "rho": 2}, [1, 4, 9, 16, 25]),
        ({"spacing": "log-snr", "t_max": 0.01}, [0, *np.geomspace(0.001, 0.01, 4)]),
        ({"shift": 3}, [0, 40, 60, 72, 80]),
    ],
)
def test_spacings(options, expected):
    assert_allclose(vp.time_grid(EDM, 4, **options), expected, 1e-12)


def test_a_table_s_first_entry_and_its_pauses_get_a_step_each():
    grid = vp.time_grid(vp.Discrete([0.1, 0.1, 0, 0, 0.1]), 5, "log-snr")
    assert len(grid) == 6 and {0, 0.2, 0.4, 0.8, 1} <= set(grid)


def test_default_times_start_early_and_stop_short_of_an_infinite_beta():
    assert_allclose(vp.default_times(LINEAR), [0.01, 0.1, 0.5, 1])
    assert (usable_end(LINEAR), usable_end(vp.Cosine())) == (1, 0.99)


def test_default_times_keep_to_where_euler_is_accurate():
    # For EDM, k Euler steps give a variance that is too small by a share of 1/k.
    assert_allclose(vp.default_times(EDM)[0], 0.02 * 80)
    # For a β that rises by s, the variance is too small by about h·(β/4 + s·ᾱ/2) at a late time.
    assert_allclose(vp.default_times(vp.Linear(20, 416))[-1], 0.5)


def test_steps_are_cut_at_the_end():
    assert_array_equal(times_up_to(2, 0.5), [0, 0.25, 0.5])
    assert_array_equal(times_up_to([0.1, 0.1, 0.5 - 1e-8, 0.7], 0.5), [0, 0.1, 0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.time_grid(EDM, 4, "cubic"), "spacing must be one of"),
        (lambda: vp.time_grid(EDM, 4, t_min=2, t_max=2), "must be below t_max"),
        (lambda: vp.time_grid(EDM, 4, shift=0), "must be positive"),
        (lambda: vp.time_grid(EDM, 4, "karras", rho=0), "must be positive"),
        (lambda: vp.time_grid(EDM, 4, rho=3), "Karras grid only"),
        (lambda: vp.time_grid(vp.VE(1, 1), 4, "log-snr"), "Choose other ends"),
        (lambda: as_steps(LINEAR, [0.1, 0.4], np.array([0.5]), float), "Extend them to t = 0.5"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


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
