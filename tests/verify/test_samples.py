"""`verify.samples`, on right and wrong samples of every process."""

import jax
import numpy as np
import oracles
import pytest
from oracles import beta, exact_paths, gamma, scheme_law
from scipy import stats

import vpsde_jax as vp

LINEAR, X0, TS, PATHS = vp.Linear(), np.array([1.0, -0.5]), np.array([0.01, 0.1, 0.5, 1.0]), 65_536
SHAPE = (PATHS, 4, 2)
IMAGE = np.linspace(-1, 1, 768).reshape(16, 16, 3)


def euler(rng, step=lambda x, h, z: x - h / 2 * x + h**0.5 * z, rate=beta, same_noise=False, x0=X0):
    """1000 steps. A linear step's moments are followed exactly, and sampled once for each save."""
    if same_noise:
        # The state stays a·x0 + b·ε, so follow a and b.
        factors, states, noise = np.array([1.0, 0]), [], rng.standard_normal((PATHS, 2))
        for k in range(1000):
            factors = step(factors, rate(k / 1000) / 1000, np.array([0, 1]))
            states.append(factors)
        return np.stack([states[k][0] * x0 + states[k][1] * noise for k in (9, 99, 499, 999)], 1)
    x, states = x0, []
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


def test_correct_samplers_pass(rng):
    exact = exact_paths(rng, PATHS, X0, TS)
    assert vp.verify.samples(exact, LINEAR, X0, TS, trajectories=True)
    assert vp.verify.samples(exact[:, 3:, 0], LINEAR, 1.0, [1.0])
    # Euler's own bias takes half of the tolerance, so it needs more paths to pass for every seed.
    stepped = np.concatenate([euler(rng), euler(rng)]).astype(np.float32)
    assert vp.verify.samples(stepped, LINEAR, X0, TS, trajectories=True)


def test_a_scheme_is_judged_with_no_tolerance_and_its_bias_is_noted(rng):
    report = vp.verify.samples(euler(rng), LINEAR, X0, TS, trajectories=True, steps=1000)
    variance = scheme_law(oracles.euler, np.arange(11) / 1000)[1, -1]
    bias = np.sqrt(variance / -np.expm1(-2 * gamma(0.01))) - 1
    assert report.passed and f"bias: its std is off by {bias:.3g}σ at t = 0.01" in report.notes[-1]
    exact = exact_paths(rng, 2 * PATHS, X0, TS)
    assert vp.verify.samples(exact, LINEAR, X0, TS, steps=1000).cause == "std"

    # For centred data, the bias in the mean is that at one std of the data.
    data = np.tile([[100.0, 0], [-100, 0]], (PATHS // 2, 1))
    mean, _ = scheme_law(oracles.euler, np.arange(101) / 1000)[:, -1]
    bias = 100 * (mean - np.exp(-gamma(0.1))) / np.sqrt(-np.expm1(-2 * gamma(0.1)))
    report = vp.verify.samples(euler(rng, x0=data), LINEAR, data, TS, steps=1000)
    assert report.passed and "bias: its mean is off by +" in report.notes[-1]
    assert float(report.notes[-1].split("by ")[1].split("σ")[0]) >= round(bias, 3) > 0.1


def with_copied_coordinate(noise):
    noise[:, :, 14, 7, 1] = noise[:, :, 2, 3, 0]
    return noise


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda z, r: z, None),
        (lambda z, r: z * 1.08, "std"),
        (lambda z, r: z * [1, 1, 1.3], "std"),
        (lambda z, r: z + 0.15 * IMAGE, "mean"),
        (lambda z, r: z + 0.25 * r.choice([-1, 1], IMAGE.shape), "mean"),
        (lambda z, r: z[..., :1], "coordinates"),
        (lambda z, r: z + 0.1 * normal(r, (256, 4, 1, 1, 3)), "coordinates"),
        (lambda z, r: autoregressive(z, 2), "coordinates"),
        (lambda z, r: with_copied_coordinate(z), "coordinates"),
    ],
)
def test_images_are_pooled(spoil, cause, rng):
    samples = direct(spoil(normal(rng, (256, 4, 16, 16, 3)), rng), x0=IMAGE)
    report = vp.verify.samples(samples, LINEAR, IMAGE, TS)
    assert (report.cause, report.passed) == (cause, cause is None)


