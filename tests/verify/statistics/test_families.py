"""Each family's score and number of tests, against plain loops on a small sample.

Whole verdicts show only that gross faults fail. These pin the rate of false alarms and the power.
"""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from vpsde_jax._laws.moments import Moments
from vpsde_jax.verify._statistics import dependence_tests, marginal_tests
from vpsde_jax.verify._statistics.evidence import (
    Allowance,
    Slopes,
    Starts,
    gather_evidence,
    head_paths,
)
from vpsde_jax.verify._statistics.findings import Finding, parts, worst_of
from vpsde_jax.verify._statistics.law import Law, Standard

PATHS, SHAPE, SIZE = 60, (3, 6), 18
X0, FACTOR = np.linspace(-1, 2, SIZE), np.array([0.8, 0.48])
LAW = Law(np.array([0.1, 0.2]), SHAPE, np.outer(FACTOR, X0), np.ones(2), FACTOR)
SHIFT, STRETCH = 0.02, 0.03
ALLOWED = Allowance(np.full(2, SHIFT), np.full(2, STRETCH))
# Rows, columns, and patches of side 4 across all rows and within each.
BOXES = [np.s_[i, :] for i in range(3)] + [np.s_[:, j] for j in range(6)]
BOXES += [np.s_[i, j : j + 4] for i in (slice(None), 0, 1, 2) for j in (0, 2)]
PARTS = [np.arange(SIZE).reshape(SHAPE)[box].ravel() for box in BOXES]
SINGLES, WHOLE = np.arange(SIZE)[:, None], [np.arange(SIZE)]


@pytest.fixture
def z(rng):
    """Wrong in every way, so that no score is 0."""
    z = rng.standard_normal((PATHS, 2, SIZE))
    return 1.3 * (z + 0.3 * np.roll(z, 1, 2) + 0.3 * np.roll(z, 2, 0)) + 0.2 * X0


def read(z, **options):
    chunks = np.array_split(LAW.mean + z, 3)
    return gather_evidence(LAW, len(z), 1e-16, chunks, **options)


def check(finding, cause, scores, tests=None):
    assert (finding.cause, finding.tests) == (cause, tests or np.size(scores))
    assert_allclose(finding.score, np.max(scores), 1e-4, 0.003)


def mean_score(values, shift=SHIFT, stretch=STRETCH):
    return max(abs(np.mean(values)) - shift, 0) * np.size(values) ** 0.5 / (1 + stretch)


def chi2_z(total, freedom):
    return stats.norm.isf(stats.chi2.sf(total, freedom))


def std_score(squares, freedom, stretch=STRETCH):
    high = chi2_z(squares / (1 + stretch) ** 2, freedom)
    return max(high, -chi2_z(squares / (1 - stretch) ** 2, freedom), 0)


def box_std_score(values):
    return std_score(np.sum((values - values.mean(axis=0)) ** 2), values.size - values.shape[1])


def many(score):
    return lambda values: chi2_z(sum(score(x[:, None]) ** 2 for x in values.T), values.shape[1])


def on_boxes(score, z, boxes):
    return [score(z[:, time, box]) for time in range(2) for box in boxes]


def along(weights, z, stretch=STRETCH):
    weights = weights / np.sqrt(np.mean(weights**2))
    return [mean_score(z[:, t] * weights, SHIFT * abs(weights).mean(), stretch) for t in range(2)]


