"""What the eigensolvers share: the result, the start, the stopping rule and the sign rule."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics.scales import eps


class Eigenpairs(NamedTuple):
    values: Array
    vectors: Array

    def first(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:count])


def all_eigenpairs(matrix: Array) -> Eigenpairs:
    """Every eigenpair of a symmetric matrix, from its lower triangle."""
    if matrix.shape[0] == 1:
        return Eigenpairs(matrix[0], jnp.ones_like(matrix))
    # LAPACK may not return on NaN. The caller has flagged such a matrix already.
    finite = jnp.where(jnp.isfinite(matrix), matrix, 0)
    vectors, values = lax.linalg.eigh(finite, symmetrize_input=False)
    return Eigenpairs(values[::-1], vectors.T[::-1])


def start_block(count: int, size: int, dtype: DTypeLike) -> Array:
    """Fixed pseudo-random rows, from an integer hash that compiles far faster than a PRNG."""
    state = jnp.arange(1, count * size + 1, dtype=jnp.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        state = state * jnp.uint32(multiplier)
        state = state ^ (state >> 15)
    return state.astype(dtype).reshape(count, size) / 2.0**31 - 1


def falls_short(values: Array, residuals: Array, tolerance: ArrayLike) -> Array:
    """Whether any residual row is above ``tolerance`` times its value, and above rounding.

    False for NaN, so that a failed member does not hold up its batch.
    """
    limit = jnp.maximum(tolerance * values, 16 * eps(values.dtype) * values[0])
    return jnp.any(jnp.linalg.norm(residuals, axis=1) > limit)


def signs(axes: Array, data_eps: float) -> Array:
    """The sign that makes each row's largest entry positive. Near-ties go to the lowest index."""
    size = jnp.abs(axes)
    tied = size >= (1 - data_eps**0.4) * jnp.max(size, axis=1, keepdims=True)
    position = jnp.arange(axes.shape[1], dtype=jnp.int32)
    # The sign rides in the lowest bit, so one reduction finds the entry and reads it.
    first = jnp.min(jnp.where(tied, 2 * position + (axes < 0), 2 * axes.shape[1]), axis=1)
    return (1 - 2 * (first & 1)).astype(axes.dtype)
