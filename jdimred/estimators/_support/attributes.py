"""Fitted attributes, read from the core model when they are asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from jdimred._runtime import placement, single
from jdimred._runtime.placement import AnyArray


class Fitted:
    """The attribute ``name_``: the model's field ``name``, or ``compute(model)``.

    ``axis``, counted from the end, runs over components and is cut to ``n_components_``.
    """

    def __init__(self, compute: Callable[[Any], Any] | None = None, axis: int | None = None):
        self.compute, self.axis = compute, axis

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        if self.compute is None:
            value = getattr(model, self.name.removesuffix("_"))
        else:
            value = single.derive(self.compute, model, stacked)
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
        field = getattr(estimator.model_, self.name.removesuffix("_"), None)
        if not isinstance(field, np.ndarray) or not np.shares_memory(target, field):
            raise AttributeError(f"{self.name} is computed from the model and cannot be set.")
        target[...] = value
