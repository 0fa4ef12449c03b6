"""What the classifiers share: priors, labels and posterior probabilities."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if

from jdimred._numerics.models import Status
from jdimred._runtime.executor import Dataset
from jdimred._tables.placement import AnyArray, precision, to_numpy
from jdimred.estimators import _inputs as inputs
from jdimred.estimators._base import Fitted, Projection, Schema
from jdimred.estimators._streams import Streaming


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


class Classifier(ClassifierMixin, Projection):
    """A projection that comes with Bayes' rule."""

    priors: Any

    priors_ = Fitted()
    counts_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if n_classes < 2:
            raise ValueError("y must have at least 2 classes, but it has only one class.")
        priors = self.priors
        if isinstance(priors, str) and inputs.choice("priors, if text,", priors, ("uniform",)):
            priors = np.ones(n_classes)
        priors = None if priors is None else np.asarray(priors, np.float64)
        is_valid = priors is None or np.all((priors >= 0) & (priors < np.inf))
        if not is_valid or (priors is not None and priors.shape != (n_classes,)):
            raise ValueError(
                f"priors must be {n_classes} non-negative numbers, one for each class in sorted "
                f"order, got {self.priors!r}."
            )
        return {"n_classes": n_classes, "priors": priors}

    def _fitted(self, data: Dataset, schema: Schema) -> Any:
        # With a class for each row, the fit would take long to find that nothing is left.
        total = data.x.shape[0] if data.weights is None else data.weights.sum()
        if schema.classes is not None and 1 < total == data.n_present == len(schema.classes):
            self._require_usable(Status.TOO_LITTLE_WEIGHT, data, schema.names)
        return super()._fitted(data, schema)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to the rows of ``X`` (n, d) and their class labels ``y`` (n,).

        ``sample_weight`` holds repeat counts. A row of weight 0 is absent, even if it holds NaN.
        """
        return super().fit(X, y, sample_weight)

    def predict(self, X: Any) -> AnyArray:
        """The most probable class of each row."""
        return decode(self._apply("predict", X), self.classes_)

    def predict_proba(self, X: Any) -> AnyArray:
        """The posterior probabilities (n, K), in the order of ``classes_``."""
        return self._apply("predict_proba", X)

    def predict_log_proba(self, X: Any) -> AnyArray:
        """The logarithm of `predict_proba`, accurate where that underflows."""
        logs = self._apply("predict_log_proba", X)
        # A float64 model can tell from 0 the logarithm of what float32 rounds to 1.
        with precision(logs.dtype):
            return logs * (logs < -np.finfo(logs.dtype).eps / 2)

    def decision_function(self, X: Any) -> AnyArray:
        """The Bayes discriminants (n, K) or, for two classes, the log odds (n,) of the second."""
        return self._apply("decision_function", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        predicted = to_numpy(self.predict(X))
        weights = inputs.weights(sample_weight, predicted.shape)
        return accuracy_score(inputs.labels(y, len(predicted)), predicted, sample_weight=weights)


class StreamingClassifier(Classifier, Streaming):
    """A classifier that needs only the moments of its classes."""

    @available_if(lambda self: self._can_stream())
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of ``X`` (n, d) and their labels to those seen so far.

        The result is that of one fit to all of them, and is solved for when it is first used.
        A chunk may lack a class or bring a new one, unless ``classes`` has named them all.
        A chunk that is refused leaves the estimator as it was.
        """
        return self._add(X, y, sample_weight, classes)
