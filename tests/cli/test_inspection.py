"""`check` and `schedule`. `audit` is tested with `verify.scheduler`."""

import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from command_line import archive, as_json, npy, refusal, vpsde
from numpy.testing import assert_allclose, assert_array_equal
from oracles import exact_paths

import vpsde_jax as vp
from vpsde_jax._core.files import SampleFile
from vpsde_jax.cli.stored_run import write_run


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_saved_samples_give_their_own_moments(save, order, rng):
    samples = np.asarray(exact_paths(rng, 100, [1, 1], [0.1, 1]), ">f4", order)
    Path("samples").write_bytes(npy(samples, save))
    expected = vp.verify.samples(samples, vp.Linear(), [1, 1], [0.1, 1])
    rows = as_json("check samples --x0 1 --ts 0.1,1", 3)["rows"]
    assert_allclose([row["observed"] for row in rows], [row["observed"] for row in expected.rows])
    chunks = list(SampleFile(Path("samples")).chunks(30))
    assert [len(chunk) for chunk in chunks] == [30, 30, 30, 10]
    assert_array_equal(np.concatenate(chunks), samples)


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


@pytest.mark.parametrize(("offset", "value", "message"), [(8, 1, "encrypted"), (10, 9, "method")])
def test_archives_that_python_cannot_open(offset, value, message):
    content = bytearray(archive("samples.npy", npy(np.ones((4, 1)))))
    content[content.index(b"PK\x01\x02") + offset] = value  # The member's flags, or its method.
    Path("a.npz").write_bytes(content)
    assert message in refusal("check a.npz --x0 1 --ts 1")


def store(x0=(1.0, -0.5), **settings):
    """A run that `simulate` might have written."""
    settings = {"solver": "Euler", "steps": 1000, "spacing": "uniform"} | settings
    arrays = {"samples": np.zeros((3, 1, 2)), "ts": np.array([1.0]), "x0": np.array(x0)}
    write_run(Path("run.npz"), vp.Linear(0.2, 9), settings, **arrays)


@pytest.mark.parametrize(
    ("options", "solver", "steps"),
    [
        ("", "NoneType", None),
        ("--solver euler", "Euler", [0, 0.25, 1]),
        ("--steps 1", "Heun", [0, 1]),
        ("--spacing uniform", "Heun", 2),
    ],
)
def test_a_schemes_other_options_are_read_from_the_file(options, solver, steps, verdicts):
    store(solver="Heun", steps=2, spacing="quadratic")
    vpsde(f"check run.npz {options}")
    (call,) = verdicts
    assert (type(call["solver"]).__name__, np.asarray(call["steps"]).tolist()) == (solver, steps)
    assert call["trajectories"] and call["schedule"].beta_max == 9
    assert (call["x0"].tolist(), call["ts"].tolist()) == ([1, -0.5], [1])


def test_options_take_precedence_over_the_file(verdicts):
    store()
    np.save("starts.npy", np.arange(6).reshape(3, 2))
    np.save("plain.npy", np.zeros((3, 1, 2)))
    vpsde("check run.npz --schedule edm --x0 starts.npy --ts 2 --tolerance 0.1 --false-alarm 0.01")
    vpsde("check plain.npy --x0 4 --ts 1")
    vpsde("check plain.npy --x0 4 --ts 1 --trajectories")
    given, plain, flagged = verdicts
    assert isinstance(given["schedule"], vp.EDM) and given["x0"].shape == (3, 2)
    assert (given["ts"].tolist(), given["tolerance"], given["false_alarm"]) == ([2], 0.1, 0.01)
    assert (plain["x0"].tolist(), plain["tolerance"], plain["false_alarm"]) == ([4, 4], 0.05, 1e-6)
    assert (plain["trajectories"], flagged["trajectories"]) == (False, True)


@pytest.mark.parametrize(
    ("run", "options", "judged"),
    [
        ({}, "", [None, 1000]),
        ({}, "--tolerance 1e-6", [None]),
        ({}, "--schedule linear", [None]),
        ({}, "--ts 1", [None]),
        ({}, "--steps 5", [5]),
        ({"steps": 999}, "", [None]),
        ({"solver": "Heun"}, "", [None]),
        ({"spacing": "karras"}, "", [None]),
    ],
)
def test_only_accurate_default_steps_get_a_second_hearing(run, options, judged, verdicts):
    verdicts.verdict = "inconclusive"
    store(**run)
    vpsde(f"check run.npz {options}", 3)
    assert [call["steps"] for call in verdicts] == judged


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check missing.npy", "missing.npy"),
        ("check in.npy --x0 1", "Pass --ts"),
        ("check in.npy --ts 1", "Pass --x0"),
        ("check in.npy --x0 1 --ts 1 --schedule ''", "neither a file nor"),
        ("check in.npy --x0 1 --ts 1 --spacing karras", "with --steps"),
        ("schedule --ts 2", "range of times"),
        ("schedule --compare linear:t_max=2", "different times"),
    ],
)
def test_bad_input_is_refused(line, message):
    np.save("in.npy", [[0.1], [0.2]])
    assert message in refusal(line)


def test_schedules_are_compared_and_a_files_name_stays_text():
    np.save("_$^{a$.npy", np.linspace(1e-4, 0.02, 1000))
    found = as_json("schedule --compare './_$^{a$.npy' --plot s.svg")
    assert_allclose(found["gap"]["relative_alpha_bar"]["value"], 1 - 4.03583 / 4.31857, 1e-4)
    first, *_, last = found["schedules"][0]["rows"]
    assert (first["t"], last["t"]) == (0, 1)
    assert_allclose([last["beta"], last["alpha_bar"]], [20, np.exp(-10.05)], 1e-12)
    assert "<!-- _$^{a$.npy" in Path("s.svg").read_text()
    assert [ax.get_ylabel() for ax in plt.gcf().axes] == ["β", "ᾱ", "log-SNR"]


def test_schedule_prints_sigma_and_g_but_no_gap():
    line = "schedule --schedule flow --compare edm --ts 0.5,1"
    found = as_json(line)
    flow, edm = ([(r["sigma"], r["diffusion"]) for r in s["rows"]] for s in found["schedules"])
    assert flow[1] == (1, None)
    assert_allclose([flow[0], *edm], [(0.5, 2**0.5), (0.5, 1), (1, 2**0.5)])
    assert found["gap"] is None
    lines = vpsde(line).stdout.splitlines()
    assert lines[1].split() == ["t", "β", "γ", "α", "ᾱ", "σ", "log-SNR", "g"]
    assert "only between variance-preserving" in lines[-1]
