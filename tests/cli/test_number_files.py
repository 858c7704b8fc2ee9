"""The reader of lists of numbers, on files as pandas, spreadsheets and people write them."""

import bz2
import gzip
import io
import json
import lzma
import struct
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from command_line import archive, npy
from numpy.testing import assert_allclose, assert_array_equal

from vpsde_jax import from_diffusers
from vpsde_jax._core.files import SampleFile
from vpsde_jax.cli.number_files import read_numbers
from vpsde_jax.cli.parsing import parse_array, parse_schedule, parse_times

BETAS = [1e-5, 0.25, 0.5]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="values.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


# What pandas' to_csv writes, by the object and the options.
LABELLED = {
    "series": ",0\n0,1e-05\n1,0.25\n2,0.5\n",
    "named series": ",betas\n0,1e-05\n1,0.25\n2,0.5\n",
    "named index": "step,betas\n0,1e-05\n1,0.25\n2,0.5\n",
    "series, no header": "0,1e-05\n1,0.25\n2,0.5\n",
    "one value, no header": "0,0.25\n",
    "one value, named index": "step,betas\n0,0.25\n",
    "column 1, no index": "1\n1e-05\n0.25\n0.5\n",
    "column 12 of integers": "12\n3\n4\n5\n",
    "column 1, under a title": "My betas\n\n1\n1e-05\n0.25\n0.5\n",
    "row": ",0,1,2\n0,1e-05,0.25,0.5\n",
    "row, no header": "0,1e-05,0.25,0.5\n",
    "row 7, no header": "7,1e-05,0.25,0.5\n",
    "named row, no header": "betas,1e-05,0.25,0.5\n",
    "row, no index": "0,1,2\n1e-05,0.25,0.5\n",
    "row of two, no index": "0,1\n0.25,0.5\n",
    "row, tabs": "0\t1e-05\t0.25\t0.5\n",
    "row, all quoted": '"0";"1e-05";"0.25";"0.5"\r\n',
    "an index that was read back": "Unnamed: 0\n0\n1\n2\n",
}


@pytest.mark.parametrize("name", LABELLED)
def test_a_pandas_label_is_never_a_number(saved, name):
    path = saved(LABELLED[name])
    for read in (parse_schedule, parse_times, lambda _: read_numbers(path)):
        with pytest.raises(ValueError, match=r"to_csv\(header=False, index=False\)"):
            read(str(path))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.0,0.25,0.5\n", [0, 0.25, 0.5]),
        ("0, 0.25, 0.5\n", [0, 0.25, 0.5]),
        ("[0,0.25,0.5]", [0, 0.25, 0.5]),
        ("0,0.5,1\n", [0, 0.5, 1]),
        ("t\n0\n0.25\n0.5\n", [0, 0.25, 0.5]),
        ("# t\n0\n0.25\n0.5\n", [0, 0.25, 0.5]),
        ("\t0.25\n\t0.5\n", [0.25, 0.5]),
        ("1\n", [1]),
    ],
)
def test_what_pandas_cannot_have_written_is_read(saved, text, values):
    assert_array_equal(read_numbers(saved(text)), values)


def test_typed_numbers_have_no_label():
    assert_array_equal(parse_array("0,0.25,0.5", "--ts"), [0, 0.25, 0.5])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("betas\n1e-05\n0.25\n0.5\n", "b.csv"),
        ('\ufeff"β"\r\n1e-05\r\n0.25\r\n0.5\r\n', "b.CSV"),
        ("Größe\r1e-05\r0.25\r0.5".encode("cp1252"), "b.txt"),
        ("Run 3, 2024\n\n1e-05\n0.25\n0.5\n", "b.csv"),
        ('Exported betas\n""\n1e-05\n0.25\n0.5\n', "b.csv"),
        ('Title: betas\n""\nbeta\n1e-05\n0.25\n0.5\n""\n""\n', "b.csv"),
        ("Betas,,\n,,\n1e-05,0.25,0.5\n,,\n,,\n", "b.csv"),
        ("1e-05,0.25,0.5,\n", "b.csv"),
        ("beta;\n1e-05;\n0.25;\n0.5;\n;\n", "b.csv"),
        ("[1e-05, 0.25, 0.5]", "b.json"),
        ("\ufeff\r\n[\r\n 1e-05,\r\n 0.25,\r\n 0.5\r\n]", "b.JSON"),
    ],
)
def test_what_surrounds_the_numbers_does_not_matter(saved, content, name):
    assert_allclose(parse_schedule(str(saved(content, name))).betas, BETAS, 1e-12)


@pytest.mark.parametrize(
    "top", ['""', 'betas\n""', "NA", "betas\nN/A", "None", "O.1", "betas = 0.1", "x,0.1"]
)
def test_a_bad_first_value_is_not_skipped_as_a_heading(saved, top):
    with pytest.raises(ValueError, match="empty cell|not one row or column"):
        read_numbers(saved(f"{top}\n0.25\n0.5\n"))


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("betas.csv", "0.1\n")


