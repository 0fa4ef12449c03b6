"""Cross-validation: of one setting or a grid, and from each dataset of a batch to every other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from jdimred._runtime.executor import on_device_of
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._problem import Folds, Problem, fit_clone, split
from jdimred.estimators._scoring import Outputs
from jdimred.estimators.batched.estimator import Batched
from jdimred.estimators.batched.index import Index
from jdimred.experiments._members import Datasets, Design, Study, run
from jdimred.experiments._metrics import as_list, by_name, name_of, named
from jdimred.experiments._scoring import Scorer, Scores


def _means(scores: Any) -> Any:
    if isinstance(scores, dict):
        return {name: _means(own) for name, own in scores.items()}
    return scores.mean(axis=-1) if scores.ndim > 1 else float(scores.mean())


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`. With several scorers, every score is a dict by their names.

    Attributes
    ----------
    scores : (folds,)
        With a grid, those of the best setting, which being chosen are a little optimistic.
    predictions : (n,) or None
        Each row's label, target or log likelihood, from the fold that held it out. Rows that none
        held out are masked. None if a row was held out twice.
    probabilities, decision_values : (n, K), or None
        Likewise, if the estimator has them. Decision values of two classes are (n,). Those of a
        compiled fit are the log odds, or for more classes the log probabilities.
    params, grid_scores : list of dict, (settings, folds)
    best_params, best_estimator
        With a grid, the setting of highest mean score, and the estimator refitted with it.
    pooled : bool
        Whether a fold was too small for the score. Each fold then has the score of all held-out
        predictions together.
    route : {"closed form", "moments", "refits", "loop"}
        The way that was taken. All but the last are compiled.
    scoring : str
        The name of the first scorer.
    """

    scores: Any
    params: list[dict[str, Any]]
    grid_scores: Any
    best_params: dict[str, Any] | None
    best_estimator: Any
    pooled: bool
    route: str
    scoring: str
    _rows: Callable[[], Outputs] = field(repr=False)

    @property
    def mean_score(self) -> Any:
        return _means(self.scores)

    @cached_property
    def _outputs(self) -> Outputs:
        return self._rows()

    @property
    def predictions(self) -> np.ndarray | None:
        return self._outputs.get("predict", self._outputs.get("score_samples"))

    @property
    def probabilities(self) -> np.ndarray | None:
        return self._outputs.get("predict_proba")

    @property
    def decision_values(self) -> np.ndarray | None:
        return self._outputs.get("decision_function", self._outputs.get("logs"))

    def to_frame(self) -> Any:
        """A DataFrame with one row for each setting and fold."""
        import pandas as pd

        scores = by_name(self.grid_scores)
        places = np.ndindex(next(iter(scores.values())).shape)
        found = pd.DataFrame([self.params[at] | {"fold": fold} for at, fold in places])
        return found.assign(**{name: own.ravel() for name, own in scores.items()})


def _by_row(
    outputs: Callable[[int], Outputs], candidate: int, folds: Folds, n_rows: int
) -> Outputs:
    times, found = np.bincount(folds.held_out, minlength=n_rows), {}
    for name, values in outputs(candidate).items() if times.max() == 1 else ():
        if values is not None:
            placed = np.ma.masked_all((n_rows, *values.shape[1:]), values.dtype)
            placed[folds.held_out] = values
            found[name] = placed.data if times.all() else placed
    return found


def designer(cv: Any, scorings: list[Any], random_state: Any) -> Callable[..., Design]:
    """What makes the design of a table. Every dataset of a batch is cut alike."""
    cv = list(cv) if hasattr(cv, "__next__") else cv
    if isinstance(random_state, np.random.RandomState):
        random_state = int(inputs.key(random_state)[0])

    def design(estimator: Any, x: Any, y: Any, groups: Any, sample_weight: Any) -> Design:
        problem = Problem.of(estimator, x, y, groups, sample_weight)
        return Design.of(estimator, problem, split(problem, cv, random_state), scorings)

    return design


def identity(study: Study) -> np.ndarray:
    """The one order of plain cross-validation."""
    return np.arange(len(study.designs[0].problem), dtype=np.int32)[None]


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
        jdimred's estimators run compiled, alone or after its scaler, filters and linear methods or
        scikit-learn's ``StandardScaler``. Any other is refitted in a loop. With `Batched`, ``x`` is
        a batch and the result is a `PerDataset`.
    cv : int, "loo", splitter or iterable of (train, test)
        A number of folds, stratified for a classifier. "loo" leaves out each row, or each group.
    grid : dict or list of dict, optional
        Settings to try, as for ``GridSearchCV``.
    scoring : str, callable, list or dict, optional
        scikit-learn's scorers. By default accuracy, R² or the mean log likelihood. The first of
        several chooses the best setting.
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
    scorings, names = as_list(scoring)

    def result(candidates: list[Any], study: Study, member: int, found: Scores) -> CrossValidation:
        scores, best, refitted = found.values[0], 0, None
        if grid is not None:
            if np.isnan(means := scores[:, 0].mean(axis=1)).all():
                raise ValueError("No setting has a score on every fold, so none is best.")
            best, problem = int(np.nanargmax(means)), study.problem(member)
            weights = problem.weights if problem.weighted else None
            refitted = fit_clone(
                candidates[best], problem.given, problem.target(slice(None)), weights
            )
        problem, folds, _ = study.design(member)
        rows = partial(_by_row, found.outputs, best, folds, len(problem))
        by_setting = named(names, scores.swapaxes(0, 1))
        chosen = None if grid is None else params[best]
        about = (
            chosen,
            refitted,
            found.pooled,
            found.route,
            name_of(scorings[0], candidates[0]),
            rows,
        )
        return CrossValidation(named(names, scores[best]), params, by_setting, *about)

    def experiment(estimator: Any, study: Study) -> list[Any]:
        candidates = [clone(estimator).set_params(**own) if own else estimator for own in params]
        found = Scorer(candidates, study, scorings, runs_once=True)(identity(study), True)
        for member, own in enumerate(found):
            try:
                found[member] = (
                    result(candidates, study, member, own) if isinstance(own, Scores) else own
                )
            except ValueError as error:
                found[member] = error
        return found

    by_row = {"y": y, "groups": groups, "sample_weight": sample_weight}
    return run(experiment, designer(cv, scorings, random_state), estimator, x, True, **by_row)


