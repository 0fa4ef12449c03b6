"""The `StandardScaler` estimator."""

from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from jdimred._runtime.placement import AnyArray
from jdimred._runtime.single import Job
from jdimred._runtime.tables import host_maps
from jdimred.core import Status, scaler
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Invertible
from jdimred.estimators._support.streams.single import Streaming


class _Count(Fitted):
    """One number if all columns have the same, as in scikit-learn."""

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        counts = super().__get__(estimator, owner)
        return counts[0] if estimator is not None and np.ptp(np.asarray(counts)) == 0 else counts


class StandardScaler(OneToOneFeatureMixin, Invertible, Streaming):
    """Give each column mean 0 and variance 1, dividing by the total weight.

    NaN is skipped by a fit, and stays NaN in `transform`. A sparse table stays sparse, which
    needs ``with_mean=False``.

    Parameters
    ----------
    with_mean, with_std : bool
        Whether `transform` subtracts the mean, and whether it divides by the scale.
    copy : bool
        Accepted as in scikit-learn. The input is never overwritten.

    Attributes
    ----------
    mean_, var_ : (d,)
    scale_ : (d,)
        The standard deviation, however small; 1 only for a column that is exactly constant.
    n_samples_seen_ : float, or (d,) if there were gaps
    """

    _core = scaler
    _reads_sparse = True
    _by_column = True

    mean_ = Fitted()
    var_ = Fitted()
    scale_ = Fitted()
    n_samples_seen_ = _Count()

    def __init__(self, *, with_mean: bool = True, with_std: bool = True, copy: bool = True):
        self.with_mean = with_mean
        self.with_std = with_std
        self.copy = copy

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        return {"with_mean": bool(self.with_mean), "with_std": bool(self.with_std)}

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return n_features

    def _rescue(self, job: Job, status: int) -> Job | None:
        # Looking for gaps takes a pass more, so the first attempt does not.
        untried = status & Status.NON_FINITE and "skip_nan" not in job.settings
        return job.having(skip_nan=True) if untried else None

    def _gaps(self) -> str | None:
        return None

    def _on_host(self, function: Any, model: Any, table: Any) -> np.ndarray | None:
        scale = model.scale if model.with_std else np.ones_like(model.scale)
        return host_maps.rescale(table, model.mean * model.with_mean, scale)

    def _scaled(self, X: Any, power: int) -> Any:
        if self.with_mean:
            raise ValueError("Centring would make a sparse table dense. Pass with_mean=False.")
        self._checked(X, inverse=False)
        x = inputs.sparse_table(X).copy()
        x.data *= np.asarray(self.scale_)[x.indices] ** (power * bool(self.with_std))
        return x

    def transform(self, X: Any) -> AnyArray:
        """Standardise the rows of ``X`` (n, d)."""
        return self._scaled(X, -1) if inputs.is_sparse(X) else super().transform(X)

    def inverse_transform(self, X: Any) -> AnyArray:
        """Undo `transform`."""
        return self._scaled(X, 1) if inputs.is_sparse(X) else super().inverse_transform(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
