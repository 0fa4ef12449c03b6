"""The one path from user input to a fitted core model, and from there to results."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from jdimred._numerics import hardware
from jdimred._runtime import buckets, memory, placement, single
from jdimred._runtime.memory import Need
from jdimred._runtime.placement import FLOAT32, FLOAT64, AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred._runtime.tables import blocks, host_maps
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
    # An Arrow table's ``columns`` are its data, which must not be converted.
    if not isinstance(next(iter(getattr(value, "columns", ())), None), str):
        return None
    names = np.array(value.columns, object)
    return names if all(isinstance(name, str) for name in names) else None


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def looks_wrong(result: AnyArray) -> bool:
    """Whether a result may come from input that is not finite; cheaper than scanning that."""
    is_real = result.dtype.kind == "f"
    if isinstance(result, np.ndarray):
        return not blocks.all_finite(result) if is_real else bool(result.min() < 0)
    with placement.precision(result.dtype), np.errstate(all="ignore"):
        return not np.isfinite(result.sum()) if is_real else bool(result.min() < 0)


def unusable_rows(x: AnyArray, result: AnyArray, names: Any, gaps: str | None) -> Exception | None:
    """Why a result that `looks_wrong` is wrong, if it is. A log probability may be -inf."""
    result = placement.to_numpy(result)
    lost: Any = np.isnan(result) if result.dtype.kind == "f" else result < 0
    lost = lost.reshape(len(lost), -1).any(axis=1)
    overflowed = (lost & ~messages.rows_with_gaps(x) if gaps is None else lost).any()
    too_large = ValueError(f"X has values too large for {placement.result_dtype(x)}.")
    return messages.non_finite(x, None, names, gaps) or (too_large if overflowed else None)


class Estimator(TransformerMixin, BaseEstimator):
    """A core module as a scikit-learn transformer. `Batched` uses the same hooks."""

    _core: ModuleType
    _supervised = False
    _takes_numbers = False
    _fits_alone = False
    _reads_sparse = False
    _needs_rows = True
    model_: Any

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        """The checked keywords of the core's ``fit``, for a table padded to ``shape``."""
        raise NotImplementedError

    def _encode(
        self, labels: np.ndarray, weights: Any, categorical: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """The classes and each row's code; or None and float64 values, for a numeric target."""
        return inputs.encode(labels, weights)

    def _uses_labels(self, y: Any) -> bool:
        """Whether an estimator that needs no target reads this one."""
        return False

    def _fit_alone(self, data: Dataset, classes: np.ndarray | None, names: Any) -> Any:
        """The model of one member of a batch, if ``_fits_alone``: the host drives such a fit."""
        raise NotImplementedError

    def _check_size(self, n_rows: int, n_features: int) -> None:
        """Refuse a table that is too small or of the wrong shape for these settings."""

    def _check_table(self, x: AnyArray) -> None:
        """Refuse a table that is not what the method takes it for."""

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
        inexact = status & (Status.UNRESOLVED | Status.NOT_CONVERGED)
        if inexact and dtype == FLOAT32 and hardware.has_float64():
            return job.having(dtype=FLOAT64)
        return None

    def _rescue(self, job: Job, status: int) -> Job | None:
        """Another job for a table that this one found fatal, if there is one."""
        return None

    def _need(self, job: Job) -> Need:
        """The memory that the job cannot do without."""
        return Need()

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
        return messages.cautions(int(model.status), data, names, self._unresolved(model, data))

    def _unresolved(self, model: Any, data: Dataset) -> str:
        """What to say of ``Status.UNRESOLVED`` when no stricter job is left."""
        if not hardware.has_float64():
            return "The weakest axes are lost in float32, and this device has no float64."
        return (
            "The weakest axes are inexact or zero: beside the strongest they are lost in rounding, "
            "and a more careful fit would not help or does not fit in memory. Look for wild values "
            "or columns of very different spread, or ask for fewer axes."
        )

    def _adopt(self, model: Any, schema: Schema, width: int) -> Self:
        if int(model.status) & Status.TIED:
            # It only concerns derivatives, which an estimator does not have.
            model = replace(model, status=model.status ^ np.asarray(Status.TIED, np.int32))
        self.model_ = self._trimmed(model, width)
        self._n_features_out = width
        self._describe(schema)
        return self

    def _describe(self, schema: Schema) -> None:
        self._dtype, self.n_features_in_ = schema.dtype, schema.n_features
        self.__dict__.pop("feature_names_in_", None)
        if schema.names is not None:
            self.feature_names_in_ = schema.names
        if schema.classes is not None:
            self.classes_ = schema.classes

    def _schema(self) -> Schema:
        names, classes = (vars(self).get(name) for name in ("feature_names_in_", "classes_"))
        return Schema(self.n_features_in_, names, classes, self._dtype)

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        x = inputs.table(X, self._reads_sparse)
        if isinstance(x, jax.core.Tracer):
            raise TypeError("An estimator cannot be fitted under jit or grad; use jdimred.core.")
        self._check_table(x)
        weights, classes, codes = inputs.weights(sample_weight, x.shape[:1]), None, None
        if self._needs_rows and weights is not None and not weights.any():
            raise ValueError(
                messages.failure(Status.TOO_LITTLE_WEIGHT, Dataset(x, None, weights), None)
            )
        if self._supervised:
            labels = inputs.labels(y, x.shape[0])
            inputs.check_labels(labels, weights, self._takes_numbers)
            classes, codes = self._encode(labels, weights, inputs.is_categorical(y))
        schema = Schema(x.shape[1], column_names(X), classes, placement.result_dtype(x))
        return Dataset(x, codes, weights), schema

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of ``X`` (n, d).

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        A fit that fails leaves the estimator as it was.
        """
        data, schema = self._dataset(X, y, sample_weight)
        model = self._fitted(data, schema)
        self._warn(model, data, schema.names)
        if not isinstance(X, jax.Array) and isinstance(data.x, jax.Array):
            model = placement.to_host(model)
        width = int(self._widths(model, data.n_present, schema.n_features))
        return self._adopt(model, schema, width)

    def _fitted(self, data: Dataset, schema: Schema) -> Any:
        n_classes = 0 if schema.classes is None else len(schema.classes)
        steps = 1 if isinstance(data.x, np.ndarray) else None
        first = self._job(data.x.shape[0], schema.n_features, n_classes, steps)
        first = replace(first, sparse=issparse(data.x))
        memory.require(self._need(first), first.dtype(data.x))
        job: Job | None = first
        while job is not None:
            model = single.fit(job, data)
            job = self._retry(job, int(model.status), data.x)
        if int(model.status) & Status.NON_FINITE and (
            error := self._non_finite(data, schema.names)
        ):
            raise error
        if int(model.status) & FATAL:
            raise ValueError(self._failure(int(model.status), data, schema.names))
        return model

    def _non_finite(self, data: Dataset, names: Any) -> Exception | None:
        return messages.non_finite(data.x, data.weights, names, self._gaps())

    def _retry(self, job: Job, status: int, x: AnyArray) -> Job | None:
        """The job to run next, if this status calls for one and it fits in memory."""
        if status & FATAL:
            return self._rescue(job, status)
        stricter = self._stricter(job, status, job.dtype(x)) if status else None
        fits = stricter is not None and memory.fits(self._need(stricter), stricter.dtype(x))
        return stricter if fits else None

    def _warn(self, model: Any, data: Dataset, names: Any) -> None:
        for category, text in self._cautions(model, data, names):
            warnings.warn(text, category, stacklevel=3)

    def _adopt_fit_of(self, other: "Estimator") -> Self:
        return self._adopt(other.model_, other._schema(), other._n_features_out)

    def _input_width(self, model: Any, inverse: bool) -> int:
        """The columns that the core expects; more than the user's if the model is padded."""
        return [*placement.locations(model).values()][-1].shape[-1]

    def _projection(self, function: Callable[..., Any], model: Any) -> Any:
        """The centre and axes of a model on the host, if ``function`` is a projection."""
        if function is self._core.transform and hasattr(self._core, "projection"):
            return None if getattr(model, "allows_gaps", False) else self._core.projection(model)
        return None

    def _score_std(self, model: Any) -> Any:
        """The standard deviation of the scores, against which their rounding is judged."""
        return 1.0

    def _on_host(self, function: Callable[..., Any], model: Any, table: Any) -> np.ndarray | None:
        """``function`` of a host table, if it is simple enough to need no compiled program."""
        projection = self._projection(function, model)
        if projection is None:
            return None
        centre, axes = projection
        return host_maps.project(
            table, centre, axes[: self._n_features_out], self._score_std(model)
        )

    def _evaluate(self, function: Callable[..., Any], table: AnyArray, inverse: bool) -> AnyArray:
        if not inverse and host_maps.applies_to(table, self.model_):
            model = placement.to_host(self.model_) if issparse(table) else self.model_
            if (result := self._on_host(function, model, table)) is not None:
                return result
        return single.apply(function, self.model_, table, inverse)

    def _checked(self, X: Any, inverse: bool) -> AnyArray:
        """The table of ``X``, if it has the columns that were fitted."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        fitted: Any = vars(self).get("feature_names_in_")
        given = column_names(X)
        named = fitted is not None or hasattr(X, "columns")
        if not inverse and named and (given is None or not np.array_equal(given, fitted)):
            # For scikit-learn's own warning or message.
            validate_data(self, X, reset=False, skip_check_array=True)
        x = inputs.table(X, self._reads_sparse and not inverse)
        expected = self._n_features_out if inverse else self.n_features_in_
        if x.shape[1] != expected:
            raise ValueError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting "
                f"{expected} features as input."
            )
        return x

    def _apply(self, function: Callable[..., Any], X: Any, inverse: bool = False) -> AnyArray:
        x = self._checked(X, inverse)
        names = None if inverse else getattr(self, "feature_names_in_", None)
        table = placement.resized(x, 1, self._input_width(self.model_, inverse))
        result = self._evaluate(function, table, inverse)
        if isinstance(result, jax.core.Tracer):
            return result
        if looks_wrong(result) and (reason := unusable_rows(x, result, names, self._gaps())):
            raise reason
        if isinstance(X, np.ndarray):
            return result
        if hasattr(X, "nse"):
            with placement.precision(result.dtype):
                return jax.device_put(result, X.data.sharding)
        return result if isinstance(X, jax.Array) else np.require(result, requirements="W")

    def transform(self, X: Any) -> AnyArray:
        """Project the rows of ``X`` (n, d)."""
        return placement.resized(self._apply(self._core.transform, X), 1, self._n_features_out)

    def __dir__(self) -> list[str]:
        # scikit-learn reads every attribute here, and some of ours are costly to compute.
        fitted = self.__sklearn_is_fitted__()
        names = (name for name in object.__dir__(self) if name != "_n_features_out")
        return [
            name for name in names if (fitted if _is_fitted_name(name) else hasattr(self, name))
        ]

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = self._reads_sparse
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
        """The mean of `score_samples`, over the rows that have a cell."""
        return float(np.nanmean(placement.to_numpy(self.score_samples(X)), dtype=np.float64))
