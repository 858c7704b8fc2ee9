import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
# Test workers share one GPU, if there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Workers fill the cores, so BLAS's threads would only spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Tracing makes millions of objects that last, which the collector would scan again and again.
gc.set_threshold(200_000, 50, 100)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def key():
    return jax.random.key(int(os.environ.get("TEST_SEED", "0")))


@pytest.fixture
def rng():
    return np.random.default_rng(int(os.environ.get("TEST_SEED", "0")))


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    events = []

    def record(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)
