"""Checks and conversions that the public functions share.

Shapes are always checked. Values are checked when they are concrete. Under a trace they cannot be,
so there the caller marks a bad value with `nan_unless`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .compiling import is_tracing

type Numbers = ArrayLike | Sequence[Any]

MAX_STEPS = 10**7  # Step numbers must be exact in float32.
MAX_PATHS = 2**32 - 1  # A path's number is one 32-bit word of its key's derivation.


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_host[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function that needs concrete values, so that it refuses traced ones.

    Called on constants inside a trace, it leaves that trace and runs at once.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not is_tracing():
            return function(*args, **kwargs)
        refusal = ValueError(
            f"{function.__name__} computes on the host, so its arguments cannot be traced. Call it "
            "outside jit, vmap and grad, in a Python loop for several values."
        )
        if is_traced(args, kwargs):
            raise refusal
        try:
            with jax.core.eval_context():
                return function(*args, **kwargs)
        # A user's function may close over a traced value.
        except (jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError) as error:
            raise refusal from error

    return call


def float_dtype(*values: Any) -> np.dtype:
    """The precision of the first value that has one, at least float32; otherwise JAX's default."""
    for value in values:
        typed = isinstance(value, jax.Array | np.ndarray | np.generic)
        floating = typed and jnp.issubdtype(value.dtype, jnp.floating)
        if floating and not getattr(value, "weak_type", False):
            return jax.dtypes.canonicalize_dtype("f8" if value.dtype.itemsize >= 8 else "f4")
    return jax.dtypes.canonicalize_dtype(float)


def require_real(dtype: np.dtype, name: str) -> None:
    """Refuse text, objects, booleans and complex numbers."""
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise ValueError(f"{name} must hold real numbers, but its type is {dtype}.")


def as_real(value: Any, name: str, dtype: Any) -> Float[Any, "..."]:
    """An array of `dtype`. Host values stay in NumPy, so they can be checked inside a trace."""
    if is_traced(value):
        array = jnp.asarray(value)
        require_real(array.dtype, name)
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    host = np.asarray(value)
    require_real(host.dtype, name)
    with np.errstate(over="ignore"):
        return host.astype(dtype, copy=False)


def as_finite(value: Any, name: str, dtype: Any) -> Float[Any, "..."]:
    """As `as_real`, refusing NaN and infinity."""
    array = as_real(value, name, dtype)
    if is_traced(array):
        return array
    finite = np.isfinite(array)
    if not finite.all():
        index = first_index(~finite)
        where = f" at index {list(index)}" if index else ""
        raise ValueError(f"{name} must be finite in {array.dtype}, but is {array[index]}{where}.")
    return array


def as_state(value: Any, name: str = "x0", dtype: Any = None) -> Float[Any, "..."]:
    """A finite, non-empty state in float32 or wider."""
    state = as_finite(value, name, float_dtype(value) if dtype is None else dtype)
    if state.size == 0:
        raise ValueError(f"{name} is empty (shape {state.shape}). Give at least one coordinate.")
    return state


def as_scalar(value: Any, name: str) -> Float[Any, ""]:
    """One finite number, as a NumPy float64 so that a new value does not recompile."""
    scalar = as_finite(value, name, np.float64)
    if scalar.ndim:
        raise ValueError(
            f"{name} must be one number, but has shape {scalar.shape}. Use jax.vmap for several."
        )
    return scalar if is_traced(scalar) else np.float64(scalar)


def as_count(value: Any, name: str, most: int, least: int = 1) -> int:
    """A Python integer in [least, most]."""
    if is_traced(value):
        raise ValueError(f"{name} sets array sizes, so it cannot be traced. Make it static.")
    if isinstance(value, bool) or not np.issubdtype(np.asarray(value).dtype, np.integer):
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")
    if not least <= value <= most:
        raise ValueError(f"{name} must be at least {least} and at most {most:,}, not {value}.")
    return operator.index(value)


def as_fraction(value: float, name: str) -> float:
    """A number strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {value}.")
    return float(value)


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from `jax.random.key` or `jax.random.PRNGKey`."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise ValueError(f"key must be a JAX key, such as jax.random.key(0), not {key!r}.")
    if key.ndim:
        raise ValueError(f"key must be one key, but has shape {key.shape}. Use jax.vmap for many.")
    return key


def first_index(mask: Any) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def from_torch(value: Any) -> Any:
    """A tensor, or a list of them, as a NumPy array of the same type. Anything else is unchanged.

    The tensor may be on any device, and may require gradients. This is the package's one adapter
    for PyTorch's tensors, and it does not import PyTorch.
    """
    if isinstance(value, list | tuple) and value and _is_tensor(value[0]):
        return np.stack([from_torch(each) for each in value])
    if not _is_tensor(value):
        return value
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype.startswith(("bfloat16", "float8")):
        # PyTorch cannot export these types, but float32 holds their values exactly.
        return value.detach().float().numpy(force=True).astype(getattr(jnp, dtype))
    return value.numpy(force=True)


def _is_tensor(value: Any) -> bool:
    return type(getattr(value, "dtype", None)).__module__ == "torch"
