"""The flow and the reverse SDE for a caller who names no scheme. Neither reads β.

Write α = r cos θ and σ = r sin θ. For z = x/r, the flow of every process is then

    dz/dθ = -tan θ (z + r·score).

A β that jumps, vanishes or is infinite does no harm to that, and no step is too long for the
schedule. Only the data can ask for short steps, so a controller chooses them. The score still takes
a time, which `Angles` finds for each θ.

The reverse SDE takes ancestral steps, which need only the forward map between two times.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.meshes import varying_like
from .._core.numerics import bisect, differentiated_as, epsilon, safe_sqrt
from .._core.workarounds import time_direction, with_invariant_inputs
from .._schedules.base import Schedule
from .._stepping.loops import run_adaptively, run_steps
from .._stepping.solvers import Normals

Score = Callable[[Float[Array, "*shape"], Float[Array, ""]], Float[Array, "*shape"]]
# Each state's error in a step, from the solver's estimate, the step's two states and its angles.
ErrorMeasure = Callable[[Any, Any, Any, tuple[Array, Array]], Float[Array, " batch"]]
# Compiled code cannot raise. It returns each message that it might raise, most specific first, with
# the states to which that applies. jit would sort the keys of a plain dict.
Refusals = OrderedDict[str, Bool[Array, "#batch"]]

# What a default call promises, in σ for a state and in nats for a log-density.
ACCURACY = 0.01
_STEP_TOLERANCE = 3e-4  # In σ. The usual 30 steps then stay within `ACCURACY`.
# Steps shrink with the distance of θ from 0 or π/2 until that is about this small, which limits
# their number. Data from this size to its inverse then gets steps in proportion.
FINEST_SCALE = 1e-4
# The limits on a step, over that distance. The longest keeps derivatives right at states that do
# not move, whose error is 0. The shortest keeps a run well within `_MAX_STEPS`.
_LONGEST_STEP, _SHORTEST_STEP = 1 / 2, 1 / 128
_MAX_STEPS = 4096
_MESH_SIZE = 512  # Interpolating between so many times misses σ/α by less than its rounding.
_LEAST_DATA_SIZE = 5.0  # Data may be larger than the few states that were given.
SAMPLE_STEPS = 1000
_STEP_MULTIPLE = 25  # Steps are added up to a multiple of this. It is part of a key's paths.

CUT_SHORT = (
    "On {schedule}, α drops to 0 or σ leaps from one time to the next, and x[{state}] has detail "
    "there that no score can follow. Scale the data to a size of about 1, let α/σ fall below 0.02 "
    "before any β of 1, or use float64."
)
_TOO_FAST = (
    "On the way from x[{state}], the score changes too fast for the flow to be followed to 1%. "
    "Check that it is continuous in x and t, or pass steps."
)


def polar(schedule: Schedule, t: Float[Array, "*n"]) -> tuple[Float[Array, "*n"], Array]:
    """r and θ."""
    alpha = schedule.alpha(t)
    # Unlike σ, the variance has a slope where it is 0.
    return jnp.sqrt(alpha**2 + schedule.variance(t)), jnp.arctan2(schedule.sigma(t), alpha)


def mean_square(x: Float[Array, "batch *shape"]) -> Float[Array, " batch"]:
    return jnp.mean(x.reshape(len(x), -1) ** 2, axis=1)


class Angles(NamedTuple):
    """A mesh of times and their angles, to find the time of any angle.

    It covers the part of a run in which floats resolve both the signal and the noise.
    """

    schedule: Schedule
    times: Float[Array, " nodes"]
    angles: Float[Array, " nodes"]
    log_levels: Float[Array, " nodes"]  # log σ/α, which is nearer than θ to a line in t.

    @classmethod
    def between(cls, schedule: Schedule, ends: Float[Array, "2"]) -> "Angles":
        fixed, (early, late) = lax.stop_gradient((schedule, (ends.min(), ends.max())))
        # Beyond these, rounding hides the noise behind the signal, or the signal in the score.
        resolved = -2 * np.log([ACCURACY / epsilon(ends), 8 * epsilon(ends)])
        most, least = fixed.log_snr(jnp.stack([early, late])).clip(*resolved)
        wanted = jnp.linspace(most, least, _MESH_SIZE, dtype=ends.dtype)
        times = bisect(lambda t: fixed.log_snr(t) <= wanted, jnp.full_like(wanted, late))
        # α may fall to 0 from one representable time to the next.
        times = jnp.where(fixed.alpha(times) > 0, times, jnp.nextafter(times, 0)).clip(early)
        if len(fixed.knots):
            knots = jnp.asarray(fixed.knots, ends.dtype).clip(times[0], times[-1])
            times = jnp.sort(jnp.append(times, knots))
        return cls(schedule, times, polar(fixed, times)[1], -fixed.log_snr(times) / 2)

    def time_at(self, angle: Float[Array, ""]) -> Float[Array, ""]:
        """The time at which θ is `angle`, or the nearest on the mesh."""
        fixed, wanted = lax.stop_gradient((self.schedule, jnp.log(jnp.abs(jnp.tan(angle)))))
        guess = jnp.interp(wanted, self.log_levels, self.times)
        # Aiming off by as much as the guess missed removes most of the error of interpolating.
        t = jnp.interp(2 * wanted + fixed.log_snr(guess) / 2, self.log_levels, self.times)
        # The implicit function theorem gives the derivatives, in the schedule too.
        slope = jax.jvp(lambda t: polar(fixed, t)[1], (t,), (jnp.ones_like(t),))[1]
        miss = angle - polar(self.schedule, t)[1]
        return differentiated_as(miss / jnp.where(slope > 0, slope, jnp.inf), t)

    def velocity(self, score: Score, angle: Float[Array, ""]) -> Callable[[Array], Array]:
        """dz/dθ as a function of one z. Off the mesh, the nearest score stands in."""
        t = self.time_at(angle)
        alpha, sigma = self.schedule.alpha(t), self.schedule.sigma(t)
        radius = jnp.hypot(alpha, sigma)
        below = angle < self.angles[0]
        level = jnp.where(below, jnp.tan(jnp.where(below, angle, 0)), sigma / alpha)
        return lambda z: -level * (z + radius * score(radius * z, t).astype(z.dtype))

    def cut_short(
        self, score: Score, top: Float[Array, ""], data: Float[Array, "batch *shape"]
    ) -> Bool[Array, " batch"]:
        """For each z of `data`, whether the flow needs the score at angles that no time reaches.

        There are two such gaps: between the mesh and `top`, the run's largest angle, and where θ
        leaps from one float of time to the next. One slope has to bridge a gap. Its error goes as
        the square of the gap's width times the signal, or times the score.
        """
        schedule, score, data = lax.stop_gradient((self.schedule, score, data))
        signal = (top - self.angles[-1]) ** 2 * jnp.maximum(mean_square(data), _LEAST_DATA_SIZE**2)
        leaps = self.angles - polar(schedule, jnp.nextafter(self.times, 0))[1]
        leap, t = leaps.max(), self.times[leaps.argmax()]

        def has_detail() -> Array:
            radius = polar(schedule, t)[0]
            scores = jax.vmap(score, (0, None))(radius * data, t)
            return leap**2 * mean_square(radius * scores) > 5 * ACCURACY

        cut = signal > ACCURACY
        # Most schedules have no leap, and then the score is not called.
        return lax.cond(
            leap > FINEST_SCALE, lambda: cut | has_detail(), lambda: varying_like(cut, score)
        )


@with_invariant_inputs
def default_flow(
    schedule: Schedule, score: Score, x: Array, start: Float[Array, ""], ts: Float[Array, " saves"]
) -> tuple[Float[Array, "saves batch *shape"], Refusals]:
    """Error-controlled steps in the angle."""
    times = jnp.append(start, ts)
    mesh = Angles.between(schedule, times[jnp.array([0, -1])])
    radii, angles = polar(schedule, times)
    # Rounding may have put the angles out of order.
    in_order = jnp.where(ts[-1] > start, lax.cummax(angles), lax.cummin(angles))
    angles = differentiated_as(angles, in_order)

    def slope(angle: Array, z: Array) -> Array:
        return jax.vmap(mesh.velocity(score, angle))(z)

    def after_instant(z: Array, radius: Array, elapsed: Array) -> Array:
        """z, with the derivative of the flow in t. `elapsed` is g²·dt, whose value is 0."""
        pull = z + radius * jax.vmap(score, (0, None))(radius * z, mesh.times[0]).astype(z.dtype)
        return differentiated_as(z - elapsed * lax.stop_gradient(pull / (2 * radius**2)), z)

    # The solver gives no derivative in t at σ = 0, where θ has an infinite slope, nor in a run of
    # no length, where it takes no step.
    singular = (angles == 0) | (angles[0] == angles[-1])
    rates = jnp.where(singular, lax.stop_gradient(schedule.rates(times)[1]), 0)
    instants = rates * (times - lax.stop_gradient(times))
    z = after_instant(x / radii[0], radii[0], -instants[0])
    controller = AngleSteps(error_in_sigmas, _STEP_TOLERANCE)
    saved, unresolved = solve_in_angle(slope, z, angles[0], angles[1:], controller)
    states = jax.vmap(lambda z, r, dt: r * after_instant(z, r, dt))(saved, radii[1:], instants[1:])
    data = jnp.where(ts[-1] > start, z, saved[-1])
    cut_short = mesh.cut_short(score, angles.max(), data)
    return states, OrderedDict({CUT_SHORT: cut_short, _TOO_FAST: unresolved})


def solve_in_angle(
    slope: Callable[[Array, Any], Any],
    state: Any,
    start: Float[Array, ""],
    saves: Float[Array, " saves"],
    controller: "AngleSteps",
) -> tuple[Any, Bool[Array, " batch"]]:
    """The states at the angles `saves`, and those of the batch for which steps were too long."""
    sign = time_direction(start, saves[-1])

    def signed_slope(time: Any, state: Any, _: Any) -> Any:
        return jax.tree.map(lambda leaf: sign * leaf, slope(sign * time, state))

    limit = _MAX_STEPS if controller.nodes is None else len(controller.nodes)
    problem = (state, (sign * start, sign * saves[-1]), sign * saves, limit)
    term = diffrax.ODETerm(signed_slope)
    states, reached, excess = run_adaptively(term, diffrax.Tsit5(), controller, *problem)
    return states, (excess > ACCURACY) | ~reached


def error_in_sigmas(error: Array, before: Array, after: Array, span: tuple[Array, Array]) -> Array:
    """A step's error beyond rounding, in σ. That suits any data: noise leaves no finer detail."""
    beyond_rounding = jnp.maximum(jnp.abs(error) - 4 * epsilon(after) * jnp.abs(after), 0)
    return jnp.sqrt(mean_square(beyond_rounding)) / (jnp.sin(jnp.maximum(*span)) + FINEST_SCALE)


