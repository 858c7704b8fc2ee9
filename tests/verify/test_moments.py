import json
from dataclasses import replace

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vpsde_jax as vp
from vpsde_jax._noise.source import PathKeys
from vpsde_jax._stepping.terms import Forward

LINEAR = vp.Linear()
SCHEDULES = {
    "linear": lambda: LINEAR,
    "from zero": lambda: vp.Linear(0, 20),
    "constant": lambda: vp.Linear(2, 2, t_max=3),
    "scaled": vp.ScaledLinear,
    "cosine": vp.Cosine,
    "sigmoid": vp.Sigmoid,
    "table": lambda: vp.Discrete(oracles.SD_BETAS),
    "zero SNR": lambda: vp.ddpm.discretize(vp.Cosine(), 1000),
    "beta": lambda: vp.FromBeta(lambda t: 1 + 9 * t**2),
    "alpha bar": lambda: vp.FromAlphaBar(lambda t: 1 - t),
    "log-SNR": lambda: vp.FromLogSNR(lambda t: 4 - 10 * t),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_defaults_pass(name, key):
    vp.verify.moments(SCHEDULES[name](), key=key).assert_passed()


def test_the_report(key):
    report = vp.verify.moments(LINEAR, key=key)
    assert_allclose([report.detectable["mean"], report.detectable["std"]], [0.03, 0.022], 0.03)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["verdict"], data["settings"]["paths"]) == ("pass", 65_536)
    early = data["rows"][1]
    expected = oracles.scheme_law(oracles.euler, np.arange(11) / 1000)[1, -1]
    assert_allclose([early["closed_form"], early["scheme"]], [0.00199301131, expected], 1e-6)
    assert early["closed_form_z"] < -3
    assert "closed_form" in repr(report)


@pytest.mark.parametrize(
    "options",
    [
        {"paths": 2**22},
        {
            "x0": np.linspace(-1, 1, 3072).reshape(32, 32, 3),
            "paths": 400,
            "steps": 16,
            "solver": vp.Exact(),
        },
        {"x0": 1e4, "solver": vp.Exact()},
        {"ts": [0, 0.3, 0.3], "solver": diffrax.ShARK(), "steps": 50},
        {"key": jax.random.key(0, impl="philox2x32")},
    ],
)
def test_other_runs_pass(options, key):
    vp.verify.moments(LINEAR, **{"key": key} | options).assert_passed()


@pytest.mark.parametrize("steps", [4, 12])
def test_few_steps_fail_as_bias(steps, key):
    report = vp.verify.moments(LINEAR, key=key, steps=steps, paths=64)
    assert (report.verdict, report.cause) == ("fail", "bias")
    assert f"{report.steps_needed} steps" in report.message
    with pytest.raises(AssertionError, match="at t = .*coordinate"):
        report.assert_passed()
    assert vp.verify.moments(LINEAR, key=key, steps=report.steps_needed)


@pytest.mark.parametrize("paths", [1, 2, 64])
def test_few_paths_are_inconclusive(paths, key, capsys):
    report = vp.verify.moments(LINEAR, key=key, paths=paths)
    assert report.verdict == "inconclusive"
    assert not report
    assert "closed_form" in capsys.readouterr().err
    assert vp.verify.moments(LINEAR, key=key, paths=report.paths_needed)


class Planted(vp.Schedule):
    """A type of its own for each bug, so that no compiled code is shared with other tests."""

    bug: str = eqx.field(static=True)
    t_max = 1.0

    def beta(self, t):
        return LINEAR.beta(t)

    def gamma(self, t):
        return LINEAR.gamma(t)


@pytest.mark.parametrize(("method", "factor"), [("drift", 2), ("drift", -1), ("diffusion", 1.1)])
def test_a_planted_bug_in_a_term_fails(method, factor, key, monkeypatch):
    original = getattr(Forward, method)
    monkeypatch.setattr(Forward, method, lambda *arguments: factor * original(*arguments))
    monkeypatch.setattr("vpsde_jax.convergence._bias._CAPACITIES", ())
    assert vp.verify.moments(Planted(f"{method} {factor}"), key=key).cause == "bias"


def test_a_planted_bug_in_the_keys_fails(key, monkeypatch):
    def repeating(keys, count, take=PathKeys.take):
        numbers = (keys.first + jnp.arange(count, dtype=jnp.uint32)) % 60_000
        return [word[numbers] for word in take(replace(keys, first=np.uint32(0)), 60_000)]

    monkeypatch.setattr(PathKeys, "take", repeating)
    report = vp.verify.moments(LINEAR, key=key, paths=65_533)
    assert report.cause == "repeats"
    assert "Mismatch" in report.message


def test_compare_matches_scipy_and_has_gradients(rng):
    ts, x0 = np.array([0, 0.2]), np.array([1.0, 3.0])
    samples = oracles.exact_paths(rng, 200, x0, ts)
    found = vp.verify.compare(samples, LINEAR, x0, ts)
    alpha = np.exp(-oracles.gamma(0.2))
    z = (samples[:, 1] - alpha * x0) / np.sqrt(1 - alpha**2)
    assert_allclose(found.mean_z, [[0, 0], z.mean(axis=0) * 200**0.5], atol=1e-4)
    assert_allclose(
        found.variance_z[1],
        stats.norm.ppf(stats.chi2.cdf(199 * z.var(axis=0, ddof=1), 199)),
        atol=0.02,
    )
    slope = jax.grad(lambda x0: vp.verify.compare(samples[:, 1:], LINEAR, x0, ts[1:]).mean_z.sum())(
        x0
    )
    assert_allclose(slope, -alpha * np.sqrt(200 / (1 - alpha**2)), 1e-5)
