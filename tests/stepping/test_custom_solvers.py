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
    path_by_path,
    theta_half,
)
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR, X0, TS, STEPS = vp.Linear(), np.array([1.0, -0.5, 0.0]), [0.125, 1.0], 64
# Each rule, and its factor on x, its offset over h and its factor on the noise, for a = -βh/2.
AFFINE = {
    "exponential midpoint": (exponential_midpoint, lambda a: (np.exp(a), 0, np.exp(a / 2))),
    "trapezoidal": (theta_half, lambda a: ((1 + a / 2) / (1 - a / 2), 0, 1 / (1 - a / 2))),
    "implicit, by its Jacobian": (by_jacobian, lambda a: (1 / (1 - a), 0, 1 / (1 - a))),
    "with an offset": (lambda *step: euler(*step) + 3 * step[-1], lambda a: (1 + a, 3, 1)),
    "dividing by the state": (
        lambda y, f, noise, h: y * (1 + h * f(y) / y) + noise,
        lambda a: (1 + a, 0, 1),
    ),
}
NOT_AFFINE = {
    "clipped": lambda *step: jnp.clip(euler(*step), -1, 1),
    "clipped far out": lambda *step: jnp.clip(euler(*step), -1e6, 1e6),
    "tamed": lambda y, f, noise, h: y + h * f(y) / (1 + h * jnp.abs(f(y))) + noise,
    "signs for noise": lambda y, f, noise, h: y + h * f(y) + jnp.sign(noise) * h**0.5,
    "a dead zone": lambda y, *step: euler(jnp.where(jnp.abs(y) < 1e-3, 0, y), *step),
    "half precision": lambda *step: euler(*step).astype("f2").astype(step[0].dtype),
    "a mask on its start": lambda y, *step: jnp.where(y == -0.5, y, euler(y, *step)),
    "tamed a little": lambda y, f, noise, h: y + h * f(y) / (1 + 1e-4 * h * abs(f(y))) + noise,
    "a mask on -1": lambda y, *step: jnp.where(y == -1, y, euler(y, *step)),
    "shared noise": lambda y, f, noise, h: y + h * f(y) + noise[0],
}
RULES = {name: rule for name, (rule, _) in AFFINE.items()} | NOT_AFFINE


def chosen_rule(number, y, *step):
    flat = jnp.ravel(y), step[0], jnp.ravel(step[1]), step[2]
    return jnp.stack([rule(*flat) for rule in RULES.values()])[number].reshape(y.shape)


def solver(name):
    """The rule is chosen by an array, so all of these solvers share their compilations."""
    return OneStep(jax.tree_util.Partial(chosen_rule, np.int32(list(RULES).index(name))))


def law_by_hand(name, x0):
    mean, variance, h = x0, 0, 1 / STEPS
    for beta in oracles.beta((np.arange(STEPS) + 0.5) * h):
        factor, offset, on_noise = AFFINE[name][1](-beta * h / 2)
        mean, variance = factor * mean + offset * h, factor**2 * variance + on_noise**2 * beta * h
    return mean, variance


@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_solver_has_its_own_law_and_takes_both_routes(name, key, compilations):
    options, x0 = {"steps": STEPS, "solver": solver(name)}, X0 + 0.25
    law, (mean, variance) = vp.scheme_marginal(LINEAR, x0, TS, **options), law_by_hand(name, x0)
    assert_allclose(law.mean[1], mean, 2e-5)
    assert_allclose(law.variance[1], variance, 2e-5)
    paths = vp.simulate(LINEAR, x0, TS, key=key, paths=2, **options)
    assert_allclose(paths, path_by_path(LINEAR, x0, TS, key=key, paths=2, **options), atol=1e-5)
    compiled = len(compilations)
    vp.simulate(LINEAR, X0, TS, key=key, paths=2, **options)
    assert len(compilations) == compiled


@pytest.mark.parametrize("name", AFFINE)
def test_a_study_reads_the_same_steps(name):
    study = vp.convergence.exact(LINEAR, solver(name), [32, STEPS])
    mean, variance = law_by_hand(name, 1.0)
    assert_allclose(study.mean_error[1], mean - np.exp(-5.025), 1e-9, 1e-15)
    assert_allclose(study.variance_error[1], variance + np.expm1(-10.05), 1e-9)


def test_a_wrapped_solver_gets_its_levy_area():
    wrapped = Wrapped(diffrax.ShARK(), lambda y: (y + 1) - 1)
    assert_allclose(
        vp.convergence.exact(LINEAR, wrapped, [128, 256]).strong_error[1], 1.8717e-4, 3e-5
    )


@pytest.mark.parametrize("name", NOT_AFFINE)
def test_no_table_is_made_of_another_solver(name):
    with pytest.raises(ValueError, match="OneStep's step is not .* affine.*solve_path"):
        vp.scheme_marginal(LINEAR, X0, TS, steps=STEPS, solver=solver(name))


def test_nothing_linearises_a_clipped_solver(key):
    options = {"steps": STEPS, "solver": solver("clipped")}
    for call in (
        partial(vp.simulate, LINEAR, X0, TS, key=key, paths=2, **options),
        partial(vp.estimate_moments, LINEAR, X0, TS, key=key, paths=9, **options),
        partial(vp.verify.moments, LINEAR, X0, TS, key=key, **options),
        partial(vp.verify.samples, np.ones((9, 2, 3)), LINEAR, X0, TS, **options),
        partial(vp.convergence.exact, LINEAR, options["solver"], [64, 128]),
    ):
        with pytest.raises(ValueError, match="not .* affine"):
            call()
    path = np.asarray(vp.solve_path(LINEAR, 100 * X0, TS, key=key, **options))
    assert abs(path).max() <= 1

    clipped = OneStep(NOT_AFFINE["clipped"])
    with pytest.raises(ValueError, match="not .* affine"):
        vp.convergence.steps_needed(LINEAR, clipped, TS, tolerance=0.05)
    traced = jax.jit(lambda x0: vp.scheme_marginal(LINEAR, x0, TS, steps=4, solver=clipped).mean)
    assert np.isnan(traced(1.0)).all()


def test_memory_and_steps_off_the_grid_are_refused(key):
    with pytest.raises(ValueError, match="Momentum.*carry state"):
        vp.scheme_marginal(LINEAR, 1.0, TS, steps=8, solver=Momentum())
    for run in (vp.scheme_marginal, partial(vp.solve_path, key=key)):
        with pytest.raises(ValueError, match="TwoHalves.*part of a step"):
            run(LINEAR, 1.0, TS, steps=8, solver=TwoHalves())


def test_a_solver_sees_a_changed_value(key):
    options = {"share": 1.0}
    changing = OneStep(lambda y, f, noise, h: y + options["share"] * h * f(y))
    for options["share"] in (1.0, 0.5):
        path = vp.solve_path(LINEAR, 1.0, [0.1], key=key, steps=1, solver=changing)
        assert_allclose(path, 1 - options["share"] * oracles.beta(0.05) / 20, 1e-6)
