import subprocess
import sys
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = vp.Linear()
NAMES = "Euler Heun EulerHeun Midpoint Ralston ItoMilstein SEA ShARK SRA1 GeneralShARK"
NAMES += " SlowRK SPaRK Tsit5"
SOLVERS = [getattr(diffrax, name)() for name in NAMES.split()] + [
    vp.Exact(),
    diffrax.ImplicitEuler(root_finder=diffrax.VeryChord(1e-6, 1e-6)),
]


def one_by_one(schedule, x0, ts, *, key, paths, **options):
    solve = partial(vp.solve_path, schedule, x0, ts, **options)
    return jax.vmap(lambda key: solve(key=key))(jax.random.split(key, paths))


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
def test_both_routes_give_the_same_paths(solver, key):
    problem = (LINEAR, np.arange(6.0).reshape(2, 3), [0, 0.0105, 0.1, 0.1, 0.77])
    options = {"key": key, "paths": 3, "steps": 53, "solver": solver}
    paths = vp.simulate(*problem, **options)
    assert_allclose(paths, one_by_one(*problem, **options), atol=1e-5)
    assert_allclose(paths[0, 0], problem[1])


@pytest.mark.parametrize(
    ("schedule", "ts", "steps", "impl"),
    [
        (vp.Discrete([0.1, 0.5, 0.2]), [0.5, 1.0], 30, "rbg"),
        (vp.FromLogSNR(lambda t: 1 - 6 * t), [0.0, 1.0], 40, "unsafe_rbg"),
        (LINEAR, np.linspace(0, 1, 41), 40, "philox2x32"),
        (LINEAR, [1 - 1e-6, 1.0], 10_000, "threefry2x32"),
        (LINEAR, [0.0], 5, "threefry2x32"),
    ],
)
def test_both_routes_agree_on_awkward_input(schedule, ts, steps, impl):
    options = {
        "key": jax.random.key(3, impl=impl),
        "paths": 3,
        "steps": steps,
        "solver": diffrax.Heun(),
    }
    expected = one_by_one(schedule, 1.0, ts, **options)
    assert_allclose(vp.simulate(schedule, 1.0, ts, **options), expected, atol=2e-5)


@pytest.mark.fully_compiled
def test_a_path_is_plain_diffrax_on_the_same_noise(key, x64):
    grid = jnp.linspace(0, 1, 41)
    path = vp.GridBrownianPath(grid, (), jax.random.split(key, 2)[1], diffrax.SpaceTimeLevyArea)
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, x, _: -oracles.beta(t) / 2 * x),
        diffrax.ControlTerm(lambda t, x, _: jnp.sqrt(oracles.beta(t)), path),
    )
    expected = diffrax.diffeqsolve(
        terms, diffrax.ShARK(), 0.0, 1.0, None, 1.0, stepsize_controller=diffrax.StepTo(grid)
    )
    paths = vp.simulate(LINEAR, 1.0, [1.0], key=key, paths=2, steps=40, solver=diffrax.ShARK())
    assert_allclose(paths[1], expected.ys, atol=1e-13)


def test_one_key_gives_one_path_in_both_precisions(key, x64):
    narrow, wide = (
        vp.simulate(LINEAR, kind(1), [1.0], key=key, paths=99) for kind in (np.float32, np.float64)
    )
    assert 0 < abs(np.subtract(narrow, wide)).max() < 2e-4


@pytest.mark.parametrize(
    ("solver", "step"), [(diffrax.Euler(), oracles.euler), (diffrax.Heun(), oracles.heun)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 3e-6)])
def test_scheme_laws_match_a_hand_written_recursion(solver, step, dtype, tolerance):
    expected = oracles.scheme_law(step, np.arange(1001) / 1000)[:, [10, 100, 500, 1000]]
    with jax.enable_x64(dtype == np.float64):
        law = vp.scheme_marginal(LINEAR, dtype(1), [0.01, 0.1, 0.5, 1], solver=solver)
    assert_allclose([law.mean, law.variance], expected, tolerance)


@given(st.lists(st.floats(1e-6, 1) | st.sampled_from([0.25, 0.5, 1.0]), min_size=4, max_size=4))
def test_save_times_split_steps(times):
    ts = np.sort(times)
    grid = np.union1d(np.arange(24) / 24 * ts[-1], ts)
    expected = oracles.scheme_law(oracles.euler, grid)[:, np.searchsorted(grid, ts)]
    with jax.enable_x64(True):
        law = vp.scheme_marginal(LINEAR, 1.0, ts, steps=24)
    assert_allclose([law.mean, law.variance], expected, 1e-11)


