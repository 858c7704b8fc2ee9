"""A schedule's formulas from a user's functions, and the check that those make a schedule.

A user gives one of three things, and calculus gives the rest:

    β           γ = ½∫β, by quadrature
    γ           β = 2γ′, by automatic differentiation. An ᾱ or a log-SNR is converted to γ first
    γ and σ     β = 2γ′, and g² = (σ²)′ + βσ²

Quadrature can miss a spike and a derivative misses a jump, so either could give laws that disagree.
So each class has `_faults`, which looks for such things on a mesh of times. It runs in float64 on a
fine mesh when a schedule is made. The function's parameters may be traced or may change later, so
it runs again on a coarse mesh for every call.

These classes are the formulas alone. `base.py` and `processes.py` make schedules of them.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.compiling import compiled, numpy_promotion
from .._core.inputs import float_dtype
from .._core.numerics import differentiated_as, epsilon, nan_unless
from .._core.snapshot import Snapshot
from .quadrature import PANELS, gauss, graded_mesh, integrate, lobatto, with_lost_digits

UserFunction = Callable[[Float[Array, ""]], Any]
# Whether a fault occurs, and the numbers for its message, of which the first is the time.
Fault = tuple[Bool[Array, ""], list[Array]]

UNBATCH = (
    "Use a batch under jax.vmap, as in jax.vmap(lambda schedule: ...)(batch), or take one "
    "schedule with jax.tree.map(lambda leaf: leaf[0], batch)."
)

# Limits on work.
_TIMES_AT_ONCE = 2**15  # It bounds the memory when the function is a network.
_NODES = 8  # Of the Gauss rule on each panel.
# The fine mesh cuts each panel into this many. With an even number, a jump in the middle of a panel
# would be integrated exactly by both rules, and go unnoticed.
_FINER = 127

# Allowances for rounding. A user's function may work in float32 whatever the caller's precision.
_ROUNDING = 1e-6  # In γ or β.
_ALPHA_ROUNDING = 1e-5  # In α, when the times are in float32 too.
_SLOPE_ROUNDING = 1e-4  # Relative, in a derivative or its integral.
_ACCURACY = 1e-8  # The documented share of γ(t_max) by which quadrature may be off.


def snapshot(function: UserFunction, owner: str) -> Snapshot:
    """The function as it is now, in JAX's current precision. `owner` is named in an error."""

    @numpy_promotion()  # It is also called in a precision that its author did not choose.
    def value(t: Array) -> Array:
        result = jnp.asarray(function(t))
        if result.size != 1:
            raise ValueError(
                f"{owner}'s function must return one number, but returned shape {result.shape}. "
                f"Are its parameters a batch? {UNBATCH}"
            )
        return result.reshape(()).astype(t.dtype)

    try:
        return Snapshot.of(value, jax.ShapeDtypeStruct((), float_dtype()))
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"{owner} cannot trace its function. Write it with jax.numpy, not math or NumPy, and "
            "with jnp.where in place of if."
        ) from error


class UserFormulas(eqx.Module):
    """Snapshots of a user's functions, under the names "beta", "signal" and "sigma"."""

    t_max: Float[Array, ""]
    functions: dict[str, Snapshot]
    _knots: Float[Any, " knots"]

    @property
    def knots(self) -> Float[Any, " knots"]:
        return self._knots

    def _faults(self, fine: bool) -> dict[str, Fault]:
        """Each possible fault under its message, in the order in which to report them."""
        raise NotImplementedError

    @compiled
    def _values(self, name: str, t: Float[Array, "*n"]) -> Float[Array, "*n"]:
        if t.size <= _TIMES_AT_ONCE:
            values = jax.vmap(self.functions[name])(t.ravel())
        else:
            values = jax.lax.map(self.functions[name], t.ravel(), batch_size=_TIMES_AT_ONCE)
        return values.reshape(t.shape).astype(t.dtype)


@compiled
def is_sound(schedule: UserFormulas) -> Bool[Array, ""]:
    """Whether the coarse mesh shows no fault. It can be traced."""
    faults = _faults_of(jax.lax.stop_gradient(schedule), False)
    return ~jnp.stack([occurs for occurs, _ in faults.values()]).any()


