"""Running `vpsde` in this process."""

import io
import json
import shlex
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
