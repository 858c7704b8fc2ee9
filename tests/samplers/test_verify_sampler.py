"""The interface of `verify.sampler`: what it takes, what it reports, and how it refuses."""

import json

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written_samplers import (
    BETAS,
    SD,
    SD_BETAS,
    TABLE,
    ddim,
    ddpm,
    dpm_multistep,
    dpm_solver,
    edm,
    euler,
    leading,
    products,
)

import vpsde_jax as vp

LINEAR = vp.Linear()
GAUSSIAN = vp.Mixture([1], [[2]], [[[0.25]]])
TILTED = vp.Mixture([1, 2], [[1, 1], [-1, 0]], [np.eye(2), [[1, 0.5], [0.5, 1]]])


def exact(model, x, steps):
    return vp.reverse.exact_flow(model.schedule, model.mixture, x, model.t_start, model.t_end)


@pytest.mark.parametrize("schedule", [SD, vp.SubVP(LINEAR), vp.RectifiedFlow()], ids=repr)
def test_the_model_agrees_with_the_mixture(schedule, rng, x64):
    model = vp.verify.ExactModel(schedule, TILTED, 1.0, 0.0)
    x, t = rng.normal(size=(5, 2)), np.array([0.001, 0.02, 0.3137, 0.5, 1.0])
    named = t if schedule.entries is None else 1000 * t - 1
    for name in ("noise", "x0", "velocity", "score"):
        expected = getattr(TILTED, f"predict_{name}")(schedule, x, t)
        assert_allclose(getattr(model, name)(x, named), expected, 1e-6, 1e-8)
        assert_allclose(getattr(model, name)(x[2], named[2]), expected[2], 1e-6, 1e-8)


def test_denoise_takes_unscaled_states_on_any_schedule():
    model = vp.verify.ExactModel(SD, GAUSSIAN, 1.0, 0.0)
    expected = 2 + 0.25 / (0.25 + 9) * (5 - 2)
    assert_allclose(model.denoise(np.array([[5.0]]), 3.0), expected)
    assert_allclose(jax.jit(model.denoise)(jnp.array([[5.0]]), 3.0), expected, 1e-6)


def test_the_report_has_the_order_eta_and_calls(key):
    report = vp.verify.sampler(ddim(), TABLE, key=key)
    assert abs(report.order - 1) < 0.1
    assert (report.eta, report.model_calls) == (0, 50)
    assert [row["model_calls"] for row in report.rows] == [4, 7, 13, 20, 30, 50]
    json.dumps(report.to_dict(), allow_nan=False)
    assert_allclose(vp.verify.sampler(ddim(eta=0.5), TABLE, steps=20).eta, 0.5, atol=0.02)


def test_a_fixed_stride_fails_only_at_counts_that_do_not_divide_the_table():
    assert vp.verify.sampler(ddim("fixed stride"), TABLE, steps=[20, 250])
    report = vp.verify.sampler(ddim("fixed stride"), TABLE, steps=30)
    # The timesteps are 999, 966 and 932, and the stride is 33.
    assert "call 3 names index 932, but its state is at index 933" in report.diagnosis
    assert [row["call"] for row in report.trace if row["first_wrong"]] == [3]
    ax = vp.plot.trace(report)
    assert "932" in ax.get_legend().get_texts()[-1].get_text()
    plt.close(ax.figure)


@pytest.mark.fully_compiled
def test_accuracy_is_judged_only_with_a_tolerance(key):
    assert vp.verify.sampler(ddim(), TABLE, steps=20, key=key)
    report = vp.verify.sampler(ddim(), TABLE, steps=20, tolerance=0.05, key=key)
    assert "consistent, but ends" in report.message
    assert vp.verify.sampler(ddim(), TABLE, tolerance=0.05, key=key)
    noisy = {"steps": 20, "tolerance": 0.05, "paths": 8192, "key": key}
    assert "consistent, but inaccurate" in vp.verify.sampler(ddpm(), TABLE, **noisy).message


def test_states_start_at_the_first_call_and_that_error_is_apart(key):
    report = vp.verify.sampler(ddim(betas=SD_BETAS, spacing=leading), SD, GAUSSIAN, steps=30)
    assert report.passed
    assert report.rows[0]["start"] == 957
    alpha = products(SD_BETAS)[957] ** 0.5
    assert_allclose(report.start_error["mean"], 2 * alpha / (1 - 0.75 * alpha**2) ** 0.5, 0.03)


