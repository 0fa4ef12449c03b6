"""Turn a table into a matrix: by rules learnt from it, or by those that a model remembers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from jdimred._runtime.method import Need, require_memory
from jdimred.io.preparation import POOL, Levels, Numbers, Preparation, Ranks
from jdimred.io.tables import cells, columns, scales
from jdimred.io.tables.table import Sheet, described

_BLOCKS_BETWEEN_RELEASES = 128
_ROWS_WORTH_THREADS = 3000
_MAX_CELLS_MADE_DENSE = 1 << 20
# What Qualtrics and SurveyMonkey put before the answers.
_METADATA = re.compile(
    r"Status|Progress|Duration \(in seconds\)|Finished|Location(Lat|Long)itude|Q_\w+|Collector ID"
)


@dataclass(frozen=True)
class Choices:
    """Columns whose part the user has named, and what the method can take.

    ``for_correlations`` keeps missing values, and leaves out what would make a correlation matrix
    singular: constant columns, and one level of each column in ``text``. It sets other unordered
    text aside. ``levels`` are scales of answers, with commas between their steps. With ``sparse``,
    a large sparse file stays sparse.
    """

    label: str | None = None
    drop: Sequence[str] = ()
    text: Sequence[str] = ()
    numbers: Sequence[str] = ()
    for_correlations: bool = False
    targets: Sequence[str] = ()
    levels: Sequence[str] = ()
    sparse: bool = False


@dataclass(frozen=True)
class Prepared:
    """The matrix, each row's label and name if there are any, and what was done to get them."""

    features: pd.DataFrame
    labels: np.ma.MaskedArray | None
    row_names: np.ndarray | None
    preparation: Preparation
    steps: dict[str, list[str]]
    targets: pd.DataFrame | None = None

    def scaled(self, scaler: Any) -> "Prepared":
        preparation = replace(self.preparation, scaler=scaler)
        values = scaler.transform(self.features)
        features = pd.DataFrame(values, columns=preparation.final_names, copy=False)
        return replace(self, features=features, preparation=preparation)


class _Matrix:
    """Gathers columns. Each is let go as it is copied, so a large table is never held twice."""

    def __init__(self, table: Sheet):
        self.table = table
        self.blocks: list[np.ndarray] = []

    def _add(self, name: str, block: np.ndarray) -> None:
        del self.table.columns[name]
        self.blocks.append(block)

    def add_numbers(self, name: str, rule: Numbers, values: np.ndarray) -> None:
        if (missing := np.isnan(values)).any():
            fate = "passed to the model" if np.isnan(rule.fill) else "filled with the mean"
            step = f"Missing values {fate}"
            self.table.note(step, [f"{name} ({missing.sum()})"])
            values = np.where(missing, rule.fill, values)
        self._add(name, values[None])

    def add_levels(self, name: str, rule: Levels, words: cells.Words) -> list[str]:
        block, unknown = columns.indicators(rule, words)
        self._add(name, block)
        return unknown

    def finish(self, preparation: Preparation, labels: Any, names: np.ndarray | None) -> Prepared:
        end = sum(map(len, self.blocks))
        matrix = np.empty((end, len(self.table.rows)))
        while self.blocks:
            if not len(self.blocks) % _BLOCKS_BETWEEN_RELEASES:
                pa.default_memory_pool().release_unused()
            block = self.blocks.pop()
            matrix[end - len(block) : end], end = block, end - len(block)
        features = pd.DataFrame(matrix.T, columns=preparation.names, copy=False)
        return Prepared(features, labels, names, preparation, self.table.steps)


@contextmanager
def _parsing(table: Sheet, names: list[str]) -> Iterator[Iterator[cells.Parsed]]:
    """These columns as numbers, in order. Long ones are parsed ahead, on all cores."""
    pool = ThreadPoolExecutor(pa.cpu_count())
    try:
        each = pool.map if len(table.rows) > _ROWS_WORTH_THREADS else map
        yield each(partial(columns.parse, table), names)
    finally:
        pool.shutdown(cancel_futures=True)


