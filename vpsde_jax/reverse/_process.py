"""A user's score, and the equations in reverse time that it drives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.inputs import Numbers, as_state, is_traced
from .._core.numerics import differentiated_as
from .._core.snapshot import Snapshot
from .._schedules.base import Schedule
from .._stepping.terms import Forward, Process, Span

Score = Callable[[Float[Array, "*shape"], Float[Array, ""]], Float[Array, "*shape"]]


class Guided(Process):
    """dx = (f - share·g²·score) dt + g dw, from the forward f and g, on the clock direction·t.

    That is T - t, less a constant that would round small times away.
    """

    forward: Forward
    score: Score
    share: float
    direction: Float[Array, ""]

    def drift(self, t: Float[Array, ""], x: Array, span: Span) -> Array:
        t, span = self._real(t, span)
        # A gradient would otherwise keep a network's activations for many steps at once.
        score = jax.checkpoint(lambda x, t: self.score(x, t), prevent_cse=False)
        scores = jax.vmap(score, in_axes=(0, None))(x, t).astype(x.dtype)
        guidance = self.share * self.forward.rates(t, span)[1] * scores
        return self.direction * (self.forward.drift(t, x, span) - guidance)

    def diffusion(self, t: Float[Array, ""], span: Span) -> Float[Array, ""]:
        return self.forward.diffusion(*self._real(t, span))

    def _real(self, clock: Float[Array, ""], span: Span) -> tuple[Array, Span]:
        one, other = (self.direction * end for end in span)
        start, end = jnp.minimum(one, other), jnp.maximum(one, other)
        t = self.direction * jnp.asarray(clock, end.dtype)
        return differentiated_as(t, jnp.clip(t, start, end)), (start, end)


def as_batch(x: Numbers) -> Float[Any, "batch *shape"]:
    x = as_state(x, "x")
    if x.ndim == 0:
        raise ValueError(
            "x must be a batch of states, of shape (batch, ...). For one, use x[None]."
        )
    return x


def require_finite_noise(schedule: Schedule, ends: Float[Any, "2"]) -> None:
    if not is_traced(sigma := schedule.sigma(ends)) and np.isinf(sigma).any():
        raise ValueError(
            f"σ is infinite at t = {np.max(ends):g} on {schedule}, so the state has no law there. "
            "Stop short of that, or use a process whose σ stays finite, such as the one that it "
            "unscales."
        )


def as_score(score: Score, x: Float[Any, "batch *shape"]) -> Snapshot:
    """The score as it is now, for one state of `x`."""

    def checked_score(state: Array, t: Array) -> Array:
        result = score(state, t)
        if (shape := getattr(result, "shape", None)) != state.shape:
            raise ValueError(
                f"score(x, t) gets one state, of shape {state.shape}, and must return that shape, "
                f"but returned {shape}. The first axis of x is the batch."
            )
        return result

    examples = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape[1:], ()))
    return Snapshot.of(checked_score, *examples)
