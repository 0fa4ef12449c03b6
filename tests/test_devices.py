import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def run_together(*argument_lists):
    command, environment = (
        [sys.executable, "-m", "tests.spread"],
        os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    processes = [
        subprocess.Popen([*command, *own], cwd=ROOT, env=environment) for own in argument_lists
    ]
    try:
        assert not any(process.wait(timeout=300) for process in processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.exhaustive
def test_four_devices():
    run_together([])


@pytest.mark.exhaustive
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together([address, "0"], [address, "1"])
