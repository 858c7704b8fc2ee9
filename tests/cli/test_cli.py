import csv
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from command_line import DATA, as_json, npy, vpsde
from numpy.testing import assert_allclose
from oracles import exact_paths

import vpsde_jax as vp


@pytest.mark.parametrize(
    ("options", "status", "verdict"),
    [("", 0, "pass"), ("--steps 12", 1, "fail"), ("--paths 64", 3, "inconclusive")],
)
def test_verdicts_set_the_exit_status(options, status, verdict):
    assert as_json(f"verify {options}", status)["verdict"] == verdict
    assert vpsde(f"verify {options}", status).stdout.startswith(verdict.upper())


@pytest.mark.parametrize(
    ("line", "expected"), [("verify --help", "Simulate"), ("--version", f"vpsde {vp.__version__}")]
)
def test_help_and_version_do_not_import_jax(line, expected):
    command = [sys.executable, "-X", "importtime", "-m", "vpsde_jax", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert not [line for line in result.stderr.splitlines() if line.endswith((" jax", " numpy"))]


def test_simulate_then_check():
    vpsde(
        "simulate -o run.npz --schedule ddpm --seed 4 --x0 1,2 --solver exact --steps 9 "
        "--plot p.svg"
    )
    table = vp.Discrete(np.linspace(1e-4, 0.02, 1000))
    with np.load("run.npz") as file:
        expected = vp.simulate(
            table, [1, 2], file["ts"], key=jax.random.key(4), paths=9, steps=9, solver=vp.Exact()
        )
        assert_allclose(file["samples"][:9], expected, atol=1e-6)
    assert as_json("check run.npz --steps 9")["settings"]["solver"] == "Exact"
    assert as_json("check run.npz --schedule cosine", 1)["settings"]["trajectories"]
    assert "--force" in vpsde("simulate -o run.npz", 2).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["p.svg", "run.npz"]


def test_float64_is_honoured():
    assert as_json("simulate --float64 --paths 2 --steps 20")["dtype"] == "float64"


def test_a_format_1_file_opens():
    report = as_json(f"check {DATA / 'format_1.npz'}", 3)
    assert report["settings"]["schedule"] == "Cosine(s=0.01)"
    assert report["settings"]["ts"] == [0.1, 0.5]


def test_an_interrupted_write_leaves_the_old_file(monkeypatch):
    def interrupted(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    Path("paths.npz").write_text("old")
    monkeypatch.setattr(np, "savez", interrupted)
    vpsde("simulate --force --paths 2", 130)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("paths.npz", "old")]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_saved_samples_give_the_report_of_the_array(save, order, rng):
    samples = np.asarray(exact_paths(rng, 300_000, [1, 1], [0.1, 1]), ">f4", order)
    Path("samples").write_bytes(npy(samples, save))
    expected = vp.verify.samples(samples, vp.Linear(), [1, 1], [0.1, 1])
    rows = as_json("check samples --x0 1 --ts 0.1,1")["rows"]
    assert_allclose([row["observed"] for row in rows], [row["observed"] for row in expected.rows])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([1.0]), "pickles are never loaded"),
        (npy(np.array([{}])), "pickled"),
        (npy(np.array([{}]), np.savez), "pickled"),
        (npy(np.ones((99, 1)))[:-8], "truncated"),
        (npy(np.ones((99, 1)), np.savez)[:-80], "truncated"),
        (npy(np.full((9, 1), "a")), "real numbers"),
        (npy(np.ones((1, 99))), "swapped"),
        (b"", "not a .npy"),
    ],
    ids=range(8),
)
def test_bad_sample_files(content, message):
    Path("samples.npy").write_bytes(content)
    assert message in vpsde("check samples.npy --x0 1 --ts 1", 2).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.txt", b"0.1\n0.2\n0.5\n"),
        ("b.TXT", b"\xef\xbb\xbf# betas\r\n\r\n 1E-1 \r\n.2\r\n0.5"),
        ("b.csv", b"0.1,0.2,0.5\n"),
        ("b.txt", b"[0.1, 0.2,\n 0.5]"),
        ("b.NPY", npy(np.array([[0.1], [0.2], [0.5]]))),
        ("b.json", b'{"_class_name": "DDPMScheduler", "trained_betas": [0.1, 0.2, 0.5]}'),
    ],
    ids=range(6),
)
def test_betas_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    (row,) = as_json(f"schedule --schedule {name} --ts 1")["schedules"][0]["rows"]
    assert_allclose([row["alpha_bar"], row["sigma"]], [0.36, 0.8], 1e-12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# beta [-]\n0 0.1\n1 0.2\n", "2 columns"),
        ("0,5", "decimal comma"),
        ("0.1\n#N/A\n0.2", "spreadsheet error"),
        ("0,01 0,02", "decimal comma"),
        ("0.1\nbeta\n", "string 'beta'"),
        ("0.1\n-0.2\n", "negative at index 1"),
        ("0.999\n0.9\n0.5\n", "alphas_cumprod"),
        ("\n", "no numbers"),
    ],
)
def test_ambiguous_betas_are_refused(content, message):
    Path("b.txt").write_text(content)
    assert message in vpsde("schedule --schedule b.txt", 2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify --schedule lineer", "neither a file nor"),
        ("verify --schedule linear:1,2,3,4", "beta_min, beta_max, t_max"),
        ("verify --schedule linear:beta_min=-1", "negative"),
        ("verify --schedule cosine --ts 1", "infinite"),
        ("verify --solver rk", "no solver named"),
        ("verify --ts 0.5,x", "--ts takes numbers"),
        ("verify --tolerance 0", "tolerance"),
        ("verify --plot p.doc", ".png"),
        ("simulate -o missing/p.npz", "folder that exists"),
        ("simulate --paths 4000000000 --ts 0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8", "GB"),
        ("check missing.npy", "missing.npy"),
        ("converge --steps 16", "two step counts"),
    ],
)
def test_bad_input_exits_with_2(line, message):
    assert message in as_json(line, 2)["error"]


