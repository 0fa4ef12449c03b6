import os

import pytest

from benchmarks import report

# JAX would otherwise take most of a GPU's memory, and leave none for the peers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_TIMINGS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="also time each fit in a fresh process")


@pytest.fixture
def timings(request):
    return request.config.stash.setdefault(_TIMINGS, [])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("ratios")
    for line in report.table(config.stash.get(_TIMINGS, [])):
        terminalreporter.write_line(line)
