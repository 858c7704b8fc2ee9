from pathlib import Path

import numpy as np
import pytest
from command_line import npy
from numpy.testing import assert_allclose, assert_array_equal

import vpsde_jax as vp
from vpsde_jax.cli import parsing
from vpsde_jax.cli.parsing import parse_schedule

LINEAR = "Linear(beta_min=0.1, beta_max=20.0, t_max=1.0)"


SLOWER = "Linear(beta_min=0.1, beta_max=9.0, t_max=1.0)"


DDPM = np.linspace(1e-4, 0.02, 1000)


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


def test_ddpm_is_the_table_of_the_paper_unless_told_otherwise():
    assert_allclose(parse_schedule("ddpm").betas, DDPM)
    assert_allclose(parse_schedule("ddpm:0.1,0.3,3").betas, [0.1, 0.2, 0.3])


def test_a_name_wins_over_a_folder():
    Path("edm").mkdir()
    Path("edm/scheduler_config.json").write_text('{"_class_name": "DDPMScheduler"}')
    assert isinstance(parse_schedule("edm"), vp.EDM)
    assert isinstance(parse_schedule("./edm"), vp.Discrete)


def test_every_solver_can_be_named():
    for name in parsing._SOLVERS:
        assert type(parsing.parse_solver(name.lower())).__name__ == name


def test_a_grid_ends_at_the_last_time_or_the_usual_one():
    assert parsing.spaced_steps(vp.EDM(), 2, "uniform", [4]) == 2
    assert parsing.spaced_steps(vp.EDM(), 2, "quadratic", [0]) == 2
    assert_allclose(parsing.spaced_steps(vp.EDM(), 2, "quadratic", [2, 4]), [0, 1, 4])
    assert_allclose(parsing.spaced_steps(vp.EDM(), 2, "quadratic", None), [0, 20, 80])


def test_a_home_folder_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("b.txt").write_text("0.1\n0.2\n")
    assert_allclose(parse_schedule("betas:~/b.txt").betas, [0.1, 0.2])
    assert_array_equal(parsing.parse_times("~/b.txt"), [0.1, 0.2])


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_schedule, "", "neither a file nor"),
        (parse_schedule, "linear:1,2,3,4", "beta_min, beta_max, t_max"),
        (parse_schedule, "linear:0.1,,2", "beta_min, beta_max, t_max"),
        (parse_schedule, "linear:0.1,beta_min=2", "beta_min, beta_max, t_max"),
        (parse_schedule, "linear:beta_min=-1", "negative"),
        (parse_schedule, "ddpm:steps=2.5", "steps"),
        (parse_schedule, "flow:3", "takes no numbers"),
        (parse_schedule, "sub-vp:edm", "variance-preserving"),
        (parse_schedule, "negative.txt", "negative.txt: .*negative at index 1"),
        (parsing.parse_spacing, "cubic", "no spacing named"),
        (parsing.parse_counts, "16,2.5", "whole numbers"),
        (parsing.parse_times, "0.5,x", "--ts takes numbers"),
        (parsing.parse_times, "0.5," * 2000 + "x", "--ts takes numbers"),
        (parsing.parse_times, "grid.npy", r"shape \(2, 2\)"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:30],
)
def test_bad_text_is_refused(parse, text, message):
    Path("negative.txt").write_text("0.1\n-0.2\n")
    np.save("grid.npy", [[0.5, 0.1], [1, 0.2]])
    with pytest.raises(ValueError, match=message):
        parse(text)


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
    assert_allclose(parse_schedule(name).betas, [0.1, 0.2, 0.5], 1e-12)


def cosine_betas(steps):
    signal = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - signal[1:] / signal[:-1], 0.999)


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
    np.save("b.npy", betas)
    assert_allclose(parse_schedule("b.npy").alphas_cumprod, alpha_bar, 1e-9)
    for column in (1 - alpha_bar, np.sqrt(1 - alpha_bar), 1 - betas, alpha_bar):
        np.save("b.npy", column)
        with pytest.raises(ValueError, match="alphas-cumprod:FILE"):
            parse_schedule("b.npy")
    assert_allclose(parse_schedule("alphas-cumprod:b.npy").alphas_cumprod, alpha_bar, 1e-9)


@pytest.mark.parametrize(
    ("usual", "unusual"),
    [
        ([0.95, 0.1], [0.95, 0.1, 0.1]),
        ([0.89, 0.1, 0.1, 0.1], [0.91, 0.1, 0.1, 0.1]),
        ([0.1, 0.89, 0.1, 0.1], [0.1, 0.91, 0.1, 0.1]),
        ([0.29] * 40, [0.31] * 40),
        # Three quarters of the way along, ᾱ is 2⁻¹³ and 2⁻¹⁴, on either side of 10⁻⁴.
        ([0.5] * 18, [0.5] * 19),
    ],
)
def test_unusual_betas_must_be_insisted_on(usual, unusual):
    Path("usual.json").write_text(str(usual))
    Path("unusual.json").write_text(str(unusual))
    assert_allclose(parse_schedule("usual.json").betas, usual)
    assert_allclose(parse_schedule("betas:unusual.json").betas, unusual)
    with pytest.raises(ValueError, match="write betas:unusual.json"):
        parse_schedule("unusual.json")
