"""One small call of each kernel. As a script, it repeats them with inputs placed on two devices."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import quick_compiling  # noqa: F401
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import vpsde_jax as vp

LINEAR, TABLE, TS = vp.Linear(0.1, 2), vp.Discrete([0.1, 0.2, 0.3]), [0.3, 1.0]
DATA = vp.Mixture([1, 2], [[0, 1], [1, 0]], [np.eye(2), np.eye(2)])


def score(x, t):
    return DATA.predict_score(LINEAR, x, t)


def gradient(x, key):
    def loss(x):
        schedule = vp.Linear(0.1, 2 + x.sum())
        return jnp.sum(vp.simulate(schedule, x, TS, key=key, paths=2, steps=6) ** 2)

    def shared(high):
        return jnp.sum(vp.simulate(vp.Linear(0.1, high), 1.0, TS, key=key, paths=2, steps=6) ** 2)

    return jax.jit(lambda x: jax.grad(loss)(x) + jax.jvp(shared, (2.0,), (1.0,))[1])(x)


def verdict(x, key):
    report = vp.verify.moments(
        LINEAR, x, [1.0], key=key, paths=2**19 + 2, steps=1, solver=vp.Exact()
    )
    return [row["observed"] for row in report.rows]


TRACEABLE = {
    "simulate": lambda x, key: vp.simulate(TABLE, x, TS, key=key, paths=4, steps=9),
    "tiles": lambda x, key: vp.simulate(LINEAR, x, [1.0], key=key, paths=2**16, steps=1)[-1],
    "gradient": gradient,
    "solve_path": lambda x, key: vp.solve_path(LINEAR, x, TS, key=key, steps=3),
    "scheme_marginal": lambda x, key: vp.scheme_marginal(LINEAR, x, TS, steps=3).mean,
    "marginal": lambda x, key: vp.marginal(vp.FromBeta(jnp.exp), x, x[:, 0]).sample(key),
    "bridge": lambda x, key: vp.bridge(vp.Cosine(), x, x, 0.2, 0.5).log_prob(x),
    "compare": lambda x, key: (
        vp.verify.compare(x[:, None], LINEAR, x[:, 0].sum() + jnp.ones(2), [1]).mean_z
    ),
    "reverse": lambda x, key: vp.reverse.sample(LINEAR, score, x, 1.0, 0.1, key=key, steps=2),
    "mixture": lambda x, key: DATA.sample(key, 3) + DATA.log_prob(x).sum(),
}
CALLS = TRACEABLE | {
    "estimate_moments": lambda x, key: (
        vp.estimate_moments(LINEAR, x, TS, key=key, paths=9, steps=3).variance
    ),
    "devices": lambda x, key: vp.simulate(
        LINEAR, x, TS, key=key, paths=2 * jax.device_count(), steps=3, devices=jax.devices()
    ),
    "verdict": verdict,
}


def inputs():
    return jnp.linspace(0.1, 0.9, 8).reshape(4, 2), jax.random.key(0)


def check(placement, name):
    call, (x, key), rows = CALLS[name], inputs(), PartitionSpec("batch")
    kind = AxisType.Auto if placement == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    sharded = jax.device_put(x, NamedSharding(mesh, rows))
    if placement == "committed":
        found = [call(*jax.device_put((x, key), jax.devices()[1])), call(sharded, key)]
        if name in TRACEABLE:
            found.append(jax.jit(call)(sharded, key))
    elif placement != "shard_map":
        with jax.set_mesh(mesh):
            found = [call(sharded, key)]
            if name in TRACEABLE:
                found.append(jax.jit(call)(sharded, key))
    elif name in TRACEABLE:
        keys = jax.random.split(key)
        each = jax.shard_map(
            lambda x, keys: call(x, keys[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
        )
        found = [np.asarray(jax.jit(each)(sharded, jax.device_put(keys, sharded.sharding)))[1]]
        x, key = x[2:], keys[1]
    else:
        return
    for result in found:
        assert_allclose(result, call(x, key), 1e-4, 1e-5, err_msg=name)


if __name__ == "__main__":
    for name in sys.argv[2:] or CALLS:
        check(sys.argv[1], name)
