"""The forward SDE as diffrax terms."""

import abc
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..numerics import epsilon, moved_to, safe_sqrt
from ..schedules.base import Schedule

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
        return self.schedule.beta(moved_to(t, jnp.clip(t, start, end))).astype(t.dtype)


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
