"""Solves with symmetric positive definite matrices."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics import hardware
from jdimred._numerics.products import inner, matmul, spans


def least_ridge(dtype: DTypeLike) -> float:
    """The share of the diagonal that lets a singular matrix factor in spite of rounding."""
    return 1e-6 if dtype == jnp.float32 else 1e-12


def _factor(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _forward(factor: Array, rows: Array) -> Array:
    """``rows @ inv(factor).T``."""
    return lax.linalg.triangular_solve(factor, rows, lower=True, transpose_a=True)


def _backward(factor: Array, rows: Array) -> Array:
    """``rows @ inv(factor)``."""
    return lax.linalg.triangular_solve(factor, rows, lower=True)


def solve(matrix: Array, rows: Array) -> Array:
    """``rows @ inv(matrix)``; NaN if the matrix is not positive definite."""
    factor = lax.linalg.cholesky(matrix)
    return _backward(factor, _forward(factor, rows))


def solve_semidefinite(matrix: Array, rows: Array) -> tuple[Array, Array]:
    """``rows @ inv(matrix + ridge I)`` for a matrix of unit diagonal, and that ridge.

    The ridge is a little above rounding, so that dependent columns factor and nothing else
    changes. It grows only if the factorisation fails.
    """
    fixed = lax.stop_gradient(matrix)
    identity = jnp.eye(matrix.shape[0], dtype=matrix.dtype)
    growth = 8

    def failed(state: tuple[Array, Array]) -> Array:
        ridge, factor = state
        return jnp.isnan(factor[-1, -1]) & (ridge < 1e-2)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge = state[0] * growth
        return ridge, _factor(fixed + ridge * identity)

    # NaN input gives a NaN ridge, which ends the loop at once.
    start = least_ridge(matrix.dtype) / growth + 0 * fixed[-1, 0]
    ridge, factor = lax.while_loop(failed, retry, (start, jnp.full_like(fixed, jnp.nan)))
    solved = lax.custom_linear_solve(
        lambda block: matmul(block, matrix) + ridge * block,
        rows,
        lambda _, block: _backward(factor, _forward(factor, block)),
        symmetric=True,
    )
    return solved, ridge


def panel_spans(size: int) -> list[slice]:
    """The column spans in which `solve_panels` wants a matrix of this size."""
    return spans(size, min(max(size // 256, 1), 12) if hardware.on_cpu() else 1)


def solve_panels(panels: list[Array], rows: Array, probes: Array) -> tuple[Array, Array]:
    """``rows @ inv(matrix)`` and ``trace(probes @ inv(matrix) @ probes.T)``.

    The matrix is given as ``matrix[span.start:, span]`` for each of `panel_spans`. In this
    left-looking blocked Cholesky the upper triangle never exists, and nearly all the work is
    in XLA's products, which on a CPU are faster than its call into LAPACK.
    """
    columns = panel_spans(rows.shape[1])
    diagonal: list[Array] = []
    below: list[Array] = []
    halfway: list[Array] = []
    quadratic = jnp.zeros((), rows.dtype)
    for span, panel in zip(columns, panels, strict=True):
        width = span.stop - span.start
        # The right-hand sides ride along as extra rows, which is the forward substitution.
        panel = jnp.concatenate([panel, probes[:, span], rows[:, span]])
        if below:
            left = jnp.concatenate([part[-panel.shape[0] :] for part in below], axis=1)
            panel = panel - inner(left, left[:width])
        diagonal.append(_factor(panel[:width]))
        below.append(_forward(diagonal[-1], panel[width:]))
        halfway.append(below[-1][-rows.shape[0] :])
        quadratic += jnp.sum(below[-1][-rows.shape[0] - probes.shape[0] : -rows.shape[0]] ** 2)
    solved = rows[:, :0]
    for factor, part, target in reversed(list(zip(diagonal, below, halfway, strict=True))):
        target = target - matmul(solved, part[: solved.shape[1]])
        solved = jnp.concatenate([_backward(factor, target), solved], axis=1)
    return solved, quadratic
