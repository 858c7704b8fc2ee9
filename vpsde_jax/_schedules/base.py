"""`Schedule`, which is all that the rest of the package knows of a process.

The process dx = -½β(t)x dt + g(t) dw has the marginal N(αx₀, σ²), where

    γ = ½∫β,    α = e^-γ,    (σ²)′ = g² - βσ².

From s to t it multiplies x by A = α_t/α_s, and adds noise of variance σ_t² - A²σ_s².

`Schedule` is the interface. Each method checks its times, and then evaluates a formula of the same
name in compiled code. The formulas belong to `Explicit`, from which `Linear`, `Discrete` and the
like inherit. Any other schedule holds a user's code: it is a subclass, or a `FromBeta` or the like.
On the way into compiled code, `as_of_now` replaces it by an `Explicit` one that derives every
formula from a snapshot of that code. So its laws cannot disagree with each other.

A subclass's own `gamma`, `sigma` and `beta` hide the checked methods of those names, and may take
only one time. So outside compiled code, the package calls `Schedule.gamma(schedule, t)` and so on.
"""

import dataclasses
from types import DynamicClassAttribute
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.affine import AffineMap
from .._core.compiling import compiled, is_tracing, numpy_promotion
from .._core.formatting import format_call
from .._core.inputs import (
    Numbers,
    as_finite,
    as_real,
    as_scalar,
    first_index,
    float_dtype,
    is_traced,
)
from .._core.numerics import bisect, differentiated_as, epsilon, nan_unless, safe_sqrt
from . import user_functions
from .quadrature import with_lost_digits
from .user_functions import UNBATCH, GammaFormulas, GammaSigmaFormulas, not_negative, snapshot

# A time this far past t_max, relatively, is taken for t_max with a rounding error.
OVERSHOOT = 4 * float(np.finfo(np.float32).eps)
_ROUNDING = 1e-5  # How far a user's float32 formula may stray, relatively.
_OPERATIONS = 8  # How many roundings a formula for γ or σ² is taken to have.
# In roundings of t, how far before an infinite β to read a limit. There a user's β is finite.
_JUST_BEFORE = 128

# What a user's subclass may define, beside `t_max`. It may not replace what follows from those.
_DEFINING = ("gamma", "sigma", "beta")
_DERIVED = (
    *("alpha", "alpha_bar", "variance", "diffusion", "log_snr", "integrating_factor", "rates"),
    *("gamma_between", "time_at", "map_to", "map_between", "velocity_weights"),
    "preserves_variance",
)


