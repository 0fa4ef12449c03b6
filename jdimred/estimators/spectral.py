"""`PCA` and `TruncatedSVD`."""

import numbers
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.metaestimators import available_if

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import resolution
from jdimred._numerics.krylov import most_in_krylov_block
from jdimred._numerics.models import FATAL, Status
from jdimred._runtime.executor import Dataset
from jdimred._runtime.method import Job, Method, Need, Padding, Plan, Settings, in_float64
from jdimred._tables import placement
from jdimred._tables.linear import LinearMap
from jdimred._tables.placement import AnyArray
from jdimred.core import pca, svd
from jdimred.core._solvers import spectrum
from jdimred.estimators import _inputs as inputs, _messages as messages
from jdimred.estimators._base import Density, Fitted, Invertible, Projection, Schema, estimator
from jdimred.estimators._correlations import FromMatrix, matrix_fit
from jdimred.estimators._streams import Streaming

_MAX_SPARSE_FOR_SVD = 2048
_SOLVERS = {"auto": "auto", "covariance_eigh": "covariance", "gram": "gram", "full": "svd"}
_SOLVERS |= dict.fromkeys(("krylov", "arpack", "randomized"), "krylov")


def _sparse_solver(job: Job) -> Settings:
    count = job.settings["n_components"] or min(job.shape)
    auto = job.settings["solver"] == "auto"
    return {"solver": spectrum.choose_solver(*job.shape, count, sparse=True)} if auto else {}


def _retry(job: Job, status: int) -> Settings | None:
    if status & FATAL or job.settings.get("missing"):
        return in_float64(job, status)
    if status & Status.NOT_CONVERGED:
        return {"solver": "covariance" if job.shape[0] >= job.shape[1] else "gram"}
    # The SVD reads dense tiles, and all rows at once if they are fewer than the columns.
    feasible = not job.sparse or job.shape[1] <= min(job.shape[0], _MAX_SPARSE_FOR_SVD)
    by_svd = {"solver": "svd"} if status & Status.UNRESOLVED and feasible else None
    return in_float64(job, status) or by_svd


def _has_a_faint_column(job: Job, rows: np.ndarray) -> bool:
    """All axes are wanted, and their variances span at least what the columns' do."""
    changes = ("n_components", "variance_fraction", "standardize", "column_weight", "max_rank")
    if any(
        job.settings.get(name) is not None and job.settings[name] is not False for name in changes
    ):
        return False
    with np.errstate(all="ignore"):
        variances = rows.var(axis=0, dtype=np.float64)
    return bool(np.any((variances > 0) & (variances < resolution(job.dtype) * variances.max())))


def _memory_needed(job: Job) -> Need:
    (n_rows, n_features), solver = job.shape, job.settings["solver"]
    count = job.settings["n_components"] or min(job.shape)
    if job.settings.get("missing"):
        cells = 2 * (n_features + min(n_rows, 256)) * count**2
        return Need(cells, "a k x k matrix for each column", "Ask for fewer components.")
    solver = spectrum.choose_solver(n_rows, n_features, count) if solver == "auto" else solver
    if solver == "krylov":
        return Need(4 * count * n_features, f"{count:,} components", "Ask for fewer.")
    size = {"covariance": n_features, "gram": n_rows}.get(solver, min(job.shape))
    rows = n_rows * n_features * (solver != "covariance" and size == n_rows and not job.sparse)
    what = f"a {size:,} x {size:,} matrix and its eigenvectors"
    way = "With a small count for n_components, the default solver needs no such matrix."
    return Need(3 * size**2 + count * n_features + rows, what, way)


def _spare_axes(job: Job, n_columns: int, n_classes: int) -> Plan | None:
    is_special = any(map(job.settings.get, ("missing", "rotation", "by_evidence")))
    is_special |= "max_rank" in job.settings
    if is_special or job.settings.get("column_weight") is not None:
        return None
    (n_rows, n_features), solver = job.shape, job.settings["solver"]
    count = job.settings["n_components"] or min(job.shape)
    solver = spectrum.choose_solver(n_rows, n_features, count) if solver == "auto" else solver
    settings, sizes = {"solver": solver}, {"k": count}
    if job.method.core is pca:
        settings |= {"n_padding": np.asarray(n_columns - n_features, np.int32), "whiten": False}
        sizes["whiten"] = job.settings["whiten"]
    most = most_in_krylov_block(count) if solver == "krylov" else eigen.most_in_block(count)
    if solver == "covariance" and eigen.is_direct(n_columns, most):
        most = n_columns
    spare = {
        "n_components": min(most, n_columns if n_rows >= n_features else n_rows),
        "max_rank": np.asarray(count, np.int32),
    }
    return Plan(settings | spare, sizes)


