"""The `ForestSelector` estimator."""

import math
import numbers
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jdimred._numerics import hardware
from jdimred._runtime import buckets, calls, memory, placement, single, threads
from jdimred._runtime.memory import Need
from jdimred._runtime.placement import FLOAT32
from jdimred._runtime.progress import tracked
from jdimred._runtime.single import Dataset
from jdimred.core import FATAL
from jdimred.core.forest import _bins, _stages
from jdimred.core.selection import embedded
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators.selection._base import SupervisedSelector, centred_target, how_many

_CHEAP_CELLS = 1 << 18


def _binned(data: Dataset, n_classes: int) -> _bins.Table:
    """The table as the trees read it. Past the binning nothing needs float64."""
    x, dtype = data.x, placement.result_dtype(data.x)
    _bins.check_size(x.shape[0], x.shape[1], n_classes)
    what = f"the class shares of {len(x):,} rows in {n_classes:,} classes"
    memory.require(
        Need(4 * len(x) * n_classes * threads.cores(), what, "Fit it to a sample."), FLOAT32
    )
    if single.must_narrow(dtype):
        x, dtype = single.narrowed(x, single.centre(data, True)), FLOAT32
    n_rows = len(x)
    if not isinstance(x, jax.Array):
        n_rows = buckets.round_up(max(n_rows, 256), 1 + (x.size > _CHEAP_CELLS))
        n_rows = min(n_rows, _bins.most_rows(x.shape[1], n_classes))
        x = buckets.padded(x, (n_rows, x.shape[1]))
    weights = np.ones(len(data.x)) if data.weights is None else data.weights
    y = data.labels if n_classes else centred_target(data)
    assert y is not None
    vectors = (
        buckets.padded(y, (n_rows,), single.label_dtype(y, dtype)),
        buckets.padded(weights, (n_rows,), dtype),
    )
    with placement.precision(dtype):
        effort = calls.effort_for(x.size)
        table = calls.call(
            _bins.prepare, x, *vectors, settings={"n_classes": n_classes}, effort=effort
        )
    return placement.cast(table, FLOAT32)


def _without_trees(*arguments: Any, **settings: Any) -> Any:
    return _stages.batch(*arguments, **settings)[1:]


