"""Run jdimred from a clone, with nothing installed but Python 3.11 or later.

    python3 run.py lda iris     any jdimred command
    python3 run.py test         the tests; further arguments go to pytest
    python3 run.py bench        the benchmarks; further arguments go to pytest
    python3 run.py lint         ruff and mypy
    python3 run.py h100         compile for an H100, with no device; further arguments go to pytest
    python3 run.py script NAME  a module in scripts/, such as classic.iris

The first call creates the environment in .venv.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
# The CUDA packages are large and want the newest Python, so they have their own.
FOR_H100 = ROOT / ".venv-h100"
PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
# These slow down the peers, or every cold start.
UNFAIR = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def module(*arguments, environment=ENVIRONMENT, **options):
    code = subprocess.call([environment / PYTHON, "-m", *arguments], **options)
    if code:
        sys.exit(code)


def newest_python():
    """The newest on the PATH or of pyenv's that can make an environment."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(30, sys.version_info.minor, -1):
        name = f"python3.{minor}"
        for found in filter(None, [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]):
            if not subprocess.run(
                [found, "-c", "import ensurepip"], capture_output=True
            ).returncode:
                return found
    return sys.executable


def install(extras, environment=ENVIRONMENT):
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamp = environment / f"installed-{extras}-{digest}"
    if not stamp.exists():
        print(f"Installing into {environment} ...", file=sys.stderr)
        if not (environment / PYTHON).exists():
            python = newest_python() if environment == FOR_H100 else sys.executable
            subprocess.run([python, "-m", "venv", environment], check=True)
        module("pip", "install", "-q", "-e", f".[{extras}]", environment=environment, cwd=ROOT)
        stamp.touch()


def main(command="--help", *rest):
    if command == "test":
        install("cli,dev,formats")
        module("pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile", *rest, cwd=ROOT)
    elif command == "lint":
        install("cli,dev,formats")
        for tool in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
            module(*tool, cwd=ROOT)
    elif command == "bench":
        install("cli,dev,peers")
        fair = {name: value for name, value in os.environ.items() if name not in UNFAIR}
        module("pytest", "benchmarks", *rest, cwd=ROOT, env=fair)
    elif command == "h100":
        if sys.platform != "linux":
            sys.exit("JAX has its CUDA compiler only for Linux.")
        install("h100", FOR_H100)
        parallel = ("-n", "auto", "--maxprocesses", "8", "--dist", "worksteal")
        module("pytest", "scripts/h100", *parallel, *rest, environment=FOR_H100, cwd=ROOT)
    elif command == "script" and rest:
        install("cli")
        module(f"scripts.{rest[0]}", *rest[1:], env=os.environ | {"PYTHONPATH": str(ROOT)})
    else:
        install("cli")
        module("jdimred", command, *rest)


if __name__ == "__main__":
    main(*sys.argv[1:])
