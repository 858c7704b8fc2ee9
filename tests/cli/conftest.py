import inspect

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import vpsde_jax as vp


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
    assert not jax.config.jax_enable_x64


def spy(monkeypatch, module, name, calls, result):
    """Replace a function by one that notes its arguments, which must fit the real signature."""
    signature = inspect.signature(getattr(module, name))

    def record(*args, **kwargs):
        calls.append(signature.bind(*args, **kwargs).arguments)
        return result()

    monkeypatch.setattr(module, name, record)


class Verdicts(list):
    verdict = "pass"


@pytest.fixture
def verdicts(monkeypatch):
    """The arguments of each verdict that a command asks for. It is given `verdicts.verdict`."""
    calls = Verdicts()
    for name in ("moments", "samples"):
        spy(monkeypatch, vp.verify, name, calls, lambda: vp.Report(calls.verdict, "", [], {}))
    return calls


@pytest.fixture
def simulations(monkeypatch):
    """The arguments of each simulation that a command asks for. It is given zeros."""
    calls = []
    dtypes = {False: np.float32, True: np.float64}
    spy(monkeypatch, vp, "simulate", calls, lambda: np.zeros(2, dtypes[jax.config.jax_enable_x64]))
    return calls
