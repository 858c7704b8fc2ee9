"""What a new process pays for before its first result."""

import subprocess
import sys

import numpy as np

import vpsde_jax as vp

WITHOUT_A_SOLVER = """
import sys
import numpy as np
from typer.testing import CliRunner
import vpsde_jax as vp
from vpsde_jax.cli import app

def run(line):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 0, result.output

flow = vp.RectifiedFlow()
assert vp.verify.noising(lambda x0, e, t: (1 - t) * x0 + t * e, flow, shape=())
assert vp.verify.formula(lambda x0, e, t: e - x0, flow, given=("x0", "noise"), returns="velocity")
assert vp.marginal(flow, 1.0, 0.5).mean == 0.5
run("schedule --schedule flow")
assert "scipy.special" not in sys.modules

samples = np.random.default_rng(0).normal(0.5, 0.5, (65_536, 1))
assert vp.verify.samples(samples, flow, 1.0, [0.5])
np.save("samples.npy", samples)
run("check samples.npy --schedule flow --x0 1 --ts 0.5")
assert "diffrax" not in sys.modules
"""


def test_work_that_needs_no_solver_does_not_import_one(tmp_path):
    command = [sys.executable, "-c", WITHOUT_A_SOLVER]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_verdict_on_a_table_compiles_nothing(compilations):
    betas = np.linspace(1e-4, 0.02, 731)  # A length that no other test has compiled for.
    alpha_bar = np.cumprod(1 - betas)
    snr = alpha_bar / (1 - alpha_bar)
    assert vp.verify.formula(lambda k: snr[k], vp.Discrete(betas), given=(), returns="snr")
    assert not compilations
