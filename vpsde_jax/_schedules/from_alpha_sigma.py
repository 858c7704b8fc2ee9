"""Any linear process, from its α(t) and σ(t)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from .._core.compiling import compiled
from .._core.numerics import differentiated_as, epsilon, nan_unless
from .from_signal import (
    CHECKED_PANELS,
    ROUNDING,
    FromSignal,
    changes,
    first_fault,
    is_continuous,
    jumps,
)
from .quadrature import graded_mesh
from .user_function import UserFunction

# Where σ′ is 0·∞, as for √(1 - α²) while α rounds to 1, it is read at the first of these shares of
# t_max that gives a number.
_EARLY = [2.0**power for power in range(-60, -9)]
# g is infinite at 0 if g² there is over twice what it is 32 times later.
_SINGULAR_RATIO, _LATER = 2, 32


class FromAlphaSigma(FromSignal):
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

    def __init__(self, alpha: UserFunction, sigma: UserFunction, t_max: ArrayLike = 1.0):
        self._hold((alpha, sigma), t_max)

    def _gamma_of(self, values: Array) -> Array:
        return -jnp.log(values[0])

    def _gamma_rounding(self, t: Array) -> float:
        return 2 * epsilon(t)

    def _sigma(self, t: Array) -> Array:
        return self._noise(t)[0]

    def _variance(self, t: Array) -> Array:
        # σ² has a slope at 0 even where σ, like √t, has none.
        sigma, _, slope = self._noise(t)
        slope = jax.lax.stop_gradient(jnp.where((sigma == 0) & jnp.isfinite(slope), slope, 0))
        return differentiated_as(sigma**2 + slope * t, sigma**2)

    def _sigma_slope(self, t: Array) -> Array:
        return self._noise(t)[1]

    def _diffusion_squared(self, t: Array) -> Array:
        sigma, _, variance_slope = self._noise(t)
        decay = self._beta(t) * sigma**2
        total = variance_slope + decay
        rounding = ROUNDING * (abs(variance_slope) + abs(decay))
        return nan_unless(total >= -rounding, jnp.where(total < 0, 0, total))

    @compiled
    def _noise(self, t: Array) -> tuple[Array, Array, Array]:
        """σ, σ′ and (σ²)′."""

        def at(times: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda u: self._values(u)[1], (times,), (jnp.ones_like(times),))

        early = (jnp.array(_EARLY) * self.t_max).astype(t.dtype)
        first = early[jnp.argmax(jnp.isfinite(at(early)[1]))]
        plain, plain_slope = jax.lax.stop_gradient(at(t))
        too_early = ~jnp.isfinite(plain_slope) & (t < first)
        sigma, slope = at(jnp.where(too_early, first, t))
        slope = jnp.where((sigma == 0) & ~jnp.isfinite(slope), 0, slope)

        nearest, later = 2 * jnp.prod(
            jnp.stack(at(first * jnp.array([1, _LATER], t.dtype))), axis=0
        )
        singular = too_early & (nearest > _SINGULAR_RATIO * later)
        variance_slope = jnp.where(singular, jnp.inf, 2 * sigma * slope)
        return jnp.where(too_early, plain, sigma), slope, variance_slope

    @compiled
    def _normalised(self, t: Array) -> tuple[Array, Array]:
        """γ and β of the variance-preserving process with the same log-SNR."""
        alpha_bar, variance = jnp.exp(-2 * self._gamma_and_beta(t)[0]), self._variance(t)
        gamma = jnp.log1p(variance / alpha_bar) / 2
        return nan_unless(self._sigma(t) >= 0, gamma), self._diffusion_squared(t) / (
            alpha_bar + variance
        )

    def _passes_quick_check(self) -> Bool[Array, ""]:
        signal = is_continuous(self._gamma_and_beta, self.t_max, falling=False)
        return signal & is_continuous(self._normalised, self.t_max, falling=True)

    def _check_values(self, name: str) -> None:
        times = graded_mesh(CHECKED_PANELS) * self.t_max
        gamma, beta = map(np.asarray, self._gamma_and_beta(times))
        sigma = np.asarray(self._noise(times)[0])
        level, rate = map(np.asarray, self._normalised(times))
        # There the log-SNR is 0/0, whatever its limit.
        vanishing = np.isposinf(gamma) & (abs(sigma) <= ROUNDING) & np.isnan(rate)
        if fault := first_fault({"α and σ both vanish": vanishing}, times):
            raise ValueError(f"In {name}, {fault}, which leaves no state. Pass an earlier t_max.")
        faults = {
            "α is NaN, negative or infinite": ~(gamma > -np.inf),
            "σ is NaN, negative or infinite": ~((sigma >= 0) & np.isfinite(sigma)),
            "α jumps, or has a missing or wrong derivative,": jumps(times, gamma, beta),
            "log-SNR rises": np.isnan(rate) | (changes(level) < -ROUNDING),
            "σ has a wrong derivative or jumps": jumps(times, level, rate),
        }
        if fault := first_fault(faults, times):
            raise ValueError(
                f"In {name}, the {fault}. α and σ must be continuous, and α/σ must never rise: "
                "time 0 is the data."
            )
