"""The true probability flow of a mixture.

Divided by r = √(α² + σ²), every process has α = cos θ and σ = sin θ. Its flow is then
dz/dθ = -sin θ (cos θ·score + E[x₀ | z]), which is smooth whatever the schedule. SciPy solves that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.integrate import DOP853

from .._core.affine import AffineMap
from .._core.compiling import compiled
from .._core.inputs import Numbers, as_state, on_host
from .._laws.components import Components, denoised
from .._laws.mixture import Mixture
from .._schedules.base import Schedule

_TOLERANCE = 1e-10
_LEAST_TOLERANCE = 100 * np.finfo(float).eps  # SciPy accepts none below this.
_MAX_STEPS = 2**16
_LOST = (
    "The exact flow cannot be followed from these states. Use a mixture with wider modes, or "
    "states that are nearer to them."
)


@on_host
def exact_flow(
    schedule: Schedule, mixture: Mixture, x: Numbers, t_start: float, t_end: float
) -> Float[np.ndarray, "batch d"]:
    """Where the probability flow takes `x` if the data is `mixture`, as a reference for samplers.

    It solves the ODE to a tolerance of 1e-10, and cannot be traced.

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
        alpha, sigma = np.asarray(schedule.alpha(ends)), np.asarray(Schedule.sigma(schedule, ends))
        radii, angles = np.hypot(alpha, sigma), np.arctan2(sigma, alpha)
        velocity = partial(_velocity, mixture.components)
        return radii[1] * follow_in_scipy(velocity, np.asarray(x) / radii[0], angles, _TOLERANCE)


def follow_in_scipy(
    velocity: Callable[[Any, Any], Any],
    x: Float[np.ndarray, "n d"],
    angles: Float[np.ndarray, "2"],
    tolerance: float,
) -> Float[np.ndarray, "n d"]:
    """The solution of dx/dθ = velocity(θ, x)."""

    def slope(angle: float, flat: np.ndarray) -> np.ndarray:
        # If the first slope is NaN then so is SciPy's step, which it would shrink for ever.
        if np.isnan(angle):
            raise ValueError(_LOST)
        return np.asarray(velocity(np.float64(angle), flat.reshape(x.shape))).ravel()

    # SciPy bounds the root mean square error, behind which one coordinate's could hide.
    tolerance = max(tolerance / np.sqrt(x.size), _LEAST_TOLERANCE)
    solver = DOP853(slope, angles[0], x.ravel(), angles[1], rtol=tolerance, atol=tolerance)
    for _ in range(_MAX_STEPS):
        solver.step()
        if solver.status != "running":
            break
    if solver.status != "finished" or not np.isfinite(solver.y).all():
        raise ValueError(_LOST)
    return solver.y.reshape(x.shape)


@compiled
def _velocity(data: Components, angle: Float[Array, ""], x: Float[Array, "n d"]) -> Array:
    alpha, sigma = jnp.cos(angle), jnp.sin(angle)
    _, x0, _, noise = denoised(data, AffineMap.of_growth(alpha - 1, variance=sigma**2), x)
    return alpha * noise - sigma * x0
