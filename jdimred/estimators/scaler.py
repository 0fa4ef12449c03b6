"""The `StandardScaler` estimator."""

from typing import Any

from sklearn.base import OneToOneFeatureMixin

from jdimred.core import scaler
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Invertible


class StandardScaler(OneToOneFeatureMixin, Invertible):
    """Give each column mean 0 and variance 1, dividing by the total weight.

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
    n_samples_seen_ : float
    """

    _core = scaler

    mean_ = Fitted()
    var_ = Fitted()
    scale_ = Fitted()
    n_samples_seen_ = Fitted()

    def __init__(self, *, with_mean: bool = True, with_std: bool = True, copy: bool = True):
        self.with_mean = with_mean
        self.with_std = with_std
        self.copy = copy

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        return {"with_mean": bool(self.with_mean), "with_std": bool(self.with_std)}

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return n_features
