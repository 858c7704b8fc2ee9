"""Right samplers pass, and planted bugs fail with a diagnosis.

Each count and each path costs time, so a case gets the fewest that show what it is there for.
"""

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
    dpm_solver,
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
DEFAULT_COUNTS = {"steps": None}


def offset_leading(steps):
    return np.append(leading(steps)[:-1] + 1, -1).clip(max=999)


RIGHT = {
    "DDIM": (ddim(), TABLE, DEFAULT_COUNTS),
    "DDIM, clipped": (ddim(clip=1), TABLE, {}),
    "DDIM, η = 0.5": (ddim(eta=0.5), TABLE, {}),
    "DDIM as in SD": (ddim(betas=SD_BETAS, spacing=offset_leading, last=1 - 0.00085), SD, {}),
    "DDPM": (ddpm(), TABLE, DEFAULT_COUNTS),
    "DDPM, large variance, leading, clipped": (ddpm(None, True, leading, True), TABLE, {}),
    "DPM++ 2M": (dpm_multistep(), SD, SECOND),
    "DPM++ 2M, rounded": (dpm_multistep(rounded=True), SD, SECOND),
    "DPM++ 2M SDE": (dpm_multistep(noisy=True), SD, SECOND),
    "DPM++ 2M SDE, rounded": (dpm_multistep(noisy=True, rounded=True), SD, {}),
    "PLMS": (plms(), SD, {}),
    "PLMS in bfloat16": (through(NETWORKS["bfloat16"], plms()), SD, {}),
    "Euler in σ, from below σ_max": (edm(heun=False, high=14.6), EDM, {}),
    "Euler in σ, down to Stable Diffusion's σ_min": (edm(heun=False, low=0.03), EDM, {}),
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
    "inversion": (inversion(), SD, INVERTING | DEFAULT_COUNTS),
    "DDPM on a steep table": (ddpm(betas=STEEP), vp.Discrete(STEEP), {}),
    "DPM-Solver-2": (dpm_2(), EDM, {}),
    "DPM-Solver-2, ancestral": (dpm_2(ancestral=True), EDM, {}),
    "Euler with much churn, from below σ_max": (edm(heun=False, churn=80, high=14.6), EDM, {}),
    "Heun with noise": (heun_with_noise(), LINEAR, {}),
    "a splitting": (heun_with_noise("noise first"), LINEAR, FIRST),
    "exponential Euler": (exponential_euler, LINEAR, FIRST),
    "a flow's SDE": (flow_sde(), FLOW, {}),
    "score_sde's Euler": (score_sde("euler"), LINEAR, {}),
    "score_sde's reverse diffusion": (score_sde("reverse diffusion"), LINEAR, DEFAULT_COUNTS),
    "score_sde's ancestral": (score_sde("ancestral"), LINEAR, {"steps": 30}),
    "score_sde on VE": (score_sde("reverse diffusion", exploding=True), vp.VE(), {}),
    "adaptive": (adaptive(), EDM, DEFAULT_COUNTS),
    "adaptive DPM-Solver": (dpm_adaptive, EDM, {}),
}

