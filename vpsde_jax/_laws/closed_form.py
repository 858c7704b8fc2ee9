"""The exact laws of the process from a point, each of which is a `Gaussian`.

From s to t the process is the map x ↦ Ax + N(0, V), with A = α_t/α_s and V = σ_t² - A²σ_s².

    marginal         x(t) given x₀             N(α_t x₀, σ_t²)
    transition       x(t) given x(s)           N(A x_s, V)
    bridge           x(s) given x₀ and x(t)    The map reversed by Bayes' rule, from s's marginal
    autocovariance   Cov(x(s), x(t))           A σ_s²

Each function checks its input and lines up the shapes, and then calls a compiled one.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.formatting import format_call
from .._core.inputs import Numbers, as_key, as_real, as_state, first_index, float_dtype, is_traced
from .._core.numerics import nan_unless, safe_sqrt
from .._noise.source import standard_normal
from .._schedules.base import Schedule, as_schedule

_root = jax.jit(safe_sqrt)  # Or else each of its operations would be compiled apart.


class Gaussian(eqx.Module):
    """Independent normals, elementwise. It is a pytree.

    Attributes:
        mean: The means, of any shape.
        variance: The variances, shaped like `mean`. A variance of 0 is a point mass.
    """

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The root of `variance`. Where that is 0, its slope is taken to be 0."""
        return _root(self.variance)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Independent draws.

        Args:
            key: One JAX key.
            shape: The number of draws, or their leading axes.

        Returns:
            An array of shape `(*shape, *mean.shape)`.
        """
        return _sample(self, as_key(key), as_shape(shape))

    def log_prob(self, x: Numbers) -> Float[Array, "..."]:
        """The log density of each element.

        Args:
            x: Values that broadcast with `mean`.

        Returns:
            One log density for each element, not their sum. A point mass gives ±∞.
        """
        return _log_prob(self, as_real(x, "x", float_dtype(self.mean)))

    def score(self, x: Numbers) -> Float[Array, "..."]:
        """The derivative of `log_prob` in x.

        Args:
            x: Values that broadcast with `mean`.

        Returns:
            (mean - x)/variance, for each element.
        """
        return _score(self, as_real(x, "x", float_dtype(self.mean)))

    def __repr__(self) -> str:
        return format_call("Gaussian", mean=self.mean, variance=self.variance)


def _image(law: AffineMap, x: Array) -> Gaussian:
    """Where the map takes the point `x`."""
    mean = law.mean(x)
    return Gaussian(mean, jnp.broadcast_to(law.variance, mean.shape))


def images(laws: AffineMap, x: Array) -> Gaussian:
    """Where each of several maps takes `x`, shaped `(maps, *x.shape)`."""
    return _image(laws.each(lambda field: field.reshape(-1, *[1] * x.ndim)), x)


def as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    """A sample's leading shape, given as a count or a tuple."""
    return tuple(int(length) for length in np.atleast_1d(shape))


