"""Histograms of standardised samples, and the shares that a Gaussian gives their tails."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from .findings import Allowance

EDGES_PER_STD = 8
EDGES = np.arange(-5 * EDGES_PER_STD, 5 * EDGES_PER_STD + 1) / EDGES_PER_STD
# Every coordinate has a histogram of its own, so it gets few edges. These tell a Gaussian from
# noise that is ±1 or uniform, or clipped at 2σ or 3σ.
COARSE_EDGES = np.array([-3.25, -2.25, -1.75, -1, -0.5, 0, 0.5, 1, 1.75, 2.25, 3.25])
_COARSE_BIN = np.searchsorted(COARSE_EDGES, np.append(EDGES, np.inf))


def add_to_histograms(
    z: Float[np.ndarray, "paths times size"],
    pooled: Int[np.ndarray, "times bins"],
    by_coordinate: Int[np.ndarray, "times coarse_bins size"],
) -> None:
    """Count `z` into both, in place."""
    (times, bins), size = pooled.shape, z.shape[2]
    time = np.arange(times)[:, None]
    cells = np.clip(z * EDGES_PER_STD + bins / 2, 0, bins - 1).astype(np.intp)
    coarse_cells = (_COARSE_BIN * size).take(cells)
    coarse_cells += time * by_coordinate[0].size + np.arange(size)
    np.add.at(by_coordinate.reshape(-1), coarse_cells.ravel(), by_coordinate.dtype.type(1))
    cells += time * bins
    pooled += np.bincount(cells.ravel(), minlength=pooled.size).reshape(times, bins)


def range_counts(histogram: Int[np.ndarray, "times bins ..."]) -> Int[np.ndarray, "times k ..."]:
    """How many samples lie below each edge, and then within ± each positive edge."""
    below = histogram.cumsum(axis=1, dtype=histogram.dtype)[:, :-1]
    zero = below.shape[1] // 2
    return np.concatenate([below, below[:, zero + 1 :] - below[:, zero - 1 :: -1]], axis=1)


def allowed_shares(
    edges: Float[np.ndarray, " edges"], allowed: Allowance, blur: Float[np.ndarray, "times 1"]
) -> Float[np.ndarray, "2 times k"]:
    """The least and the most that any allowed Gaussian puts in each range of `range_counts`.

    Rounding can carry a sample `blur` across an edge.
    """
    radii, shift = edges[edges > 0], allowed.mean
    least_std, most_std = np.maximum(1 - allowed.std, 1e-9), 1 + allowed.std
    lows, highs = (
        [ndtr((edges + side * (shift + blur)) / std) for std in (least_std, most_std)]
        for side in (-1, 1)
    )
    least_inside = ndtr((radii - blur - shift) / most_std) - ndtr((blur - radii - shift) / most_std)
    least_inside = np.where(radii - blur > shift, least_inside, 0)
    most_inside = 2 * ndtr((radii + blur) / least_std) - 1
    low = np.concatenate([np.minimum(*lows), least_inside], axis=1)
    high = np.concatenate([np.maximum(*highs), most_inside], axis=1)
    return np.stack([low, high])


def describe_share(edges: Float[np.ndarray, " edges"], share: float, k: int, place: str) -> str:
    """A wrong `share` in the kth range of `range_counts`, told as that of a tail."""
    if k < len(edges):
        edge = edges[k]
        tail, expected = f"{'below' if edge < 0 else 'above'} {edge:+g}σ", ndtr(-abs(edge))
        share = share if edge < 0 else 1 - share
    else:
        radius = edges[edges > 0][k - len(edges)]
        tail, expected, share = f"beyond ±{radius:g}σ", 2 * ndtr(-radius), 1 - share
    return (
        f"the noise is not Gaussian {place}: a share of {share:.3g} lies {tail}, "
        f"where {expected:.3g} should"
    )
