"""Studies of a solver, against mpmath and the orders that theory gives for additive noise."""

import diffrax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax.convergence import _coupling as coupling
from vpsde_jax.convergence._solver import _coupled_errors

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
    "ItoMilstein": (1, 1),
    "SlowRK": (2, 2),
    "SPaRK": (2, 2),
}
TABLE = [0.02, 0.4, 0.1, 0.7, 0.3, 0.05, 0.6]


def test_errors_match_mpmath():
    reports = []
    study = vp.convergence.exact(
        LINEAR, diffrax.Euler(), [23, 16, 40], progress=lambda *report: reports.append(report)
    )
    assert reports == [(16, 79), (39, 79), (79, 79)]
    assert_allclose(
        study.strong_error[0], oracles.euler_strong_error(oracles.beta, oracles.gamma, 16), 1e-9
    )
    mean, variance = oracles.scheme_law(oracles.euler, np.arange(17) / 16)[:, -1]
    assert_allclose(study.mean_error[0], mean - np.exp(-5.025), 1e-10)
    assert_allclose(study.variance_error[0], variance + np.expm1(-10.05), 1e-10)
    shark = vp.convergence.exact(LINEAR, diffrax.ShARK(), [128, 256])
    assert_allclose(shark.strong_error[1], 1.8717e-4, 3e-5)
    assert abs(shark.strong_order - 2) < 0.1 and shark.strong.local.shape == (1,)

    # An array counts as its root mean square.
    scaled = vp.convergence.exact(LINEAR, diffrax.Euler(), [23, 16, 40], x0=[1, -7])
    assert_allclose(scaled.mean_error, 5 * study.mean_error)


def test_errors_on_given_times():
    grids = [np.linspace(0, 0.9, n + 1) ** 2 for n in (12, 5)]
    study = vp.convergence.exact(LINEAR, diffrax.Heun(), grids)
    assert (study.steps.tolist(), study.t) == ([5, 12], 0.81)
    assert_allclose(study.strong_error[0], oracles.strong_error(oracles.heun, grids[1]), 1e-9)


def test_noise_at_time_zero_is_carried_by_the_solvers_steps():
    schedule = vp.FromAlphaBar(lambda t: 0.8 * jnp.exp(-t))
    study = vp.convergence.exact(schedule, diffrax.Euler(), [1, 2])
    # One step halves the state and adds a variance of 1.
    assert_allclose(study.mean_error[0], 0.8**0.5 * (0.5 - np.exp(-0.5)), 1e-7)
    assert_allclose(study.variance_error[0], 0.2 / 4 + 0.8 / np.e, 1e-7)


@pytest.mark.parametrize("name", ORDERS)
def test_orders(name):
    study = vp.convergence.exact(LINEAR, getattr(diffrax, name)(), COUNTS, x0=2.0)
    assert_allclose([study.strong_order, study.weak_order], ORDERS[name], atol=0.1)


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.ShARK()])
def test_sampled_errors_agree(solver, key):
    problem = (LINEAR, solver, COUNTS[:5])
    exact = vp.convergence.exact(*problem, x0=2.0)
    sampled = vp.convergence.sampled(*problem, x0=2.0, key=key, paths=10_000, confidence=1 - 1e-7)
    assert len(sampled.intervals) == 3
    for name, bounds in sampled.intervals.items():
        assert (np.diff(np.c_[bounds[:, 0], getattr(exact, name), bounds[:, 1]]) >= 0).all(), name
    assert_allclose(sampled.intervals["strong_error"].T, [exact.strong_error] * 2, 0.12)
    assert_allclose(sampled.strong_error, exact.strong_error, 0.05)
    # Each of 50 one-sided bounds may fail with a probability of 2e-9, which is at 5.88σ.
    assert_allclose(
        np.diff(sampled.intervals["mean_error"])[-1] / 2, 5.88 * exact.strong_error[-1] / 100, 0.06
    )


