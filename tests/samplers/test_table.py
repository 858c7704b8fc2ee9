"""Reading a sampler's table, and its algebra, against recursions that are written out."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written_samplers import BETAS, NETWORKS, TABLE, ddim, products, through, trailing

from vpsde_jax._samplers.convergence import Errors, order_of
from vpsde_jax._samplers.host_mixture import default_data
from vpsde_jax._samplers.mistakes import _wrong_term
from vpsde_jax._samplers.reading import read_table
from vpsde_jax._samplers.runner import Runner, ideal_model
from vpsde_jax._samplers.runs import Runs, StepCounts
from vpsde_jax._samplers.table import beyond_chance

STEPS = 5
ALPHA = products(BETAS)[trailing(STEPS)] ** 0.5
SIGMA = np.sqrt(1 - ALPHA**2)


@functools.cache
def ideal():
    return ideal_model(TABLE, default_data(), None, 0.0)


def runs_of(sample, false_alarm=1e-6):
    runner = Runner(sample, ideal(), int, jax.random.key(0))
    with np.errstate(all="ignore"):
        return Runs(runner, StepCounts(STEPS, 1000), 64, false_alarm)


def steps_of_ddim(eta):
    """Each step's factor on the state, its weight on the prediction, and its fresh noise."""
    fresh = eta * SIGMA[1:] * np.sqrt(1 - (SIGMA[1:] * ALPHA[:-1] / (SIGMA[:-1] * ALPHA[1:])) ** 2)
    kept = np.sqrt(SIGMA[1:] ** 2 - fresh**2) / SIGMA[:-1]
    return kept, ALPHA[1:] - kept * ALPHA[:-1], fresh


@pytest.mark.parametrize(
    ("sample", "eta", "fitted"),
    [
        (ddim(), 0, False),
        (ddim(eta=0.5), 0.5, False),
        (ddim(eta=0.5, clip=1), 0.5, True),
        (through(NETWORKS["float16"], ddim()), 0, True),
        (through(NETWORKS["micro-batches"], ddim()), 0, False),
        (through(NETWORKS["a doubled batch"], ddim(eta=0.5)), 0.5, False),
        (through(NETWORKS["an interleaved batch"], ddim()), 0, False),
        (through(NETWORKS["guidance in two calls"], ddim()), 0, False),
    ],
)
def test_the_table_holds_the_samplers_coefficients(sample, eta, fitted):
    table = runs_of(sample).table(STEPS)
    kept, weight, fresh = steps_of_ddim(eta)
    assert (table.calls, table.noisy, table.fitted) == (STEPS, eta > 0, fitted)
    assert not table.remembers
    assert_allclose(table.kept[1:], kept, atol=0.01 if fitted else 1e-3)
    assert_allclose(np.diag(table.step_weights, -1), weight, atol=0.01 if fitted else 1e-3)
    assert_allclose(table.fresh[1:], fresh, 0.015, 1e-4)


@pytest.mark.parametrize(("eta", "tolerance"), [(0, 1e-4), (1, 0.01)])
def test_the_moments_are_those_of_the_recursion(eta, tolerance):
    variance = 0.3
    spread = ALPHA**2 * variance + SIGMA**2
    means, variances = [ALPHA[0]], [spread[0]]
    for i, (kept, weight, fresh) in enumerate(zip(*steps_of_ddim(eta), strict=True)):
        gain = ALPHA[i] * variance / spread[i]
        means.append(kept * means[-1] + weight * (1 + gain * (means[-1] - ALPHA[i])))
        variances.append((kept + weight * gain) ** 2 * variances[-1] + fresh**2)
    moments = runs_of(ddim(eta=eta)).table(STEPS).moments(variance)
    assert_allclose(moments.mean, means, 1e-4)
    assert_allclose(moments.std, np.sqrt(variances), tolerance)
    assert_allclose(moments.right_std, np.sqrt(spread), 1e-4)


def test_the_standard_error_of_a_std_is_that_of_its_samples():
    runner = runs_of(ddim(eta=1)).runner
    with np.errstate(all="ignore"):
        table = read_table(runner, STEPS, STEPS, 6.0, 1, None)
    fresh = steps_of_ddim(1)[2][0]
    # A variance from N samples is off by √(2/N), and a std by half of that.
    expected = fresh**2 * np.sqrt(2 / table.samples) / (2 * SIGMA[1])
    assert_allclose(np.linalg.norm(table.on_a_point.std_errors[1]), expected, 0.02)


def test_the_false_alarms_are_shared_among_ten_thousand_tests():
    # 2Φ(-5) = 5.733e-7.
    assert_allclose(runs_of(ddim(), false_alarm=5.733e-3).critical, 5, 1e-4)


@pytest.mark.parametrize(
    ("excess", "rows"),
    [
        ([2.9, -2.9, 0, 0], []),
        ([3.1, 0, -3.1, 0], [0, 2]),
        ([1.4, 1.5, 1.5, 1.5], []),
        ([1.5, 1.7, 1.5, 1.5], [1]),
        ([0, np.nan, 0, 0], [1]),
    ],
)
def test_an_excess_counts_alone_or_in_the_sum(excess, rows):
    assert np.flatnonzero(beyond_chance(np.array(excess), np.ones(4), 3)).tolist() == rows


@pytest.mark.parametrize(
    ("order", "noise", "expected"),
    [(1, 1e-9, 1), (3, 1e-9, 3), (2, 0.01, 2), (2, 1, np.nan)],
)
def test_an_order_ignores_a_shared_error_and_changes_in_the_noise(order, noise, expected):
    errors = [Errors(np.array([5 + 2.0 ** (-order * k)]), np.array([noise])) for k in range(5)]
    assert_allclose(order_of(errors), expected)


@pytest.mark.parametrize(
    ("drift", "score", "noise", "words"),
    [
        (1, 0.5, 0, None),
        (1, 0.75, 0.5, None),
        (1, 1.01, 1, None),
        (0.99, 0.495, 0, "it moves 0.99 times as far"),
        (2, 1, 1, "it rescales the state 2.00 times"),
        (1, 0.503, 0, "it has 0.50 g² on the score"),
        (1, 0.5, 1, "it has 0.50 g² on the score, where 1.00 g² is right"),
        (1, -0.5, 0, "the score has the wrong sign"),
        (1, 1, 1.21, "its noise is 1.1 times"),
        (np.nan, 0.27, 0.27, "its g² is 0.27 times the right one"),
        (1, 1.25, 0.5, "is too little for 1.25 g²"),
        (1, 0.75, 2, "is too much for 0.75 g²"),
    ],
)
def test_the_wrong_term_of_eulers_step_is_named(drift, score, noise, words):
    found = _wrong_term(np.array([drift, score, noise]), noisy=noise > 0)
    assert found is None if words is None else words in found
