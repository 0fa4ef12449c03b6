"""Linear, sparse and kernel discriminant analysis."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone

from jdimred._numerics.models import FATAL, Status
from jdimred._runtime import executor
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import (
    ClosedForms,
    Job,
    Method,
    Need,
    Padding,
    Plan,
    Settings,
    in_float64,
)
from jdimred._tables import linear, placement, sparse
from jdimred._tables.linear import LinearMap
from jdimred._tables.placement import to_numpy
from jdimred.core import folds, gda, lda, sparse_lda
from jdimred.core._solvers import discriminant, within_class
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Fitted, Schema, estimator
from jdimred.estimators._classifier import Classifier, StreamingClassifier
from jdimred.estimators.kernels import (
    KERNEL_DIMS,
    OnKernel,
    if_ignores_zeros,
    kernel_need,
    pads_columns,
    retry_kernel,
)


class Discriminant(Classifier):
    """A projection onto discriminant axes, and the Bayes classifier on them."""

    n_components: int | None

    centroids_ = Fitted(axis=-1)
    fisher_ratios_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    rank_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count = inputs.count("n_components", self.n_components)
        return super()._settings(shape, n_classes) | {"n_components": count}

    def _with_own_classes(self, model: Any, schema: Any, width: int) -> tuple[Any, Schema, int]:
        """A member of a batch, without the classes that only other members have."""
        if (present := model.counts > 0).all():
            return model, schema, width
        most, dims = int(present.sum()) - 1, self._method.padding.dims  # type: ignore[union-attr]
        kept: Any = {"c": present, "k": slice(most)}
        fields = {name: getattr(model, name) for name in dims}
        for name, letters in dims.items():
            for axis, letter in enumerate(letters):
                fields[name] = fields[name][
                    (slice(None),) * axis + (kept.get(letter, slice(None)),)
                ]
        model = replace(model, **fields, n_components=min(width, most))
        return model, replace(schema, classes=schema.classes[present]), model.n_components


def _retry(job: Job, status: int) -> Settings:
    by_svd = status & Status.UNRESOLVED and not status & FATAL
    return (in_float64(job, status) or {}) | ({"solver": "svd"} if by_svd else {})


def _memory_needed(job: Job) -> Need:
    n_rows, n_features = job.shape
    if job.sparse and not sparse.forms_scatter(n_rows, n_features):
        if job.settings.get("shrinkage") == 0 and n_rows < n_features:
            raise ValueError("A sparse table with more columns than rows needs shrinkage.")
        return Need()
    what = f"a {min(job.shape):,} x {n_features:,} within-class matrix"
    way = "Reduce the columns first, for example with PCA."
    return Need(3 * min(job.shape) * n_features, what, way)


def _linear_map(model: Any, verb: str, x: Any) -> LinearMap | None:
    scores = LinearMap(model.xbar, model.scalings.T)
    if verb == "transform":
        return scores
    if verb == "predict" and (rule := linear.bayes_rule(scores, model.centroids, model.priors)):
        return rule
    # The form of the discriminants depends on the digits that the result has room for.
    narrows = placement.result_dtype(x).itemsize < model.xbar.itemsize
    if isinstance(x, np.ndarray) or (narrows and verb == "decision_function"):
        return None
    # The scores are all that classification reads, so it can go on from those.
    identity = np.eye(len(scores.axes), dtype=model.xbar.dtype)
    reduced = replace(model, xbar=0 * identity[0], scalings=identity)
    return scores._replace(then=partial(executor.apply, getattr(lda, verb), reduced))


def _dual_axes(model: Any) -> np.ndarray:
    """The covariance of each column with each score, which compares axes whatever the units."""
    shares = (model.counts / model.counts.sum(axis=-1, keepdims=True))[..., None, :]
    offsets = np.nan_to_num(model.means - model.xbar[..., None, :]).astype(np.float64)
    between = (shares @ (offsets - shares @ offsets) ** 2)[..., 0, :]
    return model.structure * np.hypot(model.within_std, between**0.5)[..., None]


def _closed_forms(settings: Settings, rows_per_column: float) -> ClosedForms | None:
    needed = 2 if settings.get("shrinkage") == 0 else within_class.ROWS_PER_COLUMN
    special = any(settings.get(name) for name in ("shrinkage", "always_shrink", "solver"))
    if special or rows_per_column < needed:
        return None
    return ClosedForms(folds.lda_leave_one_out, folds.lda_relabelled)


def _needs_rows(settings: Settings) -> bool:
    by_folds = settings.get("by_folds") or str(settings.get("shrinkage")) == "cv"
    return by_folds or settings.get("covariance_estimator") is not None


def _absent_classes(job: Job, n_classes: int, most_axes: int) -> Plan:
    own, priors = job.settings["n_classes"], job.settings["priors"]
    count, returned = discriminant.count_axes(job.settings["n_components"], own, most_axes)
    priors = None if priors is None else placement.lengthened(priors, n_classes)
    settings = {"n_classes": n_classes, "n_components": None, "priors": priors}
    return Plan(settings, {"c": own, "k": count, "n_components": returned})


def _plan_lda(job: Job, n_columns: int, n_classes: int) -> Plan:
    return _absent_classes(job, n_classes, job.shape[1])


def _plan_gda(job: Job, n_columns: int, n_classes: int) -> Plan | None:
    most_axes = job.settings["n_landmarks"] or job.settings["n_classes"]
    return _absent_classes(job, n_classes, most_axes) if pads_columns(job, n_columns) else None


_DIMS = {"counts": "c", "priors": "c", "centroids": "ck"}
_DIMS |= {"fisher_ratios": "k", "explained_variance_ratio": "k"}
_LDA_DIMS = {
    "means": "cd",
    "xbar": "d",
    "scalings": "dk",
    "structure": "dk",
    "within_std": "d",
    "within": "dd",
}
_UNREAD = dict.fromkeys(("means", "structure", "within_std", "within"))
_GDA_DIMS = KERNEL_DIMS | {"held_out_centroids": "ck", "held_out_std": "k"}
_RATIOS = {"fisher_ratios": "s", "explained_variance_ratio": "s"}
_LDA = Method(
    "LinearDiscriminantAnalysis",
    lda,
    "classes",
    "moments",
    reads_sparse=True,
    retry=_retry,
    memory_needed=_memory_needed,
    linear_map=_linear_map,
    padding=Padding(_plan_lda, _DIMS | _LDA_DIMS, partial(replace, **_UNREAD)),
    axis_prefix="LD",
    axes={"scalings": ".a", "structure": ".a"} | _RATIOS,
    other_axes={"centroids": ".a"},
    dual_axes=_dual_axes,
    ignores_units=True,
    linear_outputs=folds.lda_discriminants,
    needs_rows=_needs_rows,
    sweeps={"shrinkage": lda.by_shrinkage},
    closed_forms=_closed_forms,
)
_GDA = Method(
    "GeneralizedDiscriminantAnalysis",
    gda,
    "classes",
    retry=retry_kernel,
    memory_needed=kernel_need,
    padding=Padding(_plan_gda, _DIMS | _GDA_DIMS, if_ignores_zeros),
    axis_prefix="GD",
    axes={"centroids": ".a"} | _RATIOS,
    other_axes={"dual_coef": ".a", "held_out_centroids": ".a", "held_out_std": "s"},
)


@estimator(_LDA, {"solver": "svd", "store_covariance": False, "tol": 1e-4})
class LinearDiscriminantAnalysis(Discriminant, StreamingClassifier):
    """Fisher's linear discriminant analysis, as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``min(K - 1, d)`` by default. Prediction uses all.
    shrinkage : None, "auto", "cv" or float in [0, 1]
        The within-class covariance becomes ``(1 - s) S + s diag(S)``. None is classical LDA,
        unless there are fewer than three rows per varying column; then s is estimated, as
        "auto" always does. 0 is always classical. "cv" chooses s by five-fold
        cross-validation, which suits smooth spectra.
    priors : (K,) or "uniform", optional
        In the order of the sorted classes; the class shares by default.
    covariance_estimator : estimator, optional
        One of ``sklearn.covariance``. It is fitted to each class, and the results are pooled.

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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> lda = jdimred.LDA().fit(X, y)
    >>> lda.transform(X).shape, lda.score(X, y)
    ((150, 2), 0.98)
    """

    n_components: int | None = None
    _: KW_ONLY
    shrinkage: float | str | None = None
    priors: Any = None
    covariance_estimator: Any = None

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

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if self.covariance_estimator is not None:
            if self.shrinkage:
                raise ValueError("covariance_estimator and shrinkage cannot both be set.")
            return super()._settings(shape, n_classes) | {"shrinkage": 0.0}
        return super()._settings(shape, n_classes) | inputs.shrinkage(self.shrinkage, "cv")

    @property
    def _fits_alone(self) -> bool:  # type: ignore[override]
        return self.covariance_estimator is not None

    def _fit_alone(self, data: Dataset, schema: Schema) -> Any:
        job = self._job(data.x.shape[0], schema, None)
        if data.weights is not None or issparse(data.x):
            raise ValueError("A covariance_estimator takes neither weights nor a sparse table.")
        x, counts = to_numpy(data.x), np.bincount(data.labels, minlength=schema.n_classes)  # type: ignore[arg-type]
        messages.require_finite(x, None, schema.names)
        own, codes = clone(self.covariance_estimator, safe=False), np.flatnonzero(counts)

        def covariance(code: int) -> np.ndarray:
            own.fit(x[data.labels == code])
            return own.covariance_

        pooled = np.average([*map(covariance, codes.tolist())], axis=0, weights=counts[codes])
        given = Method("", SimpleNamespace(fit=lda.fit_with_covariance))
        job = replace(job, method=given, reads_table=False).having(covariance=pooled)
        return executor.settle_one(job, lambda job: executor.fit(job, replace(data, x=x)))


_SPARSE_LDA = Method(
    "SparseLDA",
    sparse_lda,
    "classes",
    "moments",
    memory_needed=_memory_needed,
    linear_map=_linear_map,
    padding=Padding(lambda *_: None, _DIMS | _LDA_DIMS),
    axis_prefix="LD",
    axes=_LDA.axes,
    other_axes=_LDA.other_axes,
    dual_axes=_dual_axes,
    ignores_units=True,
)


@estimator(_SPARSE_LDA)
class SparseLDA(Discriminant, StreamingClassifier):
    """Discriminant axes that use few columns, for tables with many more columns than rows.

    A group lasso chooses the columns, and `LinearDiscriminantAnalysis` is fitted to those.

    Parameters
    ----------
    n_components : int, optional
    penalty : float in (0, 1)
        A share of the least penalty that would keep no column.
    n_features_to_select : int, optional
        Search for the penalty that keeps this many columns.
    priors : (K,) or "uniform", optional

    Attributes
    ----------
    support_ : (d,) bool
    penalty_ : float
    scalings_, structure_, coef_
        As in `LinearDiscriminantAnalysis`, like its other attributes of classes and axes. They are
        zero outside the support.
    model_ : `jdimred.core.sparse_lda.SparseLDAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.SparseLDA(n_features_to_select=2).fit(X, y).get_support(indices=True)
    array([2, 3])
    """

    n_components: int | None = None
    _: KW_ONLY
    penalty: float = 0.3
    n_features_to_select: int | None = None
    priors: Any = None

    means_ = Fitted()
    xbar_ = Fitted()
    scalings_ = Fitted()
    structure_ = Fitted(axis=-1)
    shrinkage_ = Fitted()
    coef_ = Fitted(lda.coef)
    intercept_ = Fitted(lda.intercept)
    support_ = Fitted()
    penalty_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count = inputs.count("n_features_to_select", self.n_features_to_select)
        if not 0 < (penalty := inputs.real("penalty", self.penalty, 0, 1)) < 1:
            raise ValueError(f"penalty must lie between 0 and 1, got {self.penalty!r}.")
        if count and count > shape[1]:
            raise ValueError(f"n_features_to_select={count} is more than n_features={shape[1]}.")
        own = {"penalty": penalty, "n_features_to_select": count and np.asarray(count, np.int32)}
        return super()._settings(shape, n_classes) | own

    def get_support(self, indices: bool = False) -> np.ndarray:
        """The mask (d,) of the columns that the axes use, or their ``indices``."""
        return np.flatnonzero(self.support_) if indices else np.asarray(self.support_)


@estimator(_GDA)
class GeneralizedDiscriminantAnalysis(Discriminant, OnKernel):
    """Kernel discriminant analysis (Baudat and Anouar), as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``K - 1`` by default. Prediction uses all.
    kernel : {"rbf", "poly", "linear", "precomputed"} or callable
        A callable maps JAX arrays (n, d) and (m, d) to their (n, m) kernel. With "precomputed",
        ``X`` is the kernel between its rows and the training rows.
    gamma : float or (d,), optional
        For "rbf", one over the total variance by default, or over that within groups if
        outliers or far groups raise it fiftyfold. For "poly", one over the mean squared norm.
        A vector gives each column its own width.
    degree, coef0 : int, float
        Of the polynomial kernel ``(gamma a'b + coef0)^degree``.
    ridge : float
        The penalty on the axes, in units of the total variance in feature space.
    n_landmarks : int, optional
        Look for the axes in the span of this many rows (Nystroem), streaming the others. By
        default the fit is exact up to 16,384 rows and takes 2048 landmarks above that.
    priors : (K,) or "uniform", optional
        In the order of the sorted classes; the class shares by default.
    random_state : int or RandomState, optional
        Draws the landmarks. None is a fixed draw.

    Attributes
    ----------
    classes_, priors_, counts_ : (K,)
    gamma_ : float or (d,)
    centroids_ : (K, k)
        The class means on the axes.
    fisher_ratios_, explained_variance_ratio_ : (k,)
        Between- over penalised within-class scatter on each axis, and its share of their sum.
    n_components_, rank_ : int
    model_ : `jdimred.core.gda.GDAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.GDA().fit(X, y).predict(X[::50])
    array([0, 1, 2])
    """

    n_components: int | None = None
    _: KW_ONLY
    kernel: str | Callable[..., Any] = "rbf"
    gamma: Any = None
    degree: int = 3
    coef0: float = 1.0
    ridge: float = 0.1
    n_landmarks: int | None = None
    priors: Any = None
    random_state: Any = None

    gamma_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        ridge = {"ridge": inputs.real("ridge", self.ridge, 0)}
        return super()._settings(shape, n_classes) | self._kernel_settings(shape[1]) | ridge


LDA = LinearDiscriminantAnalysis
GDA = GeneralizedDiscriminantAnalysis
