"""The `TruncatedSVD` estimator."""

from dataclasses import replace
from typing import Any

from jdimred._runtime.placement import AnyArray, resized
from jdimred._runtime.single import Job
from jdimred.core import svd
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.families.spectral import Spectral


class TruncatedSVD(Spectral):
    """The leading singular values and vectors of a dense or sparse table, with no centring.

    ``inverse_transform(transform(X))`` is the best approximation of ``X`` of that rank.

    Parameters
    ----------
    n_components : int, float or None
        A count; a share of the variance in (0, 1], to keep the fewest components whose
        ``explained_variance_ratio_`` reaches it; or None for ``min(n, d)``.
    algorithm : {"auto", "covariance_eigh", "gram", "krylov", "full"}
        As ``svd_solver`` of `PCA`. All give the same answer.
    tol : float
        The relative residual at which "krylov" stops; 0 means four times the root of epsilon.
    n_iter, random_state
        Accepted as in scikit-learn. No result is random, and iteration stops on a residual.

    Attributes
    ----------
    components_ : (k, d)
        The right singular vectors, with their largest entry positive. Those past ``rank_`` are
        zero. `left_vectors` gives the left ones.
    singular_values_ : (k,)
        In falling order.
    explained_variance_, explained_variance_ratio_ : (k,)
        The variance of each score, dividing by n, and its share of the columns' variance.
    n_components_, rank_ : int
    n_samples_ : float
    model_ : `jdimred.core.svd.SVDModel`
    """

    _core = svd
    _solver_setting = "algorithm"

    components_ = Fitted(axis=-2)
    singular_values_ = Fitted(axis=-1)
    explained_variance_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    n_samples_ = Fitted()
    rank_ = Fitted()

    def __init__(
        self,
        n_components: int | float | None = 2,
        *,
        algorithm: str = "auto",
        tol: float = 0.0,
        n_iter: int = 5,
        random_state: Any = None,
    ):
        self.n_components = n_components
        self.algorithm = algorithm
        self.tol = tol
        self.n_iter = n_iter
        self.random_state = random_state

    def _job(self, n_rows: int, n_features: int, n_classes: int, steps: int | None = 1) -> Job:
        return replace(super()._job(n_rows, n_features, n_classes, steps), shiftable=False)

    def left_vectors(self, X: Any) -> AnyArray:
        """The scores (n, k) of ``X`` over the singular values: U, for the training rows."""
        return resized(self._apply(svd.left_vectors, X), 1, self._n_features_out)

    def _projection(self, function: Any, model: Any) -> Any:
        if function is not svd.left_vectors:
            return super()._projection(function, model)
        centre, axes = svd.projection(model)
        values = model.singular_values
        return centre, axes / (values + (values == 0))[:, None]
