"""The variance that sets the default width of an RBF kernel.

It is the total variance, unless that is nearly all due to rows far from the others: outliers,
or groups far apart. Then it is the variance within groups. A group is the rows within some radius
of a leader, and the radius is the least that leaves a void around each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jdimred._numerics.arithmetic import matmul, reciprocal, squared_lengths
from jdimred._numerics.indexing import take
from jdimred._numerics.moments import Moments, Tile
from jdimred._numerics.stages import jit, while_loop
from jdimred._numerics.table import Table

_LEADERS = 64
_COMPARED = 8
# The total variance gives way if it is this many times that within groups.
_DOMINANCE = 50
# The squared radius is at least this many variances. At the dominance, two equal groups touch.
_VOID = 4 * _DOMINANCE
# Smaller groups do not count. A sample misses one of this share once in a thousand times.
_MIN_GROUP = 0.1
# Groups must hold this much of the average class, or tight classes would overrule diffuse ones.
_MIN_COVER = 0.6
_MAX_PASSES = 40
_FEW_COLUMNS = 8


class _Search(NamedTuple):
    squared_radius: Array
    total: Array
    within: Array
    goes_on: Array
    passes: Array


def _level(squares: Array) -> Array:
    """The power of four at or above, so that the search ends alike from any start."""
    return jnp.exp2(2 * jnp.ceil(jnp.log2(squares) / 2))


@jit
def _start(leaders: Array, columns: Moments) -> _Search:
    """Begin below the distances between near rows. If none are near, there is nothing to find."""

    total = jnp.sum(columns.std(columns.counts[0]) ** 2)

    def squares_to_other(shift: Array) -> Array:
        squares = squared_lengths(
            leaders - take(leaders, (jnp.arange(_LEADERS) - shift) % _LEADERS)
        )
        return jnp.where(squares > 0, squares, jnp.inf)

    nearest = jnp.min(jax.vmap(squares_to_other)(7 * jnp.arange(_COMPARED) + 1), axis=0)
    near = jnp.sort(nearest)[jnp.sum(nearest < jnp.inf) // 4]
    goes_on = near * _DOMINANCE < 4 * total
    return _Search(_level(near * _VOID / 32), total, total + jnp.inf, goes_on, jnp.int32(0))


def _group_sums(leaders: Array, squared_radius: Array, counts: Array, tile: Tile) -> tuple:
    """Each row joins the first leader in reach. Sums of weights, class shares, steps, squares."""
    shares = tile.weights * reciprocal(counts).at[tile.labels].get(mode="clip")

    def gather(free: Array, leader: Array) -> tuple[Array, tuple[Array, ...]]:
        joins = free & (squared_lengths(tile.x - leader) <= squared_radius)
        steps, weights = jnp.where(joins[:, None], tile.x - leader, 0), joins * tile.weights
        sums = matmul(weights, steps), matmul(weights, squared_lengths(steps))
        return free & ~joins, (jnp.sum(weights), jnp.sum(joins * shares), *sums)

    return lax.scan(gather, tile.weights != 0, leaders)[1]


@jit
def _advance(search: _Search, sums: tuple[Array, ...], counts: Array) -> _Search:
    weights, shares, steps, squares = sums
    large = weights >= _MIN_GROUP * jnp.sum(counts)
    scatters = squares - squared_lengths(steps) * reciprocal(weights)
    within = jnp.sum(large * scatters) * reciprocal(jnp.sum(large * weights))
    covers = jnp.sum(large * shares) >= _MIN_COVER * jnp.sum(counts > 0, dtype=shares.dtype)
    found = covers & (within > 0) & (_VOID * within <= search.squared_radius)
    wider = jnp.maximum(4 * search.squared_radius, _level(_VOID * jnp.maximum(within, 0)))
    variance = jnp.where(found & (_DOMINANCE * within < search.total), within, jnp.inf)
    goes_on = ~found & (wider < 16 * search.total) & (search.passes < _MAX_PASSES)
    return _Search(wider, search.total, variance, goes_on, search.passes + 1)


def ordinary_variance(table: Table, counts: Array, columns: Moments) -> Array:
    """The variance within groups, or infinity if the total stands. ``counts`` are the classes'.

    A sample gives the leaders and the first radius. Every sum is over all rows.
    """
    table, (counts, columns) = table.without_gradient(), lax.stop_gradient((counts, columns))
    leaders = table.sample_rows(_LEADERS)[0]

    def widen(search: _Search) -> _Search:
        sums = table.sum(Partial(_group_sums, leaders, search.squared_radius, counts))
        return _advance(search, sums, counts)

    # In a few columns some rows are always near each other, and the search is no rare case.
    usual_trips = 0 if table.n_features > _FEW_COLUMNS else None
    return while_loop(lambda at: at.goes_on, widen, _start(leaders, columns), usual_trips).within
