"""The factorisations. No other module calls the solver libraries."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdimred._numerics import hardware

_BATCHES_CAN_DEADLOCK = jax.__version_info__ < (0, 11, 2)


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under ``vmap`` on a CPU, factor one member after another.

    Older JAX spreads a batch over XLA's thread pool and waits for it inside that pool, which
    deadlocks once as many batches as there are cores run at the same time.
    """
    serial = jax.custom_jvp(jax.custom_batching.sequential_vmap(function))
    serial.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))

    @wraps(function)
    def chosen(*arrays: Array) -> Any:
        return (serial if _BATCHES_CAN_DEADLOCK and hardware.on_cpu() else function)(*arrays)

    return chosen


def _finite(matrix: Array) -> Array:
    # An iterative routine may not return on NaN. The caller has flagged such input already.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@_in_turn
def _eigh(matrix: Array) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors.T


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors as rows."""
    return _eigh(_finite(matrix))


@_in_turn
def right_singular(matrix: Array) -> tuple[Array, Array]:
    """Descending singular values, and right singular vectors as rows."""
    _, values, vectors = jnp.linalg.svd(_finite(matrix), full_matrices=False)
    return values, vectors


@_in_turn
def orthonormal(rows: Array) -> Array:
    """Orthonormal rows whose first j span what the first j of ``rows`` span."""
    return jnp.linalg.qr(rows.T)[0].T


@_in_turn
def triangle(matrix: Array) -> Array:
    """An upper triangle with the same cross-product as ``matrix``."""
    return jnp.linalg.qr(matrix, mode="r")


def _cholesky(matrix: Array) -> Array:
    # The transpose is the same matrix, already laid out as LAPACK wants it.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


def _forward(factor: Array, rows: Array) -> Array:
    return lax.linalg.triangular_solve(factor, rows.T, left_side=True, lower=True).T


def _backward(factor: Array, rows: Array) -> Array:
    return lax.linalg.triangular_solve(
        factor, rows.T, left_side=True, lower=True, transpose_a=True
    ).T


cholesky = _in_turn(_cholesky)
"""The lower Cholesky factor, or NaN if there is none."""

forward = _in_turn(_forward)
"""``rows @ inv(factor).T``."""

backward = _in_turn(_backward)
"""``rows @ inv(factor)``."""


@_in_turn
def solve(matrix: Array, rows: Array) -> Array:
    """``rows @ inv(matrix)``, or NaN if the matrix is not positive definite."""
    factor = _cholesky(matrix)
    return _backward(factor, _forward(factor, rows))


@_in_turn
def solve_twice(matrix: Array, rows: Array) -> tuple[Array, Array]:
    """`solve`, and `solve` of that, from one factorisation."""
    factor = _cholesky(matrix)
    once = _backward(factor, _forward(factor, rows))
    return once, _backward(factor, _forward(factor, once))
