import diffrax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax.convergence import _coupling as coupling

LINEAR = vp.Linear()
COUNTS = [16, 32, 64, 128, 256, 512]
ORDERS = {
    "Euler": (1, 1),
    "Heun": (1, 2),
    "SEA": (1, 1),
    "ShARK": (2, 2),
    "SRA1": (2, 2),
    "Midpoint": (1, 2),
    "Ralston": (1, 2),
    "EulerHeun": (1, 1),
    "GeneralShARK": (2, 2),
}
TABLE = [0.02, 0.4, 0.1, 0.7, 0.3, 0.05, 0.6]


def assert_inside_intervals(sampled, exact):
    assert len(sampled.intervals) == 3
    for name, (low, high) in ((name, bounds.T) for name, bounds in sampled.intervals.items()):
        assert np.all((low <= getattr(exact, name)) & (getattr(exact, name) <= high)), name


@pytest.mark.fully_compiled
def test_errors_match_mpmath():
    study = vp.convergence.exact(LINEAR, diffrax.Euler(), [23, 16])
    expected = [oracles.euler_strong_error(oracles.beta, oracles.gamma, n) for n in (16, 23)]
    assert_allclose(study.strong_error, expected, 1e-9)
    mean, variance = oracles.scheme_law(oracles.euler, np.arange(17) / 16)[:, -1]
    assert_allclose(study.mean_error[0], mean - np.exp(-5.025), 1e-10)
    assert_allclose(study.variance_error[0], variance + np.expm1(-10.05), 1e-10)
    assert_allclose(
        vp.convergence.exact(LINEAR, diffrax.ShARK(), [128, 256]).strong_error[1], 1.8717e-4, 3e-5
    )


@pytest.mark.parametrize("name", ORDERS)
def test_orders_and_the_sampled_check(name, key):
    solver = getattr(diffrax, name)()
    exact = vp.convergence.exact(LINEAR, solver, COUNTS, x0=2.0)
    assert_allclose([exact.strong_order, exact.weak_order], ORDERS[name], atol=0.1)
    sampled = vp.convergence.sampled(
        LINEAR, solver, COUNTS, x0=2.0, key=key, paths=10_000, confidence=1 - 1e-7
    )
    assert_inside_intervals(sampled, exact)
    assert_allclose(sampled.intervals["strong_error"].T, [exact.strong_error] * 2, 0.12)
    if name == "Euler":
        assert abs(sampled.weak_order - 1) < 0.1


def test_knots_inside_steps(key):
    decays = [-mp.log1p(-b) / 2 for b in TABLE]

    def gamma(t):
        return sum(decay * min(max(7 * t - k, 0), 1) for k, decay in enumerate(decays))

    breaks = [mp.mpf(k) / 7 for k in range(1, 7)]
    expected = oracles.euler_strong_error(
        lambda t: 14 * decays[min(int(7 * t), 6)], gamma, 10, breaks
    )
    exact = vp.convergence.exact(vp.Discrete(TABLE), diffrax.Euler(), [10, 33])
    assert_allclose(exact.strong_error[0], expected, 1e-10)
    assert_inside_intervals(
        vp.convergence.sampled(
            vp.Discrete(TABLE),
            diffrax.Euler(),
            [10, 33],
            key=key,
            paths=20_000,
            confidence=1 - 1e-7,
        ),
        exact,
    )


@pytest.mark.parametrize(
    ("schedule", "solver", "steps", "t", "status"),
    [
        (LINEAR, diffrax.Euler(), [2, 4], None, "unstable"),
        (LINEAR, diffrax.Euler(), [10, 12, 14], None, "not yet asymptotic"),
        (vp.Cosine(), diffrax.Euler(), [16, 32, 64], 0.9999, "not yet asymptotic"),
        (vp.Linear(0, 0), diffrax.Euler(), [4, 8], None, "at rounding"),
        (vp.Linear(1, 1), diffrax.ShARK(), [2000, 4000], 1e-3, "at rounding"),
        (vp.Cosine(), vp.Exact(), [4, 8], 1.0, "exact"),
    ],
)
def test_no_slope_is_given_where_it_would_mislead(schedule, solver, steps, t, status):
    study = vp.convergence.exact(schedule, solver, steps, t=t)
    assert study.strong.status == status
    assert np.isnan(study.strong_order)
    assert status in str(study)


