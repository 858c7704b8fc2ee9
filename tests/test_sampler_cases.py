"""Right samplers pass, and planted bugs fail with a diagnosis."""

import numpy as np
import pytest
from samplers import (
    SD,
    SD_BETAS,
    TABLE,
    ancestral,
    ddim,
    ddpm,
    dpm_multistep,
    edm,
    euler,
    flow,
    heun_on_the_flow,
    inversion,
    leading,
    plms,
    sub_vp_rates,
    ve_rates,
)

import vpsde_jax as vp

LINEAR, EDM, FLOW = vp.Linear(), vp.EDM(), vp.RectifiedFlow()
INVERTING, SECOND = {"t_start": 0.0, "t_end": 1.0}, {"order": 2}


def offset_leading(steps):
    return np.append(leading(steps)[:-1] + 1, -1).clip(max=999)


RIGHT = {
    "DDIM": (ddim(), TABLE, {}),
    "DDIM, clipped": (ddim(clip=1), TABLE, {}),
    "DDIM, η = 0.5": (ddim(eta=0.5), TABLE, {}),
    "DDIM as in SD": (ddim(betas=SD_BETAS, spacing=offset_leading, last=1 - 0.00085), SD, {}),
    "DDPM": (ddpm(), TABLE, {}),
    "DDPM, large variance, leading, clipped": (ddpm(None, True, leading, True), TABLE, {}),
    "DPM++ 2M": (dpm_multistep(), SD, SECOND),
    "DPM++ 2M, rounded": (dpm_multistep(rounded=True), SD, SECOND),
    "DPM++ 2M SDE": (dpm_multistep(noisy=True), SD, SECOND),
    "DPM++ 2M SDE, rounded": (dpm_multistep(noisy=True, rounded=True), SD, {}),
    "PLMS": (plms(), SD, {}),
    "Euler in σ, from below σ_max": (edm(heun=False, high=14.6), EDM, {}),
    "Heun in σ": (edm(), EDM, SECOND),
    "EDM with churn": (edm(churn=40), EDM, {}),
    "ancestral": (ancestral(), EDM, {}),
    "two-step ancestral": (ancestral(two_step=True), EDM, {}),
    "flow Euler": (flow(), FLOW, {}),
    "flow Heun": (flow(heun=True), FLOW, SECOND),
    "Euler-Maruyama": (euler(), LINEAR, {}),
    "Euler-Maruyama on VE": (euler(rates=ve_rates), vp.VE(), {}),
    "predictor-corrector": (euler(snr=0.16), LINEAR, {}),
    "Euler on the flow": (euler(0.5, 0), LINEAR, {}),
    "Euler on sub-VP's flow": (euler(0.5, 0, rates=sub_vp_rates), vp.SubVP(LINEAR), {}),
    "Heun on the flow": (heun_on_the_flow(), LINEAR, SECOND),
    "inversion": (inversion(), SD, INVERTING),
}

