"""What a command puts out: a report, files, a figure and its progress.

A file is written whole or not at all, and never over an input or over another output.
"""

import contextlib
import dataclasses
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import Progress

import vpsde_jax as vp

from .options import Command
from .parsing import files_named
from .process import STATUS_OF_VERDICT, Result, undone_on_stop

# The options that may name a file to read, and those that name one to write.
_INPUTS = ("schedule", "compare", "x0", "ts", "data", "source")
_OUTPUTS = ("output", "csv", "plot")
_FIGURE_TYPES = (".png", ".svg", ".pdf")
_DOTS_PER_INCH = 130


def result_of(report: "vp.Report", **typed: Any) -> Result:
    """The `typed` options lead its settings. They are shorter than the key and grid they make."""
    others = {name: value for name, value in report.settings.items() if name not in typed}
    report = dataclasses.replace(report, settings=typed | others)
    return Result(str(report), report.to_dict(), STATUS_OF_VERDICT[report.verdict])


def prepare_outputs(options: Command, panels: int) -> list[Any]:
    """Refuse a bad output before the work is done, not after. Return the Axes for any `--plot`."""
    given = {name: value for name, value in vars(options).items() if value is not None}
    inputs = [path for name in _INPUTS if name in given for path in files_named(str(given[name]))]
    outputs = {name: given[name] for name in _OUTPUTS if name in given}
    for name, path in outputs.items():
        _require_safe(f"--{name}", path, inputs)
    for (name, path), (other_name, other) in itertools.combinations(outputs.items(), 2):
        if _same_output(path, other):
            raise ValueError(
                f"--{name} {path} and --{other_name} {other} name one file, so one output would "
                "be lost. Give them different names."
            )
    try:
        return vp.plot.subplots(panels) if "plot" in outputs else []
    except ImportError as error:
        raise ValueError(f"--plot cannot draw: {error}") from None


def _require_safe(option: str, path: Path, inputs: list[Path]) -> None:
    folder, suffix = path.resolve().parent, path.suffix.lower()
    if path.is_dir() or not folder.is_dir():
        raise ValueError(f"Cannot write {path}: give a file's name, in a folder that exists.")
    if not _is_stream(path) and not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {path}: {folder} is read-only. Choose another folder.")
    for source in inputs:
        if path.is_file() and path.samefile(source):
            raise ValueError(f"{option} {path} would overwrite the input {source}. Rename one.")
    if option == "--csv" and suffix in (".npy", ".npz", ".json") and path.exists():
        raise ValueError(f"--csv {path} would replace a file of data. Choose another name.")
    if option == "--plot" and suffix not in _FIGURE_TYPES:
        raise ValueError(f"--plot takes a file ending in {', '.join(_FIGURE_TYPES)}, not {path}.")


def _same_output(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    # On macOS and Windows, names that differ only in case are one file.
    return str(path.resolve()).casefold() == str(other.resolve()).casefold()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary path whose content goes to `path` only once it is written in full."""
    target = path.resolve()
    parent = Path(tempfile.gettempdir()) if _is_stream(path) else target.parent
    # Once the folder is removed, a writer that is still running cannot make the file again.
    folder = parent / f".vpsde-{os.urandom(8).hex()}"
    with undone_on_stop(folder.mkdir, lambda: shutil.rmtree(folder)):
        partial = folder / path.name
        yield partial
        if _is_stream(path):
            with partial.open("rb") as source, path.open("wb") as stream:
                shutil.copyfileobj(source, stream)
        else:
            partial.replace(target)


def _is_stream(path: Path) -> bool:
    """A device or a pipe, which cannot be replaced."""
    return path.exists() and not path.is_file()


def save_figure(axes: list[Any], path: Path) -> None:
    with whole_file(path) as partial:
        axes[0].figure.savefig(partial, dpi=_DOTS_PER_INCH)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A function that shows (done, total) as a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    bar = Progress(console=Console(stderr=True), transient=True)
    # The bar hides the terminal's cursor until it stops.
    with undone_on_stop(bar.start, bar.stop):
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
