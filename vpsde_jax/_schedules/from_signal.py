"""Schedules from the signal that is left at each time, with β by differentiation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.compiling import compiled
from .._core.inputs import first_index
from .._core.numerics import differentiated_as, epsilon, nan_unless
from .base import VariancePreserving
from .quadrature import graded_mesh, with_lost_digits
from .user_function import UserSchedule

ROUNDING = 1e-6  # A fall in γ or a negative β this small comes from fn's own arithmetic.
_QUICK_ROUNDING = 1e-5  # The same for a change in α, where fn may run in float32.
_DRIFT = 1e-4  # How far float32 may leave the integral of β from γ, relatively.
CHECKED_PANELS = 2**16

# At the very start a sound formula can give 0·∞, so it is read at eps^2.2. Even √t is within
# rounding of 0 there, and t² does not underflow.
_FIRST_TIME_POWER = 2.2
# Below eps^1.5 there, γ is only what the first instants have added.
_NO_DECAY_POWER = 1.5
# A slope is infinite if one rounding of t moves γ by this much. 1 - t gives 0.25 at its end.
_SINGULAR_CHANGE = 0.02
# Or if it is 1% larger at the first time than at 1,024 times that, which no finite slope can be.
_SINGULAR_RATIO, _LATER = 1.01, 1024

# The quick check closes in on the panel that β explains worst, until only a jump could be left.
_ZOOMS, _ZOOM_PANELS = 2, 32
_END = 2.0**-10  # The width of a panel in the middle of the mesh.

Curve = Callable[[Array], tuple[Array, Array]]  # γ and β.


class FromSignal(UserSchedule):
    """A schedule whose function gives γ, or something from which γ follows."""

    def _gamma_of(self, values: Array) -> Array:
        """γ from fn's values."""
        raise NotImplementedError

    def _beta(self, t: Array) -> Array:
        return self._in_range(self._gamma_and_beta(t)[1])

    def _gamma(self, t: Array) -> Array:
        if not (rounding := self._gamma_rounding(t)):
            return self._in_range(self._gamma_and_beta(t)[0])
        # A value near 1 has lost the digits of its distance from 1, but its derivative has not.
        zero = jnp.zeros_like(t)
        start, end = self._in_range(self._gamma_and_beta(jnp.stack([zero, t]))[0])
        return start + with_lost_digits(end - start, rounding, lambda u: self._beta(u) / 2, zero, t)

    def _in_range(self, value: Array) -> Array:
        if not self.preserves_variance:
            return value
        return nan_unless(value >= -ROUNDING, jnp.where(value < 0, 0, value))

    @compiled
    def _gamma_and_beta(self, t: Array) -> tuple[Array, Array]:
        def at(times: Array) -> tuple[Array, Array]:
            return jax.jvp(
                lambda time: self._gamma_of(self._values(time)), (times,), (jnp.ones_like(times),)
            )

        eps = epsilon(t)
        # At the very end a sound formula can give the log of -1e-8.
        first, last = eps**_FIRST_TIME_POWER * self.t_max, (1 - 2 * eps) * self.t_max
        inside = differentiated_as(t, jnp.clip(t, first, last).astype(t.dtype))
        gamma, slope = at(inside)
        early = (first * jnp.array([0, 1, _LATER])).astype(t.dtype)
        early_gammas, early_slopes = jax.lax.stop_gradient(at(early))

        singular = (jnp.abs(slope) * self.t_max * eps > _SINGULAR_CHANGE) | jnp.isposinf(gamma)
        gamma = jnp.where(singular & (t > inside), jnp.inf, gamma)
        steepening = abs(early_slopes[1]) > _SINGULAR_RATIO * abs(early_slopes[2]) + ROUNDING
        singular |= (t == 0) & steepening
        undecayed = (early_gammas[0] == 0) | (jnp.abs(early_gammas[1]) < eps**_NO_DECAY_POWER)
        return jnp.where((t == 0) & undecayed, 0, gamma), jnp.where(singular, jnp.inf, 2 * slope)

    def _passes_quick_check(self) -> Bool[Array, ""]:
        return is_continuous(self._gamma_and_beta, self.t_max, falling=True)

    def _check_values(self, name: str) -> None:
        times = graded_mesh(CHECKED_PANELS) * self.t_max
        gamma, beta = map(np.asarray, self._gamma_and_beta(times))
        faults = {
            "is NaN or leaves [0, 1]": ~(gamma >= -ROUNDING),
            "rises, which is a negative β,": (beta < -ROUNDING) | (changes(gamma) < -ROUNDING),
            "jumps, or has a missing or wrong derivative,": jumps(times, gamma, beta),
        }
        if fault := first_fault(faults, times):
            raise ValueError(
                f"The ᾱ of {name} {fault}. It must fall continuously within [0, 1]. For a table, "
                "use Discrete.from_alphas_cumprod."
            )


