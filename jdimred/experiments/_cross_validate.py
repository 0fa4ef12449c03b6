"""Cross-validation, with or without a grid of settings, and the permutation test of its score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from jdimred._runtime.progress import blocks
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._problem import Folds, Problem, fit_clone, split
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
        found = [own | {"fold": i, "score": at} for own, row in rows for i, at in enumerate(row)]
        return pd.DataFrame(found)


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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.cross_validate(jdimred.LDA(), X, y).scores.round(2)
    array([1.  , 1.  , 0.97, 0.93, 1.  ])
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
        scorer = Scorer(candidates, problem, folds, scoring, runs_once=True)
        scores, predictions = scorer(identity)
        means = scores[0].mean(axis=1)
        if grid is not None and np.isnan(means).all():
            raise ValueError("No setting has a score on every fold, so none is best.")
        best = int(np.nanargmax(means)) if grid is not None else 0
        refitted = None
        if grid is not None:
            weights = problem.weights if problem.weighted else None
            refitted = fit_clone(candidates[best], x, problem.target(slice(None)), weights)
        if predictions is not None:
            predictions = _by_row(predictions[0, best], folds, len(problem))
        chosen = (None if grid is None else params[best], refitted, scorer.pooled)
        return CrossValidation(scores[0, best], predictions, params, scores[0], *chosen)

    return for_each(one, estimator, x, y=y, groups=groups, sample_weight=sample_weight)


@dataclass(frozen=True)
class PermutationTest:
    """The mean cross-validated ``score``, the same under each permutation, and the p-value."""

    score: float
    null_scores: np.ndarray
    p_value: float

    def to_frame(self) -> Any:
        """A DataFrame with one row for each permutation."""
        import pandas as pd

        null = {"permutation": range(len(self.null_scores)), "null_score": self.null_scores}
        return pd.DataFrame(null | {"score": self.score, "p_value": self.p_value})


def _strata(problem: Problem) -> np.ndarray:
    """Numbers that are equal for the rows that may change places. An absent row stays put."""
    groups = np.zeros(len(problem), int) if problem.groups is None else problem.groups
    strata = np.where(problem.weights > 0, groups, groups.max() + 1 + np.arange(len(problem)))
    pairs = np.unique(strata * (problem.n_classes + 1) + problem.codes)
    if problem.n_classes > 1 and len(pairs) == len(np.unique(strata)):
        raise ValueError(
            "Every group has a single class, so permuting within groups changes nothing. "
            "Reduce each group to one row, and test those."
        )
    return strata


def permutation_test(
    estimator: Any,
    x: Any,
    y: Any,
    n_permutations: int = 1000,
    *,
    cv: Any = 5,
    scoring: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    random_state: Any = None,
) -> Any:
    """Test whether the cross-validated score is better than with labels unrelated to the rows.

    ``p = (1 + hits) / (1 + n_permutations)``, where a hit scores at least as well as the true
    labels. Rows are shuffled, with their weights, against fixed labels and folds, so every
    permutation is stratified as the true labelling is. With ``groups`` a row stays in its
    group. ``random_state`` draws only the permutations, which all datasets of a batch share;
    None is a fixed draw. The rest is as for `cross_validate`.

    Returns
    -------
    PermutationTest

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.permutation_test(jdimred.LDA(), X, y, 99).p_value
    0.01
    """
    count = inputs.count("n_permutations", n_permutations) or 0
    cv, seed = list(cv) if hasattr(cv, "__next__") else cv, inputs.key(random_state)

    def one(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> PermutationTest:
        problem = Problem.of(estimator, x, y, groups, sample_weight)
        if problem.y is None or not hasattr(estimator, "predict"):
            raise ValueError("A permutation test needs y and an estimator that predicts it.")
        strata, rng = _strata(problem), np.random.default_rng(seed)
        means: list[np.ndarray] = []
        scorer = Scorer([estimator], problem, split(problem, cv, None), scoring)
        places = np.argsort(strata, kind="stable")
        for size in blocks(count + 1, problem.given.size, "Permutations"):
            orders = np.empty((size, len(problem)), np.int32)
            orders[:, places] = np.argsort(strata + rng.random(orders.shape), axis=1)
            if not means:
                orders[0] = np.arange(len(problem))
            means.append(scorer(orders)[0][:, 0].mean(axis=1))
        scores = np.concatenate(means)
        if np.isnan(scores).any():
            raise ValueError("The score is not defined on every fold. Use fewer folds.")
        # Equal counts of hits, summed in another order, may differ by rounding.
        hits = np.count_nonzero(scores[1:] >= scores[0] - 1e-12 * abs(scores[0]))
        return PermutationTest(float(scores[0]), scores[1:], (1 + int(hits)) / (1 + count))

    return for_each(one, estimator, x, y=y, groups=groups, sample_weight=sample_weight)
