"""What `simulate` adds to the kernel. Solvers and grids are the subject of tests/stepping."""

import sys
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax._kernel.simulate import prepare, run_plan

LINEAR, X0, TS = vp.Linear(2, 2), np.float32([1, -2]), [0.5, 1.0]
STEEP = vp.Linear(2000, 2000)
simulate = partial(vp.simulate, steps=4)


def test_each_row_gets_its_own_mean_and_the_noise_of_its_key(key):
    rows = np.float32([[1, -2], [3, 0], [0, 0]])
    # With β = 2, each Euler step of ¼ multiplies by ¾.
    means = np.array([0.75**2, 0.75**4])[:, None] * rows[:, None]
    from_one = np.asarray(simulate(LINEAR, X0, TS, key=key, paths=3))
    assert_allclose(simulate(LINEAR, rows, TS, key=key) - means, from_one - means[0], atol=1e-6)


def test_a_short_run_is_the_same_with_its_plan_apart(key):
    apart = run_plan(prepare(LINEAR, X0, TS, 4, None), key, 3)
    assert_allclose(simulate(LINEAR, X0, TS, key=key, paths=3), apart, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "x0", "message"), [(STEEP, X0, "is unstable"), (LINEAR, 1e9 * X0, "too large")]
)
def test_a_failed_check_raises_or_under_a_trace_gives_nan(schedule, x0, message, key, monkeypatch):
    with pytest.raises(ValueError, match=message):
        simulate(schedule, x0, TS, key=key, paths=3)
    # As under a trace, where the checks cannot be read, but with no new program to compile.
    monkeypatch.setattr(sys.modules[prepare.__module__], "is_traced", lambda _: True)
    assert np.isnan(prepare(schedule, x0, TS, 4, None).means).all()


def test_a_caller_can_allow_steps_that_blow_up():
    plan = prepare(STEEP, X0, TS, 4, None, stable_only=False)
    assert_allclose(plan.means[0], 249**2 * X0, 1e-5)


@pytest.mark.parametrize(
    ("x0", "options", "message"),
    [
        (1.0, {}, "x0 is one number"),
        (X0, {"paths": 0}, "paths must be at least 1"),
        (X0, {"paths": 3, "devices": jax.devices()[:1] * 2}, "do not divide evenly over 2"),
        (X0, {"paths": 3, "devices": []}, "do not divide evenly over 0"),
    ],
)
def test_bad_counts_are_refused(x0, options, message, key):
    with pytest.raises(ValueError, match=message):
        simulate(LINEAR, x0, TS, key=key, **options)


def test_an_output_beyond_any_machine_is_refused(key):
    plan = prepare(LINEAR, X0, TS, 4, None)._replace(means=np.zeros((2, 10**5), "f4"))
    with pytest.raises(ValueError, match="GB of memory.*estimate_moments"):
        run_plan(plan, key, 10**9)
    with pytest.raises(ValueError, match="GB of memory.*Save fewer times"):
        prepare(LINEAR, np.zeros(10**7, "f4"), np.linspace(0.1, 1, 10**6), 4, None)


def test_a_long_run_has_loops_of_fixed_length_and_little_scratch(key):
    # Tiles keep the scratch small. On a GPU, a loop whose length is data waits for the host.
    run = jax.jit(partial(vp.simulate, paths=10**6, solver=vp.Exact()))
    program = run.lower(vp.Discrete([0.1, 0.2]), 1.0, np.linspace(0.1, 1, 1000), key=key).compile()
    loops = [line for line in program.as_text().splitlines() if " while(" in line]
    assert loops
    assert all("known_trip_count" in line for line in loops)
    assert program.memory_analysis().temp_size_in_bytes < 2**25 or jax.default_backend() != "cpu"
