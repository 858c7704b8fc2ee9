"""Arrays of times in place of step counts, and data in place of one start."""

from functools import partial

import diffrax
import jax
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = vp.Linear()
TIMES = st.floats(1e-6, 0.4) | st.sampled_from([0.0, 0.1, 0.25])


@pytest.mark.parametrize(
    ("solver", "step"), [(diffrax.Euler(), oracles.euler), (diffrax.Heun(), oracles.heun)]
)
@given(st.lists(TIMES, min_size=5, max_size=5), st.lists(TIMES, min_size=3, max_size=3))
def test_laws_on_any_grid_match_a_recursion(solver, step, nodes, ts):
    nodes, ts = np.sort([*nodes, 0.4]), np.sort(ts)
    grid = np.union1d(np.append(0, nodes), ts)
    expected = oracles.scheme_law(step, grid)[:, np.searchsorted(grid, ts)]
    with jax.enable_x64(True):
        law = vp.scheme_marginal(LINEAR, 1.0, ts, steps=nodes, solver=solver)
    assert_allclose([law.mean, law.variance], expected, 1e-11)


def test_equal_times_give_the_paths_of_their_count(key):
    run = partial(vp.simulate, LINEAR, 1.0, [0.33, 0.5, 1.0], key=key, paths=5)
    assert_allclose(run(steps=np.linspace(0, 1, 21)), run(steps=20), atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "step"), [(diffrax.Euler(), oracles.euler), (diffrax.Heun(), oracles.heun)]
)
def test_strong_errors_on_a_grid(solver, step, key):
    grids = [np.linspace(0, 0.9, n + 1) ** 2 for n in (12, 5)]
    study = vp.convergence.exact(LINEAR, solver, grids)
    assert (study.steps.tolist(), study.t) == ([5, 12], 0.81)
    assert_allclose(study.strong_error[0], oracles.strong_error(step, grids[1]), 1e-9)
    sampled = vp.convergence.sampled(LINEAR, solver, grids, key=key, paths=20_000)
    assert_allclose(sampled.strong_error, study.strong_error, 0.04)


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run(steps=[0, 0.7, 0.4, 1]), "0.7 precedes 0.4"),
        (lambda run: run(steps=[0, 0.5]), "end at 0.5.*t = 1"),
        (lambda run: run(steps=[10, 20]), "steps = 10 is outside"),
        (lambda run: run(paths=None), "Pass paths"),
        (lambda run: vp.time_grid(LINEAR, 4, "cubic"), "karras"),
        (lambda run: vp.time_grid(vp.Cosine(), 4, "karras", t_max=1), "-inf at t = 1"),
    ],
)
def test_bad_grids_are_refused(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(partial(vp.simulate, LINEAR, 1.0, [1.0], key=key, paths=2))


def test_a_bad_traced_grid_gives_nan(key):
    run = jax.jit(partial(vp.simulate, LINEAR, 1.0, [0.1], key=key, paths=2))
    for grid in ([0, 0.07, 0.04, 0.1], [0, 0.01, 0.02, 0.03]):
        assert np.isnan(run(steps=np.float32(grid))).all()


def test_one_path_from_each_row(key, rng):
    data, ts = rng.normal(size=(5, 2, 3)), [0, 0.2, 0.5]
    paths = vp.simulate(LINEAR, data, ts, key=key, steps=20)
    solve = partial(vp.solve_path, LINEAR, ts=ts, steps=20)
    assert_allclose(paths, jax.vmap(solve)(data, key=jax.random.split(key, 5)), atol=1e-5)


def test_data_of_unit_variance_keeps_it(key, rng):
    data = rng.choice([-1.0, 1.0], 100_000)
    paths = np.asarray(
        vp.simulate(LINEAR, data, [0.1, 0.3, 1], key=key, steps=3, solver=vp.Exact())
    )
    assert_allclose(paths.var(axis=0), 1, 0.025)
    assert_allclose(
        data @ paths / len(data), np.exp(-oracles.gamma(np.array([0.1, 0.3, 1]))), atol=0.02
    )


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
