"""Files that are written whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .stopping import undone_on_stop


def require_writable(path: Path | None) -> None:
    """Refuse before the work is done, not after."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: give a file's name, in a folder that exists.")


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
