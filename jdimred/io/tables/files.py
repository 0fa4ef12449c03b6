"""Read a table from any kind of file, and write CSV that a spreadsheet can open safely."""

import re
import warnings
import zlib
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jdimred.io.tables import cells, delimited, formats, header, observations
from jdimred.io.tables.table import Options, Sheet, listed, tidy

#: The tables that come with the package, and their label columns.
BUNDLED = {"iris": "Species", "usarrests": None}


def _pick(names: list[str], wanted: str | None, kind: str) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise ValueError(f"The file has no {kind} that holds a table.")
    raise ValueError(f"Pass --sheet to say which {kind} to read: {listed(map(repr, names))}.")


def _holds_a_table(sheet: Any) -> bool:
    first = islice(sheet.values, header.SAMPLED_ROWS)
    return sum(sum(cell is not None for cell in row) > 1 for row in first) > 2


def _workbook(path: Path, options: Options) -> Sheet:
    import openpyxl

    # Its warnings are about styles and extensions, which are not read.
    opened = partial(openpyxl.load_workbook, path, read_only=True, data_only=True)
    with warnings.catch_warnings(action="ignore"), closing(opened()) as book:
        for sheet in book.worksheets:
            # Some programs record a wrong size, at which reading would stop.
            sheet.reset_dimensions()
        titles = [sheet.title for sheet in book.worksheets]
        # A cover or a page of notes does not make the choice ambiguous.
        likely = [title for title in titles if options.sheet or _holds_a_table(book[title])]
        rows = list(book[_pick(likely or titles[:1], options.sheet, "sheet")].values)
    first = rows[: header.SAMPLED_ROWS + (options.header or 0)]
    typed = (cell for cell in chain.from_iterable(first) if isinstance(cell, str))
    decimal = options.decimal or cells.decimal_mark(typed, None)

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return repr(cell).replace(".", decimal or ".")
        return "" if cell is None else str(cell)

    def name(cell: Any) -> str:
        return "" if cell is None else tidy(str(cell))

    found = header.find([list(map(name, row)) for row in first], options.header)
    grid = list(zip_longest(found.names, *rows[found.start :]))
    columns = [
        pa.chunked_array([own[1:]], pa.float64())
        if {*map(type, own[1:])} - {int, type(None)} == {float}
        else pa.chunked_array([list(map(text, own[1:]))], pa.string())
        for own in grid
    ]
    numbers = np.arange(found.start, len(rows)) + 1
    table = Sheet.of([own[0] or "" for own in grid], columns, numbers)
    table.note_rows("as titles or remarks", found.passed_over)
    table.decimal = decimal
    observations.keep_only_observations(table)
    return table


def _parquet(path: Path, options: Options) -> Sheet:
    import pyarrow.parquet

    stored = pyarrow.parquet.ParquetFile(path).read()
    return formats.typed(list(zip(stored.column_names, stored.columns, strict=True)), options)


def _arrays(path: Path, options: Options) -> Sheet:
    """A matrix or a record array. An npz's vectors of the same length are further columns."""
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            arrays = dict(stored) if hasattr(stored, "files") else {"": stored}
    except ValueError as error:
        raise OSError("it must hold whole arrays of numbers or text, with no objects") from error
    if {"format", "shape", "data"} <= arrays.keys():
        return formats.sparse_arrays(path)
    arrays = {name: own for name, own in arrays.items() if isinstance(own, np.ndarray)}
    tables = [name for name, own in arrays.items() if own.ndim == 2 or own.dtype.names]
    vectors = {name: own for name, own in arrays.items() if own.ndim == 1 and name not in tables}
    named: list[tuple[str, np.ndarray]] = []
    if tables or len(vectors) < 2:
        main = arrays[_pick(tables, options.sheet, "2-D array")]
        vectors = {name: own for name, own in vectors.items() if len(own) == len(main)}
        fields = [(name, main[name]) for name in main.dtype.names or ()]
        named = fields or [(f"x{at}", own) for at, own in enumerate(main.T)]
    named += vectors.items()
    if any(own.shape != named[0][1].shape[:1] or own.dtype.kind in "cV" for _, own in named):
        raise ValueError("The arrays must be real numbers or text, with one entry for each row.")
    native = ((name, own.astype(own.dtype.newbyteorder("="))) for name, own in named)
    return formats.typed([(name, pa.chunked_array([own])) for name, own in native], options)


_READERS = {".xlsx": _workbook, ".xlsm": _workbook, ".parquet": _parquet}
_READERS |= {".npy": _arrays, ".npz": _arrays, ".arff": formats.arff, ".sav": formats.spss}
_READERS |= {".mtx": formats.matrix_market, ".h5ad": formats.anndata}
_READERS |= dict.fromkeys((".libsvm", ".svm", ".svmlight"), formats.libsvm)
# LIBSVM's files seldom have an ending.
_LIBSVM_ROW = re.compile(rb"(#.*\n)*[-+.\deE]+( +\d+:[-+.\deE]+){2}")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _reader(path: Path, options: Options) -> Any:
    if (suffix := _suffix(path)) in formats.UNREAD:
        kind = formats.UNREAD[suffix]
        raise ValueError(
            f"{kind} files ({suffix}) cannot be read. Save the table as CSV, Parquet or .xlsx."
        )
    if suffix in _READERS:
        return _READERS[suffix]
    with pa.input_stream(str(path)) as file:
        start = file.read(4096)
    is_wide_text = start[:2] in (b"\xff\xfe", b"\xfe\xff") or options.encoding != "utf-8"
    if len(set(start) & set(range(9))) > 2 and not is_wide_text:
        raise ValueError("This is a binary file, in a format that cannot be read. Save it as CSV.")
    return formats.libsvm if _LIBSVM_ROW.match(start) else delimited.read


def is_table(path: Path) -> bool:
    """Whether a file in a folder is one to read. Hidden files and Excel's locks are not."""
    return _suffix(path) in (".csv", ".tsv", *_READERS) and not path.name.startswith((".", "~$"))


def read(source: str | Path, options: Options | None = None) -> Sheet:
    """The observations in a file, or in the bundled table of that name."""
    path = Path(source)
    if not path.is_file() and source in BUNDLED:
        path = Path(__file__).parents[1] / "datasets" / f"{source}.csv"
    if not path.is_file():
        raise ValueError(f"There is no such file. The bundled tables are {listed(BUNDLED)}.")
    options = options or Options()
    try:
        table = _reader(path, options)(path, options)
    except (PermissionError, MemoryError):
        raise
    except (
        BadZipFile,
        EOFError,
        KeyError,
        OSError,
        ParseError,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise ValueError(f"The file is damaged, or is not what its name says: {error}") from error
    if not len(table.rows) or not (table.columns or table.matrix_names):
        raise ValueError("The file has a header but no rows.")
    table = formats.transposed(table) if options.transpose else table
    table.declare_missing(options.na or ())
    return table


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
    distinct = list(Sheet.of(names, arrays, np.arange(0)).columns)
    pa.csv.write_csv(pa.table(arrays, _inert(pa.array(distinct)).to_pylist()), str(path))
