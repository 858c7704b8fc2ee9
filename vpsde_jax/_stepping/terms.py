"""The forward SDE, dx = -½β(t)x dt + g(t) dw, as diffrax terms.

A table's β jumps, often exactly at the nodes of the grid. So the terms are told which step is under
way, and read the rates from inside it.
"""

import abc
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.compiling import compiled, numpy_promotion
from .._core.numerics import differentiated_as, epsilon, safe_sqrt
from .._schedules.base import Schedule

# The step under way, as its two ends.
Span = tuple[Float[Array, ""], Float[Array, ""]]


class Process(eqx.Module):
    """An SDE whose noise is one scale times independent Brownian motions."""

    @abc.abstractmethod
    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array: ...

    @abc.abstractmethod
    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]: ...


class Forward(Process):
    """The forward SDE, for a state that is measured from `origin`."""

    schedule: Schedule
    origin: Any = 0

    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array:
        return -self.rates(t, span)[0] / 2 * (self.origin + x)

    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        return safe_sqrt(self.rates(t, span)[1])

    @compiled
    def rates(self, t: Float[Array, ""], span: Span) -> tuple[Array, Array]:
        """β and g² as seen from inside the step: a jump on its edge does not count."""
        start, end = span
        if len(self.schedule.knots):
            margin = jnp.minimum(8 * epsilon(end) * end, (end - start) / 2)
            start, end = start + margin, end - margin
        t = jnp.asarray(t, end.dtype)
        rates = self.schedule.rates(differentiated_as(t, jnp.clip(t, start, end)))
        return rates if self.schedule.smooth else _across_jumps(self.schedule, rates, span)


@eqx.filter_custom_jvp
def _across_jumps(schedule: Schedule, rates: Any, span: Span) -> Any:
    """`rates`, with derivatives that count the jumps in the step.

    A moving grid feels a jump only when a node crosses it, which no slope shows. So on a step
    that has one, each rate times the step's length is made to move as the rate's integral does.
    """
    return rates


@_across_jumps.def_jvp
@numpy_promotion()
def _across_jumps_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _across_jumps(*primals), eqx.filter_jvp(_moving_rates, primals, tangents)[1]


def _moving_rates(schedule: Schedule, rates: Any, span: Span) -> tuple[Array, ...]:
    """A function with the derivatives that `_across_jumps` describes. Its value is not used."""
    (start, end), ends = span, jnp.stack(span)
    length = jnp.where(end > start, end - start, 1)
    # A table's jumps stay where they are, so its entries keep their own derivatives.
    fixed = schedule.entries is not None
    moving = lax.stop_gradient(schedule) if fixed else schedule
    decay, variances = 2 * jnp.diff(moving.gamma(ends))[0], moving.variance(ends)
    integrals = (decay, jnp.diff(variances)[0] + decay * variances.mean())
    _, slopes = jax.jvp(schedule.rates, (ends.mean(),), (jnp.ones_like(end),))

    def with_jumps(rate: Array, at_ends: Array, slope: Array, integral: Array) -> Array:
        rise = at_ends[1] - at_ends[0]
        # Across a short step, a smooth rate's slope accounts for nine tenths of its rise or more.
        allowed = jnp.abs(rise) / 10 + 8 * epsilon(end) * jnp.abs(at_ends[1])
        jumps = (end > start) & (jnp.abs(rise - slope * length) > allowed)
        excess = (integral - lax.stop_gradient(rate) * length) / lax.stop_gradient(length)
        return jnp.where(jumps, rate + excess if fixed else excess, rate)

    return tuple(map(with_jumps, rates, schedule.rates(ends), slopes, integrals, strict=True))


class _AdditiveNoise(diffrax.AbstractTerm):
    """One scale times a state-shaped increment. `ControlTerm` would need a matrix for that."""

    control: Callable[..., Any]

    def vf(self, t: Any, y: Any, args: tuple[Process, Span]) -> Float[Array, ""]:
        process, span = args
        return process.diffusion(t, span)

    def contr(self, t0: Any, t1: Any, **kwargs: Any) -> Any:
        return self.control(t0, t1, **kwargs)

    def prod(self, vf: Float[Array, ""], control: Array) -> Array:
        return vf * control


def _drift(t: Any, x: Any, args: tuple[Process, Span]) -> Array:
    process, span = args
    return process.drift(t, x, span)


def make_terms(control: Callable[..., Any] | None) -> diffrax.AbstractTerm:
    """Terms that take `args=(process, span)`. With no control they are an ODE."""
    drift = diffrax.ODETerm(_drift)
    return drift if control is None else diffrax.MultiTerm(drift, _AdditiveNoise(control))