# A sampler, its schedule, the counts or options that show its bug, and words of the diagnosis.
WRONG = [
    # The model is misused.
    (ddim("k + 1"), TABLE, 4, "The index is off by one"),
    (ddim("time for index"), TABLE, 4, "a time for an index"),
    (flow("index"), FLOW, 4, "an index for a time"),
    (flow("time reversed"), FLOW, 4, "time reversed"),
    (inversion("index error"), SD, INVERTING, "raises IndexError"),
    # It is told another time, or its output is misread.
    (ddim("k - 1"), TABLE, None, "off by one, the model is told k - 1"),
    (ddim("k + 1, clamped"), TABLE, 4, "told k + 1"),
    (ddim("k + 5"), TABLE, 4, "told k + 5"),
    (ddim("k - 10"), TABLE, 50, "told k - 10"),
    (ddim("k - 5"), TABLE, FIRST | {"steps": 4}, "told k - 5"),
    (ddpm("k - 1"), TABLE, 4, "told k - 1"),
    (ddpm("k - 1", clip=True), TABLE, 4, "told k - 1"),
    (ddim("next time"), TABLE, 4, "the time of the next step"),
    (edm("next sigma", heun=False), EDM, 4, "the time of the next step"),
    (plms("a warm-up at the old time"), SD, 4, "call 2 names index 999 for a state at index 749"),
    (ddim("v for noise"), TABLE, 4, "as if it were ε"),
    (ddim("sign"), TABLE, 4, "used with the wrong sign"),
    (flow("sign"), FLOW, 4, "used with the wrong sign"),
    (euler(score=-1), LINEAR, 4, "used with the wrong sign"),
    # The start or the end.
    (ddim("not respaced"), TABLE, 4, "may not be respaced"),
    (ddim(299), TABLE, 4, "part of the schedule is skipped"),
    (ddim(699), TABLE, 4, "part of the schedule is skipped"),
    (ddim(799), TABLE, {"t_start": 1.0, "steps": 7}, "part of the schedule is skipped"),
    (ddim(249), TABLE, {"t_start": 0.75, "steps": 4}, "starts at the wrong time"),
    (edm("scales the start"), EDM, 4, "scaled by 80"),
    (inversion("loop counter"), SD, INVERTING | {"steps": 13}, "loop's counter"),
    (ddim("last step skipped"), TABLE, 4, "stops early, at index 249"),
    (ddim("stops 20 early"), TABLE, 4, "stops early, at index 19"),
    (ddpm("noise after the last step"), TABLE, 4, "noise is added after the last step"),
    (ddpm("noise after the last step", spacing=leading), TABLE, 4, "noise is added after the last"),
    (euler(0.5, 0, end=0.05), LINEAR, 50, "stops early, at t = 0.05"),
    (euler(0.5, 0, end=0.2, extra=1), LINEAR, {"t_end": 0.2, "steps": 50}, "one step too many"),
    (heun_on_the_flow("last step skipped"), LINEAR, 20, "stops early"),
    # The stride.
    (ddim("fixed stride"), TABLE, None, "wrong stride"),
    (ddpm("fixed stride"), TABLE, 7, "wrong stride"),
    (ddpm("steps to k - 1"), TABLE, 4, "wrong stride"),
    (plms("fixed stride"), SD, 12, "wrong stride"),
    (inversion("fixed stride"), SD, INVERTING, "is not DDIM's from index 142 to index 285"),
    (inversion("levels swapped"), SD, INVERTING, "names index 499, but its state is at index -1"),
    (ddim("one coefficient off by one"), TABLE, 4, "index 749, but its state is at index 750.3"),
    (ddpm("the wrong product in the mean"), TABLE, 4, "index 749, but its state is at index 98"),
    (dpm_2("told the old σ"), EDM, 4, "call 2 names t = 80, but its state is at t = 27.89"),
    (dpm_2("told the arithmetic mean"), EDM, 4, "t = 44.86, but its state is at t = 27.89"),
    # The coefficients.
    (ddim("no root"), TABLE, 4, "wrong coefficients for the noise: call 2"),
    (ddpm("no noise"), TABLE, 4, "wrong coefficients for the noise: call 2"),
    (plms("a wrong weight"), SD, 7, "wrong coefficients for the noise: call 5"),
    (dpm_multistep("weights do not sum to 1"), SD, 4, "wrong coefficients for the signal: call 3"),
    (ddim("grows by 0.06/n²"), TABLE, 4, "wrong coefficients: call 2 names index 749"),
    (ddim("grows by 3% unless n divides 1000"), TABLE, 7, "wrong coefficients: call 2"),
    (flow_sde("floor"), FLOW, 30, "blows up"),
    # The amount of noise.
    (ddim("direction ignores eta", 0.5), TABLE, 4, "whose squares must sum to σ²"),
    (ddim("direction ignores eta", 0.5, SD_BETAS, clip=1), SD, 4, "whose squares must sum to σ²"),
    (ancestral("steps to the next sigma"), EDM, 4, "keeps old noise of 9.72 and adds 9.6"),
    (ancestral("noise of the next sigma"), EDM, 20, "where 39.7 is right"),
    (ddpm("ratio inverted"), TABLE, 4, "where 0.941 is right"),
    (ddpm("variance of the next step"), TABLE, 4, "where 0.992 is right"),
    (ddpm("variance for std"), TABLE, 4, "wrong variance"),
    (ddpm("2% more noise"), TABLE, 4, "wrong variance"),
    (dpm_multistep("noise of the old σ", noisy=True), SD, 4, "where 0.933 is right"),
    (dpm_multistep("half the variance", noisy=True), SD, 4, "where 0.933 is right"),
    (euler(noise=0.7, snr=0.16), LINEAR, 50, "Langevin step to call 2 has 0.7"),
    (edm("churn not told", churn=40), EDM, 4, "noise is added, but the model is not told"),
    (edm("steps from before churn", churn=40), EDM, 4, "keeps too much of the old noise"),
    # The kind of noise.
    (ddpm("one noise for all coordinates"), TABLE, 4, "coordinates share their noise"),
    (ddpm("one noise for all paths"), TABLE, 4, "all paths share it"),
    (ddpm("one noise for all steps"), TABLE, 4, "the noise is that of the step to call 2 again"),
    (ddpm("uniform noise"), TABLE, 4, "has a mean"),
    (ancestral("first draw is the start"), EDM, 4, "draws no noise, as with a reused draw"),
    (flow_sde("random coefficient"), FLOW, 4, "as with a random factor"),
    (heun_with_noise("independent stages"), LINEAR, 20, "independent noise"),
    # The limit.
    (ddim(clip=0.5), TABLE, {"steps": 4, "paths": 512}, "what a point hides: clipping"),
    (dpm_multistep("history never updated"), SD, 4, "predictions that are stale"),
    (ddpm("betas not respaced"), TABLE, 4, "it rescales the state 0.19 times"),
    (edm("sigma squared", heun=False, high=8), EDM, 4, "wrong stride or spacing: call 2"),
    (edm("churn adds stds", heun=False, churn=40), EDM, 4, "of variance 0.0"),
    (edm(heun=False, low=0.2), EDM, 4, "too much noise for one last step"),
    (flow("unshifted time"), FLOW, 4, "call 2 names t = 0.75, but its state is at t = 0.9,"),
    (flow("unshifted step"), FLOW, 4, "call 2 names t = 0.9, but its state is at t = 0.75,"),
    (edm(heun=False, low=0.1), EDM, 4, "too much noise for one last step"),
    (euler(noise=0), LINEAR, 4, "whole g² on the score but no noise"),
    (euler(0.5, 0, drift=0), LINEAR, 4, "it rescales the state 0.00 times"),
    (euler(score=1.02), LINEAR, 4, "1.02 g² on the score"),
    (euler(noise=1.02), LINEAR, FIRST | {"steps": 4}, "its noise is 1.0"),
    (heun_with_noise(noise=1.02), LINEAR, 4, "its noise is 1.0"),
    (adaptive("10% too steep"), EDM, None, "wrong flow"),
    # The order.
    (dpm_multistep("sign"), SD, SECOND, "sign flipped, so the order is 1 and not the 2 claimed"),
    (through(NETWORKS["float16"], dpm_multistep("sign", noisy=True)), SD, 30, "second-order term"),
    (dpm_multistep("no half"), SD, 20, "the term in it is 2 times the right one"),
    (dpm_multistep("ratio inverted"), SD, 50, "is inverted"),
    (dpm_multistep(order=1), SD, SECOND, "no second-order term"),
    (dpm_multistep(), SD, {"order": 3}, "not the 3 that"),
    (plms("history reversed"), SD, 20, "the term in it is -7 times the right one"),
    (edm("second slope only"), EDM, 20, "wrong second-order term"),
    (edm("second slope over the old sigma"), EDM, 4, "the way that it combines its stages"),
    (ancestral("measures to the renoised level", True), EDM, 20, "wrong second-order term"),
    (heun_on_the_flow("old time"), LINEAR, SECOND, "a stage has the wrong time or state"),
    (heun_on_the_flow("old state"), LINEAR, 20, "a stage has the wrong time or state"),
]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_sampler_passes(name, key):
    sample, schedule, options = RIGHT[name]
    options = {"steps": [4, 30], "paths": 64} | options
    vp.verify.sampler(sample, schedule, key=key, **options).assert_passed()


