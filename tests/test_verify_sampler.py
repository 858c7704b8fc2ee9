import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import SD_BETAS, beta

import vpsde_jax as vp

LINEAR, SD = vp.Linear(), vp.Discrete(SD_BETAS)
GAUSSIAN = vp.Mixture([1], [[2]], [[[0.25]]])
ALPHA_BAR = np.append(np.cumprod(1 - SD_BETAS), 1)


def euler(score_share=1.0, noise_share=1.0):
    def sample(model, x, steps):
        rng = np.random.default_rng(0)
        for t in 1 - np.arange(steps) / steps:
            h = np.float32(beta(t) / steps)
            x = x + h * (x / 2 + score_share * model.score(x, t))
            x += noise_share * h**0.5 * rng.standard_normal(x.shape, np.float32)
        return x

    return sample


def ddim(fixed_stride):
    def sample(model, x, steps):
        ks = np.round(np.linspace(1000, 0, steps + 1)).astype(int) - 1
        for k, target in zip(ks[:-1], ks[1:], strict=True):
            a = ALPHA_BAR[max(k - 1000 // steps, -1) if fixed_stride else target]
            x = a**0.5 * model.x0(x, k) + (1 - a) ** 0.5 * model.noise(x, k)
        return x

    return sample


@pytest.mark.parametrize(
    ("score_share", "noise_share"),
    [(-1, 1), (0.5, 1), (1, 0), (-0.5, 0), (0.25, 0), (1, 1.15)],
    ids=[
        "flipped sign",
        "half the score, as in the ODE",
        "missing noise",
        "flipped ODE",
        "half in the ODE",
        "too much noise",
    ],
)
def test_wrong_samplers_fail(score_share, noise_share, key):
    report = vp.verify.sampler(
        euler(score_share, noise_share), LINEAR, key=key, steps=200, paths=20_000
    )
    assert report.verdict == "fail", report


def test_a_stochastic_sampler_passes_given_enough_paths(key):
    vp.verify.sampler(euler(), LINEAR, key=key, steps=500).assert_passed()
    assert (
        vp.verify.sampler(euler(), LINEAR, key=key, steps=200, paths=500).verdict == "inconclusive"
    )


def test_wrong_mode_weights_fail(key):
    def modes(weights):
        return vp.Mixture(weights, [[3, 3], [-3, 0]], [np.eye(2), [[1, 0.5], [0.5, 1]]])

    def drawing_from(mixture):
        return lambda model, x, steps: mixture.sample(jax.random.fold_in(key, 7), len(x))

    assert vp.verify.sampler(drawing_from(modes([1, 1])), LINEAR, modes([1, 1]), key=key)
    assert (
        vp.verify.sampler(drawing_from(modes([9, 11])), LINEAR, modes([1, 1]), key=key).cause
        == "weights"
    )


def test_a_deterministic_sampler_passes_with_its_order(key):
    report = vp.verify.sampler(ddim(fixed_stride=False), SD, key=key)
    report.assert_passed()
    assert abs(report.order - 1) < 0.1
    assert vp.verify.sampler(euler(0.5, 0), LINEAR, key=key)


def test_a_fixed_stride_fails_where_the_steps_do_not_divide_the_table(key):
    assert vp.verify.sampler(ddim(fixed_stride=True), SD, key=key, steps=250)
    assert "with 334 steps" in vp.verify.sampler(ddim(fixed_stride=True), SD, key=key).message


def test_the_error_of_starting_from_a_standard_normal(key):
    alpha = ALPHA_BAR[999] ** 0.5
    variance = 1 - 0.75 * alpha**2
    flow = vp.verify.sampler(ddim(fixed_stride=False), SD, GAUSSIAN, key=key, steps=250)
    assert flow.passed
    assert_allclose(flow.start_error["mean"], 2 * alpha / variance**0.5, 0.03)
    sde = vp.verify.sampler(
        lambda model, x, steps: GAUSSIAN.sample(key, len(x)), SD, GAUSSIAN, key=key
    )
    assert_allclose(sde.start_error["mean"], 2 * alpha * (0.25 * alpha / variance) / 0.5, 0.03)


def test_bad_results(key):
    assert (
        vp.verify.sampler(lambda model, x, steps: x * np.nan, LINEAR, key=key).cause == "non-finite"
    )
    with pytest.raises(ValueError, match="shape of x"):
        vp.verify.sampler(lambda model, x, steps: x[:, 0], LINEAR, key=key)


def exact(model, x, steps):
    return vp.reverse.exact_flow(model.schedule, model.mixture, x, model.t_start, model.t_end)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ends, x, steps: ends.clip(-2.2, 2.2), "some points"),
        (lambda ends, x, steps: np.concatenate([ends[:2000], x[2000:]]), "some points"),
        (lambda ends, x, steps: ends + 0.015, "stopped falling"),
        (lambda ends, x, steps: ends + {60: 0.04, 125: 0.3}.get(steps, 0), "with 125 steps"),
    ],
)
def test_errors_that_a_mean_would_hide(spoil, message, key):
    report = vp.verify.sampler(
        lambda model, x, steps: spoil(exact(model, x, steps), x, steps), LINEAR, key=key
    )
    assert report.verdict == "fail"
    assert message in report.message


def test_narrow_modes_and_an_infinite_beta_at_the_start(key):
    corners = vp.Mixture([1, 1], [[2, 2], [-2, 2]], np.tile(0.01 * np.eye(2), (2, 1, 1)))
    assert (
        vp.verify.sampler(exact, vp.Sigmoid(), corners, key=key, steps=10).settings["t_start"] == 1
    )
    assert vp.verify.sampler(
        ddim(fixed_stride=False), SD, corners, key=key, steps=1000, tolerance=0.1
    )


def test_the_largest_error_is_the_largest(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 0.1 * (np.arange(len(x)) == 3)[:, None]

    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, key=key, steps=40)
    assert_allclose(report.rows[0]["largest_error"], 0.1 / 0.5, 1e-6)


def test_small_errors_in_float64_have_an_order(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 1 / steps**3

    assert_allclose(vp.verify.sampler(sample, LINEAR, key=key).order, 3, 0.01)
