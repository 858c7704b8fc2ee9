"""What all schedules share: the range of times, and the inverse of the log-SNR."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import DDPM_BETAS

import vpsde_jax as vp
from vpsde_jax._schedules.base import as_save_times

LINEAR = vp.Linear()


@pytest.mark.parametrize("schedule", [LINEAR, vp.Cosine(), vp.Discrete(DDPM_BETAS)])
def test_time_at_inverts_log_snr(schedule, x64):
    times = np.array([0.0, 1e-8, 1e-5, 1e-3, 0.1, 0.37, 0.9, 0.9995, 1])
    assert_allclose(schedule.time_at(schedule.log_snr(times)), times, 1e-11)


def test_time_at_has_a_gradient():
    expected = oracles.closed_form("Linear", 0.5)
    slope = jax.grad(LINEAR.time_at)(expected["log_snr"])
    assert_allclose(slope, -expected["variance"] / expected["beta"], 1e-5)


def test_time_at_allows_only_rounding_beyond_the_range():
    lowest = oracles.closed_form("Linear", 1)["log_snr"]
    assert LINEAR.time_at(lowest - 8e-5) == 1
    with pytest.raises(ValueError, match="never has a log-SNR of -10.05"):
        LINEAR.time_at(lowest - 1.5e-4)


def test_a_time_within_rounding_of_the_end_is_the_end():
    eps = np.finfo(np.float32).eps
    assert LINEAR.gamma(1 + 4 * eps) == LINEAR.gamma(1.0)
    assert vp.Cosine().alpha(1 + 4 * eps) == 0
    with pytest.raises(ValueError, match="outside Linear's range"):
        LINEAR.gamma(1 + 6 * eps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LINEAR.beta(-1e-9), "outside"),
        (lambda: LINEAR.beta(np.nan), "finite"),
        (lambda: vp.marginal(vp.Linear, 1.0, 0.5), "Expected a Schedule"),
        (lambda: as_save_times(LINEAR, [], float), "non-empty"),
        (lambda: as_save_times(LINEAR, 0.5, float), "non-empty"),
        (lambda: as_save_times(LINEAR, [0.1, 0.5, 0.4], float), "0.5 precedes 0.4"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_values_give_nan():
    gamma = jax.jit(lambda low, t: vp.Linear(low, 20).gamma(t))
    assert np.isfinite(gamma(0.1, 1.0))
    assert np.isnan([gamma(-0.1, 1.0), gamma(0.1, 1.5), gamma(0.1, -0.1)]).all()
