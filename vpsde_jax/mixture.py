"""Gaussian mixtures: data whose noised law, and so whose score, is known exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .closed_form import as_shape
from .compiling import compiled
from .inputs import Numbers, as_finite, as_key, as_real, first_index, float_dtype, is_traced
from .noise.source import standard_normal
from .numerics import safe_sqrt
from .schedules.base import Schedule, as_schedule

# XLA:CPU cannot vectorise a short trailing axis, so a short vector is held as a list of its
# coordinates. A long one is a list of one array.
Vector = list[Float[Array, "..."]]
_SHORT = 4


class Mixture(eqx.Module):
    """Σₖ weightₖ·N(meanₖ, covarianceₖ) in d dimensions. The weights are scaled to sum to 1.

    Points have shape `(..., d)`.
    """

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "k d d"]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    def __init__(self, weights: Numbers, means: Numbers, covariances: Numbers):
        weights = as_finite(weights, "weights", np.float64)
        self.means = as_finite(means, "means", np.float64)
        self.covariances = as_finite(covariances, "covariances", np.float64)
        _require_shapes(weights, self.means, self.covariances)
        if not is_traced(weights):
            _require_weights(np.asarray(weights))
        if not is_traced(self.covariances):
            _require_positive_definite(np.asarray(self.covariances))
        self.weights = weights / weights.sum()

    def noised(self, schedule: Schedule, t: Numbers) -> "Mixture":
        """The law of x(t) when x₀ has this one."""
        t = as_schedule(schedule).checked_times(t, "t", float_dtype(t))
        if t.ndim:
            raise ValueError(f"t must be one time, but has shape {t.shape}. Use jax.vmap for many.")
        return self.scaled(schedule.alpha(t), schedule.variance(t))

    def scaled(self, alpha: Float[Any, ""], variance: Float[Any, ""]) -> "Mixture":
        """The law of α·x + √variance·ε."""
        own = self._cast(alpha.dtype)
        identity = jnp.eye(own.means.shape[1], dtype=alpha.dtype)
        moved = (alpha * own.means, alpha**2 * own.covariances + variance * identity)
        return eqx.tree_at(lambda mixture: (mixture.means, mixture.covariances), own, moved)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "*n d"]:
        """Draws of shape `(*shape, d)`."""
        return _sample(self._cast(float_dtype()), as_key(key), as_shape(shape))

    def log_prob(self, x: Numbers) -> Float[Array, "*n"]:
        """The log density."""
        return _log_prob(self, self._points(x))

    def score(self, x: Numbers) -> Float[Array, "*n d"]:
        """The gradient of `log_prob`."""
        return _score(self, self._points(x))

    def predict_noise(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[ε | x(t) = x], the ideal ε-network. `t` is one time, or one for each point."""
        return self._predict(schedule, x, t).noise

    def predict_x0(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[x₀ | x(t) = x]."""
        return self._predict(schedule, x, t).x0

    def predict_velocity(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[αε - σx₀ | x(t) = x], the ideal v-network."""
        return self._predict(schedule, x, t).velocity

    def predict_score(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """The score of the noised mixture."""
        return self._predict(schedule, x, t).score

    def _predict(self, schedule: Schedule, x: Numbers, t: Numbers) -> "Predictions":
        x = self._points(x)
        t = as_schedule(schedule).checked_times(t, "t", x.dtype)
        if t.shape not in ((), x.shape[:-1]):
            raise ValueError(f"t must be one time or have shape {x.shape[:-1]}, not {t.shape}.")
        return _predict(self, schedule, x, t)

    def _points(self, x: Numbers) -> Float[Any, "*n d"]:
        points = as_real(x, "x", float_dtype(x))
        if points.shape[-1:] != self.means.shape[-1:]:
            raise ValueError(
                f"The last axis of x must have length d = {self.means.shape[-1]}, but x has shape "
                f"{points.shape}."
            )
        return points

    def _cast(self, dtype: Any) -> "Mixture":
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)


class Predictions(NamedTuple):
    noise: Float[Array, "*n d"]
    x0: Float[Array, "*n d"]
    velocity: Float[Array, "*n d"]
    score: Float[Array, "*n d"]


def predictions(
    mixture: Mixture, alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> Predictions:
    """Given x = αx₀ + σε. Nothing divides by α or σ, so these hold at both ends of time."""
    data = mixture._cast(x.dtype)

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        return pull, _posterior_mean(data, alpha, k, pull)

    _, averages = _average_over_components(data.scaled(alpha, variance), x, given)
    pull, x0 = (_join(vector, x) for vector in averages)
    sigma = safe_sqrt(variance)
    return Predictions(sigma * pull, x0, sigma * (alpha * pull - x0), -pull)


@compiled
def posterior_moments(
    mixture: Mixture, alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> tuple[Float[Array, "*n d"], Float[Array, "*n d"]]:
    """Given x = αx₀ + σε, the expected x₀ and x₀² in each coordinate."""
    noised = mixture.scaled(alpha, variance)
    spreads = variance * jnp.linalg.solve(noised.covariances, mixture.covariances)

    def given(k: Array, pull: Vector) -> tuple[Vector, Vector]:
        mean = _posterior_mean(mixture, alpha, k, pull)
        return mean, [m**2 + v for m, v in zip(mean, _split(spreads[k].diagonal()), strict=True)]

    mean, square = _average_over_components(noised, x, given)[1]
    return _join(mean, x), _join(square, x)


def _posterior_mean(data: Mixture, alpha: Array, k: Array, pull: Vector) -> Vector:
    shift = _apply(alpha * data.covariances[k], pull)
    return [a + b for a, b in zip(_split(data.means[k]), shift, strict=True)]


def _average_over_components(
    mixture: Mixture, x: Float[Array, "*n d"], given: Callable[[Array, Vector], Any]
) -> tuple[Float[Array, "*n"], Any]:
    """log p(x), and `given(k, Σₖ⁻¹(x - meanₖ))` averaged over the probability of k given x."""
    mixture = mixture._cast(x.dtype)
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
    return (peak + jnp.log(total)).reshape(x.shape[:-1]), jax.tree.map(
        lambda value: value / total, sums
    )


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
def _log_prob(mixture: Mixture, x: Array) -> Array:
    return _average_over_components(mixture, x, lambda k, pull: None)[0]


@compiled
def _score(mixture: Mixture, x: Array) -> Array:
    return -_join(_average_over_components(mixture, x, lambda k, pull: pull)[1], x)


@compiled
def _predict(mixture: Mixture, schedule: Schedule, x: Array, t: Array) -> Predictions:
    predict: Callable[..., Any] = functools.partial(predictions, mixture)
    for _ in range(t.ndim):
        predict = jax.vmap(predict)
    return predict(schedule.alpha(t), schedule.variance(t), x)


@compiled
def _sample(mixture: Mixture, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    choice_key, noise_key = jax.random.split(key)
    chosen = jax.random.choice(choice_key, len(mixture.weights), shape, p=mixture.weights)
    noise = standard_normal(noise_key, (*shape, mixture.means.shape[1]), mixture.means.dtype)
    roots = jnp.linalg.cholesky(mixture.covariances)
    return mixture.means[chosen] + (roots[chosen] * noise[..., None, :]).sum(axis=-1)


def _require_shapes(weights: Any, means: Any, covariances: Any) -> None:
    fits = means.ndim == 2 and means.size and weights.shape == means.shape[:1]
    if not (fits and covariances.shape == (*means.shape, means.shape[1])):
        raise ValueError(
            "weights, means and covariances must have shapes (K,), (K, d) and (K, d, d), not "
            f"{weights.shape}, {means.shape} and {covariances.shape}."
        )


def _require_weights(weights: Float[np.ndarray, " k"]) -> None:
    if (weights < 0).any() or not weights.any():
        raise ValueError(f"weights cannot be negative or all zero, but are {weights}.")


def _require_positive_definite(covariances: Float[np.ndarray, "k d d"]) -> None:
    asymmetry = np.abs(covariances - covariances.swapaxes(1, 2)).max(axis=(1, 2))
    eigenvalues = np.linalg.eigvalsh(covariances)
    # Cholesky's factorisation fails where a correlation rounds to ±1.
    scales = np.sqrt(np.abs(np.diagonal(covariances, axis1=1, axis2=2)) + 1e-300)
    slack = np.linalg.eigvalsh(covariances / scales[:, None] / scales[..., None])[:, 0]
    bad = (slack <= 4 * np.finfo(float_dtype()).eps) | (asymmetry > 1e-5 * eigenvalues[:, -1])
    if bad.any():
        (k,) = first_index(bad)
        raise ValueError(
            f"covariances[{k}] is not symmetric positive definite in {float_dtype()}: its smallest eigenvalue is "
            f"{eigenvalues[k, 0]:g} and it is asymmetric by {asymmetry[k]:g}. For a point mass, "
            "use a small multiple of the identity."
        )