class Schedule(eqx.Module):
    """A linear process dx = -½β(t)x dt + g(t) dw on [0, t_max], whose marginal is N(αx₀, σ²).

    Time 0 is the data. β may jump, and may be infinite at `t_max`. There may be noise at t = 0.

    A schedule is a pytree of its parameters. Its methods are elementwise, and compute in the
    precision of their times. A time out of range raises `ValueError`, or gives NaN if traced.

    To make your own, define `t_max` and `gamma(t)`, and `sigma(t)` unless α² + σ² = 1. All else is
    derived from those, and cannot be overridden. Called directly, they run just as you wrote them.

    Attributes:
        t_max: The last time, a scalar.
    """

    t_max: eqx.AbstractVar[Any]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ours = [base for base in cls.__mro__ if base.__module__.startswith("vpsde_jax.")]
        for name in _DERIVED if ours == [Schedule] else _DERIVED + _DEFINING:
            if next(base for base in cls.__mro__ if name in vars(base)) not in ours:
                raise TypeError(
                    f"{cls.__name__} defines {name}, which could disagree with the rest of the "
                    "schedule. Subclass Schedule itself, and define only t_max, gamma(t) = -log α "
                    "and, unless α² + σ² = 1, sigma(t). Or use FromAlphaSigma."
                )

    def __check_init__(self) -> None:
        self._require_valid()

    def beta(self, t: Numbers) -> Float[Array, "..."]:
        """The rate β(t), which is twice the slope of γ.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            β, shaped like `t`.
        """
        return self._evaluate("_beta", t)

    def gamma(self, t: Numbers) -> Float[Array, "..."]:
        """γ(t) = γ(0) + ½∫₀ᵗβ.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            γ, shaped like `t`.
        """
        return self._evaluate("_gamma", t)

    def diffusion(self, t: Numbers) -> Float[Array, "..."]:
        """g(t), which is √β if the variance is preserved.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            g, shaped like `t`.
        """
        return self._evaluate("_diffusion", t)

    def alpha(self, t: Numbers) -> Float[Array, "..."]:
        """α(t) = e^-γ, the factor on x₀.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            α, shaped like `t`.
        """
        # A subclass's `sigma` may call this while it is traced, so there it cannot need `sigma`.
        if self._defines("gamma") and is_tracing():
            return jnp.exp(-self._own_gamma(t))
        return self._evaluate("_alpha", t)

    def alpha_bar(self, t: Numbers) -> Float[Array, "..."]:
        """ᾱ(t) = α², DDPM's cumulative product.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            ᾱ, shaped like `t`.
        """
        if self._defines("gamma") and is_tracing():
            return jnp.exp(-2 * self._own_gamma(t))
        return self._evaluate("_alpha_bar", t)

    def sigma(self, t: Numbers) -> Float[Array, "..."]:
        """σ(t), the std of the noise.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            σ, shaped like `t`.
        """
        return self._evaluate("_sigma", t)

    def variance(self, t: Numbers) -> Float[Array, "..."]:
        """σ²(t), the variance of the noise.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            σ², shaped like `t`.
        """
        return self._evaluate("_variance", t)

    def log_snr(self, t: Numbers) -> Float[Array, "..."]:
        """log(α²/σ²), which is +∞ where there is no noise and -∞ where there is no signal.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            The log-SNR, shaped like `t`.
        """
        return self._evaluate("_log_snr", t)

    def integrating_factor(self, t: Numbers) -> Float[Array, "..."]:
        """e^γ, which is 1/α.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            e^γ, shaped like `t`.
        """
        return self._evaluate("_integrating_factor", t)

    def gamma_between(self, s: Numbers, t: Numbers) -> Float[Array, "..."]:
        """γ(t) - γ(s) for s ≤ t, accurate even when they are close.

        Args:
            s: The earlier times.
            t: The later times, which broadcast with `s`.

        Returns:
            The rise in γ, in the shape to which `s` and `t` broadcast.
        """
        return self._evaluate("_gamma_between", s, t)

    def time_at(self, log_snr: Numbers) -> Float[Array, "..."]:
        """The earliest time at which the log-SNR has fallen to `log_snr`.

        Args:
            log_snr: Values of log(α²/σ²), of any shape.

        Returns:
            The times, shaped like `log_snr`.

        Raises:
            ValueError: If the schedule never has one of the values. A traced one gives NaN.
        """
        target = as_real(log_snr, "log_snr", float_dtype(log_snr))
        t = _time_at(as_schedule(self), target)
        if not is_traced(t) and (missed := np.isnan(np.asarray(t))).any():
            lowest, highest = self.log_snr([self.t_max, 0.0])
            raise ValueError(
                f"{self} never has a log-SNR of {target[first_index(missed)]:g}. "
                f"Choose one from {lowest:g} to {highest:g}."
            )
        return t

    def rates(self, t: Numbers) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """The two rates of the SDE.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            β and g², each shaped like `t`.
        """
        return self._evaluate("_rates", t)

    def velocity_weights(self, t: Numbers) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """What "velocity" means for this schedule.

        Args:
            t: Times from 0 to `t_max`, of any shape.

        Returns:
            The factors on x₀ and on ε, each shaped like `t`. They are -σ and α if
            `preserves_variance` is true, and for the `Unscaled` form of such a schedule. Otherwise
            they are α′ and σ′, as for any `FromAlphaSigma`, even one with α² + σ² = 1.
        """
        return self._evaluate("_velocity_weights", t)

    @property
    def knots(self) -> Float[Any, " knots"]:
        """The times at which β may jump or bend, as a vector. A subclass lists its own here."""
        return np.empty(0)

    @property
    def entries(self) -> int | None:
        """The length of the table behind the schedule, or None. Index k is t = (k + 1)/entries."""
        return None

    @property
    def preserves_variance(self) -> bool:
        """Whether its class has g² = β, so that α² + σ² = 1."""
        return not self._defines("sigma")

    # What the rest of the package asks of a schedule. `:meta private:` keeps one out of the manual.

    def map_to(self, t: Numbers) -> AffineMap:
        """The map from x₀ to x(t).

        :meta private:
        """
        return self._evaluate("_map_to", t)

    def map_between(self, s: Numbers, t: Numbers) -> AffineMap:
        """The map from x(s) to x(t), for s ≤ t.

        :meta private:
        """
        return self._evaluate("_map_between", s, t)

    @property
    def smooth(self) -> bool:
        """Whether β and g are known to have no jump.

        :meta private:
        """
        return False

    def checked_times(self, t: Numbers, name: str, dtype: Any) -> Float[Any, "..."]:
        """`t` as an array, refusing a concrete time outside [0, t_max].

        :meta private:
        """
        _require_one(self)
        times = as_finite(t, name, dtype)
        if is_traced(times):
            return times
        host = np.asarray(times)
        t_max = np.inf if is_traced(self.t_max) else float(self.t_max)
        outside = (host < 0) | (host > t_max * (1 + OVERSHOOT))
        if outside.any():
            raise ValueError(
                f"{name} = {host[first_index(outside)]:.7g} is outside {type(self).__name__}'s "
                f"range of times, [0, {t_max:g}]. For a timestep k of N, pass t = (k + 1)/N."
            )
        return times

    def _evaluate(self, formula: str, *times: Numbers) -> Any:
        dtype = float_dtype(*times)
        return _evaluate(self, formula, *(self.checked_times(t, "t", dtype) for t in times))

    def _covers(self, t: Array) -> Bool[Array, "..."]:
        return (t >= 0) & (t <= self.t_max * (1 + OVERSHOOT))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The axes that vmap has put before the parameters' own."""
        return getattr(self.t_max, "shape", ())

    # How a user's code becomes formulas.

    def as_of_now(self) -> "Explicit":
        """The schedule that `compiled` uses in place of this one, checked on the coarse mesh.

        :meta private:
        """
        explicit = self._explicit()
        sound = user_functions.is_sound(explicit)
        if is_traced(sound):
            # No time is in range if t_max is NaN, so every formula then gives NaN.
            t_max = nan_unless(sound, jnp.asarray(explicit.t_max))
            return eqx.tree_at(lambda schedule: schedule.t_max, explicit, t_max)
        if not sound:
            self._require_valid()
            raise ValueError(f"{self} is too rough to follow in {float_dtype()}. Use float64.")
        return explicit

    def _require_valid(self) -> None:
        """Raise if concrete parameters do not make a schedule."""
        if not is_traced(self.t_max) and not as_scalar(self.t_max, "t_max") > 0:
            raise ValueError(f"t_max must be positive, not {self.t_max:g}.")
        # A function that closes over traced float32 values may not run in float64 at all, so the
        # first snapshot is in the caller's precision.
        if is_traced(self) or is_traced(self._explicit()):
            return
        # Leaving the caller's trace lets a schedule that is made inside jit be checked too.
        with jax.core.eval_context(), jax.enable_x64(True):
            user_functions.require_sound(self._explicit(), repr(self))

    def _explicit(self) -> Any:
        """An `Explicit` schedule with `UserFormulas`, from the user's code as it is now."""
        name = type(self).__name__
        try:
            functions = {"signal": snapshot(self.gamma, name)}
            for method in filter(self._defines, ("sigma", "beta")):
                functions[method] = snapshot(getattr(self, method), name)
        except RecursionError:  # An inherited method was called, and it needs these snapshots.
            raise TypeError(
                f"{name} must define gamma(t) = -log α. Its methods may call each other and alpha, "
                "but nothing else that is derived from them. To give β alone, use FromBeta."
            ) from None
        kind = ByGamma if self.preserves_variance else ByGammaAndSigma
        return kind(as_scalar(self.t_max, "t_max"), functions, as_real(self.knots, "knots", float))

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Schedule, method)

    def _own_gamma(self, t: Numbers) -> Array:
        """A subclass's γ at checked times, without tracing its other methods."""
        with numpy_promotion():
            times = jnp.asarray(self.checked_times(t, "t", float_dtype(t)))
            gamma = jnp.vectorize(lambda time: jnp.reshape(self.gamma(time), ()))(times)
            return nan_unless(self._covers(times), gamma.astype(times.dtype))

    def __repr__(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # A subclass may also hold a network or a function, which would swamp a message.
        numbers = {name: value for name, value in fields.items() if eqx.is_array_like(value)}
        return format_call(type(self).__name__, **numbers)


class Explicit(Schedule):
    """A schedule that has its formulas, and no live code of a user's.

    A formula takes times that are checked and of one shape. A subclass gives the first four, and
    any other that it can compute more accurately.
    """

    preserves_variance: ClassVar[bool] = False
    # `compiled` asks a class for this method. The descriptor makes it absent here.
    as_of_now = DynamicClassAttribute()  # type: ignore[assignment]

    def _require_valid(self) -> None:
        """There is no user's code to check."""

    def _admissible(self) -> Bool[Any, ""]:
        """Whether the parameters make sense. Traced ones that do not give NaN."""
        return self.t_max > 0

    def _in_precision(self, dtype: Any) -> Self:
        """The same schedule with its parameters in `dtype`."""
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, self
        )

    def _beta(self, t: Array) -> Array:
        raise NotImplementedError

    def _gamma(self, t: Array) -> Array:
        raise NotImplementedError

    def _sigma(self, t: Array) -> Array:
        raise NotImplementedError

    def _diffusion_squared(self, t: Array) -> Array:
        raise NotImplementedError

    def _alpha(self, t: Array) -> Array:
        return jnp.exp(-self._gamma(t))

    def _variance(self, t: Array) -> Array:
        return self._sigma(t) ** 2

    def _log_snr(self, t: Array) -> Array:
        return -2 * (self._gamma(t) + jnp.log(self._sigma(t)))

    def _gamma_between(self, s: Array, t: Array) -> Array:
        start, end = self._gamma(jnp.stack([s, t]))
        # Once no signal is left, this is ∞ - ∞. It counts as 0 if s = t, and otherwise as ∞.
        estimate = jnp.where(jnp.isinf(start), jnp.where(s == t, 0, start), end - start)
        if self.preserves_variance:
            estimate = not_negative(estimate, _ROUNDING * (1 + end))
        rounding = self._gamma_rounding(t) + _OPERATIONS * epsilon(t) * jnp.abs(end)
        return with_lost_digits(estimate, rounding, lambda u: self._beta(u) / 2, s, t)

    def _gamma_rounding(self, t: Array) -> float:
        """The absolute error in γ, beside its relative one."""
        return 0.0

    def _variance_between(self, s: Array, t: Array) -> Array:
        def surviving_noise(u: Array) -> Array:
            return jnp.exp(2 * (self._gamma(u) - self._gamma(t))) * self._diffusion_squared(u)

        start, end = self._variance(jnp.stack([s, t]))
        surviving = jnp.exp(-2 * self._gamma_between(s, t)) * start
        estimate = not_negative(end - surviving, _ROUNDING * end)
        # A σ that is the root of a difference has an absolute error too.
        rounding = _OPERATIONS * epsilon(t) * (end + self._alpha_bar(t))
        return with_lost_digits(estimate, rounding, surviving_noise, s, t)

    def _velocity_weights(self, t: Array) -> tuple[Array, Array]:
        # Where β is infinite, α′ is the limit of ∞·0 from just before.
        t = jnp.where(jnp.isinf(self._beta(t)), t * (1 - _JUST_BEFORE * epsilon(t)), t)
        return -self._beta(t) * self._alpha(t) / 2, self._sigma_slope(t)

    def _sigma_slope(self, t: Array) -> Array:
        return user_functions.with_slope(self._sigma, t)[1]

    def _diffusion(self, t: Array) -> Array:
        return safe_sqrt(self._diffusion_squared(t))

    def _alpha_bar(self, t: Array) -> Array:
        return jnp.exp(-2 * self._gamma(t))

    def _integrating_factor(self, t: Array) -> Array:
        return jnp.exp(self._gamma(t))

    def _rates(self, t: Array) -> tuple[Array, Array]:
        return self._beta(t), self._diffusion_squared(t)

    def _map_to(self, t: Array) -> AffineMap:
        return AffineMap.of_decay(self._gamma(t), self._variance(t))._replace(factor=self._alpha(t))

    def _map_between(self, s: Array, t: Array) -> AffineMap:
        law = AffineMap.of_decay(self._gamma_between(s, t), self._variance_between(s, t))
        return law.each(lambda value: nan_unless(s <= t, value))