def _learn_levels(matrix: _Matrix, name: str, words: cells.Words, choices: Choices) -> Levels | str:
    if name not in choices.text:
        if reason := columns.why_not_levels(name, words):
            return reason
        if choices.for_correlations:
            return columns.UNORDERED
        words, changed = columns.respelled(words)
        matrix.table.note("Taken as a commoner spelling", [f"{name}={own}" for own in changed])
    rule = columns.learn_levels(name, words, choices.for_correlations)
    if len(rule.levels) < 2:
        return columns.NAMES if POOL in rule.levels else columns.CONSTANT
    matrix.table.note("One-hot encoded", [name])
    if pooled := matrix.add_levels(name, rule, words):
        matrix.table.note(f"Rare levels pooled as {POOL}", [f"{name} ({len(pooled)})"])
    return rule


def _learn(
    matrix: _Matrix, name: str, parsed: cells.Parsed, choices: Choices, is_first: bool
) -> Numbers | Levels | str:
    """Add a column to the matrix and give its rule, or give the reason for setting it aside."""
    table, is_free = matrix.table, name not in choices.numbers
    if is_free and parsed.words.any():
        words = cells.words(table.columns[name])
        if columns.holds_dates(words):
            return columns.DATES
        if columns.is_named_as_id(name) or not columns.is_meant_as_numbers(words):
            return _learn_levels(matrix, name, words, choices)

    advice = f" Correct it, or pass --text {name!r} or --drop {name!r}."
    values = columns.measurements(table, name, parsed, advice)
    known = values[~np.isnan(values)]
    if not known.size:
        return columns.EMPTY
    if is_free and columns.is_coded_date(name, known):
        return columns.DATES
    if is_free and columns.is_identifier(name, values, is_first):
        return columns.NAMES
    if is_free and choices.for_correlations and _METADATA.fullmatch(name):
        return columns.METADATA
    if (code := columns.likely_code(known)) is not None:
        table.note("A far value repeats; if it means missing, pass --na", [f"{name}={code:.10g}"])
    return _learn_numbers(matrix, name, values, choices)


def _learn_numbers(
    matrix: _Matrix, name: str, values: np.ndarray, choices: Choices
) -> Numbers | str:
    known = values[~np.isnan(values)]
    is_constant = known.min() == known.max()
    if is_constant and choices.for_correlations:
        return columns.CONSTANT
    # A rounded mean would make a constant column vary.
    mean = known[0] if is_constant else known.mean()
    keeps_missing = choices.for_correlations and len(known) < len(values)
    rule = Numbers(name, np.nan if keeps_missing else float(mean))
    matrix.add_numbers(name, rule, values)
    return rule


def _learn_ranks(
    matrix: _Matrix, name: str, ranks: dict[str, float], choices: Choices
) -> Ranks | str:
    rule = _learn_numbers(matrix, name, scales.numbers(matrix.table, name, ranks), choices)
    if isinstance(rule, str):
        return rule
    steps = {rank: word for word, rank in reversed(ranks.items())}
    order = ", ".join(f"{steps[rank]} = {rank:g}" for rank in sorted(steps))
    matrix.table.note(f"Taken as ordered answers ({order})", [name])
    return Ranks(name, rule.fill, ranks)


def _of_matrix(table: Sheet, names: list[str], stays_sparse: bool) -> pd.DataFrame:
    """These columns of a sparse file. It leaves out zeros, and so may lack whole columns."""
    places = pd.Index(table.matrix_names).get_indexer(names)
    if (places < 0).any() and not re.fullmatch(r"x\d+", absent := names[int(places.argmin())]):
        raise ValueError(f"There is no column {absent!r}.")
    matrix = table.matrix.astype(np.result_type(table.matrix.dtype, np.float32))
    matrix = sparse.hstack(
        [matrix, sparse.csc_array((matrix.shape[0], 1), dtype=matrix.dtype)], "csc"
    )[:, places]
    if np.isin(matrix.data, table.codes).any():
        raise ValueError("A sparse table cannot have missing values, but it holds a code of --na.")
    if stays_sparse and math.prod(matrix.shape) > _MAX_CELLS_MADE_DENSE:
        found = pd.DataFrame.sparse.from_spmatrix(matrix, columns=names)
        # pandas 3 takes what is left out for NaN.
        return found if found.dtypes.iloc[0].fill_value == 0 else found.fillna(0)
    require_memory(
        Need(2 * math.prod(matrix.shape), "a dense table", "Try pca or svd."), matrix.dtype
    )
    return pd.DataFrame(matrix.toarray(), columns=names, copy=False)


def _row_names(table: Sheet, name: str | None) -> np.ndarray | None:
    return None if name is None else cells.as_written(table.columns[name])


