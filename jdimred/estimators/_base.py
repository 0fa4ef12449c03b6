"""The one path from user input to a fitted core model, and from there to results."""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, validate_data

from jdimred._numerics.models import FATAL, Status
from jdimred._runtime import executor
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, Settings, require_memory
from jdimred._tables import linear, placement, shards
from jdimred._tables.placement import FLOAT64, AnyArray
from jdimred.estimators import _inputs as inputs, _messages as messages

Class = TypeVar("Class", bound=type)

ESTIMATORS: dict[str, Any] = {}
# A device table up to this size is copied into a bucket. Its own program would save nothing.
_SMALL_CELLS = 1 << 20


@dataclass_transform()
def estimator(
    method: Method, unused: Settings | None = None, refused: Settings | None = None
) -> Callable[[Class], Class]:
    """Register a class as the estimator of ``method``. Its annotated fields are its settings.

    Further keywords of the class that it replaces come with their defaults: the ``unused`` only
    tune that one's solver, and the ``refused`` would change the result.
    """

    def register(cls: Any) -> Any:
        cls._method, ESTIMATORS[method.name] = method, cls
        cls._unused, cls._refused = unused or {}, refused or {}
        further = cls._unused | cls._refused
        cls.__annotations__ = inspect.get_annotations(cls) | dict.fromkeys(further, Any)
        for name, default in further.items():
            setattr(cls, name, field(default=default, kw_only=True))
        return dataclass(cls, repr=False, eq=False)

    return register


@dataclass(frozen=True)
class Schema:
    """What a fit saw of its input. ``is_vector`` says that a numeric target had one axis."""

    n_features: int
    names: np.ndarray | None
    classes: np.ndarray | None
    dtype: np.dtype
    n_targets: int = 0
    is_vector: bool = False

    @property
    def n_classes(self) -> int:
        return 0 if self.classes is None else len(self.classes)


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


class Fitted:
    """The attribute ``name_``: the model's field ``name`` or ``of``, or ``compute(model)``.

    ``axis``, counted from the end, runs over components and is cut to ``n_components_``.
    """

    def __init__(
        self, compute: Callable[[Any], Any] | None = None, axis: int | None = None, of: str = ""
    ):
        self.compute, self.axis, self.of = compute, axis, of

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        if self.compute is None:
            value = getattr(model, self.of or self.name.removesuffix("_"))
        else:
            value = executor.derive(self.compute, model, stacked)
        value = placement.cast(value, dtype)
        if self.axis is None:
            return value
        with placement.precision(dtype):
            return placement.resized(value, self.axis, width)

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if not estimator.__sklearn_is_fitted__():
            raise NotFittedError(f"Call fit before reading {self.name}.")
        value = self.read(estimator.model_, estimator._dtype, estimator._n_features_out)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def __set__(self, estimator: Any, value: Any) -> None:
        """Write through to the model, as flipping a component's sign by hand expects."""
        target = self.__get__(estimator)
        stored = getattr(estimator.model_, self.name.removesuffix("_"), None)
        if not isinstance(stored, np.ndarray) or not np.shares_memory(target, stored):
            raise AttributeError(f"{self.name} is computed from the model and cannot be set.")
        target[...] = value


