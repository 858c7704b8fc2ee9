import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import exact_paths

import vpsde_jax as vp
from vpsde_jax._core.inputs import from_torch

torch = pytest.importorskip("torch")
LINEAR, TS = vp.Linear(), [0.01, 0.1, 0.5, 1.0]
IMAGE = np.arange(-96, 96).reshape(3, 8, 8) / 128


@pytest.mark.parametrize(
    ("x0", "paths", "dtype"),
    [
        ([1.0, -0.5], 131_072, "bfloat16"),
        (IMAGE, 500, "bfloat16"),
        (IMAGE, 500, "float16"),
        (IMAGE, 500, "float32"),
    ],
    ids=["vector", "bfloat16 image", "float16 image", "float32 image"],
)
def test_tensors_are_judged(x0, paths, dtype, rng):
    def tensor(values):
        return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)

    samples = exact_paths(rng, paths, np.array(x0), TS)
    ts = torch.tensor(TS, requires_grad=True)
    report = vp.verify.samples(tensor(samples), LINEAR, tensor(x0), ts)
    assert report
    assert report.settings["dtype"] == dtype
    assert vp.verify.samples(tensor(samples).float(), LINEAR, x0, TS)
    samples[:, 3] *= 1.2
    assert vp.verify.samples(tensor(samples), LINEAR, tensor(x0), ts).cause == "std"


def test_noise_lost_to_rounding_is_refused(rng):
    samples = torch.tensor(exact_paths(rng, 100, 50.0, TS), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="too large for bfloat16"):
        vp.verify.samples(samples, LINEAR, 50.0, TS)


def test_lists_of_tensors_are_stacked_and_other_values_are_left_alone():
    stacked = from_torch([torch.ones(2, dtype=torch.bfloat16, requires_grad=True)] * 3)
    assert stacked.dtype == jnp.bfloat16
    assert_array_equal(stacked.astype(float), np.ones((3, 2)))
    for value in (None, 1.0, [], [1.0], np.ones(2), jnp.ones(2)):
        assert from_torch(value) is value
