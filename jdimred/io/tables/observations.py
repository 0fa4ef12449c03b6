"""Remove the rows that are not observations: blank rows, footnotes and totals."""

import re

import numpy as np

from jdimred.io.tables import cells
from jdimred.io.tables.table import Table

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


def _leave_out_empty(table: Table) -> None:
    """Remove blank rows, and those of three or more cells that have only words in the first."""
    first, *others = table.columns.values()
    places = np.arange(len(table.rows))
    for column in others:
        # Most rows are cleared by one or two cells, so the rest need not be read.
        places = places[cells.are_blank(column.take(places))]
        if not len(places):
            return
    own = first.take(places)
    remarks = cells.numbers(own, table.decimal or ".").words & (len(others) > 1)
    table.note_rows("as titles or remarks", table.rows[places[remarks]])
    if (unwanted := remarks | cells.are_blank(own)).any():
        table.leave_out(places[unwanted])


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
    """For a sheet or a text file, which people edit. Other formats hold nothing else."""
    _leave_out_empty(table)
    for _ in ("total", "mean"):
        if len(table.rows) > 3 and _ends_in_summary(table):
            table.note_rows("as a summary of the others", table.rows[-1:])
            table.leave_out(np.array([-1]))
