"""Scores of held-out predictions that were made earlier, for one fold or for all together."""

import re
from typing import Any

import numpy as np
from sklearn import base
from sklearn.metrics import check_scoring
from sklearn.utils.metaestimators import available_if

from jdimred.estimators._problem import Folds, Problem

Outputs = dict[str, Any]

"""What each method of a model gave for some rows; None if it has the method, but was not run."""

_METHODS = ("predict", "predict_proba", "decision_function")
# Means over the rows, which a fold of any size has.
_ROW_MEANS = re.compile(r"accuracy|neg_mean_\w+")
# R² divides by a fold's variance, whose reciprocal has no mean for fewer rows.
_MIN_NUMERIC_ROWS = 4


class NotRecordedError(AttributeError):
    """A scorer asked for something that only a real model has."""


def _replayed(name: str) -> Any:
    def method(self: "_Replay", x: Any) -> np.ndarray:
        if self.outputs[name] is None or x is not self.x:
            raise NotRecordedError(name)
        return self.outputs[name]

    method.__name__ = name
    return available_if(lambda self: name in self.outputs)(method)


class _Replay(base.BaseEstimator):
    predict, predict_proba, decision_function = map(_replayed, _METHODS)

    def __init__(self, outputs: Outputs, x: Any, classes_: np.ndarray | None):
        self.outputs, self.x, self.classes_ = outputs, x, classes_

    def fit(self) -> None:
        """scikit-learn scores only what has this method."""


class _ClassReplay(base.ClassifierMixin, _Replay):
    pass


class _NumberReplay(base.RegressorMixin, _Replay):
    pass


def score(scoring: Any, outputs: Outputs, x: Any, y: Any, weights: Any, classes: Any) -> float:
    """What a scikit-learn scorer makes of a model that gave these outputs for the rows ``x``."""
    replay = (_NumberReplay if classes is None else _ClassReplay)(outputs, x, classes)
    keywords = {} if weights is None else {"sample_weight": weights}
    return float(check_scoring(replay, scoring)(replay, x, y, **keywords))


def record(fitted: Any, x: Any, classes: np.ndarray | None) -> Outputs:
    """A model's outputs, with a column for each of ``classes``, also those that it never saw."""
    outputs = {own: np.asarray(getattr(fitted, own)(x)) for own in _METHODS if hasattr(fitted, own)}
    if not outputs and hasattr(fitted, "score_samples"):
        return {"score_samples": np.asarray(fitted.score_samples(x))}
    if classes is None or len(fitted.classes_) == len(classes):
        return outputs
    seen = np.searchsorted(classes, fitted.classes_)
    for name, never in (("predict_proba", 0), ("decision_function", np.finfo(np.float32).min)):
        if name in outputs:
            own = outputs[name]
            outputs[name] = np.full((len(own), len(classes)), never, own.dtype)
            outputs[name][:, seen] = own if own.ndim == 2 else np.column_stack([-own, own])
    return outputs


def joined(by_fold: list[Outputs]) -> Outputs:
    return {name: np.concatenate([own[name] for own in by_fold]) for name in by_fold[0]}


def needs_pooling(estimator: Any, scoring: Any, problem: Problem, folds: Folds) -> bool:
    """Whether a fold is too small for the score, which is then that of all folds' predictions.

    So it is if the fold lacks a class, or has too few numbers for a variance.
    """
    if isinstance(scoring, str) and _ROW_MEANS.fullmatch(scoring):
        return False
    if base.is_classifier(estimator):
        fold = np.repeat(np.arange(len(folds)), folds.sizes)
        pairs = np.unique(fold * problem.n_classes + problem.codes[folds.held_out])
        return scoring is not None and len(pairs) < len(folds) * problem.n_classes
    if not base.is_regressor(estimator) or problem.y is None:
        return False
    y = problem.y[folds.held_out]
    constant = np.minimum.reduceat(y, folds.starts) == np.maximum.reduceat(y, folds.starts)
    return bool(folds.sizes.min() < _MIN_NUMERIC_ROWS or constant.any())
