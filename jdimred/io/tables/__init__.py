"""From a file as people save it to numbers, and from results to CSV. It needs the `cli` extra."""

from jdimred.io.tables.encoding import Choices, Prepared, prepare, prepare_like
from jdimred.io.tables.files import BUNDLED, is_table, read
from jdimred.io.tables.matrices import complete_matrix
from jdimred.io.tables.table import Options, Table, described
from jdimred.io.tables.writing import write_csv

__all__ = [
    "BUNDLED",
    "Choices",
    "Options",
    "Prepared",
    "Table",
    "complete_matrix",
    "described",
    "is_table",
    "prepare",
    "prepare_like",
    "read",
    "write_csv",
]
