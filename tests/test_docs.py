import importlib.util
import re
import runpy
import shlex
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

from vpsde_jax.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The examples are a user's code, under JAX's default rules.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    for name, example in names.items():
        if name.startswith("test_") and ("torch" not in name or importlib.util.find_spec("torch")):
            example()
    for line in re.findall(r"^vpsde (.*)", text, re.MULTILINE):
        if line.startswith("audit") and not importlib.util.find_spec("torch"):
            continue
        result = CliRunner().invoke(app, shlex.split(line))
        assert result.exit_code == 0, result.output
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("figures.py . --small", "reverse_time.png"),
        ("calibration.py 1", "| closed form | 100 | 3 × 32 × 32 |"),
        ("benchmark.py schedules --scale 0.001", "| ScaledLinear |"),
    ],
)
def test_experiments_run_at_small_sizes(line, expected, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_path(str(ROOT / "experiments" / sys.argv[0]), run_name="__main__")
    assert expected in capsys.readouterr().out
