import os
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import refusal, vpsde

from vpsde_jax.cli.output import progress_bar, whole_file


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "line",
    [
        "converge --schedule in.svg --csv",
        "converge --x0 in.svg --plot",
        "simulate --force --ts in.svg -o",
        "simulate --x0 in.svg --plot",
        "simulate --data in.svg --force -o",
        "verify --schedule in.svg --plot",
        "verify --schedule unscaled:betas:in.svg --plot",
        "audit in.svg --plot",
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


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "pip install matplotlib" in vpsde("verify --plot p.png", 2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify --plot p.doc", ".png"),
        ("simulate -o missing/p.npz", "folder that exists"),
        ("simulate -o .", "give a file's name"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused(line, message):
    assert message in refusal(line)


def test_a_folder_that_is_read_only_is_refused(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert "read-only" in refusal("simulate")


def test_an_interrupted_write_leaves_the_old_file(simulations, monkeypatch):
    def interrupted(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    Path("paths.npz").write_text("old")
    monkeypatch.setattr(np, "savez", interrupted)
    vpsde("simulate --force --steps 2", 130)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("paths.npz", "old")]


def test_a_link_is_written_through():
    os.symlink("target", "link")
    with whole_file(Path("link")) as partial:
        partial.write_text("new")
    assert Path("link").is_symlink() and Path("target").read_text() == "new"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no named pipes in folders.")
def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with whole_file(Path("pipe")) as partial:
            partial.write_text("new")
        assert reader.read() == "new"


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress_bar("Working") as progress:
        progress(1, 4)
    assert ("25%" in capsys.readouterr().err) == terminal
