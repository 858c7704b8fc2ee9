"""The kernels on committed and sharded inputs, in a caller's mesh, and in the debugging modes."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from calls import CALLS, inputs
from numpy.testing import assert_allclose

MODES = {
    "disable_jit": jax.disable_jit,
    "debug_key_reuse": lambda: jax.debug_key_reuse(True),
    "debug_nans": lambda: jax.debug_nans(True),
}


@pytest.mark.parametrize("name", CALLS)
def test_debugging_modes_change_nothing(name):
    expected = CALLS[name](*inputs())
    for mode, context in MODES.items():
        with context():
            assert_allclose(CALLS[name](*inputs()), expected, 1e-4, 1e-5, err_msg=mode)


@pytest.mark.parametrize("placement", ["committed", "auto", "explicit", "shard_map"])
def test_two_devices_change_nothing(placement):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, Path(__file__).with_name("calls.py"), placement]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
