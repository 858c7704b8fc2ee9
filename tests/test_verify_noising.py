import re

import jax.numpy as jnp
import numpy as np
import pytest
from oracles import DDPM_BETAS, SD_BETAS, gamma

import vpsde_jax as vp

SD = vp.Discrete(SD_BETAS)
ALPHA_BAR = np.cumprod(1 - SD_BETAS.astype(np.float32))


def from_table(table=ALPHA_BAR, formula=lambda a: (np.sqrt(a), np.sqrt(1 - a))):
    def add_noise(x0, noise, t):
        alpha, sigma = formula(table[t][:, None])
        return alpha * x0 + sigma * noise

    return add_noise


def continuous(x0, noise, t):
    alpha_bar = jnp.exp(-2 * gamma(t))[:, None]
    return jnp.sqrt(alpha_bar) * x0 + jnp.sqrt(1 - alpha_bar) * noise


def textbook_cosine(x0, noise, t):
    alpha = (jnp.cos(jnp.pi / 2 * (t + 0.008) / 1.008) / jnp.cos(jnp.pi / 2 * 0.008 / 1.008))[
        :, None
    ]
    return alpha * x0 + jnp.sqrt(1 - alpha**2) * noise


RIGHT = from_table()
MISTAKES = [
    ("variance for std", from_table(formula=lambda a: (np.sqrt(a), 1 - a))),
    ("ᾱ for √ᾱ", from_table(formula=lambda a: (a, np.sqrt(1 - a)))),
    ("off by one.*k \\+ 1", lambda x, z, t: RIGHT(x, z, np.minimum(t + 1, 999))),
    ("off by one.*k - 1", lambda x, z, t: RIGHT(x, z, t - 1)),
    ("off by one.*k - 1", from_table(np.insert(ALPHA_BAR, 0, 1))),
    ("^time reversed", from_table(ALPHA_BAR[::-1])),
    ("^α_k for ᾱ_k", from_table(1 - SD_BETAS.astype(np.float32))),
    ("^linear for scaled-linear", from_table(np.cumprod(1 - np.linspace(0.00085, 0.012, 1000)))),
    ("x \\+ σε", from_table(formula=lambda a: (1, np.sqrt((1 - a) / a)))),
    ("off by one", lambda x, z, t: RIGHT(x, z, t + 1)),
    ("^time reversed", lambda x, z, t: RIGHT(x, z, -t)),
    (
        "betas are rounded to float16",
        from_table(np.cumprod(1 - SD_BETAS.astype("f2").astype("f4"))),
    ),
    ("no known mistake", from_table(np.cumprod(1 - SD_BETAS * 1.00006))),
    ("swapped", lambda x, z, t: RIGHT(z, x, t)),
    ("low precision.*float16", from_table(ALPHA_BAR.astype(np.float16))),
    ("low precision.*bfloat16.*no noise", from_table(ALPHA_BAR.astype(jnp.bfloat16))),
    ("low precision", lambda x, z, t: RIGHT(x, z, t).astype(np.float16)),
    ("own t", lambda x, z, t: RIGHT(x, z, t[:1])),
    ("wrong axis", lambda x, z, t: ALPHA_BAR[t] ** 0.5 * x + (1 - ALPHA_BAR[t]) ** 0.5 * z),
    ("not linear", lambda x, z, t: RIGHT(x, z.clip(-5, 5), t)),
    ("not linear", lambda x, z, t: RIGHT(x, z[::-1], t)),
    ("noise of its own", lambda x, z, t: RIGHT(x, np.random.default_rng().normal(size=x.shape), t)),
    ("NaN.*index 17", from_table(np.where(np.arange(1000) == 17, np.nan, ALPHA_BAR))),
    (
        "no known mistake.*index 640",
        from_table(ALPHA_BAR * np.where(np.arange(1000) == 640, 1.002, 1)),
    ),
    ("no known mistake", lambda x, z, t: RIGHT(x, 1.001 * z, t)),
    ("no known mistake", lambda x, z, t: x),
]


@pytest.mark.parametrize(
    ("add_noise", "schedule"),
    [
        (RIGHT, SD),
        (from_table(np.cumprod(1 - DDPM_BETAS.astype(np.float32))), vp.Discrete(DDPM_BETAS)),
        (from_table(np.float32([0.5, 0])), vp.Discrete([0.5, 1])),
        (continuous, vp.Linear()),
        (textbook_cosine, vp.Cosine()),
    ],
)
def test_float32_rounding_passes(add_noise, schedule):
    report = vp.verify.noising(add_noise, schedule)
    report.assert_passed()
    assert report.diagnosis is None


@pytest.mark.parametrize(("diagnosis", "add_noise"), MISTAKES)
def test_mistakes_are_named(diagnosis, add_noise):
    report = vp.verify.noising(add_noise, SD)
    assert report.verdict == "fail"
    assert re.search(diagnosis, report.diagnosis), report


def test_continuous_mistakes_are_named():
    backwards = vp.verify.noising(lambda x, z, t: continuous(x, z, 1 - t), vp.Linear())
    assert backwards.diagnosis.startswith("time reversed")
    assert vp.verify.noising(continuous, vp.ScaledLinear(0.1, 20)).diagnosis.startswith(
        "linear for"
    )
    assert not vp.verify.noising(continuous, vp.Linear(0.1, 20.01))


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="shaped like x0"):
        vp.verify.noising(lambda x, z, t: (RIGHT(x, z, t), z), SD)
