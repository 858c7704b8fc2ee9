import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import vpsde_jax as vp
from vpsde_jax._noise.box_muller import box_muller
from vpsde_jax._noise.philox import philox
from vpsde_jax._noise.source import NoiseSource

pytestmark = pytest.mark.fully_compiled


# Random123's known-answer vectors for philox4x32 at 7 rounds: counter, key, output.
@pytest.mark.parametrize(
    "words",
    [
        "0 0 0 0  0 0  5f6fb709 0d893f64 4f121f81 4f730a48",
        "ffffffff " * 6 + "5207ddc2 45165e59 4d8ee751 8c52f662",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 4dfccaba 190a87f0 c47362ba b6b5242a",
    ],
)
def test_philox_known_answers(words):
    words = [np.uint32(int(word, 16)) for word in words.split()]
    assert_array_equal(philox([words[:4]] * 2, words[4:6]), [words[6:]] * 2)


@pytest.mark.parametrize(("dtype", "parts"), [(np.float32, 1), (np.float64, 2)])
def test_box_muller_is_accurate_to_its_precision(dtype, parts, rng, x64):
    radial, angular = rng.integers(2**32, size=(2, parts, 100_000), dtype=np.uint32)
    radial[0, :1000] >>= rng.integers(32, size=1000, dtype=np.uint32)
    radial[0, :2] = [0, 2**32 - 1]

    def refined(whole, words):
        return whole + sum(
            (w.view(np.int32).astype(np.longdouble) + 0.5) / 2**32 for w in words[1:]
        )

    uniform = (refined(radial[0] >> 1, radial) + 0.5).astype(np.longdouble) / 2**31
    radius = np.sqrt(-2 * np.log(uniform)) * np.where(radial[0] & 1, -1, 1)
    angle = refined(angular[0].view(np.int32), angular) * np.longdouble(np.pi) / 2**32
    errors = np.array(box_muller(list(radial), list(angular), dtype)) - radius * [
        np.cos(angle),
        np.sin(angle),
    ]
    # Rounding the uniform moves a small radius by up to eps / radius.
    assert (
        abs(errors) <= np.finfo(dtype).eps * (3 * abs(radius) + 1 / abs(radius).clip(1e-9))
    ).all()


def test_box_muller_gives_independent_standard_normals(rng):
    # Against SciPy's law, where the test above repeats the layout of the bits.
    radial, angular = rng.integers(2**32, size=(2, 1, 200_000), dtype=np.uint32)
    x, y = np.array(box_muller(list(radial), list(angular), np.float32))
    assert stats.kstest(x**2 + y**2, stats.chi2(2).cdf).pvalue > 1e-8
    assert stats.kstest(np.arctan2(y, x), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-8


def test_1e8_normals_are_normal_and_uncorrelated(key):
    source = NoiseSource.of(jax.random.key_data(jax.random.split(key, 1600)).T, 64)
    edges = np.array([-5, -4, -3, -1, 0, 1, 3, 4, 5])

    @jax.jit
    def statistics(turn):
        z = jnp.stack(source.blocks(0, [turn, turn + 1], "f4")[:5])
        z, after = z[:4], z[1:]
        others = [
            after,
            z[::-1],
            source.blocks(1, [turn], "f4")[0][None],
            jnp.roll(z, 1, 1),
            jnp.roll(z, 1, 2),
        ]
        terms = [
            z,
            z**2 - 1,
            z**3,
            z**4 - 3,
            *(z * o for o in others),
            *((z**2 - 1) * (o**2 - 1) for o in others),
        ]
        return [t.sum() for t in terms], [(z < float(edge)).sum() for edge in edges]

    sums, counts = (
        np.sum(x, axis=0, dtype=float) for x in zip(*map(statistics, jnp.arange(245)), strict=True)
    )
    total = 245 * 4 * source.coordinates.size
    # Reversing the block pairs each draw twice.
    variances = np.array([1, 2, 15, 96, 1, 2, 1, 1, 1, 4, 8, 4, 4, 4])
    assert abs(sums / np.sqrt(total * variances)).max() < 6
    tail = stats.binom(total, stats.norm.cdf(edges))
    assert min(tail.cdf(counts).min(), tail.sf(counts - 1).min()) > 1e-9


def test_increments_and_areas_have_their_law(key):
    path = vp.GridBrownianPath([0, 0.1, 0.5], (100, 1000), key, diffrax.SpaceTimeLevyArea)
    first, second = path.evaluate(0, 0.1, use_levy=True), path.evaluate(0.1, 0.5, use_levy=True)
    scales = np.sqrt([0.1, 0.1 / 12, 0.4, 0.4 / 12])
    z = np.reshape([first.W, first.H, second.W, second.H], (4, -1)) / scales[:, None]
    assert_allclose(z @ z.T / z.shape[1], np.eye(4), atol=0.03)
    with pytest.raises(Exception, match="not one step of its grid"):
        path.evaluate(0, 0.3)


def test_a_nonlinear_sde_of_the_users_own(key):
    def geometric(key):
        path = vp.GridBrownianPath(np.linspace(0, 1, 501), (), key)
        terms = diffrax.ControlTerm(lambda t, y, _: y, path)
        ends = diffrax.diffeqsolve(terms, diffrax.Heun(), 0.0, 1.0, 1 / 500, 1.0).ys[0]
        return ends, jax.vmap(path.evaluate)(path.ts[:-1], path.ts[1:]).sum()

    ends, motion = jax.vmap(geometric)(jax.random.split(key, 50))
    assert_allclose(ends, np.exp(motion), 0.01)
