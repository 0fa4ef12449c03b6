"""From a file as people save it to numbers, and from results to CSV. It needs the `cli` extra."""

from jdimred.io.tables.encoding import Choices, Prepared, prepare, prepare_like
from jdimred.io.tables.files import BUNDLED, is_table, read, write_csv
from jdimred.io.tables.observations import complete_matrix
from jdimred.io.tables.table import Options, Sheet, described