def test_a_save_inside_a_step_is_not_interpolated():
    law = vp.scheme_marginal(vp.Linear(1, 1), 1.0, [0.05, 1.0], steps=10)
    assert_allclose(law.variance[0], 0.05, 1e-6)


@pytest.mark.fully_compiled
def test_a_million_float32_steps_keep_their_accuracy():
    law = vp.scheme_marginal(LINEAR, 1.0, [0.5, 1.0], steps=10**6, solver=vp.Exact())
    assert_allclose(law.mean, np.exp(-oracles.gamma(np.array([0.5, 1]))), 5e-6)
    assert_allclose(law.variance, -np.expm1(-2 * oracles.gamma(np.array([0.5, 1]))), 5e-6)


def test_a_solver_sees_a_tables_own_entry_at_both_ends_of_a_step():
    table = vp.Discrete(oracles.DDPM_BETAS[::10])
    rates = np.log1p(-oracles.DDPM_BETAS[::10]) / 2
    for solver, factors in [
        (diffrax.Euler(), 1 + rates),
        (diffrax.Heun(), 1 + rates + rates**2 / 2),
    ]:
        law = vp.scheme_marginal(table, 1.0, [1.0], steps=100, solver=solver)
        assert_allclose(law.mean[0], factors.prod(), 2e-6)


def test_exact_crosses_an_infinite_beta_and_euler_does_not(key):
    law = vp.scheme_marginal(vp.Cosine(), 1.0, [1.0], steps=7, solver=vp.Exact())
    assert_allclose([law.mean[0], law.variance[0]], [0, 1], atol=1e-6)
    for run in (partial(vp.simulate, paths=2), vp.solve_path):
        with pytest.raises(ValueError, match=r"infinite at t = 1.*0\.99.*Exact"):
            run(vp.Cosine(), 1.0, [1.0], key=key)
    assert np.isnan(
        jax.jit(partial(vp.simulate, paths=2))(vp.Cosine(), 1.0, jnp.ones(1), key=key)
    ).all()


def test_paths_start_from_the_marginal_at_zero():
    law = vp.scheme_marginal(vp.FromAlphaBar(lambda t: 0.8 - t / 2), 1.0, [0, 1], solver=vp.Exact())
    assert_allclose([law.mean**2, law.variance], [[0.8, 0.3], [0.2, 0.7]], 1e-5)


def test_adaptive_steps_give_the_marginal(key):
    ts = np.array([0, 0.05, 0.6])
    controller = diffrax.PIDController(rtol=1e-2, atol=1e-2, pcoeff=0.1, icoeff=0.3)
    paths = one_by_one(
        LINEAR,
        1.0,
        ts,
        key=key,
        paths=3000,
        steps=100,
        solver=diffrax.ShARK(),
        stepsize_controller=controller,
    )
    assert_allclose(paths.mean(axis=0), np.exp(-oracles.gamma(ts)), atol=0.11)
    assert_allclose(paths.var(axis=0), -np.expm1(-2 * oracles.gamma(ts)), 0.16)


def test_a_stateful_solver_runs_only_in_solve_path(key):
    run = partial(vp.solve_path, vp.Linear(1, 1), 1.0, [0.5, 1.0], key=key, steps=200)
    assert 0 < abs(run(solver=diffrax.ReversibleHeun()) - run(solver=diffrax.Heun())).max() < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ts": [0.5, 0.2]}, "sorted"),
        ({"ts": [-0.1, 0.2]}, "outside"),
        ({"ts": [0.5, 1.01]}, "outside"),
        ({"ts": [np.nan]}, "finite"),
        ({"ts": []}, "non-empty"),
        ({"ts": 0.5}, "list of times"),
        ({"x0": [1, np.inf]}, "finite"),
        ({"x0": 1j}, "real numbers"),
        ({"x0": 1e8}, "resolve"),
        ({"paths": 0}, "at least 1"),
        ({"paths": 1e5}, "integer"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 10**9}, "at most"),
        ({"paths": 10**9, "x0": np.ones(10**4)}, "GB"),
        ({"key": 0}, "jax.random.key"),
        ({"schedule": vp.Linear}, "Expected a Schedule"),
        ({"solver": diffrax.Heun}, "instance"),
        ({"solver": diffrax.ReversibleHeun()}, "ReversibleHeun carries state"),
        ({"solver": diffrax.HalfSolver(diffrax.Heun())}, "HalfSolver"),
        ({"solver": diffrax.ImplicitEuler()}, "tolerances"),
        ({"solver": diffrax.ALIGN()}, "another form"),
    ],
)
def test_bad_input_is_refused(change, message, key):
    arguments = {"schedule": LINEAR, "x0": 1.0, "ts": [0.01, 1.0], "key": key, "paths": 2}
    with pytest.raises(ValueError, match=message):
        vp.simulate(**arguments | change)


