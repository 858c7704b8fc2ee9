"""The kernels on committed and sharded inputs, in a caller's mesh, and in the debugging modes."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from calls import CALLS, inputs
from numpy.testing import assert_allclose


@pytest.mark.parametrize("name", ["simulate", "solve_path", "marginal", "reverse", "verdict"])
def test_debugging_modes_change_nothing(name):
    expected = CALLS[name](*inputs())
    with jax.disable_jit(), jax.debug_key_reuse(True), jax.debug_nans(True):
        assert_allclose(CALLS[name](*inputs()), expected, 1e-4, 1e-5)


# `python tests/support/calls.py PLACEMENT` tries every call in a placement, which takes minutes.
@pytest.mark.parametrize(
    "line",
    [
        "committed simulate bridge estimate_moments",
        "auto devices mixture",
        "explicit tiles marginal compare verdict",
        "shard_map gradient solve_path",
    ],
)
def test_two_devices_change_nothing(line):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, Path(__file__).parents[1] / "support" / "calls.py", *line.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
