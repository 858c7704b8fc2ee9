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
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS, SD_BETAS
from typer.testing import CliRunner

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled
from vpsde_jax._stepping.grid import make_grid
from vpsde_jax._stepping.scheme import as_stepping, make_scheme
from vpsde_jax.cli import app

FLOW, PATHS = vp.RectifiedFlow(), 4096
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
    "edm": st.just((vp.EDM(), lambda t: t, 80)),
    "flow": st.just((FLOW, lambda t: t, 0.999)),
    "ve": st.just((vp.VE(), lambda t: 0.01 * 5000**t, 1)),
} | {
    form.__name__: st.sampled_from([(*form(*table(betas)), end) for betas, end in TABLES])
    for form in (sub_vp, unscaled)
}
SHARES = st.sampled_from([0, 1e-6, 1]) | st.floats(0.01, 1) | st.floats(-6, 0).map(lambda p: 10**p)


@compiled
def default_scheme(schedule, ts):
    stepper, steps = as_stepping(schedule, ts, None, None, ())
    return make_scheme(schedule, stepper, ts, make_grid(ts, steps))


def stds(schedule, ts):
    """At each save, the std that the default claims, and the one that its table gives to paths."""
    scheme, variances = jax.device_get(default_scheme(schedule, np.float32(ts))), [0.0]
    for growth, noise in zip(
        scheme.table.growth.tolist(), scheme.table.noise[0].tolist(), strict=True
    ):
        variances.append((1 + growth) ** 2 * variances[-1] + noise**2)
    return np.sqrt(scheme.laws.variance), np.sqrt(variances)[1 + scheme.table.saves]


@pytest.mark.parametrize("name", PROCESSES)
@given(data=st.data(), shares=st.lists(SHARES, min_size=4, max_size=4))
def test_the_default_std_is_within_5_percent(name, data, shares):
    schedule, sigma, end = data.draw(PROCESSES[name])
    ts = (np.sort(shares) * end).astype("f4")
    claimed, of_table = stds(schedule, ts)
    assert_allclose(claimed, sigma(ts.astype(float)), 0.0501)
    assert_allclose(of_table, claimed, 2e-3)


def test_euler_is_kept_up_to_5_percent():
    # After k Euler steps, EDM's variance is (1 - 1/k)t². So the std is 5.1% low after 10.
    for t, kept in [(0.8, 1), (0.88, 10 / 11)]:
        assert_allclose(np.array(stds(vp.EDM(), [0, 0, t, 80]))[:, 2] ** 2, kept * t**2, 1e-5)


@pytest.mark.parametrize("chosen", [{"steps": 1000}, {"solver": diffrax.Euler()}])
def test_a_chosen_scheme_is_never_replaced(chosen):
    # After k Euler steps, EDM's variance is (1 - 1/k)t².
    law = vp.scheme_marginal(vp.EDM(), 0.0, [0.08, 0.8, 0.88, 80], **chosen)
    assert_allclose(law.variance, [0, 0.9 * 0.8**2, 0.88**2 / 1.1, 0.999 * 80**2], 1e-5)


@pytest.mark.parametrize(
    "ts", [[0, 0.001, 0.001, 0.99], [0, 0.2, 0.3, 0.5]], ids=["Exact", "Euler"]
)
def test_every_function_takes_the_same_steps(ts, key):
    paths = np.asarray(vp.simulate(FLOW, 1.0, ts, key=key, paths=PATHS), float)
    assert_allclose(paths.std(axis=0), ts, SAMPLING + 0.005)
    path = vp.solve_path(FLOW, 1.0, ts, key=jax.random.split(key, PATHS)[7])
    assert_allclose(path, paths[7], atol=1e-5)
    moments = vp.estimate_moments(FLOW, 1.0, ts, key=key, paths=PATHS)
    assert_allclose(moments.variance, paths.var(axis=0, ddof=1), 1e-3)
    assert_allclose(vp.scheme_marginal(FLOW, 1.0, ts).mean, 1 - np.array(ts), 1e-5)


def test_an_infinite_beta_is_refused_only_at_the_last_save(key):
    ts = [0, 0, 0.5, 1]
    with pytest.raises(ValueError, match=r"infinite at t = 1.*0\.9.*Exact\(\)"):
        vp.scheme_marginal(FLOW, 1.0, ts)
    with pytest.raises(ValueError, match="infinite at t = 1"):
        vp.solve_path(FLOW, 1.0, ts, key=key)
    steep_start = vp.FromAlphaBar(lambda t: 1 - jnp.sqrt(t))
    assert_allclose(vp.scheme_marginal(steep_start, 0.0, [0.25]).variance, 0.5, 1e-5)


def test_each_member_of_a_vmap_has_its_own_steps_and_gradient():
    def variances(high, t):
        scheme = default_scheme(vp.Linear(0.1, high), jnp.stack([t, 1.0]))
        table = scheme.table
        rows = (table.growth, table.noise[0])
        _, of_table = jax.lax.scan(
            lambda v, row: ((1 + row[0]) ** 2 * v + row[1] ** 2,) * 2, 0.0, rows
        )
        return scheme.laws.variance[0] + of_table[table.saves[0]]

    # Euler is accurate, then too coarse, and then it overflows.
    highs, t = np.float32([20, 100, 1e4]), np.float32([0.2, 0.001, 0.01])
    slopes = jax.jit(jax.vmap(jax.grad(variances, (0, 1))))(highs, t)
    kept = np.exp(-0.1 * t - (highs - 0.1) * t**2 / 2)
    assert_allclose(slopes[0], kept * t**2, 0.02)
    assert_allclose(slopes[1], 2 * kept * (0.1 + (highs - 0.1) * t), 0.03)


IN_A_NEW_PROCESS = """
import diffrax, jax, numpy as np
settings, arrays = dict(jax.config.values), len(jax.live_arrays())
import vpsde_jax as vp
[getattr(vp, name) for name in vp.__all__]
assert len(jax.live_arrays()) == arrays

def spread(ts):
    return vp.simulate(vp.EDM(), 0.0, ts[0], key=jax.random.key(0), paths=4096).std(axis=0)[None]

# The devices choose different steps, and must not wait for each other.
ts, rows = np.array([[0.002, 80], [40, 80]], "f4"), jax.P("rows")
mesh = jax.sharding.Mesh(jax.devices(), "rows")
found = jax.jit(jax.shard_map(spread, mesh=mesh, in_specs=rows, out_specs=rows))(ts)
np.testing.assert_allclose(found, ts, 0.07)
vp.default_times(vp.EDM())  # In float64.
assert dict(jax.config.values) == settings
"""


def test_two_devices_and_that_no_global_state_changes():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-c", IN_A_NEW_PROCESS]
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
