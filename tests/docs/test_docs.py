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

ROOT = Path(__file__).resolve().parents[2]
HAS_TORCH = importlib.util.find_spec("torch") is not None
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The examples are a user's code, under JAX's default rules.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
    plt.close("all")


def assert_printed(shown, printed):
    """The page may wrap lines and cut text with `...`. A decimal's last digit may be off by one."""
    parts = re.split(r"(\d+\.\d+|\.\.\.|\s+)", shown.strip())
    pattern, decimals = "", []
    for part in parts:
        if re.fullmatch(r"\d+\.\d+", part):
            pattern += r"(\d+\.?\d*)"
            decimals.append(part)
        elif part == "...":
            pattern += ".*"
        else:
            pattern += r"\s+" if part.isspace() else re.escape(part)
    match = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    assert match, f"The page shows:\n{shown}\nThe code prints:\n{printed}"
    for decimal, found in zip(decimals, match.groups(), strict=True):
        # Float32 sums differ from one processor to another in the sixth place.
        slack = max(1.5 * 10 ** -len(decimal.split(".")[1]), 1e-6)
        assert abs(float(found) - float(decimal)) <= slack, f"{decimal} is {found} in:\n{printed}"


@pytest.mark.parametrize(
    "page",
    [pytest.param(PAGES[0], marks=pytest.mark.fully_compiled), *PAGES[1:]],
    ids=lambda page: page.name,
)
def test_examples_run_and_print_what_is_shown(page, capsys):
    """A `text` block shows what the `python` block before it prints."""
    text, names = page.read_text(encoding="utf-8"), {}
    for language, block in re.findall(r"```(python|text)\n(.*?)```", text, re.DOTALL):
        if language == "text":
            assert_printed(block, capsys.readouterr().out)
            continue
        if not HAS_TORCH and re.search(r"^(import|from) (torch|diffusers)", block, re.MULTILINE):
            pytest.skip("The rest of the page needs torch.")
        capsys.readouterr()
        exec(block, names)
    for name, example in names.items():
        if name.startswith("test_"):
            example()
    for line in re.findall(r"^vpsde (.*)", text, re.MULTILINE):
        if HAS_TORCH or not line.startswith("audit"):
            result = CliRunner().invoke(app, shlex.split(line))
            assert result.exit_code == 0, result.output


def links(page):
    """The file and the heading of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, target


def test_each_figure_is_shown_once():
    shown = [target for page in PAGES for target, _ in links(page) if target.suffix == ".png"]
    assert sorted(shown) == sorted((ROOT / "docs/figures").glob("*.png"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("figures.py . --small", "reverse_time.png"),
        ("calibration.py 1", "| closed form | 100 | 3 × 32 × 32 |"),
        ("benchmark.py overhead", "| 300 × 1,000, 4 |"),
    ],
)
def test_experiments_run_at_small_sizes(line, expected, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_path(str(ROOT / "experiments" / sys.argv[0]), run_name="__main__")
    assert expected in capsys.readouterr().out
