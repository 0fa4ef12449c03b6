"""The `RFE` estimator."""

import warnings
from dataclasses import KW_ONLY, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jdimred._runtime.batches import take
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Method
from jdimred._runtime.progress import tracked
from jdimred._tables import placement
from jdimred.core.selection import recursive
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Schema, estimator
from jdimred.estimators._problem import fit_clone
from jdimred.estimators.scaler import StandardScaler
from jdimred.estimators.selection._base import Kept, how_many
from jdimred.estimators.selection._task import Placed, Task, Wrapper, of_rows, settled

Path = tuple[list[int], list[Any]]


def _by_updates(task: Task, kept: Any, train: Any, test: Any, count: int, step: int) -> Path | None:
    """The order of removal and the score at each step; None if the model has to be refitted."""
    placed = Placed(task, kept)
    placed.require_room(1)
    with placed.working():
        rows = placed.view_of(train)
        problem = placed.pose(placed.moments(rows))
        if problem is None:
            return None
        own = test is not None and test is not train
        held_out = placed.copy_of(test, len(test)) if own else None if test is None else rows
        limits = map(np.int32, (len(kept), count, step))
        order, totals = map(np.asarray, placed.run(recursive.eliminate, problem, held_out, *limits))
    places = len(kept) - recursive.sizes_visited(len(kept), count, step)
    scores = [] if test is None else list(placed.scorer(problem, test)(totals[places]))
    return kept[order[order >= 0]].tolist(), scores


def _merits(fitted: Any, getter: Any, size: int) -> np.ndarray:
    if getter == "auto":
        fitted = fitted[-1] if isinstance(fitted, Pipeline) else fitted
        names = [name for name in ("coef_", "feature_importances_") if hasattr(fitted, name)]
        if not names:
            raise ValueError(
                f"{type(fitted).__name__} has neither coef_ nor feature_importances_. "
                "Give an importance_getter, or use SequentialFeatureSelector."
            )
        getter = names[0]
    values = (getter if callable(getter) else attrgetter(getter))(fitted)
    values = np.asarray(values.toarray() if issparse(values) else values, np.float64)
    return np.sum(np.atleast_2d(values)[:, :size] ** 2, axis=0)


def _as_seen(task: Task, train: np.ndarray) -> np.ndarray:
    """The columns standardised, as far as that leaves the model what it is."""
    problem, model = task.problem, task.estimator
    # A pipeline prepares its own columns, and a model of counts or of zeros has no units.
    as_given = isinstance(model, Pipeline) or get_tags(model).input_tags.positive_only
    if as_given or hasattr(model, "binarize"):
        return problem.table
    scaler = StandardScaler().fit(problem.table[train], sample_weight=problem.weights[train])
    return (problem.table - scaler.mean_ * getattr(model, "fit_intercept", True)) / scaler.scale_


def _eliminate(task: Task, train: Any, test: Any, count: int, step: int, getter: Any) -> Path:
    """Refit until updates can take over. ``test`` is None if no scores are wanted."""
    problem, standardised = task.problem, None
    kept = np.arange(problem.x.shape[1])
    order: list[int] = []
    scores: list[Any] = []
    sizes = recursive.sizes_visited(len(kept), count, step)
    for following in tracked([*sizes[1:], count], len(sizes), "Steps"):
        if getter == "auto" and task.can_update(len(kept), train):
            if rest := _by_updates(task, kept, train, test, count, step):
                return order + rest[0], scores + rest[1]
            task = replace(task, linear=None)
        if standardised is None:
            standardised = _as_seen(task, train)
        fitted, score = task.refit(standardised[:, kept], train, test)
        merits = _merits(fitted, getter, len(kept))
        weakest = np.argsort(merits, kind="stable")[: len(kept) - following]
        order, scores = order + kept[weakest].tolist(), [*scores, score]
        kept = np.delete(kept, weakest)
    return order, scores


def _through(method: str) -> Any:
    """The method of the refitted estimator, applied to the kept columns."""

    def call(self: "RFE", X: Any, *arguments: Any, **keywords: Any) -> Any:
        check_is_fitted(self, "estimator_")
        kept = self._kept(X)
        return getattr(self.estimator_, method)(kept, *arguments, **keywords)

    call.__name__, call.__doc__ = method, f"``estimator_.{method}`` on the kept columns of ``X``."
    return available_if(lambda self: hasattr(self.estimator, method))(call)


