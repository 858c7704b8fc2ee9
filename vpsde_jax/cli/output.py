"""Printing, progress, files and exit statuses."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import typer

import vpsde_jax as vp

_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2
_INTERRUPTED = 130
_FIGURE_TYPES = (".png", ".svg", ".pdf")


def with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    """Turn bad input and Ctrl-C into one line and a status."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        for stream in (sys.stdout, sys.stderr):
            # A console that lacks σ must not turn a pass into a crash.
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        try:
            command(**options)
        except (ValueError, OSError, ImportError, MemoryError) as error:
            print(f"Error: {error}", file=sys.stderr)
            if options["as_json"]:
                print(json.dumps({"error": str(error)}))
            raise typer.Exit(_BAD_INPUT) from None
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            raise typer.Exit(_INTERRUPTED) from None

    return run


def show(text: str, data: dict[str, Any], as_json: bool) -> None:
    try:
        print(json.dumps(data, allow_nan=False, indent=2) if as_json else text, flush=True)
    except BrokenPipeError:
        # A reader that stops early, such as head, must not change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def finish(report: "vp.Report", as_json: bool) -> None:
    """Print a report, and exit with its status."""
    show(str(report), report.to_dict(), as_json)
    raise typer.Exit(_STATUSES[report.verdict])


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
    return vp.plot.subplots(columns)


def save_figure(axes: list[Any], path: Path) -> None:
    with whole_file(path) as partial:
        axes[0].figure.savefig(partial, dpi=130)
