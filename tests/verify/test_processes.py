"""Verdicts on samples of every process, and on grids of times."""

import json

import numpy as np
import pytest
from oracles import gamma

import vpsde_jax as vp

TS = np.array([0.0, 0.1, 0.2, 0.9])
ALPHA, ONE = np.exp(-gamma(TS)), np.ones(4)
PROCESSES = [
    (vp.SubVP(vp.Linear()), ALPHA, 1 - ALPHA**2),
    (vp.VE(), ONE, 0.01 * 5000**TS),
    (vp.EDM(), ONE, TS),
    (vp.RectifiedFlow(), 1 - TS, TS),
    (vp.Unscaled(vp.Linear()), ONE, np.sqrt(ALPHA**-2 - 1)),
]


@pytest.mark.parametrize(("schedule", "alpha", "sigma"), PROCESSES)
def test_paths_of_every_process_are_judged_both_ways(rng, schedule, alpha, sigma):
    x0, noise = rng.standard_normal((1000, 64)), rng.standard_normal((1000, 4, 64))
    # x/α is x₀ plus a Brownian motion on the clock (σ/α)².
    steps = np.sqrt(np.diff((sigma / alpha) ** 2, prepend=0))[:, None] * noise
    paths = alpha[:, None] * (x0[:, None] + steps.cumsum(axis=1))
    vp.verify.samples(paths, schedule, x0, TS, trajectories=True).assert_passed()
    redrawn = alpha[:, None] * x0[:, None] + sigma[:, None] * noise
    vp.verify.samples(redrawn, schedule, x0, TS).assert_passed()
    assert vp.verify.samples(redrawn, schedule, x0, TS, trajectories=True).cause == "times"


def test_a_grid_is_judged_and_its_remedy_counts_equal_steps(key):
    schedule, x0, ts = vp.VE(), np.float32([1, -0.5]), [0.0, 0.5, 1.0]
    grid = vp.time_grid(schedule, 10, "quadratic")
    report = vp.verify.moments(schedule, x0, ts, key=key, steps=list(grid))
    assert "grid of 10 steps" in report.message
    assert f"{report.steps_needed} equal steps" in report.message
    assert json.loads(json.dumps(report.to_dict()))["settings"]["steps"] == grid.tolist()
    paths = vp.simulate(schedule, x0, ts, key=key, paths=65_536, steps=grid)
    vp.verify.samples(paths, schedule, x0, ts, steps=grid, trajectories=True).assert_passed()
    assert vp.verify.samples(paths, schedule, x0, ts, steps=10).verdict == "fail"


def test_infinite_noise_is_refused():
    with pytest.raises(ValueError, match="σ is infinite at t = 1"):
        vp.verify.samples(np.ones((9, 1)), vp.Unscaled(vp.RectifiedFlow()), 1.0, [1.0])