class AngleSteps(eqx.Module):
    """A controller whose steps in θ hold the worst state of the batch to the tolerance.

    Some steps are kept whatever their error: the shortest that are allowed, and all steps to given
    `nodes`. The controller's own state adds up each state's errors that were over the tolerance.
    """

    measure: ErrorMeasure = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    nodes: Float[Array, " nodes"] | None = None  # Rising, with the last beyond the end of the run.

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, *_: Any, **__: Any) -> Any:
        z = jax.tree.leaves(y0)[0]
        return self._step_end(t0, jnp.inf), jnp.zeros(len(z), z.dtype)

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1_candidate: Any, args: Any, y_error: Any, *rest: Any
    ) -> Any:
        order, excess = rest
        # Backwards, the solver's time is -θ.
        step = lax.stop_gradient((y_error, y0, y1_candidate, (jnp.abs(t0), jnp.abs(t1))))
        errors, length = self.measure(*step), lax.stop_gradient(t1 - t0)
        # A state that is no longer finite must not hold up the others.
        worst = jnp.where(jnp.isfinite(errors), errors, 0).max() / self.tolerance
        shortest = length < 1.5 * _SHORTEST_STEP * _room(t0)  # With a margin for rounding.
        keep = (worst <= 1) | shortest | (self.nodes is not None)
        excess += jnp.where(keep & (errors > self.tolerance), errors, 0)

        # The textbook rule: aim a little below the tolerance, and change by at most a factor of 5.
        start = jnp.where(keep, t1, t0)
        end = self._step_end(start, length * jnp.clip(0.8 * worst ** (-1 / order), 0.2, 5))
        return keep, start, end, False, excess, diffrax.RESULTS.successful

    def _step_end(self, start: Float[Array, ""], length: Any) -> Float[Array, ""]:
        if self.nodes is not None:
            return self.nodes[jnp.searchsorted(self.nodes, start, side="right")]
        length = jnp.clip(length, _SHORTEST_STEP * _room(start), _LONGEST_STEP * _room(start))
        return lax.stop_gradient(start + length)


