"""The base of all schedules."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_finite, as_real, first_index, float_dtype, is_traced
from .._core.numerics import differentiated_as, epsilon, nan_unless
from .quadrature import sharpened

# A time this far past t_max, relatively, is taken for t_max with a rounding error.
_OVERSHOOT = 4 * float(np.finfo(np.float32).eps)


def elementwise(method: Callable[..., Array]) -> Callable[..., Float[Array, "..."]]:
    """Make a formula public: check its times, and compile it in their precision."""
    signature = inspect.signature(method)

    @compiled
    def kernel(schedule: "Schedule", *times: Array) -> Array:
        dtype = times[0].dtype
        schedule = schedule.in_precision(dtype)
        times = tuple(jnp.broadcast_arrays(*times))
        valid = schedule.admissible()
        for t in times:
            valid = valid & (t >= 0) & (t <= schedule.t_max * (1 + _OVERSHOOT))
        inside = (differentiated_as(t, jnp.minimum(t, schedule.t_max)) for t in times)
        return nan_unless(valid, method(schedule, *inside).astype(dtype))

    @functools.wraps(method)
    def public(self: "Schedule", *args: Numbers, **kwargs: Numbers) -> Float[Array, "..."]:
        times = signature.bind(self, *args, **kwargs).args[1:]
        return kernel(self, *(self.checked_times(t, "t", float_dtype(*times)) for t in times))

    return public


class Schedule(eqx.Module):
    """A rate β(t) ≥ 0 on [0, t_max]. A subclass gives `t_max`, `beta` and `gamma`.

    β may jump, and may be infinite at `t_max`. γ(0) may be positive.
    """

    t_max: eqx.AbstractVar[Any]
    smooth: ClassVar[bool] = False  # Whether β is known to have no jump.

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    @abc.abstractmethod
    def beta(self, t: Any) -> Float[Array, "..."]:
        """The rate β(t)."""

    @abc.abstractmethod
    def gamma(self, t: Any) -> Float[Array, "..."]:
        """γ(t) = γ(0) + ½∫₀ᵗβ."""

    @property
    def knots(self) -> Float[Any, " knots"]:
        """The times at which β may jump or bend."""
        return np.empty(0)

    def admissible(self) -> Bool[Any, ""]:
        """Whether the parameters make sense. Traced ones that do not give NaN."""
        return True

    def in_precision(self, dtype: Any) -> Self:
        """The same schedule with its parameters in `dtype`."""
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, self
        )

    @elementwise
    def alpha(self, t: Array) -> Array:
        """α(t) = e^-γ, the factor on x₀."""
        return jnp.exp(-self.gamma(t))

    @elementwise
    def alpha_bar(self, t: Array) -> Array:
        """ᾱ(t) = α², DDPM's cumulative product."""
        return jnp.exp(-2 * self.gamma(t))

    @elementwise
    def variance(self, t: Array) -> Array:
        """σ²(t) = 1 - ᾱ."""
        return -jnp.expm1(-2 * self.gamma(t))

    @elementwise
    def log_snr(self, t: Array) -> Array:
        """log(ᾱ / (1 - ᾱ))."""
        return -2 * self.gamma(t) - jnp.log(self.variance(t))

    @elementwise
    def integrating_factor(self, t: Array) -> Array:
        """e^γ."""
        return jnp.exp(self.gamma(t))

    @elementwise
    def gamma_between(self, s: Array, t: Array) -> Array:
        """γ(t) - γ(s) for s ≤ t, accurate even when they are close."""
        start, end = self.gamma(jnp.stack([s, t]))
        # ∞ - ∞, once no signal is left: nothing more is lost only if no time passes.
        difference = jnp.where(jnp.isinf(start), jnp.where(s == t, 0, start), end - start)
        rising = difference >= -1e-5 * (1 + end)
        estimate = nan_unless(rising, jnp.where(difference < 0, 0, difference))
        return sharpened(self.beta, s, t, estimate, 8 * epsilon(t) * end)

    def time_at(self, log_snr: Numbers) -> Float[Array, "..."]:
        """The earliest time at which the log-SNR has fallen to `log_snr`."""
        target = as_real(log_snr, "log_snr", float_dtype(log_snr))
        t = _time_at(self, target)
        if not is_traced(t) and np.isnan(t).any():
            lowest, highest = self.log_snr([self.t_max, 0.0])
            raise ValueError(
                f"{self} never has a log-SNR of {target[first_index(np.isnan(t))]:g}. "
                f"Choose one from {lowest:g} to {highest:g}."
            )
        return t

    def checked_times(self, t: Numbers, name: str, dtype: Any) -> Float[Any, "..."]:
        """`t` as an array, refusing a concrete time outside [0, t_max]."""
        times = as_finite(t, name, dtype)
        if is_traced(times):
            return times
        host = np.asarray(times)
        t_max = np.inf if is_traced(self.t_max) else float(self.t_max)
        outside = (host < 0) | (host > t_max * (1 + _OVERSHOOT))
        if outside.any():
            raise ValueError(
                f"{name} = {host[first_index(outside)]:.7g} is outside {type(self).__name__}'s "
                f"range of times, [0, {t_max:g}]. For a timestep k of N, pass t = (k + 1)/N."
            )
        return times

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = (f"{name}={value}" for name, value in values if isinstance(value, float))
        return f"{type(self).__name__}({', '.join(shown)})"


