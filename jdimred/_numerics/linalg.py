"""Factorisations and linear solves. No other module calls the solver libraries."""

from collections.abc import Callable
from functools import partial, reduce, wraps
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, spans, with_diagonal
from jdimred._numerics.stages import driver, jit, where_trees, while_loop
from jdimred._numerics.tuning import current

_BATCHES_CAN_DEADLOCK = jax.__version_info__ < (0, 11, 2)
_State = tuple[Array, Array, Array, Array]


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under ``vmap`` on a CPU, factor one member after another.

    Older JAX spreads a batch over XLA's thread pool and waits for it inside that pool, which
    deadlocks once as many batches as there are cores run at the same time.
    """
    serial = jax.custom_jvp(jax.custom_batching.sequential_vmap(function))
    serial.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))

    @wraps(function)
    def chosen(*arrays: Array) -> Any:
        return (serial if _BATCHES_CAN_DEADLOCK and current().on_host else function)(*arrays)

    return chosen


def _finite(matrix: Array) -> Array:
    # An iterative routine may not return on NaN. The caller has flagged such input already.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@_in_turn
def _eigh(matrix: Array) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors.T


def _jacobi(matrix: Array) -> tuple[Array, Array]:
    """`eigh` by cyclic rotations of single cells, which fuse with each other and across a batch."""
    size = len(matrix)
    order, pairs = range(size), list(combinations(range(size), 2))
    cells = [[matrix[max(i, j), min(i, j)] for j in order] for i in order]
    rows = [jnp.eye(size, dtype=matrix.dtype)[i] for i in order]
    for p, q in pairs * (1 if size == 2 else matrix.dtype.itemsize // 4 + 3):
        half, off = (cells[q][q] - cells[p][p]) / 2, cells[p][q]
        tangent = off * reciprocal(half + jnp.copysign(jnp.hypot(half, off), half))
        cosine = 1 / jnp.sqrt(1 + tangent**2)

        def turned(a: Array, b: Array, c: Array = cosine, t: Array = tangent) -> Any:
            return c * (a - t * b), c * (b + t * a)

        cells[p][p], cells[q][q] = cells[p][p] - tangent * off, cells[q][q] + tangent * off
        cells[p][q] = cells[q][p] = 0 * off
        rows[p], rows[q] = turned(rows[p], rows[q])
        for r in set(order) - {p, q}:
            cells[r][p], cells[r][q] = cells[p][r], cells[q][r] = turned(cells[r][p], cells[r][q])
    values = [cells[i][i] for i in order]
    for p, q in pairs:
        for part in (rows, values):
            part[p], part[q] = where_trees(
                values[p] > values[q], (part[q], part[p]), (part[p], part[q])
            )
    return jnp.stack(values), jnp.stack(rows)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors as rows."""
    return (_jacobi if len(matrix) <= current().max_jacobi_order else _eigh)(_finite(matrix))


@_in_turn
def right_singular(matrix: Array) -> tuple[Array, Array]:
    """Descending singular values, and right singular vectors as rows."""
    _, values, vectors = jnp.linalg.svd(_finite(matrix), full_matrices=False)
    return values, vectors


@jit
def orthonormal(rows: Array) -> Array:
    """Orthonormal rows whose first j span what the first j of ``rows`` span."""
    return _in_turn(lambda rows: jnp.linalg.qr(rows.T)[0].T)(rows)


@_in_turn
def triangle(matrix: Array) -> Array:
    """An upper triangle with the same cross-product as ``matrix``."""
    return jnp.linalg.qr(matrix, mode="r")


def _cholesky(matrix: Array) -> Array:
    # The transpose is the same matrix, already laid out as LAPACK wants it.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


_lower_solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)


def _forward(factor: Array, rows: Array) -> Array:
    return _lower_solve(factor, rows.T).T


def _backward(factor: Array, rows: Array) -> Array:
    return _lower_solve(factor, rows.T, transpose_a=True).T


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


def least_ridge(dtype: DTypeLike) -> float:
    """The share of the diagonal that lets a singular matrix factor in spite of rounding."""
    return 1e-6 if dtype == jnp.float32 else 1e-12


