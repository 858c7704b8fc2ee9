"""Moments of samples, against NumPy's."""

import numpy as np
from numpy.testing import assert_allclose

import vpsde_jax as vp


def test_batches_merge_into_the_whole(rng):
    samples = 1e6 + rng.standard_normal((50, 3))
    merged = vp.Moments.empty()
    for batch in np.split(samples, [1, 10]):
        merged = merged.merge(vp.Moments.of(batch))
    assert merged.count == 50
    assert_allclose(merged.mean, samples.mean(axis=0), 1e-14)
    assert_allclose(merged.variance, samples.var(axis=0, ddof=1), 1e-8)


def test_one_sample_has_no_variance():
    assert np.isnan(vp.Moments.of(np.ones((1, 2))).variance).all()
