"""The data in NumPy: its ideal prediction, its exact flow, and the errors in a sample's moments.

Noised to (α, σ), mode k is N(α·mean_k, α²·covariance_k + σ²). Everything here follows from each
mode's posterior probability at a point, and from the point whitened by that mode. `Mixture` has the
same formulas in JAX, but a JAX call for each step of a sampler would be far slower.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._laws.mixture import Mixture
from ..reverse._reference import follow_in_scipy

Values = Float[Any, "..."]
Points = Float[np.ndarray, "n d"]

FLOW_ERROR = 1e-8  # The tolerance of the exact flow, which is below float32's rounding.


def default_data() -> Mixture:
    """Two modes that clipping to [-1, 1] hardly touches, and that no swap of axes preserves."""
    means = [[-0.3, 0.25, -0.1, -0.2], [0.25, -0.2, 0.3, 0.1]]
    return Mixture([0.4, 0.6], means, [0.19**2 * np.eye(4), 0.21**2 * np.eye(4)])


def as_data(mixture: Mixture | None) -> Mixture:
    if mixture is None:
        return default_data()
    if not isinstance(mixture, Mixture):
        raise ValueError(f"mixture must be a Mixture, not {type(mixture).__name__}.")
    # Its leaves may have been changed, and the host reads them as they are.
    data = Mixture(*mixture.components)
    if not np.all(data.covariances) and data.components.is_diagonal:
        raise ValueError(
            "A sampler's errors are measured in the std of a mode, so no variance can be 0. Give "
            "the points a small one."
        )
    return data


def distances(errors: Points) -> Float[np.ndarray, " n"]:
    """Each point's root mean square error."""
    return np.sqrt(np.mean(errors**2, axis=1))


class MomentTerms(NamedTuple):
    """Terms whose averages are 0 under the exact law, with each point shared among the modes."""

    weights: Float[np.ndarray, "k n"]
    means: Float[np.ndarray, "d n"]
    variances: Float[np.ndarray, "d n"]  # Squares about a mode's mean, relative to its own.
    diagonal: Float[np.ndarray, " n"]  # The same along (1, …, 1), where correlations show.


class HostMixture:
    """Each component in its own principal axes, where noise only adds to the variances."""

    def __init__(self, mixture: Mixture):
        weights, means, covariances = (np.asarray(part, float) for part in mixture.components)
        self.modes = np.flatnonzero(weights > 0)  # Their numbers in `mixture`.
        self.weights, self.means = weights[self.modes], means[self.modes]
        self.size, self.axes = means.shape[1], None
        if mixture.components.is_diagonal:
            columns = covariances.reshape(len(weights) if covariances.ndim else 1, -1)
            covariances = diagonals = np.broadcast_to(columns, means.shape)
        else:
            diagonals = np.diagonal(covariances, 0, 1, 2)
        covariances, self.variances = covariances[self.modes], diagonals[self.modes]
        # Those of the whole mixture, in each coordinate.
        self.mean = self.weights @ self.means
        self.variance = self.weights @ (self.variances + (self.means - self.mean) ** 2)
        if np.count_nonzero(covariances) > self.variances.size:
            self.variances, self.axes = np.linalg.eigh(covariances)

    def sample(self, random: np.random.Generator, count: int) -> Points:
        modes = random.choice(len(self.weights), count, p=self.weights)
        deviations = np.sqrt(self.variances[modes]) * random.normal(size=(count, self.size))
        for k in range(len(self.weights)):
            deviations[modes == k] = self._out_of_axes(k, deviations[modes == k].T).T
        return self.means[modes] + deviations

    def typical_std(self, alpha: float = 1.0, sigma: float = 0.0) -> float:
        """That of one coordinate of one mode, once noised. Errors are in this unit."""
        return float(np.sqrt(alpha**2 * self.weights @ self.variances.mean(axis=1) + sigma**2))

    def predict(
        self, x: Points, alpha: Values, sigma: Values, on_x0: Values, on_score: Values
    ) -> Points:
        """on_x0·E[x₀ | x] + on_score·score, with one of each factor or one for each point."""
        shares, whitened, stds = self.modes_of(x, alpha, sigma)
        total = np.zeros(x.shape[::-1])
        # Most of a verdict's time is spent here, so the arrays are changed in place.
        for k, (share, z, std) in enumerate(zip(shares, whitened, stds, strict=True)):
            z *= (on_x0 * alpha * self.variances[k, :, None] - on_score) / std
            part = self._out_of_axes(k, z)
            part += on_x0 * self.means[k, :, None]
            part *= share
            total += part
        return total.T

    def modes_of(
        self, x: Points, alpha: Values, sigma: Values
    ) -> tuple[Float[np.ndarray, "k n"], list[Float[np.ndarray, "d n"]], list[Values]]:
        """Each mode's probability at each point, the points whitened by it, and its stds."""
        # NumPy is slow along a short last axis.
        columns = np.ascontiguousarray(x.T, float)
        whitened, stds = [], []
        for k, (mean, variance) in enumerate(zip(self.means, self.variances, strict=True)):
            stds.append(np.sqrt(alpha**2 * variance[:, None] + sigma**2))
            z = columns - alpha * mean[:, None]
            z = z if self.axes is None else self.axes[k].T @ z
            z *= 1 / stds[k]
            whitened.append(z)
        if len(stds) == 1:
            return np.ones((1, 1)), whitened, stds
        logs = np.stack(
            [
                np.log(weight) - np.log(std).sum(axis=0) - np.einsum("dn,dn->n", z, z) / 2
                for weight, z, std in zip(self.weights, whitened, stds, strict=True)
            ]
        )
        shares = np.exp(logs - logs.max(axis=0))
        return shares / shares.sum(axis=0), whitened, stds

    def moment_terms(self, x: Points, alpha: float, sigma: float) -> MomentTerms:
        shares, whitened, _stds = self.modes_of(x, alpha, sigma)
        shares, z = np.broadcast_to(shares, (len(whitened), len(x))), np.stack(whitened)
        return MomentTerms(
            weights=shares - self.weights[:, None],
            means=np.einsum("kn,kdn->dn", shares, z),
            variances=np.einsum("kn,kdn->dn", shares, z**2 - 1),
            diagonal=np.sum(shares * (z.sum(axis=1) ** 2 / self.size - 1), axis=0),
        )

    def exact_flow(self, x: Points, alphas: Values, sigmas: Values) -> Points:
        """`reverse.exact_flow` from the first (α, σ) to the second, with nothing to compile."""

        def velocity(angle: float, z: Points) -> Points:
            alpha, sigma = np.cos(angle), np.sin(angle)
            return self.predict(z, alpha, sigma, -sigma, -sigma * alpha)

        radii, angles = np.hypot(sigmas, alphas), np.arctan2(sigmas, alphas)
        return radii[1] * follow_in_scipy(velocity, x / radii[0], angles, FLOW_ERROR)

    def _out_of_axes(self, k: int, z: Float[np.ndarray, "d n"]) -> Float[np.ndarray, "d n"]:
        return z if self.axes is None else self.axes[k] @ z
