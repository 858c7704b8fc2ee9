"""`verify.loss`: right losses pass with their weighting's name, and mistakes fail by name."""

from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from written_losses import edm_loss, flow_loss, score_loss, table_loss

import vpsde_jax as vp

TABLE, VP, EDM, FLOW = (
    vp.Discrete(np.linspace(1e-4, 0.02, 1000)),
    vp.Linear(),
    vp.EDM(),
    vp.RectifiedFlow(),
)
LOG_NORMAL = stats.lognorm(1.2, scale=np.exp(-1.2))


def on_table(predicts="noise", weight=None, bug="", says=None, claims=None, **options):
    write = partial(table_loss, predicts=predicts, weight=weight, bug=bug, **options)
    return write, TABLE, says or predicts, claims or {}


def on_edm(bug="", **claims):
    return partial(edm_loss, bug=bug), EDM, "x0", claims


def on_flow(predicts="velocity", bug="", says=None, **claims):
    return partial(flow_loss, predicts=predicts, bug=bug), FLOW, says or predicts, claims


def judged(case, rng):
    write, schedule, predicts, claims = case
    return vp.verify.loss(write(rng), schedule, predicts=predicts, **claims)


def capped(snr):
    return np.minimum(snr, 5)


def huber(error):
    return np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)


RIGHT = [
    (on_table(claims={"times": stats.randint(0, 1000)}), "plain ε"),
    (on_table("x0"), "plain x₀"),
    (on_table("velocity"), "plain v"),
    (on_table("score", lambda snr: 1 / (1 + snr)), "plain ε"),
    (on_table("noise", lambda snr: capped(snr) / snr), "min-SNR with γ = 5"),
    (
        on_table("velocity", lambda snr: capped(snr) / (snr + 1), claims={"weight": capped}),
        "min-SNR with γ = 5",
    ),
    (on_table("x0", lambda snr: 7 * np.minimum(snr, 20), penalty=np.abs), "min-SNR with γ = 20"),
    (on_table("noise", lambda snr: (1 + snr) ** -0.5), "P2 with k = 1 and γ = 0.5"),
    (on_table("noise", penalty=huber), "plain ε"),
    (on_table("noise", np.log1p, claims={"weight": lambda snr: snr * np.log1p(snr)}), None),
    (on_table(bug="one time"), "plain ε"),
    (on_table(bug="few timesteps", claims={"times": stats.randint(0, 100)}), "plain ε"),
    (on_edm(times=LOG_NORMAL, weight=lambda snr: snr + 4), "EDM's with σ_data = 0.5"),
    ((score_loss, VP, "score", {"times": stats.uniform()}), "plain ε"),
    ((partial(score_loss, likelihood=True), VP, "score", {}), "the likelihood's"),
    (on_flow(), "plain flow velocity"),
    (on_flow("noise"), "plain ε"),
    (on_flow("x0", "logit-normal"), "plain x₀"),
    (on_flow(bug="grid"), "plain flow velocity"),
    (on_flow(bug="truncated"), "plain flow velocity"),
]