def _pca_map(model: Any, verb: str, x: Any) -> LinearMap | None:
    leaves_out = model.left_out is not None and model.left_out.any() and not issparse(x)
    if verb != "transform" or leaves_out:
        return None
    # Dividing the components of a wide table by ones would take longer than applying them.
    scaled = model.whiten or np.any(model.scale != 1)
    centre, axes = pca.projection(model) if scaled else (model.mean, model.components)
    return LinearMap(centre, axes, 1.0 if model.whiten else model.explained_variance**0.5)


def _svd_map(model: Any, verb: str, x: Any) -> LinearMap:
    (centre, axes), values = svd.projection(model), model.singular_values[:, None]
    return LinearMap(centre, axes if verb == "transform" else axes / (values + (values == 0)))


_DIMS = dict.fromkeys(("singular_values", "explained_variance", "explained_variance_ratio"), "k")
_SVD = Method(
    "TruncatedSVD",
    svd,
    reads_sparse=True,
    sparse_settings=_sparse_solver,
    retry=_retry,
    memory_needed=_memory_needed,
    linear_map=_svd_map,
    padding=Padding(_spare_axes, _DIMS | {"components": "kd"}),
    axis_prefix="SV",
    axes={"components": "a."} | dict.fromkeys(_DIMS, "s"),
    truncate=svd.truncate,
)
_VARIANCES = {"explained_variance": "s", "explained_variance_ratio": "s"}
_PCA = replace(
    _SVD,
    name="PCA",
    core=pca,
    statistic="moments",
    foresees_rounding=_has_a_faint_column,
    linear_map=_pca_map,
    padding=Padding(_spare_axes, _DIMS | {"components": "kd", "mean": "d", "scale": "d"}),
    axis_prefix="PC",
    axes={"components": "a.", "loadings": ".a"} | _VARIANCES,
    other_axes={"singular_values": "s", "score_weights": "a.", "factor_correlation": "aa"},
    truncate=pca.truncate,
)


class Spectral(Projection, Invertible):
    """A count or a share of components, and the solvers that find them."""

    _solver_setting: str
    n_components: Any
    tol: float

    components_ = Fitted(axis=-2)
    explained_variance_ = Fitted(axis=-1)
    explained_variance_ratio_ = Fitted(axis=-1)
    singular_values_ = Fitted(axis=-1)
    n_samples_ = Fitted()
    rank_ = Fitted()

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

    def _solver(self) -> str:
        name = self._solver_setting
        return _SOLVERS[inputs.choice(name, getattr(self, name), _SOLVERS)]

    def _check_size(self, n_rows: int, n_features: int) -> None:
        inputs.require_components(self._request()[0], n_rows, n_features)

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        count, share = self._request()
        tol, solver = inputs.real("tol", self.tol, 0) or None, self._solver()
        return {"n_components": count, "variance_fraction": share, "solver": solver, "tol": tol}

    def _job(self, n_rows: int, schema: Schema, steps: int | None, pairwise: bool = False) -> Job:
        job = super()._job(n_rows, schema, steps, pairwise=self._solver() == "gram")
        count, order = job.settings["n_components"], min(job.shape)
        if count and self._solver() != "svd":
            # Few components are found in a subspace a few times their number.
            order = min(order, 8 * (count + 8))
        return replace(job, largest_factorisation=order, shiftable=self._method.core is pca)

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        count, share = self._request()
        if share is not None:
            return np.maximum(np.asarray(model.rank), 1)
        return count or np.minimum(np.fmax(np.asarray(model.n_samples).round(), n_rows), n_features)

    def _trimmed(self, model: Any, width: int) -> Any:
        size = placement.round_up(max(width, 1))
        return model if size >= model.components.shape[-2] else self._cut(model, size)

    def _input_width(self, model: Any, inverse: bool) -> int:
        return model.components.shape[-2 if inverse else -1]


_RANDOMIZED: Settings = {
    "random_state": None,
    "n_oversamples": 10,
    "power_iteration_normalizer": "auto",
}


