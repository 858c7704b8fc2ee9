"""Gaussian mixtures: data whose noised law, and so whose score, is known exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .closed_form import as_shape
from .inputs import Numbers, as_finite, as_key, as_real, first_index, float_dtype, is_traced
from .noise.source import standard_normal
from .numerics import safe_sqrt
from .schedules.base import Schedule, as_schedule


class Mixture(eqx.Module):
    """Σₖ weightₖ·N(meanₖ, covarianceₖ) in d dimensions. The weights are scaled to sum to 1.

    Points have shape `(..., d)`.
    """

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "k d d"]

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
        return self._predict(schedule, x, t)[0]

    def predict_x0(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[x₀ | x(t) = x]."""
        return self._predict(schedule, x, t)[1]

    def predict_velocity(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[αε - σx₀ | x(t) = x], the ideal v-network."""
        return self._predict(schedule, x, t)[2]

    def _predict(self, schedule: Schedule, x: Numbers, t: Numbers) -> tuple[Array, Array, Array]:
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


def components(mixture: Mixture, x: Float[Array, "*n d"]) -> tuple[Float[Array, "k *n"], Float[Array, "k d *n"]]:
    """For each component, log(weight·density) and Σ⁻¹(x - mean).

    Points go last, because a short trailing axis would not vectorise.
    """
    mixture = mixture._cast(x.dtype)
    per_point = (..., *[None] * (x.ndim - 1))
    root = jnp.linalg.cholesky(mixture.covariances)
    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), root.shape)
    precision = jax.scipy.linalg.cho_solve((root, True), identity)
    log_scale = jnp.log(jnp.diagonal(root, axis1=1, axis2=2) * math.sqrt(2 * math.pi)).sum(axis=1)
    deviation = jnp.moveaxis(x, -1, 0) - mixture.means[per_point]
    pull = jnp.einsum("kij,kj...->ki...", precision, deviation, precision="highest")
    log_weight = (jnp.log(mixture.weights) - log_scale)[per_point]
    return log_weight - (deviation * pull).sum(axis=1) / 2, pull


def posterior_means(
    mixture: Mixture, alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> tuple[Float[Array, "k *n"], Float[Array, "k d *n"], Float[Array, "k d *n"]]:
    """Given x = αx₀ + σε: each component's probability, and its expected ε and x₀."""
    mixture = mixture._cast(x.dtype)
    log_joint, pull = components(mixture.scaled(alpha, variance), x)
    shift = jnp.einsum("kij,kj...->ki...", mixture.covariances, pull, precision="highest")
    x0 = mixture.means[(..., *[None] * (x.ndim - 1))] + alpha * shift
    return jax.nn.softmax(log_joint, axis=0), safe_sqrt(variance) * pull, x0


def predictions(
    mixture: Mixture, alpha: Float[Array, ""], variance: Float[Array, ""], x: Float[Array, "*n d"]
) -> tuple[Float[Array, "*n d"], Float[Array, "*n d"], Float[Array, "*n d"]]:
    """The expected ε, x₀ and v. None divides by α or σ, so all hold at both ends of time."""
    probabilities, *values = posterior_means(mixture, alpha, variance, x)
    noise, x0 = (_average(probabilities, value) for value in values)
    return noise, x0, alpha * noise - safe_sqrt(variance) * x0


def _average(weights: Float[Array, "k *n"], values: Float[Array, "k d *n"]) -> Float[Array, "*n d"]:
    return jnp.moveaxis((weights[:, None] * values).sum(axis=0), 0, -1)


@jax.jit
def _log_prob(mixture: Mixture, x: Array) -> Array:
    return jax.nn.logsumexp(components(mixture, x)[0], axis=0)


@jax.jit
def _score(mixture: Mixture, x: Array) -> Array:
    log_joint, pull = components(mixture, x)
    return -_average(jax.nn.softmax(log_joint, axis=0), pull)


@eqx.filter_jit
def _predict(mixture: Mixture, schedule: Schedule, x: Array, t: Array) -> tuple[Array, Array, Array]:
    predict: Callable[..., Any] = functools.partial(predictions, mixture)
    for _ in range(t.ndim):
        predict = jax.vmap(predict)
    return predict(schedule.alpha(t), schedule.variance(t), x)


@functools.partial(jax.jit, static_argnames="shape")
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
    bad = (eigenvalues[:, 0] <= 1e-15 * eigenvalues[:, -1]) | (asymmetry > 1e-5 * eigenvalues[:, -1])
    if bad.any():
        (k,) = first_index(bad)
        raise ValueError(
            f"covariances[{k}] is not symmetric positive definite: its smallest eigenvalue is "
            f"{eigenvalues[k, 0]:g} and it is asymmetric by {asymmetry[k]:g}. For a point mass, "
            "use a small multiple of the identity."
        )