WRONG = [
    (
        on_table("velocity", lambda snr: capped(snr) / snr),
        "weights",
        "γ = 5, in its form for ε, is used on the velocity",
    ),
    (
        on_table("velocity", lambda snr: capped(snr + 1) / (snr + 1)),
        "weights",
        "has min(snr + 1, γ)",
    ),
    (
        on_table("noise", capped, claims={"weight": capped}),
        "weights",
        "in its form for x₀, is used on ε",
    ),
    (on_table(claims={"weight": capped}), "weights", "not those claimed: plain ε"),
    (on_edm("sum"), "weights", "σ_data = 0.5 has (σ + σ_data)² below"),
    (on_edm(weight=lambda snr: snr + 1), "weights", "EDM's with σ_data = 0.5"),
    (on_table("noise", lambda snr: capped(snr) / snr, "broadcast"), "batch", "shape (B, 1)"),
    (on_table(bug="drawn again"), "target", "drawn again"),
    (on_table("velocity", bug="drawn again"), "target", "drawn again"),
    (
        on_table("noise", says="velocity"),
        "target",
        "another prediction type: the loss is least at ε",
    ),
    (on_table("x0", says="noise"), "target", "least at x₀"),
    (on_table("velocity", bug="swapped"), "target", "terms are swapped"),
    (on_table("velocity", bug="from xt"), "target", "from x_t, in the place of x₀"),
    (on_table(bug="mean first"), "target", "averaged and then squared"),
    (on_table("x0", lambda snr: capped(snr) ** 2), "weights", "γ = 5 is inside the square"),
    (on_flow(bug="unshifted"), "time", "3 times the σ/α"),
    (on_flow(bug="twice"), "time", "told 0.001 times"),
    (on_table(bug="ignores"), "target", "does not rise"),
    (on_flow(bug="sign"), "target", "sign is flipped"),
    (on_flow("noise", says="velocity"), "target", "least at ε"),
    ((partial(score_loss, bug="sign"), VP, "score", {}), "target", "sign is flipped"),
    (on_edm("swapped", times=LOG_NORMAL), "times", "not have the claimed distribution"),
    (on_flow(bug="logit-normal", times=stats.uniform()), "times", "claimed distribution"),
    (on_table(bug="last index", claims={"times": stats.randint(0, 1000)}), "times", "up to 998"),
    (on_flow(bug="normal"), "range", "normal draw"),
    (on_flow(bug="timesteps"), "range", "timesteps"),
    (on_edm("c_noise"), "range", "logarithm"),
    (on_table(bug="from one"), "range|time", "to 1000|k - 1"),
    (on_table(bug="scaled"), "range", "times up to 1"),
    (on_table(bug="wraps"), "time", "off by one: index k is given the ᾱ of k - 1"),
    (on_table(bug="shuffled"), "time", "another time than the one that noised"),
    (on_flow(bug="reversed"), "time", "time reversed"),
    (on_table(bug="no root"), "noise", "variance for std"),
    (on_edm("variance"), "noise", "variance for std"),
    (on_table(bug="uniform noise"), "noise", "rand and not randn"),
    (on_table(bug="Laplace"), "noise", "that is named: the noise is not Gaussian"),
    (on_table("score"), "weights", "has no weight"),
    (on_table(bug="shared noise"), "noise", "of a batch share it"),
    (
        on_table("velocity", lambda snr: capped(snr) / snr * np.sqrt(snr - 1e-4)),
        "non-finite",
        "NaN",
    ),
]

UNREADABLE = [
    (on_table("noise", np.log1p), "not a known one"),
    (on_table(bug="regulariser"), "second term"),
    (on_table(bug="last target"), "gives ε at index 999"),
    (on_table("x0", bug="clipped"), "does not vanish"),
    (on_table(bug="drops some", claims={"weight": lambda snr: snr}), "by its time alone"),
    (on_table(bug="largest"), "no sum"),
    (on_table(bug="plus L1"), "second term"),
    (on_table(penalty=lambda error: error**4), "power 4.0"),
    (on_table(bug="few timesteps"), "never trained"),
]


@pytest.mark.parametrize(("case", "weighting"), RIGHT)
def test_a_right_loss_passes_and_its_weighting_is_named(case, weighting, rng):
    report = judged(case, rng)
    assert (report.verdict, report.weighting) == ("pass", weighting), report


@pytest.mark.parametrize(("case", "causes", "phrases"), WRONG)
def test_a_mistake_fails_by_name(case, causes, phrases, rng):
    report = judged(case, rng)
    assert report.verdict == "fail" and report.cause in causes.split("|"), report
    assert any(phrase in report.diagnosis for phrase in phrases.split("|")), report


@pytest.mark.parametrize(("case", "phrase"), UNREADABLE)
def test_what_cannot_be_read_is_not_guessed(case, phrase, rng):
    report = judged(case, rng)
    assert report.verdict == "inconclusive" and phrase in report.message, report


def seeded(write):
    return lambda network, x0: write(np.random.default_rng(1))(network, x0)


def test_wrong_noise_on_a_table_is_placed_by_its_index(rng):
    diagnosis = judged(on_table(bug="Laplace"), rng).diagnosis
    assert "at index " in diagnosis
    assert "t = " not in diagnosis


def test_a_loss_that_repeats_its_draws_is_judged_alike():
    options = {"predicts": "noise", "weight": lambda snr: capped(snr) / snr}
    right, wrong = (
        vp.verify.loss(seeded(partial(table_loss, **options, bug=bug)), TABLE, predicts="noise")
        for bug in ("", "broadcast")
    )
    assert (right.verdict, right.weighting) == ("pass", "min-SNR with γ = 5"), right
    assert (wrong.verdict, wrong.cause) == ("fail", "batch"), wrong


