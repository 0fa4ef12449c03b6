"""Rows with missing values under ``z = L f + e``, with ``f ~ N(0, I)`` and independent noise.

Factor analysis and probabilistic PCA (Tipping and Bishop, 1999) are both this model. The second
is fitted here: EM with an expanded prior (Liu, Rubin and Wu, 1998) finds the lengths of the axes
at once, and squared extrapolation (Varadhan and Roland, 2008) hastens their directions.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics import arithmetic, eigen, linalg
from jdimred._numerics.arithmetic import eps, inner, materialize, matmul, safe_sqrt, times_each
from jdimred._numerics.indexing import noise as fixed_noise
from jdimred._numerics.linalg import invert_small
from jdimred._numerics.moments import Tile
from jdimred._numerics.stages import jit, where_trees, while_loop
from jdimred._numerics.table import Frame, Table
from jdimred.core.columns import observed

_MAX_CYCLES = 500
_START_PASSES = 6


class Posterior(NamedTuple):
    """Each row's factors given its observed cells: mean, covariance, log det of the precision."""

    scores: Array
    covariance: Array
    log_determinant: Array


def posterior(z: Array, seen: Array, loadings: Array, noise: Array, prior: float = 1) -> Posterior:
    """``z`` (n, d) is 0 where not ``seen``. If ``seen`` is one row, all share one covariance."""
    weighted, count = loadings / noise[:, None], loadings.shape[1]
    each = (weighted[:, :, None] * loadings[:, None, :]).reshape(-1, count * count)
    information = matmul(seen.astype(z.dtype), each).reshape(-1, count, count)
    precision = information + prior * jnp.eye(count, dtype=z.dtype)
    inverse, log_determinant = jax.vmap(invert_small)(precision)
    scores = times_each(inverse, matmul(z, weighted))
    return Posterior(scores, inverse, log_determinant)


def score_weights(loadings: Array, noise: Array, prior: float) -> Array:
    """The rows (k, d) whose products with a complete ``z`` are its `posterior` scores."""
    weighted = loadings.T / noise
    information = matmul(weighted, loadings) + prior * jnp.eye(len(weighted), dtype=noise.dtype)
    return matmul(invert_small(information)[0], weighted)


def log_likelihood(
    z: Array, seen: Array, loadings: Array, noise: Array, scale: Array, found: Posterior
) -> Array:
    """The log density (n,) of the observed cells, in units ``scale`` times those of ``z``."""
    constants = math.log(2 * math.pi) + jnp.log(noise) + 2 * jnp.log(scale)
    residuals = jnp.where(seen, z - inner(found.scores, loadings), 0)
    cells = matmul(residuals**2, 1 / noise) + matmul(seen.astype(z.dtype), constants)
    return -(cells + jnp.sum(found.scores**2, axis=1) + found.log_determinant) / 2


def unless_empty(values: Array, tile: Array) -> Array:
    """``values`` (n, ...), and NaN for the rows of ``tile`` that have no cell to tell them."""
    empty = jnp.all(jnp.isnan(tile), axis=1)
    return jnp.where(empty.reshape(-1, *[1] * (values.ndim - 1)), jnp.nan, values)


class Estimate(NamedTuple):
    """``loadings`` (d, k), ``mean`` (d,), and the standard deviation of the noise."""

    loadings: Array
    mean: Array
    noise: Array


class _Sums(NamedTuple):
    """With ``g = (f, 1)``: ``E g g'`` by column and in all, and the errors times g and squared."""

    by_column: Array
    overall: Array
    errors: Array
    squared_errors: Array
    likelihood: Array


class _Progress(NamedTuple):
    estimate: Estimate
    longest: Array
    unfinished: Array
    cycles: Array


def _cells(frame: Frame, tile: Tile) -> tuple[Array, Array]:
    seen = observed(tile) & (frame.factor > 0)
    return materialize(jnp.where(seen, frame.apply(tile), 0)), seen


def _power_term(frame: Frame, block: Array, tile: Tile) -> Array:
    z = _cells(frame, tile)[0]
    return matmul(inner(block, z) * tile.weights, z)


def _expectations(frame: Frame, at: Estimate, tile: Tile) -> _Sums:
    z, seen = _cells(frame, tile)
    z, noise = jnp.where(seen, z - at.mean, 0), jnp.full_like(at.mean, at.noise**2)
    found = posterior(z, seen, at.loadings, noise)
    likelihood = log_likelihood(z, seen, at.loadings, noise, jnp.ones_like(noise), found)
    g = jnp.pad(found.scores, ((0, 0), (0, 1)), constant_values=1)
    second = g[:, :, None] * g[:, None, :] + jnp.pad(found.covariance, ((0, 0), (0, 1), (0, 1)))
    second = materialize(second.reshape(len(z), -1) * tile.weights[:, None])
    # Errors, not cells, so that the noise is not the small difference of large sums. What the
    # factors' uncertainty adds to them is ``covariance @ loadings``.
    errors = materialize(jnp.where(seen, z - inner(found.scores, at.loadings), 0))
    mask = materialize(seen.astype(z.dtype))
    count = at.loadings.shape[1]
    doubt = matmul(found.covariance.reshape(len(z), -1).T * tile.weights, mask).T
    pull = times_each(doubt.reshape(-1, count, count), at.loadings)
    return _Sums(
        matmul(second.T, mask).T.reshape(-1, count + 1, count + 1),
        jnp.sum(second, axis=0).reshape(count + 1, count + 1),
        matmul(g.T * tile.weights, errors).T - jnp.pad(pull, ((0, 0), (0, 1))),
        jnp.sum(matmul(tile.weights, errors**2)) + jnp.sum(pull * at.loadings),
        matmul(tile.weights, likelihood),
    )


