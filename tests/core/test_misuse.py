"""A call that cannot work gets the cause and the remedy, and not an error from inside JAX."""

import re
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import vpsde_jax as vp
from vpsde_jax.cli import app

EULER, TABLE = diffrax.Euler(), vp.Discrete([0.1, 0.2])

ON_HOST = {
    "exact": lambda s: vp.convergence.exact(s, EULER, [4, 8]),
    "sampled": lambda s: vp.convergence.sampled(s, EULER, [4, 8], key=jax.random.key(0), paths=10),
    "steps_needed": lambda s: vp.convergence.steps_needed(s, EULER, [1.0], tolerance=0.1),
    "seconds": lambda s: vp.convergence.seconds(s, EULER, [2], paths=2),
    "discretize": lambda s: vp.ddpm.discretize(s, 3),
    "gap": lambda s: vp.ddpm.gap(TABLE, s),
    "schedules": lambda s: vp.plot.schedules({"a": s}),
}
CALLS = [
    *ON_HOST.values(),
    lambda s: s.alpha([0.1, 0.2]),
    lambda s: s.time_at(0.0),
    lambda s: vp.marginal(s, 1.0, 0.5),
    lambda s: vp.autocovariance(s, 0.1, 0.5),
    lambda s: vp.simulate(s, 1.0, [1.0], key=jax.random.key(0), paths=2),
    lambda s: vp.scheme_marginal(s, 1.0, [1.0]),
    lambda s: vp.reverse.flow(s, lambda x, t: -x, jnp.ones((2, 1)), 1.0, 0.1),
    lambda s: vp.verify.samples(np.ones((50, 1)), s, 1.0, [1.0]),
    lambda s: vp.time_grid(s, 4),
]


@pytest.mark.parametrize("name", ON_HOST)
def test_a_traced_schedule_is_refused_on_the_host(name):
    with pytest.raises(ValueError, match=f"{name} computes on the host.*outside jit"):
        jax.grad(lambda high: ON_HOST[name](vp.Linear(0.1, high)))(2.0)


def test_a_traced_value_in_a_closure_is_refused_on_the_host():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda rate: vp.ddpm.discretize(vp.FromBeta(lambda t: rate * t), 3))(2.0)


def test_the_host_works_on_constants_inside_a_trace():
    scaled = jax.jit(lambda x: x * vp.ddpm.discretize(vp.Linear(2, 2), 2).alphas_cumprod)
    assert_allclose(scaled(1.0), np.exp([-1, -2]), 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda value: vp.Linear(0.1, value),
        lambda value: vp.Unscaled(vp.Cosine(value)),
        lambda value: vp.Discrete(jnp.full(3, value)),
        lambda value: vp.FromBeta(jax.tree_util.Partial(jnp.multiply, value)),
    ],
    ids=["formula", "wrapper", "table", "function"],
)
def test_a_batch_of_schedules_is_refused_outside_vmap(make):
    batch = jax.vmap(make)(jnp.array([0.2, 0.3]))
    for call in CALLS:
        with pytest.raises(ValueError, match=r"batch of schedules, of shape \(2,\).*jax\.vmap"):
            call(batch)


def test_each_table_of_a_batch_has_its_own_products():
    batch = jax.vmap(vp.Discrete)(jnp.array([[0.1, 0.2], [0.5, 0.5]]))
    assert_allclose(batch.alphas_cumprod, [[0.9, 0.72], [0.5, 0.25]], 1e-6)
    assert_allclose(batch.times, [0.5, 1])


def test_a_brownian_bridge_is_told_that_it_vanishes():
    with pytest.raises(ValueError, match="α and σ both vanish at t = 1.*earlier t_max"):
        vp.FromAlphaSigma(lambda t: 1 - t, lambda t: jnp.sqrt(t * (1 - t)))


def test_timings_cannot_be_in_another_order_than_a_study():
    with pytest.raises(ValueError, match=r"Sort the step counts \[8, 4\]"):
        vp.convergence.seconds(vp.Linear(), EULER, [8, 4], paths=2)


def test_a_missing_argument_is_bad_input_with_every_typer_allowed():
    assert CliRunner().invoke(app, ["check"]).exit_code == 2
    # Before 0.18, typer runs the command without the argument under a recent click.
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert tuple(map(int, re.search(r"typer>=(\d+)\.(\d+)", project).groups())) >= (0, 18)
