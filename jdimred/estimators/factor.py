"""The `FactorAnalysis` estimator."""

from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from jdimred._numerics.models import Status
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, Settings
from jdimred._tables import placement
from jdimred._tables.placement import AnyArray
from jdimred.core import factor, reliability, rotation
from jdimred.estimators import (
    _correlations,
    _inputs as inputs,
    _messages as messages,
)
from jdimred.estimators._base import Density, Fitted, Projection, Schema, estimator
from jdimred.estimators._correlations import FromMatrix, OnCorrelations, dependence, matrix_fit
from jdimred.estimators._loading_table import Summary, render_loadings
from jdimred.estimators._streams import Streaming


def _needs_rows(settings: Settings) -> bool:
    is_ordinal = settings.get("n_levels") or settings.get("correlation") == "polychoric"
    return bool(is_ordinal or settings.get("pairwise") or settings.get("missing"))


class _RMSEAInterval(Fitted):
    """From the noncentral chi-square distributions that have the statistic at their 5% ends."""

    def read(self, model: Any, dtype: np.dtype, width: int, stacked: bool = False) -> AnyArray:
        from scipy.special import chndtr, chndtrinc

        parts = super().read(model, dtype, width, stacked), model.dof, model.n_samples
        statistic, dof, n = (placement.to_numpy(own).astype(float)[..., None] for own in parts)
        tails = np.array([0.95, 0.05])
        shift = np.where(chndtr(statistic, dof, 0) <= tails, 0, chndtrinc(statistic, dof, tails))
        with np.errstate(all="ignore"):
            return np.sqrt(shift / dof / (n - 1)).astype(dtype)


def _memory_needed(job: Job) -> Need:
    if job.shape[0] >= job.shape[1] or _needs_rows(job.settings):
        return _correlations.correlation_need(job)
    return Need(2 * job.cells, "the standardised rows", "Use fewer columns.")


_AXES = {"loadings": ".a", "uniquenesses": ".", "communalities": "."}
_FACTORS = Method(
    "FactorAnalysis",
    factor,
    statistic="moments",
    needs_rows=_needs_rows,
    retry=_correlations.retry_correlations,
    memory_needed=_memory_needed,
    axis_prefix="F",
    axes=_AXES | {"factor_variance": "s", "factor_correlation": "aa"},
    other_axes={"structure": ".a", "rotation_matrix": ".a", "score_weights": "a."}
    | {"explained_variance_ratio": "s"},
)


_UNUSED: Settings = {"random_state": None, "copy": True, "noise_variance_init": None}


@estimator(_FACTORS, _UNUSED | {"svd_method": "randomized", "iterated_power": 3})
class FactorAnalysis(Projection, Density, OnCorrelations, Streaming):
    """Exploratory factor analysis, on the correlation scale.

    Parameters
    ----------
    n_components : int
    method : {"ml", "minres", "pa"}
        Maximum likelihood, or least squares on the correlations, to which iterated principal axes
        converge.
    rotation : str, optional
        "varimax", "quartimax", "equamax", "bifactor" or "procrustes"; or, to let the factors
        correlate, "promax", "oblimin", "geomin" or "target".
    correlation : {"pearson", "polychoric"}
        The second suits ordered answers, and takes missing ones; see `polychoric`.
    n_init : int
        How many starts the fit tries. The first is R's.
    target : (d, k), optional
        The loadings that "target" and "procrustes" aim at. NaN is free.
    normalize : bool, optional
        Kaiser normalisation. As in R, the default is on for "varimax" and "promax" only.
    n_starts : int
        How many starts the rotation tries.
    scores : {"regression", "bartlett", "tenberge"}
        What `transform` gives.
    missing : None or "pairwise"
        "pairwise" takes NaN for a missing value: each correlation uses the rows that have both
        columns, and each row is scored from the cells it has.
    optimizer : optax.GradientTransformation, optional
        Drives the descent on the log uniquenesses. The default takes Newton's steps.
    tol : float, optional
        Stop when a Newton step would move no uniqueness by more than this.
    max_iter : int, optional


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
        NaN for a singular matrix, which wide data has, for polychoric correlations, and for a model
        that is not identified.
    rmsea_interval_, srmr_ : (2,), float
        The 90% interval; and the root mean square of the residual correlations.
    determinacy_ : (k,)
        The correlation of each factor with its regression score.
    reliability_ : (k, 3)
        The number of items, standardised alpha and omega of each factor's scale: the items that
        load most on it, and by at least 0.3.
    loglike_ : (1,)
        The log likelihood of the training rows.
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
    correlation: str = "pearson"
    n_init: int = 1
    target: Any = None
    normalize: bool | None = None
    n_starts: int = 10
    scores: str = "regression"
    missing: str | None = None
    optimizer: Any = None
    tol: float | None = None
    max_iter: int | None = None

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
    rmsea_interval_ = _RMSEAInterval(factor.corrected_chi_square)
    srmr_ = Fitted(factor.srmr)
    determinacy_ = Fitted(factor.determinacy)
    reliability_ = Fitted(reliability.of_factors)
    loglike_ = Fitted(factor.loglike)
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
        if self.n_components is None:
            raise ValueError("n_components must be an integer; parallel_analysis suggests one.")
        return _correlations.ordinal_settings(self.correlation) | {
            "n_init": inputs.count("n_init", self.n_init or 0),
            "target": None if self.target is None else np.asarray(self.target, np.float64),
            "n_components": self.n_components and inputs.count("n_components", self.n_components),
            "method": inputs.choice("method", self.method, factor.METHODS),
            "rotation": inputs.choice("rotation", self.rotation, (None, *rotation.METHODS)),
            "normalize": None if self.normalize is None else bool(self.normalize),
            "n_starts": inputs.count("n_starts", self.n_starts or 0),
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
        return self.n_components and model.loadings.shape[-1]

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

    def get_precision(self) -> AnyArray:
        """The inverse of `get_covariance`."""
        return self._derived(factor.precision)

    def summary(
        self, *, cutoff: float = 0.0, sort: bool = False, digits: int = 2, intervals: Any = None
    ) -> Summary:
        """The loading table, factor variances and correlations, and fit statistics, as text.

        Loadings smaller than ``cutoff`` are left blank. ``sort`` groups the variables by the
        factor on which they load most. ``intervals`` is the result of `bootstrap`, to show with the
        loadings. The text's ``to_frame()`` gives the table as a DataFrame.
        """
        return render_loadings(self, cutoff, sort, digits, intervals)


class _MatrixFactorAnalysis(FromMatrix, FactorAnalysis):
    _method = _FACTORS.with_fit(matrix_fit(factor.fit_correlation))
