"""The permutation test of a cross-validated score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jdimred._runtime.progress import blocks
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._problem import Folds, Problem
from jdimred.experiments._corrections import p_value
from jdimred.experiments._cross_validate import designer
from jdimred.experiments._members import Design, Study, run
from jdimred.experiments._metrics import as_list, by_name, named
from jdimred.experiments._scoring import Scorer, Scores

# Smaller folds have too few arrangements of their own.
_MIN_FOLD_ROWS = 20

# Orders, from uniform draws (P, places).
Shuffle = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PermutationTest:
    """The mean cross-validated ``score``, the same under each permutation, and the p-value.

    With several scorers each is a dict by their names. ``route`` is as in `CrossValidation`.
    """

    score: Any
    null_scores: Any
    p_value: Any
    route: str

    def to_frame(self) -> Any:
        """A DataFrame with one row for each permutation and scorer."""
        import pandas as pd

        nulls, scores, chances = map(by_name, (self.null_scores, self.score, self.p_value))
        frames = []
        for name, null in nulls.items():
            own = {"scorer": name} if isinstance(self.score, dict) else {}
            own |= {"permutation": range(len(null)), "null_score": null}  # type: ignore[dict-item]
            frames.append(pd.DataFrame(own | {"score": scores[name], "p_value": chances[name]}))
        return pd.concat(frames, ignore_index=True)


def _within(strata: np.ndarray, draws: np.ndarray) -> np.ndarray:
    orders = np.empty(draws.shape, np.int32)
    orders[:, np.argsort(strata, kind="stable")] = np.argsort(strata + draws, axis=1, kind="stable")
    return orders


def _is_constant_within(strata: np.ndarray, problem: Problem) -> bool:
    present = problem.weights > 0
    pairs = np.column_stack([strata, problem.numbers])[present]
    return len(np.unique(pairs, axis=0)) == len(np.unique(strata[present]))


def _of_rows(problem: Problem, folds: Folds) -> tuple[Shuffle, bool]:
    """Rows change places within their group and, where that leaves enough ways, their fold."""
    rows = np.arange(len(problem))
    strata = 0 * rows if problem.groups is None else problem.groups.astype(np.int64)
    stays = folds.trains is None and folds.sizes.min() >= _MIN_FOLD_ROWS
    if stays:
        finer = strata * len(folds)
        finer[folds.held_out] += np.repeat(range(len(folds)), folds.sizes)
        # Each row must have partners of other targets, as it has without the folds.
        cells = np.unique(np.column_stack([finer, problem.codes])[folds.held_out], axis=0)
        whole = np.unique(np.column_stack([strata, problem.codes])[folds.held_out], axis=0)
        n_cells, n_strata = len(np.unique(cells[:, 0])), len(np.unique(whole[:, 0]))
        is_mixed = len(cells) * n_strata == len(whole) * n_cells
        stays = n_cells == n_strata or (
            is_mixed and len(folds.held_out) >= _MIN_FOLD_ROWS * n_cells
        )
        strata = finer if stays else strata
    # An absent row stays put.
    return partial(_within, np.where(problem.weights > 0, strata, strata.max() + 1 + rows)), stays


def _of_groups(design: Design) -> tuple[Shuffle, Design]:
    """Whole groups change places. Each is given as many places as the largest has rows."""
    problem, folds, pooled = design
    present = np.flatnonzero(problem.weights)
    groups = inputs.encode(problem.groups[present], None)[1]  # type: ignore[index]
    sizes = np.bincount(groups)
    slots = np.full((len(sizes), sizes.max()), -1, np.int32)
    slots[np.arange(sizes.max()) < sizes[:, None]] = present[np.argsort(groups, kind="stable")]

    def places(rows: np.ndarray) -> np.ndarray:
        own = np.unique(groups[np.searchsorted(present, rows)])
        if sizes[own].sum() != len(rows):
            raise ValueError(
                "Every group has a single target, so whole groups are permuted, and cv must keep "
                "each group in one fold. Pass a number of folds, or a splitter by groups."
            )
        return np.arange(slots.size).reshape(slots.shape)[own].ravel()

    tests = [places(folds.test(fold)) for fold in range(len(folds))]
    first = slots[:, 0].repeat(sizes.max())
    trains = None if folds.trains is None else [*map(places, folds.trains)]
    categories = None if problem.categories is None else problem.categories[first]
    y = None if problem.y is None else problem.y[first]
    by_place = replace(problem, y=y, codes=problem.codes[first], categories=categories)

    def shuffle(draws: np.ndarray) -> np.ndarray:
        order = np.argsort(draws[:, : len(slots)], axis=1, kind="stable")
        return slots[order].reshape(len(draws), -1)

    return shuffle, Design(by_place, Folds.of(tests, trains), pooled)


def _over_folds(found: Any) -> Any:
    is_scored = isinstance(found, Scores)
    return found._replace(values=found.values.mean(axis=-1)) if is_scored else found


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
    permutation is stratified as the true labelling is. With ``groups`` a row stays in its group,
    unless each group has one label; then whole groups are shuffled. ``random_state`` draws only the
    permutations, which all datasets of a batch share; None is a fixed draw. The rest is as for
    `cross_validate`.

    Returns
    -------
    PermutationTest
        For a batch, a `PerDataset`, whose ``corrected(method)`` allows for the number of tests.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.permutation_test(jdimred.LDA(), X, y, 99).p_value
    0.01
    """
    count, seed = inputs.count("n_permutations", n_permutations) or 0, inputs.key(random_state)
    scorings, names = as_list(scoring)

    def result(parts: tuple[Any, ...]) -> Any:
        if failed := [own for own in parts if not isinstance(own, Scores)]:
            return failed[0]
        scores = np.concatenate([own.values[:, 0] for own in parts]).T
        if np.isnan(scores).any():
            return ValueError("The score is not defined on every fold. Use fewer folds.")
        score, null = named(names, scores[:, 0]), named(names, scores[:, 1:])
        chance = named(names, np.array([*map(p_value, scores)]))
        return PermutationTest(score, null, chance, parts[0].route)

    def experiment(estimator: Any, study: Study) -> list[Any]:
        problem, folds, _ = study.designs[0]
        if problem.y is None or not hasattr(estimator, "predict"):
            raise ValueError("A permutation test needs y and an estimator that predicts it.")
        if problem.groups is not None and _is_constant_within(problem.groups, problem):
            (shuffle, design), relabels = _of_groups(study.designs[0]), False
            study = replace(study, designs=[design])
        else:
            shuffle, relabels = _of_rows(problem, folds)
        scorer, rng = Scorer([estimator], study, scorings), np.random.default_rng(seed)
        parts: list[list[Any]] = []
        for size in blocks(count + 1, problem.given.size, "Permutations"):
            draws = rng.random((size, len(problem)))
            draws[0] *= bool(parts)
            found = scorer(shuffle(draws), relabels=relabels)
            parts.append([*map(_over_folds, found)])
        return [*map(result, zip(*parts, strict=True))]

    by_row = {"y": y, "groups": groups, "sample_weight": sample_weight}
    return run(experiment, designer(cv, scorings, None), estimator, x, False, **by_row)
