"""`Batched`: fitting many datasets, reading their attributes, and applying their models."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from jdimred._tables import placement
from jdimred.estimators import _inputs as inputs, _streams
from jdimred.estimators._base import Estimator
from jdimred.estimators.batched import fitting, groups as grouped, members as reading
from jdimred.estimators.batched.members import Members
from jdimred.estimators.batched.stack import Stack


def _steps(estimator: Any) -> list[Any]:
    return [step for _, step in getattr(estimator, "steps", ())] or [estimator]


def _has(method: str, *functions: str) -> Any:
    """Available if the estimator has the method and, if named, its core one of the functions."""

    def is_available(self: "Batched") -> bool:
        last = _steps(self.estimator)[-1]
        is_ours = functions and isinstance(last, Estimator)
        computes = not is_ours or any(map(partial(hasattr, last._method.core), functions))
        return hasattr(self.estimator, method) and computes

    return available_if(is_available)


def _verb(name: str) -> Any:
    def method(self: "Batched", xs: Any) -> Any:
        results, members = self._apply(name, xs)
        return members.index.arranged(_placed(results, members.device), by_key=True)

    method.__name__, method.__doc__ = name, f"The estimator's ``{name}`` of each dataset."
    return _has(name, name)(method)


def _placed(tree: Any, sharding: Any) -> Any:
    """Results where the user's arrays were. Labels that JAX cannot hold stay on the host."""
    if sharding is None or isinstance(tree, jax.Array):
        is_array = sharding is None and isinstance(tree, np.ndarray | jax.Array)
        return np.require(tree, requirements="W") if is_array else tree
    leaves = jax.tree.leaves(tree)
    if not all(type(leaf) is np.ndarray and inputs.is_real(leaf) for leaf in leaves):
        return tree
    with placement.precision(*(leaf.dtype for leaf in leaves)):
        return jax.device_put(tree, min(sharding.addressable_devices, key=lambda one: one.id))


