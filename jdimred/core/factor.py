"""Exploratory factor analysis: ``R = L Phi L' + Psi`` on the correlation scale.

Fitted by descent on the log uniquenesses, which are held between 0.005 and 1.
Reference: Lawley and Maxwell, *Factor Analysis as a Statistical Method* (1971).
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.linear.cholesky import invert_small, least_ridge
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.rows import Rows, Tile, as_rows, as_table, map_rows
from jdimred._numerics.scales import reciprocal, root
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred.core import correlation
from jdimred.core._model import location, model, static
from jdimred.core._solvers import latent, spectrum, uniqueness, within_class
from jdimred.core.correlation import Correlation
from jdimred.core.diagnostics import chi_square_tail
from jdimred.core.moments import Moments, accumulate, of_one_class
from jdimred.core.rotation import rotate

METHODS = ("ml", "minres")
SCORES = ("regression", "bartlett")
_STATIC = (
    "n_components",
    "method",
    "rotation",
    "normalize",
    "n_starts",
    "scores",
    "optimizer",
    "max_iter",
)


@model
class FactorModel:
    """Factors sorted by variance. Those past ``rank`` have no loadings.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` is the standard deviation, dividing by n.
    correlations : (d, d), or (n, d) for wide data
        The matrix that was fitted, or rows whose cross-product it is.
    loadings, structure : (d, k)
        The pattern, and the correlations of the variables with the factors.
    uniquenesses, communalities : (d,)
    heywood : (d,) bool
        Which uniquenesses are held at their lower bound.
    factor_correlation : (k, k)
    factor_variance, explained_variance_ratio : (k,)
        On the correlation scale, and as a share of d.
    unrotated_loadings, rotation_matrix : (d, k), (k, k)
        ``structure = unrotated_loadings @ rotation_matrix``.
    chi_square, dof, rmsea, tli, bic : float
        The likelihood ratio test with Bartlett's correction, and the indices made from it.
        NaN for a singular matrix or a model that is not identified.
    n_samples, min_pair_count, smoothing : float
        As in `jdimred.core.correlation.Correlation`.
    n_iter, rank, status : int
    """

    mean: Array = location()
    scale: Array
    correlations: Array
    loadings: Array
    structure: Array
    uniquenesses: Array
    communalities: Array
    heywood: Array
    factor_correlation: Array
    factor_variance: Array
    explained_variance_ratio: Array
    unrotated_loadings: Array
    rotation_matrix: Array
    chi_square: Array
    dof: Array
    rmsea: Array
    tli: Array
    bic: Array
    n_samples: Array
    min_pair_count: Array
    smoothing: Array
    n_iter: Array
    rank: Array
    status: Array
    scores: str = static()
    allows_gaps: bool = static()


class _Settings(NamedTuple):
    n_components: int
    method: str
    rotation: str | None
    normalize: bool | None
    n_starts: int
    scores: str
    optimizer: optax.GradientTransformation | None
    max_iter: int | None
    allows_gaps: bool = False


def degrees_of_freedom(n_features: int, n_components: int) -> float:
    """Correlations less free parameters. The model is not identified if this is negative."""
    return ((n_features - n_components) ** 2 - n_features - n_components) / 2


def _statistics(
    source: Correlation, log_determinant: Array, solution: uniqueness.Solution
) -> dict[str, Array]:
    psi, loadings = solution.uniquenesses, solution.loadings
    (size, count), n = loadings.shape, source.n_samples
    weighted = loadings.T / psi
    inverse, log_core = invert_small(jnp.eye(count, dtype=psi.dtype) + matmul(weighted, loadings))
    absorbed = jnp.sum(inverse * inner(within_class.times(source.matrix, weighted), weighted))
    discrepancy = jnp.sum(1 / psi + jnp.log(psi) - 1) - absorbed + log_core - log_determinant

    dof = degrees_of_freedom(size, count)
    effective = n - 1 - (2 * size + 5) / 6 - 2 * count / 3
    chi_square = jnp.where((effective > 0) & (dof >= 0), effective, jnp.nan)
    chi_square = chi_square * jnp.maximum(discrepancy, 0)
    per_freedom = chi_square / dof if dof > 0 else chi_square * jnp.nan
    baseline = -log_determinant * effective / (size * (size - 1) / 2)
    return {
        "chi_square": chi_square,
        "dof": jnp.asarray(dof, psi.dtype),
        "rmsea": root((per_freedom - 1) / (n - 1)),
        "tli": (baseline - per_freedom) / (baseline - 1),
        "bic": chi_square - dof * jnp.log(n),
    }


@partial(jax.jit, static_argnames=("settings", "given"))
def _solve(
    source: Correlation, tol: ArrayLike | None, settings: _Settings, given: bool = False
) -> FactorModel:
    """``source.matrix`` may be wide rows; ``given`` says that it may be indefinite."""
    size, count = source.matrix.shape[1], settings.n_components
    if not 1 <= count < size:
        raise ValueError(f"n_components must be from 1 to n_features - 1, with n_features={size}.")
    if settings.method not in METHODS or settings.scores not in SCORES:
        raise ValueError(f"method must be one of {METHODS}, and scores one of {SCORES}.")
    likelihood = settings.method == "ml"
    status = unless_fatal(source.status, flag(source.scale == 0, Status.CONSTANT_COLUMN))
    if given and likelihood:
        indefinite = correlation.is_indefinite(source.matrix, source.data_eps)
        status = unless_fatal(status, flag(indefinite, Status.NOT_POSITIVE_DEFINITE))
    log_determinant, singular = source.n_samples * jnp.nan, jnp.int32(0)
    if not within_class.is_wide(source.matrix):
        log_determinant, singular = correlation.log_determinant(source)

    # A failed member gets a problem that is solved at once, so as not to hold up its batch.
    matrix = jnp.where(
        is_fatal(status), jnp.eye(len(source.matrix), size, dtype=bool), source.matrix
    )
    profile = uniqueness.Profile(matrix, count, likelihood)
    solution = uniqueness.solve(profile, settings.optimizer, tol, settings.max_iter)
    unrotated = rotate(solution.loadings, method=None).loadings
    rotated = rotate(
        unrotated,
        method=settings.rotation,
        normalize=settings.normalize,
        n_starts=settings.n_starts,
    )
    status = unless_fatal(
        status,
        singular
        | rotated.status
        | flag(~solution.converged, Status.NOT_CONVERGED)
        | flag(solution.heywood, Status.HEYWOOD)
        | flag(degrees_of_freedom(size, count) < 0, Status.NOT_IDENTIFIED),
    )
    fitted = FactorModel(
        mean=source.mean,
        scale=source.scale,
        correlations=source.matrix,
        loadings=rotated.loadings,
        structure=matmul(unrotated, rotated.matrix),
        uniquenesses=solution.uniquenesses,
        communalities=jnp.sum(unrotated**2, axis=1),
        heywood=solution.heywood & ~is_fatal(status),
        factor_correlation=rotated.factor_correlation,
        factor_variance=rotated.factor_variance,
        explained_variance_ratio=rotated.factor_variance / size,
        unrotated_loadings=unrotated,
        rotation_matrix=rotated.matrix,
        n_samples=source.n_samples,
        min_pair_count=source.min_pair_count,
        smoothing=source.smoothing,
        n_iter=solution.n_iter,
        rank=jnp.sum(jnp.any(unrotated != 0, axis=0), dtype=jnp.int32),
        status=status,
        scores=settings.scores,
        allows_gaps=settings.allows_gaps,
        **_statistics(source, log_determinant, solution),
    )
    return spoil(fitted, status)


@jax.jit
def _wide(moments: Moments, tile: Tile) -> Correlation:
    """Standardised rows in place of the matrix that is their cross-product."""
    frame = spectrum.Frame.of(moments, reciprocal(root(moments.scaled_squares)))
    return correlation.describe(moments, frame.weighted(tile))


@partial(jax.jit, static_argnames=(*_STATIC, "pairwise", "dtype"))
def fit(
    x: ArrayLike | Rows,
    *,
    n_components: int,
    weights: ArrayLike | None = None,
    method: str = "ml",
    rotation: str | None = None,
    normalize: bool | None = None,
    n_starts: int = 10,
    scores: str = "regression",
    pairwise: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    tol: ArrayLike | None = None,
    max_iter: int | None = None,
    dtype: DTypeLike | None = None,
) -> FactorModel:
    """Fit ``n_components`` common factors to a table.

    Parameters
    ----------
    x : (n, d)
        For wide data of more than 128 columns and no gaps, no (d, d) matrix is built.
    method : {"ml", "minres"}
        Maximum likelihood, or least squares on the correlations.
    rotation, normalize, n_starts
        As ``method``, ``normalize`` and ``n_starts`` of `jdimred.core.rotation.rotate`.
    scores : {"regression", "bartlett"}
        What `transform` gives: the factors' expected values, or unbiased estimates.
    pairwise : bool
        Take NaN for a gap, as in `jdimred.core.correlation.fit`. New rows are then scored from
        the cells they have.
    optimizer : optax.GradientTransformation, optional
        It gets the gradient in the log uniquenesses. The default takes Newton's steps, or
        Fisher scoring's above 128 columns. Each new optimiser object compiles anew.
    tol : float, optional
        Stop when a Newton or scoring step would move no uniqueness by more than this.
    max_iter : int, optional
        300 by default, and 10,000 with an ``optimizer``.
    """
    rows = as_rows(x, None, weights, dtype)
    wide = rows.n_features > max(rows.n_rows, uniqueness.MOST_COLUMNS_FOR_NEWTON)
    if wide and not pairwise:
        tile = Tile(rows.whole(), rows.weights, rows.labels)
        source = _wide(accumulate(rows, diagonal=True), tile)
    else:
        source = correlation.of_rows(rows, pairwise)
    settings = _Settings(
        n_components, method, rotation, normalize, n_starts, scores, optimizer, max_iter, pairwise
    )
    return _solve(source, tol, settings)


@partial(jax.jit, static_argnames=(*_STATIC, "dtype"))
def fit_correlation(
    matrix: ArrayLike,
    n_samples: ArrayLike,
    *,
    n_components: int,
    method: str = "ml",
    rotation: str | None = None,
    normalize: bool | None = None,
    n_starts: int = 10,
    scores: str = "regression",
    optimizer: optax.GradientTransformation | None = None,
    tol: ArrayLike | None = None,
    max_iter: int | None = None,
    dtype: DTypeLike | None = None,
) -> FactorModel:
    """`fit`, from the correlation or covariance ``matrix`` (d, d) of ``n_samples`` rows.

    `transform` then takes centred rows on the scale of the matrix. A matrix with negative
    eigenvalues has no likelihood, but can be fitted by "minres".
    """
    settings = _Settings(
        n_components, method, rotation, normalize, n_starts, scores, optimizer, max_iter
    )
    return _solve(correlation.from_matrix(matrix, n_samples, dtype=dtype), tol, settings, True)


@partial(jax.jit, static_argnames=_STATIC)
def fit_moments(moments: Moments, **settings: object) -> FactorModel:
    """`fit`, from the moments of the rows, with the keywords of `fit_correlation`."""
    source = correlation.fit_moments(moments)
    fitted = fit_correlation(source.matrix, source.n_samples, **settings)
    status = unless_fatal(source.status, flag(source.scale == 0, Status.CONSTANT_COLUMN))
    status = unless_fatal(status, fitted.status)
    return spoil(replace(fitted, mean=source.mean, scale=source.scale, status=status), status)


@jax.jit
def to_moments(model: FactorModel) -> Moments:
    """The moments of the training rows, which must have had no gaps."""
    scatter = within_class.as_matrix(model.correlations) * model.n_samples
    return of_one_class(model.n_samples, model.mean, model.scale, scatter)


def _standardised(model: FactorModel, tile: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments of `latent.posterior`. Without gaps all rows share one precision matrix."""
    seen = ~jnp.isnan(tile) if model.allows_gaps else jnp.ones_like(tile[:1], bool)
    z = jnp.where(seen, (tile - model.mean) / model.scale, 0)
    return z, seen, model.unrotated_loadings, model.uniquenesses


@jax.jit
def transform(model: FactorModel, x: ArrayLike) -> Array:
    """The factor scores (n, k) of ``x`` (n, d), from the covariance that the model implies."""
    # Bartlett's scores have no prior. A trace of one gives 0 for a factor that nothing measures.
    prior = 1.0 if model.scores == "regression" else least_ridge(model.mean.dtype)

    def scores(tile: Array) -> Array:
        found = latent.posterior(*_standardised(model, tile), prior)
        return matmul(found.scores, model.rotation_matrix)

    return map_rows(scores, as_table(x, model.mean.shape[0]), model.rotation_matrix.size)


@jax.jit
def score_samples(model: FactorModel, x: ArrayLike) -> Array:
    """The Gaussian log likelihood (n,) of each row, in the data's units."""

    def log_likelihood(tile: Array) -> Array:
        given = _standardised(model, tile)
        return latent.log_likelihood(*given, model.scale, latent.posterior(*given))

    return map_rows(log_likelihood, as_table(x, len(model.mean)), model.rotation_matrix.size)


@jax.jit
def p_value(model: FactorModel) -> Array:
    """The chance of so large a ``chi_square`` if this many factors are enough."""
    return chi_square_tail(model.chi_square, model.dof)


@jax.jit
def components(model: FactorModel) -> Array:
    """The loadings in the data's units, (k, d)."""
    return model.loadings.T * model.scale


@jax.jit
def noise_variance(model: FactorModel) -> Array:
    """The uniquenesses in the data's units, (d,)."""
    return model.uniquenesses * model.scale**2


@jax.jit
def covariance(model: FactorModel) -> Array:
    """The covariance (d, d) that the model implies, in the data's units."""
    common = model.unrotated_loadings * model.scale[:, None]
    return inner(common, common) + jnp.diag(noise_variance(model))
