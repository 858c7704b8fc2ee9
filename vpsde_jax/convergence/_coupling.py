"""A solver's steps and the true solution's, as tables on the same Brownian motion.

On a step of length h, with u = (s - t₀)/h and f(s) = e^(γ(s) - γ(t₁)) g(s), the true noise is
∫f dw = pW + qH + rZ. Here p and q project f onto 1 and ½ - u, r is what is left, and Z is an
independent normal. Call these functions in float64.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._schedules.base import Schedule
from .._schedules.quadrature import gauss, graded_mesh, integrate
from .._stepping.scheme import unsteppable_error
from .._stepping.solvers import Stepper
from .._stepping.table import Steps, is_affine, not_affine_error, read_steps

_CHUNK = 4096  # Every step count is computed in pieces of this size, so all share one compilation.
_NODES = 5  # Of the Gauss rule on each panel.
# Limits on the work of halving panels around jumps in β. 60 halvings reach float64's rounding.
_REFINEMENTS, _SPLIT_AT_ONCE = 60, 512
# A panel is halved while its quadrature error is over the first, and refused over the second.
_WANTED_ERROR, _LARGEST_ERROR = 1e-12, 1e-8


def coupled_steps(
    schedule: Schedule, stepper: Stepper, grid: Float[np.ndarray, " nodes"]
) -> tuple[Steps, Steps]:
    """The solver's steps and the true ones, with noise on W, H and Z. Step 0 is the start."""
    start = jax.device_get(schedule.map_to(0.0))

    def after_start(rows: Float[np.ndarray, "rows steps"]) -> Steps:
        table = np.zeros((5, len(grid)))  # The growth, the offset and three streams of noise.
        table[[0, 2], 0] = start.growth, np.sqrt(start.variance)
        table[: len(rows), 1:] = rows
        return Steps(table[0], table[1], table[2:])

    affine, *rows = _in_chunks(_checked_steps, (schedule, stepper), grid[:-1], grid[1:])
    if not np.isfinite(rows).all():
        raise unsteppable_error(schedule, grid, stepper)
    if not affine.all():
        raise not_affine_error(stepper)
    scheme = after_start(np.array(rows))
    # Exact() stands for the true solution itself.
    return scheme, scheme if stepper.is_exact else after_start(_true_steps(schedule, grid))


def unrolled(steps: Steps, x0: float) -> tuple[float, Float[np.ndarray, "3 rows"]]:
    """The final state's mean, and its factor on every normal."""
    # Where the platform has it, extended precision keeps a million factors at rounding.
    factors = 1 + np.asarray(steps.growth, np.longdouble)
    survival = np.append(np.cumprod(factors[::-1])[::-1], 1).astype(np.float64)
    mean = survival[0] * x0 + np.dot(steps.offset, survival[1:])
    return mean, np.asarray(steps.noise) * survival[1:]


def _true_steps(
    schedule: Schedule, grid: Float[np.ndarray, " nodes"]
) -> Float[np.ndarray, "5 steps"]:
    """The rows of the true solution's table, by quadrature on panels that subdivide the steps."""
    edges = np.union1d(grid, _smooth_panels(schedule, grid[-1]))
    step = np.searchsorted(grid, edges[:-1], side="right") - 1
    first_panels = np.searchsorted(edges, grid[:-1])
    nodes, weights = (rule[:, None] for rule in gauss(_NODES))
    widths, h = np.diff(edges), np.diff(grid)

    def integral(values: Float[np.ndarray, "nodes panels"]) -> Float[np.ndarray, " steps"]:
        return np.add.reduceat(widths * np.sum(weights * values, axis=0), first_panels)

    f = _in_chunks(_integrand, (schedule,), edges[:-1], widths, grid[step + 1])
    tilt = 0.5 - (edges[:-1] - grid[step] + nodes * widths) / h[step]
    p, q = integral(f) / h, 12 * integral(f * tilt) / h
    # Found by subtraction, r² would be negative on half the steps.
    r_squared = integral((f - p[step] - q[step] * tilt) ** 2)
    growth = np.expm1(-_in_chunks(Schedule.gamma_between, (schedule,), grid[:-1], grid[1:]))
    return np.stack(
        [growth, np.zeros_like(h), p * np.sqrt(h), q * np.sqrt(h / 12), np.sqrt(r_squared)]
    )


def _smooth_panels(schedule: Schedule, t: float) -> Float[np.ndarray, " edges"]:
    """Panels on which β is smooth: split at the knots, then halved around any other jump."""
    knots = np.asarray(schedule.knots)
    edges = np.union1d(graded_mesh() * t, knots[knots < t])
    for _ in range(_REFINEMENTS):
        errors = _in_chunks(_quadrature_error, (schedule,), edges[:-1], edges[1:])
        worst = np.argsort(errors)[-_SPLIT_AT_ONCE:]
        worst = worst[errors[worst] > _WANTED_ERROR]
        if not worst.size:
            break
        edges = np.union1d(edges, (edges[worst] + edges[worst + 1]) / 2)
    if errors.max() > _LARGEST_ERROR:
        raise ValueError(
            f"β is too rough near t = {edges[errors.argmax()]:.4g} for exact errors: it jumps too "
            "often, or is computed in float32. For a table, use Discrete."
        )
    return edges


@compiled
def _quadrature_error(schedule: Schedule, starts: Array, ends: Array) -> Array:
    """The rule's error on each panel: that of the decay, plus the relative one of the variance."""

    def surviving_noise(s: Array) -> Array:
        return _noise_scale(schedule, s, ends) ** 2

    rule, law = gauss(_NODES), schedule.map_between(starts, ends)
    decay = integrate(schedule.beta, starts, ends, rule) / 2 - schedule.gamma_between(starts, ends)
    if schedule.preserves_variance:
        return jnp.abs(decay)
    noise = integrate(surviving_noise, starts, ends, rule) - law.variance
    return jnp.abs(decay) + jnp.abs(noise) / (1 + schedule.variance(ends))


@compiled
def _checked_steps(schedule: Schedule, stepper: Stepper, starts: Array, ends: Array) -> Array:
    """Whether the steps are affine, then the rows of their table."""
    steps = read_steps(schedule, stepper, starts, ends)
    affine = jnp.full_like(starts, is_affine(schedule, stepper, starts, ends, steps))
    return jnp.vstack([affine, *steps])


@compiled
def _integrand(schedule: Schedule, starts: Array, widths: Array, step_ends: Array) -> Array:
    s = starts + gauss(_NODES)[0][:, None] * widths
    return _noise_scale(schedule, s, step_ends)


def _noise_scale(schedule: Schedule, s: Array, end: Array) -> Array:
    """f(s): how much of the noise that is added at s is left at `end`."""
    return jnp.exp(-schedule.gamma_between(s, end)) * schedule.diffusion(s)


def _in_chunks(
    function: Callable[..., Array], shared: tuple[Any, ...], *columns: np.ndarray
) -> np.ndarray:
    """`function(*shared, *columns)`, in pieces of one size. `shared[0]` is the schedule."""
    length = len(columns[0])
    # Each call sums a table again, so a long table takes long pieces.
    size = max(_CHUNK, len(shared[0].knots) // 4)
    chunks = (np.pad(c, (0, -length % size), "edge").reshape(-1, size) for c in columns)
    results = [function(*shared, *chunk) for chunk in zip(*chunks, strict=True)]
    return np.concatenate(results, axis=-1)[..., :length]
