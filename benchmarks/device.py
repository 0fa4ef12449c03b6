"""Test, tune and time the library on the device at hand, in under ten minutes, and write a report.

    python -m benchmarks.device [REPORT.md]

A part that runs out of time is interrupted, and the report has what it had found by then.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
_SECONDS = 570
_GRACE = 5
_TESTS = [
    "tests/test_accelerators.py",
    "tests/test_docs.py::test_each_public_name_has_an_example_that_gives_what_it_shows",
    "tests/test_estimators.py::test_jax_in_gives_jax_out_and_pickles",
    "tests/test_batched.py::test_equals_a_loop",
]
_PYTEST = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
# The title, the arguments of ``python -m``, and the share of the time that is left.
PARTS = [
    ("Tests", [*_PYTEST, "-n", "auto", "--maxprocesses", "12", *_TESTS], 0.2),
    ("Tuner", ["jdimred", "tune"], 0.3),
    ("Device", ["jdimred", "info"], 0.1),
    (
        "UMAP of 1,000,000 x 50",
        ["benchmarks.embedding", "UMAP", "1000000", "gaussian", "warm"],
        0.17,
    ),
    (
        "t-SNE of 1,000,000 x 50",
        ["benchmarks.embedding", "TSNE", "1000000", "gaussian", "warm"],
        0.2,
    ),
    ("Benchmarks", [*_PYTEST, "benchmarks/test_speed.py", "-k", "float32", "--benchmark-quiet"], 1),
]


def run(arguments, seconds):
    """The output, and whether the part ended well and in time."""
    # The peers and the test processes share the device's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output}
        process, note = subprocess.Popen([sys.executable, "-m", *arguments], **options), ""
        for stop, limit in ((signal.SIGINT, seconds), (signal.SIGKILL, _GRACE)):
            try:
                process.wait(limit)
            except subprocess.TimeoutExpired:
                process.send_signal(stop)
                note = f"\nInterrupted after {seconds:.0f} s."
        output.seek(0)
        return output.read().strip() + note, not (process.wait() or note)


def main(report="device.md"):
    deadline, failed = time.monotonic() + _SECONDS, []
    with Path(report).open("w", encoding="utf-8") as file:
        for title, arguments, share in PARTS:
            output, is_good = run(arguments, (deadline - time.monotonic()) * share)
            failed += [] if is_good else [title]
            table = [line for line in output.splitlines() if line.startswith("| ")]
            rest = [line for line in output.splitlines() if not line.startswith("| ")]
            lines = [f"## {title}", "", *table, "", "```", *rest[-60:], "```", ""]
            for stream in (file, sys.stdout):
                print(*lines, sep="\n", file=stream, flush=True)
    return f"Failed or ran out of time: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
