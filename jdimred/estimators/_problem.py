"""The data of an experiment, and its division into folds."""

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from jdimred._runtime import programs
from jdimred._tables import placement, shards
from jdimred.estimators import _inputs as inputs


@dataclass(frozen=True)
class Problem:
    """``given`` is the user's table. ``classes`` and ``codes`` are there for a classifier."""

    given: Any
    y: np.ndarray | None
    weights: np.ndarray
    weighted: bool
    groups: np.ndarray | None
    classes: np.ndarray | None
    codes: np.ndarray
    categories: Any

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
        if is_classifier(estimator):
            y = inputs.labels(y, n_rows)
            inputs.check_labels(y, weights)
            classes, codes = inputs.encode(y, weights)
        y = None if y is None else np.asarray(inputs.as_array(y))
        return Problem(table, y, weights, given is not None, groups, classes, codes, categories)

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


def fit_clone(estimator: Any, x: Any, y: Any, weights: np.ndarray | None) -> Any:
    """A fitted copy. Weights go to every step of a pipeline that takes them."""
    keywords = {} if weights is None else {"sample_weight": weights}
    if weights is not None and isinstance(estimator, Pipeline):
        steps = [(name, step) for name, step in estimator.steps if hasattr(step, "fit")]
        takers = [name for name, step in steps[:-1] if has_fit_parameter(step, "sample_weight")]
        keywords = {f"{name}__sample_weight": weights for name in [*takers, steps[-1][0]]}
    return clone(estimator).fit(x, y, **keywords)


@dataclass(frozen=True)
class Folds:
    """The held-out rows of all folds end to end, and where each fold starts.

    ``trains`` is None if each fold trains on all the others, and those are all present rows.
    """

    held_out: np.ndarray
    starts: np.ndarray
    trains: list[np.ndarray] | None

    def __len__(self) -> int:
        return len(self.starts)

    @property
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


def split(problem: Problem, cv: Any, random_state: Any) -> Folds:
    """The folds that ``cv`` asks for, without the rows of weight zero."""
    present = problem.weights > 0
    by_row = isinstance(cv, model_selection.LeaveOneOut) or (cv == "loo" and problem.groups is None)
    if by_row:
        return Folds(np.flatnonzero(present), np.arange(present.sum()), None)
    # Folds that are made here do not count absent rows. Those of the user index all rows.
    rows = np.flatnonzero(present | (not isinstance(cv, str | numbers.Integral)))
    y = problem.y if problem.classes is None else problem.codes
    parts = [None if part is None else part[rows] for part in (y, problem.groups)]
    splits = _splitter(cv, problem, random_state).split(rows[:, None], *parts)
    pairs = [[rows[side][present[rows[side]]] for side in pair] for pair in splits]
    pairs = [pair for pair in pairs if len(pair[1])]
    if not pairs or not all(len(train) for train, _ in pairs):
        raise ValueError("cv must give at least one fold, and each must have training rows.")
    held_out = np.concatenate([test for _, test in pairs])
    starts = np.cumsum([0] + [len(test) for _, test in pairs[:-1]])
    folds = Folds(held_out, starts, None)
    complements = (np.array_equal(train, folds.train(at)) for at, (train, _) in enumerate(pairs))
    partition = np.array_equal(np.sort(held_out), np.flatnonzero(present)) and all(complements)
    return folds if partition else Folds(held_out, starts, [train for train, _ in pairs])
