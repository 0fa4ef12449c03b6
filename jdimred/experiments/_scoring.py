"""The scores of candidates on each fold: from compiled outputs, or else from a plain loop."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import get_tags

from jdimred._runtime import placement, single
from jdimred._runtime.progress import tracked
from jdimred.estimators._support.problem import Folds, Problem, fit_clone
from jdimred.experiments._held_out import HeldOut, steps_of


class _Replay(ClassifierMixin, BaseEstimator):
    """Lets a scikit-learn scorer read log posteriors, passed in place of the rows."""

    def __init__(self, classes: np.ndarray):
        self.classes = self.classes_ = classes

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes_[outputs.argmax(axis=1)]

    def predict_proba(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs)

    def decision_function(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else outputs


class Scorer:
    """For P orders the scores (P, G, folds), and for the first each held-out prediction."""

    def __init__(self, candidates: list[Any], problem: Problem, folds: Folds, scoring: Any) -> None:
        self._candidates, self._problem, self._folds = candidates, problem, folds
        self._scoring, self._compiled = scoring, None
        steps = [found for found in map(steps_of, candidates) if found is not None]
        replayable = scoring is None or (isinstance(scoring, str) and problem.n_classes)
        compiles = len(steps) == len(candidates) and replayable and not issparse(problem.table)
        if compiles and not single.must_narrow(placement.result_dtype(problem.x)):
            self._compiled = HeldOut(steps, problem, folds)

    def __call__(self, orders: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        outputs = None if self._compiled is None else self._compiled(orders)
        if outputs is None or np.isnan(outputs).any():
            return self._by_loop(orders)
        problem, folds = self._problem, self._folds
        weights, codes = (
            problem.weights[orders[:, None, folds.held_out]],
            problem.codes[folds.held_out],
        )
        if problem.classes is None:
            values = predictions = outputs[..., 0]
        else:
            best = outputs.argmax(axis=-1)
            values, predictions = best == codes, problem.classes[best[:1]]
        if self._scoring in (None, "accuracy"):
            sums = (np.add.reduceat(part, folds.starts, -1) for part in (values * weights, weights))
            return np.divide(*sums), predictions
        assert problem.classes is not None
        scorer, replay = get_scorer(self._scoring), _Replay(problem.classes)
        scores = np.empty((*outputs.shape[:2], len(folds)))
        for order, candidate, fold in np.ndindex(scores.shape):
            span = folds.span(fold)
            keywords = {"sample_weight": weights[order, 0, span]} if problem.weighted else {}
            given = outputs[order, candidate, span], problem.classes[codes[span]]
            scores[order, candidate, fold] = scorer(replay, *given, **keywords)
        return scores, predictions

    def _rows(self, estimator: Any, rows: np.ndarray, train: np.ndarray) -> Any:
        table = self._problem.table
        if get_tags(estimator).input_tags.pairwise:
            return np.asarray(table)[np.ix_(rows, train)]
        return table.iloc[rows] if hasattr(table, "iloc") else table[rows]

    def _by_loop(self, orders: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        problem, folds = self._problem, self._folds
        scores = np.empty((len(orders), len(self._candidates), len(folds)))
        predictions: list[Any] = []
        for at in tracked(np.ndindex(scores.shape), scores.size, "Fits"):
            order, estimator = orders[at[0]], self._candidates[at[1]]
            parts = folds.train(at[2]), folds.test(at[2])
            x, x_test = (self._rows(estimator, order[part], order[parts[0]]) for part in parts)
            y, y_test = (None if problem.y is None else problem.y[part] for part in parts)
            weights, test_weights = (
                problem.weights[order[part]] if problem.weighted else None for part in parts
            )
            fitted = fit_clone(estimator, x, y, weights)
            verb = getattr(fitted, "predict", None) or getattr(fitted, "score_samples", None)
            if self._scoring is None and not hasattr(fitted, "predict") and verb is not None:
                scores[at] = np.average(verb(x_test), weights=test_weights)
            else:
                keywords = {} if test_weights is None else {"sample_weight": test_weights}
                scores[at] = check_scoring(fitted, self._scoring)(
                    fitted, x_test, y_test, **keywords
                )
            if at[0] == 0 and verb is not None:
                predictions.append(verb(x_test))
        if not predictions:
            return scores, None
        joined = np.concatenate(predictions)
        return scores, joined.reshape(1, len(self._candidates), -1, *joined.shape[1:])
