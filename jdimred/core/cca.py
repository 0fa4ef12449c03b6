"""Canonical correlation analysis: the singular vectors of the correlations of two whitened tables.

Reference: Mardia, Kent and Bibby, *Multivariate Analysis* (1979), chapter 10.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jdimred._numerics import eigen
from jdimred._numerics.arithmetic import (
    eps,
    gram,
    inner,
    matmul,
    reciprocal,
    resolution,
    safe_sqrt,
)
from jdimred._numerics.models import (
    Status,
    flag,
    location,
    model,
    nan_if_fatal,
    static,
    unless_fatal,
)
from jdimred._numerics.moments import Moments, pool, residual_dof
from jdimred._numerics.stages import jit, staged
from jdimred._numerics.table import Frame, Residuals, Table, as_rows, as_table, map_rows
from jdimred.core._solvers import two_tables, whitening, within_class


@model
class CCAModel:
    """Pairs of axes whose scores have unit variance. Those past ``rank`` are zero.

    Attributes
    ----------
    x_mean, x_std, y_mean : (d,), (d,), (t,)
    x_weights, y_weights : (d, k), (t, k)
    x_structure, y_structure : (d, k), (t, k)
        The correlation of each variable with the scores of its own table.
    y_loadings : (t, k)
        The slopes of ``y`` on the scores of ``x``.
    correlations : (k,)
    log_wilks : (k,)
        The logarithm of Wilks' lambda of each pair and all later ones. NaN under shrinkage.
    shrinkage, dimensions : (2,)
        For each table; the second counts its independent columns.
    n_samples : float
    rank, status : int
    """

    x_mean: Array = location()
    x_std: Array
    y_mean: Array
    x_weights: Array
    y_weights: Array
    x_structure: Array
    y_structure: Array
    y_loadings: Array
    correlations: Array
    log_wilks: Array
    shrinkage: Array
    dimensions: Array
    n_samples: Array
    rank: Array
    status: Array
    n_components: int = static()


def _whitened(
    joint: Array, span: slice, shrinkage: Any, is_needed: Array, divisor: Array
) -> tuple[Array, whitening.Whitening, Array]:
    """One table's correlation, as a matrix or as rows; its whitening; and the shrinkage."""
    own = joint[:, span] if within_class.is_wide(joint) else joint[span, span]
    if within_class.is_wide(joint) and not within_class.is_wide(own):
        own = matmul(own.T, own)
    square = gram(own) if within_class.is_wide(own) else own
    if shrinkage is None:
        size = jnp.round(jnp.trace(square))
        shrinkage = is_needed * within_class.estimated_shrinkage(jnp.sum(square**2), size, divisor)
    if within_class.is_wide(own):
        return own, whitening.of_rows(own, shrinkage), shrinkage
    return own, whitening.of_matrix(whitening.shrunk(own, shrinkage)), shrinkage


def _singular(matrix: Array, count: int) -> tuple[Array, Array, Array]:
    """All squared singular values, and ``count`` left and right vectors as rows."""
    if len(matrix) > matrix.shape[1]:
        squares, right, left = _singular(matrix.T, count)
        return squares, left, right
    squares, left = eigen.leading_eigenpairs(gram(matrix), len(matrix))
    right = matmul(left[:count], matrix)
    return squares, left[:count], right * reciprocal(safe_sqrt(jnp.sum(right**2, axis=1)))[:, None]


