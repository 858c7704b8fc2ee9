import pytest


@pytest.fixture(autouse=True)
def fewer_times(request, monkeypatch):
    """A verdict's cost grows with the times probed, and few tests need all 21,000."""
    if "all_times" not in request.fixturenames:
        monkeypatch.setattr("vpsde_jax.verify._formulas.probe._IRREGULAR_TIMES", 1000)


@pytest.fixture
def all_times():
    """Turns `fewer_times` off."""
