"""Verdicts on paths that each start from their own row of a data set."""

import jax
import numpy as np
import pytest
from oracles import exact_paths, gamma

import vpsde_jax as vp
from vpsde_jax._core.files import SampleFile

LINEAR, TS = vp.Linear(), np.array([0.1, 0.5])
ALPHA = np.exp(-gamma(TS))
SIGMA = np.sqrt(1 - ALPHA**2)
VECTORS, IMAGES = (65_536, 2), (200, 3, 16, 16)


def noised(x0, noise, alpha=ALPHA):
    alpha, sigma = (x.reshape(-1, *[1] * (x0.ndim - 1)) for x in (alpha, SIGMA))
    return (alpha * x0[:, None] + sigma * noise).astype(np.float32)


def draw(rng, shape):
    return rng.standard_normal(shape), rng.standard_normal((shape[0], len(TS), *shape[1:]))


@pytest.mark.parametrize("shape", [(65_536,), VECTORS, IMAGES])
def test_correct_samples_pass(rng, shape):
    x0, noise = draw(rng, shape)
    report = vp.verify.samples(noised(x0, noise), LINEAR, x0, TS)
    report.assert_passed()
    assert "slope on x0" in report.message


FAULTS = {
    "shuffled rows": lambda x, z: noised(x, z)[::-1],
    "dropped x0": lambda x, z: noised(0 * x, z),
    "ᾱ for √ᾱ": lambda x, z: noised(x, z, ALPHA**2),
    "α off by 0.1σ": lambda x, z: noised(x, z, ALPHA + 0.1 * SIGMA),
    "clipped x0": lambda x, z: noised(x.clip(-2.5, 2.5), z),
    "noise that grows with x0": lambda x, z: noised(x, z * (1 + 0.15 * x[:, None])),
    "noise that grows with |x0|": lambda x, z: noised(x, z * np.sqrt(0.9 + x[:, None] ** 2 / 10)),
    "noise that holds other coordinates": lambda x, z: noised(x, 0.6 * z + 0.8 * x[:, None, ::-1]),
}


@pytest.mark.parametrize("shape", [VECTORS, (600, 256)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_depends_on_the_start_fails(rng, fault, shape):
    x0, noise = draw(rng, shape)
    report = vp.verify.samples(FAULTS[fault](x0, noise), LINEAR, x0, TS)
    assert report.verdict == "fail"
    assert report.cause == "x0" or "other coordinates" in fault or fault == "clipped x0", report


@pytest.mark.parametrize(
    ("shape", "dtype", "alpha"),
    [
        ((40_000,), np.float32, ALPHA),
        ((40_000, 3), np.float32, ALPHA + 0.03 * SIGMA),
        ((40_000, 2), np.float16, ALPHA),
        ((40_000, 4), jax.numpy.bfloat16, ALPHA),
        (IMAGES, np.float32, ALPHA),
        (IMAGES, jax.numpy.bfloat16, ALPHA - 0.03 * SIGMA),
    ],
)
def test_noise_that_is_reused_from_other_starts_fails(rng, shape, dtype, alpha):
    x0, noise = draw(rng, shape)
    # A few repeats leave every other statistic as it was.
    reused = noise[rng.permutation(len(noise)) % (len(noise) * 3 // 4)]
    wrong, right = (noised(x0, z, alpha).astype(dtype) for z in (reused, noise))
    assert vp.verify.samples(wrong, LINEAR, x0, TS).cause == "repeats"
    assert vp.verify.samples(right, LINEAR, x0, TS).verdict != "fail"


def test_scalars_that_share_a_quarter_as_many_draws_fail(rng):
    x0, noise = draw(rng, (40_000,))
    samples = noised(x0, noise[rng.permutation(40_000) % 10_000])[:, :1]
    assert vp.verify.samples(samples, LINEAR, x0, TS[:1]).verdict == "fail"


def test_coordinates_that_share_noise_are_not_taken_for_repeats(rng):
    x0, noise = draw(rng, (4000, 2))
    samples = noised(x0, noise[..., :1])
    assert vp.verify.samples(samples, LINEAR, x0, TS).cause == "coordinates"


def test_wide_noise_is_not_blamed_on_the_start(rng):
    x0, noise = draw(rng, IMAGES)
    assert vp.verify.samples(noised(x0, 10 * noise), LINEAR, x0, TS).cause == "std"


def test_a_slope_on_the_edge_of_the_tolerance_is_inconclusive(rng):
    x0, noise = draw(rng, VECTORS)
    report = vp.verify.samples(noised(x0, noise, ALPHA + 0.049 * SIGMA), LINEAR, x0, TS)
    assert report.verdict == "inconclusive"


def test_a_tolerated_slope_does_not_make_correlated_data_look_like_shared_noise(rng):
    _, noise = draw(rng, (1000, 1024))
    x0 = rng.standard_normal((1000, 1)) * np.ones(1024)
    vp.verify.samples(noised(x0, noise, ALPHA + 0.03 * SIGMA), LINEAR, x0, TS).assert_passed()


def test_the_false_alarm_rate_holds_with_no_tolerance_to_hide_in(rng):
    def fails():
        x0, noise = draw(rng, (50, 2))
        x0 = np.exp(x0 + x0[:, :1])
        report = vp.verify.samples(
            noised(x0, noise), LINEAR, x0, TS, tolerance=1e-6, false_alarm=0.1
        )
        return report.verdict == "fail"

    # At a rate of 0.1, 40 runs give more than 15 failures less than once in a million.
    assert sum(fails() for _ in range(40)) <= 15


def test_data_passes_from_a_file_in_several_chunks(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("vpsde_jax.verify._statistics.evidence._CHUNK_NUMBERS", 50_000)
    data, ts = rng.choice([-1, 0.3, 1], (1500, 2, 8, 8)), [0.0, 0.1, 1.0]
    data[:, 0, 0] = 0.1
    paths = exact_paths(rng, 1500, data, ts, rng.standard_normal((1500, 3, 2, 8, 8)))
    np.save(tmp_path / "paths.npy", paths.astype(np.float32))
    file, read = SampleFile(tmp_path / "paths.npy"), []
    options = {"trajectories": True, "progress": lambda *counts: read.append(counts)}
    vp.verify.samples(file, LINEAR, data, ts, **options).assert_passed()
    assert (len(read), read[-1]) == (12, (1500, 1500))
    assert "its own x0" in vp.verify.samples(paths[:9], LINEAR, data[1:10], ts).message


def test_rows_in_the_wrong_order_are_suspected(rng):
    x0, noise = draw(rng, (500, 2))
    assert "row i" in vp.verify.samples(noised(x0, noise)[::-1], LINEAR, x0, TS).message


def test_the_wrong_number_of_rows_is_refused(rng):
    x0, noise = draw(rng, (10, 3))
    with pytest.raises(ValueError, match="needs 10 rows, and has 9"):
        vp.verify.samples(noised(x0, noise), LINEAR, x0[1:], TS)
