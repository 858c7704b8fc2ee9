"""Right samplers pass, and planted bugs fail with a diagnosis."""

import numpy as np
import pytest
from written_samplers import (
    NETWORKS,
    SD,
    SD_BETAS,
    TABLE,
    adaptive,
    ancestral,
    ddim,
    ddpm,
    dpm_2,
    dpm_adaptive,
    dpm_multistep,
    edm,
    euler,
    exponential_euler,
    flow,
    flow_sde,
    heun_on_the_flow,
    heun_with_noise,
    inversion,
    leading,
    plms,
    score_sde,
    sub_vp_rates,
    through,
    ve_rates,
)

import vpsde_jax as vp

LINEAR, EDM, FLOW = vp.Linear(), vp.EDM(), vp.RectifiedFlow()
INVERTING, FIRST, SECOND = {"t_start": 0.0, "t_end": 1.0}, {"order": 1}, {"order": 2}
STEEP = np.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2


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
    "PLMS in bfloat16": (through(NETWORKS["bfloat16"], plms()), SD, {}),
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
    "Heun on the flow, of no stated order": (heun_on_the_flow(), LINEAR, {}),
    "inversion": (inversion(), SD, INVERTING),
    "DDPM on a steep table": (ddpm(betas=STEEP), vp.Discrete(STEEP), {}),
    "DPM-Solver-2": (dpm_2(), EDM, {}),
    "DPM-Solver-2, ancestral": (dpm_2(ancestral=True), EDM, {}),
    "Euler with much churn": (edm(heun=False, churn=80), EDM, {}),
    "Heun with noise": (heun_with_noise(), LINEAR, {}),
    "a splitting": (heun_with_noise("noise first"), LINEAR, FIRST),
    "exponential Euler": (exponential_euler, LINEAR, FIRST),
    "a flow's SDE": (flow_sde(), FLOW, {}),
    "score_sde's Euler": (score_sde("euler"), LINEAR, {}),
    "score_sde's reverse diffusion": (score_sde("reverse diffusion"), LINEAR, {}),
    "score_sde's ancestral": (score_sde("ancestral"), LINEAR, {}),
    "score_sde on VE": (score_sde("reverse diffusion", exploding=True), vp.VE(), {}),
    "adaptive": (adaptive(), EDM, {}),
    "adaptive DPM-Solver": (dpm_adaptive, EDM, {}),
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
    (lambda bug: dpm_multistep(bug, noisy=True), "noise of the old σ", SD, "wrong variance"),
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
    (lambda bug: euler(noise=1.1), "10% more noise", LINEAR, "its noise is 1.1"),
    (lambda bug: euler(drift=0), "no drift", LINEAR, "call"),
    (lambda bug: euler(0.5, 0, end=0.05), "ends at 0.05", LINEAR, "stop short"),
    (ddim, "k - 5", TABLE, "told k - 5"),
    (ddim, "k + 5", TABLE, "told k + 5"),
    (ddim, "k - 10", TABLE, "told k - 10"),
    (lambda bug: ddim(299), "from index 299", TABLE, "part of the schedule is skipped"),
    (lambda bug: ddim(699), "from index 699", TABLE, "part of the schedule is skipped"),
    (plms, "fixed stride", SD, "wrong stride"),
    (ddpm, "2% more noise", TABLE, "wrong variance"),
    (dpm_2, "told the old σ", EDM, "call 2 names t = 80, but its state is at t = 27.89"),
    (
        dpm_2,
        "told the arithmetic mean",
        EDM,
        "call 2 names t = 44.86, but its state is at t = 27.89",
    ),
    (lambda bug: euler(noise=0.7, snr=0.16), "a corrector's noise", LINEAR, "Langevin step"),
    (heun_on_the_flow, "old time", LINEAR, "a stage has the wrong time or state"),
    (heun_on_the_flow, "old state", LINEAR, "a stage has the wrong time or state"),
    (heun_on_the_flow, "last step skipped", LINEAR, "stops early"),
    (heun_with_noise, "independent stages", LINEAR, "independent noise"),
    (
        lambda bug: heun_with_noise(noise=1.02),
        "Heun with 2% more noise",
        LINEAR,
        "its noise is 1.0",
    ),
    (ancestral, "first draw is the start", EDM, "a reused draw"),
    (lambda bug: euler(score=1.02), "2% more score", LINEAR, "1.02 g² on the score"),
    (lambda bug: euler(noise=1.02), "Euler with 2% more noise", LINEAR, "its noise is 1.0"),
    (flow_sde, "floor", FLOW, "blows up"),
    (flow_sde, "random coefficient", FLOW, "not Gaussian"),
    (adaptive, "adaptive, 10% too steep", EDM, "wrong flow"),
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
        (inversion("index error"), SD, INVERTING, "raises IndexError"),
        (euler(0.5, 0, end=0.2, extra=1), LINEAR, {"t_end": 0.2}, "one step too many"),
        (inversion("fixed stride"), SD, INVERTING, "wrong stride"),
        (ddim(799), TABLE, {"t_start": 1.0}, "part of the schedule is skipped"),
        (plms("fixed stride"), SD, {"steps": 12}, "wrong stride"),
        (ddim("k - 5"), TABLE, FIRST, "told k - 5"),
        (euler(noise=1.02), LINEAR, FIRST, "its noise is 1.0"),
        (
            inversion("levels swapped"),
            SD,
            INVERTING,
            "names index 499, but its state is at index -1",
        ),
        (dpm_multistep("sign"), SD, SECOND, "sign flipped"),
        (dpm_multistep(order=1), SD, SECOND, "no second-order term"),
        (dpm_multistep(), SD, {"order": 3}, "not the 3 that"),
        (heun_on_the_flow("old time"), LINEAR, SECOND, "not the 2"),
    ],
)
def test_a_bug_fails_given_what_the_sampler_claims(sample, schedule, options, words, key):
    report = vp.verify.sampler(sample, schedule, key=key, **options)
    assert report.verdict == "fail", report
    assert words in report.diagnosis, report


