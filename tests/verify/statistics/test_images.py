"""Faults in part of an image, at the default tolerance and false-alarm rate."""

import numpy as np
import pytest
from oracles import gamma

import vpsde_jax as vp

LINEAR, TS, IMAGE = vp.Linear(), np.array([0.1]), (3, 32, 32)


def judged(noise, ts=TS, **options):
    shape = noise.shape[2:]
    x0 = np.cos(np.arange(np.prod(shape))).reshape(shape)
    alpha = np.exp(-gamma(np.asarray(ts))).reshape(-1, *[1] * len(shape))
    samples = (alpha * x0 + np.sqrt(1 - alpha**2) * noise).astype(np.float32)
    return vp.verify.samples(samples, LINEAR, x0, ts, **options)


def normal(rng, paths, shape, times=1):
    return rng.standard_normal((paths, times, *shape), np.float32)


FAULTS = {
    "wider": ("std", lambda z, r: 1.2 * z),
    "narrower": ("std", lambda z, r: 0.85 * z),
    "shifted": ("mean", lambda z, r: z + 0.25),
    "signs": ("shape", lambda z, r: np.sign(z)),
    "uniform": ("shape", lambda z, r: r.uniform(-(3**0.5), 3**0.5, z.shape)),
}
PARTS = {
    "x[:, 7, :] (axis 1, index 7)": np.s_[..., 7, :],
    "x[:, :, 31] (axis 2, index 31)": np.s_[..., 31],
    "x[2, :, :] (axis 0, index 2)": np.s_[..., 2, :, :],
    "x[1, 7, :] (axis 0, index 1; axis 1, index 7)": np.s_[..., 1, 7, :],
}


# Each fault in the smallest part, and one fault in each part.
@pytest.mark.parametrize(
    ("fault", "part"),
    [(fault, list(PARTS)[-1]) for fault in FAULTS] + [("wider", part) for part in list(PARTS)[:-1]],
)
def test_a_faulty_slice_is_named(fault, part, rng):
    (cause, spoil), noise = FAULTS[fault], normal(rng, 100, IMAGE)
    noise[PARTS[part]] = spoil(noise[PARTS[part]], rng)
    report = judged(noise)
    assert report.cause == cause
    assert part in report.message


@pytest.mark.parametrize(
    ("shape", "part", "name"),
    [
        (IMAGE, np.s_[..., 8:16, 20:28], "x[:, 8:16, 20:28]"),
        ((3072,), np.s_[..., 1024:1152], "x[1024:1152]"),
        ((16, 3, 8, 8), np.s_[..., 15, :, :, :], "(axis 0, index 15)"),
    ],
    ids=["patch", "flattened rows", "frame"],
)
def test_other_parts_are_named(shape, part, name, rng):
    noise = normal(rng, 100, shape)
    noise[part] *= 1.2
    assert name in judged(noise).message


def test_a_row_whose_errors_cancel_fails(rng):
    noise = normal(rng, 100, IMAGE)
    noise[..., 7, :] += 0.25 * (-1) ** np.arange(32)
    report = judged(noise)
    assert report.cause == "mean"
    assert "x[:, 7, :]" in report.message


def test_one_coordinate_with_the_wrong_shape_fails(rng):
    noise = normal(rng, 1000, (192,))
    noise[..., 100] = np.sign(noise[..., 100])
    assert "not Gaussian" in judged(noise).message


@pytest.mark.parametrize(
    ("cause", "spoil"), [("std", lambda z: 0.4 * z), ("mean", lambda z: z + 0.9)]
)
def test_one_faulty_path_is_named(cause, spoil, rng):
    noise = normal(rng, 2000, (192,))
    noise[-1] = spoil(noise[-1])
    report = judged(noise)
    assert report.cause == cause
    assert "path 1,999" in report.message