def require_sound(schedule: UserFormulas, name: str) -> None:
    """Raise for the first fault that the fine mesh shows."""
    for message, (occurs, numbers) in _faults_of(schedule, True).items():
        if occurs:
            raise ValueError(message.format(*map(float, numbers), name=name))


@compiled
def _faults_of(schedule: Any, fine: bool) -> OrderedDict[str, Fault]:
    # jit would sort a plain dict.
    return OrderedDict(schedule._in_precision(float_dtype())._faults(fine))


def _first(where: Bool[Array, " n"], *columns: Float[Array, " n"]) -> Fault:
    """A fault that occurs `where`, with each column's value at the first such place."""
    return where.any(), [column[where.argmax()] for column in columns]


class BetaFormulas(UserFormulas):
    """From β. γ sums a Gauss rule over the whole panels before t, and the part of one more."""

    def _beta(self, t: Array) -> Array:
        beta = self._values("beta", t)
        return nan_unless(beta >= 0, beta)

    def _gamma(self, t: Array) -> Array:
        edges = self._edges(t.dtype)
        panels = integrate(self._beta, edges[:-1], edges[1:], gauss(_NODES))
        totals = jnp.cumulative_sum(panels, include_initial=True)
        panel = jnp.clip(jnp.searchsorted(edges, t, side="right") - 1, 0, len(panels) - 1)
        return (totals[panel] + integrate(self._beta, edges[panel], t, gauss(_NODES))) / 2

    def _edges(self, dtype: Any) -> Float[Array, " edges"]:
        edges = jnp.asarray(graded_mesh(), dtype) * jax.lax.stop_gradient(self.t_max)
        return jnp.sort(jnp.concatenate([edges, self._knots])) if self._knots.size else edges

    def _faults(self, fine: bool) -> dict[str, Fault]:
        # Gauss's rule is compared with Lobatto's, which reaches the ends of a panel, where a jump
        # could hide. It stops just short of them, since a jump at an edge is harmless.
        edges = self._edges(self.t_max.dtype)
        starts, ends, widths = edges[:-1], edges[1:], jnp.diff(edges)
        # A knot may be a float32 rounding away from the jump that it names.
        eps = jnp.where(jnp.isin(edges, self._knots), float(np.finfo("f4").eps), epsilon(edges))
        low = starts + jnp.minimum(2 * eps[:-1] * starts, widths / 2)
        high = ends - jnp.minimum(2 * eps[1:] * ends, widths / 2)
        cuts = jnp.linspace(starts, ends, (_FINER if fine else 1) + 1)
        pieces = integrate(
            lambda t: self._beta(jnp.clip(t, low, high)), cuts[:-1], cuts[1:], lobatto(_NODES + 1)
        )
        panels = integrate(self._beta, starts, ends, gauss(_NODES))
        errors = abs(panels - pieces.sum(axis=0))
        # The sum of the panels is good to a few dozen roundings at best.
        accurate = errors.sum() <= max(_ACCURACY, 30 * epsilon(edges)) * panels.sum()

        times = cuts.T.ravel()
        betas = self._values("beta", times)
        return {
            _BAD_BETA: _first(~((betas >= 0) & jnp.isfinite(betas)), times, betas),
            _ROUGH_BETA: (~accurate, [starts[errors.argmax()]]),
        }


_BAD_BETA = (
    "β({0:.6g}) = {1:g}, and β cannot be negative, NaN or infinite. For a β that is infinite at an "
    "end, shorten t_max or use FromAlphaBar."
)
_ROUGH_BETA = (
    "The β of {name} cannot be integrated accurately near t = {0:.4g}: it has a jump, a spike or a "
    "singular end there, or fn rounds to float32. Pass the times of jumps as knots=[...], or give "
    "the integral with FromAlphaBar."
)