@estimator(_PCA, _RANDOMIZED | {"copy": True, "iterated_power": "auto"})
class PCA(Spectral, Density, Streaming):
    """Principal component analysis, of a dense or sparse table.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count; a share of the variance in (0, 1], to keep the fewest components that explain
        it; "mle" for Minka's choice; or None for ``min(n, d)``.
    standardize : bool
        Analyse the correlation matrix, so that the columns' units do not matter.
    whiten : bool or "zca"
        Have `transform` give scores of unit variance. "zca" turns them back onto the d columns;
        ``n_components_`` is then d, and ``rank_`` counts the components that were kept.
    column_weight : (d,), optional
        Multiplies each column's variance, as areas or a block's share do. A column of weight 0 is
        left out, even if it holds NaN, and is 0 in every result.
    rotation : str, optional
        A rotation of `FactorAnalysis` that needs no target, for a count of components. Scores then
        have unit variance, and all attributes are those of the rotated axes.
    missing : None or "em"
        "em" takes NaN for a missing value. It fits probabilistic PCA to the cells there are, by
        maximum likelihood, and gives each missing value of a new row its expected value. It needs a
        count of components.
    svd_solver : {"auto", "covariance_eigh", "gram", "krylov", "full"}
        All give the same answer; "auto" takes the fastest for the shape. "full" is the SVD,
        and "arpack" and "randomized" mean "krylov". If a requested component is too small for
        the solver, the fit is repeated in float64, and then by SVD.
    tol : float
        The relative residual at which "krylov" stops; 0 means four times the root of epsilon.
        For "em" it is the relative distance left to go.


    Attributes
    ----------
    components_ : (k, d)
        Orthonormal rows with their largest entry positive. Those past ``rank_`` are zero.
    loadings_ : (d, k)
        Components times their standard deviations. Under ``standardize``, the correlations of
        the variables with the scores.
    explained_variance_, explained_variance_ratio_, singular_values_ : (k,)
    factor_correlation_ : (k, k)
        Of the rotated scores; None without a rotation.
    mean_, scale_ : (d,)
    noise_variance_ : float
        The variance that the components leave, over the d - k other directions.
    n_components_, rank_ : int
    n_samples_ : float
    model_ : `jdimred.core.pca.PCAModel`

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.PCA(2).fit(X).explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    n_components: int | float | str | None = None
    _: KW_ONLY
    standardize: bool = False
    whiten: bool | str = False
    column_weight: Any = None
    rotation: str | None = None
    missing: str | None = None
    svd_solver: str = "auto"
    tol: float = 0.0

    n_oversamples: int = 10
    power_iteration_normalizer: str = "auto"

    _solver_setting = "svd_solver"

    loadings_ = Fitted(pca.loadings, axis=-1)
    mean_ = Fitted()
    scale_ = Fitted()
    noise_variance_ = Fitted()
    factor_correlation_ = Fitted()

    def _request(self) -> tuple[int | None, float | None]:
        # A share of 1 cuts nothing, but has the width read from the rank.
        if str(self.n_components) == "0":
            return 1, None
        return (None, 1.0) if str(self.n_components) == "mle" else super()._request()

    def _check_size(self, n_rows: int, n_features: int) -> None:
        super()._check_size(n_rows, n_features)
        if str(self.n_components) == "mle" and n_rows < n_features:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")

    def _settings(self, shape: tuple[int, int], n_classes: int) -> dict[str, Any]:
        settings = super()._settings(shape, n_classes)
        missing = inputs.choice("missing", self.missing, (None, "em"))
        if missing and settings["n_components"] is None:
            raise ValueError("missing='em' needs n_components to be a count, such as PCA(2).")
        own: Settings = {"standardize": bool(self.standardize), "whiten": bool(self.whiten)}
        if isinstance(self.whiten, str):
            own["whiten"], count = (
                inputs.choice("whiten", self.whiten, ("zca",)),
                self._request()[0],
            )
            own |= {"n_components": None, "max_rank": count and np.asarray(count, np.int32)}
        if str(self.n_components) == "0":
            own["max_rank"] = np.asarray(0, np.int32)
        if str(self.n_components) == "mle":
            own |= {"by_evidence": True, "variance_fraction": None}
        if self.rotation is not None:
            if settings["n_components"] is None or self.whiten == "zca":
                raise ValueError("A rotation needs a count of components, and no whiten='zca'.")
            own["rotation"] = self.rotation
        if self.column_weight is not None:
            weight = own["column_weight"] = np.asarray(self.column_weight, np.float64)
            if weight.shape != shape[1:] or not np.all((weight >= 0) & (weight < np.inf)):
                raise ValueError(f"column_weight must be {shape[1]} finite numbers, none negative.")
        return settings | own | {"missing": missing}

    @property
    def _missing_advice(self) -> str | None:  # type: ignore[override]
        return None if self.missing else "With missing='em', every cell there is gets used. "

    def _is_nested(self) -> bool:
        return not (self.missing or self.rotation or self.whiten == "zca")

    def _widths(self, model: Any, n_rows: Any, n_features: int) -> Any:
        if str(self.n_components) == "0":
            return 0
        return n_features if self.whiten == "zca" else super()._widths(model, n_rows, n_features)

    def _input_width(self, model: Any, inverse: bool) -> int:
        return super()._input_width(model, inverse and model.whitening is None)

    def _keeps_moments(self) -> bool:
        return not self.noise_variance_.item()

    def _cautions(self, model: Any, data: Dataset, names: Any) -> list[messages.Caution]:
        status = int(model.status)
        lost = status & Status.UNRESOLVED if data.moments is not None else 0
        found = messages.cautions(status ^ lost, data, names)
        if lost:
            text = (
                f"The variances after the first {model.rank.item()} are zero or inexact: the "
                "columns are dependent, or those are too small for a stream to resolve. "
                "standardize=True helps if the columns' scales differ."
            )
            found.append((UserWarning, text))
        if model.rank.item() == 0 and str(self.n_components) != "0":
            found.append((UserWarning, "Every column is constant, so all components are zero."))
        elif not isinstance(self, FromMatrix) and inputs.is_correlation(data.x):
            text = (
                "X looks like a correlation matrix, but its rows were taken for observations. For "
                "the matrix's own components use PCA.fit_correlation, and for its factors "
                "FactorAnalysis.fit_correlation."
            )
            found.append((UserWarning, text))
        return found

    def _for_matrices(self) -> "PCA":
        return _MatrixPCA(**self.get_params())

    def fit_correlation(self, r: Any, n_samples: float = 1e9) -> Self:
        """Fit to the correlation or covariance matrix ``r`` (d, d) of ``n_samples`` rows.

        `transform` then takes centred rows on the scale of the matrix.
        """
        weight = inputs.real("n_samples", n_samples, 2)
        return self._adopt_fit(self._for_matrices().fit(r, sample_weight=weight))

    def get_covariance(self) -> AnyArray:
        """The covariance (d, d) under probabilistic PCA, in the data's units."""
        return self._derived(pca.covariance)

    def get_precision(self) -> AnyArray:
        """The inverse of `get_covariance`."""
        return self._derived(pca.precision)

    def t_squared(self, X: Any) -> AnyArray:
        """Hotelling's T-squared (n,): how far each row is from the mean, within the components."""
        return self._apply("t_squared", X)

    def residual(self, X: Any) -> AnyArray:
        """The squared distance (n,) of each row from the span of the components: Q, or SPE."""
        return self._apply("residual", X)

    def t_squared_contributions(self, X: Any) -> AnyArray:
        """Each variable's part (n, d) of `t_squared`."""
        return self._apply("t_squared_contributions", X)

    def residual_contributions(self, X: Any) -> AnyArray:
        """Each variable's part (n, d) of `residual`."""
        return self._apply("residual_contributions", X)

    @available_if(lambda self: self.missing is not None)
    def impute(self, X: Any) -> AnyArray:
        """``X`` with each missing value at its expected value, given the row's other cells."""
        return self._apply("impute", X)


def _of_matrix(matrix: Any, n_samples: Any, solver: str, tol: Any, missing: Any, **own: Any) -> Any:
    return pca.fit_correlation(matrix, n_samples, **own)


class _MatrixPCA(FromMatrix, PCA):
    _method = replace(_PCA.with_fit(matrix_fit(_of_matrix)), padding=None, retry=in_float64)


@estimator(_SVD, _RANDOMIZED | {"n_iter": 5})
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

    Examples
    --------
    >>> X, y = load_iris(return_X_y=True)
    >>> jdimred.TruncatedSVD(2).fit(X).singular_values_.round(2)
    array([95.96, 17.76])
    """

    n_components: int | float | None = 2
    _: KW_ONLY
    algorithm: str = "auto"
    tol: float = 0.0

    _solver_setting = "algorithm"

    def left_vectors(self, X: Any) -> AnyArray:
        """The scores (n, k) of ``X`` over the singular values: U, for the training rows."""
        return placement.resized(self._apply("left_vectors", X), 1, self._n_features_out)
