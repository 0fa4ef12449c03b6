"""The ``jdimred`` command."""

import gc
import io
import os
import sys
from importlib.util import find_spec

from jdimred._numerics.cache import cache_folder

_NEEDED = ("matplotlib", "openpyxl", "pandas", "pyarrow", "rich", "typer")


def _keep_compiled_programs() -> None:
    """Have JAX, which reads these when it loads, reuse programs from earlier runs."""
    if (folder := cache_folder()) is None:
        return
    try:
        # Programs are run as they are found, so no one else may write here.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def main() -> None:
    if not all(map(find_spec, _NEEDED)):
        raise SystemExit('The command line needs the "cli" extra: pip install ".[cli]" in a clone.')
    from jdimred.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _keep_compiled_programs()
    gc.disable()  # Until the command has loaded its libraries.
    app(prog_name="jdimred")
