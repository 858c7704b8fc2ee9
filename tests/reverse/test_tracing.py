"""What a trace of each kernel holds: no call to Python, and NaN derivatives at bad times."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpsde_jax as vp

X, KEY = np.float32([[0.5], [-1]]), jax.random.key(0)
GRID, PID = np.float32([0, 0.5, 1]), diffrax.PIDController(0.01, 0.01)


def forward(function, **options):
    return lambda high, rate, t: function(vp.Linear(0.1, high), rate * X, [t / 2, t], **options)


def reverse(function, **options):
    def run(high, rate, t):
        return function(vp.Linear(0.1, high), lambda x, _: -rate * x, X, t, 0.1, **options)

    return run


def log_prob(high, rate, t):
    return vp.reverse.log_prob(vp.Linear(0.1, high), lambda x, _: -rate * x, X, steps=t * GRID)


KERNELS = {
    "simulate": forward(vp.simulate, key=KEY, paths=2),
    "solve_path": forward(vp.solve_path, key=KEY),
    "solve_path, ShARK": forward(vp.solve_path, key=KEY, steps=5, solver=diffrax.ShARK()),
    "sample": reverse(vp.reverse.sample, key=KEY),
    "sample, given steps": reverse(vp.reverse.sample, key=KEY, steps=5),
    "flow": reverse(vp.reverse.flow),
    "flow, given steps": reverse(vp.reverse.flow, steps=5),
    "flow, controller": reverse(vp.reverse.flow, stepsize_controller=PID),
    "log_prob": log_prob,
}


def gradient(name):
    return jax.jit(jax.grad(lambda values: jnp.sum(KERNELS[name](*values))))


@pytest.mark.parametrize("name", KERNELS)
def test_no_kernel_calls_python(name):
    """JAX's persistent cache refuses a program that does."""
    traced = jax.jit(KERNELS[name]).trace(2.0, 1.0, 1.0)
    for platform in ("cpu", "cuda"):
        assert "callback" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", ["solve_path, ShARK", "sample, given steps", "flow, controller"])
def test_no_gradient_calls_python(name):
    assert "callback" not in gradient(name).lower(np.float32([2, 1, 1])).as_text()


@pytest.mark.parametrize("name", ["sample", "sample, given steps", "flow, controller"])
def test_a_bad_time_makes_every_derivative_nan(name):
    slopes = gradient(name)
    assert np.isfinite(slopes(np.float32([2, 1, 1]))).all()
    assert np.isnan(slopes(np.float32([2, 1, -1]))).all()
