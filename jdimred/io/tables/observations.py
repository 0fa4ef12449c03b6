"""Remove the rows that are not observations: blank rows, footnotes and totals."""

import re

import numpy as np

from jdimred.io.tables import cells
from jdimred.io.tables.table import Table

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


def _leave_out_empty(table: Table) -> None:
    """Remove rows with no value and, among three or more columns, those with one word alone."""
    places = np.arange(len(table.rows))
    values, remarks = np.zeros((2, len(places)), int)
    for column in table.columns.values():
        # Most rows are cleared by their first cells, so the rest need not be read.
        own = column.take(places)
        parsed = cells.numbers(own, table.decimal or ".")
        values += ~np.isnan(parsed.values)
        remarks += parsed.words
        doubtful = (values == 0) & (remarks <= (len(table.columns) > 2))
        places, values, remarks = places[doubtful], values[doubtful], remarks[doubtful]
        if not len(places):
            return
    table.note("Rows left out, as they hold no value", table.rows[places[remarks > 0]].tolist())
    table.leave_out(places, None)


def _ends_in_summary(table: Table) -> bool:
    """Whether the last row is named as a total or a mean, or is the sum of the others."""
    first = next(iter(table.columns.values()))
    if _SUMMARY.fullmatch(str(first[-1]).strip()):
        return str(first[-1]).strip() not in cells.words(first[:-1]).levels
    sums = 0
    for column in table.columns.values():
        values = cells.numbers(column, table.decimal or ".").values
        if np.isfinite(values[-1]):
            if not np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-4, atol=0):
                return False
            sums += int(np.count_nonzero(np.nan_to_num(values[:-1])) > 2)
    return sums > 1


def keep_only_observations(table: Table) -> None:
    _leave_out_empty(table)
    if not len(table.rows):
        raise ValueError("The file has a header but no rows.")
    for _ in ("total", "mean"):
        if len(table.rows) > 3 and _ends_in_summary(table):
            table.leave_out(np.array([len(table.rows) - 1]), "as a summary of the others")
