"""Leading eigenpairs of an operator, by thick-restarted block Lanczos.

Each round keeps the best Ritz vectors and adds their residuals as new directions
(Stathopoulos, Saad and Wu, 1998), so shapes are fixed. Where a product costs in proportion
to its width, a round is instead several narrow steps, which reach as far with half the vectors.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, resolution, safe_sqrt
from jdimred._numerics.eigen import Eigenpairs, Spectrum, all_eigenpairs, falls_short
from jdimred._numerics.indexing import noise
from jdimred._numerics.stages import cond_if_any, jit, while_loop

_MAX_ROUNDS = 150
_NARROW = 16
_GUESS_ROUNDS = 4


class _Search(NamedTuple):
    values: Array
    vectors: Array
    images: Array
    directions: Array
    unfinished: Array
    goes_on: Array
    rounds: Array
    tolerance: Array
    wanted: Array


def krylov_block_size(count: int) -> int:
    return -(-(count + 4) // 8) * 8


def most_in_krylov_block(count: int) -> int:
    return krylov_block_size(count) - 4


def krylov_guess(matrix: Array, block: int) -> Array:
    """Rough leading eigenvectors of ``matrix.T @ matrix``, for a sample of the operator's rows."""

    def power_step(_: int, rows: Array) -> Array:
        return linalg.orthonormal(matmul(inner(rows, matrix), matrix))

    start = noise((block, matrix.shape[1]), matrix.dtype)
    return lax.fori_loop(0, _GUESS_ROUNDS, power_step, start)


def _new_directions(candidates: Array, *known: Array) -> Array:
    """Orthonormal rows for what ``candidates`` add to ``known``; zero rows for the rest."""

    def sweep(_: int, block: Array) -> Array:
        block = block * reciprocal(jnp.linalg.norm(block, axis=1, keepdims=True))
        for part in known:
            block = block - matmul(inner(block, part), part)
        values, rotation = all_eigenpairs(inner(block, block))
        independent = values > 8 * block.shape[0] * eps(block.dtype)
        return matmul(rotation * (independent * reciprocal(safe_sqrt(values)))[:, None], block)

    # The second sweep removes what the first one's rounding left.
    return lax.fori_loop(0, 2, sweep, candidates)


@jit
def _start(
    guess: Array, tolerance: ArrayLike, wanted: ArrayLike, block: int, width: int
) -> _Search:
    size, dtype = guess.shape[1], guess.dtype
    empty = jnp.zeros((block + 2 * width, size), dtype)
    if len(guess) > width:
        guess = matmul(noise((width, len(guess)), dtype), guess) * (3 / len(guess)) ** 0.5
    # Noise keeps an eigenvector that is orthogonal to the whole guess from being missed.
    # If some rows have no guess it is enough there, and the others keep their accuracy.
    blank = ~jnp.any(guess != 0, axis=1, keepdims=True)
    start = guess + (blank | ~jnp.any(blank)) * noise((width, size), dtype) * (0.1 / size**0.5)
    directions = _new_directions(start, empty[:1])
    progress = (jnp.bool_(True), jnp.bool_(True), jnp.int32(0), jnp.asarray(tolerance, dtype))
    return _Search(empty[:, 0], empty, empty, directions, *progress, jnp.asarray(wanted, jnp.int32))


@jit
def _deeper(images: Array, known: tuple[Array, ...]) -> Array:
    """The next block of the Krylov sequence."""
    for part in known:
        images = images - matmul(inner(images, part), part)
    return _new_directions(images, *known)


