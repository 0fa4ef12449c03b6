"""A folder imports only from those above it."""

import ast
import sys

import pytest

from tests.helpers import ROOT

ORDER = [
    "_numerics",
    "core",
    "_tables",
    "_runtime",
    "estimators",
    "experiments",
    "io",
    "plot",
    "cli",
]


def imported(folder):
    """The dotted names that a folder imports, anywhere in its files."""
    for path in (ROOT / "jdimred" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.parent.name for path in ROOT.glob("jdimred/*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_import_order(folder):
    used = {name.split(".")[1] for name in imported(folder) if name.startswith("jdimred.")}
    # The package's own names are those of estimators, experiments and io.
    used = {name if name in ORDER else "io" for name in used - {"__version__"}}
    assert used <= set(ORDER[: ORDER.index(folder) + 1])


@pytest.mark.parametrize("folder", ["_numerics", "core"])
def test_the_core_needs_only_jax_numpy_and_optax(folder):
    outside = {name.split(".")[0] for name in imported(folder)} - sys.stdlib_module_names
    assert outside <= {"jax", "jdimred", "lazy_loader", "numpy", "optax"}


@pytest.mark.parametrize("folder", ORDER)
def test_no_private_name_of_a_library(folder):
    outside = [name for name in imported(folder) if not name.startswith("jdimred")]
    assert not [name for name in outside if "._" in name]