class Batched(BaseEstimator):
    """Fit an estimator to each of many datasets, in one compiled program.

    Data is an array (..., n, d), or a sequence or dict of tables of any sizes. Labels and weights
    are one vector shared by all, or one for each. Results are stacked for an array, and otherwise
    a list or dict. Given one table, a method such as `transform` applies every model to it. A
    dataset that cannot be fitted costs one warning and its own result, which is NaN (or masked, for
    labels).

    Parameters
    ----------
    estimator : a jdimred estimator, or a ``Pipeline``
    align : None, "first" or "previous"
        Give each model's axes the order and signs that best match the first model's, or those of
        the model before it.

    Attributes
    ----------
    failed_ : (f,)
        The indices, or keys, of the datasets that could not be fitted.
    errors_ : dict
        The reason for each.
    keys_ : list
        Those of a dict of tables.
    classes_ : (K,)
        The classes of all datasets together. One that a dataset lacks has probability 0 there.

    Every fitted attribute of the estimator is here too, with first axes over the datasets, or as a
    list if their columns or kinds of label differ. ``batch[i]`` is that dataset's own estimator.

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> batch = jdimred.Batched(jdimred.PCA(1)).fit(X.reshape(3, 50, 4))
    >>> batch.explained_variance_ratio_.ravel().round(2)
    array([0.76, 0.78, 0.78])
    """

    _saved: ClassVar = {"index": "_index", "models": "_models", "errors": "_errors"}
    _saved |= {"stream": "_stream"}
    _device: Any = None

    def __init__(self, estimator: Any, align: str | None = None):
        self.estimator, self.align = estimator, align

    def _template(self) -> Any:
        if not isinstance(self.estimator, Estimator | Pipeline):
            raise TypeError(
                f"Batched needs a jdimred estimator or a Pipeline, got {self.estimator!r}."
            )
        inputs.choice("align", self.align, (None, "first", "previous"))
        if self.align and not any(map(fitting.has_axes, _steps(self.estimator))):
            raise ValueError(f"align needs an estimator of axes, like PCA, not {self.estimator!r}.")
        return clone(self.estimator)

    def fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Fit every dataset. Only bad settings, or a batch with no good dataset, raise."""
        template, members = self._template(), reading.read(xs)
        by_row = members.index.flat("ys", ys), members.index.flat("sample_weight", sample_weight)
        self._adopt(fitting.fit(template, members, *by_row, self.align), members)
        self.__dict__.pop("_stream", None)
        return self

    @_has("fit_correlation")
    def fit_correlation(self, matrices: Any, n_samples: Any) -> Self:
        """Fit each correlation matrix. ``n_samples`` is one number, or one for each."""
        template, members = self._template(), reading.read(matrices)
        sizes = np.broadcast_to(np.asarray(n_samples, float), members.index.shape).ravel()
        weights = list(map(np.full, members.shapes[:, 0], sizes))
        found = fitting.fit(template._for_matrices(), members, None, weights, self.align)
        if isinstance(found, Stack):
            found = replace(found, template=template)
        else:
            own = (one and clone(template)._adopt_fit(one) for one in found.estimators)
            found = fitting.Apart(list(own))
        self._adopt(found, members)
        self.__dict__.pop("_stream", None)
        return self

    def _adopt(self, models: Any, members: Members) -> None:
        self._index, self._device = members.index, members.device
        self._errors, self._models = members.errors, models
        members.index.report(members.errors, "could not be fitted")
        members.index.report(members.cautions, "need a look")

    @_has("partial_fit")
    def partial_fit(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Self:
        """Add one chunk to each dataset. The models are solved for when they are first used.

        All have the same columns. A bad chunk costs a warning, and leaves its dataset as it was.
        """
        template = self._template()
        with _streams.lock_of(self):
            stream, is_new = vars(self).get("_stream"), not self.__sklearn_is_fitted__()
            members = reading.read(xs) if is_new else self._members(xs)
            if stream is None and not is_new:
                if not isinstance(self._models, Stack):
                    raise ValueError("partial_fit needs all datasets to have the same columns.")
                stream = grouped.stream_of_fitted(self._models)
            index = members.index
            by_row = index.flat("ys", ys), index.flat("sample_weight", sample_weight)
            joined = grouped.with_chunks(stream, template, members, *by_row)
            index.report(members.errors, "had their chunk refused")
            self.__dict__.pop("_models", None)
            self._stream, self._index = joined, index
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_models" in vars(self) or "_stream" in vars(self)

    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Batched is not fitted yet. Call fit first.")
        with _streams.lock_of(self):
            if "_models" not in vars(self):
                template, stream = clone(self.estimator), self._stream
                groups, members = grouped.solve_streams(template, stream, self._index)
                widths = np.full(len(members), stream.schema.n_features)
                stack = Stack.of(template, groups, stream.schema, widths, stream.n_rows)
                self._adopt(
                    stack.aligned(self.align == "previous") if self.align else stack, members
                )
        return self._models

    def __len__(self) -> int:
        self._fitted()
        return self._index.shape[0]

    def __bool__(self) -> bool:
        return True

    def _member(self, member: int) -> Any:
        if member in self._errors:
            label, reason = self._index.label(member), self._errors[member]
            raise ValueError(f"Dataset {label} could not be fitted: {reason}")
        found = self._models.member(member)
        if self._device and isinstance(self._models, Stack):
            found.model_ = _placed(found.model_, self._device)
        return found

    def _at(self, members: np.ndarray) -> Any:
        return [*map(self._at, members)] if members.ndim else self._member(int(members))

    def __getitem__(self, label: Any) -> Any:
        """The fitted estimator of one dataset, or a list of those along further axes."""
        self._fitted()
        return self._at(self._index.members(label))

    def __iter__(self) -> Iterator[Any]:
        self._fitted()
        return map(self._at, np.arange(len(self._index)).reshape(self._index.shape))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.endswith("_"):
            raise AttributeError(f"'Batched' object has no attribute {name!r}")
        models, index = self._fitted(), self._index
        if name in ("errors_", "failed_"):
            errors = index.labelled(self._errors)
            is_named = index.keys is not None
            labels = np.fromiter(errors, object) if is_named else np.array([*errors], int)
            return errors if name == "errors_" else labels
        if (shared := index.keys if name == "keys_" else models.shared(name)) is not None:
            return shared
        return index.arranged(_placed(models.attribute(name), self._device))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_models" in state:
            state |= {"_models": fitting.on_host(self._models), "_device": None}
        return state

    def _members(self, xs: Any) -> Members:
        """New tables for the fitted datasets, in their order. One table serves them all."""
        index = self._index
        if len(getattr(xs, "shape", ())) == 2:
            return reading.read_one(xs, index)
        if isinstance(xs, Mapping) and index.keys:
            if xs.keys() != set(index.keys):
                raise ValueError(f"Got the datasets {list(xs)}, but {index.keys} were fitted.")
            xs = {key: xs[key] for key in index.keys}
        members = reading.read(xs)
        if members.index.shape != index.shape:
            sizes = (" x ".join(map(str, own.shape)) for own in (members.index, index))
            raise ValueError("Got {} datasets, but {} were fitted.".format(*sizes))
        return members

    def _apply(self, verb: str, xs: Any) -> tuple[Any, Members]:
        models, members = self._fitted(), self._members(xs)
        members.errors |= self._errors
        results = models.apply(verb, members)
        fresh = {at: text for at, text in members.errors.items() if at not in self._errors}
        members.index.report(fresh, "could not be used in full")
        return results, members

    transform, inverse_transform = _verb("transform"), _verb("inverse_transform")
    predict, decision_function = _verb("predict"), _verb("decision_function")
    predict_proba, predict_log_proba = _verb("predict_proba"), _verb("predict_log_proba")
    score_samples, t_squared = _verb("score_samples"), _verb("t_squared")
    residual, impute = _verb("residual"), _verb("impute")
    t_squared_contributions = _verb("t_squared_contributions")
    residual_contributions = _verb("residual_contributions")

    @_has("fit_transform")
    def fit_transform(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Any:
        xs = list(xs) if isinstance(xs, Iterator) else xs
        return self.fit(xs, ys, sample_weight).transform(xs)

    @_has("score", "predict", "score_samples")
    def score(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Any:
        """Each dataset's accuracy, R² or mean log likelihood, and NaN for one that failed."""
        predicts = hasattr(self, "predict")
        kind = "classes" if is_classifier(self.estimator) else "numbers" if predicts else "none"
        rows, members = self._apply("predict" if predicts else "score_samples", xs)
        index, known = members.index, set(members.errors)
        weights = reading.read_weights(members, index.flat("sample_weight", sample_weight))
        labels = reading.read_labels(members, index.flat("ys", ys), weights, kind)
        fresh = {at: text for at, text in members.errors.items() if at not in known}
        index.report(fresh, "could not be scored")
        rows = placement.to_numpy(rows) if hasattr(rows, "shape") else rows
        scores = np.full(len(index), np.nan)
        for at in members.usable:
            values = np.asarray(rows[at])
            own = np.ones(len(values)) if weights is None else weights[at]
            if kind == "numbers":
                scores[at] = r2_score(labels[at], values, sample_weight=own)
                continue
            values = values == labels[at] if predicts else values
            # A row with no cells has no likelihood.
            if (own := own * ~np.isnan(values)).any():
                scores[at] = np.average(np.where(own, values, 0), weights=own)
        return index.arranged(scores, by_key=True)

    @_has("get_support")
    def get_support(self) -> Any:
        """Which columns each dataset keeps, (..., d)."""
        return self.support_

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of a stacked `transform`."""
        widths = np.array(getattr(self._fitted(), "n_outputs", np.ones(len(self._index))))
        widths[list(self._errors)] = -1
        return self._member(int(widths.argmax())).get_feature_names_out(input_features)