BINARY = [
    (written(lambda file: np.savez(file, betas=BETAS)), r"a NumPy \.npz archive"),
    (written(lambda file: np.save(file, BETAS)), "a NumPy array"),
    (written(zipped), "a zip archive"),
    *((library.compress(b"0.1\n"), "compressed") for library in (gzip, bz2, lzma)),
    (b"PAR1\x15\x04\x15\xb0", "a Parquet"),
    (b"\x89HDF\r\n\x1a\n\0", "an HDF5"),
    (b"MATLAB 5.0 MAT-file\0", "a MATLAB"),
    (b"\x89PNG\r\n\x1a\n\0", "an image"),
    (b"\xd0\xcf\x11\xe0\0", "a spreadsheet"),
    (np.array(BETAS).tobytes(), "binary"),
    ("0.1\n".encode("utf-16"), "binary or UTF-16"),
]


@pytest.mark.parametrize(("content", "kind"), BINARY, ids=[kind for _, kind in BINARY])
def test_a_binary_file_is_named(saved, content, kind):
    with pytest.raises(ValueError, match=f"betas is {kind}"):
        parse_schedule(str(saved(content, "betas")))


@pytest.mark.parametrize(
    "text",
    [
        "0.0\n1.5\n-2\n\n",
        "# x0, in [m]\n0 # first\n1.5\n\n# last\n-2",
        "0.000000000000000000e+00\n1.5e+00\n-2e+00\n",
        "0,1.5,-2",
        "0; 1.5; -2",
        "0\t1.5\t-2\n",
        '"0","1.5","-2"',
        "0,\n1.5,\n-2,\n",
        "[\n\t0,\n\t1.5,\n\t-2,\n]\n",
        "[ 0.   1.5\n -2. ]",
    ],
)
def test_lists_as_people_save_them(saved, text):
    assert_array_equal(parse_array(str(saved(text)), "--x0"), [0, 1.5, -2])


@pytest.mark.parametrize("text", ["1,5", "1, 5", "[1,5]", "1 5", "1,5,"])
def test_lists_as_people_type_them(text):
    assert_array_equal(parse_array(text, "--x0"), [1, 5])


AMBIGUOUS_LISTS = [
    ("0.1,,0.3", "empty cell"),
    (",0.2,0.3", "empty cell"),
    ('0.1\n""\n0.3', "empty cell"),
    ("0.1,\n,\n0.3,", "empty cell"),
    ('"0.1" \n\n"0.3"', "empty cell"),
    ("0.1\t\t0.3", "empty cell"),
    (json.dumps([[0.5, 0.1], [1, 0.2]]), "nested lists"),
    (json.dumps([[0.5, 0.1], [1, 0.2]], indent=1), "nested lists"),
    ("1,5;-2,5", "decimal comma"),
    ("1,5 -2,5", "decimal comma"),
    ("1,5, -2,5", "decimal comma"),
]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *AMBIGUOUS_LISTS,
        ("0\n0.0001\n0.02\n", "line 1, may start with pandas' header"),
        ("title\n0.1\n0.2\n\n0.4\n", "line 3, is followed by an empty cell"),
        ("0.1,#N/A,0.3", "spreadsheet error"),
        ("0.1\n#N/A\n0.2", "spreadsheet error"),
        ("0,5", "decimal comma"),
        ("0,01 0,02", "decimal comma"),
        ("# beta [-]\n0 0.1\n1 0.2\n", "2 columns"),
        ("0.1\nbeta\n", "string 'beta'"),
        ("\n", "no numbers"),
    ],
)
def test_ambiguous_files_are_refused(saved, text, message):
    for read in (parse_schedule, parse_times):
        with pytest.raises(ValueError, match=message):
            read(str(saved(text)))


@pytest.mark.parametrize(("text", "message"), AMBIGUOUS_LISTS)
def test_ambiguous_options_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_array(text, "--x0")


def test_text_beyond_the_limit_is_not_read():
    with open("large.txt", "wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(ValueError, match="64 MiB"):
        read_numbers(Path("large.txt"))


READERS = [lambda path: parse_schedule(str(path)), read_numbers, SampleFile]
TENSORS = b'{"betas":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'


OTHER_FORMATS = {
    "v1.yaml": (b"# SD\nmodel:\n  linear_start: 0.00085\n", "is YAML"),
    "b.pt": (archive("b/data.pkl", b"\x80\x02."), "torch.load"),
    "b.safetensors": (struct.pack("<Q", len(TENSORS)) + TENSORS + b"\xff" * 4, "load_file"),
}


@pytest.mark.parametrize("renamed", [None, "b.json", "b.npy"])
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_named(saved, name, renamed):
    content, message = OTHER_FORMATS[name]
    for read in (*READERS, from_diffusers):
        with pytest.raises(ValueError, match=f"{message}.*np.save"):
            read(saved(content, renamed or name))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.ones((4, 1), jnp.bfloat16)), "bfloat16"),
        (npy(np.ones((4, 1))).replace(b"}", b" "), "damaged"),
        (npy(np.ones((4, 1))).replace(b"(4, 1)", b"(-4,1)"), "damaged"),
        (npy(np.ones((4, 1))).replace(b"'descr'", b"[1,2,3]"), "damaged"),
        (npy(np.ones((4, 1))) * 2, "more than one array"),
    ],
    ids=range(5),
)
def test_unreadable_arrays(saved, read, content, message):
    with pytest.raises(ValueError, match=message):
        read(saved(content, "a.npy"))
