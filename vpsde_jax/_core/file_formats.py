"""Say what a file is when it cannot be read, and how to get its numbers out. Nothing is loaded."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 4096
_LOAD_AND_SAVE = "Load it yourself, and save its numbers with np.save."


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
        (".pkl", ".pickle"),
        rb"\x80[\x02-\x05]",
        "a Python pickle, and pickles are never loaded. Load it where you trust it, and save the "
        "array with np.save.",
    ),
    _Format(
        (".yaml", ".yml"),
        rb"(?!.*\n[\d.])(?:#[^\n]*\n|\s)*(?:---\s|\w+:\s)",  # With no numbers under it.
        "YAML, whose fields mean different things in different code bases. Save the numbers that "
        "your code builds from it, such as its betas, with np.save. If it has diffusers' fields, "
        "write them to a .json file with json.dump.",
    ),
    _Format(
        (".xlsx", ".xls", ".ods"),
        rb"PK.{28}(\[Content_Types\]|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0",
        "a spreadsheet. Export the one column of numbers as CSV, or save it with np.save.",
    ),
    _Format((), rb"PAR1|ARROW1|FEA1", f"a Parquet or Feather table. {_LOAD_AND_SAVE}"),
    _Format((), rb"\x89HDF|CDF[\x01\x02]", f"an HDF5 or netCDF file. {_LOAD_AND_SAVE}"),
    _Format((), rb"MATLAB \d\.\d MAT", f"a MATLAB file. {_LOAD_AND_SAVE}"),
    _Format((), rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*", f"an image. {_LOAD_AND_SAVE}"),
    _Format(
        (),
        rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar",
        "compressed, or a tar archive. Unpack it first.",
    ),
)
# What NumPy's own files are, to a reader of text.
_ARRAY_FORMATS = (
    _Format((), rb"\x93NUMPY", "a NumPy array. As numbers, it is read if its name ends in .npy."),
    _Format(
        (".npz",),
        rb"PK.{28,300}\.npy",
        "a NumPy .npz archive. Save the one array that you mean, with "
        "np.save('values.npy', np.load(file)[name]).",
    ),
    _Format((), rb"PK\x03\x04", "a zip archive. Unpack it first."),
)


@contextlib.contextmanager
def naming_other_formats(path: Path, reads_arrays: bool = False) -> Iterator[None]:
    """If reading fails on a file of a well-known format, say that instead."""
    try:
        yield
    except ValueError:
        formats = _FORMATS if reads_arrays else _FORMATS + _ARRAY_FORMATS
        if (known := _format_of(path, formats)) is None:
            raise
        raise ValueError(f"{path} is {known.explanation}") from None


def _format_of(path: Path, formats: tuple[_Format, ...]) -> _Format | None:
    if not path.is_file():
        return None  # A pipe cannot be read twice.
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    by_content = [known for known in formats if re.match(known.start, head, re.DOTALL)]
    by_name = [known for known in formats if path.suffix.lower() in known.suffixes]
    return next(iter(by_content + by_name), None)
