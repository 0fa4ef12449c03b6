"""Selectors that need no model: `VarianceThreshold`, `SelectKBest` and `VIFSelector`."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn import feature_selection

from jdimred._numerics import hardware
from jdimred._runtime import calls, placement
from jdimred._runtime.memory import Need
from jdimred._runtime.placement import FLOAT64, AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred.core import Status
from jdimred.core.selection import collinearity, univariate, variance
from jdimred.estimators._support import inputs, messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Schema
from jdimred.estimators.scaler import StandardScaler
from jdimred.estimators.selection._base import Selector, Steps, SupervisedSelector, centred_target

_SCORES = {
    "auto": "auto",
    "f_classif": "classes",
    "f_regression": "numeric",
    "r_regression": "numeric",
}
_STANDARDISED = "Standardising makes every variance 1, which leaves nothing to choose by."


class VarianceThreshold(Selector):
    """Drop the columns whose variance is at most a threshold. NaN is skipped.

    Parameters
    ----------
    threshold : float
        At 0 only the columns that are exactly constant go.
    scale : None or "range"
        "range" first brings each column to [0, 1], so that units do not matter. The largest
        possible variance is then 0.25.

    Attributes
    ----------
    variances_ : (d,)
        After any scaling, dividing by the total weight.
    support_ : (d,) bool
    """

    _core = variance
    _reads_sparse = True

    variances_ = Fitted()

    def __init__(self, threshold: float = 0.0, *, scale: str | None = None):
        self.threshold = threshold
        self.scale = scale

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if self.scale is True or str(self.scale).startswith(("st", "z")):
            raise ValueError(f'{_STANDARDISED} Use scale="range" to make columns comparable.')
        by_range = inputs.choice("scale", self.scale, (None, "range")) is not None
        return {"threshold": inputs.real("threshold", self.threshold, 0), "by_range": by_range}

    _rescue = StandardScaler._rescue

    def _gaps(self) -> None:
        return None

    def _failure(self, status: int, data: Dataset, names: Any) -> str:
        if status != Status.BAD_SETTING:
            return super()._failure(status, data, names)
        single = " X has 1 sample." if data.x.shape[0] == 1 else ""
        return f"No feature in X meets the variance threshold {self.threshold}.{single}"

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        found, variances = super()._cautions(model, data, names), np.asarray(model.variances)
        varying = variances[variances > 0]
        compared = self.threshold > 0 and len(varying) > 1
        equal = compared and np.allclose(varying, varying[0], rtol=1e-4, atol=0)
        if equal and np.isclose(varying[0], 1, rtol=2 / data.x.shape[0]):
            found.append((UserWarning, f"{_STANDARDISED} Apply this selector before the scaler."))
        return found

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class VIFSelector(Selector):
    """Drop constant, duplicate and collinear columns, until no VIF is above a threshold.

    Constant columns go first, with those that repeat or combine earlier ones. Then the column
    of highest variance inflation factor goes, again and again. Of two that tie, the later goes.

    Parameters
    ----------
    threshold : float, at least 1
        10 allows the other columns to explain 90% of a column's variance.

    Attributes
    ----------
    vif_ : (d,)
        Among the kept columns; for a dropped one, when it was dropped.
    order_ : (dropped,)
        The columns as they were dropped.
    support_ : (d,) bool
    """

    _core = collinearity

    vif_ = Fitted()
    order_ = Steps("order", -1)

    def __init__(self, threshold: float = 10.0):
        self.threshold = threshold

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        # The columns in question are those that float32 cannot invert.
        dtype = FLOAT64 if hardware.has_float64() else None
        return {"threshold": inputs.real("threshold", self.threshold, 1), "dtype": dtype}

    def _factored(self, shape: tuple[int, int]) -> int:
        return shape[1]

    def _need(self, job: Job) -> Need:
        size = job.shape[1]
        what = f"the inverse of a {size:,} x {size:,} matrix"
        return Need(5 * size**2, what, "Drop columns with another filter first.")

    def _failure(self, status: int, data: Dataset, names: Any) -> str:
        if status & Status.CONSTANT_COLUMN:
            return "Every column of X is constant, so none can be kept."
        return super()._failure(status, data, names)


class _PValues(Fitted):
    """From SciPy: in JAX the tail of F loses its digits when there are many rows."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        if isinstance(model, univariate.ScoredModel):
            return super().read(model, dtype, width, stacked)
        freedoms = np.moveaxis(np.asarray(model.freedoms, FLOAT64), -1, 0)[..., None]
        return special.fdtrc(*freedoms, np.asarray(model.f_statistics, FLOAT64))


