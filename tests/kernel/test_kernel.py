"""However the kernel divides its work, it must give the paths of a plain loop."""

import re
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax._core.compiling import numpy_promotion
from vpsde_jax._kernel import loop, tuning
from vpsde_jax._kernel.sensitivity import run_differentiably
from vpsde_jax._kernel.turns import Turns
from vpsde_jax._noise.source import PathKeys, standard_normal
from vpsde_jax._stepping.table import StepTable

pytestmark = pytest.mark.fully_compiled

# Saves at the start, side by side, at both ends of a group of rows, and well before the last row.
ROWS, SAVES, PATHS, SIZE = 43, np.array([0, 5, 6, 15, 16, 29], "i4"), 23, 3
DIVISIONS = {
    "drawing ahead": tuning.Division(tile=7, width=1, turns=48, ahead=12),
    "narrow turns": tuning.Division(tile=PATHS, width=4, turns=11 + 5),
    "wide turns": tuning.Division(tile=22, width=16, turns=3 + 5),
}


@numpy_promotion()
def plain_loop(growth, noise, key):
    def normals(words, row):
        return jnp.stack([standard_normal(words, (SIZE,), "f4", s, row) for s in range(len(noise))])

    def step(x, row):
        z = jax.vmap(normals, (0, None))(jax.random.key_data(jax.random.split(key, PATHS)), row)
        x = (1 + growth[row]) * x + jnp.einsum("s,psc->pc", noise[:, row], z)
        return x, x

    return jax.lax.scan(step, jnp.zeros((PATHS, SIZE)), jnp.arange(ROWS))[1][SAVES].swapaxes(0, 1)


@numpy_promotion()
def kernel(growth, noise, key):
    table, means = StepTable(growth, noise, jnp.asarray(SAVES)), jnp.zeros((len(SAVES), SIZE))
    return run_differentiably(table, means, PathKeys.of(key, PATHS), PATHS)


@pytest.fixture
def tables(rng):
    return jnp.asarray(rng.normal(0, 0.1, (3, ROWS))), jnp.asarray(rng.normal(size=(3, 2, ROWS)))


@pytest.mark.parametrize("name", DIVISIONS)
def test_every_division_gives_the_plain_loop(name, tables, key, monkeypatch):
    monkeypatch.setattr(loop, "divide_work", lambda *_: DIVISIONS[name])

    def alone_and_mapped(run):
        run = partial(run, key=key)
        return run(tables[0][0], tables[1][0]), jax.vmap(run)(*tables)

    (alone, mapped), expected = jax.jit(
        lambda: (alone_and_mapped(kernel), jax.vmap(partial(plain_loop, key=key))(*tables))
    )()
    assert_allclose(alone, expected[0], atol=2e-5)
    assert_allclose(mapped, expected, atol=2e-5)


def test_both_modes_differentiate_the_plain_loop(tables, key, rng, monkeypatch):
    monkeypatch.setattr("vpsde_jax._kernel.sensitivity.lanes_per_sum", lambda *_: 16)
    (growth, growth_dot, _), (noise, noise_dot, _) = tables
    cotangents = rng.normal(size=(PATHS, len(SAVES), SIZE)).astype("f4")

    @partial(jax.jit, static_argnums=0)
    def derivatives(run):
        run = partial(run, key=key)
        tangents = jax.jvp(run, (growth, noise), (growth_dot, noise_dot))[1]
        return tangents, *jax.vjp(run, growth, noise)[1](cotangents)

    for found, expected in zip(derivatives(kernel), derivatives(plain_loop), strict=True):
        assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


turns_of = jax.jit(numpy_promotion()(Turns.of), static_argnums=(1, 2))


