"""Numbers from a .npy file or from plain text."""

import re
from pathlib import Path

import numpy as np

from ..file_formats import naming_other_formats
from ..verify.sample_file import SampleFile

MAX_BYTES = 64 * 2**20


def read_numbers(path: Path) -> np.ndarray:
    """An array from .npy. From text, one number to a line or a list, with # comments."""
    with naming_other_formats(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is over the limit of 64 MiB for a list of numbers.")
        return SampleFile(path).whole() if path.suffix.lower() == ".npy" else _from_text(path)


def _from_text(path: Path) -> np.ndarray:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, or as .npy.") from None
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the file.")
    if (cell := re.search(r"^\W*(#(N/A|NULL!|[A-Z/0]+[!?]))", text, re.MULTILINE)) is not None:
        raise ValueError(f"{path} holds the spreadsheet error {cell[1]}. Give that cell a number.")
    text = re.sub(r"#.*", "", text)
    # A lone 0,5 could be one number or two.
    if "." not in text and re.search(r"\b0,\d", text) and not re.search(r",\d+,", text):
        raise ValueError(f"{path} seems to use decimal commas. Write decimal points.")
    lines = {
        number: words
        for number, line in enumerate(text.splitlines(), 1)
        if (words := re.findall(r"""[^\s,;\[\]"']+""", line))
    }
    values = []
    for number, words in lines.items():
        # Only a bracketed list may wrap: two columns could be an index, or a decimal comma.
        if len(words) > 1 and len(lines) > 1 and not text.lstrip().startswith("["):
            raise ValueError(
                f"{path}, line {number}, has {len(words)} fields: {' '.join(words[:4])!r}. Put one "
                "number on each line, with a decimal point and no index column, or all on one line."
            )
        for word in words:
            try:
                values.append(float(word))
            except ValueError:
                raise ValueError(
                    f"{path}, line {number}: {word[:40]!r} is not a number. Start a heading or a "
                    "comment with #. A diffusers config must be named *.json."
                ) from None
    return np.array(values)
