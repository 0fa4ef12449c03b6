"""Solves with the shrunk within-class correlation ``W = (1 - s) R + s I``.

``R`` is given as a (d, d) matrix or, for wide data, as fewer rows ``Z`` with ``R = Z' Z``.
For a large sparse table ``Z`` is only an operator.
Columns that are not ``active`` are uncorrelated with all others and have variance 1.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jdimred._numerics import arithmetic, eigen, linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, safe_sqrt, with_diagonal
from jdimred._numerics.indexing import noise
from jdimred._numerics.linalg import conjugate_gradients
from jdimred._numerics.models import Status, flag
from jdimred._numerics.stages import cond_if_any, rules_out
from jdimred._numerics.table import Residuals, Table
from jdimred._numerics.tuning import current
from jdimred.core._solvers.discriminant import Classes
from jdimred.core.moments import Moments

ROWS_PER_COLUMN = 3
# As in MASS: along a direction with less variance than this, the columns count as dependent.
DEPENDENT = 1e-8
# Classes differ along such a direction if its F statistic is above this.
_SIGNIFICANT = 30
_PROBE_BLOCKS = 32
_PROBES = 64


class Solution(NamedTuple):
    rows: Array
    shrinkage: Array
    ridge: Array
    status: Array


class Rule(NamedTuple):
    """A given ``shrinkage``, or None to estimate it: always, or only if rows are few.

    Dependent directions are judged ``by_spectrum``, and are otherwise only flagged.
    """

    shrinkage: ArrayLike | None
    always_shrink: bool
    by_spectrum: bool


class Operator(Protocol):
    """Z, known only by its products."""

    shape: tuple[int, int]
    factor: Array
    scatter_times: Callable[[Array], Array]
    gram_times: Callable[[Array], Array]


def correlation(moments: Moments, residuals: Residuals | None) -> Any:
    """``R``, or its rows if the ``residuals`` stand in for a full scatter."""
    if residuals is not None:
        return residuals.standardised(moments)
    if moments.is_diagonal:
        raise ValueError("This needs the full scatter; fit the moments with diagonal=False.")
    norm = reciprocal(safe_sqrt(moments.scaled_squares))
    return moments.scaled_scatter * norm * norm[:, None]


def summarise(table: Table, n_classes: int = 1) -> tuple[Moments, Residuals | None]:
    """The arguments of `correlation`."""
    moments = table.moments(n_classes, diagonal=not table.forms_scatter)
    return moments, None if table.forms_scatter else table.residuals(moments)


def is_wide(within: Array) -> bool:
    return within.shape[0] < within.shape[1]


def as_matrix(within: Array) -> Array:
    """``R``."""
    if not len(within):
        raise ValueError("The fit of a large sparse table keeps no (d, d) matrix.")
    return matmul(within.T, within) if is_wide(within) else within


def times(within: Array | Operator, rows: Array) -> Array:
    """``rows @ R``."""
    if not isinstance(within, Array):
        return within.scatter_times(rows)
    return matmul(inner(rows, within) if is_wide(within) else rows, within)


def estimated_shrinkage(sum_of_squares: Array, n_active: Array, divisor: Array) -> Array:
    """Oracle approximating shrinkage: Chen, Wiesel, Eldar and Hero (2010), equation 23."""
    correction = 2 * reciprocal(n_active)
    above = (1 - correction) * sum_of_squares + n_active**2
    below = (divisor + 1 - correction) * (sum_of_squares - n_active)
    # One column has no correlations, and both terms are only rounding.
    return jnp.where((n_active > 1) & (below > above), above * reciprocal(below), 1)


def _shrinkage(
    rule: Rule,
    classes: Classes,
    active: Array,
    squares: Callable[[], Array],
    is_cheap: bool = False,
) -> Array:
    """The amount that ``rule`` asks for. ``squares()`` is ``|R|^2``."""
    size = jnp.sum(active, dtype=classes.counts.dtype)
    if rule.shrinkage is not None:
        return jnp.asarray(rule.shrinkage, size.dtype)

    def estimated() -> Array:
        return estimated_shrinkage(squares(), size, classes.divisor)

    needed = rule.always_shrink | (jnp.sum(classes.counts) < ROWS_PER_COLUMN * size)
    return (
        jnp.where(needed, estimated(), 0) if is_cheap else cond_if_any(needed, estimated, 0 * size)
    )


def leans_on_dependence(found: linalg.Semidefinite) -> Array:
    """Whether a solution draws on a direction that is `DEPENDENT`, or that the ridge hides."""
    return jnp.any(jnp.maximum(DEPENDENT, 10 * found.ridge) * found.leaning > 1)


def is_real_direction(variance: Any, squares: Any, rounding: Any) -> Any:
    """Whether it is not `DEPENDENT`, or its F statistic, ``squares / variance``, is large."""
    significant = (squares > _SIGNIFICANT * variance) & (squares > _SIGNIFICANT * rounding)
    return (variance >= DEPENDENT) | significant


def _is_underdetermined(shrinkage: Array, n_active: Array, divisor: Array) -> Array:
    """With fewer degrees of freedom than columns, some direction separates any labelling.

    Classical LDA ignores such directions. With enough rows they are real, and dominate.
    """
    return (shrinkage == 0) & (divisor < n_active)


def _spectral(
    pairs: eigen.Eigenpairs,
    rows: Array,
    signal: Array,
    shrinkage: Array,
    n_active: Array,
    divisor: Array,
) -> tuple[Array, Array]:
    """``rows @ inv(W)`` without the `DEPENDENT` directions that hold no ``signal``; W's rank."""
    values, vectors = pairs
    rounding = jnp.minimum(n_active, len(values)) * eps(values.dtype) * values[0]
    real = values > rounding
    vectors = vectors * real[:, None]

    def split(block: Array) -> tuple[Array, Array]:
        along = inner(block, vectors)
        return along, block - matmul(along, vectors)

    counts = partial(is_real_direction, rounding=rounding)
    (along, outside), (signal_along, signal_outside) = split(rows), split(signal)
    variances = (1 - shrinkage) * values + shrinkage
    inverse = reciprocal(real * variances) * counts(variances, jnp.sum(signal_along**2, axis=0))
    null_counts = counts(shrinkage, jnp.sum(signal_outside**2)) & (jnp.sum(real) < n_active)
    null_counts &= ~_is_underdetermined(shrinkage, n_active, divisor)
    null_weight = null_counts / jnp.maximum(shrinkage, eps(values.dtype) ** 0.5)
    return matmul(along * inverse, vectors) + null_weight * outside, jnp.sum(real)


