"""Which component a point came from, and what follows: its density, score and denoised value."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._core.numerics import safe_sqrt
from .._schedules.base import Schedule

if TYPE_CHECKING:
    from .mixture import Mixture

# XLA:CPU cannot vectorise a short trailing axis, so a short vector is held as a list of its
# coordinates. A long one is a list of one array.
Vector = list[Float[Array, "..."]]
_SHORT = 4
_NUMBERS_AT_ONCE = 2**22


class Predictions(NamedTuple):
    noise: Float[Array, "*n d"]
    x0: Float[Array, "*n d"]
    velocity: Float[Array, "*n d"]
    score: Float[Array, "*n d"]


def predictions(
    mixture: "Mixture", alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> Predictions:
    """Given x = αx₀ + σε. Nothing divides by α or σ, so these hold at both ends of time."""
    data = mixture.cast(x.dtype)

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        return pull, _posterior_mean(data, alpha, k, pull)

    _, averages = _average_over_components(data.scaled(alpha, variance), x, given)
    pull, x0 = (_join(vector, x) for vector in averages)
    sigma = safe_sqrt(variance)
    return Predictions(sigma * pull, x0, sigma * (alpha * pull - x0), -pull)


@compiled
def posterior_moments(
    mixture: "Mixture", alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> tuple[Float[Array, "*n d"], Float[Array, "*n d"]]:
    """Given x = αx₀ + σε, the expected x₀ and x₀² in each coordinate."""
    noised = mixture.scaled(alpha, variance)
    spreads = variance * jnp.linalg.solve(noised.covariances, mixture.covariances)

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        mean = _posterior_mean(mixture, alpha, k, pull)
        return mean, [m**2 + v for m, v in zip(mean, _split(spreads[k].diagonal()), strict=True)]

    mean, square = _average_over_components(noised, x, given)[1]
    return _join(mean, x), _join(square, x)


def _posterior_mean(data: "Mixture", alpha: Array, k: Array, pull: Vector) -> Vector:
    shift = _apply(alpha * data.covariances[k], pull)
    return [a + b for a, b in zip(_split(data.means[k]), shift, strict=True)]


def _average_over_components(
    mixture: "Mixture", x: Float[Array, "*n d"], given: Callable[[Array, Vector], Any]
) -> tuple[Float[Array, "*n"], Any]:
    """log p(x), and `given(k, Σₖ⁻¹(x - meanₖ))` averaged over the probability of k given x."""
    mixture = mixture.cast(x.dtype)
    roots = jnp.linalg.cholesky(mixture.covariances)
    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), roots.shape)
    precisions = jax.scipy.linalg.cho_solve((roots, True), identity)
    log_scales = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2) * math.sqrt(2 * math.pi)).sum(axis=1)
    # A finite stand-in for log 0 keeps ∞ - ∞ out of the running maximum.
    present = mixture.weights > 0
    log_weights = jnp.log(jnp.where(present, mixture.weights, 1)) - log_scales
    log_weights = jnp.where(present, log_weights, jnp.finfo(x.dtype).min / 2)
    point = _split(x)

    def term(k: Array) -> tuple[Array, Any]:
        deviation = [a - b for a, b in zip(point, _split(mixture.means[k]), strict=True)]
        pull = _apply(precisions[k], deviation)
        products = [a * b for a, b in zip(deviation, pull, strict=True)]
        distance = sum(products) if x.shape[-1] <= _SHORT else products[0].sum(-1, keepdims=True)
        log_joint = log_weights[k] - distance / 2
        return log_joint, (jnp.ones_like(log_joint), given(k, pull))

    def add_term(running: tuple[Array, Any], k: Array) -> tuple[tuple[Array, Any], None]:
        # The sums are kept relative to the largest term so far, so far tails do not underflow.
        (peak, sums), (log_joint, values) = running, term(k)
        top = jax.lax.stop_gradient(jnp.maximum(peak, log_joint))
        old, new = jnp.exp(peak - top), jnp.exp(log_joint - top)
        return (top, jax.tree.map(lambda a, b: old * a + new * b, sums, values)), None

    numbers = jnp.arange(len(mixture.weights))
    (peak, (total, sums)), _ = jax.lax.scan(add_term, term(numbers[0]), numbers[1:])
    log_density = (peak + jnp.log(total)).reshape(x.shape[:-1])
    return log_density, jax.tree.map(lambda value: value / total, sums)


def _split(x: Float[Array, "*n d"]) -> Vector:
    return list(jnp.unstack(x, axis=-1)) if x.shape[-1] <= _SHORT else [x]


def _join(vector: Vector, like: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
    return jnp.stack(vector, axis=-1).reshape(like.shape)


def _apply(matrix: Float[Array, "d d"], vector: Vector) -> Vector:
    if len(matrix) > _SHORT:
        return [jnp.matmul(vector[0], matrix.T, precision="highest")]
    return [
        sum((row[j] * vector[j] for j in range(1, len(row))), row[0] * vector[0]) for row in matrix
    ]


@compiled
def log_prob(mixture: "Mixture", x: Array) -> Array:
    return _average_over_components(mixture, x, lambda k, pull: None)[0]


@compiled
def score(mixture: "Mixture", x: Array) -> Array:
    return -_join(_average_over_components(mixture, x, lambda k, pull: pull)[1], x)


@compiled
def predict(mixture: "Mixture", schedule: Schedule, x: Array, t: Array) -> Predictions:
    """The predictions at one time, or at one time for each point."""
    alpha, variance = schedule.alpha(t), schedule.variance(t)
    if not t.ndim:
        return predictions(mixture, alpha, variance, x)
    rows = (alpha.ravel(), variance.ravel(), x.reshape(t.size, -1))
    found = map_points(functools.partial(predictions, mixture), mixture.covariances.size, *rows)
    return Predictions(*(values.reshape(x.shape) for values in found))


def map_points(function: Callable[..., Any], numbers_each: int, *columns: Array) -> Any:
    """`vmap` in batches, for a function that holds matrices for each point."""
    batch = max(_NUMBERS_AT_ONCE // numbers_each, 1)
    if len(columns[0]) <= batch:
        return jax.vmap(function)(*columns)
    return jax.lax.map(lambda row: function(*row), columns, batch_size=batch)