def test_converge():
    found = as_json("converge --solver Euler,shark --solver exact --steps 128,256 --csv t.csv")
    assert [study["strong_status"] for study in found["studies"]] == [
        "asymptotic",
        "asymptotic",
        "exact",
    ]
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert (rows[3]["solver"], rows[3]["steps"]) == ("ShARK", "256")
    assert_allclose(float(rows[3]["strong_error"]), 1.8717e-4, 1e-4)
    assert (
        "strong error low"
        in vpsde("converge --solver euler --steps 16,32 --paths 100 --plot c.png").stdout
    )
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")


def test_schedules_are_compared_and_a_files_name_stays_text():
    np.save("_$^{a$.npy", np.linspace(1e-4, 0.02, 1000))
    found = as_json(
        "schedule --schedule Linear:0.1,beta_max=20 --compare '_$^{a$.npy' --plot s.svg"
    )
    assert_allclose(found["gap"]["relative_alpha_bar"]["value"], 1 - 4.03583 / 4.31857, 1e-4)
    assert "_$^{a$.npy" in Path("s.svg").read_text()


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "pip install matplotlib" in vpsde("verify --plot p.png", 2).stderr


@pytest.mark.parametrize(
    "error", [RuntimeError("one\ntwo"), EOFError(), MemoryError(), KeyError(1)]
)
def test_a_crash_is_no_verdict(error, monkeypatch):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr(vp.verify, "moments", crash)
    result = vpsde("verify --json", 4)
    message = json.loads(result.stdout)["error"]
    assert type(error).__name__ in message
    assert result.stderr.splitlines() == [f"Error: {message}"]


def test_paths_can_be_written_to_a_device():
    assert as_json(f"simulate --paths 2000 --force -o {os.devnull}")["shape"][0] == 2000


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "line",
    [
        "converge --schedule in.svg --csv",
        "converge --x0 in.svg --plot",
        "simulate --force --ts in.svg -o",
        "simulate --x0 in.svg --plot",
        "verify --schedule in.svg --plot",
        "schedule --compare in.svg --plot",
        "schedule --ts in.svg --plot",
    ],
)
def test_no_input_is_overwritten(line, link):
    Path("in.svg").write_text("0.1\n0.2\n")
    if link:
        link("in.svg", "link.svg")
    assert "overwrite the input" in vpsde(f"{line} {'link' if link else 'in'}.svg", 2).stderr
    assert Path("in.svg").read_text() == "0.1\n0.2\n"


def test_the_config_in_a_models_folder_is_not_overwritten():
    Path("scheduler_config.json").write_text('{"_class_name": "DDPMScheduler"}')
    result = vpsde("converge --schedule . --csv scheduler_config.json", 2)
    assert "overwrite the input" in result.stderr


@pytest.mark.parametrize("command", ["converge --csv", "simulate --force -o"])
@pytest.mark.parametrize("other", ["out.png", "link.png", "OUT.png"])
def test_two_outputs_need_two_names(command, other):
    os.symlink("out.png", "link.png")
    assert "name one file" in vpsde(f"{command} out.png --plot {other}", 2).stderr


def test_a_table_does_not_replace_samples():
    Path("s.npz").write_text("samples")
    assert "another name" in vpsde("converge --csv s.npz", 2).stderr
