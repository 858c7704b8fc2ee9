"""A step table cut into turns of the kernel's loop.

How many there are depends on the table's shape alone. On a GPU, a loop whose length depended on the
save times would wait for the host at each turn.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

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

    @classmethod
    def of(cls, table: StepTable, width: int, count: int) -> "Turns":
        """`count` turns. Those beyond the last save do nothing."""
        times = len(table.saves)
        turns = jnp.arange(count, dtype=jnp.int32)
        repeats = jnp.arange(times, dtype=jnp.int32) if width > 1 else jnp.zeros(times, jnp.int32)
        places = jnp.minimum(jnp.searchsorted(table.saves // width + repeats, turns), times - 1)
        groups = turns - repeats[places]
        rows = groups[:, None] * width + jnp.arange(width, dtype=jnp.int32)
        inside = (rows >= table.firsts[places, None]) & (rows <= table.saves[places, None])
        coefficients = jnp.concatenate([table.growth[None], table.noise]).T
        return cls(
            groups.astype(jnp.uint32),
            jnp.where(inside[..., None], coefficients[jnp.where(inside, rows, 0)], 0),
            places.astype(jnp.uint32),
            inside.any(axis=1),
        )
