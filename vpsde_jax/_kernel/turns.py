"""A step table cut into turns of the kernel's loop.

How many there are depends on the table's shape alone. On a GPU, a loop whose length depended on the
save times would wait for the host at each turn.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._stepping.table import StepTable


class Turns(NamedTuple):
    """A turn runs one group of `width` rows, and writes the state to the place of a save.

    A group with a save in it takes a turn for each side, with the other side's rows zeroed. The
    last turn to write to a place is the one that ends at its save.
    """

    group: UInt32[Array, "*turns"]
    coefficients: Float[Array, "*turns width 1+streams"]  # The growth, then each stream's noise.
    place: UInt32[Array, "*turns"]
    used: Bool[Array, "*turns"]

    @property
    def streams(self) -> int:
        return self.coefficients.shape[-1] - 1

    @classmethod
    def of(cls, table: StepTable, width: int, count: int) -> "Turns":
        """`count` turns. Those beyond the last save do nothing."""
        turns = jnp.arange(count, dtype=jnp.int32)
        coefficients = jnp.concatenate([table.growth[None], table.noise]).T
        if width == 1:
            groups, places = turns, next_saves(table.saves, count)
            inside = turns[:, None] <= table.saves[-1]
            coefficients = jnp.pad(coefficients, ((0, count - len(coefficients)), (0, 0)))[:, None]
        else:
            ends = table.saves // width + jnp.arange(len(table.saves), dtype=jnp.int32)
            places = next_saves(ends, count)
            groups = turns - places
            rows = groups[:, None] * width + jnp.arange(width, dtype=jnp.int32)
            inside = (rows >= table.firsts[places, None]) & (rows <= table.saves[places, None])
            coefficients = coefficients.at[rows].get(mode="clip")
        return cls(
            groups.astype(jnp.uint32),
            jnp.where(inside[..., None], coefficients, 0),
            places.astype(jnp.uint32),
            inside.any(axis=1),
        )


def next_saves(saves: Int[Array, " times"], count: int) -> Int[Array, " count"]:
    """For each number below `count`, the place of the first save not before it, or of the last."""
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[saves[:-1] + 1].add(1, mode="drop"))
