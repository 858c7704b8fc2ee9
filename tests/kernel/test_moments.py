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

X0, TS, PATHS = np.float32([1, -2]), [0.5, 1.0], 200_003  # Several rounds, the last cut short.
RUN = {"key": jax.random.key(0), "paths": PATHS, "steps": 4}

# One of two processes. After a first result, the second process dies in the middle of a run.
WORKER = """
import json, os, sys
import jax
address, number = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, heartbeat_timeout_seconds=5
)
import numpy as np, vpsde_jax as vp

def run(progress):
    found = vp.estimate_moments(
        vp.Linear(), np.float32([1, -2]), [0.5, 1.0],
        key=jax.random.key(0), paths=200_003, steps=4, progress=progress,
    )
    moments = [found.mean.tolist(), found.variance.tolist()]
    print("RESULT", json.dumps([jax.device_count(), found.count, *moments]), flush=True)

run(None)
run(lambda done, total: number == 1 and os._exit(9))
"""


@pytest.fixture(scope="module")
def expected():
    paths = np.asarray(vp.simulate(vp.Linear(), X0, TS, **RUN), float)
    return paths.mean(axis=0), paths.var(axis=0, ddof=1)


def test_the_moments_are_those_of_simulate(expected):
    calls = []
    found = vp.estimate_moments(vp.Linear(), X0, TS, progress=lambda *c: calls.append(c), **RUN)
    assert len(calls) > 2
    assert calls[-1] == (found.count, PATHS) == (PATHS, PATHS)
    assert_allclose([found.mean, found.variance], expected, 2e-6, 1e-6)


def test_a_large_x0_does_not_swamp_the_variance(expected):
    assert_allclose(
        vp.estimate_moments(vp.Linear(), 1e4 * X0, TS, **RUN).variance, expected[1], 2e-6
    )


def test_a_trace_is_refused():
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda key: vp.estimate_moments(vp.Linear(), X0, TS, **RUN | {"key": key}))(
            RUN["key"]
        )


def test_two_processes_agree_and_a_dead_one_ends_the_other_with_an_error(expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, number], env=environment, **pipes)
        for number in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=120) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for output, errors in outputs:
        assert output.count("RESULT") == 1, errors
        found = json.loads(output.partition("RESULT")[2].splitlines()[0])
        assert found[:2] == [2, PATHS]
        assert_allclose(found[2:], expected, 2e-6, 1e-6)
    assert workers[0].returncode != 0
    assert workers[1].returncode == 9


@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=30), st.integers(1, 2))
def test_merging_loses_nothing(values, cut):
    values = 1e6 + np.array(values)
    merged = vp.Moments.of(values[:cut]).merge(vp.Moments.of(values[cut:]))
    assert_allclose([merged.mean, merged.variance], [values.mean(), values.var(ddof=1)], 1e-8, 1e-8)
