"""The ``jdimred`` command."""

import gc
import io
import sys
from importlib.util import find_spec

_NEEDED = ("matplotlib", "openpyxl", "pandas", "pyarrow", "rich", "typer")


def main() -> None:
    if not all(map(find_spec, _NEEDED)):
        raise SystemExit('The command line needs the "cli" extra: pip install ".[cli]" in a clone.')
    from jdimred.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()  # Until the command has loaded its libraries.
    app(prog_name="jdimred")
