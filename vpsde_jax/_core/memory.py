"""Refuse work that cannot fit in memory, before the system kills the process for trying."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

# Below this, asking the system would take a noticeable share of the run.
_SMALL_BYTES = 2**25
# Compiling, a tile of paths and a buffer for writing, which came to under 64 MiB on a CPU.
_WORKING_BYTES = 2**27

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
# By the controller named in /proc/self/cgroup, which is also its folder. Version 2 names none.
# Each has a file for the limit, a file for the usage, and a prefix on the names in memory.stat.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(shape: tuple[int, ...], dtype: Any, remedy: str, devices: int = 1) -> None:
    """Refuse an output that cannot fit on JAX's devices."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed < _SMALL_BYTES:
        return
    what = f"An output of shape {shape}"
    if accelerator := jax.local_devices()[0].memory_stats():
        _require_room(what, needed, accelerator["bytes_limit"] * devices, "the device", remedy)
    else:
        require_host_memory(what, needed // jax.process_count(), remedy)


def require_host_memory(what: str, needed: int, remedy: str) -> None:
    """Refuse to take more bytes than the machine, the process's limits or its container allow."""
    if needed < _SMALL_BYTES:
        return
    machine = (psutil.virtual_memory().available, "this machine")
    room, limit = min([machine, *_room_in_process(), *_room_in_cgroups()])
    _require_room(what, needed + _WORKING_BYTES, room, limit, remedy)


def _require_room(what: str, needed: int, room: int, limit: str, remedy: str) -> None:
    if needed > room:
        raise ValueError(
            f"{what} needs {needed / 1e9:,.2f} GB of memory, and {limit} has room for "
            f"{max(room, 0) / 1e9:,.2f} GB. {remedy}"
        )


def _room_in_process() -> Iterator[tuple[int, str]]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, taken, name in (
        (psutil.RLIMIT_AS, used.vms, "ulimit -v"),
        (psutil.RLIMIT_DATA, used.data, "ulimit -d"),
    ):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - taken, f"the process's limit ({name})"


def _room_in_cgroups() -> Iterator[tuple[int, str]]:
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        limit_file, usage_file, prefix = _CGROUP_NAMES[controller]
        # Every ancestor's limit binds. In a container, only the root may be visible.
        group = Path(own.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _CGROUP_MOUNT / controller / ancestor
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():  # With no limit, the file says "max".
                # Cached files count as usage, but the system drops them before it kills anything.
                statistics = _read(folder / "memory.stat")
                cached = re.findall(rf"\b{prefix}(?:in)?active_file (\d+)", statistics)
                room = int(limit) - int(usage) + sum(map(int, cached))
                yield room, "the container's limit (cgroup)"


def _read(path: Path) -> str:
    """The text of a system file, or none if this system lacks it or hides it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