def test_means_and_stds_in_boxes_of_every_size(z):
    evidence = read(z)
    mean, std = marginal_tests.coordinate_findings(evidence, ALLOWED)
    check(mean, "mean", on_boxes(mean_score, z, SINGLES))
    check(std, "std", on_boxes(box_std_score, z, SINGLES))

    mean, std, means, stds, _ = marginal_tests.whole_state_findings(evidence, ALLOWED)
    check(mean, "mean", on_boxes(mean_score, z, WHOLE) + along(X0, z))
    check(std, "std", on_boxes(box_std_score, z, WHOLE))
    check(means, "mean", on_boxes(many(mean_score), z, WHOLE))
    check(stds, "std", on_boxes(many(box_std_score), z, WHOLE))

    mean, std, means, path_mean, path_std, _ = marginal_tests.part_findings(evidence, ALLOWED)
    check(mean, "mean", on_boxes(mean_score, z, PARTS))
    check(std, "std", on_boxes(box_std_score, z, PARTS))
    check(means, "mean", on_boxes(many(mean_score), z, PARTS))
    paths = z.reshape(-1, SIZE)
    check(path_mean, "mean", [mean_score(path) for path in paths])
    sizes = np.sqrt(np.mean(paths**2, axis=1))
    nearest = np.where(sizes > 1, np.maximum(sizes - SHIFT, 1), sizes)
    check(path_std, "std", [std_score(SIZE * size**2, SIZE) for size in nearest])


def count_scores(values, edges):
    """By the extremes over a grid of the allowed Gaussians."""
    laws = stats.norm(np.c_[[-SHIFT, 0, SHIFT]], [1 - STRETCH, 1 + STRETCH])
    scores = []
    for low, high in [(-np.inf, edge) for edge in edges] + [(-r, r) for r in edges if r > 0]:
        shares, hits = laws.cdf(high) - laws.cdf(low), np.sum((low <= values) & (values < high))
        best = hits / values.size
        nearest = np.clip(best, shares.min(), shares.max())
        likelihoods = stats.binom.pmf(hits, values.size, [nearest, best])
        scores.append(stats.norm.isf(min(likelihoods[0] / likelihoods[1], 0.5)))
    return scores


@pytest.mark.parametrize("spoil", [lambda z: z + 0.4, lambda z: z - 0.4, lambda z: 0.7 * z, None])
def test_the_shape(spoil, rng):
    z = rng.standard_normal((PATHS, 2, SIZE))
    z = spoil(z) if spoil else 1.3 * z
    *_, fine = marginal_tests.whole_state_findings(read(z), ALLOWED)
    check(fine, "shape", [count_scores(z[:, t], np.arange(-40, 41) / 8) for t in range(2)])


def test_the_shape_in_a_box(rng):
    z = rng.standard_normal((PATHS, 2, SIZE))
    z[:, 1, 6:12] = 1.1 * np.sign(z[:, 1, 6:12])
    *_, coarse = marginal_tests.part_findings(read(z), ALLOWED)
    edges = [-3.25, -2.25, -1.75, -1, -0.5, 0, 0.5, 1, 1.75, 2.25, 3.25]
    check(coarse, "shape", count_scores(z[:, 1, 6:12], edges), 16 * 2 * (len(PARTS) + SIZE))
    assert "t = 0.2, in x[1, :]" in coarse.message
    assert "a share of 1 lies beyond ±1σ, where 0.317 should" in coarse.message


def pearson_score(x, y):
    return stats.norm.isf(stats.pearsonr(x, y).pvalue / 2)


def product_score(total, terms):
    roots = np.roots(
        [2 * PATHS / (PATHS - 1), np.sqrt(2 * terms), -abs(total) / (1 + STRETCH) ** 2]
    )
    return stats.norm.isf(min(np.exp(-(roots.max() ** 2)), 0.5))


def path_lag_scores(z):
    z = z - z.mean(axis=0)
    return [
        product_score(
            np.sum(x[lag:] * x[:-lag]) + (PATHS - lag) * np.var(x) * x.shape[1] / (PATHS - 1),
            x[lag:].size,
        )
        for x in z.swapaxes(0, 1)
        for lag in range(1, PATHS)
    ]


