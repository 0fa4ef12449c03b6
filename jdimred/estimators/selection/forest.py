"""The `ForestSelector` estimator."""

import math
import numbers
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jdimred._numerics.tuning import current
from jdimred._runtime import executor, programs
from jdimred._runtime.driver import in_stages
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Method, Need, require_memory
from jdimred._tables import placement, threads
from jdimred._tables.placement import FLOAT32
from jdimred.core import forest
from jdimred.core.forest import _bins
from jdimred.core.selection import embedded
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Schema, estimator
from jdimred.estimators.selection._base import SupervisedSelector, centred_target, how_many

_CHEAP_CELLS = _FEW_DRAWS = 1 << 18


def _binned(data: Dataset, n_classes: int) -> _bins.Binned:
    """The table as the trees read it. Past the binning nothing needs float64."""
    x, dtype = data.x, placement.result_dtype(data.x)
    _bins.check_size(x.shape[0], x.shape[1], n_classes)
    what = f"the class shares of {len(x):,} rows in {n_classes:,} classes"
    cells = 4 * len(x) * n_classes * threads.cores()
    require_memory(Need(cells, what, "Fit it to a sample."), FLOAT32)
    if executor.must_narrow(dtype):
        x, dtype = executor.narrowed(x, executor.centre(data, True)), FLOAT32
    n_rows = len(x)
    if not isinstance(x, jax.Array):
        n_rows = placement.round_up(max(n_rows, 256), 1 + (x.size > _CHEAP_CELLS))
        n_rows = min(n_rows, _bins.most_rows(x.shape[1], n_classes))
        x = placement.padded(x, (n_rows, x.shape[1]))
    data = data if n_classes else replace(data, labels=centred_target(data))
    vectors = executor.padded_vectors(data, n_rows, dtype)
    with placement.precision(dtype), in_stages(current().opt_level(x.size)):
        table = _bins.prepare(x, *vectors, n_classes)
    return placement.cast(table, FLOAT32)


@estimator(Method("ForestSelector", embedded, "either"))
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.ForestSelector(n_features_to_select=2).fit(X, y).get_support(indices=True)
    array([2, 3])
    """

    n_estimators: int = 100
    _: KW_ONLY
    n_features_to_select: float | None = None
    threshold: float | str | None = None
    importance: str = "permutation"
    max_features: float | str | None = "auto"
    max_depth: int | None = None
    min_samples_leaf: int = 1
    target: str = "auto"
    random_state: Any = None

    _fits_alone = True

    feature_importances_ = Fitted()
    importance_errors_ = Fitted()
    oob_score_ = Fitted()
    threshold_ = Fitted()
    ranking_ = Fitted()

    def _columns_tried(self, n_features: int, n_classes: int) -> int:
        named = {
            "auto": forest.usual_features(n_features, n_classes),
            "sqrt": math.isqrt(n_features),
            "log2": max(n_features.bit_length() - 1, 1),
            None: n_features,
        }
        if isinstance(self.max_features, str | None):
            return named[inputs.choice("max_features, if not a number,", self.max_features, named)]
        return how_many("max_features", self.max_features, n_features, '"auto", "sqrt", "log2"')

    def _fit_alone(self, data: Dataset, schema: Schema) -> Any:
        size, n_classes, count = schema.n_features, schema.n_classes, self.n_features_to_select
        n_trees = inputs.count("n_estimators", self.n_estimators or 0) or 1
        depth = inputs.count("max_depth", self.max_depth) or 1 << 30
        least = inputs.count("min_samples_leaf", self.min_samples_leaf) or 1
        leaf = float(least if least > 1 else 0)
        limits = {"max_depth": np.int32(min(depth, 1 << 30)), "min_samples_leaf": leaf}
        settings = {
            "n_classes": n_classes,
            "max_features": self._columns_tried(size, n_classes),
            "importance": inputs.choice("importance", self.importance, forest.IMPORTANCES),
            "bootstrap": True,
            "keeps_trees": False,
        }
        if count is not None:
            count = how_many("n_features_to_select", count, size, "None")
        if isinstance(self.threshold, numbers.Real):
            threshold: Any = inputs.real("threshold", self.threshold, -np.inf)
        else:
            named = (None, *embedded.AVERAGES)
            threshold = inputs.choice("threshold, if not a number,", self.threshold, named)
        table = _binned(data, n_classes)
        self._require_usable(int(table.status), data, schema.names)
        # Unoptimised, the loops run three times slower, which only a few trees can afford.
        draws, key = len(table.bins) * n_trees, inputs.key(self.random_state)
        opt_level = current().opt_level(draws) if draws <= _FEW_DRAWS else programs.OWN_OPT_LEVEL
        choice = {"n_features_to_select": count, "threshold": threshold}
        with placement.precision(FLOAT32), in_stages(opt_level):
            found = forest.grow_trees(table, key, limits, n_trees, **settings)[1]  # type: ignore[arg-type]
            choose = partial(programs.call, embedded.choose, settings=choice, opt_level=0)
            model = choose(*found, table.status)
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
        return self._fit(X, y, sample_weight)
