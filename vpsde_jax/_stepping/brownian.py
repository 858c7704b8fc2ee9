"""Brownian motion on a fixed grid, at the cost of one normal per step."""

import math
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray, UInt32

from .._core.compiling import numpy_promotion
from .._core.inputs import Numbers, as_finite, as_key, float_dtype, is_traced
from .._core.numerics import epsilon, safe_sqrt
from .._noise.source import BLOCK, NoiseSource, Stream, from_lanes, standard_normal, to_lanes


def scaled_increment(
    dt: Float[Array, ""], normals: list[Float[Array, "..."]]
) -> diffrax.AbstractBrownianIncrement:
    """W ~ N(0, dt) from one standard normal, and also H ~ N(0, dt/12) from two."""
    root = safe_sqrt(jnp.maximum(dt, 0))
    if len(normals) == 1:
        return diffrax.BrownianIncrement(dt, root * normals[0])
    return diffrax.SpaceTimeLevyArea(dt, root * normals[0], root / math.sqrt(12) * normals[1])


def draw_block(
    key_words: UInt32[Array, " words"], size: int, dtype: Any, stream: int, block: Int[Array, ""]
) -> list[Complex[Array, "rows width"]]:
    """Four consecutive draws for each coordinate, as `NoiseSource.pairs` stores them."""

    @jax.custom_batching.custom_vmap
    @numpy_promotion()
    def draw(keys: UInt32[Array, "*keys words"], block: Int[Array, ""]) -> list[Array]:
        source = NoiseSource.of(jnp.unstack(keys, axis=-1), size)
        pairs = [pair[0] for pair in source.pairs(stream, block[None], dtype)]
        if keys.ndim == 1:
            return pairs
        # Under a vmap, the lanes of all the keys are drawn in one layout, and then dealt out.
        stored = jax.lax.optimization_barrier(pairs)
        flat = (from_lanes(pair, keys[..., 0].size * size) for pair in stored)
        return [to_lanes(pair.reshape(*keys.shape[:-1], size)) for pair in flat]

    draw.def_vmap(lambda _, __, keys, block: (draw(keys, block), [True, True]))
    return draw(key_words, block)


def normal_from_block(pairs: list[Array], number: Int[Array, ""], x: Array) -> Float[Array, "..."]:
    """One of those draws, in the shape of `x`."""
    pair = jnp.where(number % BLOCK < 2, pairs[0], pairs[1])
    return from_lanes(jnp.where(number % 2 == 0, pair.real, pair.imag), x.size).reshape(x.shape)


class GridBrownianPath(diffrax.AbstractBrownianPath):
    """Brownian increments on a fixed grid, at the cost of one normal per step and coordinate.

    The solver must step on that grid, by `diffrax.StepTo(ts)` or by a matching `dt0`. Any other
    interval is an error.

    Args:
        ts: Two or more sorted times, of shape `(nodes,)`. Their type sets the precision.
        shape: The shape of one increment.
        key: One JAX key. Two grids with one key are not the same Brownian motion.
        levy_area: `diffrax.BrownianIncrement`, or `diffrax.SpaceTimeLevyArea` for ShARK, SEA and
            SRA1.

    Attributes:
        key_words: The key's data, as `jax.random.key_data` gives it.
    """

    ts: Float[Array, " nodes"]
    shape: tuple[int, ...] = eqx.field(static=True)
    # Not the key, which every step uses and `debug_key_reuse` would count as used up.
    key_words: UInt32[Array, " words"]
    levy_area: Any = eqx.field(static=True)

    def __init__(
        self,
        ts: Numbers,
        shape: tuple[int, ...],
        key: PRNGKeyArray,
        levy_area: Any = diffrax.BrownianIncrement,
    ):
        times = as_finite(ts, "ts", float_dtype(ts))
        unsorted = not is_traced(times) and times.ndim and (np.diff(np.asarray(times)) < 0).any()
        if times.ndim != 1 or times.size < 2 or unsorted:
            raise ValueError("ts must list two or more times in increasing order.")
        if levy_area not in (diffrax.BrownianIncrement, diffrax.SpaceTimeLevyArea):
            raise ValueError(
                f"levy_area must be diffrax.BrownianIncrement or diffrax.SpaceTimeLevyArea, not "
                f"{levy_area}. For others, use diffrax.VirtualBrownianTree."
            )
        self.ts = jnp.asarray(times)
        self.shape = tuple(shape)
        self.key_words = jax.random.key_data(as_key(key))
        self.levy_area = levy_area

    @property
    def t0(self) -> Float[Array, ""]:  # type: ignore[override]
        """The first time of the grid."""
        return self.ts[0]

    @property
    def t1(self) -> Float[Array, ""]:  # type: ignore[override]
        """The last time of the grid."""
        return self.ts[-1]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        """The increment over the step from `t0` to `t1`.

        Args:
            t0: A time of the grid.
            t1: The next one. It must be given.
            left: Ignored, since the path is continuous.
            use_levy: Whether to return a `levy_area`, in place of a bare array.

        Returns:
            W(t1) - W(t0), of the path's `shape`. With `use_levy`, it is the `W` of the result.
        """
        if t1 is None:
            raise ValueError("GridBrownianPath has increments only. Pass both ends of a step.")
        t0, t1 = jnp.asarray(t0, self.ts.dtype), jnp.asarray(t1, self.ts.dtype)
        # The step is found by its middle, which rounding of its ends cannot move to a neighbour.
        middle = (t0 + t1) / 2
        end = jnp.searchsorted(
            self.ts, jnp.where(middle < t1, middle, t0), side="right", method="scan_unrolled"
        ).clip(1, len(self.ts) - 1)
        miss = jnp.maximum(jnp.abs(self.ts[end - 1] - t0), jnp.abs(self.ts[end] - t1))
        rounding = 8 * epsilon(self.ts) * jnp.maximum(jnp.abs(self.t0), jnp.abs(self.t1))
        rounding = jnp.minimum(rounding, (self.ts[end] - self.ts[end - 1]) / 4)
        end = eqx.error_if(
            end,
            (t1 > t0) & (miss > rounding) | (t1 < t0 - rounding),
            "GridBrownianPath was asked for an interval that is not one step of its grid. Solve "
            "with stepsize_controller=diffrax.StepTo(ts), or use diffrax.VirtualBrownianTree.",
        )
        streams = [Stream.INCREMENT]
        if use_levy and self.levy_area is diffrax.SpaceTimeLevyArea:
            streams.append(Stream.LEVY_AREA)
        draw = partial(standard_normal, self.key_words, self.shape, self.ts.dtype, number=end)
        increment = scaled_increment(t1 - t0, list(map(draw, streams)))
        return increment if use_levy else increment.W
