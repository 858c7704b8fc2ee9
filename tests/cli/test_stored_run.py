import json
from pathlib import Path

import numpy as np
import pytest
from command_line import DATA, as_json, record
from numpy.testing import assert_allclose

import vpsde_jax as vp
from vpsde_jax._core.files import SampleFile
from vpsde_jax.cli.stored_run import read_run, write_run

SETTINGS = {"solver": "Heun", "steps": 7, "spacing": "karras"}
PATH = Path("paths.npz")


def stored(schedule):
    write_run(PATH, schedule, SETTINGS, samples=np.zeros((2, 1)))
    return read_run(SampleFile(PATH))


@pytest.mark.parametrize(
    "schedule",
    [
        vp.Linear(0.2, 9, t_max=2),
        vp.ScaledLinear(),
        vp.Cosine(0.01),
        vp.Sigmoid(),
        vp.VE(0.1, 9),
        vp.EDM(7),
        vp.RectifiedFlow(),
        vp.Unscaled(vp.SubVP(vp.Discrete([0.1, 0.2]))),
    ],
    ids=repr,
)
def test_a_run_comes_back_as_it_was_written(schedule):
    found, *settings = stored(schedule)
    assert (repr(found), settings) == (repr(schedule), ["Heun", 7, "karras"])
    assert record()["format"] == 2


def test_an_alpha_bar_that_its_betas_round_away_is_kept():
    alpha_bar = [0.9, 0.5, 1e-20, 0]
    found = stored(vp.Discrete.from_alphas_cumprod(alpha_bar)).schedule
    assert_allclose(found.alphas_cumprod, alpha_bar, 1e-12)
    assert record()["decays"][-1] is None


def test_a_format_1_file_opens(verdicts):
    settings = as_json(f"check {DATA / 'format_1.npz'} --solver euler")["settings"]
    assert repr(verdicts[0]["schedule"]) == "Cosine(s=0.01)"
    assert (verdicts[0]["ts"].tolist(), settings["spacing"]) == ([0.1, 0.5], "uniform")


def test_a_format_2_file_opens(verdicts):
    settings = as_json(f"check {DATA / 'format_2.npz'} --solver heun")["settings"]
    (call,) = verdicts
    assert repr(call["schedule"]).startswith("Unscaled(Discrete(")
    assert (settings["steps"], settings["spacing"]) == (4, "quadratic")
    assert len(call["x0"]) == call["samples"].shape[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "needs a newer vpsde"),
        ({"schedule": "FromBeta"}, "damaged"),
        ({"parameters": None}, "damaged"),
        ({"parameters": {"betas": [0.1, 0.2000001]}}, "damaged"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(change, message):
    stored(vp.Discrete([0.1, 0.2]))
    np.savez(PATH, samples=np.zeros((2, 1)), run=json.dumps(record() | change))
    with pytest.raises(ValueError, match=message):
        read_run(SampleFile(PATH))


@pytest.mark.parametrize("run", [3, "my third run"])
def test_someone_elses_array_named_run_is_no_record(run):
    np.savez(PATH, samples=np.zeros((2, 1)), run=run)
    assert read_run(SampleFile(PATH)) is None