def test_dependence(z):
    z[:, 1] = 0.8 * z[:, 0] + 0.6 * z[:, 1]
    findings = dependence_tests.dependence_findings(read(z), ALLOWED, trajectories=True)
    repeats, pair, lags, total, _, in_rows, paths, sums, gained, covariance = findings
    by_time = (z - z.mean(axis=0)).swapaxes(0, 1)
    assert repeats.score < 1e-9
    pairs = list(itertools.combinations(range(SIZE), 2))
    correlations = [
        (abs(np.corrcoef(x.T)[i, j]), t, i, j) for t, x in enumerate(by_time) for i, j in pairs
    ]
    _, time, i, j = max(correlations)
    check(pair, "coordinates", pearson_score(z[:, time, i], z[:, time, j]), len(correlations))
    scores = [
        product_score(np.sum(x[:, lag:] * x[:, :-lag]), (PATHS - 1) * (SIZE - lag))
        for x in by_time
        for lag in range(1, SIZE)
    ]
    check(lags, "coordinates", scores)
    check(
        total, "coordinates", [box_std_score(x.sum(1, keepdims=True) / SIZE**0.5) for x in by_time]
    )
    check(paths, "paths", path_lag_scores(z))
    check(sums, "paths", path_lag_scores(z.sum(axis=2, keepdims=True) / SIZE**0.5))

    boxes = [np.s_[i, :] for i in range(3)] + [np.s_[:, j] for j in range(5)]
    boxes += [np.s_[i, j : j + 4] for i in (slice(None), 0, 1, 2) for j in (0, 1)]
    with_next = [np.append(np.corrcoef(x.T).diagonal(1), 0).reshape(SHAPE)[:, :5] for x in by_time]
    exponents = [
        r[box].mean() ** 2 * r[box].size * (PATHS - 1) / 2 for r in with_next for box in boxes
    ]
    check(in_rows, "coordinates", stats.norm.isf(np.exp(-np.array(exponents))))

    # The signal falls to 0.6 of itself, which leaves 0.8 for new noise.
    new = by_time[0], (by_time[1] - 0.6 * by_time[0]) / 0.8
    check(gained, "times", [box_std_score(x) for x in new])
    excess, freedom = abs(np.corrcoef(np.reshape(new, (2, -1)))[0, 1]) - STRETCH, SIZE * 59 - 1
    t = excess * np.sqrt(freedom / (1 - excess**2))
    check(covariance, "times", stats.norm.isf(stats.t.sf(t, freedom)))


def test_one_repeated_path_is_put_down_to_32_bit_seeds_as_often_as_they_allow(z):
    z[50] = z[3]
    repeats, *_ = dependence_tests.dependence_findings(read(z), ALLOWED, trajectories=False)
    assert "1 of 60 paths" in repeats.message
    # Chernoff's bound on one rare event is e times its chance.
    assert_allclose(stats.norm.sf(repeats.score), math.e * PATHS**2 / 2 * 2.0**-32, 0.02)


def test_coarse_samples_may_repeat_as_often_as_their_rounding_allows():
    law, z = Law(np.ones(1), (), np.full((1, 1), 5.0), np.ones(1), np.ones(1)), np.arange(60.0) % 50
    evidence = gather_evidence(law, 60, 1e-4, [z[:, None]])
    repeats, _ = dependence_tests.dependence_findings(
        evidence, Allowance(*np.full((2, 1), 0.2)), False
    )
    # A cell is two spacings of the mean wide, at the narrowest allowed Gaussian's peak. Noise that
    # was drawn in this precision adds two spacings more.
    chance = 2e-4 * 5 * stats.norm.pdf(0, scale=0.8) + 2e-4
    likelihoods = stats.binom.pmf(10, 60, [30 * chance, 10 / 60])
    check(repeats, "repeats", stats.norm.isf(likelihoods[0] / likelihoods[1]))


