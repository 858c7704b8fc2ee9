"""With no `steps` and no `solver`, the std at every save is within 5% of σ."""

import json
import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracles import DDPM_BETAS, SD_BETAS
from typer.testing import CliRunner

import vpsde_jax as vp
from vpsde_jax.cli import app

PATHS = 4096
# Six standard errors of a sample's std.
SAMPLING = 6 / (2 * PATHS) ** 0.5


def cosine(t):
    return np.cos((t + 0.008) / 1.008 * np.pi / 2) ** 2


def linear(high):
    return vp.Linear(0.1, high), lambda t: 0.1 * t + (high - 0.1) * t**2 / 2


def table(betas):
    with np.errstate(divide="ignore"):
        totals = np.append(0, -np.log1p(-betas).cumsum())
    return vp.Discrete(betas), lambda t: np.interp(t, np.arange(1001) / 1000, totals)


def zero_snr(betas):
    alpha = np.append(1, np.cumprod(1 - betas) ** 0.5)
    alpha[1:] = (alpha[1:] - alpha[-1]) * alpha[1] / (alpha[1] - alpha[-1])
    return 1 - (alpha[1:] / alpha[:-1]) ** 2


def preserving(schedule, decay):
    return schedule, lambda t: np.sqrt(-np.expm1(-decay(t)))


def sub_vp(schedule, decay):
    return vp.SubVP(schedule), lambda t: -np.expm1(-decay(t))


def unscaled(schedule, decay):
    return vp.Unscaled(schedule), lambda t: np.sqrt(np.expm1(decay(t)))


COSINE_BETAS = np.minimum(
    1 - cosine(np.arange(1, 1001) / 1000) / cosine(np.arange(1000) / 1000), 0.999
)
TABLES = [
    (DDPM_BETAS, 1),
    (SD_BETAS, 1),
    (COSINE_BETAS, 1),
    (zero_snr(SD_BETAS), 0.9989),
    (np.linspace(1e-4, 0.1, 1000), 1),
]
# Each is a schedule, its σ, and the latest time to save.
PROCESSES = {
    "linear": st.floats(0, 4).map(lambda power: (*preserving(*linear(10**power)), 1)),
    "cosine": st.just((*preserving(vp.Cosine(), lambda t: np.log(cosine(0) / cosine(t))), 0.999)),
    "edm": st.just((vp.EDM(), lambda t: t, 80)),
    "flow": st.just((vp.RectifiedFlow(), lambda t: t, 0.999)),
    "ve": st.just((vp.VE(), lambda t: 0.01 * 5000**t, 1)),
} | {
    form.__name__: st.sampled_from([(*form(*table(betas)), end) for betas, end in TABLES])
    for form in (preserving, sub_vp, unscaled)
}
SHARES = st.sampled_from([0, 1e-6, 1]) | st.floats(0.01, 1) | st.floats(-6, 0).map(lambda p: 10**p)


def paths_and_std(schedule, ts, key):
    # From 0, since float32 cannot hold the earliest noise beside a mean of 1.
    paths = vp.simulate(schedule, 0.0, ts, key=key, paths=PATHS)
    return paths, vp.scheme_marginal(schedule, 0.0, ts).std


jitted_paths_and_std = jax.jit(paths_and_std)


@pytest.mark.parametrize("name", PROCESSES)
@given(data=st.data(), shares=st.lists(SHARES, min_size=4, max_size=4))
def test_the_default_std_is_within_5_percent(name, data, shares):
    schedule, sigma, end = data.draw(PROCESSES[name])
    ts, key = (np.sort(shares) * end).astype("f4"), jax.random.key(0)
    due = sigma(ts.astype(float))
    paths, std = map(np.asarray, paths_and_std(schedule, ts, key))
    assert_allclose(std, due, 0.0501)
    assert_allclose(paths.std(axis=0, dtype=float), std, SAMPLING)
    jitted_paths, jitted_std = map(np.asarray, jitted_paths_and_std(schedule, ts, key))
    assert_allclose(jitted_std, due, 0.0501)
    assert (abs(jitted_paths - paths) <= 1e-3 * due).all()


@pytest.mark.parametrize(
    ("schedule", "ts", "sigma"),
    [
        (vp.EDM(), [0.002, 0.05, 0.5, 80], [0.002, 0.05, 0.5, 80]),
        (vp.SubVP(vp.Linear()), [0, 0.001, 0.001, 1], [0, 1.0994e-4, 1.0994e-4, 1]),
        (vp.RectifiedFlow(), [0, 0.001, 0.001, 0.99], [0, 0.001, 0.001, 0.99]),
    ],
)
def test_an_early_save_has_its_noise(schedule, ts, sigma, key):
    paths = np.asarray(vp.simulate(schedule, 1.0, ts, key=key, paths=PATHS), float)
    assert_allclose(paths.std(axis=0), sigma, SAMPLING)


