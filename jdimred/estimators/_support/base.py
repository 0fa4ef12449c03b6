"""The one path from user input to a fitted core model, and from there to results."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from jdimred._numerics import hardware
from jdimred._runtime import buckets, placement, single
from jdimred._runtime.placement import FLOAT32, FLOAT64, AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred.core import FATAL, Status
from jdimred.estimators._support import inputs, messages


@dataclass(frozen=True)
class Schema:
    """What a fit saw of its input, apart from the numbers."""

    n_features: int
    names: np.ndarray | None
    classes: np.ndarray | None
    dtype: np.dtype


def column_names(value: Any) -> np.ndarray | None:
    """A data frame's column names, if they are text."""
    names = list(getattr(value, "columns", ()))
    if names and all(isinstance(name, str) for name in names):
        return np.asarray(names, object)
    return None


def looks_wrong(result: AnyArray) -> bool:
    """Whether a result may come from input that is not finite; cheaper than scanning that."""
    with placement.precision(result.dtype), np.errstate(all="ignore"):
        return not np.isfinite(result.sum()) if result.dtype.kind == "f" else bool(result.min() < 0)


def unusable_rows(x: AnyArray, result: AnyArray, names: Any, gaps: str | None) -> str | None:
    """Why a result that `looks_wrong` is wrong, if it is. A log probability may be -inf."""
    result = np.asarray(result)
    overflowed = (np.isnan(result) if result.dtype.kind == "f" else result < 0).any()
    too_large = f"X has values too large for {placement.result_dtype(x)}." if overflowed else None
    return messages.non_finite(x, None, names, gaps) or too_large


