"""PyTorch tensors as NumPy arrays, without importing PyTorch."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def from_torch(value: Any) -> Any:
    """A tensor, or a list of them, as a NumPy array of the same type. Anything else is unchanged.

    The tensor may be on any device, and may require gradients.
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
