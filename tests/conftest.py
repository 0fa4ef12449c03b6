import ctypes
import gc
import os
import re
from importlib.metadata import version

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Each core has a test process already, and BLAS's idle threads would spin on the others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing and compiling are most of the tests' time, and these spare some of it.
os.environ.setdefault(
    "XLA_FLAGS",
    (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        " --xla_cpu_multi_thread_eigen=false --xla_cpu_enable_concurrency_optimized_scheduler=false"
    )
    * version("jaxlib").startswith("0.10."),
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")


from contextlib import ExitStack
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pytest

from jdimred._numerics.tuning import tuning
from jdimred._runtime import programs
from tests.helpers import QUICK

# Tracing leaves millions of objects in caches, and each full collection visits them all.
gc.set_threshold(100_000, 50, 100)


def pytest_addoption(parser):
    parser.addoption("--platform", help="run another platform's programs, such as a gpu's")
    parser.addoption("--all", action="store_true", help="also run the slow cases")
    parser.addoption("--poison", action="store_true", help="fill fresh memory with NaN")


def pytest_configure(config):
    """The processes of one run share their programs, and never see the user's cache."""
    if config.getoption("--poison"):
        ctypes.CDLL(None).mallopt(-6, 256)  # glibc's M_PERTURB, which inverts the low byte.
    if not hasattr(config, "workerinput"):
        folder = TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JDIMRED_CACHE"] = folder.name


def _is_usual(item):
    kept = item.get_closest_marker("usually")
    return (
        re.search(*kept.args, item.callspec.id)
        if kept
        else not item.get_closest_marker("exhaustive")
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        items[:] = filter(_is_usual, items)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each program compiled."""
    seen = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def used(monkeypatch):
    """The distinct programs that are called, by name, whether or not they are compiled already."""
    seen, stored = {}, programs._program

    def program(*key):
        seen[key] = key[0].__name__
        return stored(*key)

    monkeypatch.setattr(programs, "_program", program)
    return seen.values()


# These run long programs, or are there to check what the optimiser makes of large ones.
_OPTIMISED = ("large_tables", "forest", "limits", "classic")


@pytest.fixture(scope="module", autouse=True)
def _programs(request):
    """Most tests spend their time compiling, which takes half as long without optimisation."""
    quick = not any(name in request.module.__name__ for name in _OPTIMISED)
    jax.config.update("jax_disable_most_optimizations", quick)
    # Another tuning also keeps the programs of the two kinds of module apart.
    changes = dict(QUICK) if quick else {}
    if platform := request.config.getoption("--platform"):
        changes["platform"] = platform
    with tuning(**changes):
        yield


@pytest.fixture(autouse=True)
def _room():
    """JAX keeps every program of the core, and each takes 100 of Linux's 65,530 memory maps."""
    if len(jax.devices()[0].client.live_executables()) > 420:
        jax.clear_caches()


@pytest.fixture
def tuned():
    """`jdimred.tuning`, until the end of the test."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(tuning(**changes))


@pytest.fixture
def collect():
    """`gc.collect`, without searching all that earlier tests have left."""
    gc.freeze()
    yield gc.collect
    gc.unfreeze()
