"""What a wrapper searches on: the data, the model and the score, and their rows on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
import numpy as np
import sklearn
from sklearn import discriminant_analysis, linear_model
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier, is_regressor
from sklearn.metrics import check_scoring, log_loss
from sklearn.utils import get_tags

from jdimred._numerics.models import FATAL, Status
from jdimred._numerics.table import ArrayTable, Table
from jdimred._numerics.tuning import current
from jdimred._runtime import executor, programs
from jdimred._runtime.batches import take
from jdimred._runtime.driver import in_stages
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Need, Settings, require_memory
from jdimred._tables import placement, threads
from jdimred._tables.host import HostTable
from jdimred._tables.placement import FLOAT32, FLOAT64, is_large, lengthened
from jdimred.core._solvers.within_class import ROWS_PER_COLUMN, is_real_direction
from jdimred.core.moments import Moments
from jdimred.core.selection import _linear, _support
from jdimred.core.selection._linear import Linear, r_squared
from jdimred.estimators import _messages as messages, _scoring as scorers
from jdimred.estimators._base import Schema
from jdimred.estimators._problem import Folds, Problem, fit_clone, split
from jdimred.estimators.discriminant import LinearDiscriminantAnalysis
from jdimred.estimators.selection._base import Steps, SupervisedSelector, centred_target

_CHEAP_CELLS = 1 << 15
# Updates compare every class with every other, for many subsets at once.
_MAX_UPDATED_CLASSES = 1024
# Until this version scikit-learn's default LDA divided by n - K. Its other solvers divide by n.
_SVD_IS_UNBIASED = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 9)
_CLASS_SCORES = (None, "accuracy", "neg_log_loss")
_NUMBER_SCORES = (None, "r2", "neg_mean_squared_error", "neg_root_mean_squared_error")
Result = TypeVar("Result")

LARGE_CELLS = 1 << 23
_SMALL_CELLS = 1 << 16


class _LeastSquares(RegressorMixin, BaseEstimator):
    """The default model of a numeric target, for the scores that need real refits."""

    def fit(self, x: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Self:
        self.mean_, self.level_ = (np.average(part, 0, sample_weight) for part in (x, y))
        roots = np.sqrt(np.ones(len(x)) if sample_weight is None else sample_weight)
        z = (x - self.mean_) * roots[:, None] * (np.ptp(x, axis=0) > 0)
        norms = np.where(z.any(axis=0), np.linalg.norm(z, axis=0), 1)
        left, values, right = np.linalg.svd(z / norms, full_matrices=False)
        target = (y - self.level_) * roots
        along, rounding = left.T @ target, np.finfo(z.dtype).eps * max(z.shape) * values[0]
        squares = (along * values) ** 2 * np.sum(roots**2) / (target @ target or 1)
        real = (values > rounding) & is_real_direction(values**2, squares, rounding**2)
        self.coef_ = along[real] / values[real] @ right[real] / norms
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.level_ + (x - self.mean_) @ self.coef_


def _as_linear(estimator: Any, n_classes: int) -> tuple[dict[str, Any], float] | None:
    """The settings with which rank-one updates equal this model, and the rows it needs a column."""
    kind = type(estimator)
    if kind is _LeastSquares:
        return {}, 0
    if kind is linear_model.LinearRegression and estimator.fit_intercept and not estimator.positive:
        return {}, 1
    if kind is LinearDiscriminantAnalysis:
        settings = estimator._settings((0, 0), n_classes)
        if settings.get("always_shrink"):
            return None
        shrinkage = settings.get("shrinkage")
        need = ROWS_PER_COLUMN if shrinkage is None else float(shrinkage == 0)
        return {"priors": settings["priors"], "shrinkage": shrinkage or 0.0}, need
    if kind is discriminant_analysis.LinearDiscriminantAnalysis:
        plain = (estimator.shrinkage, estimator.priors, estimator.covariance_estimator)
        if all(setting is None for setting in plain) and estimator.tol <= 1e-4:
            return {"unbiased": estimator.solver == "svd" and _SVD_IS_UNBIASED}, 1
    return None


def of_rows(params: Settings, n_rows: int, rows: Any) -> Settings:
    """Keywords of a model's ``fit``, with those that have an entry for each row cut to ``rows``."""
    return {
        name: np.asarray(own)[rows] if np.shape(own)[:1] == (n_rows,) else own
        for name, own in params.items()
    }


