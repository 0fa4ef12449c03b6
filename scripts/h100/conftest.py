import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JDIMRED_CACHE"] = "off"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

import jax
import pytest


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every benchmark case and row bucket")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def _room():
    yield
    # Each CPU program takes hundreds of Linux's 65,530 memory maps.
    if len(jax.devices()[0].client.live_executables()) > 100:
        jax.clear_caches()


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = sorted(row for report in reports for _, row in report.user_properties)
    terminalreporter.section(f"compiled for an H100 by JAX {jax.__version__}")
    head = ["Work", "Programs", "Launches", "Budget", "Waits", "Budget", "Temporary memory (MB)"]
    for cells in (head, ["---"] * len(head), *rows):
        terminalreporter.write_line(f"| {' | '.join(cells)} |")
