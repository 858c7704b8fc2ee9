import json
import subprocess
import sys

import numpy as np
import pytest

from vpsde_jax._core import memory

GB = 10**9


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_a_run_beyond_the_processs_limit_is_refused(flag, tmp_path):
    # The limit starts from what JAX has taken, which grows with the number of cores.
    resource = {"-v": "RLIMIT_AS", "-d": "RLIMIT_DATA"}[flag]
    used = {"-v": "vms", "-d": "data"}[flag]
    script = f"""
import jax, psutil, vpsde_jax.cli.simulation
jax.numpy.ones(3).sum()
process = psutil.Process()
process.rlimit(psutil.{resource}, (process.memory_info().{used} + 10**9,) * 2)
vpsde_jax.cli.main()
"""
    command = [sys.executable, "-c", script, "simulate", "--paths", "40000000", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert result.returncode == 2, result.stderr
    assert f"ulimit {flag}" in json.loads(result.stdout)["error"]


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
