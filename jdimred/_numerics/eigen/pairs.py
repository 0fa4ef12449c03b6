"""What the eigensolvers share: the result, the stopping rule and the sign rule."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jdimred._numerics.linear import lapack
from jdimred._numerics.scales import eps

_MAX_ANGLE = 0.02
_TIE = 2e-4


class Eigenpairs(NamedTuple):
    values: Array
    vectors: Array

    def first(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:count])


class Spectrum(NamedTuple):
    """Leading pairs, a rough ``following`` eigenvalue, and whether the solver fell short."""

    pairs: Eigenpairs
    following: Array
    unfinished: ArrayLike = False

    @staticmethod
    def of(pairs: Eigenpairs, count: int) -> "Spectrum":
        return Spectrum(pairs.first(count), jnp.sum(pairs.values[count : count + 1]))

    @property
    def values_and_next(self) -> Array:
        return jnp.append(self.pairs.values, self.following)

    def is_blurred(self) -> Array:
        """Which vectors the rounding of the largest value mixes with a neighbour.

        Values that all but tie are mixed in any precision, and count as a little apart.
        """
        values, steps = self.pairs.values, -jnp.diff(self.values_and_next)
        eigengaps = jnp.minimum(steps, jnp.append(steps[:1], steps[:-1]))
        return eps(values.dtype) * values[0] > _MAX_ANGLE * jnp.maximum(eigengaps, _TIE * values)


def all_eigenpairs(matrix: Array) -> Eigenpairs:
    """Every eigenpair of a symmetric matrix, from its lower triangle."""
    if matrix.shape[0] == 1:
        return Eigenpairs(matrix[0], jnp.ones_like(matrix))
    values, vectors = lapack.eigh(matrix)
    return Eigenpairs(values[::-1], vectors[::-1])


def falls_short(values: Array, residuals: Array, tolerance: ArrayLike) -> Array:
    """Whether any residual row is above ``tolerance`` times its value, and above rounding.

    False for NaN, so that a failed member does not hold up its batch.
    """
    limit = jnp.maximum(tolerance * values, 16 * eps(values.dtype) * values[0])
    return jnp.any(jnp.linalg.norm(residuals, axis=1) > limit)


def signs(axes: Array, data_eps: float) -> Array:
    """The sign that makes each row's largest entry positive. Near-ties go to the lowest index."""
    size = jnp.abs(axes)
    tied = size >= (1 - data_eps**0.45) * jnp.max(size, axis=1, keepdims=True)
    position = jnp.arange(axes.shape[1], dtype=jnp.int32)
    # The sign rides in the lowest bit, so one reduction finds the entry and reads it.
    first = jnp.min(jnp.where(tied, 2 * position + (axes < 0), 2 * axes.shape[1]), axis=1)
    return (1 - 2 * (first & 1)).astype(axes.dtype)