@jit
def fit_moments(
    moments: Moments,
    *,
    n_targets: int,
    n_components: int | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    residuals: Residuals | None = None,
) -> CCAModel:
    """`fit`, from the moments of ``x`` and ``y`` side by side."""
    moments = pool(moments)
    divisor, status = residual_dof(moments.counts, moments.status, 1)
    d, mean, std = len(moments.unit) - n_targets, moments.means[0], moments.std(divisor)
    joint, total = within_class.correlation(moments, residuals), moments.counts[0]
    most = min(d, n_targets, len(joint))
    if not 1 <= (count := n_components or most) <= most:
        raise ValueError(f"n_components must be from 1 to {most}, got {count}.")

    is_needed = always_shrink | (total < within_class.ROWS_PER_COLUMN * jnp.sum(std > 0))
    asked = [None] * 2 if shrinkage is None else jnp.zeros(2, std.dtype) + shrinkage
    xx, of_x, x_amount = _whitened(joint, slice(d), asked[0], is_needed, divisor)
    yy, of_y, y_amount = _whitened(joint, slice(d, None), asked[1], is_needed, divisor)

    def across(x_rows: Array) -> Array:
        """The correlations of these combinations of x with the columns of y."""
        if within_class.is_wide(joint):
            return matmul(inner(x_rows, joint[:, :d]), joint[:, d:])
        return matmul(x_rows, joint[:d, d:])

    squares, left, right = _singular(inner(across(of_x.rows), of_y.rows), count)
    kept = squares[:count] > 16 * eps(std.dtype) * jnp.maximum(squares[0], eps(std.dtype))

    def standardised(own: Array, axes: Array) -> tuple[Array, Array, Array]:
        covariance = within_class.times(own, axes)
        variance = jnp.sum(covariance * axes, axis=1, keepdims=True) * kept[:, None]
        norm = reciprocal(safe_sqrt(variance))
        return axes * norm, covariance * norm, variance

    a, x_structure, variance = standardised(xx, matmul(left, of_x.rows))
    b, y_structure, _ = standardised(yy, matmul(right, of_y.rows))
    sign, slopes = eigen.signs(a * reciprocal(std[:d]), moments.data_eps), across(a)

    amount = jnp.stack([x_amount, y_amount])
    dimensions = jnp.stack([jnp.sum(own.kept, dtype=std.dtype) for own in (of_x, of_y)])
    logs = jnp.log1p(-jnp.clip(squares, 0, 1 - eps(std.dtype)))
    is_testable = jnp.all(amount == 0) & (divisor >= jnp.sum(dimensions))
    is_weak = (squares[count - 1] < resolution(std.dtype) * squares[0]) & (std.dtype == jnp.float32)
    flags = flag(is_weak | of_x.is_inexact | of_y.is_inexact, Status.UNRESOLVED)
    status |= flag(~((amount >= 0) & (amount <= 1)), Status.BAD_SETTING) * (shrinkage is not None)
    fitted = CCAModel(
        x_mean=mean[:d],
        x_std=std[:d],
        y_mean=mean[d:],
        x_weights=(a * reciprocal(std[:d])).T * sign,
        y_weights=(b * reciprocal(std[d:])).T * sign,
        x_structure=x_structure.T * sign,
        y_structure=y_structure.T * sign,
        y_loadings=(slopes * variance * std[d:]).T * sign,
        correlations=jnp.minimum(jnp.sum(slopes * b, axis=1), 1),
        log_wilks=jnp.where(is_testable, jnp.cumsum(logs[::-1])[::-1][:count], jnp.nan),
        shrinkage=amount,
        dimensions=dimensions,
        n_samples=total,
        rank=jnp.sum(kept, dtype=jnp.int32),
        status=unless_fatal(status, flags | two_tables.coarse_flags(moments, d)),
        n_components=count,
    )
    return nan_if_fatal(fitted)


@staged
def fit(
    x: ArrayLike | Table,
    y: ArrayLike | None,
    *,
    n_components: int | None = None,
    shrinkage: ArrayLike | None = None,
    always_shrink: bool = False,
    weights: ArrayLike | None = None,
    n_targets: int | None = None,
    dtype: DTypeLike | None = None,
) -> CCAModel:
    """Find the combinations of ``x`` (n, d) and of ``y`` (n, t) that correlate most.

    ``shrinkage`` is one number or one for each table, and is otherwise as in
    `jdimred.core.lda.fit`, with the columns of both tables counted. If n < d + t, no matrix is
    larger than a table.
    """
    given = two_tables.summarise(x, y, weights, dtype, n_targets)
    rule: Any = {"shrinkage": shrinkage, "always_shrink": always_shrink}
    return fit_moments(**given, **rule, n_components=n_components)


