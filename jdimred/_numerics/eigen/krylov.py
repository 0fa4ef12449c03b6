"""Leading eigenpairs of an operator, by thick-restarted block Lanczos.

Each round keeps the best Ritz vectors and adds their residuals as new directions
(Stathopoulos, Saad and Wu, 1998), so shapes are fixed and the operator is applied once a round.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics.control import Loop
from jdimred._numerics.eigen.pairs import Eigenpairs, all_eigenpairs, falls_short
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.sampling import noise
from jdimred._numerics.scales import eps, reciprocal, resolution, root

_MOST_ROUNDS = 150
_KEPT_BLOCKS = 3
_GUESS_ROUNDS = 4


class _Search(NamedTuple):
    values: Array
    vectors: Array
    images: Array
    directions: Array
    unfinished: Array
    rounds_left: Array


def krylov_block_size(count: int) -> int:
    return -(-(count + 4) // 8) * 8


def krylov_guess(matrix: Array, block: int) -> Array:
    """Rough leading eigenvectors of ``matrix.T @ matrix``, for a sample of the operator's rows."""

    def power_step(_: int, rows: Array) -> Array:
        return lapack.orthonormal(matmul(inner(rows, matrix), matrix))

    return lax.fori_loop(
        0, _GUESS_ROUNDS, power_step, noise((block, matrix.shape[1]), matrix.dtype)
    )


def _new_directions(candidates: Array, known: Array) -> Array:
    """Orthonormal rows for what ``candidates`` add to ``known``; zero rows for the rest."""

    def sweep(_: int, block: Array) -> Array:
        block = block * reciprocal(jnp.linalg.norm(block, axis=1, keepdims=True))
        block = block - matmul(inner(block, known), known)
        values, rotation = all_eigenpairs(inner(block, block))
        independent = values > 8 * block.shape[0] * eps(block.dtype)
        return matmul(rotation * (independent * reciprocal(root(values)))[:, None], block)

    # The second sweep removes what the first one's rounding left.
    return lax.fori_loop(0, 2, sweep, candidates)


@jax.jit
def _start(guess: Array) -> _Search:
    block, size = guess.shape
    empty = jnp.zeros((_KEPT_BLOCKS * block, size), guess.dtype)
    # Noise keeps an eigenvector that is orthogonal to the whole guess from being missed.
    start = guess + noise((block, size), guess.dtype) * (0.1 / size**0.5)
    directions = _new_directions(start, empty[:1])
    return _Search(empty[:, 0], empty, empty, directions, jnp.bool_(True), jnp.int32(_MOST_ROUNDS))


@partial(jax.jit, static_argnames="count")
def _advance(search: _Search, new_images: Array, tolerance: ArrayLike, count: int) -> _Search:
    block, kept = search.directions.shape[0], search.vectors.shape[0]
    basis = jnp.concatenate([search.vectors, search.directions])
    images = jnp.concatenate([search.images, new_images])
    projected = inner(basis, images)
    # Unused rows get a negative value, or they would mix with true null vectors.
    unused = jnp.sum(basis**2, axis=1) < 0.5
    penalty = jnp.max(jnp.diagonal(projected))
    values, rotation = all_eigenpairs(projected - jnp.diag(unused * penalty)).first(kept)
    vectors, images = matmul(rotation, basis), matmul(rotation, images)
    residuals = images[:block] - values[:block, None] * vectors[:block]
    # The error is the residual over the gap to the rest, so a flat spectrum needs a smaller one.
    gaps = 1 - values[block - 1] * reciprocal(values[:count])
    tolerances = tolerance * jnp.clip(3 * gaps, 0.02, 1)
    unfinished = falls_short(values[:count], residuals[:count], tolerances)
    directions = _new_directions(residuals, vectors)
    rounds_left = jnp.where(unfinished, search.rounds_left - 1, 0)
    return _Search(values, vectors, images, directions, unfinished, rounds_left)


@partial(jax.jit, static_argnames="count")
def _finish(search: _Search, count: int) -> Eigenpairs:
    values, vectors, images = (part[:count] for part in search[:3])
    # The images are a free step of power iteration, where they are not lost in rounding.
    improved = values > resolution(values.dtype) * values[0]
    better = lapack.orthonormal(jnp.where(improved[:, None], images, vectors))
    return Eigenpairs(values, better)


def krylov_eigenpairs(
    operator: Callable[[Array], Array],
    guess: Array,
    count: int,
    tolerance: ArrayLike,
    loop: Loop = lax.while_loop,
) -> tuple[Eigenpairs, Array]:
    """The ``count`` largest eigenpairs, and whether any residual is still above tolerance.

    ``guess`` has `krylov_block_size` rows: unit vectors near the answer, or zeros.
    A pair has converged when ``|A v - value v| <= tolerance * value``; the error of the value
    is then of the order of the tolerance squared.
    """
    search = loop(
        lambda state: state.rounds_left.astype(bool),
        lambda state: _advance(state, operator(state.directions), tolerance, count),
        _start(guess),
    )
    return _finish(search, count), search.unfinished
