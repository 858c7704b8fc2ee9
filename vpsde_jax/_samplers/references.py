"""The reference samplers, which `vpsde_jax.samplers` makes public."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._core.inputs import MAX_STEPS, as_count, as_finite, from_torch
from .._schedules.processes import VE
from .._schedules.time_grid import KARRAS_POWER, LEAST_NOISE, StepsLike, is_grid
from .model import ExactModel

States = Float[np.ndarray, "paths d"]

_STIFF = 200  # With β·t_max above this, 100 equal Euler steps overshoot.


class _Node(NamedTuple):
    time: float
    alpha: float
    sigma: float


def ddim(
    model: ExactModel, x: Any, steps: StepsLike, eta: float = 0.0, *, seed: int | None = None
) -> States:
    """DDIM, of order 1. With η = 1 it is DDPM, or ancestral sampling.

    Args:
        model: The model that `verify.sampler` or `convergence.sampler` gives.
        x: The states at the start, of shape (paths, d).
        steps: A number of steps from `model.t_start` to `model.t_end`, or times in either order.
        eta: The fresh noise of each step as a share of DDPM's, from 0 to 1.
        seed: For the noise. By default, each run draws its own.

    Returns:
        The states at the end, as a NumPy array.
    """
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be from 0 to 1, not {eta}.")
    x, random = _as_states(x), np.random.default_rng(seed)
    for now, then in _steps(model, steps):
        x = _ddim_step(x, _predict(model, x, now), now, then, eta, random)
    return x


def dpmpp_2m(model: ExactModel, x: Any, steps: StepsLike) -> States:
    """DPM-Solver++(2M), of order 2: DDIM on a prediction that is extrapolated from the last two.

    Args:
        model: The model that `verify.sampler` or `convergence.sampler` gives.
        x: The states at the start, of shape (paths, d).
        steps: A number of steps from `model.t_start` to `model.t_end`, or times in either order.

    Returns:
        The states at the end, as a NumPy array.
    """
    x = last_x0 = _as_states(x)
    last_length = np.inf
    for now, then in _steps(model, steps):
        # A length is in log σ/α. A step from or to an infinite one has order 1.
        ratio = _level_ratio(now, then)
        x0, length = _predict(model, x, now), -np.log(ratio) if ratio else np.inf
        share = length / (2 * last_length) if ratio and last_length else 0.0
        x = _ddim_step(x, x0 + float(share) * (x0 - last_x0), now, then)
        last_x0, last_length = x0, length
    return x


def heun(model: ExactModel, x: Any, steps: StepsLike) -> States:
    """EDM's sampler, of order 2: Heun's method for x/α as a function of σ/α.

    Args:
        model: The model that `verify.sampler` or `convergence.sampler` gives.
        x: The states at the start, of shape (paths, d).
        steps: A number of steps from `model.t_start` to `model.t_end`, or times in either order.

    Returns:
        The states at the end, as a NumPy array.
    """
    x = _as_states(x)
    for now, then in _steps(model, steps):
        x0, ratio = _predict(model, x, now), _level_ratio(now, then)
        x = _ddim_step(x, x0, now, then)
        if ratio:
            # Half the change in the slope, (x/α - x₀)/(σ/α), over the step.
            x = x + then.alpha * (1 / ratio - 1) / 2 * (_predict(model, x, then) - x0)
    return x


def euler_maruyama(
    model: ExactModel, x: Any, steps: StepsLike, *, seed: int | None = None
) -> States:
    """Euler's steps of the reverse SDE, of weak order 1.

    Where α = 0 the SDE is singular, so a step from there is DDPM's. On a table whose β leaps at the
    end, a count of steps means Karras's grid, since equal ones would blow up.

    Args:
        model: The model that `verify.sampler` or `convergence.sampler` gives.
        x: The states at the start, of shape (paths, d).
        steps: A number of steps from `model.t_start` to `model.t_end`, or times in either order.
        seed: For the noise. By default, each run draws its own.

    Returns:
        The states at the end, as a NumPy array.
    """
    x, random, clock = _as_states(x), np.random.default_rng(seed), model.clock
    stiff = clock.alpha(model.t_start) > 0 and clock.rates(model.t_start)[0] * clock.t_max > _STIFF
    for now, then in _steps(model, steps, karras=bool(stiff)):
        if now.alpha == 0:
            x = _ddim_step(x, _predict(model, x, now), now, then, 1.0, random)
            continue
        beta, g2 = (float(rate) * (now.time - then.time) for rate in clock.rates(now.time))
        x = x + beta / 2 * x + g2 * model.score(x, clock.name_of(now.time))
        x = x + g2**0.5 * random.standard_normal(x.shape, np.float32)
    return x


def _ddim_step(
    x: States, x0: States, now: _Node, then: _Node, eta: float = 0.0, random: Any = None
) -> States:
    """The new state keeps the old one's noise, except for a fresh share."""
    fresh = eta**2 * max(1 - _level_ratio(now, then) ** 2, 0)
    kept = then.sigma / now.sigma * (1 - fresh) ** 0.5 if now.sigma else 0.0
    x = then.alpha * x0 + kept * (x - now.alpha * x0)
    return x + then.sigma * fresh**0.5 * random.standard_normal(x.shape, np.float32) if eta else x