def projection(model: CCAModel) -> tuple[Array, Array]:
    """The ``centre`` (d,) and ``axes`` (k, d) with which `transform` is ``(x - centre) axes'``."""
    return model.x_mean, model.x_weights.T


@jit
def transform(model: CCAModel, x: ArrayLike) -> Array:
    """The scores (n, k) of ``x`` (n, d)."""
    centre, axes = projection(model)
    return map_rows(lambda tile: inner(tile - centre, axes), as_rows(x, len(centre)))


@jit
def predict(model: CCAModel, x: ArrayLike) -> Array:
    """The regression (n, t) of the second table on the scores of ``x``."""
    return inner(transform(model, x), model.y_loadings) + model.y_mean


@jit
def inverse_transform(model: CCAModel, z: ArrayLike) -> Array:
    """The regression (n, d) of ``x`` on its scores ``z`` (n, k)."""
    return inner(as_rows(z, model.n_components), model.x_structure) * model.x_std + model.x_mean


@jit
def coef(model: CCAModel) -> Array:
    """The slopes (t, d) of `predict`."""
    return inner(model.y_loadings, model.x_weights)


@jit
def intercept(model: CCAModel) -> Array:
    """`predict` at the origin, (t,)."""
    return model.y_mean - matmul(coef(model), model.x_mean)


@jit
def wilks_lambda(model: CCAModel) -> Array:
    """The product (k,) of ``1 - correlation^2`` over each pair and all later ones."""
    return jnp.exp(model.log_wilks)


@jit
def chi_square(model: CCAModel) -> Array:
    """Bartlett's statistic (k,) for the hypothesis that this and all later correlations are 0."""
    return -(model.n_samples - (jnp.sum(model.dimensions) + 3) / 2) * model.log_wilks


@jit
def dof(model: CCAModel) -> Array:
    """The degrees of freedom (k,) of `chi_square`."""
    earlier = jnp.arange(model.n_components, dtype=model.dimensions.dtype)
    return jnp.prod(jnp.maximum(model.dimensions[:, None] - earlier, 0), axis=0)


@jit
def p_values(model: CCAModel) -> Array:
    """Of `chi_square`, (k,)."""
    return jax.scipy.special.gammaincc(dof(model) / 2, chi_square(model) / 2)


@jit
def cka(xs: ArrayLike, ys: ArrayLike) -> Array:
    """The linear centred kernel alignment (a, b) of each of ``xs`` (a, n, d) with ``ys`` (b, n, t).

    It is ``|Y' X|^2 / (|X' X| |Y' Y|)`` of centred tables (Kornblith and others, 2019).
    """

    def centred(x: Array) -> Array:
        table = as_table(x)
        moments = table.moments(diagonal=True)
        units = jnp.where(moments.scaled_squares > 0, moments.unit, 0)
        return Frame.of(moments, units * reciprocal(jnp.max(units))).apply(table.as_tile())

    xs, ys = jax.vmap(centred)(jnp.asarray(xs)), jax.vmap(centred)(jnp.asarray(ys))
    if xs.shape[1] <= max(xs.shape[2], ys.shape[2]):
        left, right = (jax.vmap(gram)(own).reshape(len(own), -1) for own in (xs, ys))
        products, norms = (
            inner(left, right),
            [jnp.linalg.norm(own, axis=1) for own in (left, right)],
        )
    else:
        products = lax.map(lambda x: lax.map(lambda y: jnp.sum(matmul(x.T, y) ** 2), ys), xs)
        norms = [lax.map(lambda z: jnp.linalg.norm(gram(z.T)), own) for own in (xs, ys)]
    return products / norms[0][:, None] / norms[1]
