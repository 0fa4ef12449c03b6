"""Kernel PCA: the principal axes in the feature space of a kernel.

Reference: Schoelkopf, Smola and Mueller, Neural Computation 10 (1998), 1299-1319.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen, linalg
from jdimred._numerics.arithmetic import (
    eps,
    inner,
    matmul,
    power_of_two,
    reciprocal,
    safe_sqrt,
    with_diagonal,
)
from jdimred._numerics.krylov import krylov_block_size, krylov_eigenpairs
from jdimred._numerics.models import Status, flag, location, model, nan_if_fatal, unless_fatal
from jdimred._numerics.moments import Moments, Tile, residual_dof
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Table, as_rows, as_table, map_rows
from jdimred.core._solvers import kernel_matrix, kernels, spectrum
from jdimred.core._solvers.kernels import Form, Kernel, Plan

# An eigenvalue this many times its error has about three digits.
_RESOLVED = 512


@model
class KernelPCAModel:
    """Axes over m basis rows: the training rows or the landmarks. Those past ``rank`` are zero.

    The scores are ``(kernel(x, basis) - kernel_means) @ dual_coef``.

    Attributes
    ----------
    kernel : Kernel
    origin : (d,)
    basis : (m, d)
        Prepared for the kernel. It has no columns if the kernel is precomputed.
    kernel_means : (m,)
    dual_coef : (m, k)
    eigenvalues : (k,)
        The sums of the squared training scores.
    eigenvectors : (m, k)
        The scores of the basis rows over the roots of those. The largest of each is positive.
    n_basis : int
        The basis rows up to the last that is present.
    rank, status : int
    """

    kernel: Kernel
    origin: Array = location()
    basis: Array
    kernel_means: Array
    dual_coef: Array
    eigenvalues: Array
    eigenvectors: Array
    n_basis: Array
    rank: Array
    status: Array

    @property
    def gamma(self) -> Array:
        return self.kernel.gamma


class _Solution(NamedTuple):
    """Axes as rows of dual coefficients, the basis rows' scores, and the error of the values.

    ``inexact`` marks the axes that the solver has blurred, although their values are above that.
    """

    basis: Array
    present: Array
    kernel_means: Array
    values: Array
    dual: Array
    scores: Array
    errors: Array
    inexact: Array
    status: Array


def _centred_times(panels: list[Array], weights: Array, unit: Array, block: Array) -> Array:
    """``block`` times the centred kernel in ``unit``s, with the weights' roots on both sides."""
    shares, roots = weights / jnp.sum(weights), safe_sqrt(weights)
    block = block * roots
    centred = block - jnp.sum(block, axis=1, keepdims=True) * shares
    images = kernel_matrix.panels_times(panels, centred)
    return (images - matmul(images, shares)[:, None]) / unit * roots


def _centred(panels: list[Array], weights: Array, unit: Array) -> Array:
    """The matrix of `_centred_times`."""
    matrix, roots = kernel_matrix.from_panels(panels), safe_sqrt(weights)
    shares = weights / jnp.sum(weights)
    means = matmul(shares, matrix)
    shift = means - matmul(means, shares) / 2
    return (matrix - shift - shift[:, None]) / unit * roots * roots[:, None]


@jit
def _exact(plan: Plan, tile: Tile, of_products: bool, count: int, wanted: Any) -> _Solution:
    weights, size = tile.weights, len(tile.weights)
    basis, panels, status = kernel_matrix.panels(plan, tile, of_products)
    diagonal = jnp.concatenate([jnp.diagonal(panel) for panel in panels])
    unit = power_of_two(jnp.max(jnp.abs(diagonal)))
    operator = Partial(_centred_times, panels, weights, unit)
    fixed, block = lax.stop_gradient(operator), krylov_block_size(count)
    if size >= 24 * block:
        guess, tolerance = jnp.zeros((block, size), weights.dtype), eps(weights.dtype) ** 0.5
        found = krylov_eigenpairs(fixed, guess, count, tolerance, wanted=wanted)
        status |= flag(found.unfinished, Status.NOT_CONVERGED)
    else:
        found = eigen.leading_spectrum(_centred(*fixed.args), count, wanted)
    values, vectors = eigen.differentiable(operator, found.pairs)
    values, shares = values * unit, weights / jnp.sum(weights)
    dual = vectors * safe_sqrt(weights) * reciprocal(safe_sqrt(values))[:, None]
    dual = dual - jnp.sum(dual, axis=1, keepdims=True) * shares
    kernel_means = kernel_matrix.panels_times(panels, shares[None])[0]
    scores = vectors * reciprocal(safe_sqrt(weights)) * safe_sqrt(values)[:, None]
    # The entries round independently, so their errors add up as a root of the rows.
    n_present = jnp.sum(weights != 0, dtype=shares.dtype)
    rounding = matmul(jnp.abs(diagonal), weights) * n_present**-0.5
    errors = eps(weights.dtype) * jnp.full_like(values, 2 * rounding + 4 * values[0])
    parts = (kernel_means, values, dual, scores, errors, found.is_blurred())
    return _Solution(basis, weights != 0, *parts, status)