WRONG = [
    (ddim, "k - 1", TABLE, "told k - 1"),
    (ddim, "k + 1", TABLE, "off by one"),
    (ddim, "k + 1, clamped", TABLE, "told k + 1"),
    (ddim, "next time", TABLE, "next step"),
    (ddim, "time for index", TABLE, "a time for an index"),
    (ddim, "fixed stride", TABLE, "wrong stride"),
    (ddim, "not respaced", TABLE, "respaced"),
    (ddim, "last step skipped", TABLE, "stops early"),
    (ddim, "stops 20 early", TABLE, "stops early, at index 19"),
    (ddim, "v for noise", TABLE, "as if it were ε"),
    (ddim, "sign", TABLE, "wrong sign"),
    (ddim, "no root", TABLE, "call"),
    (ddim, "one coefficient off by one", TABLE, "call 2"),
    (lambda bug: ddim(bug, eta=0.5), "direction ignores eta", TABLE, "call"),
    (lambda bug: ddim(clip=0.5), "clips the data", TABLE, "clipping"),
    (ddpm, "k - 1", TABLE, "told k - 1"),
    (lambda bug: ddpm(bug, clip=True), "k - 1", TABLE, "told k - 1"),
    (ddpm, "steps to k - 1", TABLE, "wrong stride"),
    (ddpm, "fixed stride", TABLE, "wrong stride"),
    (ddpm, "betas not respaced", TABLE, "call"),
    (ddpm, "ratio inverted", TABLE, "wrong variance"),
    (ddpm, "variance of the next step", TABLE, "wrong variance"),
    (ddpm, "variance for std", TABLE, "wrong variance"),
    (ddpm, "5% more noise", TABLE, "wrong variance"),
    (ddpm, "no noise", TABLE, "call"),
    (ddpm, "noise after the last step", TABLE, "after the last step"),
    (lambda bug: ddpm(bug, spacing=leading), "noise after the last step", TABLE, "after the last"),
    (ddpm, "one noise for all coordinates", TABLE, "coordinates share"),
    (ddpm, "one noise for all paths", TABLE, "call 2"),
    (ddpm, "one noise for all steps", TABLE, "call"),
    (ddpm, "uniform noise", TABLE, "has a mean"),
    (dpm_multistep, "sign", SD, "sign flipped"),
    (dpm_multistep, "no half", SD, "2 times"),
    (dpm_multistep, "ratio inverted", SD, "inverted"),
    (dpm_multistep, "weights do not sum to 1", SD, "call"),
    (dpm_multistep, "history never updated", SD, ""),
    (lambda bug: dpm_multistep(bug, noisy=True), "half the variance", SD, "wrong variance"),
    (plms, "history reversed", SD, "second-order term"),
    (plms, "a warm-up at the old time", SD, "call 2 names index 999"),
    (ddpm, "the wrong product in the mean", TABLE, "call 2"),
    (
        lambda bug: ddim(bug, eta=0.5, betas=SD_BETAS, clip=1),
        "direction ignores eta",
        SD,
        "variance",
    ),
    (plms, "a wrong weight", SD, "call 5"),
    (edm, "scales the start", EDM, "scaled by 80"),
    (edm, "second slope over the old sigma", EDM, "call 3"),
    (edm, "second slope only", EDM, "second-order term"),
    (lambda bug: edm(bug, heun=False), "next sigma", EDM, "next step"),
    (lambda bug: edm(bug, heun=False, high=8), "sigma squared", EDM, "call"),
    (lambda bug: edm(bug, churn=40), "churn adds stds", EDM, "call"),
    (lambda bug: edm(bug, churn=40), "churn not told", EDM, "call"),
    (lambda bug: edm(bug, churn=40), "steps from before churn", EDM, "call"),
    (ancestral, "steps to the next sigma", EDM, "call"),
    (ancestral, "noise of the next sigma", EDM, "call"),
    (lambda bug: ancestral(bug, True), "measures to the renoised level", EDM, "second-order term"),
    (flow, "unshifted time", FLOW, "call 2 names t = 0.75, but its state is at t = 0.9,"),
    (flow, "unshifted step", FLOW, "call 2"),
    (flow, "time reversed", FLOW, "time reversed"),
    (flow, "index", FLOW, "an index for a time"),
    (flow, "sign", FLOW, "wrong sign"),
    (lambda bug: euler(score=0.5), "half the score", LINEAR, "on the score"),
    (lambda bug: euler(score=-1), "score's sign", LINEAR, "call"),
    (lambda bug: euler(noise=0), "no noise", LINEAR, "on the score"),
    (lambda bug: euler(noise=1.1), "10% more noise", LINEAR, "on the score"),
    (lambda bug: euler(drift=0), "no drift", LINEAR, "call"),
    (lambda bug: euler(0.5, 0, end=0.05), "ends at 0.05", LINEAR, "stop short"),
]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_sampler_passes(name, key):
    sample, schedule, options = RIGHT[name]
    vp.verify.sampler(sample, schedule, key=key, paths=8192, **options).assert_passed()


@pytest.mark.parametrize("steps", [4, 20, 50])
@pytest.mark.parametrize("name", ["DDIM as in SD", "DDPM", "Heun in σ", "Euler on the flow"])
def test_a_right_sampler_passes_at_one_count(name, steps, key):
    sample, schedule, _ = RIGHT[name]
    vp.verify.sampler(sample, schedule, key=key, steps=steps).assert_passed()


@pytest.mark.parametrize(("make", "bug", "schedule", "words"), WRONG, ids=[c[1] for c in WRONG])
def test_a_bug_fails_with_a_diagnosis(make, bug, schedule, words, key):
    report = vp.verify.sampler(make(bug), schedule, key=key, paths=4096)
    assert report.verdict == "fail", report
    assert words in report.diagnosis, report


@pytest.mark.parametrize(
    ("sample", "schedule", "options", "words"),
    [
        (inversion("loop counter"), SD, INVERTING, "loop's counter"),
        (inversion("levels swapped"), SD, INVERTING, "wrong flow"),
        (dpm_multistep("sign"), SD, SECOND, "sign flipped"),
        (dpm_multistep(order=1), SD, SECOND, "no second-order term"),
        (dpm_multistep(), SD, {"order": 3}, "not the 3"),
        (heun_on_the_flow("old time"), LINEAR, SECOND, "not the 2"),
    ],
)
def test_a_bug_fails_given_what_the_sampler_claims(sample, schedule, options, words, key):
    report = vp.verify.sampler(sample, schedule, key=key, **options)
    assert report.verdict == "fail", report
    assert words in report.diagnosis, report