def as_schedule(schedule: Any) -> Schedule:
    """Refuse anything but a schedule, such as its class or a bare function."""
    if not isinstance(schedule, Schedule):
        raise ValueError(
            f"Expected a Schedule, such as Linear(), FromBeta(fn) or Discrete(betas), but got "
            f"{schedule if isinstance(schedule, type) else type(schedule).__name__}."
        )
    return schedule


def as_save_times(schedule: Schedule, ts: Numbers, dtype: Any) -> Float[Any, " times"]:
    """A sorted, non-empty vector of times in the schedule's range."""
    times = as_schedule(schedule).checked_times(ts, "ts", dtype)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(
            f"ts must be a non-empty list of times, such as [0.5, 1.0], not of shape {times.shape}."
        )
    if not is_traced(times) and (falls := np.diff(np.asarray(times)) < 0).any():
        (index,) = first_index(falls)
        earlier, later = np.asarray(times)[index : index + 2]
        raise ValueError(f"ts must be sorted in increasing order: {earlier:g} precedes {later:g}.")
    return times


@compiled
def _time_at(schedule: Schedule, log_snr: Float[Array, "*n"]) -> Float[Array, "*n"]:
    target = jax.nn.softplus(-log_snr) / 2
    t_max = jnp.full_like(target, schedule.t_max)
    integer = np.dtype(f"i{target.dtype.itemsize}")

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        reached = schedule.gamma(lax.bitcast_convert_type(middle, target.dtype)) >= target
        return jnp.where(reached, low, middle + 1), jnp.where(reached, middle, high)

    # Bisecting the bits of a float finds tiny times to full relative precision.
    last = lax.bitcast_convert_type(t_max, integer)
    _, bits = lax.fori_loop(0, 8 * integer.itemsize, halve, (jnp.zeros_like(last), last))
    t = jnp.where(jnp.isinf(target), t_max, lax.bitcast_convert_type(bits, target.dtype))

    # The implicit function theorem gives the gradient that bisection lacks.
    first, found, final = schedule.gamma(jnp.stack([jnp.zeros_like(t), t, t_max]))
    slope = lax.stop_gradient(schedule.beta(t)) / 2
    smooth = (slope > 0) & jnp.isfinite(slope + target)
    t = differentiated_as(jnp.where(smooth, target - found, 0) / jnp.where(smooth, slope, 1), t)
    return nan_unless((target >= first * (1 - 1e-5)) & (target <= final * (1 + 1e-5)), t)