# At the very start a sound formula can give 0·∞, so it is read at eps^2.2. Even √t is within
# rounding of 0 there, and t² does not underflow.
_FIRST_TIME_POWER = 2.2
# If γ is below eps^1.5 at that first time, then γ(0) is 0.
_NO_DECAY_POWER = 1.5
# A slope is infinite if one rounding of t moves γ by this much. α = 1 - t gives 0.5 at its end.
_SINGULAR_CHANGE = 0.02
# Or if it is 1% larger at the first time than at 1,024 times that, which no finite slope can be.
_SINGULAR_RATIO, _LATER = 1.01, 1024


class _SignalFormulas(UserFormulas):
    """γ and β from a function that says how much signal is left."""

    # From the function's value to γ. None if the function is γ itself.
    to_gamma: Callable[[Array], Array] | None = eqx.field(static=True, default=None)
    # Whether that value starts near 1, as α does, and so has lost the digits of a small γ.
    near_one: bool = eqx.field(static=True, default=False)

    def _beta(self, t: Array) -> Array:
        return self._in_range(self._gamma_and_beta(t)[1])

    def _gamma(self, t: Array) -> Array:
        if not self.near_one:
            return self._in_range(self._gamma_and_beta(t)[0])
        # The derivative still has those digits, so its integral restores them.
        zero, rounding = jnp.zeros_like(t), self._gamma_rounding(t)
        start, end = self._in_range(self._gamma_and_beta(jnp.stack([zero, t]))[0])
        return start + with_lost_digits(end - start, rounding, lambda u: self._beta(u) / 2, zero, t)

    def _gamma_rounding(self, t: Array) -> float:
        return 2 * epsilon(t) if self.near_one else 0.0

    def _in_range(self, value: Array) -> Array:
        """γ or β. Either may be negative, unless the variance is preserved."""
        return value

    @compiled
    def _gamma_and_beta(self, t: Array) -> tuple[Array, Array]:
        """γ and β, with their limits at the two ends, where the function may be singular."""

        def plain_gamma(times: Array) -> Array:
            values = self._values("signal", times)
            return self.to_gamma(values) if self.to_gamma else values

        eps = epsilon(t)
        # At the very end a sound formula can give the log of -1e-8.
        first, last = eps**_FIRST_TIME_POWER * self.t_max, (1 - 2 * eps) * self.t_max
        inside = differentiated_as(t, jnp.clip(t, first, last).astype(t.dtype))
        gamma, slope = with_slope(plain_gamma, inside)
        early = (first * jnp.array([0, 1, _LATER])).astype(t.dtype)
        early_gammas, early_slopes = jax.lax.stop_gradient(with_slope(plain_gamma, early))

        singular = (jnp.abs(slope) * self.t_max * eps > _SINGULAR_CHANGE) | jnp.isposinf(gamma)
        gamma = jnp.where(singular & (t > inside), jnp.inf, gamma)
        steepening = abs(early_slopes[1]) > _SINGULAR_RATIO * abs(early_slopes[2]) + _ROUNDING
        singular |= (t == 0) & steepening
        undecayed = (early_gammas[0] == 0) | (jnp.abs(early_gammas[1]) < eps**_NO_DECAY_POWER)
        return jnp.where((t == 0) & undecayed, 0, gamma), jnp.where(singular, jnp.inf, 2 * slope)

    def _mesh(self, fine: bool) -> Float[Array, " n"]:
        panels = PANELS * (_FINER if fine else 1)
        return jnp.asarray(graded_mesh(panels), self.t_max.dtype) * self.t_max

    def _beta_faults(self) -> dict[str, Fault]:
        """A subclass may define β as well as γ, and then the two must agree."""
        if "beta" not in self.functions:
            return {}
        # An irrational offset avoids every round number, at which β might jump.
        times = (jnp.arange(PANELS, dtype=self.t_max.dtype) + 0.5**0.5) / PANELS * self.t_max
        given, derived = self._values("beta", times), self._gamma_and_beta(times)[1]
        # One panel from a singular end, rounding the time costs a relative error of PANELS·eps.
        tolerance = max(_SLOPE_ROUNDING, 30 * PANELS * epsilon(times))
        wrong = jnp.isfinite(derived) & ~jnp.isclose(given, derived, tolerance, tolerance)
        return {
            "The beta of {name} is {1:g} at t = {0:g}, where twice the slope of its gamma is "
            "{2:g}. Correct gamma, or delete beta.": _first(wrong, times, given, derived)
        }


