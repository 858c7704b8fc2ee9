"""`verify.formula`, against the formulas of the papers, written out in float32."""

import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from oracles import DDPM_BETAS, SD_BETAS, beta, gamma

import vpsde_jax as vp
from vpsde_jax.verify._formulas.levels import levels_at
from vpsde_jax.verify._formulas.quantities import Formula

DDPM, LINEAR, FLOW = vp.Discrete(DDPM_BETAS), vp.Linear(), vp.RectifiedFlow()
BETAS = DDPM_BETAS.astype(np.float32)
BAR = np.cumprod(1 - BETAS)
EXACT_BAR = np.cumprod(1 - DDPM_BETAS)
BEFORE = np.append(np.float32(1), BAR[:-1])
A, S = np.sqrt(BAR), np.sqrt(1 - BAR)
VARIANCE = BETAS * (1 - BEFORE) / (1 - BAR)
ON_X0, ON_XT = BETAS * np.sqrt(BEFORE) / (1 - BAR), (1 - BEFORE) * np.sqrt(1 - BETAS) / (1 - BAR)


def judge(signature, fn, schedule=DDPM):
    """Examples are single numbers, so that a table indexed by t needs no reshaping."""
    *given, returns = signature.replace("->", "").split()
    return vp.verify.formula(
        fn, schedule, given=given, returns=returns, shape=() if given else None
    )


TEXTBOOK = [
    ("x0 noise -> velocity", lambda x, e, t: A[t] * e - S[t] * x),
    ("xt noise -> x0", lambda x, e, t: np.sqrt(1 / BAR)[t] * x - np.sqrt(1 / BAR - 1)[t] * e),
    ("xt x0 -> noise", lambda x, x0, t: (np.sqrt(1 / BAR)[t] * x - x0) / np.sqrt(1 / BAR - 1)[t]),
    ("xt velocity -> x0", lambda x, v, t: A[t] * x - S[t] * v),
    ("velocity xt -> noise", lambda v, x, t: A[t] * v + S[t] * x),
    ("xt velocity -> noise", lambda x, v, t: (x - A[t] * (A[t] * x - S[t] * v)) / S[t]),
    ("xt velocity -> x0", lambda x, v, t: (x - S[t] * (A[t] * v + S[t] * x)) / A[t]),
    ("xt x0 -> score", lambda x, x0, t: (A[t] * x0 - x) / (1 - BAR[t])),
    ("xt score -> x0", lambda x, s, t: (x + (1 - BAR[t]) * s) / A[t]),
    ("noise -> score", lambda e, t: -e / S[t]),
    ("x0 xt -> posterior_mean", lambda x0, x, t: ON_X0[t] * x0 + ON_XT[t] * x),
    (
        "xt noise -> posterior_mean",
        lambda x, e, t: (x - (BETAS / S)[t] * e) / (1 - BETAS[t]) ** 0.5,
    ),
    ("-> posterior_variance", lambda t: VARIANCE[t, None, None]),
    (
        "-> posterior_variance",
        lambda t: ((1 - BEFORE) / (1 - BAR) * (1 - BAR / BEFORE))[t].clip(1e-20),
    ),
    ("-> snr", lambda t: BAR[t] / (1 - BAR[t])),
    ("-> snr", lambda t: 1 / (1 - BAR[t]) - 1),
]


@pytest.mark.parametrize(("signature", "fn"), TEXTBOOK)
def test_textbook_code_passes_and_a_near_miss_fails(signature, fn):
    judge(signature, fn).assert_passed()
    assert judge(signature, lambda *arguments: 1.0005 * fn(*arguments)).verdict == "fail"


def vp_factors(t):
    alpha_bar = np.exp(-2 * gamma(t))
    alpha, sigma = np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
    return alpha, sigma, -sigma, alpha


def sub_vp_factors(t):
    alpha = np.exp(-gamma(t))
    return alpha, 1 - np.exp(-2 * gamma(t)), -beta(t) * alpha / 2, beta(t) * alpha**2


def ve_factors(t):
    sigma = 0.01 * (50 / 0.01) ** t
    return 1 + 0 * t, sigma, 0 * t, sigma * np.float32(np.log(5000))


PROCESSES = {
    "VP": (LINEAR, vp_factors),
    "sub-VP": (vp.SubVP(LINEAR), sub_vp_factors),
    "VE": (vp.VE(), ve_factors),
    "EDM": (vp.EDM(), lambda t: (1 + 0 * t, t, 0 * t, 1 + 0 * t)),
    "flow": (FLOW, lambda t: (1 - t, t, 0 * t - 1, 1 + 0 * t)),
    "unscaled": (vp.Unscaled(DDPM), lambda t: (A[t] / A[t], S[t] / A[t], -S[t], A[t])),
}


