"""A mixture's density, score and ideal denoiser.

Let x₀ come from component k, N(μₖ, Cₖ), with probability wₖ, and let x = αx₀ + σε. Then x is a
mixture too, with means αμₖ and covariances Σₖ = α²Cₖ + σ²I. Given k, all is Gaussian, and follows
from one vector, which the code calls the pull:

    pullₖ = Σₖ⁻¹(x - αμₖ),    score = -pullₖ,    E[x₀] = μₖ + αCₖ·pullₖ,    E[ε] = σ·pullₖ.

The mixture's own values are the averages of those over p(k | x) ∝ wₖ·N(x; αμₖ, Σₖ). Nothing is
divided by α or σ, so they hold at both ends of time.

`diagonal.py` computes them for diagonal covariances. For full ones, `_average_over_components`
takes one component at a time, with a running log-sum-exp, so that its memory for each point does
not grow with the number of components.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.numerics import counts_up_to, nan_unless
from .._schedules.base import Schedule
from .diagonal import Posterior, posterior

# XLA:CPU cannot vectorise a short trailing axis, so a short vector is held as a list of its
# coordinates. A long one is a list of one array.
Vector = list[Float[Array, "..."]]
_SHORT = 4  # A limit on work: a product with a matrix is written out as d² terms.
_NUMBERS_AT_ONCE = 2**22  # A limit on memory, where each point has matrices of its own.


class Components(NamedTuple):
    """A mixture's leaves, which an optimiser or `tree_at` may have set to anything."""

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "..."]  # Of shape (), (k,), (k, d) or (k, d, d).

    @property
    def is_diagonal(self) -> bool:
        return jnp.ndim(self.covariances) < 3

    @property
    def variances(self) -> Float[Array, "k #d"]:
        """The diagonals of diagonal covariances, with one column if they are isotropic."""
        if self.covariances.ndim == 2:
            return self.covariances
        return jnp.broadcast_to(self.covariances, self.weights.shape)[:, None]

    def cast(self, dtype: Any) -> "Components":
        """In `dtype`, with symmetric covariances, and weights that sum to 1 or else are NaN."""
        weights, means, covariances = (jnp.asarray(values, dtype) for values in self)
        weights = nan_unless((weights >= 0).all(), weights / weights.sum())
        if self.is_diagonal:
            return Components(nan_unless((covariances >= 0).all(), weights), means, covariances)
        return Components(weights, means, (covariances + covariances.mT) / 2)

    @compiled
    def through(self, law: AffineMap) -> "Components":
        """The law of the map's output, if its input has this one."""
        weights, means, covariances = self.cast(law.factor.dtype)
        noise = law.variance
        if not self.is_diagonal:
            # The noise could hide a negative eigenvalue.
            weights = nan_unless(_are_semidefinite(jax.lax.stop_gradient(covariances)), weights)
            noise *= jnp.eye(means.shape[1], dtype=means.dtype)
        return Components(weights, law.mean(means), law.factor**2 * covariances + noise)


def _are_semidefinite(covariances: Float[Array, "k d d"]) -> Bool[Array, ""]:
    """Whether Cholesky's factorisation succeeds, once the diagonal is raised by its rounding."""
    size, limits = covariances.shape[-1], jnp.finfo(covariances.dtype)
    rounding = (size * limits.eps * covariances + limits.tiny) * jnp.eye(size, dtype=limits.dtype)
    return jnp.isfinite(jnp.linalg.cholesky(covariances + rounding, symmetrize_input=False)).all()


def denoised(data: Components, law: AffineMap, x: Float[Array, "*n d"]) -> Posterior:
    """The log density of x = αx₀ + σε, and what is expected of x₀, the score and ε."""
    data = data.cast(x.dtype)
    if data.is_diagonal:
        found = posterior(*data[:2], data.variances, law, x.reshape(-1, x.shape[-1]))
        return Posterior(*(field.reshape(x.shape[:-1] + field.shape[1:]) for field in found))

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        shift = _apply(law.factor * data.covariances[k], pull)
        return [a + b for a, b in zip(_split(data.means[k]), shift, strict=True)], pull

    log_density, averages = _average_over_components(data.through(law), x, given)
    x0, pull = (_join(vector, x) for vector in averages)
    return Posterior(log_density, x0, -pull, law.std * pull)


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
    # With `argsort` here, XLA:CPU takes a quarter longer over a solver's loop.
    ranks = jnp.cumsum(jnp.concatenate([present, ~present]))
    numbers = counts_up_to(ranks, len(present)) % len(present)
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
def of_data(mixture: Components, quantity: str, x: Array) -> Array:
    """The mixture's own "log_density" or "score"."""
    if mixture.is_diagonal:
        return getattr(denoised(mixture, AffineMap.of_growth(jnp.zeros((), x.dtype)), x), quantity)
    log_density, pull = _average_over_components(mixture, x, lambda k, pull: pull)
    return log_density if quantity == "log_density" else -_join(pull, x)


@compiled
def predict(data: Components, schedule: Schedule, quantity: str, x: Array, t: Array) -> Array:
    """The expected "x0", "noise", "velocity" or "score", at one time or one for each point."""

    def at_one_time(t: Array, x: Array) -> Array:
        found = denoised(data, schedule.map_to(t), x)
        if quantity != "velocity":
            return getattr(found, quantity)
        on_x0, on_noise = schedule.velocity_weights(t)
        return on_x0 * found.x0 + on_noise * found.noise

    if not t.ndim:
        return at_one_time(t, x)
    numbers = max(data.covariances.size, len(data.weights))
    return map_points(at_one_time, numbers, t.ravel(), x.reshape(t.size, -1)).reshape(x.shape)


def map_points(function: Callable[..., Any], numbers_each: int, *columns: Any) -> Any:
    """`vmap` in batches, for a function that holds matrices for each point."""
    batch = max(_NUMBERS_AT_ONCE // numbers_each, 1)
    if len(columns[-1]) <= batch:
        return jax.vmap(function)(*columns)
    return jax.lax.map(lambda row: function(*row), columns, batch_size=batch)
