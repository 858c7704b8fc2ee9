"""What only a real process shows: its status, its streams and its signals."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

VPSDE = [sys.executable, "-m", "vpsde_jax"]


@pytest.mark.parametrize(
    ("variable", "value"), [("JAX_PLATFORMS", "cuda"), ("XLA_FLAGS", "--xla_no_such_flag=1")]
)
def test_an_environment_that_jax_rejects_is_no_verdict(variable, value):
    environment = os.environ | {variable: value, "CUDA_VISIBLE_DEVICES": ""}
    command = [*VPSDE, "verify", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 4, result.stderr
    message = json.loads(result.stdout)["error"]
    assert f"{variable}={value!r}" in message
    assert result.stderr.splitlines()[-1] == f"Error: {message}"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is full.")
def test_streams_that_cannot_be_written_are_no_verdict():
    with open("/dev/full", "w") as full:
        command = [*VPSDE, "schedule", "--json"]
        assert subprocess.run(command, stdout=full, stderr=full, timeout=120).returncode == 2


def status_after_signal(number, preparation, arguments, folder):
    """Signal the command after `preparation`, which is Python, has printed a line."""
    script = f"""
import signal, time, numpy, vpsde_jax.cli
signal.signal({int(number)}, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
{preparation}
vpsde_jax.cli.main()
"""
    command = [sys.executable, "-u", "-c", script, *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
        try:
            assert process.stdout.readline().strip() in (b"running", b"writing")
            time.sleep(1)
            process.send_signal(number)
            return process.wait(timeout=20)
        finally:
            process.kill()


COMPUTE_FOREVER = """
import jax
def moments(*_, **__):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
    loop(0.0)
    print("running")
    numpy.asarray(loop(1.0))
vpsde_jax.verify.moments = moments
"""
WRITE_SLOWLY = """
def savez(file, **_):
    file.write(b"half")
    print("writing")
    time.sleep(600)
numpy.savez = savez
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals.")
def test_ctrl_c_does_not_wait_for_the_kernel(tmp_path):
    assert status_after_signal(signal.SIGINT, COMPUTE_FOREVER, "verify", tmp_path) == 130


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals.")
def test_termination_during_a_write_leaves_the_old_file(tmp_path):
    (tmp_path / "paths.npz").write_text("old")
    arguments = "simulate --force --paths 2"
    assert status_after_signal(signal.SIGTERM, WRITE_SLOWLY, arguments, tmp_path) == 143
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("paths.npz", "old")]
