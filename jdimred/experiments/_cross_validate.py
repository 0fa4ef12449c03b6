"""Cross-validation, with or without a grid of settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from jdimred.estimators._support import inputs
from jdimred.estimators._support.problem import Folds, Problem, fit_clone, split
from jdimred.experiments._members import for_each
from jdimred.experiments._scoring import Scorer


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    scores : (folds,)
        With a grid, those of the best setting, which being chosen are a little optimistic.
    predictions : (n,) or None
        Each row's label, or log likelihood, from the fold that held it out. Rows that none held
        out are masked. None if a row was held out twice.
    params, grid_scores : list of dict, (settings, folds)
    best_params, best_estimator
        With a grid, the setting of highest mean score, and the estimator refitted with it.
    pooled : bool
        Whether a fold was too small for the score. Each fold then has the score of all held-out
        predictions together.
    """

    scores: np.ndarray
    predictions: np.ndarray | None
    params: list[dict[str, Any]]
    grid_scores: np.ndarray
    best_params: dict[str, Any] | None
    best_estimator: Any
    pooled: bool = False

    @property
    def mean_score(self) -> float:
        return float(self.scores.mean())

    def to_frame(self) -> Any:
        """A DataFrame with one row for each setting and fold."""
        import pandas as pd

        rows = zip(self.params, self.grid_scores, strict=True)
        return pd.DataFrame(
            [own | {"fold": i, "score": score} for own, row in rows for i, score in enumerate(row)]
        )


def _by_row(values: np.ndarray, folds: Folds, n_rows: int) -> np.ndarray | None:
    times = np.bincount(folds.held_out, minlength=n_rows)
    if times.max() > 1:
        return None
    placed = np.ma.masked_all((n_rows, *values.shape[1:]), values.dtype)
    placed[folds.held_out] = values
    return placed.data if times.all() else placed


def cross_validate(
    estimator: Any,
    x: Any,
    y: Any = None,
    cv: Any = 5,
    grid: Any = None,
    scoring: Any = None,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    random_state: Any = None,
) -> Any:
    """Score an estimator on rows that it was not fitted to.

    Parameters
    ----------
    estimator
        LDA, GDA, PCA or FactorAnalysis, alone or after jdimred's scaler and PCA in a pipeline,
        run compiled. Any other scikit-learn estimator is refitted in a loop. With `Batched`,
        ``x`` is a batch and the result is a `PerDataset`.
    cv : int, "loo", splitter or iterable of (train, test)
        A number of folds, stratified for a classifier. "loo" leaves out each row, or each group.
    grid : dict or list of dict, optional
        Settings to try, as for ``GridSearchCV``.
    scoring : str or callable, optional
        A scikit-learn scorer. By default accuracy, or else the mean log likelihood.
    groups : (n,), optional
        Rows of one group stay in one fold.
    sample_weight : (n,), optional
        Counts in fitting and in scoring. A row is held out with all its weight.
    random_state : int, optional
        Shuffles the rows before a number of folds is cut. By default they are not shuffled.

    Returns
    -------
    CrossValidation
    """
    params = [{}] if grid is None else list(ParameterGrid(grid))
    cv = list(cv) if hasattr(cv, "__next__") else cv
    if isinstance(random_state, np.random.RandomState):
        # Every dataset of a batch is cut alike.
        random_state = int(inputs.key(random_state)[0])

    def one(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> CrossValidation:
        problem = Problem.of(estimator, x, y, groups, sample_weight)
        folds = split(problem, cv, random_state)
        candidates = [clone(estimator).set_params(**own) for own in params]
        identity = np.arange(len(problem), dtype=np.int32)[None]
        scorer = Scorer(candidates, problem, folds, scoring)
        scores, predictions = scorer(identity)
        means = scores[0].mean(axis=1)
        if grid is not None and np.isnan(means).all():
            raise ValueError("No setting has a score on every fold, so none is best.")
        best = int(np.nanargmax(means)) if grid is not None else 0
        refitted = None
        if grid is not None:
            weights = problem.weights if problem.weighted else None
            refitted = fit_clone(candidates[best], x, problem.target(slice(None)), weights)
        return CrossValidation(
            scores[0, best],
            None if predictions is None else _by_row(predictions[0, best], folds, len(problem)),
            params,
            scores[0],
            None if grid is None else params[best],
            refitted,
            scorer.pooled,
        )

    return for_each(one, estimator, x, y=y, groups=groups, sample_weight=sample_weight)