def test_bad_traced_input_gives_nan(key):
    run = jax.jit(partial(vp.simulate, LINEAR, key=key, paths=2, steps=20))
    for x0, ts in [
        (1.0, [0.5, 0.2]),
        (1.0, [-0.1, 0.2]),
        (1.0, [0.5, 2]),
        (1.0, [np.nan, 1]),
        (1e9, [0.1, 0.2]),
    ]:
        assert np.isnan(run(x0, jnp.array(ts))).all()


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.ShARK(), diffrax.Heun(), vp.Exact()])
def test_derivatives_match_finite_differences(solver, key, x64):
    def loss(values, run=vp.simulate):
        low, high, x0, *ts = values
        ts = jnp.array([0, ts[0], ts[0], ts[1]])
        return jnp.sin(
            run(
                vp.Linear(low, high),
                x0 * jnp.ones(2),
                ts,
                key=key,
                paths=5,
                steps=21,
                solver=solver,
            )
        ).sum()

    values, loss = jnp.array([0.3, 9.0, 1.5, 0.123, 0.9]), jax.jit(loss, static_argnames="run")
    expected = [(loss(values + step) - loss(values - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    assert_allclose(jax.jit(jax.grad(loss))(values), expected, 1e-6, 1e-7)
    if isinstance(solver, diffrax.Heun):
        assert_allclose(jax.jit(jax.jacfwd(loss))(values), expected, 1e-6, 1e-7)
    if isinstance(solver, diffrax.Euler):
        assert_allclose(
            jax.jit(jax.grad(partial(loss, run=one_by_one)))(values), expected, 1e-6, 1e-7
        )


def test_second_derivatives_and_dense_saves(key, x64):
    def loss(high):
        return jnp.sum(
            vp.simulate(
                vp.Linear(0.1, high), 1.0, np.linspace(0.1, 1, 10), key=key, paths=3, steps=10
            )
            ** 2
        )

    before, at, after = map(jax.jit(loss), 8 + np.array([-1e-3, 0, 1e-3]))
    assert_allclose(jax.jit(jax.hessian(loss))(8.0), (before - 2 * at + after) / 1e-6, 1e-4)


def test_vmap_over_everything_and_no_recompiling(key, compilations):
    def run(high, x0, ts, key):
        schedule = vp.Linear(0.1, high)
        paths = vp.simulate(schedule, x0, ts, key=key, paths=9, steps=30)
        path = vp.solve_path(schedule, x0, ts, key=key, steps=30)
        return (
            paths,
            path,
            vp.marginal(schedule, x0, ts).mean,
            vp.verify.compare(paths, schedule, x0, ts).mean_z,
        )

    cases = [(20.0, 1.0, [0.11, 1.0], key), (7.0, -2.0, [0.3, 0.6], jax.random.fold_in(key, 1))]
    first = run(*cases[0])
    compiled = len(compilations)
    second = run(*cases[1])
    assert len(compilations) == compiled > 0
    mapped = jax.jit(jax.vmap(run))(
        *(jnp.stack([jnp.asarray(a), jnp.asarray(b)]) for a, b in zip(*cases, strict=True))
    )
    for batch, *rows in zip(mapped, first, second, strict=True):
        assert_allclose(batch, np.stack(rows), atol=2e-5)


@pytest.mark.fully_compiled
def test_memory_does_not_grow_with_paths_times_steps(key):
    def scratch(function):
        return jax.jit(function).lower(20.0).compile().memory_analysis().temp_size_in_bytes

    def run(high):
        return vp.simulate(vp.Linear(0.1, high), 1.0, [0.5, 1.0], key=key, paths=10**6, steps=5000)

    state = 4 * 10**6
    assert scratch(run) < 8 * state
    assert scratch(jax.grad(lambda high: jnp.sum(run(high) ** 2))) < 100 * state


def test_no_global_setting_changes_and_no_array_is_made_on_import():
    script = """
import diffrax, jax
before, arrays = dict(jax.config.values), len(jax.live_arrays())
import vpsde_jax as vp
[getattr(vp, name) for name in vp.__all__]
assert len(jax.live_arrays()) == arrays
vp.verify.moments(vp.Linear(), key=jax.random.key(0), paths=100, steps=12)
assert dict(jax.config.values) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