@pytest.mark.parametrize("steps", [4, 50])
@pytest.mark.parametrize("name", ["DDIM as in SD", "Heun in σ", "Euler on the flow"])
def test_a_right_sampler_passes_at_one_count(name, steps, key):
    sample, schedule, _ = RIGHT[name]
    vp.verify.sampler(sample, schedule, key=key, steps=steps, paths=64).assert_passed()


@pytest.mark.parametrize(
    ("sample", "schedule", "options", "words"), WRONG, ids=[case[-1] for case in WRONG]
)
def test_a_bug_fails_with_a_diagnosis(sample, schedule, options, words, key):
    options = options if isinstance(options, dict) else {"steps": options}
    report = vp.verify.sampler(sample, schedule, key=key, **{"paths": 64} | options)
    assert report.verdict == "fail", report
    assert words in report.diagnosis, report


@pytest.mark.parametrize("name", ["a splitting", "exponential Euler"])
def test_converging_is_no_reason_to_pass(name, key):
    sample, schedule, _ = RIGHT[name]
    report = vp.verify.sampler(sample, schedule, key=key, steps=[4, 30], paths=64)
    assert report.verdict == "inconclusive", report
    assert "With 4 steps, call " in report.message
    assert "reference" in report.message and "pass order=1" in report.message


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
def test_half_precision_changes_no_verdict(sample, schedule, words, key):
    sample = through(NETWORKS["bfloat16"], sample)
    report = vp.verify.sampler(sample, schedule, key=key, steps=[7, 30], paths=64)
    assert words in report.message, report
    assert report.passed == words.startswith("It is")


