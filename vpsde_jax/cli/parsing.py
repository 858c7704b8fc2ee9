"""Command-line text as schedules, solvers and arrays."""

import inspect
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from .._core.inputs import Numbers, as_count
from .._schedules.base import Schedule, as_save_times
from .._schedules.diffusers_config import find_config, from_diffusers
from .._schedules.discrete import MAX_ENTRIES, Discrete
from .._schedules.processes import (
    EDM,
    VE,
    Cosine,
    Linear,
    RectifiedFlow,
    ScaledLinear,
    Sigmoid,
    SubVP,
    Unscaled,
)
from .._schedules.time_grid import Spacing, time_grid
from .number_files import parse_numbers, read_numbers
from .table_files import TABLES, read_presumed_betas, read_table

if TYPE_CHECKING:
    from .._stepping.solvers import Solver


def _ddpm(beta_start: float = 1e-4, beta_end: float = 0.02, steps: float = 1000) -> Discrete:
    count = as_count(int(steps) if float(steps).is_integer() else steps, "steps", MAX_ENTRIES)
    return Discrete(np.linspace(beta_start, beta_end, count))


_SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "linear": Linear,
    "scaled-linear": ScaledLinear,
    "cosine": Cosine,
    "sigmoid": Sigmoid,
    "ddpm": _ddpm,
    "ve": VE,
    "edm": EDM,
    "rectified-flow": RectifiedFlow,
    "flow": RectifiedFlow,
}
_WRAPPERS: dict[str, Callable[[Schedule], Schedule]] = {"sub-vp": SubVP, "unscaled": Unscaled}
_SOLVERS = [
    "Euler",
    "Heun",
    "Midpoint",
    "Ralston",
    "EulerHeun",
    "ItoMilstein",
    "StratonovichMilstein",
    "SEA",
    "ShARK",
    "SRA1",
    "GeneralShARK",
    "SlowRK",
    "SPaRK",
    "Bosh3",
    "Tsit5",
    "Dopri5",
    "Dopri8",
    "ReversibleHeun",
]


def parse_schedule(text: str | None) -> Schedule:
    """A name with optional parameters, or a path. A name wins; write ./linear for a file."""
    text = "linear" if text is None else text
    name, _, parameters = text.partition(":")
    if (wrap := _look_up(name, _WRAPPERS)) is not None:
        return wrap(parse_schedule(_wrapped(parameters)))
    if (known := _look_up(name, _SCHEDULES)) is not None:
        return _with_parameters(name, known, parameters)
    path = _schedule_path(text)
    if (build := _look_up(name, TABLES)) is not None and parameters:
        return read_table(path, build)
    if not text or not os.path.exists(path):
        raise ValueError(
            f"{text!r} is neither a file nor one of the schedules "
            f"{', '.join([*_SCHEDULES, *_WRAPPERS])}, betas:FILE or alphas-cumprod:FILE."
        )
    if path.is_dir() or (path.suffix.lower() == ".json" and not _holds_a_list(path)):
        return from_diffusers(path)
    return read_presumed_betas(path)