class Estimator(TransformerMixin, BaseEstimator):
    """A `Method` as a scikit-learn transformer. A subclass has to supply only `_settings`."""

    # A saved file holds the public attributes, and these private ones under fixed names.
    _saved: ClassVar = {"n_outputs": "_n_features_out", "n_targets": "_n_targets"}
    _saved |= {"dtype": "_dtype", "stream": "_stream", "is_vector": "_is_vector"}
    _method: Method
    _refused: ClassVar[Settings] = {}
    _n_targets, _is_vector = 0, False
    # Whether `_fit_alone` is the fit: the host drives it, so a batch is fitted member by member.
    _fits_alone = False
    # The setting that handles NaN, for the error message; None if it is in force.
    _missing_advice: str | None = ""
    model_: Any

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        """The checked keywords of the core's ``fit``, for a table padded to ``shape``."""
        raise NotImplementedError

    def _check_arguments(self) -> None:
        for name, default in self._refused.items():
            value = getattr(self, name)
            is_plain = isinstance(value, str | numbers.Number | dict | None)
            if repr(value) != repr(default) and not (
                is_plain and value in (default, default or {})
            ):
                kind = type(self).__name__
                raise ValueError(f"{kind} has no {name}={value!r:.40}; leave it at {default!r}.")

    def _table(self, X: Any, may_be_sparse: bool = True) -> AnyArray:
        if self._method.densifies and inputs.is_sparse(X):
            x = inputs.sparse_table(X)
            way = "Reduce it first with TruncatedSVD."
            require_memory(Need(3 * math.prod(x.shape), "a dense copy of X", way), x.dtype)
            return x.toarray()
        return inputs.table(X, self._method.reads_sparse and may_be_sparse)

    def _check_size(self, n_rows: int, n_features: int) -> None:
        """Refuse a table that is too small or of the wrong shape for these settings."""

    def _check_table(self, x: AnyArray) -> None:
        """Refuse a table that is not what the method takes it for."""

    def _is_nested(self) -> bool:
        """Whether a model of fewer components is a part of this one."""
        return self._method.truncate is not None

    def _fit_alone(self, data: Dataset, schema: Schema) -> Any:
        raise NotImplementedError

    def _target_kind(self, y: Any) -> str:
        """The `Method.target` that applies to this ``y``."""
        return self._method.target

    def _encode(self, y: np.ndarray, weights: Any, categorical: bool) -> tuple[Any, Any]:
        """The classes and each row's code, or None and float64 numbers."""
        return (None, y) if self._method.target == "numbers" else inputs.encode(y, weights)

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        """The core call for a table. ``steps`` is as in `placement.round_up`; None pads nothing.

        ``pairwise`` says that the fit works on all pairs of rows.
        """
        self._check_size(n_rows, schema.n_features)
        if steps is not None:
            n_rows = placement.bucket_for_fit(n_rows, schema.n_features, pairwise, steps)
        shape, takes_y = (n_rows, schema.n_features), self._method.target != "none"
        settings = self._settings(shape, schema.n_classes)
        settings |= {"n_targets": schema.n_targets} if schema.n_targets else {}
        job = Job(self._method, settings, shape, schema.dtype, takes_y, width=n_rows * pairwise)
        return replace(job, largest_factorisation=min(shape))

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        """The number of output columns of a model, or of each in a stack."""
        return model.n_components

    def _trimmed(self, model: Any, width: int) -> Any:
        """The model with its axes cut to ``width``, if it may hold many more that are zero."""
        return model

    def _cut(self, model: Any, width: int, *others: str) -> Any:
        """The model with ``width`` axes in the fields behind attributes, and in the ``others``."""
        axes = dict.fromkeys(others, -1)
        for name, own in inspect.getmembers(type(self), lambda own: isinstance(own, Fitted)):
            axes |= {name.removesuffix("_"): own.axis} if own.axis and not own.compute else {}
        with placement.precision(executor.model_dtype(model)):
            cut = {own: placement.resized(getattr(model, own), axes[own], width) for own in axes}
            return replace(model, **{name: part.copy() for name, part in cut.items()})

    def _failure(self, status: int, data: Dataset, names: Any) -> str | ValueError:
        return messages.failure(status, data, names, self._missing_advice)

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        return messages.cautions(int(model.status), data, names)

    def _require_usable(self, status: int, data: Dataset, names: Any) -> None:
        if status & FATAL:
            reason = self._failure(status, data, names)
            raise ValueError(reason) if isinstance(reason, str) else reason

    def _accept(self, model: Any, data: Dataset, schema: Schema, n_rows: Any) -> Self:
        """Report the model's status: raise if it is fatal, or else warn, and keep the model."""
        self._require_usable(int(model.status), data, schema.names)
        for category, text in self._cautions(model, data, schema.names):
            warnings.warn(text, category, stacklevel=4)
        return self._adopt(model, schema, int(self._widths(model, n_rows, schema.n_features)))

    def _adopt(self, model: Any, schema: Schema, width: int) -> Self:
        if int(model.status) & Status.TIED:
            # It only concerns derivatives, which an estimator does not have.
            model = replace(model, status=model.status ^ np.asarray(Status.TIED, np.int32))
        self.model_ = self._trimmed(model, width)
        self._n_features_out = width
        self._describe(schema)
        return self

    def _adopt_fit(self, other: "Estimator") -> Self:
        self.__dict__.pop("_stream", None)
        return self._adopt(other.model_, other._schema(), other._n_features_out)

    def _describe(self, schema: Schema) -> None:
        self._dtype, self.n_features_in_ = schema.dtype, schema.n_features
        optional: Any = {"feature_names_in_": schema.names, "classes_": schema.classes}
        optional |= {"_n_targets": schema.n_targets or None, "_is_vector": schema.is_vector or None}
        for name, value in optional.items():
            self.__dict__.pop(name, None)
            if value is not None:
                setattr(self, name, value)

    def _schema(self) -> Schema:
        names, classes = (vars(self).get(name) for name in ("feature_names_in_", "classes_"))
        target = self._n_targets, self._is_vector
        return Schema(self.n_features_in_, names, classes, self._dtype, *target)

    def _dataset(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Schema]:
        self._check_arguments()
        x = self._table(X)
        if isinstance(x, jax.core.Tracer):
            raise TypeError("An estimator cannot be fitted under jit or grad; use jdimred.core.")
        self._check_table(x)
        weights, kind = inputs.weights(sample_weight, x.shape[:1]), self._target_kind(y)
        classes = values = None
        if kind != "none":
            given = inputs.target_vector(kind, y, x.shape[0], weights)
            classes, values = self._encode(given, weights, inputs.is_categorical(y))
        names, n_targets = inputs.column_names(X), given.shape[1] if kind == "numbers" else 0
        is_vector = n_targets == 1 and np.asarray(y).ndim == 1
        schema = Schema(x.shape[1], names, classes, placement.result_dtype(x), n_targets, is_vector)
        return Dataset(x, values, weights), schema

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of ``X`` (n, d), and to the target ``y`` if the method has one.

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        A fit that fails leaves the estimator as it was.
        """
        return self._fit(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **extra: Any) -> Self:
        data, schema = self._dataset(X, y, sample_weight)
        if not data.n_present:
            self._require_usable(Status.TOO_LITTLE_WEIGHT, data, schema.names)
        with executor.on_device_of(data.x):
            model = (self._fit_alone if self._fits_alone else self._fitted)(data, schema, **extra)
        if not isinstance(X, jax.Array) and isinstance(data.x, jax.Array):
            model = placement.to_host(model)
        elif self._fits_alone and isinstance(X, jax.Array):
            with placement.precision(FLOAT64):
                model = jax.device_put(model, next(iter(X.devices())))
        self._accept(model, data, schema, data.n_present)
        self._note_positions(X)
        self.__dict__.pop("_stream", None)
        return self

    def _note_positions(self, X: Any) -> None:
        """Remember columns that are named by numbers, such as wavelengths, for figures."""
        self.__dict__.pop("feature_positions_", None)
        labels = np.asarray(X.columns) if hasattr(X, "iloc") else np.arange(0)
        if labels.dtype.kind in "fiu" and not np.array_equal(labels, np.arange(len(labels))):
            self.feature_positions_ = labels

    def _fitted(self, data: Dataset, schema: Schema) -> Any:
        x, n_rows = data.x, data.x.shape[0]
        is_copied = isinstance(x, np.ndarray)
        if isinstance(x, jax.Array) and not shards.is_sharded(x):
            is_copied = self._job(n_rows, schema, None).cells <= _SMALL_CELLS
        job = self._job(n_rows, schema, 1 if is_copied else None)
        job = job.for_sparse() if issparse(x) else job.for_table(x) if data.weights is None else job
        job.require_memory()
        job = job.in_buckets(n_rows, is_copied)
        return executor.cut(executor.settle_one(job, lambda job: executor.fit(job, data)), job)

    def _derived(self, compute: Callable[[Any], Any]) -> AnyArray:
        check_is_fitted(self)
        return placement.cast(executor.derive(compute, self.model_), self._dtype)

    def _input_width(self, model: Any, inverse: bool) -> int | None:
        """The columns that the core expects, which are more than the user's if it is padded."""
        places = [*placement.locations(model).values()]
        return places[-1].shape[-1] if places else None

    def _evaluate(self, verb: str, table: AnyArray) -> AnyArray:
        inverse = verb == "inverse_transform"
        if not inverse and linear.applies_to(table, self.model_):
            model = placement.to_host(self.model_) if issparse(table) else self.model_
            if found := self._method.as_linear(model, verb, table):
                return found(table, self._n_features_out)
        function = getattr(self._method.core, verb)
        return executor.apply(function, self.model_, table, inverse, self._method.padding)

    def _checked(self, X: Any, inverse: bool) -> AnyArray:
        """The table of ``X``, if it has the columns that were fitted."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        fitted: Any = vars(self).get("feature_names_in_")
        given = inputs.column_names(X)
        named = fitted is not None or hasattr(X, "columns")
        if not inverse and named and (given is None or not np.array_equal(given, fitted)):
            # For scikit-learn's own warning or message.
            validate_data(self, X, reset=False, skip_check_array=True)
        x = self._table(X, not inverse)
        expected = self._n_features_out if inverse else self.n_features_in_
        if x.shape[1] != expected:
            raise self._wrong_width(x.shape[1], expected)
        return x

    def _wrong_width(self, found: int, expected: int) -> ValueError:
        wanted = f"{type(self).__name__} is expecting {expected} features as input"
        return ValueError(f"X has {found} features, but {wanted}.")

    def _apply(self, verb: str, X: Any) -> AnyArray:
        inverse = verb == "inverse_transform"
        x = self._checked(X, inverse)
        names = None if inverse else getattr(self, "feature_names_in_", None)
        width = self._input_width(self.model_, inverse) or x.shape[1]
        result = self._evaluate(verb, placement.resized(x, 1, width))
        if isinstance(result, jax.core.Tracer):
            return result
        is_suspect, advice = messages.looks_wrong(result), self._missing_advice
        if is_suspect and (reason := messages.unusable_rows(x, result, names, advice)):
            raise reason
        if isinstance(X, np.ndarray):
            return result
        if hasattr(X, "nse"):
            with placement.precision(result.dtype):
                return jax.device_put(result, X.data.sharding)
        return result if isinstance(X, jax.Array) else np.require(result, requirements="W")

    def transform(self, X: Any) -> AnyArray:
        """Project the rows of ``X`` (n, d)."""
        return placement.resized(self._apply("transform", X), 1, self._n_features_out)

    def __dir__(self) -> list[str]:
        # scikit-learn reads every attribute here, and some of ours are costly to compute.
        fitted = self.__sklearn_is_fitted__()
        names = (name for name in object.__dir__(self) if name != "_n_features_out")
        return [own for own in names if (fitted if _is_fitted_name(own) else hasattr(self, own))]

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = self._method.reads_sparse or self._method.densifies
        tags.input_tags.allow_nan = self._missing_advice is None
        tags.target_tags.required = self._target_kind(None) != "none"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # A pickled JAX array would lose its float64 where x64 is off.
        state = dict(super().__getstate__())
        return state | {"model_": placement.to_host(self.model_)} if "model_" in state else state


class Invertible(Estimator):
    def inverse_transform(self, X: Any) -> AnyArray:
        """Map the output of `transform` back to the space of the training rows."""
        return self._apply("inverse_transform", X)


class Density(Estimator):
    def score_samples(self, X: Any) -> AnyArray:
        """The Gaussian log likelihood of each row, in the data's units."""
        return self._apply("score_samples", X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`, over the rows that have a cell."""
        return float(np.nanmean(placement.to_numpy(self.score_samples(X)), dtype=np.float64))


class Projection(ClassNamePrefixFeaturesOutMixin, Estimator):
    """An estimator whose outputs are axes."""

    @property
    def n_components_(self) -> int:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("Call fit before reading n_components_.")
        return self._n_features_out
