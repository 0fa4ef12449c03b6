"""The `PCA` estimator."""

from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from jdimred._runtime.memory import Need
from jdimred._runtime.placement import AnyArray
from jdimred._runtime.single import Dataset, Job
from jdimred.core import pca
from jdimred.estimators._support import inputs, matrices, messages
from jdimred.estimators._support.attributes import Fitted
from jdimred.estimators._support.base import Density, Estimator
from jdimred.estimators._support.families.spectral import Spectral
from jdimred.estimators._support.streams.single import Streaming
from jdimred.estimators._support.streams.state import Stream


class PCA(Spectral, Density, Streaming):
    """Principal component analysis, of a dense or sparse table.

    Parameters
    ----------
    n_components : int, float or None
        A count; a share of the variance in (0, 1], to keep the fewest components that explain
        it; or None for ``min(n, d)``.
    standardize : bool
        Analyse the correlation matrix, so that the columns' units do not matter.
    whiten : bool
        Have `transform` give scores of unit variance.
    missing : None or "em"
        "em" takes NaN for a gap. It fits probabilistic PCA to the cells there are, by maximum
        likelihood, and gives each gap of a new row its expected value. It needs a count of
        components.
    svd_solver : {"auto", "covariance_eigh", "gram", "krylov", "full"}
        All give the same answer; "auto" takes the fastest for the shape. "full" is the SVD,
        and "arpack" and "randomized" mean "krylov". If a requested component is too small for
        the solver, the fit is repeated in float64, and then by SVD.
    tol : float
        The relative residual at which "krylov" stops; 0 means four times the root of epsilon.
        For "em" it is the relative distance left to go.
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
        The variance that the components leave, over the d - k other directions.
    n_components_, rank_ : int
    n_samples_ : float
    model_ : `jdimred.core.pca.PCAModel`
    """

    _core = pca
    _solver_setting = "svd_solver"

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
        missing: str | None = None,
        svd_solver: str = "auto",
        tol: float = 0.0,
        random_state: Any = None,
        copy: bool = True,
    ):
        self.n_components = n_components
        self.standardize = standardize
        self.whiten = whiten
        self.missing = missing
        self.svd_solver = svd_solver
        self.tol = tol
        self.random_state = random_state
        self.copy = copy

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        settings = super()._settings(shape, n_classes)
        missing = inputs.choice("missing", self.missing, (None, "em"))
        if missing and settings["n_components"] is None:
            raise ValueError("missing='em' needs n_components to be a count, such as PCA(2).")
        own = {"standardize": bool(self.standardize), "whiten": bool(self.whiten)}
        return settings | own | {"missing": missing}

    def _stricter(self, job: Job, status: int, dtype: np.dtype) -> Job | None:
        return (Estimator if self.missing else Spectral)._stricter(self, job, status, dtype)

    def _need(self, job: Job) -> Need:
        if not self.missing:
            return super()._need(job)
        cells = 2 * (job.shape[1] + min(job.shape[0], 256)) * job.settings["n_components"] ** 2
        return Need(cells, "a k x k matrix for each column", "Ask for fewer components.")

    def _score_std(self, model: Any) -> Any:
        return 1.0 if model.whiten else model.explained_variance[: self._n_features_out] ** 0.5

    def _gaps(self) -> str | None:
        return None if self.missing else "For gaps, missing='em' uses every cell there is. "

    def _can_stream(self) -> bool:
        return self.missing is None

    def _stream_so_far(self) -> Stream | None:
        if "model_" in vars(self) and "_stream" not in vars(self) and self.noise_variance_.item():
            raise ValueError(
                "partial_fit cannot continue from fit, which kept only some components. "
                "Give every chunk to partial_fit, on a new PCA."
            )
        return super()._stream_so_far()

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        found = super()._cautions(model, data, names)
        if model.rank.item() == 0:
            found.append((UserWarning, "Every column is constant, so all components are zero."))
        elif matrices.is_correlation(data.x):
            text = (
                "X looks like a correlation matrix, but its rows were taken for observations. For "
                "the matrix's own components use numpy.linalg.eigh, and for its factors "
                "FactorAnalysis.fit_correlation."
            )
            found.append((UserWarning, text))
        return found

    def _unresolved(self, model: Any, data: Dataset) -> str:
        if data.moments is None:
            return super()._unresolved(model, data)
        return (
            f"The variances after the first {model.rank.item()} are zero or inexact: the "
            "columns are dependent, or those are too small for a stream to resolve. "
            "standardize=True helps if the columns' scales differ."
        )

    def t_squared(self, X: Any) -> AnyArray:
        """Hotelling's T-squared (n,): how far each row is from the mean, within the components."""
        return self._apply(pca.t_squared, X)

    def residual(self, X: Any) -> AnyArray:
        """The squared distance (n,) of each row from the span of the components: Q, or SPE."""
        return self._apply(pca.residual, X)

    @available_if(lambda self: self.missing is not None)
    def impute(self, X: Any) -> AnyArray:
        """``X`` with each gap at its expected value, given the row's other cells."""
        return self._apply(pca.impute, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing is not None
        return tags
