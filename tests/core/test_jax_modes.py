"""The kernels on committed and sharded inputs, in a caller's mesh, and in the debugging modes."""

import os
import subprocess
import sys

import calls
import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding


@pytest.mark.parametrize("name", ["simulate", "solve_path", "marginal", "reverse", "verdict"])
def test_debugging_modes_find_nothing(name):
    with jax.disable_jit(), jax.debug_key_reuse(True), jax.debug_nans(True):
        assert np.isfinite(calls.CALLS[name](*calls.inputs())).all()


# A mesh of one device gives arrays the same types as a larger one, and a wrong type fails to trace.
@pytest.mark.parametrize("name", ["gradient", "tiles", "solve_path", "time_at"])
def test_calls_can_be_traced_inside_shard_map(name):
    mesh, (x, key) = jax.make_mesh((1,), ("batch",)), calls.inputs()
    x, keys = jax.device_put((x, key[None]), NamedSharding(mesh, calls.ROWS))
    assert jax.eval_shape(calls.on_each_shard(calls.CALLS[name], mesh), x, keys).shape[0] == 1


@pytest.mark.parametrize("name", ["tiles", "marginal", "compare", "mixture"])
def test_calls_can_be_traced_on_explicit_axes(name):
    mesh, (x, key) = jax.make_mesh((1,), ("batch",)), calls.inputs()
    with jax.set_mesh(mesh):
        assert jax.eval_shape(calls.CALLS[name], jax.device_put(x, calls.ROWS), key).size


def test_three_devices_change_nothing():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    command = [sys.executable, calls.__file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
