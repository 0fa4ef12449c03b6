"""Correlations of the normal variables that lie behind ordered answers.

Thresholds come from each column alone, and then each pair's correlation by maximum likelihood
(Olsson, Psychometrika 44, 1979). Beside a continuous column it is the polyserial correlation in
closed form (Olsson, Drasgow and Dorans, Psychometrika 47, 1982).
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.arithmetic import eps, materialize, matmul, reciprocal, with_diagonal
from jdimred._numerics.models import Status, flag, unless_fatal
from jdimred._numerics.moments import Tile
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_table
from jdimred.core import columns, correlation
from jdimred.core.correlation import Correlation

_MAX_CORRELATION = 0.9999
# A threshold this far out is as good as infinite.
_FAR = 9.0
_NODES, _MAX_STEPS, _PAIRS_AT_ONCE = 20, 60, 1024


def _least_values(known: Array, tile: Tile) -> Array:
    """The smallest distinct values (m, d) of each column, among those ``known`` and a tile's."""
    values = jnp.concatenate([known, jnp.where(columns.observed(tile), tile.x, jnp.inf)])

    def following(last: Array, _: None) -> tuple[Array, Array]:
        found = jnp.min(jnp.where(values > last, values, jnp.inf), axis=0)
        return found, found

    return lax.scan(following, jnp.full_like(known[0], -jnp.inf), length=len(known))[1]


def _tables(values: Array, tile: Tile) -> Array:
    """The weight of every pair of answers, (d L, d L)."""
    answers = (tile.x[:, :, None] == values[:-1].T).reshape(len(tile.x), -1).astype(tile.x.dtype)
    return matmul(materialize(answers.T * tile.weights), materialize(answers))


def _cells(corners: Array) -> Array:
    """The mass in each cell, from a distribution function that is 0 on the table's edges."""
    return jnp.diff(jnp.diff(jnp.pad(corners, 1), axis=0), axis=1)


def _likeliest(counts: Array, a: Array, b: Array, start: Array) -> Array:
    """The correlation of one table (L, L), by Newton's method on its arcsine within a bracket.

    The slope of the distribution function in that angle is smooth, and Gauss' rule integrates it.
    """
    dtype, limit = counts.dtype, math.asin(_MAX_CORRELATION)
    nodes, shares = (own.astype(dtype) for own in np.polynomial.legendre.leggauss(_NODES))
    rows, columns = (jnp.diff(ndtr(own), prepend=0, append=1) for own in (a, b))
    independent, products = jnp.outer(rows, columns), a[:, None] * b
    halves = (a[:, None] ** 2 + b**2) / 2

    def slope(angle: Array) -> Array:
        """(L - 1, L - 1, angles)."""
        exponent = (products[..., None] * jnp.sin(angle) - halves[..., None]) / jnp.cos(angle) ** 2
        return jnp.exp(jnp.maximum(exponent, -80)) / (2 * math.pi)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        angle, low, high, _, count = state
        gained = jnp.sum(slope(angle * (nodes + 1) / 2) * shares, axis=2) * angle / 2
        mass = jnp.maximum(independent + _cells(gained), eps(dtype))
        rise = _cells(slope(angle[None])[..., 0])
        score = jnp.sum(counts * rise / mass)
        low, high = jnp.where(score > 0, angle, low), jnp.where(score > 0, high, angle)

        bend = _cells(jax.jvp(slope, (angle[None],), (jnp.ones(1, dtype),))[1][..., 0])
        new = angle + score * reciprocal(jnp.sum(counts * ((rise / mass) ** 2 - bend / mass)))
        new = jnp.where((new >= low) & (new <= high), new, (low + high) / 2)
        return new, low, high, jnp.abs(new - angle), count + 1

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[3] > eps(dtype) ** 0.4) & (state[4] < _MAX_STEPS)

    edge = jnp.asarray(limit, dtype)
    state: Any = jnp.arcsin(jnp.clip(start, -0.9, 0.9)), -edge, edge, edge, jnp.int32(0)
    return jnp.sin(lax.while_loop(goes_on, step, state)[0])


