"""The estimator of order, on errors that are made up, and a study's table."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax.convergence._study import Order, Study, estimate_order

STEPS = np.array([8, 16, 32, 64])
UNSETTLED = "not yet asymptotic"


def order_of(slopes, noise=0.0, rounding=0.0, unstable=()):
    """Errors that start at 1 and fall with these slopes. `noise` is relative."""
    errors = 2.0 ** -np.cumsum([0, *slopes])
    return estimate_order(STEPS, errors, noise * errors, rounding, np.isin(range(4), unstable))


@pytest.mark.parametrize(
    ("slopes", "options", "expected"),
    [
        ([9, 2.08, 2], {}, 2),
        ([2, 2.12, 2], {}, UNSETTLED),
        ([1, 1.03, 1.08], {}, 1.08),
        ([1, 1.07, 1.12], {}, UNSETTLED),
        ([1, 1.508, 1.5], {}, 1.5),
        ([1, 1.512, 1.5], {}, UNSETTLED),
        ([1.5, 1.5, 1.5], {"noise": 0.001}, UNSETTLED),
        ([1, 1.2, 1], {"noise": 0.01}, 1),
        ([1, 1.25, 1], {"noise": 0.01}, UNSETTLED),
        ([0.3, 0.3, 0.3], {}, 0.3),
        ([0.2, 0.2, 0.2], {}, UNSETTLED),
        ([-1, -1, -1], {}, UNSETTLED),
        ([1, 1, 1], {"noise": 0.04}, 1),
        ([1, 1, 1], {"noise": 0.05}, "in the noise"),
        ([1, 1, 9], {"rounding": 0.2}, 1),
        ([1, 1, 1], {"rounding": 0.6}, "at rounding"),
        ([9, 1, 1], {"unstable": [0]}, 1),
        ([1, 1, 1], {"unstable": [3]}, "unstable"),
        ([1, 1, np.nan], {}, "unstable"),
    ],
)
def test_an_order_is_quoted_only_once_it_has_settled(slopes, options, expected):
    order = order_of(slopes, **options)
    if isinstance(expected, str):
        assert order.status == str(order) == expected and np.isnan(order.value)
    else:
        assert order.status == "asymptotic"
        assert_allclose(order.value, expected)


def test_local_slopes_leave_out_errors_within_four_standard_errors_of_zero():
    assert_allclose(order_of([1, 2, -3], noise=0.24).local, [1, 2, -3])
    assert np.isnan(order_of([1, 2, -3], noise=0.26).local).all()


def test_a_studys_table():
    strong, weak = (
        Order(1.0, "asymptotic", np.array([1.0])),
        Order(np.nan, "unstable", np.array([2.0])),
    )
    errors = np.array([[0.4, 0.2], [-0.3, 0.1], [0.5, -0.1]])
    intervals = {"mean_error": np.array([[-1.0, 1], [-2, 2]])}
    unstable = np.array([True, False])
    study = Study("Own", 0.5, STEPS[:2], *errors, unstable, strong, weak, intervals, vp.Linear())
    assert_allclose(study.weak_error, [0.8, 0.2])
    summary = study.to_dict()
    assert (summary["strong_order"], summary["weak_order"]) == (1, None)
    assert summary["rows"][1] == {
        "solver": "Own",
        "steps": 16,
        "strong_error": 0.2,
        "local_strong_order": 1,
        "mean_error": 0.1,
        "variance_error": -0.1,
        "local_weak_order": 2,
        "unstable": False,
        "mean_error_low": -2,
        "mean_error_high": 2,
    }
    assert "at t = 0.5: strong order 1.00, weak order unstable" in str(study)
    assert str(study).count("unstable") == 2
