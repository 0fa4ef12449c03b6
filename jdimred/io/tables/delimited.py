"""Read delimited text."""

import csv
import io
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jdimred.io.tables import cells, header
from jdimred.io.tables.table import Options, Table, tidy

# In a tie the earlier wins, as cells hold commas more often than tabs or semicolons.
_SEPARATORS = "\t;|,"
_SAMPLED_CHARACTERS = 1 << 20
# No row may be longer than this.
_BLOCK_BYTES = 1 << 25


def _first_lines(path: Path, options: Options) -> list[str]:
    """Enough lines to show the layout: a few hundred, or a few dozen of a very wide table."""
    lines: list[str] = []
    size, least = 0, (options.header or 0) + 20
    with io.TextIOWrapper(pa.input_stream(str(path)), options.encoding) as file:
        for line in islice(file, least + header.SAMPLED_ROWS):
            lines.append(line if lines else line.removeprefix("\ufeff"))
            size += len(line)
            if size > _SAMPLED_CHARACTERS and len(lines) > least:
                break
    return lines


def _split(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the number of lines before each and after the last."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows, starts = [], [0]
    for row in reader:
        rows.append(row)
        starts.append(reader.line_num)
    return rows, starts


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows have the commonest number of cells, and that number."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _separator(lines: list[str]) -> str:
    votes = {
        own: _usual_width(_split(lines, own)[0])[0] for own in _SEPARATORS if own in "".join(lines)
    }
    # A title may hold commas, and so may every number, so a few more votes do not decide.
    enough = max(0.8 * max(votes.values(), default=0), 0.1 * len(lines))
    fallback = " " if _usual_width(_split(lines, " ")[0])[0] > len(lines) / 2 else ","
    return next((own for own, count in votes.items() if count >= enough), fallback)


def _fitted_names(names: list[str], body: list[list[str]]) -> list[str]:
    """As many names as the rows have cells."""
    width = _usual_width(body)[1] if any(len(row) > 1 for row in body) else len(names)
    if width < len(names) and not any(names[width:]):
        return names[:width]
    if width > len(names) and not any(any(row[len(names) :]) for row in body):
        return names + [""] * (width - len(names))
    firsts = [row[0] for row in body if len(row) == width]
    # R leaves out the name of its column of row names.
    is_from_r = width == len(names) + 1 and len(set(firsts)) == len(firsts) > 2
    return ["", *names] if is_from_r else names


def _body(path: Path, options: Options, separator: str, width: int, skipped: int) -> tuple:
    """The cells as text, and the rows that have another number of cells."""
    uneven: list[pa.csv.InvalidRow] = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip" if _is_remark(row.text, separator, width) else "error"

    names = [str(at) for at in range(width)]
    # Threads would hide the numbers of uneven rows.
    reading = pa.csv.ReadOptions(
        use_threads=False,
        block_size=_BLOCK_BYTES,
        skip_rows=skipped,
        column_names=names,
        encoding=options.encoding,
    )
    parsing = pa.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        return pa.csv.read_csv(str(path), reading, parsing, as_text), uneven
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise UnicodeError from error
        if not uneven or _is_remark(uneven[-1].text, separator, width):
            raise
        row = uneven[-1]
        raise ValueError(
            f"Row {row.number} has {row.actual_columns} cell(s), where the header has {width}. "
            f"Mend it, or pass --separator or --header if {separator!r} does not separate the "
            "cells or the names are in another row."
        ) from error


def _is_remark(line: str, separator: str, width: int) -> bool:
    """Whether a row of the wrong length is blank or a footnote, rather than damaged data."""
    parts = [tidy(part) for part in line.split(separator)]
    is_short = 2 * len(parts) <= width and not any(map(cells.is_number, parts))
    return not any(parts) or line.startswith("#") or (is_short and "\n" not in line)


def _read(path: Path, options: Options) -> Table:
    lines = _first_lines(path, options)
    separator = options.separator or _separator(lines)
    rows, starts = _split(lines, separator)
    rows = [[tidy(cell) for cell in row] for row in rows]
    found = header.find(rows, options.header)
    sample = rows[found.start :]
    if not any(map(any, sample)):
        raise ValueError("The file has a header but no rows.")
    names, skipped = _fitted_names(found.names, sample), starts[found.start]
    body, uneven = _body(path, options, separator, len(names), skipped)

    numbers = skipped + 1 + np.arange(len(body) + len(uneven))
    table = Table.of(names, body.columns, np.setdiff1d(numbers, [row.number for row in uneven]))
    if len(body) and separator in (last := body.columns[-1][-1].as_py()) and last.endswith("\n"):
        raise ValueError(f"Row {table.rows[-1]} opens a quotation mark that is never closed.")
    remarks = [row.number for row in uneven if row.text.replace(separator, "").strip()]
    table.note("Rows left out, as titles or remarks", found.passed_over + remarks)
    table.decimal = options.decimal or cells.decimal_mark(chain.from_iterable(sample), separator)
    return table


def read(path: Path, options: Options) -> Table:
    try:
        return _read(path, options)
    except UnicodeError as error:
        raise ValueError(
            f"The file is not {options.encoding} text. Save it as 'CSV UTF-8', or pass --encoding, "
            "for example cp1252 or utf-16."
        ) from error
    except csv.Error as error:
        raise ValueError(f"The file is not a table, or a quotation never ends: {error}") from error