def prepare(table: Sheet, choices: Choices | None = None) -> Prepared:
    """Learn how to make numbers of ``table``, and do so. The table is used up."""
    choices = choices or Choices()
    label = None if choices.label is None else table.find([choices.label])[0]
    drop, text, numbers = map(table.find, (choices.drop, choices.text, choices.numbers))
    choices = replace(choices, label=label, drop=drop, text=text, numbers=numbers)
    targets = {
        name: columns.measurements(table, name, columns.parse(table, name))
        for name in table.find(choices.targets)
    }
    labels = None if label is None else columns.labels(table, label, label in text)

    if table.matrix is not None:
        names, namer = table.matrix_names, "name" if "name" in table.columns else None
        plain = Preparation([Numbers(name, 0.0) for name in names], label, namer)
        features = _of_matrix(table, names, choices.sparse)
        return Prepared(features, labels, _row_names(table, namer), plain, table.steps)
    matrix, aside = _Matrix(table), defaultdict(list)
    rules: list[Numbers | Levels] = []
    outcome: Numbers | Levels | str
    places = {
        name: at for at, name in enumerate(table.columns) if name not in (label, *drop, *targets)
    }
    table.note("Set aside, as asked", drop)
    orders = [*choices.levels, *scales.YES_OR_NO * choices.for_correlations]
    items = [name for name in places if name not in text and not _METADATA.fullmatch(name)]
    ordered = scales.find(table, items, orders)
    with _parsing(table, [name for name in places if name not in (*text, *ordered)]) as parsed:
        for name, at in places.items():
            if name in ordered:
                outcome = _learn_ranks(matrix, name, ordered[name], choices)
            elif name in text:
                outcome = _learn_levels(matrix, name, cells.words(table.columns[name]), choices)
            else:
                outcome = _learn(matrix, name, next(parsed), choices, at == 0)
            if not isinstance(outcome, str):
                rules.append(outcome)
            # A separator at the end of each row is not worth a note.
            elif outcome != columns.EMPTY or name != f"(column {at + 1})":
                aside[outcome].append(name)
    for reason, names in aside.items():
        table.note(f"Set aside, as {reason}", names)
    if not rules:
        raise ValueError(f"There are no columns to analyse. {'. '.join(described(table.steps))}")
    namer = next(iter(aside[columns.NAMES] + aside[columns.DATES]), None)
    preparation = Preparation(
        rules, label, namer, targets=[*targets] or (label and [label]) or None
    )
    preparation = replace(preparation, na=table.na or None)
    data = matrix.finish(preparation, labels, _row_names(table, namer))
    return replace(data, targets=pd.DataFrame(targets)) if targets else data


def prepare_like(
    table: Sheet, preparation: Preparation, text_labels: bool = True, stays_sparse: bool = False
) -> Prepared:
    """Make the columns of an earlier `prepare` from a new table, which is used up."""
    carried = (preparation.label, preparation.row_names)
    label, namer = (None if name is None else table.match([name])[0] for name in carried)
    table.declare_missing(preparation.na or ())
    labels = None if label is None else columns.labels(table, label, as_written=text_labels)
    names, matrix = _row_names(table, namer), _Matrix(table)
    if table.matrix is not None:
        data = Prepared(
            _of_matrix(table, preparation.names, stays_sparse),
            labels,
            names,
            preparation,
            table.steps,
        )
        return data if preparation.scaler is None else data.scaled(preparation.scaler)
    found = table.find([rule.column for rule in preparation.rules])
    rules = dict(zip(found, preparation.rules, strict=True))
    with _parsing(table, [name for name in rules if type(rules[name]) is Numbers]) as parsed:
        for name, rule in rules.items():
            if isinstance(rule, Ranks):
                matrix.add_numbers(name, rule, scales.numbers(table, name, rule.values))
                continue
            if isinstance(rule, Numbers):
                matrix.add_numbers(name, rule, columns.measurements(table, name, next(parsed)))
                continue
            unknown = matrix.add_levels(name, rule, cells.words(table.columns[name]))
            step = f"pooled as {POOL}" if POOL in rule.levels else "taken as the average level"
            table.note(f"Rare or unseen levels {step}", [f"{name}={own}" for own in unknown])
    table.note("Not used by the model", [own for own in table.columns if own not in (label, namer)])
    data = matrix.finish(preparation, labels, names)
    return data if preparation.scaler is None else data.scaled(preparation.scaler)
