"""Times on a schedule: grids to step along, and the default times at which to look.

A grid is evenly spaced in t, in √t, in the log-SNR, or in (σ/α)^(1/ρ) as in Karras et al. (2022).
Wherever the package takes `steps`, that is either such a grid or a count of equal steps.
"""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import compiled
from .._core.inputs import MAX_STEPS, Numbers, as_count, as_scalar, is_traced, on_host
from .base import OVERSHOOT, Schedule, as_save_times, as_schedule

Spacing = Literal["uniform", "quadratic", "log-snr", "karras"]
# A number of equal steps, or the times to step to.
StepsLike = int | Numbers

# From Karras, Aittala, Aila and Laine (2022): σ/α at the last level before the data, and ρ.
LEAST_NOISE, KARRAS_POWER = 0.002, 7

# The default times are those at which this many Euler steps, the usual default, stay accurate.
_STEPS = 1000
# The biases that count as accurate. Each is well within a verdict's default tolerance of 0.05σ.
_VARIANCE_BIAS = 0.055  # Relative, and so half as much in the std.
_MEAN_BIAS = 0.04  # In σ, for x₀ = 1.
# The two middle times, by the noise's share σ²/(α² + σ²) relative to its share at the last time.
_NOISE_SHARES = np.array([0.1, 0.92])


@on_host
def time_grid(
    schedule: Schedule,
    steps: int,
    spacing: Spacing = "uniform",
    *,
    t_min: float | None = None,
    t_max: float | None = None,
    rho: float = 7.0,
    shift: float = 1.0,
) -> Float[np.ndarray, " steps+1"]:
    """A grid of times, to pass as `steps`. It cannot be traced.

    Args:
        schedule: Any process.
        steps: The number of steps.
        spacing: What is evenly spaced: t for "uniform", √t for "quadratic", the log-SNR for
            "log-snr", or (σ/α)^(1/ρ) for "karras". If σ = 0 at `t_min`, the last two begin after
            one step, at a table's first entry or at σ/α = 0.002. They also give a step to each
            run of betas that are 0.
        t_min: The first time, by default 0.
        t_max: The last time. By default it is the schedule's, or just short of that if β or g is
            infinite there.
        rho: Karras's ρ. A larger one puts more steps near the data.
        shift: A flow's shift s, which moves each time u to s·u/(1 + (s - 1)·u), in shares of the
            schedule's `t_max`. The grid still runs from `t_min` to `t_max`.

    Returns:
        Rising times of shape `(steps + 1,)`, in NumPy float64.
    """
    steps = as_count(steps, "steps", MAX_STEPS)
    if spacing not in get_args(Spacing):
        raise ValueError(f"spacing must be one of {', '.join(get_args(Spacing))}, not {spacing!r}.")
    schedule = as_schedule(schedule)
    ends = [t_min or 0.0, usable_end(schedule) if t_max is None else t_max]
    start, end = np.asarray(schedule.checked_times(ends, "t_min or t_max", np.float64))
    if not start < end:
        raise ValueError(f"t_min = {start:g} must be below t_max = {end:g}.")
    if not (as_scalar(rho, "rho") > 0 and as_scalar(shift, "shift") > 0):
        raise ValueError(f"rho and shift must be positive, not {rho:g} and {shift:g}.")
    if rho != KARRAS_POWER and spacing != "karras":
        raise ValueError(f'rho shapes a Karras grid only. Pass spacing="karras", not {spacing!r}.')

    def shifted(t: Any, by: float) -> Any:
        return by * t / (1 + (by - 1) * t / float(schedule.t_max))

    unshifted = _spaced(
        schedule, shifted(start, 1 / shift), shifted(end, 1 / shift), steps, spacing, rho
    )
    return np.concatenate([[start], shifted(unshifted[1:-1], shift), [end]])


def _spaced(
    schedule: Schedule, start: float, end: float, steps: int, spacing: str, rho: float
) -> Float[np.ndarray, " steps+1"]:
    if spacing == "uniform":
        return np.linspace(start, end, steps + 1)
    if spacing == "quadratic":
        return np.linspace(start**0.5, end**0.5, steps + 1) ** 2
    with jax.enable_x64(True):
        if schedule.log_snr(start) < np.inf:
            return _by_noise(schedule, start, end, steps, spacing, rho)
        if steps == 1:
            return np.array([start, end])
        first = _first_noisy_time(schedule, start, end)
        return np.append(start, _by_noise(schedule, first, end, steps - 1, spacing, rho))


def as_steps(schedule: Schedule, steps: StepsLike, ts: Float[Any, " n"], dtype: Any) -> Any:
    """A count, or rising times that reach the last of `ts`."""
    if not is_grid(steps):
        return as_count(steps, "steps", MAX_STEPS)
    times = as_save_times(schedule, steps, dtype, "steps")
    if len(times) > MAX_STEPS + 1:
        raise ValueError(f"A grid may have {MAX_STEPS:,} steps, not {len(times) - 1:,}.")
    if not is_traced(times, ts):
        last, end = np.asarray(times)[-1], np.asarray(ts)[-1]
        if last * (1 + OVERSHOOT) < end:
            raise ValueError(f"The times in steps end at {last:.7g}. Extend them to t = {end:.7g}.")
    return times


def is_grid(steps: Any) -> bool:
    """Whether `steps` holds times, and not a count."""
    return isinstance(steps, list | tuple) or getattr(steps, "ndim", 0) > 0


