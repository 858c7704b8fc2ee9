"""However the kernel divides its work, it must give the paths and derivatives of a plain loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vpsde_jax._core.compiling import numpy_promotion
from vpsde_jax._kernel import loop, sensitivity
from vpsde_jax._kernel.tuning import Tiling, count_iterations
from vpsde_jax._noise.source import PathKeys, standard_normal
from vpsde_jax._stepping.table import StepTable

# Saves at the start, side by side, at both ends of a group of rows, and well before the last row.
ROWS, SAVES, PATHS, SIZE = 43, np.array([0, 5, 6, 15, 16, 29], "i4"), 23, 3
AHEAD = Tiling(tile=7, unroll=1, iterations=48, ahead=12)
ONE_BLOCK = Tiling(tile=PATHS, unroll=4, iterations=11 + 5)
TWO_BLOCKS = Tiling(tile=22, unroll=8, iterations=6 + 5)


@jax.jit
def draws(key):
    """The normals of `solve_path`, by row, stream, path and coordinate."""

    def of_path(words, row):
        return jnp.stack([standard_normal(words, (SIZE,), "f4", stream, row) for stream in (0, 1)])

    words = jax.random.key_data(jax.random.split(key, PATHS))
    return jax.lax.map(partial(jax.vmap(of_path, (0, None), 1), words), jnp.arange(ROWS))


def plain_loop(growth, noise, means, normals):
    x, states = 0, []
    for row in range(ROWS):
        x = (1 + growth[row]) * x + np.tensordot(noise[:, row], normals[row], 1)
        states.append(x)
    return means + np.stack(states, 1)[:, SAVES]


@numpy_promotion()
def kernel(growth, noise, means, key):
    table = StepTable(growth, noise, jnp.asarray(SAVES))
    return sensitivity.run_differentiably(table, means, PathKeys.of(key, PATHS), PATHS)


@pytest.fixture
def inputs(rng):
    """Two each of the growth, the noise and the means."""
    shapes = {(2, ROWS): 0.1, (2, 2, ROWS): 1, (2, len(SAVES), SIZE): 1}
    return [rng.normal(0, scale, shape).astype("f4") for shape, scale in shapes.items()]


def use(tiling, monkeypatch):
    monkeypatch.setattr(loop, "choose_tiling", lambda *_: tiling)


@pytest.mark.parametrize(
    ("tiling", "mapped"),
    [(AHEAD, "tables"), (TWO_BLOCKS, "tables"), (TWO_BLOCKS, "keys")],
    ids=["drawing ahead", "unrolled, with shared normals", "unrolled, with its own normals"],
)
def test_every_tiling_gives_the_plain_loop(tiling, mapped, inputs, key, monkeypatch):
    use(tiling, monkeypatch)
    keys = jax.random.split(key) if mapped == "keys" else [key, key]
    run = jax.vmap(kernel, (0, 0, 0, 0 if mapped == "keys" else None))
    found = jax.jit(run)(*inputs, keys if mapped == "keys" else key)
    for copy in range(2):
        expected = plain_loop(*(x[copy] for x in inputs), np.asarray(draws(keys[copy])))
        assert_allclose(found[copy], expected, atol=2e-5)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for part in jax.tree.leaves(equation.params):
            if hasattr(part, "eqns"):
                yield from equations(part)


def test_both_modes_differentiate_a_vmap_of_the_plain_loop(inputs, key, rng, monkeypatch):
    copies = {"tiling": set(), "sums": set()}
    monkeypatch.setattr(loop, "choose_tiling", lambda *a: copies["tiling"].add(a[-1]) or ONE_BLOCK)
    monkeypatch.setattr(sensitivity, "lanes_per_sum", lambda _, n: copies["sums"].add(n) or 16)
    tangents = [rng.normal(size=x.shape).astype("f4") for x in inputs]
    cotangents = rng.normal(size=(2, PATHS, len(SAVES), SIZE)).astype("f4")

    @jax.jit
    def derivatives(*inputs):
        states, linear = jax.linearize(jax.vmap(partial(kernel, key=key)), *inputs)
        return states, linear(*tangents), *jax.linear_transpose(linear, *inputs)(cotangents)

    # The second copy is compared.
    states, pushed, *pulled = (np.asarray(x)[1] for x in derivatives(*inputs))
    primals, normals = [x[1] for x in inputs], np.asarray(draws(key), float)

    def slope(direction):
        """By a complex step, which is exact."""
        moved = (x.astype(complex) + 1e-20j * dx for x, dx in zip(primals, direction, strict=True))
        return plain_loop(*moved, normals).imag / 1e-20

    assert_allclose(states, plain_loop(*primals, normals), atol=2e-5)
    assert_allclose(pushed, slope([x[1] for x in tangents]), atol=1e-5 * abs(pushed).max())
    for which, gradient in enumerate(pulled):
        expected = np.zeros(gradient.shape)
        for index in np.ndindex(gradient.shape):
            direction = [np.zeros(x.shape) for x in primals]
            direction[which][index] = 1
            expected[index] = np.vdot(slope(direction), cotangents[1])
        assert_allclose(gradient, expected, atol=1e-5 * abs(expected).max())
    # Memory is bounded only if the sizes are chosen for all copies together.
    assert max(copies["tiling"]) == max(copies["sums"]) == 2


def test_a_derivative_in_the_means_alone_draws_no_noise(inputs, key, monkeypatch):
    use(ONE_BLOCK, monkeypatch)
    growth, noise, means = (x[0] for x in inputs)

    def tangent(means):
        return jax.jvp(lambda means: kernel(growth, noise, means, key), (means,), (2 * means,))[1]

    names = {equation.primitive.name for equation in equations(jax.make_jaxpr(tangent)(means))}
    assert "scan" in names
    assert "custom_linear_solve" not in names
    assert_array_equal(jax.jit(tangent)(means), [2 * means] * PATHS)


def test_a_vmap_over_saves_still_skips_spare_rows(inputs, key, monkeypatch):
    # A `cond` on a mapped flag becomes a `select`, which would copy all the saves for each batch.
    use(AHEAD, monkeypatch)
    growth, noise, means = (x[0] for x in inputs)

    def run(saves):
        return loop.run_table(StepTable(growth, noise[:1], saves), means, keys, PATHS)

    keys, saves = PathKeys.of(key, PATHS), np.stack([SAVES, SAVES + 1])
    program = jax.make_jaxpr(jax.vmap(run))(saves)
    branches = [equation for equation in equations(program) if equation.primitive.name == "cond"]
    assert (2, len(SAVES)) in [branch.outvars[-1].aval.shape[:2] for branch in branches]
    # One copy still has rows to run after the other has ended.
    assert jax.vmap(loop.in_any_copy)(np.array([False, True])).all()


iterations_of = jax.jit(numpy_promotion()(loop.Iterations.of), static_argnums=(1, 2))


@given(st.sets(st.integers(0, 29), min_size=4, max_size=4), st.sampled_from([1, 4, 12]))
def test_iterations_run_each_row_once_and_end_at_each_save(saves, unroll):
    saves, numbers = np.array(sorted(saves), "i4"), np.arange(1, 31, dtype="f4")
    count = 30 if unroll == 1 else count_iterations(30, 4, unroll)
    iterations = iterations_of(StepTable(numbers, numbers[None], saves), unroll, count)
    done, saved = [], {}
    for group, coefficients, place, used in zip(*jax.device_get(iterations), strict=True):
        (slots,) = np.nonzero(coefficients[:, 0])
        assert used == bool(len(slots))
        assert_array_equal(coefficients[slots, 0] - 1, group * unroll + slots)
        done += (group * unroll + slots).tolist()
        saved[place] = list(done)
    assert saved == {place: list(range(save + 1)) for place, save in enumerate(saves)}
