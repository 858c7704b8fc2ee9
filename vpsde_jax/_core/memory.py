"""Refuse work that cannot fit in memory, before the system kills the process for trying."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

# Below this, asking the system would take a noticeable share of the run.
_SMALL_BYTES = 2**25
# Compiling, a tile of paths and a buffer for writing, which came to under 64 MiB on a CPU.
_WORKING_BYTES = 2**27

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")


class _CgroupNames(NamedTuple):
    limit: str
    usage: str
    cache_prefix: str


# By the controller named in /proc/self/cgroup, which is also its folder. Version 2 names none.
_CGROUP_NAMES = {
    "": _CgroupNames("memory.max", "memory.current", ""),
    "memory": _CgroupNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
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
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        # Every ancestor's limit binds. In a container, only the root may be visible.
        group = Path(own.lstrip("/"))
        for ancestor in (group, *group.parents):
            room = _room_in_cgroup(_CGROUP_MOUNT / controller / ancestor, _CGROUP_NAMES[controller])
            if room is not None:
                yield room, "the container's limit (cgroup)"


def _room_in_cgroup(folder: Path, names: _CgroupNames) -> int | None:
    """None if the group sets no limit, or hides it."""
    try:
        limit = (folder / names.limit).read_text().strip()
        usage = int((folder / names.usage).read_text())
    except OSError:
        return None
    if limit == "max":
        return None
    # Cached files count as usage, but the kernel drops them before it kills anything.
    statistics = folder / "memory.stat"
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    cached = (f"{names.cache_prefix}active_file", f"{names.cache_prefix}inactive_file")
    return int(limit) - usage + sum(int(n) for name, n in map(str.split, lines) if name in cached)
