"""Run a user's loss, with a network whose output is dictated."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..._core.inputs import from_torch, is_traced, require_real
from ..._samplers.model import HostSchedule, quotient
from ..._schedules.base import Schedule
from .._formulas.diagnosis import conventions, mistakes, wrong_schedules
from .._formulas.levels import levels_at
from .._formulas.probe import Defect, probed_times
from .._formulas.quantities import Formula

Prediction = Literal["noise", "x0", "velocity", "score"]
Loss = Callable[[Callable[..., Any], np.ndarray], Any]
Column = Float[np.ndarray, " batch"]
Examples = Float[np.ndarray, "batch size"]
Factors = Callable[[Column], tuple[Any, Any]]  # On x₀ and on ε, at some times.

NAMES = {"noise": "ε", "x0": "x₀", "velocity": "the velocity", "score": "the score"}
_SHAPES = ((3, 4, 4), (24,), (6, 4), (3, 2, 4, 4))  # An image, a vector, a sequence and a video.
_NUMBERS_IN_A_BATCH, _MOST_EXAMPLES = 2**15, 512  # Limits on work: a verdict takes 200 calls.
_FLOAT32 = float(np.finfo(np.float32).eps)
_TABLE_ROUNDING = 2e-5  # Relative, of a running product of a thousand float32 numbers.


class Unreadable(Exception):
    """The loss may be right, but that cannot be shown. The verdict is inconclusive."""


class Batch(NamedTuple):
    """What the network was shown, with the α and σ of the times that it was told."""

    x0: Examples
    xt: Examples
    t: Column
    alpha: Column
    sigma: Column
    # How far rounding may have moved the α and σ that the loss used, and relatively, x_t itself.
    alpha_error: Column
    sigma_error: Column
    spacing: float

    def mix(self, on_x0: Any, on_noise: Any) -> Examples:
        """on_x0·x₀ + on_noise·ε, where ε is the noise in x_t."""
        noise = (self.xt - self.alpha[:, None] * self.x0) / self.sigma[:, None]
        noise[self.sigma == 0] = 0  # There it cannot be seen.
        mixed = np.reshape(on_x0, (-1, 1)) * self.x0 + np.reshape(on_noise, (-1, 1)) * noise
        return np.nan_to_num(mixed)  # A mistake may have no value at the edge of a table.


class StandIn:
    """A loss, and the network that it is given."""

    def __init__(self, loss: Loss, schedule: Schedule, shape: tuple[int, ...] | None):
        self.loss, self.schedule, self.host = loss, schedule, HostSchedule(schedule)
        self.random = np.random.default_rng(0)
        self.rounding = _FLOAT32  # Of the α and σ that the loss works out, until seen otherwise.
        refusals = []
        for self.shape in _SHAPES if shape is None else [shape]:
            self.size = math.prod(self.shape)
            # No axis is as long as this batch, so a wrong broadcast cannot hide.
            self.few = next(size for size in itertools.count(3) if size not in self.shape)
            try:
                self.run(self.zeros(self.few), lambda batch: batch.x0)
                break
            except ValueError as refusal:
                refusals.append(refusal)
        else:
            outcomes = "".join(f"\n  {refusal}" for refusal in refusals)
            raise ValueError(
                "loss(network, x0) is given a float32 NumPy batch of any length. It must call "
                f"network(xt, t), and return a number or one for each example. But:{outcomes}\n"
                "Pass the shape of one example as shape=. For PyTorch, convert x0 to a tensor."
            ) from refusals[0].__cause__
        self.many = int(np.clip(_NUMBERS_IN_A_BATCH // self.size, 2 * self.few, _MOST_EXAMPLES))

    def zeros(self, count: int) -> Examples:
        return np.zeros((count, self.size))

    def signs(self, count: int) -> Examples:
        return self.random.integers(2, size=(count, self.size)) * 2.0 - 1

    def normals(self, count: int) -> Examples:
        """Numbers that half precision holds exactly, since a loss may cast its data."""
        return self.random.normal(size=(count, self.size)).astype(jnp.bfloat16).astype(float)

    def factors(self, predicts: str, t: Column) -> tuple[Any, Any]:
        """The true target's factors on x₀ and on ε, which at t = 0 are limits."""
        at = self.host.at(np.maximum(t, np.finfo(float).eps))
        on_x0, on_score = self.host.on_x0_and_score(predicts, at)
        return on_x0, -quotient(on_score, at.sigma)

    def known_mistakes(self, formula: Formula) -> Iterator[tuple[str, Factors]]:
        """Those that `verify.formula` names, but for any that make no difference here."""
        times = probed_times(self.schedule)[0]
        levels = levels_at(self.schedule, times)
        true = formula.reference(levels).exact
        guesses = itertools.chain(
            ((name, at, None) for name, at in wrong_schedules(self.schedule, times)),
            ((name, levels, wrong(levels)) for name, wrong in mistakes(formula, self.schedule)),
            ((name, at, None) for name, at in conventions(self.schedule, times)),
        )
        for name, at, factors in guesses:
            wrong = formula.reference(at, factors).exact
            if not np.allclose(wrong, true, _TABLE_ROUNDING, 0, equal_nan=True):
                yield name, partial(_interpolated, times, wrong)

    def target(self, predicts: str, batch: Batch) -> Examples:
        return batch.mix(*self.factors(predicts, batch.t))

    def run(self, x0: Examples, output: Callable[[Batch], Examples]) -> tuple[Batch, float]:
        """What the network is shown, and the loss, summed, if it answers `output(batch)`."""
        self._x0, self._output = x0.astype(np.float32), output
        self._batch: Batch | None = None
        self._problem: Exception | None = None
        given = self._x0.reshape(len(x0), *self.shape).copy()
        try:
            result = np.asarray(_not_a_collection(from_torch(self.loss(self, given))))
            require_real(result.dtype, "the result")
        except Exception as error:
            raise self._problem or ValueError(
                f"On x0 of shape {given.shape}, the loss fails with {error!r}."
            ) from error
        if self._problem is not None:
            raise self._problem
        if self._batch is None:
            raise Defect("model calls", "the loss never calls the network that it is given")
        if len(x0) == self.few and result.shape.count(self.few) > 1:
            raise Defect("batch", f"{SHARED_WEIGHT}. The result has shape {result.shape}")
        return self._batch, float(result.sum(dtype=np.float64))

    def __call__(self, xt: Any, t: Any, *conditioning: Any, **more: Any) -> Any:
        """The network. It answers in the framework of `xt`, and ignores any conditioning."""
        if is_traced(xt, t):
            result, inputs = jax.ShapeDtypeStruct(xt.shape, "f4"), jax.lax.stop_gradient((xt, t))
            return jax.pure_callback(self._answer, result, *inputs, vmap_method="broadcast_all")
        answer = self._answer(xt, t)
        if hasattr(xt, "new_tensor"):
            return xt.float().new_tensor(answer)
        return jnp.asarray(answer) if isinstance(xt, jax.Array) else answer

    def _answer(self, xt: Any, t: Any) -> np.ndarray:
        xt, named = np.asarray(from_torch(xt)), np.asarray(from_torch(t), float).ravel()
        try:
            with np.errstate(all="ignore"):
                # Self-conditioning shows one batch twice, which is one call.
                if self._batch is None:
                    self._batch = self._read(xt, named)
                    self._answered = self._output(self._batch).astype(np.float32)
                elif not np.array_equal(xt.ravel().astype(float), self._batch.xt.ravel()):
                    raise Unreadable(
                        "it calls the network on several batches. Pass a loss that has one term"
                    )
            return self._answered.reshape(xt.shape).copy()
        # An exception cannot leave a JAX callback, so `run` raises it.
        except (Defect, Unreadable, ValueError) as problem:
            self._problem = self._problem or problem
            return np.zeros(xt.shape, np.float32)

    def _read(self, xt: np.ndarray, named: np.ndarray) -> Batch:
        host, count = self.host, len(self._x0)
        if xt.size != self._x0.size or named.size not in (1, count):
            raise ValueError(
                f"On x0 of shape {(count, *self.shape)}, the network is given xt of shape "
                f"{xt.shape} and {named.size} times."
            )
        t = np.broadcast_to(host.time_of(named), count)
        _require_in_range(host, t)
        if not np.isfinite(xt).all():
            raise Defect("non-finite", "the network is given an x_t that is NaN or infinite")

        # A continuous time is often truncated to thousandths on its way to the network.
        truncated = host.entries is None and np.allclose(t, t.round(3), 0, _FLOAT32)
        later = t * (1 + 2 * _FLOAT32) + (host.time_slack if truncated else 0)
        alpha, sigma = host.alpha(t), host.sigma(t)
        # σ² may be worked out as 1 - ᾱ, whose error is absolute.
        lost = np.sqrt(sigma**2 + _FLOAT32 * alpha**2) - sigma
        return Batch(
            self._x0.astype(float),
            xt.reshape(count, -1).astype(float),
            t,
            alpha,
            sigma,
            abs(host.alpha(later) - alpha) + self.rounding / 2 + _TABLE_ROUNDING * alpha * sigma,
            abs(host.sigma(later) - sigma) + lost + (self.rounding / 2 + _TABLE_ROUNDING) * sigma,
            _spacing(xt),
        )


