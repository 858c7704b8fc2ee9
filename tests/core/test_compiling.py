"""`compiled` and `Snapshot`: a changed function is seen, and an unchanged one is not compiled."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from vpsde_jax._core.compiling import UserCode, compiled, is_tracing
from vpsde_jax._core.numerics import differentiated_as
from vpsde_jax._core.snapshot import Snapshot, fingerprint

X = np.float32([0.25, 0.5])


def test_only_a_new_static_value_or_type_is_traced_again():
    seen = []
    record = compiled(lambda x, option: seen.append(repr(option)))
    for x, option in [(X, 1), (2 * X, 1), (X, 1.0), (X, True), (X, 1)]:
        record(x, option)
    assert seen == ["1", "1.0", "True"]


def test_a_callers_modes_stay_outside():
    with jax.disable_jit(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert compiled(lambda x: is_tracing())(X)
        assert_array_equal(compiled(lambda x, n: x + n)(X, np.int32([[1]])), [X + 1])
    assert not is_tracing()


def test_options_go_to_xla_only_from_the_outermost_call():
    double = compiled(lambda x: 2 * x, xla_has_no_such_option=1)
    assert_array_equal(jax.jit(double)(X), 2 * X)
    with pytest.raises(Exception, match="xla_has_no_such_option"):
        double(X)


def test_user_code_is_read_at_each_call():
    scale = [2.0]

    class Scaling(UserCode):
        def as_of_now(self):
            return Snapshot.of(lambda x: scale[0] * x, X)

    apply = compiled(lambda function, x: function(x))
    assert_array_equal(apply(Scaling(), X), 2 * X)
    scale[0] = 3.0
    assert_array_equal(apply(Scaling(), X), 3 * X)


def test_a_snapshot_keeps_its_own_copy_of_an_array():
    weights = np.float32([1, 2])
    snapshot = Snapshot.of(lambda x: weights * x, X)
    weights[:] = 0
    assert_array_equal(snapshot(X), [0.25, 1])


def same_program(first, second):
    return Snapshot.of(first, X).jaxpr is Snapshot.of(second, X).jaxpr


def test_numbers_are_not_part_of_a_program_but_are_of_a_fingerprint():
    assert same_program(lambda x: 2.0 * x + X, lambda x: 3.0 * x + 2 * X)
    assert fingerprint(lambda x: x + X, X) == fingerprint(lambda x: x + X.copy(), X)
    assert fingerprint(lambda x: x + X, X) != fingerprint(lambda x: x + 2 * X, X)
    assert fingerprint(lambda x: x + 1, X) != fingerprint(lambda x: x + 2, X)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (jax.lax.sin, jax.lax.cos),
        (lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x),
        (lambda x: x**2, lambda x: x**3),
        (lambda x: [x + x, x * x][0], lambda x: [x + x, x * x][1]),
        (jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2)),
        (jax.jit(lambda x: x + X), jax.jit(lambda x: x + 2 * X)),
    ],
    ids=["operation", "order", "parameter", "result", "inner number", "inner array"],
)
def test_programs_that_differ_are_told_apart(first, second):
    assert not same_program(first, second)


@pytest.mark.parametrize(
    "function",
    [
        *(
            getattr(jax.nn, name)
            for name in ["relu", "relu6", "gelu", "silu", "softplus", "softmax", "mish"]
        ),
        jax.scipy.special.logit,
        jax.scipy.special.log_ndtr,
        lambda x: differentiated_as(x, 2 * x),
    ],
)
def test_the_rules_of_jax_and_our_own_need_no_new_program(function):
    assert same_program(function, function)


def with_users_rule(kind):
    if kind == "root":
        return lambda x: jax.lax.custom_root(lambda y: y - x, x, lambda *_: x, lambda _, dy: dy)
    if kind == "vjp":
        function = jax.custom_vjp(jnp.tanh)
        function.defvjp(lambda x: (x, None), lambda _, dy: (dy,))
    elif kind == "vmap":
        function = jax.custom_batching.custom_vmap(jnp.tanh)
        function.def_vmap(lambda size, mapped, x: (x, True))
    else:

        def relu(x):
            return x

        bodies = {"tanh": jnp.tanh, "relu": jax.nn.relu, "a namesake of relu": relu}
        function = jax.custom_jvp(bodies[kind])
        function.defjvps(lambda dx, *_: dx)
    return function


@pytest.mark.parametrize("kind", ["tanh", "relu", "a namesake of relu", "vjp", "vmap", "root"])
def test_a_users_rule_may_have_changed_unless_it_is_under_jit(kind):
    function = with_users_rule(kind)
    assert not same_program(function, function)
    jitted = jax.jit(function)
    assert same_program(jitted, jitted)