@given(st.sets(st.integers(0, 29), min_size=4, max_size=4), st.sampled_from([1, 4, 12]))
def test_turns_run_each_row_once_and_end_at_each_save(saves, width):
    saves, numbers = np.array(sorted(saves), "i4"), np.arange(1, 31, dtype="f4")
    count = 30 if width == 1 else tuning.count_turns(30, 4, width)
    turns = jax.device_get(turns_of(StepTable(numbers, numbers[None], saves), width, count))
    done, saved = [], {}
    for group, coefficients, place, _ in zip(*turns, strict=True):
        (slots,) = np.nonzero(coefficients[:, 0])
        assert_array_equal(coefficients[slots, 0] - 1, group * width + slots)
        done += (group * width + slots).tolist()
        saved[place] = list(done)
    assert saved == {place: list(range(save + 1)) for place, save in enumerate(saves)}


@given(st.integers(1, 10**7), st.integers(1, 10**6), st.integers(1, 10**5), st.integers(1, 10**5))
def test_a_division_covers_the_table(paths, size, steps, times):
    tile, width, turns, ahead = tuning.divide_work(paths, size, steps + times, times)
    assert 1 <= tile <= paths
    assert turns * width >= steps + times
    assert width % tuning.BLOCK == 0 if width > 1 else turns % ahead == ahead % tuning.BLOCK == 0


def test_keys_are_those_of_split(key):
    keys = PathKeys.of(key, 2**32 - 1)
    assert_array_equal(np.stack(keys.take(70), 1), jax.random.key_data(jax.random.split(key, 70)))
    last = jax.random.key_data(jax.random.fold_in(key, np.uint32(2**32 - 2)))
    assert_array_equal(np.concatenate(keys.skip(np.uint32(2**32 - 2)).take(1)), last)


@pytest.mark.parametrize(
    ("schedule", "saves", "solver"),
    [(vp.Linear(), 4, diffrax.Euler()), (vp.Discrete([0.1, 0.2]), 1000, diffrax.ShARK())],
)
def test_no_loop_has_bounds_that_depend_on_data(schedule, saves, solver, key):
    run = jax.jit(partial(vp.simulate, paths=10**5, solver=solver))
    program = run.lower(schedule, 1.0, np.linspace(0.1, 1, saves), key=key).compile()
    loops = [line for line in program.as_text().splitlines() if re.search(r"\bwhile\(", line)]
    assert loops
    assert all("known_trip_count" in line for line in loops)
    assert program.memory_analysis().temp_size_in_bytes < 2**25 or jax.default_backend() != "cpu"


def test_scratch_does_not_grow_with_a_vmap_or_with_the_saves(key):
    def scratch(function, *args):
        return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes

    def spread(high, key):
        ts = np.arange(1, 21) / 20
        return vp.simulate(vp.Linear(0.1, high), 1.0, ts, key=key, paths=200).var()

    keys, output = jax.random.split(key, 4096), 4096 * 200 * 20 * 4
    assert scratch(jax.vmap(jax.grad(spread), (None, 0)), 20.0, keys) < 16 * output
    tile, *_ = tuning.divide_work(paths=500, size=1, rows=2 * 10**6, times=10**6)
    assert tile * 10**6 <= tuning._budget().saved


def test_a_vmap_over_save_times_still_skips_spare_rows(key):
    # Otherwise each round would copy all of the saves, to choose between two sets of them.
    run = partial(vp.simulate, vp.Linear(), 1.0, key=key, paths=500, steps=10, solver=vp.Exact())
    program = jax.jit(jax.vmap(run)).trace(jnp.ones((2, 8000))).jaxpr
    assert not re.search(r"f32\[2,8000,\d+,\d+\] = select_n", str(program))


def test_the_gradient_of_a_vmap_over_schedules(key):
    def spread(high):
        return vp.simulate(vp.Linear(0.1, high), 1.0, [0.5], key=key, paths=4, steps=20).var()

    highs = jnp.array([10.0, 20.0])
    slopes = jax.jit(jax.grad(lambda highs: jax.vmap(spread)(highs).sum()))(highs)
    expected = [(spread(high + 0.1) - spread(high - 0.1)) / 0.2 for high in (10.0, 20.0)]
    assert_allclose(slopes, expected, 0.01, 1e-4)
