import gc
import os
import tempfile
from contextlib import nullcontext

import jax
import numpy as np
import pytest
from hypothesis import settings
from quick_compiling import optimised

os.environ["MPLBACKEND"] = "agg"
# Workers fill the cores, so BLAS's threads would only spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Tracing makes millions of objects that last, which the collector would scan again and again.
gc.set_threshold(200_000, 50, 100)


def configure_jax(name, value):
    """Here, and in the processes that start from here."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_configure(config):
    # Writing a traceback into each operation slows lowering, and no test reads them.
    configure_jax("jax_traceback_in_locations_limit", 0)
    if not hasattr(config, "workerinput"):
        # Workers and subprocesses share what they compile: for this run, unless a cache is set.
        folder = tempfile.TemporaryDirectory(prefix="vpsde-compiled-")
        config.add_cleanup(folder.cleanup)
        cache = jax.config.jax_compilation_cache_dir or folder.name
        configure_jax("jax_compilation_cache_dir", cache)
        configure_jax("jax_persistent_cache_min_compile_time_secs", 0)
    # An entry that another worker is still writing is compiled again.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


@pytest.fixture(autouse=True)
def compiler_effort(request):
    with optimised() if request.node.get_closest_marker("fully_compiled") else nullcontext():
        yield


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
