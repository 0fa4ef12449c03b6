"""The `SequentialFeatureSelector` estimator."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from jdimred._numerics.tuning import current
from jdimred._runtime.batches import stack, take
from jdimred._runtime.driver import HostDriver
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Method
from jdimred._tables import placement
from jdimred._tables.placement import FLOAT32, FLOAT64
from jdimred.core import folds as core_folds
from jdimred.core.selection import _linear, _updates, sequential
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Schema, estimator
from jdimred.estimators._problem import Folds
from jdimred.estimators.selection._base import Kept, how_many
from jdimred.estimators.selection._task import LARGE_CELLS, Placed, Task, Wrapper, settled

_MIN_ROOM = 16


class _Folded:
    """Each fold's linear model on the current subset, from which all candidates are scored.

    A forward search reads one row of the scatter a step. If the folds' scatters would be
    larger than the table, that row comes from the data instead.
    """

    def __init__(self, placed: Placed, folds: Folds, columns: np.ndarray, most: int | None) -> None:
        """``most`` is the largest subset of a forward search, and None for a backward one."""
        self.placed, self.columns, self.most, self.size = placed, columns, most, 0
        count, (n_rows, width) = len(folds), placed.x.shape
        tests = [folds.test(i) for i in range(count)]
        lazy = most is not None and count * width**2 > max(n_rows * width, LARGE_CELLS // 8)
        if most is None:
            placed.require_room(count)
        with placed.working():
            self.tests = [placed.copy_of(test, int(folds.sizes.max())) for test in tests]
            self.trains = [placed.view_of(folds.train(i)) if lazy else None for i in range(count)]
            if placed.x.size > LARGE_CELLS and folds.trains is None and not lazy:
                merged = core_folds.without_each(stack([*map(placed.moments, self.tests)]))
                summaries = [take(merged, i) for i in range(count)]
            else:
                views = [self.trains[i] or placed.view_of(folds.train(i)) for i in range(count)]
                summaries = placed.each(lambda i: placed.moments(views[i], lazy), count)
            self.problems: list[Any] = list(map(placed.pose, summaries, self.trains))
            self.is_faithful = all(problem is not None for problem in self.problems)
            if self.is_faithful:
                self.scorers = list(map(placed.scorer, self.problems, tests))
                self.states = self._each(self._start)

    def _each(self, work: Any) -> list[Any]:
        with self.placed.working():
            return self.placed.each(work, len(self.problems))

    def _room(self) -> int:
        return max(min(placement.round_up(self.size + 1), self.most or 0), _MIN_ROOM)

    def _start(self, fold: int) -> Any:
        if self.most is None:
            return self.placed.run(_updates.full, self.problems[fold])
        return self.placed.run(_updates.empty, self.problems[fold], room=self._room())

    def is_unresolved(self) -> bool:
        """Whether a search in float32 has to go on in float64."""
        if self.placed.dtype == FLOAT64 or not current().has_float64:
            return False
        return any(self._each(lambda i: _updates.is_unresolved(self.problems[i], self.states[i])))

    def scores(self, candidates: Any, log_loss: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The scores (folds,) of the subset, and those (candidates, folds) of each step from it."""

        def totals(fold: int) -> Any:
            problem = _linear.by_log_loss(self.problems[fold]) if log_loss else self.problems[fold]
            return self.placed.run(_updates.totals, problem, self.states[fold], self.tests[fold])

        found = self._each(totals)
        pairs = zip(self.scorers, found, strict=True)
        own, each = zip(*(map(score, totals) for score, totals in pairs), strict=True)
        return np.array(own), np.stack(each, axis=1)[np.searchsorted(self.columns, candidates)]

    def move(self, column: int) -> None:
        at, run = np.int32(np.searchsorted(self.columns, column)), self.placed.run

        def moved(fold: int) -> Any:
            problem, state = self.problems[fold], self.states[fold]
            if self.most is None:
                return run(_updates.without, problem, state, at)
            if len(state.columns) < self._room():
                state = run(_updates.widened, state, room=self._room())
            place = np.int32(self.size)
            return run(_updates.with_column, problem, state, self.trains[fold], place, at)

        self.states = self._each(moved)
        self.size += 1


def _refitted(task: Task, folds: Folds, subset: np.ndarray) -> np.ndarray:
    x = task.problem.table[:, subset]
    return task.scores([task.refit(x, folds.train(i), folds.test(i))[1] for i in range(len(folds))])


