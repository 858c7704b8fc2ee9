import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vpsde_jax as vp

TS = [0.1, 1.0]
PATHS = 300_007

WORKER = """
import json, os, sys
import jax
if len(sys.argv) > 1:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), heartbeat_timeout_seconds=5)
import numpy as np, vpsde_jax as vp

def progress(done, total):
    if sys.argv[2:] == ["1", "die"]:
        os._exit(9)

run = dict(key=jax.random.key(0), steps=20)
found = vp.estimate_moments(vp.Linear(), [1, -2], [0.1, 1], paths=300_007, progress=progress, **run)
if len(sys.argv) == 1:
    whole = vp.simulate(vp.Linear(), [1, -2], [0.1, 1], paths=99, **run)
    sharded = vp.simulate(vp.Linear(), [1, -2], [0.1, 1], paths=99, devices=jax.devices(), **run)
    assert [len(shard.data) for shard in sharded.addressable_shards] == [33] * 3
    np.testing.assert_allclose(sharded, whole, atol=1e-6)
moments = [found.mean.tolist(), found.variance.tolist()]
print("RESULT", json.dumps([jax.device_count(), found.count, *moments]))
"""


@pytest.fixture(scope="module")
def expected():
    paths = vp.simulate(vp.Linear(), [1, -2], TS, key=jax.random.key(0), paths=PATHS, steps=20)
    paths = np.asarray(paths, float)
    return paths.mean(axis=0), paths.var(axis=0, ddof=1)


def start_worker(*arguments, devices=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", WORKER, *arguments]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def run_pair(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [start_worker(address, number, *arguments) for number in "01"]
    try:
        return [(*worker.communicate(timeout=120), worker.returncode) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def assert_result(output, errors, devices, expected):
    assert "RESULT" in output, errors
    found = json.loads(output.partition("RESULT")[2].splitlines()[0])
    assert found[:2] == [devices, PATHS]
    assert_allclose(found[2:], expected, 2e-6, 2e-7)


def test_one_device(expected):
    calls = []
    found = vp.estimate_moments(
        vp.Linear(),
        [1, -2],
        TS,
        key=jax.random.key(0),
        paths=PATHS,
        steps=20,
        progress=lambda *call: calls.append(call),
    )
    assert calls[-1] == (found.count, PATHS) == (PATHS, PATHS)
    assert_allclose([found.mean, found.variance], expected, 2e-6, 2e-7)


def test_three_devices(expected):
    assert_result(*start_worker(devices=3).communicate(timeout=120), 3, expected)


def test_two_processes(expected):
    for output, errors, _ in run_pair():
        assert_result(output, errors, 2, expected)


def test_a_dead_process_ends_the_other_with_an_error():
    (output, _, status), (_, _, killed) = run_pair("die")
    assert killed == 9
    assert status != 0
    assert "RESULT" not in output


def test_a_large_x0_does_not_swamp_the_variance(key):
    small, large = (
        vp.estimate_moments(vp.Linear(), x0, [0.01], key=key, paths=5000, steps=10)
        for x0 in (0.0, 1e4)
    )
    assert_allclose(large.variance, small.variance, 1e-6)
    paths = vp.simulate(vp.Linear(), 1e4, [0.01], key=key, paths=5000, steps=10)
    assert_allclose(
        vp.verify.compare(paths, vp.Linear(), 1e4, [0.01]).variance, small.variance, 2e-3
    )


@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=30), st.integers(1, 2))
def test_merging_loses_nothing(values, cut):
    values = 1e6 + np.array(values)
    merged = vp.Moments.of(values[:cut]).merge(vp.Moments.of(values[cut:]))
    assert_allclose([merged.mean, merged.variance], [values.mean(), values.var(ddof=1)], 1e-8, 1e-8)
