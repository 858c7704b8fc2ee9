"""Read a sampler's table, by running it on predictions that are dictated.

One run gives the coefficients: in each pair of numbers, the prediction steps up from 0 at a call of
its own. If the sampler draws noise, the steps are made so large that they drown it, and a second
run measures the noise. A sampler that is not linear, because it clips, takes norms or rounds to
half precision, has its steps fitted by regression at the natural size of the data instead.
"""

import contextlib
import dataclasses

import numpy as np
from jaxtyping import Float

from .runner import Raised, Run, Runner
from .table import Column, Table, carried_by

States = Float[np.ndarray, "rows numbers"]

# Predictions of size 1 stay within [0, 0.5], which survives the usual clipping.
_UNCLIPPED_SIZE, _DROWNING_SIZE = 1e-5, 1e20
_LEAST_ROWS = 256
# A limit on work: the numbers of all calls of one run on noise, and the range for each call.
_NUMBERS_IN_A_RUN, _FEWEST_NUMBERS, _MOST_NUMBERS = 2**20, 2**12, 2**17
_MOST_CALLS = 4200  # A limit on work too: the algebra grows as the cube.
_RELATIVE_ROUNDING = 3e-5  # float32 stays below this, and half precision does not.
_HALF_ROUNDING = 0.05  # Half precision stays below this.
_DRAWS_KEPT = 12
_LONGEST_MEMORY = 6  # In calls, among methods with noise.


