"""Which normal belongs to which key. A change that fails these changes users' paths."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import vpsde_jax as vp
from vpsde_jax._core.compiling import numpy_promotion
from vpsde_jax._noise.source import NoiseSource, PathKeys, Stream, standard_normal

WORDS = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)


def philox_by_hand(a, b, c, d, k0=0, k1=0):
    for _ in range(7):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def normal_by_hand(words, coordinate, stream, number, parts=1):
    """The layout that opens source.py, in Python's integers."""
    (block, place), found = divmod(number, 4), []
    for part in range(parts):
        four = philox_by_hand(stream << 28 | part << 27 | block, coordinate, *words)
        found.append(four[:2] if place < 2 else four[2:])
    radial, _ = found[0]
    signed = np.array(found, np.uint32).view(np.int32).astype(float)
    low_bits = (signed[1] + 0.5) / 2**32 if parts == 2 else (0, 0)
    radius = (-1) ** radial * np.sqrt(-2 * np.log((radial // 2 + low_bits[0] + 0.5) / 2**31))
    angle = (signed[0, 1] + low_bits[1]) * np.pi / 2**32
    return radius * (np.sin(angle) if place % 2 else np.cos(angle))


@pytest.mark.parametrize(("dtype", "length"), [("f4", 2), ("f8", 4)])
def test_single_draws_and_blocks_follow_the_layout(dtype, length, x64):
    words, numbers, parts = WORDS[:length], np.arange(4, 12), int(dtype[1]) // 4

    @jax.jit
    @numpy_promotion()
    def both_ways(words):
        single = jax.vmap(partial(standard_normal, words, (3,), dtype, Stream.LEVY_AREA))(numbers)
        pairs = NoiseSource.of(jnp.unstack(words), 3).pairs(1, jnp.arange(1, 3), dtype)
        return single, jnp.stack([part for pair in pairs for part in (pair.real, pair.imag)], 1)

    expected = [[normal_by_hand(words, c, 1, int(n), parts) for c in range(3)] for n in numbers]
    for found in both_ways(np.array(words, np.uint32)):
        assert_allclose(found.reshape(8, 3), expected, atol=40 * np.finfo(dtype).eps)


def test_samples_have_a_stream_of_their_own_under_a_vmap_over_keys():
    keys = [WORDS[:2], WORDS[2:]]
    found = jax.jit(jax.vmap(lambda words: standard_normal(words, (5, 14), "f4")))(np.uint32(keys))
    expected = [[normal_by_hand(words, c, 3, 0) for c in range(70)] for words in keys]
    assert_allclose(found.reshape(2, 70), expected, atol=1e-5)
    assert Stream.INCREMENT == 0


def test_a_state_with_more_coordinates_than_a_counter_holds_is_refused():
    with pytest.raises(ValueError, match="under 2³² coordinates"):
        NoiseSource.of([np.uint32(0)] * 2, 2**32)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "unsafe_rbg", "not partitionable"])
def test_keys_are_those_of_split(kind):
    @jax.jit
    def both_ways(key):
        words = PathKeys.of(key, 75).skip(np.uint32(2)).skip(np.uint32(3)).take(70)
        return jnp.stack(words, 1), jax.random.key_data(jax.random.split(key, 75))[5:]

    with jax.threefry_partitionable(kind != "not partitionable"):
        assert_array_equal(*both_ways(jax.random.key(7, impl=kind if "rbg" in kind else None)))


def test_the_last_of_all_paths_has_its_key(key):
    last = np.uint32(2**32 - 2)
    found = jax.jit(lambda key: PathKeys.of(key, 2**32 - 1).skip(last).take(1))(key)
    assert_array_equal(np.concatenate(found), jax.random.key_data(jax.random.fold_in(key, last)))


@pytest.mark.fully_compiled
def test_normals_are_normal_and_uncorrelated(key):
    @jax.jit
    @numpy_promotion()
    def draw(key, stream):
        source = NoiseSource.of(PathKeys.of(key, 800).take(800), 64)
        # The stream is the top of the block's word.
        return jnp.stack(source.pairs(0, stream << 28 | jnp.arange(20), "f4"), 1)

    # By draw, path and coordinate.
    z, other_stream = (
        np.stack([pairs.real, pairs.imag], 2).reshape(80, 800, 64)
        for pairs in (np.asarray(draw(key, stream)) for stream in (0, 1))
    )
    squares = z * z - 1
    terms = [(z, 1), (squares, 2), (z * z * z, 15), ((z * z) ** 2 - 3, 96)]
    neighbours = [(1, 0), (2, 0), (3, 0), (4, 0), (1, 1), (1, 2)]
    for other in [other_stream, *(np.roll(z, shift, axis) for shift, axis in neighbours)]:
        terms += [(z * other, 1), (squares * (other * other - 1), 4)]
    assert max(abs(t.sum(dtype=float)) / np.sqrt(z.size * variance) for t, variance in terms) < 6

    edges = [-5, -4, -3, -1, 0, 1, 3, 4, 5]
    counts = np.array([np.count_nonzero(z < edge) for edge in edges])
    tail = stats.binom(z.size, stats.norm.cdf(edges))
    assert min(tail.cdf(counts).min(), tail.sf(counts - 1).min()) > 1e-9


def test_increments_and_areas_have_their_law(key):
    path = vp.GridBrownianPath([0, 0.1, 0.5], (100, 1000), key, diffrax.SpaceTimeLevyArea)
    evaluate = jax.jit(partial(path.evaluate, use_levy=True))
    first, second = evaluate(0.0, 0.1), evaluate(0.1, 0.5)
    scales = np.sqrt([0.1, 0.1 / 12, 0.4, 0.4 / 12])
    z = np.reshape([first.W, first.H, second.W, second.H], (4, -1)) / scales[:, None]
    assert_allclose(z @ z.T / z.shape[1], np.eye(4), atol=0.03)
    with pytest.raises(Exception, match="not one step of its grid"):
        jax.block_until_ready(evaluate(0.0, 0.3))


def test_a_nonlinear_sde_of_the_users_own(key):
    @jax.jit
    def geometric(key):
        path = vp.GridBrownianPath(np.linspace(0, 1, 501), (), key)
        terms = diffrax.ControlTerm(lambda t, y, _: y, path)
        ends = diffrax.diffeqsolve(terms, diffrax.Heun(), 0.0, 1.0, 1 / 500, 1.0).ys[0]
        return ends, jax.vmap(path.evaluate)(path.ts[:-1], path.ts[1:]).sum()

    end, motion = geometric(key)
    assert_allclose(end, np.exp(motion), 0.01)
