"""Fits to rows, to a matrix and to moments."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.products import matmul
from jdimred._numerics.scales import reciprocal, root
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred._numerics.tables.rows import Rows, Tile, as_rows
from jdimred.core import correlation
from jdimred.core._solvers import spectrum, uniqueness, within_class
from jdimred.core.correlation import Correlation
from jdimred.core.factor._model import FactorModel
from jdimred.core.factor._statistics import degrees_of_freedom, statistics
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
        | solution.tie_flag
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
        **statistics(source, log_determinant, solution),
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
        tile = rows.as_tile()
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
