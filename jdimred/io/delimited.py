"""Find the table in a delimited text file."""

import csv
import gzip
import io
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 200
# Not "None", which pandas would add: it is an ordinary level of a text column.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]


def _layout(text: str, separator: str) -> tuple[int, int, int]:
    """How many sampled rows have the usual width, that width, and the line of the header."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    for cells in islice(reader, _SAMPLED_ROWS):
        if filled := sum(bool(cell.strip()) for cell in cells):
            rows.append((line, len(cells), filled))
        line = reader.line_num
    width, votes = Counter(size for _, size, _ in rows).most_common(1)[0] if rows else (0, 0)
    fullest = max((filled for _, size, filled in rows if size == width), default=0)
    # A title has fewer cells than the header, or is padded to its width with empty ones.
    header = next((line for line, _, filled in rows if 2 * filled > fullest), 0)
    return votes * (width > 1), width, header


def read(path: Path) -> tuple[pd.DataFrame, str]:
    """The table, indexed by line number and without empty rows, and its separator."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    layouts = {separator: _layout(text, separator) for separator in _SEPARATORS}
    separator = max(layouts, key=lambda candidate: layouts[candidate][:2])
    _, width, header = layouts[separator]
    if width < 2:
        raise ValueError(f"{path} has no columns separated by commas, semicolons, tabs or bars.")
    body = text.split("\n", header)[-1]
    try:
        frame = pd.read_csv(
            io.StringIO(body),
            sep=separator,
            na_values=_MISSING,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path}, counting from its header: {str(error).strip()}") from error
    if not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(f"The rows of {path} have more cells than its header has names.")
    frame.index += header + 2
    frame.columns = frame.columns.str.strip()
    frame = frame.dropna(how="all")
    if frame.empty:
        raise ValueError(f"{path} has a header but no rows.")
    return frame, separator
