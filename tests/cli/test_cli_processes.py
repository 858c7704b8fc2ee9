"""The command line on other processes, on grids and from data sets."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_line import DATA, as_json, vpsde
from numpy.testing import assert_allclose

from vpsde_jax._core.files import SampleFile
from vpsde_jax.cli.parsing import parse_schedule
from vpsde_jax.cli.stored_run import read_run

LINEAR = "Linear(beta_min=0.1, beta_max=20.0, t_max=1.0)"
SLOWER = "Linear(beta_min=0.1, beta_max=9.0, t_max=1.0)"


def record(path="paths.npz"):
    with np.load(path) as file:
        return json.loads(str(file["run"]), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("VE:0.1,sigma_max=9", "VE(sigma_min=0.1, sigma_max=9.0)"),
        ("edm:700", "EDM(sigma_max=700.0)"),
        ("rectified-flow", "RectifiedFlow()"),
        ("subvp", f"SubVP({LINEAR})"),
        ("sub-vp:.1,9", f"SubVP({SLOWER})"),
        ("unscaled:sub-vp:beta_max=9", f"Unscaled(SubVP({SLOWER}))"),
        ("unscaled:cosine:s=0.01", "Unscaled(Cosine(s=0.01))"),
        ("unscaled:1.json", "Unscaled(RectifiedFlow())"),
    ],
)
def test_names_and_wrappers(text, expected):
    Path("1.json").write_text('{"_class_name": "FlowMatchEulerDiscreteScheduler"}')
    assert repr(parse_schedule(text)) == expected


@pytest.mark.parametrize("name", ["ve", "edm", "flow", "sub-vp", "unscaled", "unscaled:ddpm"])
def test_each_process_passes_with_default_options(name):
    vpsde(f"verify --schedule {name}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify --schedule flow:3", "takes no numbers"),
        ("verify --schedule sub-vp:edm", "variance-preserving"),
        ("verify --spacing cubic", "no spacing named"),
        ("verify --spacing karras --ts 0.5,0.1", "sorted"),
        ("check in.npy --x0 1 --ts 1 --spacing karras", "with --steps"),
        ("simulate --data in.npy --paths 5", "Leave out"),
        ("simulate --data in.npy --force -o in.npy", "overwrite the input"),
        ("converge --schedule unscaled:betas:in.npy --csv in.npy", "overwrite the input"),
    ],
)
def test_refusals(line, message):
    np.save("in.npy", [[0.1], [0.2]])
    assert message in as_json(line, 2)["error"]


def test_schedule_prints_sigma_and_g_but_no_gap():
    line = "schedule --schedule flow --compare edm --ts 0.5,1"
    found = as_json(f"{line} --plot s.png")
    flow, edm = ([(r["sigma"], r["diffusion"]) for r in s["rows"]] for s in found["schedules"])
    assert flow[1] == (1, None)
    assert_allclose([flow[0], *edm], [(0.5, 2**0.5), (0.5, 1), (1, 2**0.5)])
    assert found["gap"] is None
    assert "only between variance-preserving" in vpsde(line).stdout


def test_converge_steps_on_the_spacing():
    found = as_json("converge --schedule edm --solver euler --steps 2,4 --t 4 --spacing quadratic")
    # Through t = 0, 1, 4, Euler adds 2tΔt = 6 of the variance's 16.
    assert_allclose(found["studies"][0]["rows"][0]["variance_error"], -10)


def test_check_uses_the_stored_spacing():
    vpsde("simulate --schedule edm --ts 4 --steps 2 --spacing quadratic --plot p.png")
    with np.load("paths.npz") as file:
        assert_allclose(file["samples"].var(axis=0), 6, rtol=0.05)
    vpsde("check paths.npz --solver euler")
    vpsde("check paths.npz --spacing uniform", 1)


def test_paths_from_a_data_set(rng):
    data = rng.choice([-1.0, 1.0], (65_536, 2))
    np.save("data.npy", data)
    np.save("shuffled.npy", rng.permutation(data))
    vpsde("simulate --data data.npy --plot p.png")
    assert record()["format"] == 2
    vpsde("check paths.npz")
    vpsde("check paths.npz --x0 shuffled.npy", 1)


@pytest.mark.parametrize(
    ("options", "number"),
    [
        ("--spacing uniform", 1),
        ("--spacing log-snr", 2),
        ("--schedule ve:0.1,9", 2),
        ("--schedule flow", 2),
        ("--schedule unscaled:ddpm", 2),
    ],
)
def test_the_oldest_format_that_fits_is_written(options, number):
    vpsde(f"simulate --paths 2 {options}")
    assert record()["format"] == number
    assert ("spacing" in record()) == (number == 2)
    if options.startswith("--schedule"):
        stored = read_run(SampleFile(Path("paths.npz"))).schedule
        assert stored.sigma(0.5) == parse_schedule(options.split()[1]).sigma(0.5)


def test_a_format_2_file_opens():
    settings = as_json(f"check {DATA / 'format_2.npz'} --solver heun", 3)["settings"]
    assert settings["schedule"].startswith("Unscaled(Discrete(")
    assert (settings["steps"], settings["spacing"]) == (4, "quadratic")
    assert "one row for each path" in settings["x0"]
