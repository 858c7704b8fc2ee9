"""A caller's own scheme in reverse time, on data from N(2, 0.25), and the checks on input."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import beta, gamma

import vpsde_jax as vp

LINEAR, X = vp.Linear(), np.float32([[0.5], [-1]])


def score_of(mean):
    def score(x, t):
        alpha = jnp.exp(-gamma(t))
        return (alpha * mean - x) / (1 - 0.75 * alpha**2)

    return score


SCORE = score_of(np.float32(2))


def gaussian_flow(x, start, t):
    """Where the true flow takes x."""
    before, after = np.exp(-gamma(start)), np.exp(-gamma(t))
    return 2 * after + (x - 2 * before) * np.sqrt((1 - 0.75 * after**2) / (1 - 0.75 * before**2))


def euler_path(key, t_end, steps, ts, schedule=LINEAR, score=SCORE):
    """With four save times, these share a compilation."""
    return np.asarray(
        vp.reverse.sample(schedule, score, X, 1.0, t_end, key=key, steps=steps, ts=ts)
    )


def test_euler_follows_a_recursion(key):
    grid, x, states = np.linspace(1, 0.2, 201), X, []
    path = vp.GridBrownianPath(-grid, X.shape, key)
    increments = np.asarray(jax.jit(jax.vmap(path.evaluate))(-grid[:-1], -grid[1:]))
    for t, dw in zip(grid[:-1], increments, strict=True):
        h, alpha = beta(t) * 0.004, np.exp(-gamma(t))
        x = x + h * (x / 2 + (2 * alpha - x) / (1 - 0.75 * alpha**2)) + beta(t) ** 0.5 * dw
        states.append(x)
    for steps in (200, grid, grid[::-1]):
        found = euler_path(key, 0.2, steps, [0.8, 0.6, 0.4, 0.2])
        assert_allclose(found, np.stack(states[49::50], axis=1), atol=1e-4)


def test_saving_at_the_steps_leaves_a_path_as_it_was(key, compilations):
    whole = euler_path(key, 0.0, 100, [1.0, 0.7, 0.3, 0.0])
    compiled = len(compilations)
    assert_allclose(euler_path(key, 0.0, 100, [0.0] * 4)[:, 0], whole[:, 3], atol=1e-5)
    assert_allclose(euler_path(key, 0.3, 70, [0.3] * 4)[:, 0], whole[:, 2], atol=1e-5)
    assert len(compilations) == compiled


def test_a_run_is_refused_only_if_it_blows_up(key):
    with pytest.raises(ValueError, match="Euler is unstable.*more steps"):
        euler_path(key, 0.9, 100, [0.9] * 4, vp.Linear(0.1, 4500))
    with pytest.raises(ValueError, match="Euler gave NaN"):
        euler_path(key, 0.9, 100, [0.9] * 4, score=score_of(np.float32("nan")))
    # The first of these steps amplifies the state, and the later ones forget that.
    assert np.isfinite(euler_path(key, 0.0, 4, [0.0] * 4)).all()


def test_shark_has_order_two_and_the_right_noise(key, rng):
    def run(x, steps):
        options = {"key": key, "steps": steps, "solver": diffrax.ShARK()}
        return np.asarray(vp.reverse.sample(LINEAR, SCORE, x, 0.5, 0.01, **options), float)

    early, late = 1 - 0.75 * np.exp(-2 * gamma(np.array([0.01, 0.5])))
    x = 2 * np.exp(-gamma(0.5)) + late**0.5 * rng.normal(size=(10_000, 1))
    # With one key the noise cancels in the difference of two paths, leaving the solver's drift.
    gains = np.array([np.mean(run(x + 1, steps) - run(x, steps)) for steps in (20, 40)])
    errors = gains - np.exp(gamma(0.01) - gamma(0.5)) * early / late
    assert abs(np.log2(errors[0] / errors[1]) - 2) < 0.15
    ends = run(x, 40)
    assert_allclose([ends.mean(), ends.std()], [2 * np.exp(-gamma(0.01)), early**0.5], atol=0.03)


def test_a_sample_under_jit_vmap_and_grad(key):
    def total(mean, start):
        return vp.reverse.sample(LINEAR, score_of(mean), X, start, 0.1, key=key, steps=20).sum()

    means, starts = np.float32([[1, 2, 2], [1, 1, 0.05]])
    values, slopes = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(total)))(means, starts))
    assert_allclose(slopes[:2], values[1] - values[0], 1e-4)  # It is linear in the mean.
    assert np.isnan(values[2])


@jax.jit
def flow_and_slope(start, end, ts, steps):
    def flow(x):
        return vp.reverse.flow(LINEAR, SCORE, x, start, end, ts=ts, steps=steps)[..., 0]

    return jax.jvp(flow, (X,), (jnp.ones_like(X),))


def even(steps):
    """Equal steps from 0 to 1, in an array whose length is always the same."""
    return np.minimum(np.arange(251, dtype="f4") / steps, 1)


def test_the_flow_saves_and_has_forward_derivatives():
    for start, end, ts in [(0.9, 0.0, [0.9, 0.3333, 0.3333, 0]), (0.0, 0.5, [0.01, 0.1, 0.2, 0.4])]:
        saved, slopes = flow_and_slope(start, end, np.float32(ts), even(250))
        expected = gaussian_flow(X, start, np.array(ts))
        assert_allclose(saved, expected, atol=2e-3)
        assert_allclose(slopes, gaussian_flow(X + 1, start, np.array(ts)) - expected, 2e-3)


def test_steps_alone_are_heuns():
    ends = [flow_and_slope(1.0, 0.0, np.zeros(4, "f4"), even(steps))[0] for steps in (50, 100)]
    coarse, fine = abs(np.array(ends) - gaussian_flow(X, 1.0, 0.0)).max(axis=(1, 2))
    assert abs(np.log2(coarse / fine) - 2) < 0.15


def test_bad_traced_times_give_nan():
    ts = np.float32([0.8, 0.7, 0.6, 0.4])
    assert np.isnan(flow_and_slope(0.9, 0.5, ts, even(250))[0]).all()
    assert np.isnan(flow_and_slope(0.9, 0.3, ts, even(250) / 2)[0]).all()


def test_saves_that_repeat_or_end_early_under_a_vmap_over_the_times(key):
    def run(start, ts):
        return vp.reverse.sample(LINEAR, SCORE, X, start, 0.1, key=key, steps=even(30), ts=ts)

    starts, saves = np.float32([1, 0.6]), np.float32([[1, 0.5, 0.5, 0.1], [0.55, 0.5, 0.4, 0.4]])
    found = np.asarray(jax.jit(jax.vmap(run))(starts, saves))
    assert_allclose(found, list(map(run, starts, saves, strict=True)), atol=1e-5)
    assert_allclose(found[0, :, 0], X)
    assert (found[0, :, 1] == found[0, :, 2]).all() and (found[1, :, 2] == found[1, :, 3]).all()


def test_an_implicit_solver_takes_the_controllers_tolerances():
    options = {
        "solver": diffrax.Kvaerno3(),
        "stepsize_controller": diffrax.PIDController(1e-5, 1e-5),
    }
    found = vp.reverse.flow(LINEAR, SCORE, X, 1.0, 0.1, **options)
    assert_allclose(found, gaussian_flow(X, 1.0, 0.1), atol=2e-3)


def edm_score(x, t):
    return -x / (0.2**2 + t**2)


def test_a_controller_follows_states_and_the_derivative_at_a_state_at_rest():
    controller, ts = diffrax.PIDController(1e-6, 1e-6), np.array([80, 3, 0])

    def flow(x):
        options = {"ts": ts, "steps": 2, "stepsize_controller": controller}
        return vp.reverse.flow(vp.EDM(), edm_score, x, 80.0, 0.0, **options)[0, :, 0]

    both = jax.jit(lambda x: jax.jvp(flow, (x,), (jnp.ones_like(x),)))
    gains = np.hypot(0.2, ts) / np.hypot(0.2, 80)
    assert_allclose(both(np.float32([[50]]))[0], 50 * gains, 1e-3)
    assert_allclose(both(np.float32([[0]]))[1], gains, 0.01)


def test_a_controller_that_gives_up_is_reported():
    controller = diffrax.PIDController(1e-6, 1e-6, dtmin=0.1, force_dtmin=False)
    with pytest.raises(ValueError, match="Heun did not reach t = 0.1 in 65,536 steps"):
        vp.reverse.flow(LINEAR, SCORE, X, 1.0, 0.1, stepsize_controller=controller)


def test_a_solver_alone_takes_karras_steps_on_edm():
    run = partial(vp.reverse.flow, vp.EDM(), edm_score, solver=diffrax.Heun())
    roots = np.linspace(0.002 ** (1 / 7), 80 ** (1 / 7), 101)
    assert_allclose(
        run([[80.0]], 80.0, 0.0), run([[80.0]], 80.0, 0.0, steps=[0, *roots[1:] ** 7]), 1e-5
    )
    assert_allclose(run([[80.0]], 80.0, 0.0), [[0.2]], 0.01)
    assert_allclose(run([[0.2]], 0.0, 80.0), [[80.0]], 0.01)


def test_padding_costs_no_calls_of_the_score():
    calls = []

    def score(x, t):
        jax.debug.callback(calls.append, t)
        return -x

    grid = [1.0, 0.8, 0.5, 0.2, 0.0]
    options = {"steps": grid, "solver": diffrax.Euler(), "ts": [0.5, 0.4, 0.1]}
    vp.reverse.flow(LINEAR, score, np.ones((1, 1)), 0.8, 0.1, **options)
    jax.effects_barrier()
    assert_allclose(sorted(calls), [0.2, 0.4, 0.5, 0.8], 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t_start": 0.1, "t_end": 0.9}, "must be above"),
        ({"t_start": 0.5, "t_end": 0.5}, "must be above"),
        ({"t_start": np.ones(2)}, "one time"),
        ({"x": 1.0}, "batch of states"),
        ({"schedule": vp.Cosine(), "steps": 10}, "infinite at t = 1"),
        ({"schedule": vp.Unscaled(vp.Cosine())}, "σ is infinite at t = 1"),
        ({"score": lambda x, t: x.sum()}, "must return that shape"),
        ({"solver": vp.Exact()}, "forward process"),
        ({"steps": [1, 0.7, 0.5]}, "end at 0.5"),
        ({"ts": []}, "non-empty"),
        ({"ts": [0.2, 0.5]}, "in order from t_start = 1"),
        ({"t_end": 0.1, "ts": [0.5, 0.0]}, "stay between"),
        ({"x": np.ones((10**6, 1), "f4"), "ts": np.zeros(10**6)}, "Save fewer times"),
    ],
)
def test_bad_input_is_refused(change, message, key):
    arguments = {"schedule": LINEAR, "score": SCORE, "x": X, "t_start": 1.0, "t_end": 0.0}
    with pytest.raises(ValueError, match=message):
        vp.reverse.sample(**arguments | change, key=key)


def test_the_flow_refuses_a_solver_for_sdes():
    with pytest.raises(ValueError, match="ShARK is for SDEs"):
        vp.reverse.flow(LINEAR, SCORE, X, 1.0, 0.0, solver=diffrax.ShARK())
