"""How numbers, missing values and dates are spelled."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jdimred.io.preparation import MISSING
from jdimred.io.tables.table import Column, tidy

_MISSING = ["", MISSING, "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan"]
_MISSING += ["NULL", "null", "?", "\\N"]
# These may be levels of a text column, but say "no value" among numbers.
_NO_NUMBER = {marker.lower() for marker in _MISSING}
_NO_NUMBER |= {"-", "--", "\u2013", "\u2014", ".", "n.a.", "none", "missing"}
_PADDING = ' \t\r\n\0"\xa0'

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_NUMBER = {
    ".": rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[,' ]\d{{3}})+|\d+)(?:\.\d*)?|\.\d+){_EXPONENT}",
    ",": rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[.' ]\d{{3}})+|\d+)(?:,\d*)?|,\d+){_EXPONENT}",
}
_GROUPING = {".": "[,' ]", ",": "[.' ]"}
_WITH_POINT, _WITH_COMMA = re.compile(_NUMBER["."]), re.compile(_NUMBER[","])
# A number with a currency, a bound or a unit: "$5", "<0.1", "12%", "5 cm", "5.1cm".
_DRESSED = re.compile(
    r"[^\w\s]{0,2}\s?\d[\d.,'\s]*(?:[^\w\s]|\s\S{1,4})?|[-+]?\d+[.,]\d+[^\d\s]{1,4}|[-+]?inf\w*",
    re.IGNORECASE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}|(?:19|20)\d\d[-/ ]?Q[1-4]"
    rf"|(?:19|20)\d\d[-/][01]\d|\d\d?[-. ]*{_MONTH}[-, ]*\d{{2,4}}|{_MONTH}[- ]\d\d?,? ?\d{{2,4}}"
    r"|\d\d?:\d\d)(?:[T :,].*)?",
    re.IGNORECASE,
)


def is_missing(cell: str) -> bool:
    return cell.lower() in _NO_NUMBER


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return bool(_WITH_POINT.fullmatch(cell) or _WITH_COMMA.fullmatch(cell))


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def means_a_number(cell: str) -> bool:
    return is_number(cell) or bool(_DRESSED.fullmatch(cell))


def decimal_mark(cells: Iterable[str], separator: str | None) -> str | None:
    """The mark that most of these cells need, or None if every one could have either."""
    votes, doubtful = 0, set()
    for cell in cells:
        if "," in cell or "." in cell:
            point, comma = bool(_WITH_POINT.fullmatch(cell)), bool(_WITH_COMMA.fullmatch(cell))
            votes += point - comma
            doubtful |= {"," if "," in cell else "."} if point and comma else set()
    if votes:
        return "." if votes > 0 else ","
    # Semicolons separate cells where commas are taken, so there 1.234 may well be a thousand.
    if separator == ";":
        return "," if doubtful == {","} else None
    return "." if doubtful == {"."} or (separator == "," and not doubtful) else None


class Parsed(NamedTuple):
    """A column as numbers. Missing ones are NaN, and so are the cells that ``words`` marks."""

    values: np.ndarray
    words: np.ndarray


def _as_floats(column: Column) -> np.ndarray:
    return pc.cast(column, pa.float64(), safe=False).to_numpy()


def numbers(column: Column, decimal: str) -> Parsed:
    none = np.zeros(len(column), bool)
    if not pa.types.is_string(column.type):
        return Parsed(_as_floats(column), none)
    if decimal == ".":
        # Nearly every column of a large file ends here, at a tenth of the cost of the rest.
        with suppress(pa.ArrowInvalid):
            return Parsed(_as_floats(column), none)
        with suppress(pa.ArrowInvalid):
            missing = pc.is_in(column, pa.array(_MISSING))
            return Parsed(_as_floats(pc.if_else(missing, None, column)), none)
    cells = pc.utf8_trim(column.fill_null(""), _PADDING)
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    valid = pc.match_substring_regex(cells, f"^{_NUMBER[decimal]}$")
    plain = pc.replace_substring_regex(pc.if_else(valid, cells, None), _GROUPING[decimal], "")
    missing = pc.is_in(pc.utf8_lower(cells), pa.array(list(_NO_NUMBER)))
    values = _as_floats(pc.replace_substring(plain, ",", "."))
    return Parsed(values, ~pc.or_(valid, missing).to_numpy())


def has_marks(column: Column) -> bool:
    """Whether a column is text with a point or a comma in it."""
    if not pa.types.is_string(column.type):
        return False
    # Searching the bytes of all cells at once is far faster than cell by cell.
    texts = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    return any(b"." in text or b"," in text for text in texts)


def are_blank(column: Column) -> np.ndarray:
    text = column.cast(pa.string()).fill_null("")
    return pc.equal(pc.utf8_trim(text, _PADDING), "").to_numpy()


def distinct_text(column: Column) -> list[str]:
    """The distinct cells that have a letter."""
    if not pa.types.is_string(column.type):
        return []
    distinct = pc.unique(column)
    return distinct.filter(pc.match_substring_regex(distinct, r"\pL")).to_pylist()


def as_written(column: Column) -> np.ndarray:
    return np.array([tidy(cell or "") for cell in column.cast(pa.string()).to_pylist()], object)


class Words(NamedTuple):
    """A column as text: the distinct cells, of which "" is missing, and each row's index."""

    levels: np.ndarray
    codes: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.levels))

    @property
    def cells(self) -> np.ndarray:
        return self.levels[self.codes]


def _level(cell: str) -> str:
    cell = tidy(cell)
    # Each file format has its own case for these.
    return "" if cell in _MISSING else cell.lower() if cell.lower() in ("true", "false") else cell


def words(column: Column) -> Words:
    text = pc.cast(column, pa.string()).fill_null("")
    distinct = pc.unique(text)
    cleaned = np.array([_level(cell) for cell in distinct.to_pylist()], object)
    levels, places = np.unique(cleaned, return_inverse=True)
    return Words(levels, places[pc.index_in(text, distinct).to_numpy()])