class FromAlphaBar(FromSignal, VariancePreserving):
    """The variance-preserving schedule with ᾱ = fn(t), whose β is found by differentiation.

    Args:
        fn: Maps one time to ᾱ with `jax.numpy`, and may be a pytree. If ᾱ(0) < 1, a path starts
            with a draw from the marginal at 0.
        t_max: The last time, a positive scalar.

    Raises:
        ValueError: If ᾱ rises, jumps or leaves [0, 1]. It names the time.
    """

    def _gamma_of(self, values: Array) -> Array:
        return -jnp.log(values[0]) / 2

    def _gamma_rounding(self, t: Array) -> float:
        return 2 * epsilon(t)


class FromLogSNR(FromSignal, VariancePreserving):
    """The variance-preserving schedule with log(ᾱ/(1 - ᾱ)) = fn(t).

    Args:
        fn: Maps one time to the log-SNR with `jax.numpy`, and may be a pytree. If it is finite at
            0, a path starts with a draw from the marginal there.
        t_max: The last time, a positive scalar.

    Raises:
        ValueError: If the log-SNR rises, jumps or is NaN. It names the time.
    """

    def _gamma_of(self, values: Array) -> Array:
        return jax.nn.softplus(-values[0]) / 2


def first_fault(faults: dict[str, np.ndarray], times: np.ndarray) -> str | None:
    """The first of the named faults that occurs, and the first time at which it does."""
    for fault, where in faults.items():
        if where.any():
            return f"{fault} at t = {times[first_index(where)]:.6g}"
    return None


def changes(values: np.ndarray) -> np.ndarray:
    """From each value to the next. That from ∞ to ∞ is NaN."""
    with np.errstate(invalid="ignore"):
        return np.append(np.diff(values), 0)


def jumps(times: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Where γ does not move as its slopes say, at once or little by little."""
    widths, after = changes(times), np.append(beta[1:], beta[-1])
    with np.errstate(invalid="ignore"):
        sudden = abs(changes(gamma)) > widths * np.maximum(abs(beta), abs(after)) + ROUNDING
        # The trapezoid rule is off by at most half the change in slope on each panel.
        errors, bounds = changes(gamma) - widths * (beta + after) / 4, widths * abs(after - beta)
        drift, allowed = np.cumsum(np.where(np.isfinite(errors), [errors, bounds], 0), axis=1)
        return np.isnan(beta) | sudden | (abs(drift) > allowed + _DRIFT * (1 + abs(gamma)))


def is_continuous(curve: Curve, t_max: Array, falling: bool) -> Bool[Array, ""]:
    """Whether e^-γ has no jump and, if it should be `falling`, does so from at most 1."""
    times = jnp.asarray(graded_mesh(), t_max.dtype) * t_max
    sound = jnp.array(True)
    for zoom in range(_ZOOMS + 1):
        gamma, beta = curve(times)
        # Unlike γ, α and its slope stay finite where the signal ends.
        alpha, widths = jnp.exp(-gamma), jnp.diff(times)
        falls, slopes = -jnp.diff(alpha), jnp.where(alpha > 0, alpha * beta / 2, 0)
        rounding = _QUICK_ROUNDING * jnp.maximum(alpha.max(), 1)
        if falling:
            sound &= jnp.all((gamma >= -ROUNDING) & (beta >= -ROUNDING)) & jnp.all(
                falls >= -rounding
            )
        unexplained = jnp.abs(falls - widths * (slopes[:-1] + slopes[1:]) / 2)
        # The ends may be singular, and the mesh is fine there already.
        inner = (times[:-1] > _END * t_max) & (times[1:] < (1 - _END) * t_max)
        worst = jnp.argmax(jnp.where(inner, unexplained, 0))
        if zoom < _ZOOMS:
            times = jnp.linspace(times[worst], times[worst + 1], _ZOOM_PANELS + 1)
    steepest = jnp.maximum(abs(slopes[worst]), abs(slopes[worst + 1]))
    return sound & (abs(falls[worst]) <= 2 * widths[worst] * steepest + rounding)
