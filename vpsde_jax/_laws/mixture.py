"""`Mixture`, and the checks on its parameters. Its mathematics is in `components.py`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.formatting import format_call
from .._core.inputs import Numbers, as_finite, as_key, as_real, first_index, float_dtype, is_traced
from .._core.numerics import nan_unless, safe_sqrt
from .._noise.source import standard_normal
from .._schedules.base import Schedule, as_schedule
from . import components
from .closed_form import as_shape
from .components import Components

# A covariance may be this asymmetric, relative to its size, if it was computed in float32.
_ASYMMETRY = 1e-5


class Mixture(eqx.Module):
    """Σₖ weightₖ·N(meanₖ, covarianceₖ): K Gaussians in d dimensions. It is a pytree.

    It stays a mixture under every schedule, so its ideal networks are known exactly.

    An optimiser may change its leaves. Every method scales the weights to sum to 1 and takes the
    symmetric part of each covariance. A negative weight or eigenvalue then gives NaN.

    Args:
        weights: Of shape `(K,)`, none negative. They are scaled to sum to 1.
        means: Of shape `(K, d)`.
        covariances: One variance, one for each mode of shape `(K,)`, diagonals of shape `(K, d)`,
            or positive definite matrices of shape `(K, d, d)`. A variance of 0 makes `means` a
            finite data set, which has no density or score until it is noised.
    """

    weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Float[Array, "..."]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    def __init__(self, weights: Numbers, means: Numbers, covariances: Numbers):
        weights = as_finite(weights, "weights", np.float64)
        self.covariances = as_finite(covariances, "covariances", np.float64)
        if self.covariances.ndim == 3:
            self.means = as_finite(means, "means", np.float64)
        else:
            # They may be a data set, which would take longer to convert than to use in each call.
            with jax.ensure_compile_time_eval():
                self.means = jnp.array(as_finite(means, "means", float_dtype()))
        _require_shapes(weights, self.means, self.covariances)
        if not is_traced(weights):
            _require_weights(np.asarray(weights))
        if not is_traced(self.covariances):
            _require_covariances(np.asarray(self.covariances))
        self.weights = weights / weights.sum()

    def noised(self, schedule: Schedule, t: Numbers) -> "Mixture":
        """The law of x(t) when x₀ has this one.

        Args:
            schedule: Any process.
            t: One time.

        Returns:
            The mixture with the same weights, means α·meanₖ, and covariances α²·covarianceₖ + σ²I.
        """
        t = as_schedule(schedule).checked_times(t, "t", float_dtype(t))
        if t.ndim:
            raise ValueError(f"t must be one time, but has shape {t.shape}. Use jax.vmap for many.")
        # Unflattening skips the constructor's checks, which would wait for the device.
        return jax.tree.unflatten(
            jax.tree.structure(self), self.components.through(schedule.map_to(t))
        )

    @property
    def components(self) -> Components:
        """The parameters, as the kernels take them.

        :meta private:
        """
        _require_shapes(self.weights, self.means, self.covariances)
        return Components(self.weights, self.means, self.covariances)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "*n d"]:
        """Independent draws.

        Args:
            key: One JAX key.
            shape: The number of draws, or their leading axes.

        Returns:
            An array of shape `(*shape, d)`.
        """
        return _sample(self.components, as_key(key), as_shape(shape))

    def log_prob(self, x: Numbers) -> Float[Array, "*n"]:
        """The log density.

        Args:
            x: Points of shape `(*n, d)`.

        Returns:
            One value for each point, of shape `n`.
        """
        return self._of_data("log_density", x)

    def score(self, x: Numbers) -> Float[Array, "*n d"]:
        """The gradient of `log_prob`.

        Args:
            x: Points of shape `(*n, d)`.

        Returns:
            The gradient at each point, shaped like `x`.
        """
        return self._of_data("score", x)

    def predict_noise(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[ε | x(t) = x], the ideal ε-network.

        Args:
            schedule: Any process.
            x: Noised points of shape `(*n, d)`.
            t: One time, or one for each point, of shape `n`.

        Returns:
            The expected noise, shaped like `x`.
        """
        return self._predict("noise", schedule, x, t)

    def predict_x0(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """E[x₀ | x(t) = x], the ideal denoiser.

        Args:
            schedule: Any process.
            x: Noised points of shape `(*n, d)`.
            t: One time, or one for each point, of shape `n`.

        Returns:
            The expected start, shaped like `x`.
        """
        return self._predict("x0", schedule, x, t)

    def predict_velocity(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """The ideal v-network, for the velocity that `Schedule.velocity_weights` defines.

        Args:
            schedule: Any process.
            x: Noised points of shape `(*n, d)`.
            t: One time, or one for each point, of shape `n`.

        Returns:
            The expected αε - σx₀ for a variance-preserving schedule and its `Unscaled` form, or
            else α′x₀ + σ′ε, shaped like `x`.
        """
        return self._predict("velocity", schedule, x, t)

    def predict_score(self, schedule: Schedule, x: Numbers, t: Numbers) -> Float[Array, "*n d"]:
        """The score of the noised mixture, which is the ideal score network.

        Args:
            schedule: Any process.
            x: Noised points of shape `(*n, d)`.
            t: One time, or one for each point, of shape `n`.

        Returns:
            The gradient of log p(x) at `t`, shaped like `x`.
        """
        return self._predict("score", schedule, x, t)

    def _of_data(self, quantity: str, x: Numbers) -> Array:
        mixture = self.components
        if mixture.is_diagonal and not is_traced(mixture) and np.min(np.asarray(mixture[2])) == 0:
            raise ValueError(
                "A mixture with a variance of 0 has no density. Use noised(schedule, t) with t > 0."
            )
        return components.of_data(mixture, quantity, self._points(x))

    def _predict(self, quantity: str, schedule: Schedule, x: Numbers, t: Numbers) -> Array:
        x = self._points(x)
        t = as_schedule(schedule).checked_times(t, "t", x.dtype)
        if t.shape not in ((), x.shape[:-1]):
            raise ValueError(f"t must be one time or have shape {x.shape[:-1]}, not {t.shape}.")
        return components.predict(self.components, schedule, quantity, x, t)

    def _points(self, x: Numbers) -> Float[Any, "*n d"]:
        points = as_real(x, "x", float_dtype(x))
        if points.shape[-1:] != self.means.shape[-1:]:
            raise ValueError(
                f"The last axis of x must have length d = {self.means.shape[-1]}, but x has shape "
                f"{points.shape}."
            )
        return points

    def __repr__(self) -> str:
        return format_call(
            "Mixture", weights=self.weights, means=self.means, covariances=self.covariances
        )


@compiled
def _sample(mixture: Components, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    mixture = mixture.cast(float_dtype())
    choice_key, noise_key = jax.random.split(key)
    chosen = jax.random.choice(choice_key, len(mixture.weights), shape, p=mixture.weights)
    size = mixture.means.shape[1]
    noise = standard_normal(
        jax.random.key_data(noise_key), (chosen.size, size), mixture.means.dtype
    )
    if mixture.is_diagonal:
        stds = nan_unless(jnp.isfinite(mixture.weights.sum()), safe_sqrt(mixture.variances))
        return mixture.means[chosen] + stds[chosen] * noise.reshape(*shape, size)
    roots = jnp.linalg.cholesky(mixture.covariances)
    roots = nan_unless(jnp.isfinite(roots.sum() + mixture.weights.sum()), roots)

    def draw(k: Array, noise: Array) -> Array:
        return mixture.means[k] + (roots[k] * noise).sum(axis=-1)

    return components.map_points(draw, size**2, chosen.ravel(), noise).reshape(*shape, size)


def _require_shapes(weights: Any, means: Any, covariances: Any) -> None:
    weights, means, covariances = map(np.shape, (weights, means, covariances))
    fits = len(means) == 2 and all(means) and weights == means[:1]
    if not (fits and covariances in ((), weights, means, (*means, means[1]))):
        raise ValueError(
            "weights and means must have shapes (K,) and (K, d), and covariances (), (K,), (K, d) "
            f"or (K, d, d), not {weights}, {means} and {covariances}."
        )


def _require_weights(weights: Float[np.ndarray, " k"]) -> None:
    if (weights < 0).any() or not weights.any():
        raise ValueError(f"weights cannot be negative or all zero, but are {weights}.")


def _require_covariances(covariances: Float[np.ndarray, "..."]) -> None:
    if covariances.ndim < 3:
        if covariances.min() < 0:
            raise ValueError(f"A variance cannot be negative, but one is {covariances.min():g}.")
        return
    asymmetry = np.abs(covariances - covariances.swapaxes(1, 2)).max(axis=(1, 2))
    eigenvalues = np.linalg.eigvalsh(covariances)
    # Cholesky's factorisation fails where a correlation rounds to ±1.
    scales = np.sqrt(np.abs(np.diagonal(covariances, axis1=1, axis2=2)) + np.finfo(float).tiny)
    correlations = covariances / scales[:, None] / scales[..., None]
    singular = np.linalg.eigvalsh(correlations)[:, 0] <= 4 * np.finfo(float_dtype()).eps
    bad = singular | (asymmetry > _ASYMMETRY * eigenvalues[:, -1])
    if bad.any():
        (k,) = first_index(bad)
        raise ValueError(
            f"covariances[{k}] is not symmetric positive definite in {float_dtype()}: its least "
            f"eigenvalue is {eigenvalues[k, 0]:g} and it is asymmetric by {asymmetry[k]:g}. For a "
            "point mass, pass a variance of 0 in place of a matrix."
        )
