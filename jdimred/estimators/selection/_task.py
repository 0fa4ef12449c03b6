"""What a wrapper searches on: the data, the model and the score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from sklearn import discriminant_analysis, linear_model
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier, is_regressor
from sklearn.metrics import check_scoring, log_loss
from sklearn.utils import get_tags

from jdimred._numerics import hardware
from jdimred._runtime import buckets, calls, placement
from jdimred._runtime.placement import FLOAT32, FLOAT64
from jdimred._runtime.single import Dataset
from jdimred.core import Status
from jdimred.core._solvers.within_class import ROWS_PER_COLUMN, is_real_direction
from jdimred.core.selection import _linear, _path
from jdimred.estimators._support import messages
from jdimred.estimators._support import scoring as scorers
from jdimred.estimators._support.problem import Folds, Problem, fit_clone, split
from jdimred.estimators.lda import LinearDiscriminantAnalysis
from jdimred.estimators.selection._base import Steps, SupervisedSelector, require_finite

_CHEAP_CELLS = 1 << 15
# Updates compare every class with every other, for many subsets at once.
_MAX_UPDATED_CLASSES = 1024
_CLASS_SCORES = (None, "accuracy", "neg_log_loss")
_NUMBER_SCORES = (None, "r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


class _LeastSquares(RegressorMixin, BaseEstimator):
    """The default model of a numeric target, for the scores that need real refits."""

    def fit(self, x: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Self:
        self.mean_, self.level_ = (np.average(part, 0, sample_weight) for part in (x, y))
        roots = np.sqrt(np.ones(len(x)) if sample_weight is None else sample_weight)
        z = (x - self.mean_) * roots[:, None] * (np.ptp(x, axis=0) > 0)
        norms = np.where(z.any(axis=0), np.linalg.norm(z, axis=0), 1)
        left, values, right = np.linalg.svd(z / norms, full_matrices=False)
        target = (y - self.level_) * roots
        along, rounding = left.T @ target, np.finfo(z.dtype).eps * max(z.shape) * values[0]
        squares = (along * values) ** 2 * np.sum(roots**2) / (target @ target or 1)
        real = (values > rounding) & is_real_direction(values**2, squares, rounding**2)
        self.coef_ = along[real] / values[real] @ right[real] / norms
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.level_ + (x - self.mean_) @ self.coef_


@cache
def _is_unbiased(solver: str) -> bool:
    """Whether scikit-learn's LDA divides by n - K, which depends on its version and solver."""
    peer = discriminant_analysis.LinearDiscriminantAnalysis(solver=solver)
    # The gap is 4 and the scatter 4, so the slope is the divisor.
    return bool(peer.fit([[0.0], [2], [4], [6]], [0, 0, 1, 1]).coef_[0, 0] < 3)


def _as_linear(estimator: Any, n_classes: int) -> tuple[dict[str, Any], float] | None:
    """The settings with which rank-one updates equal this model, and the rows it needs a column."""
    kind = type(estimator)
    if kind is _LeastSquares:
        return {}, 0
    if kind is linear_model.LinearRegression and estimator.fit_intercept and not estimator.positive:
        return {}, 1
    if kind is LinearDiscriminantAnalysis:
        settings = estimator._settings((0, 0), n_classes)
        if settings.get("always_shrink"):
            return None
        shrinkage = settings.get("shrinkage")
        need = ROWS_PER_COLUMN if shrinkage is None else float(shrinkage == 0)
        return {"priors": settings["priors"], "shrinkage": shrinkage or 0.0}, need
    if kind is discriminant_analysis.LinearDiscriminantAnalysis:
        plain = (estimator.shrinkage, estimator.priors, estimator.covariance_estimator)
        if all(setting is None for setting in plain) and estimator.tol <= 1e-4:
            return {"unbiased": _is_unbiased(estimator.solver)}, 1
    return None


