"""`QuadraticDiscriminantAnalysis`."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from jdimred._numerics.models import Status
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need
from jdimred.core import qda
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Fitted, estimator
from jdimred.estimators._classifier import StreamingClassifier


def _memory_needed(job: Job) -> Need:
    n_classes, size = job.settings["n_classes"], job.shape[1]
    what = f"{n_classes:,} matrices of {size:,} x {size:,}"
    return Need(6 * n_classes * size**2, what, "Reduce the columns first, for example with PCA.")


_QDA = Method(
    "QuadraticDiscriminantAnalysis",
    qda,
    "classes",
    "class moments",
    memory_needed=_memory_needed,
    axis_prefix="Distance ",
)


@estimator(
    _QDA, {"solver": "svd", "store_covariance": False, "tol": 1e-4}, {"covariance_estimator": None}
)
class QuadraticDiscriminantAnalysis(StreamingClassifier):
    """Bayes' rule for normal classes that differ in spread. By default it equals ``MASS::qda``.

    If a class is too small for its covariance, or that is singular, the pooled covariance is added
    to every class with the weight of one row a column, and a warning says so. `transform` gives
    Mahalanobis' distance from each class.

    Parameters
    ----------
    priors : (K,) or "uniform", optional
    pooling, shrinkage : float in [0, 1]
        Friedman's two regularisers: toward the pooled covariance, and then toward a multiple of its
        diagonal. With ``pooling=1`` the result is that of LDA with this shrinkage. "auto"
        estimates each class's.
    reg_param : float in [0, 1]
        Toward the identity in the data's units, as in scikit-learn.


    Attributes
    ----------
    classes_, priors_, counts_ : (K,)
    means_ : (K, d)
    covariance_ : (K, d, d)
    scalings_, rotations_ : (K, d), (K, d, d)
        Its eigenvalues and eigenvectors.
    log_determinants_ : (K,)
    deficient_ : (K,) bool
        The classes whose own covariance is singular.
    model_ : `jdimred.core.qda.QDAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.QDA().fit(X, y).score(X, y)
    0.98
    """

    _: KW_ONLY
    priors: Any = None
    pooling: float = 0.0
    shrinkage: float | str | None = None
    reg_param: float = 0.0

    means_ = Fitted()
    covariance_ = Fitted()
    log_determinants_ = Fitted()
    deficient_ = Fitted()
    scalings_ = Fitted(qda.scalings)
    rotations_ = Fitted(qda.rotations)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:

        own = {
            name: inputs.real(name, getattr(self, name), 0, 1) for name in ("pooling", "reg_param")
        }
        return super()._settings(shape, n_classes) | own | inputs.shrinkage(self.shrinkage)

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return model.priors.shape[-1]

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        found = super()._cautions(model, data, names)
        if int(model.status) & Status.SINGULAR:
            text = (
                f"{np.sum(np.asarray(model.deficient))} class(es) have too few rows or a singular "
                "covariance (see deficient_), so all were regularised toward the pooled one. "
                "pooling= and shrinkage= set the amount."
            )
            found.append((UserWarning, text))
        return found


QDA = QuadraticDiscriminantAnalysis