@dataclass(frozen=True)
class Task:
    """``linear`` holds the settings of the rank-one updates, if they can stand in for refits.

    ``pool`` holds the folds, if they are too small to be scored one by one.
    """

    problem: Problem
    names: Any
    estimator: Any
    scoring: Any
    linear: dict[str, Any] | None
    rows_per_column: float
    pool: Folds | None = None
    params: Settings = field(default_factory=dict)

    def can_update(self, n_columns: int, train: np.ndarray) -> bool:
        """Whether updates equal a refit of this many columns, which few rows make special."""
        total, lost = self.problem.weights[train].sum(), self.problem.n_classes or 1
        spare = total - lost if self.rows_per_column == 1 else total
        return self.linear is not None and self.rows_per_column * n_columns <= spare

    def on_folds(self, cv: Any) -> tuple["Task", Folds]:
        folds = split(self.problem, cv, None)
        if not scorers.needs_pooling(self.estimator, self.scoring, self.problem, folds):
            return self, folds
        # The others are not sums over the rows, which is all that updates give.
        additive = self.scoring == "neg_log_loss" or self.is_by_r2
        return replace(self, pool=folds, linear=self.linear if additive else None), folds

    @property
    def is_by_r2(self) -> bool:
        return self.scoring in (None, "r2") and is_regressor(self.estimator)

    @cached_property
    def pooled_squares(self) -> float:
        """Each fold's even share of the target's squares, so that R² averages to that of all."""
        assert self.pool is not None
        _, y, weights = self._part(self.problem.codes, self.pool.held_out)
        squares = (y - np.average(y, weights=weights)) ** 2
        return float(np.sum(squares * (1 if weights is None else weights))) / len(self.pool)

    def _part(self, x: Any, rows: np.ndarray) -> tuple[Any, Any, Any]:
        weights = self.problem.weights[rows] if self.problem.weighted else None
        return x[rows], self.problem.target(rows), weights

    def _outcome(self, fitted: Any, x: Any, y: Any, weights: Any) -> Any:
        keywords = {} if weights is None else {"sample_weight": weights}
        if self.pool is None:
            return float(check_scoring(fitted, self.scoring)(fitted, x, y, **keywords))
        outputs = scorers.record(fitted, x, self.problem.classes)
        if self.scoring == "neg_log_loss":
            return -log_loss(y, outputs["predict_proba"], labels=self.problem.classes, **keywords)
        if self.is_by_r2:
            errors = np.sum((y - outputs["predict"]) ** 2 * (1 if weights is None else weights))
            return float(r_squared(errors, self.pooled_squares))
        return outputs

    def scores(self, outcomes: Sequence[Any]) -> np.ndarray:
        """The score of each fold, from what `refit` or the updates gave for it."""
        if self.pool is not None and isinstance(outcomes[0], dict):
            given = self._part(self.problem.table, self.pool.held_out)
            outputs, classes = scorers.joined([*outcomes]), self.problem.classes
            outcomes = [scorers.score(self.scoring, outputs, *given, classes)] * len(outcomes)
        if np.isnan(outcomes).any():
            raise ValueError("The score of a fold is NaN. Use fewer folds, or another scoring.")
        return np.array(outcomes)

    def refit(self, x: Any, train: np.ndarray, test: np.ndarray | None) -> tuple[Any, Any]:
        """The model of the ``train`` rows of ``x``, and for `scores` its outcome on the others."""
        if type(self.estimator) is LinearDiscriminantAnalysis:
            # Constant columns change nothing, and save compiling for every width.
            width = max(x.shape[1], self.estimator.n_components or 0, 16)
            bucket = placement.power_of_four if x.size <= _CHEAP_CELLS else placement.round_up
            x = placement.resized(x, 1, bucket(width))

        params = of_rows(self.params, len(x), train)
        fitted = fit_clone(self.estimator, *self._part(x, train), **params)
        return fitted, None if test is None else self._outcome(fitted, *self._part(x, test))


