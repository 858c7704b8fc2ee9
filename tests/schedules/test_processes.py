"""Sub-VP, VE, EDM, flow matching, and processes of a user's own."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR = vp.Linear()


class Bowed(vp.Schedule):
    width: float
    t_max = 2.0

    def gamma(self, t):
        return t**2 / 2

    def sigma(self, t):
        return self.width * t * self.alpha(t) ** 0.25


def linear_alpha(t):
    return mp.exp(-oracles.GAMMAS["Linear"](t))


# Each schedule, with its α and σ in mpmath.
PROCESSES = {
    "SubVP": (lambda: vp.SubVP(LINEAR), linear_alpha, lambda t: 1 - linear_alpha(t) ** 2),
    "VE": (vp.VE, lambda t: mp.mpf(1), lambda t: mp.mpf(5000) ** t / 100),
    "EDM": (vp.EDM, lambda t: mp.mpf(1), lambda t: t),
    "RectifiedFlow": (vp.RectifiedFlow, lambda t: 1 - t, lambda t: t),
    "Unscaled": (
        lambda: vp.Unscaled(LINEAR),
        lambda t: mp.mpf(1),
        lambda t: mp.sqrt(linear_alpha(t) ** -2 - 1),
    ),
    "FromAlphaSigma": (
        lambda: vp.FromAlphaSigma(lambda t: 1 + t - 1.5 * t**2, lambda t: 2 * jnp.sqrt(t + t**2)),
        lambda t: 1 + t - 1.5 * t**2,
        lambda t: 2 * mp.sqrt(t + t**2),
    ),
    "subclass": (
        lambda: Bowed(0.5),
        lambda t: mp.exp(-(t**2) / 2),
        lambda t: t / 2 * mp.exp(-(t**2) / 8),
    ),
}


def rates(name, t):
    _, alpha, sigma = PROCESSES[name]
    beta = -2 * mp.diff(alpha, t) / alpha(t)
    return beta, mp.re(mp.diff(lambda u: sigma(u) ** 2, t)) + beta * sigma(t) ** 2


@pytest.mark.parametrize("name", PROCESSES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-12), ("f4", 2e-5)])
@pytest.mark.fully_compiled
def test_closed_forms_match_mpmath(name, dtype, tolerance):
    build, alpha, sigma = PROCESSES[name]
    schedule = build()
    later = (np.array([1e-7, 1e-4, 0.01, 0.4, 0.40001, 0.9, 0.9995]) * schedule.t_max).astype(dtype)
    earlier = np.append(later[:1] / 2, later[:-1])

    def expected(s, t):
        s, t = mp.mpf(float(s)), mp.mpf(float(t))
        factor, (beta, g_squared) = alpha(t) / alpha(s), rates(name, t)
        added = sigma(t) ** 2 - (factor * sigma(s)) ** 2
        bridge = sigma(s) ** 2 * added / sigma(t) ** 2
        return alpha(t), sigma(t), beta, mp.sqrt(g_squared), factor, added, bridge

    @jax.jit
    def found(s, t):
        step, bridge = vp.transition(schedule, 1, s, t), vp.bridge(schedule, 1, 1, s, t)
        own = (f(t) for f in (schedule.alpha, schedule.sigma, schedule.beta, schedule.diffusion))
        return *own, step.mean, step.variance, bridge.variance

    with jax.enable_x64(dtype == "f8"):
        values = np.array(found(earlier, later))
    assert values.dtype == dtype
    assert_allclose(
        values.T, np.array(list(map(expected, earlier, later)), float), tolerance, 1e-30
    )


def test_known_values_and_score_sdes_formulas():
    sub, exploding, flow = vp.SubVP(LINEAR), vp.VE(), vp.RectifiedFlow()
    assert_allclose(
        [sub.alpha(0.5), sub.sigma(0.5), sub.diffusion(0.5), vp.Unscaled(LINEAR).sigma(0.5)],
        [0.28118288, 0.92093619, 3.16024945, 3.41291831],
        1e-6,
    )
    t = np.array([0, 0.2, 1])
    discount = 1 - np.exp(-2 * 0.1 * t - 19.9 * t**2)
    assert_allclose(sub.diffusion(t), np.sqrt(oracles.beta(t) * discount), 1e-6)
    assert_allclose(exploding.diffusion(t), 0.01 * 5000**t * np.sqrt(2 * np.log(5000)), 2e-6)
    step = vp.transition(flow, 1.0, [0.25, 0.5, 1], [0.5, 1, 1])
    assert_allclose([step.mean, step.variance], [[2 / 3, 0, 1], [2 / 9, 1, 0]], 1e-6)
    assert_allclose(vp.EDM().time_at([np.inf, 0, -4]), [0, 1, np.e**2], 1e-6)


@pytest.mark.parametrize("name", PROCESSES)
def test_a_solver_steps_the_process_s_own_sde(name, key):
    build, alpha, sigma = PROCESSES[name]
    schedule = build()
    grid = np.array([0, 0.01, 0.05, 0.2, 0.3, 0.55, 0.8]) * schedule.t_max
    mean, variance = 1, sigma(0) ** 2
    for t0, t1 in zip(grid[:-1], grid[1:], strict=True):
        (b0, g0), (b1, g1), h = rates(name, mp.mpf(t0)), rates(name, mp.mpf(t1)), t1 - t0
        factor = 1 - h * (b0 + b1 * (1 - h * b0 / 2)) / 4
        noise = (mp.sqrt(abs(g0)) * (1 - h * b1 / 2) + mp.sqrt(g1)) / 2
        mean, variance = factor * mean, factor**2 * variance + noise**2 * h
    problem, options = (schedule, 1.0, grid[-1:]), {"steps": grid, "solver": diffrax.Heun()}
    law = vp.scheme_marginal(*problem, **options)
    assert_allclose([law.mean[0], law.variance[0]], [float(mean), float(variance)], 1e-5)
    paths = vp.simulate(*problem, key=key, paths=2, **options)
    path = vp.solve_path(*problem, key=jax.random.split(key)[1], **options)
    assert_allclose(paths[1], path, atol=1e-5 * (1 + float(variance) ** 0.5))


@pytest.mark.parametrize("name", PROCESSES)
def test_verdicts_and_studies_take_every_process(name, key):
    build, alpha, sigma = PROCESSES[name]
    schedule = build()
    vp.verify.moments(schedule, key=key).assert_passed()
    end = 0.8 * float(schedule.t_max)
    law = vp.scheme_marginal(schedule, 1.0, [end], steps=3, solver=vp.Exact())
    assert_allclose([law.mean[0], law.std[0]], [float(alpha(end)), float(sigma(end))], 1e-5)

    squared, survival = mp.mpf(0), mp.mpf(1)
    for t0, t1 in [(end / 2, end), (0, end / 2)]:
        beta, g_squared = rates(name, mp.mpf(t0))

        def gap(s, weight=survival * mp.sqrt(abs(g_squared))):  # noqa: B008
            return (alpha(end) / alpha(s) * mp.sqrt(rates(name, s)[1]) - weight) ** 2

        with mp.workdps(15):
            squared += mp.quad(gap, [t0 + 1e-12, t1])
        survival *= 1 - beta * end / 4
    squared += (survival - alpha(end)) ** 2 * (1 + sigma(0) ** 2)
    study = vp.convergence.exact(schedule, diffrax.Euler(), [2, 3], t=end)
    assert_allclose(study.strong_error[0], float(mp.sqrt(abs(squared))), 1e-7)


@pytest.mark.parametrize("name", ["SubVP", "EDM", "RectifiedFlow", "Unscaled", "FromAlphaSigma"])
def test_mixtures_and_reverse_time(name, key):
    build, alpha, sigma = PROCESSES[name]
    schedule, data = build(), vp.Mixture([1], [[2, 0]], [0.25 * np.eye(2)])
    x, t = np.array([[0.5, -1.0]]), 0.6
    a, s, slopes = float(alpha(t)), float(sigma(t)), [float(mp.diff(f, t)) for f in (alpha, sigma)]
    z = (x - a * np.array([2, 0])) / (a**2 / 4 + s**2)
    x0, noise = np.array([2, 0]) + a / 4 * z, s * z
    on_x0, on_noise = np.array([-s, 1]) / np.hypot(1, s) if name == "Unscaled" else slopes
    assert_allclose(
        data.predict_velocity(schedule, x, t), on_x0 * x0 + on_noise * noise, 1e-4, 1e-6
    )

    ends = np.array([2, 0]) + z * np.sqrt(a**2 / 4 + s**2) / 2
    assert_allclose(vp.reverse.exact_flow(schedule, data, x, t, 0.0), ends, 1e-7)
    score = partial(data.predict_score, schedule)
    grid = vp.time_grid(schedule, 200, "quadratic", t_max=t)[::-1]
    assert_allclose(vp.reverse.flow(schedule, score, x, t, 0.0, steps=grid), ends, atol=2e-3)


def test_new_values_do_not_compile_and_have_gradients(key, compilations):
    @jax.jit
    @jax.grad
    def slope(sigma_max, grid):
        schedule = vp.VE(0.01, sigma_max)
        return vp.simulate(
            schedule, 0.0, [1.0], key=key, paths=40_000, steps=grid, solver=vp.Exact()
        ).std()

    assert_allclose(slope(50.0, np.float32([0, 0.3, 1])), 1, 0.03)
    compiled = len(compilations)
    assert_allclose(slope(7.0, np.float32([0.2, 0.9, 1])), 1, 0.03)
    assert len(compilations) == compiled


def test_a_variance_preserving_process_written_by_hand():
    def alpha(t):
        return jnp.exp(-oracles.gamma(t))

    by_hand = vp.FromAlphaSigma(alpha, lambda t: jnp.sqrt(1 - alpha(t) ** 2))
    assert_allclose(by_hand.diffusion([0, 1e-9, 0.5]) ** 2, [0.1, 0.1, 10.05], 1e-3)
    flow = vp.FromAlphaSigma(lambda t: 1 - t, lambda t: t)
    assert (flow.alpha(1.0), flow.beta(1.0), flow.diffusion(0.0)) == (0, np.inf, 0)
    assert_allclose(np.array(flow.velocity_weights([0.0, 1.0])), [[-1, -1], [1, 1]], 1e-4)


def test_a_subclass_is_checked_and_consistent():
    scale = {"beta": 2.0}

    class Constant(vp.Schedule):
        t_max = 1.0

        def beta(self, t):
            return scale["beta"] + 0 * t

        def gamma(self, t):
            return t * self.beta(t) / 2

    schedule = Constant()
    for scale["beta"] in (2.0, 3.0):
        laws = vp.marginal(schedule, 1.0, 0.5), vp.transition(schedule, 1.0, 0.0, 0.5)
        assert_allclose([law.variance for law in laws], -np.expm1(-scale["beta"] / 2), 1e-6)
    with pytest.raises(ValueError, match="outside Constant's range"):
        schedule.gamma(1.5)

    class Mistaken(Constant):
        def gamma(self, t):
            return t * self.beta(t)

    with pytest.raises(ValueError, match="beta is 3 at .* slope of its gamma is 6"):
        Mistaken()
    for base, name in [(Constant, "variance"), (vp.Linear, "gamma")]:
        with pytest.raises(TypeError, match=f"defines {name}.*sigma"):
            type("Wide", (base,), {name: lambda self, t: 25.0, "__module__": __name__})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.VE(1, 0.5), "log-SNR would rise"),
        (lambda: vp.EDM(0), "positive"),
        (lambda: vp.SubVP(vp.VE()), "variance-preserving.*VE"),
        (lambda: vp.ddpm.discretize(vp.EDM(), 10), "variance-preserving.*EDM"),
        (lambda: vp.ddpm.gap(vp.Discrete([0.1]), vp.RectifiedFlow()), "variance-preserving"),
        (lambda: vp.FromAlphaSigma(lambda t: 1.0, lambda t: t * (1.2 - t)), r"rises at t = 0\.6"),
        (lambda: vp.FromAlphaSigma(lambda t: t, lambda t: 1 - t), "at t = 0"),
        (
            lambda: vp.FromAlphaSigma(lambda t: 1.0, lambda t: t + (t > 0.3)),
            r"jumps at t = 0\.(3|29)",
        ),
        (lambda: vp.scheme_marginal(vp.RectifiedFlow(), 1.0, [1.0]), r"infinite.*Exact"),
        (
            lambda: vp.scheme_marginal(vp.Unscaled(vp.Cosine()), 1.0, [1.0], solver=vp.Exact()),
            r"g\(t\) is infinite.* earlier\.$",
        ),
    ],
)
def test_bad_processes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_very_ends():
    rooted = vp.FromAlphaSigma(lambda t: 1 - t**2, jnp.sqrt)
    assert_allclose(jax.grad(rooted.variance)(0.0), 1, 1e-6)
    law = vp.bridge(vp.Unscaled(vp.RectifiedFlow()), 2.0, 7.0, 0.75, 1.0)
    assert_allclose([law.mean, law.variance], [2, 9], 1e-5)
    assert_allclose(vp.Unscaled(vp.Linear(0.1, 200)).sigma(1.0), np.exp(50.025), 2e-5)
