"""An option's text as a schedule, a solver, a grid or an array.

Names match whatever their case, hyphens and underscores. Text that is both a name and a file's name
is the name, and text that is both numbers and a file's name is the numbers.
"""

import contextlib
import inspect
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
lazy import diffrax

import vpsde_jax as vp

from .._core.inputs import Numbers, as_count
from .._schedules.base import as_save_times
from .._schedules.diffusers_config import find_config
from .._schedules.discrete import MAX_ENTRIES
from .._schedules.time_grid import Spacing
from .number_files import parse_numbers, read_numbers


def _ddpm(beta_start: float = 1e-4, beta_end: float = 0.02, steps: float = 1000) -> vp.Discrete:
    count = as_count(int(steps) if float(steps).is_integer() else steps, "steps", MAX_ENTRIES)
    return vp.Discrete(np.linspace(beta_start, beta_end, count))


# What may stand before a colon in --schedule. Parameters follow these, ...
_SCHEDULES: dict[str, Callable[..., vp.Schedule]] = {
    "linear": vp.Linear,
    "scaled-linear": vp.ScaledLinear,
    "cosine": vp.Cosine,
    "sigmoid": vp.Sigmoid,
    "ddpm": _ddpm,
    "ve": vp.VE,
    "edm": vp.EDM,
    "rectified-flow": vp.RectifiedFlow,
    "flow": vp.RectifiedFlow,
}
# ... another schedule follows these, and a file follows these.
_WRAPPERS: dict[str, Any] = {"sub-vp": vp.SubVP, "unscaled": vp.Unscaled}
_TABLES: dict[str, Any] = {"betas": vp.Discrete, "alphas-cumprod": vp.Discrete.from_alphas_cumprod}

# diffrax's solvers whose step is affine, and our own Exact.
_SOLVERS = """
    Euler Heun Midpoint Ralston EulerHeun ItoMilstein StratonovichMilstein SEA ShARK SRA1
    GeneralShARK SlowRK SPaRK Bosh3 Tsit5 Dopri5 Dopri8 ReversibleHeun Exact
""".split()  # noqa: SIM905

# The signs that a table holds something other than betas. A β above the first erases nearly all of
# the signal in one step. Three quarters of the way along, DDPM keeps ᾱ = 3e-3 and the cosine
# schedule 0.14, well above the second. Betas below the third merely run for long, as DDPM's do
# over 4000 steps.
_ERASING_BETA, _NO_SIGNAL, _LARGE_BETA = 0.9, 1e-4, 0.3


def parse_schedule(text: str) -> vp.Schedule:
    """A name with optional parameters, a wrapper around another schedule, or a path."""
    name, _, rest = text.partition(":")
    if known := _match(name, _SCHEDULES):
        return _with_parameters(known, rest)
    if wrapper := _match(name, _WRAPPERS):
        # Nothing, a number or name=value: the wrapper is then around linear.
        is_parameters = re.match(r"[\s\[]*($|[-+]?\.?\d|[\w-]+\s*=)", rest)
        inner = f"linear:{rest}" if is_parameters and not os.path.exists(rest) else rest
        return _WRAPPERS[wrapper](parse_schedule(inner))
    if rest and (column := _match(name, _TABLES)):
        return _read_table(as_path(rest), column)
    path = as_path(text)
    if not text or not os.path.exists(path):
        raise ValueError(
            f"{text!r} is neither a file nor one of the schedules "
            f"{', '.join([*_SCHEDULES, *_WRAPPERS])}, betas:FILE or alphas-cumprod:FILE."
        )
    if path.is_dir() or (path.suffix.lower() == ".json" and not _holds_a_list(path)):
        return vp.from_diffusers(path)
    table = _read_table(path, "betas")
    if likeness := _likeness_to_another_column(np.asarray(table.betas)):
        raise ValueError(
            f"{path} {likeness}, and as betas it would erase the signal early. Give a file of ᾱ as "
            f"alphas-cumprod:FILE or, if these are betas, write betas:{path}."
        )
    return table


