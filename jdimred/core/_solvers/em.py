"""Probabilistic PCA of a table with gaps, by maximum likelihood (Tipping and Bishop, 1999).

EM with an expanded prior (Liu, Rubin and Wu, 1998) finds the lengths of the axes at once, and
squared extrapolation (Varadhan and Roland, 2008) hastens their directions.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics import eigen
from jdimred._numerics.linear import lapack
from jdimred._numerics.linear.cholesky import invert_small
from jdimred._numerics.products import inner, laid_out, matmul, times_each
from jdimred._numerics.sampling import noise as fixed_noise
from jdimred._numerics.scales import eps, reciprocal, root
from jdimred._numerics.tables.rows import Rows, Tile
from jdimred.core._solvers import latent
from jdimred.core._solvers.spectrum import Frame
from jdimred.core.columns import observed

_MOST_CYCLES = 500
_START_PASSES = 6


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
    return laid_out(jnp.where(seen, frame.apply(tile), 0)), seen


def _power_term(frame: Frame, block: Array, tile: Tile) -> Array:
    z = _cells(frame, tile)[0]
    return matmul(inner(block, z) * tile.weights, z)


def _expectations(frame: Frame, at: Estimate, tile: Tile) -> _Sums:
    z, seen = _cells(frame, tile)
    z, noise = jnp.where(seen, z - at.mean, 0), jnp.full_like(at.mean, at.noise**2)
    found = latent.posterior(z, seen, at.loadings, noise)
    likelihood = latent.log_likelihood(z, seen, at.loadings, noise, jnp.ones_like(noise), found)
    g = jnp.pad(found.scores, ((0, 0), (0, 1)), constant_values=1)
    second = g[:, :, None] * g[:, None, :] + jnp.pad(found.covariance, ((0, 0), (0, 1), (0, 1)))
    second = laid_out(second.reshape(len(z), -1) * tile.weights[:, None])
    # Errors, not cells, so that the noise is not the small difference of large sums. What the
    # factors' uncertainty adds to them is ``covariance @ loadings``.
    errors = laid_out(jnp.where(seen, z - inner(found.scores, at.loadings), 0))
    mask = laid_out(seen.astype(z.dtype))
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
    floor = jnp.where(size > 0, root(4 * eps(size.dtype) * size), 1)
    return at._replace(noise=jnp.maximum(at.noise, floor))


@jax.jit
def _maximised(at: Estimate, sums: _Sums) -> Estimate:
    """Regress each column on the factors, and make these standard again."""
    unseen = sums.by_column[:, -1:, -1:] == 0
    identity = jnp.eye(len(sums.overall), dtype=at.mean.dtype)
    inverse = jax.vmap(invert_small)(sums.by_column + unseen * identity)[0]
    change = times_each(inverse, sums.errors)
    squares = sums.squared_errors - jnp.sum(change * sums.errors)
    noise = root(squares * reciprocal(jnp.sum(sums.by_column[:, -1, -1])))
    loadings, second = at.loadings + change[:, :-1], sums.overall / sums.overall[-1, -1]
    centre = second[-1, :-1]
    values, vectors = eigen.all_eigenpairs(second[:-1, :-1] - centre * centre[:, None])
    stretch = matmul(vectors.T * root(values), vectors)
    mean = at.mean + change[:, -1] + matmul(loadings, centre)
    return _floored(Estimate(matmul(loadings, stretch), mean, noise))


@partial(jax.jit, static_argnames="count")
def _start(block: Array, images: Array, total: Array, n_samples: Array, count: int) -> Estimate:
    """The PCA of the table with each gap at its column's mean."""
    values, rotation = eigen.all_eigenpairs(inner(block, images) / n_samples).first(count)
    noise = (total / n_samples - jnp.sum(values)) / max(block.shape[1] - count, 1)
    noise = jnp.clip(noise, values[-1] / 100, values[-1] / 2)
    loadings = matmul(rotation, block).T * root(values - noise)
    return _floored(Estimate(loadings, jnp.zeros_like(block[0]), root(noise)))


