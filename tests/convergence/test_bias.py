"""The steps that a tolerance takes, and their time."""

import diffrax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax.convergence import _bias

LINEAR = vp.Linear()


def test_bias_is_in_units_of_sigma():
    bias = _bias.relative_bias(np.array([1.0, 5]), np.array([9.0, 1]), np.array([4.0, 0]))
    assert_allclose(bias, [[0.5, 0], [0.5, 0]])


@pytest.mark.parametrize("tolerance", [0.3, 0.1])
def test_steps_needed_is_the_fewest(tolerance):
    def bias(steps):
        grid = np.union1d(np.arange(steps + 1) / steps, [0.03])
        mean, variance = oracles.scheme_law(oracles.euler, grid)[
            :, np.searchsorted(grid, [0.03, 1])
        ]
        alpha = np.exp(-oracles.gamma(np.array([0.03, 1])))
        sigma = np.sqrt(1 - alpha**2)
        return max(
            abs(300 * (mean - alpha) / sigma).max(), abs(np.sqrt(variance) / sigma - 1).max()
        )

    needed = vp.convergence.steps_needed(
        LINEAR, diffrax.Euler(), [0.03, 1], tolerance=tolerance, x0=[0, -300.0]
    )
    assert bias(needed) <= tolerance < min(map(bias, range(max(needed - 12, 1), needed)))


def test_a_tolerance_out_of_reach_is_refused(monkeypatch):
    monkeypatch.setattr(_bias, "_CAPACITIES", (2**13,))
    with pytest.raises(ValueError, match="Euler does not reach a tolerance of 1e-06"):
        vp.convergence.steps_needed(
            LINEAR, diffrax.Euler(), [0.03, 1], tolerance=1e-6, x0=[0, -3.0]
        )


def test_seconds_times_each_run_to_its_own_end(monkeypatch):
    runs = []
    monkeypatch.setattr(
        _bias, "prepare", lambda _, x0, ts, steps, *a, **k: runs.append((ts, steps))
    )
    monkeypatch.setattr(_bias, "run_plan", lambda plan, key, paths: key)
    assert vp.convergence.seconds(LINEAR, diffrax.Euler(), [[0, 0.5], 4]).shape == (2,)
    assert runs == [([0.5], [0, 0.5])] * 4 + [([1.0], 4)] * 4
