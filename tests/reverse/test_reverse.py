from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import beta, gamma
from scipy import optimize, stats

import vpsde_jax as vp

LINEAR = vp.Linear()
GAUSSIAN = vp.Mixture([1], [[2]], [[[0.25]]])
PAIR = vp.Mixture([0.3, 0.7], [[-1], [1.5]], [[[0.3]], [[0.2]]])


def score_of(mixture):
    return jax.tree_util.Partial(noised_score, mixture)


def noised_score(mixture, x, t):
    return mixture.noised(LINEAR, t).score(x)


def random_mixture(rng, d):
    roots = rng.normal(size=(3, d, d))
    return vp.Mixture(
        [0.2, 0.5, 0.3], rng.normal(size=(3, d)), roots @ roots.swapaxes(1, 2) + np.eye(d)
    )


@pytest.mark.parametrize("d", [2, 6])
def test_the_mixture_matches_scipy_and_autodiff(d, rng, key, x64):
    data, x = random_mixture(rng, d), rng.normal(size=(5, d))
    alpha = np.exp(-gamma(0.2))
    laws = [
        stats.multivariate_normal(alpha * m, alpha**2 * c + (1 - alpha**2) * np.eye(d))
        for m, c in zip(data.means, data.covariances, strict=True)
    ]
    noised = data.noised(LINEAR, 0.2)
    assert_allclose(noised.log_prob(x), np.log(data.weights @ [law.pdf(x) for law in laws]), 1e-11)
    score = jax.vmap(jax.grad(noised.log_prob))(x)
    assert_allclose(noised.score(x), score, 1e-9)

    sigma = np.sqrt(1 - alpha**2)
    noise, x0 = -sigma * score, (x + sigma**2 * score) / alpha
    assert_allclose(data.predict_noise(LINEAR, x, 0.2), noise, 1e-9)
    assert_allclose(data.predict_x0(LINEAR, x, np.full(5, 0.2)), x0, 1e-9)
    assert_allclose(data.predict_velocity(LINEAR, x, 0.2), alpha * noise - sigma * x0, 1e-8)
    assert_allclose(data.predict_x0(vp.Cosine(), x[0], 1.0), data.weights @ data.means, 1e-12)

    draws = np.asarray(data.sample(key, 200_000))
    second = np.einsum(
        "k,kij->ij", data.weights, data.covariances + data.means[:, None] * data.means[..., None]
    )
    assert_allclose(draws.T @ draws / len(draws), second, atol=0.03 * second.max())


@pytest.mark.parametrize("x", [0.3, -40.0, 3000.0])
@pytest.mark.fully_compiled
def test_the_score_matches_mpmath_far_in_the_tails(x):
    def log_density(x):
        return mp.log(0.3 * mp.npdf(x, -1, mp.sqrt(0.3)) + 0.7 * mp.npdf(x, 1.5, mp.sqrt(0.2)))

    assert_allclose(PAIR.log_prob([x]), float(log_density(x)), 1e-5)
    assert_allclose(PAIR.score([x])[0], float(mp.diff(log_density, x)), 1e-5)
    assert np.isfinite(vp.Mixture([0, 1], PAIR.means, PAIR.covariances).score([x]))


def test_the_exact_flow_matches_quantiles_in_any_dimension():
    def cdf(x, t):
        alpha = np.exp(-gamma(t))
        return (
            stats.norm.cdf(
                x, alpha * PAIR.means[:, 0], np.sqrt(1 + alpha**2 * (PAIR.covariances[:, 0, 0] - 1))
            )
            @ PAIR.weights
        )

    x = np.array([[-3.0], [-0.5], [2.0]])
    expected = [
        optimize.brentq(lambda y, p: cdf(y, 0.01) - p, -9, 9, cdf(start, 0.9)) for start in x[:, 0]
    ]
    assert_allclose(vp.reverse.exact_flow(LINEAR, PAIR, x, 0.9, 0.01)[:, 0], expected, 1e-9)
    plane = vp.Mixture(
        PAIR.weights, np.c_[PAIR.means, [0, 0]], [np.diag([0.3, 1]), np.diag([0.2, 1])]
    )
    assert_allclose(
        vp.reverse.exact_flow(LINEAR, plane, np.c_[x, x], 0.9, 0.01), np.c_[expected, x], 1e-7
    )


