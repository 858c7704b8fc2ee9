"""One row or one column of numbers, as typed in an option or a file."""

import re

import numpy as np


def parse_numbers(text: str) -> np.ndarray:
    """Numbers with one kind of separator: lines, commas, semicolons or spaces."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].replace("\n", " ")  # Only a bracketed list may wrap.
    lines = [line.strip().removesuffix(",").removesuffix(";") for line in text.splitlines()]
    if not any(lines):
        raise ValueError("it holds no numbers. Give at least one.")
    _refuse_ambiguous(text)
    separator = next((mark for mark in ";," if mark in text), None)
    try:
        table = np.loadtxt(lines, delimiter=separator, comments=None, quotechar='"', ndmin=2)
    except ValueError as error:
        # NumPy's row numbers leave out comments, so they would mislead.
        cause = str(error).partition(" at row")[0]
        raise ValueError(
            f"{cause}. Give one row or column of plain numbers, and start a heading with #. "
            "A diffusers config must be named *.json."
        ) from None
    if min(table.shape) > 1:
        raise ValueError(
            f"it has {table.shape[1]} columns, and one may be an index. Give one row or one column."
        )
    return table.ravel()


def flattened(values: np.ndarray) -> np.ndarray:
    """A number, a row or a column as a list. Any other shape is kept, to be refused."""
    return np.atleast_1d(np.squeeze(values))


def _refuse_ambiguous(text: str) -> None:
    if text.lstrip().startswith("["):
        raise ValueError("nested lists may be pairs or a grid. Give one flat list, or a .npy file.")
    if re.search(r'^ *[,;]|[,;] *[,;]|\d\t\t+[-.\d]|""', text, re.MULTILINE):
        raise ValueError("it has an empty cell. Fill it or delete it.")
    tight_comma, other_separator = (
        re.search(r"\d,\d", text),
        re.search(r'[;"]|\d,?[ \t]+[-\d]', text),
    )
    if tight_comma and other_separator and "." not in text:
        raise ValueError("it seems to use decimal commas. Write 1.5, -2.5 with decimal points.")
