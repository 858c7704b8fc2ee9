import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import beta, exact_paths, gamma
from scipy import stats

import vpsde_jax as vp
from vpsde_jax.verify._statistics import scores

LINEAR, X0, TS, PATHS = vp.Linear(), np.array([1.0, -0.5]), np.array([0.01, 0.1, 0.5, 1.0]), 65_536
SHAPE = (PATHS, 4, 2)
IMAGE = np.linspace(-1, 1, 3072).reshape(32, 32, 3)


def euler(rng, step=lambda x, h, z: x - h / 2 * x + h**0.5 * z, rate=beta, same_noise=False):
    """1000 steps. A linear step's moments are followed exactly, and sampled once for each save."""
    if same_noise:
        x, z, states = np.ones((PATHS, 2)) * X0, rng.standard_normal((PATHS, 2)), []
        for k in range(1000):
            x = step(x, rate(k / 1000) / 1000, z)
            states += [x] * (k + 1 in (10, 100, 500, 1000))
        return np.stack(states, axis=1)
    x, states = X0, []
    for first, last in [(0, 10), (10, 100), (100, 500), (500, 1000)]:
        gain, variance = 1, 0
        for h in rate(np.arange(first, last) / 1000) / 1000:
            gain, variance = (
                gain * step(1, h, 0),
                variance * step(1, h, 0) ** 2 + step(0, h, 1) ** 2,
            )
        x = gain * x + variance**0.5 * rng.standard_normal((PATHS, 2))
        states.append(x)
    return np.stack(states, axis=1)


def direct(noise, gammas=None, formula=lambda a: (a**0.5, (1 - a) ** 0.5), x0=X0):
    alpha_bar = np.exp(-2 * (gamma(TS) if gammas is None else gammas)).reshape(-1, *[1] * x0.ndim)
    alpha, sigma = formula(alpha_bar)
    return alpha * x0 + sigma * noise


def normal(rng, shape=SHAPE):
    return rng.standard_normal(shape)


def autoregressive(noise, axis):
    return 0.995 * noise + 0.0999 * np.roll(noise, 1, axis)