def _gaps(a: Estimate, b: Estimate) -> Estimate:
    return jax.tree.map(jnp.subtract, a, b)


def _size(change: Estimate, at: Estimate) -> Array:
    """How far each axis moves for its length, and the noise and mean for the noise."""
    lengths = jnp.sum(at.loadings**2, axis=0) + at.noise**2
    along = jnp.sum(change.loadings**2, axis=0) / lengths
    shift = jnp.sum(change.mean**2) / jnp.sum(lengths)
    return root(jnp.sum(along) + shift + (change.noise / at.noise) ** 2)


@jax.jit
def _extrapolated(
    at: Estimate, first: Estimate, second: Estimate, longest: Array
) -> tuple[Estimate, Array]:
    step = _gaps(first, at)
    bend = _gaps(_gaps(second, first), step)
    length = jnp.clip(_size(step, at) * reciprocal(_size(bend, at)), 1, longest)
    far = jax.tree.map(lambda a, r, v: a + 2 * length * r + length**2 * v, at, step, bend)
    return _floored(far._replace(noise=jnp.maximum(far.noise, second.noise / 2))), length


@jax.jit
def _judged(
    progress: _Progress,
    steps: tuple[Estimate, Estimate, Estimate],
    likelihoods: tuple[Array, Array],
    length: Array,
    tolerance: ArrayLike,
) -> _Progress:
    first, second, beyond = steps
    slack = 64 * eps(length.dtype) * jnp.abs(likelihoods[0])
    gained = likelihoods[1] >= likelihoods[0] - slack
    estimate = jax.tree.map(lambda a, b: jnp.where(gained, a, b), beyond, second)
    grown = jnp.where(length >= progress.longest, 4 * progress.longest, progress.longest)
    longest = jnp.where(gained, grown, jnp.maximum(length / 4, 1))
    # The distance to the limit is about a step times the length of the extrapolation.
    unfinished = length * _size(_gaps(first, progress.estimate), first) > tolerance
    return _Progress(estimate, longest, unfinished, progress.cycles + 1)


def solve(
    rows: Rows, frame: Frame, total: Array, count: int, tolerance: ArrayLike
) -> tuple[Estimate, Array]:
    """The estimate for the rows in ``frame``, and whether it fell short of the tolerance.

    ``total`` is the sum of their squared cells. A column whose factor is 0 is left out.
    """
    loop = rows.loop

    def power_step(state: tuple[Array, Array, ArrayLike]) -> tuple[Array, Array, ArrayLike]:
        block = jax.jit(lapack.orthonormal)(state[1])
        return block, rows.sum(Partial(_power_term, frame, block)), state[2] + 1

    def step(at: Estimate) -> tuple[Estimate, Array]:
        sums = rows.sum(Partial(_expectations, frame, at), (count + 1) ** 2)
        return _maximised(at, sums), sums.likelihood

    def cycle(progress: _Progress) -> _Progress:
        first = step(progress.estimate)[0]
        second, likelihood = step(first)
        far, length = _extrapolated(progress.estimate, first, second, progress.longest)
        beyond, reached = step(far)
        return _judged(progress, (first, second, beyond), (likelihood, reached), length, tolerance)

    guess = fixed_noise((min(2 * count + 8, rows.n_features), rows.n_features), rows.dtype)
    block, images, _ = loop(lambda state: state[2] < _START_PASSES, power_step, (guess, guess, 0))
    start = _start(block, images, total, jnp.sum(rows.weights), count)
    done = loop(
        lambda state: state.unfinished & (state.cycles < _MOST_CYCLES),
        cycle,
        _Progress(start, jnp.full((), 4, rows.dtype), jnp.bool_(True), jnp.int32(0)),
    )
    return done.estimate, done.unfinished
