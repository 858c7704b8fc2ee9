"""Refuse work that cannot fit in memory."""

import math
from typing import Any

import jax
import numpy as np
import psutil


def require_memory(shape: tuple[int, ...], dtype: Any, remedy: str, devices: int = 1) -> None:
    """Refuse an output that cannot fit, before the system kills the process for trying."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed < 2**28:
        return  # Asking the system would take longer than a small run.
    accelerator = jax.local_devices()[0].memory_stats()
    available = accelerator["bytes_limit"] * devices if accelerator else _host_memory()
    if needed > available:
        raise ValueError(
            f"An output of shape {shape} takes {needed / 1e9:,.1f} GB, and memory holds "
            f"{available / 1e9:,.1f} GB. {remedy}"
        )


def _host_memory() -> int:
    return psutil.virtual_memory().available * jax.process_count()