def test_unstable_counts_do_not_spoil_an_order():
    study = vp.convergence.exact(LINEAR, diffrax.Euler(), [4, 100, 137, 300])
    assert study.unstable.tolist() == [True, False, False, False]
    assert abs(study.strong_order - 1) < 0.05


def test_shark_loses_an_order_where_beta_starts_at_zero():
    assert (
        abs(vp.convergence.exact(vp.Linear(0, 20), diffrax.ShARK(), COUNTS, t=0.1).strong_order - 1)
        < 0.1
    )


def test_new_step_counts_do_not_compile(compilations):
    vp.convergence.exact(LINEAR, diffrax.Euler(), [16, 32])
    compiled = len(compilations)
    study = vp.convergence.exact(vp.Linear(0.2, 15), diffrax.Euler(), [17, 5000, 100_000])
    assert len(compilations) == compiled
    assert abs(study.strong_order - 1) < 0.01


@pytest.mark.parametrize("tolerance", [0.3, 0.01])
def test_steps_needed_is_the_fewest(tolerance):
    def bias(steps):
        grid = np.union1d(np.arange(steps + 1) / steps, [0.03])
        mean, variance = oracles.scheme_law(oracles.euler, grid)[
            :, np.searchsorted(grid, [0.03, 1])
        ]
        alpha = np.exp(-oracles.gamma(np.array([0.03, 1])))
        sigma = np.sqrt(1 - alpha**2)
        return max(abs(3 * (mean - alpha) / sigma).max(), abs(np.sqrt(variance) / sigma - 1).max())

    needed = vp.convergence.steps_needed(
        LINEAR, diffrax.Euler(), [0.03, 1], tolerance=tolerance, x0=3.0
    )
    assert bias(needed) <= tolerance < min(map(bias, range(max(needed - 12, 1), needed)))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "two"),
        (16, "two"),
        ([8, 16, 8], "repeated"),
        ([0, 4], "at least 1"),
        ([2.5, 4], "integer"),
    ],
)
def test_bad_step_counts(steps, message):
    with pytest.raises(ValueError, match=message):
        vp.convergence.exact(LINEAR, diffrax.Euler(), steps)


@pytest.mark.parametrize("steps", [[10, 16], [11, 12, 13]])
def test_an_early_slope_is_no_order(steps):
    assert vp.convergence.exact(LINEAR, diffrax.Euler(), steps).weak.status == "not yet asymptotic"


def test_a_jump_in_beta_that_no_knot_names():
    bent = vp.FromAlphaBar(lambda t: jnp.exp(-jnp.maximum(t, 9 * t - 8 / 3)))
    same = vp.Discrete(-np.expm1(-np.array([1, 9, 9]) / 3))
    found, expected = (vp.convergence.exact(s, diffrax.Heun(), [10, 50]) for s in (bent, same))
    assert_allclose(found.strong_error, expected.strong_error, 1e-8)
    assert_allclose(found.variance_error, expected.variance_error, 1e-8)


def test_a_long_table_is_summed_a_bounded_number_of_times(monkeypatch):
    calls, original = [], coupling._quadrature_error
    monkeypatch.setattr(coupling, "_quadrature_error", lambda *a: calls.append(1) or original(*a))
    table = vp.Discrete(np.full(100_000, 1e-5))
    study = vp.convergence.exact(table, diffrax.Euler(), [8, 16])
    rate = -1e5 * np.log1p(-1e-5)
    assert_allclose(study.mean_error[0], (1 - rate / 16) ** 8 - np.exp(-rate / 2), 1e-9)
    assert len(calls) <= 20  # In pieces of 4,096 entries there would be over 50.
