"""Cross-validation of any scikit-learn estimator, by a real fit for each fold."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import get_tags

from jdimred._runtime.progress import tracked
from jdimred.estimators import _inputs as inputs, _messages as messages, _scoring as scorers
from jdimred.estimators._problem import Folds, Problem, fit_clone
from jdimred.experiments._members import Study


def _part(estimator: Any, problem: Problem, order: np.ndarray, places: Any, train: Any) -> tuple:
    """The rows that stand in these places, their targets, and their weights if any."""
    places, table = places[order[places] >= 0], problem.table
    rows = order[places]
    if get_tags(estimator).input_tags.pairwise:
        x = np.asarray(table)[np.ix_(rows, order[train][order[train] >= 0])]
    else:
        x = table.iloc[rows] if hasattr(table, "iloc") else table[rows]
    return x, problem.target(places), problem.weights[rows] if problem.weighted else None


def _score(fitted: Any, scoring: Any, outputs: Any, classes: Any, x: Any, y: Any, w: Any) -> float:
    if scoring is None and not hasattr(fitted, "predict") and hasattr(fitted, "score_samples"):
        # A row with no cells has no likelihood.
        values = outputs["score_samples"] if outputs else fitted.score_samples(x)
        weights = ~np.isnan(values) * (1.0 if w is None else w)
        return (
            np.average(np.nan_to_num(values, neginf=-np.inf), weights=weights)
            if weights.any()
            else np.nan
        )
    if outputs and isinstance(scoring, str):
        return scorers.score(scoring, outputs, x, y, w, classes)
    return check_scoring(fitted, scoring)(fitted, x, y, **{} if w is None else {"sample_weight": w})


def _of_order(
    estimator: Any, problems: list[Problem], folds: Folds, order: Any, asked: Any, keeps: bool
) -> tuple[np.ndarray, scorers.Outputs]:
    """The scores (tested, S, F) on all problems but the first, which is trained on."""
    scores, classes = np.empty((len(problems) - 1, len(asked), len(folds))), problems[0].classes
    records, recorded = keeps or any(pools for _, pools in asked), [[] for _ in scores]  # type: ignore[var-annotated]
    for fold in tracked(range(len(folds)), len(folds), "Folds"):
        train = folds.train(fold)
        fitted = fit_clone(estimator, *_part(estimator, problems[0], order, train, train))
        for at, problem in enumerate(problems[1:]):
            part = _part(estimator, problem, order, folds.test(fold), train)
            recorded[at].append(own := scorers.record(fitted, part[0], classes) if records else {})
            for scorer, (scoring, pools) in enumerate(asked):
                if not pools:
                    scores[at, scorer, fold] = _score(fitted, scoring, own, classes, *part)
    outputs = [scorers.joined(own) for own in recorded]
    for at, scorer in np.ndindex(scores.shape[:2]):
        if asked[scorer][1]:
            x, y, w = _part(estimator, problems[at + 1], order, folds.held_out, train)
            try:
                scores[at, scorer] = scorers.score(asked[scorer][0], outputs[at], x, y, w, classes)
            except AttributeError:
                # A function of the user's that reads the model itself can only be run fold by fold.
                asked[scorer] = asked[scorer][0], False
                return _of_order(estimator, problems, folds, order, asked, keeps)
    return scores, outputs[0]


def scores(
    candidates: list[Any],
    study: Study,
    member: int,
    tested: Sequence[int],
    scorings: list[Any],
    orders: np.ndarray,
    keeps_outputs: bool,
) -> tuple[np.ndarray, list[scorers.Outputs], bool]:
    """The scores (P, G x tested, S, F), the first order's outputs, and whether any is pooled."""
    problem, (_, folds, pooled) = study.problem(member), study.design(member)
    problems = [problem, *(problem if at == member else study.problem(at) for at in tested)]
    asked, found = list(zip(scorings, pooled, strict=True)), []
    fits = [(at, own) for at in range(len(orders)) for own in candidates]
    try:
        for at, own in tracked(fits, len(fits), "Fits"):
            found.append(
                _of_order(own, problems, folds, orders[at], asked, keeps_outputs and not at)
            )
    except messages.NonFiniteError as error:
        # The row is named as the user counts it.
        with suppress(TypeError, ValueError):
            x, names = inputs.table(problem.table, True), inputs.column_names(problem.table)
            error = messages.non_finite(x, problem.weights, names, error.advice) or error
        raise error from None
    values = np.reshape([own[0] for own in found], (len(orders), -1, len(scorings), len(folds)))
    return values, [own[1] for own in found[: len(candidates)]], any(pools for _, pools in asked)
