"""Drop columns until none is explained too well by the others.

A column's variance inflation factor is ``1 / (1 - R^2)`` of its regression on the other kept
columns. Constant columns go first, with those that repeat or combine earlier ones. Then the
column of highest VIF goes, again and again.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import linalg, models
from jdimred._numerics.arithmetic import resolution, with_diagonal
from jdimred._numerics.indexing import written
from jdimred._numerics.models import Status, flag, is_fatal, model, static, unless_fatal
from jdimred._numerics.stages import cond_if_any, jit, staged
from jdimred._numerics.table import Table, as_table
from jdimred.core import correlation
from jdimred.core.moments import Moments
from jdimred.core.selection import _updates
from jdimred.core.selection._support import transform as transform

_RUN = 64


@model
class CollinearityModel:
    """The columns that are left when none has too high a VIF.

    Attributes
    ----------
    vif : (d,)
        Among the kept columns; for a dropped one, when it was dropped. It is infinite for a
        column that is constant or depends on earlier ones.
    order : (d,)
        The columns as they were dropped, then -1.
    support : (d,) bool
    status : int
    """

    vif: Array
    order: Array
    support: Array
    status: Array
    width: int = static()


def _independent(matrix: Array) -> Array:
    """The columns of which the earlier ones leave more than rounding: Cholesky's pivots."""

    def pivots(ridge: float) -> Array:
        factor = linalg.cholesky(with_diagonal(matrix, jnp.diagonal(matrix) + ridge))
        return jnp.diagonal(factor) ** 2

    ridge = linalg.least_ridge(matrix.dtype)
    found = pivots(ridge)
    found = cond_if_any(jnp.isnan(found[-1]), partial(pivots, 16 * ridge), found)
    return ~(found < resolution(matrix.dtype)) & (jnp.diagonal(matrix) > 0)


@jit
def fit_moments(moments: Moments, *, threshold: ArrayLike = 10.0) -> CollinearityModel:
    """`fit`, from the moments of the rows."""
    found = correlation.fit_moments(moments)
    matrix, size, close = found.matrix, len(found.matrix), resolution(found.matrix.dtype)
    threshold = jnp.asarray(threshold, matrix.dtype)
    status = found.status | flag(~(threshold >= 1), Status.BAD_SETTING)
    chosen, index = _independent(matrix) & ~is_fatal(status), jnp.arange(size, dtype=jnp.int32)
    status = unless_fatal(status, flag(~jnp.any(chosen), Status.CONSTANT_COLUMN))
    none = jnp.zeros((1, size), matrix.dtype)

    def pick(vif: Array, chosen: Array, _: Array, diagonal: Array) -> tuple[Array, Array]:
        # Of two columns with one VIF, as any pair has on its own, the later one goes.
        worst = jnp.max(jnp.where(chosen, diagonal, 0))
        column = jnp.max(jnp.where(chosen & (diagonal >= worst * (1 - close)), index, -1))
        too_high = (worst * (1 - close) > threshold) & (jnp.sum(chosen) > 1)
        return jnp.where(chosen, diagonal, vif), jnp.where(too_high, column, -1)

    def run(carry: tuple[_updates.Shrinking, Array, Array, Array]) -> tuple:
        subset, vif, order, _ = carry
        done = size - jnp.sum(subset.chosen)
        subset, vif, columns, _ = _updates.removed(matrix, none, subset, pick, vif, min(_RUN, size))
        return subset, vif, written(order, done, columns), columns[0] >= 0

    order = jnp.nonzero(~chosen, size=size + _RUN, fill_value=-1)[0].astype(jnp.int32)
    start = _updates.inverted(matrix, none, chosen), none[0] + jnp.inf, order, jnp.bool(True)
    subset, vif, order, _ = lax.while_loop(lambda carry: carry[3], run, start)
    return models.nan_if_fatal(CollinearityModel(vif, order[:size], subset.chosen, status, size))


@staged
def fit(
    x: ArrayLike | Table,
    *,
    threshold: ArrayLike = 10.0,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> CollinearityModel:
    """Drop columns of ``x`` (n, d) until no VIF is above ``threshold``."""
    return fit_moments(as_table(x, None, weights, dtype).moments(), threshold=threshold)
