"""A file that holds a correlation or covariance matrix, whole or as one triangle."""

import numpy as np
import pyarrow as pa

from jdimred.estimators._support.matrices import is_covariance
from jdimred.io.tables import cells
from jdimred.io.tables.table import Table

# Before the matrix: its variables' names, and perhaps their means and standard deviations.
_MAX_OTHER_COLUMNS = 3


def complete_matrix(table: Table) -> bool:
    """Whether the table ends in such a matrix. If so, a blank triangle is filled in."""
    if not len(table.rows) <= len(table.columns) <= len(table.rows) + _MAX_OTHER_COLUMNS:
        return False
    names = list(table.columns)[-len(table.rows) :]
    parsed = (cells.numbers(table.columns[name], table.decimal or ".") for name in names)
    matrix = np.column_stack([numbers.values for numbers in parsed])
    if not is_covariance(matrix):
        return False
    for name, column in zip(names, np.where(np.isnan(matrix), matrix.T, matrix).T, strict=True):
        table.columns[name] = pa.chunked_array([column])
    return True