@pytest.mark.parametrize("name", ["a splitting", "exponential Euler"])
def test_converging_is_no_reason_to_pass(name, key):
    sample, schedule, _ = RIGHT[name]
    report = vp.verify.sampler(sample, schedule, key=key)
    assert report.verdict == "inconclusive", report
    assert all(words in report.message for words in ("call ", "reference", "pass order=1")), report


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("sample", "schedule", "words"),
    [
        (edm(), EDM, "It is EDM's Heun"),
        (ddpm(), TABLE, "It is DDPM"),
        (ddim("k - 1"), TABLE, "told k - 1"),
        (dpm_multistep("sign"), SD, "sign flipped"),
    ],
    ids=["Heun", "DDPM", "k - 1", "sign"],
)
def test_how_the_network_is_called_changes_no_verdict(sample, schedule, words, network, key):
    report = vp.verify.sampler(through(NETWORKS[network], sample), schedule, key=key, steps=[7, 30])
    assert words in report.message, report
    assert report.passed == words.startswith("It is")


def test_a_sampler_may_finish_one_batch_before_it_starts_the_next(key):
    def in_batches(sample):
        return lambda model, x, steps: np.concatenate(
            [sample(model, x[first : first + 100], steps) for first in range(0, len(x), 100)]
        )

    assert "It is EDM's Heun" in vp.verify.sampler(in_batches(edm()), EDM, steps=7).message
    report = vp.verify.sampler(in_batches(ddpm(seed=1)), TABLE, steps=7)
    assert report.cause == "noise"


@pytest.mark.parametrize(
    ("port", "original", "schedule", "words"),
    [
        (edm(low=0.02), edm(), EDM, "at call 2: it names t = 12.68"),
        (flow("low end shifted twice"), flow(), FLOW, "at call 2: it names t = 0.85"),
        (edm(), edm(churn=40), EDM, "at call 1: it names t = 80, and `like` t = 113.1"),
        (ddpm(large=True), ddpm(), TABLE, "the step before it adds noise of"),
        (dpm_multistep(order=1), dpm_multistep(), SD, "at call 3: the step before it has"),
        (ddim(clip=0.5), ddim(), TABLE, "from `like` on the mixture"),
        (ddim(), vp.samplers.ddim, TABLE, None),
        (ddpm(), ddim(eta=1.0, seed=1), TABLE, None),
        (through(NETWORKS["float16"], dpm_multistep()), vp.samplers.dpmpp_2m, SD, None),
        (exponential_euler, exponential_euler, LINEAR, None),
    ],
)
def test_a_port_is_held_to_its_original(port, original, schedule, words, key):
    report = vp.verify.sampler(port, schedule, like=original, key=key, steps=[4, 20])
    if words is None:
        report.assert_passed()
    else:
        assert report.cause == "like", report
        assert words in report.diagnosis, report