BUGS = {
    "drift's sign": ("mean std", lambda r: euler(r, lambda x, h, z: x + h / 2 * x + h**0.5 * z)),
    "one key for every step": ("std", lambda r: euler(r, same_noise=True)),
    "dt for √dt": (
        "std",
        lambda r: euler(r, lambda x, h, z: x - h / 2 * x + (h / 1000) ** 0.5 * z),
    ),
    "β for √β": ("std", lambda r: euler(r, lambda x, h, z: x - h / 2 * x + h * 1000**0.5 * z)),
    "√(2β)": ("std", lambda r: euler(r, lambda x, h, z: x - h / 2 * x + (2 * h) ** 0.5 * z)),
    "½ lost": ("mean std", lambda r: euler(r, lambda x, h, z: x - h * x + h**0.5 * z)),
    "β(1 - t)": ("mean std", lambda r: euler(r, rate=lambda t: beta(1 - t))),
    "β_min dropped": ("std", lambda r: euler(r, rate=lambda t: 20 * t)),
    "variance as std": ("std", lambda r: direct(normal(r), formula=lambda a: (a**0.5, 1 - a))),
    "x0 dropped": ("mean", lambda r: direct(normal(r), x0=0 * X0)),
    "γ = βt/2": ("std", lambda r: direct(normal(r), beta(TS) * TS / 2)),
    "ᾱ for √ᾱ": ("mean", lambda r: direct(normal(r), formula=lambda a: (a, (1 - a) ** 0.5))),
    "one step early": ("std", lambda r: direct(normal(r), gamma(TS - 0.001))),
    "shared by coordinates": ("coordinates", lambda r: direct(normal(r, (PATHS, 4, 1)))),
    "chunks reuse a key": (
        "repeats",
        lambda r: direct(np.tile(normal(r, (PATHS // 2, 4, 2)), (2, 1, 1))),
    ),
    "uniform": ("shape", lambda r: direct(r.uniform(-(3**0.5), 3**0.5, SHAPE))),
    "noise clipped": ("shape", lambda r: direct(normal(r).clip(-3, 3))),
    "state clipped": ("shape", lambda r: direct(normal(r)).clip(-3, 3)),
    "heavy tails": ("shape", lambda r: direct(r.standard_t(10, SHAPE) * 0.8**0.5)),
    "skewed": ("shape", lambda r: direct((r.gamma(16, size=SHAPE) - 16) / 4)),
    "antithetic halves": (
        "paths",
        lambda r: direct(np.kron([[[1]], [[-1]]], normal(r, (PATHS // 2, 4, 2)))),
    ),
    "neighbouring paths": ("paths", lambda r: direct(autoregressive(normal(r), 0))),
    "key off by one across coordinates": (
        "paths coordinates",
        lambda r: direct(
            (lambda z: np.concatenate([z, np.roll(z, 1, 0)], 2))(normal(r, (PATHS, 4, 1)))
        ),
    ),
    "noise from a small pool": (
        "repeats shape",
        lambda r: direct(r.choice(stats.norm.ppf(np.arange(0.5, 128) / 128), SHAPE)),
    ),
    "sorted paths": ("paths", lambda r: (lambda x: x[np.argsort(x[:, 3, 0])])(direct(normal(r)))),
    "rare outliers": ("shape", lambda r: direct(np.where(r.random(SHAPE) < 3e-4, 8, normal(r)))),
}


@pytest.mark.parametrize("name", BUGS)
def test_bugs_fail(name, rng):
    causes, make = BUGS[name]
    report = vp.verify.samples(make(rng), LINEAR, X0, TS)
    assert report.verdict == "fail"
    assert report.cause in causes.split(), report


@pytest.mark.parametrize("shape", [(PATHS, 1, 2), SHAPE], ids=["one ε", "a new ε at each time"])
def test_right_marginals_are_not_trajectories(shape, rng):
    samples = direct(normal(rng, shape))
    assert vp.verify.samples(samples, LINEAR, X0, TS)
    assert vp.verify.samples(samples, LINEAR, X0, TS, trajectories=True).cause == "times"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_correct_samplers_pass(dtype, rng):
    exact = exact_paths(rng, PATHS, X0, TS).astype(dtype)
    assert vp.verify.samples(exact, LINEAR, X0, TS, trajectories=True)
    assert vp.verify.samples(exact[:, 3:, 0], LINEAR, 1.0, [1.0])
    # Euler's own bias takes half of the tolerance, so it needs more paths to pass for every seed.
    stepped = np.concatenate([euler(rng), euler(rng)]).astype(dtype)
    assert vp.verify.samples(stepped, LINEAR, X0, TS, trajectories=True)
    assert vp.verify.samples(stepped, LINEAR, X0, TS, trajectories=True, steps=1000)
    assert (
        vp.verify.samples(
            np.concatenate([exact, direct(normal(rng))]), LINEAR, X0, TS, steps=1000
        ).cause
        == "std"
    )


def with_copied_coordinate(noise):
    noise[:, :, 30, 7, 1] = noise[:, :, 2, 3, 0]
    return noise


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda z, r: z, None),
        (lambda z, r: z * 1.07, "std"),
        (lambda z, r: z * [1, 1, 1.3], "std"),
        (lambda z, r: z + 0.15 * IMAGE, "mean"),
        (lambda z, r: z + 0.25 * r.choice([-1, 1], IMAGE.shape), "mean"),
        (lambda z, r: z[..., :1], "coordinates"),
        (lambda z, r: z + 0.05 * normal(r, (256, 4, 1, 1, 3)), "coordinates"),
        (lambda z, r: autoregressive(z, 2), "coordinates"),
        (lambda z, r: with_copied_coordinate(z), "coordinates"),
    ],
)
def test_images_are_pooled(spoil, cause, rng):
    samples = direct(spoil(normal(rng, (256, 4, 32, 32, 3)), rng), x0=IMAGE)
    report = vp.verify.samples(samples, LINEAR, IMAGE, TS)
    assert (report.cause, report.passed) == (cause, cause is None)


@pytest.mark.parametrize(("x0", "paths"), [(X0, 1), (X0, 1000), (IMAGE, 4)])
def test_too_few_samples_say_how_many_are_needed(x0, paths, rng):
    report = vp.verify.samples(exact_paths(rng, paths, x0, TS), LINEAR, x0, TS)
    assert report.verdict == "inconclusive"
    assert vp.verify.samples(exact_paths(rng, 2 * report.paths_needed, x0, TS), LINEAR, x0, TS)


def test_an_error_just_outside_the_tolerance_never_passes(rng):
    assert not vp.verify.samples(direct(normal(rng) * 1.051), LINEAR, X0, TS).passed
    assert not vp.verify.samples(direct(normal(rng) + 0.051), LINEAR, X0, TS).passed


def test_false_alarms_are_rare_and_the_stated_error_is_detected(rng):
    def run(shift=0):
        samples = exact_paths(rng, 30, X0, [0.5], normal(rng, (30, 1, 2)) + [shift, 0])
        return vp.verify.samples(
            samples, LINEAR, X0, [0.5], solver=vp.Exact(), steps=1, false_alarm=0.1
        )

    assert sum(run().verdict == "fail" for _ in range(300)) <= 40
    shift = run().detectable["mean"]
    assert sum(run(shift).verdict == "fail" for _ in range(100)) >= 90


def test_time_zero(rng):
    samples = exact_paths(rng, PATHS, X0 / 3, [0, 0.5]).astype(np.float32)
    assert vp.verify.samples(samples, LINEAR, X0 / 3, [0, 0.5], trajectories=True)
    samples[7, 0, 1] += 0.01
    assert (
        "σ = 0 at t = 0, coordinate [1]"
        in vp.verify.samples(samples, LINEAR, X0 / 3, [0, 0.5]).message
    )


def test_nan_fails_with_its_position(rng):
    samples = exact_paths(rng, 200_000, X0, TS)
    samples[150_001, 2, 1] = np.nan
    report = vp.verify.samples(samples, LINEAR, X0, TS)
    assert report.verdict == "fail"
    assert "samples[150001, 2, 1] is NaN" in report.message


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros((4, 100, 2)), "swapped"),
        (np.zeros((100, 2, 4)), "swapped"),
        (np.zeros((100, 3, 2)), "3 times, and ts has 4"),
        (np.zeros((0, 4, 2)), "at least one path"),
        (np.full((9, 4, 2), "a"), "real numbers"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(ValueError, match=message):
        vp.verify.samples(samples, LINEAR, X0, TS)


@pytest.mark.parametrize("freedom", [1, 9, 99, 4999, 5000, 10**6])
def test_variance_scores_match_scipy(freedom):
    for z in (-5.5, -1, 2, 5.5):
        ratio = stats.chi2.isf(stats.norm.sf(z), freedom) / freedom
        assert_allclose(scores.variance_z(ratio, freedom), z, atol=0.003)
        assert_allclose(scores.variance_ratio(z, freedom), ratio, 1e-4)


def test_samples_that_went_through_half_precision_are_not_repeats(rng):
    samples = exact_paths(rng, PATHS, 1.0, [0.5]).astype(np.float16).astype(np.float32)
    assert vp.verify.samples(samples, LINEAR, 1.0, [0.5])