def _holds_a_list(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(io.DEFAULT_BUFFER_SIZE).lstrip().startswith("[")


def _wrapped(text: str) -> str:
    """The schedule that follows a wrapper's name. Parameters alone, or nothing, are linear's."""
    is_parameters = re.match(r"[\s\[]*($|[-+]?\.?\d|[\w-]+\s*=)", text)
    return f"linear:{text}" if is_parameters and not os.path.exists(text) else text


def _schedule_path(text: str) -> Path:
    name, _, rest = text.partition(":")
    return Path(os.path.expanduser(rest if rest and _look_up(name, TABLES) else text))


def files_read(schedules: list[str | None], arrays: list[str | None]) -> list[Path]:
    """The files behind options that `parse_schedule` and `parse_array` have accepted."""
    paths = [Path(text).expanduser() for text in arrays if text and _is_file(text)]
    for text in filter(None, schedules):
        name, _, rest = text.partition(":")
        if _look_up(name, _WRAPPERS) is not None:
            paths += files_read([_wrapped(rest)], [])
        elif _look_up(name, _SCHEDULES) is None:
            paths.append(find_config(_schedule_path(text)))
    return paths


def parse_solver(name: str) -> "Solver":
    # diffrax is slow to import, and `schedule` and most uses of `check` do not need it.
    import diffrax

    from .._stepping.solvers import Exact

    solvers = {name: getattr(diffrax, name) for name in _SOLVERS} | {"Exact": Exact}
    if (solver := _look_up(name, solvers)) is None:
        raise ValueError(f"There is no solver named {name!r}. Choose from {', '.join(solvers)}.")
    return solver()


def parse_spacing(name: str) -> Spacing:
    spacings = {spacing: spacing for spacing in get_args(Spacing)}
    if (spacing := _look_up(name, spacings)) is None:
        raise ValueError(f"There is no spacing named {name!r}. Choose from {', '.join(spacings)}.")
    return spacing


def spaced_steps(
    schedule: Schedule, count: int, spacing: Spacing, ts: Numbers | None
) -> int | np.ndarray:
    """What --steps and --spacing stand for: steps up to the last of `ts`, or the usual end."""
    if spacing == "uniform":
        return count
    end = None if ts is None else float(as_save_times(schedule, ts, np.float64)[-1])
    return count if end == 0 else time_grid(schedule, count, spacing, t_max=end)


def typed_steps(count: int, spacing: Spacing) -> dict[str, Any]:
    """The settings that repeat a run. They are far shorter than the grid that they stand for."""
    return {"steps": count} if spacing == "uniform" else {"steps": count, "spacing": spacing}


def parse_array(
    text: str, option: str, read: Callable[[Path], np.ndarray] = read_numbers
) -> np.ndarray:
    """One number, a list of numbers, or a file of them."""
    try:
        return np.squeeze(parse_numbers(text, "it"))
    except ValueError as error:
        if not _is_file(text):
            raise ValueError(
                f"{option} takes numbers such as 0.1,0.5 or a file. There is no file {text!r}, "
                f"and as numbers, {error}"
            ) from None
    return read(Path(text).expanduser())


def parse_times(text: str) -> np.ndarray:
    times = np.atleast_1d(parse_array(text, "--ts").squeeze())
    if times.ndim != 1:
        raise ValueError(f"--ts has shape {times.shape}. Give one row or one column of times.")
    return times


def _is_file(text: str) -> bool:
    # Path.is_file raises on a long list of numbers, which is too long for a name.
    return os.path.isfile(os.path.expanduser(text))


def parse_counts(text: str) -> list[int]:
    try:
        return [int(word) for word in split_list(text)]
    except ValueError:
        raise ValueError(f"--steps takes whole numbers such as 16,32,64, not {text!r}.") from None


def split_list(text: str) -> list[str]:
    """Empty items stay, since dropping one would shift the rest."""
    items = text.strip("[] ").removesuffix(",")
    return re.split(r"\s*,\s*|\s+", items) if items else []


def _look_up(name: str, table: dict[str, Any]) -> Any:
    def letters(word: str) -> str:
        return re.sub(r"[-_ ]", "", word).lower()

    return {letters(key): value for key, value in table.items()}.get(letters(name))


def _with_parameters(name: str, build: Callable[..., Schedule], text: str) -> Schedule:
    names = list(inspect.signature(build).parameters)
    wanted = f"the numbers {', '.join(names)}, in order or as name=value" if names else "no numbers"
    usage = ValueError(f"{name} takes {wanted}, not {text!r}.")
    values: dict[str, float] = {}
    for position, word in enumerate(split_list(re.sub(r"\s*=\s*", "=", text))):
        label, _, value = word.rpartition("=")
        parameter = (
            _look_up(label, {n: n for n in names})
            if label
            else dict(enumerate(names)).get(position)
        )
        if parameter is None or parameter in values:
            raise usage
        try:
            values[parameter] = float(value)
        except ValueError:
            raise usage from None
    return build(**values)
