"""The forward SDE as diffrax terms."""

import abc
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.numerics import differentiated_as, epsilon, safe_sqrt
from .._schedules.base import Schedule
from .._schedules.discrete import Discrete

# The step under way, as its two ends.
Span = tuple[Float[Array, ""], Float[Array, ""]]


class Process(eqx.Module):
    """An SDE whose noise is one scale times independent Brownian motions."""

    @abc.abstractmethod
    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array: ...

    @abc.abstractmethod
    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]: ...


class Forward(Process):
    """dx = -½β(t)x dt + √β(t) dw, for a state measured from `origin`."""

    schedule: Schedule
    origin: Any = 0

    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array:
        return -self.beta(t, span) / 2 * (self.origin + x)

    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        return safe_sqrt(self.beta(t, span))

    def beta(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        """β as seen from inside the step: at a jump on its edge, the other side does not count."""
        start, end = span
        if len(self.schedule.knots):
            margin = jnp.minimum(8 * epsilon(end) * end, (end - start) / 2)
            start, end = start + margin, end - margin
        t = jnp.asarray(t, end.dtype)
        beta = self.schedule.beta(differentiated_as(t, jnp.clip(t, start, end))).astype(t.dtype)
        return beta if self.schedule.smooth else _across_jumps(self.schedule, beta, span)


def _across_jumps(schedule: Schedule, beta: Float[Array, ""], span: Span) -> Float[Array, ""]:
    """`beta`, with derivatives that count the jumps in the step.

    A moving grid feels a jump only when a node crosses it, which no slope shows. So on a step
    that has one, β·h is made to move as ∫β does.
    """
    start, end = span
    length = jnp.where(end > start, end - start, 1)
    before, after = schedule.beta(jnp.stack(span))
    _, slope = jax.jvp(schedule.beta, ((start + end) / 2,), (jnp.ones_like(end),))
    allowed = jnp.abs(after - before) / 10 + 8 * epsilon(end) * jnp.abs(after)
    jumps = (end > start) & (jnp.abs(after - before - slope * length) > allowed)

    # A table's jumps stay where they are, so its entries keep their own derivatives.
    fixed = isinstance(schedule, Discrete)
    first, last = (lax.stop_gradient(schedule) if fixed else schedule).gamma(jnp.stack(span))
    excess = (2 * (last - first) - lax.stop_gradient(beta) * length) / lax.stop_gradient(length)
    moving = (beta + excess if fixed else excess).astype(beta.dtype)
    return differentiated_as(jnp.where(jumps, moving, beta), beta)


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