@pytest.mark.parametrize(
    ("paths", "shape", "options"),
    [(100, IMAGE, {}), (500, (192,), {}), (500, (3, 8, 8), {"solver": vp.Exact(), "steps": 1})],
)
def test_correct_samples_pass_and_say_what_could_hide(paths, shape, options, rng):
    report = judged(normal(rng, paths, shape), **options)
    assert report
    assert "root mean square" in report.message
    assert "one coordinate could be off by" in report.message
    assert ("slice" in report.message) == (len(shape) > 1)


def test_the_errors_that_could_hide_are_those_in_the_manual(rng):
    report = judged(normal(rng, 100, IMAGE, times=4), [0.01, 0.1, 0.5, 1.0])
    assert "one coordinate could be off by 1σ in the mean or 89% in the std" in report.message
    assert "one axis by 0.15σ in the mean or 12.3% in the std" in report.message
    assert "across the coordinates of 0.066σ in the mean or 6.12% in" in report.notes[0]


def test_a_row_within_the_tolerance_does_not_fail(rng):
    noise = normal(rng, 1000, (3, 8, 8))
    noise[..., 7, :] = 1.049 * noise[..., 7, :] + 0.049
    assert judged(noise)


COPIES = {
    "a row": (np.s_[..., 2, 40, :], lambda z: z[..., 2, 39, :]),
    "transposed": (np.s_[..., 2, :, :], lambda z: z[..., 1, :, :].swapaxes(-1, -2)),
    "flipped": (np.s_[..., 2, :, :], lambda z: z[..., 1, ::-1, ::-1]),
    "a negated row": (np.s_[..., 2, 40, :], lambda z: -z[..., 0, :, 5]),
    "one coordinate": (np.s_[..., 2, 63, 60], lambda z: z[..., 1, 2, 3]),
    "a blurred row": (
        np.s_[..., 2, 9, :],
        lambda z: 0.96 * z[..., 1, :, 5] + 0.28 * z[..., 2, 9, :],
    ),
}


@pytest.fixture
def few_pairs(monkeypatch):
    """Trying all pairs of the first coordinates is slow, and these copies lie beyond them."""
    monkeypatch.setattr("vpsde_jax.verify._statistics.dependence_tests._MOST_COLUMNS", 256)


@pytest.mark.parametrize("name", COPIES)
def test_copied_noise_is_found_in_the_last_channel(name, rng, few_pairs):
    (part, source), noise = COPIES[name], normal(rng, 100, (3, 64, 64))
    noise[part] = source(noise)
    report = judged(noise)
    assert report.cause == "coordinates"
    assert "and [2, " in report.message


def test_one_copy_is_found_in_a_large_state(rng, few_pairs):
    noise = normal(rng, 32, (3, 256, 256))
    noise[..., 2, 60, 61].flat = -noise[..., 1, 2, 3]
    assert "correlation is -1" in judged(noise).message


@pytest.mark.parametrize(("paths", "size"), [(2000, 64), (100, 1024)])
def test_noise_shared_at_one_of_many_times_fails(paths, size, rng):
    noise, ts = normal(rng, paths, (size,), times=20), np.arange(1, 21) / 20
    noise[:, 1, -1] = 0.9999 * noise[:, 1, 0] + 0.014 * noise[:, 1, -1]
    report = judged(noise, ts)
    assert report.cause == "coordinates"
    assert "t = 0.1:" in report.message


def test_a_row_that_partly_shares_its_neighbours_noise_is_named(rng, few_pairs):
    noise = normal(rng, 100, (3, 64, 64))
    noise[..., 2, 40, :] = 0.3 * noise[..., 2, 39, :] + 0.954 * noise[..., 2, 40, :]
    report = judged(noise)
    assert report.cause == "coordinates"
    assert "x[2, 39, :]" in report.message


def test_one_coordinate_that_reuses_its_noise_across_paths_fails(rng):
    noise = normal(rng, 65_536, (8,))
    noise[32_768:, :, 1] = noise[:32_768, :, 1]
    report = judged(noise)
    assert report.cause == "paths"
    assert "32,768 apart" in report.message