def _floored(at: Estimate) -> Estimate:
    """Keep the noise above rounding, which a table of exactly this rank would take it below."""
    size = jnp.sum(at.loadings**2)
    floor = jnp.where(size > 0, safe_sqrt(4 * eps(size.dtype) * size), 1)
    return at._replace(noise=jnp.maximum(at.noise, floor))


@jit
def _maximised(at: Estimate, sums: _Sums) -> Estimate:
    """Regress each column on the factors, and make these standard again."""
    unseen = sums.by_column[:, -1:, -1:] == 0
    identity = jnp.eye(len(sums.overall), dtype=at.mean.dtype)
    inverse = jax.vmap(invert_small)(sums.by_column + unseen * identity)[0]
    change = times_each(inverse, sums.errors)
    squares = sums.squared_errors - jnp.sum(change * sums.errors)
    noise = safe_sqrt(squares * arithmetic.reciprocal(jnp.sum(sums.by_column[:, -1, -1])))
    loadings, second = at.loadings + change[:, :-1], sums.overall / sums.overall[-1, -1]
    centre = second[-1, :-1]
    values, vectors = eigen.all_eigenpairs(second[:-1, :-1] - centre * centre[:, None])
    stretch = matmul(vectors.T * safe_sqrt(values), vectors)
    mean = at.mean + change[:, -1] + matmul(loadings, centre)
    return _floored(Estimate(matmul(loadings, stretch), mean, noise))


@jit
def _start(block: Array, images: Array, total: Array, n_samples: Array, count: int) -> Estimate:
    """The PCA of the table with each missing value at its column's mean."""
    values, rotation = eigen.all_eigenpairs(inner(block, images) / n_samples).first(count)
    noise = (total / n_samples - jnp.sum(values)) / max(block.shape[1] - count, 1)
    noise = jnp.clip(noise, values[-1] / 100, values[-1] / 2)
    loadings = matmul(rotation, block).T * safe_sqrt(values - noise)
    return _floored(Estimate(loadings, jnp.zeros_like(block[0]), safe_sqrt(noise)))


def _difference(a: Estimate, b: Estimate) -> Estimate:
    return jax.tree.map(jnp.subtract, a, b)


def _size(change: Estimate, at: Estimate) -> Array:
    """How far each axis moves for its length, and the noise and mean for the noise."""
    lengths = jnp.sum(at.loadings**2, axis=0) + at.noise**2
    along = jnp.sum(change.loadings**2, axis=0) / lengths
    shift = jnp.sum(change.mean**2) / jnp.sum(lengths)
    return safe_sqrt(jnp.sum(along) + shift + (change.noise / at.noise) ** 2)


@jit
def _extrapolated(
    at: Estimate, first: Estimate, second: Estimate, longest: Array
) -> tuple[Estimate, Array]:
    step = _difference(first, at)
    bend = _difference(_difference(second, first), step)
    length = jnp.clip(_size(step, at) * arithmetic.reciprocal(_size(bend, at)), 1, longest)
    far = jax.tree.map(lambda a, r, v: a + 2 * length * r + length**2 * v, at, step, bend)
    return _floored(far._replace(noise=jnp.maximum(far.noise, second.noise / 2))), length


@jit
def _judged(
    progress: _Progress, steps: Any, likelihoods: Any, length: Array, tolerance: ArrayLike
) -> _Progress:
    first, second, beyond = steps
    slack = 64 * eps(length.dtype) * jnp.abs(likelihoods[0])
    gained = likelihoods[1] >= likelihoods[0] - slack
    estimate = where_trees(gained, beyond, second)
    grown = jnp.where(length >= progress.longest, 4 * progress.longest, progress.longest)
    longest = jnp.where(gained, grown, jnp.maximum(length / 4, 1))
    # The distance to the limit is about a step times the length of the extrapolation.
    unfinished = length * _size(_difference(first, progress.estimate), first) > tolerance
    return _Progress(estimate, longest, unfinished, progress.cycles + 1)


def fit_by_em(
    table: Table, frame: Frame, total: Array, count: int, tolerance: ArrayLike
) -> tuple[Estimate, Array]:
    """The estimate for the rows in ``frame``, and whether it fell short of the tolerance.

    ``total`` is the sum of their squared cells. A column whose factor is 0 is left out.
    """

    def power_step(state: tuple[Array, Array, ArrayLike]) -> tuple[Array, Array, ArrayLike]:
        block = linalg.orthonormal(state[1])
        return block, table.sum(Partial(_power_term, frame, block)), state[2] + 1

    def step(at: Estimate) -> tuple[Estimate, Array]:
        sums = table.sum(Partial(_expectations, frame, at), (count + 1) ** 2)
        return _maximised(at, sums), sums.likelihood

    def cycle(progress: _Progress) -> _Progress:
        first = step(progress.estimate)[0]
        second, likelihood = step(first)
        far, length = _extrapolated(progress.estimate, first, second, progress.longest)
        beyond, reached = step(far)
        return _judged(progress, (first, second, beyond), (likelihood, reached), length, tolerance)

    guess = fixed_noise((min(2 * count + 8, table.n_features), table.n_features), table.dtype)
    block, images, _ = while_loop(lambda at: at[2] < _START_PASSES, power_step, (guess, guess, 0))
    start = _start(block, images, total, jnp.sum(table.weights), count)
    progress = _Progress(start, jnp.full((), 4, table.dtype), jnp.bool_(True), jnp.int32(0))
    done = while_loop(lambda at: at.unfinished & (at.cycles < _MAX_CYCLES), cycle, progress)
    return done.estimate, done.unfinished
