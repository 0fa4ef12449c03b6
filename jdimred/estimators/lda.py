"""The `LinearDiscriminantAnalysis` estimator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from jdimred._runtime import placement, single
from jdimred._runtime.memory import Need
from jdimred._runtime.single import Job
from jdimred._runtime.tables import host_maps
from jdimred.core import Status, _bayes, lda
from jdimred.core._solvers import within_class
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Schema
from jdimred.estimators._support.families.classifier import Discriminant
from jdimred.estimators._support.streams.single import Streaming


class LinearDiscriminantAnalysis(Discriminant, Streaming):  # type: ignore[misc]
    """Fisher's linear discriminant analysis, as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``min(K - 1, d)`` by default. Prediction uses all.
    shrinkage : None, "auto" or float in [0, 1]
        The within-class covariance becomes ``(1 - s) S + s diag(S)``. None is classical LDA,
        unless there are fewer than three rows per varying column; then s is estimated, as
        "auto" always does. 0 is always classical.
    priors : (K,), optional
        In the order of the sorted classes; the class shares by default.
    solver, store_covariance
        Accepted as in scikit-learn. There is one solver, and ``covariance_`` is always there.

    Attributes
    ----------
    classes_, priors_, counts_ : (K,)
    means_ : (K, d)
    xbar_ : (d,)
    scalings_ : (d, min(K - 1, d))
        The axes, with unit within-class variance. Those past ``rank_`` are zero.
    centroids_ : (K, k)
        The class means on the axes.
    fisher_ratios_, explained_variance_ratio_ : (k,)
        Between- over within-class scatter on each axis, and its share of their sum.
    structure_ : (d, k)
        The correlation of each variable with each axis.
    coef_, intercept_ : (K, d) and (K,), or one row for two classes
    within_scatter_, between_scatter_, covariance_ : (d, d)
        Built when they are read. A sparse table that is wide, or has more than 4096 columns,
        is fitted without them.
    shrinkage_ : float
    n_components_, rank_ : int
    model_ : `jdimred.core.lda.LDAModel`
    """

    _core = lda
    _reads_sparse = True

    means_ = Fitted()
    xbar_ = Fitted()
    scalings_ = Fitted()
    structure_ = Fitted(axis=-1)
    shrinkage_ = Fitted()
    coef_ = Fitted(lda.coef)
    intercept_ = Fitted(lda.intercept)
    within_scatter_ = Fitted(lda.within_scatter)
    between_scatter_ = Fitted(lda.between_scatter)
    covariance_ = Fitted(lda.covariance)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkage: float | str | None = None,
        priors: Any = None,
        solver: str = "svd",
        store_covariance: bool = False,
    ):
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.priors = priors
        self.solver = solver
        self.store_covariance = store_covariance

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        inputs.choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        settings = super()._settings(shape, n_classes)
        if isinstance(self.shrinkage, str | None):
            estimated = inputs.choice("shrinkage, if not a number,", self.shrinkage, (None, "auto"))
            return settings | {"always_shrink": estimated is not None}
        return settings | {"shrinkage": inputs.real("shrinkage", self.shrinkage, 0, 1)}

    def _stricter(self, job: Job, status: int, dtype: np.dtype) -> Job | None:
        wider = super()._stricter(job, status, dtype)
        if status & Status.UNRESOLVED and "solver" not in job.settings:
            return (wider or job).having(solver="svd")
        return wider

    def _models_of(self, summary: Any, n_rows: np.ndarray, schema: Schema, **stricter: Any) -> Any:
        models = super()._models_of(summary, n_rows, schema)
        if np.any(models.status & Status.UNRESOLVED):
            return super()._models_of(summary, n_rows, schema, solver="svd")
        return models

    def _need(self, job: Job) -> Need:
        n_rows, n_features = job.shape
        if job.sparse and within_class.is_implicit(n_rows, n_features):
            if job.settings.get("shrinkage") == 0 and n_rows < n_features:
                raise ValueError("A sparse table with more columns than rows needs shrinkage.")
            return Need()
        size = min(job.shape)
        what = f"a {size:,} x {n_features:,} within-class matrix"
        return Need(3 * size * n_features, what, "Reduce the columns first, for example with PCA.")

    def _on_host(self, function: Callable[..., Any], model: Any, table: Any) -> np.ndarray | None:
        if function is lda.transform:
            return super()._on_host(function, model, table)
        if function is lda.predict and (offsets := _bayes.linear_offsets(model)) is not None:
            slopes = host_maps.small_product(model.centroids, model.scalings.T)
            return host_maps.highest(table, model.xbar, slopes, offsets)
        if not issparse(table):
            return None
        # The scores are all that classification reads, so it can go on from those.
        wide = table.astype(np.promote_types(table.dtype, model.xbar.dtype), copy=False)
        scores = host_maps.project(wide, model.xbar, model.scalings.T, 1.0)
        identity = np.eye(scores.shape[1], dtype=model.xbar.dtype)
        reduced = replace(model, xbar=0 * identity[0], scalings=identity)
        return placement.cast(np.asarray(single.apply(function, reduced, scores)), table.dtype)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of ``X`` (n, d) and their labels to those seen so far.

        The result is that of one fit to all of them, and is solved for when it is first used.
        A chunk may lack a class or bring a new one, unless ``classes`` has named them all.
        A chunk that is refused leaves the estimator as it was.
        """
        return self._add(X, y, sample_weight, classes)