def _sum_of_squares(z: Operator) -> Array:
    """``|R|^2``: exact if the shorter side is at most 2048, else by Hutchinson's estimate."""
    size, dtype = min(z.shape), z.factor.dtype
    operator = z.gram_times if size < z.shape[1] else z.scatter_times
    sign, group = jnp.sign(noise((1, size), dtype)), jnp.arange(size)
    group %= _PROBE_BLOCKS * _PROBES

    def block(first: Array) -> Array:
        return jnp.sum(operator((group == first + jnp.arange(_PROBES)[:, None]) * sign) ** 2)

    return jnp.sum(lax.map(block, jnp.arange(0, min(size, _PROBE_BLOCKS * _PROBES), _PROBES)))


def _solve_implicit(z: Any, active: Array, classes: Classes, rule: Rule, rows: Array) -> Solution:
    z, dtype = replace(z, factor=z.factor * active), rows.dtype
    amount = _shrinkage(rule, classes, active, partial(_sum_of_squares, z))
    # Without eigenvalues, a larger ridge is what keeps dependent directions from any weight.
    ridge = jnp.maximum(max(linalg.least_ridge(dtype), DEPENDENT) - amount, 0)

    def shrunk(block: Array) -> Array:
        return (1 - amount) * z.scatter_times(block) + (amount + ridge) * block

    solved = conjugate_gradients(shrunk, rows * active)
    missed = jnp.linalg.norm(shrunk(solved) - rows * active) / jnp.linalg.norm(rows)
    status = flag(missed > eps(dtype) ** 0.5, Status.NOT_CONVERGED)
    return Solution(jnp.where(active, solved, rows), amount, ridge, status)


def solve(
    within: Any, active: Array, between: Array, classes: Classes, rule: Rule, rows: Array
) -> Solution:
    """``rows @ inv(W)``, with the shrinkage that was used and the ridge that rounding needed.

    ``between`` is the factor of the class means, from which a direction gets its F statistic.
    """
    if not isinstance(within, Array):
        return _solve_implicit(within, active, classes, rule, rows)
    by_chance = jnp.sum(classes.priors * (1 - classes.priors) * reciprocal(classes.counts))
    signal, divisor = between * reciprocal(safe_sqrt(by_chance)), classes.divisor
    dtype, wide = within.dtype, is_wide(within)
    within = within * active if wide else within * active * active[:, None]
    square = arithmetic.gram(within) if wide else within
    n_active, least = jnp.sum(active, dtype=dtype), eps(dtype) ** 0.5
    amount = _shrinkage(rule, classes, active, lambda: jnp.sum(square**2), current().avoids_waits)
    underdetermined = _is_underdetermined(amount, n_active, divisor)

    def spectral() -> tuple[Array, Array]:
        values, vectors = eigen.leading_eigenpairs(square, square.shape[0])
        if wide:
            vectors = matmul(vectors * reciprocal(safe_sqrt(values))[:, None], within)
        pairs = eigen.Eigenpairs(values, vectors)
        solved, rank = _spectral(pairs, rows * active, signal * active, amount, n_active, divisor)
        lacks_rank = (rank < jnp.minimum(divisor, n_active)) & (amount < least)
        return solved, lacks_rank & (eps(dtype) > DEPENDENT)

    if rule.by_spectrum:
        (solved, doubtful), ridge = spectral(), jnp.asarray(linalg.least_ridge(dtype), dtype)
    elif wide:
        # Woodbury's identity divides by the shrinkage, so it cannot serve one near zero.
        safe = jnp.maximum(amount, least)
        system = with_diagonal((1 - safe) * square, (1 - safe) * jnp.diagonal(square) + safe)
        dual = linalg.solve_symmetrised(system, inner(rows, within))
        usual = (rows - (1 - safe) * matmul(dual, within)) / safe, jnp.bool_(False)
        is_usual = rule.shrinkage is None and rules_out(amount < least)
        solved, doubtful = usual if is_usual else cond_if_any(amount < least, spectral, usual)
        ridge = 0 * n_active
    else:
        found = linalg.solve_semidefinite((1 - amount) * square, rows, purify=True)
        solved, doubtful, ridge = found.rows, leans_on_dependence(found), 2 * found.ridge
        if rule.shrinkage is not None and not rules_out(underdetermined):
            solved, doubtful = cond_if_any(underdetermined, spectral, (solved, doubtful))
    status = flag(doubtful, Status.UNRESOLVED)
    return Solution(jnp.where(active, solved, rows), amount, ridge, status)
