"""Reverse time with no `steps` and no `solver`, against the exact answer for Gaussian data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS
from scipy import stats

import vpsde_jax as vp

LINEAR = vp.Linear()


def table(name="EulerDiscreteScheduler", **fields):
    return vp.from_diffusers({"_class_name": name, "beta_schedule": "squaredcos_cap_v2"} | fields)


LEAPING = vp.Discrete(np.r_[[1e-7] * 9, 0.9, np.linspace(1e-4, 0.02, 990)])
# A schedule, the data's std, and a time to save at. Those of one class share a compilation.
CASES = {
    "narrow": (LINEAR, 0.001, 0.1),
    "wide": (LINEAR, 100, 0.5),
    "steep": (vp.Linear(0.1, 4500), 0.02, 1e-4),
    "infinite β": (vp.RectifiedFlow(), 2, 0.9),
    "cosine table": (vp.Unscaled(table()), 0.5, 0.9977),
    "paused table": (vp.Unscaled(table(rescale_betas_zero_snr=True)), 0.5, 0.9977),
    "late table": (vp.Unscaled(vp.Discrete(np.r_[np.zeros(10), DDPM_BETAS[10:]])), 0.002, 0.1),
    "leaping table": (vp.Unscaled(LEAPING), 0.1, 0.1),
}
QUANTILES = stats.norm.ppf((np.arange(20_000, dtype=np.float32) + 0.5) / 20_000)[:, None]
FEW = np.float32(QUANTILES[50::100])


def score_of(schedule, std, mean=0.0, ripple=0.0):
    """As arrays, the parameters cause no new compilation."""
    std, mean, ripple = (jnp.asarray(value, "f4") for value in (std, mean, ripple))

    def score(x, t):
        variance = schedule.alpha_bar(t) * std**2 + schedule.variance(t)
        return (schedule.alpha(t) * mean - x) / variance + ripple * (1e4 * x % 2 - 1)

    return score


def spread(schedule, std, t):
    """The std of the noised data. The tests of schedules hold α and σ to mpmath."""
    return np.hypot(np.asarray(schedule.alpha(t)) * std, schedule.sigma(t))


@pytest.mark.parametrize("name", CASES)
def test_the_flow_suits_any_data(name):
    schedule, _, t = CASES[name]
    # The leap is too wide for narrower data.
    for std in np.geomspace(0.1 if name == "leaping table" else 0.001, 100, 6):
        x = FEW * spread(schedule, std, [1.0, 1.0])[0]
        flowed = vp.reverse.flow(schedule, score_of(schedule, std), x, 1, 0, ts=[t, 0])
        assert_allclose(np.asarray(flowed)[..., 0], FEW * spread(schedule, std, [t, 0]), 0.003)


@pytest.mark.parametrize("name", CASES)
def test_the_samples_suit_any_data(name, key):
    schedule, std, t = CASES[name]
    x = np.float32(QUANTILES * spread(schedule, std, [1.0, 1.0])[0])
    drawn = vp.reverse.sample(schedule, score_of(schedule, std), x, 1, 0, ts=[t, 0], key=key)
    # 3% is the bias of up to 1%, and 4 standard errors.
    assert_allclose(np.std(np.asarray(drawn), axis=0)[:, 0], spread(schedule, std, [t, 0]), 0.03)


def flow(schedule, score, x, start, end):
    return np.asarray(vp.reverse.flow(schedule, score, x, start, end, ts=[end, end]))[:, 0]


@pytest.mark.parametrize(
    "schedule", [LINEAR, table("DDIMScheduler", rescale_betas_zero_snr=True)], ids=["VP", "β = 1"]
)
def test_the_flow_inverts_data_that_is_not_centred(schedule):
    score, ends = score_of(schedule, 0.01, mean=3), [0.0, 1.0]
    x, noise = (3 * np.asarray(schedule.alpha(ends)) + spread(schedule, 0.01, ends) * FEW).T[
        ..., None
    ]
    assert_allclose(flow(schedule, score, x, 0, 1), noise, atol=0.01 * noise.max())
    assert_allclose(flow(schedule, score, noise, 1, 0), x, atol=1e-4)


def test_the_flow_sorts_states_into_narrow_modes():
    for std in (0.002, 0.2):
        data = vp.Mixture([0.3, 0.7], [[-1], [1]], [[[std**2]]] * 2)
        ends = vp.reverse.flow(LINEAR, partial(data.predict_score, LINEAR), FEW, 1.0, 0.0)
        # A third of what is promised.
        assert_allclose(ends, vp.reverse.exact_flow(LINEAR, data, FEW, 1.0, 0.0), 0, 0.0033 * std)


def test_a_data_point_whose_score_divides_by_sigma(key):
    score = score_of(LINEAR, 0, mean=3)
    assert_allclose(flow(LINEAR, score, FEW, 1, 0), 3, 1e-5)
    drawn = vp.reverse.sample(LINEAR, score, np.float32(QUANTILES), 1, 0, ts=[0, 0], key=key)
    assert_allclose(drawn, 3, 1e-5)


def log_spread(std, beta_max, t):
    return jnp.log1p((std**2 - 1) * jnp.exp(-0.1 * t - (beta_max - 0.1) * t**2 / 2)) / 2


@pytest.mark.parametrize("noisy", [False, True], ids=["flow", "sample"])
def test_derivatives_in_the_data_the_schedule_and_the_times(noisy, key):
    def log_std(values):
        std, beta_max, start, end = values
        x = (np.float32(QUANTILES) if noisy else FEW) * jnp.exp(log_spread(std, beta_max, start))
        run = partial(vp.reverse.sample, key=key) if noisy else vp.reverse.flow

        def score(x, t):
            return -x * jnp.exp(-2 * log_spread(std, beta_max, t))

        return jnp.log(run(vp.Linear(0.1, beta_max), score, x, start, end).std())

    # The tests of log_prob take the flow's derivatives in reverse mode.
    found = jax.jit((jax.grad if noisy else jax.jacfwd)(log_std))
    expected = jax.jit(jax.grad(lambda values: log_spread(values[0], values[1], values[3])))
    cases = np.float32([[0.3, 20, 1, 0], [0.05, 10, 0.3, 0.1], [0.3, 5, 0.4, 0.4]])
    for case in cases[:2] if noisy else cases:  # Only a flow may take no time.
        assert_allclose(found(case), expected(case), *((0.15, 0.08) if noisy else (0.005, 0.01)))


def test_a_state_at_rest_has_the_right_derivative():
    def flow(x):
        return vp.reverse.flow(vp.EDM(), lambda x, t: -x / (0.2**2 + t**2), x, 80.0, 0.0)

    assert_allclose(jax.jit(jax.jacfwd(flow))(np.zeros((1, 1), "f4")), 0.2 / 80, 0.002)


@pytest.mark.parametrize(
    ("schedule", "data", "words"),
    [
        (vp.Discrete(np.r_[DDPM_BETAS[1:] / 2, 1]), {"std": 1}, "α drops to 0"),
        (LEAPING, {"std": 0.002}, "σ leaps"),
        (LINEAR, {"std": np.nan}, "use schedule.sigma"),
        (LINEAR, {"std": 1, "ripple": 300}, "changes too fast"),
    ],
)
def test_what_cannot_be_followed_is_refused(schedule, data, words):
    with pytest.raises(ValueError, match=words):
        flow(schedule, score_of(schedule, **data), FEW, 1.0, 0.0)


def test_samples_are_refused_at_a_leap_too(key):
    schedule, x = vp.Unscaled(LEAPING), np.float32(QUANTILES)
    with pytest.raises(ValueError, match="σ leaps"):
        vp.reverse.sample(schedule, score_of(schedule, 0.002), x, 1, 0, ts=[0, 0], key=key)