@jit
def _in_span(basis: Array, own: Array, features: Moments, count: int, wanted: Any) -> _Solution:
    """Solve ``scatter a = value own a``, since an axis ``a`` has the squared norm ``a' own a``."""
    kernel_means = features.means[0]
    own, features, root = kernel_matrix.in_own_units(own, features)
    scatter, unit = features.scatter, root * root
    ridge = linalg.least_ridge(own.dtype) * jnp.trace(own)
    factor = linalg.cholesky(with_diagonal(own, jnp.diagonal(own) + jnp.where(ridge, ridge, 1)))

    whitened = linalg.forward(factor, linalg.forward(factor, scatter).T)
    found = eigen.leading_spectrum((whitened + whitened.T) / 2, count, wanted)
    values, vectors = found.pairs
    dual = linalg.backward(factor, vectors)
    rounding = eps(own.dtype) * (matmul(dual**2, jnp.diagonal(scatter)) + 4 * values[0])
    # To first order, this is the share of each axis's variance that the ridge cost.
    inexact = (ridge * jnp.sum(dual**2, axis=1) > 3e-3) | found.is_blurred()
    status = flag(jnp.isnan(factor[-1, -1]), Status.NOT_POSITIVE_DEFINITE)
    status = unless_fatal(features.status, status)
    scores, present = inner(dual, own - features.means[0]), jnp.ones(len(own), bool)
    parts = (values * unit, dual / root, scores * root, rounding * unit)
    return _Solution(basis, present, kernel_means, *parts, inexact, status)


@jit
def _finish(plan: Plan, found: _Solution, counted: bool, max_rank: Any) -> KernelPCAModel:
    """Unless ``counted``, the axes asked for are all those that can be had."""
    kernel, origin, columns, status = plan
    # Centring costs a dimension, and the linear kernel has no more than the columns.
    most = jnp.sum(found.present) - (jnp.sum(found.present) >= columns.counts[0])
    n_varying = jnp.sum(columns.scaled_squares > 0) if kernel.form == "linear" else None
    wanted = spectrum.within_rank(found.values, most, n_varying, max_rank)
    kept = jnp.cumsum(~(wanted & (found.values > 4 * found.errors))) == 0
    status = residual_dof(columns.counts, status, 1)[1]
    status = unless_fatal(status, flag(~jnp.isfinite(found.kernel_means), Status.OUT_OF_RANGE))
    weak = wanted & (found.inexact | (found.values < _RESOLVED * found.errors))
    if kernel.form == "linear":
        squares = columns.std(1) ** 2 * kernel.gamma
        limit = _RESOLVED * found.errors[0]
        weak &= ~spectrum.is_only_dependence(origin.dtype, squares, limit)
    elif not counted:
        weak &= origin.dtype != jnp.float64
    values = jnp.where(kept, found.values, 0)
    flags = found.status | flag(weak, Status.UNRESOLVED) | eigen.tie_flag(values)
    scores, dual = (jnp.where(kept[:, None], part, 0) for part in (found.scores, found.dual))
    sign = eigen.signs(scores, columns.data_eps)
    fitted = KernelPCAModel(
        kernel=kernel,
        origin=origin,
        basis=found.basis,
        kernel_means=found.kernel_means,
        dual_coef=dual.T * sign,
        eigenvalues=values,
        eigenvectors=scores.T * sign * reciprocal(safe_sqrt(values)),
        n_basis=jnp.max(found.present * jnp.arange(1, len(found.present) + 1, dtype=jnp.int32)),
        rank=jnp.sum(kept, dtype=jnp.int32),
        status=unless_fatal(status, flags),
    )
    return nan_if_fatal(fitted)


@staged
def fit(
    x: ArrayLike | Table,
    *,
    n_components: int | None = None,
    weights: ArrayLike | None = None,
    kernel: Form = "rbf",
    gamma: ArrayLike | None = None,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
    n_landmarks: int | None = None,
    key: Array | None = None,
    max_rank: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> KernelPCAModel:
    """Find the principal axes of ``x`` (n, d) in a kernel's feature space.

    ``n_components`` is by default one for each basis row. ``max_rank`` is as in
    `jdimred.core.pca.fit`, and the other settings are those of `jdimred.core.gda.fit`.
    """
    table = as_table(x, None, weights, dtype)
    table, n_landmarks = kernels.checked(table, kernel, degree, n_landmarks)
    count = spectrum.count_axes(n_components, n_landmarks or table.n_rows, max_rank)
    counts, first, _ = table.class_counts(1)
    plan, basis = kernels.configure(table, counts, kernel, gamma, degree, coef0), None
    if n_landmarks is None:
        tile, basis = kernel_matrix.own_basis(plan, table)
        found = _exact(plan, tile, basis is not None, count, max_rank)
    else:
        summary = kernel_matrix.summarise(plan, table, n_landmarks, key, first, counts)
        found = _in_span(*summary, count, max_rank)
    fitted = _finish(plan, found, n_components is not None, max_rank)
    return fitted if basis is None else replace(fitted, basis=basis)


@jit
def transform(model: KernelPCAModel, x: ArrayLike) -> Array:
    """The scores (n, k) of rows, or of their kernel with the training rows."""
    scores = partial(kernels.scores, model)
    return map_rows(scores, as_rows(x, model.origin.shape[0]), len(model.basis))


@jit
def preimage_coef(model: KernelPCAModel, z: Array, x: Array, alpha: ArrayLike) -> Array:
    """The kernel ridge regression (n, d) of rows ``x`` on their scores (Bakir et al., 2004)."""
    matrix = _among_scores(model, z, z)
    return linalg.solve_symmetrised(with_diagonal(matrix, jnp.diagonal(matrix) + alpha), x.T).T


def _among_scores(model: KernelPCAModel, a: Array, b: Array) -> Array:
    return model.kernel(*(model.kernel.prepare(own, jnp.zeros((), own.dtype)) for own in (a, b)))


@jit
def preimages(model: KernelPCAModel, z: Array, training_scores: Array, coef: Array) -> Array:
    """The rows (n, d) that `preimage_coef` gives for the scores ``z`` (n, k)."""
    return map_rows(
        lambda own: matmul(_among_scores(model, own, training_scores), coef), z, len(coef)
    )
