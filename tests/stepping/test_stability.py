"""The rules that refuse a run, on either side of each threshold."""

import numpy as np
import pytest

import vpsde_jax as vp
from vpsde_jax._core.affine import AffineMap
from vpsde_jax._core.compiling import compiled
from vpsde_jax._stepping import stability
from vpsde_jax._stepping.grid import Grid

is_stable = compiled(stability.is_stable)
is_stable_in_reverse = compiled(stability.is_stable_in_reverse)


def judged(schedule, steps, factor=0.5, inflation=1.0):
    """The rule on equal steps to t = 1, the last of which has that factor."""
    grid = Grid(np.linspace(0, 1, steps + 1, dtype="f4"), np.array([steps]))
    growth = np.float32([0] * (steps - 1) + [factor - 1])
    return bool(is_stable(schedule, grid, growth, inflation * np.asarray(schedule.variance([1.0]))))


@pytest.mark.parametrize(
    ("steps", "beta_h", "factor", "inflation", "stable"),
    [
        (100, 2.1, -1.05, 1, False),
        (100, 2.1, -0.95, 1.9, True),
        (100, 1.9, -1.05, 9, True),
        (100, 2.1, -0.95, 2.1, False),
        (100, 2.1, 0.5, 0.1, True),
        (99, 2.1, -0.95, 9, True),
        (99, 2.1, 1.05, 1, False),
    ],
)
def test_stiff_steps(steps, beta_h, factor, inflation, stable):
    high = beta_h * steps
    assert judged(vp.Linear(high / 2, high), steps, factor, inflation) == stable


@pytest.mark.parametrize(
    ("at", "rise", "inflation", "stable"),
    [
        (50, 4.2, 2.1, False),
        (50, 4.2, 0.45, False),
        (50, 4.2, 0.55, True),
        (50, 4.2, 1.9, True),
        (50, 3.8, 9, True),
        (8, 9, 9, True),
        (13, 9, 9, False),
    ],
)
def test_a_surge_in_the_noise(at, rise, inflation, stable):
    table = vp.Discrete(np.where(np.arange(100) < at, 1e-4, rise * 1e-4))
    assert judged(table, 100, inflation=inflation) == stable


@pytest.mark.parametrize(
    ("factors", "noise", "exact", "stable"),
    [
        ([-1.5, 1], 1.8, [1, 1, 1], False),
        ([-1.5, 1], 1.7, [1, 1, 1], True),
        ([-9, 0.1], 1, [1, 1, 1], True),
        ([-1, 1], 99, [1, 1, 1], True),
        ([-1.1, 1], 99, [1, 1, 1], False),
        ([1.9, 1], 99, [1, 4, 4], True),
        ([0.9, 1], 99, [4, 1, 1], True),
        ([1.5, 1], np.nan, [1, 1, 1], False),
    ],
)
def test_reverse_steps_must_both_amplify_and_double_the_std(factors, noise, exact, stable):
    factors = np.float32(factors)
    steps = AffineMap(factors, factors - 1, 0 * factors, np.float32([0, noise]))
    assert is_stable_in_reverse(steps, np.float32(exact)) == stable


def test_a_refusal_names_steps_that_work():
    message = str(stability.blow_up_error(vp.Linear(0.1, 2990), "Heun", 1.0, 1000))
    assert "Heun is unstable with 1,000 steps" in message
    assert "β reaches 2990 at t = 1," in message and "Use 15000 steps" in message
    assert "Use" not in str(stability.blow_up_error(vp.Linear(0.1, 1e7), "Heun", 1.0, 1000))
    surge = stability.blow_up_error(vp.Unscaled(vp.Cosine()), "Euler", 0.99999, 1000)
    assert "g²/σ² reaches 2e+05" in str(surge)


def test_rounding_may_reach_an_eighth_of_sigma():
    magnitudes, stds = 2**20 * np.array([0.9, 1.1, 9]), np.array([1, 1, 0])
    assert stability.unresolved(magnitudes, stds, "f4").tolist() == [False, True, False]
    with pytest.raises(ValueError, match="float32 to resolve the noise: at t = 0.2, σ = 1"):
        stability.require_resolved(magnitudes, stds, "f4", [0.1, 0.2, 0.3])
