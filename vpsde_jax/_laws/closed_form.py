"""The exact laws of the process."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_key, as_real, as_state, first_index, float_dtype, is_traced
from .._core.numerics import nan_unless, safe_sqrt
from .._noise.source import standard_normal
from .._schedules.base import Schedule, as_schedule


class Gaussian(eqx.Module):
    """Independent normals, elementwise. A variance of 0 is a point mass."""

    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    # Lets `jax.jit` take a bound method; hashing the arrays would fail.
    __hash__ = object.__hash__

    @property
    def std(self) -> Float[Array, "*shape"]:
        return safe_sqrt(self.variance)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Draws of shape `(*shape, *mean.shape)`."""
        return _sample(self, as_key(key), as_shape(shape))

    def log_prob(self, x: Numbers) -> Float[Array, "..."]:
        """The log density of each element."""
        return _log_prob(self, as_real(x, "x", float_dtype(self.mean)))

    def score(self, x: Numbers) -> Float[Array, "..."]:
        """The derivative of `log_prob` in x."""
        return _score(self, as_real(x, "x", float_dtype(self.mean)))


@compiled
def _log_prob(law: Gaussian, x: Array) -> Array:
    deviation, point = x - law.mean, law.variance == 0
    variance = jnp.where(point, 1, law.variance)
    density = -(deviation**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2
    return jnp.where(point, jnp.where(deviation == 0, jnp.inf, -jnp.inf), density)


@compiled
def _score(law: Gaussian, x: Array) -> Array:
    deviation = x - law.mean
    return -deviation / jnp.where((law.variance == 0) & (deviation == 0), 1, law.variance)


def as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    """A sample's leading shape, given as a count or a tuple."""
    return tuple(int(length) for length in np.atleast_1d(shape))


def marginal(schedule: Schedule, x0: Numbers, t: Numbers) -> Gaussian:
    """The law of x(t) given x₀: N(e^-γ x₀, 1 - e^-2γ)."""
    return _marginal(schedule, *_paired(schedule, {"x0": x0}, {"t": t}))


def transition(schedule: Schedule, x_s: Numbers, s: Numbers, t: Numbers) -> Gaussian:
    """The law of x(t) given x(s), for s ≤ t: N(e^-Δγ x_s, 1 - e^-2Δγ)."""
    x_s, s, t = _paired(schedule, {"x_s": x_s}, {"s": s, "t": t})
    _require_ordered(s, t)
    return _transition(schedule, x_s, s, t)


def bridge(schedule: Schedule, x0: Numbers, x_t: Numbers, s: Numbers, t: Numbers) -> Gaussian:
    """The law of x(s) given x₀ and x(t), for s ≤ t: DDPM's posterior."""
    x0, x_t, s, t = _paired(schedule, {"x0": x0, "x_t": x_t}, {"s": s, "t": t})
    _require_ordered(s, t)
    return _bridge(schedule, x0, x_t, s, t)


def autocovariance(schedule: Schedule, s: Numbers, t: Numbers) -> Float[Array, "..."]:
    """Cov(x(s), x(t)) in each coordinate, given x₀. The times broadcast, in either order."""
    dtype = float_dtype(s, t)
    check = as_schedule(schedule).checked_times
    return _autocovariance(schedule, check(s, "s", dtype), check(t, "t", dtype))


def curve(
    gain: Float[Array, " t"], variance: Float[Array, " t"], x0: Array, shift: Any = 0
) -> Gaussian:
    """N(gain·x₀ + shift, variance) at each of several times, shaped `(times, *x0.shape)`."""
    per_time = (-1, *[1] * x0.ndim)
    mean = gain.reshape(per_time) * x0[None] + jnp.reshape(shift, per_time)
    return _gaussian(mean, variance.reshape(per_time))


@compiled
def marginals(schedule: Schedule, x0: Float[Any, "..."], ts: Float[Any, " times"]) -> Gaussian:
    """The marginal at every time for every coordinate, from checked input."""
    return curve(schedule.alpha(ts), schedule.variance(ts), x0)


@compiled
def _marginal(schedule: Schedule, x0: Array, t: Array) -> Gaussian:
    return _gaussian(schedule.alpha(t) * x0, schedule.variance(t))


@compiled
def _transition(schedule: Schedule, x_s: Array, s: Array, t: Array) -> Gaussian:
    decay = nan_unless(s <= t, schedule.gamma_between(s, t))
    return _gaussian(jnp.exp(-decay) * x_s, -jnp.expm1(-2 * decay))


@compiled
def _bridge(schedule: Schedule, x0: Array, x_t: Array, s: Array, t: Array) -> Gaussian:
    before = _marginal(schedule, jnp.ones((), s.dtype), s)
    after = _transition(schedule, jnp.ones((), s.dtype), s, t)
    total = after.mean**2 * before.variance + after.variance
    # With no noise by time t, x(s) is x(t).
    noiseless = total == 0
    total = jnp.where(noiseless, 1, total)
    weight_of_x_t = jnp.where(noiseless, 1, after.mean * before.variance / total)
    mean = before.mean * after.variance / total * x0 + weight_of_x_t * x_t
    return _gaussian(mean, before.variance * after.variance / total)


@compiled
def _autocovariance(schedule: Schedule, s: Array, t: Array) -> Array:
    early, late = jnp.minimum(s, t), jnp.maximum(s, t)
    return jnp.exp(-schedule.gamma_between(early, late)) * schedule.variance(early)


@compiled
def _sample(law: Gaussian, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    noise = standard_normal(
        jax.random.key_data(key), shape + jnp.shape(law.mean), float_dtype(law.mean)
    )
    return law.mean + law.std * noise


def _gaussian(mean: Array, variance: Array) -> Gaussian:
    return Gaussian(mean, jnp.broadcast_to(variance, mean.shape))


def _paired(schedule: Schedule, states: dict[str, Any], times: dict[str, Any]) -> list[Any]:
    """The states, then the times with axes added to line them up with the states' leading ones."""
    dtype = float_dtype(*states.values(), *times.values())
    xs = [as_state(x, name, dtype) for name, x in states.items()]
    ts = [as_schedule(schedule).checked_times(t, name, dtype) for name, t in times.items()]
    shape = max(
        (x.shape for x in xs if x.ndim), default=max((t.shape for t in ts), key=len), key=len
    )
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
