"""Run jdimred from a clone, with nothing installed but Python 3.11 or later.

    python3 run.py lda iris     any jdimred command
    python3 run.py test         the tests; further arguments go to pytest
    python3 run.py bench        the benchmarks; further arguments go to pytest
    python3 run.py lint         ruff and mypy
    python3 run.py script NAME  a module in scripts/, such as classic.iris

The first call creates the environment in .venv.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# These slow down the peers, or every cold start.
UNFAIR = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def module(*arguments, **options):
    code = subprocess.call([PYTHON, "-m", *arguments], **options)
    if code:
        sys.exit(code)


def install(extras):
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamp = ENVIRONMENT / f"installed-{extras}-{digest}"
    if not stamp.exists():
        print(f"Installing into {ENVIRONMENT} ...", file=sys.stderr)
        if not PYTHON.exists():
            venv.create(ENVIRONMENT, with_pip=True)
        module("pip", "install", "--quiet", "--editable", f".[{extras}]", cwd=ROOT)
        stamp.touch()


def main(command="--help", *rest):
    if command == "test":
        install("cli,dev")
        module("pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile", *rest, cwd=ROOT)
    elif command == "lint":
        install("cli,dev")
        for tool in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
            module(*tool, cwd=ROOT)
    elif command == "bench":
        install("dev,peers")
        fair = {name: value for name, value in os.environ.items() if name not in UNFAIR}
        module("pytest", "benchmarks", *rest, cwd=ROOT, env=fair)
    elif command == "script" and rest:
        install("cli")
        module(f"scripts.{rest[0]}", *rest[1:], env=os.environ | {"PYTHONPATH": str(ROOT)})
    else:
        install("cli")
        module("jdimred", command, *rest)


if __name__ == "__main__":
    main(*sys.argv[1:])
