"""A call sees a user's function as it is now, and an unchanged one is not compiled again."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled
from vpsde_jax._core.snapshot import Snapshot

X = np.float32([0.5, 1.0])


@compiled
def apply(snapshot, x):
    return jax.vmap(snapshot)(x)


def run(function, x=X):
    """The way that a schedule's function or a score takes into compiled code."""
    return apply(Snapshot.of(function, X[0]), x)


def slope_of(function):
    return jax.grad(lambda x: run(function, x).sum())(X)


def test_a_score_sees_its_trained_parameters_and_does_not_keep_them(compilations):
    parameters = {}

    def flow(c):
        # With a score of -cx the flow multiplies x by e^((1 - c)γ).
        parameters["c"] = jnp.asarray(np.float32([c]))
        score = lambda x, t: -jax.nn.relu(parameters["c"]) * x  # noqa: E731
        ends = vp.reverse.flow(vp.Linear(), score, np.ones((4, 1)), 0.2, 0.0, steps=50)
        assert_allclose(ends, np.exp((1 - c) * 0.209), 1e-3)
        return weakref.ref(parameters.pop("c"))

    gc.freeze()  # The collection below then skips all that earlier tests made.
    try:
        first = flow(1.0)
        count = len(compilations)
        second = flow(3.0)
        gc.collect()
    finally:
        gc.unfreeze()
    assert (len(compilations), first(), second()) == (count, None, None)


def test_changes_in_an_array_a_branch_and_a_loop_are_seen():
    values, options = np.array([1.0, 1.0]), {"double": False, "add": 0.0}

    def beta(t):
        rate = jnp.interp(t, np.array([0.0, 1.0]), values)
        rate = jax.lax.fori_loop(0, 2, lambda _, rate: rate + options["add"], rate)
        return rate + rate if options["double"] else rate

    assert_allclose(run(beta), [1, 1])
    values[1] = 3
    assert_allclose(run(beta), [2, 3])
    options["double"] = True
    assert_allclose(run(beta), [4, 6])
    options["add"] = 0.5
    assert_allclose(run(beta), [6, 8])


def test_callbacks_that_look_alike_are_told_apart():
    for function, expected in [(lambda x: -x, -X), (lambda x: 0 * x, 0)]:
        call = functools.partial(jax.pure_callback, function, X[0], vmap_method="expand_dims")
        assert_allclose(run(call), expected)


def tanh_with_slope(kind, settings):
    """tanh, whose rule gives it the slope that `settings` holds when JAX asks."""
    if kind == "vjp":
        function = jax.custom_vjp(jnp.tanh)
        function.defvjp(lambda x: (function(x), None), lambda _, dy: (settings["slope"] * dy,))
    elif kind == "root":
        return lambda x: jax.lax.custom_root(
            lambda y: y - x, x, lambda *_: jnp.tanh(x), lambda _, dy: settings["slope"] * dy
        )
    else:
        function = jax.custom_jvp(jax.nn.relu if kind == "relu" else jnp.tanh)
        function.defjvps(lambda dx, *_: settings["slope"] * dx)
    return function


@pytest.mark.parametrize("kind", ["jvp", "vjp", "relu", "root"])
def test_a_rule_given_to_a_function_of_jax_is_seen(kind):
    settings = {"slope": 1.0}
    function = tanh_with_slope(kind, settings)
    assert_allclose(slope_of(function), 1)
    settings["slope"] = 3.0
    assert_allclose(slope_of(function), 3)


def test_a_compilation_does_not_follow_the_rule_that_it_was_made_with():
    settings = {"slope": 2.0}
    run(tanh_with_slope("vjp", settings))
    settings["slope"] = 0.0
    assert_allclose(slope_of(tanh_with_slope("vjp", {"slope": 2.0})), 2)


def test_a_batching_rule_is_seen():
    def with_rule(rate):
        function = jax.custom_batching.custom_vmap(lambda x: x)
        function.def_vmap(lambda size, batched, x: (rate * x, batched[0]))
        return run(function)

    assert_allclose([with_rule(1.0), with_rule(2.0)], [X, 2 * X])


def test_a_rule_that_a_rule_calls_is_seen():
    def second_derivative(slope):
        inner = tanh_with_slope("jvp", {"slope": slope})
        log_cosh = jax.custom_jvp(lambda t: jnp.log(jnp.cosh(t)))
        log_cosh.defjvp(lambda t, dt: (log_cosh(*t), inner(*t) * dt[0]))
        return jax.grad(jax.grad(lambda t: run(log_cosh, t[None])[0]))(X[0])

    assert_allclose([second_derivative(1.0), second_derivative(3.0)], [1, 3])
