"""Read a sampler's table, by running it on predictions that are dictated.

1. `_by_impulses` gets the coefficients from one run. Each number of the batch is a separate
   experiment: its prediction is 0 until a call of its own, and a constant from then on. If the
   sampler draws noise, the constants are made so large that they drown it.
2. `_with_noise` measures that noise in a second run, as what the coefficients leave unexplained.
3. A sampler that is not linear, because it clips, takes norms or rounds to half precision, has
   its steps fitted by `_by_regression` instead, at the natural size of the data.
"""

import contextlib
import dataclasses
import math

import numpy as np
from jaxtyping import Float

from .model import TINY, quotient
from .runner import Raised, Run, Runner
from .table import LONGEST_MEMORY, Column, Table, previous, solve_feedback

States = Float[np.ndarray, "rows numbers"]

# Sizes of impulses. At size 1 they stay within [0, 0.5], which survives the usual clipping.
_UNCLIPPED_SIZE, _DROWNING_SIZE = 1e-5, 1e20
# The impulses come in blocks of 8 pairs of paths, and the paths of a pair have opposite starts.
# Six pairs get an impulse. One has only its start, and one has nothing but the sampler's noise.
_PAIRS, _PROBES, _ONLY_START, _NOTHING = 8, 6, 6, 7
_BATCH = 256  # Runs have a multiple of this many paths, so that JAX compiles for few shapes.
# Limits on work: the samples of all steps' noise together, and their range for each step.
_SAMPLES_IN_A_RUN, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**20, 2**12, 2**17
_MOST_CALLS = 4200  # The algebra grows as the cube.
_DRAWS_KEPT = 12
_SINGLE_ROUNDING = 3e-5  # Relative. float32 stays below this, and half precision does not.
HALF_ROUNDING = 0.05  # Half precision stays below this.