def times_up_to(steps: Any, end: float) -> Float[np.ndarray, " nodes"]:
    """The distinct times from 0 to `end` that checked, concrete `steps` stand for."""
    if not is_grid(steps):
        return np.arange(steps + 1) / steps * end
    times = np.asarray(steps, np.float64)
    return np.union1d(times[times * (1 + OVERSHOOT) < end], [0, end])


def _first_noisy_time(schedule: Schedule, start: float, end: float) -> float:
    """Where spacing by the noise begins, if there is no noise at `start`."""
    if schedule.entries is not None and start < 1 / schedule.entries < end:
        return 1 / schedule.entries
    # A short range may never reach the usual σ/α, and then begins at a tenth of its last one.
    least = min(LEAST_NOISE, np.exp(-float(schedule.log_snr(end)) / 2) / 10)
    return float(schedule.time_at(-2 * np.log(least))) if least else end


def _by_noise(
    schedule: Schedule, start: float, end: float, steps: int, spacing: str, rho: float
) -> Float[np.ndarray, " steps+1"]:
    """Times that are evenly spaced in the log-SNR, or in (σ/α)^(1/ρ)."""
    highest, lowest = log_snrs = np.asarray(schedule.log_snr([start, end]))
    if not np.isfinite(log_snrs).all() or highest == lowest:
        raise ValueError(
            f"The log-SNR of {schedule} goes from {highest:g} at t = {start:g} to {lowest:g} at "
            f"t = {end:g}, so {spacing} times cannot be spaced by it. Choose other ends."
        )
    # While the log-SNR stands still, no count of steps would put a time there. So each such pause
    # gets a step of its own, if there are enough steps.
    pauses = _edges_of_pauses(schedule, start, end)
    pauses = pauses if len(pauses) < steps else pauses[:0]
    steps -= len(pauses)
    levels = np.linspace(highest, lowest, steps + 1)
    if spacing == "karras":
        first, last = np.exp(-log_snrs / (2 * rho))
        levels = -2 * rho * np.log(np.linspace(first, last, steps + 1))
    inner = np.append(np.asarray(schedule.time_at(levels))[1:-1], pauses)
    return np.concatenate([[start], np.sort(inner), [end]])


def _edges_of_pauses(schedule: Schedule, start: float, end: float) -> Float[np.ndarray, " edges"]:
    """The knots at which the log-SNR stops or resumes falling, as around a table's β of 0."""
    knots = np.asarray(schedule.knots, np.float64)
    knots = np.unique(knots[(start < knots) & (knots < end)])
    paused = np.diff(schedule.log_snr(np.concatenate([[start], knots, [end]]))) == 0
    return knots[paused[1:] != paused[:-1]]


@on_host
def default_times(schedule: Schedule) -> Float[np.ndarray, " times"]:
    """Up to four times, in hundredths of `t_max`: early, 10% and 90% of the way to noise, and late.

    Most bugs show only early. The first and last are as far out as 1000 Euler steps stay accurate,
    so they stop short of an infinite β.

    Args:
        schedule: Any process. It cannot be traced.

    Returns:
        One to four rising times, in NumPy float64.
    """
    t_max = float(as_schedule(schedule).t_max)
    grid = np.arange(_STEPS + 1) / _STEPS * t_max
    with jax.enable_x64(True):
        beta, diffusion_squared, alpha, variance = np.asarray(_curves(schedule, grid))
    h = t_max / _STEPS
    with np.errstate(divide="ignore", invalid="ignore"):
        # Euler's leading errors: the rates are read at the left end of a step, and decay is
        # linearised.
        slope = diffusion_squared - beta * variance
        bias = h * abs(slope - slope[0] * (alpha / alpha[0]) ** 2) / (2 * variance)
        bias += h * abs(beta) / 4
        mean_bias = h * abs(beta - beta[0]) * alpha / (4 * np.sqrt(variance))
        noise_share = 1 / (1 + alpha**2 / variance)
    hundredths = np.arange(_STEPS // 100, _STEPS + 1, _STEPS // 100)
    accurate = hundredths[((bias <= _VARIANCE_BIAS) & (mean_bias <= _MEAN_BIAS))[hundredths]]
    finite = hundredths[np.isfinite(beta + diffusion_squared)[hundredths]]
    # If no time is accurate, settle for those with finite rates, and failing that for all.
    candidates = next((c for c in (accurate, finite) if c.size), hundredths)
    levels = noise_share[candidates]
    middle = [np.abs(levels - level).argmin() for level in _NOISE_SHARES * levels[-1]]
    return grid[np.unique(candidates[[0, *middle, -1]])]


def usable_end(schedule: Schedule) -> float:
    """`t_max`, or the last default time if β or g is infinite at `t_max`."""
    with jax.enable_x64(True):
        rates = np.asarray(as_schedule(schedule).rates(float(schedule.t_max)))
    return float(schedule.t_max if np.isfinite(rates).all() else default_times(schedule)[-1])


def infinite_rate_error(schedule: Schedule, t: float, who: str, or_else: str = "") -> ValueError:
    """The refusal to step to or from a time at which β or g is infinite."""
    rate = "β" if np.isinf(float(schedule.rates(t)[0])) else "g"
    return ValueError(
        f"{type(schedule).__name__}'s {rate}(t) is infinite at t = {t:g}, so {who} cannot step "
        f"there. Stay at t = {default_times(schedule)[-1]:g} or earlier{or_else}."
    )


@compiled
def _curves(schedule: Schedule, t: Float[Any, " n"]) -> Float[Array, "4 n"]:
    return jnp.stack([*schedule.rates(t), schedule.alpha(t), schedule.variance(t)])
