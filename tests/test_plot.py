import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("schedules", "quantity", "scale"),
    [
        ([vp.Linear()], "beta", "log"),
        ([vp.EDM()], "beta", "linear"),
        ([vp.Linear(), vp.EDM()], "beta", "symlog"),
        ([vp.Linear()], "sigma", "linear"),
        ([vp.Linear(), vp.EDM()], "sigma", "log"),
    ],
)
def test_the_axis_has_a_place_for_every_curve(schedules, quantity, scale):
    named = {repr(schedule): schedule for schedule in schedules}
    assert vp.plot.schedules(named, quantity).get_yscale() == scale


def test_the_exact_moments_of_a_data_set_include_its_own():
    ax = vp.plot.moments(np.zeros((2, 1)), vp.RectifiedFlow(), [1.0, 5.0], [0.5])
    curves = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert_allclose(curves["exact mean"][[0, -1]], [3, 1.5], 1e-6)
    assert_allclose(curves["exact variance"][[0, -1]], [4, 1.25], 1e-6)
