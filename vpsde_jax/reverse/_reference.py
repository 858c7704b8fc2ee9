"""The true probability flow of a mixture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float
from scipy.integrate import DOP853

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import Numbers, as_state, on_host
from .._core.numerics import nan_unless
from .._laws.components import Components, denoised
from .._laws.mixture import Mixture
from .._schedules.base import Schedule

_TOLERANCE = 1e-10
_MAX_STEPS = 2**16
# For up to this many, SciPy's solver finishes long before diffrax's has compiled.
_FEW_NUMBERS = 10_000


@on_host
def exact_flow(
    schedule: Schedule, mixture: Mixture, x: Numbers, t_start: float, t_end: float
) -> Float[np.ndarray, "batch d"]:
    """Where the probability flow takes `x` if the data is `mixture`, as a reference for samplers.

    In one dimension this matches quantiles. In more, it solves the ODE to 1e-10. It cannot be
    traced.

    Args:
        schedule: The forward process. Its β may be infinite at either end.
        mixture: The data, in d dimensions.
        x: The states at `t_start`, of shape (batch, d).
        t_start: The time of `x`.
        t_end: The time to stop at, below or above `t_start`.

    Returns:
        The states at `t_end`, as a float64 NumPy array of shape (batch, d).
    """
    x = as_state(x, "x", np.float64)
    if x.shape[1:] != mixture.means.shape[1:]:
        raise ValueError(f"x must have shape (batch, {mixture.means.shape[1]}), not {x.shape}.")
    with jax.enable_x64(True):
        ends = np.array([t_start, t_end], np.float64)
        if x.shape[1] == 1:
            return np.asarray(_match_quantiles(*(mixture.noised(schedule, t) for t in ends), x))
        # Divided by √(α² + σ²), any process has the flow of a variance-preserving one.
        alpha, sigma = np.asarray(schedule.alpha(ends)), np.asarray(schedule.sigma(ends))
        start, end = np.hypot(alpha, sigma)
        angles = np.arctan2(sigma, alpha)
        data, z = mixture.components, np.asarray(x) / start
        if x.size <= _FEW_NUMBERS:
            return end * follow_in_scipy(partial(_velocity, data), z, angles, _TOLERANCE)
        return end * _finite(np.asarray(_follow_in_diffrax(data, z, angles)))


def _finite(moved: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    if not np.isfinite(moved).all():
        raise ValueError(
            "The exact flow cannot be followed from these states. Use a mixture with wider modes, "
            "or states that are nearer to them."
        )
    return moved


@compiled
def _match_quantiles(start: Mixture, end: Mixture, x: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
    def standardised(mixture: Mixture, x: Array) -> Float[Array, "n k"]:
        return (x - mixture.means[:, 0]) / jnp.sqrt(mixture.covariances[:, 0, 0])

    def log_odds(mixture: Mixture, x: Array) -> Float[Array, "n 1"]:
        # Unlike the distribution function, this keeps its digits in both tails.
        below, above = (
            jax.nn.logsumexp(
                log_ndtr(z, series_order=8) + jnp.log(mixture.weights), 1, keepdims=True
            )
            for z in (standardised(mixture, x), -standardised(mixture, x))
        )
        return below - above

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        short = log_odds(end, middle) < target
        return jnp.where(short, middle, low), jnp.where(short, high, middle)

    target = log_odds(start, x)
    # A mixture's quantile lies between those of its components.
    images = end.means[:, 0] + jnp.sqrt(end.covariances[:, 0, 0]) * standardised(start, x)
    bracket = (images.min(axis=1, keepdims=True), images.max(axis=1, keepdims=True))
    return jax.lax.fori_loop(0, 64, halve, bracket)[0]


def follow_in_scipy(
    velocity: Callable[[Any, Any], Any],
    x: Float[np.ndarray, "n d"],
    angles: Float[np.ndarray, "2"],
    tolerance: float,
) -> Float[np.ndarray, "n d"]:
    """The solution of dx/dθ = velocity(θ, x)."""

    def slope(angle: float, flat: np.ndarray) -> np.ndarray:
        return np.asarray(velocity(np.float64(angle), flat.reshape(x.shape))).ravel()

    # It bounds the root mean square error, behind which one coordinate's could hide.
    tolerance /= np.sqrt(x.size)
    solver = DOP853(slope, angles[0], x.ravel(), angles[1], rtol=tolerance, atol=tolerance)
    for _ in range(_MAX_STEPS):
        solver.step()
        if solver.status != "running":
            break
    return _finite(np.where(solver.status == "finished", solver.y.reshape(x.shape), np.nan))


@compiled
def _follow_in_diffrax(
    data: Components, x: Float[Array, "n d"], angles: Float[Array, "2"]
) -> Float[Array, "n d"]:
    import diffrax  # Slow to import, and verdicts on samplers do not need it.

    controller = diffrax.PIDController(_TOLERANCE, _TOLERANCE, norm=lambda error: abs(error).max())
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda angle, x, _: _velocity(data, jnp.asarray(angle), x)),
        diffrax.Dopri8(),
        t0=angles[0],
        t1=angles[1],
        dt0=None,
        y0=x,
        stepsize_controller=controller,
        max_steps=_MAX_STEPS,
        throw=False,
    )
    return nan_unless(diffrax.is_successful(solution.result), solution.ys[0])


@compiled
def _velocity(data: Components, angle: Float[Array, ""], x: Float[Array, "n d"]) -> Array:
    # With α = cos θ and σ = sin θ the flow is dx/dθ = v, which is smooth on every schedule.
    alpha, sigma = jnp.cos(angle), jnp.sin(angle)
    x0, score = denoised(data, AffineMap.of_growth(alpha - 1, variance=sigma**2), x)
    return -sigma * (alpha * score + x0)
