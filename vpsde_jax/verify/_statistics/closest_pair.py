"""The two columns that are most correlated: among all pairs, or by hashing in linear time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt64

_SIGNATURE_WORDS = 4
_SIGNATURE_BITS = 64 * _SIGNATURE_WORDS
_CANDIDATES = 64  # Pairs from each sorting whose correlation is worked out.
_BLOCK = 2**14  # Columns projected at a time, to bound memory.


class Pair(NamedTuple):
    correlation: float
    first: int
    second: int


def unit_columns(centred: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
    """Columns of length 1, whose products are correlations."""
    lengths = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=np.float64))
    # With few rows a chance correlation comes closer to 1 than float32 can tell.
    dtype = np.float32 if len(centred) >= 32 else np.float64
    return centred / np.where(lengths > 0, lengths, 1).astype(dtype)


def closest_pair(units: Float[np.ndarray, "rows columns"]) -> Pair:
    """Try every pair, in time and memory that grow as the square of the columns."""
    correlations = units.T @ units.copy()
    np.fill_diagonal(correlations, 0)
    flat = max(
        correlations.argmax(), correlations.argmin(), key=lambda i: abs(correlations.flat[i])
    )
    first, second = sorted(divmod(int(flat), len(correlations)))
    return Pair(float(correlations[first, second]), first, second)


def hashed_pair(units: Float[np.ndarray, "rows columns"]) -> Pair:
    """Try only pairs whose signatures sort next to each other, as those of near copies do."""
    signatures, pairs = _signatures(units), []
    # A sort is decided by the leading bits, so reversing the bytes gives another try.
    for keys in (*signatures, *signatures.byteswap()):
        # A negated column has the opposite bits, and must sort to the same place.
        order = np.argsort(np.minimum(keys, ~keys))
        ordered = signatures.take(order, axis=1)
        differing = np.bitwise_count(ordered[:, 1:] ^ ordered[:, :-1]).sum(axis=0, dtype=np.int16)
        distances = np.minimum(differing, _SIGNATURE_BITS - differing)
        nearest = np.argsort(distances, kind="stable")[:_CANDIDATES]
        left, right = order[nearest], order[nearest + 1]
        correlations = np.einsum("ij,ij->j", units[:, left], units[:, right])
        best = np.abs(correlations).argmax()
        pairs.append(Pair(float(correlations[best]), *sorted([int(left[best]), int(right[best])])))
    return max(pairs, key=lambda pair: abs(pair.correlation))


def _signatures(units: Float[np.ndarray, "rows columns"]) -> UInt64[np.ndarray, "words columns"]:
    """Signs along random directions. Two columns at angle θ differ in a share θ/π of them."""
    rows, columns = units.shape
    directions = np.random.default_rng(0).standard_normal((rows, _SIGNATURE_BITS), np.float32)
    blocks = [
        np.packbits(units[:, start : start + _BLOCK].T @ directions > 0, axis=1)
        for start in range(0, columns, _BLOCK)
    ]
    return np.concatenate(blocks).view(np.uint64).T.copy()