class VariancePreserving(Explicit):
    """The case g² = β, in which α² + σ² = 1. A schedule gives `_beta` and `_gamma`."""

    preserves_variance: ClassVar[bool] = True

    def _diffusion_squared(self, t: Array) -> Array:
        return self._beta(t)

    def _variance(self, t: Array) -> Array:
        # expm1 keeps a small variance accurate, where 1 - exp rounds to zero.
        return -jnp.expm1(-2 * self._gamma(t))

    def _sigma(self, t: Array) -> Array:
        return safe_sqrt(self._variance(t))

    def _variance_between(self, s: Array, t: Array) -> Array:
        return -jnp.expm1(-2 * self._gamma_between(s, t))

    def _velocity_weights(self, t: Array) -> tuple[Array, Array]:
        return -self._sigma(t), self._alpha(t)


class ByGamma(GammaFormulas, VariancePreserving):
    """What a user's γ, ᾱ or log-SNR becomes in compiled code."""


class ByGammaAndSigma(GammaSigmaFormulas, Explicit):
    """What a user's γ or α, with a σ, becomes in compiled code."""


def as_schedule(schedule: Any) -> Schedule:
    """Refuse anything but a schedule, such as its class or a bare function."""
    if not isinstance(schedule, Schedule):
        raise ValueError(
            f"Expected a Schedule, such as Linear(), FromBeta(fn) or Discrete(betas), but got "
            f"{schedule if isinstance(schedule, type) else type(schedule).__name__}."
        )
    _require_one(schedule)
    return schedule


