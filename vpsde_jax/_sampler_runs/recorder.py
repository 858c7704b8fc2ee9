"""Split each state of a run on one point into its signal, its old noise and its fresh noise."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .clock import Values
from .host_mixture import Points

_DRAWS_KEPT = 2  # Enough to see whether a draw is used again.
_ROUNDING = 1e-3  # Less fresh noise than this share of the whole is not a draw.


class State(NamedTuple):
    """x = signal·point + a residual of size `noise`, which is kept·(the last one) + fresh."""

    call: int
    time: float
    alpha: float
    sigma: float
    signal: float
    noise: float
    kept: float
    fresh: float


class Recorder:
    """Listens to the model. `states` begins with the start, and leaves out repeated calls."""

    def __init__(self, point: Float[np.ndarray, " d"], start: Points):
        self.states: list[State] = []
        self.draws: list[Points] = []  # The first fresh noises, scaled to unit size.
        # False once a call holds only some of the paths, or names different times for them.
        self.readable = True
        self._shape, self._point = start.shape, np.tile(point, len(start))
        self._norm = _dot(self._point, self._point)
        self._calls = -1
        self._last, self._residual = np.empty(0), np.zeros(start.size)

    def __call__(
        self, x: Points, t: Values, alpha: Values, sigma: Values, is_result: bool = False
    ) -> None:
        self._calls += 1
        size = self._point.size
        if np.ndim(t) or x.size % size:
            self.readable = False
            return
        # Guidance stacks copies of the batch.
        state = x.reshape(-1)[:size].astype(float)
        again = self._calls > 1 and t == self.states[-1].time and np.array_equal(state, self._last)
        if again and not is_result:
            return
        signal = _dot(state, self._point) / self._norm
        residual = state - signal * self._point
        noise = np.sqrt(_dot(residual, residual) / size)
        before = self.states[-1].noise if self.states else 0.0
        kept = _dot(residual, self._residual) / size / before**2 if before > 0 else 0.0
        fresh = np.sqrt(max(noise**2 - (kept * before) ** 2, 0))
        if self.states and len(self.draws) < _DRAWS_KEPT and fresh > _ROUNDING * noise > 0:
            self.draws.append(((residual - kept * self._residual) / fresh).reshape(self._shape))
        self._last, self._residual = state, residual
        self.states.append(State(self._calls, t, alpha, sigma, signal, noise, kept, fresh))


def _dot(a: Float[np.ndarray, " n"], b: Float[np.ndarray, " n"]) -> float:
    """Not through BLAS, whose threads spin for longer than this takes if the cores are busy."""
    return np.einsum("i,i", a, b)