@dataclass(frozen=True)
class Task:
    """``linear`` holds the settings of the rank-one updates, if they can stand in for refits.

    ``pool`` holds the folds, if they are too small to be scored one by one.
    """

    problem: Problem
    names: Any
    estimator: Any
    scoring: Any
    linear: dict[str, Any] | None
    rows_per_column: float
    pool: Folds | None = None

    def can_update(self, n_columns: int, train: np.ndarray) -> bool:
        """Whether updates equal a refit of this many columns, which few rows make special."""
        total, lost = self.problem.weights[train].sum(), self.problem.n_classes or 1
        spare = total - lost if self.rows_per_column == 1 else total
        return self.linear is not None and self.rows_per_column * n_columns <= spare

    def on_folds(self, cv: Any) -> tuple["Task", Folds]:
        folds = split(self.problem, cv, None)
        if not scorers.needs_pooling(self.estimator, self.scoring, self.problem, folds):
            return self, folds
        # The others are not sums over the rows, which is all that updates give.
        additive = self.scoring == "neg_log_loss" or self.is_by_r2
        return replace(self, pool=folds, linear=self.linear if additive else None), folds

    @property
    def is_by_r2(self) -> bool:
        return self.scoring in (None, "r2") and is_regressor(self.estimator)

    @cached_property
    def pooled_squares(self) -> float:
        """Each fold's even share of the target's squares, so that R² averages to that of all."""
        assert self.pool is not None
        _, y, weights = self._part(self.problem.x[:, :0], self.pool.held_out)
        squares = (y - np.average(y, weights=weights)) ** 2
        return float(np.sum(squares * (1 if weights is None else weights))) / len(self.pool)

    def _part(self, x: Any, rows: np.ndarray) -> tuple[Any, Any, Any]:
        weights = self.problem.weights[rows] if self.problem.weighted else None
        return x[rows], self.problem.target(rows), weights

    def _outcome(self, fitted: Any, x: Any, y: Any, weights: Any) -> Any:
        keywords = {} if weights is None else {"sample_weight": weights}
        if self.pool is None:
            return float(check_scoring(fitted, self.scoring)(fitted, x, y, **keywords))
        outputs = scorers.record(fitted, x, self.problem.classes)
        if self.scoring == "neg_log_loss":
            return -log_loss(y, outputs["predict_proba"], labels=self.problem.classes, **keywords)
        if self.is_by_r2:
            errors = np.sum((y - outputs["predict"]) ** 2 * (1 if weights is None else weights))
            return float(_linear.r_squared(errors, self.pooled_squares))
        return outputs

    def scores(self, outcomes: Sequence[Any]) -> np.ndarray:
        """The score of each fold, from what `refit` or the updates gave for it."""
        if self.pool is not None and isinstance(outcomes[0], dict):
            given = self._part(self.problem.x, self.pool.held_out)
            outputs, classes = scorers.joined([*outcomes]), self.problem.classes
            outcomes = [scorers.score(self.scoring, outputs, *given, classes)] * len(outcomes)
        if np.isnan(outcomes).any():
            raise ValueError("The score of a fold is NaN. Use fewer folds, or another scoring.")
        return np.array(outcomes)

    def refit(self, x: Any, train: np.ndarray, test: np.ndarray | None) -> tuple[Any, Any]:
        """The model of the ``train`` rows of ``x``, and for `scores` its outcome on the others."""
        if type(self.estimator) is LinearDiscriminantAnalysis:
            # Constant columns change nothing, and save compiling for every width.
            width = max(x.shape[1], self.estimator.n_components or 0, 16)
            x = placement.resized(
                x, 1, (buckets.power_of_four if x.size <= _CHEAP_CELLS else buckets.round_up)(width)
            )

        fitted = fit_clone(self.estimator, *self._part(x, train))
        return fitted, None if test is None else self._outcome(fitted, *self._part(x, test))


class Wrapper(SupervisedSelector):
    """A search for the columns on which a model does best."""

    _fits_alone = True
    estimator: Any
    scoring: Any

    order_ = Steps("order", -1)
    scores_ = Steps("sizes", 0)
    score_stds_ = Steps("sizes", 0)
    sizes_ = Steps("sizes", 0)

    @property
    def _supervised(self) -> bool:  # type: ignore[override]
        if self.estimator is None:
            return True
        # A pipeline does not say that its last step needs a target.
        tags = get_tags(self.estimator)
        return tags.target_tags.required or tags.estimator_type in ("classifier", "regressor")

    def _target_kind(self) -> str:
        if self.estimator is not None and is_classifier(self.estimator):
            return "classes"
        if self.estimator is not None and is_regressor(self.estimator):
            return "numeric"
        return super()._target_kind()

    def _task(self, data: Dataset, classes: np.ndarray | None, names: Any, groups: Any) -> Task:
        x, estimator = np.asarray(data.x), self.estimator
        if estimator is None:
            estimator = _LeastSquares() if classes is None else LinearDiscriminantAnalysis()
        # Categories may be fractions, which no classifier takes for labels.
        fractions = classes is not None and classes.dtype.kind == "f" and (classes % 1).any()
        y = data.labels if classes is None or fractions else classes[data.labels]
        problem = Problem.of(estimator, x, y, groups, data.weights)
        if problem.n_classes == 1:
            raise ValueError(messages.failure(Status.TOO_FEW_CLASSES, data, names))
        require_finite(x, data.weights, names, None if get_tags(self).input_tags.allow_nan else "")
        known = self.scoring in (_NUMBER_SCORES if classes is None else _CLASS_SCORES)
        updates = known and problem.n_classes <= _MAX_UPDATED_CLASSES
        linear = _as_linear(estimator, problem.n_classes) if updates else None
        if linear and self.scoring == "neg_log_loss":
            linear[0]["greatest_loss"] = _linear.loss_of_certainty(placement.result_dtype(x))
        return Task(problem, names, estimator, self.scoring, *(linear or (None, 0)))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search the columns of ``X`` (n, d) for the target ``y`` (n,).

        ``sample_weight`` holds repeat counts, in fitting and in scoring. Rows of one of the
        ``groups`` (n,) stay in one fold.
        """
        return self._fit_by_host(X, y, sample_weight, groups=groups)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self.estimator is not None:
            tags.input_tags.allow_nan = get_tags(self.estimator).input_tags.allow_nan
        return tags


def settled(
    by_fold: Any, sizes: Any, order: Any, n_features: int, **rule: Any
) -> _path.SearchModel:
    """The model of a finished search, from its scores (steps, folds)."""
    record = _path.record(np.array(by_fold), np.array(sizes), np.array(order), n_features)
    with placement.precision(FLOAT64 if hardware.has_float64() else FLOAT32):
        settings = rule | {"width": n_features}
        found = calls.call(_path.settle, *record, np.int32(0), settings=settings, effort=0)
        return placement.to_host(found)