def test_a_sampler_may_finish_one_batch_before_it_starts_the_next(key):
    def in_batches(sample):
        return lambda model, x, steps: np.concatenate(
            [sample(model, x[first : first + 100], steps) for first in range(0, len(x), 100)]
        )

    assert "It is EDM's Heun" in vp.verify.sampler(in_batches(edm()), EDM, steps=7).message
    report = vp.verify.sampler(in_batches(ddpm(seed=1)), TABLE, steps=7, paths=200)
    assert "the noise has a mean" in report.diagnosis or "share their noise" in report.diagnosis


@pytest.mark.parametrize(
    ("port", "original", "schedule", "words"),
    [
        (edm(low=0.02), edm(), EDM, "at call 2: it names t = 12.68"),
        (flow("low end shifted twice"), flow(), FLOW, "at call 2: it names t = 0.85"),
        (edm(), edm(churn=40), EDM, "at call 1: it names t = 80, and `like` t = 113.1"),
        (ddpm(large=True), ddpm(), TABLE, "the step before it adds noise of"),
        (dpm_multistep(order=1), dpm_multistep(), SD, "at call 3: the step before it has"),
        (ddim(clip=0.5), ddim(), TABLE, "from `like` on the mixture"),
        (ddpm("2% more noise"), ddpm(), TABLE, "the step before it adds noise of"),
        (dpm_solver(1, denoises=True), dpm_solver(1), LINEAR, "5 times, and `like` 4 times"),
        (ddim(), vp.samplers.ddim, TABLE, None),
        (ddpm(), ddim(eta=1.0, seed=1), TABLE, None),
        (through(NETWORKS["float16"], dpm_multistep()), vp.samplers.dpmpp_2m, SD, None),
        (exponential_euler, exponential_euler, LINEAR, None),
    ],
)
def test_a_port_is_held_to_its_original(port, original, schedule, words, key):
    report = vp.verify.sampler(port, schedule, like=original, key=key, steps=[4, 20], paths=512)
    if words is None:
        assert report.passed and report.message.endswith("It equals `like`."), report
    else:
        assert report.cause == "like", report
        assert words in report.diagnosis, report
