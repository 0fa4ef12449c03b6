"""`Batched`: fitting many datasets, reading their attributes, and applying their models."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from jdimred._runtime import batches, executor
from jdimred._runtime.batches import Batch
from jdimred._runtime.executor import Group
from jdimred._tables import placement
from jdimred.estimators import _messages as messages, _streams
from jdimred.estimators._base import Estimator, Fitted, Schema
from jdimred.estimators.batched import groups as grouped, members as reading
from jdimred.estimators.batched.members import Members
from jdimred.estimators.discriminant import decode

_FILLERS = {"f": np.nan, "i": -1, "b": False}


def _has(method: str) -> Any:
    return available_if(lambda self: hasattr(self.estimator, method))


class BatchFit(BaseEstimator):
    _saved: ClassVar = {"groups": "_groups", "schema": "_schema", "template": "_template"}
    _saved |= {"n_inputs": "_n_columns", "n_outputs": "_widths", "stream": "_stream"}
    _device: Any = None

    def __init__(self, estimator: Estimator):
        self.estimator = estimator

    def fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Fit every dataset. Only bad settings, or a batch with no good dataset, raise."""
        if not isinstance(self.estimator, Estimator):
            raise TypeError(f"Batched needs a jdimred estimator, got {self.estimator!r}.")
        return self._fit(clone(self.estimator), reading.read_tables(xs), ys, sample_weight)

    @_has("fit_correlation")
    def fit_correlation(self, matrices: Any, n_samples: Any) -> Self:
        """Fit each correlation matrix. ``n_samples`` is one number, or one for each."""
        members = reading.read_tables(matrices)
        sizes = list(np.broadcast_to(np.asarray(n_samples, float), len(members)))
        weights = list(map(np.full, members.shapes[:, 0], sizes))
        return self._fit(self.estimator._for_matrices(), members, None, weights)

    def _fit(self, template: Estimator, members: Members, ys: Any, sample_weight: Any) -> Self:
        columns = self._common_columns(members)
        batch, schema = reading.read_batch(members, ys, sample_weight, template, columns)
        with executor.on_device_of(members.xs):  # type: ignore[arg-type]
            groups, cautions = grouped.fit_groups(template, members, batch, schema)
        if members.device is None and isinstance(members.xs, jax.Array):
            groups = placement.to_host(groups)
        self.__dict__.pop("_stream", None)
        self._device, self._n_columns = members.device, members.shapes[:, 1]
        self._adopt(template, groups, schema, reading.count_present(members, batch))
        self._report(members.errors, cautions)
        return self

    @_has("partial_fit")
    def partial_fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Add one chunk to each dataset. The models are solved for when they are first used.

        A bad chunk costs a warning, and leaves its dataset as it was.
        """
        with _streams.lock_of(self):
            return self._add(clone(self.estimator), reading.read_tables(xs), ys, sample_weight)

    def _add(self, template: Any, members: Members, ys: Any, sample_weight: Any) -> Self:
        stream = vars(self).get("_stream")
        if stream is None and self.__sklearn_is_fitted__():
            fitted: Any = {i: self[i] for i in range(len(self)) if i not in self.errors_}
            stream = grouped.stream_of_fitted(fitted, len(self))
        if stream is None:
            columns = self._common_columns(members)
        else:
            columns = stream.schema.n_features, stream.schema.names
            self._require_count(members, len(stream.n_rows))
            members.require(*columns)
        chunks = grouped.stream_of_chunks(template, members, ys, sample_weight, columns)
        joined = _streams.joined(stream, chunks)
        messages.report(members.errors, len(members), "had their chunk refused")
        for stale in ("failed_", "errors_"):
            self.__dict__.pop(stale, None)
        self._stream = joined
        return self

    def _solve(self) -> None:
        template, stream = clone(self.estimator), self._stream
        groups, cautions, errors = grouped.solve_streams(template, stream)
        self._device, self._n_columns = None, np.full(len(stream.n_rows), stream.schema.n_features)
        self._adopt(template, groups, stream.schema, stream.n_rows)
        self._report(errors, cautions)

    def _adopt(self, template: Any, groups: list[Group], schema: Schema, n_present: Any) -> None:
        widths = np.zeros(len(n_present), int)
        for models, served, places in groups:
            rows = np.zeros(len(models.status), int)
            rows[places] = n_present[served]
            own = template._widths(models, rows, schema.n_features)
            widths[served] = np.broadcast_to(own, rows.shape)[places]
        models = (template._trimmed(own.models, int(widths[own.members].max())) for own in groups)
        self._groups = [Group(cut, *own[1:]) for cut, own in zip(models, groups, strict=True)]
        self._schema, self._template, self._widths = schema, clone(self.estimator), widths

    def _report(self, errors: dict[int, str], cautions: dict[int, str]) -> None:
        self.errors_ = dict(sorted(errors.items()))
        self.failed_ = np.array(list(self.errors_), int)
        messages.report(self.errors_, len(self), "could not be fitted")
        messages.report(cautions, len(self), "need a look")

    def _common_columns(self, members: Members) -> tuple[int, np.ndarray | None]:
        """The columns that most members have. The others fail."""
        usable = members.usable
        n_features = int(np.bincount(members.shapes[usable, 1], minlength=1).argmax())
        if self.estimator.__sklearn_tags__().input_tags.pairwise:
            return n_features, None
        named = Counter(tuple(names) for names in members.names if names is not None)
        names = np.array(named.most_common(1)[0][0], object) if named else None
        members.require(n_features, names)
        return n_features, names

    def __sklearn_is_fitted__(self) -> bool:
        return "failed_" in vars(self) or "_stream" in vars(self)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Batched is not fitted yet. Call fit first.")
        with _streams.lock_of(self):
            if "failed_" not in vars(self):
                self._solve()

    def __len__(self) -> int:
        self._require_fit()
        return len(self._widths)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Estimator:
        """The fitted estimator of one dataset."""
        index = range(len(self))[operator.index(index)]
        if index in self.errors_:
            raise ValueError(f"Dataset {index} could not be fitted: {self.errors_[index]}")
        models, served, places = next(group for group in self._groups if index in group.members)
        model = batches.take(models, int(places[served == index][0]))
        model = self._placed(model) if self._device else placement.to_host(model)
        schema = replace(self._schema, n_features=int(self._n_columns[index]))
        return clone(self._template)._adopt(model, schema, int(self._widths[index]))

    def __iter__(self) -> Iterator[Estimator]:
        return (self[index] for index in range(len(self)))

    def _placed(self, tree: Any, device: Any = None) -> Any:
        with placement.precision(*(leaf.dtype for leaf in jax.tree.leaves(tree))):
            devices = (device or self._device).addressable_devices
            return jax.device_put(tree, min(devices, key=lambda one: one.id))

    def _joined(self, parts: list[tuple[np.ndarray, Any]], device: Any) -> Any:
        """Stack results given for some members each; the others are NaN, or -1 if integers."""
        if len(parts) == 1 and len(parts[0][0]) == len(self):
            out = parts[0][1]
        else:
            like = parts[0][1]
            shape = np.max([values.shape for _, values in parts], axis=0)[1:]
            out = np.full((len(self), *shape), _FILLERS[like.dtype.kind], like.dtype)
            for served, values in parts:
                corner: Any = (served, *map(slice, values.shape[1:]))
                out[corner] = values
        if device is None:
            return np.require(out, requirements="W")
        return out if isinstance(out, jax.Array) else self._placed(out, device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.endswith("_"):
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        self._require_fit()
        if name in vars(self):
            return vars(self)[name]
        schema, attribute = self._schema, getattr(type(self._template), name, None)
        if isinstance(attribute, Fitted):
            width, parts = int(self._widths.max()), []
            for models, served, places in self._groups:
                values = attribute.read(models, schema.dtype, width, stacked=True)
                whole = len(places) == len(values)
                parts.append((served, values if whole else np.asarray(values)[places]))
            return self._joined(parts, self._device)
        shared = {
            "classes_": schema.classes,
            "feature_names_in_": schema.names,
            "n_features_in_": schema.n_features,
            "n_components_": None if attribute is None else self._widths,
        }
        if shared.get(name) is None:
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        return shared[name]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_groups" in state:
            state |= {"_groups": placement.to_host(self._groups), "_device": None}
        return state

    @staticmethod
    def _require_count(members: Members, count: int) -> None:
        if len(members) != count:
            raise ValueError(f"Got {len(members)} datasets, but {count} were fitted.")


def _computes(method: str, *functions: str) -> Any:
    """Available if the estimator has the method and its core has a function behind it."""

    def is_available(self: "Batched") -> bool:
        computes = partial(hasattr, self.estimator._method.core)
        return hasattr(self.estimator, method) and any(map(computes, functions or [method]))

    return available_if(is_available)


def _verb(name: str) -> Any:
    def method(self: "Batched", xs: Any) -> Any:
        return self._apply(name, xs)[0]

    method.__name__, method.__doc__ = name, f"The estimator's ``{name}`` of each dataset."
    return _computes(name)(method)


class Batched(BatchFit):
    """Fit an estimator to each of many datasets, in one compiled program.

    Data is a (b, n, d) array or a sequence of tables of any lengths. Labels and weights are one
    vector shared by all, or one for each. Results are stacked for an array and a list otherwise.
    A dataset that cannot be fitted costs one warning and its own result, which is NaN (or
    masked, for labels).

    Parameters
    ----------
    estimator : a jdimred estimator

    Attributes
    ----------
    failed_ : (f,)
        The indices of the datasets that could not be fitted.
    errors_ : dict
        The reason for each.
    classes_ : (K,)
        The classes of all datasets together. One that a dataset lacks has probability 0 there.

    Every fitted attribute of the estimator is here too, with a first axis over the datasets,
    and ``batch[i]`` is an ordinary fitted estimator.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> batch = jdimred.Batched(jdimred.PCA(1)).fit(X.reshape(3, 50, 4))
    >>> batch.explained_variance_ratio_.ravel().round(2)
    array([0.76, 0.78, 0.78])
    """

    inverse_transform, decision_function = _verb("inverse_transform"), _verb("decision_function")
    predict_proba, predict_log_proba = _verb("predict_proba"), _verb("predict_log_proba")
    score_samples, t_squared = _verb("score_samples"), _verb("t_squared")
    residual, impute = _verb("residual"), _verb("impute")

    def _members_for(self, xs: Any, inverse: bool) -> Members:
        members = reading.read_tables(xs)
        self._require_count(members, len(self))
        if inverse:
            members.require(self._widths.max() if members.stacked else self._widths, None)
        else:
            members.require(self._n_columns, self._schema.names)
        return members

    def _apply(self, method: str, xs: Any) -> tuple[Any, Members]:
        """A core function's result for each member: one stack, or a list."""
        self._require_fit()
        inverse, names = method == "inverse_transform", self._schema.names
        members = self._members_for(xs, inverse)
        n_rows, parts = members.shapes[:, 0], []
        function, advice = (
            getattr(self._template._method.core, method),
            self._template._missing_advice,
        )
        for models, served, places in self._groups:
            width = self._template._input_width(models, inverse) or self._schema.n_features
            usable = np.isin(served, members.usable) if members.errors else served >= 0
            sizes = n_rows[served]
            if not isinstance(members.xs, jax.Array):
                steps = grouped.STACKED_STEPS if members.stacked else 1
                distinct, which = np.unique(np.maximum(sizes, 8), return_inverse=True)
                sizes = np.array([placement.round_up(int(size), steps) for size in distinct])[which]
            for size in np.unique(sizes[usable]).tolist():
                chosen = usable & (sizes == size)
                group = Group(models, served[chosen], places[chosen])
                values = batches.apply(function, group, members.xs, (size, width), inverse)
                if method == "transform":
                    values = placement.resized(values, 2, int(self._widths.max()))
                if members.stacked:
                    values = placement.resized(values, 1, int(n_rows[0]))
                parts.append((served[chosen], values))
        if not parts:
            index = int(self._groups[0].members[0])
            raise ValueError(f"No dataset could be used. Dataset {index}: {members.errors[index]}")

        for served, values in parts:
            if messages.looks_wrong(values):
                for index, result in zip(served.tolist(), placement.to_numpy(values), strict=True):
                    result = result[: n_rows[index]]
                    x = Batch(members.xs)[index].x if messages.looks_wrong(result) else None
                    if x is not None and (
                        reason := messages.unusable_rows(x, result, names, advice)
                    ):
                        members.errors[index] = str(reason)
        fresh = {i: text for i, text in members.errors.items() if i not in self.errors_}
        messages.report(fresh, len(self), "could not be used in full")
        if members.stacked:
            return self._joined(parts, members.device), members
        like = parts[0][1]
        filler = _FILLERS[like.dtype.kind]
        results = [np.full((size, *like.shape[2:]), filler, like.dtype) for size in n_rows]
        for served, values in parts:
            for index, result in zip(served.tolist(), values, strict=True):
                result = result[: n_rows[index]]
                width = self._widths[index]
                results[index] = result[:, :width] if method == "transform" else result
        return self._placed(results, members.device) if members.device else results, members

    def transform(self, xs: Any) -> Any:
        """Project each dataset with its own model."""
        return self._apply("transform", xs)[0]

    def fit_transform(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Any:
        xs = list(xs) if isinstance(xs, Iterator) else xs
        return self.fit(xs, ys, sample_weight).transform(xs)

    def _labels(self, codes: Any) -> Any:
        labels = decode(codes, self.classes_)
        missing = placement.to_numpy(codes) < 0
        return np.ma.MaskedArray(np.asarray(labels), missing) if missing.any() else labels

    @_computes("predict")
    def predict(self, xs: Any) -> Any:
        """Each dataset's predictions. Labels are masked where there is none."""
        codes, members = self._apply("predict", xs)
        if self._schema.classes is None:
            return codes
        return self._labels(codes) if members.stacked else [self._labels(part) for part in codes]

    @_computes("score", "predict", "score_samples")
    def score(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Each dataset's accuracy, R² or mean log likelihood, and NaN for one that failed."""
        kind = self.estimator._method.target
        rows, members = self._apply("score_samples" if kind == "none" else "predict", xs)
        known = set(members.errors) | set(self.errors_)
        weights = reading.read_weights(members, sample_weight)
        labels = None if kind == "none" else reading.read_labels(members, ys, weights, kind)
        fresh = {i: text for i, text in members.errors.items() if i not in known}
        messages.report(fresh, len(self), "could not be scored")
        rows = placement.to_numpy(rows) if members.stacked else rows
        scores = np.full(len(self), np.nan)
        for index in np.setdiff1d(members.usable, self.failed_):
            values = np.asarray(rows[index])
            own = np.ones(len(values)) if weights is None else weights[index]
            if labels is not None and kind == "numbers":
                scores[index] = r2_score(labels[index], values, sample_weight=own)
                continue
            values = values if labels is None else self.classes_[values] == labels[index]
            # A row with no cells has no likelihood.
            if (own := own * ~np.isnan(values)).any():
                scores[index] = np.average(np.where(own, values, 0), weights=own)
        return scores

    @_has("get_support")
    def get_support(self) -> Any:
        """Which columns each dataset keeps, (b, d)."""
        return self.support_

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of a stacked `transform`."""
        self._require_fit()
        return self[int(self._widths.argmax())].get_feature_names_out(input_features)