@pytest.mark.parametrize("process", PROCESSES)
def test_every_conversion_of_every_process_passes(process):
    schedule, factors = PROCESSES[process]

    def terms(t):
        alpha, sigma, *velocity = factors(t)
        zero, one = np.zeros_like(sigma), np.ones_like(sigma)
        return {
            "x0": (one, zero),
            "noise": (zero, one),
            "xt": (alpha, sigma),
            "velocity": velocity,
            "score": (zero, -1 / sigma),
        }

    def conversion(first, second, returns):
        def fn(one, other, t):
            (a, b), (c, d), (on_x0, on_noise) = map(terms(t).get, (first, second, returns))
            x0, noise = (d * one - b * other, a * other - c * one) / (a * d - b * c)
            return on_x0 * x0 + on_noise * noise

        return fn

    names = ("x0", "noise", "xt", "velocity", "score")
    multiples = {"noise", "score", "velocity"} if process in ("VE", "EDM") else {"noise", "score"}
    for given, returns in itertools.product(itertools.combinations(names, 2), names):
        if returns not in given and not set(given) <= multiples:
            judge(
                " ".join([*given, returns]), conversion(*given, returns), schedule
            ).assert_passed()


MISTAKES = [
    ("sign is flipped", "x0 noise -> velocity", lambda x, e, t: S[t] * x - A[t] * e),
    ("swapped", "x0 noise -> velocity", lambda x, e, t: A[t] * x - S[t] * e),
    ("swapped", "x0 noise -> velocity", lambda x, e, t: S[t] * e - A[t] * x),
    ("added", "x0 noise -> velocity", lambda x, e, t: A[t] * e + S[t] * x),
    ("other community.*flow", "x0 noise -> velocity", lambda x, e, t: e - x),
    ("square roots", "x0 noise -> velocity", lambda x, e, t: BAR[t] * e - (1 - BAR[t]) * x),
    ("off by one", "x0 noise -> velocity", lambda x, e, t: A[t - 1] * e - S[t - 1] * x),
    ("velocity's sign", "xt velocity -> x0", lambda x, v, t: A[t] * x + S[t] * v),
    ("swapped", "xt velocity -> x0", lambda x, v, t: S[t] * x - A[t] * v),
    ("variance for std", "xt noise -> x0", lambda x, e, t: (x - (1 - BAR[t]) * e) / A[t]),
    ("clip", "xt noise -> x0", lambda x, e, t: ((x - S[t] * e) / A[t]).clip(-1, 1)),
    ("minus sign", "noise -> score", lambda e, t: e / S[t]),
    ("divided by σ²", "noise -> score", lambda e, t: -e / S[t] ** 2),
    ("swapped", "x0 xt -> posterior_mean", lambda x0, x, t: ON_XT[t] * x0 + ON_X0[t] * x),
    (
        r"ᾱ_k for ᾱ_\(k-1\)",
        "x0 xt -> posterior_mean",
        lambda x0, x, t: (BETAS * A / (1 - BAR))[t] * x0 + ON_XT[t] * x,
    ),
    ("root", "-> posterior_variance", lambda t: np.sqrt(VARIANCE[t])),
    ("log", "-> posterior_variance", lambda t: np.log(VARIANCE[t].clip(1e-20))),
    ("inverted", "-> posterior_variance", lambda t: (BETAS * (1 - BAR) / (1 - BEFORE))[t]),
    ("off by one", "-> posterior_variance", lambda t: VARIANCE[t - 1]),
    ("off by one", "-> posterior_variance", lambda t: VARIANCE[t + 1]),
    ("^log-SNR", "-> snr", lambda t: np.log(BAR[t] / (1 - BAR[t]))),
    ("^half the log-SNR", "-> snr", lambda t: np.log(A[t] / S[t])),
    ("^the SNR is inverted", "-> snr", lambda t: (1 - BAR[t]) / BAR[t]),
    ("^the score lacks its minus sign, and", "noise -> score", lambda e, t: e / S[t] ** 2),
    ("^the score lacks a division", "noise -> score", lambda e, t: -e),
    ("^ᾱ for √ᾱ and", "x0 noise -> xt", lambda x, e, t: BAR[t] * x + (1 - BAR[t]) * e),
    ("off by [+]1", "x0 noise -> xt", lambda x, e, t: A[-t] * x + S[-t] * e),
    ("^the sign is", "x0 noise -> xt", lambda x, e, t: -A[t] * x - S[t] * e),
    ("^the sign of x0", "x0 noise -> xt", lambda x, e, t: -A[t] * x + S[t] * e),
    ("^the sign of noise", "x0 noise -> xt", lambda x, e, t: A[t] * x - S[t] * e),
    ("takes noise before xt", "xt noise -> x0", lambda e, x, t: (x - S[t] * e) / A[t]),
    ("each other's$", "xt noise -> x0", lambda x, e, t: (S[t] * x - e) / A[t]),
    ("on xt lacks", "xt noise -> x0", lambda x, e, t: x / BAR[t] - (S / A)[t] * e),
    ("on noise lacks", "xt noise -> x0", lambda x, e, t: x / A[t] - (1 / BAR[t] - 1) * e),
    (
        "factor on xt$",
        "x0 xt -> posterior_mean",
        lambda x0, x, t: ON_X0[t] * x0 + (1 - BETAS[t]) ** 0.5 * x,
    ),
    (
        "in both",
        "x0 xt -> posterior_mean",
        lambda x0, x, t: (BETAS * A / (1 - BAR))[t] * x0 + (1 - BETAS[t]) ** 0.5 * x,
    ),
    ("^α/σ", "-> snr", lambda t: A[t] / S[t]),
    ("no known mistake", "-> snr", lambda t: np.minimum(BAR[t] / (1 - BAR[t]), 5)),
    ("own t", "-> snr", lambda t: (BAR / (1 - BAR))[np.sort(t)]),
]


