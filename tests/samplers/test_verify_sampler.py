"""The interface of `verify.sampler`: what it takes, what it reports, and how it refuses."""

import itertools
import json
from functools import partial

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
    through,
    trailing,
)

import vpsde_jax as vp

LINEAR = vp.Linear()
GAUSSIAN = vp.Mixture([1], [[2]], [[[0.25]]])


def exact(model, x, steps):
    """The flow of `GAUSSIAN` on `LINEAR`, which keeps each point's place in the law."""
    assert model.mixture.means.shape == (1, 1)
    alpha = np.exp(-5.025)
    return 2 + 0.5 * (x.astype(float) - 2 * alpha) / np.sqrt(1 - 0.75 * alpha**2)


def test_the_report_has_the_order_eta_and_calls(key):
    report = vp.verify.sampler(ddim(), TABLE, key=key)
    assert abs(report.order - 1) < 0.1
    assert (report.eta, report.model_calls) == (0, 50)
    assert [row["model_calls"] for row in report.rows] == [4, 7, 13, 20, 30, 50]
    json.dumps(report.to_dict(), allow_nan=False)
    assert_allclose(vp.verify.sampler(ddim(eta=0.5), TABLE, steps=20, paths=64).eta, 0.5, atol=0.02)


def test_a_fixed_stride_fails_only_at_counts_that_do_not_divide_the_table():
    assert vp.verify.sampler(ddim("fixed stride"), TABLE, steps=[20, 250])
    report = vp.verify.sampler(ddim("fixed stride"), TABLE, steps=30)
    # The timesteps are 999, 966 and 932, and the stride is 33.
    assert "call 3 names index 932, but its state is at index 933" in report.diagnosis
    assert [row["call"] for row in report.trace if row["first_wrong"]] == [3]
    ax = vp.plot.trace(report)
    assert "932" in ax.get_legend().get_texts()[-1].get_text()
    plt.close(ax.figure)


def test_accuracy_is_judged_only_with_a_tolerance(key):
    error = vp.verify.sampler(ddim(), TABLE, steps=20, key=key).rows[0]["mean_error"]
    assert vp.verify.sampler(ddim(), TABLE, steps=20, tolerance=1.1 * error, key=key)
    report = vp.verify.sampler(ddim(), TABLE, steps=20, tolerance=0.9 * error, key=key)
    assert "consistent, but ends" in report.message
    report = vp.verify.sampler(ddim(), TABLE, tolerance=0.05, key=key)
    assert "With 334 steps it ends within 0.05σ" in report.message


@pytest.mark.parametrize(
    ("first_share", "std", "paths", "words"),
    [
        (0.3, 0.2, 32_768, "are within a tolerance of 0.1"),
        (0.3, 0.2, 4096, "too few to vouch"),
        (0.38, 0.2, 32_768, "Mode 1 holds 0.3"),
        (0.3, 0.23, 32_768, "inaccurate. In mode 1"),
    ],
)
def test_a_tolerance_holds_each_mode_to_its_weight_and_law(first_share, std, paths, words, key):
    def sample(model, x, steps):
        random = np.random.default_rng(0)
        share, spread = (first_share, std) if steps == 10 else (0.3, 0.2)
        means = np.where(random.random(x.shape) < share, *model.mixture.means[1:].tolist())
        return means + spread * random.normal(size=x.shape)

    data = vp.Mixture([0, 0.3, 0.7], [[9], [-2], [2]], [[[0.04]]] * 3)
    options = {"steps": 10, "order": 1, "tolerance": 0.1, "paths": paths, "key": key}
    assert words in vp.verify.sampler(sample, LINEAR, data, **options).message


def test_states_start_at_the_first_call_and_that_error_is_apart(key):
    report = vp.verify.sampler(ddim(betas=SD_BETAS, spacing=leading), SD, GAUSSIAN, steps=30)
    assert report.passed
    assert report.rows[0]["start"] == 957
    alpha = products(SD_BETAS)[957] ** 0.5
    spread = (1 - 0.75 * alpha**2) ** 0.5
    assert_allclose(report.start_error["mean"], 2 * alpha / spread, 1e-3)
    assert_allclose(report.start_error["std"], 1 / spread - 1, 1e-3)


def test_a_start_that_the_caller_names_is_held_to():
    report = vp.verify.sampler(ddim(), TABLE, steps=20, t_start=0.6)
    assert "call 1 names index 999, but its state is at index 599" in report.diagnosis


def test_a_sampler_must_begin_from_the_states_that_it_is_given():
    def sample(model, x, steps):
        return ddim()(model, np.random.default_rng(0).normal(size=x.shape), steps)

    assert "draws its own start" in vp.verify.sampler(sample, TABLE, steps=4, paths=64).diagnosis
    report = vp.verify.sampler(lambda model, x, n: ddim()(model, 1.002 * x, n), TABLE, steps=4)
    assert "is scaled by 1.002" in report.diagnosis


@pytest.mark.parametrize(("shift", "fit"), [(0, "exact"), (0.5, "rounded"), (0.8, "inexact")])
def test_a_named_index_may_be_rounded(shift, fit):
    sample = through(lambda predict, x, k: predict(x, k - shift * (k < 999)), ddim())
    report = vp.verify.sampler(sample, TABLE, steps=7)
    assert (report.rows[0]["on_a_point"], report.passed) == (fit, fit != "inexact")


