"""Maps that give correlated columns a unit covariance, leaving out any dependence among them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import (
    eps,
    gram,
    matmul,
    reciprocal,
    resolution,
    safe_sqrt,
    with_diagonal,
)
from jdimred._numerics.stages import cond_if_any
from jdimred.core._solvers.within_class import DEPENDENT


class Whitening(NamedTuple):
    """``rows @ matrix @ rows.T`` is the identity, but for rows of zeros.

    ``is_inexact`` says that a wider dtype would give other rows.
    """

    rows: Array
    log_determinant: Array
    is_inexact: Array

    @property
    def kept(self) -> Array:
        return jnp.any(self.rows != 0, axis=1)


def by_cholesky(matrix: Array, active: Array) -> tuple[Whitening, Array]:
    """On the ``active`` columns. The second result says that they are dependent."""
    diagonal = jnp.where(active, jnp.diagonal(matrix) * (1 + 8 * eps(matrix.dtype)), 1)
    factor = linalg.cholesky(with_diagonal(matrix, diagonal))
    rows = linalg.backward(factor, jnp.eye(len(matrix), dtype=matrix.dtype))
    inflation = jnp.max(jnp.sum(rows**2, axis=0) * jnp.maximum(diagonal, 1))
    limit = resolution(matrix.dtype)
    is_inexact = ~(inflation < 1 / limit) & (limit > DEPENDENT)
    found = Whitening(rows * active, 2 * jnp.sum(jnp.log(jnp.diagonal(factor))), is_inexact)
    return found, ~(inflation < 1 / DEPENDENT)


def _by_spectrum(values: Array, vectors: Array, shrinkage: Array | float) -> Whitening:
    real = values > jnp.maximum(DEPENDENT, 16 * eps(values.dtype) * values[0])
    variances = jnp.where(real, (1 - shrinkage) * values + shrinkage, 1)
    rows = vectors * (real / jnp.sqrt(variances))[:, None]
    limit = resolution(values.dtype)
    is_inexact = ((1 - shrinkage) * values[-1] + shrinkage < limit * values[0]) & (
        limit > DEPENDENT
    )
    return Whitening(rows, jnp.sum(jnp.log(variances)), is_inexact)


def of_matrix(matrix: Array) -> Whitening:
    """Of a matrix on the scale of correlations, which has zeros for a constant column."""
    found, is_dependent = by_cholesky(matrix, jnp.diagonal(matrix) > 0)

    def spectral() -> Whitening:
        return _by_spectrum(*eigen.leading_eigenpairs(matrix, len(matrix)), 0.0)

    return cond_if_any(is_dependent, spectral, found)


def of_rows(z: Array, shrinkage: Array) -> Whitening:
    """Of ``(1 - s) Z' Z + s I``, within the span of the rows of a wide Z."""
    values, vectors = eigen.leading_eigenpairs(gram(z), len(z))
    axes = matmul(vectors * reciprocal(safe_sqrt(values))[:, None], z)
    return _by_spectrum(values, axes, shrinkage)


def shrunk(matrix: Array, shrinkage: Array) -> Array:
    """A correlation matrix, moved this share of the way to its diagonal."""
    return with_diagonal((1 - shrinkage) * matrix, jnp.diagonal(matrix))
