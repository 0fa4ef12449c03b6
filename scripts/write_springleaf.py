"""Write a synthetic file with the published form of Springleaf's train.csv.

    python3 run.py script write_springleaf train.csv

It has an ID, 1932 columns and a target. Among numbers with codes and gaps lie dates, booleans,
16,000 cities, job titles and letters with "-1" for unknown, and columns that say nothing.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.data import springleaf

_ROWS_AT_ONCE = 8192


def _text_columns(rng, n_rows):
    def drawn(levels, gap="", gaps=0.001):
        weights = 1 / np.arange(1, len(levels) + 1)
        cells = rng.choice(np.array(levels, object), n_rows, p=weights / weights.sum())
        cells[rng.random(n_rows) < gaps] = gap
        return cells

    def named(prefix, count):
        return [f"{prefix} {number}" for number in range(count)]

    days = pd.date_range("2005-01-01", periods=2500).strftime("%d%b%y:%H:%M:%S").str.upper()
    states = [first + second for first in "ACIMNOW" for second in "ADEILNY"]
    return [
        drawn([*named("CITY", 16_580), "ST. PAUL, MN", "O'FALLON", "60601", "0"]),
        drawn([*named("TITLE", 3143), "1"], "-1", 0.9),
        drawn(["I", ""], "-1", 0.8),
        drawn(["Discharged", "Dismissed", "Discharge NA", ""], "-1", 0.8),
        drawn(named("HRE-Home Phone", 400), "", 0.9999),
        drawn(["[]"]),
        drawn([None], None),
        drawn(list(days), "", 0.7),
        drawn(["false"]),
        drawn(["false", "true"]),
        drawn(states, "-1"),
        drawn(list("HRQ"), gaps=0),
        *(drawn(list(days), "", gaps) for gaps in np.linspace(0, 0.99, 15)),
        *(drawn(["false"]) for _ in range(9)),
        *(drawn([None], None) for _ in range(2)),
        *(drawn(list("SHPFUGREM"[:count]), "-1", 0.05) for count in (2, 2, 2, 3, 3, 3, 4, 4, 4)),
        *(drawn(list("SHPFUGREM"), "-1", 0.05) for _ in range(4)),
        *(drawn(states, "-1") for _ in range(3)),
        drawn(named("LICENCE", 796), "-1", 0.9),
    ]


def write(path, n_rows=145_231, n_columns=1932):
    rng = np.random.default_rng(0)
    text = [pa.array(cells, pa.string()) for cells in _text_columns(rng, n_rows)[: n_columns // 4]]
    x, y = springleaf(n_rows, n_columns - len(text))
    places = np.sort(rng.choice(n_columns, len(text), replace=False)).tolist()
    gappy, absent = rng.random(x.shape[1]) < 0.25, rng.random(n_rows) < 0.015
    names = ["ID", *(f"VAR_{at + 1:04}" for at in range(n_columns)), "target"]
    ids = 2 + np.cumsum(rng.integers(1, 4, n_rows))
    with path.open("wb") as file:
        for start in range(0, n_rows, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            numbers = zip(np.ascontiguousarray(x[rows].T, np.int64), gappy, strict=True)
            columns = [
                pa.array(own, mask=absent[rows] & is_incomplete) for own, is_incomplete in numbers
            ]
            for place, cells in zip(places, text, strict=True):
                columns.insert(place, cells[rows])
            options = pa.csv.WriteOptions(include_header=not start, null_string="NA")
            pa.csv.write_csv(pa.table([ids[rows], *columns, y[rows]], names), file, options)
    return path


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Give the path of a file that does not exist yet.")
    write(Path(sys.argv[1]))
