"""The `StandardScaler` estimator."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from jdimred._runtime.method import Method, Padding, Plan, skipping_nan
from jdimred._tables.linear import LinearMap
from jdimred._tables.placement import AnyArray
from jdimred.core import scaler
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Invertible, estimator
from jdimred.estimators._streams import Streaming


class _Count(Fitted):
    """One number if all columns have the same, as in scikit-learn."""

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        counts = super().__get__(estimator, owner)
        return counts[0] if estimator is not None and np.ptp(np.asarray(counts)) == 0 else counts


def _linear_map(model: Any, verb: str, x: Any) -> LinearMap:
    scale = model.scale if model.with_std else np.ones_like(model.scale)
    return LinearMap(model.mean * model.with_mean, scale)


_SCALER = Method(
    "StandardScaler",
    scaler,
    "none",
    "columns",
    True,
    retry=skipping_nan,
    linear_map=_linear_map,
    padding=Padding(
        lambda *_: Plan({}, {}), dict.fromkeys(("mean", "var", "scale", "n_samples_seen"), "d")
    ),
)


@estimator(_SCALER, {"copy": True})
class StandardScaler(OneToOneFeatureMixin, Invertible, Streaming):
    """Give each column mean 0 and variance 1, dividing by the total weight.

    NaN is skipped by a fit, and stays NaN in `transform`. A sparse table stays sparse, which
    needs ``with_mean=False``.

    Parameters
    ----------
    with_mean, with_std : bool
        Whether `transform` subtracts the mean, and whether it divides by the scale.


    Attributes
    ----------
    mean_, var_ : (d,)
    scale_ : (d,)
        The standard deviation, however small; 1 only for a column that is exactly constant.
    n_samples_seen_ : float, or (d,) if values were missing

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.StandardScaler().fit_transform(X)[0].round(2)
    array([-0.9 ,  1.02, -1.34, -1.32])
    """

    _: KW_ONLY
    with_mean: bool = True
    with_std: bool = True

    _missing_advice = None

    mean_ = Fitted()
    var_ = Fitted()
    scale_ = Fitted()
    n_samples_seen_ = _Count()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        return {"with_mean": bool(self.with_mean), "with_std": bool(self.with_std)}

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return n_features

    def _scaled(self, X: Any, power: int) -> Any:
        if self.with_mean:
            raise ValueError("Centring would make a sparse table dense. Pass with_mean=False.")
        self._checked(X, inverse=False)
        x = inputs.sparse_table(X).copy()
        x.data *= np.asarray(self.scale_)[x.indices] ** (power * bool(self.with_std))
        return x

    def transform(self, X: Any, copy: Any = None) -> AnyArray:
        """Standardise the rows of ``X`` (n, d)."""
        return self._scaled(X, -1) if inputs.is_sparse(X) else super().transform(X)

    def inverse_transform(self, X: Any, copy: Any = None) -> AnyArray:
        """Undo `transform`."""
        return self._scaled(X, 1) if inputs.is_sparse(X) else super().inverse_transform(X)
