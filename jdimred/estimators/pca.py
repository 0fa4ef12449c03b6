"""The `PCA` estimator."""

import dataclasses
import numbers
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from jdimred._runtime import buckets, placement
from jdimred._runtime.single import Dataset, Job
from jdimred.core import Status, pca
from jdimred.estimators._support import inputs, messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Density, Invertible

_SOLVERS = {
    "auto": "auto",
    "covariance_eigh": "covariance",
    "gram": "gram",
    "krylov": "krylov",
    "arpack": "krylov",
    "randomized": "krylov",
    "full": "svd",
}


class PCA(ClassNamePrefixFeaturesOutMixin, Density, Invertible):
    """Principal component analysis.

    Parameters
    ----------
    n_components : int, float or None
        A count; a share of the variance in (0, 1], to keep the fewest components that explain
        it; or None for ``min(n, d)``.
    standardize : bool
        Analyse the correlation matrix, so that the columns' units do not matter.
    whiten : bool
        Have `transform` give scores of unit variance.
    svd_solver : {"auto", "covariance_eigh", "gram", "krylov", "full"}
        All give the same answer; "auto" takes the fastest for the shape. "full" is the SVD,
        and "arpack" and "randomized" mean "krylov". If a requested component is too small for
        the solver, the fit is repeated in float64, and then by SVD.
    tol : float
        The relative residual at which "krylov" stops; 0 means four times the root of epsilon.
    random_state, copy
        Accepted as in scikit-learn. No result is random and the input is never overwritten.

    Attributes
    ----------
    components_ : (k, d)
        Orthonormal rows with their largest entry positive. Those past ``rank_`` are zero.
    loadings_ : (d, k)
        Components times their standard deviations. Under ``standardize``, the correlations of
        the variables with the scores.
    explained_variance_, explained_variance_ratio_, singular_values_ : (k,)
    mean_, scale_ : (d,)
    noise_variance_ : float
        The mean variance of the components left out.
    n_components_, rank_ : int
    n_samples_ : float
    model_ : `jdimred.core.pca.PCAModel`
    """

    _core = pca

    components_ = Fitted(axis=-2)
    loadings_ = Fitted(pca.loadings, axis=-1)
    explained_variance_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    singular_values_ = Fitted(axis=-1)
    mean_ = Fitted()
    scale_ = Fitted()
    noise_variance_ = Fitted()
    n_samples_ = Fitted()
    rank_ = Fitted()

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        standardize: bool = False,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        copy: bool = True,
    ):
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.copy = copy

    @property
    def n_components_(self) -> int:
        return self._n_features_out

    def _request(self) -> tuple[int | None, float | None]:
        """``n_components`` as a count or as a share."""
        asked = self.n_components
        if asked is None or isinstance(asked, numbers.Integral):
            return inputs.count("n_components", asked), None
        if not isinstance(asked, numbers.Real) or not 0 < float(asked) <= 1:
            raise ValueError(
                "n_components must be a positive integer, a share of the variance in (0, 1], "
                f"or None, got {asked!r}."
            )
        return None, float(asked)

    def _check_size(self, n_rows: int, n_features: int) -> None:
        count = self._request()[0]
        if count is not None and count > min(n_rows, n_features):
            raise ValueError(
                f"n_components={count} is more than min(n_samples, n_features), with "
                f"n_samples={n_rows} and n_features={n_features}."
            )

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count, share = self._request()
        return {
            "n_components": count,
            "variance_fraction": share,
            "standardize": bool(self.standardize),
            "whiten": bool(self.whiten),
            "solver": _SOLVERS[inputs.choice("svd_solver", self.svd_solver, _SOLVERS)],
            "tol": inputs.real("tol", self.tol, 0) or None,
        }

    def _is_pairwise(self, n_rows: int) -> bool:
        return self.svd_solver == "gram"

    def _factored(self, shape: tuple[int, int]) -> int:
        count = self._request()[0]
        # Few components are found in a subspace a few times their number.
        iterative = count is not None and self.svd_solver != "full"
        return min(*shape, 8 * (count + 8)) if count and iterative else min(shape)

    def _stricter(self, job: Job, status: int, dtype: np.dtype) -> Job | None:
        if status & Status.NOT_CONVERGED:
            return job.having(solver="covariance" if job.shape[0] >= job.shape[1] else "gram")
        wider = super()._stricter(job, status, dtype)
        if wider is None and status & Status.UNRESOLVED and job.settings["solver"] != "svd":
            return job.having(solver="svd")
        return wider

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        count, share = self._request()
        if share is not None:
            return np.maximum(np.asarray(model.rank), 1)
        return count or np.minimum(np.fmax(np.asarray(model.n_samples).round(), n_rows), n_features)

    def _trimmed(self, model: Any, width: int) -> Any:
        size = buckets.round_up(width)
        if size >= model.components.shape[-2]:
            return model
        per_component = {
            name.removesuffix("_"): attribute.axis
            for name, attribute in vars(PCA).items()
            if isinstance(attribute, Fitted) and attribute.axis and not attribute.compute
        }
        with placement.precision(model.mean.dtype):
            cut = {
                name: placement.resized(getattr(model, name), axis, size).copy()
                for name, axis in per_component.items()
            }
        return dataclasses.replace(model, **cut)

    def _input_width(self, model: Any, inverse: bool) -> int:
        return model.components.shape[-2 if inverse else -1]

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        found = super()._cautions(model, data, names)
        if model.rank.item() == 0:
            found.append((UserWarning, "Every column is constant, so all components are zero."))
        return found
