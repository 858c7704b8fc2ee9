"""First-order linear recurrences, solved in parallel and to a few roundings."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def solve_recurrence(
    growth: Float[Array, "*batch n"], source: Float[Array, "*batch n"]
) -> Float[Array, "*batch n"]:
    """Every y[k] = (1 + growth[k])·y[k - 1] + source[k], from y = 0.

    Each pass doubles the run of steps that an entry sums up, so rounding errors grow as log n. A
    sequential float32 loop drifts by 1e-3 in 100,000 steps, and `associative_scan` is slow to
    compile.
    """
    length = growth.shape[-1]

    def double(level: Array, runs: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        growth, factor, total = runs

        def earlier(values: Array, identity: float) -> Array:
            padded = jnp.concatenate([jnp.full_like(values, identity), values], axis=-1)
            return lax.dynamic_slice_in_dim(padded, length - (1 << level), length, axis=-1)

        total = total + factor * earlier(total, 0)
        growth = growth + factor * earlier(growth, 0)
        # The growth holds more digits while the factor is near 1, and the product does after.
        return growth, jnp.where(jnp.abs(growth) < 0.5, 1 + growth, factor * earlier(factor, 1)), total

    return lax.fori_loop(0, (length - 1).bit_length(), double, (growth, 1 + growth, source))[2]
