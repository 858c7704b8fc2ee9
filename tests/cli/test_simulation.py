"""`verify`, `simulate` and `converge`. Few tests run the kernel, and those share their shapes."""

import csv
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
from command_line import as_json, record, refusal, vpsde
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax.cli import simulation
from vpsde_jax.cli.options import Run

# Through t = 0, 1, 4, Euler adds 2tΔt = 6 of the variance's 16.
TWO_STEPS = "--schedule edm --ts 4 --steps 2 --spacing quadratic"


def words(key):
    return jax.random.key_data(key).tolist()


@pytest.mark.parametrize("name", ["linear", "ve", "edm", "flow", "sub-vp", "unscaled:ddpm"])
def test_each_process_passes_by_default(name):
    assert vpsde(f"verify --schedule {name}").stdout.startswith("PASS: 65,536 paths")


def test_verify_gives_the_library_its_options(verdicts):
    as_json("verify")
    settings = as_json(
        f"verify {TWO_STEPS} --x0 3,4 --paths 7 --solver heun --seed 5 --tolerance 0.1 "
        "--false-alarm 0.01"
    )["settings"]
    assert settings == {"seed": 5, "steps": 2, "spacing": "quadratic", "source": "edm"}
    assert [
        (
            type(call["schedule"]).__name__,
            call["x0"].tolist(),
            words(call["key"]),
            call["paths"],
            np.asarray(call["steps"]).tolist(),
            type(call["solver"]).__name__,
            call["tolerance"],
            call["false_alarm"],
        )
        for call in verdicts
    ] == [
        ("Linear", [1, -0.5], [0, 0], 65_536, 1000, "Euler", 0.05, 1e-6),
        ("EDM", [3, 4], [0, 5], 7, [0, 1, 4], "Heun", 0.1, 0.01),
    ]


def test_simulate_then_check():
    vpsde(f"simulate -o run {TWO_STEPS} --seed 4 --x0 2")
    expected = vp.simulate(
        vp.EDM(), 2.0, [4.0], key=jax.random.key(4), paths=65_536, steps=np.array([0.0, 1, 4])
    )
    with np.load("run") as file:
        assert_array_equal(file["samples"], expected)
        assert_allclose(file["samples"].var(), 6, rtol=0.05)
    vpsde("check run --solver euler")
    vpsde("check run", 1)
    assert "--force" in refusal("simulate -o run")
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("options", "solver"),
    [
        ("", "Euler"),
        ("--x0 1000,0", "Exact"),
        ("--x0 1000,0 --steps 1000", "Euler"),
        ("--x0 1000,0 --solver euler", "Euler"),
        ("--x0 1000,0 --spacing quadratic", "Euler"),
    ],
)
def test_only_default_steps_give_way_to_exact_ones(options, solver, simulations):
    assert as_json(f"simulate {options}")["solver"] == record()["solver"] == solver
    assert type(simulations[0]["solver"]).__name__ == solver


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_precision_is_that_asked_for(dtype, simulations):
    flag = "--float64" if dtype == "float64" else ""
    assert as_json(f"simulate --steps 2 {flag}")["dtype"] == dtype


def test_a_data_set_starts_one_path_from_each_row_and_is_drawn():
    data = np.array([[300.0, 0], [-300, 0], [0, 0]])
    np.save("data.npy", data)
    vpsde(f"simulate {TWO_STEPS} --data data.npy --plot p.png")
    with np.load("paths.npz") as file:
        assert_array_equal(file["x0"], data)
        assert_allclose(file["samples"], data[:, None], atol=20)
    for line, start in zip(plt.gcf().axes[0].lines, data[:, 0], strict=False):
        assert_allclose(line.get_xdata(), [0, 1, 4])
        assert_allclose(line.get_ydata(), start, atol=20)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_verify_draws_its_first_coordinate_at_times_of_the_grid(verdicts, monkeypatch):
    monkeypatch.setattr(simulation, "prepare", lambda _, x0, ts, *__, **___: x0 + 0 * ts)
    monkeypatch.setattr(simulation, "run_plan", lambda plan, _, paths: np.tile(plan, (paths, 1)))
    vpsde("verify --ts 0.5 --steps 4 --x0 3,7 --paths 2 --plot p.svg")
    assert_allclose(plt.gcf().axes[0].lines[0].get_data(), [np.arange(5) / 8, [3] * 5])
    assert Path("p.svg").exists()
    times = simulation._Simulation(Run(ts="0.5"))._plotted_times()
    assert_allclose(times, np.arange(251) / 500)


@pytest.mark.parametrize(("options", "copies"), [("--x0 1,2 --paths 10", 1), ("--data d.npy", 2)])
def test_the_room_for_paths_is_asked_for(options, copies, simulations, monkeypatch):
    asked = []
    monkeypatch.setattr(simulation, "require_host_memory", lambda _, size, __: asked.append(size))
    np.save("d.npy", np.ones((10, 2)))
    vpsde(f"simulate --steps 2 --ts 0.1,0.2,0.3 {options}")
    # Four more paths are at work, and each has 3 times of 2 coordinates of 4 bytes.
    assert asked == [(10 * copies + 4) * 3 * 2 * 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify --schedule lineer", "neither a file nor"),
        ("verify --solver rk", "no solver named"),
        ("verify --tolerance 0", "tolerance"),
        ("verify --spacing karras --ts 0.5,0.1", "sorted"),
        ("simulate --paths 4000000000 --ts 0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8", "GB"),
        ("simulate --data rows.npy --paths 5", "Leave out"),
        ("simulate --data rows.npy --x0 5", "Leave out"),
        ("simulate --data empty.npy", "one start in each row"),
        ("converge --steps 16", "two step counts"),
        ("converge --solver ''", "no solver named"),
    ],
)
def test_bad_input_is_refused(line, message):
    np.save("rows.npy", [[0.1], [0.2]])
    np.save("empty.npy", [])
    assert message in refusal(line)


def test_converge_tabulates_and_draws_what_was_asked_for():
    options = "--steps 16,8 --t 0.5 --x0 3 --spacing quadratic --csv t.csv --plot c.svg"
    found = as_json(f"converge --solver Euler,euler --solver EULER {options}")
    alpha = np.exp(-oracles.gamma(0.5))
    mean, variance = oracles.scheme_law(oracles.euler, np.linspace(0, 1, 9) ** 2 / 2)[:, -1]
    errors = [3 * (mean - alpha), variance - (1 - alpha**2)]
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["solver"], row["steps"]) for row in rows] == [("Euler", "8"), ("Euler", "16")] * 3
    for row in (rows[0], found["studies"][0]["rows"][0]):
        assert_allclose([float(row["mean_error"]), float(row["variance_error"])], errors, 1e-6)
    strong, weak = plt.gcf().axes
    assert plt.gcf().get_suptitle() == "Exact errors on a quadratic grid from x₀ = 3"
    assert (strong.get_ylabel(), weak.get_ylabel()) == ("strong error", "weak error")
    assert_allclose(weak.lines[0].get_xydata()[0], [8, np.abs(errors).sum()], 1e-6)


def test_converge_samples_when_given_paths(monkeypatch):
    def sampled(schedule, solver, grids, *, key, paths, x0, **_):
        raise ValueError(f"{type(solver).__name__} {grids} {words(key)} {paths} {x0}")

    monkeypatch.setattr(vp.convergence, "sampled", sampled)
    assert refusal("converge --steps 4,2 --paths 9 --seed 3") == "Euler [2, 4] [0, 3] 9 1.0"
