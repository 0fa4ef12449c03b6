"""Eigenpairs of symmetric matrices, with their derivative.

Vectors are rows, values descend, and an operator maps a (b, d) block of rows to its image.
Residuals are squared, so a matrix must come in units that put its largest value far from underflow.
"""

import math
from collections.abc import Callable
from functools import partial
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
from jdimred._numerics.stages import cond_if_any, jit, rules_out, where_trees
from jdimred._numerics.tuning import current

_MAX_ANGLE = 0.02
_TIE = 2e-4
_ROUNDING = 16
_MAX_ROUNDS = 24
_MAX_DEGREE = 12
_FIXED_DEGREE = 4


class Eigenpairs(NamedTuple):
    values: Array
    vectors: Array

    def first(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[:count], self.vectors[:count])

    def only(self, wanted: ArrayLike | None) -> "Eigenpairs":
        """With zero for the vectors past ``wanted``, which need not have converged."""
        if wanted is None:
            return self
        kept = jnp.arange(len(self.values))[:, None] < wanted
        return self._replace(vectors=jnp.where(kept, self.vectors, 0))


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


def falls_short(values: Array, residuals: Array, tolerance: ArrayLike, wanted: Any) -> Array:
    """Whether a ``wanted`` residual row is above ``tolerance`` times its value, and above rounding.

    False for NaN, so that a failed member does not hold up its batch.
    """
    limit = jnp.maximum(tolerance * values, 16 * eps(values.dtype) * values[0])
    counts = wanted is None or jnp.arange(len(values)) < wanted
    return jnp.any(counts & (jnp.linalg.norm(residuals, axis=1) > limit))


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


Operator = Callable[[Array], Array]


class Subspace(NamedTuple):
    """Orthonormal ``vectors`` with their images and Rayleigh quotients."""

    values: Array
    vectors: Array
    images: Array

    def falls_short(self, count: int, tolerance: float, wanted: Any = None) -> Array:
        values, vectors, images = (part[:count] for part in self)
        return falls_short(values, images - values[:, None] * vectors, tolerance, wanted)


def block_size(count: int) -> int:
    """The vectors to iterate on. A GPU multiplies 32 as quickly as 8, and they converge sooner."""
    return max(-(-(count + max(count // 2, 4)) // 8) * 8, 32 * current().avoids_waits)


def is_direct(order: int, count: int) -> bool:
    """Whether all eigenpairs of a matrix take less time than iterating on ``count`` of them."""
    return order < max(5 * block_size(count), current().min_subspace_order)


def most_in_block(count: int) -> int:
    """The largest count that shares a block with this one. Small blocks come in three sizes."""
    block = block_size(count)
    return (2 * next((size for size in (16, 32, 64) if size >= block), block) + 1) // 3


def _filtered(operator: Operator, subspace: Subspace, count: Any) -> Array:
    """Apply a Chebyshev polynomial that damps the spectrum below the block (Zhou and Saad)."""
    values, vectors, images = subspace
    rounding = eps(values.dtype)
    half = jnp.maximum(values[-1], rounding * values[0]) / 2
    stretch = reciprocal(half)
    position = jnp.maximum(values * stretch - 1, 1)
    growth = position + jnp.sqrt(position**2 - 1)
    # Rounding leaves a trace of the top vector in the others. Stop before it swamps them.
    log_range = jnp.log(growth[0] / growth[count - 1])
    degree = jnp.clip(-0.7 * math.log(rounding) / (log_range + rounding), 1, _MAX_DEGREE)
    damping = 1 / growth[0]

    def raise_degree(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, previous, last = state
        mapped = operator(last) * stretch - last
        return reached + 1, last, (2 * mapped - previous * damping) * damping

    state = (jnp.ones_like(degree), vectors, (images * stretch - vectors) * damping)
    if not current().avoids_waits:
        return lax.while_loop(lambda state: state[0] + 1 <= degree, raise_degree, state)[2]
    for _ in range(_FIXED_DEGREE - 1):
        state = where_trees(state[0] + 1 <= degree, raise_degree(state), state)
    return state[2]


def _ritz(operator: Operator, rows: Array) -> Subspace:
    """The best approximations to eigenpairs in the span of ``rows``."""
    basis = linalg.orthonormal(rows)
    images = operator(basis)
    values, rotation = all_eigenpairs(inner(basis, images))
    return Subspace(values, matmul(rotation, basis), matmul(rotation, images))


def refined(operator: Operator, subspace: Subspace, count: ArrayLike) -> Subspace:
    """One round of subspace iteration toward the ``count`` leading eigenpairs."""
    return _ritz(operator, _filtered(operator, subspace, count))


def rough_subspace(operator: Operator, start: Array, trace: Array) -> Subspace:
    """A few plain multiplications, far cheaper than a round, give the first one a useful start."""

    scale = reciprocal(trace)

    def cubed(rows: Array) -> Array:
        # Each scaling is a launch, so two products share one.
        return operator(operator(operator(rows) * scale * scale)) * scale

    if current().avoids_waits:
        return _ritz(operator, cubed(linalg.orthonormal(cubed(start))))
    vectors = lax.fori_loop(0, 4, lambda _, rows: operator(rows) * scale, start)
    # Values that fall to zero make the first filter one more such multiplication.
    values = jnp.zeros(len(start), start.dtype).at[0].set(trace)
    return Subspace(values, vectors, operator(vectors))


def _iterate(matrix: Array, count: int, wanted: Any) -> tuple[Eigenpairs, Array]:
    """``count + 1`` pairs, of which the last is rough, and whether the others fall short."""
    tolerance, operator = eps(matrix.dtype) ** 0.75, partial(matmul, b=matrix)
    most = _MAX_ROUNDS * (_MAX_DEGREE // _FIXED_DEGREE if current().avoids_waits else 1)

    def goes_on(state: tuple[Subspace, Array, Array]) -> Array:
        return state[1] & (state[2] < most)

    def a_round(state: tuple[Subspace, Array, Array]) -> tuple[Subspace, Array, Array]:
        subspace = refined(operator, state[0], count if wanted is None else wanted)
        return subspace, subspace.falls_short(count, tolerance, wanted), state[2] + 1

    guess = noise((block_size(count), len(matrix)), matrix.dtype)
    start = rough_subspace(operator, guess, jnp.trace(matrix))
    found, unfinished, _ = lax.while_loop(goes_on, a_round, (start, jnp.bool_(True), jnp.int32(0)))
    return Eigenpairs(*found[:2]).first(count + 1), unfinished


def leading_spectrum(matrix: Array, count: int, wanted: ArrayLike | None = None) -> Spectrum:
    """The ``count`` largest eigenpairs of a positive semi-definite matrix, to rounding.

    Those past ``wanted`` may be rough, and then have no vector.
    """
    fixed = lax.stop_gradient(matrix)
    if is_direct(len(matrix), count):
        pairs = all_eigenpairs(fixed)
    else:
        pairs, unfinished = _iterate(fixed, count, wanted)
        if not rules_out(unfinished):
            pairs = cond_if_any(unfinished, lambda: all_eigenpairs(fixed).first(count + 1), pairs)
        pairs = pairs.only(wanted)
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
