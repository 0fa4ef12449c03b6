"""Read delimited text."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jdimred.io.tables import cells, header, observations
from jdimred.io.tables.table import Options, Sheet, tidy

Source: TypeAlias = str | pa.Buffer

# In a tie the earlier wins, as cells hold commas more often than tabs or semicolons.
_SEPARATORS = "\t;|,"
_SAMPLED_CHARACTERS = 1 << 20
# No row may be longer than this.
_BLOCK_BYTES = 1 << 25
# Beyond two for each filled row. A spreadsheet may pad a table to 1,048,576 rows.
_MAX_BLANK_ROWS, _MAX_BLANK_CELLS = 1 << 21, 1 << 26


def _as_text(source: Source, options: Options) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(source), options.encoding)


def _first_lines(source: Source, options: Options) -> list[str]:
    """Enough lines to show the layout: a few hundred, or a few dozen of a very wide table."""
    lines: list[str] = []
    size, least = 0, (options.header or 0) + 20
    with _as_text(source, options) as file:
        every = iter(partial(file.readline, _BLOCK_BYTES), "")
        for line in islice(every, least + header.SAMPLED_ROWS):
            if len(line) == _BLOCK_BYTES:
                raise ValueError(f"Row {len(lines) + 1} is longer than {_BLOCK_BYTES >> 20} MB.")
            lines.append(line if lines else line.removeprefix("\ufeff"))
            size += len(line)
            if size > _SAMPLED_CHARACTERS and len(lines) > least:
                break
    return lines


def _require_few_blank_rows(source: Source, options: Options, separator: str, width: int) -> None:
    """A blank row is a byte of a file, or far less in a gzip, but takes memory in every column."""
    n_blank = n_filled = 0
    padding = dict.fromkeys(map(ord, f'{separator} \t"'))
    with _as_text(source, options) as file:
        while text := file.read(_SAMPLED_CHARACTERS):
            n_rows, blank = text.count("\n"), 0
            # Rows as long as filled ones cost no more memory than those.
            if len(text) < 2 * width * n_rows:
                blank = text.translate(padding).split("\n")[1:-1].count("")
            n_blank, n_filled = n_blank + blank, n_filled + n_rows - blank
            if n_blank - 2 * n_filled > min(_MAX_BLANK_ROWS, _MAX_BLANK_CELLS // width):
                raise ValueError(f"The file has over {n_blank - 1:,} blank rows. Remove them.")


def _split(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the number of lines before each and after the last."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, starts = [], [0]
    for row in reader:
        rows.append(row)
        starts.append(reader.line_num)
    return rows, starts


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows have the commonest number of cells, and that number."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _evidence(lines: list[str], separator: str) -> tuple[int, float]:
    """How many rows a separator cuts alike, and the share of numbers in the last of them."""
    try:
        rows = _split(lines, separator)[0] if any(separator in line for line in lines) else []
    except csv.Error:
        # The wrong separator makes one cell of a wide row, which the reader finds too long.
        return 0, 0
    count, width = _usual_width(rows)
    last = [cell.strip() for row in [row for row in rows if len(row) == width][-3:] for cell in row]
    return count, sum(map(cells.is_number, last)) / max(len(last), 1)


def _separator(lines: list[str]) -> str:
    found = {own: _evidence(lines, own) for own in _SEPARATORS}
    # A title may hold commas, and so may every number, so a few more rows do not decide.
    enough = max(0.8 * max(found.values())[0], 0.1 * len(lines))
    likely = [own for own, (count, _) in found.items() if count >= max(enough, 1)]
    best = max(likely, key=lambda own: found[own][1], default=None)
    if best not in (None, "\t"):
        return best
    # Tabs may only line the columns up, in runs and along with spaces.
    by_space = _evidence(_unaligned("".join(lines)).split("\n"), " ")
    return " " if by_space[1] and (not best or by_space > found[best]) else best or ","


def _unaligned(text: str) -> str:
    """Text whose columns were lined up with white space, with one space between cells."""
    return re.sub(r'("[^"]*")|^ +| +$|( ) +', r"\1\2", text.replace("\t", " "), flags=re.MULTILINE)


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


def _body(source: Source, options: Options, separator: str, width: int, skipped: int) -> tuple:
    """The cells as text, and the rows that have another number of cells."""
    uneven: list[pa.csv.InvalidRow] = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip" if _is_remark(row.text, separator, width) else "error"

    names = [str(at) for at in range(width)]
    reading = pa.csv.ReadOptions(column_names=names, skip_rows=skipped, encoding=options.encoding)
    reading.block_size = _BLOCK_BYTES
    parsing = pa.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    parsing.delimiter = separator
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    with suppress(pa.ArrowInvalid):
        return pa.csv.read_csv(source, reading, parsing, as_text), uneven
    # Only a reader without threads knows the numbers of the rows that stopped this one.
    reading.use_threads, parsing.invalid_row_handler = False, set_aside
    try:
        return pa.csv.read_csv(source, reading, parsing, as_text), uneven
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
    return not any(parts) or line.startswith(("#", "%")) or (is_short and "\n" not in line)


def _read(path: Path, options: Options) -> Sheet:
    source: Source = str(path)
    lines = _first_lines(source, options)
    separator = options.separator or _separator(lines)
    if separator == " ":
        _require_few_blank_rows(source, options, separator, 1)
        with _as_text(source, options) as file:
            source = pa.py_buffer(_unaligned(file.read()).encode(options.encoding))
        lines = _first_lines(source, options)
    rows, starts = _split(lines, separator)
    rows = [[tidy(cell) for cell in row] for row in rows]
    found = header.find(rows, options.header)
    sample = rows[found.start :]
    if not any(map(any, sample)):
        raise ValueError("The file has a header but no rows.")
    names, skipped = _fitted_names(found.names, sample), starts[found.start]
    _require_few_blank_rows(source, options, separator, len(names))
    body, uneven = _body(source, options, separator, len(names), skipped)

    numbers = skipped + 1 + np.arange(len(body) + len(uneven))
    table = Sheet.of(names, body.columns, np.setdiff1d(numbers, [row.number for row in uneven]))
    if len(body) and separator in (last := body.columns[-1][-1].as_py()) and last.endswith("\n"):
        raise ValueError(f"Row {table.rows[-1]} opens a quotation mark that is never closed.")
    remarks = [row.number for row in uneven if row.text.replace(separator, "").strip()]
    table.note_rows("as titles or remarks", found.passed_over + remarks)
    table.decimal = options.decimal or cells.decimal_mark(chain.from_iterable(sample), separator)
    observations.keep_only_observations(table)
    return table


def read(path: Path, options: Options) -> Sheet:
    try:
        return _read(path, options)
    except UnicodeError as error:
        raise ValueError(
            f"The file is not {options.encoding} text. Save it as 'CSV UTF-8', or pass --encoding, "
            "for example cp1252 or utf-16."
        ) from error
    except csv.Error as error:
        raise ValueError(f"The file is not a table, or a quotation never ends: {error}") from error
