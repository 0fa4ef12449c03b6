"""Results as text for a terminal."""

import math
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table as Grid

from jdimred.cli.result import Listing, Result
from jdimred.io.tables import described

_MAX_ROWS = 12
_MAX_AXES = 5
_NOT_SHOWN = ("coefficients",)
_PERCENTAGES = ("share", "accuracy")
_TITLES = {
    "chi_square": "Chi-square",
    "search_accuracy": "Accuracy in the search (optimistic)",
    "search_r2": "R-squared in the search (optimistic)",
    "out_of_bag_accuracy": "Out-of-bag accuracy",
    "out_of_bag_r2": "Out-of-bag R-squared",
    "training_r2": "Training R-squared",
    "cross_validated_rmse": "Cross-validated RMSE",
    "dof": "Degrees of freedom",
    "p_value": "p",
    "rmsea": "RMSEA",
    "srmr": "SRMR",
    "tli": "TLI",
    "bic": "BIC",
    "kl_divergence": "KL divergence",
    "cross_validated_accuracy": "Cross-validated accuracy",
}
# The table of axes shows these.
_ONLY_COMPARED = ("axes", "first_share", "total_share")


def printable(text: Any) -> str:
    """Text from a file, with control characters shown rather than obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def show_lines(*parts: str | Grid) -> None:
    # Names from a file are printed as they are, never read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part), soft_wrap=True)
        else:
            # Numbers that are cut short mislead, so a wide table runs past a narrow terminal.
            width = console.measure(part, options=console.options.update_width(10_000)).maximum
            console.width = max(console.width, width)
            console.print(part)


def _cell(value: Any, form: str) -> str:
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return ""
        is_unreadable = form == "z.3f" and math.fabs(value) >= 1e6
        return format(value, "#.4g" if is_unreadable else form).removesuffix(".")
    return "" if value is None else printable(value)


def _grid(listing: Listing, most_rows: int, most_columns: int) -> Grid:
    titles = list(listing.columns)
    titles = titles[:most_columns] + [
        own for own in titles[most_columns:] if own in ("Uniqueness", "VIP")
    ]
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False)
    grid.add_column(printable(listing.heading), overflow="fold", max_width=40)
    for title in titles:
        grid.add_column(printable(title), justify="right")
    shown = range(len(listing.names))[:most_rows] if listing.shown is None else listing.shown
    for row in shown:
        cells = (_cell(listing.columns[title][row], listing.form) for title in titles)
        grid.add_row(printable(listing.names[row]), *cells)
    if len(listing.names) > len(shown):
        grid.add_row(f"and {len(listing.names) - len(shown)} more")
    return grid


def _title(fact: str) -> str:
    return _TITLES.get(fact, fact.replace("_", " ").capitalize())


def _figure(fact: str, value: Any) -> str:
    is_large = isinstance(value, float | np.floating) and 1000 <= math.fabs(value) < 1e9
    return _cell(value, ".1%" if fact.endswith(_PERCENTAGES) else ".0f" if is_large else ".4g")


def show_steps(result: Result, prefix: str = "") -> None:
    show_lines(*(prefix + line for line in described(result.data.steps) + result.cautions))


def show(result: Result) -> None:
    n_rows, n_columns = result.data.features.shape
    show_lines(f"{result.title} of {n_rows} rows, {n_columns} columns")
    show_steps(result)
    for name, listing in result.listings.items():
        if name not in _NOT_SHOWN:
            show_lines("", _grid(listing, _MAX_ROWS, _MAX_AXES))
    facts = {fact: own for fact, own in result.facts.items() if fact not in _ONLY_COMPARED}
    lines = [f"{_title(fact)}: {_figure(fact, own) or 'none'}" for fact, own in facts.items()]
    show_lines(*([""] if lines else []), *lines)


def show_whole(listing: Listing) -> None:
    show_lines("", _grid(listing, len(listing.names), len(listing.columns)))


def show_comparison(rows: list[dict[str, Any]]) -> None:
    facts = dict.fromkeys(fact for row in rows for fact in row if fact not in ("file", "error"))
    columns = {_title(own): np.array([_figure(own, row.get(own)) for row in rows]) for own in facts}
    if any("error" in row for row in rows):
        columns["Result"] = np.array(["failed" if "error" in row else "" for row in rows])
    names = [row["file"] for row in rows]
    show_whole(Listing("File", names, columns))
