"""Samples in a .npy or .npz file, read a few paths at a time and never unpickled.

A file that cannot be read may be of another well-known format. `naming_other_formats` tells that
from its first bytes, and says how to export its numbers.
"""

import contextlib
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from .inputs import require_real
from .memory import require_host_memory


class SampleFile:
    """An array of shape `(paths, ...)` on disk.

    In an .npz file it is the member `samples`, or else the only one besides `ts`, `x0` and `run`.
    """

    def __init__(self, path: Path):
        self.path = path
        self._members: dict[str, str] = {}  # Of an .npz file, by the names of their arrays.
        self._member: str | None = None
        with naming_other_formats(path, reads_arrays=True):
            with self._reading(None) as file:
                magic = file.read(len(npy.MAGIC_PREFIX))
                if magic.startswith(b"PK"):
                    names = zipfile.ZipFile(file).namelist()
                    self._members = {name.lower().removesuffix(".npy"): name for name in names}
                    self._member = self._samples_member()
                elif magic != npy.MAGIC_PREFIX:
                    raise ValueError("it is not a .npy or .npz file, and pickles are never loaded")
            with self._reading(self._member) as file:
                self.shape, self._fortran, self.dtype = _read_header(file)
                self._bytes = math.prod(self.shape) * self.dtype.itemsize
                if self._member is None:
                    _require_one_array(path.stat().st_size - file.tell(), self._bytes)
        require_real(self.dtype, str(path))

    def extra(self, name: str) -> np.ndarray | None:
        """An array stored beside the samples."""
        if name not in self._members:
            return None
        with self._reading(self._members[name]) as file:
            return _read_whole(file, f"its {name}")

    def whole(self) -> np.ndarray:
        """The array, all at once."""
        with self._reading(self._member) as file:
            return _read_whole(file, "its array")

    def chunks(self, paths: int) -> Iterator[np.ndarray]:
        """The samples, `paths` at a time. In Fortran order, each is spread over the file."""
        starts = range(0, self.shape[0], paths)
        with self._reading(self._member) as file:
            if not self._fortran:
                _read_header(file)
                for start in starts:
                    shape = (min(paths, self.shape[0] - start), *self.shape[1:])
                    size = math.prod(shape) * self.dtype.itemsize
                    if len(data := file.read(size)) < size:
                        raise EOFError
                    yield np.frombuffer(data, self.dtype).reshape(shape)
            elif self._member is None:
                for start in starts:
                    # Mapping the file anew lets go of the pages that were read.
                    yield np.array(np.load(self.path, mmap_mode="r")[start : start + paths])
            else:
                require_host_memory("Fortran order", self._bytes, "Use C order, or a .npy file")
                whole = npy.read_array(file, allow_pickle=False)
                yield from (whole[start : start + paths] for start in starts)

    def _samples_member(self) -> str:
        candidates = [name for name in self._members if name not in ("ts", "x0", "run")]
        if "samples" in candidates:
            return self._members["samples"]
        if len(candidates) != 1:
            raise ValueError(f"none of its arrays, {sorted(self._members)}, is named samples")
        return self._members[candidates[0]]

    @contextlib.contextmanager
    def _reading(self, member: str | None) -> Iterator[IO[bytes]]:
        """The file itself, or a member of it. Any failure to read it gets a cause and a remedy."""
        remedy = "Save the numbers again with np.save, or samples with np.savez(file, samples=...)."
        try:
            if member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(member) as stream:
                    yield stream
        except (EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is truncated or damaged. {remedy}") from error
        # zipfile raises RuntimeError for a password, or a compression method that it lacks.
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"Cannot read {self.path}: {error}. {remedy}") from error


def _read_whole(file: IO[bytes], name: str) -> np.ndarray:
    shape, _, dtype = _read_header(file)
    # Whoever reads it goes on to make a copy in float64.
    size = math.prod(shape) * (dtype.itemsize + np.dtype(float).itemsize)
    require_host_memory(f"{name}, of shape {shape},", size, "Use fewer rows")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _require_one_array(stored_bytes: int, array_bytes: int) -> None:
    if stored_bytes < array_bytes:
        raise EOFError
    if stored_bytes > array_bytes:
        raise ValueError(
            "it holds more than one array, as when np.save is called twice on an open file. "
            "Join them with np.concatenate"
        )


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(file)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read(file)
    except SyntaxError, TypeError, tokenize.TokenError:
        raise ValueError("its header is damaged") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"its header is damaged, and gives the shape {shape}")
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if dtype.kind == "V" and dtype.names is None:
        raise ValueError(
            "it holds bytes of no stated type, which is how NumPy saves bfloat16 and float8. "
            "Convert the array with .astype(np.float32), or for this file's bfloat16 use "
            "np.load(file).view(jax.numpy.bfloat16).astype(np.float32)"
        )
    return shape, fortran, dtype


_HEAD_BYTES = 4096
_LOAD_AND_SAVE = "Load it yourself, and save its numbers with np.save."

# What a file is, by a pattern for its first bytes. A zip archive names its first member at byte 30.
_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file itself.",
    rb"PK.{28,300}/data\.pkl": (
        "a PyTorch file, which is a pickle, and pickles are never loaded. Take the tensor from "
        "torch.load(file), and save it with "
        "np.save('values.npy', tensor.double().numpy(force=True))."
    ),
    rb'.{4}\x00{4}\{"': (
        "a safetensors file. Take the tensor from safetensors.torch.load_file(file), and save it "
        "with np.save('values.npy', tensor.double().numpy())."
    ),
    rb"\x80[\x02-\x05]": (
        "a Python pickle, and pickles are never loaded. Load it where you trust it, and save the "
        "array with np.save."
    ),
    # After any comments comes a marker, a key or an item, and no later line starts with a number.
    rb"(?!.*\n[\d.])(?:#[^\n]*\n|\s)*(?:%YAML|---|[\w-]+:|-)\s": (
        "YAML, whose fields mean different things in different code bases. Save the numbers that "
        "your code builds from it, such as its betas, with np.save. If it has diffusers' fields, "
        "write them to a .json file with json.dump."
    ),
    rb"PK.{28}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "a spreadsheet. Export the one column of numbers as CSV, or save it with np.save."
    ),
    rb"PAR1|ARROW1|FEA1": f"a Parquet or Feather table. {_LOAD_AND_SAVE}",
    rb"\x89HDF|CDF[\x01\x02]": f"an HDF5 or netCDF file. {_LOAD_AND_SAVE}",
    rb"MATLAB \d\.\d MAT": f"a MATLAB file. {_LOAD_AND_SAVE}",
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*": f"an image. {_LOAD_AND_SAVE}",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": (
        "compressed, or a tar archive. Unpack it first."
    ),
}
# What NumPy's own files are, to a reader of text.
_ARRAY_FORMATS = {
    rb"\x93NUMPY": "a NumPy array. As numbers, it is read if its name ends in .npy.",
    rb"PK.{28,300}\.npy": (
        "a NumPy .npz archive. Save the one array that you mean, with "
        "np.save('values.npy', np.load(file)[name])."
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it first.",
}


@contextlib.contextmanager
def naming_other_formats(path: Path, reads_arrays: bool = False) -> Iterator[None]:
    """If reading fails on a file of a well-known format, say that instead."""
    try:
        yield
    except ValueError:
        if not path.is_file():
            raise  # A pipe cannot be read twice.
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        formats = _FORMATS if reads_arrays else _FORMATS | _ARRAY_FORMATS
        for pattern, explanation in formats.items():
            if re.match(pattern, head, re.DOTALL):
                raise ValueError(f"{path} is {explanation}") from None
        raise
