"""Whether a floating-point type can hold both a state's mean and its noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from .._core.inputs import is_traced

# Rounding by σ/8 adds 0.13% to the variance.
_COARSEST = 1 / 8


def unresolved(magnitude: Float[Any, " t"], std: Float[Any, " t"], dtype: Any) -> Bool[Any, " t"]:
    """At each time, whether rounding at `magnitude` would distort noise of size `std`."""
    return (std > 0) & (float(jnp.finfo(dtype).eps) * magnitude > _COARSEST * std)


def require_resolved(
    magnitude: Float[Any, " t"], std: Float[Any, " t"], dtype: Any, ts: Float[Any, " t"]
) -> None:
    """Refuse concrete input whose noise would be lost to rounding."""
    if is_traced(magnitude, std, ts):
        return
    magnitude, std = np.asarray(magnitude), np.asarray(std)
    if (lost := unresolved(magnitude, std, dtype)).any():
        worst = lost.argmax()
        raise ValueError(
            f"x0 is too large for {np.dtype(dtype)} to resolve the noise: at t = {ts[worst]:g}, "
            f"σ = {std[worst]:.3g} and rounding moves x by about "
            f"{float(jnp.finfo(dtype).eps) * magnitude[worst]:.3g}. Scale x0 down, save later, or "
            "use a wider type (for float64, enable x64 in JAX or pass --float64)."
        )
