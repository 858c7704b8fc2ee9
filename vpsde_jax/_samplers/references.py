"""The reference samplers, which `vp.samplers` makes public, and comparing one sampler with another.

A sampler is compared with the references, to name it, and with the caller's `like`. Two samplers
are the same if their tables are: the times of their calls, their steps' weights and their noise.

To add a reference, write it as `heun` is written. `_steps` gives the two ends of each step as
`Node`s, each a time with its α and σ. For a node inside a step, use `model.host_schedule.at`.
Export the function from `samplers.py`. For verdicts to name it, add it to `_candidates`.

A candidate is replayed with every call's time as a step's end. So a method that calls the model
inside a step, such as a midpoint rule, is judged rightly but is not named.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float

from .._core.inputs import MAX_STEPS, as_count, as_finite, from_torch
from .._schedules.processes import VE
from .._schedules.time_grid import KARRAS_POWER, LEAST_NOISE, StepsLike, is_grid
from .exactness import OnAPoint
from .model import ExactModel, Node
from .outcome import Fault
from .reading import HALF_ROUNDING, read_coefficients
from .runner import Sampler
from .runs import FEWEST_FOR_A_LIMIT, Runs
from .table import TWIN_ROUNDING, Column, Table, beyond_chance

States = Float[np.ndarray, "paths d"]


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
        length = -np.log(ratio) if ratio else np.inf
        x0 = _predict(model, x, now)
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
    x, random, schedule = _as_states(x), np.random.default_rng(seed), model.host_schedule
    # A step overshoots if βh > 2. It must not at the counts from which a limit is read.
    overshoots = schedule.rates(model.t_start)[0] * schedule.t_max / FEWEST_FOR_A_LIMIT > 2
    for now, then in _steps(model, steps, karras=overshoots and schedule.alpha(model.t_start) > 0):
        if now.alpha == 0:
            x = _ddim_step(x, _predict(model, x, now), now, then, 1.0, random)
            continue
        beta, g2 = (float(rate) * (now.time - then.time) for rate in schedule.rates(now.time))
        x = x + beta / 2 * x + g2 * model.score(x, schedule.name_of(now.time))
        x = x + g2**0.5 * random.standard_normal(x.shape, np.float32)
    return x


def _ddim_step(
    x: States, x0: States, now: Node, then: Node, eta: float = 0.0, random: Any = None
) -> States:
    """The new state keeps the old one's noise, except for a fresh share."""
    fresh = eta**2 * max(1 - _level_ratio(now, then) ** 2, 0)
    kept = then.sigma / now.sigma * (1 - fresh) ** 0.5 if now.sigma else 0.0
    x = then.alpha * x0 + kept * (x - now.alpha * x0)
    return x + then.sigma * fresh**0.5 * random.standard_normal(x.shape, np.float32) if eta else x


def _level_ratio(now: Node, then: Node) -> float:
    """σ/α after the step over σ/α before it.

    It is 0 for a step from α = 0 or to σ = 0, in which a method must drop to order 1.
    """
    return then.sigma * now.alpha / (now.sigma * then.alpha) if then.sigma and now.alpha else 0.0


def _predict(model: ExactModel, x: States, node: Node) -> States:
    return model.x0(x, model.host_schedule.name_of(node.time))


def _as_states(x: Any) -> States:
    return np.asarray(from_torch(x))


def _steps(
    model: ExactModel, steps: StepsLike, karras: bool = False
) -> Iterator[tuple[Node, Node]]:
    """The start and the end of each step, in Python floats, which leave a state its type."""
    if not isinstance(model, ExactModel) or model.t_start <= model.t_end:
        raise ValueError(
            "A reference sampler takes a verify.ExactModel whose t_start is above its t_end."
        )
    schedule = model.host_schedule
    if is_grid(steps):
        times = np.asarray(as_finite(from_torch(steps), "steps", np.float64))
        is_list = times.ndim == 1 and len(times) >= 2
        times = times[::-1] if is_list and times[0] < times[-1] else times
        if not (is_list and (np.diff(times) <= 0).all() and schedule.covers(times)):
            raise ValueError(
                f"steps must be a count, or two or more sorted times from 0 to {schedule.t_max:g}. "
                "For a timestep k of N, pass t = (k + 1)/N."
            )
    else:
        karras = karras or not (schedule.signal_decays or isinstance(model.schedule, VE))
        times = _grid(model, as_count(steps, "steps", MAX_STEPS), karras)
    return pairwise(map(Node, *(column.tolist() for column in schedule.at(times)), strict=True))


def _grid(model: ExactModel, count: int, karras: bool) -> Float[np.ndarray, " count+1"]:
    """`time_grid`'s times, on the host. That would compile anew for each count of a verdict."""
    schedule, entries = model.host_schedule, model.host_schedule.entries
    start, end = model.t_start, model.t_end
    inner = np.linspace(start, end, count + 1)[1:-1]
    if karras:
        (high, low), levels = schedule.level(np.array([start, end])), count + 1
        if schedule.sigma(end) == 0:  # The last step goes from a little noise to none.
            low = min(schedule.level(1 / entries) if entries else LEAST_NOISE, high / 10)
            levels = count
        roots = np.linspace(high ** (1 / KARRAS_POWER), low ** (1 / KARRAS_POWER), levels)
        inner = schedule.time_at_level(roots[1:count] ** KARRAS_POWER)
    elif entries is not None and count <= (start - end) * entries:
        inner = schedule.time_of(np.round(schedule.name_of(inner)))
    return np.concatenate([[start], inner, [end]])


# Comparing.


