"""`vpsde schedule`."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vpsde_jax as vp

from .._core.formatting import Row, format_table, json_ready
from . import output
from .output_files import require_safe_outputs
from .parsing import files_read, parse_schedule, parse_times

_FRACTIONS = np.array([0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1])
_SYMBOLS = {
    "beta": "β",
    "gamma": "γ",
    "alpha": "α",
    "alpha_bar": "ᾱ",
    "sigma": "σ",
    "log_snr": "log-SNR",
}


@jax.enable_x64(True)
def run_schedule(
    first: str | None, second: str | None, ts: str | None, plot: Path | None, as_json: bool
) -> None:
    names = [first or "linear"] + ([] if second is None else [second])
    schedules = [parse_schedule(name) for name in names]
    require_safe_outputs({"--plot": plot}, files_read([first, second], [ts]))
    axes = output.new_figure(plot, 3)
    end = min(float(schedule.t_max) for schedule in schedules)
    times = _FRACTIONS * end if ts is None else parse_times(ts)
    tables = [_rows(schedule, times) for schedule in schedules]
    parts = [
        f"{schedule}\n"
        + format_table([{_SYMBOLS.get(k, k): v for k, v in row.items()} for row in rows])
        for schedule, rows in zip(schedules, tables, strict=True)
    ]
    data: dict[str, Any] = {
        "schedules": [
            {"schedule": repr(s), "rows": rows} for s, rows in zip(schedules, tables, strict=True)
        ]
    }
    if second is not None:
        # Compare at the times of a table, if either is one.
        table, other = sorted(schedules, key=lambda schedule: not isinstance(schedule, vp.Discrete))
        if not isinstance(table, vp.Discrete):
            if table.t_max != other.t_max:
                raise ValueError(
                    f"{table} and {other} end at different times. Give both one t_max."
                )
            table = vp.ddpm.discretize(table, 1000)
        gap = vp.ddpm.gap(table, other)
        parts.append(str(gap))
        data["gap"] = dataclasses.asdict(gap)
    if plot is not None:
        for ax, quantity in zip(axes, ("beta", "alpha_bar", "log_snr"), strict=True):
            labels = [Path(name).name or name for name in names]
            named = dict(
                zip(labels if len(set(labels)) == len(names) else names, schedules, strict=True)
            )
            vp.plot.schedules(named, quantity, ax)  # type: ignore[arg-type]
        output.save_figure(axes, plot)
    output.show("\n\n".join(parts), json_ready(data), as_json)


def _rows(schedule: vp.Schedule, times: np.ndarray) -> list[Row]:
    columns = {
        name: np.asarray(
            vp.marginal(schedule, 0.0, times).std
            if name == "sigma"
            else getattr(schedule, name)(times)
        )
        for name in _SYMBOLS
    }
    return [
        {"t": t} | {name: values[i] for name, values in columns.items()}
        for i, t in enumerate(times)
    ]