def read_table(
    runner: Runner, count: int, calls: int, critical: float, effort: int, earlier: Table | None
) -> Table | None:
    """The table, or None if there is none.

    `calls` is about how many the sampler will make. `earlier` is its table at another count, which
    shows what ways of reading are worth a try.
    """
    fitted, drowns = (
        (earlier.fitted, earlier.noisy and not earlier.fitted) if earlier else (False,) * 2
    )
    table, linear = _by_impulses(runner, count, calls, _DROWNING_SIZE if drowns else 1.0)
    if table is None:
        return None
    if not (linear or fitted):
        with contextlib.suppress(Raised):  # It may well object to predictions of such a size.
            size = _DROWNING_SIZE if table.noisy else _UNCLIPPED_SIZE
            again, linear = _by_impulses(runner, count, table.calls, size)
            linear = linear and again is not None and np.array_equal(again.times, table.times)
            table = again if again and linear else table
    if linear and not table.noisy:
        return table
    numbers = effort * np.clip(_NUMBERS_IN_A_RUN // table.calls, _FEWEST_NUMBERS, _MOST_NUMBERS)
    rows = -(-numbers // runner.data.size // _LEAST_ROWS) * _LEAST_ROWS
    found = _with_noise(runner, table, rows, critical) if linear else None
    found = found or _by_regression(runner, table, rows)
    return found and _started(runner, found)


def read_coefficients(runner: Runner, count: int, calls: int) -> Table | None:
    """The table without its noise, for a sampler that is known to be linear."""
    return _by_impulses(runner, count, calls, _DROWNING_SIZE)[0]


def _by_impulses(
    runner: Runner, count: int, calls: int, size: float, guessed: bool = True
) -> tuple[Table | None, bool]:
    """The table without its noise, and whether the run was linear."""
    if calls > _MOST_CALLS:
        return None, False
    clock, width, random = runner.clock, runner.data.size, runner.random(0)
    # Rows come in pairs with opposite starts. Of 8 pairs, one has nothing and one only a start.
    blocks = -(-calls // (6 * width * _LEAST_ROWS // 16)) * _LEAST_ROWS // 16
    starts, heights = size * random.uniform(0.25, 0.5, (2, blocks, 8, 1, width))
    starts *= max(clock.alpha(runner.t_start), 1e-3)
    starts[:, 7] = heights[:, 6:] = 0
    onsets = np.zeros(starts.shape, int)
    onsets[:, :6] = np.arange(onsets[:, :6].size).reshape(blocks, 6, 1, width)
    x = (starts * [[1], [-1]]).reshape(-1, width)
    height, onset = (each.repeat(2, axis=2).reshape(x.shape) for each in (heights, onsets))
    run = runner.run(x, count, lambda call, rows: height[rows] * (onset[rows] <= call))
    if run.calls is None:
        return None, False
    calls = len(run.calls)
    if calls > onsets.max() + 1:
        # A sampler that chooses its steps takes more of them the more impulses there are.
        return _by_impulses(runner, count, calls, size, False) if guessed else (None, False)

    states = _states(run).reshape(calls + 1, blocks, 8, 2, width)
    even, odd = ((states[:, :, :, :1] + sign * states[:, :, :, 1:]) / 2 for sign in (1, -1))
    start = np.mean(odd[:, :, 6] / starts[:, 6], axis=(1, 2, 3))
    responses = (even[:, :, :6] / heights[:, :6]).reshape(calls + 1, -1)[:, :calls]
    responses = np.pad(np.tril(responses, -1), ((0, 0), (0, 2)))
    weights = responses[:, :-1] - responses[:, 1:]
    quiet = np.abs(states[:, :, 7]).max(axis=(1, 2, 3))
    # If no step remembers, all that came before a prediction fades as the start does.
    kept = _kept(responses, 1)

    first, zeros = run.calls[0], np.zeros_like(weights)
    end = (runner.t_end, clock.alpha(runner.t_end), clock.sigma(runner.t_end))
    times, alpha, sigma = np.array([*(call[:3] for call in run.calls), end], float).T
    quantities = np.array([*(call.quantity for call in run.calls), first.quantity])
    unscaled = np.array([*(call.unscaled for call in run.calls), False])
    table = Table(
        clock, count, runner.start_for(first.time), times, alpha, sigma, quantities,
        unscaled, start, weights, kept, False, run.spacing, zeros, zeros,
    )  # fmt: skip
    # A step that cancels most of a state keeps its rounding.
    scale = np.maximum(_rms(states), np.append(0, _rms(states)[:-1]))
    rounding = _RELATIVE_ROUNDING * scale + table.rounding * starts.max() / max(sigma[0], alpha[0])
    older_weights = np.abs(np.tril(table.step_weights, -2)).max(axis=1)
    remembers = bool(
        (older_weights > 4 * (rounding / size + _RELATIVE_ROUNDING * alpha))[:-1].any()
    )

    # The start shows best what a step keeps, until it sinks into the noise.
    before = np.append(1, start[:-1])
    shows = _RELATIVE_ROUNDING * np.abs(before) * starts.max() > np.append(0, quiet[1:])
    kept = np.where(shows, start / before, _kept(responses, _LONGEST_MEMORY) if remembers else kept)
    noisy = bool((quiet > 1e-6 * min(size, 1)).any())
    misfit = np.abs(odd - start.reshape(-1, 1, 1, 1, 1) * starts).max(axis=(1, 2, 3, 4))
    linear = (size > 1 or not noisy) and bool(
        (misfit <= 4 * rounding).all() and np.isfinite(scale).all()
    )
    return dataclasses.replace(table, kept=kept, noisy=noisy, remembers=remembers), linear


def _kept(responses: np.ndarray, memory: int) -> Column:
    """Each step's factor on the effect of predictions that it is too late to remember.

    `responses[j, i]` is the sum of the weights of predictions i and later in state j.
    """
    rows = np.arange(len(responses))
    cut = np.maximum(rows - memory, np.minimum(rows, 1))
    newer, older = (responses[row, 0] - responses[row, cut] for row in (rows, rows - 1))
    return np.where(
        np.abs(older) > _RELATIVE_ROUNDING * np.abs(responses[rows - 1, 0]), newer / older, 0
    )


def _with_noise(runner: Runner, table: Table, rows: int, critical: float) -> Table | None:
    """The table with its noise, or None if it does not hold at the natural size of the data."""
    random, clock = runner.random(4, table.count), runner.clock
    x, point = random.standard_normal((2, rows, runner.data.size), np.float32)
    x, point = x * np.float32(clock.sigma(table.start_time) + 1e-3), np.sign(point)
    # A point that wobbles keeps a stage apart from the end of its step.
    sizes = 0.4 + 0.1 * np.cos(np.arange(table.calls + 1))
    run = runner.run(
        x, table.count, lambda call, rows: np.float32(sizes[min(call, table.calls)]) * point[rows]
    )
    if not _same_calls(run, table):
        return None
    inputs = np.stack([x.ravel(), point.ravel()]).astype(float)
    noise = _states(run)
    scale = _rms(noise)
    rounding = table.rounding + _RELATIVE_ROUNDING * np.maximum(scale, np.append(0, scale[:-1]))
    noise -= np.column_stack([table.start, table.weights @ sizes]) @ inputs
    leftovers = noise @ (inputs / _rms(inputs)[:, None]).T / x.size
    allowed = critical * _rms(noise) / np.sqrt(x.size) + rounding
    if not (allowed >= np.abs(leftovers).T).all():
        return None

    noise[1:] -= table.kept[1:, None] * noise[:-1]
    added = np.diag(_rms(noise) ** 2)
    # The stages of a step may share their noise, and so may steps that share predictions.
    for lag in range(1, table.stages + 2) if table.remembers else ():
        shared = np.einsum("rn,rn->r", noise[lag:], noise[:-lag]) / x.size
        added += np.diag(shared, lag) + np.diag(shared, -lag) if shared.size else 0
    carried = carried_by(np.diag(table.kept[1:], -1))
    draws = _draws(noise, 30 * rounding, x.shape)
    return dataclasses.replace(table, carried=carried, added=added, numbers=x.size, draws=draws)


def _by_regression(runner: Runner, table: Table, rows: int) -> Table | None:
    """Each state regressed on the last few states and predictions, which are random."""
    random, clock, calls = runner.random(2, table.count), runner.clock, table.calls
    # Without noise, a small start keeps the rounding of a network small too.
    size = clock.sigma(table.start_time) * table.noisy + max(clock.alpha(table.start_time), 0.05)
    x = size * random.standard_normal((rows, runner.data.size))
    pool = random.uniform(0.4, 0.8, (rows + calls, x.shape[1]))
    pool *= random.choice([-1, 1], pool.shape)
    run = runner.run(x, table.count, lambda call, rows: pool[min(call, calls) :][rows])
    if not _same_calls(run, table):
        return None
    # x, then each state followed by its prediction.
    series = np.empty((2 * calls + 2, x.size))
    series[0], series[1::2] = x.astype(np.float32).ravel(), _states(run)
    series[2::2] = [pool[call : call + rows].ravel() for call in range(calls)]
    if not np.isfinite(series).all():
        return None

    lags = max(table.stages + 1, 4)
    fits = np.zeros((2, calls + 1, len(series) + 1))  # On the last call, and on the last few.
    residuals = np.zeros((2, calls + 1))
    for row, own in enumerate(range(1, len(series), 2)):
        window = series[max(own - 2 * lags, 0) : own + 1]
        gram = window @ window.T
        scale = np.sqrt(np.diag(gram)) + 1e-100
        gram /= np.outer(scale, scale)
        for fit, terms in enumerate((min(2, own), len(window) - 1)):
            used = slice(-1 - terms, -1)
            found = np.linalg.lstsq(gram[used, used], gram[used, -1], 1e-12)[0]
            fits[fit, row, own - terms : own] = found * scale[-1] / scale[used]
            residuals[fit, row] = max(1 - found @ gram[used, -1], 1e-14) * scale[-1] ** 2 / x.size
    # Older terms gain a little by chance, or by undoing a network's rounding.
    gain = np.quantile(residuals[0] / residuals[1] - 1, 0.8)
    remembers = bool(gain > (10 * lags / x.size + 1e-3 if table.noisy else 3))
    fit, residual = fits[int(remembers)], residuals[int(remembers)]
    scale = _rms(series[1::2])
    if not table.noisy and (np.sqrt(residual) > _HALF_ROUNDING * scale).any():
        return None
    carried = carried_by(fit[:, 1::2])
    first = min(_DRAWS_KEPT, calls)
    noise = series[1 : 2 * first : 2] - fit[:first, : 2 * first] @ series[: 2 * first]
    start, weights = carried @ fit[:, 0], carried @ fit[:, 2::2]
    kept = np.append(fits[0, 0, 0], np.diag(fits[0, :, 1::2], -1))
    if remembers:
        responses = np.column_stack([size * start, weights, 0 * start])[:, ::-1].cumsum(axis=1)[
            :, ::-1
        ]
        kept[1:] = _kept(responses, table.stages)[1:]
    return dataclasses.replace(
        table,
        start=start,
        weights=weights,
        kept=kept,
        remembers=remembers,
        carried=carried,
        added=np.diag(residual),
        fitted=True,
        numbers=x.size,
        draws=_draws(noise, 2 * _HALF_ROUNDING * scale[:first], x.shape) if table.noisy else (),
    )


def _started(runner: Runner, table: Table) -> Table:
    """Churn adds noise before the first call, which then names a time above that of the start."""
    if not table.churns or runner.inverts or table.start_time == runner.t_start:
        return table
    level = np.sqrt(max(table.sigma[0] ** 2 - table.fresh[0] ** 2, 0)) / max(table.alpha[0], 1e-100)
    churns = not runner.clock.signal_decays or table.unscaled[0]
    return (
        dataclasses.replace(table, start_time=float(runner.clock.time_at_level(level)))
        if churns
        else table
    )


def _draws(
    noise: States, least: np.ndarray, shape: tuple[int, ...]
) -> tuple[tuple[int, np.ndarray], ...]:
    sizes = _rms(noise)
    rows = np.flatnonzero(sizes > least)[:_DRAWS_KEPT].tolist()
    return tuple((row, (noise[row] / sizes[row]).astype("f4").reshape(shape)) for row in rows)


def _same_calls(run: Run, table: Table) -> bool:
    return run.calls is not None and [call.time for call in run.calls] == list(table.times[:-1])


def _states(run: Run) -> States:
    assert run.calls is not None
    return np.array([*(call.states.ravel() for call in run.calls), run.ends.ravel()], float)


def _rms(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(len(rows), -1)
    return np.sqrt(np.einsum("rn,rn->r", flat, flat) / flat.shape[1])