@pytest.mark.parametrize(
    ("solver", "order"), [(diffrax.Euler(), 1), (diffrax.Heun(), 2), (diffrax.ShARK(), 2)]
)
def test_orders_in_reverse(solver, order, key, x64):
    # With one key the noise cancels in the difference of two paths, leaving the solver's drift.
    def gain(steps):
        run = partial(
            vp.reverse.sample,
            LINEAR,
            score_of(GAUSSIAN),
            t_start=0.8,
            t_end=0.01,
            key=key,
            steps=steps,
            solver=solver,
        )
        return (run(x=np.ones((1, 1))) - run(x=np.zeros((1, 1))))[0, 0]

    def flow_error(steps):
        x = np.array([[-1.0], [0.7]])
        ends = vp.reverse.flow(LINEAR, score_of(PAIR), x, 0.8, 0.01, steps=steps, solver=solver)
        return abs(ends - vp.reverse.exact_flow(LINEAR, PAIR, x, 0.8, 0.01)).max()

    early, late = 1 - 0.75 * np.exp(-2 * gamma(np.array([0.01, 0.8])))
    exact = np.exp(gamma(0.01) - gamma(0.8)) * early / late
    assert abs(np.log2((gain(200) - exact) / (gain(400) - exact)) - order) < 0.1
    if isinstance(solver, diffrax.ShARK):
        with pytest.raises(ValueError, match="for SDEs"):
            flow_error(200)
    else:
        assert abs(np.log2(flow_error(200) / flow_error(400)) - order) < 0.15


def test_the_flow_there_and_back(key):
    x = PAIR.sample(key, 50)
    there = vp.reverse.flow(LINEAR, score_of(PAIR), x, 0.0, 1.0, steps=400)
    assert abs(there - x).max() > 0.3
    assert_allclose(
        vp.reverse.flow(LINEAR, score_of(PAIR), there, 1.0, 0.0, steps=400), x, atol=3e-3
    )


def test_euler_in_reverse_follows_a_recursion(key):
    grid, x = np.linspace(1, 1e-3, 1001), np.array([[0.5], [-1]])
    ends = vp.reverse.sample(
        LINEAR, score_of(GAUSSIAN), x, 1.0, 1e-3, key=key, solver=diffrax.Euler()
    )
    path = vp.GridBrownianPath(-grid, (2, 1), key)
    increments = np.asarray(jax.jit(jax.vmap(path.evaluate))(path.ts[:-1], path.ts[1:]))
    for t, dw in zip(grid[:-1], increments, strict=True):
        h, alpha = beta(t) * 0.999e-3, np.exp(-gamma(t))
        x = x + h * (x / 2 + (2 * alpha - x) / (1 - 0.75 * alpha**2)) + beta(t) ** 0.5 * dw
    assert_allclose(ends, x, atol=2e-4)


def test_four_modes_get_a_quarter_each(key):
    corners = vp.Mixture(
        np.ones(4), [[2, 2], [2, -2], [-2, 2], [-2, -2]], np.tile(0.01 * np.eye(2), (4, 1, 1))
    )
    start, noise = jax.random.split(key)
    x = vp.reverse.sample(
        LINEAR,
        score_of(corners),
        corners.noised(LINEAR, 1.0).sample(start, 10_000),
        1.0,
        1e-3,
        key=noise,
        steps=300,
        solver=diffrax.ShARK(),
    )
    assert_allclose(np.bincount((np.asarray(x) > 0) @ [1, 2]) / 10_000, 0.25, atol=0.027)
    assert_allclose(np.abs(x).std(), 0.1, 0.05)


