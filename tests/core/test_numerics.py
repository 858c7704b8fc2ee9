import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from vpsde_jax._core.numerics import (
    bisect,
    counts_up_to,
    differentiated_as,
    epsilon,
    nan_unless,
    safe_sqrt,
)


def values_and_slopes(function, *points):
    return jax.jit(jax.vmap(jax.value_and_grad(function)))(np.float32(points))


def test_a_root_has_a_slope_of_zero_at_zero_and_is_nan_below():
    found = values_and_slopes(safe_sqrt, 0, 4, -1)
    assert_array_equal(found, [[0, 2, np.nan], [0, 0.25, np.nan]])


def test_a_value_takes_the_derivatives_of_another():
    def function(x):
        return differentiated_as(x**3, 7 * x)

    assert_array_equal(values_and_slopes(function, 2), [[14], [12]])
    assert_array_equal(values_and_slopes(jax.grad(function), 3), [[27], [18]])


def test_bad_input_spoils_the_gradient_too():
    found = values_and_slopes(lambda x: nan_unless(x > 0, 3 * x), 2, -1)
    assert_array_equal(found, [[6, np.nan], [3, np.nan]])


def test_epsilon_is_the_spacing_at_one():
    assert [epsilon(np.float32(5)), epsilon(np.float64(5))] == [2**-23, 2**-52]


def test_bisection_finds_the_very_float_or_else_the_end():
    targets = np.float32([0, 1e-30, 0.3, 1e30, 3e30])
    found = jax.jit(lambda: bisect(lambda x: x >= targets, jnp.full(5, 2e30)))()
    assert_array_equal(found, np.float32([0, 1e-30, 0.3, 1e30, 2e30]))


@pytest.mark.parametrize("count", [0, 32, 33])
def test_counts_up_to_takes_places_in_any_order_and_beyond_the_end(count, rng):
    places = rng.integers(0, 25, count, np.int32)
    expected = [sum(place <= number for place in places) for number in range(20)]
    assert counts_up_to(jnp.asarray(places), 20).tolist() == expected
