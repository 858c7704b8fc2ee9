import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vpsde_jax._core import inputs


@pytest.mark.parametrize(
    ("check", "arguments", "message"),
    [
        (inputs.as_state, [[True]], "x0 must hold real numbers, but its type is bool"),
        (inputs.as_state, [1j], "real numbers"),
        (inputs.as_state, ["1"], "real numbers"),
        (inputs.as_state, [[[1, 2], [np.nan, np.inf]]], r"is nan at index \[1, 0\]"),
        (inputs.as_state, [1e39], r"finite in float32, but is inf\."),
        (inputs.as_state, [np.ones((2, 0))], "x0 is empty"),
        (inputs.as_scalar, [[1.0], "t"], "t must be one number"),
        (inputs.as_scalar, [np.inf, "t"], "t must be finite"),
        (inputs.as_count, [True, "n", 5], "n must be an integer"),
        (inputs.as_count, [2.0, "n", 5], "n must be an integer"),
        (inputs.as_count, [0, "n", 5], "at least 1 and at most 5, not 0"),
        (inputs.as_count, [6, "n", 5], "at most 5, not 6"),
        (inputs.as_count, [1, "n", 5, 2], "at least 2"),
        *((inputs.as_fraction, [p, "p"], "strictly between") for p in (0, 1, np.nan)),
        (inputs.as_key, [0], "must be a JAX key"),
        (inputs.as_key, [np.zeros((3, 2), np.uint32)], "must be one key"),
    ],
)
def test_bad_values_are_refused(check, arguments, message):
    with pytest.raises(ValueError, match=message):
        check(*arguments)


def test_values_at_the_limits_are_taken():
    assert [inputs.as_count(n, "n", 5) for n in (1, np.int8(5))] == [1, 5]
    assert type(inputs.as_count(np.int8(5), "n", 5)) is int
    assert type(inputs.as_scalar(1, "t")) is np.float64
    assert inputs.as_key(jax.random.PRNGKey(3)) == jax.random.key(3)
    # A step's number must be exact in float32, and a path's must fit in a word.
    assert (inputs.MAX_STEPS, inputs.MAX_PATHS) == (10**7, 2**32 - 1)


def test_a_trace_hides_values_but_not_types():
    assert jax.eval_shape(inputs.as_state, 1).dtype == np.float32
    with pytest.raises(ValueError, match="real numbers"):
        jax.eval_shape(inputs.as_state, True)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.eval_shape(lambda n: inputs.as_count(n, "n", 5), 2)
    with pytest.raises(ValueError, match="must be finite"):
        jax.eval_shape(lambda: inputs.as_state(np.nan))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], "f8"),
        ([1.0, np.int32(1)], "f8"),
        ([np.float16(1)], "f4"),
        ([1.0, np.float32(1), np.float64(1)], "f4"),
        ([np.ones(1), np.float32(1)], "f8"),
    ],
)
def test_the_first_float_array_sets_the_precision(values, expected):
    assert inputs.float_dtype(*values) == np.float32
    with jax.enable_x64(True):
        assert inputs.float_dtype(*values) == expected
        assert inputs.float_dtype(jnp.asarray(1.0), np.float32(1)) == np.float32
