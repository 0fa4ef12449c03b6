"""Rank each column alone: by the F of a one-way ANOVA, or by its correlation with a number.

``F = (explained / a) / (residual / b)``, with a = K - 1 and b = n - K for K classes, and with
a = 1 and b = n - 2 for a line.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.products import matmul
from jdimred._numerics.scales import reciprocal, root
from jdimred._numerics.status import Status, flag, is_fatal, spoil, unless_fatal
from jdimred._numerics.tables.rows import Rows, Tile
from jdimred.core import moments
from jdimred.core._model import model, static
from jdimred.core._targets import rows_with_target
from jdimred.core.moments import Moments
from jdimred.core.selection._support import check_count, ranks
from jdimred.core.selection._support import transform as transform


@model
class UnivariateModel:
    """The k columns that tell most about the target on their own.

    Attributes
    ----------
    scores : (d,)
        F, or the correlation. A constant column has 0, and one that leaves no residual an
        infinite F.
    f_statistics : (d,)
    freedoms : (2,)
        The degrees of freedom of F.
    ranking : (d,)
        1 for the largest F. Ties go to the lowest index.
    support : (d,) bool
    status : int
    """

    scores: Array
    f_statistics: Array
    freedoms: Array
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


@partial(jax.jit, static_argnames="k")
def top(scores: Array, pvalues: Array, *, k: int) -> ScoredModel:
    """Keep the columns of the ``k`` highest scores. NaN comes last."""
    ranking = ranks(scores)
    return ScoredModel(scores, pvalues, ranking, ranking <= k, jnp.int32(0), k)


def _ranked(
    explained: Array, residual: Array, freedoms: Array, status: Array, k: int, scores: Array | None
) -> UnivariateModel:
    check_count("k", k, len(explained))
    statistics = jnp.where(explained > 0, explained / residual * freedoms[1] / freedoms[0], 0)
    ranking = ranks(statistics)
    scores, support = statistics if scores is None else scores, (ranking <= k) & ~is_fatal(status)
    return spoil(UnivariateModel(scores, statistics, freedoms, ranking, support, status, k), status)


@partial(jax.jit, static_argnames="k")
def fit_moments(summary: Moments, *, k: int) -> UnivariateModel:
    """`fit` for classes, from their moments."""
    counts = summary.counts
    n_classes = jnp.sum(counts > 0, dtype=counts.dtype)
    status = unless_fatal(summary.status, flag(n_classes < 2, Status.TOO_FEW_CLASSES))
    divisor, status = moments.freedom(counts, status, n_classes)
    gaps = moments.centred_means(summary, counts / jnp.sum(counts))[2]
    within = summary.spread(1)
    # In this unit neither square can overflow or vanish beside the other.
    norm = reciprocal(within + jnp.max(jnp.abs(gaps), axis=0))
    freedoms = jnp.stack([n_classes - 1, divisor])
    return _ranked(
        matmul(counts, (gaps * norm) ** 2), (within * norm) ** 2, freedoms, status, k, None
    )


def _products(columns: Moments, target: Moments, tile: Tile) -> Array:
    own = moments.deviations(target.means, target.unit, tile._replace(x=tile.labels[:, None]))
    return matmul(own[:, 0] * tile.weights, moments.deviations(columns.means, columns.unit, tile))


@partial(jax.jit, static_argnames=("k", "correlation"))
def _fit_line(
    columns: Moments, target: Moments, products: Array, k: int, correlation: bool
) -> UnivariateModel:
    divisor, status = moments.freedom(columns.counts, columns.status | target.status, 2)
    # The products are about the rounded means.
    drifts = [part.mean_residuals[0] / part.unit for part in (columns, target)]
    products = products - columns.counts[0] * drifts[0] * drifts[1]
    norms = [reciprocal(root(part.scaled_squares)) for part in (columns, target)]
    r = jnp.clip(products * norms[0] * norms[1], -1, 1)
    freedoms = jnp.stack([jnp.ones_like(divisor), divisor])
    return _ranked(r**2, (1 - r) * (1 + r), freedoms, status, k, r if correlation else None)


@partial(jax.jit, static_argnames=("k", "n_classes", "correlation", "dtype"))
def fit(
    x: ArrayLike | Rows,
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
    rows = rows_with_target(x, y, weights, dtype, n_classes)
    columns = moments.accumulate(rows, n_classes or 1, diagonal=True)
    if n_classes:
        if correlation:
            raise ValueError("A correlation needs a numeric target, so leave n_classes out.")
        return fit_moments(columns, k=k)
    target = moments.fit(rows.labels[:, None], weights=rows.weights, diagonal=True)
    return _fit_line(columns, target, rows.sum(Partial(_products, columns, target)), k, correlation)