@estimator(Method("RFE", recursive, "either", densifies=True), {"verbose": 0})
class RFE(Wrapper):
    """Recursive feature elimination: drop the columns that a model weighs least, and refit.

    The model sees standardised columns, so their units do not matter. A pipeline, or a model of
    counts, sees them as they are.

    Parameters
    ----------
    estimator : optional
        By default LDA for classes and least squares for numbers. With these, jdimred's or
        scikit-learn's, each refit is a rank-one update.
    n_features_to_select : int, float or "best", optional
        Half the columns by default. A float is a share. "best" is the count that cross-validates
        best, as in scikit-learn's ``RFECV``.
    step : int or float
        The columns dropped between refits, or their share of all.
    scoring : str or callable, optional
        A scikit-learn scorer. By default the model's own score.
    cv : int, "loo", splitter or iterable of (train, test), optional
        Each fold repeats the elimination on its training rows and scores it on the others.
        Without it the scores are those of the training rows; "best" then takes 5 folds.
    target : "auto", "classes" or "numeric"
        Only read if the estimator does not settle it.
    importance_getter : "auto", str or callable
        Where a fitted model keeps its weights: by default ``coef_`` or ``feature_importances_``.

    Attributes
    ----------
    order_ : (moves,)
        The columns as they were dropped. "best" goes on to one column, and then takes some back.
    scores_, score_stds_, sizes_ : (steps,)
        The mean and standard deviation over the folds, and the number of columns, at each step,
        starting with all columns.
    ranking_ : (d,)
        1 for a kept column, 2 for those of the last step, and so on.
    n_features_ : int
    support_ : (d,) bool
    estimator_
        If an estimator was given, its fit to the kept columns, in their own units.
    classes_ : (K,), if y was read as classes

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.RFE(n_features_to_select=2).fit(X, y).get_support(indices=True)
    array([2, 3])
    """

    estimator: Any = None
    _: KW_ONLY
    n_features_to_select: float | str | None = None
    step: float = 1
    scoring: Any = None
    cv: Any = None
    target: str = "auto"
    importance_getter: Any = "auto"

    ranking_ = Fitted()
    n_features_ = Kept()

    predict = _through("predict")
    predict_proba = _through("predict_proba")
    predict_log_proba = _through("predict_log_proba")
    decision_function = _through("decision_function")

    def _fit_alone(self, data: Dataset, schema: Schema, **given: Any) -> Any:
        size, wanted = data.x.shape[1], self.n_features_to_select
        best = wanted == "best"
        wanted = 1 if best else 0.5 if wanted is None else wanted
        if isinstance(wanted, int) and wanted > size:
            warnings.warn(
                f"Found n_features_to_select={wanted} > n_features={size}, so all are kept.",
                stacklevel=5,
            )
            wanted = size
        count = how_many("n_features_to_select", wanted, size, 'None, "best"')
        if isinstance(self.step, float) and 0 < self.step < 1:
            step = max(int(self.step * size), 1)
        else:
            step = min(inputs.count("step, if not a share,", self.step) or 1, size)
        task, settings = self._task(data, schema, **given), (count, step, self.importance_getter)
        present = np.flatnonzero(task.problem.weights)
        if self.cv is None and not best:
            order, scores = _eliminate(task, present, present, *settings)
            by_fold = [scores]
        else:
            task, folds = task.on_folds(5 if self.cv is None else self.cv)
            parts = ((folds.train(i), folds.test(i)) for i in range(len(folds)))
            shown = tracked(parts, len(folds), "Folds")
            by_fold = [_eliminate(task, *part, *settings)[1] for part in shown]
            order = _eliminate(task, present, None, *settings)[0]
        sizes = recursive.sizes_visited(size, count, step)
        by_step = [*map(task.scores, zip(*by_fold, strict=True))]
        return settled(by_step, sizes, order, size, forward=False, tol=None, best=best)

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Eliminate columns of ``X`` (n, d) for ``y``. The rest is as for the other search."""
        super().fit(X, y, sample_weight, groups, **params)
        self.__dict__.pop("estimator_", None)
        if self.estimator is not None:
            x = placement.to_numpy(take(self._table(X), (slice(None), self.get_support(True))))
            weights = inputs.weights(sample_weight, x.shape[:1])
            present = slice(None) if weights is None else weights != 0
            y = y if y is None or self._has_many_targets(y) else np.ravel(y)
            y, weights = (v if v is None else np.asarray(v)[present] for v in (y, weights))
            own = of_rows(params, len(x), present)
            self.estimator_ = fit_clone(self.estimator, x[present], y, weights, **own)
        return self

    def _kept(self, X: Any) -> np.ndarray:
        return np.asarray(self._table(self.transform(X)))

    @available_if(lambda self: hasattr(self.estimator, "score"))
    def score(self, X: Any, y: Any, **keywords: Any) -> float:
        """``estimator_.score`` on the kept columns of ``X``."""
        check_is_fitted(self, "estimator_")
        return self.estimator_.score(self._kept(X), y, **keywords)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self.estimator is not None:
            inner = get_tags(self.estimator)
            tags.estimator_type = inner.estimator_type
            tags.classifier_tags, tags.regressor_tags = inner.classifier_tags, inner.regressor_tags
            for own in filter(None, (tags.classifier_tags, tags.regressor_tags)):
                own.poor_score = True
        return tags