@compiled
def _sample(law: Gaussian, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    words, dtype = jax.random.key_data(key), float_dtype(law.mean)
    shape += jnp.broadcast_shapes(jnp.shape(law.mean), jnp.shape(law.variance))
    return law.mean + law.std * standard_normal(words, shape, dtype)


@compiled
def _log_prob(law: Gaussian, x: Array) -> Array:
    deviation, point = x - law.mean, law.variance == 0
    variance = jnp.where(point, 1, law.variance)
    density = -(deviation**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2
    return jnp.where(point, jnp.where(deviation == 0, jnp.inf, -jnp.inf), density)


@compiled
def _score(law: Gaussian, x: Array) -> Array:
    deviation = x - law.mean
    variance = jnp.where((law.variance == 0) & (deviation == 0), 1, law.variance)
    return nan_unless(variance >= 0, -deviation / variance)


def marginal(schedule: Schedule, x0: Numbers, t: Numbers) -> Gaussian:
    """The law of x(t) given x₀: N(αx₀, σ²).

    Args:
        schedule: Any process.
        x0: The start, of any shape.
        t: One time, or times whose axes are the leading axes of `x0`, as `(B,)` is to
            `(B, C, H, W)`. If `x0` is one number, they may have any shape.

    Returns:
        A `Gaussian` shaped like `x0`, or like `t` if `x0` is one number.
    """
    return _marginal(schedule, *_paired(schedule, {"x0": x0}, {"t": t}))


def transition(schedule: Schedule, x_s: Numbers, s: Numbers, t: Numbers) -> Gaussian:
    """The law of x(t) given x(s), for s ≤ t: N(A x_s, σ_t² - A²σ_s²), with A = α_t/α_s.

    Args:
        schedule: Any process.
        x_s: The state at `s`, of any shape.
        s: The earlier time, or times that pair with `x_s` as in `marginal`.
        t: The later time or times, likewise.

    Returns:
        A `Gaussian` shaped like `x_s`, or like the times if `x_s` is one number.
    """
    x_s, s, t = _paired(schedule, {"x_s": x_s}, {"s": s, "t": t})
    _require_ordered(s, t)
    return _transition(schedule, x_s, s, t)


def bridge(schedule: Schedule, x0: Numbers, x_t: Numbers, s: Numbers, t: Numbers) -> Gaussian:
    """The law of x(s) given x₀ and x(t), for s ≤ t: DDPM's posterior.

    Args:
        schedule: Any process.
        x0: The start, of any shape.
        x_t: The state at `t`. It is shaped like `x0`, unless either is one number.
        s: The earlier time, or times that pair with the states as in `marginal`.
        t: The later time or times, likewise.

    Returns:
        A `Gaussian` shaped like the states, or like the times if both states are single numbers.
    """
    x0, x_t, s, t = _paired(schedule, {"x0": x0, "x_t": x_t}, {"s": s, "t": t})
    _require_ordered(s, t)
    return _bridge(schedule, x0, x_t, s, t)


def autocovariance(schedule: Schedule, s: Numbers, t: Numbers) -> Float[Array, "..."]:
    """Cov(x(s), x(t)) in each coordinate, given x₀.

    Args:
        schedule: Any process.
        s: Times of any shape.
        t: Times that broadcast with `s`. Either may be the earlier.

    Returns:
        The covariances, in the shape to which `s` and `t` broadcast.
    """
    dtype = float_dtype(s, t)
    check = as_schedule(schedule).checked_times
    return _autocovariance(schedule, check(s, "s", dtype), check(t, "t", dtype))


@compiled
def marginals(schedule: Schedule, x0: Float[Any, "..."], ts: Float[Any, " times"]) -> Gaussian:
    """The marginal at every time for every coordinate, from checked input."""
    return images(schedule.map_to(ts), x0)


@compiled
def _marginal(schedule: Schedule, x0: Array, t: Array) -> Gaussian:
    return _image(schedule.map_to(t), x0)


@compiled
def _transition(schedule: Schedule, x_s: Array, s: Array, t: Array) -> Gaussian:
    return _image(schedule.map_between(s, t), x_s)


@compiled
def _bridge(schedule: Schedule, x0: Array, x_t: Array, s: Array, t: Array) -> Gaussian:
    prior = schedule.map_to(s)
    return _image(schedule.map_between(s, t).reversed(prior.mean(x0), prior.variance), x_t)


@compiled
def _autocovariance(schedule: Schedule, s: Array, t: Array) -> Array:
    early, late = jnp.minimum(s, t), jnp.maximum(s, t)
    return schedule.map_between(early, late).factor * schedule.variance(early)


def _paired(schedule: Schedule, states: dict[str, Any], times: dict[str, Any]) -> list[Any]:
    """The states, then the times with axes added to line them up with the states' leading ones."""
    dtype = float_dtype(*states.values(), *times.values())
    xs = [as_state(x, name, dtype) for name, x in states.items()]
    ts = [as_schedule(schedule).checked_times(t, name, dtype) for name, t in times.items()]
    # The result is shaped like the states or, if those are single numbers, like the times.
    shaped = [x for x in xs if x.ndim] or ts
    shape = max((array.shape for array in shaped), key=len)
    states_fit = all(x.shape in ((), shape) for x in xs)
    times_fit = all(
        t.ndim <= len(shape) and all(n in (1, m) for n, m in zip(t.shape, shape, strict=False))
        for t in ts
    )
    if not (states_fit and times_fit):
        shapes = (f"{n} {a.shape}" for n, a in zip([*states, *times], xs + ts, strict=True))
        raise ValueError(
            f"These shapes do not pair up: {', '.join(shapes)}. A time's axes must be the state's "
            "leading axes, as t (B,) is to x (B, C, H, W). For every time at every state, use vmap."
        )
    return xs + [_with_rank(t, len(shape)) for t in ts]


def _with_rank(t: Any, rank: int) -> Any:
    host_or_traced = t if is_traced(t) else np.asarray(t)
    return host_or_traced.reshape(t.shape + (1,) * (rank - t.ndim))


def _require_ordered(s: Any, t: Any) -> None:
    if not is_traced(s, t) and (s > t).any():
        early, late = (time[first_index(s > t)] for time in np.broadcast_arrays(s, t))
        raise ValueError(f"s = {early:g} is after t = {late:g}. Pass the earlier time first.")
