"""The exact laws of the process."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_state, first_index, float_dtype, is_traced
from .._schedules.base import Schedule, as_schedule
from .gaussian import Gaussian, image, images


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
    return image(schedule.map_to(t), x0)


@compiled
def _transition(schedule: Schedule, x_s: Array, s: Array, t: Array) -> Gaussian:
    return image(schedule.map_between(s, t), x_s)


@compiled
def _bridge(schedule: Schedule, x0: Array, x_t: Array, s: Array, t: Array) -> Gaussian:
    prior = schedule.map_to(s)
    return image(schedule.map_between(s, t).reversed(prior.mean(x0), prior.variance), x_t)


@compiled
def _autocovariance(schedule: Schedule, s: Array, t: Array) -> Array:
    early, late = jnp.minimum(s, t), jnp.maximum(s, t)
    return schedule.map_between(early, late).factor * schedule.variance(early)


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
