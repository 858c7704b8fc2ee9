"""Lists of numbers, as people type them and as spreadsheets, pandas and NumPy save them.

A list is one row, one column or one list in brackets. `np.loadtxt` reads the numbers. The rest of
this file removes what surrounds them, and refuses text that could mean two things: a label read as
a number, or a missing value skipped, would shift a whole schedule without a sign.
"""

import re
from pathlib import Path

import numpy as np

from .._core.files import SampleFile, naming_other_formats

_MOST_TEXT_BYTES = 64 * 2**20  # A limit on work. A .npy file is limited by memory alone.
_COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"  # Spreadsheets' errors, such as #REF!, are not comments.
_FILLER = ' \t,;"'  # All that an empty row may hold.
# A line that starts with a word, unless the word stands for a value.
_HEADING = r'(?i)[ \t"]*(?!(nan?|n/a|nat|null|none|inf|infinity|true|false)\b)[^\W\d]'
_WITHOUT_LABELS = "Save the values alone, as to_csv(header=False, index=False) does"
# Patterns in text whose comments are cut down to a bare #, each with what is wrong.
_AMBIGUOUS = {
    # A first line that starts with a separator, above a line with a label before that separator.
    r'\A(?:"")?([,;\t]).*\n"?\w.*\1': f"has pandas' header and index. {_WITHOUT_LABELS}",
    # The columns 0 and 1, above decimals.
    r"\A0,1\n.*\.": f"has pandas' header. {_WITHOUT_LABELS}",
    r"#[A-Z].*": "holds a spreadsheet error. Give that cell a number",
    r"\[[^\[]*\[": "has nested lists, perhaps pairs. Give one flat list, or a .npy file",
    # 1,5 as a whole line, or set off by a separator other than a bare comma.
    r'(?<![^\s;"])-?\d+,\d+([\s;"]|, )': (
        "may use a decimal comma, or have an index. Write 1.5, or [1, 5] for two numbers"
    ),
    # A separator at the start of a line, two separators before a value, or empty quotes.
    r'(?m)^ *[,;]|[,;] *[,;] *[^\s,;]|""|\d\t\t+[-.\d]': "has an empty cell. Fill it or delete it",
    # A blank line between two numbers.
    r'\d[" \t,;]*\n\s*\n[ \t"]*[-.\d]': "is followed by an empty cell or line. Fill or delete it",
}


def read_numbers(path: Path) -> np.ndarray:
    """The array in a .npy file, or the list in a text file."""
    if path.suffix.lower() == ".npy":
        return SampleFile(path).whole()
    with naming_other_formats(path):
        if path.stat().st_size > _MOST_TEXT_BYTES:
            raise ValueError(f"{path} is over the limit of 64 MiB for text. Save it as .npy.")
        # Numbers are ASCII, so the code page of a heading does not matter.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise ValueError(f"{path} is binary or UTF-16. Save it as UTF-8 text, or as .npy.")
        return _parse_file(text, str(path))


def _parse_file(text: str, source: str) -> np.ndarray:
    """As `parse_numbers`, with any headings above and empty rows below, and no pandas label."""
    lines = re.sub(_COMMENT, "#", text).split("\n")
    while lines and not lines[-1].strip(_FILLER):
        lines.pop()
    start = _first_row(lines)
    # The headings become blank lines, so that an error's line number is the file's.
    values = parse_numbers("\n".join([""] * start + lines[start:] + [""]), source)
    named = start > 0 and bool(lines[start - 1].strip(_FILLER))
    if label := _pandas_label(lines[start:], named):
        raise ValueError(
            f"{source}, at line {start + 1}, may start with pandas' header or index, {label}. "
            f"{_WITHOUT_LABELS}. If it is a value, write {label}.0."
        )
    return values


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
    lines = [line.strip().rstrip(" \t,;") for line in text.splitlines()]
    if not any(lines):
        raise ValueError(f"{source} holds no numbers.")
    separator = next((mark for mark in ";," if any(mark in line for line in lines)), None)
    try:
        table = np.loadtxt(lines, delimiter=separator, quotechar='"', ndmin=2)
    except ValueError as error:
        cause = str(error).partition(" at row")[0]
        raise ValueError(
            f"{source} is not one row or column of numbers: {cause}. {_WITHOUT_LABELS}, or start "
            "a heading with #. A diffusers config must be named *.json."
        ) from None
    if min(table.shape) > 1:
        raise ValueError(
            f"{source} has {table.shape[1]} columns, and one may be an index or a row a header. "
            f"{_WITHOUT_LABELS}, in one column. For several axes, use np.save."
        )
    return table.ravel()


def _first_row(lines: list[str]) -> int:
    """Where the numbers start, below any headings, comments and empty rows."""
    for start, line in enumerate(lines):
        if line.strip(_FILLER + "#") and not re.match(_HEADING, line):
            above = lines[start - 1] if start else ""
            # A line that labels several columns, or has a value beside its words, is no heading.
            holds_more = re.search(r"[,;\t].*\w|\b\d", above)
            # "" is an empty row under a title, but pandas' NaN under a column's name.
            is_missing_value = above == '""' and (start < 2 or " " not in lines[start - 2])
            # Such a line is kept, and so refused.
            return start - 1 if holds_more or is_missing_value else start
    return 0


def _pandas_label(lines: list[str], named: bool) -> str | None:
    """The first number, if it may be the header of a column that is not `named`, or a row's index.

    pandas numbers its labels from 0. It writes the values all as floats, or all as integers.
    """
    is_row = len(lines) == 1
    cells = re.findall(r'[^\s,;"]+', lines[0]) if is_row else [line.strip(' "') for line in lines]
    first, *rest = cells
    # pandas puts no space after a comma.
    if not first.isdigit() or not rest or (", " in lines[0] if is_row else named):
        return None
    is_uniform = len({cell.lstrip("-").isdigit() for cell in rest}) == 1
    return first if is_uniform or (first == "0" and not is_row) else None
