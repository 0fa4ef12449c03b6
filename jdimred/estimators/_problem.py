"""The data of an experiment, and its division into folds."""

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from sklearn import model_selection
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from jdimred._runtime import programs
from jdimred._tables import placement, shards
from jdimred.estimators import _inputs as inputs


@dataclass(frozen=True)
class Problem:
    """``given`` is the user's table. ``kind`` is that of its target, as in `Method.target`."""

    given: Any
    y: np.ndarray | None
    weights: np.ndarray
    weighted: bool
    groups: np.ndarray | None
    classes: np.ndarray | None
    codes: np.ndarray
    categories: Any
    kind: str

    @staticmethod
    def of(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> "Problem":
        programs.require_own_threads()
        x = inputs.sparse_table(x) if inputs.is_sparse(x) else inputs.array_like(x)
        stays = hasattr(x, "iloc") or hasattr(x, "tocsr") or isinstance(x, jax.Array)
        table = x if stays and not shards.is_sharded(x) else placement.to_numpy(x)
        if table.ndim == 0 or table.shape[0] == 0:
            raise ValueError("x has no rows.")
        n_rows = table.shape[0]
        given = inputs.weights(sample_weight, (n_rows,))
        weights = np.ones(n_rows) if given is None else given
        if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
            raise ValueError("sample_weight must be finite, not negative and not all zero.")
        if groups is not None:
            if np.shape(groups) != (n_rows,):
                raise ValueError(f"groups must have shape ({n_rows},), got {np.shape(groups)}.")
            groups = inputs.encode(np.asarray(groups), None)[1]
        classes, codes = None, np.zeros(n_rows, np.int32)
        is_categorical = inputs.is_categorical(y) and np.ndim(y) == 1
        categories = getattr(y, "array", y) if is_categorical else None
        if is_classifier(estimator) and np.shape(y)[1:] in ((), (1,)):
            y = inputs.labels(y, n_rows)
            inputs.check_labels(y, weights)
            classes, codes = inputs.encode(y, weights)
        y = None if y is None else np.asarray(inputs.as_array(y))
        is_numeric = y is not None and y.dtype.kind in "fiub" and is_regressor(estimator)
        kind = "classes" if classes is not None else "numbers" if is_numeric else "none"
        if is_numeric:
            inputs.numbers_of(y, n_rows, weights)
        return Problem(
            table, y, weights, given is not None, groups, classes, codes, categories, kind
        )

    def target(self, rows: Any) -> Any:
        """``y`` of these rows. A categorical one stays so, which tells a selector its kind."""
        y = self.y if self.categories is None else self.categories
        return None if y is None else y[rows]

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def table(self) -> Any:
        """The table on the host, for an estimator that may not be ours."""
        return np.asarray(self.given) if isinstance(self.given, jax.Array) else self.given

    @cached_property
    def x(self) -> Any:
        """The table as numbers, which stay on the device if they were there."""
        return inputs.table(self.given)

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def n_targets(self) -> int:
        return self.numbers.shape[1] if self.kind == "numbers" else 0

    @cached_property
    def centre(self) -> np.ndarray:
        """A point amid numeric targets. A far origin would cost float32 its digits."""
        y = np.reshape(self.y, (len(self.codes), -1)).astype(np.float64)  # type: ignore[arg-type]
        return np.nanmedian(y[self.weights > 0] if len(y) == len(self) else y, axis=0)

    @cached_property
    def numbers(self) -> np.ndarray:
        """The target as programs read it: class codes (n,), or numbers (n, t) less `centre`."""
        if self.kind != "numbers":
            return self.codes
        return np.nan_to_num(np.reshape(self.y, (len(self.codes), -1)) - self.centre)  # type: ignore[arg-type]


def fit_clone(estimator: Any, x: Any, y: Any, weights: np.ndarray | None, **params: Any) -> Any:
    """A fitted copy. Weights go to every step of a pipeline that takes them."""
    keywords = {} if weights is None else {"sample_weight": weights}
    if weights is not None and isinstance(estimator, Pipeline):
        steps = [(name, step) for name, step in estimator.steps if hasattr(step, "fit")]
        takers = [name for name, step in steps[:-1] if has_fit_parameter(step, "sample_weight")]
        keywords = {f"{name}__sample_weight": weights for name in [*takers, steps[-1][0]]}
    return clone(estimator).fit(x, y, **keywords, **params)


@dataclass(frozen=True)
class Folds:
    """The held-out rows of all folds end to end, and where each fold starts.

    ``trains`` is None if each fold trains on all the others, and those are all present rows.
    """

    held_out: np.ndarray
    starts: np.ndarray
    trains: list[np.ndarray] | None

    @staticmethod
    def of(tests: list[np.ndarray], trains: list[np.ndarray] | None = None) -> "Folds":
        return Folds(np.concatenate(tests), np.cumsum([0, *map(len, tests[:-1])]), trains)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.held_out))

    def span(self, fold: int) -> slice:
        return slice(self.starts[fold], self.starts[fold + 1] if fold + 1 < len(self) else None)

    def test(self, fold: int) -> np.ndarray:
        return self.held_out[self.span(fold)]

    def train(self, fold: int) -> np.ndarray:
        if self.trains is not None:
            return self.trains[fold]
        return np.sort(np.delete(self.held_out, self.span(fold)))

    @property
    def most_training_rows(self) -> int:
        if self.trains is None:
            return len(self.held_out) - int(self.sizes.min())
        return max(map(len, self.trains))


