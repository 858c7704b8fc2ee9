"""What the schedules that wrap a user's function share."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.compiling import UserCode, compiled, numpy_promotion
from .._core.formatting import format_value
from .._core.inputs import as_scalar, float_dtype, is_traced
from .._core.numerics import nan_unless
from .._core.snapshot import Snapshot
from .base import UNBATCH, Schedule

UserFunction = Callable[[Float[Array, ""]], Any]

_TIMES_AT_ONCE = 2**15  # Bounds the memory when fn is a network.


class UserSchedule(Schedule, UserCode):
    """A schedule defined by `fn`, which maps one time to one number and may be a pytree."""

    fn: Any
    t_max: Float[Array, ""]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0):
        self._hold(fn, t_max)

    def _hold(self, fn: UserFunction | tuple[UserFunction, ...], t_max: ArrayLike) -> None:
        self.fn = jax.tree.map(_as_leaf_for_jit, fn)
        if not all(map(callable, self._functions())):
            raise ValueError(
                f"{type(self).__name__} takes functions of t. For a table, use Discrete."
            )
        self.t_max = as_scalar(t_max, "t_max")

    def _check(self) -> None:
        if not is_traced(self.t_max) and not self.admissible():
            raise ValueError(f"t_max must be positive, not {self.t_max:g}.")
        self.require_sound()

    def admissible(self) -> Bool[Any, ""]:
        return self.t_max > 0

    def as_of_now(self) -> Self:
        """The same schedule with a snapshot of its function, checked quickly.

        :meta private:
        """
        if isinstance(self.fn, Snapshot):
            return self
        # The function's parameters may be traced, or have changed since the constructor saw them.
        current = self._with_snapshot()
        sound = _looks_sound(current)
        if is_traced(sound):
            t_max = nan_unless(sound, jnp.asarray(self.t_max))
            return eqx.tree_at(lambda schedule: schedule.t_max, current, t_max)
        if not sound:
            self.require_sound()
            raise ValueError(f"{self} is too rough to follow in {float_dtype()}. Use float64.")
        return current

    def _check_values(self, name: str) -> None:
        """Raise if `fn` does not define a schedule. This is thorough, and runs in float64."""
        raise NotImplementedError

    def _passes_quick_check(self) -> Bool[Array, ""]:
        """A check that can be traced, and is cheap enough for every call."""
        raise NotImplementedError

    def require_sound(self) -> None:
        """Check the function thoroughly, unless it is traced.

        :meta private:
        """
        # This snapshot cannot serve for the check. It is in the caller's precision, since a
        # function that closes over traced float32 values may not run in float64 at all.
        if is_traced(self) or is_traced(self._with_snapshot()):
            return
        # Leaving the caller's trace lets a schedule that is made inside jit be checked too.
        with jax.core.eval_context(), jax.enable_x64(True):
            self._with_snapshot()._check_values(repr(self))

    def _functions(self) -> list[UserFunction]:
        return list(self.fn) if type(self.fn) is tuple else [self.fn]

    def _with_snapshot(self) -> Self:
        @numpy_promotion()  # It is also called in a precision that its author did not choose.
        def values(t: Array) -> Array:
            results = [jnp.asarray(function(t)) for function in self._functions()]
            if wrong := [result.shape for result in results if result.size != 1]:
                raise ValueError(
                    f"fn must return one number, but returned shape {wrong[0]}. Are its parameters "
                    f"a batch? {UNBATCH}"
                )
            return jnp.stack([result.reshape(()).astype(t.dtype) for result in results])

        try:
            snapshot = Snapshot.of(values, jax.ShapeDtypeStruct((), float_dtype()))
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
    def _values(self, t: Float[Array, "*n"]) -> Float[Array, "functions *n"]:
        if t.size <= _TIMES_AT_ONCE:
            values = jax.vmap(self.fn)(t.ravel())
        else:
            values = jax.lax.map(self.fn, t.ravel(), batch_size=_TIMES_AT_ONCE)
        return values.T.reshape(values.shape[1], *t.shape).astype(t.dtype)

    def __repr__(self) -> str:
        names = ", ".join(map(_name_of, self._functions()))
        return f"{type(self).__name__}({names}, t_max={format_value(self.t_max)})"


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


@compiled
def _looks_sound(schedule: UserSchedule) -> Bool[Array, ""]:
    return jax.lax.stop_gradient(schedule.in_precision(float_dtype()))._passes_quick_check()


def _as_leaf_for_jit(leaf: Any) -> Any:
    """Make functions static and floats dynamic, so that the schedule can be an argument of jit."""
    if callable(leaf):
        return jax.tree_util.Partial(leaf)
    return np.float64(leaf) if isinstance(leaf, float) else leaf