def test_jit_vmap_and_grad(key, x64):
    @jax.jit
    def loss(mean):
        score = score_of(vp.Mixture([1], mean.reshape(1, 1), [[[0.25]]]))
        return jnp.sum(
            vp.reverse.sample(LINEAR, score, np.ones((3, 1)), 1.0, 0.1, key=key, steps=20) ** 2
        )

    below, above = jax.vmap(loss)(jnp.array([2 - 1e-5, 2 + 1e-5]))
    assert_allclose(jax.grad(loss)(jnp.array(2.0)), (above - below) / 2e-5, 1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: vp.Mixture([-1, 2], PAIR.means, PAIR.covariances), "negative"),
        (
            lambda run: vp.Mixture([1], [[0, 0]], [[[1, 2], [2, 1]]]),
            r"\[0\] is not .* positive definite",
        ),
        (lambda run: vp.Mixture([1], [0], [1]), "shapes"),
        (lambda run: run(t_start=0.1, t_end=0.9), "must be above"),
        (lambda run: run(schedule=vp.Cosine(), steps=10), "infinite at t = 1"),
        (lambda run: run(score=lambda x, t: x.sum()), "must return that shape"),
        (lambda run: run(solver=vp.Exact()), "forward process"),
        (lambda run: run(ts=[0.2, 0.5]), "in order from t_start = 1"),
        (lambda run: run(t_end=0.1, ts=[0.5, 0.0]), "stay between"),
    ],
)
def test_bad_input_is_refused(call, message, key):
    run = partial(
        vp.reverse.sample,
        schedule=LINEAR,
        score=score_of(PAIR),
        x=np.ones((3, 1)),
        t_start=1.0,
        t_end=0.0,
        key=key,
    )
    with pytest.raises(ValueError, match=message):
        call(run)


@pytest.mark.fully_compiled
def test_memory_grows_as_points_times_coordinates(key):
    points, size = 2048, 400
    data = vp.Mixture([1, 1], np.zeros((2, size)), [np.eye(size), 2 * np.eye(size)])

    def denoised(key):
        return data.predict_x0(LINEAR, data.sample(key, points), jnp.linspace(0, 1, points))

    scratch = jax.jit(denoised).lower(key).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 50 * 4 * points * size


def gaussian_flow(x, start, t):
    """Where the flow of GAUSSIAN takes x."""
    before, after = np.exp(-gamma(start)), np.exp(-gamma(t))
    return 2 * after + (x - 2 * before) * np.sqrt((1 - 0.75 * after**2) / (1 - 0.75 * before**2))


@pytest.mark.parametrize(
    "options",
    [{"steps": 250}, {"steps": 2, "stepsize_controller": diffrax.PIDController(1e-5, 1e-5)}],
    ids=["fixed", "adaptive"],
)
def test_the_flow_saves_and_has_forward_derivatives(options):
    def both(x, start, end, ts):
        run = partial(vp.reverse.flow, LINEAR, score_of(GAUSSIAN), t_start=start, t_end=end, ts=ts)
        return jax.jvp(partial(run, **options), (x,), (jnp.ones_like(x),))

    x, both = np.float32([[0.5], [-1]]), jax.jit(both)
    for start, end, ts in [(0.9, 0.0, [0.9, 0.3333, 0.3333, 0]), (0.0, 0.5, [0.01, 0.1, 0.2, 0.4])]:
        saved, slopes = both(x, start, end, jnp.array(ts))
        expected = gaussian_flow(x, start, np.array(ts))
        assert_allclose(saved[..., 0], expected, atol=2e-3)
        assert_allclose(slopes[..., 0], gaussian_flow(x + 1, start, np.array(ts)) - expected, 2e-3)
    assert np.isnan(both(x, 0.9, 0.5, jnp.array([0.8, 0.7, 0.6, 0.4]))[0]).all()


def test_saving_at_the_steps_leaves_a_path_as_it_was(key, compilations):
    def run(t_end, steps, ts):
        x = np.float32([[0.5], [-1]])
        options = {"key": key, "steps": steps, "ts": ts}
        return np.asarray(vp.reverse.sample(LINEAR, score_of(GAUSSIAN), x, 1.0, t_end, **options))

    whole = run(0.0, 100, [1.0, 0.7, 0.3, 0.0])
    compiled = len(compilations)
    assert_allclose(run(0.0, 100, [0.0] * 4)[:, 0], whole[:, 3], atol=1e-5)
    assert_allclose(run(0.3, 70, [0.3] * 4)[:, 0], whole[:, 2], atol=1e-5)
    assert len(compilations) == compiled


def test_padding_costs_no_calls_of_the_score():
    calls = []

    def score(x, t):
        jax.debug.callback(calls.append, t)
        return -x

    grid = [1.0, 0.8, 0.5, 0.2, 0.0]
    vp.reverse.flow(
        LINEAR, score, np.ones((1, 1)), 0.8, 0.1, steps=grid, solver=diffrax.Euler(), ts=[0.5, 0.4]
    )
    jax.effects_barrier()
    assert_allclose(sorted(calls), [0.2, 0.4, 0.5, 0.8], 1e-6)