class GammaFormulas(_SignalFormulas):
    """From γ, for a schedule that preserves the variance."""

    def _in_range(self, value: Array) -> Array:
        return not_negative(value, _ROUNDING)

    def _faults(self, fine: bool) -> dict[str, Fault]:
        times = self._mesh(fine)
        gamma, beta = self._gamma_and_beta(times)
        faults = {
            "is NaN or leaves [0, 1]": ~(gamma >= -_ROUNDING),
            "rises, which is a negative β,": (beta < -_ROUNDING) | _falls(gamma, fine),
            "jumps, or has a missing or wrong derivative,": _jumps(
                self._gamma_and_beta, times, fine
            ),
        }
        message = (
            "The ᾱ of {name} %s at t = {0:.6g}. It must fall continuously within [0, 1]. For a "
            "table, use Discrete.from_alphas_cumprod."
        )
        found = {message % fault: _first(where, times) for fault, where in faults.items()}
        return found | self._beta_faults()


# Where σ′ is 0·∞, as for √(1 - α²) while α rounds to 1, it is read at the first of these shares of
# t_max that gives a number.
_EARLY = [2.0**power for power in range(-60, -9)]
# g is infinite at 0 if g² there is over twice what it is 32 times later.
_SINGULAR_NOISE_RATIO, _NOISE_LATER = 2, 32


class GammaSigmaFormulas(_SignalFormulas):
    """From γ and σ, for any linear process."""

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
        return not_negative(variance_slope + decay, _ROUNDING * (abs(variance_slope) + abs(decay)))

    @compiled
    def _noise(self, t: Array) -> tuple[Array, Array, Array]:
        """σ, σ′ and (σ²)′."""

        def at(times: Array) -> tuple[Array, Array]:
            return with_slope(lambda u: self._values("sigma", u), times)

        early = (jnp.array(_EARLY) * self.t_max).astype(t.dtype)
        first = early[jnp.argmax(jnp.isfinite(at(early)[1]))]
        plain, plain_slope = jax.lax.stop_gradient(at(t))
        too_early = ~jnp.isfinite(plain_slope) & (t < first)
        sigma, slope = at(jnp.where(too_early, first, t))
        slope = jnp.where((sigma == 0) & ~jnp.isfinite(slope), 0, slope)

        nearest, later = jnp.multiply(*at(first * jnp.array([1, _NOISE_LATER], t.dtype)))
        singular = too_early & (nearest > _SINGULAR_NOISE_RATIO * later)
        variance_slope = jnp.where(singular, jnp.inf, 2 * sigma * slope)
        return jnp.where(too_early, plain, sigma), slope, variance_slope

    @compiled
    def _normalised(self, t: Array) -> tuple[Array, Array]:
        """γ and β of the variance-preserving process with the same log-SNR."""
        alpha_bar, variance = jnp.exp(-2 * self._gamma_and_beta(t)[0]), self._variance(t)
        beta = self._diffusion_squared(t) / (alpha_bar + variance)
        return jnp.log1p(variance / alpha_bar) / 2, beta

    def _faults(self, fine: bool) -> dict[str, Fault]:
        times = self._mesh(fine)
        gamma, sigma = self._gamma_and_beta(times)[0], self._sigma(times)
        normal_gamma, normal_beta = self._normalised(times)
        # There the log-SNR is 0/0, whatever its limit.
        vanishing = jnp.isposinf(gamma) & (abs(sigma) <= _ROUNDING) & jnp.isnan(normal_beta)
        faults = {
            "α is NaN, negative or infinite": ~(gamma > -jnp.inf),
            "σ is NaN, negative or infinite": ~((sigma >= 0) & jnp.isfinite(sigma)),
            "α jumps, or has a missing or wrong derivative,": _jumps(
                self._gamma_and_beta, times, fine
            ),
            "log-SNR rises": jnp.isnan(normal_beta) | _falls(normal_gamma, fine),
            "σ has a wrong derivative or jumps": _jumps(self._normalised, times, fine),
        }
        message = (
            "In {name}, the %s at t = {0:.6g}. α and σ must be continuous, and α/σ must never "
            "rise: time 0 is the data."
        )
        found = {message % fault: _first(where, times) for fault, where in faults.items()}
        return {_VANISHING: _first(vanishing, times)} | found | self._beta_faults()


