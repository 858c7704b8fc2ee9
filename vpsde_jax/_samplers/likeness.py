"""Whether two samplers are the same, and which reference a sampler is or is nearest to."""

from functools import partial
from typing import Any

import numpy as np

from . import references
from .evidence import Evidence
from .exactness import OnAPoint
from .model import ExactModel
from .outcome import Fault
from .reading import read_coefficients
from .runner import Sampler
from .table import Column, Table

_ROUNDING = 3e-4  # Between a float32 table of ᾱ and its float64 twin.


def difference(evidence: Evidence, like: Evidence) -> Fault | None:
    """The first call at which the samplers part, at the first count at which they do."""
    for count in evidence.judged:
        found, wanted = evidence.measurement(count), like.measurement(count)
        if found is None or wanted is None:
            if found is not wanted:
                return Fault("like", count, "only one of the sampler and `like` takes this count")
            continue
        tables = evidence.table(count), like.table(count)
        if tables[0] is not None and tables[1] is not None:
            if (fault := _between_tables(tables[0], tables[1], evidence.critical)) is not None:
                return fault
        elif evidence.stochastic or like.stochastic:
            raise ValueError(
                "like needs two samplers that have tables of coefficients, or two that draw no "
                "noise. These choose their steps by the state, or are far from linear."
            )
        # Clipping and its kin show only on the mixture.
        if not (evidence.stochastic or like.stochastic):
            apart = np.abs(found.errors - wanted.errors).mean()
            half = any(table is not None and table.fitted for table in tables)
            if not apart <= (0.05 if half else 10 * _ROUNDING):
                return Fault("like", count, f"it ends {apart:.2g}σ from `like` on the mixture")
    return None


def _between_tables(table: Table, like: Table, critical: float) -> Fault | None:
    clock, rows = table.clock, min(table.calls, like.calls) + (table.calls == like.calls)
    level, wanted = table.level[:rows], like.level[:rows]
    other_time = ~np.isclose(level, wanted, _ROUNDING, 0) & ~np.isclose(
        table.times[:rows], like.times[:rows], 1e-5, 1e-7
    )
    other_step = _step_distances(table, like, rows, critical) > 1
    # Two estimates of a std, each with a variance of 1/2N.
    error = np.maximum(table.fresh[:rows], like.fresh[:rows]) * np.sqrt(
        0.5 / table.numbers + 0.5 / like.numbers
    )
    slack = (
        _ROUNDING * table.sigma[:rows]
        + 4 * table.rounding[:rows]
        + (table.fitted or like.fitted) * 10 * error
    )
    gap = table.fresh[:rows] - like.fresh[:rows]
    scores = (gap - np.clip(gap, -slack, slack)) / np.maximum(error, 1e-100)
    other_noise = np.abs(scores) > critical
    if abs(scores.sum()) > critical * np.sqrt(rows) and not other_noise.any():
        other_noise[np.abs(scores).argmax()] = True
    if not (different := other_time | other_step | other_noise).any():
        diagnosis = f"it calls the model {table.calls} times, and `like` {like.calls} times"
        return None if table.calls == like.calls else table.fault("like", diagnosis, rows)
    row = int(different.argmax())
    where = f"call {row + 1}" if row < table.calls else "the result"
    if other_time[row]:
        mine, theirs = (clock.describe(each.times[row]) for each in (table, like))
        words = f"it names {mine}, and `like` {theirs}"
    elif other_noise[row]:
        mine, theirs = (f"{each.fresh[row]:.4g}" for each in (table, like))
        words = f"the step before it adds noise of {mine}, and in `like` {theirs}"
    else:
        mine, theirs = (
            f"{each.kept[row]:.5g} on the state and {_in_words(each.step_weights[row, :row])} on "
            "the last predictions"
            for each in (table, like)
        )
        words = f"the step before it has {mine}, and in `like` {theirs}"
    return table.fault("like", f"it parts from `like` at {where}: {words}", row)


def _in_words(weights: Column) -> str:
    return ", ".join(f"{weight:.5g}" for weight in np.round(weights[-3:], 7) + 0.0) or "nothing"


def _step_distances(table: Table, other: Table, rows: int, critical: float) -> Column:
    """How far each step's coefficients are from the other's, over what rounding or a fit allows."""
    weights = np.abs(table.step_weights[:rows, :rows] - other.step_weights[:rows, :rows]).max(
        axis=1
    )
    kept = np.abs(table.kept[:rows] - other.kept[:rows]) * table.before[2][:rows]
    fits = np.hypot(table.coefficient_error[:rows], other.coefficient_error[:rows])
    slack = 4 * (table.rounding[:rows] + other.rounding[:rows]) + critical * fits * (
        2 + 4 * table.remembers
    )
    size = np.abs(table.step_weights[:rows]).sum(axis=1) + table.alpha[:rows]
    spread = np.abs(table.kept[:rows]) * table.before[2][:rows] + table.sigma[:rows]
    return np.maximum(weights / (slack + _ROUNDING * size), kept / (slack + _ROUNDING * spread))


def nearest_reference(evidence: Evidence, point: OnAPoint) -> tuple[str, bool] | None:
    """The name of the nearest reference that makes the same calls, and whether it is the same."""
    table, runner = point.table, evidence.runner
    if runner.inverts:
        return None
    eta = min(round(np.nan_to_num(point.eta), 2), 1.0)
    eta = 1.0 if table.noisy and point.like_ddpm[point.descends].all() else eta
    names = {0.0: "DDIM", 1.0: "DDPM, or ancestral sampling"}
    ddim = names.get(eta, f"DDIM with η = {eta:g}")
    methods: dict[str, Sampler] = {ddim: partial(references.ddim, eta=eta)}
    if table.remembers:
        methods = {"EDM's Heun": references.heun, "DPM-Solver++(2M)": references.dpmpp_2m} | methods
    elif not point.exact:
        methods["Euler–Maruyama"] = references.euler_maruyama
    grid = np.unique(np.clip(table.times, runner.t_end, runner.clock.latest))
    distances = {}
    for name, method in methods.items() if len(grid) > 2 else ():
        on_the_grid = runner.with_sampler(partial(_on_grid, method, grid))
        other, rows = read_coefficients(on_the_grid, table.count, table.calls), table.calls
        if (
            other is not None
            and other.calls >= rows
            and np.allclose(other.times[:rows], table.times[:rows])
        ):
            distances[name] = _step_distances(table, other, rows, evidence.critical).max()
    if not distances:
        return None
    name = min(distances, key=distances.__getitem__)
    return name, distances[name] <= 1


def _on_grid(method: Sampler, grid: np.ndarray, model: ExactModel, x: np.ndarray, _: int) -> Any:
    return method(model, x, grid)
