"""The ``jdimred`` command."""

from importlib.util import find_spec


def main() -> None:
    if not all(map(find_spec, ("pandas", "rich", "typer"))):
        raise SystemExit('The command line needs the "cli" extra: pip install ".[cli]" in a clone.')
    from jdimred.cli.commands import app

    app(prog_name="jdimred")
