"""Exploratory factor analysis: ``R = L Phi L' + Psi`` on the correlation scale.

Fitted by descent on the log uniquenesses, which are held between 0.005 and 1.
Reference: Lawley and Maxwell, *Factor Analysis as a Statistical Method* (1971).
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg, models
from jdimred._numerics.arithmetic import inner, matmul, reciprocal, safe_sqrt, with_diagonal
from jdimred._numerics.linalg import invert_small, least_ridge
from jdimred._numerics.models import Status, flag, is_fatal, model, static, unless_fatal
from jdimred._numerics.moments import Tile, of_one_class
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Frame, Table, as_rows, as_table, map_rows
from jdimred.core import correlation, polychoric
from jdimred.core._solvers import latent, uniqueness, within_class
from jdimred.core.correlation import Correlation
from jdimred.core.diagnostics import chi_square_tail
from jdimred.core.moments import Moments
from jdimred.core.rotation import rotate

METHODS = ("ml", "minres", "pa")
SCORES = ("regression", "bartlett", "tenberge")
_MAX_ERROR = 2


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
    score_weights : (k, d)
        They turn a complete standardised row into its scores.
    chi_square, dof, rmsea, tli, bic : float
        The likelihood ratio test with Bartlett's correction, and the indices made from it.
        NaN for a singular matrix or a model that is not identified.
    n_samples, min_pair_count, smoothing : float
        As in `jdimred.core.correlation.Correlation`.
    n_iter, rank, status : int
    """

    mean: Array = models.location()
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
    score_weights: Array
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
    allows_missing: bool = static()


@jit
def components(model: FactorModel) -> Array:
    """The loadings in the data's units, (k, d)."""
    return model.loadings.T * model.scale


@jit
def noise_variance(model: FactorModel) -> Array:
    """The uniquenesses in the data's units, (d,)."""
    return model.uniquenesses * model.scale**2


@jit
def covariance(model: FactorModel) -> Array:
    """The covariance (d, d) that the model implies, in the data's units."""
    common = model.unrotated_loadings * model.scale[:, None]
    return inner(common, common) + jnp.diag(noise_variance(model))


def _uncorrelated_weights(matrix: Array, loadings: Array, regression: Array) -> Array:
    """Those of ten Berge and others (1999), whose scores have the factors' own correlations."""
    if not within_class.is_wide(matrix):
        regression = linalg.solve_semidefinite(matrix, loadings.T, purify=True).rows
    covariance = inner(within_class.times(matrix, regression), regression)
    values, vectors = eigen.leading_eigenpairs(covariance, len(covariance))
    return matmul(matmul(vectors.T * reciprocal(safe_sqrt(values)), vectors), regression)


@jit
def _solve(
    source: Correlation,
    *,
    n_components: int,
    method: str = "ml",
    rotation: str | None = None,
    normalize: bool | None = None,
    n_starts: int = 10,
    target: ArrayLike | None = None,
    n_init: int = 1,
    scores: str = "regression",
    optimizer: optax.GradientTransformation | None = None,
    tol: ArrayLike | None = None,
    max_iter: int | None = None,
    allows_missing: bool = False,
    given: bool = False,
) -> FactorModel:
    """``source.matrix`` may be wide rows; ``given`` says that it may be indefinite."""
    size, count = source.matrix.shape[1], n_components or 1
    if not 1 <= count < size:
        raise ValueError(f"n_components must be from 1 to n_features - 1, with n_features={size}.")
    if method not in METHODS or scores not in SCORES:
        raise ValueError(f"method must be one of {METHODS}, and scores one of {SCORES}.")
    likelihood = method == "ml"
    status = unless_fatal(source.status, flag(source.scale == 0, Status.CONSTANT_COLUMN))
    if given and likelihood:
        indefinite = correlation.is_indefinite(source.matrix, source.data_eps)
        status = unless_fatal(status, flag(indefinite, Status.NOT_POSITIVE_DEFINITE))
    log_determinant, singular = source.n_samples * jnp.nan, jnp.int32(0)
    if not within_class.is_wide(source.matrix):
        log_determinant, singular = correlation.log_determinant(source)

    # A failed member gets a problem that is solved at once, so as not to hold up its batch. Its one
    # factor has no loadings, which is also the model of no factors.
    identity = jnp.eye(len(source.matrix), size, dtype=bool)
    matrix = jnp.where(is_fatal(status) | (n_components == 0), identity, source.matrix)
    profile = uniqueness.Profile(matrix, count, likelihood)
    solution = uniqueness.solve(profile, optimizer, tol, max_iter, n_init)
    unrotated = rotate(solution.loadings, method=None).loadings
    rotated = rotate(
        unrotated, method=rotation, normalize=normalize, n_starts=n_starts, target=target
    )
    weights = latent.score_weights(unrotated, solution.uniquenesses, _prior(scores, matrix.dtype))
    if scores == "tenberge":
        weights = _uncorrelated_weights(matrix, unrotated, weights)
    flags = singular | rotated.status | solution.tie_flag | flag(solution.heywood, Status.HEYWOOD)
    flags |= flag(~solution.converged, Status.NOT_CONVERGED)
    flags |= flag(degrees_of_freedom(size, n_components) < 0, Status.NOT_IDENTIFIED)
    status = unless_fatal(status, flags)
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
        score_weights=matmul(rotated.matrix.T, weights),
        n_samples=source.n_samples,
        min_pair_count=source.min_pair_count,
        smoothing=source.smoothing,
        n_iter=solution.n_iter,
        rank=jnp.sum(jnp.any(unrotated != 0, axis=0), dtype=jnp.int32),
        status=status,
        scores=scores,
        allows_missing=allows_missing,
        **_statistics(source, log_determinant, solution, n_components),
    )
    return models.nan_if_fatal(fitted)


