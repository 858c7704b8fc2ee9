"""Printing, progress and figures."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import vpsde_jax as vp

_FIGURE_TYPES = (".png", ".svg", ".pdf")


def tolerate_any_console() -> None:
    """A stream that is closed, or lacks σ, must not turn a pass into a crash."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")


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

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def require_writable(path: Path | None) -> None:
    """Refuse before the work is done, not after."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: give a file's name, in a folder that exists.")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` only once it is written in full."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        yield path  # A device or a pipe cannot be replaced.
        return
    partial = target.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def new_figure(path: Path | None, columns: int) -> list[Any]:
    """Axes for `save_figure`, or none if no figure is wanted."""
    if path is None:
        return []
    require_writable(path)
    if path.suffix.lower() not in _FIGURE_TYPES:
        raise ValueError(f"--plot takes a file ending in {', '.join(_FIGURE_TYPES)}, not {path}.")
    try:
        return vp.plot.subplots(columns)
    except ImportError as error:
        raise ValueError(f"--plot cannot draw: {error}") from None


def save_figure(axes: list[Any], path: Path) -> None:
    with whole_file(path) as partial:
        axes[0].figure.savefig(partial, dpi=130)
