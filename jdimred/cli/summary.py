"""A fitted model as text for a terminal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table as Grid

from jdimred.io.tables import Table

_MOST_ROWS = 12
_MOST_AXES = 5
_PREFIXES = {"PCA": "PC", "LDA": "LD", "GDA": "GD"}


def _printable(text: Any) -> str:
    """Text from a file, with control characters shown rather than obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _grid(heading: str, names: Sequence[Any], columns: dict[str, Any], form: str) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD)
    grid.add_column(heading, overflow="fold")
    for title in columns:
        grid.add_column(title, justify="right")
    for row, name in enumerate(names[:_MOST_ROWS]):
        grid.add_row(_printable(name), *(format(values[row], form) for values in columns.values()))
    if len(names) > _MOST_ROWS:
        grid.add_row(f"and {len(names) - _MOST_ROWS} more")
    return grid


def _variables(heading: str, names: np.ndarray, matrix: np.ndarray, axes: list[str]) -> Grid:
    """All variables in their order if they fit, and otherwise the strongest."""
    matrix = matrix[:, :_MOST_AXES]
    order = np.arange(len(names))
    if len(names) > _MOST_ROWS:
        order = np.argsort(-np.abs(matrix).max(axis=1), kind="stable")
    return _grid(
        heading, list(names[order]), dict(zip(axes, matrix[order].T, strict=False)), "z.3f"
    )


def show(method: str, model: Any, table: Table, cautions: list[str]) -> None:
    # Names from the file are printed as they are, never read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    n_rows, n_columns = table.features.shape
    classes = "" if method == "PCA" else f", {len(model.classes_)} classes"
    console.print(f"{method} of {n_rows} rows, {n_columns} columns{classes}")
    for note in table.notes + cautions:
        console.print(_printable(note), soft_wrap=True)
    if getattr(model, "shrinkage_", 0):
        console.print(f"Few rows for so many columns: estimated shrinkage {model.shrinkage_:.3f}")

    axes = [f"{_PREFIXES[method]}{number + 1}" for number in range(model.n_components_)]
    shares = model.explained_variance_ratio_
    size = (
        {"Variance": model.explained_variance_}
        if method == "PCA"
        else {"Fisher ratio": model.fisher_ratios_}
    )
    console.print(
        _grid("Axis", axes, size | {"Share": shares, "Cumulative": shares.cumsum()}, "#.4g")
    )
    if method == "PCA":
        console.print(_variables("Weight", model.feature_names_in_, model.components_.T, axes))
        return
    if method == "LDA":
        console.print(_variables("Correlation", model.feature_names_in_, model.structure_, axes))
    right = model.predict(table.features) == table.labels
    counts = {
        "Rows": model.counts_.astype(int),
        "Right": [right[table.labels == label].sum() for label in model.classes_],
    }
    console.print(_grid("Class", model.classes_.tolist(), counts, "d"))
    console.print(f"Accuracy on the training rows: {right.mean():.1%} ({right.sum()} of {n_rows})")