def _room(angle: Float[Array, ""]) -> Float[Array, ""]:
    """The distance from 0 or π/2, down to the finest scale."""
    return jnp.minimum(jnp.abs(angle), jnp.pi / 2 - jnp.abs(angle)) + FINEST_SCALE


def default_sample(
    schedule: Schedule,
    score: Score,
    x: Array,
    start: Float[Array, ""],
    ts: Float[Array, " saves"],
    key: PRNGKeyArray,
) -> tuple[Float[Array, "saves batch *shape"], Refusals]:
    """Ancestral steps, evenly spaced in the log-SNR.

    If x(t) = f·x(s) + N(0, v), Tweedie's formula gives the mean of x(s) as (x(t) + v·score)/f. Its
    variance is v/f² if the data is wide, and less by the ratio of the SNRs if the data is a point.
    A step takes the geometric mean of the two, which leaves no first-order bias at the data.
    """
    mesh = Angles.between(schedule, jnp.stack([start, ts[-1]]))
    # Above the mesh there is only noise, so a state keeps its z down to there.
    wanted = jnp.append(start, ts)
    reached = jnp.where(wanted > mesh.times[-1], mesh.times[-1], wanted)
    (radii, angles), reached_radii = polar(schedule, wanted), polar(schedule, reached)[0]

    fixed, (first, last) = lax.stop_gradient((schedule, (reached[0], reached[-1])))
    # Adding this to σ/α lets steps that are even in its logarithm reach σ = 0.
    least = FINEST_SCALE * jnp.minimum(jnp.tan(mesh.angles[-1]), 1) + jnp.finfo(x.dtype).tiny

    def log_level(t: Array) -> Array:
        return jnp.log(fixed.sigma(t) / fixed.alpha(t) + least)

    known = jnp.append(last, mesh.times)
    levels = log_level(known)
    count = SAMPLE_STEPS + (1 - len(ts)) % _STEP_MULTIPLE
    nodes = jnp.interp(jnp.linspace(levels[-1], levels[0], count + 1)[1:-1], levels, known)
    # For derivatives, the grid stretches with its ends.
    share = (nodes - last) / jnp.where(first > last, first - last, 1)
    nodes = differentiated_as(
        share * reached[0] + (1 - share) * reached[-1], nodes.clip(last, first)
    )

    # The last save ends the grid, and any other splits a step.
    times = jnp.concatenate([reached[:1], nodes, reached[1:]])
    order = jnp.argsort(-times, stable=True)
    times, saves = times[order], jnp.flatnonzero(order >= count, size=len(ts))
    maps = schedule.map_between(times[1:], times[:-1])
    narrowing = jnp.exp(jnp.diff(log_level(lax.stop_gradient(times))))
    stds = safe_sqrt(maps.variance * narrowing)
    # Below the mesh, the score at its first time stands in.
    called = differentiated_as(times, jnp.maximum(times, mesh.times[0]))[:-1]
    words = jax.random.key_data(key)

    def step(n: Array, x: Array, _: None, normals: Normals) -> tuple[Array, None]:
        t, factor, variance, std = (row[n - 1] for row in rows)
        scores = jax.vmap(score, (0, None))(x, t).astype(x.dtype)
        return (x + variance * scores + std * normals(0)) / factor, None

    rows = (called, maps.factor, maps.variance, stds)
    x = varying_like(x * (reached_radii[0] / radii[0]), score, rows, words)
    saved, _ = run_steps(step, x, None, saves, len(stds), words, 1)
    states = jax.vmap(jnp.multiply)(saved, radii[1:] / reached_radii[1:])
    cut_short = mesh.cut_short(score, angles[0], states[-1] / radii[-1])
    return states, OrderedDict({CUT_SHORT: cut_short})