def _without_empty_corner(counts: Array) -> Array:
    """One empty cell of a 2 x 2 table would give 1 or -1. Half a row moves there, as in lavaan."""
    corner = counts[:2, :2]
    is_binary = (jnp.sum(counts > 0) == 3) & (jnp.sum(corner > 0) == 3)
    signs = jnp.array([[1, -1], [-1, 1]], counts.dtype)
    amount = jnp.minimum(0.5, jnp.min(jnp.where(corner > 0, corner, 1)) / 2)
    return counts.at[:2, :2].add(is_binary * amount * signs * jnp.sum(signs * (corner == 0)))


@jit
def _solve(pearson: Correlation, values: Array, tables: Array) -> Correlation:
    size, count = values.shape[1], len(values) - 1
    is_ordinal, levels = values[-1] == jnp.inf, values[:-1].T
    totals = jnp.cumsum(jnp.diagonal(tables).reshape(size, count), axis=1)
    is_cut = is_ordinal[:, None] & (levels[:, 1:] < jnp.inf)
    thresholds = jnp.where(is_cut, ndtri(totals[:, :-1] / totals[:, -1:]), jnp.inf)

    # An answer's covariance with its normal variable is the sum of its steps times their density.
    steps = jnp.where(is_cut, jnp.diff(levels, axis=1), 0) * jnp.exp(-(thresholds**2) / 2)
    stretch = pearson.scale * reciprocal(jnp.sum(steps, axis=1)) * math.sqrt(2 * math.pi)
    stretch = jnp.where(is_ordinal, stretch, 1)
    cap = jnp.maximum(_MAX_CORRELATION, jnp.abs(pearson.matrix))
    matrix = jnp.clip(pearson.matrix * stretch * stretch[:, None], -cap, cap)

    def of_pair(pair: tuple[Array, Array]) -> Array:
        i, j = pair
        counts = _without_empty_corner(tables.reshape(size, count, size, count)[i, :, j])
        cuts = (jnp.clip(thresholds[own], -_FAR, _FAR) for own in pair)
        both = is_ordinal[i] & is_ordinal[j] & (pearson.scale[i] > 0) & (pearson.scale[j] > 0)
        return jnp.where(both, _likeliest(counts * both, *cuts, matrix[i, j]), matrix[i, j])  # type: ignore[call-arg]

    if size > 1:
        pairs = np.triu_indices(size, 1)
        found = lax.map(of_pair, pairs, batch_size=_PAIRS_AT_ONCE)
        matrix = matrix.at[pairs].set(found).at[pairs[::-1]].set(found)
    ordinal: Any = {
        "levels": jnp.where(is_ordinal[:, None], levels, jnp.inf),
        "thresholds": thresholds,
    }
    status = unless_fatal(pearson.status, flag(~is_ordinal, Status.MANY_LEVELS))
    matrix = with_diagonal(matrix, jnp.diagonal(pearson.matrix))
    return correlation.made_definite(replace(pearson, matrix=matrix, status=status, **ordinal))


@staged
def fit(
    x: ArrayLike | Table,
    *,
    n_levels: int = 7,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Correlation:
    """The polychoric correlations of ``x`` (n, d), which have no derivative.

    A column's levels are its distinct values. One that has more than ``n_levels`` is continuous,
    and sets ``Status.MANY_LEVELS``. NaN is a missing answer.
    """
    table = as_table(x, None, weights, dtype)
    nothing: Any = np.full((max(n_levels, 2) + 1, table.n_features), np.inf, table.dtype)
    values = table.fold(Partial(_least_values), nothing)
    tables = table.sum(Partial(_tables, values), n_levels * table.n_features)
    return _solve(correlation.of_pairs(table), values, tables)
