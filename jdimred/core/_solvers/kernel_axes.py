"""The two ways to the discriminant axes in a kernel's feature space: exact, and Nystroem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jdimred._numerics import linalg
from jdimred._numerics.arithmetic import eps, inner, matmul, reciprocal, safe_sqrt
from jdimred._numerics.indexing import noise
from jdimred._numerics.models import Status, flag
from jdimred._numerics.moments import Moments, Tile, centred_means
from jdimred._numerics.stages import jit
from jdimred.core._solvers import discriminant, kernel_matrix
from jdimred.core._solvers.discriminant import Axes, Classes
from jdimred.core._solvers.kernels import Plan

_MAX_ROWS_FOR_EXACT_TRACE = 512
_PROBES = 32


class Solution(NamedTuple):
    """Axes as dual coefficients over a basis.

    ``penalised_share`` is the part of each axis's unit variance that is penalty, not data.
    ``effective_dof`` is the trace of the ridge smoother: how many parameters the fit has in effect.
    """

    basis: Array
    kernel_means: Array
    axes: Axes
    centroids: Array
    penalised_share: Array
    effective_dof: Array


def _probes(present: Array, dtype: DTypeLike) -> Array:
    """Rows ``z`` with ``sum z' A z`` the trace of A: exactly if small, else by Hutchinson."""
    size = present.shape[0]
    count = size if size <= _MAX_ROWS_FOR_EXACT_TRACE else _PROBES
    sign = jnp.sign(noise((1, size), dtype))
    return (jnp.arange(size) % count == jnp.arange(count)[:, None]) * sign * present


@jit
def exact(plan: Plan, tile: Tile, of_products: bool, classes: Classes, ridge: Array) -> Solution:
    """Solve in the dual, with one Cholesky factorisation of the centred kernel ``G``.

    With ``Y`` the orthonormal class indicators, ``H = inv(G + penalty I)`` and
    ``E = penalty Y' H Y``, the within-class metric on the class means is ``inv(E) - I``.
    """
    x, weights, labels = tile
    dtype, n_classes = x.dtype, classes.counts.shape[0]
    columns = linalg.panel_spans(x.shape[0])
    present = weights != 0
    basis, panels, status = kernel_matrix.panels(plan, tile, of_products)

    total = jnp.sum(weights)
    member = labels == jnp.arange(n_classes)[:, None]
    shares = member * weights * reciprocal(classes.counts)[:, None]
    class_means = kernel_matrix.panels_times(panels, shares)
    row_means = matmul(classes.counts / total, class_means)
    grand_mean = matmul(row_means, weights / total)
    diagonal = jnp.concatenate([jnp.diagonal(panel) for panel in panels])
    trace = matmul(diagonal, weights)
    least = linalg.least_ridge(dtype) * jnp.abs(trace)
    asked = ridge * (trace / total - grand_mean)
    penalty = jnp.where(trace == 0, 1, jnp.maximum(asked, least))

    roots, shift = safe_sqrt(weights), row_means - grand_mean / 2
    system = [
        (panel - shift[span.start :, None] - shift[span]) * roots[span.start :, None] * roots[span]
        + penalty * jnp.eye(panel.shape[0], panel.shape[1], dtype=dtype)
        for span, panel in zip(columns, panels, strict=True)
    ]
    per_row = reciprocal(safe_sqrt(classes.counts))
    indicators = member * roots * per_row[:, None]
    solved, inverse_trace = linalg.solve_panels(system, indicators, _probes(present, dtype))
    unexplained = penalty * inner(solved, indicators) + jnp.diag(classes.counts == 0)

    identity = jnp.eye(n_classes, dtype=dtype)
    factor = safe_sqrt(classes.priors)[:, None] * (identity - classes.priors) * per_row
    mixed = linalg.solve_symmetrised(unexplained, factor)
    between = classes.divisor * inner(mixed - factor, factor)
    noise = eps(dtype) * trace / (2 * penalty)
    axes = discriminant.fisher_axes(between, classes.divisor * mixed, classes, n_classes - 1, noise)
    dual = matmul(axes.vectors, solved)
    norms = jnp.sum(dual * (matmul(axes.vectors, indicators) - penalty * dual), axis=1)
    dual = dual * roots
    dual = dual - jnp.sum(dual, axis=1, keepdims=True) * weights / total
    kernel_means = matmul(classes.priors, class_means)
    status |= axes.status | flag(asked < least, Status.UNRESOLVED)
    # With no ridge, or no variance, the least that float64 allows is all that can be meant.
    status &= ~flag((asked <= 0) & (dtype == jnp.float64), Status.UNRESOLVED)
    centroids, share = inner(class_means - kernel_means, dual), penalty * norms / classes.divisor
    dof = jnp.sum(present) - penalty * inverse_trace
    axes = axes._replace(vectors=dual, status=status)
    return Solution(basis, kernel_means, axes, centroids, share, dof)


@jit
def nystroem(basis: Array, own: Array, features: Moments, classes: Classes, ridge: Any) -> Solution:
    """LDA on the kernel features, where the squared norm of an axis ``a`` is ``a' own a``."""
    own, features, root = kernel_matrix.in_own_units(own, features)
    penalty = ridge * (jnp.mean(jnp.diagonal(own)) - jnp.mean(own))
    data = features.scatter / classes.divisor
    within = data + penalty / classes.divisor * own
    norm = reciprocal(safe_sqrt(jnp.diagonal(within)))
    kernel_means, residual, offsets = centred_means(features, classes.priors)
    factor = discriminant.between_factor(offsets * norm, classes)
    correlation = within * norm * norm[:, None]
    targets = jnp.concatenate([factor, data * norm * norm[:, None]])
    solved, rounding, _ = linalg.solve_semidefinite(correlation, targets)
    solved, smoother = solved[: factor.shape[0]], solved[factor.shape[0] :]
    count = min(classes.counts.shape[0] - 1, own.shape[0])
    axes = discriminant.axes_of(factor, solved, rounding, classes, count)
    dual = axes.vectors * norm
    share = penalty / classes.divisor * jnp.sum(matmul(dual, own) * dual, axis=1)
    # The between-class scatter adds to the freedom that the within-class scatter has.
    ratios = discriminant.ratios(axes, classes)
    dof = jnp.trace(smoother) + jnp.sum(share * ratios / (1 + ratios))
    centroids = inner(offsets + residual, dual)
    status, unit = axes.status | features.status & Status.UNRESOLVED, root * root
    axes = axes._replace(vectors=dual / unit, status=status)
    return Solution(basis, kernel_means * unit, axes, centroids, share, dof)
