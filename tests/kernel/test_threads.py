"""A direct call on a CPU: the same paths, from a program that does not know how many there are."""

import os
import subprocess
import sys
from functools import partial

import diffrax
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax._noise.source import standard_normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU uses threads.")

# With β = 2, each Euler step of 1/1000 multiplies by 0.999. A tile is 512 of these paths.
LINEAR, X0, TS = vp.Linear(2, 2), np.float32([1, -2]), [0.5, 1.0]
simulate = partial(vp.simulate, LINEAR, ts=TS, steps=1000)
ROUNDING = 3e-4  # Float32 holds the length of a step to 6e-5 of itself.


@jax.jit
def draws(key):
    words = jax.random.key_data(key)
    return jax.vmap(lambda row: standard_normal(words, (2,), "f4", 0, row))(np.arange(1, 1001))


def plain_path(x, key):
    states = []
    for draw in np.asarray(draws(key), float):
        x = 0.999 * x + np.sqrt(0.002) * draw
        states.append(x)
    return [states[499], states[999]]


@pytest.mark.parametrize("paths", [300, 512, 513, 2600])
def test_each_path_is_that_of_its_own_key(paths, key):
    found, keys = np.asarray(simulate(X0, key=key, paths=paths)), jax.random.split(key, paths)
    assert found.shape == (paths, 2, 2)
    for path in {*range(0, paths, 256), *range(255, paths, 256), paths - 1}:
        assert_allclose(found[path], plain_path(X0, keys[path]), atol=ROUNDING)


def test_each_row_starts_its_own_path(key, rng):
    rows = rng.normal(size=(600, 2)).astype("f4")
    expected = plain_path(rows[-1], jax.random.split(key, 600)[-1])
    assert_allclose(simulate(rows, key=key)[-1], expected, atol=ROUNDING)


def test_another_count_of_paths_compiles_nothing(key, compilations):
    few = np.asarray(simulate(X0, key=key, paths=300))
    compilations.clear()
    assert_array_equal(np.asarray(simulate(X0, key=key, paths=7001))[:300], few)
    assert not compilations


@pytest.mark.parametrize(
    "options", [{"steps": 701, "solver": diffrax.ShARK()}, {"steps": np.linspace(0, 1, 703)}]
)
def test_the_kernel_that_is_compiled_ahead_is_the_one_that_runs(options, key, compilations):
    simulate(X0, key=key, paths=300)  # Equinox compiles a conversion, once.
    compilations.clear()
    simulate(X0, key=key, paths=999, **options)
    assert len(compilations) == 2


def test_the_callers_modes_reach_the_threads(key):
    with jax.enable_x64(True), jax.disable_jit(), jax.debug_key_reuse(True):
        wide = simulate(X0.astype(float), key=key, paths=1500)
    assert wide.dtype == np.float64
    assert_allclose(wide, simulate(X0, key=key, paths=1500), atol=1e-3)


def test_a_key_that_is_not_split_piecewise_keeps_its_paths(key):
    with jax.threefry_partitionable(False):
        found, last = simulate(X0, key=key, paths=600), jax.random.split(key, 600)[-1]
    assert_allclose(found[-1], plain_path(X0, last), atol=ROUNDING)


def test_the_default_takes_exact_steps_where_eulers_are_not_accurate(key):
    run = partial(vp.simulate, LINEAR, X0, key=key, paths=600)
    steep = vp.Linear(2000, 2000)
    exact = vp.simulate(steep, X0, TS, key=key, paths=600, solver=vp.Exact())
    assert_allclose(vp.simulate(steep, X0, TS, key=key, paths=600), exact, atol=1e-5)
    assert_allclose(run(TS), run(TS, steps=1000), atol=1e-6)


def test_the_result_can_be_donated(key):
    states = simulate(X0, key=key, paths=1500)
    expected = 2 * np.array(states)
    assert_array_equal(jax.jit(lambda x: 2 * x, donate_argnums=0)(states), expected)


def test_both_programs_enter_the_persistent_cache(tmp_path):
    script = (
        "import jax, vpsde_jax as vp\n"
        "vp.simulate(vp.Linear(), 1.0, [1.0], key=jax.random.key(0), paths=2000)"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert {"jit__plan", "jit_run_tile"} <= {path.name.split("-")[0] for path in tmp_path.iterdir()}
