"""One small call of each kernel. As a script, it repeats them with inputs placed on three devices.

Set JAX_NUM_CPU_DEVICES=3. `python calls.py` runs the few cases that the tests need, and
`python calls.py PLACEMENT [NAME ...]` runs any others. All of a placement's calls take minutes.
The placements are committed, auto, explicit and shard_map.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import quick_compiling
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax._core.compiling import compiled
from vpsde_jax._core.workarounds import with_invariant_inputs

LINEAR, TABLE, TS = vp.Linear(0.1, 2), vp.Discrete([0.1, 0.2, 0.3]), [0.3, 1.0]
DATA = vp.Mixture([1, 2], [[0, 1], [1, 0]], [np.eye(2), np.eye(2)])
ROWS = PartitionSpec("batch")


def score(x, t):
    return DATA.predict_score(LINEAR, x, t)


def gradient(x, key):
    def loss(x):
        schedule = vp.Linear(0.1, 2 + x.sum())
        return jnp.sum(vp.simulate(schedule, x, TS, key=key, paths=2, steps=6) ** 2)

    def shared(high):
        return jnp.sum(vp.simulate(vp.Linear(0.1, high), 1.0, TS, key=key, paths=2, steps=6) ** 2)

    return jax.jit(lambda x: jax.grad(loss)(x) + jax.jvp(shared, (2.0,), (1.0,))[1])(x)


def noised(x, key):
    return x + jax.random.key_data(key)[1].astype(x.dtype) / 2.0**32


def verdict(x, key):
    report = vp.verify.moments(
        LINEAR, x, [1.0], key=key, paths=2**22 // x.size + 2, steps=1, solver=vp.Exact()
    )
    return [row["observed"] for row in report.rows]


TRACEABLE = {
    "simulate": lambda x, key: vp.simulate(TABLE, x, TS, key=key, paths=4, steps=9),
    "tiles": lambda x, key: vp.simulate(LINEAR, x, [1.0], key=key, paths=2**16, steps=1)[-1],
    "gradient": gradient,
    "time_at": lambda x, key: vp.Cosine().time_at(x),
    "invariant": lambda x, key: with_invariant_inputs(noised)(x, key),
    "solve_path": lambda x, key: vp.solve_path(LINEAR, x, TS, key=key, steps=3),
    "scheme_marginal": lambda x, key: vp.scheme_marginal(LINEAR, x, TS, steps=3).mean,
    "marginal": lambda x, key: vp.marginal(vp.FromBeta(jnp.exp), x, x[:, 0]).sample(key),
    "bridge": lambda x, key: vp.bridge(vp.Cosine(), x, x, 0.2, 0.5).log_prob(x),
    "compare": lambda x, key: (
        vp.verify.compare(x[:, None], LINEAR, x[:, 0].sum() + jnp.ones(2), [1]).mean_z
    ),
    "reverse": lambda x, key: vp.reverse.sample(LINEAR, score, x, 1.0, 0.1, key=key, steps=2),
    "flow": lambda x, key: vp.reverse.flow(LINEAR, lambda x, t: -2 * x, x, 1.0, 0.1),
    "log_prob": lambda x, key: vp.reverse.log_prob(LINEAR, lambda x, t: -x, x),
    "mixture": lambda x, key: DATA.sample(key, 3) + DATA.log_prob(x).sum(),
}
CALLS = TRACEABLE | {
    "estimate_moments": lambda x, key: (
        vp.estimate_moments(LINEAR, x, TS, key=key, paths=10, steps=3).variance
    ),
    "devices": lambda x, key: vp.simulate(
        LINEAR, x, TS, key=key, paths=2 * jax.device_count(), steps=3, devices=jax.devices()
    ),
    "verdict": verdict,
}


def inputs():
    return jnp.asarray(np.linspace(0.1, 0.9, 12, dtype="f4").reshape(6, 2)), jax.random.key(0)


def on_each_shard(call, mesh):
    def on_one(x, keys):
        return call(x, keys[0])[None]

    return jax.shard_map(on_one, mesh=mesh, in_specs=ROWS, out_specs=ROWS)


def check(placement, name):
    call, (x, key) = CALLS[name], inputs()
    kind = AxisType.Auto if placement == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((3,), ("batch",), (kind,))
    sharded = jax.device_put(x, NamedSharding(mesh, ROWS))
    ways = [call, jax.jit(call)] if name in TRACEABLE else [call]
    if placement == "committed":
        found = [call(*jax.device_put((x, key), jax.devices()[1]))]
        found += [way(sharded, key) for way in ways]
    elif placement != "shard_map":
        with jax.set_mesh(mesh):
            found = [way(sharded, key) for way in ways]
    elif name in TRACEABLE:
        keys = jax.random.split(key, 3)
        each = jax.jit(on_each_shard(call, mesh))
        found = [np.asarray(each(sharded, jax.device_put(keys, sharded.sharding)))[1]]
        x, key = x[2:4], keys[1]
    else:
        return
    for result in found:
        assert_allclose(result, call(x, key), 1e-4, 1e-5, err_msg=name)


def check_that_devices_share_the_paths():
    x, key = inputs()
    whole = np.asarray(vp.simulate(LINEAR, x, TS, key=key, paths=10, steps=3), float)
    sharded = CALLS["devices"](x, key)
    assert [len(shard.data) for shard in sharded.addressable_shards] == [2] * 3
    assert_allclose(sharded, whole[:6], atol=1e-6)
    assert_allclose(CALLS["estimate_moments"](x, key), whole.var(axis=0, ddof=1), 1e-5)


def check_that_results_are_sharded_like_inputs():
    @compiled
    def flipped(x):
        return x.ravel()[::-1].reshape(x.shape), x[0]

    mesh, (x, _) = jax.make_mesh((3,), ("batch",)), inputs()
    sharded = jax.device_put(x, NamedSharding(mesh, ROWS))
    with jax.set_mesh(mesh):
        in_mesh = flipped(sharded)
    for alike, other in (in_mesh, flipped(sharded)):
        assert_allclose(alike, np.flip(np.asarray(x)))
        assert alike.sharding.is_equivalent_to(sharded.sharding, 2)
        assert other.is_fully_replicated


if __name__ == "__main__":
    quick_compiling.FULL_EFFORT.clear()  # Nothing here runs for long.
    if len(sys.argv) > 1:
        for name in sys.argv[2:] or CALLS:
            check(sys.argv[1], name)
    else:
        check_that_devices_share_the_paths()
        check_that_results_are_sharded_like_inputs()
        check("committed", "estimate_moments")
        check("explicit", "estimate_moments")
        check("auto", "devices")
        check("shard_map", "invariant")
