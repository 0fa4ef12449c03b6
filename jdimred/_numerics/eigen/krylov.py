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
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.control import Loop
from jdimred._numerics.eigen.pairs import Eigenpairs, all_eigenpairs, falls_short, start_block
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.scales import eps, reciprocal, root

_MOST_ROUNDS = 300
_KEPT_BLOCKS = 3


class _Search(NamedTuple):
    values: Array
    vectors: Array
    images: Array
    directions: Array
    unfinished: Array
    rounds_left: Array


def krylov_block_size(count: int) -> int:
    return -(-(count + 4) // 8) * 8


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


@partial(jax.jit, static_argnums=(0, 1, 2))
def _start(block: int, size: int, dtype: DTypeLike) -> _Search:
    empty = jnp.zeros((_KEPT_BLOCKS * block, size), dtype)
    directions = _new_directions(start_block(block, size, dtype), empty[:1])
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
    unfinished = falls_short(values[:count], residuals[:count], tolerance)
    directions = _new_directions(residuals, vectors)
    rounds_left = jnp.where(unfinished, search.rounds_left - 1, 0)
    return _Search(values, vectors, images, directions, unfinished, rounds_left)


@partial(jax.jit, static_argnames="count")
def _finish(search: _Search, count: int) -> Eigenpairs:
    return Eigenpairs(search.values, search.vectors).first(count)


def krylov_eigenpairs(
    operator: Callable[[Array], Array],
    size: int,
    count: int,
    dtype: DTypeLike,
    tolerance: ArrayLike,
    loop: Loop = lax.while_loop,
) -> tuple[Eigenpairs, Array]:
    """The ``count`` largest eigenpairs, and whether any residual is still above tolerance.

    A pair has converged when ``|A v - value v| <= tolerance * value``; the error of the value
    is then of the order of the tolerance squared.
    """
    search = loop(
        lambda state: state.rounds_left.astype(bool),
        lambda state: _advance(state, operator(state.directions), tolerance, count),
        _start(krylov_block_size(count), size, dtype),
    )
    return _finish(search, count), search.unfinished
