"""Leading eigenpairs of a matrix in memory: filtered subspace iteration, or ``eigh``."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jdimred._numerics import hardware
from jdimred._numerics.control import rarely
from jdimred._numerics.eigen.derivative import differentiable
from jdimred._numerics.eigen.pairs import Eigenpairs, Spectrum, all_eigenpairs, falls_short
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import inner, matmul
from jdimred._numerics.sampling import noise
from jdimred._numerics.scales import eps, reciprocal

_MOST_ROUNDS = 24
_MOST_DEGREE = 12


class _Subspace(NamedTuple):
    values: Array
    vectors: Array
    images: Array
    rounds: Array


def _filtered(matrix: Array, subspace: _Subspace, count: int) -> Array:
    """Apply a Chebyshev polynomial that damps the spectrum below the block (Zhou and Saad)."""
    values, vectors, images, _ = subspace
    rounding = eps(matrix.dtype)
    half = jnp.maximum(values[-1], rounding * values[0]) / 2
    stretch = reciprocal(half)
    position = jnp.maximum(values * stretch - 1, 1)
    growth = position + jnp.sqrt(position**2 - 1)
    # Rounding leaves a trace of the top vector in the others. Stop before it swamps them.
    spread = jnp.log(growth[0] / growth[count - 1])
    degree = jnp.clip(-0.7 * math.log(rounding) / (spread + rounding), 1, _MOST_DEGREE)
    damping = 1 / growth[0]

    def raise_degree(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, previous, current = state
        mapped = matmul(current, matrix) * stretch - current
        return reached + 1, current, (2 * mapped - previous * damping) * damping

    first = (jnp.ones_like(degree), vectors, (images * stretch - vectors) * damping)
    return lax.while_loop(lambda state: state[0] + 1 <= degree, raise_degree, first)[2]


def _iterate(matrix: Array, count: int, block: int) -> tuple[Eigenpairs, Array]:
    """``count + 1`` pairs, of which the last is rough, and whether the others fall short."""
    tolerance = eps(matrix.dtype) ** 0.75

    def unfinished(subspace: _Subspace) -> Array:
        values, vectors, images = (part[:count] for part in subspace[:3])
        residuals = images - values[:, None] * vectors
        return (subspace.rounds == 0) | falls_short(values, residuals, tolerance)

    def refine(subspace: _Subspace) -> _Subspace:
        basis = lapack.orthonormal(_filtered(matrix, subspace, count))
        images = matmul(basis, matrix)
        values, rotation = all_eigenpairs(inner(basis, images))
        return _Subspace(
            values, matmul(rotation, basis), matmul(rotation, images), subspace.rounds + 1
        )

    # A few plain multiplications, far cheaper than a round, give the first one a useful start.
    vectors, trace = noise((block, matrix.shape[0]), matrix.dtype), jnp.trace(matrix)
    vectors = lax.fori_loop(0, 4, lambda _, rows: matmul(rows, matrix) * reciprocal(trace), vectors)
    # Values that fall to zero make the first filter one more such multiplication.
    values = jnp.zeros(block, matrix.dtype).at[0].set(trace)
    subspace = lax.while_loop(
        lambda state: (state.rounds < _MOST_ROUNDS) & unfinished(state),
        refine,
        _Subspace(values, vectors, matmul(vectors, matrix), jnp.int32(0)),
    )
    return Eigenpairs(subspace.values, subspace.vectors).first(count + 1), unfinished(subspace)


def _times(matrix: Array, block: Array) -> Array:
    return matmul(block, matrix)


def leading_spectrum(matrix: Array, count: int) -> Spectrum:
    """The ``count`` largest eigenpairs of a positive semi-definite matrix, to rounding."""
    fixed = lax.stop_gradient(matrix)
    size = matrix.shape[0]
    block = -(-(count + max(count // 2, 4)) // 8) * 8
    if size < max(5 * block, 0 if hardware.on_cpu() else 768):
        pairs = all_eigenpairs(fixed)
    else:
        pairs, unfinished = _iterate(fixed, count, block)
        pairs = rarely(unfinished, lambda: all_eigenpairs(fixed).first(count + 1), pairs)
    found = Spectrum.of(pairs, count)
    return found._replace(pairs=differentiable(Partial(_times, matrix), found.pairs))


def leading_eigenpairs(matrix: Array, count: int) -> Eigenpairs:
    """The pairs of `leading_spectrum`."""
    return leading_spectrum(matrix, count).pairs
