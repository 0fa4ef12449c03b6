"""The scores of candidates on each fold: from compiled outputs, or else from a plain loop."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags

from jdimred._runtime import executor
from jdimred._runtime.progress import tracked
from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs, _messages as messages, _scoring as scorers
from jdimred.estimators._problem import Folds, Problem, fit_clone
from jdimred.experiments._held_out import HeldOut, steps_of

Scores = tuple[np.ndarray, np.ndarray | None]
# Compiled programs return a probability for each row, class and candidate.
_MAX_OUTPUTS = 1 << 27


def _of_log_posteriors(logs: np.ndarray, classes: np.ndarray) -> scorers.Outputs:
    # The discriminants of more than two classes also have a term that a row's classes share.
    odds = logs[:, 1] - logs[:, 0] if len(classes) == 2 else None
    labels = classes[logs.argmax(axis=1)]
    return {"predict": labels, "predict_proba": np.exp(logs), "decision_function": odds}


def _mean_likelihoods(values: np.ndarray, weights: Any, starts: Any) -> np.ndarray:
    """The weighted mean of each fold, without the rows that have no cells."""
    weights = weights * ~np.isnan(values)
    terms = np.where(weights > 0, values, 0) * weights
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(terms, starts, -1) / np.add.reduceat(weights, starts, -1)


class Scorer:
    """For P orders the scores (P, G, folds), and for the first each held-out prediction.

    If ``pooled``, every fold has the score of all folds' predictions together.
    """

    def __init__(
        self,
        candidates: list[Any],
        problem: Problem,
        folds: Folds,
        scoring: Any,
        runs_once: bool = False,
    ) -> None:
        self._candidates, self._problem, self._folds = candidates, problem, folds
        self._scoring, self._compiled = scoring, None
        self.pooled = scorers.needs_pooling(candidates[0], scoring, problem, folds)
        steps = [found for found in map(steps_of, candidates) if found is not None]
        replayable = scoring is None or (isinstance(scoring, str) and problem.n_classes)
        compiles = len(steps) == len(candidates) and replayable and not issparse(problem.given)
        compiles = compiles and len(folds.held_out) * problem.n_classes * len(steps) <= _MAX_OUTPUTS
        if compiles and not executor.must_narrow(placement.result_dtype(problem.x)):
            self._compiled = HeldOut(steps, problem, folds, runs_once)

    def __call__(self, orders: np.ndarray) -> Scores:
        outputs = None if self._compiled is None else self._compiled(orders)
        if outputs is not None and not np.isnan(outputs).any():
            try:
                return self._of_outputs(orders, outputs)
            except scorers.NotRecordedError:
                self._compiled = None
        try:
            return self._by_loop(orders)
        except messages.NonFiniteError as error:
            raise self._in_whole_table(error) from None

    def _in_whole_table(self, error: messages.NonFiniteError) -> ValueError:
        """The error of a fold, with the row as the user counts it."""
        problem = self._problem
        with suppress(TypeError, ValueError):
            x, names = inputs.table(problem.table, True), inputs.column_names(problem.table)
            return messages.non_finite(x, problem.weights, names, error.advice) or error
        return error

    def _of_outputs(self, orders: np.ndarray, outputs: np.ndarray) -> Scores:
        problem, folds, classes = self._problem, self._folds, self._problem.classes
        weights = problem.weights[orders[:, None, folds.held_out]]
        if classes is None:
            return _mean_likelihoods(outputs[..., 0], weights, folds.starts), outputs[..., 0]
        best, codes = outputs.argmax(axis=-1), problem.codes[folds.held_out]
        if self._scoring in (None, "accuracy"):
            parts = ((best == codes) * weights, weights)
            sums = (np.add.reduceat(part, folds.starts, -1) for part in parts)
            return np.divide(*sums), classes[best[:1]]

        spans = [slice(None)] if self.pooled else [*map(folds.span, range(len(folds)))]
        scores = np.empty((*outputs.shape[:2], len(spans)))
        for order, candidate, fold in np.ndindex(scores.shape):
            logs, span = outputs[order, candidate, spans[fold]], spans[fold]
            own = weights[order, 0, span] if problem.weighted else None
            given = _of_log_posteriors(logs, classes), logs, classes[codes[span]], own
            scores[order, candidate, fold] = scorers.score(self._scoring, *given, classes)
        return scores.repeat(len(folds) // len(spans), axis=2), classes[best[:1]]

    def _part(self, estimator: Any, order: np.ndarray, places: np.ndarray, train: Any) -> tuple:
        """The rows that stand in these places, their targets, and their weights if any."""
        problem, table, rows = self._problem, self._problem.table, order[places]
        if get_tags(estimator).input_tags.pairwise:
            x = np.asarray(table)[np.ix_(rows, order[train])]
        else:
            x = table.iloc[rows] if hasattr(table, "iloc") else table[rows]
        return x, problem.target(places), problem.weights[rows] if problem.weighted else None

    def _of_candidate(self, estimator: Any, order: np.ndarray, predicts: bool) -> tuple[Any, list]:
        """The score of each fold and, if asked for, its predictions."""
        folds, classes = self._folds, self._problem.classes
        scores, predictions, recorded = [], [], []
        for fold in tracked(range(len(folds)), len(folds), "Folds"):
            train = folds.train(fold)
            fitted = fit_clone(estimator, *self._part(estimator, order, train, train))
            x, y, weights = self._part(estimator, order, folds.test(fold), train)
            verb = getattr(fitted, "predict", None) or getattr(fitted, "score_samples", None)
            if self.pooled:
                recorded.append(scorers.record(fitted, x, classes))
            elif self._scoring is None and not hasattr(fitted, "predict") and verb is not None:
                own = 1.0 if weights is None else weights
                scores.append(_mean_likelihoods(verb(x), own, [0])[0])
            else:
                keywords = {} if weights is None else {"sample_weight": weights}
                scores.append(check_scoring(fitted, self._scoring)(fitted, x, y, **keywords))
            if predicts and verb is not None:
                predictions.append(verb(x))
        if not self.pooled:
            return scores, predictions
        x, y, weights = self._part(estimator, order, folds.held_out, train)
        try:
            pooled = scorers.score(self._scoring, scorers.joined(recorded), x, y, weights, classes)
        except AttributeError:
            # A function of the user's that reads the model itself can only be run fold by fold.
            self.pooled = False
            return self._of_candidate(estimator, order, predicts)
        return pooled, predictions

    def _by_loop(self, orders: np.ndarray) -> Scores:
        scores = np.empty((len(orders), len(self._candidates), len(self._folds)))
        predictions: list[Any] = []
        for order, at in tracked(np.ndindex(scores.shape[:2]), scores[..., 0].size, "Fits"):
            candidate = self._candidates[at]
            scores[order, at], own = self._of_candidate(candidate, orders[order], order == 0)
            predictions += own
        if not predictions:
            return scores, None
        joined = np.concatenate(predictions)
        return scores, joined.reshape(1, len(self._candidates), -1, *joined.shape[1:])
