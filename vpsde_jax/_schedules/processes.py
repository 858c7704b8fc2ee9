"""The linear processes that do not preserve the variance."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.inputs import as_scalar
from .base import Schedule, as_schedule, as_variance_preserving
from .formulas import Formula, infinite_at_one, time_left


class _Undecayed(Schedule):
    """x = x₀ + σε."""

    def _beta(self, t: Array) -> Array:
        return jnp.zeros_like(t)

    def _gamma(self, t: Array) -> Array:
        return jnp.zeros_like(t)

    def _gamma_between(self, s: Array, t: Array) -> Array:
        return jnp.zeros_like(t)


class VE(Formula, _Undecayed):
    """The variance-exploding process: α = 1 and σ = σ_min (σ_max/σ_min)^t, up to t = 1.

    Args:
        sigma_min: σ at t = 0, a positive scalar. A path starts with a draw of noise of this size.
        sigma_max: σ at t = 1, which cannot be below `sigma_min`.
    """

    sigma_min: Float[Array, ""]
    sigma_max: Float[Array, ""]
    t_max = 1.0
    _requirement: ClassVar[str] = (
        "sigma_min must be positive, and below sigma_max or the log-SNR would rise from t = 0"
    )

    def __init__(self, sigma_min: ArrayLike = 0.01, sigma_max: ArrayLike = 50.0):
        self.sigma_min = as_scalar(sigma_min, "sigma_min")
        self.sigma_max = as_scalar(sigma_max, "sigma_max")

    def admissible(self) -> Bool[Any, ""]:
        return (self.sigma_min > 0) & (self.sigma_max >= self.sigma_min)

    def _sigma(self, t: Array) -> Array:
        return self.sigma_min * jnp.exp(self._rate * t)

    def _diffusion_squared(self, t: Array) -> Array:
        return 2 * self._rate * self._variance(t)

    def _variance_between(self, s: Array, t: Array) -> Array:
        return self._variance(s) * jnp.expm1(2 * self._rate * (t - s))

    @property
    def _rate(self) -> Array:
        return jnp.log(self.sigma_max / self.sigma_min)


class EDM(Formula, _Undecayed):
    """α = 1 and σ = t.

    Args:
        sigma_max: The last σ, a positive scalar. It is also `t_max`.
    """

    sigma_max: Float[Array, ""]
    _requirement: ClassVar[str] = "sigma_max must be positive"

    def __init__(self, sigma_max: ArrayLike = 80.0):
        self.sigma_max = as_scalar(sigma_max, "sigma_max")

    @property  # type: ignore[misc]
    def t_max(self) -> Float[Array, ""]:  # type: ignore[override]
        return self.sigma_max

    def admissible(self) -> Bool[Any, ""]:
        return self.sigma_max > 0

    def _sigma(self, t: Array) -> Array:
        return t

    def _diffusion_squared(self, t: Array) -> Array:
        return 2 * t

    def _variance_between(self, s: Array, t: Array) -> Array:
        return (t - s) * (t + s)


class RectifiedFlow(Formula):
    """α = 1 - t and σ = t, as in flow matching. β is infinite at 1. A shift is a grid of times."""

    t_max = 1.0
    _requirement: ClassVar[str] = "it has no parameters"

    def __init__(self) -> None:
        """Without this, a type checker would ask for `t_max`."""

    def _alpha(self, t: Array) -> Array:
        return 1 - t

    def _sigma(self, t: Array) -> Array:
        return t

    def _beta(self, t: Array) -> Array:
        return infinite_at_one(t, 2 / time_left(t))

    def _gamma(self, t: Array) -> Array:
        return infinite_at_one(t, -jnp.log1p(-jnp.where(t < 1, t, 0)))

    def _diffusion_squared(self, t: Array) -> Array:
        return infinite_at_one(t, 2 * t / time_left(t))

    def _gamma_between(self, s: Array, t: Array) -> Array:
        return jnp.where((t == 1) & (s < 1), jnp.inf, jnp.log1p((t - s) / time_left(t)))

    def _variance_between(self, s: Array, t: Array) -> Array:
        return (t - s) * (t * (1 - s) + s * (1 - t)) / time_left(s) ** 2

    def _velocity_weights(self, t: Array) -> tuple[Array, Array]:
        return -jnp.ones_like(t), jnp.ones_like(t)


class _Derived(Schedule):
    """A process on the times of another schedule."""

    schedule: Schedule

    @property  # type: ignore[misc]
    def t_max(self) -> Any:  # type: ignore[override]
        return self.schedule.t_max

    @property
    def knots(self) -> Float[Any, " knots"]:
        return self.schedule.knots

    @property
    def entries(self) -> int | None:
        return self.schedule.entries

    @property
    def times(self) -> Float[np.ndarray, " entries"]:
        """The time of each index, if the other schedule is a table."""
        return self.schedule.times  # type: ignore[attr-defined]

    @property
    def smooth(self) -> bool:
        return self.schedule.smooth

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.schedule._batch_shape

    def admissible(self) -> Bool[Any, ""]:
        return self.schedule.admissible()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.schedule})"


class SubVP(_Derived):
    """The α of a variance-preserving `schedule`, with σ = 1 - ᾱ.

    Args:
        schedule: A variance-preserving schedule. A table keeps its indices.

    Attributes:
        times: If `schedule` is a table, the time of each index, of shape `(N,)`.
    """

    def __init__(self, schedule: Schedule):
        self.schedule = as_variance_preserving(schedule, "SubVP")

    def _beta(self, t: Array) -> Array:
        return self.schedule._beta(t)

    def _gamma(self, t: Array) -> Array:
        return self.schedule._gamma(t)

    def _gamma_between(self, s: Array, t: Array) -> Array:
        return self.schedule._gamma_between(s, t)

    def _sigma(self, t: Array) -> Array:
        return self.schedule._variance(t)

    def _sigma_slope(self, t: Array) -> Array:
        return self._beta(t) * self._alpha_bar(t)

    def _diffusion_squared(self, t: Array) -> Array:
        return self._beta(t) * -jnp.expm1(-4 * self._gamma(t))

    def _variance_between(self, s: Array, t: Array) -> Array:
        both = self._gamma(s) + self._gamma(t)
        return self.schedule._variance_between(s, t) * -jnp.expm1(-2 * both)


class Unscaled(_Derived, _Undecayed):
    """Another process's x/α, which is x₀ + (σ/α)ε. Its noise is infinite where α = 0.

    Args:
        schedule: Any process. A table keeps its indices.

    Attributes:
        times: If `schedule` is a table, the time of each index, of shape `(N,)`.
    """

    def __init__(self, schedule: Schedule):
        self.schedule = as_schedule(schedule)

    def _variance(self, t: Array) -> Array:
        return self.schedule._variance(t) / self.schedule._alpha_bar(t)

    def _sigma(self, t: Array) -> Array:
        return self.schedule._sigma(t) / self.schedule._alpha(t)

    def _diffusion_squared(self, t: Array) -> Array:
        return self.schedule._diffusion_squared(t) / self.schedule._alpha_bar(t)

    def _variance_between(self, s: Array, t: Array) -> Array:
        alpha_bar = self.schedule._alpha_bar(t)
        return self.schedule._variance_between(s, t) / jnp.where(
            (s == t) & (alpha_bar == 0), 1, alpha_bar
        )

    def _velocity_weights(self, t: Array) -> tuple[Array, Array]:
        on_x0, on_noise = self.schedule._velocity_weights(t)
        if self.schedule.preserves_variance:
            return on_x0, on_noise
        alpha, sigma = self.schedule._alpha(t), self.schedule._sigma(t)
        return jnp.zeros_like(t), (on_noise * alpha - on_x0 * sigma) / alpha**2
