"""The `Batched` estimator: what a fitted batch does with new rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.utils.metaestimators import available_if

from jdimred._runtime import batches, buckets, placement
from jdimred._runtime.batches import Batch
from jdimred.estimators._support.base import looks_wrong, unusable_rows
from jdimred.estimators._support.families.classifier import decode
from jdimred.estimators.batched import members as reading
from jdimred.estimators.batched.fitting import FILLERS, BatchFit, has, report
from jdimred.estimators.batched.groups import STACKED_STEPS
from jdimred.estimators.batched.members import Members


def _computes(method: str, function: str | None = None) -> Any:
    """Available if the estimator has the method and its core has the function behind it."""
    return available_if(
        lambda self: (
            hasattr(self.estimator, method)
            and any(hasattr(self.estimator._core, name) for name in (function or method).split())
        )
    )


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
    """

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
        for models, served, places in self._groups:
            width = self._template._input_width(models, inverse)
            usable = np.isin(served, members.usable) if members.errors else served >= 0
            sizes = n_rows[served]
            if not isinstance(members.xs, jax.Array):
                steps = STACKED_STEPS if members.stacked else 1
                distinct, which = np.unique(np.maximum(sizes, 8), return_inverse=True)
                sizes = np.array([buckets.round_up(int(size), steps) for size in distinct])[which]
            for size in np.unique(sizes[usable]).tolist():
                chosen = usable & (sizes == size)
                function = getattr(self._template._core, method)
                values = batches.apply(
                    function,
                    models,
                    places[chosen],
                    members.xs,
                    served[chosen],
                    (size, width),
                    inverse,
                )
                if method == "transform":
                    values = placement.resized(values, 2, int(self._widths.max()))
                if members.stacked:
                    values = placement.resized(values, 1, int(n_rows[0]))
                parts.append((served[chosen], values))
        if not parts:
            index = int(self._groups[0].members[0])
            raise ValueError(f"No dataset could be used. Dataset {index}: {members.errors[index]}")

        for served, values in parts:
            if looks_wrong(values):
                for index, result in zip(served.tolist(), placement.to_numpy(values), strict=True):
                    result = result[: n_rows[index]]
                    x = Batch(members.xs)[index].x if looks_wrong(result) else None
                    if x is not None and (
                        reason := unusable_rows(x, result, names, self._template._gaps())
                    ):
                        members.errors[index] = str(reason)
        fresh = {i: text for i, text in members.errors.items() if i not in self.errors_}
        report(fresh, len(self), "could not be used in full")
        if members.stacked:
            return self._joined(parts, members.device), members
        like = parts[0][1]
        filler = FILLERS[like.dtype.kind]
        results = [np.full((size, *like.shape[2:]), filler, like.dtype) for size in n_rows]
        for served, values in parts:
            for index, result in zip(served.tolist(), values, strict=True):
                result = result[: n_rows[index]]
                results[index] = (
                    result[:, : self._widths[index]] if method == "transform" else result
                )
        return self._placed(results, members.device) if members.device else results, members

    def transform(self, xs: Any) -> Any:
        """Project each dataset with its own model."""
        return self._apply("transform", xs)[0]

    def fit_transform(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> Any:
        xs = list(xs) if isinstance(xs, Iterator) else xs
        return self.fit(xs, ys, sample_weight).transform(xs)

    @_computes("inverse_transform")
    def inverse_transform(self, xs: Any) -> Any:
        return self._apply("inverse_transform", xs)[0]

    @_computes("predict_proba")
    def predict_proba(self, xs: Any) -> Any:
        return self._apply("predict_proba", xs)[0]

    @_computes("predict_log_proba")
    def predict_log_proba(self, xs: Any) -> Any:
        return self._apply("predict_log_proba", xs)[0]

    @_computes("decision_function")
    def decision_function(self, xs: Any) -> Any:
        return self._apply("decision_function", xs)[0]

    def _labels(self, codes: Any) -> Any:
        labels = decode(codes, self.classes_)
        missing = placement.to_numpy(codes) < 0
        return np.ma.MaskedArray(np.asarray(labels), missing) if missing.any() else labels

    @_computes("predict")
    def predict(self, xs: Any) -> Any:
        """Each dataset's predicted labels, masked where there is no prediction."""
        codes, members = self._apply("predict", xs)
        return self._labels(codes) if members.stacked else [self._labels(part) for part in codes]

    @_computes("score_samples")
    def score_samples(self, xs: Any) -> Any:
        return self._apply("score_samples", xs)[0]

    @_computes("t_squared")
    def t_squared(self, xs: Any) -> Any:
        return self._apply("t_squared", xs)[0]

    @_computes("residual")
    def residual(self, xs: Any) -> Any:
        return self._apply("residual", xs)[0]

    @_computes("impute")
    def impute(self, xs: Any) -> Any:
        return self._apply("impute", xs)[0]

    @_computes("score", "predict score_samples")
    def score(self, xs: Any, ys: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Each dataset's accuracy or mean log likelihood, and NaN for one that failed."""
        supervised = self.estimator._supervised
        rows, members = self._apply("predict" if supervised else "score_samples", xs)
        known = set(members.errors) | set(self.errors_)
        weights = reading.read_weights(members, sample_weight)
        labels = reading.read_labels(members, ys, weights) if supervised else None
        fresh = {i: text for i, text in members.errors.items() if i not in known}
        report(fresh, len(self), "could not be scored")
        rows = placement.to_numpy(rows) if members.stacked else rows
        scores = np.full(len(self), np.nan)
        for index in np.setdiff1d(members.usable, self.failed_):
            values = np.asarray(rows[index])
            if labels is not None:
                values = self.classes_[values] == labels[index]
            # A row with no cells has no likelihood.
            own = ~np.isnan(values) * (1 if weights is None else weights[index])
            scores[index] = (
                np.average(np.where(own, values, 0), weights=own) if own.any() else np.nan
            )
        return scores

    @has("get_support")
    def get_support(self) -> Any:
        """Which columns each dataset keeps, (b, d)."""
        return self.support_

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of a stacked `transform`."""
        self._require_fit()
        return self[int(self._widths.argmax())].get_feature_names_out(input_features)
