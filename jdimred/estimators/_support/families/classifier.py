"""What the discriminant estimators share."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin
from sklearn.metrics import accuracy_score

from jdimred._runtime.placement import AnyArray, precision, to_numpy
from jdimred._runtime.single import Dataset
from jdimred.core import Status
from jdimred.estimators._support import inputs
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Estimator, Schema


def decode(codes: AnyArray, classes: np.ndarray) -> AnyArray:
    """The labels of class codes: on the device if the codes are and JAX can hold the labels."""
    labels = classes.take(to_numpy(codes))
    if not isinstance(codes, jax.Array) or classes.dtype.kind not in "fiub":
        return labels
    narrow = jax.dtypes.canonicalize_dtype(classes.dtype)
    if np.array_equal(classes.astype(narrow), classes):
        return jax.device_put(labels, codes.sharding)
    with precision(np.dtype(np.float64)):
        return jax.device_put(labels, codes.sharding)


class Discriminant(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, Estimator):
    """A projection onto discriminant axes, and the Bayes classifier on them."""

    _supervised = True
    priors: Any
    n_components: int | None

    priors_ = Fitted()
    counts_ = Fitted()
    centroids_ = Fitted(axis=-1)
    fisher_ratios_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    rank_ = Fitted()

    @property
    def n_components_(self) -> int:
        return self._n_features_out

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if n_classes < 2:
            raise ValueError("y must have at least 2 classes, but it has only one class.")
        priors = None if self.priors is None else np.asarray(self.priors, np.float64)
        if priors is not None and not (
            priors.shape == (n_classes,) and np.all((priors >= 0) & (priors < np.inf))
        ):
            raise ValueError(
                f"priors must be {n_classes} non-negative numbers, one for each class in sorted "
                f"order, got {self.priors!r}."
            )
        n_components = inputs.count("n_components", self.n_components)
        return {"n_classes": n_classes, "n_components": n_components, "priors": priors}

    def _fitted(self, data: Dataset, schema: Schema) -> Any:
        # With a class for each row, the fit would take long to find that nothing is left.
        total = data.x.shape[0] if data.weights is None else data.weights.sum()
        if schema.classes is not None and 1 < total == data.n_present == len(schema.classes):
            raise ValueError(self._failure(Status.TOO_LITTLE_WEIGHT, data, schema.names))
        return super()._fitted(data, schema)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to the rows of ``X`` (n, d) and their class labels ``y`` (n,).

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        """
        return super().fit(X, y, sample_weight)

    def predict(self, X: Any) -> AnyArray:
        """The most probable class of each row."""
        return decode(self._apply(self._core.predict, X), self.classes_)

    def predict_proba(self, X: Any) -> AnyArray:
        """The posterior probabilities (n, K), in the order of ``classes_``."""
        return self._apply(self._core.predict_proba, X)

    def predict_log_proba(self, X: Any) -> AnyArray:
        """The logarithm of `predict_proba`, accurate where that underflows."""
        logs = self._apply(self._core.predict_log_proba, X)
        # A float64 model can tell from 0 the logarithm of what float32 rounds to 1.
        with precision(logs.dtype):
            return logs * (logs < -np.finfo(logs.dtype).eps / 2)

    def decision_function(self, X: Any) -> AnyArray:
        """The Bayes discriminants (n, K) or, for two classes, the log odds (n,) of the second."""
        return self._apply(self._core.decision_function, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        predicted = to_numpy(self.predict(X))
        weights = inputs.weights(sample_weight, predicted.shape)
        return accuracy_score(inputs.labels(y, len(predicted)), predicted, sample_weight=weights)