def read_table(
    runner: Runner, count: int, calls: int, critical: float, effort: int, earlier: Table | None
) -> Table | None:
    """The table, or None if there is none.

    `calls` is about how many the sampler will make, and `effort` multiplies the samples of its
    noise. `earlier` is its table at another count, which shows what is worth a try.
    """
    needs_fit = earlier is not None and earlier.fitted
    drowns = earlier is not None and earlier.noisy and not needs_fit
    table, linear = _by_impulses(runner, count, calls, _DROWNING_SIZE if drowns else 1.0)
    if table is None:
        return None
    if not (linear or needs_fit):
        with contextlib.suppress(Raised):  # It may well object to predictions of such a size.
            size = _DROWNING_SIZE if table.noisy else _UNCLIPPED_SIZE
            again, linear_again = _by_impulses(runner, count, table.calls, size)
            if again and linear_again and np.array_equal(again.times, table.times):
                table, linear = again, True
    if linear and not table.noisy:
        return table
    samples = effort * np.clip(_SAMPLES_IN_A_RUN // table.calls, _FEWEST_SAMPLES, _MOST_SAMPLES)
    paths = math.ceil(samples / runner.data.size / _BATCH) * _BATCH
    found = _with_noise(runner, table, paths, critical) if linear else None
    found = found or _by_regression(runner, table, paths)
    return found and _from_before_churn(runner, found)


def read_coefficients(runner: Runner, count: int, calls: int) -> Table | None:
    """The table without its noise, for a sampler that is known to be linear."""
    return _by_impulses(runner, count, calls, _DROWNING_SIZE)[0]


def _by_impulses(
    runner: Runner, count: int, calls: int, size: float, may_retry: bool = True
) -> tuple[Table | None, bool]:
    """The table without its noise, and whether the run was linear."""
    if calls > _MOST_CALLS:
        return None, False
    width, blocks_in_a_batch = runner.data.size, _BATCH // (2 * _PAIRS)
    blocks = math.ceil(calls / (_PROBES * width * blocks_in_a_batch)) * blocks_in_a_batch
    starts, heights = size * runner.random(0).uniform(0.25, 0.5, (2, blocks, _PAIRS, 1, width))
    starts *= max(runner.schedule.alpha(runner.t_start), 1e-3)
    starts[:, _NOTHING] = heights[:, _PROBES:] = 0
    onsets = np.zeros(starts.shape, int)  # The call at which each impulse begins.
    onsets[:, :_PROBES] = np.arange(blocks * _PROBES * width).reshape(blocks, _PROBES, 1, width)
    x = (starts * [[1], [-1]]).reshape(-1, width)
    height, onset = (each.repeat(2, axis=2).reshape(x.shape) for each in (heights, onsets))
    run = runner.run(x, count, lambda call, rows: height[rows] * (onset[rows] <= call))
    if run.calls is None:
        return None, False
    calls = len(run.calls)
    if calls > onsets.max() + 1:
        # A sampler that chooses its steps takes more of them the more impulses there are.
        return _by_impulses(runner, count, calls, size, False) if may_retry else (None, False)

    # What the paths of a pair share comes from the impulse, and the rest from the start.
    states = _states(run).reshape(calls + 1, blocks, _PAIRS, 2, width)
    plus, minus = np.split(states, 2, axis=3)
    from_impulse, from_start = (plus + minus) / 2, (plus - minus) / 2
    start = np.mean(from_start[:, :, _ONLY_START] / starts[:, _ONLY_START], axis=(1, 2, 3))
    responses = (from_impulse[:, :, :_PROBES] / heights[:, :_PROBES]).reshape(calls + 1, -1)
    responses = np.pad(np.tril(responses[:, :calls], -1), ((0, 0), (0, 2)))
    own_noise = np.abs(states[:, :, _NOTHING]).max(axis=(1, 2, 3))
    table = _noiseless_table(runner, count, run, start, responses)

    scale = _scale(states)
    first_size = max(table.sigma[0], table.alpha[0])
    rounding = _SINGLE_ROUNDING * scale + table.rounding * starts.max() / first_size
    older_weights = np.abs(np.tril(table.step_weights, -2)).max(axis=1)
    least_weight = 4 * (rounding / size + _SINGLE_ROUNDING * table.alpha)
    remembers = bool((older_weights > least_weight)[:-1].any())
    # The start shows best what a step keeps, until it sinks into the noise.
    before = previous(start, 1)
    start_shows = _SINGLE_ROUNDING * np.abs(before) * starts.max() > np.append(0, own_noise[1:])
    kept = _kept(responses, LONGEST_MEMORY) if remembers else table.kept
    kept = np.where(start_shows, start / before, kept)

    noisy = bool((own_noise > 1e-6 * min(size, 1)).any())
    misfit = np.abs(from_start - np.multiply.outer(start, starts)).max(axis=(1, 2, 3, 4))
    fits = bool((misfit <= 4 * rounding).all() and np.isfinite(scale).all())
    linear = fits and (size == _DROWNING_SIZE or not noisy)
    return dataclasses.replace(table, kept=kept, noisy=noisy, remembers=remembers), linear


def _noiseless_table(
    runner: Runner, count: int, run: Run, start: Column, responses: np.ndarray
) -> Table:
    """`responses[j, i]` is the sum of the weights of predictions i and later in state j."""
    assert run.calls is not None
    nodes = [*(call.at for call in run.calls), runner.schedule.at(runner.t_end)]
    times, alpha, sigma = np.array(nodes, float).T
    weights = responses[:, :-1] - responses[:, 1:]
    return Table(
        runner.schedule,
        count,
        runner.start_for(times[0]),
        times,
        alpha,
        sigma,
        quantities=np.array([call.quantity for call in [*run.calls, run.calls[0]]]),
        unscaled=np.array([*(call.unscaled for call in run.calls), False]),
        spacing=run.spacing,
        start=start,
        weights=weights,
        kept=_kept(responses, 1),
        carried=np.zeros_like(weights),
        added=np.zeros_like(weights),
    )


def _kept(responses: np.ndarray, memory: int) -> Column:
    """Each step's factor on the effect of predictions that it is too late to remember."""
    rows = np.arange(len(responses))
    cut = np.maximum(rows - memory, np.minimum(rows, 1))
    after, before = (responses[row, 0] - responses[row, cut] for row in (rows, rows - 1))
    visible = np.abs(before) > _SINGLE_ROUNDING * np.abs(responses[rows - 1, 0])
    return np.where(visible, after / before, 0)


def _with_noise(runner: Runner, table: Table, paths: int, critical: float) -> Table | None:
    """The table with its noise, or None if it does not hold at the natural size of the data."""
    random = runner.random(4, table.count)
    x, point = random.standard_normal((2, paths, runner.data.size), np.float32)
    x, point = x * np.float32(table.before.sigma[0] + 1e-3), np.sign(point)
    # A point that wobbles keeps a stage apart from the end of its step.
    sizes = 0.4 + 0.1 * np.cos(table.rows)
    run = runner.run(
        x, table.count, lambda call, rows: np.float32(sizes[min(call, table.calls)]) * point[rows]
    )
    if not _same_calls(run, table):
        return None
    inputs, noise = np.stack([x.ravel(), point.ravel()]).astype(float), _states(run)
    rounding = table.rounding + _SINGLE_ROUNDING * _scale(noise)
    noise -= np.column_stack([table.start, table.weights @ sizes]) @ inputs
    # If the coefficients hold, what they leave is uncorrelated with the inputs.
    leftovers = (inputs / _rms(inputs)[:, None]) @ noise.T / x.size
    if not (np.abs(leftovers) <= critical * _rms(noise) / np.sqrt(x.size) + rounding).all():
        return None

    noise[1:] -= table.kept[1:, None] * noise[:-1]
    added = np.diag(_rms(noise) ** 2)
    if table.remembers:  # Stages may share their noise, and so may steps that share predictions.
        for lag in range(1, min(table.stages + 1, table.calls) + 1):
            shared = np.einsum("rn,rn->r", noise[lag:], noise[:-lag]) / x.size
            added += np.diag(shared, lag) + np.diag(shared, -lag)
    carried = solve_feedback(np.diag(table.kept[1:], -1), np.eye(len(added)))
    draws = _draws(noise, 30 * rounding, x.shape)
    return dataclasses.replace(table, carried=carried, added=added, samples=x.size, draws=draws)


def _by_regression(runner: Runner, table: Table, paths: int) -> Table | None:
    """Each state regressed on the last few states and predictions, which are random."""
    random, calls = runner.random(2, table.count), table.calls
    # Without noise, a small start keeps the rounding of a network small too.
    size = max(table.before.alpha[0], 0.05) + (table.before.sigma[0] if table.noisy else 0)
    x = size * random.standard_normal((paths, runner.data.size))
    # Call i predicts the rows from i on of one pool, which is cheaper than a draw for each call.
    pool = random.uniform(0.4, 0.8, (paths + calls, x.shape[1]))
    pool *= random.choice([-1, 1], pool.shape)
    run = runner.run(x, table.count, lambda call, rows: pool[min(call, calls) :][rows])
    if not _same_calls(run, table):
        return None
    series = np.empty((2 * calls + 2, x.size))  # x, then each state followed by its prediction.
    series[0], series[1::2] = x.astype(np.float32).ravel(), _states(run)
    series[2::2] = [pool[call : call + paths].ravel() for call in range(calls)]
    if not np.isfinite(series).all():
        return None

    memory = max(table.stages + 1, 4)
    (short_fit, short_residual), (long_fit, long_residual) = _regress(series, (1, memory))
    # Older terms gain a little by chance, and more by undoing a network's rounding.
    gain = np.quantile(short_residual / long_residual - 1, 0.8)
    remembers = bool(gain > (10 * memory / x.size + 1e-3 if table.noisy else 3))
    fit, residual = (long_fit, long_residual) if remembers else (short_fit, short_residual)
    rounding = HALF_ROUNDING * _rms(series[1::2])
    if not table.noisy and (np.sqrt(residual) > rounding).any():
        return None

    carried = solve_feedback(fit[:, 1::2], np.eye(calls + 1))
    start, weights = carried @ fit[:, 0], carried @ fit[:, 2::2]
    kept = np.append(short_fit[0, 0], np.diag(short_fit[:, 1::2], -1))
    if remembers:
        effects = np.column_stack([size * start, weights, np.zeros_like(start)])
        kept[1:] = _kept(np.cumsum(effects[:, ::-1], axis=1)[:, ::-1], table.stages)[1:]
    first = min(_DRAWS_KEPT, calls)
    noise = series[1 : 2 * first : 2] - fit[:first, : 2 * first] @ series[: 2 * first]
    return dataclasses.replace(
        table,
        start=start,
        weights=weights,
        kept=kept,
        remembers=remembers,
        carried=carried,
        added=np.diag(residual),
        fitted=True,
        samples=x.size,
        draws=_draws(noise, 2 * rounding[:first], x.shape) if table.noisy else (),
    )


def _regress(series: States, memories: tuple[int, ...]) -> list[tuple[np.ndarray, Column]]:
    """For each memory in calls: each state's weights on `series`, and the variance that is left."""
    rows, samples = len(series) // 2, series.shape[1]
    fits = [(np.zeros((rows, len(series) + 1)), np.zeros(rows)) for _ in memories]
    for row, own in enumerate(range(1, len(series), 2)):
        window = series[max(own - 2 * max(memories), 0) : own + 1]
        gram = window @ window.T
        norms = np.sqrt(np.diag(gram)) + TINY
        gram /= np.outer(norms, norms)
        for (weights, residual), memory in zip(fits, memories, strict=True):
            terms = min(2 * memory, own)
            used = slice(-1 - terms, -1)
            found = np.linalg.lstsq(gram[used, used], gram[used, -1], 1e-12)[0]
            weights[row, own - terms : own] = found * norms[-1] / norms[used]
            residual[row] = max(1 - found @ gram[used, -1], 1e-14) * norms[-1] ** 2 / samples
    return fits


def _from_before_churn(runner: Runner, table: Table) -> Table:
    """Churn adds noise before the first call, which then names a time above that of the start."""
    in_sigma = not runner.schedule.signal_decays or table.unscaled[0]
    if not (table.churns and in_sigma) or runner.inverts or table.start_time == runner.t_start:
        return table
    old_noise = np.sqrt(max(table.sigma[0] ** 2 - table.fresh[0] ** 2, 0))
    time = runner.schedule.time_at_level(quotient(old_noise, table.alpha[0]))
    return dataclasses.replace(table, start_time=float(time))


def _draws(
    noise: States, least: Column, shape: tuple[int, ...]
) -> tuple[tuple[int, np.ndarray], ...]:
    """The first steps' noise that is well above rounding, at unit size."""
    sizes = _rms(noise)
    rows = np.flatnonzero(sizes > least)[:_DRAWS_KEPT].tolist()
    return tuple((row, (noise[row] / sizes[row]).astype("f4").reshape(shape)) for row in rows)


def _same_calls(run: Run, table: Table) -> bool:
    return run.calls is not None and [call.at.time for call in run.calls] == list(table.times[:-1])


def _states(run: Run) -> States:
    assert run.calls is not None
    return np.array([*(call.states.ravel() for call in run.calls), run.ends.ravel()], float)


def _scale(states: np.ndarray) -> Column:
    """The size at which each state was rounded. A step that cancels much keeps the old rounding."""
    sizes = _rms(states)
    return np.maximum(sizes, previous(sizes))


def _rms(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(len(rows), -1)
    return np.sqrt(np.einsum("rn,rn->r", flat, flat) / flat.shape[1])
