"""A file's cells, before anything is made of them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = pa.ChunkedArray

_LISTED = 8
_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class Options:
    """What settles an ambiguous file. ``header`` counts rows from 1, and 0 says there is none."""

    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    transpose: bool = False
    na: Sequence[str] | None = None


def listed(items: Iterable[object]) -> str:
    shown = [str(item) for item in items]
    more = f" and {len(shown) - _LISTED} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more


def described(steps: dict[str, list[str]]) -> list[str]:
    return [f"{step}: {listed(subjects)}" for step, subjects in steps.items()]


def tidy(text: str) -> str:
    """Text without padding, or the quotes that a space after the separator leaves on it."""
    text = unicodedata.normalize("NFC", text).strip().strip("\0")
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass
class Sheet:
    """Columns of text or numbers, by name.

    ``rows`` holds each row's number in the file, as a spreadsheet would show it. ``decimal`` is
    the decimal mark, or None if the file does not show which it is. ``steps`` says what was done,
    and to which rows or columns. ``na`` has the values that were declared missing.
    A sparse file keeps its cells in ``matrix``, whose columns have ``matrix_names``.
    """

    columns: dict[str, Column]
    rows: np.ndarray
    decimal: str | None = "."
    steps: dict[str, list[str]] = field(default_factory=dict)
    na: list[str] = field(default_factory=list)
    matrix: Any = None
    matrix_names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, names: Sequence[str], columns: Sequence[Column], rows: np.ndarray) -> "Sheet":
        """A table in which every column has a name of its own."""
        table, seen, repeats = cls({}, rows), Counter[str](), []
        for at, (given, column) in enumerate(zip(names, columns, strict=True)):
            name = base = tidy(given) or f"(column {at + 1})"
            while name in table.columns:
                seen[base] += 1
                name = f"{base} ({seen[base] + 1})"
            repeats += [name] * (name != base)
            table.columns[name] = column
        table.note("Renamed, as the name was taken", repeats)
        return table

    def note(self, step: str, subjects: Sequence[object]) -> None:
        if len(subjects):
            self.steps.setdefault(step, []).extend(map(str, subjects))

    def note_rows(self, reason: str, rows: Iterable[int]) -> None:
        self.note(f"Left out, {reason}", [f"row {row}" for row in rows])

    def match(self, names: Sequence[str]) -> list[str | None]:
        """The column of each name. Case, spaces, dots and underscores count only in a tie."""
        loose: dict[str, str | None] = {}
        for own in self.columns.keys() - set(names):
            loose[_loosely(own)] = None if _loosely(own) in loose else own
        return [name if name in self.columns else loose.pop(_loosely(name), None) for name in names]

    def find(self, names: Sequence[str]) -> list[str]:
        """As `match`, for columns that must be there."""
        found = self.match(names)
        if absent := [repr(name) for name, own in zip(names, found, strict=True) if own is None]:
            there = listed(self.columns)
            raise ValueError(f"There is no column {listed(absent)}. The columns are: {there}")
        return [own for own in found if own is not None]

    def leave_out(self, places: np.ndarray) -> None:
        kept = np.ones(len(self.rows), bool)
        kept[places] = False
        self.rows, mask = self.rows[kept], pa.array(kept)
        for name, column in self.columns.items():
            self.columns[name] = column.filter(mask)

    @property
    def codes(self) -> list[float]:
        return [float(own) for own in self.na if re.fullmatch(r"[-+]?\d+\.?\d*", own)]

    def declare_missing(self, values: Sequence[str]) -> None:
        self.na += values
        for name, column in self.columns.items() if values else ():
            if pa.types.is_string(column.type):
                is_code = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(values))
                self.columns[name] = pc.if_else(is_code, None, column)

    def refusal(self, name: str, wrong: np.ndarray, problem: str) -> ValueError:
        """The error for the first cell of a column that the mask ``wrong`` picks."""
        at = int(wrong.argmax())
        cell = self.columns[name][at].as_py()
        shown = "" if cell is None else str(cell).strip()[:_QUOTED_LENGTH]
        return ValueError(f"Row {self.rows[at]}, column {name!r}: {shown!r} {problem}")
