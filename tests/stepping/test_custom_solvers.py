"""For any solver, `simulate` is `solve_path` row by row, or the solver is refused by name."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from custom_solvers import (
    Momentum,
    OneStep,
    TwoHalves,
    Wrapped,
    by_jacobian,
    euler,
    exponential_midpoint,
    theta_half,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR, X0, TS = vp.Linear(), np.array([1.0, -0.5, 0.0]), [0.105, 1.0]
AFFINE = {
    "exponential midpoint": OneStep(exponential_midpoint),
    "implicit, by its Jacobian": OneStep(by_jacobian),
    "with an offset": OneStep(lambda y, f, noise, h: euler(y, f, noise, h) + 3 * h),
    "around ShARK": Wrapped(diffrax.ShARK(), lambda y: (y + 1) - 1),
    "around Heun": Wrapped(diffrax.Heun(), lambda y: 0.99 * y),
}
NOT_AFFINE = {
    "clipped": lambda *step: jnp.clip(euler(*step), -1, 1),
    "clipped far out": lambda *step: jnp.clip(euler(*step), -1e6, 1e6),
    "tamed": lambda y, f, noise, h: y + h * f(y) / (1 + h * jnp.abs(f(y))) + noise,
    "signs for noise": lambda y, f, noise, h: y + h * f(y) + jnp.sign(noise) * h**0.5,
    "a dead zone": lambda y, *step: euler(jnp.where(jnp.abs(y) < 1e-3, 0, y), *step),
    "half precision": lambda *step: euler(*step).astype("f2").astype(step[0].dtype),
    "a mask on its start": lambda y, *step: jnp.where(y == -0.5, y, euler(y, *step)),
    "shared noise": lambda y, f, noise, h: y + h * f(y) + noise[0],
}


def one_by_one(x0, ts, *, key, paths, **options):
    solve = partial(vp.solve_path, LINEAR, x0, ts, **options)
    return jax.vmap(lambda key: solve(key=key))(jax.random.split(key, paths))


@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_solver_takes_both_routes(name, key, compilations):
    options = {"key": key, "paths": 3, "steps": 40, "solver": AFFINE[name]}
    paths = vp.simulate(LINEAR, X0, TS, **options)
    assert_allclose(paths, one_by_one(X0, TS, **options), atol=1e-5)
    compiled = len(compilations)
    vp.simulate(LINEAR, X0, TS, **options)
    assert len(compilations) == compiled


@pytest.mark.parametrize(
    ("rule", "factors"),
    [
        (exponential_midpoint, lambda a: (np.exp(a), np.exp(a / 2))),
        (theta_half, lambda a: ((1 + a / 2) / (1 - a / 2), 1 / (1 - a / 2))),
    ],
)
def test_a_solver_that_reads_the_rate_has_its_own_law(rule, factors):
    def step(t0, t1):
        beta = float(oracles.beta((t0 + t1) / 2))
        on_x, on_noise = factors(-beta * float(t1 - t0) / 2)
        return on_x, on_noise * beta**0.5

    mean, variance = oracles.scheme_law(step, np.arange(257) / 256)[:, -1]
    law = vp.scheme_marginal(LINEAR, 1.0, [1.0], steps=256, solver=OneStep(rule))
    assert_allclose([law.mean[0], law.variance[0]], [mean, variance], 1e-5)
    study = vp.convergence.exact(LINEAR, OneStep(rule), [128, 256])
    assert_allclose(study.variance_error[1], variance + np.expm1(-10.05), 1e-6, 1e-13)


def test_an_offset_counts_in_studies_and_verdicts(key):
    solver, mean = AFFINE["with an offset"], 1.0
    for t in (np.arange(64) + 0.5) / 64:
        mean += (3 - oracles.beta(t) / 2 * mean) / 64
    study = vp.convergence.exact(LINEAR, solver, [32, 64])
    assert_allclose(study.mean_error[1], mean - np.exp(-5.025), 1e-10)


@pytest.mark.parametrize("name", NOT_AFFINE)
def test_no_table_is_made_of_another_solver(name, key):
    with pytest.raises(ValueError, match="OneStep's step is not .* affine.*solve_path"):
        vp.simulate(LINEAR, X0, TS, key=key, paths=2, solver=OneStep(NOT_AFFINE[name]))


def test_nothing_linearises_a_clipped_solver(key):
    solver = OneStep(NOT_AFFINE["clipped"])
    for call in (
        partial(vp.scheme_marginal, LINEAR, 1.0, TS, solver=solver),
        partial(vp.estimate_moments, LINEAR, X0, TS, key=key, paths=9, solver=solver),
        partial(vp.verify.moments, LINEAR, X0, TS, key=key, solver=solver),
        partial(vp.verify.samples, np.ones((9, 2)), LINEAR, 1.0, TS, steps=9, solver=solver),
        partial(vp.convergence.exact, LINEAR, solver, [64, 128]),
        partial(vp.convergence.steps_needed, LINEAR, solver, TS, tolerance=0.05),
    ):
        with pytest.raises(ValueError, match="not .* affine"):
            call()
    traced = jax.jit(partial(vp.simulate, LINEAR, ts=TS, key=key, paths=2, solver=solver))
    assert np.isnan(traced(X0)).all()
    ends = one_by_one(1.0, [1.0], key=key, paths=20_000, steps=256, solver=solver)
    assert abs(ends.var() - 0.366) < 0.02


def test_memory_and_steps_off_the_grid_are_refused(key):
    with pytest.raises(ValueError, match="Momentum.*carry state"):
        vp.simulate(LINEAR, 1.0, TS, key=key, paths=2, solver=Momentum())
    for run in (partial(vp.simulate, paths=2), vp.solve_path):
        with pytest.raises(ValueError, match="TwoHalves.*part of a step"):
            run(LINEAR, 1.0, TS, key=key, solver=TwoHalves())


def test_a_solver_sees_a_changed_value(key):
    options = {"share": 1.0}
    solver = OneStep(lambda y, f, noise, h: y + options["share"] * h * f(y))
    for options["share"] in (1.0, 0.5):
        expected = 1 - options["share"] * oracles.beta(0.05) / 20
        for run in (partial(vp.simulate, paths=1), vp.solve_path):
            assert_allclose(
                run(LINEAR, 1.0, [0.1], key=key, steps=1, solver=solver), expected, 1e-6
            )


def drawn_rule(numbers, y, f, noise, h):
    theta, boost, push, limit, taming = numbers
    drift = f(y) / (1 + taming * h * jnp.abs(f(y)))
    return jnp.clip(
        y + (h * (drift + push) + boost * noise) / (1 - theta * h * f(1.0)), -limit, limit
    )


@jax.jit
def both_routes(solver):
    options = {"key": jax.random.key(0), "paths": 2, "steps": 30, "solver": solver}
    return vp.simulate(LINEAR, X0, TS, **options), one_by_one(X0, TS, **options)


@settings(max_examples=50)
@given(
    st.tuples(st.floats(0, 1), st.floats(0.5, 2), st.floats(-1, 1)),
    st.sampled_from([(np.inf, 0), (np.inf, 0), (3, 0), (1e4, 0), (np.inf, 0.01)]),
)
def test_the_routes_agree_or_the_solver_is_refused(affine, bend):
    solver = OneStep(jax.tree_util.Partial(drawn_rule, np.float32([*affine, *bend])))
    simulated, solved = both_routes(solver)
    if bend == (np.inf, 0):
        assert_allclose(simulated, solved, atol=2e-5)
    else:
        assert np.isnan(simulated).all()
        assert np.isfinite(solved).all()