@pytest.mark.parametrize("half", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("penalty", [np.square, np.abs])
def test_a_network_in_half_precision_is_no_fault_and_hides_none(half, penalty, rng):
    def judge(bug):
        inner = table_loss(rng, "velocity", lambda snr: capped(snr) / (snr + 1), bug, penalty)

        def loss(network, x0):
            return inner(lambda x, t: network(x.astype(half), t).astype(half).astype("f4"), x0)

        return vp.verify.loss(loss, TABLE, predicts="velocity")

    assert (report := judge("")).passed and report.weighting == "min-SNR with γ = 5", report
    assert "off by one" in judge("wraps").diagnosis


def test_noising_in_half_precision_is_no_fault(rng):
    def loss(network, x0):
        t = rng.random(len(x0))
        x0, noise, share = (
            each.astype(jnp.bfloat16) for each in (x0, rng.normal(size=x0.shape), t[:, None])
        )
        xt = (np.ones_like(share) - share) * x0 + share * noise
        return (network(xt, t) - (noise - x0).astype(float)) ** 2

    assert (report := vp.verify.loss(loss, FLOW, predicts="velocity", shape=(8,))).passed, report


def test_a_jitted_loss_on_single_examples_passes(key):
    def one(network, x0, key):
        t_key, noise_key = jax.random.split(key)
        t, noise = jax.random.uniform(t_key), jax.random.normal(noise_key, x0.shape)
        return jnp.mean((network((1 - t) * x0 + t * noise, t) - (noise - x0)) ** 2)

    @partial(jax.jit, static_argnums=0)
    def step(network, x0, key):
        return jax.vmap(partial(one, network))(x0, jax.random.split(key, len(x0))).mean()

    keys = iter(jax.random.split(key, 1000))
    report = vp.verify.loss(lambda *both: step(*both, next(keys)), FLOW, predicts="velocity")
    assert report.passed and report.weighting == "plain flow velocity", report


def test_a_loss_in_torch_on_a_scheduler_passes():
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler(beta_schedule="scaled_linear", rescale_betas_zero_snr=True)
    gain = torch.ones((), requires_grad=True)

    def loss(network, x0):
        x0 = torch.from_numpy(x0)
        t, noise = torch.randint(1000, (len(x0),)), torch.randn_like(x0)
        output = gain * network(scheduler.add_noise(x0, noise, t).half(), t, "a prompt").half()
        return torch.nn.functional.mse_loss(output.float(), scheduler.get_velocity(x0, noise, t))

    schedule = vp.from_diffusers(scheduler)
    report = vp.verify.loss(loss, schedule, predicts="velocity", shape=(4, 8, 8))
    assert report.passed and report.weighting == "plain v", report


def test_the_table_gives_the_weight_and_the_density_over_the_log_snr(rng):
    rows = judged(on_edm(), rng).rows
    log_snr, weight, density, objective = (
        np.array([row[name] for row in rows])
        for name in ("log_snr", "weight", "density", "objective")
    )
    np.testing.assert_allclose(weight, (np.exp(log_snr) + 4) / 5, rtol=0.02)
    normal = stats.norm.pdf(log_snr, 2.4, 2.4)
    np.testing.assert_allclose(density, normal, atol=0.02)
    on_noise = normal * (1 + 4 * np.exp(-log_snr))
    bulk = abs(log_snr - 2.4) < 3
    np.testing.assert_allclose(
        objective[bulk], (on_noise / np.interp(0, log_snr, on_noise))[bulk], 0.2
    )


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda network, x0: (network(x0, 0), 1), {}, "returns a tuple"),
        (lambda network, x0: x0.cuda(), {}, "convert x0 to a tensor"),
        (lambda network, x0: network(x0[:1], 0), {}, "is given xt of shape"),
        (table_loss, {"predicts": "epsilon"}, "predicts must be one of"),
        (table_loss, {"weight": 5}, "function of the SNR"),
        (table_loss, {"times": stats.uniform}, "frozen SciPy"),
    ],
)
def test_bad_input_is_refused(loss, options, message):
    with pytest.raises(ValueError, match=message):
        vp.verify.loss(loss, TABLE, **{"predicts": "noise"} | options)


def test_a_loss_must_call_its_network():
    assert vp.verify.loss(lambda _, x0: x0.sum(), TABLE, predicts="noise").cause == "model calls"


def test_the_plot_draws_each_objective_under_its_label(rng):
    report = judged(on_table(), rng)
    (line,) = vp.plot.loss({"$_a": report}).lines
    assert line.get_label() == "$_a"
    assert line.get_xydata().tolist() == [[r["log_snr"], r["objective"]] for r in report.rows]
    assert vp.plot.loss(report).lines[0].get_label().startswith("plain ε, on Discrete")
    plt.close("all")
    with pytest.raises(ValueError, match="must come from verify.loss"):
        vp.plot.loss(judged(on_flow(bug="normal"), rng))
