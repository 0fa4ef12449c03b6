"""Selectors that need no model: `VarianceThreshold`, `SelectKBest` and `VIFSelector`."""

import warnings
from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np
from scipy import special
from sklearn import feature_selection

from jdimred._numerics.models import Status
from jdimred._numerics.tuning import current
from jdimred._runtime.driver import in_stages
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, skipping_nan
from jdimred._tables import placement
from jdimred._tables.placement import FLOAT64, AnyArray
from jdimred.core.selection import collinearity, univariate, variance
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Fitted, Schema, estimator
from jdimred.estimators.selection._base import Selector, Steps, SupervisedSelector, centred_target

_SCORES = {"auto": "auto", "f_classif": "classes"}
_SCORES |= dict.fromkeys(("f_regression", "r_regression"), "numeric")
_STANDARDISED = "Standardising makes every variance 1, which leaves nothing to choose by."


@estimator(Method("VarianceThreshold", variance, reads_sparse=True, retry=skipping_nan))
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.VarianceThreshold(0.2).fit(X).get_support(indices=True)
    array([0, 2, 3])
    """

    threshold: float = 0.0
    _: KW_ONLY
    scale: str | None = None

    _missing_advice = None

    variances_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if self.scale is True or str(self.scale).startswith(("st", "z")):
            raise ValueError(f'{_STANDARDISED} Use scale="range" to make columns comparable.')
        by_range = inputs.choice("scale", self.scale, (None, "range")) is not None
        return {"threshold": inputs.real("threshold", self.threshold, 0), "by_range": by_range}

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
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


def _inverse_need(job: Job) -> Need:
    what = f"the inverse of a {job.shape[1]:,} x {job.shape[1]:,} matrix"
    return Need(5 * job.shape[1] ** 2, what, "Drop columns with another filter first.")


@estimator(Method("VIFSelector", collinearity, memory_needed=_inverse_need))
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.VIFSelector().fit(X).get_support(indices=True)
    array([0, 1, 3])
    """

    threshold: float = 10.0

    vif_ = Fitted()
    order_ = Steps("order", -1)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        # The columns in question are those that float32 cannot invert.
        dtype = FLOAT64 if current().has_float64 else None
        return {"threshold": inputs.real("threshold", self.threshold, 1), "dtype": dtype}

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        return replace(super()._job(n_rows, schema, steps), largest_factorisation=schema.n_features)

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
        if status & Status.CONSTANT_COLUMN:
            return "Every column of X is constant, so none can be kept."
        return super()._failure(status, data, names)


class _PValues(Fitted):
    """From SciPy: in JAX the tail of F loses its digits when there are many rows."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        if isinstance(model, univariate.ScoredModel):
            return super().read(model, dtype, width, stacked)
        dofs = np.moveaxis(np.asarray(model.dofs, FLOAT64), -1, 0)[..., None]
        return special.fdtrc(*dofs, np.asarray(model.f_statistics, FLOAT64))


@estimator(Method("SelectKBest", univariate, "either", reads_sparse=True))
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.SelectKBest(k=2).fit(X, y).get_support(indices=True)
    array([2, 3])
    """

    score_func: Any = "auto"
    _: KW_ONLY
    k: int | str = 10

    scores_ = Fitted()
    pvalues_ = _PValues()
    ranking_ = Fitted()

    def _score_name(self) -> str | None:
        """None for a function of the user's."""
        if not callable(self.score_func):
            return inputs.choice("score_func, if not a function,", self.score_func, _SCORES)
        known = (own for own in _SCORES if getattr(feature_selection, own, None) is self.score_func)
        return next(known, None)

    @property
    def _fits_alone(self) -> bool:  # type: ignore[override]
        return self._score_name() is None

    def _wanted_target(self) -> str:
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

    def _fit_alone(self, data: Dataset, schema: Schema) -> Any:
        if data.weights is not None:
            raise ValueError("A score_func of your own cannot be given sample_weight.")
        y = data.labels if schema.classes is None else schema.classes[data.labels]
        found = self.score_func(data.x, y)
        is_pair = isinstance(found, tuple | list) and len(found) == 2
        scores, pvalues = found if is_pair else (found, None)
        scores, size = np.asarray(scores, FLOAT64), data.x.shape[1]
        if scores.shape != (size,):
            raise ValueError(f"score_func must give {size} scores, got shape {scores.shape}.")
        pvalues = np.full(size, np.nan) if pvalues is None else np.asarray(pvalues, FLOAT64)
        with placement.precision(placement.widest_dtype()), in_stages():
            return placement.to_host(univariate.top(scores, pvalues, k=self._count(size)))
