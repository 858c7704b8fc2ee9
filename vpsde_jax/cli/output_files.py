"""Files that are written whole or not at all, and never over an input or each other."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .stopping import undone_on_stop


def require_safe_outputs(outputs: dict[str, Path | None], inputs: list[Path]) -> None:
    """Refuse before the work is done, not after. `outputs` are keyed by their options."""
    given = {option: path for option, path in outputs.items() if path is not None}
    for option, path in given.items():
        _require_writable(path)
        for source in inputs:
            if path.is_file() and path.samefile(source):
                raise ValueError(
                    f"{option} {path} would overwrite the input {source}. Choose another name."
                )
        if option == "--csv" and path.suffix.lower() in (".npy", ".npz", ".json") and path.exists():
            raise ValueError(f"--csv {path} would replace a file of data. Choose another name.")
    for (option, path), (other_option, other) in itertools.combinations(given.items(), 2):
        if _same_output(path, other):
            raise ValueError(
                f"{option} {path} and {other_option} {other} name one file, so one output would "
                "be lost. Give them different names."
            )


def _require_writable(path: Path) -> None:
    folder = _real(path).parent
    if path.is_dir() or not folder.is_dir():
        raise ValueError(f"Cannot write {path}: give a file's name, in a folder that exists.")
    if not _is_stream(path) and not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {path}: {folder} is read-only. Choose another folder.")


def _same_output(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    # On macOS and Windows, names that differ only in case are one file.
    return str(_real(path)).casefold() == str(_real(other)).casefold()


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary path whose content goes to `path` only once it is written in full."""
    target = _real(path)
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


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