def test_every_function_takes_the_same_steps(key):
    problem = (vp.RectifiedFlow(), 1.0, [0, 0.001, 0.001, 0.99])
    paths = np.asarray(vp.simulate(*problem, key=key, paths=PATHS), float)
    path = vp.solve_path(*problem, key=jax.random.split(key, PATHS)[7])
    assert_allclose(path, paths[7], atol=1e-5)
    moments = vp.estimate_moments(*problem, key=key, paths=PATHS)
    assert_allclose(moments.variance, paths.var(axis=0, ddof=1), 1e-3)
    assert_allclose(vp.scheme_marginal(*problem).mean, [1, 0.999, 0.999, 0.01], 1e-5)


def test_accurate_euler_steps_keep_their_paths(key):
    problem = (vp.Linear(), 0.0, [0, 0.01, 0.5, 1])
    default = vp.simulate(*problem, key=key, paths=PATHS)
    assert_array_equal(default, vp.simulate(*problem, key=key, paths=PATHS, steps=1000))


@pytest.mark.parametrize("chosen", [{"steps": 1000}, {"solver": diffrax.Euler()}])
def test_a_chosen_scheme_is_never_replaced(chosen):
    # After k Euler steps, EDM's variance is (1 - 1/k)t².
    law = vp.scheme_marginal(vp.EDM(), 0.0, [0.08, 0.8, 0.88, 80], **chosen)
    assert_allclose(law.variance, [0, 0.9 * 0.8**2, 0.88**2 / 1.1, 0.999 * 80**2], 1e-5)


def test_euler_is_kept_up_to_5_percent():
    # Its std is 5.1% low after 10 steps, and 4.7% low after 11.
    for t, kept in [(0.8, 1), (0.88, 10 / 11)]:
        variance = vp.scheme_marginal(vp.EDM(), 0.0, [0, 0, t, 80]).variance[2]
        assert_allclose(variance, kept * t**2, 1e-5)


def test_an_infinite_beta_is_refused_only_at_the_last_save():
    with pytest.raises(ValueError, match=r"infinite at t = 1.*Exact\(\)"):
        vp.scheme_marginal(vp.RectifiedFlow(), 0.0, [0, 0, 0.5, 1])
    steep_start = vp.FromAlphaBar(lambda t: 1 - jnp.sqrt(t))
    assert_allclose(vp.scheme_marginal(steep_start, 0.0, [0.25]).variance, 0.5, 1e-5)


def test_each_member_of_a_vmap_has_its_own_steps_and_gradient(key):
    def variances(high, t):
        problem = (vp.Linear(0.1, high), 0.0, jnp.stack([t, 1.0]))
        paths = vp.simulate(*problem, key=key, paths=PATHS)
        return jnp.stack([paths[:, 0].var(), vp.scheme_marginal(*problem).variance[0]])

    # Euler is accurate, then too coarse, and then it overflows.
    highs, t = np.array([20, 100, 1e4]), np.array([0.2, 0.001, 0.01])
    slopes = jax.jit(jax.vmap(jax.jacrev(variances, (0, 1))))(highs.astype("f4"), t.astype("f4"))
    kept = np.exp(-0.1 * t - (highs - 0.1) * t**2 / 2)
    for found, due in zip(slopes, [kept * t**2 / 2, kept * (0.1 + (highs - 0.1) * t)], strict=True):
        assert_allclose(found[:, 1], due, 0.02)
    assert_allclose(slopes[0][:, 0], kept * t**2 / 2, 4 * SAMPLING)
    assert np.isfinite(slopes[1]).all()


ON_TWO_DEVICES = """
import jax, numpy as np, vpsde_jax as vp

def spread(ts):
    return vp.simulate(vp.EDM(), 0.0, ts[0], key=jax.random.key(0), paths=4096).std(axis=0)[None]

ts, rows = np.array([[0.002, 80], [40, 80]], "f4"), jax.P("rows")
mesh = jax.sharding.Mesh(jax.devices(), "rows")
found = jax.jit(jax.shard_map(spread, mesh=mesh, in_specs=rows, out_specs=rows))(ts)
np.testing.assert_allclose(found, ts, 0.07)
"""


def test_devices_that_choose_differently_do_not_wait_for_each_other():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", ON_TWO_DEVICES]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("options", "solver"),
    [
        ("--schedule edm --ts 0.002,0.05,0.5,80", "Exact"),
        ("--schedule edm --ts 0.88,1,2,80", "Euler"),  # The std is 4.7% low.
        ("--x0 100,1", "Exact"),  # Euler's mean would be 0.15σ off.
    ],
)
def test_a_default_file_passes_its_check(options, solver, tmp_path):
    file = str(tmp_path / "paths.npz")
    assert CliRunner().invoke(app, ["simulate", "-o", file, *options.split()]).exit_code == 0
    result = CliRunner().invoke(app, ["check", file])
    assert result.exit_code == 0, result.output
    with np.load(file) as stored:
        run, arrays = json.loads(str(stored["run"])), dict(stored)
    assert (run["solver"], run["steps"]) == (solver, 1000)

    np.savez(file, **arrays | {"samples": 0.9 * arrays["samples"]})
    assert CliRunner().invoke(app, ["check", file]).exit_code == 1
