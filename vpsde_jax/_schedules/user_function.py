"""What the schedules that wrap a user's function share."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.compiling import UserCode, compiled
from .._core.inputs import as_scalar, float_dtype, is_traced
from .._core.numerics import nan_unless
from .._core.snapshot import Snapshot
from .base import Schedule

UserFunction = Callable[[Float[Array, ""]], Any]

_TIMES_AT_ONCE = 2**15  # Bounds the memory when fn is a network.


class UserSchedule(Schedule, UserCode):
    """A schedule defined by `fn`, which maps one time to one number and may be a pytree."""

    fn: UserFunction
    t_max: Float[Array, ""]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0):
        if not callable(fn):
            raise ValueError("fn must be a function of t. For a table, use Discrete.")
        self.fn = jax.tree.map(_as_leaf_for_jit, fn)
        self.t_max = as_scalar(t_max, "t_max")

    def __check_init__(self) -> None:
        if not is_traced(self.t_max) and not self.admissible():
            raise ValueError(f"t_max must be positive, not {self.t_max:g}.")
        self._require_sound()

    def admissible(self) -> Bool[Any, ""]:
        return self.t_max > 0

    def as_of_now(self) -> Self:
        if isinstance(self.fn, Snapshot):
            return self
        # The function's parameters may be traced, or have changed since the constructor saw them.
        current = self._with_snapshot()
        sound = _looks_sound(current)
        if is_traced(sound):
            t_max = nan_unless(sound, jnp.asarray(self.t_max))
            return eqx.tree_at(lambda schedule: schedule.t_max, current, t_max)
        if not sound:
            self._require_sound()
            raise ValueError(f"{self} is too rough to follow in {float_dtype()}. Use float64.")
        return current

    @abc.abstractmethod
    def _check_values(self, name: str) -> None:
        """Raise if `fn` does not define a schedule. This is thorough, and runs in float64."""

    @abc.abstractmethod
    def _passes_quick_check(self) -> Bool[Array, ""]:
        """A check that can be traced, and is cheap enough for every call."""

    def _require_sound(self) -> None:
        if is_traced(self) or is_traced(self._with_snapshot()):
            return
        # Leaving the caller's trace lets a schedule that is made inside jit be checked too.
        with jax.core.eval_context(), jax.enable_x64(True):
            self._with_snapshot()._check_values(repr(self))

    def _with_snapshot(self) -> Self:
        def one_number(t: Array) -> Array:
            value = jnp.asarray(self.fn(t))
            if value.size != 1:
                raise ValueError(f"fn must return one number, but returned shape {value.shape}.")
            return value.reshape(()).astype(t.dtype)

        try:
            snapshot = Snapshot.of(one_number, jax.ShapeDtypeStruct((), float_dtype()))
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"{type(self).__name__} cannot trace fn. Write it with jax.numpy, not math or "
                "NumPy, and with jnp.where in place of if."
            ) from error
        # Unflattening, unlike the constructor, does not run the checks again.
        return jax.tree.map(
            lambda node: snapshot if node is self.fn else node, self, is_leaf=lambda x: x is self.fn
        )

    @compiled
    def _evaluate(self, t: Float[Array, "*n"]) -> Float[Array, "*n"]:
        if t.size <= _TIMES_AT_ONCE:
            values = jax.vmap(self.fn)(t.ravel())
        else:
            values = jax.lax.map(self.fn, t.ravel(), batch_size=_TIMES_AT_ONCE)
        return values.reshape(t.shape).astype(t.dtype)

    def __repr__(self) -> str:
        function = getattr(self.fn, "func", self.fn)
        name = getattr(function, "__name__", type(function).__name__)
        return f"{type(self).__name__}({name}, t_max={self.t_max})"


@compiled
def _looks_sound(schedule: UserSchedule) -> Bool[Array, ""]:
    return jax.lax.stop_gradient(schedule.in_precision(float_dtype()))._passes_quick_check()


def _as_leaf_for_jit(leaf: Any) -> Any:
    """Make functions static and floats dynamic, so that the schedule can be an argument of jit."""
    if callable(leaf):
        return jax.tree_util.Partial(leaf)
    return np.float64(leaf) if isinstance(leaf, float) else leaf
