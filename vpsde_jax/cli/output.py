"""Printing, progress and figures."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import vpsde_jax as vp

from .output_files import whole_file
from .stopping import undone_on_stop

_FIGURE_TYPES = (".png", ".svg", ".pdf")


def tolerate_any_console() -> None:
    """A stream that is closed, or lacks σ, must not turn a pass into a crash."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def show(text: str, data: dict[str, Any], as_json: bool) -> None:
    # A reader that stops early, such as head, must not change the exit status.
    with contextlib.suppress(BrokenPipeError):
        print_line(json.dumps(data, allow_nan=False, indent=2) if as_json else text, sys.stdout)


def print_line(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python would flush the stream again on exit, and replace the status when that failed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error if that is a terminal, from the first report until the end."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    # The bar hides the terminal's cursor until it stops.
    with undone_on_stop(bar.start, bar.stop):
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def new_figure(path: Path | None, columns: int) -> list[Any]:
    """Axes for `save_figure`, or none if no figure is wanted."""
    if path is None:
        return []
    if path.suffix.lower() not in _FIGURE_TYPES:
        raise ValueError(f"--plot takes a file ending in {', '.join(_FIGURE_TYPES)}, not {path}.")
    try:
        return vp.plot.subplots(columns)
    except ImportError as error:
        raise ValueError(f"--plot cannot draw: {error}") from None


def save_figure(axes: list[Any], path: Path) -> None:
    with whole_file(path) as partial:
        axes[0].figure.savefig(partial, dpi=130)
