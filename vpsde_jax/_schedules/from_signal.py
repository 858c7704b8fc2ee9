"""Schedules from the signal that is left at each time, with β by differentiation."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.compiling import compiled
from .._core.inputs import first_index
from .._core.numerics import differentiated_as, epsilon, nan_unless
from .base import elementwise
from .quadrature import graded_mesh, sharpened
from .user_function import UserSchedule

_ROUNDING = 1e-6  # A fall in γ or a negative β this small comes from fn's own arithmetic.
_QUICK_ROUNDING = 1e-5  # The same for a change in α, where fn may run in float32.
# The quick check closes in on the panel that β explains worst, until only a jump could be left.
_ZOOMS, _ZOOM_PANELS = 2, 32
_END = 2.0**-10  # The width of a panel in the middle of the mesh.


class _FromSignal(UserSchedule):
    @abc.abstractmethod
    def _gamma_of(self, value: Array) -> Array:
        """γ from fn's value."""

    @elementwise
    def beta(self, t: Array) -> Array:
        _, beta = self._gamma_and_beta(t)
        return nan_unless(beta >= -_ROUNDING, jnp.where(beta < 0, 0, beta))

    @elementwise
    def gamma(self, t: Array) -> Array:
        gamma, _ = self._gamma_and_beta(t)
        return nan_unless(gamma >= -_ROUNDING, jnp.where(gamma < 0, 0, gamma))

    @compiled
    def _gamma_and_beta(self, t: Array) -> tuple[Array, Array]:
        def at(times: Array) -> tuple[Array, Array]:
            return jax.jvp(
                lambda time: self._gamma_of(self._evaluate(time)), (times,), (jnp.ones_like(times),)
            )

        # At the very ends a sound formula can give 0·∞ or the log of -1e-8, so stay just inside.
        eps = epsilon(t)
        first, last = eps**2.2 * self.t_max, (1 - 2 * eps) * self.t_max
        inside = differentiated_as(t, jnp.clip(t, first, last))
        gamma, slope = at(inside)
        early_gammas, early_slopes = jax.lax.stop_gradient(
            at(first * jnp.array([0, 1, 1024], t.dtype))
        )
        # A slope is infinite if one rounding of t changes γ noticeably, or if it grows toward 0.
        singular = (jnp.abs(slope) * self.t_max * eps > 0.02) | jnp.isposinf(gamma)
        gamma = jnp.where(singular & (t > inside), jnp.inf, gamma)
        singular |= (t == 0) & (early_slopes[1] > 1.01 * early_slopes[2] + _ROUNDING)
        noiseless = (early_gammas[0] == 0) | (jnp.abs(early_gammas[1]) < eps**1.5)
        return jnp.where((t == 0) & noiseless, 0, gamma), jnp.where(singular, jnp.inf, 2 * slope)

    def _passes_quick_check(self) -> Bool[Array, ""]:
        times = jnp.asarray(graded_mesh(), self.t_max.dtype) * self.t_max
        sound = jnp.array(True)
        for zoom in range(_ZOOMS + 1):
            gamma, beta = self._gamma_and_beta(times)
            alpha, widths = jnp.exp(-gamma), jnp.diff(times)
            # Unlike γ, α and its slope stay finite where the signal ends.
            falls, slopes = -jnp.diff(alpha), jnp.where(alpha > 0, alpha * beta / 2, 0)
            sound &= jnp.all((gamma >= -_ROUNDING) & (beta >= -_ROUNDING))
            sound &= jnp.all(falls >= -_QUICK_ROUNDING)
            unexplained = jnp.abs(falls - widths * (slopes[:-1] + slopes[1:]) / 2)
            # The ends may be singular, and the mesh is fine there already.
            inner = (times[:-1] > _END * self.t_max) & (times[1:] < (1 - _END) * self.t_max)
            worst = jnp.argmax(jnp.where(inner, unexplained, 0))
            if zoom < _ZOOMS:
                times = jnp.linspace(times[worst], times[worst + 1], _ZOOM_PANELS + 1)
        steepest = jnp.maximum(slopes[worst], slopes[worst + 1])
        return sound & (falls[worst] <= 2 * widths[worst] * steepest + _QUICK_ROUNDING)

    def _check_values(self, name: str) -> None:
        times = graded_mesh(2**16) * self.t_max
        gamma, beta = map(np.asarray, self._gamma_and_beta(times))
        with np.errstate(invalid="ignore"):
            rises = np.append(np.diff(gamma), 0)
            smooth_rises = np.append(np.diff(times) * np.maximum(beta[:-1], beta[1:]), 0)
        faults = {
            "is NaN or leaves [0, 1]": ~(gamma >= -_ROUNDING),
            "rises, which is a negative β,": (beta < -_ROUNDING) | (rises < -_ROUNDING),
            "jumps or has no derivative": np.isnan(beta) | (rises > smooth_rises + _ROUNDING),
        }
        for fault, where in faults.items():
            if where.any():
                raise ValueError(
                    f"The ᾱ of {name} {fault} at t = {times[first_index(where)]:.6g}. It must fall "
                    "continuously within [0, 1]. For a table, use Discrete.from_alphas_cumprod."
                )


class FromAlphaBar(_FromSignal):
    """ᾱ = fn(t). If ᾱ(0) < 1, a path starts with a draw from the marginal at 0."""

    def _gamma_of(self, value: Array) -> Array:
        return -jnp.log(value) / 2

    @elementwise
    def gamma(self, t: Array) -> Array:
        # An ᾱ near 1 has lost the digits of 1 - ᾱ, but its derivative has not.
        zero = jnp.zeros_like(t)
        start, end = super().gamma(jnp.stack([zero, t]))
        return start + sharpened(self.beta, zero, t, end - start, jnp.full_like(t, 2 * epsilon(t)))

    @elementwise
    def gamma_between(self, s: Array, t: Array) -> Array:
        estimate = super().gamma_between(s, t)
        return sharpened(self.beta, s, t, estimate, jnp.full_like(t, 4 * epsilon(t)))


class FromLogSNR(_FromSignal):
    """log(ᾱ/(1 - ᾱ)) = fn(t). If fn(0) is finite, a path starts with a draw from the marginal."""

    def _gamma_of(self, value: Array) -> Array:
        return jax.nn.softplus(-value) / 2