_VANISHING = (
    "In {name}, α and σ both vanish at t = {0:.6g}, which leaves no state. Pass an earlier t_max."
)


def _falls(gamma: Float[Array, " n"], fine: bool) -> Bool[Array, " n"]:
    """Whether γ falls, by more than rounding, on the panel that starts at each time."""
    return _changes(gamma) < -(_ROUNDING if fine else _float32_rounding(gamma))


def _jumps(
    gamma_and_beta: Callable[[Array], tuple[Array, Array]], times: Float[Array, " n"], fine: bool
) -> Bool[Array, " n"]:
    """Whether γ moves otherwise than β says, on the panel that starts at each time."""
    gamma, beta = gamma_and_beta(times)
    widths = _changes(times)

    # A small jump shows only on a short panel, so cut up the panel that β explains worst. That is
    # chosen by α, which stays finite, and away from the ends, which may be singular.
    alpha = jnp.exp(-gamma)
    slope = jnp.where(alpha > 0, -alpha * beta / 2, 0)
    unexplained = abs(_changes(alpha) - widths * (slope + _next(slope)) / 2)
    margin = times[-1] / PANELS
    inner = (times > margin) & (_next(times) < times[-1] - margin)
    worst = jnp.argmax(jnp.where(inner, unexplained, 0))
    close = jnp.linspace(times[worst], times[worst + 1], PANELS + 1)
    close_gamma, close_beta = gamma_and_beta(close)
    jump = _outruns(close, close_gamma, close_beta, _float32_rounding(close_gamma)).any()
    found = jnp.isnan(beta) | (jump & (times == times[worst]))
    if not fine:
        return found  # A steep but smooth stretch may lie within any of these panels.

    # A wrong derivative shows little by little. The trapezoid rule for its integral is off by less
    # than the change in β times the width, on each panel.
    errors = _changes(gamma) - widths * (beta + _next(beta)) / 4
    both = jnp.stack([errors, widths * abs(_changes(beta))])
    drift, bound = jnp.where(jnp.isfinite(errors), both, 0).cumsum(axis=1)
    drifts = abs(drift) > bound + _SLOPE_ROUNDING * (1 + abs(gamma))
    return found | drifts | _outruns(times, gamma, beta, _ROUNDING)


def _outruns(times: Array, gamma: Array, beta: Array, rounding: Array | float) -> Array:
    """Whether γ moves over twice as far on a panel as the steeper of its end slopes would go."""
    steepest = jnp.maximum(abs(beta), abs(_next(beta)))
    return abs(_changes(gamma)) > _changes(times) * steepest + rounding


def _float32_rounding(gamma: Array) -> Array:
    """The error in γ = -log α from that in α, which is absolute below α = 1 and relative above."""
    return _ALPHA_ROUNDING * jnp.exp(jnp.maximum(gamma, 0))


def _next(values: Float[Array, " n"]) -> Float[Array, " n"]:
    """The value after each. The last is repeated."""
    return jnp.append(values[1:], values[-1])


def _changes(values: Float[Array, " n"]) -> Float[Array, " n"]:
    return _next(values) - values


def with_slope(function: Callable[[Array], Array], t: Array) -> tuple[Array, Array]:
    """An elementwise function, and its derivative."""
    return jax.jvp(function, (t,), (jnp.ones_like(t),))


def not_negative(x: Array, rounding: Array | float) -> Array:
    """0 in place of a rounding error below it, and NaN for anything lower."""
    return nan_unless(x >= -rounding, jnp.where(x < 0, 0, x))