@jit
def _wide(moments: Moments, tile: Tile) -> Correlation:
    """Standardised rows in place of the matrix that is their cross-product."""
    frame = Frame.of(moments, reciprocal(safe_sqrt(moments.scaled_squares)))
    return correlation.describe(moments, frame.weighted(tile))


@partial(staged, forwards_to=_solve)
def fit(
    x: ArrayLike | Table,
    *,
    weights: ArrayLike | None = None,
    pairwise: bool = False,
    n_levels: int | None = None,
    dtype: DTypeLike | None = None,
    **settings: Any,
) -> FactorModel:
    """Fit ``n_components`` common factors to a table.

    Parameters
    ----------
    x : (n, d)
        For wide data of more than 128 columns and no missing values, no (d, d) matrix is built.
    n_components : int
    method : {"ml", "minres", "pa"}
        Maximum likelihood, which is the default, or least squares on the correlations. Iterated
        principal axes converge to the second, and are found in the same way.
    n_init : int
        How many starts the descent tries. The first is R's.
    n_levels : int, optional
        Fit the correlations of `jdimred.core.polychoric.fit`, which have no test statistics.
    rotation, normalize, n_starts, target
        As ``method`` and the others of `jdimred.core.rotation.rotate`.
    scores : {"regression", "bartlett", "tenberge"}
        What `transform` gives: the factors' expected values, by default; unbiased estimates; or
        scores that correlate as the factors do.
    pairwise : bool
        Take NaN for a missing value, as in `jdimred.core.correlation.fit`. New rows are then scored
        from the cells they have.
    optimizer : optax.GradientTransformation, optional
        It gets the gradient in the log uniquenesses. The default takes Newton's steps, or
        Fisher scoring's above 128 columns. Each new optimiser object compiles anew.
    tol : float, optional
        Stop when a Newton or scoring step would move no uniqueness by more than this.
    max_iter : int, optional
        300 by default, and 10,000 with an ``optimizer``.

    Examples
    --------
    >>> X, y = load_wine(return_X_y=True)
    >>> core.factor.fit(X, n_components=3).loadings.shape
    (13, 3)
    """
    table = as_table(x, None, weights, dtype)
    wide = table.n_features > max(table.n_rows, uniqueness.MAX_COLUMNS_FOR_NEWTON)
    if n_levels:
        source, pairwise = polychoric.fit(table, n_levels=n_levels), True
    elif wide and not pairwise:
        tile = table.as_tile()
        source = _wide(table.moments(diagonal=True), tile)
    else:
        source = correlation.of_rows(table, pairwise)
    return _solve(source, allows_missing=pairwise, **settings)


@partial(jit, forwards_to=_solve)
def fit_correlation(
    matrix: ArrayLike, n_samples: ArrayLike, *, dtype: DTypeLike | None = None, **settings: Any
) -> FactorModel:
    """`fit`, from the correlation or covariance ``matrix`` (d, d) of ``n_samples`` rows.

    `transform` then takes centred rows on the scale of the matrix. A matrix with negative
    eigenvalues has no likelihood, but can be fitted by "minres".
    """
    return _solve(correlation.from_matrix(matrix, n_samples, dtype=dtype), given=True, **settings)


@partial(jit, forwards_to=fit_correlation)
def fit_moments(moments: Moments, **settings: Any) -> FactorModel:
    """`fit`, from the moments of the rows, with the keywords of `fit_correlation`."""
    source = correlation.fit_moments(moments)
    fitted = fit_correlation(source.matrix, source.n_samples, **settings)
    status = unless_fatal(source.status, flag(source.scale == 0, Status.CONSTANT_COLUMN))
    status = unless_fatal(status, fitted.status)
    return models.nan_if_fatal(replace(fitted, mean=source.mean, scale=source.scale, status=status))