def _with_parameters(name: str, text: str) -> vp.Schedule:
    names = list(inspect.signature(_SCHEDULES[name]).parameters)
    wanted = f"the numbers {', '.join(names)}, in order or as name=value" if names else "no numbers"
    usage = ValueError(f"{name} takes {wanted}, not {text!r}.")
    in_order, values = dict(enumerate(names)), {}
    for position, word in enumerate(split_list(re.sub(r"\s*=\s*", "=", text))):
        label, _, value = word.rpartition("=")
        parameter = _match(label, names) if label else in_order.get(position)
        if parameter is None or parameter in values:
            raise usage
        try:
            values[parameter] = float(value)
        except ValueError:
            raise usage from None
    return _SCHEDULES[name](**values)


def _holds_a_list(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(io.DEFAULT_BUFFER_SIZE).lstrip().startswith("[")


def _read_table(path: Path, column: str) -> vp.Discrete:
    values = np.atleast_1d(read_numbers(path).squeeze())
    try:
        return _TABLES[column](values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _likeness_to_another_column(betas: np.ndarray) -> str | None:
    """Every column of a schedule lies in [0, 1], so the wrong one would pass for betas."""
    if betas.size < 3:
        return None
    if betas[0] > _ERASING_BETA:
        return f"starts at {betas[0]:g}, like alphas or alphas_cumprod"
    # Would the last steps, or the last quarter, have no signal left to remove?
    erased_early = np.prod(1 - betas[: 3 * betas.size // 4]) < _NO_SIGNAL
    if betas[-3] > _ERASING_BETA or (erased_early and betas.max() > _LARGE_BETA):
        return f"rises to {betas.max():g}, like 1 - alphas_cumprod or its square root"
    return None


def parse_solver(text: str) -> Any:
    name = _choose("solver", text, _SOLVERS)
    return vp.Exact() if name == "Exact" else getattr(diffrax, name)()


def parse_spacing(text: str) -> Spacing:
    return _choose("spacing", text, get_args(Spacing))


def spaced_steps(
    schedule: vp.Schedule, count: int, spacing: Spacing, ts: Numbers | None
) -> int | np.ndarray:
    """What --steps and --spacing stand for: steps up to the last of `ts`, or the usual end."""
    if spacing == "uniform":
        return count
    end = None if ts is None else float(as_save_times(schedule, ts, np.float64)[-1])
    return count if end == 0 else vp.time_grid(schedule, count, spacing, t_max=end)


def parse_array(text: str, option: str) -> np.ndarray:
    """One number, a list of numbers, or a file of them."""
    try:
        return np.squeeze(parse_numbers(text, "it"))
    except ValueError as error:
        # Path.is_file would raise on a list of numbers that is too long for a name.
        if not os.path.isfile(as_path(text)):
            raise ValueError(
                f"{option} takes numbers such as 0.1,0.5 or a file. There is no file {text!r}, "
                f"and as numbers, {error}"
            ) from None
    return read_numbers(as_path(text))


def parse_times(text: str) -> np.ndarray:
    times = np.atleast_1d(parse_array(text, "--ts").squeeze())
    if times.ndim != 1:
        raise ValueError(f"--ts has shape {times.shape}. Give one row or one column of times.")
    return times


def parse_counts(text: str) -> list[int]:
    try:
        return [int(word) for word in split_list(text)]
    except ValueError:
        raise ValueError(f"--steps takes whole numbers such as 16,32,64, not {text!r}.") from None


def split_list(text: str) -> list[str]:
    """Empty items stay, since dropping one would shift the rest."""
    items = text.strip("[] ").removesuffix(",")
    return re.split(r"\s*,\s*|\s+", items) if items else []


def files_named(text: str) -> Iterator[Path]:
    """Every file that an option may read: what its text names, whole or after any colon."""
    parts = text.split(":")
    for start in range(len(parts)):
        # For a model's folder this is its config. It raises where there is no such file.
        with contextlib.suppress(OSError):
            yield find_config(as_path(":".join(parts[start:])))


def as_path(text: str | Path) -> Path:
    """A shell does not expand the ~ in betas:~/file, or in --x0=~/file."""
    return Path(os.path.expanduser(text))


def _match(text: str, names: Iterable[str]) -> str | None:
    """The name that `text` spells, if any."""

    def letters(word: str) -> str:
        return re.sub(r"[-_ ]", "", word).lower()

    return next((name for name in names if letters(name) == letters(text)), None)


def _choose(kind: str, text: str, names: Iterable[str]) -> Any:
    if (name := _match(text, names)) is None:
        raise ValueError(f"There is no {kind} named {text!r}. Choose from {', '.join(names)}.")
    return name