SHARED_WEIGHT = (
    "every example gets the weights of the whole batch, as when weights of shape (B, 1) multiply "
    "losses of shape (B,). Give both the same shape"
)


def _interpolated(times: Column, factors: np.ndarray, t: Column) -> tuple[Column, Column]:
    return np.interp(t, times, factors[0]), np.interp(t, times, factors[1])


def _not_a_collection(result: Any) -> Any:
    if result is None or isinstance(result, tuple | dict):
        raise TypeError(f"it returns a {type(result).__name__}. Return the loss alone")
    return result


def _require_in_range(host: HostSchedule, t: Column) -> None:
    # EDM's σ_max is where sampling starts. Training draws σ from a law that has no upper end.
    checked = np.minimum(t, host.t_max) if host.is_edm else t
    if not host.covers(checked):
        low, high = host.name_of(t.min()), host.name_of(t.max())
        hint = ", as from a normal draw or a logarithm" if low < 0 else ""
        if host.entries is None and high > 10 * host.t_max:
            hint = ". If those are timesteps, divide them by their number in the wrapper"
        raise Defect(
            "range",
            f"the times are out of range: the network is told values from {low:.4g} to {high:.4g}, "
            f"but takes 0 to {host.name_of(host.t_max):g}{hint}",
        )
    if host.were_not_indices(t):
        raise Defect("range", "the network is told times up to 1, but a table's takes indices")


def _spacing(xt: np.ndarray) -> float:
    """The relative spacing of the narrowest type that holds these values."""
    head = xt.ravel()[:1024].astype(np.float32)
    narrow = (kind for kind in (jnp.bfloat16, np.float16) if (head.astype(kind) == head).all())
    return float(jnp.finfo(next(narrow, np.float32)).eps)
