"""Run the tests, and then the headline benchmarks, on the lowest and the newest versions.

    python3 scripts/check_versions.py [--no-benchmarks] [--only lowest|newest]

"lowest" pins every dependency at the bound that pyproject.toml declares.
python3.11 and python3.12 must be on the PATH. The environments are made afresh, and removed.
"""

import argparse
import os
import subprocess
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INTERPRETERS = {"lowest": "python3.11", "newest": "python3.12"}
HEADLINES = "float32 and ([pca- or [lda- or [factors- or [pca_batch- or [lda_batch-)"


def lowest_pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["cli"]
    return [requirement.replace(">=", "==") for requirement in declared]


def check(versions: str, benchmarks: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([INTERPRETERS[versions], "-m", "venv", folder], check=True)
        python = Path(folder, "Scripts" if os.name == "nt" else "bin", "python")

        def module(*arguments: str) -> bool:
            return subprocess.call([python, "-m", *arguments], cwd=ROOT) == 0

        extras = ".[cli,dev,peers]" if benchmarks else ".[cli,dev]"
        pins = lowest_pins() if versions == "lowest" else []
        if not module("pip", "install", "--quiet", *pins, extras):
            return False
        module("jdimred", "info")
        passed = module("pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile")
        timed = not benchmarks or module(
            "pytest", "-q", "benchmarks/test_speed.py", "-k", HEADLINES
        )
        return passed and timed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-benchmarks", action="store_true")
    parser.add_argument("--only", choices=INTERPRETERS)
    options = parser.parse_args()
    chosen = [options.only] if options.only else INTERPRETERS
    failed = [name for name in chosen if not check(name, not options.no_benchmarks)]
    raise SystemExit(f"Failed on {', '.join(failed)}." if failed else 0)
