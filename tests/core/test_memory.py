import sys
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from vpsde_jax._core import memory
from vpsde_jax.cli import app

GB = 10**9


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(
    ("flag", "resource", "used"), [("-v", "RLIMIT_AS", "vms"), ("-d", "RLIMIT_DATA", "data")]
)
def test_the_processs_limits_count(flag, resource, used):
    process, resource = psutil.Process(), getattr(psutil, resource)
    soft, hard = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), used) + GB // 2, hard))
    try:
        memory.require_host_memory("This", 3 * GB // 10, "")
        with pytest.raises(ValueError, match=rf"ulimit {flag}\) has room for 0\.[45]"):
            memory.require_host_memory("This", 4 * GB // 10, "")
    finally:
        process.rlimit(resource, (soft, hard))


def test_the_machines_free_memory_counts_with_128_mib_to_spare(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**27 + 2**25))
    memory.require_host_memory("This", 2**25, "")
    with pytest.raises(ValueError, match="this machine has room for 0.17 GB"):
        memory.require_host_memory("This", 2**25 + 1, "")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["simulate", "--paths", "40000000", "--json"])
    assert result.exit_code == 2
    assert "this machine has room" in result.stdout


def test_accelerators_count_in_place_of_the_host(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": GB})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    memory.require_memory((2, GB // 4), np.float32, "", devices=2)
    with pytest.raises(ValueError, match="needs 2.00 GB .* the device has room for 1.00 GB"):
        memory.require_memory((2, GB // 4), np.float32, "")


def version_1(folder, limit, usage, cached):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": usage,
        f"memory/{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {cached}",
    }


def version_2(folder, limit, usage, cached):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": usage,
        f"{folder}/memory.stat": f"anon 1\nactive_file {cached}\ninactive_file 0",
    }


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2(".", GB, 9 * GB // 10, 4 * GB // 10)),
        ("0::/job/step", version_2("job", GB, GB // 2, 0) | version_2("job/step", "max", 1, 0)),
        ("5:cpu:/\n4:memory:/job\n0::/", version_1("job", 2 * GB, 2 * GB, GB // 2)),
        ("4:memory:/docker/hidden", version_1(".", GB, GB // 2, 0)),
        ("0::/", {"memory.max": GB, "memory.current": GB // 2}),  # A sandbox has no memory.stat.
    ],
)
def test_a_containers_limit_counts(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_MOUNT", tmp_path)
    memory.require_host_memory("This", 3 * GB // 10, "")
    with pytest.raises(ValueError, match=r"container's limit .* 0\.50 GB\. Use less"):
        memory.require_host_memory("This", GB // 2, "Use less.")


def test_an_output_beyond_any_machine_is_refused():
    with pytest.raises(ValueError, match=r"8,000,000\.\d\d GB"):
        memory.require_memory((10**15,), np.float64, "")
