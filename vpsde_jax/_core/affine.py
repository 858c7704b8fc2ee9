"""The affine Gaussian map, of which every law in this package is made.

A process is the map from one time to another, and a solver is the map of each step. Write a map as
(f, s, v), for x ↦ f·x + s + N(0, v). There are two operations:

- `then` composes: (f₁, s₁, v₁) and then (f₂, s₂, v₂) is (f₂f₁, f₂s₁ + s₂, f₂²v₁ + v₂).
- `reversed` is Bayes' rule. If x is N(m, p), the output y has the variance T = f²p + v, and x given
  y is the map (fp/T, (vm - fps)/T, pv/T).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .meshes import varying_like
from .numerics import safe_sqrt

# Fewer maps than this are quickest to compose by doubling alone. More go in runs of this length.
_MANY_MAPS, _RUN_LENGTH = 4096, 16


class AffineMap(NamedTuple):
    """x ↦ factor·x + shift + N(0, variance), elementwise."""

    factor: Float[Array, "*n"]
    growth: Float[Array, "*n"]  # factor - 1, which holds more digits while the factor is near 1.
    shift: Float[Array, "*n"]
    variance: Float[Array, "*n"]

    @classmethod
    def of_decay(cls, decay: Array, variance: Array) -> "AffineMap":
        """The map whose factor is e^-decay."""
        return cls(jnp.exp(-decay), jnp.expm1(-decay), jnp.zeros_like(decay), variance)

    @classmethod
    def of_growth(cls, growth: Array, shift: Any = 0, variance: Any = 0) -> "AffineMap":
        """The map whose factor is 1 + growth."""
        zero = jnp.zeros_like(growth)
        return cls(1 + growth, growth, zero + shift, zero + variance)

    @property
    def std(self) -> Float[Array, "*n"]:
        return safe_sqrt(self.variance)

    def mean(self, x: Array) -> Array:
        """The mean of the image of x."""
        return self.factor * x + self.shift

    def each(self, function: Any) -> "AffineMap":
        """`function` of each field, to index or reshape several maps at once."""
        return jax.tree.map(function, self)

    def then(self, later: "AffineMap") -> "AffineMap":
        """This map, followed by `later`."""
        growth = later.growth + later.factor * self.growth
        # Near 1 the growth has more digits, and near 0 the product has.
        factor = jnp.where(jnp.abs(growth) < 0.5, 1 + growth, later.factor * self.factor)
        variance = later.variance + later.factor**2 * self.variance
        return AffineMap(factor, growth, later.mean(self.shift), variance)

    def reversed(self, mean: Array, variance: Array) -> "AffineMap":
        """The map from the output back to an input whose law was N(mean, variance)."""
        total = self.factor**2 * variance + self.variance
        # With no noise at all the output is the input, and with infinite noise it tells nothing.
        noiseless, swamped = total == 0, jnp.isinf(self.variance)
        added = jnp.where(swamped, 1, self.variance)
        total = jnp.where(noiseless | swamped, 1, total)
        factor = jnp.where(noiseless, 1, jnp.where(swamped, 0, self.factor * variance / total))
        shift = added / total * mean - factor * self.shift
        return AffineMap(factor, factor - 1, shift, variance * added / total)

    def accumulated(self) -> "AffineMap":
        """For maps along one axis, the composition of the first 1, the first 2, and so on.

        A sequential float32 loop drifts by 1e-3 in 100,000 steps, and `associative_scan` is slow
        to compile. So this steps through short runs side by side, then joins them by doubling.
        """
        length = len(self.growth)
        # Runs save work but add launches, which pays only for many maps on a CPU.
        short = _RUN_LENGTH if jax.default_backend() == "cpu" and length > _MANY_MAPS else 1
        runs = self.each(lambda x: jnp.pad(x, (0, -length % short)).reshape(-1, short).T)
        count = runs.growth.shape[1]
        identity = AffineMap.of_growth(jnp.zeros(count, self.growth.dtype))
        identity = identity.each(lambda x: varying_like(x, self))

        def extend(run: AffineMap, step: AffineMap) -> tuple[AffineMap, AffineMap]:
            return (run.then(step),) * 2

        def shifted(maps: AffineMap, places: Array | int) -> AffineMap:
            """The maps moved later by `places`, behind maps that do nothing."""
            padded = jax.tree.map(jnp.append, identity, maps)
            return padded.each(lambda x: lax.dynamic_slice_in_dim(x, count - places, count))

        def double(level: Array, maps: AffineMap) -> AffineMap:
            return shifted(maps, 1 << level).then(maps)

        totals, partial = lax.scan(extend, identity, runs)
        joined = lax.fori_loop(0, (count - 1).bit_length(), double, totals)
        return shifted(joined, 1).then(partial).each(lambda x: x.T.ravel()[:length])
