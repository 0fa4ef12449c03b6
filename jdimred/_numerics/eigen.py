"""Eigenpairs of symmetric matrices, with their derivative.

Vectors are rows, values descend, and an operator maps a (b, d) block of rows to its image.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal
from jdimred._numerics.indexing import noise
from jdimred._numerics.linalg import conjugate_gradients
from jdimred._numerics.models import Status, flag
from jdimred._numerics.stages import cond_if_any, jit
from jdimred._numerics.tuning import current

_MAX_ANGLE = 0.02
_TIE = 2e-4
_ROUNDING = 16
_MAX_ROUNDS = 24
_MAX_DEGREE = 12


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
    values, vectors = linalg.eigh(matrix)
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


@jax.custom_jvp
def differentiable(operator: Partial, pairs: Eigenpairs) -> Eigenpairs:
    """Return ``pairs``, with the derivative they have as eigenpairs of ``operator``.

    It is implicit: ``dv = (value - A)^+ dA v``. Only gaps that involve a returned pair enter,
    so ties among the others do no harm; for a tie between returned pairs, see `tie_flag`.
    """
    return pairs


@differentiable.defjvp
def _implicit_derivative(primals: Any, tangents: Any) -> tuple[Eigenpairs, Eigenpairs]:
    operator = primals[0]
    pairs = values, vectors = differentiable(*primals)
    pushed = jax.jvp(lambda apply: apply(vectors), (operator,), (tangents[0],))[1]
    coupling = inner(pushed, vectors)
    rounding = _ROUNDING * eps(values.dtype)
    eigengaps = values[:, None] - values
    eigengaps = jnp.where(jnp.abs(eigengaps) > rounding * jnp.abs(values[0]), eigengaps, 0)
    turn = matmul(coupling * reciprocal(eigengaps), vectors)

    def outside(block: Array) -> Array:
        return block - matmul(inner(block, vectors), vectors)

    if vectors.shape[0] < vectors.shape[1]:
        inverse = reciprocal(jnp.where(values > rounding * values[0], values, 0))[:, None]

        def shifted(block: Array) -> Array:
            return (1 + rounding) * block - inverse * outside(operator(outside(block)))

        turn = turn + outside(conjugate_gradients(shifted, outside(pushed) * inverse))
    return pairs, Eigenpairs(jnp.diagonal(coupling), turn)


def tie_flag(values: Array) -> Array:
    """``Status.TIED`` if two descending, positive values are too close for `differentiable`."""
    tied = values[:-1] - values[1:] <= _ROUNDING * eps(values.dtype) * values[0]
    return flag(tied & (values[1:] > 0), Status.TIED)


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
    log_range = jnp.log(growth[0] / growth[count - 1])
    degree = jnp.clip(-0.7 * math.log(rounding) / (log_range + rounding), 1, _MAX_DEGREE)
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
        basis = linalg.orthonormal(_filtered(matrix, subspace, count))
        images = matmul(basis, matrix)
        values, rotation = all_eigenpairs(inner(basis, images))
        vectors, images = matmul(rotation, basis), matmul(rotation, images)
        return _Subspace(values, vectors, images, subspace.rounds + 1)

    # A few plain multiplications, far cheaper than a round, give the first one a useful start.
    vectors, trace = noise((block, matrix.shape[0]), matrix.dtype), jnp.trace(matrix)
    vectors = lax.fori_loop(0, 4, lambda _, rows: matmul(rows, matrix) * reciprocal(trace), vectors)
    # Values that fall to zero make the first filter one more such multiplication.
    values = jnp.zeros(block, matrix.dtype).at[0].set(trace)
    start = _Subspace(values, vectors, matmul(vectors, matrix), jnp.int32(0))
    subspace = lax.while_loop(lambda at: (at.rounds < _MAX_ROUNDS) & unfinished(at), refine, start)
    return Eigenpairs(subspace.values, subspace.vectors).first(count + 1), unfinished(subspace)


def leading_spectrum(matrix: Array, count: int) -> Spectrum:
    """The ``count`` largest eigenpairs of a positive semi-definite matrix, to rounding."""
    fixed = lax.stop_gradient(matrix)
    size = matrix.shape[0]
    block = -(-(count + max(count // 2, 4)) // 8) * 8
    if size < max(5 * block, current().min_subspace_order):
        pairs = all_eigenpairs(fixed)
    else:
        pairs, unfinished = _iterate(fixed, count, block)
        pairs = cond_if_any(unfinished, lambda: all_eigenpairs(fixed).first(count + 1), pairs)
    found = Spectrum.of(pairs, count)
    return found._replace(pairs=differentiable(Partial(matmul, b=matrix), found.pairs))


def leading_eigenpairs(matrix: Array, count: int) -> Eigenpairs:
    """The pairs of `leading_spectrum`."""
    return leading_spectrum(matrix, count).pairs


@jit
def with_axes(left: Spectrum, axes: Array) -> Spectrum:
    """The spectrum of ``Z' Z``, from that of ``Z Z'`` and its vectors times Z."""
    values = left.pairs.values
    real = values > 16 * eps(values.dtype) * values[0]
    axes = axes * (real * reciprocal(jnp.linalg.norm(axes, axis=1)))[:, None]
    return left._replace(pairs=Eigenpairs(values, axes))
