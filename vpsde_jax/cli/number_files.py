"""Numbers from a .npy file or from plain text."""

import re
from pathlib import Path

import numpy as np

from ..file_formats import naming_other_formats
from ..verify.sample_file import SampleFile
from .number_lists import parse_numbers

MAX_BYTES = 64 * 2**20
# What np.loadtxt would misread in a file, or refuse without the cause.
_AMBIGUOUS = {
    r'\A"?0"? *\n\s*\S': "this 0 may be pandas' header. Delete it, or write 0.0",
    r'^ *"?-?\d+,\d+"? *$': "this is two columns or a decimal comma. Write one, with a point",
    r'(^|[,;\t])"?#(N/A|[A-Z/0]+[!?])': "a cell holds a spreadsheet error. Give it a number",
    r'^[^#\n]*\d"? *\n\s*\n *"?[-.\d]': "an empty cell or line follows. Fill it or delete it",
}


def read_numbers(path: Path) -> np.ndarray:
    with naming_other_formats(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is over the limit of 64 MiB for a list of numbers.")
        if path.suffix.lower() == ".npy":
            return SampleFile(path).whole()
        try:
            return _from_text(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, or as .npy.") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _from_text(text: str) -> np.ndarray:
    for pattern, cause in _AMBIGUOUS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"on line {line}, {cause}.")
    return parse_numbers(re.sub(r"#.*", "", text))