def solve_symmetrised(matrix: Array, rows: Array) -> Array:
    """``rows @ inv(matrix)``; NaN if the matrix is not positive definite."""
    return solve((matrix + matrix.T) / 2, rows)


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
                return state._replace(rows=solve(ridged, block), ridge=ridge)
            once, twice = solve_twice(ridged, block)
            leaning = jnp.sum(once * twice, axis=1) * reciprocal(jnp.sum(once**2, axis=1))
            return Semidefinite(once - ridge * twice, ridge, leaning)

        # NaN input gives a NaN ridge, which ends the loop at once.
        ridge = least_ridge(matrix.dtype) / growth + 0 * fixed[-1, 0]
        start = Semidefinite(jnp.full_like(block, jnp.nan), ridge, jnp.zeros_like(block[:, 0]))
        found = while_loop(failed, retry, start, usual_trips=1)
        return found.rows, found[1:]

    def times(block: Array) -> Array:
        return matmul(block, with_diagonal(matrix, 1))

    if driver.get().is_speculating():
        solved, others = attempt(times, rows)
    else:
        solved, others = lax.custom_linear_solve(times, rows, attempt, symmetric=True, has_aux=True)
    return Semidefinite(solved, *others)


def panel_spans(size: int) -> list[slice]:
    """The column spans in which `solve_panels` wants a matrix of this size."""
    return spans(size, min(max(size // 256, 1), current().max_panels))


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
        diagonal.append(cholesky(panel[:width]))
        # LAPACK has one thread here, so XLA is given two halves to run side by side.
        halves = jnp.array_split(panel[width:], 2 if len(columns) > 1 else 1)
        below.append(jnp.concatenate([forward(diagonal[-1], half) for half in halves]))
        halfway.append(below[-1][-rows.shape[0] :])
        quadratic += jnp.sum(below[-1][-rows.shape[0] - probes.shape[0] : -rows.shape[0]] ** 2)
    solved = rows[:, :0]
    for factor, part, target in reversed(list(zip(diagonal, below, halfway, strict=True))):
        target = target - matmul(solved, part[: solved.shape[1]])
        solved = jnp.concatenate([backward(factor, target), solved], axis=1)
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

    start, unroll = (matrix, 0 * matrix[0, 0]), current().avoids_waits and len(index) <= 16
    swept, log_determinant = lax.fori_loop(0, len(index), sweep, start, unroll=unroll)
    return -swept, log_determinant


def _dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1, keepdims=True)


def _iterate(operator: Callable[[Array], Array], targets: Array, n_steps: int = 0) -> Any:
    size = jnp.max(jnp.abs(targets), axis=1, keepdims=True)
    targets = targets * reciprocal(size)
    limit = (16 * eps(targets.dtype)) ** 2 * _dots(targets, targets)

    def unfinished(state: _State) -> Array:
        _, residuals, _, steps = state
        return jnp.any(_dots(residuals, residuals) > limit) & (steps < 10 * targets.shape[1])

    def step(state: _State) -> _State:
        solution, residuals, directions, steps = state
        images, before = operator(directions), _dots(residuals, residuals)
        length = (before > limit) * before * reciprocal(_dots(directions, images))
        residuals = residuals - length * images
        kept = (before > limit) * _dots(residuals, residuals) * reciprocal(before)
        return solution + length * directions, residuals, residuals + kept * directions, steps + 1

    start = (jnp.zeros_like(targets), targets, targets, jnp.int32(0))
    if not n_steps:
        return lax.while_loop(unfinished, step, start)[0] * size
    solution, residuals, *_ = reduce(lambda state, _: step(state), range(n_steps), start)
    return solution * size, jnp.any(_dots(residuals, residuals) > 1e-4 * _dots(targets, targets))


def rough_solution(operator: Callable[[Array], Array], targets: Array) -> tuple[Array, Array]:
    """Two steps of `conjugate_gradients`, and whether they leave over a hundredth of a target."""
    return _iterate(operator, targets, 2)


def conjugate_gradients(operator: Callable[[Array], Array], targets: Array) -> Array:
    """Solve ``operator(x) = targets``, where each row has its own positive definite system."""
    return lax.custom_linear_solve(operator, targets, _iterate, symmetric=True)
