"""A DDPM table as a schedule.

DDPM's step k multiplies ᾱ by 1 - β_k, so it raises γ by the decay -½ log(1 - β_k). Spreading that
evenly from t = k/N to (k + 1)/N makes γ piecewise linear and β piecewise constant. The SDE then has
exactly the table's marginals at the table's times.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.formatting import format_call
from .._core.inputs import Numbers, as_finite, first_index, is_traced
from .._core.numerics import differentiated_as, epsilon
from .base import VariancePreserving

MAX_ENTRIES = 1_000_000  # In float32, the times of such a table are still 8 roundings apart.


class Discrete(VariancePreserving):
    """A DDPM table of N betas. Index k, from 0, is t = (k + 1)/N, and γ is linear in between.

    Args:
        betas: Each β_k in [0, 1], from the data's end, of shape `(N,)`. N may be up to 10⁶.

    Attributes:
        decays: Each entry's rise in γ, which is -½ log(1 - β_k), of shape `(N,)`. It is the
            pytree's one leaf.
    """

    # Each entry's rise in γ. In float32 this keeps the digits that a β near 1 would lose.
    decays: Float[Array, " entries"]
    t_max = 1.0

    def __init__(self, betas: Numbers):
        table = _as_table(betas, "betas")
        self.decays = _decays(table, 1 - table)

    @classmethod
    def from_alphas_cumprod(cls, alphas_cumprod: Numbers) -> "Discrete":
        """The table whose products ∏(1 - β) are `alphas_cumprod`.

        Args:
            alphas_cumprod: Each ᾱ_k in [0, 1], never rising, of shape `(N,)`.

        Returns:
            The table. It keeps an ᾱ so small that its β would round to 1.
        """
        table = _as_table(alphas_cumprod, "alphas_cumprod")
        xp = _library(table)
        before = xp.concatenate([xp.ones_like(table[:1]), table[:-1]])
        if not is_traced(table) and (table > before).any():
            (k,) = first_index(table > before)
            raise ValueError(
                f"alphas_cumprod rises from {before[k]:.9g} to {table[k]:.9g} at index {k}, which "
                "would be a negative β. Order it from the least noise to the most."
            )
        scale = xp.where(before > 0, before, 1)
        return with_decays(_decays(xp.where(before > 0, before - table, 1) / scale, table / scale))

    @property
    def betas(self) -> Float[Any, " entries"]:
        """Each β_k, of shape `(N,)`."""
        return -_library(self.decays).expm1(-2 * self.decays)

    @property
    def alphas_cumprod(self) -> Float[Any, " entries"]:
        """Each ᾱ_k = ∏(1 - β_j) over j ≤ k, of shape `(N,)`."""
        return _library(self.decays).exp(-2 * self.decays.cumsum(axis=-1))

    @property
    def times(self) -> Float[np.ndarray, " entries"]:
        """Each t_k = (k + 1)/N, of shape `(N,)`."""
        return np.arange(1, self.entries + 1) / self.entries

    @property
    def knots(self) -> Float[np.ndarray, " knots"]:
        return self.times[:-1]

    @property
    def entries(self) -> int:
        return self.decays.shape[-1]

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.decays.shape[:-1]

    def _admissible(self) -> Bool[Any, ""]:
        return jnp.all(self.decays >= 0)

    def _beta(self, t: Array) -> Array:
        return 2 * self.decays.size * self.decays[self._entry(jnp.ceil(self._position(t)) - 1)]

    def _gamma(self, t: Array) -> Array:
        return self._gamma_between(jnp.zeros_like(t), t)

    def _gamma_between(self, s: Array, t: Array) -> Array:
        # This is the rest of s's entry, the whole entries between, and the start of t's entry.
        start, end = self._position(s), self._position(t)
        last = self._entry(jnp.ceil(end) - 1)
        first = jnp.minimum(self._entry(jnp.floor(start)), last)
        # A β of 1 makes its entry's decay infinite. Counting those apart avoids ∞ - ∞ and 0·∞.
        infinite = jnp.isinf(self.decays)
        decays = jnp.where(infinite, 0, self.decays)
        totals, infinities = jnp.cumsum(decays), jnp.cumsum(infinite)
        # What the running total rounds away, which is most of a few entries in a long table.
        lost = jnp.cumsum(decays - jnp.diff(totals, prepend=0))

        head = ((first + 1).astype(t.dtype) - start) * decays[first]
        tail = (end - last.astype(t.dtype)) * decays[last]
        across = head + (totals[last - 1] - totals[first]) + (lost[last - 1] - lost[first]) + tail
        whole_entry = end - start == 1
        within = jnp.where(whole_entry, end - start, (t - s) * decays.size) * decays[last]
        erased = (end > start) & (infinite[first] | (infinities[last] > infinities[first]))
        return jnp.where(erased, jnp.inf, jnp.where(first == last, within, across))

    def _position(self, t: Array) -> Array:
        """t·N. A time within rounding of a knot counts as that knot."""
        position = t * self.decays.size
        knot = jnp.round(position)
        on_knot = jnp.abs(position - knot) <= 2 * epsilon(t) * position
        return differentiated_as(position, jnp.where(on_knot, knot, position))

    def _entry(self, position: Array) -> Int[Array, "..."]:
        return jnp.clip(position.astype(jnp.int32), 0, self.decays.size - 1)

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.decays) or self.decays.ndim != 1:
            return format_call("Discrete", decays=self.decays)
        # On the host, since a table that a traced function closes over would give traced betas.
        first, last = jax.tree.map(np.asarray, self).betas[[0, -1]]
        return f"Discrete({self.decays.size} betas, {first:.6g} to {last:.6g})"


def with_decays(decays: Float[Any, " entries"]) -> Discrete:
    """A table from each entry's rise in γ. Going through betas would round those near 1 to 1."""
    return eqx.tree_at(lambda table: table.decays, Discrete(np.zeros(len(decays))), decays)


def _decays(lost: Float[Any, " entries"], kept: Float[Any, " entries"]) -> Float[Any, " entries"]:
    """-½ log(kept), from whichever of kept and lost = 1 - kept has the digits."""
    xp, slight = _library(lost), lost < 0.5
    logs = xp.where(
        slight, xp.log1p(-xp.where(slight, lost, 0)), xp.log(xp.where(kept == 0, 1, kept))
    )
    return xp.where(kept == 0, np.inf, -logs / 2)


def _library(array: Any) -> Any:
    """NumPy for a concrete table, so that it stays in float64 whatever JAX's precision."""
    return np if isinstance(array, np.ndarray) else jnp


def _as_table(values: Numbers, name: str) -> Float[Any, " entries"]:
    table = as_finite(values, name, np.float64)
    if table.ndim != 1 or not 1 <= table.size <= MAX_ENTRIES:
        raise ValueError(
            f"{name} must be a non-empty list of at most {MAX_ENTRIES:,} numbers, but has shape "
            f"{table.shape}."
        )
    if is_traced(table):
        return table
    table = np.asarray(table)
    if (outside := (table < 0) | (table > 1)).any():
        (k,) = first_index(outside)
        fault = "negative" if table[k] < 0 else "above 1"
        raise ValueError(f"{name} is {fault} at index {k}: {table[k]:g}. It must lie in [0, 1].")
    return table
