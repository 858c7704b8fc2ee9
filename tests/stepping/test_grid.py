"""The grids that solvers step on, against NumPy's set operations."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled
from vpsde_jax._stepping import grid

LINEAR = vp.Linear()
# Multiples of 1/64 are exact in float32, and often repeat or fall on a node.
TIMES = st.lists(st.integers(0, 64), min_size=4, max_size=4).map(lambda n: np.sort(n) / 64)
make_grid, grid_between, covers = map(compiled, (grid.make_grid, grid.grid_between, grid.covers))


def assert_split(found, nodes, ts):
    times, saves = map(np.asarray, found)
    assert_array_equal(np.unique(times), np.union1d([0, *nodes[nodes < ts[-1]]], ts))
    assert_array_equal(times[saves], ts)
    assert (np.diff(times) >= 0).all() and (np.diff(saves) > 0).all()


@given(TIMES, TIMES)
@example(np.zeros(4), np.zeros(4))
def test_save_times_split_steps(ts, nodes):
    assert_split(make_grid(np.float32(ts), 8), np.arange(8) / 8 * ts[-1], ts)
    assert_split(make_grid(np.float32(ts), np.float32([*nodes, 1])), nodes, ts)


@pytest.mark.parametrize(("roundings", "places"), [(3, [0, 4, 5, 9]), (6, [0, 5, 6, 10])])
def test_a_save_replaces_a_node_that_it_is_within_four_roundings_of(roundings, places):
    ts = np.float32([0, 0.5 + roundings * 2**-24, 0.55, 1])
    assert make_grid(ts, 8).saves.tolist() == places
    assert make_grid(ts, np.arange(9, dtype="f4") / 8).saves.tolist() == places


def test_a_save_next_to_the_end_of_many_steps():
    times, saves = make_grid(np.float32([1 - 1e-6, 1]), 10_000)
    assert saves.tolist() == [10_000, 10_001]
    assert_allclose(np.asarray(times)[-3:], [0.9999, 1 - 1e-6, 1], 1e-7)


@pytest.mark.parametrize("nodes", [[0, 0.07, 0.04, 0.1, 1], [0, 0.01, 0.02, 0.03, 0.04]])
def test_a_bad_traced_grid_is_nan(nodes):
    assert np.isnan(make_grid(np.float32([0, 0, 0, 0.1]), np.float32(nodes)).times).all()


@given(TIMES, TIMES)
def test_a_reverse_grid_has_all_its_empty_steps_in_front(wanted, nodes):
    wanted, nodes = -np.float32(wanted[::-1]), -np.float32(nodes)
    ends, saves = wanted[[0, 3]], wanted[1:3]
    (times, places), first = jax.device_get(grid_between(ends, nodes, saves))
    assert_array_equal(times[first:], np.union1d(wanted, nodes.clip(*ends)))
    assert_array_equal(times[:first], ends[0])
    assert_array_equal(times[places], saves)
    assert (places >= first).all()


def test_a_reverse_grid_takes_no_step_of_a_rounding():
    nodes = np.float32([0.1000001 - 8e-8, 0.3 - 6e-8, 0.5, 0.9 - 1e-7])
    found, first = grid_between(np.float32([0.1, 0.9]), nodes, np.float32([0.3, 0.9]))
    assert_array_equal(np.asarray(found.times)[int(first) :], np.float32([0.1, 0.3, 0.5, 0.9]))


def test_reverse_steps_are_padded_to_a_few_lengths():
    ends = np.float32([0.9, 0.1])
    assert_allclose(grid.padded_nodes(4, ends)[:6], [0.1, 0.3, 0.5, 0.7, 0.9, 0.9], 1e-6)
    assert [len(grid.padded_nodes(n, ends)) - 1 for n in (1, 256, 257, 512)] == [256, 256, 512, 512]


def test_reverse_steps_may_fall_but_must_cover_both_ends():
    ends = np.float32([0.9, 0.1])
    assert_allclose(grid.as_rising_steps(LINEAR, [1, 0.5, 0], ends), [0, 0.5, 1])
    assert covers(np.float32([0.1, 0.5, 0.9]), ends)
    for steps, words in [
        ([0.2, 0.5, 1], "end at 0.2.*t = 0.1"),
        ([0, 0.5, 0.8], "end at 0.8.*t = 0.9"),
        ([0, 1, 0.95], "precedes"),
    ]:
        assert not covers(np.float32(steps), ends)
        with pytest.raises(ValueError, match=words):
            grid.as_rising_steps(LINEAR, steps, ends)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run(steps=[0, 0.7, 0.4, 1]), "0.7 precedes 0.4"),
        (lambda run: run(steps=[0, 0.5]), "end at 0.5.*t = 1"),
        (lambda run: run(steps=[10, 20]), "steps = 10 is outside"),
        (lambda run: run(paths=None), "Pass paths"),
        (lambda run: vp.time_grid(LINEAR, 4, "cubic"), "karras"),
        (lambda run: vp.time_grid(vp.Cosine(), 4, "karras", t_max=1), "-inf at t = 1"),
    ],
)
def test_bad_grids_are_refused(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(partial(vp.simulate, LINEAR, 1.0, [1.0], key=key, paths=2))
