"""The named schedules, in four groups. Tables are in `discrete.py`.

    Preserving the variance     Linear, ScaledLinear, Cosine, Sigmoid
    Other closed forms          VE, EDM, RectifiedFlow
    From another schedule       SubVP, Unscaled
    From a user's functions     FromBeta, FromAlphaBar, FromLogSNR, FromAlphaSigma

Each class's docstring gives its α and σ, or its β. The formulas are arranged so that they never
subtract nearly equal numbers, which keeps float32 accurate near both ends and over short steps.

To add a closed form, copy `VE`, or `Cosine` if it preserves the variance. That has all that a
`Parametric` needs: `t_max`, the parameters, `_admissible` and `_requirement` to check them, and the
formulas. If α reaches 0, β and γ must be exactly +∞ at `t_max`, which a plain formula misses in
float32. For that, use `_time_left` and `_infinite_at_one` on t/t_max.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.formatting import format_value
from .._core.inputs import Numbers, as_finite, as_scalar, is_traced
from .._core.snapshot import Snapshot
from .base import (
    ByGamma,
    ByGammaAndSigma,
    Explicit,
    Schedule,
    VariancePreserving,
    as_schedule,
    as_variance_preserving,
)
from .user_functions import BetaFormulas, UserFunction, snapshot


class Parametric(Explicit):
    """A closed form with scalar parameters. `_requirement` is `_admissible` in words."""

    _requirement: eqx.AbstractClassVar[str]
    smooth: ClassVar[bool] = True

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return max((getattr(leaf, "shape", ()) for leaf in vars(self).values()), default=())

    def _require_valid(self) -> None:
        if not is_traced(self) and not self._admissible():
            raise ValueError(f"{self} is not a schedule: {self._requirement}.")


class Linear(Parametric, VariancePreserving):
    """β rises in a straight line from `beta_min` at 0 to `beta_max` at `t_max`.

    Args:
        beta_min: β at t = 0, a scalar that is not negative.
        beta_max: β at `t_max`, likewise. Equal ends give a constant β.
        t_max: The last time, a positive scalar.
    """

    beta_min: Float[Array, ""]
    beta_max: Float[Array, ""]
    t_max: Float[Array, ""]
    _requirement: ClassVar[str] = "β cannot be negative, and t_max must be positive"

    def __init__(self, beta_min: ArrayLike = 0.1, beta_max: ArrayLike = 20.0, t_max: ArrayLike = 1):
        self.beta_min = as_scalar(beta_min, "beta_min")
        self.beta_max = as_scalar(beta_max, "beta_max")
        self.t_max = as_scalar(t_max, "t_max")

    def _admissible(self) -> Bool[Any, ""]:
        return (self.beta_min >= 0) & (self.beta_max >= 0) & (self.t_max > 0)

    def _beta(self, t: Array) -> Array:
        return (self.beta_min * (self.t_max - t) + self.beta_max * t) / self.t_max

    def _gamma(self, t: Array) -> Array:
        return t * (self.beta_min + self._beta(t)) / 4


class ScaledLinear(Parametric, VariancePreserving):
    """√β rises in a straight line over [0, 1], as in Stable Diffusion.

    Args:
        beta_min: β at t = 0, a scalar that is not negative. For a table of N entries, this is N
            times its first β.
        beta_max: β at t = 1, likewise.
    """

    beta_min: Float[Array, ""]
    beta_max: Float[Array, ""]
    t_max = 1.0
    _requirement: ClassVar[str] = "β cannot be negative"

    def __init__(self, beta_min: ArrayLike = 0.85, beta_max: ArrayLike = 12.0):
        self.beta_min = as_scalar(beta_min, "beta_min")
        self.beta_max = as_scalar(beta_max, "beta_max")

    def _admissible(self) -> Bool[Any, ""]:
        return (self.beta_min >= 0) & (self.beta_max >= 0)

    def _beta(self, t: Array) -> Array:
        return self._root(t) ** 2

    def _gamma(self, t: Array) -> Array:
        root = self._root(t)
        return t * (self.beta_min + jnp.sqrt(self.beta_min) * root + root**2) / 6

    def _root(self, t: Array) -> Array:
        return jnp.sqrt(self.beta_min) * (1 - t) + jnp.sqrt(self.beta_max) * t


class Cosine(Parametric, VariancePreserving):
    """ᾱ = f(t)/f(0) with f = cos²(π/2 · (t + s)/(1 + s)). β is infinite at 1.

    Args:
        s: The offset that keeps β above 0 at t = 0, a scalar that is not negative.
    """

    s: Float[Array, ""]
    t_max = 1.0
    _requirement: ClassVar[str] = "a negative s would make β negative"

    def __init__(self, s: ArrayLike = 0.008):
        self.s = as_scalar(s, "s")

    def _admissible(self) -> Bool[Any, ""]:
        return self.s >= 0

    def _beta(self, t: Array) -> Array:
        w = jnp.pi / (2 * (1 + self.s))
        # The cosine is written as a sine of the time left, which keeps its digits near the end.
        beta = 2 * w * jnp.sin(w * (t + self.s)) / jnp.sin(w * _time_left(t))
        return _infinite_at_one(t, beta)

    def _gamma(self, t: Array) -> Array:
        w = jnp.pi / (2 * (1 + self.s))
        one_minus_alpha = 2 * jnp.sin(w * t / 2) ** 2 + jnp.tan(w * self.s) * jnp.sin(w * t)
        log_alpha = jnp.log(jnp.sin(w * _time_left(t)) / jnp.sin(w))
        return _infinite_at_one(t, -_log_near_one(one_minus_alpha, log_alpha))


class Sigmoid(Parametric, VariancePreserving):
    """ᾱ = f(t)/f(0) with f = S(end/τ) - S((start + t(end - start))/τ). β is infinite at 1.

    S is the logistic function.

    Args:
        start: S's argument at t = 0, before it is divided by τ. A scalar.
        end: The same at t = 1, which must be above `start`.
        tau: The temperature τ, a positive scalar.
    """

    start: Float[Array, ""]
    end: Float[Array, ""]
    tau: Float[Array, ""]
    t_max = 1.0
    _requirement: ClassVar[str] = "start must be below end, and tau must be positive"

    def __init__(self, start: ArrayLike = -3.0, end: ArrayLike = 3.0, tau: ArrayLike = 1.0):
        self.start = as_scalar(start, "start")
        self.end = as_scalar(end, "end")
        self.tau = as_scalar(tau, "tau")

    def _admissible(self) -> Bool[Any, ""]:
        return (self.start < self.end) & (self.tau > 0)

    # Both methods avoid subtracting sigmoids by S(b) - S(a) = S(b) S(-a) (1 - e^(a - b)).

    def _beta(self, t: Array) -> Array:
        beta = self._slope * self._rise(t) / -jnp.expm1(-self._slope * _time_left(t))
        return _infinite_at_one(t, beta)

    def _gamma(self, t: Array) -> Array:
        whole = jnp.expm1(-self._slope)
        variance = self._rise(t) * jnp.expm1(-self._slope * t) / whole
        log_alpha_bar = (
            jax.nn.softplus(self.start / self.tau)
            - jax.nn.softplus(self.start / self.tau + self._slope * t)
            + jnp.log(jnp.expm1(-self._slope * _time_left(t)) / whole)
        )
        return _infinite_at_one(t, -_log_near_one(variance, log_alpha_bar) / 2)

    @property
    def _slope(self) -> Array:
        return (self.end - self.start) / self.tau

    def _rise(self, t: Array) -> Array:
        """The sigmoid at t over the sigmoid at 1."""
        now = jax.nn.log_sigmoid(self.start / self.tau + self._slope * t)
        return jnp.exp(now - jax.nn.log_sigmoid(self.end / self.tau))


def _time_left(t: Array) -> Array:
    """1 - t, with a stand-in at t = 1 that keeps NaN out of the gradients."""
    return jnp.where(t < 1, 1 - t, 1)


def _infinite_at_one(t: Array, value: Array) -> Array:
    """`value`, but ∞ at t = 1, as is its slope there. A plain `where` would give a slope of 0."""
    return value + t * jnp.where(t < 1, 0, jnp.inf)


def _log_near_one(one_minus_x: Array, log_x: Array) -> Array:
    """log x, from whichever of its two forms is the more accurate."""
    near = one_minus_x < 0.5
    return jnp.where(near, jnp.log1p(-jnp.where(near, one_minus_x, 0)), log_x)


class _Undecayed(Explicit):
    """x = x₀ + σε."""

    def _beta(self, t: Array) -> Array:
        return jnp.zeros_like(t)

    def _gamma(self, t: Array) -> Array:
        return jnp.zeros_like(t)

    def _gamma_between(self, s: Array, t: Array) -> Array:
        return jnp.zeros_like(t)


class VE(Parametric, _Undecayed):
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

    def _admissible(self) -> Bool[Any, ""]:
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


class EDM(Parametric, _Undecayed):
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

    def _sigma(self, t: Array) -> Array:
        return t

    def _diffusion_squared(self, t: Array) -> Array:
        return 2 * t

    def _variance_between(self, s: Array, t: Array) -> Array:
        return (t - s) * (t + s)


class RectifiedFlow(Parametric):
    """α = 1 - t and σ = t, as in flow matching. β is infinite at 1.

    A timestep shift, as in Stable Diffusion 3, is no parameter of the process. It is a grid of
    times, from `time_grid(..., shift=)`.
    """

    t_max = 1.0
    _requirement: ClassVar[str] = "it has no parameters"

    def __init__(self) -> None:
        """Without this, a type checker would ask for `t_max`."""

    def _alpha(self, t: Array) -> Array:
        return 1 - t

    def _sigma(self, t: Array) -> Array:
        return t

    def _beta(self, t: Array) -> Array:
        return _infinite_at_one(t, 2 / _time_left(t))

    def _gamma(self, t: Array) -> Array:
        return _infinite_at_one(t, -jnp.log1p(-jnp.where(t < 1, t, 0)))

    def _diffusion_squared(self, t: Array) -> Array:
        return _infinite_at_one(t, 2 * t / _time_left(t))

    def _gamma_between(self, s: Array, t: Array) -> Array:
        return jnp.where((t == 1) & (s < 1), jnp.inf, jnp.log1p((t - s) / _time_left(t)))

    def _variance_between(self, s: Array, t: Array) -> Array:
        return (t - s) * (t * (1 - s) + s * (1 - t)) / _time_left(s) ** 2

    def _velocity_weights(self, t: Array) -> tuple[Array, Array]:
        return -jnp.ones_like(t), jnp.ones_like(t)


class _Derived(Explicit):
    """A process on the times of another schedule."""

    schedule: Any  # Any `Schedule`. It is `Explicit` by the time that a formula runs.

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
        return self.schedule.times

    @property
    def smooth(self) -> bool:
        return self.schedule.smooth

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.schedule._batch_shape

    def _admissible(self) -> Bool[Any, ""]:
        return self.schedule._admissible()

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


class _FromFunctions(Schedule):
    """A schedule given by `fn`: a function from one time to one number, or a pair of them."""

    fn: Any
    t_max: Float[Array, ""]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0):
        self._hold(fn, t_max)

    def _hold(self, fn: Any, t_max: ArrayLike) -> None:
        self.fn = jax.tree.map(_as_leaf_for_jit, fn)
        self.t_max = as_scalar(t_max, "t_max")
        if not all(map(callable, self._functions)):
            raise ValueError(
                f"{type(self).__name__} takes functions of t. For a table, use Discrete."
            )

    @property
    def _functions(self) -> tuple[UserFunction, ...]:
        return self.fn if type(self.fn) is tuple else (self.fn,)

    def _snapshots(self, *names: str) -> dict[str, Snapshot]:
        named = zip(names, self._functions, strict=True)
        return {name: snapshot(function, type(self).__name__) for name, function in named}

    def __repr__(self) -> str:
        inner = (getattr(function, "func", function) for function in self._functions)
        names = ", ".join(getattr(each, "__name__", type(each).__name__) for each in inner)
        return f"{type(self).__name__}({names}, t_max={format_value(self.t_max)})"


def _as_leaf_for_jit(leaf: Any) -> Any:
    """Make functions static and floats dynamic, so that the schedule can be an argument of jit."""
    if callable(leaf):
        return jax.tree_util.Partial(leaf)
    return np.float64(leaf) if isinstance(leaf, float) else leaf


class FromBeta(_FromFunctions):
    """The variance-preserving schedule with β = fn(t), whose γ is found by quadrature.

    Args:
        fn: Maps one time to β with `jax.numpy`, and may be a pytree.
        t_max: The last time, a positive scalar.
        knots: The times at which β jumps or bends sharply.

    Raises:
        ValueError: If β is negative or not finite, or cannot be integrated accurately.
    """

    _knots: Float[Array, " knots"]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0, *, knots: Numbers = ()):
        super().__init__(fn, t_max)
        self._knots = self.checked_times(as_finite(knots, "knots", float).ravel(), "knots", float)

    @property
    def knots(self) -> Float[Any, " knots"]:
        return self._knots

    def _explicit(self) -> Explicit:
        return _ByBeta(self.t_max, self._snapshots("beta"), self.knots)


class _ByBeta(BetaFormulas, VariancePreserving):
    """What a user's β becomes in compiled code."""


