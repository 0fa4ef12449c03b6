"""The permutation test of a cross-validated score."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jdimred._runtime.progress import blocks
from jdimred.estimators._support import inputs
from jdimred.estimators._support.problem import Problem, split
from jdimred.experiments._members import for_each
from jdimred.experiments._scoring import Scorer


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
        for size in blocks(count + 1, problem.table.size, "Permutations"):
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