class Wrapper(SupervisedSelector):
    """A search for the columns on which a model does best."""

    _fits_alone = True
    estimator: Any
    scoring: Any

    order_ = Steps("order", -1)
    scores_ = Steps("sizes", 0)
    score_stds_ = Steps("sizes", 0)
    sizes_ = Steps("sizes", 0)

    @property
    def _missing_advice(self) -> str | None:  # type: ignore[override]
        # A pipeline does not say that its first step takes NaN.
        first = self.estimator.steps[0][1] if hasattr(self.estimator, "steps") else self.estimator
        allowed = hasattr(first, "fit") and get_tags(first).input_tags.allow_nan
        return None if allowed else ""

    def _has_many_targets(self, y: Any) -> bool:
        shape = () if y is None or self.estimator is None else np.asarray(y).shape
        return len(shape) == 2 and shape[1] > 1

    def _target_kind(self, y: Any) -> str:
        if self._has_many_targets(y):
            return "none"  # They go to the model as they are.
        tags = None if self.estimator is None else get_tags(self.estimator)
        # A pipeline does not say that its last step needs a target.
        predicts = tags is None or tags.estimator_type in ("classifier", "regressor")
        return "either" if predicts or get_tags(self.estimator).target_tags.required else "none"

    def _wanted_target(self) -> str:
        if self.estimator is not None and is_classifier(self.estimator):
            return "classes"
        if self.estimator is not None and is_regressor(self.estimator):
            return "numeric"
        return super()._wanted_target()

    def _task(
        self, data: Dataset, schema: Schema, groups: Any = None, targets: Any = None, **params: Any
    ) -> Task:
        x, estimator = data.x, self.estimator
        classes, names = schema.classes, schema.names
        if estimator is None:
            estimator = _LeastSquares() if classes is None else LinearDiscriminantAnalysis()
        # Categories may be fractions, which no classifier takes for labels.
        fractions = classes is not None and classes.dtype.kind == "f" and (classes % 1).any()
        y = data.labels if classes is None or fractions else classes[data.labels]
        problem = Problem.of(estimator, x, y if targets is None else targets, groups, data.weights)
        if problem.n_classes == 1:
            self._require_usable(Status.TOO_FEW_CLASSES, data, names)
        messages.require_finite(x, data.weights, names, self._missing_advice)
        known = self.scoring in (_NUMBER_SCORES if classes is None else _CLASS_SCORES)
        updates = (
            known and problem.n_classes <= _MAX_UPDATED_CLASSES and targets is None and not params
        )
        linear = _as_linear(estimator, problem.n_classes) if updates else None
        if linear and self.scoring == "neg_log_loss":
            linear[0]["greatest_loss"] = _linear.loss_of_certainty(placement.result_dtype(x))
        task = Task(problem, names, estimator, self.scoring, *(linear or (None, 0)))
        return replace(task, params=params)

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Search the columns of ``X`` (n, d) for the target ``y`` (n,).

        ``sample_weight`` holds repeat counts, in fitting and in scoring. Rows of one of the
        ``groups`` (n,) stay in one fold. ``params`` go to the estimator's ``fit``, as does a ``y``
        of several columns.
        """
        targets = y if self._has_many_targets(y) else None
        return self._fit(X, y, sample_weight, groups=groups, targets=targets, **params)


def settled(by_fold: Any, sizes: Any, order: Any, n_features: int, **rule: Any) -> Any:
    """The model of a finished search, from its scores (steps, folds)."""
    # Padded here, so that one program serves any number of steps.
    steps = np.full((n_features, np.shape(by_fold)[1]), np.nan), np.zeros(n_features, np.int32)
    moves = np.full(n_features, -1, np.int32)
    steps[0][: len(sizes)], steps[1][: len(sizes)], moves[: len(order)] = by_fold, sizes, order
    with placement.precision(placement.widest_dtype()), in_stages(0):
        model = _support.settle((*steps, moves), np.int32(0), width=n_features, **rule)
        return placement.to_host(model)


class Placed:
    """Some columns of a task's table, with a numeric target as the last, in a working dtype."""

    def __init__(self, task: Task, columns: np.ndarray, dtype: np.dtype = FLOAT64) -> None:
        problem, x = task.problem, task.problem.x
        x = x if len(columns) == x.shape[1] else take(x, (slice(None), columns))
        self.task, self.dtype = task, dtype if current().has_float64 else FLOAT32
        is_small, width = x.size <= _SMALL_CELLS, x.shape[1] + (not problem.n_classes)
        if is_small or not problem.n_classes:
            # Constant columns change nothing, and save compiling for every width.
            width = placement.round_up(max(width, 16)) if is_small else width
            x = executor.extended(x, (len(x), width), dtype)
        if not problem.n_classes:
            self.target = centred_target(Dataset(x, problem.y, problem.weights)).astype(dtype)
            if isinstance(x, jax.Array):
                with placement.precision(dtype):
                    x = x.at[:, -1].set(self.target)
            else:
                x[:, -1] = self.target
        if executor.must_narrow(placement.result_dtype(x)):
            x = executor.narrowed(x, executor.centre(Dataset(x, None, problem.weights), True))
        self.x = x

    @contextmanager
    def working(self) -> Iterator[None]:
        with placement.precision(self.dtype), executor.sharing_cores(self.x.shape[1]):
            yield

    def run(self, function: Callable[..., Result], *data: Any, **settings: Any) -> Result:
        """Compiled whole, or stage by stage if it reads a table that stays on the host."""
        if any(isinstance(part, HostTable) for part in data):
            with in_stages():
                return function(*data, **settings)
        opt_level = current().opt_level(self.x.size)
        return programs.call(function, *data, settings=settings, opt_level=opt_level)

    def each(self, work: Callable[[int], Result], count: int) -> list[Result]:
        """``work`` of each fold, side by side if that pays."""
        pays = current().on_host and 2 * _SMALL_CELLS < self.x.size <= LARGE_CELLS
        workers = threads.cores() if pays else 1
        return threads.each(lambda fold: jax.block_until_ready(work(fold)), count, workers)

    def _rows(self, x: np.ndarray, chosen: Any, room: int) -> Table:
        in_windows = self.x.size > LARGE_CELLS and isinstance(x, np.ndarray) and is_large(x)
        steps = 1 if room * x.shape[1] <= 2 * _SMALL_CELLS else 4
        # Leaving one out makes as many copies as there are rows, so those are not padded.
        size = placement.round_up(max(room, 256), steps) if room > 1 else 1
        size = placement.power_of_four(room) if in_windows else size
        labels = lengthened(self.task.problem.codes[chosen], size, np.dtype(np.int32))
        weights = lengthened(self.task.problem.weights[chosen], size, self.dtype)
        if in_windows:
            return (executor.table_for(x) or HostTable)(x, labels, weights)
        return jax.device_put(ArrayTable(executor.extended(x, (size, x.shape[1])), weights, labels))

    def copy_of(self, chosen: np.ndarray, room: int) -> Table:
        """These rows alone, in a shape that any ``room`` rows share."""
        return self._rows(take(self.x, chosen), chosen, room)

    @cached_property
    def _whole(self) -> Table:
        return self._rows(self.x, slice(None), len(self.x))

    def view_of(self, chosen: np.ndarray) -> Table:
        """The whole table, in which the other rows have no weight."""
        whole, weights = self._whole, np.zeros(self._whole.n_rows, self.dtype)
        np.add.at(weights, chosen, self.task.problem.weights[chosen])
        if isinstance(whole, ArrayTable):
            return replace(whole, weights=jax.device_put(weights))
        return (executor.table_for(self.x) or HostTable)(self.x, np.asarray(whole.labels), weights)

    def require_room(self, count: int) -> None:
        """Refuse a table for which ``count`` inverses cannot be held."""
        width = self.x.shape[1]
        what = f"the inverse of a {width:,} x {width:,} matrix"
        way = "Search forward, or drop columns with a filter first."
        require_memory(Need((2 * count + 3) * width**2, what, way), self.dtype)

    def moments(self, rows: Table, diagonal: bool = False) -> Moments:
        n_classes = self.task.problem.n_classes or 1
        return self.run(type(rows).moments, rows, n_classes=n_classes, diagonal=diagonal)

    def pose(self, summary: Moments, train: Table | None = None) -> Linear | None:
        """The problem with these moments, or None if the model would solve it in its own way."""
        problem, linear = self.task.problem, self.task.linear or {}
        posed = self.run(_linear.pose, summary, train, n_classes=problem.n_classes, **linear)
        if (status := int(posed.status)) & FATAL:
            data = Dataset(problem.x, problem.y, problem.weights if problem.weighted else None)
            reason = messages.failure(status, data, self.task.names)
            raise ValueError(f"The training rows of a fold cannot be fitted. {reason}")
        # scikit-learn's LDA overlooks a column that has no spread within classes.
        separating = (np.asarray(posed.norm) == 0) & (np.asarray(posed.scale) > 0)
        overlooks = type(self.task.estimator) is discriminant_analysis.LinearDiscriminantAnalysis
        return None if overlooks and separating.any() else posed

    def scorer(self, posed: Linear, test: np.ndarray) -> Callable[[Any], np.ndarray]:
        """What turns the core's totals over these rows into the task's scores."""
        weights, scoring = self.task.problem.weights[test], self.task.scoring
        total = weights.sum()
        if not posed.is_numeric:
            return lambda totals: np.asarray(totals, FLOAT64) / total
        y = self.target[test].astype(FLOAT64) - self.target[test[0]]
        scale = float(np.asarray(posed.scale)[-1])
        squares = weights @ ((y - weights @ y / total) * scale) ** 2
        if self.task.pool is not None:
            squares = self.task.pooled_squares * scale**2

        def scores(totals: Any) -> np.ndarray:
            errors = np.asarray(totals, FLOAT64)
            if scoring in (None, "r2"):
                return r_squared(errors, squares)
            rmse = np.sqrt(errors / total) / scale
            return -rmse if "root" in scoring else -(rmse**2)

        return scores
