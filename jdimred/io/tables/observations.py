"""Tell observations from what is not: blank rows, footnotes, totals, or a correlation matrix."""

import re

import numpy as np
import pyarrow as pa

from jdimred.estimators._inputs import is_covariance
from jdimred.io.tables import cells
from jdimred.io.tables.table import Sheet

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
# Before the matrix: its variables' names, and perhaps their means and standard deviations.
_MAX_OTHER_COLUMNS = 3


def _leave_out_empty(table: Sheet) -> None:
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


def _ends_in_summary(table: Sheet) -> bool:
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


def keep_only_observations(table: Sheet) -> None:
    """For a sheet or a text file, which people edit. Other formats hold nothing else."""
    _leave_out_empty(table)
    for _ in ("total", "mean"):
        if len(table.rows) > 3 and _ends_in_summary(table):
            table.note_rows("as a summary of the others", table.rows[-1:])
            table.leave_out(np.array([-1]))


def complete_matrix(table: Sheet) -> bool:
    """Whether the table ends in such a matrix. If so, a blank triangle is filled in."""
    if (
        table.matrix is not None
        or not len(table.rows) <= len(table.columns) <= len(table.rows) + _MAX_OTHER_COLUMNS
    ):
        return False
    names = list(table.columns)[-len(table.rows) :]
    parsed = (cells.numbers(table.columns[name], table.decimal or ".") for name in names)
    matrix = np.column_stack([numbers.values for numbers in parsed])
    if not is_covariance(matrix):
        return False
    for name, column in zip(names, np.where(np.isnan(matrix), matrix.T, matrix).T, strict=True):
        table.columns[name] = pa.chunked_array([column])
    return True
