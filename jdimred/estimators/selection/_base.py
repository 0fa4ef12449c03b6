"""What all selectors share: applying a mask of columns, and reading the target."""

import numbers
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from sklearn import config_context
from sklearn.feature_selection import SelectorMixin

from jdimred._runtime.executor import Dataset
from jdimred._tables import linear, placement
from jdimred._tables.placement import AnyArray
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Estimator, Fitted


class Steps(Fitted):
    """A field with a place for every column, cut to the steps for which ``marker`` is not empty."""

    def __init__(self, marker: str, empty: int):
        super().__init__()
        self.marker, self.empty = marker, empty

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        taken = np.sum(np.asarray(getattr(model, self.marker)) != self.empty, axis=-1)
        with placement.precision(dtype):
            return super().read(model, dtype, width, stacked)[..., : taken.max()]


class Kept(Fitted):
    """The number of kept columns."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        return np.asarray(np.sum(np.asarray(model.support), axis=-1))


def how_many(name: str, value: Any, n_features: int, words: str) -> int:
    """A number of columns, given as a count or a share. ``words`` are the other valid values."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if 1 <= int(value) <= n_features:
            return int(value)
    elif isinstance(value, float | np.floating) and 0 < value <= 1:
        return max(int(n_features * value), 1)
    raise ValueError(
        f"{name} must be {words}, a count from 1 to n_features={n_features}, "
        f"or a share in (0, 1], got {value!r}."
    )


class Selector(SelectorMixin, Estimator):
    """An estimator whose model has a ``support``. Kept cells pass through untouched."""

    support_ = Fitted()

    def _get_support_mask(self) -> np.ndarray:
        return np.array(self.support_)

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return np.sum(np.asarray(model.support), axis=-1)

    def _trimmed(self, model: Any, width: int) -> Any:
        return replace(model, width=width)

    def transform(self, X: Any) -> Any:
        """The kept columns of ``X`` (n, d), in their order."""
        table = self._checked(X, inverse=False)
        if not isinstance(table, jax.core.Tracer):
            names = getattr(self, "feature_names_in_", None)
            messages.require_finite(table, None, names, self._missing_advice)
        given = inputs.sparse_table(X) if hasattr(X, "nse") else inputs.as_array(X)
        if type(given) is np.ndarray and inputs.is_real(given) and self._n_features_out:
            return linear.take_columns(given, np.asarray(self.model_.support).nonzero()[0])
        if not isinstance(given, jax.Array):
            with config_context(assume_finite=True):
                return super().transform(given)
        with placement.precision(given.dtype):
            kept = given[:, self.get_support(indices=True).astype(np.int32)]
        return kept if given is X else np.array(kept)

    def inverse_transform(self, X: Any) -> Any:
        """The output of `transform`, with zeros in place of the dropped columns."""
        if not isinstance(X, jax.Array):
            return super().inverse_transform(X)
        with placement.precision(X.dtype):
            return jax.device_put(super().inverse_transform(np.asarray(X)), X.sharding)


class SupervisedSelector(Selector):
    """A selector for classes or for a numeric target."""

    target: str

    def _wanted_target(self) -> str:
        return inputs.choice("target", self.target, ("auto", "classes", "numeric"))

    def _encode(self, labels: np.ndarray, weights: Any, categorical: bool) -> tuple[Any, Any]:
        kind = self._wanted_target()
        present = np.ones(labels.shape, bool) if weights is None else weights != 0
        if kind == "auto":
            kind = "classes" if categorical or inputs.are_classes(labels[present]) else "numeric"
        is_text = inputs.is_text(labels[present])
        if is_text and kind == "numeric":
            raise ValueError("y must hold numbers for a numeric target, but it holds text.")
        if not is_text:
            values = np.where(present, labels, 0).astype(np.float64)
            if kind == "numeric":
                return None, values
            inputs.check_labels(values, weights, continuous=categorical)
        return inputs.encode(labels, weights)


def centred_target(data: Dataset) -> np.ndarray:
    """A numeric target about its median, so that a far origin costs float32 no digits."""
    assert data.labels is not None
    present = data.labels if data.weights is None else data.labels[data.weights != 0]
    return data.labels - np.median(present)