@jit
def to_moments(model: FactorModel) -> Moments:
    """The moments of the training rows, which must have had no missing values."""
    scatter = within_class.as_matrix(model.correlations) * model.n_samples
    return of_one_class(model.n_samples, model.mean, model.scale, scatter)


def _standardised(model: FactorModel, tile: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments of `latent.posterior`. Complete rows all share one precision matrix."""
    seen = ~jnp.isnan(tile) if model.allows_missing else jnp.ones_like(tile[:1], bool)
    z = jnp.where(seen, (tile - model.mean) / model.scale, 0)
    return z, seen, model.unrotated_loadings, model.uniquenesses


def _prior(scores: str, dtype: DTypeLike) -> float:
    # Bartlett's scores have no prior. A trace of one gives 0 for a factor that nothing measures.
    return least_ridge(dtype) if scores == "bartlett" else 1.0


def _posterior(model: FactorModel, tile: Array) -> latent.Posterior:
    return latent.posterior(*_standardised(model, tile), _prior(model.scores, model.mean.dtype))


def _is_determined(model: FactorModel, found: latent.Posterior) -> Array:
    """Which Bartlett scores (n, k) have an error not far above a factor's spread, or the least."""
    turn = model.rotation_matrix
    pairs = (turn[:, None] * turn).reshape(-1, len(turn))

    def variances(posterior: latent.Posterior) -> Array:
        return matmul(posterior.covariance.reshape(-1, turn.size), pairs)

    complete = _posterior(model, model.mean[None])
    # Rounding can give a singular precision matrix a huge variance of either sign.
    return jnp.abs(variances(found)) <= _MAX_ERROR**2 * jnp.maximum(variances(complete), 1)


def projection(model: FactorModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``.

    This holds for complete rows.
    """
    return model.mean, model.score_weights / model.scale


@jit
def transform(model: FactorModel, x: ArrayLike) -> Array:
    """The factor scores (n, k) of ``x`` (n, d), from the covariance that the model implies.

    A row with no cells has NaN, and so has a Bartlett score that the row's cells do not determine.
    """
    centre, axes = projection(model)

    def scores(tile: Array) -> Array:
        if not model.allows_missing:
            return inner(tile - centre, axes)
        found = _posterior(model, tile)
        rotated = matmul(found.scores, model.rotation_matrix)
        if model.scores == "tenberge":
            expected = inner(found.scores, model.unrotated_loadings) * model.scale
            rotated = inner(jnp.where(jnp.isnan(tile), expected, tile - centre), axes)
        if model.scores == "bartlett":
            rotated = jnp.where(_is_determined(model, found), rotated, jnp.nan)
        return latent.unless_empty(rotated, tile)

    return map_rows(scores, as_rows(x, model.mean.shape[0]), model.rotation_matrix.size)


@jit
def score_samples(model: FactorModel, x: ArrayLike) -> Array:
    """The Gaussian log likelihood (n,) of each row, in the data's units."""

    def log_likelihood(tile: Array) -> Array:
        given = _standardised(model, tile)
        found = latent.log_likelihood(*given, model.scale, latent.posterior(*given))
        return latent.unless_empty(found, tile) if model.allows_missing else found

    return map_rows(log_likelihood, as_rows(x, len(model.mean)), model.rotation_matrix.size)


def degrees_of_freedom(n_features: int, n_components: int) -> float:
    """Correlations less free parameters. The model is not identified if this is negative."""
    return ((n_features - n_components) ** 2 - n_features - n_components) / 2


def _inflation(source: Correlation, residual_metric: Array, psi: Array, dof: float) -> Array:
    """The mean chi-square of a true model over its degrees of freedom, for pairwise correlations.

    To first order the statistic is ``n trace((P D)^2) / 2``, with P the ``residual_metric`` and D
    the errors of the correlations (Satorra and Bentler, 1994). A column's missing values add noise
    to all its correlations together, and a pair's own count gives what is left for that one alone.
    """
    assert source.pair_counts is not None
    r, p, own = source.matrix, residual_metric, jnp.diagonal(residual_metric)
    excess = source.n_samples * reciprocal(source.pair_counts) - 1
    by_column = jnp.diagonal(excess)

    def forms(left: Array, middle: Array, right: Array) -> Array:
        return jnp.sum(matmul(left, middle) * right, axis=1)

    def moments(v: Array, m: Array) -> Array:
        """``v_i' (m * G_i) v_i``, with ``G_i`` the covariance of the errors in row i (Pearson)."""
        linear, cubic = forms(v * (1 - 2 * r**2), m * r, v), forms(v * r * (2 * r**2 - 1), m, v * r)
        return linear + (cubic + forms(v * r, m * r**2, v * r)) / 2

    ones = 1 + 0 * r  # Not a constant: see `matmul`.
    shared = matmul(by_column, own * moments(ones, p) + moments(p, ones))
    own_excess = excess - by_column - by_column[:, None]
    alone = own_excess * (1 - r**2) ** 2 * (own * own[:, None] + p**2)
    # P still holds the directions that the uniquenesses absorb, so its dimension is above dof.
    dimension = jnp.maximum(dof + jnp.sum(1 - (own * psi) ** 2), 1)
    return jnp.maximum(1 + (shared + jnp.sum(alone) / 2) / dimension, 1)


def _misfit(matrix: Array, loadings: Array, psi: Array) -> Array:
    """``log det C + trace(inv(C) R) - d``, for the correlations C that the model implies."""
    weighted, identity = loadings.T / psi, jnp.eye(loadings.shape[1], dtype=psi.dtype)
    inverse, log_core = invert_small(identity + matmul(weighted, loadings))
    absorbed = jnp.sum(inverse * inner(within_class.times(matrix, weighted), weighted))
    return jnp.sum(1 / psi + jnp.log(psi) - 1) - absorbed + log_core


def _statistics(
    source: Correlation, log_determinant: Array, solution: uniqueness.Solution, count: int
) -> Any:
    psi, loadings = solution.uniquenesses, solution.loadings
    size, n = len(loadings), source.n_samples
    weighted = loadings.T / psi
    discrepancy = _misfit(source.matrix, loadings, psi) - log_determinant

    dof = degrees_of_freedom(size, count)
    effective = n - 1 - (2 * size + 5) / 6 - 2 * count / 3
    # Polychoric correlations vary far more than the test allows for.
    is_testable = (effective > 0) & (dof >= 0) & (source.thresholds is None)
    chi_square = jnp.where(is_testable, effective, jnp.nan)
    chi_square = chi_square * jnp.maximum(discrepancy, 0)
    statistic, baseline = chi_square, -log_determinant * effective / (size * (size - 1) / 2)
    if source.pair_counts is not None:
        core = matmul(weighted, loadings)
        core = invert_small(core + jnp.diag(jnp.diagonal(core) == 0))[0]
        metric = jnp.diag(1 / psi) - matmul(weighted.T, matmul(core, weighted))
        statistic = chi_square / _inflation(source, metric, psi, dof)
        baseline /= jnp.sum(with_diagonal(n * reciprocal(source.pair_counts), 0)) / (size**2 - size)
    per_dof = statistic / dof if dof > 0 else statistic * jnp.nan
    return {
        "chi_square": chi_square,
        "dof": jnp.asarray(dof, psi.dtype),
        "rmsea": safe_sqrt((per_dof - 1) / (n - 1)),
        "tli": (baseline - per_dof) / (baseline - 1),
        "bic": statistic - dof * jnp.log(n),
    }


@jit
def corrected_chi_square(model: FactorModel) -> Array:
    """``chi_square``, without the noise that missing values add. The test rests on this."""
    is_incomplete = model.min_pair_count < model.n_samples
    corrected = model.bic + model.dof * jnp.log(model.n_samples)
    return jnp.where(is_incomplete, corrected, model.chi_square)


@jit
def p_value(model: FactorModel) -> Array:
    """The chance of so large a `corrected_chi_square` if this many factors are enough."""
    return chi_square_tail(jnp.maximum(corrected_chi_square(model), 0), model.dof)


@jit
def srmr(model: FactorModel) -> Array:
    """The root mean square of the residual correlations, without the diagonal."""
    common, size = model.unrotated_loadings, len(model.mean)
    residuals = with_diagonal(within_class.as_matrix(model.correlations) - inner(common, common), 0)
    return safe_sqrt(jnp.sum(residuals**2) / (size * (size - 1)))


@jit
def determinacy(model: FactorModel) -> Array:
    """The correlation (k,) of each factor with its regression score, under the model."""
    weights = latent.score_weights(model.unrotated_loadings, model.uniquenesses, 1.0)
    return safe_sqrt(jnp.sum(model.rotation_matrix * matmul(weights, model.structure), axis=0))


@jit
def precision(model: FactorModel) -> Array:
    """The inverse (d, d) of `covariance`."""
    loadings, psi = model.unrotated_loadings, model.uniquenesses
    absorbed = matmul(loadings / psi[:, None], latent.score_weights(loadings, psi, 1.0))
    return (jnp.diag(1 / psi) - absorbed) / model.scale / model.scale[:, None]


@jit
def loglike(model: FactorModel) -> Array:
    """The Gaussian log likelihood (1,) of all training rows, from their correlations."""
    loadings, psi = model.unrotated_loadings, model.uniquenesses
    misfit = _misfit(model.correlations, loadings, psi) + 2 * jnp.sum(jnp.log(model.scale))
    return -model.n_samples[None] * (misfit + len(psi) * (1 + math.log(2 * math.pi))) / 2