def test_replacing_all_noise_suits_only_a_sampler_that_refuses_many_steps():
    def sample(model, x, steps, most=1000):
        assert steps <= most
        random, table = np.random.default_rng(0), products(BETAS)
        for k, j in itertools.pairwise(trailing(steps)):
            noise = (1 - table[j]) ** 0.5 * random.normal(size=x.shape)
            x = table[j] ** 0.5 * model.x0(x, k) + noise
        return x

    assert "a consistency model" in vp.verify.sampler(sample, TABLE, steps=4, paths=64).diagnosis
    report = vp.verify.sampler(partial(sample, most=50), TABLE, steps=4, paths=64)
    assert report.passed and "too few steps to show its limit" in report.message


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


def test_a_sampler_under_scan_is_traced():
    table = jnp.asarray(products(BETAS), jnp.float32)

    def sample(model, x, steps):
        def step(x, indices):
            k, j = indices
            noise = model.noise(x, k - 1)
            x0 = (x - jnp.sqrt(1 - table[k]) * noise) / jnp.sqrt(table[k])
            return jnp.sqrt(table[j]) * x0 + jnp.sqrt(1 - table[j]) * noise, None

        ks = np.linspace(999, -1, steps + 1).round().astype(np.int32)
        return jax.lax.scan(step, jnp.asarray(x), (ks[:-1], ks[1:]))[0]

    report = vp.verify.sampler(sample, TABLE, steps=20)
    assert "off by one, the model is told k - 1" in report.diagnosis


def test_a_misuse_of_the_model_is_named_before_the_exception_that_follows_it():
    def sample(model, x, steps):
        model.score(x, 0.5)
        raise RuntimeError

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
    assert vp.verify.sampler(lambda model, x, _: ddim()(model, x, 10), TABLE, order=1).passed


@pytest.mark.parametrize(
    ("error", "verdict"), [(0.08, "pass"), (0.12, "inconclusive"), (0.3, "fail")]
)
def test_a_sampler_that_chooses_its_steps_has_a_documented_allowance(error, verdict):
    def sample(model, x, steps):
        for t in np.linspace(1, 0, 5) ** (1 + np.tanh(x.std())):
            model.x0(x, t)
        return exact(model, x, steps) + 0.5 * error

    assert vp.verify.sampler(sample, LINEAR, GAUSSIAN).verdict == verdict


def test_too_few_paths_are_inconclusive_without_a_table(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + np.random.default_rng(0).normal(0, 0.01, x.shape)

    assert vp.verify.sampler(euler(), LINEAR, steps=50, paths=500, key=key)
    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, steps=50, paths=500, key=key)
    assert (report.verdict, report.paths_needed) == ("inconclusive", 8192)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda ends, x, steps: np.concatenate([ends[:506], ends[506:] + 0.6]), "some points"),
        (lambda ends, x, steps: ends + 0.0125, "wrong flow"),
        (lambda ends, x, steps: ends + {125: 0.075}.get(steps, 0), "some counts only"),
        (lambda ends, x, steps: ends + 14 * (steps in (60, 125, 250)), "some counts only"),
    ],
)
def test_errors_that_one_count_or_a_mean_would_hide(spoil, words, key):
    def sample(model, x, steps):
        return spoil(exact(model, x, steps), x, steps)

    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, steps=[60, 125, 250, 334], key=key)
    assert words in report.diagnosis, report


def test_results_alone_need_a_reason_too():
    def message(error):
        report = vp.verify.sampler(lambda *run: exact(*run) + error(run[2]), LINEAR, GAUSSIAN)
        return f"{report.verdict}: {report.message}"

    assert message(lambda steps: 0).endswith("It ends on the exact flow at every count.")
    assert message(lambda steps: 0.0075 + 1 / steps**2).startswith("pass")
    assert message(lambda steps: 1 / steps).startswith("inconclusive")


def test_the_largest_error_is_the_largest(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 0.1 * (np.arange(len(x)) == 300)[:, None]

    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, key=key, steps=40)
    assert_allclose(report.rows[0]["largest_error"], 0.1 / 0.5, 1e-6)


def test_small_errors_in_float64_have_an_order(key):
    def sample(model, x, steps):
        return exact(model, x, steps) + 1 / steps**3

    report = vp.verify.sampler(sample, LINEAR, GAUSSIAN, key=key, order=3)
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
        (exact, {"steps": [[0.0, 1.0], [0.5, 1.0]]}, "Two arrays in steps have 2 times"),
        (exact, {"steps": [4, [0.0, 1.0]]}, "either counts or arrays"),
        (exact, {"paths": 1}, "paths"),
        (exact, {"like": 3}, "like must be a function"),
        (3, {}, "sample must be a function"),
        (exact, {"order": 0}, "positive"),
        (exact, {"t_end": 1.0}, "nothing to sample"),
    ],
)
def test_bad_calls_are_refused(sample, options, words):
    with pytest.raises(ValueError, match=words):
        vp.verify.sampler(sample, LINEAR, **options)


def test_a_constant_that_is_added_beside_noise_fails():
    report = vp.verify.sampler(lambda *run: ddpm()(*run) + 0.01, TABLE, steps=4, paths=64)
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
    vp.verify.sampler(sample, table, paths=64).assert_passed()


@pytest.mark.parametrize("name", ["flow", "sample"])
def test_the_defaults_of_reverse_time_pass(name, key):
    def sample(model, x, steps):
        options = {"key": key} if name == "sample" else {}
        return getattr(vp.reverse, name)(LINEAR, model.score, x, 1.0, 0.0, **options)

    vp.verify.sampler(sample, LINEAR, paths=64 if name == "flow" else 4096).assert_passed()