class FromAlphaBar(_FromFunctions):
    """The variance-preserving schedule with ᾱ = fn(t), whose β is found by differentiation.

    Args:
        fn: Maps one time to ᾱ with `jax.numpy`, and may be a pytree. If ᾱ(0) < 1, a path starts
            with a draw from the marginal at 0.
        t_max: The last time, a positive scalar.

    Raises:
        ValueError: If ᾱ rises, jumps or leaves [0, 1]. It names the time.
    """

    def _explicit(self) -> Explicit:
        functions = self._snapshots("signal")
        return ByGamma(self.t_max, functions, self.knots, self._to_gamma, near_one=True)

    @staticmethod
    def _to_gamma(alpha_bar: Array) -> Array:
        return -jnp.log(alpha_bar) / 2


class FromLogSNR(_FromFunctions):
    """The variance-preserving schedule with log(ᾱ/(1 - ᾱ)) = fn(t).

    Args:
        fn: Maps one time to the log-SNR with `jax.numpy`, and may be a pytree. If it is finite at
            0, a path starts with a draw from the marginal there.
        t_max: The last time, a positive scalar.

    Raises:
        ValueError: If the log-SNR rises, jumps or is NaN. It names the time.
    """

    def _explicit(self) -> Explicit:
        return ByGamma(self.t_max, self._snapshots("signal"), self.knots, self._to_gamma)

    @staticmethod
    def _to_gamma(log_snr: Array) -> Array:
        return jax.nn.softplus(-log_snr) / 2


class FromAlphaSigma(_FromFunctions):
    """x = α(t)x₀ + σ(t)ε, for any continuous α > 0 and σ ≥ 0 whose log-SNR never rises.

    β and g are found by differentiation.

    Args:
        alpha: Maps one time to α with `jax.numpy`, and may be a pytree. α may reach 0 at `t_max`,
            unless σ does too.
        sigma: Maps one time to σ, likewise.
        t_max: The last time, a positive scalar.

    Attributes:
        fn: The pair of functions, `alpha` and `sigma`.

    Raises:
        ValueError: If α or σ jumps or is out of range, or the log-SNR rises. It names the time.
    """

    preserves_variance: ClassVar[bool] = False

    def __init__(self, alpha: UserFunction, sigma: UserFunction, t_max: ArrayLike = 1.0):
        self._hold((alpha, sigma), t_max)

    def _explicit(self) -> Explicit:
        functions = self._snapshots("signal", "sigma")
        return ByGammaAndSigma(self.t_max, functions, self.knots, self._to_gamma, near_one=True)

    @staticmethod
    def _to_gamma(alpha: Array) -> Array:
        return -jnp.log(alpha)
