"""Write results as CSV that a spreadsheet can open safely."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jdimred.io.tables.table import Table


def _inert(text: pa.Array) -> pa.Array:
    """Text with an apostrophe before whatever a spreadsheet would take for a formula."""
    is_number = pc.match_substring_regex(text, r"^[-+]\d+(\.\d+)?$")
    return pc.if_else(is_number, text, pc.replace_substring_regex(text, r"^(\s*[-=+@])", r"'\1"))


def write_csv(path: Path, columns: Iterable[tuple[str, Any]]) -> None:
    """Write named columns. Numbers keep every digit, and masked cells and NaN are left empty."""
    names, arrays = [], []
    for name, values in columns:
        mask = np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else None
        array = pa.array(values if mask is None else values.data, mask=mask, from_pandas=True)
        names.append(name)
        arrays.append(_inert(array) if pa.types.is_string(array.type) else array)
    distinct = list(Table.of(names, arrays, np.arange(0)).columns)
    pa.csv.write_csv(pa.table(arrays, _inert(pa.array(distinct)).to_pylist()), str(path))
