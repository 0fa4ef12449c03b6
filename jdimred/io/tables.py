"""From a file or a bundled name to numbers and labels, with a note of each step taken."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from jdimred.io import delimited

BUNDLED = {"iris": "Species", "usarrests": None}
_MOST_LEVELS = 30
_NO_NUMBER = ["", "-", "--", "\u2013", "\u2014", ".", "?", "na", "n.a.", "none", "missing"]
_DECIMAL_COMMA = r"[-+]?(?:\d{1,3}(?:\.\d{3})+|\d*)(?:,\d+)?(?:[eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2},\d{3}"
_DRESSED_NUMBER = r"[^\w\s]{0,2}\s?\d[\d.,'\s]*(?:[^\w\s]|\s\w{1,3})?"


@dataclass(frozen=True)
class Table:
    features: pd.DataFrame
    labels: np.ndarray | None
    notes: list[str]


def _refuse(cells: pd.Series, problem: str) -> ValueError:
    return ValueError(f"Line {cells.index[0]}, column {cells.name!r}: {cells.iloc[0]!r} {problem}.")


def _numbers(cells: pd.Series, separator: str) -> pd.Series | None:
    """The text cells of a column as numbers, or None if the column really is text."""
    cells = cells[~cells.str.lower().isin(_NO_NUMBER)]
    commas = cells.str.contains(",") & cells.str.fullmatch(_DECIMAL_COMMA)
    plain = cells
    if commas.any():
        if separator != ";" and cells[commas].str.fullmatch(_GROUPED).all():
            raise _refuse(cells[commas], "may be thousands or decimals; save plain numbers")
        plain = cells.where(cells.str.fullmatch(_DECIMAL_COMMA))
        plain = plain.str.replace(".", "").str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce")
    if len(numbers) and numbers.notna().all():
        return numbers
    if (numbers.notna() | cells.str.fullmatch(_DRESSED_NUMBER)).mean() >= 0.5:
        raise _refuse(cells[numbers.isna()], "is not a plain number")
    return None


def _is_row_number(column: pd.Series) -> bool:
    name = str(column.name).lower()
    return (name == "id" or name.startswith("unnamed: ")) and column.is_unique


def _encode(column: pd.Series, separator: str) -> tuple[pd.DataFrame | None, str | None]:
    """A column as numeric columns, and what was done to it if anything."""
    if column.isna().all():
        return None, "Set aside, as empty"
    if _is_row_number(column):
        return None, "Set aside, as row names or free text"
    if column.dtype.kind not in "fiub":
        cells = column.dropna().astype(str).str.strip()
        numbers = _numbers(cells, separator)
        if numbers is None and cells.nunique() > min(_MOST_LEVELS, len(cells) / 2):
            return None, "Set aside, as row names or free text"
        if numbers is None:
            levels = cells.reindex(column.index)
            return pd.get_dummies(levels, column.name, "=", dtype=float), "One-hot encoded"
        column = numbers.reindex(column.index)
    column = column.astype(float)
    if np.isinf(column).any():
        raise _refuse(column[np.isinf(column)].astype(str), "is infinite")
    gappy = column.isna().any()
    return column.fillna(column.mean()).to_frame(), "Gaps filled with the mean" if gappy else None


def _require_header(frame: pd.DataFrame) -> None:
    """Refuse a first row of data. Numbers in order, such as wavelengths, do name columns."""
    names = pd.to_numeric(pd.Series(frame.columns.str.replace(",", ".")), errors="coerce").dropna()
    ordered = len(names) > 8 and (names.is_monotonic_increasing or names.is_monotonic_decreasing)
    counted = (names.diff().dropna() == 1).all() and len(names) > 2
    if 2 * len(names) >= frame.shape[1] and not (ordered or counted):
        raise ValueError("The first row holds numbers. Add a row of column names above it.")


def _observations(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table without rows that hold no number, such as footnotes, or that total the others."""
    numbers, notes = frame.select_dtypes("number").dropna(axis=1, how="all"), []
    empty = numbers.isna().all(axis=1) & (frame.notna().sum(axis=1) <= frame.shape[1] // 2)
    if numbers.shape[1] and empty.any():
        notes.append(f"Left out, for want of any number: {empty.sum()} row(s)")
        frame, numbers = frame[~empty], numbers[~empty]
    last = numbers.iloc[-1:].dropna(axis=1).to_numpy()
    others = numbers.iloc[:-1].loc[:, numbers.iloc[-1:].notna().all()].sum().to_numpy()
    if len(frame) > 3 and np.count_nonzero(last) > 1 and np.allclose(last, others, rtol=1e-4):
        notes.append(f"Left out, as the total of the others: line {frame.index[-1]}")
        frame = frame.iloc[:-1]
    return frame, notes


def _labels(column: pd.Series) -> np.ndarray:
    column = column.convert_dtypes()
    if column.dtype.kind not in "fiu":
        column = column.astype(str).str.normalize("NFKC").str.strip()
        # Single letters, as in genotypes, often do differ by case alone.
        levels = column.value_counts().index.to_series().loc[lambda names: names.str.len() > 3]
        stray = levels[levels.str.casefold().str.rstrip(".").duplicated()]
        if len(stray):
            raise _refuse(column[column.isin(stray)], "is another spelling of a commoner label")
    return np.array(column.tolist())


def load(source: str, label: str | None) -> Table:
    """Read a CSV file, or the bundled table of that name, and split off the ``label`` column."""
    path = Path(source)
    if not path.is_file() and source in BUNDLED:
        path, label = (
            Path(__file__).with_name("datasets") / f"{source}.csv",
            label or BUNDLED[source],
        )
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor a bundled table ({', '.join(BUNDLED)}).")
    frame, separator = delimited.read(path)
    _require_header(frame)
    frame, notes = _observations(frame)
    labels = None
    if label is not None:
        if label not in frame:
            shown = ", ".join(frame.columns[:12]) + (", ..." if frame.shape[1] > 12 else "")
            raise ValueError(f"There is no column {label!r}. The columns are: {shown}")
        if unlabelled := int(frame[label].isna().sum()):
            notes.append(f"Left out, for want of a label: {unlabelled} row(s)")
        frame = frame.dropna(subset=label)
        labels = _labels(frame.pop(label))

    parts, steps = [], {}
    for name, column in frame.items():
        part, step = _encode(column, separator)
        parts += [] if part is None else [part]
        steps[name] = step
    if not parts:
        raise ValueError(f"{source} has no columns to analyse.")
    for step in dict.fromkeys(filter(None, steps.values())):
        names = [name for name, own in steps.items() if own == step]
        more = f" and {len(names) - 9} more" if len(names) > 9 else ""
        notes.append(f"{step}: {', '.join(names[:9])}{more}")
    return Table(pd.concat(parts, axis=1), labels, notes)
