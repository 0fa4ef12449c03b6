"""Several methods on several datasets, ranked and tested as Demsar advises (JMLR 7, 2006)."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jdimred._runtime.progress import tracked
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._problem import Problem, split
from jdimred.estimators.batched.members import noting
from jdimred.experiments._cross_validate import identity
from jdimred.experiments._members import Design, Study
from jdimred.experiments._metrics import name_of
from jdimred.experiments._scoring import Scorer, Scores


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Its tables need pandas.

    Attributes
    ----------
    methods, datasets : list
        Their names.
    scores, score_stds, seconds : (datasets, methods)
        The mean and the standard deviation over the folds, and the time of all folds. The first
        time of each shape includes compiling.
    errors : dict
        For a (dataset, method) that failed, the reason. Its score is NaN.
    scoring : str
    """

    methods: list[Any]
    datasets: list[Any]
    scores: np.ndarray
    score_stds: np.ndarray
    seconds: np.ndarray
    errors: dict[tuple[Any, Any], str]
    scoring: str

    @property
    def _rounded(self) -> np.ndarray:
        # Equal counts of hits, summed in another order, may differ by rounding.
        return self.scores.astype(np.float32).astype(np.float64)

    @property
    def ranks(self) -> np.ndarray:
        """1 for the best method on a dataset. Ties share their mean, and a failure comes last."""
        from scipy.stats import rankdata

        return rankdata(-np.nan_to_num(self._rounded, nan=-np.inf), axis=1)

    @property
    def mean_ranks(self) -> dict[Any, float]:
        """Best first, over the datasets on which any method ran."""
        means = self.ranks[~np.isnan(self.scores).all(axis=1)].mean(axis=0)
        return {self.methods[at]: float(means[at]) for at in np.argsort(means, kind="stable")}

    @property
    def pairwise(self) -> Any:
        """A DataFrame of Wilcoxon's signed-rank test of each pair, with Holm's correction."""
        import pandas as pd
        from scipy.stats import wilcoxon

        rows = []
        for a, b in combinations(range(len(self.methods)), 2):
            gaps = self._rounded[:, a] - self._rounded[:, b]
            gaps = gaps[~np.isnan(gaps)]
            counts = len(gaps), np.sum(gaps > 0), np.sum(gaps < 0)
            mean = gaps.mean() if len(gaps) else np.nan
            chance = wilcoxon(gaps[gaps != 0]).pvalue if gaps.any() else 1.0
            rows.append((self.methods[a], self.methods[b], *counts, mean, chance))
        heads = ["first", "second", "datasets", "wins", "losses", "difference", "p_value"]
        found = pd.DataFrame(rows, columns=heads).sort_values("p_value", kind="stable")
        steps = found["p_value"] * np.arange(len(found), 0, -1)
        return found.assign(p_holm=steps.cummax().clip(upper=1)).sort_index()

    def to_frame(self) -> Any:
        """A DataFrame with one row for each dataset and method."""
        import pandas as pd

        cells = [(dataset, method) for dataset in self.datasets for method in self.methods]
        values = {"score": self.scores, "score_std": self.score_stds, "rank": self.ranks}
        found = pd.DataFrame(cells, columns=["dataset", "method"])
        found = found.assign(**{name: own.ravel() for name, own in values.items()})
        return found.assign(seconds=self.seconds.ravel(), error=[*map(self.errors.get, cells)])


def _named(items: Any) -> dict[Any, Any]:
    return dict(items) if isinstance(items, Mapping) else dict(enumerate(items))


def _parts(dataset: Any) -> tuple[Any, Any, Any]:
    """The table, the target and the groups."""
    dataset = dataset() if callable(dataset) else dataset
    if isinstance(dataset, Mapping) and "data" in dataset:
        return dataset["data"], dataset.get("target"), None
    if not isinstance(dataset, tuple) or len(dataset) not in (2, 3):
        raise TypeError(
            "A dataset is a tuple (x, y) or (x, y, groups), or a function that gives one."
        )
    return dataset[0], dataset[1], dataset[2] if len(dataset) == 3 else None


def compare(
    methods: Mapping[Any, Any],
    datasets: Any,
    cv: Any = 5,
    scoring: Any = None,
    *,
    random_state: Any = None,
) -> Comparison:
    """Cross-validate each method on the same folds of each dataset. A failure costs one cell.

    Parameters
    ----------
    methods : dict
        Estimators by name, of jdimred or scikit-learn.
    datasets : dict or list
        Each is ``(x, y)``, ``(x, y, groups)``, one of scikit-learn's bunches, or a function that
        loads one of those.
    cv, scoring, random_state
        As for `cross_validate`, with one scorer.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> methods = {"lda": jdimred.LDA(), "gda": jdimred.GDA()}
    >>> jdimred.compare(methods, {"iris": load_iris(), "wine": load_wine()}).mean_ranks
    {'lda': 1.0, 'gda': 2.0}
    """
    if not isinstance(methods, Mapping) or not methods or isinstance(scoring, list | tuple | dict):
        raise TypeError("compare needs a dict of estimators by name, and one scorer.")
    datasets, cv = _named(datasets), list(cv) if hasattr(cv, "__next__") else cv
    seed = int(inputs.key(random_state)[0]) if hasattr(random_state, "randint") else random_state
    values = np.full((3, len(datasets), len(methods)), np.nan)
    names, errors, cautions = [(one, other) for one in datasets for other in methods], {}, {}  # type: ignore[var-annotated]
    leader = next(filter(is_classifier, methods.values()), next(iter(methods.values())))
    for row, dataset in enumerate(tracked(datasets.values(), len(datasets), "Datasets")):
        cells = range(row * len(methods), (row + 1) * len(methods))
        try:
            with noting(cautions, *cells):
                parts = _parts(dataset)
                folds = split(Problem.of(leader, *parts, None), cv, seed)
        except Exception as error:
            errors |= dict.fromkeys(cells, str(error))
            continue
        for column, (cell, method) in enumerate(zip(cells, methods.values(), strict=True)):
            start = time.perf_counter()
            # Whatever another library's estimator raises, the other cells go on.
            try:
                with noting(cautions, cell):
                    problem = Problem.of(method, *parts, None)
                    study = Study([problem.given], [Design.of(method, problem, folds, [scoring])])
                    (found,) = Scorer([method], study, [scoring], runs_once=True)(identity(study))
            except Exception as error:
                found = error
            if isinstance(found, Scores):
                own = found.values.mean(), found.values.std(), time.perf_counter() - start
                values[:, row, column] = own
            else:
                errors[cell] = str(found) or type(found).__name__
    if len(errors) == len(names):
        raise ValueError(f"No method ran on any dataset. {errors.get(0, 'There are none.')}")
    for problems, what in ((errors, "failed"), (cautions, "need a look")):
        messages.report(
            {names[at]: problems[at] for at in sorted(problems)}, len(names), what, "cell"
        )

    reasons = {names[at]: reason for at, reason in errors.items()}
    return Comparison(list(methods), list(datasets), *values, reasons, name_of(scoring, leader))  # type: ignore[call-arg]
