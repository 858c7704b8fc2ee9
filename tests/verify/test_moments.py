"""`verify.moments`. Runs share their shapes where they can, since each new one compiles."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax._kernel import threads
from vpsde_jax._noise.source import PathKeys
from vpsde_jax._stepping.terms import Forward
from vpsde_jax.verify._moments import default_euler_is_within

LINEAR = vp.Linear()
# Those at which the default times or Euler's steps meet something special.
SCHEDULES = {
    "β from zero": lambda: vp.Linear(0, 20),
    "another end": lambda: vp.Linear(2, 2, t_max=3),
    "β to infinity": vp.Cosine,
    "table": lambda: vp.Discrete(oracles.SD_BETAS),
    "zero SNR": lambda: vp.ddpm.discretize(vp.Cosine(), 1000),
    "noise at the start": lambda: vp.FromLogSNR(lambda t: 4 - 10 * t),
}
EARLY_VARIANCE = -np.expm1(-2 * oracles.gamma(0.01))
EULERS_VARIANCE = oracles.scheme_law(oracles.euler, np.arange(11) / 1000)[1, -1]
EARLY_BIAS = np.sqrt(EULERS_VARIANCE / EARLY_VARIANCE) - 1


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_defaults_pass(name, key):
    vp.verify.moments(SCHEDULES[name](), key=key).assert_passed()


def test_the_report(key):
    report = vp.verify.moments(LINEAR, key=key)
    assert_allclose([report.detectable["mean"], report.detectable["std"]], [0.03, 0.022], 0.03)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["verdict"], data["settings"]["paths"]) == ("pass", 65_536)
    early = data["rows"][1]
    assert_allclose(
        [early["closed_form"], early["scheme"]], [EARLY_VARIANCE, EULERS_VARIANCE], 1e-6
    )
    assert early["closed_form_z"] < -3
    assert_allclose(early["bias"], EARLY_BIAS, atol=1e-4)
    assert "closed_form" in repr(report) and "Its bias is within 0.05σ" in report.message


def test_a_long_run_of_images_streams_its_moments(key, monkeypatch):
    monkeypatch.setattr("vpsde_jax.verify._statistics.evidence._HEAD_NUMBERS", 2**15)
    x0, done = 1e4 * np.linspace(-1, 1, 192).reshape(8, 8, 3), []
    options = {"solver": vp.Exact(), "steps": 16, "progress": lambda *counts: done.append(counts)}
    report = vp.verify.moments(LINEAR, x0, [0, 0.3, 0.3], key=key, paths=1000, **options)
    assert report.passed and "1,000 paths" in report.message, report
    assert done[-1] == (1000, 1000)


def test_too_few_steps_fail_as_bias(key):
    report = vp.verify.moments(LINEAR, key=key, tolerance=0.02)
    assert (report.verdict, report.cause, report.paths_needed) == ("fail", "bias", None)
    assert f"with 1,000 steps, its std is off by {EARLY_BIAS:.3g}σ at t = 0.01" in report.message
    assert f"{report.steps_needed:,} steps" in report.message
    assert vp.verify.moments(LINEAR, key=key, tolerance=-1.01 * EARLY_BIAS).cause is None


def test_an_unstable_grid_is_judged_and_its_remedy_counts_equal_steps(key):
    grid = [0, 0.01, 0.1, 0.5, 1]
    report = vp.verify.moments(LINEAR, key=key, steps=grid, paths=1)
    assert "grid of 4 steps" in report.message
    assert f"{report.steps_needed} equal steps" in report.message
    assert json.loads(json.dumps(report.to_dict()))["settings"]["steps"] == grid


def test_the_default_s_bias_is_that_of_the_start_furthest_from_zero():
    # At t = 0.1, Euler's mean is 0.0014σ off for each unit of x₀.
    assert default_euler_is_within(LINEAR, [1.0, -10.0], [0.1, 1.0], 0.05)
    assert not default_euler_is_within(LINEAR, [1.0, -100.0], [0.1, 1.0], 0.05)


def test_few_paths_are_inconclusive(key):
    report = vp.verify.moments(LINEAR, key=key, paths=2)
    assert report.verdict == "inconclusive"
    assert 2 < report.paths_needed < 65_536  # Which pass.


def test_a_bias_that_no_step_count_cures_is_still_a_verdict(key, monkeypatch):
    def unreachable(*_, **__):
        raise ValueError("No count will do.")

    monkeypatch.setattr("vpsde_jax.verify._moments.steps_needed", unreachable)
    report = vp.verify.moments(LINEAR, key=key, tolerance=0.02)
    assert (report.cause, report.steps_needed) == ("bias", None)
    assert report.message.endswith("No count will do.")


@pytest.mark.parametrize(("term", "factor"), [("drift", -1), ("diffusion", 1.1)])
def test_a_planted_bug_in_the_sde_fails(term, factor, key, monkeypatch):
    class Fresh(vp.Linear):
        """A type of its own, so that no other test's compiled code serves."""

    original = getattr(Forward, term)
    monkeypatch.setattr(Forward, term, lambda *arguments: factor * original(*arguments))
    monkeypatch.setattr("vpsde_jax.verify._moments.steps_needed", lambda *_, **__: 1)
    assert vp.verify.moments(Fresh(), key=key).cause == "bias"


def test_a_planted_bug_in_the_keys_fails(key, monkeypatch):
    def repeating(keys, count, take=PathKeys.take):
        numbers = (keys.first + jnp.arange(count, dtype=jnp.uint32)) % 60_000
        return [word[numbers] for word in take(replace(keys, first=np.uint32(0)), 60_000)]

    monkeypatch.setattr(PathKeys, "take", repeating)
    # No program is read from the cache, and the faulty one does not enter it.
    monkeypatch.setattr(threads, "_program", threads._program.__wrapped__)
    report = vp.verify.moments(LINEAR, key=key, paths=65_533)
    assert report.cause == "repeats"
    assert "Mismatch" in report.message