def nearest_reference(runs: Runs, point: OnAPoint) -> tuple[str | None, bool]:
    """The name of the nearest reference that makes the same calls, and whether it is the same."""
    table, calls = point.table, point.table.calls
    grid = np.unique(np.clip(table.times, runs.runner.t_end, runs.schedule.latest))
    if runs.runner.inverts or len(grid) <= 2:
        return None, False
    nearest, least = None, np.inf
    for name, method in _candidates(point).items():
        on_the_grid = runs.runner.with_sampler(method, "a reference", lambda _: grid)
        other = read_coefficients(on_the_grid, table.count, calls)
        if other and other.calls >= calls and np.allclose(other.times[:calls], table.times[:-1]):
            distance = _step_distances(table, other, calls, runs.critical).max()
            if distance < least:
                nearest, least = name, distance
    return nearest, least <= 1


def _candidates(point: OnAPoint) -> dict[str, Sampler]:
    """The references that a sampler might be, by name."""
    eta = min(round(np.nan_to_num(point.eta), 2), 1.0)
    if point.table.noisy and point.like_ddpm[point.descends].all():
        eta = 1.0  # Whichever of its variances it has.
    name = {0.0: "DDIM", 1.0: "DDPM, or ancestral sampling"}.get(eta, f"DDIM with η = {eta:g}")
    if point.table.remembers:  # As any method with stages or a history does.
        return {"EDM's Heun": heun, "DPM-Solver++(2M)": dpmpp_2m, name: partial(ddim, eta=eta)}
    if point.exact:
        return {name: partial(ddim, eta=eta)}
    return {name: partial(ddim, eta=eta), "Euler–Maruyama": euler_maruyama}


def check_likeness(runs: Runs, like: Runs) -> None:
    """The fault is the first call at which two samplers part, at the first count where they do."""
    deterministic = not (runs.stochastic or like.stochastic)
    for count in runs.judged:
        found, wanted = runs.on_mixture(count), like.on_mixture(count)
        if found is None or wanted is None:
            if found is not wanted:
                raise Fault("like", count, "only one of the sampler and `like` takes this count")
            continue
        tables = [*runs.tables([count]), *like.tables([count])]
        if len(tables) == 2:
            _check_same_table(tables[0], tables[1], runs.critical)
        elif not deterministic:
            raise ValueError(
                "like needs two samplers that have tables of coefficients, or two that draw no "
                "noise. These choose their steps by the state, or are far from linear."
            )
        if deterministic:  # Clipping and its kin show only on the mixture.
            apart = np.abs(found.errors - wanted.errors).mean()
            fitted = any(table.fitted for table in tables)
            if not apart <= (HALF_ROUNDING if fitted else 10 * TWIN_ROUNDING):
                raise Fault("like", count, f"it ends {apart:.2g}σ from `like` on the mixture")


def _check_same_table(table: Table, like: Table, critical: float) -> None:
    rows = table.calls + 1 if table.calls == like.calls else min(table.calls, like.calls)
    same_time = np.isclose(table.level[:rows], like.level[:rows], TWIN_ROUNDING, 0)
    same_time |= np.isclose(table.times[:rows], like.times[:rows], 1e-5, 1e-7)
    other_step = _step_distances(table, like, rows, critical) > 1
    # Two estimates of a std, each with a relative variance of 1/2N.
    fresh, wanted = table.fresh[:rows], like.fresh[:rows]
    error = np.maximum(fresh, wanted) * np.sqrt(0.5 / table.samples + 0.5 / like.samples)
    slack = (TWIN_ROUNDING * table.sigma + 4 * table.rounding)[:rows]
    if table.fitted or like.fitted:
        slack += 10 * error
    excess = fresh - np.clip(fresh, wanted - slack, wanted + slack)
    other_noise = beyond_chance(excess, error, critical)

    different = ~same_time | other_step | other_noise
    if not different.any():
        if table.calls != like.calls:
            diagnosis = f"it calls the model {table.calls} times, and `like` {like.calls} times"
            raise table.fault("like", diagnosis, rows)
        return
    row = int(different.argmax())
    if not same_time[row]:
        mine, theirs = (each.schedule.describe(each.times[row]) for each in (table, like))
        words = f"it names {mine}, and `like` {theirs}"
    elif other_noise[row]:
        words = (
            f"the step before it adds noise of {fresh[row]:.4g}, and in `like` {wanted[row]:.4g}"
        )
    else:
        words = (
            f"the step before it has {_weights(table, row)}, and in `like` {_weights(like, row)}"
        )
    raise table.fault("like", f"it parts from `like` at {table.describe_row(row)}: {words}", row)


def _weights(table: Table, row: int) -> str:
    last = np.round(table.step_weights[row, :row][-3:], 7) + 0.0
    listed = ", ".join(f"{weight:.5g}" for weight in last) or "nothing"
    return f"{table.kept[row]:.5g} on the state and {listed} on the last predictions"


def _step_distances(table: Table, other: Table, rows: int, critical: float) -> Column:
    """How far each step's coefficients are from the other's, over what rounding or a fit allows."""
    weights, old_noise = table.step_weights[:rows, :rows], table.before.sigma[:rows]
    in_signal = np.abs(weights - other.step_weights[:rows, :rows]).max(axis=1)
    in_noise = np.abs(table.kept[:rows] - other.kept[:rows]) * old_noise
    chance = critical * np.hypot(table.fit_error[:rows], other.fit_error[:rows])
    slack = 4 * (table.rounding[:rows] + other.rounding[:rows])
    slack += (6 if table.remembers else 2) * chance  # A fit with more terms is more blurred.
    signal = np.abs(weights).sum(axis=1) + table.alpha[:rows]
    noise = np.abs(table.kept[:rows]) * old_noise + table.sigma[:rows]
    return np.maximum(
        in_signal / (slack + TWIN_ROUNDING * signal), in_noise / (slack + TWIN_ROUNDING * noise)
    )
