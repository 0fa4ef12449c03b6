"""`LinearDiscriminantAnalysis` and `GeneralizedDiscriminantAnalysis`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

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
from jdimred._tables.placement import AnyArray, precision, to_numpy
from jdimred.core import folds, gda, lda
from jdimred.core._solvers import discriminant, within_class
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Projection, Schema, estimator
from jdimred.estimators._streams import Streaming
from jdimred.estimators.kernels import (
    KERNEL_DIMS,
    OnKernel,
    if_ignores_zeros,
    kernel_need,
    pads_columns,
    retry_kernel,
)


def decode(codes: AnyArray, classes: np.ndarray) -> AnyArray:
    """The labels of class codes: on the device if the codes are and JAX can hold the labels."""
    labels = classes.take(to_numpy(codes))
    if not isinstance(codes, jax.Array) or classes.dtype.kind not in "fiub":
        return labels
    narrow = jax.dtypes.canonicalize_dtype(classes.dtype)
    if np.array_equal(classes.astype(narrow), classes):
        return jax.device_put(labels, codes.sharding)
    with precision(np.dtype(np.float64)):
        return jax.device_put(labels, codes.sharding)


class Discriminant(ClassifierMixin, Projection):
    """A projection onto discriminant axes, and the Bayes classifier on them."""

    priors: Any
    n_components: int | None

    priors_ = Fitted()
    counts_ = Fitted()
    centroids_ = Fitted(axis=-1)
    fisher_ratios_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    rank_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if n_classes < 2:
            raise ValueError("y must have at least 2 classes, but it has only one class.")
        priors = self.priors
        if isinstance(priors, str) and inputs.choice("priors, if text,", priors, ("uniform",)):
            priors = np.ones(n_classes)
        priors = None if priors is None else np.asarray(priors, np.float64)
        is_valid = priors is None or np.all((priors >= 0) & (priors < np.inf))
        if not is_valid or (priors is not None and priors.shape != (n_classes,)):
            raise ValueError(
                f"priors must be {n_classes} non-negative numbers, one for each class in sorted "
                f"order, got {self.priors!r}."
            )
        n_components = inputs.count("n_components", self.n_components)
        return {"n_classes": n_classes, "n_components": n_components, "priors": priors}

    def _fitted(self, data: Dataset, schema: Schema) -> Any:
        # With a class for each row, the fit would take long to find that nothing is left.
        total = data.x.shape[0] if data.weights is None else data.weights.sum()
        if schema.classes is not None and 1 < total == data.n_present == len(schema.classes):
            self._require_usable(Status.TOO_LITTLE_WEIGHT, data, schema.names)
        return super()._fitted(data, schema)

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to the rows of ``X`` (n, d) and their class labels ``y`` (n,).

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        """
        return super().fit(X, y, sample_weight)

    def predict(self, X: Any) -> AnyArray:
        """The most probable class of each row."""
        return decode(self._apply("predict", X), self.classes_)

    def predict_proba(self, X: Any) -> AnyArray:
        """The posterior probabilities (n, K), in the order of ``classes_``."""
        return self._apply("predict_proba", X)

    def predict_log_proba(self, X: Any) -> AnyArray:
        """The logarithm of `predict_proba`, accurate where that underflows."""
        logs = self._apply("predict_log_proba", X)
        # A float64 model can tell from 0 the logarithm of what float32 rounds to 1.
        with precision(logs.dtype):
            return logs * (logs < -np.finfo(logs.dtype).eps / 2)

    def decision_function(self, X: Any) -> AnyArray:
        """The Bayes discriminants (n, K) or, for two classes, the log odds (n,) of the second."""
        return self._apply("decision_function", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        predicted = to_numpy(self.predict(X))
        weights = inputs.weights(sample_weight, predicted.shape)
        return accuracy_score(inputs.labels(y, len(predicted)), predicted, sample_weight=weights)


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
    sweeps={"shrinkage": folds.lda_shrinkages},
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


@estimator(_LDA)
class LinearDiscriminantAnalysis(Discriminant, Streaming):
    """Fisher's linear discriminant analysis, as a projection and as a classifier.

    Parameters
    ----------
    n_components : int, optional
        How many axes `transform` returns; ``min(K - 1, d)`` by default. Prediction uses all.
    shrinkage : None, "auto" or float in [0, 1]
        The within-class covariance becomes ``(1 - s) S + s diag(S)``. None is classical LDA,
        unless there are fewer than three rows per varying column; then s is estimated, as
        "auto" always does. 0 is always classical.
    priors : (K,) or "uniform", optional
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
    solver: str = "svd"
    store_covariance: bool = False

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
        inputs.choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        settings = super()._settings(shape, n_classes)
        if isinstance(self.shrinkage, str | None):
            estimated = inputs.choice("shrinkage, if not a number,", self.shrinkage, (None, "auto"))
            return settings | {"always_shrink": estimated is not None}
        return settings | {"shrinkage": inputs.real("shrinkage", self.shrinkage, 0, 1)}

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of ``X`` (n, d) and their labels to those seen so far.

        The result is that of one fit to all of them, and is solved for when it is first used.
        A chunk may lack a class or bring a new one, unless ``classes`` has named them all.
        A chunk that is refused leaves the estimator as it was.
        """
        return self._add(X, y, sample_weight, classes)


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
