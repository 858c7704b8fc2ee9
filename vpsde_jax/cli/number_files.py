"""Numbers from a .npy file or from plain text."""

import re
from pathlib import Path

import numpy as np

from .._core.file_formats import naming_other_formats
from .._files.sample_file import SampleFile

MAX_BYTES = 64 * 2**20
_COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"  # Spreadsheets' errors, such as #REF!, are not comments.
_AMBIGUOUS = {
    r'\A"?0"? *\n\s*\S': "may start with pandas' header, 0. Delete it, or write 0.0",
    r"#[A-Z].*": "holds a spreadsheet error. Give that cell a number",
    r"\[[^\[]*\[": "has nested lists, perhaps pairs. Give one flat list, or a .npy file",
    r'(?<![^\s;"])-?\d+,\d+([\s;"]|, )': "may use a decimal comma. Write 1.5, or [1, 5] for two",
    r'(?m)^ *[,;]|[,;] *[,;]|""|\d\t\t+[-.\d]': "has an empty cell. Fill it or delete it",
    r"[,;][^,;\n]+[,;] *\n\s*\Z": "ends in an empty cell. Fill it or delete it",
    r'\d[" \t,;]*\n\s*\n[ \t"]*[-.\d]': "is followed by an empty cell or line. Fill or delete it",
}


def read_numbers(path: Path) -> np.ndarray:
    with naming_other_formats(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is over the limit of 64 MiB for a list of numbers.")
        if path.suffix.lower() == ".npy":
            return SampleFile(path).whole()
        try:
            return parse_numbers(path.read_text(encoding="utf-8-sig") + "\n", str(path))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, or as .npy.") from None


def read_data_set(path: Path) -> np.ndarray:
    """As `read_numbers`, but a .npy file may be as large as memory allows."""
    return SampleFile(path).whole() if path.suffix.lower() == ".npy" else read_numbers(path)


def parse_numbers(text: str, source: str) -> np.ndarray:
    """One row, one column or one bracketed list, with # comments."""
    text = re.sub(_COMMENT, "#", text)
    for pattern, cause in _AMBIGUOUS.items():
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"{source}, at line {line}, {cause}.")
    text = text.replace("#", "").strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].replace("\n", " ")
    lines = [line.strip().rstrip(",;") for line in text.splitlines()]
    if not any(lines):
        raise ValueError(f"{source} holds no numbers.")
    separator = next((mark for mark in ";," if mark in text), None)
    try:
        table = np.loadtxt(lines, delimiter=separator, quotechar='"', ndmin=2)
    except ValueError as error:
        cause = str(error).partition(" at row")[0]
        raise ValueError(
            f"{source} is not one row or column of numbers: {cause}. Start a heading with #. "
            "A diffusers config must be named *.json."
        ) from None
    if min(table.shape) > 1:
        raise ValueError(f"{source} has {table.shape[1]} columns. Give the values alone.")
    return table.ravel()
