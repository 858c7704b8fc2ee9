import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpsde_jax as vp
from vpsde_jax._core.formatting import format_table, format_value, json_ready

TABLE = vp.Discrete([0.125, 0.25, 0.5])
PRINTED = {
    "Linear(beta_min=0.1, beta_max=20.0, t_max=1.0)": vp.Linear(),
    "SubVP(Cosine(s=0.008))": vp.SubVP(vp.Cosine()),
    "Unscaled(Discrete(3 betas, 0.125 to 0.5))": vp.Unscaled(TABLE),
    "Gaussian(mean=[0.1, 2.0], variance=0.5)": vp.Gaussian(np.array([0.1, 2]), np.array(0.5)),
    "Mixture(weights=[1.0], means=[[2.0]], covariances=[[[0.3]]])": vp.Mixture(
        [1], [[2]], [[[0.3]]]
    ),
}


@pytest.mark.parametrize("text", PRINTED)
def test_values_show_on_the_host_on_the_device_and_beside_a_trace(text):
    on_device = jax.device_put(PRINTED[text])
    seen = [repr(PRINTED[text]), str(on_device)]
    jax.eval_shape(lambda: seen.append(repr(on_device)))
    assert seen == [text] * 3


@pytest.mark.parametrize("text", PRINTED)
def test_leaves_that_have_no_values_can_be_printed(text):
    seen = []
    jax.eval_shape(lambda value: seen.append(repr(value)), PRINTED[text])
    assert "=<traced float32[" in seen[0]
    assert repr(jax.tree.map(lambda _: None, PRINTED[text])).startswith(text.partition("(")[0])


def test_many_numbers_are_summarised():
    mean = jnp.asarray(np.arange(3072, dtype="f4").reshape(3, 32, 32))
    expected = "Gaussian(mean=<float32[3, 32, 32] from 0.0 to 3071.0>, variance=1.0)"
    assert repr(vp.Gaussian(mean, 1.0)) == expected


def test_results_show_their_values():
    moments = vp.Moments.of(np.array([[1.0], [2.0]]))
    assert repr(moments) == "Moments(count=2, mean=[1.5], variance=[0.5])"
    assert "exact_mean=[2], " in repr(vp.verify.Comparison(*np.arange(6)[:, None]))
    report = vp.Report("pass", "", [], {"ts": np.array([0.1, 1]), "steps": np.arange(99.0)})
    assert str(report).endswith("Run: ts=[0.1, 1.0], steps=<float64[99] from 0.0 to 98.0>")


def test_up_to_24_numbers_are_shown():
    assert format_value(np.ones(24, int)) == str([1] * 24)
    assert format_value(np.arange(25, dtype="i4")) == "<int32[25] from 0 to 24>"


def test_arrays_that_cannot_be_read_show_their_type(key):
    deleted = jax.device_put(np.ones(2, "f4"))
    deleted.delete()
    assert [format_value(deleted), format_value(key)] == ["<float32[2]>", "<key<fry>[]>"]


def test_a_table_is_aligned_with_five_digits_and_dashes():
    rows = [{"a": 1 / 3, "name": None}, {"a": np.nan, "name": "b"}, {"a": 1234567, "name": ""}]
    assert format_table(rows) == "      a  name\n0.33333     -\n      -     b\n1234567"
    assert format_table([]) == ""


def test_json_has_plain_values_and_none_for_what_is_not_finite():
    ready = json_ready({"a": (np.float32(0.5), np.array([np.inf, 1])), "b": float("nan")})
    assert ready == {"a": [0.5, [None, 1]], "b": None}
    assert type(ready["a"][0]) is float
