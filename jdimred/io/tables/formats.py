"""Files of a fixed format, each read by one call of a library."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jdimred.io.tables import cells
from jdimred.io.tables.table import Column, Options, Sheet

UNREAD = dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Spreadsheet")
UNREAD |= dict.fromkeys((".rds", ".rda", ".rdata"), "R") | dict.fromkeys(
    (".h5", ".hdf5", ".loom"), "HDF5"
)
UNREAD |= {".mat": "MATLAB", ".dta": "Stata", ".sas7bdat": "SAS", ".nc": "NetCDF", ".json": "JSON"}
UNREAD |= {".feather": "Feather", ".pkl": "Pickle", ".pdf": "PDF", ".docx": "Word", ".zip": "Zip"}


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            'This format needs the "formats" extra: pip install ".[formats]".'
        ) from None


def _plain(column: Column) -> Column | None:
    """A typed column as numbers or text, or None if it is neither."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.cast(kind.value_type))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def typed(named: list[tuple[str, Column]], options: Options) -> Sheet:
    plain = [(name, _plain(column)) for name, column in named]
    kept = [(name, column) for name, column in plain if column is not None]
    rows = np.arange(len(named[0][1]) if named else 0) + 1
    table = Sheet.of([name for name, _ in kept], [column for _, column in kept], rows)
    table.note("Set aside, as neither numbers nor text", [n for n, own in plain if own is None])
    table.decimal = options.decimal
    return table


def _of_frame(frame: Any, options: Options) -> Sheet:
    stored = pa.Table.from_pandas(frame, preserve_index=False)
    return typed(list(zip(stored.column_names, stored.columns, strict=True)), options)


def _of_matrix(matrix: Any, names: Any = None, beside: Sheet | None = None) -> Sheet:
    from scipy import sparse

    table = beside or Sheet({}, np.arange(matrix.shape[0]) + 1)
    table.matrix = sparse.csr_array(matrix)
    table.matrix_names = (
        [f"x{at}" for at in range(matrix.shape[1])] if names is None else list(names)
    )
    return table


def arff(path: Path, options: Options) -> Sheet:
    import pandas as pd
    from scipy.io.arff import loadarff

    try:
        frame = pd.DataFrame(loadarff(path)[0])
    except (NotImplementedError, StopIteration, ValueError) as error:
        raise ValueError(
            f"Only dense ARFF files of numbers and levels are read: {error}"
        ) from error
    return _of_frame(frame, options)


def libsvm(path: Path, options: Options) -> Sheet:
    from sklearn.datasets import load_svmlight_file

    # Columns are named by their own index, so that those of two files never shift.
    matrix, y = load_svmlight_file(str(path), zero_based=True)
    first = int(0 not in matrix.indices)
    names = [f"x{at}" for at in range(first, matrix.shape[1])]
    return _of_matrix(matrix[:, first:], names, typed([("label", pa.chunked_array([y]))], options))


def matrix_market(path: Path, options: Options) -> Sheet:
    from scipy.io import mmread

    return _of_matrix(mmread(path, spmatrix=False))


def sparse_arrays(path: Path) -> Sheet:
    from scipy.sparse import load_npz

    return _of_matrix(load_npz(path))


def anndata(path: Path, options: Options) -> Sheet:
    data = _optional("anndata").read_h5ad(path)
    data.var_names_make_unique()
    beside = _of_frame(data.obs.assign(name=data.obs_names), options)
    return _of_matrix(data.X, data.var_names, beside)


def spss(path: Path, options: Options) -> Sheet:
    reader = _optional("pyreadstat")
    try:
        return _of_frame(reader.read_sav(path)[0], options)
    except reader.ReadstatError as error:
        raise OSError(str(error)) from error


def transposed(table: Sheet) -> Sheet:
    """With rows for columns. A first column of text names the new columns."""
    if table.matrix is not None:
        return _of_matrix(table.matrix.T)
    titles, given = list(table.columns), [own.cast(pa.string()) for own in table.columns.values()]
    names = [f"x{at}" for at in range(len(table.rows))]
    if titles[0] == "(column 1)" or cells.numbers(given[0], table.decimal or ".").words.any():
        names, titles = given.pop(0).fill_null("").to_pylist(), titles[1:]
    order = np.arange(len(titles) * len(names)).reshape(len(titles), len(names)).T.ravel()
    flat = pa.chunked_array([chunk for own in given for chunk in own.chunks], pa.string()).take(
        order
    )
    columns = [flat.slice(at * len(titles), len(titles)) for at in range(len(names))]
    rows = np.arange(len(titles)) + 1
    turned = Sheet.of(["sample", *names], [pa.chunked_array([titles]), *columns], rows)
    turned.decimal, turned.steps = table.decimal, table.steps | turned.steps
    return turned
