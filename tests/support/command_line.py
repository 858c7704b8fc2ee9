"""Running `vpsde` in this process."""

import io
import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from vpsde_jax.cli import app

DATA = Path(__file__).parents[1] / "data"


def vpsde(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(line, status=0):
    return json.loads(vpsde(f"{line} --json", status).stdout, parse_constant=pytest.fail)


def npy(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


def archive(member, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(member, content)
    return buffer.getvalue()


def refusal(line):
    return as_json(line, 2)["error"]


def record(path="paths.npz"):
    with np.load(path) as file:
        return json.loads(str(file["run"]), parse_constant=pytest.fail)
