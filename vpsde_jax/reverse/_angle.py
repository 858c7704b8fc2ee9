"""The probability flow in a variable that has no β.

Write α = r cos θ and σ = r sin θ. For z = x/r, the flow of every process is then
dz/dθ = -tan θ (z + r·score). A β that jumps, vanishes or is infinite does no harm to that, and no
step is too long for the schedule. Only the data can ask for short steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.meshes import varying_like
from .._core.numerics import bisect, differentiated_as, epsilon
from .._schedules.base import Schedule
from ._process import Score

# Steps shrink with the distance of θ from 0 or π/2 until that is about this small, which limits
# their number. Data from this size to its inverse then gets steps in proportion.
FINEST_SCALE = 1e-4
# The limits on a step, over that distance. The longest keeps derivatives right at states that do
# not move, whose error is 0. The shortest keeps a run well within `_MAX_STEPS`.
_LONGEST_STEP, _SHORTEST_STEP = 1 / 2, 1 / 128
_MAX_STEPS = 4096
_MESH_SIZE = 512  # Interpolating between so many times misses σ/α by less than its rounding.
# What a default call promises, in σ for a state and in nats for a log-density.
ACCURACY = 0.01
_LEAST_DATA_SIZE = 5.0  # Data may be larger than the few states that were given.


def polar(schedule: Schedule, t: Float[Array, "*n"]) -> tuple[Float[Array, "*n"], Array]:
    """r and θ."""
    alpha = schedule.alpha(t)
    # Unlike σ, the variance has a slope where it is 0.
    return jnp.sqrt(alpha**2 + schedule.variance(t)), jnp.arctan2(schedule.sigma(t), alpha)


class Angles(NamedTuple):
    """θ on a mesh of the times of a run at which the score says something about the data."""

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
        """For each z at the data's end, whether it has detail at angles that no time reaches.

        Those lie between the mesh and `top`, and after a leap in β that floats cannot resolve. One
        slope bridges them, with an error that goes as the square of the detail.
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


def cut_short_error(schedule: Schedule, state: int) -> ValueError:
    """The refusal of a state that `Angles.cut_short` marks."""
    return ValueError(
        f"On {schedule}, α drops to 0 or σ leaps from one time to the next, and x[{state}] has "
        "detail there that no score can follow. Scale the data to a size of about 1, let α/σ fall "
        "below 0.02 before any β of 1, or use float64."
    )


def mean_square(x: Float[Array, "batch *shape"]) -> Float[Array, " batch"]:
    return jnp.mean(x.reshape(len(x), -1) ** 2, axis=1)


# Each state's error in a step, from the solver's estimate, the step's two states and its angles.
ErrorMeasure = Callable[[Any, Any, Any, tuple[Array, Array]], Float[Array, " batch"]]


def error_in_sigmas(error: Array, before: Array, after: Array, span: tuple[Array, Array]) -> Array:
    """Noised data has no detail finer than σ, so this suits data of any scale. Rounding is free."""
    beyond_rounding = jnp.maximum(jnp.abs(error) - 4 * epsilon(after) * jnp.abs(after), 0)
    return jnp.sqrt(mean_square(beyond_rounding)) / (jnp.sin(jnp.maximum(*span)) + FINEST_SCALE)


class _Controller(diffrax.AbstractStepSizeController):
    """Holds the worst state to the tolerance. Its own state is each one's error beyond that."""

    measure: ErrorMeasure = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)

    def wrap(self, direction: Any) -> "_Controller":
        return self

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, *_: Any, **__: Any) -> Any:
        z = jax.tree.leaves(y0)[0]
        return lax.stop_gradient(t0 + _LONGEST_STEP * _room(t0)), jnp.zeros(len(z), z.dtype)

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1_candidate: Any, args: Any, y_error: Any, *rest: Any
    ) -> Any:
        order, excess = rest
        # Backwards, diffrax's time is -θ.
        step = lax.stop_gradient((y_error, y0, y1_candidate, (jnp.abs(t0), jnp.abs(t1))))
        errors, length = self.measure(*step), lax.stop_gradient(t1 - t0)
        # A state that is lost must not hold up the others.
        worst = jnp.where(jnp.isfinite(errors), errors, 0).max() / self.tolerance
        keep = (worst <= 1) | (length < 1.5 * _SHORTEST_STEP * _room(t0))
        excess += jnp.where(keep & (errors > self.tolerance), errors, 0)

        start = jnp.where(keep, t1, t0)
        length *= jnp.clip(0.8 * worst ** (-1 / order), 0.2, 5)
        length = jnp.clip(length, _SHORTEST_STEP * _room(start), _LONGEST_STEP * _room(start))
        end = lax.stop_gradient(start + length)
        return keep, start, end, False, excess, diffrax.RESULTS.successful


def _room(time: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.minimum(jnp.abs(time), jnp.pi / 2 - jnp.abs(time)) + FINEST_SCALE


def solve_in_angle(
    slope: Callable[[Array, Any], Any],
    state: Any,
    start: Float[Array, ""],
    saves: Float[Array, " saves"],
    measure: ErrorMeasure,
    tolerance: float,
) -> tuple[Any, Bool[Array, " batch"]]:
    """The states at the angles `saves`, and which of them the shortest steps were too long for."""
    with jax.default_matmul_precision("highest"):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda angle, state, _: slope(jnp.asarray(angle), state)),
            diffrax.Tsit5(),
            t0=start,
            t1=saves[-1],
            dt0=None,
            y0=state,
            saveat=diffrax.SaveAt(ts=saves, controller_state=True),
            stepsize_controller=_Controller(measure, tolerance),
            max_steps=_MAX_STEPS,
            adjoint=diffrax.DirectAdjoint(),
            throw=False,
        )
    excess: Any = solution.controller_state
    return solution.ys, (excess > ACCURACY) | ~diffrax.is_successful(solution.result)
