"""Sample moments beside the closed form, for use under jit, vmap and grad."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._core.formatting import format_call
from .._core.inputs import Numbers, as_real, as_state, float_dtype
from .._laws.closed_form import Gaussian, marginals
from .._schedules.base import Schedule, as_save_times
from ._statistics.scores import wilson_hilferty


class Comparison(NamedTuple):
    """Sample moments beside the closed form. Each field has shape `(len(ts), *shape)`.

    If the samples follow the closed form, each z is close to a standard normal. Where σ = 0, z is 0
    if they match to rounding, and otherwise infinite.

    Attributes:
        mean: The mean over paths.
        variance: The unbiased variance over paths.
        exact_mean: The closed form's αx₀.
        exact_variance: The closed form's σ².
        mean_z: The error of the mean, in standard errors.
        variance_z: The error of the variance, as a normal score.
    """

    mean: Float[Array, "times *shape"]
    variance: Float[Array, "times *shape"]
    exact_mean: Float[Array, "times *shape"]
    exact_variance: Float[Array, "times *shape"]
    mean_z: Float[Array, "times *shape"]
    variance_z: Float[Array, "times *shape"]

    def __repr__(self) -> str:
        return format_call("Comparison", **self._asdict())


def compare(samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers) -> Comparison:
    """Compare samples with the marginals, under `jit`, `vmap` or `grad`. It gives no verdict.

    Args:
        samples: Two or more paths, of shape `(paths, len(ts), *shape)`.
        schedule: Any process.
        x0: The start, of that `shape`, or one for each path, of shape `(paths, *shape)`. The means
            are then over all paths, and the variances are of each path about its own mean.
        ts: The sorted times of the samples, of shape `(times,)`.

    Returns:
        The moments and their z-scores, each of shape `(len(ts), *shape)`.
    """
    dtype = float_dtype(samples)
    samples, x0 = as_real(samples, "samples", dtype), as_state(x0, dtype=dtype)
    ts = as_save_times(schedule, ts, dtype)
    own_starts = has_own_starts(samples.shape, len(ts), x0.shape)
    if len(samples) < 2:
        raise ValueError("A variance needs at least two paths.")
    return _compare(samples, marginals(schedule, x0 if own_starts else x0[None], ts))


def has_own_starts(shape: tuple[int, ...], times: int, state: tuple[int, ...]) -> bool:
    """Whether an x0 of shape `state` has a row for each path. Refuse samples that fit neither.

    `shape` is the samples', and `times` is the length of `ts`.
    """
    if state and shape == (state[0], times, *state[1:]):
        return True
    if shape[1:] == (times, *state) and shape[0]:
        return False
    # Each hint is more specific than those before it.
    hint = "There must be at least one path, and x0 must have the shape of one state."
    if len(shape) == 1 + len(state) > 1 and shape[2:] == state[1:]:
        hint = (
            f"If x0 has a row for each path, it needs {shape[0]:,} rows, and has {state[0]:,}; ts "
            f"needs {shape[1]} times, and has {times}."
        )
    if len(shape) == 2 + len(state) and shape[2:] == state and shape[1] != times:
        hint = f"They hold {shape[1]} times, and ts has {times}."
    if len(shape) == 2 + len(state) and shape[1] != times and times in shape:
        hint = f"If the axes are swapped, use np.moveaxis(samples, {shape.index(times)}, 1)."
    if state in (shape, shape[1:]) and shape and times == 1:
        hint = "Add the time axis with samples[:, None]."
    expected = ", ".join(map(str, ("paths", times, *state)))
    raise ValueError(
        f"samples must have shape (paths, len(ts), *x0.shape) = ({expected}), not {shape}. {hint}"
    )


@compiled
def _compare(samples: Float[Array, "paths *cells"], exact: Gaussian) -> Comparison:
    """`exact` has axes of times and then starts: one for all paths, or one for each."""
    paths, means = len(samples), jnp.moveaxis(exact.mean, 1, 0)
    exact = Gaussian(means.mean(axis=0), exact.variance[:, 0])
    # Centring first keeps a large x₀ from swamping the sums.
    deviations = samples - means
    shift, variance = deviations.mean(axis=0), deviations.var(axis=0, ddof=1)
    noisy = exact.variance > 0
    scale = jnp.where(noisy, exact.variance, 1)
    mean_z = shift * jnp.sqrt(paths / scale)
    variance_z = wilson_hilferty(jnp.where(noisy, variance / scale, 1), paths - 1)
    # Where σ = 0 the samples must equal the mean, to the rounding of a few operations.
    still = (jnp.abs(deviations) <= 4 * jnp.finfo(samples.dtype).eps * jnp.abs(means)).all(axis=0)
    zs = (jnp.where(noisy, z, jnp.where(still, 0, jnp.inf)) for z in (mean_z, variance_z))
    return Comparison(exact.mean + shift, variance, exact.mean, exact.variance, *zs)
