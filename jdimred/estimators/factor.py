"""The `FactorAnalysis` estimator."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from jdimred._numerics.models import Status
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need
from jdimred._tables.placement import AnyArray
from jdimred.core import factor, rotation
from jdimred.estimators import (
    _correlations,
    _inputs as inputs,
    _messages as messages,
)
from jdimred.estimators._base import Density, Fitted, Projection, Schema, estimator
from jdimred.estimators._correlations import FromMatrix, OnCorrelations, dependence, matrix_fit
from jdimred.estimators._loading_table import render_loadings
from jdimred.estimators._streams import Streaming


def _memory_needed(job: Job) -> Need:
    if job.shape[0] >= job.shape[1] or job.settings.get("pairwise"):
        return _correlations.correlation_need(job)
    return Need(2 * job.cells, "the standardised rows", "Use fewer columns.")


_AXES = {"loadings": ".a", "uniquenesses": ".", "communalities": "."}
_FACTORS = Method(
    "FactorAnalysis",
    factor,
    statistic="moments",
    memory_needed=_memory_needed,
    axis_prefix="F",
    axes=_AXES | {"factor_variance": "s", "factor_correlation": "aa"},
    other_axes={"structure": ".a", "rotation_matrix": ".a", "score_weights": "a."}
    | {"explained_variance_ratio": "s"},
)


@estimator(_FACTORS)
class FactorAnalysis(Projection, Density, OnCorrelations, Streaming):
    """Exploratory factor analysis, on the correlation scale.

    Parameters
    ----------
    n_components : int
    method : {"ml", "minres"}
        Maximum likelihood, or least squares on the correlations.
    rotation : {"varimax", "quartimax", "equamax", "promax", "oblimin", "geomin"}, optional
        The last three let the factors correlate.
    normalize : bool, optional
        Kaiser normalisation. As in R, the default is on for "varimax" and "promax" only.
    n_starts : int
        How many starts the rotation tries.
    scores : {"regression", "bartlett"}
        What `transform` gives.
    missing : None or "pairwise"
        "pairwise" takes NaN for a missing value: each correlation uses the rows that have both
        columns, and each row is scored from the cells it has.
    optimizer : optax.GradientTransformation, optional
        Drives the descent on the log uniquenesses. The default takes Newton's steps.
    tol : float, optional
        Stop when a Newton step would move no uniqueness by more than this.
    max_iter : int, optional
    random_state, copy
        Accepted as in scikit-learn. No result is random and the input is never overwritten.

    Attributes
    ----------
    loadings_, structure_ : (d, k)
        The pattern, and the correlations of the variables with the factors.
    uniquenesses_, communalities_ : (d,)
    heywood_ : (d,) bool
        Which uniquenesses are held at the bound of 0.005.
    factor_correlation_ : (k, k)
    factor_variance_, explained_variance_ratio_ : (k,)
    unrotated_loadings_, rotation_matrix_ : (d, k), (k, k)
    chi_square_, dof_, p_value_, rmsea_, tli_, bic_ : float
        NaN for a singular matrix, which wide data has, or a model that is not identified.
    corrected_chi_square_ : float
        ``chi_square_`` without the noise that missing values add. The p-value and the indices rest
        on it.
    n_samples_, min_pair_count_, smoothing_ : float
        The n of the statistics; the fewest rows behind any one correlation; and the most that
        a pairwise correlation was moved to make the matrix positive definite.
    components_, noise_variance_, mean_, scale_ : (k, d) and (d,)
        In the data's units.
    n_iter_, rank_ : int
    model_ : `jdimred.core.factor.FactorModel`

    Examples
    --------
    >>> X, y = load_wine(return_X_y=True)
    >>> jdimred.FactorAnalysis(3, rotation="varimax").fit(X).factor_variance_.round(1)
    array([4. , 2.3, 1.3])
    """

    n_components: int = 1
    method: str = "ml"
    rotation: str | None = None
    _: KW_ONLY
    normalize: bool | None = None
    n_starts: int = 10
    scores: str = "regression"
    missing: str | None = None
    optimizer: Any = None
    tol: float | None = None
    max_iter: int | None = None
    random_state: Any = None
    copy: bool = True

    loadings_ = Fitted()
    structure_ = Fitted()
    uniquenesses_ = Fitted()
    communalities_ = Fitted()
    heywood_ = Fitted()
    factor_correlation_ = Fitted()
    factor_variance_ = Fitted()
    explained_variance_ratio_ = Fitted()
    unrotated_loadings_ = Fitted()
    rotation_matrix_ = Fitted()
    chi_square_ = Fitted()
    corrected_chi_square_ = Fitted(factor.corrected_chi_square)
    dof_ = Fitted()
    p_value_ = Fitted(factor.p_value)
    rmsea_ = Fitted()
    tli_ = Fitted()
    bic_ = Fitted()
    n_samples_ = Fitted()
    min_pair_count_ = Fitted()
    smoothing_ = Fitted()
    components_ = Fitted(factor.components)
    noise_variance_ = Fitted(factor.noise_variance)
    covariance_ = Fitted(factor.covariance)
    mean_ = Fitted()
    scale_ = Fitted()
    n_iter_ = Fitted()
    rank_ = Fitted()

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(f"optimizer must be an optax optimiser, got {self.optimizer!r}.")
        if self.n_components is None or self.n_starts is None:
            raise ValueError("n_components and n_starts must be integers; see parallel_analysis.")
        return {
            "n_components": inputs.count("n_components", self.n_components),
            "method": inputs.choice("method", self.method, factor.METHODS),
            "rotation": inputs.choice("rotation", self.rotation, (None, *rotation.METHODS)),
            "normalize": None if self.normalize is None else bool(self.normalize),
            "n_starts": inputs.count("n_starts", self.n_starts),
            "scores": inputs.choice("scores", self.scores, factor.SCORES),
            "pairwise": self._is_pairwise_complete(),
            "optimizer": self.optimizer,
            "tol": None if self.tol is None else inputs.real("tol", self.tol, 0),
            "max_iter": inputs.count("max_iter", self.max_iter),
        }

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        # One large Cholesky factorisation weighs less than the many small ones of the descent.
        order = min(schema.n_features, 512) if schema.n_features <= 4096 else schema.n_features
        return replace(super()._job(n_rows, schema, steps), largest_factorisation=order)

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        return model.loadings.shape[-1]

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        status, (size, count), texts = int(model.status), model.loadings.shape, []
        if status & Status.NOT_IDENTIFIED:
            most = sum(factor.degrees_of_freedom(size, k) >= 0 for k in range(1, size))
            texts.append(
                f"The model is not identified: {size} variables can determine at most {most} "
                f"factor(s), not {count}. Other loadings would fit equally well."
            )
        if status & Status.SINGULAR:
            reason = dependence(self._correlation(data), names)
            texts.append(f"{reason}, so there are no test statistics.")
        if status & Status.HEYWOOD:
            held = messages.columns(np.flatnonzero(np.asarray(model.heywood)), names)
            texts.append(
                f"Heywood case: the uniqueness of {held} "
                "is held at 0.005. There may be too many factors, or too few rows."
            )
        return super()._cautions(model, data, names) + [(UserWarning, text) for text in texts]

    def _for_matrices(self) -> "FactorAnalysis":
        return _MatrixFactorAnalysis(**self.get_params())

    def fit_correlation(self, r: Any, n_samples: float) -> Self:
        """Fit to the correlation or covariance matrix ``r`` (d, d) of ``n_samples`` rows.

        `transform` then takes centred rows on the scale of the matrix.
        """
        weight = inputs.real("n_samples", n_samples, 2)
        return self._adopt_fit(self._for_matrices().fit(r, sample_weight=weight))

    def get_covariance(self) -> AnyArray:
        """The covariance (d, d) that the model implies, in the data's units."""
        return self.covariance_

    def summary(self, *, cutoff: float = 0.0, sort: bool = False, digits: int = 2) -> str:
        """The loading table, factor variances and correlations, and fit statistics, as text.

        Loadings smaller than ``cutoff`` are left blank. ``sort`` groups the variables by the
        factor on which they load most.
        """
        return render_loadings(self, cutoff, sort, digits)


class _MatrixFactorAnalysis(FromMatrix, FactorAnalysis):
    _method = _FACTORS.with_fit(matrix_fit(factor.fit_correlation))