def _level_ratio(now: _Node, then: _Node) -> float:
    """σ/α after the step over σ/α before it."""
    return then.sigma * now.alpha / (now.sigma * then.alpha) if then.sigma and now.alpha else 0.0


def _predict(model: ExactModel, x: States, node: _Node) -> States:
    return model.x0(x, model.clock.name_of(node.time))


def _as_states(x: Any) -> States:
    return np.asarray(from_torch(x))


def _steps(
    model: ExactModel, steps: StepsLike, karras: bool = False
) -> Iterator[tuple[_Node, _Node]]:
    if not isinstance(model, ExactModel) or model.t_start <= model.t_end:
        raise ValueError(
            "A reference sampler takes a verify.ExactModel whose t_start is above its t_end."
        )
    clock = model.clock
    if is_grid(steps):
        times = np.asarray(as_finite(from_torch(steps), "steps", np.float64))
        times = times[::-1] if times.ndim == 1 and times.size and times[0] < times[-1] else times
        if (
            times.ndim != 1
            or len(times) < 2
            or (np.diff(times) > 0).any()
            or not clock.covers(times)
        ):
            raise ValueError(
                f"steps must be a count, or two or more sorted times from 0 to {clock.t_max:g}. "
                "For a timestep k of N, pass t = (k + 1)/N."
            )
    else:
        karras |= not (clock.signal_decays or isinstance(model.schedule, VE))
        times = _grid(model, as_count(steps, "steps", MAX_STEPS), karras)
    columns = (times.tolist(), clock.alpha(times).tolist(), clock.sigma(times).tolist())
    nodes = list(map(_Node, *columns))
    return zip(nodes[:-1], nodes[1:], strict=True)


def _grid(model: ExactModel, count: int, karras: bool) -> Float[np.ndarray, " count+1"]:
    clock, start, end = model.clock, model.t_start, model.t_end
    inner = np.linspace(start, end, count + 1)[1:-1]
    if karras:
        high, low = clock.level(np.array([start, end]))
        noiseless = clock.sigma(end) == 0
        if noiseless:
            low = min(clock.level(1 / clock.entries) if clock.entries else LEAST_NOISE, high / 10)
        roots = np.linspace(
            high ** (1 / KARRAS_POWER), low ** (1 / KARRAS_POWER), count + 1 - noiseless
        )
        inner = clock.time_at_level(roots[1:count] ** KARRAS_POWER)
    elif clock.entries is not None and count <= (start - end) * clock.entries:
        inner = np.round(inner * clock.entries - 1) / clock.entries + 1 / clock.entries
    return np.concatenate([[start], inner, [end]])
