"""Say what a file is when it cannot be read, and how to get its numbers out. Nothing is loaded."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 4096


class _Format(NamedTuple):
    suffixes: tuple[str, ...]
    start: bytes  # A pattern for the first bytes.
    explanation: str


_FORMATS = (
    _Format(
        (),
        rb"version https://git-lfs",
        "a Git LFS pointer. Run `git lfs pull` to fetch the file itself.",
    ),
    _Format(
        (".pt", ".pth", ".ckpt"),
        rb"PK.{28,300}/data\.pkl",
        "a PyTorch file, which is a pickle, and pickles are never loaded. Take the tensor from "
        "torch.load(file), and save it with "
        "np.save('values.npy', tensor.double().numpy(force=True)).",
    ),
    _Format(
        (".safetensors",),
        rb'.{4}\x00{4}\{"',
        "a safetensors file. Take the tensor from safetensors.torch.load_file(file), and save it "
        "with np.save('values.npy', tensor.double().numpy()).",
    ),
    _Format(
        (),
        rb"\x80[\x02-\x05]",
        "a Python pickle, and pickles are never loaded. Load it where you trust it, and save the "
        "array with np.save.",
    ),
    _Format(
        (".yaml", ".yml"),
        rb"(?:#[^\n]*\n|\s)*(?:---\s|\w+:\s)",
        "YAML, whose fields mean different things in different code bases. Save the numbers that "
        "your code builds from it, such as its betas, with np.save. If it has diffusers' fields, "
        "write them to a .json file with json.dump.",
    ),
    _Format(
        (".xlsx", ".xls", ".ods"),
        rb"PK.{28}\[Content_Types\]",
        "a spreadsheet. Export the one column of numbers as CSV, or save it with np.save.",
    ),
)


@contextlib.contextmanager
def naming_other_formats(path: Path) -> Iterator[None]:
    """If reading fails on a file of a well-known format, say that instead."""
    try:
        yield
    except ValueError:
        if (known := _format_of(path)) is None:
            raise
        raise ValueError(f"{path} is {known.explanation}") from None


def _format_of(path: Path) -> _Format | None:
    if not path.is_file():
        return None  # A pipe cannot be read twice.
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    by_content = [known for known in _FORMATS if re.match(known.start, head, re.DOTALL)]
    by_name = [known for known in _FORMATS if path.suffix.lower() in known.suffixes]
    return next(iter(by_content + by_name), None)