@dataclass(frozen=True)
class CrossDecoding:
    """The result of `cross_decode`. With several scorers, every score is a dict by their names.

    Attributes
    ----------
    scores : (..., m, m, folds)
        ``scores[i, j]`` are those on dataset j of the models trained on dataset i.
    mean_score : (..., m, m)
    route : str
        As in `CrossValidation`.
    errors : dict
        Why a dataset could not be used. Its row and its column are NaN.
    """

    scores: Any
    route: str
    errors: dict[Any, str]

    @property
    def mean_score(self) -> Any:
        return _means(self.scores)

    def to_frame(self) -> Any:
        """A DataFrame with one row for each pair of datasets and fold."""
        import pandas as pd

        scores = by_name(self.scores)
        shape = next(iter(scores.values())).shape
        heads = [*(f"dataset_{axis}" for axis in range(len(shape) - 3)), "train", "test", "fold"]
        places = dict(zip(heads, np.indices(shape).reshape(len(shape), -1), strict=True))
        return pd.DataFrame(places | {name: own.ravel() for name, own in scores.items()})


def _decoded(estimator: Any, study: Study, scorings: list[Any]) -> tuple[Any, dict[int, str], str]:
    """The scores (S, m, m, F), the members that failed, and the route."""
    errors: dict[int, str] = {}
    if not study.is_finite():
        # A member that cannot be tested on would cost every other its row.
        alone = Scorer([estimator], study, scorings)(identity(study))
        errors = {at: str(own) for at, own in enumerate(alone) if not isinstance(own, Scores)}
    usable, route = np.setdiff1d(range(len(study)), list(errors)), ""
    scores = np.full((len(scorings), len(study), len(study), len(study.designs[0].folds)), np.nan)
    scorer = usable.size and Scorer([estimator], study.of(usable), scorings, across=True)
    for member, own in zip(usable.tolist(), scorer(identity(study)) if scorer else (), strict=True):
        if isinstance(own, Scores):
            scores[:, member, usable], route = own.values[0].swapaxes(0, 1), own.route
        else:
            errors[member] = str(own)
    scores[:, :, list(errors)] = np.nan
    return scores, errors, route


def cross_decode(
    estimator: Any,
    xs: Any,
    y: Any,
    cv: Any = 5,
    scoring: Any = None,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    random_state: Any = None,
) -> CrossDecoding:
    """Train on each dataset and test on every dataset, as in temporal generalisation.

    The datasets along the last batch axis have the same rows, such as trials, and share their
    folds. So no row is tested by a model that was trained on it, in any dataset. The rest is as for
    `cross_validate`.

    Parameters
    ----------
    xs : (..., m, n, d)
    y : (n,), or one for each place of the earlier axes

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.cross_decode(jdimred.LDA(), [X, X[:, ::-1]], y).mean_score.round(2)
    array([[0.98, 0.33],
           [0.33, 0.98]])
    """
    estimator = estimator.estimator if isinstance(estimator, Batched) else estimator
    (scorings, names), routes, parts = as_list(scoring), set(), {}
    datasets = Datasets(xs, y=y, groups=groups, sample_weight=sample_weight)
    design = partial(designer(cv, scorings, random_state), estimator)
    size = datasets.index.shape[-1]
    for members, study in datasets.studies(design, mixes_designs=False, runs_of=size):
        if len(members) < size:
            raise ValueError(
                next(iter(datasets.errors.values()), "")
                or "The datasets of the last axis must be arrays of one shape, and share their y."
            )
        with on_device_of(study.designs[0].problem.given):
            parts[members[0] // size], errors, route = _decoded(estimator, study, scorings)
        datasets.errors |= {members[at]: reason for at, reason in errors.items()}
        routes.add(route)
    errors = datasets.gathered().errors
    if len({own.shape for own in parts.values()}) > 1:
        raise ValueError("Every dataset must have the same number of folds.")
    absent, outer = np.nan * next(iter(parts.values())), Index(datasets.index.shape[:-1])
    scores = np.stack([parts.get(at, absent) for at in range(len(outer))], axis=1)
    scores = scores.reshape(len(scores), *outer.shape, *absent.shape[1:])
    return CrossDecoding(named(names, scores), "loop" if "loop" in routes else max(routes), errors)