@pytest.mark.parametrize(("diagnosis", "signature", "fn"), MISTAKES)
def test_mistakes_are_named(diagnosis, signature, fn):
    report = judge(signature, fn)
    assert report.verdict == "fail"
    assert re.search(diagnosis, report.diagnosis), report


@pytest.mark.parametrize(
    ("schedule", "alpha", "sigma"),
    [
        (vp.SubVP(DDPM), EXACT_BAR**0.5, 1 - EXACT_BAR),
        (vp.Unscaled(DDPM), np.ones(1000), (1 / EXACT_BAR - 1) ** 0.5),
    ],
)
def test_the_posterior_of_a_process_made_from_a_table_passes(schedule, alpha, sigma):
    alpha, variance = np.append(1.0, alpha), np.append(0.0, sigma) ** 2
    factor = alpha[1:] / alpha[:-1]
    on_xt = factor * variance[:-1] / variance[1:]
    on_x0 = alpha[:-1] - on_xt * alpha[1:]
    posterior = variance[:-1] * (1 - factor * on_xt)
    assert judge("x0 xt -> posterior_mean", lambda x0, x, t: on_x0[t] * x0 + on_xt[t] * x, schedule)
    assert judge("-> posterior_variance", lambda t: posterior[t], schedule)


def test_the_velocity_of_an_unscaled_flow_is_the_derivative_of_its_noise():
    report = judge("noise -> velocity", lambda e, t: e / (1 - t) ** 2, vp.Unscaled(FLOW))
    report.assert_passed()


def test_a_difference_may_lose_what_dividing_by_alpha_or_sigma_does_up_to_a_limit():
    levels = levels_at(FLOW, np.array([0.5, 0.01, 1e-6]))
    lost = Formula(("xt", "noise"), "x0").reference(levels).cancellation
    assert lost == pytest.approx([2**-22 * 2**0.5, 2**-22 * 99, 1e-3], 1e-3)


@pytest.mark.parametrize(
    ("schedule", "factors", "allowed"),
    [
        # Half of ᾱ's error: a rounding for each of 999 products, and the error of the betas.
        # So small an α also gets the absolute errors of a cosine and of the last operations.
        (DDPM, lambda t, scale: (A[t] * np.where(t == 999, scale, 1), S[t]), 1.94e-4),
        # The time's rounding and half of σ²'s own, with the last operations.
        (vp.EDM(), lambda t, scale: (1, t.astype(float) * np.where(t > 1, scale, 1)), 1.83e-6),
    ],
)
def test_the_allowance_for_rounding_is_no_wider_than_its_reasons(schedule, factors, allowed):
    assert noising(lambda t: factors(t, 1 + 0.8 * allowed), schedule).passed
    assert noising(lambda t: factors(t, 1 + 1.2 * allowed), schedule).verdict == "fail"


def test_beta_for_the_posterior_variance_is_shown_in_numbers():
    report = judge("-> posterior_variance", lambda t: BETAS[t])
    assert report.diagnosis.startswith("β for the posterior variance")
    assert "0.00011992 for 5.45319e-05 at index 1" in report.message


def test_the_time_derivative_for_v_prediction_is_named():
    def derivative(x0, noise, t):
        alpha, sigma, *_ = vp_factors(t.astype(float))
        return beta(t) * alpha / 2 * (alpha / sigma.clip(1e-9) * noise - x0)

    assert "time derivative" in judge("x0 noise -> velocity", derivative, LINEAR).diagnosis


def test_a_flow_given_v_prediction_is_named():
    report = judge("x0 noise -> velocity", lambda x, e, t: (1 - t) * e - t * x, FLOW)
    assert "other community's velocity: v-prediction" in report.diagnosis


