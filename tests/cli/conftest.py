import jax
import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
    assert not jax.config.jax_enable_x64