def _require_one(schedule: Schedule) -> None:
    if shape := schedule._batch_shape:
        raise ValueError(
            f"This {type(schedule).__name__} is a batch of schedules, of shape {shape}. {UNBATCH}"
        )


def as_variance_preserving(schedule: Any, who: str) -> Schedule:
    """Refuse any other process."""
    if not as_schedule(schedule).preserves_variance:
        raise ValueError(
            f"{who} is defined for a variance-preserving schedule, such as Linear() or "
            f"Discrete(betas), and {schedule} is not one."
        )
    return schedule


def as_save_times(schedule: Schedule, ts: Numbers, dtype: Any, name: str = "ts") -> Any:
    """A sorted, non-empty vector of times in the schedule's range."""
    # Called through the class, since Equinox takes longer to bind this method than it takes to run.
    times = Schedule.checked_times(as_schedule(schedule), ts, name, dtype)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(
            f"{name} must be a non-empty list of times, such as [0.5, 1.0], not of shape "
            f"{times.shape}."
        )
    if is_traced(times):
        return times
    host = np.asarray(times)
    if (falls := host[1:] < host[:-1]).any():
        (index,) = first_index(falls)
        earlier, later = host[index : index + 2]
        raise ValueError(
            f"{name} must be sorted in increasing order: {earlier:g} precedes {later:g}."
        )
    return times


