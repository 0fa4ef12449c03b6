"""Solves with symmetric positive definite matrices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics import hardware
from jdimred._numerics.linear import lapack
from jdimred._numerics.products import inner, matmul, spans, with_diagonal
from jdimred._numerics.scales import reciprocal


def least_ridge(dtype: DTypeLike) -> float:
    """The share of the diagonal that lets a singular matrix factor in spite of rounding."""
    return 1e-6 if dtype == jnp.float32 else 1e-12


def solve(matrix: Array, rows: Array) -> Array:
    """``rows @ inv(matrix)``; NaN if the matrix is not positive definite."""
    return lapack.solve((matrix + matrix.T) / 2, rows)


class Semidefinite(NamedTuple):
    """``rows`` is ``given @ inv(matrix + ridge I)``.

    ``leaning`` is the mean of ``1 / variance`` over the directions that a solution draws on.
    """

    rows: Array
    ridge: Array
    leaning: Array


def solve_semidefinite(matrix: Array, rows: Array, purify: bool = False) -> Semidefinite:
    """Solve with a correlation matrix.

    The diagonal is taken to be 1. The ridge is a little above rounding, so that dependent
    columns factor and nothing else changes. It grows only if the factorisation fails.

    Along a dependence, rounding over the ridge is a sizeable weight. ``purify`` takes that out
    again, which doubles the ridge's slight bias, and measures ``leaning`` first.
    """
    fixed, growth = lax.stop_gradient(matrix), 8

    def failed(state: Semidefinite) -> Array:
        return jnp.isnan(state.rows[-1, -1]) & (state.ridge < 1e-2)

    def attempt(_: object, block: Array) -> tuple[Array, tuple[Array, ...]]:
        def retry(state: Semidefinite) -> Semidefinite:
            ridge = state.ridge * growth
            ridged = with_diagonal(fixed, 1 + ridge)
            if not purify:
                return state._replace(rows=lapack.solve(ridged, block), ridge=ridge)
            once, twice = lapack.solve_twice(ridged, block)
            leaning = jnp.sum(once * twice, axis=1) * reciprocal(jnp.sum(once**2, axis=1))
            return Semidefinite(once - ridge * twice, ridge, leaning)

        # NaN input gives a NaN ridge, which ends the loop at once.
        ridge = least_ridge(matrix.dtype) / growth + 0 * fixed[-1, 0]
        start = Semidefinite(jnp.full_like(block, jnp.nan), ridge, jnp.zeros_like(block[:, 0]))
        found = lax.while_loop(failed, retry, start)
        return found.rows, found[1:]

    def times(block: Array) -> Array:
        return matmul(block, with_diagonal(matrix, 1))

    solved, others = lax.custom_linear_solve(times, rows, attempt, symmetric=True, has_aux=True)
    return Semidefinite(solved, *others)


def panel_spans(size: int) -> list[slice]:
    """The column spans in which `solve_panels` wants a matrix of this size."""
    return spans(size, min(max(size // 256, 1), 8) if hardware.on_cpu() else 1)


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
        diagonal.append(lapack.cholesky(panel[:width]))
        # LAPACK has one thread here, so XLA is given two halves to run side by side.
        halves = jnp.array_split(panel[width:], 2 if len(columns) > 1 else 1)
        below.append(jnp.concatenate([lapack.forward(diagonal[-1], half) for half in halves]))
        halfway.append(below[-1][-rows.shape[0] :])
        quadratic += jnp.sum(below[-1][-rows.shape[0] - probes.shape[0] : -rows.shape[0]] ** 2)
    solved = rows[:, :0]
    for factor, part, target in reversed(list(zip(diagonal, below, halfway, strict=True))):
        target = target - matmul(solved, part[: solved.shape[1]])
        solved = jnp.concatenate([lapack.backward(factor, target), solved], axis=1)
    return solved, quadratic


def invert_small(matrix: Array) -> tuple[Array, Array]:
    """The inverse and log determinant of a small positive definite matrix, by sweeping.

    It is all array arithmetic, so thousands under ``vmap`` cost no library call each.
    """
    index = jnp.arange(matrix.shape[0])

    def sweep(at: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, log_determinant = state
        pivot = swept[at, at]
        line = jnp.where(index == at, -1, swept[at])
        others = jnp.where((index == at) | (index == at)[:, None], 0, swept)
        return others - line * line[:, None] / pivot, log_determinant + jnp.log(pivot)

    swept, log_determinant = lax.fori_loop(0, len(index), sweep, (matrix, 0 * matrix[0, 0]))
    return -swept, log_determinant
