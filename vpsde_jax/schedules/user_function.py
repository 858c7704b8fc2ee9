"""What the schedules that wrap a user's function share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from ..compiling import call_without_capturing, compiled
from ..inputs import as_scalar, is_traced
from .base import Schedule

UserFunction = Callable[[Float[Array, ""]], Any]


class UserSchedule(Schedule):
    """A schedule defined by `fn`, which maps one time to one number and may be a pytree."""

    fn: UserFunction
    t_max: Float[Array, ""]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0):
        if not callable(fn):
            raise ValueError("fn must be a function of t. For a table, use Discrete.")
        self.fn = jax.tree.map(_as_leaf_for_jit, fn)
        self.t_max = as_scalar(t_max, "t_max")

    def __check_init__(self) -> None:
        if is_traced(self):
            return
        if not self.admissible():
            raise ValueError(f"t_max must be positive, not {self.t_max:g}.")
        try:
            constants = jax.make_jaxpr(lambda t: self.fn(t))(self.t_max / 2).consts
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                f"{type(self).__name__} cannot trace fn. Write it with jax.numpy, not math or "
                "NumPy, and with jnp.where in place of if."
            ) from error
        if is_traced(constants):
            return
        del constants  # While they live, JAX will not convert their arrays to another precision.
        # Leaving the caller's trace lets a schedule that is made inside jit be checked too.
        with jax.core.eval_context(), jax.enable_x64(True):
            self._check_values()

    def admissible(self) -> Bool[Any, ""]:
        return self.t_max > 0

    def _check_values(self) -> None:
        """Raise if `fn` does not define a schedule. This runs in float64."""
        raise NotImplementedError

    @compiled
    def _evaluate(self, t: Float[Array, "*n"]) -> Float[Array, "*n"]:
        def at(time: Array) -> Array:
            value = call_without_capturing(lambda t: jnp.asarray(self.fn(t)), time)
            if value.size != 1:
                raise ValueError(f"fn must return one number, but returned shape {value.shape}.")
            return value.astype(time.dtype)

        # Batches bound the memory when fn is a network.
        return jax.lax.map(at, t.ravel(), batch_size=min(t.size, 2**15) or 1).reshape(t.shape)

    def __repr__(self) -> str:
        function = getattr(self.fn, "func", self.fn)
        name = getattr(function, "__name__", type(function).__name__)
        return f"{type(self).__name__}({name}, t_max={self.t_max})"


def _as_leaf_for_jit(leaf: Any) -> Any:
    """Make functions static and floats dynamic, so that the schedule can be an argument of jit."""
    if callable(leaf):
        return jax.tree_util.Partial(leaf)
    return np.float64(leaf) if isinstance(leaf, float) else leaf
