import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from vpsde_jax._core.affine import AffineMap
from vpsde_jax._core.compiling import compiled


def affine(factor, shift, variance):
    return AffineMap(*np.float32([factor, factor - 1, shift, variance]))


def test_maps_compose():
    assert_allclose(affine(2, 3, 5).then(affine(-4, 1, 7)), [-8, -9, -11, 87])
    assert affine(2, 3, 9).mean(5) == 13
    assert affine(2, 3, 9).std == 3


def test_factors_keep_their_digits_near_one_and_near_zero():
    slight, steep = (AffineMap.of_decay(jnp.float32(decay), jnp.float32(0)) for decay in (1e-9, 20))
    assert_allclose(slight.then(slight).growth, -2e-9, 1e-6)
    assert_allclose(steep.then(steep).factor, np.exp(-40), 1e-6)


@pytest.mark.parametrize(
    ("added", "prior_variance", "expected"),
    [
        # x is N(1, 3), so y = 2x + 3 + N(0, 4) has mean 5, variance 16 and covariance 6 with x.
        (4, 3, [6 / 16, -10 / 16, 1 - 5 * 6 / 16, 3 - 36 / 16]),
        (0, 3, [0.5, -0.5, -1.5, 0]),
        (np.inf, 3, [0, -1, 1, 3]),
        (4, 0, [0, -1, 1, 0]),
    ],
)
def test_reversing_is_bayes_rule(added, prior_variance, expected):
    found = jax.jit(AffineMap.reversed)(affine(2, 3, added), 1.0, float(prior_variance))
    assert_allclose(found, expected, 1e-6)


def test_with_no_noise_at_all_the_input_is_the_output():
    assert_allclose(jax.jit(AffineMap.reversed)(affine(1, 0, 0), 5.0, 0.0), [1, 0, 0, 0])


@pytest.mark.parametrize("length", [1, 17, 100_003])
def test_accumulating_is_as_accurate_as_a_loop_in_float64(length, rng):
    growth, shift, variance = (rng.uniform(0, 0.9, (3, length)) / length).astype("f4")
    found = compiled(AffineMap.accumulated)(AffineMap(1 - growth, -growth, shift, variance))
    factor = np.cumprod(1 - growth.astype(float))
    sums = factor * np.cumsum(shift / factor), factor**2 * np.cumsum(variance / factor**2)
    assert_allclose(found, [factor, factor - 1, *sums], 3e-6)