class _Search:
    """The subset of a search, scored by updates wherever they equal refits, and else by refits."""

    def __init__(self, task: Task, folds: Folds, forward: bool, count: int, n_jobs: Any) -> None:
        self.task, self.folds, self.n_jobs = task, folds, n_jobs
        self.forward, self.count = forward, count
        self.chosen = np.full(task.problem.x.shape[1], not forward)
        self.order: list[int] = []
        self.folded: _Folded | None = None
        trains = map(folds.train, range(len(folds)))
        self.lightest = min(trains, key=lambda rows: task.problem.weights[rows].sum())

    def _fold(self, dtype: np.dtype) -> None:
        columns = np.flatnonzero(self.chosen | self.forward)
        placed = Placed(self.task, columns, dtype)
        self.folded = _Folded(placed, self.folds, columns, self.count if self.forward else None)
        if not self.folded.is_faithful:
            self.task, self.folded = replace(self.task, linear=None), None
        elif self.forward:
            for column in self.order:
                self.folded.move(column)

    def _updating(self) -> _Folded | None:
        x = self.task.problem.x
        if not self.task.can_update(int(self.chosen.sum()) + self.forward, self.lightest):
            self.folded = None
        elif self.folded is None:
            # Only a large forward search gains from float32, and an inverse needs all its digits.
            large = self.forward and x.size > LARGE_CELLS
            self._fold(FLOAT32 if large and placement.result_dtype(x) == FLOAT32 else FLOAT64)
        if self.folded is not None and self.folded.is_unresolved():
            self._fold(FLOAT64)
        return self.folded

    def own_scores(self) -> Any:
        if folded := self._updating():
            return folded.scores(np.zeros(0, int))[0]
        return _refitted(self.task, self.folds, self.chosen)

    def scores(self, wanted: np.ndarray, log_loss: bool) -> np.ndarray:
        """`sequential.Subsets.scores`."""
        found, candidates = np.full((len(self.folds), len(wanted)), -np.inf), wanted.nonzero()[0]
        if folded := self.folded if log_loss else self._updating():
            found[:, candidates] = folded.scores(candidates, log_loss)[1].T
            return found
        task = replace(self.task, scoring="neg_log_loss") if log_loss else self.task
        subsets = (self.chosen ^ (np.arange(len(self.chosen)) == column) for column in candidates)
        work = (delayed(_refitted)(task, self.folds, subset) for subset in subsets)
        found[:, candidates] = np.transpose(Parallel(self.n_jobs)(work))
        return found

    def move(self, index: int, column: int) -> Self:
        self.order.append(int(column))
        self.chosen[column] = self.forward
        if self.folded:
            self.folded.move(column)
        return self

    def chance(self) -> float:
        """The accuracy of naming the largest class, if ties there can go by the log loss."""
        task, problem = self.task, self.task.problem
        if task.scoring is not None or not hasattr(task.estimator, "predict_proba"):
            return -np.inf
        tests = map(self.folds.test, range(len(self.folds)))
        codes, weights = problem.codes, problem.weights
        counts = [np.bincount(codes[test], weights[test], problem.n_classes) for test in tests]
        # scikit-learn's log loss needs every class in every fold.
        return np.mean([c.max() / c.sum() for c in counts]) if np.all(counts) else -np.inf


@estimator(Method("SequentialFeatureSelector", sequential, "either", densifies=True))
class SequentialFeatureSelector(Wrapper):
    """Add, or take out, the column that leaves the best cross-validated score, one at a time.

    Parameters
    ----------
    estimator : optional
        By default LDA for classes and least squares for numbers. With these, jdimred's or
        scikit-learn's, all candidates of a step are scored at once. Any other is refitted.
    n_features_to_select : "auto", "best", int or float
        "auto" is half the columns or, with ``tol``, as many as that allows. "best" searches to
        the end, or to ``tol``, and keeps the smallest subset of highest score. A float is a share.
    tol : float, optional
        With "auto" or "best", stop when a step gains less than this. For a backward search a
        small negative number is usual.
    direction : "forward" or "backward"
    scoring : str or callable, optional
        A scikit-learn scorer. By default the model's own score, and where columns tie at an
        accuracy no better than naming the largest class, the log loss decides between them.
    cv : int, "loo", splitter or iterable of (train, test)
        A number of folds is stratified for a classifier, and not shuffled.
    target : "auto", "classes" or "numeric"
        Only read if the estimator does not settle it.
    n_jobs : int, optional
        Processes for refits.

    Attributes
    ----------
    order_ : (moves,)
        The columns as they were added or taken out. The search may have kept only the first few.
    scores_, score_stds_, sizes_ : (steps,)
        The mean and standard deviation over the folds, and the number of columns, at each step.
        A backward search starts with all columns. The best score, being chosen, is optimistic.
    n_features_to_select_ : int
    support_ : (d,) bool
    classes_ : (K,), if y was read as classes

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.SequentialFeatureSelector(n_features_to_select=1).fit(X, y).order_.tolist()
    [3]
    """

    estimator: Any = None
    _: KW_ONLY
    n_features_to_select: float | str = "auto"
    tol: float | None = None
    direction: str = "forward"
    scoring: Any = None
    cv: Any = 5
    target: str = "auto"
    n_jobs: int | None = None

    n_features_to_select_ = Kept()

    def _fit_alone(self, data: Dataset, schema: Schema, **given: Any) -> Any:
        forward = inputs.choice("direction", self.direction, ("forward", "backward")) == "forward"
        size, wanted = data.x.shape[1], self.n_features_to_select
        tol = None if self.tol is None else inputs.real("tol", self.tol, -np.inf)
        if wanted == "best" or (wanted == "auto" and tol is not None):
            count = size if forward else 1
        else:
            share = 0.5 if wanted == "auto" else wanted
            count, tol = how_many("n_features_to_select", share, size, '"auto", "best"'), None
        task, folds = self._task(data, schema, **given).on_folds(self.cv)
        state = _Search(task, folds, forward, count, self.n_jobs)
        scores = [] if forward else [np.array(state.own_scores())]
        subsets = sequential.Subsets(_Search.scores, _Search.move, state.chance())
        limits = size, count if forward else size - count, tol, np.mean(scores or -np.inf)
        moves = sequential.search(HostDriver(), subsets, state, *limits)[1]
        scores += list(moves[1]) if moves else []
        sizes = np.arange(1, len(scores) + 1) if forward else size - np.arange(len(scores))
        rule = {"forward": forward, "tol": tol, "best": wanted == "best"}
        return settled(scores, sizes, state.order, size, **rule)