def _splitter(cv: Any, problem: Problem, random_state: Any) -> Any:
    grouped, stratified = problem.groups is not None, problem.classes is not None
    if isinstance(cv, str):
        inputs.choice("cv, if text,", cv, ("loo",))
        return model_selection.LeaveOneGroupOut()
    if not isinstance(cv, numbers.Integral):
        return model_selection.check_cv(cv)
    name = f"{'Stratified' * stratified}{'Group' * grouped}KFold"
    shuffle = random_state is not None
    return getattr(model_selection, name)(cv, shuffle=shuffle, random_state=random_state)


def _unshuffled_folds(codes: np.ndarray, count: int) -> np.ndarray | None:
    """Each row's fold under ``StratifiedKFold``, or None if a class has too few rows.

    Classes, in the order of their first rows, are dealt out to the folds in turn. That gives each
    fold's share of a class, which it takes as one run of that class's rows.
    """
    rows, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    if sizes.min() < count:
        return None
    starts, dealt, fold_of = sizes.cumsum() - sizes, 0, np.empty_like(codes)
    for code in np.argsort(rows[starts]):
        turns = np.sort((dealt + np.arange(sizes[code])) % count)
        fold_of[rows[starts[code] :][: sizes[code]]], dealt = turns, dealt + sizes[code]
    return fold_of


def split(problem: Problem, cv: Any, random_state: Any) -> Folds:
    """The folds that ``cv`` asks for, without the rows of weight zero."""
    present = problem.weights > 0
    by_row = isinstance(cv, model_selection.LeaveOneOut) or (cv == "loo" and problem.groups is None)
    if by_row:
        return Folds(np.flatnonzero(present), np.arange(present.sum()), None)
    # Folds that are made here do not count absent rows. Those of the user index all rows.
    rows = np.flatnonzero(present | (not isinstance(cv, str | numbers.Integral)))
    y = problem.y if problem.classes is None else problem.codes
    # scikit-learn's splitter takes longer than a small experiment.
    is_plain = isinstance(cv, int) and cv > 1 and problem.groups is None and random_state is None
    if is_plain and (fold_of := _unshuffled_folds(problem.codes[rows], cv)) is not None:
        return Folds.of([rows[fold_of == fold] for fold in range(cv)])
    parts = [None if part is None else part[rows] for part in (y, problem.groups)]
    splits = _splitter(cv, problem, random_state).split(rows[:, None], *parts)
    pairs = [[rows[side][present[rows[side]]] for side in pair] for pair in splits]
    pairs = [pair for pair in pairs if len(pair[1])]
    if not pairs or not all(len(train) for train, _ in pairs):
        raise ValueError("cv must give at least one fold, and each must have training rows.")
    trains, tests = map(list, zip(*pairs, strict=True))
    folds = Folds.of(tests)
    is_partition = np.array_equal(np.sort(folds.held_out), np.flatnonzero(present))
    complements = (np.array_equal(train, folds.train(at)) for at, train in enumerate(trains))
    return folds if is_partition and all(complements) else Folds.of(tests, trains)
