"""Files as people save them give the right numbers, or a message that names the cause."""

import io
import json
import struct
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from command_line import as_json, npy, vpsde
from numpy.testing import assert_allclose, assert_array_equal

from vpsde_jax import from_diffusers
from vpsde_jax._core.files import SampleFile
from vpsde_jax.cli.stored_run import read_run

DDPM = np.linspace(1e-4, 0.02, 1000)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def archive(member, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(member, content)
    return buffer.getvalue()


def refusal(line):
    return as_json(line, 2)["error"]


READERS = ["schedule --schedule {}", "verify --x0 {}", "check {} --x0 1 --ts 1"]
TENSORS = b'{"betas":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
OTHER_FORMATS = {
    "v1.yaml": (b"# SD\nmodel:\n  linear_start: 0.00085\n", "is YAML"),
    "b.pt": (archive("b/data.pkl", b"\x80\x02."), "torch.load"),
    "b.safetensors": (struct.pack("<Q", len(TENSORS)) + TENSORS + b"\xff" * 4, "load_file"),
}


@pytest.mark.parametrize("renamed", [None, "b.json", "b.npy"])
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_named(name, renamed):
    content, message = OTHER_FORMATS[name]
    path = Path(renamed or name)
    path.write_bytes(content)
    for line in READERS:
        assert message in refusal(line.format(path))
    with pytest.raises(ValueError, match=f"{message}.*np.save"):
        from_diffusers(path)


@pytest.mark.parametrize("line", READERS)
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
def test_unreadable_arrays(line, content, message):
    Path("a.npy").write_bytes(content)
    assert message in refusal(line.format("a.npy"))


@pytest.mark.parametrize(("offset", "value", "message"), [(8, 1, "encrypted"), (10, 9, "method")])
def test_archives_that_python_cannot_open(offset, value, message):
    content = bytearray(archive("samples.npy", npy(np.ones((4, 1)))))
    content[content.index(b"PK\x01\x02") + offset] = value  # The member's flags, or its method.
    Path("a.npz").write_bytes(content)
    assert message in refusal("check a.npz --x0 1 --ts 1")


def stored(line, name):
    vpsde(f"simulate --force --paths 2 --steps 2 --solver exact {line}")
    with np.load("paths.npz") as file:
        return file[name]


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
def test_lists_as_people_save_them(text):
    Path("x.txt").write_text(text)
    assert_array_equal(stored("--x0 x.txt", "x0"), [0, 1.5, -2])


@pytest.mark.parametrize("text", ["1,5", "1, 5", "[1,5]", "1 5", "1,5,"])
def test_lists_as_people_type_them(text):
    assert_array_equal(stored(f"--x0 '{text}'", "x0"), [1, 5])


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


@pytest.mark.parametrize("option", ["--schedule", "--x0", "--ts"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        *AMBIGUOUS_LISTS,
        ("0\n0.0001\n0.02\n", "line 1, may start with pandas' header"),
        ("0.1\n0.2\n\n0.4\n", "line 2, is followed by an empty cell"),
        ("0.1,#N/A,0.3", "spreadsheet error"),
        ("1,5\n", "decimal comma"),
    ],
)
def test_ambiguous_files_are_refused(option, text, message):
    Path("b.csv").write_text(text)
    assert message in refusal(f"verify {option} b.csv")


@pytest.mark.parametrize(("text", "message"), AMBIGUOUS_LISTS)
def test_ambiguous_options_are_refused(text, message):
    assert message in refusal(f"verify --x0 '{text}'")


def test_a_missing_parameter_does_not_shift_the_rest():
    assert "beta_min, beta_max" in refusal("schedule --schedule linear:0.1,,2")


def test_a_grid_is_not_a_list_of_times():
    np.save("ts.npy", [[0.5, 0.1], [1, 0.2]])
    assert "shape (2, 2)" in refusal("schedule --ts ts.npy")


def cosine_betas(steps):
    signal = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - signal[1:] / signal[:-1], 0.999)


def last_alpha_bar(schedule):
    return as_json(f"schedule --schedule {schedule} --ts 1")["schedules"][0]["rows"][0]["alpha_bar"]


REAL_BETAS = [
    DDPM,
    np.linspace(0, 0.02, 1000),
    np.linspace(1e-4, 0.02, 100),
    np.linspace(1e-4, 0.02, 4000),
    np.linspace(0.002, 0.4, 50),
    np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2,
    cosine_betas(1000),
    cosine_betas(10),
]


@pytest.mark.parametrize("betas", REAL_BETAS)
def test_betas_are_told_from_the_other_columns(betas):
    alpha_bar = np.cumprod(1 - betas)
    np.savetxt("b.txt", betas)
    assert_allclose(last_alpha_bar("b.txt"), alpha_bar[-1], 1e-9)
    for column in (1 - alpha_bar, np.sqrt(1 - alpha_bar), 1 - betas, alpha_bar):
        np.savetxt("b.txt", column)
        assert "alphas-cumprod:FILE" in refusal("schedule --schedule b.txt")
    assert_allclose(last_alpha_bar("alphas-cumprod:b.txt"), alpha_bar[-1], 1e-9)


def test_unusual_betas_can_be_insisted_on_and_are_not_overwritten():
    Path("b.json").write_text("[0.99, 0.9, 0.5]")
    assert_allclose(last_alpha_bar("betas:b.json"), 0.01 * 0.1 * 0.5, 1e-12)
    assert "overwrite" in refusal("converge --schedule betas:b.json --csv b.json")


def test_a_stored_run_keeps_an_alpha_bar_that_its_betas_round_away():
    alpha_bar = [0.9, 0.5, 1e-20, 0]
    np.save("a.npy", alpha_bar)
    record = stored("--schedule alphas_cumprod:a.npy --ts 0.25,0.5", "run")
    assert json.loads(str(record), parse_constant=pytest.fail)["format"] == 1
    schedule = read_run(SampleFile(Path("paths.npz"))).schedule
    assert_allclose(schedule.alphas_cumprod, alpha_bar, 1e-12)