class Estimator(TransformerMixin, BaseEstimator):
    """A core module as a scikit-learn transformer. `Batched` uses the same hooks."""

    _core: ModuleType
    _supervised = False
    _takes_numbers = False
    _fits_alone = False
    model_: Any

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        """The checked keywords of the core's ``fit``, for a table padded to ``shape``."""
        raise NotImplementedError

    def _encode(self, labels: np.ndarray, weights: Any) -> tuple[np.ndarray | None, np.ndarray]:
        """The classes and each row's code; or None and float64 values, for a numeric target."""
        return inputs.encode(labels, weights)

    def _fit_alone(self, data: Dataset, classes: np.ndarray | None, names: Any) -> Any:
        """The model of one member of a batch, if ``_fits_alone``: the host drives such a fit."""
        raise NotImplementedError

    def _check_size(self, n_rows: int, n_features: int) -> None:
        """Refuse a table that is too small or of the wrong shape for these settings."""

    def _is_pairwise(self, n_rows: int) -> bool:
        """Whether the fit works on all pairs of rows."""
        return False

    def _factored(self, shape: tuple[int, int]) -> int:
        """The order of the largest matrix that the fit factors."""
        return min(shape)

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        """The core call for a table. With ``steps=None`` it is not padded."""
        self._check_size(n_rows, n_features)
        pairwise = self._is_pairwise(n_rows)
        if steps is not None:
            n_rows = buckets.for_fit(n_rows, n_features, pairwise, steps)
        shape = (n_rows, n_features)
        settings = self._settings(shape, n_classes)
        return Job(
            self._core.fit,
            settings,
            shape,
            largest_factorisation=self._factored(shape),
            width=n_rows * pairwise,
        )

    def _stricter(self, job: Job, status: int, dtype: np.dtype) -> Job | None:
        """A costlier job that may clear this status, if there is one."""
        if status & Status.UNRESOLVED and dtype == FLOAT32 and hardware.has_float64():
            return job.having(dtype=FLOAT64)
        return None

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        """The number of output columns of a model, or of each in a stack."""
        return model.n_components

    def _trimmed(self, model: Any, width: int) -> Any:
        """The model without most of the zero axes past ``width``."""
        return model

    def _gaps(self) -> str | None:
        """Advice on the setting that handles NaN, if there is one; None if it is in force."""
        return ""

    def _failure(self, status: int, data: Dataset, names: Any) -> str:
        return messages.failure(status, data, names, self._gaps())

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        in_float64 = hardware.has_float64()
        return messages.cautions(int(model.status), data, names, in_float64)

    def _adopt(self, model: Any, schema: Schema, width: int) -> Self:
        self.model_ = self._trimmed(model, width)
        self._dtype, self._n_features_out = schema.dtype, width
        self.n_features_in_ = schema.n_features
        self.__dict__.pop("feature_names_in_", None)
        if schema.names is not None:
            self.feature_names_in_ = schema.names
        if schema.classes is not None:
            self.classes_ = schema.classes
        return self

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        x = inputs.table(X)
        if isinstance(x, jax.core.Tracer):
            raise TypeError("An estimator cannot be fitted under jit or grad; use jdimred.core.")
        weights, classes, codes = inputs.weights(sample_weight, x.shape[:1]), None, None
        if weights is not None and not weights.any():
            raise ValueError(
                messages.failure(Status.TOO_LITTLE_WEIGHT, Dataset(x, None, weights), None)
            )
        if self._supervised:
            labels = inputs.labels(y, len(x))
            inputs.check_labels(labels, weights, self._takes_numbers)
            classes, codes = self._encode(labels, weights)
        schema = Schema(x.shape[1], column_names(X), classes, placement.result_dtype(x))
        return Dataset(x, codes, weights), schema

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of ``X`` (n, d).

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        A fit that fails leaves the estimator as it was.
        """
        data, schema = self._dataset(X, y, sample_weight)
        n_classes = 0 if schema.classes is None else len(schema.classes)
        steps = None if isinstance(data.x, jax.Array) else 1
        job: Job | None = self._job(len(data.x), schema.n_features, n_classes, steps)
        while job is not None:
            model = single.fit(job, data)
            status = int(model.status)
            if status & FATAL:
                raise ValueError(self._failure(status, data, schema.names))
            job = self._stricter(job, status, job.dtype(data.x))
        for category, text in self._cautions(model, data, schema.names):
            warnings.warn(text, category, stacklevel=2)
        if not isinstance(X, jax.Array) and isinstance(data.x, jax.Array):
            model = placement.to_host(model)
        n_present = len(data.x) if data.weights is None else np.count_nonzero(data.weights)
        return self._adopt(model, schema, int(self._widths(model, n_present, schema.n_features)))

    def _adopt_fit_of(self, other: "Estimator") -> Self:
        names = getattr(other, "feature_names_in_", None)
        schema = Schema(other.n_features_in_, names, None, other._dtype)
        return self._adopt(other.model_, schema, other._n_features_out)

    def _input_width(self, model: Any, inverse: bool) -> int:
        """The columns that the core expects; more than the user's if the model is padded."""
        return [*placement.locations(model).values()][-1].shape[-1]

    def _evaluate(self, function: Callable[..., Any], table: AnyArray, inverse: bool) -> AnyArray:
        return single.apply(function, self.model_, table, inverse)

    def _apply(self, function: Callable[..., Any], X: Any, inverse: bool = False) -> AnyArray:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        names = None if inverse else getattr(self, "feature_names_in_", None)
        if not inverse and (names is not None or hasattr(X, "columns")):
            validate_data(self, X, reset=False, skip_check_array=True)
        x = inputs.table(X)
        expected = self._n_features_out if inverse else self.n_features_in_
        if x.shape[1] != expected:
            raise ValueError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting "
                f"{expected} features as input."
            )
        table = placement.resized(x, 1, self._input_width(self.model_, inverse))
        result = self._evaluate(function, table, inverse)
        if isinstance(result, jax.core.Tracer):
            return result
        if looks_wrong(result) and (reason := unusable_rows(x, result, names, self._gaps())):
            raise ValueError(reason)
        return result if isinstance(X, jax.Array) else np.require(result, requirements="W")

    def transform(self, X: Any) -> AnyArray:
        """Project the rows of ``X`` (n, d)."""
        return placement.resized(self._apply(self._core.transform, X), 1, self._n_features_out)

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # A pickled JAX array would lose its float64 where x64 is off.
        state = dict(super().__getstate__())
        return state | {"model_": placement.to_host(self.model_)} if "model_" in state else state


class Invertible(Estimator):
    def inverse_transform(self, X: Any) -> AnyArray:
        """Map the output of `transform` back to the space of the training rows."""
        return self._apply(self._core.inverse_transform, X, inverse=True)


class Density(Estimator):
    def score_samples(self, X: Any) -> AnyArray:
        """The Gaussian log likelihood of each row, in the data's units."""
        return self._apply(self._core.score_samples, X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(np.asarray(self.score_samples(X)).mean(dtype=np.float64))
