"""`vpsde schedule`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import vpsde_jax as vp

from . import options as o
from . import output
from .output_files import require_safe_outputs

_FRACTIONS = (0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
_SYMBOLS = {
    "beta": "β",
    "gamma": "γ",
    "alpha": "α",
    "alpha_bar": "ᾱ",
    "sigma": "σ",
    "log_snr": "log-SNR",
    "diffusion": "g",
}
_VP_PANELS = ("beta", "alpha_bar", "log_snr")
_OTHER_PANELS = ("alpha_bar", "sigma", "diffusion", "log_snr")
_NO_GAP = "No gap is given: it is defined only between variance-preserving schedules."


def schedule(
    first: o.Schedule = None,
    second: Annotated[
        str | None,
        Option("--compare", help="A second schedule, such as a table's continuous limit."),
    ] = None,
    ts: o.Times = None,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Print a schedule's β, γ, α, ᾱ, σ, log-SNR and g, or compare two."""
    import jax

    from .._core.formatting import format_table, json_ready
    from .parsing import files_read, parse_schedule, parse_times

    names = [first or "linear"] + ([] if second is None else [second])
    with jax.enable_x64(True):
        schedules = [parse_schedule(name) for name in names]
        require_safe_outputs({"--plot": plot}, files_read([first, second], [ts]))
        all_preserve_variance = all(schedule.preserves_variance for schedule in schedules)
        quantities = _VP_PANELS if all_preserve_variance else _OTHER_PANELS
        axes = output.new_figure(plot, len(quantities))
        end = min(float(schedule.t_max) for schedule in schedules)
        times = [end * part for part in _FRACTIONS] if ts is None else parse_times(ts).tolist()
        tables = [_rows(schedule, times) for schedule in schedules]
        gap = _gap(schedules) if second is not None and all_preserve_variance else None
        if plot is not None:
            _draw(names, schedules, dict(zip(quantities, axes, strict=True)))
            output.save_figure(axes, plot)

    parts: list[str] = []
    data: dict[str, Any] = {"schedules": []}
    for process, rows in zip(schedules, tables, strict=True):
        headed = [{_SYMBOLS.get(name, name): value for name, value in row.items()} for row in rows]
        parts.append(f"{process}\n{format_table(headed)}")
        data["schedules"].append({"schedule": repr(process), "rows": rows})
    if gap is not None:
        parts.append(str(gap))
        data["gap"] = dataclasses.asdict(gap)
    elif second is not None:
        parts.append(_NO_GAP)
        data["gap"] = None
    output.show("\n\n".join(parts), json_ready(data), as_json)


def _rows(schedule: "vp.Schedule", times: list[float]) -> list[dict[str, float]]:
    import jax

    # One program compiles several times as fast as one for each column.
    @jax.jit
    def table(schedule: "vp.Schedule", t: jax.Array) -> jax.Array:
        return jax.numpy.stack([getattr(schedule, name)(t) for name in _SYMBOLS], axis=1)

    rows = table(schedule, schedule.checked_times(times, "t", float)).tolist()
    return [
        {"t": t} | dict(zip(_SYMBOLS, row, strict=True)) for t, row in zip(times, rows, strict=True)
    ]


def _gap(schedules: list["vp.Schedule"]) -> "vp.ddpm.Gap":
    """Compare at the times of a table, if either is one."""
    table, other = sorted(schedules, key=lambda schedule: not isinstance(schedule, vp.Discrete))
    if not isinstance(table, vp.Discrete):
        if table.t_max != other.t_max:
            raise ValueError(f"{table} and {other} end at different times. Give both one t_max.")
        table = vp.ddpm.discretize(table, 1000)
    return vp.ddpm.gap(table, other)


def _draw(names: list[str], schedules: list["vp.Schedule"], panels: dict[Any, Any]) -> None:
    labels = [Path(name).name or name for name in names]
    named = dict(zip(labels if len(set(labels)) == len(names) else names, schedules, strict=True))
    for quantity, ax in panels.items():
        vp.plot.schedules(named, quantity, ax)
