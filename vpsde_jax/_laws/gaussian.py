"""Independent normals."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.formatting import format_call
from .._core.inputs import Numbers, as_key, as_real, float_dtype
from .._core.numerics import nan_unless, safe_sqrt
from .._noise.source import standard_normal

_root = jax.jit(safe_sqrt)  # Or else each of its operations would be compiled apart.


class Gaussian(eqx.Module):
    """Independent normals, elementwise. It is a pytree.

    Attributes:
        mean: The means, of any shape.
        variance: The variances, shaped like `mean`. A variance of 0 is a point mass.
    """

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The root of `variance`. Where that is 0, its slope is taken to be 0."""
        return _root(self.variance)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Independent draws.

        Args:
            key: One JAX key.
            shape: The number of draws, or their leading axes.

        Returns:
            An array of shape `(*shape, *mean.shape)`.
        """
        return _sample(self, as_key(key), as_shape(shape))

    def log_prob(self, x: Numbers) -> Float[Array, "..."]:
        """The log density of each element.

        Args:
            x: Values that broadcast with `mean`.

        Returns:
            One log density for each element, not their sum. A point mass gives ±∞.
        """
        return _log_prob(self, as_real(x, "x", float_dtype(self.mean)))

    def score(self, x: Numbers) -> Float[Array, "..."]:
        """The derivative of `log_prob` in x.

        Args:
            x: Values that broadcast with `mean`.

        Returns:
            (mean - x)/variance, for each element.
        """
        return _score(self, as_real(x, "x", float_dtype(self.mean)))

    def __repr__(self) -> str:
        return format_call("Gaussian", mean=self.mean, variance=self.variance)


def image(law: AffineMap, x: Array) -> Gaussian:
    """Where the map takes the point `x`."""
    mean = law.mean(x)
    return Gaussian(mean, jnp.broadcast_to(law.variance, mean.shape))


def images(laws: AffineMap, x: Array) -> Gaussian:
    """Where each of several maps takes `x`, shaped `(maps, *x.shape)`."""
    return image(laws.each(lambda field: field.reshape(-1, *[1] * x.ndim)), x)


def as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    """A sample's leading shape, given as a count or a tuple."""
    return tuple(int(length) for length in np.atleast_1d(shape))


@compiled
def _sample(law: Gaussian, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    words, dtype = jax.random.key_data(key), float_dtype(law.mean)
    shape += jnp.broadcast_shapes(jnp.shape(law.mean), jnp.shape(law.variance))
    return law.mean + law.std * standard_normal(words, shape, dtype)


@compiled
def _log_prob(law: Gaussian, x: Array) -> Array:
    deviation, point = x - law.mean, law.variance == 0
    variance = jnp.where(point, 1, law.variance)
    density = -(deviation**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2
    return jnp.where(point, jnp.where(deviation == 0, jnp.inf, -jnp.inf), density)


@compiled
def _score(law: Gaussian, x: Array) -> Array:
    deviation = x - law.mean
    variance = jnp.where((law.variance == 0) & (deviation == 0), 1, law.variance)
    return nan_unless(variance >= 0, -deviation / variance)
