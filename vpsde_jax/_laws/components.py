"""A mixture's density, score and ideal denoiser.

Let x₀ come from component k, N(μₖ, Cₖ), with probability wₖ, and let x = αx₀ + σε. Then x is a
mixture too, with means αμₖ and covariances Σₖ = α²Cₖ + σ²I. Given k, all is Gaussian, and follows
from one vector, which the code calls the pull:

    pullₖ = Σₖ⁻¹(x - αμₖ),    score = -pullₖ,    E[x₀] = μₖ + αCₖ·pullₖ,    E[ε] = σ·pullₖ.

The mixture's own values are the averages of those over p(k | x) ∝ wₖ·N(x; αμₖ, Σₖ). Nothing is
divided by α or σ, so they hold at both ends of time.

`_average_over_components` computes every such average. It takes one component at a time, with a
running log-sum-exp, so its memory for each point does not grow with the number of components.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.numerics import nan_unless
from .._schedules.base import Schedule

# XLA:CPU cannot vectorise a short trailing axis, so a short vector is held as a list of its
# coordinates. A long one is a list of one array.
Vector = list[Float[Array, "..."]]
_SHORT = 4  # A limit on work: a product with a matrix is written out as d² terms.
_NUMBERS_AT_ONCE = 2**22  # A limit on memory, where each point has matrices of its own.


class Components(NamedTuple):
    """A mixture's leaves, which an optimiser or `tree_at` may have set to anything."""

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "k d d"]

    def cast(self, dtype: Any) -> "Components":
        """In `dtype`, with symmetric covariances, and weights that sum to 1 or else are NaN."""
        weights, means, covariances = (jnp.asarray(values, dtype) for values in self)
        weights = nan_unless((weights >= 0).all(), weights / weights.sum())
        return Components(weights, means, (covariances + covariances.mT) / 2)

    @compiled
    def through(self, law: AffineMap) -> "Components":
        """The law of the map's output, if its input has this one."""
        weights, means, covariances = self.cast(law.factor.dtype)
        # The noise could hide a negative eigenvalue.
        weights = nan_unless(_are_semidefinite(jax.lax.stop_gradient(covariances)), weights)
        noise = law.variance * jnp.eye(means.shape[1], dtype=means.dtype)
        return Components(weights, law.mean(means), law.factor**2 * covariances + noise)


def _are_semidefinite(covariances: Float[Array, "k d d"]) -> Bool[Array, ""]:
    """Whether Cholesky's factorisation succeeds, once the diagonal is raised by its rounding."""
    size, limits = covariances.shape[-1], jnp.finfo(covariances.dtype)
    rounding = (size * limits.eps * covariances + limits.tiny) * jnp.eye(size, dtype=limits.dtype)
    return jnp.isfinite(jnp.linalg.cholesky(covariances + rounding, symmetrize_input=False)).all()


def denoised(
    data: Components, law: AffineMap, x: Float[Array, "*n d"]
) -> tuple[Float[Array, "*n d"], Float[Array, "*n d"]]:
    """The expected x₀ and the score, given x = αx₀ + σε. Nothing here divides by α or σ."""
    data = data.cast(x.dtype)

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        return _posterior_mean(data, law.factor, k, pull), pull

    x0, pull = _average_over_components(data.through(law), x, given)[1]
    return _join(x0, x), -_join(pull, x)


def _posterior_mean(data: Components, alpha: Array, k: Array, pull: Vector) -> Vector:
    shift = _apply(alpha * data.covariances[k], pull)
    return [a + b for a, b in zip(_split(data.means[k]), shift, strict=True)]


def _average_over_components(
    mixture: Components, x: Float[Array, "*n d"], given: Callable[[Array, Vector], Any]
) -> tuple[Float[Array, "*n"], Any]:
    """log p(x), and `given(k, Σₖ⁻¹(x - meanₖ))` averaged over the probability of k given x."""
    mixture = mixture.cast(x.dtype)
    roots = jnp.linalg.cholesky(mixture.covariances, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), roots.shape)
    precisions = jax.scipy.linalg.cho_solve((roots, True), identity)
    log_scales = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2) * math.sqrt(2 * math.pi)).sum(axis=1)
    # A weight of 0 has a derivative but no logarithm, so it stays outside the exponential.
    present = mixture.weights != 0
    log_weights = jnp.log(jnp.where(present, mixture.weights, 1)) - log_scales
    factors = jnp.where(present, 1, mixture.weights)
    largest_exponent = math.log(jnp.finfo(x.dtype).max) / 2  # Keeps 0·∞ out of the derivatives.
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
        top = jax.lax.stop_gradient(jnp.where(present[k], jnp.maximum(peak, log_joint), peak))
        old = jnp.exp(peak - top)
        new = factors[k] * jnp.exp(jnp.minimum(log_joint - top, largest_exponent))
        return (top, jax.tree.map(lambda a, b: old * a + new * b, sums, values)), None

    # Terms of weight 0 come last, or the limit on their exponent could bind below the true peak.
    numbers = jnp.argsort(~present, stable=True)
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
def log_prob(mixture: Components, x: Array) -> Array:
    return _average_over_components(mixture, x, lambda k, pull: None)[0]


@compiled
def score(mixture: Components, x: Array) -> Array:
    return -_join(_average_over_components(mixture, x, lambda k, pull: pull)[1], x)


@compiled
def predict(data: Components, schedule: Schedule, quantity: str, x: Array, t: Array) -> Array:
    """The expected "x0", "noise", "velocity" or "score", at one time or one for each point."""
    law = schedule.map_to(t)
    if t.ndim:
        rows = (law.each(jnp.ravel), x.reshape(t.size, -1))
        found = map_points(functools.partial(denoised, data), data.covariances.size, *rows)
        x0, score = (values.reshape(x.shape) for values in found)
    else:
        x0, score = denoised(data, law, x)
    noise = -law.std[..., None] * score
    if quantity == "velocity":
        on_x0, on_noise = schedule.velocity_weights(t[..., None])
        return on_x0 * x0 + on_noise * noise
    return {"x0": x0, "noise": noise, "score": score}[quantity]


def map_points(function: Callable[..., Any], numbers_each: int, *columns: Any) -> Any:
    """`vmap` in batches, for a function that holds matrices for each point."""
    batch = max(_NUMBERS_AT_ONCE // numbers_each, 1)
    if len(columns[-1]) <= batch:
        return jax.vmap(function)(*columns)
    return jax.lax.map(lambda row: function(*row), columns, batch_size=batch)