def test_a_start_that_the_caller_names_is_held_to():
    report = vp.verify.sampler(ddim(), TABLE, steps=20, t_start=0.6)
    assert "call 1 names index 999, but its state is at index 599" in report.diagnosis


def test_a_refused_count_is_left_out_unless_the_caller_gave_it():
    def sample(model, x, steps):
        assert 1000 % steps == 0, "steps must divide 1000"
        return ddim()(model, x, steps)

    report = vp.verify.sampler(sample, TABLE)
    assert report.passed
    assert [row["steps"] for row in report.rows] == [4, 20, 50]
    assert "Left out: 7 steps" in str(report)
    with pytest.raises(ValueError, match="With 7 steps, the sampler raised AssertionError: steps"):
        vp.verify.sampler(sample, TABLE, steps=7)


def test_arrays_of_times_stand_for_counts():
    def sample(model, x, times):
        for now, then in zip(times[:0:-1], times[-2::-1], strict=True):
            x += (then - now) * model.velocity(x, np.full(len(x), now))
        return x

    flow = vp.RectifiedFlow()
    grids = [vp.time_grid(flow, steps, "quadratic", t_max=1.0) for steps in (10, 20)]
    report = vp.verify.sampler(sample, flow, steps=grids)
    assert report.passed
    assert [row["steps"] for row in report.rows] == [10, 20]


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_sampler_under_scan_is_traced(shift, verdict):
    table = jnp.asarray(products(BETAS), jnp.float32)

    def sample(model, x, steps):
        def step(x, indices):
            k, j = indices
            noise = model.noise(x, k - shift)
            x0 = (x - jnp.sqrt(1 - table[k]) * noise) / jnp.sqrt(table[k])
            return jnp.sqrt(table[j]) * x0 + jnp.sqrt(1 - table[j]) * noise, None

        ks = np.linspace(999, -1, steps + 1).round().astype(np.int32)
        return jax.lax.scan(step, jnp.asarray(x), (ks[:-1], ks[1:]))[0]

    report = vp.verify.sampler(sample, TABLE, steps=20)
    assert report.verdict == verdict, report
    assert shift == 0 or "off by one" in report.diagnosis


def test_reverse_flow_gives_a_table_times_for_indices():
    def sample(model, x, steps):
        return vp.reverse.flow(TABLE, model.score, x, 1.0, 0.0, steps=steps, solver=diffrax.Euler())

    assert "a time for an index" in vp.verify.sampler(sample, TABLE, steps=25).diagnosis


def test_the_mixtures_predictions_take_times_and_count_as_calls():
    def sample(model, x, steps):
        for k in range(steps, 0, -1):
            score = model.mixture.predict_score(model.schedule, x, k / steps)
            x = x + float(BETAS[1000 * k // steps - 1]) * 500 / steps * (x + np.asarray(score))
        return x

    report = vp.verify.sampler(sample, TABLE, steps=25)
    assert (report.verdict, report.model_calls) == ("pass", 25), report


def test_a_negative_radicand_at_few_steps_fails():
    def sample(model, x, steps):
        return edm(heun=False)(model, x, steps) * np.sqrt(np.float32(steps - 5) / abs(steps - 5))

    report = vp.verify.sampler(sample, vp.EDM())
    assert report.cause == "non-finite"
    assert report.message.startswith("With 4 steps")


def test_a_sampler_that_ignores_steps_is_run_once():
    assert vp.verify.sampler(lambda model, x, _: ddim()(model, x, 500), TABLE).passed
    few = vp.verify.sampler(lambda model, x, _: ddim()(model, x, 10), TABLE)
    assert few.verdict == "inconclusive"


def test_too_few_paths_are_inconclusive_without_a_table(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + np.random.default_rng(0).normal(0, 0.01, x.shape)

    assert vp.verify.sampler(euler(), LINEAR, steps=50, paths=500, key=key)
    report = vp.verify.sampler(sample, LINEAR, steps=50, paths=500, key=key)
    assert (report.verdict, report.paths_needed) == ("inconclusive", 8192)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda ends, x, steps: np.concatenate([ends[:506], ends[506:] + 0.3]), "some points"),
        (lambda ends, x, steps: ends + 0.015, "wrong flow"),
        (lambda ends, x, steps: ends + {125: 0.3}.get(steps, 0), "some counts only"),
        (lambda ends, x, steps: ends + 14 * (steps in (60, 125, 250)), "some counts only"),
    ],
)
def test_errors_that_one_count_or_a_mean_would_hide(spoil, words, key):
    def sample(model, x, steps):
        return spoil(exact(model, x, steps), x, steps)

    report = vp.verify.sampler(sample, LINEAR, steps=[60, 125, 250, 334], key=key)
    assert words in report.diagnosis, report