@jit
def _advance(search: _Search, blocks: list[Array], new_images: list[Array]) -> _Search:
    width, kept = search.directions.shape[0], search.vectors.shape[0]
    block = width * len(blocks)
    basis = jnp.concatenate([search.vectors, *blocks])
    images = jnp.concatenate([search.images, *new_images])
    projected = inner(basis, images)
    # Unused rows get a negative value, or they would mix with true null vectors.
    unused = jnp.sum(basis**2, axis=1) < 0.5
    penalty = jnp.max(jnp.diagonal(projected))
    values, rotation = all_eigenpairs(projected - jnp.diag(unused * penalty)).first(kept)
    vectors, images = matmul(rotation, basis), matmul(rotation, images)
    residuals = images[:block] - values[:block, None] * vectors[:block]
    # The error is the residual over the gap to the rest, so a flat spectrum needs a smaller one.
    eigengaps = 1 - values[block - 1] * reciprocal(values[:block])
    tolerances = search.tolerance * jnp.clip(3 * eigengaps, 0.02, 1)
    unfinished = falls_short(values[:block], residuals, tolerances, search.wanted)
    if width < block:
        # All residuals lie in the span of one narrow block, apart from rounding.
        products = inner(residuals, residuals)
        floor = 1024 * eps(values.dtype) * values[0]
        norms = reciprocal(jnp.maximum(safe_sqrt(jnp.diagonal(products)), floor))
        mixing = all_eigenpairs(products * norms * norms[:, None]).vectors[:width]
        residuals = matmul(mixing * norms, residuals)
    directions = _new_directions(residuals, vectors)
    progress = (unfinished, unfinished & (search.rounds + 1 < _MAX_ROUNDS), search.rounds + 1)
    return _Search(values, vectors, images, directions, *progress, search.tolerance, search.wanted)


@jit
def _may_lack_copies(values: Array, tolerance: Array, wanted: Array) -> Array:
    """Whether an eigenvalue came as often as narrow blocks can find it."""
    first, last = values[: 2 - _NARROW], values[_NARROW - 2 :]
    tied = first - last < jnp.maximum(8 * tolerance, 1e-3) * first
    tied &= jnp.arange(_NARROW - 2, len(values)) < wanted
    return jnp.any(tied & (last > 16 * eps(values.dtype) * values[0]))


@jit
def _finish(search: _Search, count: int) -> Spectrum:
    values, vectors, images = (part[:count] for part in search[:3])
    # The images are a free step of power iteration, where they are not lost in rounding.
    improved = values > resolution(values.dtype) * values[0]
    better = linalg.orthonormal(jnp.where(improved[:, None], images, vectors))
    return Spectrum(
        Eigenpairs(values, better).only(search.wanted), search.values[count], search.unfinished
    )


def krylov_eigenpairs(
    operator: Callable[[Array], Array],
    guess: Array,
    count: int,
    tolerance: ArrayLike,
    narrow: bool = False,
    wanted: ArrayLike | None = None,
) -> Spectrum:
    """The ``count`` largest eigenpairs. Those past ``wanted`` are rough, and have no vector.

    ``guess`` has `krylov_block_size` rows: unit vectors near the answer, or zeros.
    A pair has converged when ``|A v - value v| <= tolerance * value``; the error of the value
    is then of the order of the tolerance squared. ``narrow`` suits an operator whose cost is in
    proportion to the number of vectors.
    """

    def search(block: int, width: int) -> _Search:
        def a_round(state: _Search) -> _Search:
            blocks, images = [state.directions], [operator(state.directions)]
            while len(blocks) * width < block:
                blocks.append(_deeper(images[-1], (state.vectors, *blocks)))
                images.append(operator(blocks[-1]))
            return _advance(state, blocks, images)

        start = _start(
            guess, tolerance, np.int32(count) if wanted is None else wanted, block, width
        )
        return while_loop(lambda state: state.goes_on, a_round, start)

    block = len(guess)
    if not narrow or block <= 2 * _NARROW:
        return _finish(search(block, block), count)
    found = search(-(-block // _NARROW) * _NARROW, _NARROW)
    doubtful = _may_lack_copies(found.values, found.tolerance, found.wanted)
    usual = _finish(found, count)
    return cond_if_any(doubtful, lambda: _finish(search(block, block), count), usual)
