"""Each column's own moments, over the cells that are not NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import materialize, matmul, power_of_two, reciprocal, safe_sqrt
from jdimred._numerics.models import location, model, static
from jdimred._numerics.moments import Tile, from_sums
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_table
from jdimred.core import moments
from jdimred.core.moments import Moments


@model
class Columns:
    """The fields of `jdimred.core.moments.Moments` for each column alone, all (d,).

    ``counts`` is the weight of the rows that have the column. There is one ``status``.
    """

    counts: Array
    means: Array = location()
    mean_residuals: Array
    unit: Array
    scaled_squares: Array
    status: Array
    data_eps: float = static()

    def std(self, divisor: ArrayLike) -> Array:
        """Each column's standard deviation, for this divisor."""
        return self.unit * safe_sqrt(self.scaled_squares / divisor)


@jit
def of_moments(found: Moments) -> Columns:
    """The columns of moments of complete rows."""
    found = moments.pool(found)
    counts = jnp.broadcast_to(found.counts, found.unit.shape)
    parts = (found.means[0], found.mean_residuals[0], found.unit, found.scaled_squares)
    return Columns(counts, *parts, found.status, found.data_eps)


def _apart(found: Columns) -> Moments:
    """A stack of d moments of one column."""
    means, residuals = found.means[:, None, None], found.mean_residuals[:, None, None]
    counts, unit, squares = (v[:, None] for v in (found.counts, found.unit, found.scaled_squares))
    status = jnp.broadcast_to(found.status, found.unit.shape)
    return Moments(counts, means, residuals, unit, squares, status, found.data_eps)


def _together(stack: Moments) -> Columns:
    parts = (stack.counts, stack.means, stack.mean_residuals, stack.unit, stack.scaled_scatter)
    counts, means, residuals, unit, squares = (part.reshape(-1) for part in parts)
    status = jnp.bitwise_or.reduce(stack.status)
    return Columns(counts, means, residuals, unit, squares, status, stack.data_eps)


def observed(tile: Tile) -> Array:
    """Which cells of present rows are not NaN."""
    return ~jnp.isnan(tile.x) & (tile.weights != 0)[:, None]


def _extent(carry: Array, tile: Tile) -> Array:
    seen = observed(tile)
    low = jnp.minimum(carry[0], jnp.min(jnp.where(seen, tile.x, jnp.inf), axis=0))
    high = jnp.maximum(carry[1], jnp.max(jnp.where(seen, tile.x, -jnp.inf), axis=0))
    totals = carry[2] + matmul(tile.weights, jnp.where(seen, tile.x, 0))
    return jnp.stack([low, high, totals, carry[3] + matmul(tile.weights, seen.astype(low.dtype))])


@jit
def _frame(found: Array) -> tuple[Array, Array]:
    low, high, totals, counts = lax.stop_gradient(found)
    # Clipping makes a constant column's centre exact.
    centre = jnp.where(counts > 0, jnp.clip(totals * reciprocal(counts), low, high), 0)
    return centre, power_of_two(jnp.where(counts > 0, high - low, 0))


def extent(table: Table) -> Array:
    """Each column's least and greatest value, sum and weight (4, d), over the observed cells."""
    nothing = jnp.array([jnp.inf, -jnp.inf, 0, 0], table.dtype)[:, None].repeat(table.n_features, 1)
    return table.fold(Partial(_extent), nothing)


def column_centres(table: Table) -> tuple[Array, Array]:
    """The first pass: each column's centre and unit."""
    return _frame(extent(table))


def _powers(centre: Array, unit: Array, tile: Tile) -> tuple[Array, ...]:
    seen = observed(tile)
    z = materialize(jnp.where(seen, (tile.x - centre) / unit, 0))
    return tuple(matmul(tile.weights, part) for part in (seen.astype(z.dtype), z, z * z))


@jit
def _from_sums(centre: Array, unit: Array, sums: Any, status: Array, data_eps: float) -> Columns:
    def one(centre: Array, unit: Array, count: Array, total: Array, square: Array) -> Moments:
        return from_sums(count, centre[None], unit, (total[None], square), status, data_eps)

    return _together(jax.vmap(one)(*(part[:, None] for part in (centre, unit, *sums))))


def of_rows(table: Table, skip_nan: bool) -> Columns:
    """Skipping NaN takes a pass more."""
    if not skip_nan:
        return of_moments(table.moments(diagonal=True))
    centre, unit = column_centres(table)
    sums = table.sum(Partial(_powers, centre, unit))
    status = table.class_counts(1)[2]
    return _from_sums(centre, unit, sums, status, table.data_eps)


@staged
def fit(
    x: ArrayLike | Table, *, weights: ArrayLike | None = None, dtype: DTypeLike | None = None
) -> Columns:
    """Compute the moments of each column of ``x`` (n, d). NaN is skipped; infinity is fatal."""
    return of_rows(as_table(x, None, weights, dtype), skip_nan=True)


@jit
def merge(a: Columns, b: Columns) -> Columns:
    """The columns of the rows of ``a`` and ``b`` together."""
    return _together(jax.vmap(moments.merge)(_apart(a), _apart(b)))