def test_the_largest_error_is_the_largest(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 0.1 * (np.arange(len(x)) == 300)[:, None]

    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, key=key, steps=40)
    assert_allclose(report.rows[0]["largest_error"], 0.1 / 0.5, 1e-6)


def test_small_errors_in_float64_have_an_order(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 1 / steps**3

    report = vp.verify.sampler(sample, LINEAR, key=key, order=3)
    assert report.passed
    assert_allclose(report.order, 3, 0.01)


def test_the_reports_order_is_the_messages_where_rounding_hides_the_results():
    report = vp.verify.sampler(dpm_solver(3), LINEAR, order=3)
    assert "has order 3" in report.message
    assert report.order == 3


def test_a_flipped_term_is_not_offered_as_a_choice():
    report = vp.verify.sampler(dpm_multistep("sign"), SD, steps=20)
    assert "sign flipped" in report.message
    assert "order=1" not in report.message


def test_misuse_of_the_model_is_named():
    assert "never calls the model" in vp.verify.sampler(lambda m, x, n: x, LINEAR).message
    report = vp.verify.sampler(lambda model, x, steps: model.x0(x, 1.5), LINEAR)
    assert "call 1 gives the model 1.5, which is outside its range" in report.message
    with pytest.raises(ValueError, match="indices from 0 to 999"):
        vp.verify.ExactModel(SD, GAUSSIAN, 1.0, 0.0).noise(np.ones((1, 1)), 1000)


@pytest.mark.parametrize(
    ("sample", "options", "words"),
    [
        (lambda model, x, steps: x[:, 0], {}, "shape of x"),
        (lambda model, x, steps: None, {}, "returned None"),
        (lambda model, x, steps: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda model, x, steps: model.x0(x[:, :2], 0.5), {}, "last axis"),
        (exact, {"steps": []}, "empty"),
        (exact, {"steps": 0}, "at least 1"),
        (exact, {"order": 0}, "positive"),
        (exact, {"t_end": 1.0}, "nothing to sample"),
    ],
)
def test_bad_calls_are_refused(sample, options, words):
    with pytest.raises(ValueError, match=words):
        vp.verify.sampler(sample, LINEAR, **options)


def test_a_constant_that_is_added_beside_noise_fails():
    report = vp.verify.sampler(lambda *run: ddpm()(*run) + 0.01, TABLE, steps=4)
    assert "to the result, the noise has a mean" in report.diagnosis


def test_nothing_is_like_nan():
    assert (
        vp.verify.sampler(ddim(), TABLE, steps=7, like=lambda m, x, n: x * np.nan).cause == "like"
    )


@pytest.mark.parametrize(
    ("sample", "entries"),
    [
        (vp.samplers.euler_maruyama, 100),
        (vp.samplers.heun, 10),
        (lambda model, x, _: vp.samplers.ddim(model, x, 50, eta=1.0), 50),
    ],
)
def test_a_short_table_is_no_fault_of_a_sampler(sample, entries):
    table = vp.Discrete(np.linspace(0.1, min(20, 0.9 * entries), entries) / entries)
    vp.verify.sampler(sample, table).assert_passed()


@pytest.mark.parametrize("name", ["flow", "sample"])
def test_the_defaults_of_reverse_time_pass(name, key):
    def sample(model, x, steps):
        options = {"key": key} if name == "sample" else {}
        return getattr(vp.reverse, name)(LINEAR, model.score, x, 1.0, 0.0, **options)

    vp.verify.sampler(sample, LINEAR, paths=512 if name == "flow" else 4096).assert_passed()
