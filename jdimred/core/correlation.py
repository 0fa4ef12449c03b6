"""Correlation matrices: of complete rows, of rows with missing values, or as given."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg, models
from jdimred._numerics.arithmetic import eps, matmul, mirrored, reciprocal, safe_sqrt, with_diagonal
from jdimred._numerics.models import (
    Status,
    flag,
    is_fatal,
    model,
    nan_if_fatal,
    static,
    unless_fatal,
)
from jdimred._numerics.moments import Tile, is_coarse, residual_dof
from jdimred._numerics.stages import cond_if_any, jit, staged
from jdimred._numerics.table import Table, as_rows, as_table, require_square, working_dtype
from jdimred.core import columns
from jdimred.core.moments import Moments, pool

_MIN_SMOOTHED_EIGENVALUE = 1e-4
# A pivot this many times its rounding has over three digits.
_RESOLVED = 3000


@model
class Correlation:
    """Correlations, with what is needed to standardise new rows.

    Attributes
    ----------
    mean, scale : (d,)
        ``scale`` divides by n. It is 0 for a constant column, whose row of ``matrix`` is 0.
    matrix : (d, d)
    n_samples : float
        The total weight.
    min_pair_count : float
        The least weight behind any one correlation.
    smoothing : float
        The most that any correlation was moved to make the matrix positive definite.
    status : int
    pair_counts : (d, d) or None
        For pairwise correlations, the weight behind each.
    levels, thresholds : (d, L) and (d, L - 1), or None
        For polychoric correlations, each column's values and where they cut a normal variable. Both
        are filled up with infinity, which is all that a continuous column has.
    """

    mean: Array = models.location()
    scale: Array
    matrix: Array
    n_samples: Array
    min_pair_count: Array
    smoothing: Array
    status: Array
    data_eps: float = static()
    pair_counts: Array | None = None
    levels: Array | None = None
    thresholds: Array | None = None

    @property
    def rounding(self) -> Array:
        """The eigenvalue that rounding, here or in the data, can give a singular matrix."""
        in_cells = self.data_eps**2 * (1 + jnp.max((self.mean * reciprocal(self.scale)) ** 2))
        # The cap keeps one coarse column, flagged as such, from making all look dependent.
        return 16 * (len(self.scale) * eps(self.scale.dtype) + jnp.minimum(in_cells, 1e-5))


def describe(moments: Moments, matrix: Array) -> Correlation:
    """A `Correlation` around ``matrix``, for rows with these pooled moments."""
    total, mean = moments.counts[0], moments.means[0]
    scale = moments.std(total)
    coarse = flag(is_coarse(mean, scale, moments.data_eps), Status.COARSE_COLUMN)
    status = unless_fatal(residual_dof(moments.counts, moments.status, 1)[1], coarse)
    found = Correlation(mean, scale, matrix, total, total, 0 * total, status, moments.data_eps)
    return nan_if_fatal(found)


@jit
def fit_moments(moments: Moments) -> Correlation:
    """`fit`, from the moments of the rows. Classes, if any, are pooled."""
    if moments.is_diagonal:
        raise ValueError("Correlations need the full scatter; fit moments with diagonal=False.")
    moments = pool(moments)
    norm = reciprocal(safe_sqrt(moments.scaled_squares))
    return describe(moments, with_diagonal(moments.scaled_scatter * norm * norm[:, None], norm > 0))


def _pair_sums(centre: Array, unit: Array, tile: Tile) -> tuple[Array, Array, Array, Array]:
    """Entry (i, j) sums, over the rows that have both columns: 1, z_i, z_i^2 and z_i z_j."""
    seen = columns.observed(tile)
    z, weighted = jnp.where(seen, (tile.x - centre) / unit, 0), seen * tile.weights[:, None]
    counts = matmul(seen.T.astype(z.dtype), weighted)
    return counts, matmul(z.T, weighted), matmul(z.T**2, weighted), matmul(z.T, z * weighted)


def _smoothed(matrix: Array) -> Array:
    """The matrix with its eigenvalues raised to a floor, and its diagonal brought back to 1."""
    values, vectors = eigen.all_eigenpairs(matrix)
    raised = matmul(vectors.T * jnp.maximum(values, _MIN_SMOOTHED_EIGENVALUE), vectors)
    norm = 1 / jnp.sqrt(jnp.diagonal(raised))
    return raised * norm * norm[:, None]


def is_indefinite(matrix: Array, data_eps: float) -> Array:
    """Whether an eigenvalue is negative by more than rounding explains."""
    allowance = 16 * matrix.shape[0] * data_eps
    return jnp.isnan(linalg.cholesky(with_diagonal(matrix, 1 + allowance))[-1, -1])


@jit
def _from_pairs(
    centre: Array, unit: Array, sums: Any, total: Array, status: Array, data_eps: float
) -> Correlation:
    counts, firsts, squares, products = sums
    means = firsts * reciprocal(counts)
    scatters = squares - firsts * means
    defined = scatters > 64 * eps(unit.dtype) * squares
    varies = jnp.diagonal(defined)
    norms = reciprocal(safe_sqrt(jnp.where(defined, scatters, 0)))
    matrix = with_diagonal((products - firsts * means.T) * norms * norms.T, varies)
    matrix = (matrix + matrix.T) / 2

    status = unless_fatal(status, flag(~jnp.isfinite(products), Status.NON_FINITE))
    status = residual_dof(total, status, 1)[1]
    unpaired = ~defined & varies & varies[:, None]
    status = unless_fatal(status, flag(unpaired, Status.TOO_FEW_PAIRS))
    mean = centre + jnp.diagonal(means) * unit
    scale = varies * unit * safe_sqrt(jnp.diagonal(scatters * reciprocal(counts)))
    parts = (mean, scale, matrix, total[0], jnp.min(counts), 0 * total[0], status)
    return Correlation(*parts, data_eps, counts)


@jit
def made_definite(found: Correlation) -> Correlation:
    """Smoothed, and flagged ``SMOOTHED``, if the matrix has a negative eigenvalue."""
    matrix = found.matrix
    indefinite = is_indefinite(matrix, found.data_eps) & ~is_fatal(found.status)
    smooth = cond_if_any(indefinite, lambda: _smoothed(matrix), matrix)
    smoothing = jnp.where(indefinite, jnp.max(jnp.abs(smooth - matrix)), 0)
    status = unless_fatal(found.status, flag(smoothing > 0, Status.SMOOTHED))
    return nan_if_fatal(replace(found, matrix=smooth, smoothing=smoothing, status=status))


@staged
def fit(
    x: ArrayLike | Table,
    *,
    weights: ArrayLike | None = None,
    pairwise: bool = False,
    dtype: DTypeLike | None = None,
) -> Correlation:
    """The correlations of the columns of ``x`` (n, d).

    With ``pairwise``, NaN is a missing value and each correlation uses the rows that have both
    columns. Such a matrix can have negative eigenvalues; it is then smoothed, and flagged
    ``SMOOTHED``.
    """
    return of_rows(as_table(x, None, weights, dtype), pairwise)


def of_rows(table: Table, pairwise: bool) -> Correlation:
    return made_definite(of_pairs(table)) if pairwise else fit_moments(table.moments())


def of_pairs(table: Table) -> Correlation:
    """Each correlation from the rows that have both columns, as it comes."""
    total, _, status = table.class_counts(1)
    centre, unit = columns.column_centres(table)
    sums = table.sum(Partial(_pair_sums, centre, unit))
    return _from_pairs(centre, unit, sums, total, status, table.data_eps)


@jit
def from_matrix(
    matrix: ArrayLike, n_samples: ArrayLike, *, dtype: DTypeLike | None = None
) -> Correlation:
    """Check a correlation or covariance ``matrix`` (d, d) of ``n_samples`` rows, and scale it.

    One triangle is enough, if the other is all NaN or zero.
    """
    matrix = as_rows(matrix)
    require_square("A correlation matrix", *matrix.shape)
    data_eps = eps(working_dtype(matrix.dtype))
    matrix = mirrored(matrix.astype(working_dtype(matrix.dtype if dtype is None else dtype)))
    total = jnp.asarray(n_samples, matrix.dtype)
    scale = safe_sqrt(jnp.diagonal(matrix))
    scaled = matrix * reciprocal(scale) * reciprocal(scale)[:, None]
    status = residual_dof(total, flag(~jnp.isfinite(matrix), Status.NON_FINITE), 1)[1]
    status = unless_fatal(status, flag(not_correlations(scaled, scale), Status.NOT_CORRELATIONS))
    scaled = with_diagonal((scaled + scaled.T) / 2, 1)
    found = Correlation(0 * scale, scale, scaled, total, total, 0 * total, status, data_eps)
    return nan_if_fatal(found)


def not_correlations(scaled: Array, scale: Array) -> Array:
    """Which entries are asymmetric, beyond 1, or a variance that is not positive."""
    rounding = eps(jnp.float32) ** 0.5
    wrong = (jnp.abs(scaled - scaled.T) > rounding) | (jnp.abs(scaled) > 1 + rounding)
    return with_diagonal(wrong, scale == 0)


def log_determinant(correlation: Correlation) -> tuple[Array, Array]:
    """``log det matrix``, NaN unless that is positive definite, and the flags that go with it."""
    matrix = correlation.matrix
    pivots = jnp.diagonal(linalg.cholesky(matrix)) ** 2
    least = jnp.min(pivots)
    enough_rows = correlation.n_samples > matrix.shape[0]
    regular = enough_rows & (least > correlation.rounding)
    doubtful = enough_rows & ~(regular & (least > _RESOLVED * eps(matrix.dtype)))
    status = flag(enough_rows & ~regular, Status.SINGULAR) | flag(doubtful, Status.UNRESOLVED)
    return jnp.where(regular, jnp.sum(jnp.log(pivots)), jnp.nan), status
