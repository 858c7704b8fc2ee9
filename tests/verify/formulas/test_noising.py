"""`verify.noising`, on right and wrong functions, shapes and batches."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import DDPM_BETAS, SD_BETAS, gamma

import vpsde_jax as vp
from vpsde_jax.verify._formulas.probe import probed_times

SD = vp.Discrete(SD_BETAS)
ALPHA_BAR = np.cumprod(1 - SD_BETAS.astype(np.float32))


def from_table(table=ALPHA_BAR, formula=lambda a: (np.sqrt(a), np.sqrt(1 - a))):
    def add_noise(x0, noise, t):
        alpha, sigma = formula(table[t][:, None])
        return alpha * x0 + sigma * noise

    return add_noise


def continuous(x0, noise, t):
    alpha_bar = np.exp(-2 * gamma(t))[:, None]
    return np.sqrt(alpha_bar) * x0 + np.sqrt(1 - alpha_bar) * noise


def textbook_cosine(x0, noise, t):
    alpha = (np.cos(np.pi / 2 * (t + 0.008) / 1.008) / np.cos(np.pi / 2 * 0.008 / 1.008))[:, None]
    return alpha * x0 + np.sqrt(1 - alpha**2) * noise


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
    report = vp.verify.noising(add_noise, schedule, shape=(5,))
    report.assert_passed()
    assert report.diagnosis is None


@pytest.mark.parametrize(("diagnosis", "add_noise"), MISTAKES)
def test_mistakes_are_named(diagnosis, add_noise):
    assert_fails(diagnosis, add_noise, shape=(5,))


def test_continuous_mistakes_are_named():
    def backwards(x0, noise, t):
        return continuous(x0, noise, 1 - t)

    assert_fails("^time reversed", backwards, vp.Linear(), shape=(5,))
    assert_fails("^linear for", continuous, vp.ScaledLinear(0.1, 20), shape=(5,))
    assert_fails("no known mistake", continuous, vp.Linear(0.1, 20.01), shape=(5,))

    def scaled(x0, noise, t):
        low, high = 0.1**0.5, 20**0.5
        alpha_bar = np.exp(
            -((low + (high - low) * t.astype(float)) ** 3 - low**3) / (3 * (high - low))
        )
        return np.sqrt(alpha_bar)[:, None] * x0 + np.sqrt(1 - alpha_bar)[:, None] * noise

    assert_fails("^scaled-linear for", scaled, vp.Linear(), shape=(5,))


def test_two_mistakes_at_once_are_both_named():
    add_noise = from_table(ALPHA_BAR[::-1], lambda a: (np.sqrt(a), 1 - a))
    assert_fails("^time reversed.*; and variance for std", add_noise, shape=(5,))


def test_the_table_shows_both_factors_and_the_worst_time():
    table = ALPHA_BAR * np.where(np.arange(1000) == 640, 0.25, 1)
    rows = vp.verify.noising(from_table(table), SD, shape=(5,)).rows
    assert [row["t"] for row in rows] == [0, 200, 400, 599, 640, 799, 999]
    right, wrong = ALPHA_BAR[640], table[640]
    expected = [640, right**0.5, wrong**0.5, (1 - right) ** 0.5, (1 - wrong) ** 0.5]
    assert list(rows[4]) == ["t", "alpha", "x0_factor", "sigma", "noise_factor"]
    assert list(rows[4].values()) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("excess", "verdict"), [(3e-6, "pass"), (7e-6, "fail")])
def test_a_result_may_be_a_few_roundings_from_linear(excess, verdict):
    def add_noise(x0, noise, t):
        return RIGHT(x0 * np.where(abs(x0) > 10, 1 + excess, 1), noise, t)

    assert vp.verify.noising(add_noise, SD, shape=(5,)).verdict == verdict


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="shaped like x0"):
        vp.verify.noising(lambda x, z, t: (RIGHT(x, z, t), z), SD)


def any_rank(x0, noise, t, table=ALPHA_BAR):
    alpha_bar = table[t].reshape(-1, *[1] * (x0.ndim - 1))
    return np.sqrt(alpha_bar) * x0 + np.sqrt(1 - alpha_bar) * noise


def with_axes(count):
    def add_noise(x0, noise, t):
        alpha_bar = ALPHA_BAR[t].reshape(-1, *[1] * count)
        return np.sqrt(alpha_bar) * x0 + np.sqrt(1 - alpha_bar) * noise

    return add_noise


def assert_fails(diagnosis, add_noise, schedule=SD, **options):
    report = vp.verify.noising(add_noise, schedule, **options)
    assert report.verdict == "fail"
    assert re.search(diagnosis, report.diagnosis), report


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_the_default_shape_is_one_that_the_function_takes(axes):
    report = vp.verify.noising(with_axes(axes), SD)
    report.assert_passed()
    assert len(report.settings["shape"]) == axes
    assert str(report.settings["shape"]) in report.message


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 28, 28), [3, 32, 32], (3, 4, 5, 6)])
def test_a_given_shape_passes(shape):
    report = vp.verify.noising(any_rank, SD, shape=shape)
    report.assert_passed()
    assert report.settings["shape"] == tuple(shape)


def broadcasts_if_it_can(x0, noise, t):
    return with_axes(0 if len(t) == x0.shape[-1] else x0.ndim - 1)(x0, noise, t)


@pytest.mark.parametrize(
    ("diagnosis", "add_noise", "shape"),
    [
        ("wrong axis.* along axis 2", with_axes(1), (3, 32, 32)),
        ("wrong axis.* along axis 1", with_axes(2), (3, 32, 32)),
        ("wrong axis.* along axis 3", with_axes(0), (3, 32, 32)),
        (r"wrong axis.*returns shape \(3, 3, 8, 8\)", with_axes(2), (1, 8, 8)),
        (r"wrong axis.*returns shape \(3, 1, 3, 8\)", with_axes(3), (8,)),
        ("wrong axis.*ValueError", with_axes(1), (1, 400, 400)),
        ("wrong axis", broadcasts_if_it_can, (3, 10, 12)),
        ("wrong axis", broadcasts_if_it_can, None),
        (r"shape \(1, 2053\) it returns", lambda x, z, t: RIGHT(x, z, t).squeeze(), None),
    ],
)
def test_a_wrong_broadcast_fails(diagnosis, add_noise, shape):
    assert_fails(diagnosis, add_noise, shape=shape)


def only_for(shape):
    def add_noise(x0, noise, t):
        assert x0.shape[1:] == shape, "not my shape"
        return any_rank(x0, noise, t)

    return add_noise


def test_a_function_of_one_shape_asks_for_it_and_is_tried_at_every_time(monkeypatch):
    monkeypatch.setattr("vpsde_jax.verify._formulas.probe._CALL_NUMBERS", 50_000)
    add_noise = only_for((6, 8, 8))
    with pytest.raises(ValueError, match="(?s)AssertionError: not my shape.*shape="):
        vp.verify.noising(add_noise, SD)
    vp.verify.noising(add_noise, SD, shape=(6, 8, 8)).assert_passed()

    def wrong_once(x0, noise, t):
        return add_noise(x0, noise, np.where(t == 640, 641, t))

    assert_fails("index 640", wrong_once, shape=(6, 8, 8))


def test_a_schedule_that_depends_on_the_resolution_is_judged_at_the_given_one(monkeypatch):
    monkeypatch.setattr("vpsde_jax.verify._formulas.probe._CALL_NUMBERS", 50_000)

    def add_noise(x0, noise, t):
        return any_rank(x0, noise, t, ALPHA_BAR ** (x0.shape[-1] / 8))

    vp.verify.noising(add_noise, SD, shape=(8, 8)).assert_passed()
    assert not vp.verify.noising(add_noise, SD, shape=(8, 9))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**6, 10**6), "at most 8,388,608"),
        ((3, 0), "at least 1"),
        ((3, 2.5), "integer"),
        (8, r"\(8,\)"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        vp.verify.noising(any_rank, SD, shape=shape)


def test_a_sweep_that_would_take_hours_is_refused():
    with pytest.raises(ValueError, match="the limit is"):
        vp.verify.noising(
            lambda x, z, t: only_for((300, 400))(x, z, t % 1000),
            vp.Discrete(np.full(20_000, 1e-4)),
            shape=(300, 400),
        )


@pytest.mark.parametrize(("position", "name"), [(0, "x0"), (1, "noise"), (2, "t")])
def test_changing_an_argument_fails(position, name):
    def add_noise(*arguments):
        result = RIGHT(*arguments)
        arguments[position][-1] += 1
        return result

    assert_fails(f"changes {name} in place", add_noise)


def test_reusing_the_result_fails():
    buffers = {}

    def add_noise(x0, noise, t):
        buffer = buffers.setdefault(x0.shape, np.empty_like(x0))
        buffer[:] = RIGHT(x0, noise, t)
        return buffer

    assert_fails("later call overwrites", add_noise)


def skipping(part, add_noise=any_rank):
    def skips(x0, noise, t):
        result = add_noise(x0, noise, t)
        result[part] = x0[part]
        return result

    return skips


def on_calls(is_wrong):
    calls = itertools.count()
    return lambda x, z, t: RIGHT(x, z * (1.01 if is_wrong(next(calls)) else 1), t)


def remembers_times():
    seen = {}
    return lambda x, z, t: RIGHT(x, z, seen.setdefault(len(t), t))


def when(condition):
    return lambda x, z, t: RIGHT(x, z * (1.01 if condition(t) else 1), t)


IMAGE = with_axes(3)
CHANNEL = np.float32([0, 0, 0, 1e-3]).reshape(4, 1, 1)
HIDDEN = {
    "first 8 coordinates": (r"not treated alike.*\[8\]", skipping(np.s_[:, 8:])),
    "first 2048 coordinates": (r"not treated alike.*\[2048\]", skipping(np.s_[:, 2048:])),
    "last channel": (r"\[3, 0, 0\]", skipping(np.s_[:, -1], IMAGE)),
    "last row": (r"\[0, 65, 0\]", skipping(np.s_[:, :, -1], IMAGE)),
    "one pixel": (r"\[1, 40, 50\]", skipping(np.s_[:, 1:2, 40:41, 50:51], IMAGE)),
    "first 8 examples": ("depends on the batch", skipping(np.s_[8:])),
    "first 4096 examples": ("depends on the batch", skipping(np.s_[4096:])),
    "batch of one": ("depends on the batch", when(lambda t: len(t) == 1)),
    "batch of 64": ("depends on the batch", when(lambda t: len(t) == 64)),
    "sorted times": ("own t", lambda x, z, t: RIGHT(x, z, np.sort(t))),
    "falling times": ("own t", when(lambda t: len(t) > 9 and (np.diff(t) < 0).all())),
    "equal times": ("own t", when(lambda t: len(t) > 9 and np.ptp(t) == 0)),
    "first call": ("call to call", on_calls(lambda call: call == 0)),
    "later calls": ("earlier calls|call to call", on_calls(lambda call: call >= 30)),
    "cached times": ("earlier calls", remembers_times()),
    "channel offset": ("offset", lambda x, z, t: IMAGE(x, z, t) + CHANNEL),
    "offset noise": ("not linear", lambda x, z, t: RIGHT(x, z + z.mean(1, keepdims=True) / 9, t)),
    "normalised noise": ("normalise", lambda x, z, t: RIGHT(x, z / z.std(1, keepdims=True), t)),
    "flipped noise": ("mix", lambda x, z, t: IMAGE(x, z[..., ::-1], t)),
    "clipped to bytes": ("clip", lambda x, z, t: RIGHT(x.clip(-255, 255), z, t)),
    "NaN for negative data": ("NaN", lambda x, z, t: RIGHT(np.sqrt(x) ** 2, z, t)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_in_some_coordinates_batches_or_calls_fails(name):
    # Only a fault in some coordinates needs the large default shapes.
    by_default = any(word in name for word in ("coordinates", "channel", "row", "pixel", "flipped"))
    assert_fails(*HIDDEN[name], shape=None if by_default else (5,))


@pytest.mark.parametrize("end", [0, 1])
def test_nan_at_an_end_fails(end):
    def add_noise(x0, noise, t):
        return np.where((t == end)[:, None], np.nan, textbook_cosine(x0, noise, t))

    assert_fails(f"NaN or infinite at t = {end}$", add_noise, vp.Cosine(), shape=(5,))


def test_raising_at_an_end_fails():
    def add_noise(x0, noise, t):
        assert (t > 0).all()
        return continuous(x0, noise, t)

    assert_fails("at t = 0 it fails with AssertionError", add_noise, vp.Linear(), shape=(5,))


@pytest.mark.parametrize(
    "moved",
    [
        lambda t: np.maximum(t, 1e-5),
        lambda t: np.minimum(t, 0.9999),
        lambda t: np.where(t > 1e-3, np.round(t, 3), t),
    ],
    ids=["floor", "ceiling", "grid"],
)
def test_a_fault_near_an_end_or_between_round_times_fails(moved):
    schedule, right = vp.Linear(), continuous
    if moved(np.float32(1)) < 1:
        schedule, right = vp.Cosine(), textbook_cosine
    assert_fails("no known mistake", lambda x, z, t: right(x, z, moved(t)), schedule, shape=(5,))


def test_the_times_leave_no_gap(all_times):
    times, labels = probed_times(vp.Linear())
    assert (times[0], times[-1], labels.dtype) == (0, 1, np.float32)
    assert np.diff(times).max() <= 1e-4


def test_a_convention_that_is_infinite_at_the_end_is_still_named():
    table = np.append(ALPHA_BAR[:-1], np.float32(0))
    add_noise = from_table(table, lambda a: (1, np.sqrt((1 - a) / a)))
    assert_fails(
        "σε convention.*infinite", add_noise, vp.Discrete(np.append(SD_BETAS[:-1], 1)), shape=(5,)
    )


def score_sde_vp(t):
    log_alpha = -0.25 * t**2 * (20 - 0.1) - 0.5 * t * 0.1
    return jnp.exp(log_alpha), jnp.sqrt(1 - jnp.exp(2 * log_alpha))


def cosine_ratio(t):
    f = jnp.cos((jnp.append(t, 0.0) + 0.008) / 1.008 * jnp.pi / 2) ** 2
    return jnp.sqrt(f[:-1] / f[-1]), jnp.sqrt(1 - f[:-1] / f[-1])


def sigmoid_ratio(t):
    first, last = jax.nn.sigmoid(-3.0), jax.nn.sigmoid(3.0)
    alpha_bar = jnp.clip((last - jax.nn.sigmoid(6 * t - 3)) / (last - first), 0, 1)
    return jnp.sqrt(alpha_bar), jnp.sqrt(1 - alpha_bar)


def short_linear(t):
    assert float(t.max()) <= 0.1
    log_alpha = -0.25 * t**2 * 199 - 0.05 * t
    return np.exp(log_alpha), np.sqrt(-np.expm1(2 * log_alpha))


@pytest.mark.parametrize(
    ("factors", "schedule"),
    [
        (jax.jit(score_sde_vp), vp.Linear()),
        (jax.jit(cosine_ratio), vp.Cosine()),
        (jax.jit(sigmoid_ratio), vp.Sigmoid()),
        (lambda t: (np.cos(np.pi / 2 * t), np.sin(np.pi / 2 * t)), vp.Cosine(0)),
        (short_linear, vp.Linear(0.1, 20, t_max=0.1)),
    ],
)
def test_published_formulas_pass_in_float32_at_both_ends(factors, schedule):
    def add_noise(x0, noise, t):
        padded = np.resize(t, 4100)  # One length compiles once.
        alpha, sigma = (np.asarray(factor)[: len(t), None] for factor in factors(padded))
        return alpha * x0 + sigma * noise

    vp.verify.noising(add_noise, schedule, shape=(5,)).assert_passed()


def test_torch_tensors_are_judged_and_their_shared_memory_is_watched():
    torch = pytest.importorskip("torch")
    alpha_bar = torch.cumprod(1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2, 0)

    def with_tensors(combine):
        def add_noise(x0, noise, t):
            x0, noise, t = map(torch.from_numpy, (x0, noise, t))
            a = alpha_bar[t].view(-1, 1, 1, 1)
            return combine(x0, a.sqrt(), (1 - a).sqrt() * noise)

        return add_noise

    tracked = with_tensors(lambda x, a, z: (a * x + z).requires_grad_())
    assert vp.verify.noising(tracked, SD, shape=(2, 3, 4))
    assert_fails(
        "changes x0 in place", with_tensors(lambda x, a, z: x.mul_(a) + z), shape=(2, 3, 4)
    )
    assert_fails("bfloat16", with_tensors(lambda x, a, z: (a * x + z).bfloat16()), shape=(2, 3, 4))


def test_small_constant_betas_in_float32_pass():
    table = np.cumprod(1 - np.full(1000, 1e-4, np.float32))
    vp.verify.noising(
        from_table(table), vp.Discrete(np.full(1000, 1e-4)), shape=(5,)
    ).assert_passed()