@compiled
def _evaluate(schedule: Explicit, formula: str, *times: Array) -> Any:
    """A formula in the precision of its times, and NaN where they or the parameters are bad."""
    dtype = times[0].dtype
    schedule, times = schedule._in_precision(dtype), tuple(jnp.broadcast_arrays(*times))
    valid = schedule._admissible()
    for t in times:
        valid = valid & schedule._covers(t)
    inside = (differentiated_as(t, jnp.minimum(t, schedule.t_max)) for t in times)
    values = getattr(schedule, formula)(*inside)
    return jax.tree.map(lambda value: nan_unless(valid, value.astype(dtype)), values)


@compiled
def _time_at(schedule: Schedule, target: Float[Array, "*n"]) -> Float[Array, "*n"]:
    t_max = jnp.full_like(target, schedule.t_max)
    t = bisect(lambda t: schedule.log_snr(t) <= target, t_max)
    t = jnp.where(jnp.isneginf(target), t_max, jnp.where(jnp.isposinf(target), 0, t))

    # The implicit function theorem gives the gradient that bisection lacks.
    slope = jax.lax.stop_gradient(-schedule.rates(t)[1] / schedule.variance(t))
    regular = (slope < 0) & jnp.isfinite(slope + target)
    found = schedule.log_snr(jnp.where(regular, t, t_max / 2))
    t = differentiated_as(jnp.where(regular, target - found, 0) / jnp.where(regular, slope, 1), t)

    highest, lowest = schedule.log_snr(jnp.stack([jnp.zeros_like(t), t_max]))
    slack = _ROUNDING * (1 + jnp.abs(jnp.nan_to_num(target, posinf=0, neginf=0)))
    return nan_unless((target <= highest + slack) & (target >= lowest - slack), t)
