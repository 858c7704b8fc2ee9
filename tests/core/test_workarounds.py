"""Each test fails once its workaround, in vpsde_jax/_core/workarounds.py, can be deleted."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from vpsde_jax._core import workarounds

DECAY = diffrax.ODETerm(lambda t, y, args: -y)


def test_new_view_is_needed():
    array = np.ones(3)
    capturing = jax.jit(lambda: jnp.sin(array))
    capturing()
    with jax.enable_x64(True):
        assert jax.jit(lambda x: 2 * x)(workarounds.new_view(array)).dtype == np.float64
        with pytest.raises(jax.errors.JaxRuntimeError):
            jax.jit(lambda x: 3 * x)(array).block_until_ready()


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads XLA:CPU's fusions.")


def fusions(function, *args):
    return jax.jit(function).lower(*args).compile().as_text().split("\n\n")


@on_cpu
@pytest.mark.fully_compiled
def test_drawn_once_is_needed():
    def shares_the_sine(draw):
        def run(x, number, scale):
            return scale * draw(x, number, scale)

        texts = fusions(jax.vmap(run, (None, None, 0)), jnp.ones(64), jnp.uint32(1), jnp.ones(16))
        return not any(" sine(" in text and " multiply(" in text for text in texts)

    def sine(x, *_):
        return jnp.sin(x)

    assert shares_the_sine(workarounds.drawn_once(sine, sine, lambda same: same))
    assert not shares_the_sine(sine)


@on_cpu
@pytest.mark.fully_compiled
def test_computed_together_still_orders_the_work(rng):
    def run(x, y, together=workarounds.computed_together):
        x, y = together((x * x, y * y))
        return (x >> 3) + (y >> 5)

    words = rng.integers(2**32, size=(2, 64), dtype=np.uint32)
    assert_array_equal(run(*words), run(*words, lambda same: same))
    # One loop, in which XLA has kept the idle operations. Only the benchmark can show their worth.
    assert any(" not(" in text and text.count(" multiply(") == 2 for text in fusions(run, *words))


def test_with_transpose_is_needed():
    def doubled(x):
        return jax.custom_derivatives.linear_call(lambda _, x: 2 * x, lambda _, y: 2 * y, (), x)

    with pytest.raises(NotImplementedError, match="linear_call"):
        jax.vmap(doubled)(jnp.ones(2))


def test_with_invariant_inputs_is_needed():
    def solve(x):
        saves = diffrax.SaveAt(ts=[0.5, 1.0])
        return diffrax.diffeqsolve(DECAY, diffrax.Euler(), 0, 1, 0.5, x, saveat=saves).ys[-1]

    mesh, rows = jax.make_mesh((1,), "a", (jax.sharding.AxisType.Auto,)), jax.P("a")
    with pytest.raises(Exception) as refusal:
        jax.eval_shape(jax.shard_map(solve, mesh=mesh, in_specs=rows, out_specs=rows), np.ones(2))
    assert any(entry.path.match("diffrax/_integrate.py") for entry in refusal.traceback)


def test_with_forward_mode_is_needed():
    def slope(solver):
        def step(y):
            state = solver.init(DECAY, 0.0, 0.1, y, None)
            return solver.step(DECAY, 0.0, 0.1, y, None, state, True)[0]

        return jax.jit(jax.jacfwd(step))(1.0)

    assert_allclose(slope(workarounds.with_forward_mode(diffrax.Heun())), 0.905, 1e-6)
    with pytest.raises(TypeError, match="forward-mode"):
        slope(diffrax.Heun())


def test_time_direction_is_needed(key):
    # With no noise and a drift of t, any solver of order 2 goes from 0 at t = 1 to -½ at t = 0.
    path = diffrax.UnsafeBrownianPath((), key, diffrax.SpaceTimeLevyArea)
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, y, _: t), diffrax.ControlTerm(lambda t, y, _: 0.0, path)
    )
    forward = diffrax.ForwardMode()
    end = diffrax.diffeqsolve(terms, diffrax.ShARK(), 1.0, 0.0, -0.25, 0.0, adjoint=forward).ys[0]
    assert abs(end + 0.5) > 0.01
    assert_array_equal(workarounds.time_direction(np.float32(1), np.float32([0, 2])), [-1, 1])