def _measured(table: _bins.Table, key: np.ndarray, n_estimators: int, **settings: Any) -> Any:
    """What `_stages.summary` gives. Batches run side by side, and their trees are let go."""
    count, size = _stages.batching(n_estimators, len(table.bins), settings["n_classes"])
    settings |= {"size": size, "n_estimators": np.array(n_estimators, np.int32)}
    draws = len(table.bins) * n_estimators
    # Unoptimised, these loops run three times slower, which only a handful of trees can afford.
    effort = calls.effort_for(max(draws // 4, min(draws, 1 << 16)))
    lanes = min(threads.cores(), count) if hardware.on_cpu() else 1
    by_batch: list[Any] = [None] * count
    caller = threading.current_thread()

    def work(numbers: Iterator[int]) -> Any:
        total = _stages.Tally(np.float32(0), np.int32(0))  # type: ignore[arg-type]
        reports = threading.current_thread() is caller
        for number in tracked(numbers, -(-count // lanes), "Trees") if reports else numbers:
            arguments = table, key, np.int32(number)
            found = calls.call(_without_trees, *arguments, settings=settings, effort=effort)
            by_batch[number], tally = placement.to_host(found)
            total = jax.tree.map(np.add, total, tally)
        return total

    tally = jax.tree.map(lambda *parts: sum(parts), *threads.in_lanes(work, count, lanes))
    kinds = {name: settings[name] for name in ("n_classes", "importance")}
    by_tree = np.concatenate(by_batch)[:n_estimators]
    return calls.call(_stages.summary, table, by_tree, tally, settings=kinds, effort=0)


class ForestSelector(SupervisedSelector):
    """Keep the columns that a random forest relies on, as measured out of bag.

    Parameters
    ----------
    n_estimators : int
    n_features_to_select : int or float, optional
        Keep at most this many columns, or this share of them.
    threshold : float, "mean" or "median", optional
        The importance that a column needs. With no count either, it is "mean".
    importance : "permutation" or "impurity"
        How far a tree's accuracy or R² on the rows that it left out falls when a column is taken
        from other rows; or the column's share of the impurity removed on the training rows, as in
        scikit-learn. The second favours columns of many values, noise included.
    max_features : "auto", "sqrt", "log2", int, float or None
        The columns tried at a node. "auto" is "sqrt" for classes and a third for numbers.
    max_depth : int, optional
    min_samples_leaf : int
        Counts a row as often as it was drawn, times its weight. 1 sets no limit.
    target : "auto", "classes" or "numeric"
    random_state : int, optional
        None is a fixed seed.

    Attributes
    ----------
    feature_importances_ : (d,)
    importance_errors_ : (d,)
        Standard errors over the trees. They say whether more trees would help, not more rows.
    oob_score_ : float
        The accuracy or R² of predicting each row by the trees that left it out.
    threshold_ : float
    ranking_ : (d,)
        1 for the most important.
    support_ : (d,) bool
    classes_ : (K,), if y was read as classes
    """

    _fits_alone = True

    feature_importances_ = Fitted()
    importance_errors_ = Fitted()
    oob_score_ = Fitted()
    threshold_ = Fitted()
    ranking_ = Fitted()

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        n_features_to_select: float | None = None,
        threshold: float | str | None = None,
        importance: str = "permutation",
        max_features: float | str | None = "auto",
        max_depth: int | None = None,
        min_samples_leaf: int = 1,
        target: str = "auto",
        random_state: Any = None,
    ):
        self.n_estimators = n_estimators
        self.n_features_to_select = n_features_to_select
        self.threshold = threshold
        self.importance = importance
        self.max_features = max_features
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.target = target
        self.random_state = random_state

    def _columns_tried(self, n_features: int, n_classes: int) -> int:
        named = {
            "auto": _stages.usual_features(n_features, n_classes),
            "sqrt": math.isqrt(n_features),
            "log2": max(n_features.bit_length() - 1, 1),
            None: n_features,
        }
        if isinstance(self.max_features, str | None):
            return named[inputs.choice("max_features, if not a number,", self.max_features, named)]
        return how_many("max_features", self.max_features, n_features, '"auto", "sqrt", "log2"')

    def _growth(self, n_features: int, n_classes: int) -> dict[str, Any]:
        depth = inputs.count("max_depth", self.max_depth)
        leaf = inputs.count("min_samples_leaf", self.min_samples_leaf) or 1
        return {
            "n_estimators": inputs.count("n_estimators", self.n_estimators or 0),
            "n_classes": n_classes,
            "max_features": self._columns_tried(n_features, n_classes),
            "importance": inputs.choice("importance", self.importance, _stages.IMPORTANCES),
            "bootstrap": True,
            "max_depth": np.array(min(depth or 1 << 30, 1 << 30), np.int32),
            "min_samples_leaf": float(leaf > 1 and leaf),
        }

    def _fit_alone(self, data: Dataset, classes: np.ndarray | None, names: Any) -> Any:
        size, n_classes = data.x.shape[1], 0 if classes is None else len(classes)
        settings, count = self._growth(size, n_classes), self.n_features_to_select
        if count is not None:
            count = how_many("n_features_to_select", count, size, "None")
        if isinstance(self.threshold, numbers.Real):
            threshold: Any = inputs.real("threshold", self.threshold, -np.inf)
        else:
            threshold = inputs.choice(
                "threshold, if not a number,", self.threshold, (None, *embedded.AVERAGES)
            )
        with single.on_device_of(data.x):
            table = _binned(data, n_classes)
            if (status := int(table.status)) & FATAL:
                raise ValueError(self._failure(status, data, names))
            with placement.precision(FLOAT32):
                measured = _measured(table, inputs.key(self.random_state), **settings)
                choice = {"n_features_to_select": count, "threshold": threshold}
                model = calls.call(
                    embedded.choose, *measured, table.status, settings=choice, effort=0
                )
        model = placement.to_host(model)
        if not model.support.any():
            raise ValueError(
                f"No column reaches threshold={self.threshold}; the greatest importance is "
                f"{model.feature_importances.max():.3g}."
            )
        return model

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Grow the forest on ``X`` (n, d) and ``y`` (n,).

        A row is drawn, or left out, with all its weight. A row of weight 0 is absent.
        """
        return self._fit_by_host(X, y, sample_weight)