def test_standard_errors_are_the_spread_of_the_estimates(rng):
    first, second = rng.normal(size=(2, 2000, 200))
    found = [_coupled_errors(0.5 + a, a + 2 * b, 0.1) for a, b in zip(first, second, strict=True)]
    values, noise, bounds = (np.array(field) for field in zip(*found, strict=True))
    true = np.array([1.25**0.5, 0.5, 1])
    assert_allclose(values.mean(axis=0), true, 0.03)
    assert_allclose(noise.mean(axis=0), values.std(axis=0), 0.1)
    missed = np.mean((true < bounds[..., 0]) | (true > bounds[..., 1]), axis=0)
    assert abs(missed[1] - 0.2) < 0.05 and (missed > 0.03).all() and (missed < 0.25).all()


def test_knots_inside_steps():
    decays = [-mp.log1p(-b) / 2 for b in TABLE]

    def gamma(t):
        return sum(decay * min(max(7 * t - k, 0), 1) for k, decay in enumerate(decays))

    breaks = [mp.mpf(k) / 7 for k in range(1, 7)]
    expected = oracles.euler_strong_error(
        lambda t: 14 * decays[min(int(7 * t), 6)], gamma, 10, breaks
    )
    exact = vp.convergence.exact(vp.Discrete(TABLE), diffrax.Euler(), [10, 33])
    assert_allclose(exact.strong_error[0], expected, 1e-10)


def test_a_jump_in_beta_that_no_knot_names():
    def gamma(t):
        return max(t, 9 * t - mp.mpf(8) / 3) / 2

    expected = oracles.euler_strong_error(lambda t: 1 + 8 * (3 * t > 1), gamma, 10, [mp.mpf(1) / 3])
    bent = vp.FromAlphaBar(lambda t: jnp.exp(-jnp.maximum(t, 9 * t - 8 / 3)))
    found = vp.convergence.exact(bent, diffrax.Euler(), [10, 50])
    assert_allclose(found.strong_error[0], expected, 1e-8)


def test_a_beta_that_no_panels_resolve_is_refused(monkeypatch):
    monkeypatch.setattr(coupling, "_REFINEMENTS", 2)
    monkeypatch.setattr(coupling, "_quadrature_error", lambda _, starts, ends: 0 * starts + 2e-8)
    with pytest.raises(ValueError, match="too rough"):
        vp.convergence.exact(LINEAR, diffrax.Euler(), [8, 16])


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


@pytest.mark.parametrize("steps", [[10, 16], [11, 12, 13]])
def test_an_early_slope_is_no_order(steps):
    assert vp.convergence.exact(LINEAR, diffrax.Euler(), steps).weak.status == "not yet asymptotic"


def test_unstable_counts_do_not_spoil_an_order():
    study = vp.convergence.exact(LINEAR, diffrax.Euler(), [4, 100, 137, 300])
    assert study.unstable.tolist() == [True, False, False, False]
    assert abs(study.strong_order - 1) < 0.05


def test_implicit_steps_are_stable():
    solver = diffrax.ImplicitEuler(root_finder=diffrax.VeryChord(1e-9, 1e-9))
    study = vp.convergence.exact(vp.Linear(), solver, [2, 4, 8])
    assert not study.unstable.any()
    assert study.strong.status == "not yet asymptotic"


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


def test_a_long_table_is_summed_a_bounded_number_of_times(monkeypatch):
    calls, original = [], coupling._quadrature_error
    monkeypatch.setattr(coupling, "_quadrature_error", lambda *a: calls.append(1) or original(*a))
    table = vp.Discrete(np.full(100_000, 1e-5))
    study = vp.convergence.exact(table, diffrax.Euler(), [8, 16])
    rate = -1e5 * np.log1p(-1e-5)
    assert_allclose(study.mean_error[0], (1 - rate / 16) ** 8 - np.exp(-rate / 2), 1e-9)
    assert len(calls) <= 20  # In pieces of 4,096 entries there would be over 50.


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


def test_times_with_no_error_to_measure_are_refused():
    with pytest.raises(ValueError, match="Choose t > 0"):
        vp.convergence.exact(LINEAR, diffrax.Euler(), [8, 16], t=0.0)
    with pytest.raises(ValueError, match="infinite at t = 1"):
        vp.convergence.exact(vp.Cosine(), diffrax.Euler(), [8, 16], t=1.0)
