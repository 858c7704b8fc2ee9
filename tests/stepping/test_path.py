"""`solve_path`, and that `simulate` gives the same paths. Most tests share their compilations."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from custom_solvers import path_by_path
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR, X0, TS = vp.Linear(), np.arange(6.0).reshape(2, 3), [0, 0.0105, 0.1, 0.1, 0.77]
STEPS = 120
ROUTES = [partial(vp.simulate, paths=3, steps=STEPS), partial(vp.solve_path, steps=STEPS)]


@pytest.mark.parametrize(
    ("schedule", "ts", "solver", "impl"),
    [
        (LINEAR, TS, diffrax.Euler(), "threefry2x32"),
        (LINEAR, [0] * 5, diffrax.Euler(), "threefry2x32"),
        (LINEAR, np.linspace(0, 1, STEPS + 1), diffrax.ShARK(), "philox2x32"),
        # Tsit5 would reuse the last step's slope, from before the jump.
        (vp.Discrete([0.1, 0.5, 0.2]), [0.5, 1.0], diffrax.Tsit5(), "rbg"),
        (vp.FromLogSNR(lambda t: 1 - 6 * t), [0.0, 1.0], vp.Exact(), "unsafe_rbg"),
    ],
)
def test_both_routes_give_the_same_paths(schedule, ts, solver, impl):
    options = {"key": jax.random.key(3, impl=impl), "paths": 3, "steps": STEPS, "solver": solver}
    expected = path_by_path(schedule, X0, ts, **options)
    assert_allclose(vp.simulate(schedule, X0, ts, **options), expected, atol=2e-5)


def test_one_path_from_each_row(key, rng):
    data = rng.normal(size=(3, *X0.shape))
    paths = np.asarray(vp.simulate(LINEAR, data, TS, key=key, steps=STEPS))
    assert_allclose(paths[:, 0], data, 1e-6)
    for path, x0, own in zip(paths, data, jax.random.split(key, 3), strict=True):
        assert_allclose(path, vp.solve_path(LINEAR, x0, TS, key=own, steps=STEPS), atol=1e-5)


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


def test_the_brownian_path_refuses_what_it_does_not_have(key):
    for ts in ([0.0], [0, 0.5, 0.4], [[0, 1.0]]):
        with pytest.raises(ValueError, match="increasing order"):
            vp.GridBrownianPath(ts, (), key)
    with pytest.raises(ValueError, match="levy_area must be"):
        vp.GridBrownianPath([0, 1.0], (), key, diffrax.SpaceTimeTimeLevyArea)
    with pytest.raises(ValueError, match="both ends"):
        vp.GridBrownianPath([0, 1.0], (), key).evaluate(0.5)


def test_implicit_and_stateful_solvers(key):
    run = partial(vp.solve_path, LINEAR, X0, TS, key=key, steps=STEPS)
    implicit = diffrax.ImplicitEuler(root_finder=diffrax.VeryChord(1e-6, 1e-6))
    for solver in (implicit, diffrax.ReversibleHeun()):
        assert 0 < abs(np.subtract(run(solver=solver), run())).max() < 0.15


def test_adaptive_steps_give_the_marginal_or_say_that_they_failed(key):
    def run(shortest):
        controller = diffrax.PIDController(
            0.01, 0.01, dtmin=np.float32(shortest), force_dtmin=False
        )
        options = {"steps": 1, "solver": diffrax.ShARK(), "stepsize_controller": controller}
        return np.asarray(vp.solve_path(LINEAR, np.ones(3000), ts, key=key, **options))

    ts = np.array([0, 0.05, 0.6])
    paths = run(1e-6)
    assert_allclose(paths.mean(axis=1), np.exp(-oracles.gamma(ts)), atol=0.11)
    assert_allclose(paths.var(axis=1), -np.expm1(-2 * oracles.gamma(ts)), 0.16)
    with pytest.raises(ValueError, match="ShARK did not reach t = 0.6"):
        run(0.5)


@pytest.mark.parametrize(
    ("solver", "controller", "message"),
    [
        (diffrax.Heun(), diffrax.ConstantStepSize(), "must be adaptive"),
        (None, diffrax.PIDController(0.1, 0.1), "Euler has no error estimate"),
    ],
)
def test_a_controller_must_fit_the_solver(solver, controller, message, key):
    with pytest.raises(ValueError, match=message):
        vp.solve_path(LINEAR, X0, TS, key=key, solver=solver, stepsize_controller=controller)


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


@pytest.mark.parametrize("run", ROUTES, ids=["simulate", "solve_path"])
def test_a_run_that_would_be_wrong_is_refused(run, key):
    with pytest.raises(ValueError, match=r"Euler is unstable with 120 steps.*Exact\(\)"):
        run(vp.Linear(0.1, 600), X0, TS, key=key)
    with pytest.raises(ValueError, match="resolve the noise"):
        run(LINEAR, 1e8 * X0, TS, key=key)


def test_solve_path_counts_a_rounding_at_each_step(key):
    # At t = 0.77, one rounding of the mean is σ/16. Those of 120 steps are √10 times that.
    x0, ts = np.full_like(X0, 2**19 / np.exp(-oracles.gamma(0.77))), [0.77] * 5
    assert np.isfinite(ROUTES[0](LINEAR, x0, ts, key=key)).all()
    with pytest.raises(ValueError, match="resolve the noise"):
        ROUTES[1](LINEAR, x0, ts, key=key)


@jax.jit
@jax.vmap
def traced_routes(high, x0, ts, key):
    return [run(vp.Linear(0.1, high), x0, ts, key=key) for run in ROUTES]


def test_under_jit_and_vmap_bad_input_gives_nan_and_other_input_its_path(key, compilations):
    cases = [
        (20.0, X0, TS),
        (7.0, -X0, [0.1, 0.2, 0.3, 0.4, 0.6]),
        (20.0, X0, TS[::-1]),
        (20.0, X0, [-0.1, *TS[1:]]),
        (20.0, X0, [*TS[1:], 2]),
        (20.0, X0, [np.nan, *TS[1:]]),
        (20.0, 1e9 * X0, TS),
        (600.0, X0, TS),
    ]
    keys = jax.random.split(key, len(cases))
    found = traced_routes(*map(np.float32, zip(*cases, strict=True)), keys)
    for run, results in zip(ROUTES, map(np.asarray, found), strict=True):
        assert np.isnan(results[2:]).all()
        for (high, *problem), own, result in zip(cases[:2], keys, results, strict=False):
            compiled = len(compilations)
            assert_allclose(result, run(vp.Linear(0.1, high), *problem, key=own), atol=2e-5)
        assert len(compilations) == compiled  # In the second case.


def test_one_key_gives_one_path_in_both_precisions(key):
    narrow = ROUTES[0](LINEAR, X0, TS, key=key)
    with jax.enable_x64(True):
        assert 0 < abs(np.subtract(ROUTES[0](LINEAR, X0, TS, key=key), narrow)).max() < 2e-4


def test_derivatives_match_finite_differences(key, x64):
    def loss(values, run, xp=jnp):
        low, high, scale, early, late = values
        ts = xp.array([0, early, early, 0.5, late])
        return xp.sin(xp.asarray(run(vp.Linear(low, high), scale * X0, ts))).sum()

    def first_path(*problem):
        return ROUTES[0](*problem, key=key)[0]

    values, value = np.array([0.3, 9.0, 1.5, 0.123, 0.9]), partial(loss, run=first_path, xp=np)
    expected = [(value(values + step) - value(values - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    for run in (first_path, partial(ROUTES[1], key=jax.random.split(key, 3)[0])):
        assert_allclose(jax.jit(jax.grad(partial(loss, run=run)))(values), expected, 1e-6, 1e-7)


def test_second_derivatives_and_dense_saves(key, x64):
    def loss(high):
        ts = np.linspace(0.1, 1, 10)
        return jnp.sum(vp.simulate(vp.Linear(0.1, high), 1.0, ts, key=key, paths=3, steps=10) ** 2)

    derivatives = jax.jit(lambda high: jax.jvp(jax.value_and_grad(loss), (high,), (1.0,)))
    found = np.array([derivatives(high) for high in (8 - 1e-3, 8.0, 8 + 1e-3)])
    before, at, after = found[:, 0, 0]
    assert_allclose(found[1, 1, 1], (before - 2 * at + after) / 1e-6, 1e-4)


@pytest.mark.fully_compiled
def test_memory_does_not_grow_with_paths_times_steps(key):
    def scratch(function):
        return jax.jit(function).lower(20.0).compile().memory_analysis().temp_size_in_bytes

    def run(high):
        return vp.simulate(vp.Linear(0.1, high), 1.0, [0.5, 1.0], key=key, paths=10**6, steps=5000)

    state = 4 * 10**6
    assert scratch(run) < 8 * state
    assert scratch(jax.grad(lambda high: jnp.sum(run(high) ** 2))) < 100 * state