def test_slopes_and_dependence_on_the_start(z, rng):
    offsets = rng.standard_normal((PATHS, SIZE)) * np.linspace(1, 3, SIZE)
    offsets -= offsets.mean(axis=0)
    z = z + 0.1 * offsets[:, None]
    starts = Starts.of((X0 + offsets).reshape(PATHS, *SHAPE))
    chunks = np.array_split(LAW.mean + FACTOR[:, None] * offsets[:, None] + z, 3)
    evidence = read(z, slopes=Slopes.of(chunks, starts, LAW))
    spread = offsets.std(axis=0)
    products = z * (offsets / spread)[:, None]
    stretch = np.sqrt(z.var(axis=0, ddof=1).mean(axis=1)) - 1

    def slope_scores(boxes):
        return [mean_score(products[:, t, b], stretch=stretch[t]) for t in range(2) for b in boxes]

    single, whole, part = marginal_tests.slope_findings(evidence, ALLOWED)
    check(single, "x0", slope_scores(SINGLES))
    check(part, "x0", slope_scores(PARTS))
    scores = [along(spread, products, stretch[t])[t] for t in range(2)]
    check(whole, "x0", scores)
    time = np.argmax(scores)
    fitted = FACTOR[time] + np.sum(z[:, time] * offsets) / np.sum(offsets**2)
    assert f"is {fitted:.4g} at" in whole.message and "row i" not in whole.message

    limit = 0.01 / np.sqrt(np.mean(spread**2))
    assert_allclose(evidence.slopes.factor_error(0.01), limit)
    assert_allclose(evidence.slopes.factor_error(0.9)[time], fitted - FACTOR[time])

    other, by_norm, _, mean, std = dependence_tests.start_findings(evidence, ALLOWED)
    columns = z.reshape(PATHS, -1).T
    check(other, "x0", [mean_score(x * start) for x in columns for start in (offsets / spread).T])

    def groups(values):
        edges = np.quantile(values, [0.002, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998])
        chosen = [np.digitize(values, edges, right=True) == group for group in range(10)]
        return [z[:, t][mask].reshape(-1, 1) for t in range(2) for mask in chosen if mask.any()]

    norms = np.linalg.norm(X0 + offsets, axis=1)
    check(by_norm, "x0", [mean_score(x) for x in groups(norms)], 20)
    by_value, slack = groups(offsets / spread), STRETCH + SHIFT**2 / 2
    check(mean, "x0", [mean_score(x) for x in by_value])
    check(std, "x0", [std_score(x.var() * x.size, x.size - 1, slack) for x in by_value])


def test_a_longer_run_gives_the_moments_and_the_paths_read_give_the_rest(z):
    law = Law(LAW.times, SHAPE, LAW.mean, np.array([0.0, 2.0]), FACTOR)
    samples = (law.mean + law.std[:, None] * z).reshape(PATHS, 2, *SHAPE)
    evidence = gather_evidence(law, 10, 1e-16, [samples[:10]], Moments.of(samples))
    assert (evidence.moments.count, evidence.paths_read) == (PATHS, 10)
    assert_allclose(evidence.moments.mean, z[:, 1:].mean(axis=0))
    assert_allclose(evidence.moments.variance, z[:, 1:].var(axis=0, ddof=1))
    assert_allclose(evidence.first_paths, z[:10, 1:], 1e-6)


def test_rounding_is_allowed_on_top_of_the_tolerance(z):
    evidence = gather_evidence(LAW, PATHS, 0.125, [LAW.mean + z])
    rounding = 0.125 * 2 * FACTOR
    allowed = evidence.allowance(Standard(0.05, 0.1))
    assert_allclose(allowed, [0.05 + rounding, 0.05 + rounding**2 / 8])
    own = evidence.allowance(Standard(0.05, 0.1, against_scheme=True, own_simulation=True))
    assert_allclose(own, [[1e-6, 1e-6], 1e-6 + rounding**2 / 8])
    assert_allclose(evidence.blur, rounding + 6 * 0.125)
    spread_out = gather_evidence(dataclasses.replace(LAW, reach=4), PATHS, 0.125, [LAW.mean + z])
    assert_allclose(spread_out.rounding, 3 * rounding)


def test_the_first_paths_are_as_many_as_the_manual_says():
    assert_array_equal([head_paths(2**n) for n in (3, 18, 21, 25)], [2**19, 64, 32, 8])


def test_each_box_is_averaged_where_its_name_says(rng):
    x = rng.standard_normal((3, 9, 21))
    for tiling in parts(x.shape):
        for box, average in enumerate(tiling.averages(x.ravel())):
            assert average == pytest.approx(eval(tiling.name(box).split(" (")[0], {"x": x}).mean())


def test_a_nan_score_fails():
    assert worst_of("mean", np.array([9.0, np.nan]), str) == ("mean", np.inf, 2, "1")
    assert Finding("mean", np.nan, 1, "").fails(0.01)