def test_times_at_which_the_formula_is_infinite_are_left_out():
    def score(noise, t):
        return -noise / np.sqrt(1 - np.exp(-2 * gamma(t)))

    report = judge("noise -> score", score, LINEAR)
    report.assert_passed()
    assert re.search(r"the first t = 0 and the last t = \S+e-06, are left out", report.message)
    no_signal = vp.Discrete(np.append(DDPM_BETAS[:-1], 1))
    report = judge("xt noise -> x0", lambda x, e, t: (x - S[t] * e) / A[t], no_signal)
    assert report.passed and "index 999 is left out" in report.message


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("must be a tuple", {"given": "noise", "returns": "score"}),
        ("not 'eps'", {"given": ("xt", "eps"), "returns": "x0"}),
        ("not 'snr'", {"given": ("snr",), "returns": "x0"}),
        ("returns must be one of", {"given": ("xt", "noise"), "returns": "v"}),
        ("repeat", {"given": ("xt", "noise"), "returns": "xt"}),
        ("one or two arrays", {"given": (), "returns": "xt"}),
        ("t alone", {"given": ("xt",), "returns": "snr"}),
        ("no time at which", {"given": ("xt",), "returns": "x0"}),
        ("no time at which", {"given": ("xt",), "returns": "noise"}),
        ("no time at which", {"given": ("noise",), "returns": "xt"}),
        ("no time at which", {"given": ("noise", "score"), "returns": "x0"}),
        ("not a table", {"given": (), "returns": "posterior_variance"}),
        ("Leave out shape", {"given": (), "returns": "snr", "shape": (3,)}),
        ("one number for each t", {"given": (), "returns": "snr"}),
    ],
)
def test_what_makes_no_formula_is_refused(message, options):
    with pytest.raises(ValueError, match=message):
        vp.verify.formula(lambda *arguments: 1.0, LINEAR, **options)


def noising(factors, schedule):
    def add_noise(x0, noise, t):
        alpha, sigma, *_ = factors(t)
        return alpha * x0 + sigma * noise

    return vp.verify.noising(add_noise, schedule, shape=())


def test_noising_takes_a_users_process_and_one_whose_noise_becomes_infinite():
    def std(t, xp=np):
        return xp.sqrt((25 ** (2 * t) - 1) / (2 * float(np.log(25))))

    own = vp.FromAlphaSigma(jnp.ones_like, lambda t: std(t, jnp))
    noising(lambda t: (1, std(t)), own).assert_passed()
    report = noising(lambda t: (1, np.tan(np.pi / 2 * t)), vp.Unscaled(vp.Cosine(0)))
    assert report.passed and "left out" in report.message, report


@pytest.mark.parametrize(
    ("diagnosis", "factors", "schedule"),
    [
        ("starts at 4e-06", lambda t: (1, 100 * (0.02**2 / 100**2) ** (1 - t)), vp.VE(0.02, 100)),
        ("^time reversed", lambda t: (t, 1 - t), FLOW),
        ("shifted by 3", lambda t: (1 - 3 * t / (1 + 2 * t), 3 * t / (1 + 2 * t)), FLOW),
        ("^variance for std.*σ²", lambda t: (1, t**2), vp.EDM()),
        ("^no known mistake", lambda t: (1, 1.0001 * t), vp.EDM()),
        ("off by one", lambda t: (1, (S / A)[t - 1]), vp.Unscaled(DDPM)),
        ("inside SubVP", vp_factors, vp.SubVP(LINEAR)),
        (r"^variance for std.*SubVP\(schedule\)", sub_vp_factors, LINEAR),
        (r"RectifiedFlow\(\)", lambda t: (1 - t, t), LINEAR),
        (r"RectifiedFlow\(\)", lambda t: (1 - t / 1000, t / 1000), DDPM),
        (r"RectifiedFlow\(\)", lambda t: (1 - t / 999, t / 999), DDPM),
    ],
)
def test_noising_names_the_mistakes_and_conventions_of_other_processes(
    diagnosis, factors, schedule
):
    report = noising(factors, schedule)
    assert report.verdict == "fail"
    assert re.search(diagnosis, report.diagnosis), report


def test_diffusers_formulas_pass():
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    config = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    ddpm, euler = diffusers.DDPMScheduler(**config), diffusers.EulerDiscreteScheduler(**config)
    table = vp.Discrete(SD_BETAS)

    def on_arrays(method):
        return lambda *arguments: method(*map(torch.from_numpy, arguments))

    judge("x0 noise -> velocity", on_arrays(ddpm.get_velocity), table).assert_passed()
    judge("x0 noise -> xt", on_arrays(euler.add_noise), vp.Unscaled(table)).assert_passed()
    variances = torch.stack([ddpm._get_variance(k) for k in range(1000)])
    judge("-> posterior_variance", on_arrays(lambda t: variances[t]), table).assert_passed()
