import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from vpsde_jax._noise.generators import box_muller, philox

pytestmark = pytest.mark.fully_compiled

normals = jax.jit(box_muller, static_argnums=2)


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
    errors = np.array(normals(tuple(radial), tuple(angular), dtype)) - radius * [
        np.cos(angle),
        np.sin(angle),
    ]
    # Rounding the uniform moves a small radius by up to eps / radius.
    assert (
        abs(errors) <= np.finfo(dtype).eps * (3 * abs(radius) + 1 / abs(radius).clip(1e-9))
    ).all()


def test_box_muller_gives_independent_standard_normals(rng):
    # Against SciPy's law, where the test above repeats the layout of the bits.
    radial, angular = rng.integers(2**32, size=(2, 1, 100_000), dtype=np.uint32)
    x, y = np.array(normals(tuple(radial), tuple(angular), np.float32))
    assert stats.kstest(x**2 + y**2, stats.chi2(2).cdf).pvalue > 1e-8
    assert stats.kstest(np.arctan2(y, x), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-8
