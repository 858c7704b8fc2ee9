"""What only a real process shows: its status, its streams and its signals."""

import json
import os
import subprocess
import sys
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
