"""Find the column names among the first rows of a sheet or text file."""

import re
from collections import Counter
from itertools import takewhile
from statistics import median_low
from typing import NamedTuple

import numpy as np

from jdimred.io.tables import cells

SAMPLED_ROWS = 200
_ASK = "Pass --header 0 if the file has no column names, or --header ROW to say where they are."


class Header(NamedTuple):
    """The names, the index of the first row of data, and the numbers of the rows passed over."""

    names: list[str]
    start: int
    passed_over: list[int]


def _number_columns(rows: list[list[str]]) -> list[int]:
    """The columns that hold mostly numbers in the later rows, which titles do not reach."""
    later = rows[len(rows) // 2 :][-20:]
    votes = np.zeros(max(map(len, later)), int)
    for row in later:
        for at, cell in enumerate(row):
            votes[at] += 0 if cells.is_missing(cell) else 1 if cells.is_number(cell) else -1
    return np.flatnonzero(votes > 0).tolist()


def _is_a_scale(row: list[str], below: list[list[str]]) -> bool:
    """Whether numbers name columns: years, wavelengths or 0, 1, 2 are in order, as data is not."""
    if row[1:2] == ["0"] and not row[0]:
        return row[1:] == [str(at) for at in range(len(row) - 1)]
    # A few answers may be in order by chance, and are then among those that the others gave.
    if len(row) < 8 and 2 * len(set(row) & {cell for own in below for cell in own}) > len(row):
        return False

    def order(own: list[str]) -> int:
        """2 for even steps, 1 for a long run in one direction, and otherwise 0."""
        try:
            steps = np.diff([float(cell.replace(",", ".")) for cell in own])
        except ValueError:
            return 0
        if len(steps) < 2 or not ((steps > 0).all() or (steps < 0).all()):
            return 0
        return 2 if np.allclose(steps, steps[0], rtol=0.01, atol=0) else int(len(steps) >= 8)

    return order(row) > order(below[0] if below else row)


def _is_comment(row: list[str]) -> bool:
    return bool(row) and bool(re.match(r"(#|%|//|!)+\s*\S", row[0])) and row[0] not in ("%", "#")


def _further_headers(rows: list[list[str]], start: int) -> int:
    """How many rows from ``start`` on hold none of the answers that the later rows repeat."""
    columns = [Counter(column) for column in zip(*filter(any, rows[start:]), strict=False)]
    items = [at for at, own in enumerate(columns) if 2 * len(own) <= own.total()]

    def is_header(row: list[str]) -> bool:
        own = {row[at] for at in items if at < len(row) and columns[at][row[at]] == 1}
        return len(own) == len(items) > 2 and not any(map(cells.is_number, own))

    return len([*takewhile(is_header, rows[start:])])


def _place(rows: list[list[str]]) -> tuple[int, int]:
    """The indices of the header and of the first row that may hold data."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = median_low(count for count in filled[len(rows) // 2 :] if count)
    numeric = _number_columns([row for row in rows if any(row)])
    full = [at for at, count in enumerate(filled) if 2 * count > usual]
    if not numeric:
        first = next(
            (at for at in full if filled[at] >= usual and not _is_comment(rows[at])), full[0]
        )
        later = (rows[at] for at in full if at > first)
        below = [set(column) for column in zip(*later, strict=False)]
        if below and all(name in seen for name, seen in zip(rows[first], below, strict=False)):
            raise ValueError(f"Row {first + 1} looks like the rows below it. {_ASK}")
        return first, first + 1 + _further_headers(rows, first + 1)

    def among_numbers(at: int) -> list[str]:
        return [rows[at][column] for column in numeric if column < len(rows[at])]

    def names(at: int) -> int:
        own = set(among_numbers(at))
        return sum(not (cells.is_missing(cell) or cells.means_a_number(cell)) for cell in own)

    def has_numbers(at: int) -> bool:
        return any(map(cells.is_number, among_numbers(at)))

    complete = (at for at in full if filled[at] >= usual)
    data = next((at for at in complete if has_numbers(at) and not names(at)), len(rows))
    above = [at for at in full if at < data and names(at)]
    # NumPy writes its header as a comment, just above the data. Prose is no such header.
    is_plain = [not _is_comment(rows[at]) for at in above]
    last = [at for at in above[-1:] if at == data - 1 and ": " not in rows[at][0]]
    above = [at for at, own in zip(above, is_plain, strict=True) if own] or last
    if not above:
        first = next(at for at in full if has_numbers(at))
        if _is_a_scale(among_numbers(first), [among_numbers(at) for at in full if at > first]):
            return first, first + 1
        raise ValueError(f"Row {first + 1} holds numbers where names are expected. {_ASK}")
    # Of rows that are as good, the header follows the last empty row and precedes its units.
    header = max(above, key=lambda at: (names(at), filled[at], filled[:at].count(0), -at))
    under = header + 1
    while under < len(rows) and len(numeric) > 1 and not has_numbers(under):
        if not (names(under) or set("".join(rows[under])) == {"-"}):
            break
        under += 1
    return header, max(under, header + 1 + _further_headers(rows, header + 1))


def find(rows: list[list[str]], given: int | None) -> Header:
    """The header of the table that starts with ``rows``, or that in row ``given``."""
    while rows and not any(rows[-1]):
        rows = rows[:-1]
    if not rows:
        raise ValueError("The file is empty.")
    if given == 0:
        return Header([f"x{at}" for at in range(max(map(len, rows)))], 0, [])
    if given is not None and (given > len(rows) or not any(rows[given - 1])):
        raise ValueError(f"Row {given}, which --header names, is empty.")
    header, start = _place(rows) if given is None else (given - 1, given)
    passed_over = [at + 1 for at in range(start) if at != header and any(rows[at])]
    return Header(rows[header], start, passed_over)