@pytest.mark.parametrize(("x0", "paths"), [(X0, 1), (X0, 1000), (IMAGE, 4)])
def test_too_few_samples_say_how_many_are_needed(x0, paths, rng):
    report = vp.verify.samples(exact_paths(rng, paths, x0, TS), LINEAR, x0, TS)
    assert report.verdict == "inconclusive"
    assert vp.verify.samples(exact_paths(rng, 2 * report.paths_needed, x0, TS), LINEAR, x0, TS)


def test_false_alarms_are_rare(rng):
    def fails():
        samples = exact_paths(rng, 30, X0, [0.5])
        report = vp.verify.samples(samples, LINEAR, X0, [0.5], tolerance=1e-6, false_alarm=0.1)
        return report.verdict == "fail"

    # At a rate of 0.1, 40 runs give more than 15 failures less than once in a million.
    assert sum(fails() for _ in range(40)) <= 15


def test_time_zero(rng):
    samples = exact_paths(rng, PATHS, X0 / 3, [0, 0.5]).astype(np.float32)
    assert vp.verify.samples(samples, LINEAR, X0 / 3, [0, 0.5], trajectories=True)
    samples[7, 0, 1] += 0.01
    assert (
        "σ = 0 at t = 0, coordinate [1]"
        in vp.verify.samples(samples, LINEAR, X0 / 3, [0, 0.5]).message
    )


@pytest.mark.parametrize(("roundings", "verdict"), [(3, "pass"), (5, "fail")])
def test_with_no_noise_at_all_the_samples_are_held_to_rounding(roundings, verdict):
    samples = np.full((3, 1, 20), 1 + roundings * 2.0**-23)
    assert vp.verify.samples(samples, LINEAR, np.ones(20), [0.0]).verdict == verdict


def test_what_cannot_be_judged_is_refused():
    samples = np.ones((9, 1), np.float32)
    with pytest.raises(ValueError, match="Pass steps with solver"):
        vp.verify.samples(samples, LINEAR, 1.0, [0.5], solver=vp.Exact())
    with pytest.raises(ValueError, match="too large for float32"):
        vp.verify.samples(samples, LINEAR, 1e8, [0.5])
    with pytest.raises(ValueError, match="use verify.compare"):
        jax.jit(lambda x: vp.verify.samples(x, LINEAR, 1.0, [0.5]))(samples)
    with pytest.raises(ValueError, match="σ is infinite at t = 1"):
        vp.verify.samples(samples, vp.Unscaled(vp.RectifiedFlow()), 1.0, [1.0])
    with pytest.raises(ValueError, match="Euler overflows"):
        vp.verify.samples(np.ones((9, 4, 2)), vp.Linear(1e6, 1e6), X0, TS, steps=1000)
    with pytest.raises(ValueError, match="Add the time axis"):
        vp.verify.samples(np.ones((9, 2)), LINEAR, X0, [0.5])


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


def test_samples_that_went_through_half_precision_are_not_repeats(rng):
    samples = exact_paths(rng, PATHS, 1.0, [0.5]).astype(np.float16).astype(np.float32)
    assert vp.verify.samples(samples, LINEAR, 1.0, [0.5])


TIMES = np.array([0.0, 0.1, 0.2, 0.9])
ALPHA, ONE = np.exp(-gamma(TIMES)), np.ones(4)
PROCESSES = [
    (vp.SubVP(vp.Linear()), ALPHA, 1 - ALPHA**2),
    (vp.VE(), ONE, 0.01 * 5000**TIMES),
    (vp.EDM(), ONE, TIMES),
    (vp.RectifiedFlow(), 1 - TIMES, TIMES),
    (vp.Unscaled(vp.Linear()), ONE, np.sqrt(ALPHA**-2 - 1)),
]


@pytest.mark.parametrize(("schedule", "alpha", "sigma"), PROCESSES)
def test_paths_of_every_process_are_judged_both_ways(rng, schedule, alpha, sigma):
    x0, noise = rng.standard_normal((1000, 64)), rng.standard_normal((1000, 4, 64))
    # x/α is x₀ plus a Brownian motion whose variance is (σ/α)².
    steps = np.sqrt(np.diff((sigma / alpha) ** 2, prepend=0))[:, None] * noise
    paths = alpha[:, None] * (x0[:, None] + steps.cumsum(axis=1))
    vp.verify.samples(paths, schedule, x0, TIMES, trajectories=True).assert_passed()
    redrawn = alpha[:, None] * x0[:, None] + sigma[:, None] * noise
    vp.verify.samples(redrawn, schedule, x0, TIMES).assert_passed()
    assert vp.verify.samples(redrawn, schedule, x0, TIMES, trajectories=True).cause == "times"