class SelectKBest(SupervisedSelector):
    """Keep the k columns that tell most about the target, each on its own.

    Parameters
    ----------
    score_func : "auto", "f_classif", "f_regression", "r_regression" or callable
        The F of an ANOVA over classes, the F of a line, or the correlation, which is ranked by
        its size. "auto" takes one of the first two by the kind of y. scikit-learn's functions
        of these names stand for them. Any other ``score_func(X, y)`` returns scores, or scores
        and p-values.
    k : int or "all"

    Attributes
    ----------
    scores_, pvalues_ : (d,)
        A constant column has score 0 and p-value 1.
    ranking_ : (d,)
        1 for the best. Ties go to the lowest index.
    support_ : (d,) bool
    classes_ : (K,), if y was read as classes
    """

    _core = univariate
    _reads_sparse = True

    scores_ = Fitted()
    pvalues_ = _PValues()
    ranking_ = Fitted()

    def __init__(self, score_func: Any = "auto", *, k: int | str = 10):
        self.score_func = score_func
        self.k = k

    def _score_name(self) -> str | None:
        """None for a function of the user's."""
        if not callable(self.score_func):
            return inputs.choice("score_func, if not a function,", self.score_func, _SCORES)
        known = (
            name for name in _SCORES if getattr(feature_selection, name, None) is self.score_func
        )
        return next(known, None)

    @property
    def _fits_alone(self) -> bool:  # type: ignore[override]
        return self._score_name() is None

    def _target_kind(self) -> str:
        return _SCORES[self._score_name() or "auto"]

    def _count(self, n_features: int) -> int:
        count = n_features if self.k == "all" else inputs.count("k", self.k) or n_features
        if count > n_features:
            text = f"k={count} is greater than n_features={n_features}, so all are kept."
            warnings.warn(text, UserWarning, stacklevel=2)
        return min(count, n_features)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if n_classes == 1:
            raise ValueError("y must have at least 2 classes, but it has only one class.")
        correlation = self._score_name() == "r_regression"
        return {"k": self._count(shape[1]), "n_classes": n_classes, "correlation": correlation}

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        data, schema = super()._dataset(X, y, sample_weight)
        if schema.classes is None and not self._fits_alone:
            data = replace(data, labels=centred_target(data))
        return data, schema

    def _fit_alone(self, data: Dataset, classes: np.ndarray | None, names: Any) -> Any:
        if data.weights is not None:
            raise ValueError("A score_func of your own cannot be given sample_weight.")
        y = data.labels if classes is None else classes[data.labels]
        found = self.score_func(data.x, y)
        scores, pvalues = (
            found if isinstance(found, tuple | list) and len(found) == 2 else (found, None)
        )
        scores, size = np.asarray(scores, FLOAT64), data.x.shape[1]
        if scores.shape != (size,):
            raise ValueError(f"score_func must give {size} scores, got shape {scores.shape}.")
        pvalues = np.full(size, np.nan) if pvalues is None else np.asarray(pvalues, FLOAT64)
        with placement.precision(FLOAT64 if hardware.has_float64() else placement.FLOAT32):
            settings = {"k": self._count(size)}
            return placement.to_host(calls.call(univariate.top, scores, pvalues, settings=settings))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Score the columns of ``X`` (n, d) against ``y`` (n,). Weights are repeat counts."""
        return (self._fit_by_host if self._fits_alone else super().fit)(X, y, sample_weight)
