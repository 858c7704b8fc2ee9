import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from vpsde_jax._kernel import tuning


def tiling_on(backend, monkeypatch, paths, steps, times, size=1, words=1, copies=1):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    return tuning.choose_tiling(paths, size, steps + times, times, words, copies)


# Paths, steps, saves, coordinates, words and copies. Most are rows of the benchmark, so run it
# before changing one. A new unroll also changes the last bits of a key's paths.
@pytest.mark.parametrize(
    ("backend", "job", "expected"),
    [
        ("cpu", (100_000, 1000, 4), (50_048, 16, 66, 0)),
        ("cpu", (10_007, 997, 1), (10_007, 16, 63, 0)),
        ("cpu", (300, 1000, 4), (300, 16, 66, 0)),
        ("cpu", (1, 1000, 4), (1, 4, 254, 0)),
        ("cpu", (2_000_000, 20, 1), (64_576, 12, 2, 0)),
        ("cpu", (666_667, 20, 1, 3), (21_568, 12, 2, 0)),
        ("cpu", (20_000, 1000, 250), (1000, 1, 2008, 1004)),
        ("cpu", (20_000, 1000, 100), (20_000, 16, 168, 0)),
        ("cpu", (5000, 1000, 100), (1000, 1, 2008, 1004)),
        ("cpu", (300, 1000, 1000), (300, 1, 2008, 1004)),
        ("cpu", (1667, 1000, 1000, 3), (186, 1, 2008, 1004)),
        ("cpu", (100_000, 1000, 1000), (575, 1, 2008, 1004)),
        ("cpu", (20_000, 1000, 250, 1, 1, 16), (65, 1, 2008, 1004)),
        ("cpu", (100_000, 1000, 4, 1, 2), (50_048, 8, 129, 0)),
        ("cpu", (3000, 1000, 4, 1, 1, 16), (3000, 16, 66, 0)),
        ("gpu", (100_000, 1000, 4), (100_000, 64, 19, 0)),
        ("gpu", (3_000_000, 1000, 4), (3_000_000, 16, 66, 0)),
        ("gpu", (100_000, 1000, 100), (100_000, 8, 237, 0)),
        ("gpu", (100_000, 1000, 400), (100_000, 4, 749, 0)),
        ("gpu", (100_000, 1000, 1000), (100_000, 1, 2016, 504)),
    ],
)
def test_the_sizes_are_those_that_were_measured(backend, job, expected, monkeypatch):
    assert tiling_on(backend, monkeypatch, *job) == expected


@given(st.integers(1, 10**7), st.integers(1, 10**6), st.integers(1, 10**5), st.integers(1, 10**5))
def test_a_tiling_covers_the_table(paths, size, steps, times):
    tile, unroll, iterations, ahead = tuning.choose_tiling(paths, size, steps + times, times)
    assert 1 <= tile <= paths
    assert iterations * unroll >= steps + times
    assert unroll % 4 == 0 if unroll > 1 else iterations % ahead == ahead % 4 == 0


def test_what_is_held_at_once_does_not_grow_with_the_saves_the_rows_or_a_vmap(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert tuning.tile_paths(500, times=10**6, size=1) == 4
    assert tuning.lanes_per_sum(rows=1024, copies=1) == 512
    assert tuning.lanes_per_sum(rows=1024, copies=128) == 4
    assert tuning.lanes_per_sum(rows=10**6, copies=1) == 16


def test_copies_multiply_through_nested_vmaps():
    scaled = tuning.counting_copies(lambda x, y, copies: x * copies + y)
    assert scaled(1.0, 0.5) == 1.5
    nested = jax.vmap(jax.vmap(scaled, (0, None)), (0, None))
    assert_array_equal(nested(np.ones((2, 3), "f4"), 0.5), np.full((2, 3), 6.5))
