"""Rank each column alone: by the F of a one-way ANOVA, or by its correlation with a number.

``F = (explained / a) / (residual / b)``, with a = K - 1 and b = n - K for K classes, and with
a = 1 and b = n - 2 for a line.
"""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import models
from jdimred._numerics.arithmetic import matmul, reciprocal, safe_sqrt
from jdimred._numerics.models import Status, flag, is_fatal, model, nan_if_fatal, static
from jdimred._numerics.moments import Tile, centred_means, deviations, residual_dof
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_supervised, as_table
from jdimred.core.moments import Moments
from jdimred.core.selection._support import check_count, ranks, transform as transform


@model
class UnivariateModel:
    """The k columns that tell most about the target on their own.

    Attributes
    ----------
    scores : (d,)
        F, or the correlation. A constant column has 0, and one that leaves no residual an
        infinite F.
    f_statistics : (d,)
    dofs : (2,)
        The degrees of freedom of F.
    ranking : (d,)
        1 for the largest F. Ties go to the lowest index.
    support : (d,) bool
    status : int
    """

    scores: Array
    f_statistics: Array
    dofs: Array
    ranking: Array
    support: Array
    status: Array
    width: int = static()


@model
class ScoredModel:
    """The k columns of highest score, for scores and p-values (d,) that were found elsewhere."""

    scores: Array
    pvalues: Array
    ranking: Array
    support: Array
    status: Array
    width: int = static()


@jit
def top(scores: Array, pvalues: Array, *, k: int) -> ScoredModel:
    """Keep the columns of the ``k`` highest scores. NaN comes last."""
    ranking = ranks(scores)
    return ScoredModel(scores, pvalues, ranking, ranking <= k, jnp.int32(0), k)


def _ranked(
    explained: Array, residual: Array, dofs: Array, status: Array, k: int, scores: Array | None
) -> UnivariateModel:
    check_count("k", k, len(explained))
    statistics = jnp.where(explained > 0, explained / residual * dofs[1] / dofs[0], 0)
    ranking = ranks(statistics)
    scores, support = statistics if scores is None else scores, (ranking <= k) & ~is_fatal(status)
    return nan_if_fatal(UnivariateModel(scores, statistics, dofs, ranking, support, status, k))


@jit
def fit_moments(summary: Moments, *, k: int) -> UnivariateModel:
    """`fit` for classes, from their moments."""
    counts = summary.counts
    n_classes = jnp.sum(counts > 0, dtype=counts.dtype)
    status = models.unless_fatal(summary.status, flag(n_classes < 2, Status.TOO_FEW_CLASSES))
    divisor, status = residual_dof(counts, status, n_classes)
    offsets = centred_means(summary, counts / jnp.sum(counts))[2]
    within = summary.std(1)
    # In this unit neither square can overflow or vanish beside the other.
    norm = reciprocal(within + jnp.max(jnp.abs(offsets), axis=0))
    dofs = jnp.stack([n_classes - 1, divisor])
    explained = matmul(counts, (offsets * norm) ** 2)
    return _ranked(explained, (within * norm) ** 2, dofs, status, k, None)


@jit
def _of_target(y: Array, weights: Array) -> Moments:
    return as_table(y[:, None], None, weights).moments(diagonal=True)


def _products(columns: Moments, target: Moments, tile: Tile) -> Array:
    own = deviations(target.means, target.unit, tile._replace(x=tile.labels[:, None]))
    return matmul(own[:, 0] * tile.weights, deviations(columns.means, columns.unit, tile))


@jit
def _fit_line(
    columns: Moments, target: Moments, products: Array, k: int, correlation: bool
) -> UnivariateModel:
    divisor, status = residual_dof(columns.counts, columns.status | target.status, 2)
    # The products are about the rounded means.
    drifts = [part.mean_residuals[0] / part.unit for part in (columns, target)]
    products = products - columns.counts[0] * drifts[0] * drifts[1]
    norms = [reciprocal(safe_sqrt(part.scaled_squares)) for part in (columns, target)]
    r = jnp.clip(products * norms[0] * norms[1], -1, 1)
    dofs = jnp.stack([jnp.ones_like(divisor), divisor])
    return _ranked(r**2, (1 - r) * (1 + r), dofs, status, k, r if correlation else None)


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    k: int,
    n_classes: int | None = None,
    correlation: bool = False,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> UnivariateModel:
    """Keep the ``k`` columns of ``x`` (n, d) with the largest F.

    With ``correlation`` the scores of a numeric target are the signed correlations. The choice
    is the same: a correlation of -0.9 is as good as one of 0.9.
    """
    table = as_supervised(x, y, weights, dtype, n_classes)
    columns = table.moments(n_classes or 1, diagonal=True)
    if n_classes:
        if correlation:
            raise ValueError("A correlation needs a numeric target, so leave n_classes out.")
        return fit_moments(columns, k=k)
    target = _of_target(table.labels, table.weights)
    products = table.sum(Partial(_products, columns, target))
    return _fit_line(columns, target, products, k, correlation)
